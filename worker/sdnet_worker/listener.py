"""A worker's port and its announcement, both of which follow the machine's keys."""

from __future__ import annotations

import logging
import socket
import threading

from sdnet_proto.addresses import DEFAULT_PORT, confined_interface, join_address, own_addresses
from sdnet_proto.channel import listen, open_server
from sdnet_proto.errors import SdnetError
from sdnet_proto.key import Key
from sdnet_proto.membership import Membership
from sdnet_worker.service import Service
from sdnet_worker.settings import Settings

_EVERYWHERE = ("0.0.0.0", "::")
_SPARE_PORTS = 32
log = logging.getLogger(__name__)


class Listener:
    """It takes its port at once, and answers from `start` on."""

    def __init__(self, settings: Settings, membership: Membership, service: Service) -> None:
        self._settings, self._membership, self._service = settings, membership, service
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
        for port in [*range(DEFAULT_PORT, DEFAULT_PORT + _SPARE_PORTS), 0] if wanted is None else [wanted]:
            if bound := listen(self._server, self._host, port, self._keys):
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

    def _announce(self) -> None:
        if not self._settings.announce:
            return
        from sdnet_proto.discovery import Record
        from sdnet_worker.announcer import announce

        main, *others = (key.tag for key in self._keys())
        record = Record(self._service.name, self._service.instance, main, (), self.port, other_tags=tuple(others))
        stop = threading.Event()
        thread = threading.Thread(target=announce, args=(record, self._hosts, stop), name="announce", daemon=True)
        self._announcer = thread, stop
        thread.start()

    def _hosts(self) -> list[str]:
        if self._host not in _EVERYWHERE:
            return [self._host]
        confined = confined_interface()
        return [confined] if confined and confined not in _EVERYWHERE else own_addresses()


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SdnetError(f"cannot listen on {host[:80]!r}: --host takes an address of this machine") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
