"""Finding this machine's devices. torch and pyopencl are imported only for the kinds asked about."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

from sdnet_kernels.backend import Backend
from sdnet_proto.errors import DeviceError
from sdnet_proto.gpus import by_promise, distinct_gpus, torch_has_gpu_support
from sdnet_proto.reports import DeviceInfo

KINDS = ("cuda", "opencl", "cpu")
_REMEDY = {
    "cpu": "The cpu device needs torch: install sdnet's `torch` extra.",
    "cuda": "A cuda device needs an NVIDIA card and a CUDA build of torch.",
    "opencl": "`sdnet doctor` looks for an OpenCL driver and says how to install one.",
}
log = logging.getLogger(__name__)


def _of_kind(kind: str) -> list[DeviceInfo]:
    try:
        if kind == "opencl":
            from sdnet_kernels.opencl import backend as opencl

            return list(opencl.list_devices())
        from sdnet_kernels.pytorch import backend as pytorch

        return list(pytorch.list_devices(kind))
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("torch", "pyopencl")
        log.log(logging.DEBUG if absent else logging.WARNING, "no %s devices: %s", kind, error)
        return []


def list_devices(kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
    return [device for kind in kinds for device in _of_kind(kind)]


def _best_gpu() -> DeviceInfo | None:
    return next(iter(distinct_gpus(list_devices(("cuda", "opencl") if torch_has_gpu_support() else ("opencl",)))), None)


def find_device(spec: str) -> DeviceInfo:
    """`auto`, `gpu`, a kind with an optional index, or part of a device's name."""
    wanted = spec.strip().lower()
    remedy = _REMEDY["opencl"]
    if wanted == "auto":
        # On a processor, torch is several times faster than an OpenCL driver.
        found = _best_gpu() or next(iter(_of_kind("cpu") or _of_kind("opencl")), None)
    elif wanted == "gpu":
        found = _best_gpu()
    elif match := re.fullmatch(r"(cpu|cuda|opencl)(?::([0-9]{1,4}))?", wanted):
        candidates = sorted(_of_kind(match[1]), key=by_promise)
        found = next((device for device in candidates if match[2] is None or device.index == int(match[2])), None)
        remedy = "" if candidates else _REMEDY[match[1]]
    else:
        found = next((device for kind in KINDS for device in _of_kind(kind) if wanted in device.name.lower()), None)
    if found is None:
        present = ", ".join(f"{device.kind}:{device.index} ({device.name})" for device in list_devices()) or "none"
        raise DeviceError(f"no device matches {spec!r}. This machine has: {present}. {remedy}".strip())
    return found


def open_backend(spec: str, threads: int | None = None) -> Backend:
    device = find_device(spec)
    if device.kind == "opencl":
        from sdnet_kernels.opencl import backend as opencl

        backend: Backend = opencl.open_device(device, threads)
    else:
        from sdnet_kernels.pytorch import backend as pytorch

        backend = pytorch.open_device(device, threads)
    backend.threads = threads
    return backend
