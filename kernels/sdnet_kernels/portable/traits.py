"""The properties of a device that decide which kernels it is offered."""

from __future__ import annotations

from dataclasses import dataclass

_PHONE_NAMES = ("adreno", "qualcomm", "mali", "immortalis", "powervr", "xclipse", "maleoon", "oclgrind")


@dataclass(frozen=True)
class Traits:
    kind: str  # cpu (in OpenCL only), desktop (a GPU with fast local memory) or phone
    compute_units: int
    local_bytes: int
    max_group: int
    image_texels: int = 0  # the most in an image over a buffer, or 0 if the device has no such images
    half_prelude: str = ""  # the source text that switches on half arithmetic, if the device has it
    half_images: bool = False  # it has read_imageh
    half_denormals: bool = False
    float_lanes: int = 4  # of a processor's vector registers
    dot_prelude: str = ""  # defines dot_bytes, if the device has integer dot products
    mma_prelude: str = ""  # defines the instructions of tensor cores, if the device has them (in OpenCL only)
    has_subgroups: bool = False
    widest_vector: int = 16  # in the kernels' language

    @property
    def on_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def lanes(self) -> int:
        """The number of channels that one thread of a memory-bound kernel takes."""
        return min(16 if self.on_cpu else 8, self.widest_vector)

    @property
    def reduction_threads(self) -> int:
        """The number of threads that share a reduction, which is CREW in the kernels. Adreno may allow only 128."""
        if self.on_cpu or self.max_group < 64:
            return 1
        return 128 if self.max_group >= 128 else 64


def is_phone_gpu(name: str) -> bool:
    """Whether the name is that of a GPU whose local memory is slow. Apple's are not among them."""
    return any(word in name.lower() for word in _PHONE_NAMES)
