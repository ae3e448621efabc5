"""The ways to reach a phone's OpenCL driver from Termux.

Android keeps the driver among the vendor's libraries, where Termux programs do not look. Adding that folder to the
library path can break other programs, Python included, so each route is tried in a process of its own and the one
that works is given to the device process alone. This module must be importable without pyopencl.
"""

import functools
import glob
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sdnet_proto.home import home
from sdnet_proto.storage import write_atomically

VENDOR_FOLDERS = (Path("/vendor/lib64"), Path("/system/vendor/lib64"))
_ADRENO_LIBRARIES = ("libOpenCL.so", "libOpenCL_adreno.so")
_DRIVER_LIBRARIES = ("libOpenCL_adreno.so", "libGLES_mali.so", "libOpenCL.so")
# Mali's libOpenCL.so is a stub. Its driver lies in egl, and on a Dimensity in folders named after the chip.
_DRIVER_FOLDERS = ("mt*", "egl/mt*", "egl")
_PROBE_SECONDS = 30
_PROBE = """
import json, numpy, pyopencl as cl
found = []
for platform in cl.get_platforms():
    try:
        found += [[device.name.strip(), bool(device.type & cl.device_type.GPU)] for device in platform.get_devices()]
    except cl.Error:
        pass
print(json.dumps(found))
"""


@dataclass(frozen=True)
class DriverAttempt:
    """What one route led to."""

    route: str
    environment: dict[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ()
    has_gpu: bool = False
    problem: str | None = None


def in_termux() -> bool:
    return sys.platform == "android" or "TERMUX_VERSION" in os.environ or "com.termux" in os.environ.get("PREFIX", "")


@functools.cache
def _working_route() -> dict[str, str]:
    return next((attempt.environment for attempt in try_routes() if attempt.has_gpu), {})


def driver_environment() -> dict[str, str]:
    """The extra variables for a process that opens an OpenCL device. There are none unless Termux needs them."""
    return dict(_working_route()) if in_termux() else {}


def try_routes() -> Iterator[DriverAttempt]:
    """Tries each route in turn, the least intrusive first. Outside Termux there is only the installed driver."""
    yield _attempt("installed drivers", {})
    if not in_termux():
        return
    vendor = next((folder for folder in VENDOR_FOLDERS if _drivers(folder)), None)
    if vendor is None:
        yield DriverAttempt("vendor libraries", problem=f"no OpenCL library can be read in {VENDOR_FOLDERS[0]}")
        return
    termux = Path(os.environ.get("PREFIX", sys.base_prefix), "lib")
    below = _folders_below(vendor)
    try:
        copies = _private_copies(vendor)
    except OSError as error:
        yield DriverAttempt("private copies", problem=f"could not copy the driver: {error}")
    else:
        yield _attempt("private copies", _library_path(copies, *below))
    yield _attempt("vendor library path", _library_path(vendor, *below, termux))
    # Android refuses a library whose folder is not on the path. Termux's comes first, so that its loader is used.
    path = _library_path(termux, vendor, *below)
    for library in _drivers(vendor):
        # ocl-icd reads the first variable and Khronos's loader the second.
        named = dict.fromkeys(_LOADER_VARIABLES, str(library))
        yield _attempt(f"loader given {library.relative_to(vendor)}", path | named)


_LOADER_VARIABLES = ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES")


def _folders_below(vendor: Path) -> list[Path]:
    return [Path(folder) for pattern in _DRIVER_FOLDERS for folder in sorted(glob.glob(f"{vendor / pattern}{os.sep}"))]


def _drivers(vendor: Path) -> list[Path]:
    folders = [vendor, *_folders_below(vendor)]
    return [library for name in _DRIVER_LIBRARIES for folder in folders for library in _present(folder, (name,))]


def _present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    # Android answers EACCES for some vendor files, which os.access reports as absent and Path.exists may raise.
    return [folder / name for name in names if os.access(folder / name, os.R_OK)]


def _library_path(*folders: Path) -> dict[str, str]:
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")]))}


def _private_copies(vendor: Path) -> Path:
    """A folder with the driver and none of the vendor's other libraries. System updates change the driver."""
    folder = home() / "opencl-driver"
    folder.mkdir(parents=True, exist_ok=True)
    for library in _present(vendor, _ADRENO_LIBRARIES):
        copy = folder / library.name
        content = library.read_bytes()
        if not copy.exists() or copy.read_bytes() != content:
            write_atomically(copy, content)
    return folder


def _attempt(route: str, environment: dict[str, str]) -> DriverAttempt:
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return DriverAttempt(route, environment, problem=f"the driver did not answer in {_PROBE_SECONDS} s")
    if probe.returncode < 0:
        return DriverAttempt(route, environment, problem=f"the driver crashed (signal {-probe.returncode})")
    # Drivers print banners of their own on both streams.
    answers = [line for line in probe.stdout.splitlines() if line.startswith('[["')]
    if not answers:
        complaint = probe.stderr.strip().splitlines() if probe.returncode else []
        return DriverAttempt(route, environment, problem=complaint[-1] if complaint else "the driver lists no device")
    found = json.loads(answers[-1])
    return DriverAttempt(route, environment, tuple(name for name, _ in found), any(is_gpu for _, is_gpu in found))
