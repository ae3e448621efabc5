import pytest

from sdnet_kernels.opencl.backend import list_devices, open_device


@pytest.fixture(scope="session")
def opencl():
    return open_device(list_devices()[0])
