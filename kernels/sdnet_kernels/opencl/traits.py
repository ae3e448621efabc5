"""Reads the traits of an OpenCL device."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Any

import pyopencl as cl

from sdnet_kernels.portable.traits import Traits, is_phone_gpu
from sdnet_proto.device_kinds import MICROSOFT, NVIDIA

HALF_PRELUDE = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half real;
typedef half2 real2;
"""
# Each driver's word for the sum of four products of signed bytes.
_DOT = "#define dot_bytes(a, b, sum) "
KHRONOS_DOT = _DOT + "((sum) + dot_4x8packed_ss_int(a, b))\n"
_ARM_DOT = "#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable\n" + _DOT
_ARM_DOT += "((sum) + arm_dot(as_char4(a), as_char4(b)))\n"
_NVIDIA_DOT = """static inline int dot_bytes(uint a, uint b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
"""


@cache
def kernel_text(name: str) -> str:
    return (resources.files(__package__) / "cl" / name).read_text("utf-8")


def is_processor(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def is_emulated(device: Any) -> bool:
    """Whether it runs on the processor without saying so, as Intel's FPGA emulator and Windows's basic renderer do."""
    return not device.type & cl.device_type.GPU or device.vendor_id == MICROSOFT


def _dot_prelude(device: Any) -> str:
    extensions = device.extensions.split()
    if device.vendor_id == NVIDIA:
        return _NVIDIA_DOT
    if "cl_khr_integer_dot_product" in extensions:
        return KHRONOS_DOT
    return _ARM_DOT if "cl_arm_integer_dot_product_int8" in extensions else ""


def _mma_prelude(device: Any) -> str:
    """Cards before Ampere, such as the GTX 1660, lack these instructions."""
    is_nvidias = "cl_nv_device_attribute_query" in device.extensions.split()
    return kernel_text("mma_nvidia.cl") if is_nvidias and device.compute_capability_major_nv >= 8 else ""


def read_traits(device: Any) -> Traits:
    if is_phone_gpu(f"{device.vendor} {device.name}"):
        kind = "phone"
    elif is_processor(device):
        kind = "cpu"
    else:
        kind = "desktop" if device.local_mem_type == cl.device_local_mem_type.LOCAL else "phone"
    listed = "cl_khr_fp16" in device.extensions.split()
    # Rounding toward zero would turn an overflow into 65504, and hide it.
    needed = cl.device_fp_config.ROUND_TO_NEAREST | cl.device_fp_config.INF_NAN
    sound = listed and device.half_fp_config & needed == needed
    # NVIDIA compiles half arithmetic without listing it. The back end tries a program before it believes this.
    has_half = kind != "cpu" and (sound or device.vendor_id == NVIDIA)
    return Traits(
        kind=kind,
        compute_units=device.max_compute_units,
        local_bytes=device.local_mem_size,
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        image_texels=device.image_max_buffer_size if device.image_support else 0,
        half_prelude=HALF_PRELUDE if has_half else "",
        half_images=has_half and listed,
        half_denormals=has_half and (not listed or bool(device.half_fp_config & cl.device_fp_config.DENORM)),
        float_lanes=device.native_vector_width_float,
        dot_prelude="" if kind == "cpu" else _dot_prelude(device),
        mma_prelude=_mma_prelude(device),
    )
