"""A whole worker: the device process, the service, and the threads that look after them."""

from __future__ import annotations

import hashlib
import re
import secrets
import socket
import threading
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path
from typing import Self

from sdnet_kernels.opencl.routes import in_termux
from sdnet_proto.heap import keep_frame_memory
from sdnet_proto.home import home
from sdnet_proto.membership import Membership
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import locked, write_atomically
from sdnet_proto.wire import MAX_NAME
from sdnet_worker.cache import WeightCache
from sdnet_worker.exchange import Resources
from sdnet_worker.listener import Listener
from sdnet_worker.phone import Thermostat
from sdnet_worker.residency import Residency
from sdnet_worker.service import Service
from sdnet_worker.settings import CACHE_SIZE, Settings
from sdnet_worker.supervisor import Supervisor


class Worker:
    """Serves from construction until `close`. It takes over `device`, which may be started ahead to save time."""

    def __init__(
        self, settings: Settings, membership: Membership, device: Supervisor | None = None, *, is_local: bool = False
    ) -> None:
        keep_frame_memory()
        self._stop = threading.Event()
        limit = CACHE_SIZE if settings.cache_size is None and not in_termux() else settings.cache_size
        cache = WeightCache(Path(expanduser(settings.cache_dir)) if settings.cache_dir else home() / "weights", limit)
        if not is_local:  # which may never need it
            cache.create()
        device = device or Supervisor(settings)
        thermostat = Thermostat(settings.max_temperature)
        residency = Residency(settings.keep_warm_seconds)
        self.resources = Resources(device, cache, residency, thermostat, settings, is_local)
        service = Service(settings.name or "", self.resources, membership)
        try:
            self._listener = Listener(settings, membership, service)
            device.wait_until_open()
        except BaseException:
            device.close()
            raise
        self.name = service.name = settings.name or _default_name(device.info.kind)
        service.identity = "" if is_local else _identity(device.info)
        self.port = self._listener.port
        self._listener.start()
        _start(service.keep_house, self._stop)
        _start(thermostat.watch, self._stop)

    @property
    def addresses(self) -> list[str]:
        return self._listener.addresses

    def follow_keys(self) -> None:
        """Apply each change of the keys, until the worker is closed. Raises if it can then no longer listen."""
        self._listener.follow_keys(self._stop)

    def close(self) -> None:
        self._stop.set()
        self._listener.stop_serving()
        with self.resources.turns.take_if_free() as idle:
            self.resources.device.close(idle=idle)
        self._listener.stop_announcing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True).start()


def _identity(device: DeviceInfo) -> str:
    """By this, a coordinator tells two workers of one name apart from day to day. Empty if it cannot be stored."""
    path = home() / "identity"
    try:
        if not path.exists():
            with locked(path.with_suffix(".lock")):
                if not path.exists():
                    write_atomically(path, secrets.token_hex(16).encode())
        return hashlib.sha256(path.read_bytes() + f" {device.kind}:{device.index}".encode()).hexdigest()[:16]
    except OSError:
        return ""


def _default_name(kind: str) -> str:
    host = re.sub(r"[^\w-]", "", socket.gethostname().partition(".")[0]).lower()
    return f"{'device' if host in ('', 'localhost') else host[: MAX_NAME - 8]}-{kind}"
