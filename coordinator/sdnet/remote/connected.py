"""The table of a roster's connected workers, which local and remote workers both join."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from sdnet.remote.client import WorkerClient
from sdnet.remote.saved import SavedWorkers
from sdnet_proto.errors import Cancelled

_CLOSING_SECONDS = 3.0
log = logging.getLogger(__name__)


class ConnectedWorkers:
    """Holds one client for each worker process, and gives each a name of its own.

    `changed` guards the state of all the parts of a roster, and is notified whenever any of it changes.
    """

    def __init__(self, saved: SavedWorkers) -> None:
        self.changed = threading.Condition()
        self.closed = False
        self._saved = saved
        self._clients: dict[str, WorkerClient] = {}  # by instance
        self._subscribers: list[Callable[[], None]] = []
        self._threads: WeakSet[threading.Thread] = WeakSet()

    def alive(self) -> list[WorkerClient]:
        with self.changed:
            return sorted((client for client in self._clients.values() if client.alive), key=lambda client: client.name)

    def find(self, instance: str) -> WorkerClient | None:
        client = self._clients.get(instance)
        return client if client and client.alive else None

    def find_local(self, kind: str, index: int) -> WorkerClient | None:
        for client in self.alive():
            if client.is_local and (client.device.kind, client.device.index) == (kind, index):
                return client
        return None

    def admit(self, client: WorkerClient) -> WorkerClient:
        """Return the client to use for this worker. Another may have reached it first, by another address."""
        with self.changed:
            device = client.device
            earlier = self.find_local(device.kind, device.index) if client.is_local else self.find(client.instance)
            admitted = not self.closed and earlier is None
            if admitted:
                client.name = self._unique_name(client)
                self._clients[client.instance] = client
                self.changed.notify_all()
        if not admitted:
            client.close()
            if earlier is None:
                raise Cancelled
            return earlier
        self._remember_names(client.given_name)
        if client.name != client.given_name:
            log.warning(
                "two workers are named %s; the one at %s is %s here", client.given_name, client.address, client.name
            )
        log.debug("the worker %s at %s has joined: %s", client.name, client.address, client.device.name)
        client.on_lost(self._on_lost)
        self._publish()
        return client

    def _unique_name(self, client: WorkerClient) -> str:
        """The name that it had before, or else the first of phone, phone-2... that no other device has or had."""
        numbered = self._saved.numbered_names(client.given_name) if client.identity else {}
        earlier = numbered.pop(client.identity, client.given_name)
        taken = {name.lower() for name in numbered.values()} | {other.name.lower() for other in self.alive()}
        names = itertools.chain([earlier], (f"{client.given_name}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name.lower() not in taken)

    def _remember_names(self, given_name: str) -> None:
        """Only a clash is remembered, so a device that replaces another of the same name takes that name."""
        namesakes = [worker for worker in self.alive() if worker.given_name.lower() == given_name.lower()]
        if len(namesakes) < 2:
            return
        identities = [worker.identity for worker in namesakes]
        for worker in namesakes:
            if worker.name != worker.given_name and worker.identity and identities.count(worker.identity) == 1:
                self._saved.remember_name(worker.identity, worker.given_name, worker.name)

    def _on_lost(self, client: WorkerClient) -> None:
        with self.changed:
            if self._clients.get(client.instance) is client:
                del self._clients[client.instance]
            self.changed.notify_all()
        self._publish()

    def subscribe(self, callback: Callable[[], None]) -> None:
        self._subscribers.append(callback)

    def _publish(self) -> None:
        for callback in list(self._subscribers):
            callback()

    def start_thread(self, target: Callable[..., None], *arguments: object) -> None:
        """Start a thread that `join_threads` waits for. Nothing is started once the table is closed."""
        with self.changed:
            if not self.closed:
                thread = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True)
                thread.start()
                self._threads.add(thread)

    def close(self) -> list[WorkerClient]:
        """Admit no more workers, and return the clients for the caller to close."""
        with self.changed:
            self.closed = True
            clients = list(self._clients.values())
            self._clients = {}
            self.changed.notify_all()
        return clients

    def join_threads(self) -> None:
        """A thread that is inside a native library when the interpreter exits can abort the process."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))
