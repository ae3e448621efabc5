"""The roster: every worker within reach, whether it was given, saved, announced, or started on this machine."""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from sdnet.remote.client import WorkerClient
from sdnet.remote.connected import ConnectedWorkers
from sdnet.remote.errors import ProtocolMismatch
from sdnet.remote.local_workers import LocalWorkers
from sdnet.remote.remote_workers import ANNOUNCED, GIVEN, SAVED, RemoteWorkers, share_keys
from sdnet.remote.saved import SavedWorkers
from sdnet_proto.addresses import join_address, split_address
from sdnet_proto.device_kinds import DEVICE_KINDS
from sdnet_proto.errors import SdnetError
from sdnet_proto.gpus import Gpu
from sdnet_proto.key import Membership
from sdnet_proto.reports import DeviceInfo
from sdnet_worker.device_choice import local_gpus
from sdnet_worker.device_lists import local_devices

if TYPE_CHECKING:
    from sdnet.remote.mdns import AnnouncedWorkers

OUTAGE_SECONDS = 10.0  # a worker that was asked for may be silent this long, as on Wi-Fi, before it counts as absent
_GRACE_SECONDS = 0.7  # how long `settle` waits for the addresses that nobody asked for
log = logging.getLogger(__name__)


def _normalised(address: str) -> str:
    return join_address(*split_address(address))


class Roster:
    """Connects and reconnects to workers in the background. The constructor returns at once.

    SDNET_WORKERS adds addresses, separated by commas, whose workers may be absent. A machine with no key does not look
    for announcements. A key that the machine gains or gives up meanwhile takes effect at once.

    `threads`, `max_memory` and `max_alloc` are for local workers. A worker of another protocol version is reported in
    a warning, unless `warn` is false because the caller shows `problems` itself.

    With `keep_warm`, it uses this machine's warm workers, and its local workers stay for that many seconds after it
    has closed. With None, they are its own and end with it.
    """

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        warn: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
        keep_warm: float | None = None,
    ) -> None:
        self._required = [_normalised(address) for address in addresses]
        optional = [_normalised(address) for address in re.findall(r"[^\s,]+", os.getenv("SDNET_WORKERS", ""))]
        self._discovers = discover
        self._warns = warn
        self._warned: set[str] = set()  # the addresses of the workers whose protocol has been reported
        self._settled = False
        self._stop = threading.Event()
        self._membership = Membership()
        saved = SavedWorkers()
        self._connected = ConnectedWorkers(saved)
        self._changed = self._connected.changed
        settings = {"threads": threads, "max_memory": max_memory, "max_alloc": max_alloc}
        self._local = LocalWorkers(self._connected, settings, keep_warm)
        self._remote = RemoteWorkers(self._connected, self._membership, saved, self._apply_keys, self._warn_of_versions)
        self._announced: AnnouncedWorkers | None = None
        self._apply_keys()
        for address in (*self._required, *optional):
            self._remote.add_given(address)
        self._connected.start_thread(self._remote.keep_dialling)
        self._connected.start_thread(self._membership.watch, self._on_keys_changed, self._stop)
        atexit.register(self.close)

    def workers(self) -> list[WorkerClient]:
        """The workers that are alive now, by name. Local ones are included once they have been started."""
        return self._connected.alive()

    def settle(self) -> list[WorkerClient]:
        """Wait for the first round of connecting. Raises WorkerUnreachable if an address that was given failed."""
        if not self._settled:
            for address in self._required:
                self._remote.await_given(address, OUTAGE_SECONDS)
            if self._announced:
                self._announced.wait_for_answers()
            with self._changed:
                self._changed.wait_for(lambda: self._remote.has_tried(SAVED, ANNOUNCED, GIVEN), _GRACE_SECONDS)
                self._changed.wait_for(lambda: self._remote.has_tried(ANNOUNCED, GIVEN), 2 * _GRACE_SECONDS)
            self._settled = True
            self._warn_of_versions()
        return self.workers()

    def wait_for(self, wanted: Callable[[WorkerClient], bool], seconds: float) -> WorkerClient | None:
        """The first worker that is wanted, or None if none has connected in time."""
        deadline = time.monotonic() + seconds
        while True:
            seen = self.workers()
            found = next(filter(wanted, seen), None)
            with self._changed:
                left = deadline - time.monotonic()
                if found or self._connected.closed or left <= 0:
                    return found
                if self.workers() == seen:
                    self._changed.wait(left)

    @property
    def may_grow(self) -> bool:
        """Whether a worker that is not connected could still turn up."""
        return self._announced is not None or not self._remote.all_connected

    def await_return(self, lost: WorkerClient, seconds: float, cancelled: Callable[[], bool]) -> bool:
        """Whether the same process is connected again in time. The wait ends early if its address refuses."""
        return self._remote.await_return(lost, seconds, cancelled)

    def connect(self, address: str) -> WorkerClient:
        """Return the worker at HOST:PORT, or raise WorkerUnreachable. The address is redialled from then on."""
        address = _normalised(address)
        self._remote.add_given(address)
        self._remote.dial_now(address)
        return self._remote.await_given(address, OUTAGE_SECONDS)

    def local_devices(self, kinds: Sequence[str] = tuple(DEVICE_KINDS)) -> list[DeviceInfo]:
        """This machine's devices. It starts no worker, and is quick after the first time on a machine."""
        return local_devices(kinds)

    def local_gpus(self, place: str) -> list[Gpu]:
        """This machine's GPUs that a place stands for. Each is there once, with its drivers in the order of use."""
        return local_gpus(place)

    def local(self, device: str | DeviceInfo | Gpu) -> WorkerClient:
        """The local worker for a device, which is started if need be. Several threads may start several at once."""
        return self._local.worker_for(device)

    def subscribe(self, callback: Callable[[], None]) -> None:
        """The callback is called, from any thread, after a worker has joined or been lost."""
        self._connected.subscribe(callback)

    def errors(self) -> dict[str, SdnetError]:
        """Why each address that was given or announced cannot be used."""
        return {addresses[0]: error for addresses, error in self._unusable().items()}

    def problems(self) -> dict[str, str]:
        """The same as `errors`, in the words for a terminal."""
        return {address: str(error) for address, error in self.errors().items()}

    def _unusable(self) -> dict[tuple[str, ...], SdnetError]:
        """A worker that was both dialled and announced is listed once."""
        with self._changed:
            dialled = self._remote.errors()
            announced = self._announced.errors() if self._announced else {}
        unusable = {addresses: error for addresses, error in announced.items() if dialled.keys().isdisjoint(addresses)}
        return unusable | {(address,): error for address, error in dialled.items()}

    def _warn_of_versions(self) -> None:
        """This waits for `settle`, which raises the same sentence as an error if the worker was asked for."""
        if not (self._warns and self._settled):
            return
        with self._changed:
            mismatched = {key: error for key, error in self._unusable().items() if isinstance(error, ProtocolMismatch)}
            new = [error for addresses, error in mismatched.items() if self._warned.isdisjoint(addresses)]
            self._warned = {address for addresses in mismatched for address in addresses}
        for error in new:
            log.warning("%s", error)

    def share_keys(self) -> None:
        """Give every connected worker this machine's keys, take in theirs, and drop those whose key is gone."""
        for client in self.workers():
            if not client.is_local:
                with suppress(SdnetError):  # it is asked again when it next connects
                    share_keys(client, self._membership)

    def _on_keys_changed(self) -> None:
        self._apply_keys()
        self.share_keys()

    def _apply_keys(self) -> None:
        """Look again at every address and announcement, since other workers may now belong to this cluster."""
        with self._changed:
            ring = self._membership.ring
            if self._connected.closed or ring == self._remote.ring:
                return
            self._remote.use_keys(ring)
            if self._discovers:
                from sdnet.remote.mdns import AnnouncedWorkers  # imported late, since zeroconf is slow to load

                self._announced = self._announced or AnnouncedWorkers(self._remote, self._warn_of_versions)
                self._remote.add_saved()
                self._announced.reconsider()

    def close(self) -> None:
        """Local workers end, unless they are kept warm. Others keep their models for the next coordinator."""
        clients = self._connected.close()
        self._stop.set()
        atexit.unregister(self.close)
        if self._announced:
            self._announced.close()
        self._local.stop_starting()
        for client in clients:
            client.close()
        self._connected.join_threads()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
