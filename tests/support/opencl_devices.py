"""Lets the OpenCL driver at hand run the kernels that are meant for other kinds of device."""

from dataclasses import replace
from pathlib import Path

from sdnet_kernels.backend import BufferRegion, Operands, Precision, Tensor, tensor_bytes
from sdnet_kernels.opencl.backend import OpenClBackend, list_devices
from sdnet_kernels.opencl.traits import HALF_PRELUDE, KHRONOS_DOT
from sdnet_kernels.portable.traits import Traits
from sdnet_proto.evaluate import HostTensor

HALF = Precision("f16", "f16")
FULL = Precision("f32", "f32")

# The limits are those that the drivers report, with the 128 threads that Adreno allows its larger kernels.
ADRENO = Traits("phone", 12, 32768, 128, 1 << 27, HALF_PRELUDE, half_images=True)
MALI = Traits("phone", 2, 32768, 384, 65536, HALF_PRELUDE, half_images=True, half_denormals=True)
CARD = Traits("desktop", 22, 49152, 256, 1 << 28, HALF_PRELUDE, half_denormals=True)
TENSOR_CARD = replace(CARD, mma_prelude=Path(__file__).with_name("emulated_mma.cl").read_text())
AVX2 = Traits("cpu", 2, 32768, 128, float_lanes=8)

# PoCL has no cl_khr_fp16, but its compiler has this type, which rounds in the same way.
_CLANG_HALF = "typedef _Float16 real;\ntypedef _Float16 real2 __attribute__((ext_vector_type(2)));\n"


# For drivers without integer dot products.
PLAIN_DOT = (
    "#define dot_bytes(a, b, sum) ((sum) + (int)dot(convert_float4(as_char4(a)), convert_float4(as_char4(b))))\n"
)


def posing_as(traits, half=True):
    """The first device, with another's traits."""
    info = list_devices()[0]
    real = OpenClBackend(info).runtime
    listed = "cl_khr_fp16" in real.device.extensions.split()
    prelude = ""
    if half and traits.half_prelude:
        prelude = HALF_PRELUDE if listed else _CLANG_HALF if info.is_cpu else real.traits.half_prelude
    changes = {"half_images": traits.half_images and listed, "half_denormals": traits.half_denormals}
    changes = {name: value and bool(prelude) for name, value in changes.items()}
    dots = KHRONOS_DOT if "cl_khr_integer_dot_product" in real.device.extensions else PLAIN_DOT
    dots = "" if traits.on_cpu else real.traits.dot_prelude or dots
    mma = traits.mma_prelude and (real.traits.mma_prelude or traits.mma_prelude)
    posed = replace(traits, half_prelude=prelude, dot_prelude=dots, mma_prelude=mma, **changes)
    return OpenClBackend(info, None, posed)


def run_once(backend, task, variant, inputs, weights=()):
    """Each operand is a whole buffer, so that a checker sees any access beyond it."""

    def region(nbytes):
        return BufferRegion(backend.allocate(nbytes), 0, nbytes)

    def tensor(shape, dtype):
        return Tensor(region(tensor_bytes(shape, dtype)), shape, dtype)

    tensors = [tensor(shape, task.input_dtype(position)) for position, shape in enumerate(task.inputs)]
    for target, values in zip(tensors, inputs, strict=True):
        backend.write(target, values)
    stored = [region(layout.nbytes) for layout in variant.layouts(task)]
    for target, layout, values in zip(stored, variant.layouts(task), weights, strict=True):
        backend.store(target, layout, values if isinstance(values, HostTensor) else HostTensor(values, "f32"))
    output, scratch = tensor(task.output, task.output_dtype), variant.scratch_bytes(task)
    backend.record(variant.bind(task, Operands(tensors, stored, output, region(scratch) if scratch else None), 2))()
    return backend.read(output)
