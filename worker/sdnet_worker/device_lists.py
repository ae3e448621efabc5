"""Lists this machine's devices without loading a driver into the caller, and keeps the lists for later commands."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from sdnet_proto.device_kinds import DEVICE_KINDS, DeviceKind, device_kind, gpu_kinds, is_installed, package_folder
from sdnet_proto.gpus import physical_gpus
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import write_atomically
from sdnet_worker.local_setup import worker_variables

# -P keeps the current folder off the import path, where a user's own `kernels.py` or `torch.py` would be run.
LOCAL_COMMAND = (sys.executable, "-P", "-m", "sdnet_worker.local")
_VERSION = 2
_FRESH_SECONDS = 24 * 3600
_DRIVER_FOLDERS = (
    "/etc/OpenCL/vendors",
    f"{sys.prefix}/etc/OpenCL/vendors",
    "/etc/vulkan/icd.d",
    "/usr/share/vulkan/icd.d",
)
_NVIDIA_FILES = "/dev/nvidia[0-9]*"
_GPU_FILES = (_NVIDIA_FILES, "/dev/dri/renderD*")
_listing_locks: dict[str, threading.Lock] = {}
log = logging.getLogger(__name__)


def local_devices(kinds: Sequence[str]) -> list[DeviceInfo]:
    """A subprocess lists each kind. Its answer is kept until a restart, a change of software, or the next day."""
    with ThreadPoolExecutor(len(DEVICE_KINDS)) as pool:
        return [device for devices in pool.map(_of_kind, map(device_kind, kinds)) for device in devices]


@cache
def usual_listing(device: DeviceInfo) -> DeviceInfo:
    """How a GPU of this machine is listed by the first of its drivers. Another may give it another name and index."""
    if device.kind == gpu_kinds()[0]:  # nothing comes before it, so no list is needed
        return device
    for gpu in physical_gpus(local_devices(gpu_kinds())):
        if any((each.kind, each.index, each.name) == (device.kind, device.index, device.name) for each in gpu):
            return gpu[0]
    return device


def likely_gpu() -> str | None:
    """The device that a list will probably put first, on a machine where listing it means importing torch."""
    return "cuda:0" if glob.glob(_NVIDIA_FILES) and is_installed(device_kind("cuda")) else None


def is_slow_to_list() -> bool:
    """Whether the likely GPU has yet to be listed, which takes about as long as opening it."""
    cuda = device_kind("cuda")
    library = package_folder(cuda.library) if likely_gpu() else None
    return library is not None and _kept(cuda, _fingerprint(library)) is None


def forget_device_lists() -> None:
    for kind in DEVICE_KINDS.values():
        with contextlib.suppress(OSError):
            _path(kind).unlink()


def _path(kind: DeviceKind) -> Path:
    return home() / "devices" / f"{kind.name}.v{_VERSION}.json"


def _kept(kind: DeviceKind, setting: str) -> list[DeviceInfo] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(_path(kind).read_bytes())
        if kept["setting"] == setting and 0 <= time.time() - kept["time"] < _FRESH_SECONDS:
            return [DeviceInfo.from_json(fields) for fields in kept["devices"]]
    return None


def _of_kind(kind: DeviceKind) -> list[DeviceInfo]:
    library = package_folder(kind.library)
    if library is None or not is_installed(kind):
        return []
    setting = _fingerprint(library)
    with _listing_locks.setdefault(kind.name, threading.Lock()):
        if (devices := _kept(kind, setting)) is not None:
            return devices
        listed = _ask(kind.name)
        if listed is None:
            return []
        # A driver can be installed at any moment, and only on Linux does the fingerprint show it.
        if listed or kind.remembers_absence or sys.platform == "linux":
            kept = {"setting": setting, "time": time.time(), "devices": listed}
            with contextlib.suppress(OSError):
                write_atomically(_path(kind), json.dumps(kept).encode())
        return [DeviceInfo.from_json(fields) for fields in listed]


def _fingerprint(library: Path) -> str:
    """A hash of all that decides which devices a library finds. One kind's variables can affect another's driver."""
    from sdnet_proto.wire import host_identity  # imported late, since a worker that is given its device needs no list

    folders = (library, *map(Path, _DRIVER_FOLDERS))
    changes = [folder.stat().st_mtime_ns if folder.exists() else 0 for folder in folders]
    gpus = [(path, os.access(path, os.W_OK)) for pattern in _GPU_FILES for path in sorted(glob.glob(pattern))]
    prefixes = ["LD_LIBRARY_PATH", "LD_PRELOAD"]
    for kind in DEVICE_KINDS.values():
        prefixes += kind.driver_variables
    # They are written as a local worker gets them, so that it and its coordinator share their lists.
    variables = sorted((name, value) for name, value in worker_variables().items() if name.startswith(tuple(prefixes)))
    return hashlib.sha256(repr((sys.executable, host_identity(), changes, gpus, variables)).encode()).hexdigest()


def _ask(kind: str) -> list[dict] | None:
    command = [*LOCAL_COMMAND, "devices", kind]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=130)
        answer = next(line for line in done.stdout.splitlines() if line.startswith(b'{"devices"'))
        return json.loads(answer)["devices"]
    except (OSError, subprocess.TimeoutExpired, StopIteration, ValueError):
        log.warning("the driver failed while listing this machine's %s devices; `sdnet doctor` tests it", kind)
        return None
