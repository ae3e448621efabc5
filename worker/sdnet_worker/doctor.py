"""Examines this machine: its drivers, devices, kernels and surroundings. Each fault comes with its remedy."""

from __future__ import annotations

import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import psutil

from sdnet_kernels.opencl import routes
from sdnet_proto.errors import DeviceError
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB, format_size
from sdnet_worker import device_check, phone

ROOM_FOR_A_MODEL = 3 * GIB  # SD 1.5 in half precision, with compiled kernels
_PACKAGES = ("sdnet", "grpcio", "protobuf", "numpy", "pyopencl", "torch")
_INSTALL_A_DRIVER = {
    "termux": "Mali: `pkg install opencl-vendor-driver`. Adreno: /vendor/lib64/libOpenCL.so must be readable. "
    "Without a driver, `pkg install python-torch` lets the phone's processor work.",
    "linux": "Install your GPU maker's driver; on Debian and Ubuntu: intel-opencl-icd, mesa-opencl-icd (with "
    "RUSTICL_ENABLE=radeonsi for AMD) or nvidia-opencl-icd. pocl-opencl-icd runs on any processor.",
    "win32": "Install the graphics driver from your GPU's maker; it includes OpenCL.",
}

Device = tuple[DeviceInfo, dict[str, Any], Mapping[str, str]]  # with its limits, and the variables that reach it


@dataclass(frozen=True)
class Finding:
    level: str  # ok, note (a remedy would give more) or problem (something does not work)
    subject: str
    text: str
    remedy: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)


def examine(
    device: str | None = None, *, test_kernels: bool = True, progress: Callable[[str], object] = lambda variant: None
) -> Iterator[Finding]:
    """Findings as they are made. `device` narrows the search to a kind, KIND:INDEX or part of a name."""
    wanted = (device or "").strip().lower()
    kind = wanted.partition(":")[0]
    yield _software()
    yield _storage()
    yield from _surroundings()
    devices: list[Device] = []
    if kind not in ("cpu", "cuda"):
        devices += yield from _opencl_devices()
    if kind != "opencl":
        devices += yield from _torch_devices()
    chosen = [each for each in devices if not wanted or _matches(wanted, each[0])]
    if not chosen:
        text = f"none matches {device!r}" if wanted else "none was found"
        names = ", ".join(f"{info.kind}:{info.index} ({info.name})" for info, _, _ in devices)
        remedy = f"Choose from {names}." if names else "Install an OpenCL driver or torch, as described above."
        yield Finding("problem", "devices", text, remedy)
    for info, limits, environment in chosen:
        yield _limits(info, limits)
        if test_kernels:
            yield from kernel_findings(f"{info.kind}:{info.index}", environment, progress)


def _matches(wanted: str, info: DeviceInfo) -> bool:
    if wanted.partition(":")[0] in ("cpu", "cuda", "opencl"):
        return wanted in (info.kind, f"{info.kind}:{info.index}")
    return not info.is_cpu if wanted == "gpu" else wanted in info.name.lower()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _software() -> Finding:
    versions = {"Python": platform.python_version()} | {name: found for name in _PACKAGES if (found := _version(name))}
    text = ", ".join(f"{name} {version}" for name, version in versions.items())
    system = f"{platform.system()} {platform.machine()}, {format_size(psutil.virtual_memory().total)} of memory"
    return Finding("ok", "system", f"{system}; {text}", facts=versions)


def _storage() -> Finding:
    folder = home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        remedy = "Set SDNET_HOME to a folder that you may write to."
        return Finding("problem", "storage", f"cannot write to {folder}: {error.strerror}", remedy)
    text = f"{format_size(free)} free in {folder}"
    if free < ROOM_FOR_A_MODEL:
        remedy = f"A worker keeps about {format_size(ROOM_FOR_A_MODEL)} for SD 1.5. Free some space or move SDNET_HOME."
        return Finding("note", "storage", text, remedy)
    return Finding("ok", "storage", text)


def _surroundings() -> Iterator[Finding]:
    if "microsoft" in platform.release().lower():
        remedy = "Set networkingMode=mirrored in .wslconfig, or name other workers with --worker HOST:PORT."
        yield Finding("note", "WSL2", "its default network carries no multicast, so discovery may find nobody", remedy)
    if not routes.in_termux():
        return
    if not shutil.which("termux-wake-lock"):
        yield Finding("note", "wake lock", "the phone will sleep with its screen", "`pkg install termux-tools`")
    if (temperature := phone.battery_temperature()) is None:
        remedy = "`pkg install termux-api`, and install the Termux:API app from where you got Termux."
        yield Finding("note", "battery", "its temperature cannot be read, so a hot phone will not pause", remedy)
    else:
        yield Finding("ok", "battery", f"{temperature:g} C")
    remedy = "If a worker ends with signal 9, turn on Developer options > Disable child process restrictions."
    yield Finding("note", "Android", "version 12 and later may kill a busy worker in the background", remedy)


def _opencl_devices() -> Generator[Finding, None, list[Device]]:
    attempts = list(routes.try_routes())
    # The same choice as a worker makes.
    used = next((attempt for attempt in attempts if attempt.has_gpu), attempts[0])
    for attempt in attempts:
        text = f"{attempt.route}: {attempt.problem or ', '.join(attempt.devices)}"
        if attempt is used and attempt.environment:
            text += " (workers use this route by themselves)"
        yield Finding("note" if attempt.problem else "ok", "OpenCL", text, facts=attempt.environment)
    if any("No module named" in (attempt.problem or "") for attempt in attempts[:1]):
        yield Finding("problem", "OpenCL", "pyopencl is not installed", "`pip install pyopencl`")
    elif not used.has_gpu:
        remedy = _INSTALL_A_DRIVER.get("termux" if routes.in_termux() else sys.platform, "")
        yield Finding("note", "OpenCL", "no driver offers a GPU", remedy)
    return (yield from _listed(["opencl"], used.environment)) if used.devices else []


def _torch_devices() -> Generator[Finding, None, list[Device]]:
    has_card = shutil.which("nvidia-smi") is not None
    if not _version("torch"):
        remedy = "`pkg install python-torch`" if routes.in_termux() else "Install sdnet's `torch` extra."
        yield Finding("note", "torch", "not installed, so there is no cpu or cuda device", remedy)
        return []
    devices = yield from _listed(["cuda", "cpu"], {})
    if not devices:
        yield Finding(
            "problem", "torch", "installed, but it offers no device", 'See what `python -c "import torch"` says.'
        )
    elif has_card and not any(info.kind == "cuda" for info, _, _ in devices):
        remedy = "Install a CUDA build of torch (pytorch.org/get-started), and check that `nvidia-smi` lists the card."
        yield Finding("note", "torch", "NVIDIA's driver is installed, but torch finds no card", remedy)
    return devices


def _listed(kinds: list[str], environment: Mapping[str, str]) -> Generator[Finding, None, list[Device]]:
    try:
        return [(info, limits, environment) for info, limits in device_check.list_devices(kinds, environment)]
    except DeviceError as error:
        yield Finding("problem", "devices", str(error), "Update or reinstall the driver.")
        return []


def _limits(info: DeviceInfo, limits: dict[str, Any]) -> Finding:
    facts = {
        "driver": info.driver,
        "memory bytes": info.memory_bytes,
        "largest buffer bytes": info.max_alloc_bytes,
        "shares host memory": info.shares_host_memory,
        "types": " ".join(info.dtypes),
    }
    return Finding("ok", f"{info.kind}:{info.index}", info.name, facts=facts | limits)


def kernel_findings(
    device: str, environment: Mapping[str, str], progress: Callable[[str], object], **settings: Any
) -> Iterator[Finding]:
    """`settings` are those of `device_check.check_kernels`."""
    passed, failed = 0, 0
    try:
        for variant, problem in device_check.check_kernels(device, environment, **settings):
            progress(variant)
            passed, failed = passed + (problem is None), failed + (problem is not None)
            if problem:
                yield Finding("problem", device, f"the kernel {variant}: {problem}")
    except DeviceError as error:
        yield Finding("problem", device, str(error), "Update the driver, or choose another device with --device.")
        return
    if failed:
        remedy = (
            "A worker bars a failing kernel and uses another where there is one. If `sdnet generate -m demo` fails "
            "too, update the driver, and send the output of `sdnet doctor --json` to sdnet's maintainers."
        )
        yield Finding("problem", device, f"{failed} of {passed + failed} kernels fail", remedy)
    else:
        yield Finding("ok", device, f"all {passed} kernels give right answers")
