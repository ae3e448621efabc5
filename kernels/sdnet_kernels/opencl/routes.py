from sdnet_kernels.opencl.android_driver import DriverAttempt as Attempt  # noqa: F401 MOVED
from sdnet_kernels.opencl.android_driver import driver_environment as driver_environment  # noqa: F401 MOVED
from sdnet_kernels.opencl.android_driver import in_termux as in_termux  # noqa: F401 MOVED
from sdnet_kernels.opencl.android_driver import try_routes as try_routes  # noqa: F401 MOVED
