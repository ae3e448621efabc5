"""A whole worker: the device process, the service, its port and announcement, and the threads that look after them."""

from __future__ import annotations

import hashlib
import logging
import secrets
import socket
import threading
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Self

from sdnet_kernels.opencl.android_driver import in_termux
from sdnet_proto.addresses import DEFAULT_PORT, EVERYWHERE, confined_interface, join_address, own_addresses
from sdnet_proto.channel import UNIX, listen, open_server
from sdnet_proto.errors import SdnetError
from sdnet_proto.framing import keep_frame_memory
from sdnet_proto.home import home
from sdnet_proto.key import Key, Membership
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import locked, write_atomically
from sdnet_proto.wire import MAX_NAME
from sdnet_worker.cache import WeightCache
from sdnet_worker.graph_registry import GraphRegistry
from sdnet_worker.names import host_name
from sdnet_worker.phone import Thermostat
from sdnet_worker.service import WorkerService
from sdnet_worker.settings import CACHE_SIZE, WorkerSettings
from sdnet_worker.supervisor import Supervisor
from sdnet_worker.warm import end_idle_workers
from sdnet_worker.work_stream import WorkerResources

if TYPE_CHECKING:
    from sdnet_worker.tabs.relay import TabRelay

_SPARE_PORTS = 32
log = logging.getLogger(__name__)


class GrpcListener:
    """The worker's port and announcement, which follow the machine's keys. It answers only after `start`."""

    def __init__(self, settings: WorkerSettings, membership: Membership, service: WorkerService) -> None:
        self._settings = settings
        self._membership = membership
        self._service = service
        self._host = _resolve(settings.host or confined_interface() or "0.0.0.0")
        self._main_key = membership.ring.keys[0]
        self._accepted: frozenset[Key] = frozenset()  # every key under which a connection may be open
        self._announcer: tuple[threading.Thread, threading.Event] | None = None
        self.port = self._bind(settings.port)

    @property
    def addresses(self) -> list[str]:
        return [join_address(host, self.port) for host in self._hosts()]

    def start(self) -> None:
        self._server.start()
        self._announce()

    def follow_keys(self, stop: threading.Event) -> None:
        self._membership.watch(self._on_keys_changed, stop)

    def stop_serving(self) -> None:
        self._server.stop(None).wait(5)

    def stop_announcing(self) -> None:
        if self._announcer:
            thread, stop = self._announcer
            stop.set()
            thread.join(3)  # it withdraws the announcement

    def _keys(self) -> list[Key]:
        """The main key comes first. It stays the main one while it is held, since coordinators redial with it."""
        keys = self._membership.current().keys
        if self._main_key not in keys:
            self._main_key = keys[0]
        self._accepted = self._accepted.union(keys)
        return list(dict.fromkeys([self._main_key, *keys]))

    def _on_keys_changed(self) -> None:
        if not self._accepted <= set(self._membership.ring.keys):
            # TLS checks a key only when a connection opens, so only a new server is rid of those who used the old one.
            log.info("This machine has given up a key, so all connections are closed.")
            self.stop_serving()
            self._accepted = frozenset()
            self._bind(self.port)
            self._server.start()
        self.stop_announcing()
        self._announce()

    def _bind(self, wanted: int | None) -> int:
        self._server = open_server(self._service.handlers(), silent_seconds=self._settings.silent_seconds)
        # The same port after a restart keeps saved addresses good.
        ports = [*range(DEFAULT_PORT, DEFAULT_PORT + _SPARE_PORTS), 0] if wanted is None else [wanted]
        for port in ports:
            if bound := listen(self._server, self._host, port, self._keys):
                return bound
        raise SdnetError(
            f"cannot listen on {join_address(self._host, port)}: {_why_not_bound(self._host, port)}",
            usage="choose another --host or --port",
        )

    def _announce(self) -> None:
        if not self._settings.announce:
            return
        from sdnet_proto.discovery import (  # imported late, since a local worker needs no zeroconf
            Announcement,
            announce,
        )

        main, *others = (key.tag for key in self._keys())
        service = self._service
        announcement = Announcement(service.name, service.instance, main, (), self.port, other_tags=tuple(others))
        stop = threading.Event()
        thread = threading.Thread(target=announce, args=(announcement, self._hosts, stop), name="announce", daemon=True)
        self._announcer = thread, stop
        thread.start()

    def _hosts(self) -> list[str]:
        if self._host not in EVERYWHERE:
            return [self._host]
        confined = confined_interface()
        return [confined] if confined and confined not in EVERYWHERE else own_addresses()


class UnixListener:
    """A local worker's socket. Its folder keeps other users out, so it has neither TLS nor keys."""

    port = 0

    def __init__(self, path: str, service: WorkerService) -> None:
        self.addresses = [UNIX + path]
        self._server = open_server(service.handlers(), silent_seconds=None)
        try:
            self._server.add_insecure_port(UNIX + path)
        except RuntimeError:
            raise SdnetError(f"cannot listen on {path}", usage="set TMPDIR to another folder") from None

    def start(self) -> None:
        self._server.start()

    def follow_keys(self, stop: threading.Event) -> None:
        stop.wait()

    def stop_serving(self) -> None:
        self._server.stop(None).wait(5)

    def stop_announcing(self) -> None:
        pass


def _why_not_bound(host: str, port: int) -> str:
    """gRPC does not give the reason, so the port is tried again with a plain socket."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return str(error.strerror).partition(" (")[0].lower()
    return "it is in use"


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SdnetError(f"cannot listen on {host[:80]!r}", usage="--host takes an address of this machine") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


class Worker:
    """Serves from construction until `close`. It takes over `device`, which may be started ahead to save time."""

    def __init__(
        self,
        settings: WorkerSettings,
        membership: Membership,
        device: Supervisor | None = None,
        *,
        is_local: bool = False,
        unix_socket: str | None = None,
        tab: TabRelay | None = None,
    ) -> None:
        keep_frame_memory()
        self._stop = threading.Event()
        limit = CACHE_SIZE if settings.cache_size is None and not in_termux() else settings.cache_size
        folder = Path(expanduser(settings.cache_dir)) if settings.cache_dir else home() / "weights"
        cache = WeightCache(folder, limit)
        if not is_local:  # a local worker maps the model's files, and may never need a cache
            cache.create()
        device = device or Supervisor(settings)
        thermostat = Thermostat(settings.max_temperature)
        registry = GraphRegistry(settings.keep_warm_seconds)
        self.resources = WorkerResources(device, cache, registry, thermostat, settings, is_local, tab)
        service = WorkerService(settings.name or "", self.resources, membership)
        try:
            self._listener = (
                UnixListener(unix_socket, service) if unix_socket else GrpcListener(settings, membership, service)
            )
            device.wait_until_open()
        except BaseException:
            device.close()
            raise
        self.name = service.name = settings.name or _default_name(device.info.kind)
        if not is_local:
            service.identity = tab.identity if tab else _identity(device.info)
        if not tab:  # An idle warm worker's memory would otherwise be missing from this one's budget.
            registry.on_new_graph = lambda: end_idle_workers(device.info)
            end_idle_workers(device.info)
        self.port = self.resources.port = self._listener.port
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
        with self.resources.device_queue.take_if_free() as idle:
            self.resources.device.close(idle=idle)
        self._listener.stop_announcing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True).start()


def _identity(device: DeviceInfo) -> str:
    """A lasting id, by which a coordinator tells two workers of one name apart. It is empty if it cannot be stored."""
    path = home() / "identity"
    try:
        if not path.exists():
            with locked(path.with_suffix(".lock")):
                if not path.exists():
                    write_atomically(path, secrets.token_hex(16).encode())
        return hashlib.sha256(path.read_bytes() + f" {device.spec}".encode()).hexdigest()[:16]
    except OSError:
        return ""


def _default_name(kind: str) -> str:
    return f"{host_name()[: MAX_NAME - len(kind) - 1]}-{kind}"
