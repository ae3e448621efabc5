"""The kinds of device that a worker can compute on. A new kind is one row here, and its back end."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceKind:
    name: str  # as in --device and --place
    backend: str  # the module that has its `list_devices` and `open_device`
    library: str  # the package that the back end needs
    remedy: str  # what to do when a machine has no such device
    has_gpus: bool = True
    f32_slowdown: float = 2.0  # roughly how much slower its products are when f32 is forced
    assumed_flops: float = 3e10  # until it has been timed, which keeps a slow phone's first submissions short


# Where two drivers list one GPU, the earlier kind is used.
DEVICE_KINDS = {
    kind.name: kind
    for kind in (
        DeviceKind(
            "cuda",
            backend="sdnet_kernels.pytorch.backend",
            library="torch",
            remedy="A cuda device needs an NVIDIA card and a CUDA build of torch.",
            f32_slowdown=7.0,
            assumed_flops=1e12,
        ),
        DeviceKind(
            "opencl",
            backend="sdnet_kernels.opencl.backend",
            library="pyopencl",
            remedy="`sdnet doctor` looks for an OpenCL driver and says how to install one.",
        ),
        DeviceKind(
            "cpu",
            backend="sdnet_kernels.pytorch.backend",
            library="torch",
            remedy="The cpu device needs torch: install sdnet's `torch` extra.",
            has_gpus=False,
        ),
    )
}


def device_kind(name: str) -> DeviceKind:
    """A worker may offer a kind that this machine has no back end for. It gets the usual figures."""
    return DEVICE_KINDS.get(name) or DeviceKind(name, backend="", library="", remedy="")


def gpu_kinds() -> tuple[str, ...]:
    return tuple(kind.name for kind in DEVICE_KINDS.values() if kind.has_gpus)


def parse_device(text: str) -> tuple[str, int | None] | None:
    """The kind and the index in text such as `cuda` or `opencl:1`. None if it names no kind."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", text.strip().lower())
    if match is None or match[1] not in DEVICE_KINDS:
        return None
    return match[1], None if match[2] is None else int(match[2])
