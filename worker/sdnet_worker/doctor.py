"""Examines this machine: its drivers, devices, kernels and surroundings. Each fault comes with its remedy."""

from __future__ import annotations

import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from sdnet_kernels.opencl import android_driver
from sdnet_proto.device_kinds import AMD, DEVICE_KINDS, INTEL, NVIDIA, DeviceKind, is_installed, parse_device
from sdnet_proto.errors import DeviceError
from sdnet_proto.gpus import AUTO, hiding_variable, is_offered, is_usable, means_device, offered_gpus, physical_gpus
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB, format_size
from sdnet_worker import device_check, phone
from sdnet_worker.device_choice import DriverRecord, in_order_of_use, why_not
from sdnet_worker.device_lists import forget_device_lists
from sdnet_worker.warm import end_idle_workers

ROOM_FOR_A_MODEL = 3 * GIB  # SD 1.5 in half precision, with compiled kernels
_PACKAGES = ("sdnet", "grpcio", "protobuf", "numpy", *sorted({kind.library for kind in DEVICE_KINDS.values()}))
_INSTALL_A_DRIVER = {
    "termux": "Mali: `pkg install opencl-vendor-driver`. Adreno: /vendor/lib64/libOpenCL.so must be readable. "
    "Without a driver, `pkg install python-torch` lets the phone's processor work.",
    "linux": "Install your GPU maker's driver; on Debian and Ubuntu: intel-opencl-icd, mesa-opencl-icd (with "
    "RUSTICL_ENABLE=radeonsi for AMD) or nvidia-opencl-icd. pocl-opencl-icd runs on any processor.",
    "win32": "Install the graphics driver from your GPU's maker; it includes OpenCL.",
}
_INSTALL_WEBGPU = 'Install sdnet\'s `webgpu` extra, with `pip install ".[webgpu]"` in the clone.'
# Each maker's name, and the package that has its Vulkan driver.
_MAKERS = {
    NVIDIA: ("NVIDIA", "NVIDIA's own driver"),
    AMD: ("AMD", "mesa-vulkan-drivers"),
    INTEL: ("Intel", "mesa-vulkan-drivers"),
}
PCI_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = 0x03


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
    forget_device_lists()  # whoever runs this may just have installed a driver
    devices: list[_FoundDevice] = []
    for library in sorted({kind.library for kind in kinds}):
        devices += yield from _devices_of(library)
    yield from _examine_devices(devices, wanted, test_kernels, progress)
    if not named:
        listed = [device.info for device in devices]
        yield from _drivers_in_use(listed, wanted)
        yield from _missing_drivers(listed)


def _examine_devices(
    devices: list[_FoundDevice], wanted: str, test_kernels: bool, progress: Callable[[str], object]
) -> Iterator[Finding]:
    chosen = [each for each in devices if not wanted or means_device(wanted, each.info)]
    if not any(wanted or is_offered(each.info) for each in chosen):
        text = f"none matches {wanted!r}" if wanted else "none was found"
        names = ", ".join(f"{info.spec} ({info.name})" for info, _, _ in devices)
        remedy = f"Choose from {names}." if wanted and names else "Install a driver or torch, as described above."
        yield Finding("problem", "devices", text, remedy)
    gpus = offered_gpus(AUTO, [each.info for each in chosen])
    rivals = [info for gpu in gpus if len(gpu) > 1 for info in gpu]
    for device in chosen:
        info = device.info
        yield _limits(info, device.limits)
        if not is_usable(info):  # opening it says why. That is a problem only for someone who insists on it
            for finding in kernel_findings(info.spec, device.environment, progress):
                yield finding if parse_device(wanted) else replace(finding, level="note")
        elif not (wanted or is_offered(info)):
            remedy = f"`sdnet doctor --device {info.spec}` tests it."
            yield Finding("note", info.spec, "it imitates a GPU slowly, so it is used only if you ask for it", remedy)
        elif test_kernels:
            yield from _test(device, progress, has_rival=info in rivals)


def _test(device: _FoundDevice, progress: Callable[[str], object], *, has_rival: bool) -> Iterator[Finding]:
    """Test the kernels. If the GPU has another driver too, record whether this one works and how fast it is."""
    info = device.info
    end_idle_workers(info)
    yield from kernel_findings(info.spec, device.environment, progress)
    if not has_rival:
        return
    try:
        flops = device_check.measure(info.spec, device.environment)
    except DeviceError as error:
        DriverRecord.of(info).after_failure(error).save(info)
    else:
        DriverRecord(works=True, flops=flops).save(info)


def _drivers_in_use(devices: list[DeviceInfo], wanted: str) -> Iterator[Finding]:
    for gpu in physical_gpus(devices):
        if wanted and not any(means_device(wanted, device) for device in gpu):
            continue
        usable = list(filter(is_usable, gpu))
        if variable := hiding_variable(gpu):
            remedy = f"Unset {variable}, or choose it with --device {gpu[0].spec}."
            yield Finding("note", gpu[0].name, f"it is not offered, since {variable} is set", remedy)
        elif not usable:
            yield Finding("note", gpu[0].name, "no driver can use it", _driver_remedy(gpu[0].vendor_id))
        else:
            first = in_order_of_use(usable)[0]
            reasons = {f"not {other.spec}": why_not(other, first) for other in gpu if other != first}
            text = f"it is used through {first.spec}" + ("" if reasons else ", its only driver")
            yield Finding("ok", first.name, text, facts=reasons)


def _missing_drivers(devices: list[DeviceInfo]) -> Iterator[Finding]:
    """Linux shows a card that has no driver. A container sees all its host's cards, so only makers are compared."""
    makers = set()
    for folder in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            if int((folder / "class").read_text(), 16) >> 16 == _DISPLAY_CLASS:
                makers.add(int((folder / "vendor").read_text(), 16))
    served = {device.vendor_id for device in devices if not device.is_cpu}
    for vendor_id in sorted((makers & _MAKERS.keys()) - served):
        text = f"this machine has a GPU from {_MAKERS[vendor_id][0]}, but no driver offers it"
        yield Finding("note", "GPU", text, _driver_remedy(vendor_id))


def _driver_remedy(vendor_id: int) -> str:
    steps = [] if is_installed(DEVICE_KINDS["webgpu"]) else [_INSTALL_WEBGPU]
    if sys.platform == "linux" and vendor_id in _MAKERS:
        steps.append(f"On Debian and Ubuntu, install libvulkan1 and {_MAKERS[vendor_id][1]}.")
        steps.append("Your user may need to be in the group render.")
    else:
        steps.append("Install the graphics driver from the GPU's maker.")
    return " ".join(steps)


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
    """List the devices of the kinds that use this library. Those of sdnet's own kinds have a closer diagnosis."""
    kinds = [kind for kind in DEVICE_KINDS.values() if kind.library == library]
    if library == "pyopencl":
        return (yield from _opencl_devices())
    if library == "wgpu":
        return (yield from _webgpu_devices())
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


def _webgpu_devices() -> Generator[Finding, None, list[_FoundDevice]]:
    if not is_installed(DEVICE_KINDS["webgpu"]):
        if not android_driver.in_termux():  # wgpu has no build for Android
            text = "not installed. It is the best way to a Mac's GPU, and reaches any GPU that has a graphics driver"
            yield Finding("note", "WebGPU", text, _INSTALL_WEBGPU)
        return []
    devices = yield from _listed(["webgpu"], {})
    if all(device.info.is_cpu for device in devices):
        yield Finding("note", "WebGPU", "no Vulkan, Metal or Direct3D 12 driver offers a GPU")
    return devices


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
        "types": " ".join(info.dtypes) or "none",
    }
    if info.pci_address:
        facts["PCI address"] = info.pci_address
    return Finding("ok", info.spec, info.name, facts=facts | limits)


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
