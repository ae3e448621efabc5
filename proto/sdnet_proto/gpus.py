"""Which of a machine's listed devices are its GPUs, each counted once."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from pathlib import Path

from sdnet_proto.reports import DeviceInfo

NVIDIA, AMD, MICROSOFT = 0x10DE, 0x1002, 0x1414  # PCI vendor ids; a device's name need not hold its maker's


def package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_has_gpu_support() -> bool:
    """Without importing torch, which takes a phone many seconds."""
    folder = package_folder("torch")
    return folder is not None and any(any(folder.glob(f"lib/*torch_{kind}*")) for kind in ("cuda", "hip"))


def by_promise(device: DeviceInfo) -> tuple[bool, bool, bool, int]:
    """A sort key for when nothing is measured: cards before integrated GPUs, CUDA before OpenCL, then by memory."""
    return device.is_cpu, device.shares_host_memory, device.kind != "cuda", -device.memory_bytes


def distinct_gpus(devices: Iterable[DeviceInfo]) -> list[DeviceInfo]:
    """The most promising first. Several drivers may list one card, so each maker's are taken from one driver."""
    gpus = [device for device in devices if not device.is_cpu]

    def driver(device: DeviceInfo) -> str:
        return device.driver.partition(" ")[0]

    chosen: dict[int, str] = {}
    for device in sorted(gpus, key=lambda device: (device.kind != "cuda", by_promise(device))):
        chosen.setdefault(device.vendor_id, driver(device))
    return sorted((device for device in gpus if driver(device) == chosen[device.vendor_id]), key=by_promise)
