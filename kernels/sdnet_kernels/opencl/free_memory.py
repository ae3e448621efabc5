"""A card's free memory. OpenCL has no query for it, but AMD has an extension and NVIDIA a library."""

from __future__ import annotations

import ctypes
import logging
import sys
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from sdnet_proto.gpus import NVIDIA

log = logging.getLogger(__name__)


def free_memory_reader(device: Any) -> Callable[[], int | None] | None:
    try:
        if device.vendor_id == NVIDIA:
            return _through_nvml(device)
        if "cl_amd_device_attribute_query" in device.extensions.split() and device.global_free_memory_amd:
            return lambda: int(device.global_free_memory_amd[0]) * 1024
    except (OSError, AttributeError, cl.Error) as error:
        log.debug("%s does not tell its free memory: %s", device.name, error)
    return None


def _through_nvml(device: Any) -> Callable[[], int | None]:
    nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    card, count = ctypes.c_void_p(), ctypes.c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        raise OSError("NVML did not start")
    if count.value == 1:
        status = nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card))
    else:
        address = f"0000:{device.pci_bus_id_nv:02x}:{device.pci_slot_id_nv >> 3:02x}.0"
        status = nvml.nvmlDeviceGetHandleByPciBusId_v2(address.encode(), ctypes.byref(card))
    if status:
        raise OSError(f"NVML did not find the card ({status})")

    def read() -> int | None:
        total_free_used = (ctypes.c_uint64 * 3)()
        return None if nvml.nvmlDeviceGetMemoryInfo(card, total_free_used) else total_free_used[1]

    return read
