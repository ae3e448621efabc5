"""Moved to device_kinds.py."""

from sdnet_proto.device_kinds import AMD as AMD  # noqa: F401 MOVED
from sdnet_proto.device_kinds import MICROSOFT as MICROSOFT  # noqa: F401 MOVED
from sdnet_proto.device_kinds import NVIDIA as NVIDIA  # noqa: F401 MOVED
from sdnet_proto.device_kinds import by_promise as by_promise  # noqa: F401 MOVED
from sdnet_proto.device_kinds import distinct_gpus as distinct_gpus  # noqa: F401 MOVED
from sdnet_proto.device_kinds import package_folder as package_folder  # noqa: F401 MOVED
from sdnet_proto.device_kinds import torch_has_gpu_support as torch_has_gpu_support  # noqa: F401 MOVED
