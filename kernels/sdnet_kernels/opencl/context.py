"""Opening a device politely: few threads on a processor, low priority on a phone."""

from __future__ import annotations

import ctypes
import logging
from typing import Any

import pyopencl as cl

from sdnet_kernels.opencl.traits import is_processor

CONTEXT_PLATFORM = 0x1084
PRIORITY_HINT_QCOM, PRIORITY_LOW_QCOM = 0x40C9, 0x40CC
log = logging.getLogger(__name__)


def limit_threads(device: Any, threads: int | None) -> Any:
    """The part of a processor that has `threads` cores, where its driver can divide it."""
    if not threads or not is_processor(device) or threads >= device.max_compute_units:
        return device
    try:
        return device.create_sub_devices([cl.device_partition_property.EQUALLY, threads])[0]
    except cl.Error as error:
        log.warning("%s cannot be limited to %d threads: %s", device.name, threads, error)
        return device


def create_context(device: Any) -> Any:
    if "cl_qcom_priority_hint" in device.extensions.split():
        try:
            return context_with(device, [PRIORITY_HINT_QCOM, PRIORITY_LOW_QCOM])
        except (OSError, AttributeError) as error:
            log.warning("the GPU runs at normal priority, which may make the screen lag: %s", error)
    return cl.Context([device])


def context_with(device: Any, properties: list[int]) -> Any:
    """pyopencl refuses properties that it does not know, so this calls the library that it is linked to."""
    create = ctypes.CDLL(cl._cl.__file__).clCreateContext
    create.restype = ctypes.c_void_p
    listed = [CONTEXT_PLATFORM, device.platform.int_ptr, *properties, 0]
    status = ctypes.c_int32()
    handle = create(
        (ctypes.c_ssize_t * len(listed))(*listed),
        ctypes.c_uint32(1),
        (ctypes.c_ssize_t * 1)(device.int_ptr),
        None,
        None,
        ctypes.byref(status),
    )
    if status.value or not handle:
        raise OSError(f"clCreateContext answered {status.value}")
    # Android tags the top byte of pointers, and pyopencl takes them as signed.
    return cl.Context.from_int_ptr(ctypes.c_ssize_t(handle).value, retain=False)
