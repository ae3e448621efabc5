"""A whole worker: the device process, the service, and the threads that look after them."""

from __future__ import annotations

import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from sdnet_kernels.opencl.routes import in_termux
from sdnet_proto.addresses import DEFAULT_PORT, confined_interface, join_address, own_addresses
from sdnet_proto.channel import listen, open_server
from sdnet_proto.errors import SdnetError
from sdnet_proto.heap import keep_frame_memory
from sdnet_proto.home import home
from sdnet_proto.key import Key
from sdnet_proto.wire import MAX_NAME
from sdnet_worker.cache import WeightCache
from sdnet_worker.exchange import Resources
from sdnet_worker.phone import Thermostat
from sdnet_worker.residency import Residency
from sdnet_worker.service import Service
from sdnet_worker.settings import CACHE_SIZE, Settings
from sdnet_worker.supervisor import Supervisor

_EVERYWHERE = ("0.0.0.0", "::")
_SPARE_PORTS = 32


class Worker:
    """Serves from construction until `close`. It takes over `device`, which may be started ahead to save time."""

    def __init__(
        self, settings: Settings, key: Key, device: Supervisor | None = None, *, is_local: bool = False
    ) -> None:
        keep_frame_memory()
        self._stop = threading.Event()
        self._announcer: threading.Thread | None = None
        self._host = _resolve(settings.host or confined_interface() or "0.0.0.0")
        limit = CACHE_SIZE if settings.cache_size is None and not in_termux() else settings.cache_size
        cache = WeightCache(Path(settings.cache_dir or home() / "weights").expanduser(), limit)
        if not is_local:  # which may never need it
            cache.create()
        device = device or Supervisor(settings)
        thermostat = Thermostat(settings.max_temperature)
        residency = Residency(settings.keep_warm_seconds)
        self.resources = Resources(device, cache, residency, thermostat, settings, is_local)
        service = Service(settings.name or "", self.resources)
        self._server = open_server(service.handlers(), silent_seconds=settings.silent_seconds)
        try:
            self.port = self._listen(settings.port, key)
            device.wait_until_open()
        except BaseException:
            device.close()
            raise
        self.name = service.name = settings.name or _default_name(device.info.kind)
        self._server.start()
        _start(service.keep_house, self._stop)
        _start(thermostat.watch, self._stop)
        if settings.announce:
            from sdnet_proto.discovery import Record
            from sdnet_worker.announcer import announce

            record = Record(self.name, service.instance, key.tag, (), self.port)
            self._announcer = _start(announce, record, self._hosts, self._stop)

    def _listen(self, wanted: int | None, key: Key) -> int:
        # The same port after a restart keeps saved addresses good.
        for port in [*range(DEFAULT_PORT, DEFAULT_PORT + _SPARE_PORTS), 0] if wanted is None else [wanted]:
            if bound := listen(self._server, self._host, port, key):
                return bound
        try:
            socket.create_server(
                (self._host, port), family=socket.AF_INET6 if ":" in self._host else socket.AF_INET
            ).close()
            reason = "it is in use"
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0].lower()
        raise SdnetError(
            f"cannot listen on {join_address(self._host, port)}: {reason}. Choose another --host or --port"
        )

    def _hosts(self) -> list[str]:
        if self._host not in _EVERYWHERE:
            return [self._host]
        confined = confined_interface()
        return [confined] if confined and confined not in _EVERYWHERE else own_addresses()

    @property
    def addresses(self) -> list[str]:
        return [join_address(host, self.port) for host in self._hosts()]

    def close(self) -> None:
        self._stop.set()
        self._server.stop(None)
        with self.resources.turns.take_if_free() as idle:
            self.resources.device.close(idle=idle)
        if self._announcer:
            self._announcer.join(3)  # it withdraws the announcement

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True)
    thread.start()
    return thread


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SdnetError(f"cannot listen on {host[:80]!r}: --host takes an address of this machine") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _default_name(kind: str) -> str:
    host = re.sub(r"[^\w-]", "", socket.gethostname().partition(".")[0]).lower()
    return f"{'device' if host in ('', 'localhost') else host[: MAX_NAME - 8]}-{kind}"
