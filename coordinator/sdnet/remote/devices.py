"""This machine's devices, learnt without loading a driver or torch into the coordinator."""

from __future__ import annotations

import contextlib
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
from pathlib import Path

from sdnet.remote.local import COMMAND
from sdnet_proto.gpus import package_folder, torch_has_gpu_support
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import write_atomically
from sdnet_proto.wire import host_identity

KINDS = ("cuda", "opencl", "cpu")
_VERSION = 2
_FRESH_SECONDS = 24 * 3600
_DRIVER_VARIABLES = ("CUDA_", "NVIDIA_", "OCL_", "OPENCL_", "POCL_", "RUSTICL_", "LD_LIBRARY_PATH", "LD_PRELOAD")
_locks = {kind: threading.Lock() for kind in KINDS}
log = logging.getLogger(__name__)


def local_devices(kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
    """A subprocess lists each kind. Its answer is kept until a restart, a change of software, or the next day."""
    with ThreadPoolExecutor(len(KINDS)) as pool:
        return [device for devices in pool.map(_of_kind, kinds) for device in devices]


def _of_kind(kind: str) -> list[DeviceInfo]:
    library = package_folder("pyopencl" if kind == "opencl" else "torch")
    if library is None or (kind == "cuda" and not torch_has_gpu_support()):
        return []
    path = home() / "devices" / f"{kind}.v{_VERSION}.json"
    setting = _fingerprint(library)
    with _locks[kind]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            kept = json.loads(path.read_bytes())
            if kept["setting"] == setting and 0 <= time.time() - kept["time"] < _FRESH_SECONDS:
                return _parsed(kept["devices"])
        listed = _ask(kind)
        # Finding none is not kept for OpenCL, whose owner may be installing a driver at this moment.
        if listed or (listed is not None and kind != "opencl"):
            with contextlib.suppress(OSError):
                write_atomically(
                    path, json.dumps({"setting": setting, "time": time.time(), "devices": listed}).encode()
                )
        return _parsed(listed or [])


def _parsed(listed: list[dict]) -> list[DeviceInfo]:
    return [DeviceInfo(**{**device, "dtypes": tuple(device["dtypes"])}) for device in listed]


def _fingerprint(library: Path) -> str:
    folders = (library, Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors"))
    changes = [folder.stat().st_mtime_ns if folder.exists() else 0 for folder in folders]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DRIVER_VARIABLES))
    return hashlib.sha256(repr((sys.executable, host_identity(), changes, variables)).encode()).hexdigest()


def _ask(kind: str) -> list[dict] | None:
    try:
        done = subprocess.run([*COMMAND, "devices", kind], stdin=subprocess.DEVNULL, capture_output=True, timeout=130)
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith(b'{"devices"')))["devices"]
    except (OSError, subprocess.TimeoutExpired, StopIteration, ValueError):
        log.warning("the driver failed while listing this machine's %s devices; `sdnet doctor` tests it", kind)
        return None
