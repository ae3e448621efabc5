"""Lists this machine's devices and starts workers for them, without loading a driver or torch into the coordinator."""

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
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sdnet.remote.client import WorkerClient
from sdnet.remote.connected import ConnectedWorkers
from sdnet.remote.local_process import COMMAND, LocalProcess
from sdnet_proto.device_kinds import DEVICE_KINDS, DeviceKind, device_kind, is_installed, package_folder, parse_device
from sdnet_proto.errors import Cancelled
from sdnet_proto.home import home
from sdnet_proto.key import Key
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import write_atomically
from sdnet_proto.wire import host_identity

_VERSION = 2
_FRESH_SECONDS = 24 * 3600
_listing_locks: dict[str, threading.Lock] = {}
log = logging.getLogger(__name__)


def local_devices(kinds: Sequence[str]) -> list[DeviceInfo]:
    """A subprocess lists each kind. Its answer is kept until a restart, a change of software, or the next day."""
    with ThreadPoolExecutor(len(DEVICE_KINDS)) as pool:
        return [device for devices in pool.map(_of_kind, map(device_kind, kinds)) for device in devices]


def _of_kind(kind: DeviceKind) -> list[DeviceInfo]:
    library = package_folder(kind.library)
    if library is None or not is_installed(kind):
        return []
    path = home() / "devices" / f"{kind.name}.v{_VERSION}.json"
    setting = _fingerprint(library)
    with _listing_locks.setdefault(kind.name, threading.Lock()):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            kept = json.loads(path.read_bytes())
            if kept["setting"] == setting and 0 <= time.time() - kept["time"] < _FRESH_SECONDS:
                return [DeviceInfo.from_json(fields) for fields in kept["devices"]]
        listed = _ask(kind.name)
        if listed is None:
            return []
        if listed or kind.remembers_absence:
            kept = {"setting": setting, "time": time.time(), "devices": listed}
            with contextlib.suppress(OSError):
                write_atomically(path, json.dumps(kept).encode())
        return [DeviceInfo.from_json(fields) for fields in listed]


def _fingerprint(library: Path) -> str:
    """A hash of all that decides which devices a library finds. One kind's variables can affect another's driver."""
    folders = (library, Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors"))
    changes = [folder.stat().st_mtime_ns if folder.exists() else 0 for folder in folders]
    prefixes = ["LD_LIBRARY_PATH", "LD_PRELOAD"]
    for kind in DEVICE_KINDS.values():
        prefixes += kind.driver_variables
    variables = sorted((name, value) for name, value in os.environ.items() if name.startswith(tuple(prefixes)))
    return hashlib.sha256(repr((sys.executable, host_identity(), changes, variables)).encode()).hexdigest()


def _ask(kind: str) -> list[dict] | None:
    try:
        done = subprocess.run([*COMMAND, "devices", kind], stdin=subprocess.DEVNULL, capture_output=True, timeout=130)
        answer = next(line for line in done.stdout.splitlines() if line.startswith(b'{"devices"'))
        return json.loads(answer)["devices"]
    except (OSError, subprocess.TimeoutExpired, StopIteration, ValueError):
        log.warning("the driver failed while listing this machine's %s devices; `sdnet doctor` tests it", kind)
        return None


class LocalWorkers:
    """Keeps at most one worker running for each of this machine's devices. `settings` are given to every one."""

    def __init__(self, connected: ConnectedWorkers, settings: Mapping[str, object]) -> None:
        self._connected = connected
        self._settings = settings
        self._key = Key.generate()
        self._locks: dict[str, threading.Lock] = {}
        self._by_spec: dict[str, WorkerClient] = {}  # by the text that asked for it, such as "auto" or "cuda:1"
        self._starting: set[LocalProcess] = set()

    def worker_for(self, device: str | DeviceInfo) -> WorkerClient:
        spec = device.strip().lower() if isinstance(device, str) else f"{device.kind}:{device.index}"
        with self._locks.setdefault(spec, threading.Lock()):
            client = self._by_spec.get(spec)
            if client is None or not client.alive:
                client = self._running(spec) or self._start(spec)
                self._by_spec[spec] = client
            return client

    def _running(self, spec: str) -> WorkerClient | None:
        named = parse_device(spec)
        if named is None:
            return None
        kind, index = named
        if index is None and DEVICE_KINDS[kind].has_gpus:  # it means the best GPU, which need not be the first
            return None
        return self._connected.find_local(kind, index or 0)

    def _start(self, spec: str) -> WorkerClient:
        process = LocalProcess(self._key, {"device": spec, **self._settings})
        self._starting.add(process)
        try:
            if self._connected.closed:
                raise Cancelled
            client = WorkerClient(process.wait_for_address(), self._key, process)
        except BaseException:
            process.stop(0)
            if self._connected.closed:
                raise Cancelled from None
            raise
        finally:
            self._starting.discard(process)
        device = client.device
        client.given_name = f"local-{device.kind}:{device.index}" if device.index else f"local-{device.kind}"
        return self._connected.admit(client)

    def stop_starting(self) -> None:
        """End the processes that have not yet become workers."""
        for process in list(self._starting):
            process.stop(0)
