"""Examines this machine: its drivers, devices, kernels and surroundings. Each fault comes with its remedy."""

from __future__ import annotations

import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

import psutil

from sdnet_kernels.opencl import android_driver
from sdnet_proto.device_kinds import DEVICE_KINDS, DeviceKind, is_installed, parse_device
from sdnet_proto.errors import DeviceError
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB, format_size
from sdnet_worker import device_check, phone

ROOM_FOR_A_MODEL = 3 * GIB  # SD 1.5 in half precision, with compiled kernels
_PACKAGES = ("sdnet", "grpcio", "protobuf", "numpy", *sorted({kind.library for kind in DEVICE_KINDS.values()}))
_INSTALL_A_DRIVER = {
    "termux": "Mali: `pkg install opencl-vendor-driver`. Adreno: /vendor/lib64/libOpenCL.so must be readable. "
    "Without a driver, `pkg install python-torch` lets the phone's processor work.",
    "linux": "Install your GPU maker's driver; on Debian and Ubuntu: intel-opencl-icd, mesa-opencl-icd (with "
    "RUSTICL_ENABLE=radeonsi for AMD) or nvidia-opencl-icd. pocl-opencl-icd runs on any processor.",
    "win32": "Install the graphics driver from your GPU's maker; it includes OpenCL.",
}


class _FoundDevice(NamedTuple):
    info: DeviceInfo
    limits: dict[str, Any]  # those that only its kind has
    environment: Mapping[str, str]  # the variables with which its driver is found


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
    named = parse_device(wanted)
    kinds = [DEVICE_KINDS[named[0]]] if named else list(DEVICE_KINDS.values())
    yield _software()
    yield _storage()
    yield from _surroundings()
    devices: list[_FoundDevice] = []
    for library in sorted({kind.library for kind in kinds}):
        devices += yield from _devices_of(library)
    chosen = [each for each in devices if not wanted or _matches(wanted, each.info)]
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
    if named := parse_device(wanted):
        kind, index = named
        return kind == info.kind and index in (None, info.index)
    return not info.is_cpu if wanted == "gpu" else wanted in info.name.lower()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _software() -> Finding:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        if version := _version(package):
            versions[package] = version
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
    if not android_driver.in_termux():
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


def _devices_of(library: str) -> Generator[Finding, None, list[_FoundDevice]]:
    """List the devices of the kinds that use this library. pyopencl and torch have a closer diagnosis."""
    kinds = [kind for kind in DEVICE_KINDS.values() if kind.library == library]
    if library == "pyopencl":
        return (yield from _opencl_devices())
    if library == "torch":
        return (yield from _torch_devices(kinds))
    devices: list[_FoundDevice] = []
    for kind in kinds:
        found = (yield from _listed([kind.name], {})) if is_installed(kind) else []
        if not found:
            yield Finding("note", kind.name, "there is no such device", kind.remedy)
        devices += found
    return devices


def _opencl_devices() -> Generator[Finding, None, list[_FoundDevice]]:
    attempts = list(android_driver.try_routes())
    # The same choice as a worker makes.
    used = next((attempt for attempt in attempts if attempt.has_gpu), attempts[0])
    for attempt in attempts:
        text = f"{attempt.route}: {attempt.problem or ', '.join(attempt.devices)}"
        if attempt is used and attempt.environment:
            text += " (workers use this route by themselves)"
        yield Finding("note" if attempt.problem else "ok", "OpenCL", text, facts=attempt.environment)
    if "No module named" in (attempts[0].problem or ""):
        yield Finding("problem", "OpenCL", "pyopencl is not installed", "`pip install pyopencl`")
    elif not used.has_gpu:
        remedy = _INSTALL_A_DRIVER.get("termux" if android_driver.in_termux() else sys.platform, "")
        yield Finding("note", "OpenCL", "no driver offers a GPU", remedy)
    return (yield from _listed(["opencl"], used.environment)) if used.devices else []


def _torch_devices(kinds: list[DeviceKind]) -> Generator[Finding, None, list[_FoundDevice]]:
    names = [kind.name for kind in kinds]
    has_card = shutil.which("nvidia-smi") is not None
    if not _version("torch"):
        remedy = "`pkg install python-torch`" if android_driver.in_termux() else "Install sdnet's `torch` extra."
        yield Finding("note", "torch", f"not installed, so there is no {' or '.join(sorted(names))} device", remedy)
        return []
    devices = yield from _listed(names, {})
    if not devices:
        yield Finding(
            "problem", "torch", "installed, but it offers no device", 'See what `python -c "import torch"` says.'
        )
    elif has_card and all(device.info.is_cpu for device in devices):
        remedy = "Install a CUDA build of torch (pytorch.org/get-started), and check that `nvidia-smi` lists the card."
        yield Finding("note", "torch", "NVIDIA's driver is installed, but torch finds no card", remedy)
    return devices


def _listed(kinds: list[str], environment: Mapping[str, str]) -> Generator[Finding, None, list[_FoundDevice]]:
    try:
        listed = device_check.list_devices(kinds, environment)
    except DeviceError as error:
        yield _finding_of(error, "devices", "Update or reinstall the driver.")
        return []
    return [_FoundDevice(info, limits, environment) for info, limits in listed]


def _finding_of(error: DeviceError, subject: str, usual_remedy: str) -> Finding:
    problem = error.problem
    return Finding(
        "problem", subject, "".join(map(str, problem.cause)), problem.usage or problem.remedy or usual_remedy
    )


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
    passed = failed = 0
    try:
        for variant, problem in device_check.check_kernels(device, environment, **settings):
            progress(variant)
            if problem is None:
                passed += 1
            else:
                failed += 1
                yield Finding("problem", device, f"the kernel {variant}: {problem}")
    except DeviceError as error:
        yield _finding_of(error, device, "Update the driver, or choose another device with --device.")
        return
    if failed:
        remedy = (
            "A worker disables a failing kernel and uses another where there is one. If `sdnet generate -m demo` "
            "fails too, update the driver, and send the output of `sdnet doctor --json` to sdnet's maintainers."
        )
        yield Finding("problem", device, f"{failed} of {passed + failed} kernels fail", remedy)
    else:
        yield Finding("ok", device, f"all {passed} kernels give right answers")
