"""The workers within reach: given, saved, announced, or started here."""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self
from weakref import WeakSet

from sdnet.remote import pairing
from sdnet.remote.client import WorkerClient
from sdnet.remote.devices import KINDS, local_devices
from sdnet.remote.dial import JOIN_REMEDY, resolve
from sdnet.remote.errors import NoAnswer, OtherKey, WorkerUnreachable
from sdnet.remote.local import LocalProcess
from sdnet.remote.names import name_for, remember_names
from sdnet.remote.saved import SavedWorkers
from sdnet_proto.addresses import confined_interface, join_address, split_address
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.key import Key, KeyRing
from sdnet_proto.membership import Membership
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.wire import version_problem

if TYPE_CHECKING:
    from sdnet.remote.browser import Browser
    from sdnet_proto.discovery import Record

_FIRST_RETRY, _LAST_RETRY, _LAST_RETRY_OF_SAVED = 0.25, 2.0, 20.0
_LOOKUP_SECONDS = 5.0  # between lookups of a given name, whose addresses may come and go
_GRACE_SECONDS = 0.7  # that `settle` gives to addresses which nobody asked for
OUTAGE_SECONDS = 10.0  # a worker that was asked for may be silent this long, as on Wi-Fi, before it counts as absent
_MAX_TARGETS = 512
_CLOSING_SECONDS = 3.0
log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Target:
    """An IP:PORT that is dialled whenever its worker is not connected."""

    address: str
    sources: set[str] = field(default_factory=set)  # "saved", "given NAME" or "announced SERVICE"
    instance: str = ""  # of the worker that was last announced or met here
    tag: str = ""  # of that worker's main key
    problem: SdnetError | None = None
    failed_at: float = 0.0
    dialling: bool = False
    tried: bool = False
    due: float = 0.0
    delay: float = _FIRST_RETRY


class Roster:
    """Returns at once, and connects and reconnects in the background. The other settings are for local workers.

    SDNET_WORKERS adds addresses, separated by commas; those may be absent. A machine with no key does not browse.
    A key that the machine gains or gives up meanwhile takes effect at once.
    """

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
    ) -> None:
        self._required = [join_address(*split_address(address)) for address in addresses]
        standing = [
            join_address(*split_address(each)) for each in re.findall(r"[^\s,]+", os.getenv("SDNET_WORKERS", ""))
        ]
        self._membership, self._local_key = Membership(), Key.generate()
        self._ring = KeyRing()  # the keys that the targets were chosen by
        self._discovers = discover
        self._local_settings = {"threads": threads, "max_memory": max_memory, "max_alloc": max_alloc}
        self._changed = threading.Condition()
        self._clients: dict[str, WorkerClient] = {}  # by instance
        self._targets: dict[str, _Target] = {}
        self._given: dict[str, list[str] | str | None] = {}  # a name's addresses, or why it has none; None until known
        self._records: dict[str, Record] = {}  # by service
        self._strangers: dict[str, tuple[str, str]] = {}  # by service: the address and what is wrong
        self._local_locks: dict[str, threading.Lock] = {}
        self._local_aliases: dict[str, WorkerClient] = {}
        self._starting: set[LocalProcess] = set()
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._subscribers: list[Callable[[], None]] = []
        self._closed = self._settled = False
        self._on_loopback_only = _is_loopback(confined_interface() or "")
        self._browser: Browser | None = None
        self._saved = SavedWorkers()
        self._stop = threading.Event()
        self._apply_keys()
        for address in (*self._required, *standing):
            self._add_given(address)
        self._start(self._keep_dialling)
        self._start(self._membership.watch, self._on_keys_changed, self._stop)
        atexit.register(self.close)

    def workers(self) -> list[WorkerClient]:
        """Those that are alive now, with the local ones that have been started."""
        with self._changed:
            return sorted((client for client in self._clients.values() if client.alive), key=lambda client: client.name)

    def settle(self) -> list[WorkerClient]:
        """Wait for the first round of connecting. Raises WorkerUnreachable if an address that was given failed."""
        if not self._settled:
            for address in self._required:
                self._await_given(address)
            if self._browser:
                self._browser.wait_for_answers()
            with self._changed:
                self._changed.wait_for(lambda: not self._untried("saved", "announced", "given"), _GRACE_SECONDS)
                self._changed.wait_for(lambda: not self._untried("announced", "given"), 2 * _GRACE_SECONDS)
            self._settled = True
        return self.workers()

    def _untried(self, *sources: str) -> bool:
        return None in self._given.values() or any(
            not target.tried
            and not self._connected(target)
            and any(each.startswith(sources) for each in target.sources)
            for target in self._targets.values()
        )

    def wait_for(self, wanted: Callable[[WorkerClient], bool], seconds: float) -> WorkerClient | None:
        deadline = time.monotonic() + seconds
        while True:
            seen = self.workers()
            found = next(filter(wanted, seen), None)
            with self._changed:
                left = deadline - time.monotonic()
                if found or self._closed or left <= 0:
                    return found
                if self.workers() == seen:
                    self._changed.wait(left)

    @property
    def may_grow(self) -> bool:
        """Whether a worker that is not connected could still turn up."""
        with self._changed:
            return self._browser is not None or not all(map(self._connected, self._targets.values()))

    def await_return(self, lost: WorkerClient, seconds: float, cancelled: Callable[[], bool]) -> bool:
        """Whether the same process is connected again in time. The wait ends early if its address refuses."""
        began = time.monotonic()
        with self._changed:
            while not (self._closed or cancelled()):
                target, client = self._targets.get(lost.address), self._clients.get(lost.instance)
                if client and client.alive:
                    return True
                if target is None or self._connected(target) or time.monotonic() > began + seconds:
                    return False
                if target.problem and target.failed_at >= lost.ended_at and not isinstance(target.problem, NoAnswer):
                    return False
                self._changed.wait(0.1)
        raise Cancelled

    def connect(self, address: str) -> WorkerClient:
        """The worker at HOST:PORT, or WorkerUnreachable. The address is redialled from then on."""
        address = join_address(*split_address(address))
        self._add_given(address)
        with self._changed:
            for target in self._targets_of(address):
                if not self._connected(target):
                    target.tried, target.due = False, 0.0
            self._changed.notify_all()
        return self._await_given(address)

    def problems(self) -> dict[str, str]:
        """Why each address that was given or announced cannot be used."""
        with self._changed:
            problems = {name: found for name, found in self._given.items() if isinstance(found, str)}
            problems.update(self._strangers.values())
            for target in self._targets.values():
                if target.problem and target.sources != {"saved"} and not self._connected(target):
                    problems[target.address] = str(target.problem)
            return problems

    def subscribe(self, callback: Callable[[], None]) -> None:
        """Called, from any thread, after a worker has joined or been lost."""
        self._subscribers.append(callback)

    def share_keys(self) -> None:
        """Give every connected worker this machine's keys, take in theirs, and drop those whose key is gone."""
        for client in self.workers():
            if not client.is_local:
                with suppress(SdnetError):  # it is asked again when it next connects
                    pairing.share_keys(client, self._membership)

    def _on_keys_changed(self) -> None:
        self._apply_keys()
        self.share_keys()

    def _apply_keys(self) -> None:
        """Look again at every address and announcement, since other workers may now be ours."""
        with self._changed:
            if self._closed or self._ring == self._membership.ring:
                return
            had_keys = bool(self._ring.keys)
            self._ring = self._membership.ring
            if not had_keys:
                for address in self._given:
                    self._given[address] = None
                    self._start(self._keep_looking_up, address)
            if self._discovers:
                from sdnet.remote.browser import Browser

                self._browser = self._browser or Browser(self._on_record)
                saved = self._saved.addresses(self._ring.tags)
                self._withdraw("saved", keep=list(saved))
                for address in filter(self._may_discover, saved):
                    self._aim(address, "saved", tag=saved[address])
            for service, record in list(self._records.items()):
                self._on_record(service, record)
            for target in self._targets.values():
                if isinstance(target.problem, OtherKey):
                    target.tried, target.due = False, 0.0
            self._changed.notify_all()

    def local_devices(self, kinds: Sequence[str] = KINDS) -> list[DeviceInfo]:
        """Quick after the first time on a machine. It starts no worker."""
        return local_devices(kinds)

    def local(self, device: str | DeviceInfo) -> WorkerClient:
        """The local worker for a device, started if none lives. Call it from several threads to start several."""
        spec = device.strip().lower() if isinstance(device, str) else f"{device.kind}:{device.index}"
        with self._local_locks.setdefault(spec, threading.Lock()):
            client = self._local_aliases.get(spec) or self._live_local(spec)
            if client is None or not client.alive:
                client = self._local_aliases[spec] = self._live_local(spec) or self._start_local(spec)
            return client

    def _live_local(self, spec: str) -> WorkerClient | None:
        for client in self.workers():
            kind, index = client.device.kind, client.device.index
            # A bare kind of GPU means the best one, which need not be the first.
            if client.is_local and (spec == f"{kind}:{index}" or spec == kind == "cpu"):
                return client
        return None

    def _start_local(self, spec: str) -> WorkerClient:
        process = LocalProcess(self._local_key, {"device": spec, **self._local_settings})
        self._starting.add(process)
        try:
            if self._closed:
                raise Cancelled
            client = WorkerClient(process.wait_for_address(), self._local_key, process)
        except BaseException:
            process.stop(0)
            if self._closed:
                raise Cancelled from None
            raise
        finally:
            self._starting.discard(process)
        device = client.device
        client.given_name = f"local-{device.kind}{f':{device.index}' if device.index else ''}"
        return self._admit(client)

    def _admit(self, client: WorkerClient) -> WorkerClient:
        """The client that stands for this worker: another may have reached it first, by another address."""
        with self._changed:
            twin = self._clients.get(client.instance)
            if client.is_local:
                twin = self._live_local(f"{client.device.kind}:{client.device.index}")
            admitted = not self._closed and not (twin and twin.alive)
            if admitted:
                client.name = name_for(client, self.workers(), self._saved)
                self._clients[client.instance] = client
                self._changed.notify_all()
        if not admitted:
            client.close()
            if twin is None:
                raise Cancelled
            return twin
        remember_names(client, self.workers(), self._saved)
        if client.name != client.given_name:
            log.warning(
                "two workers are named %s; the one at %s is %s here", client.given_name, client.address, client.name
            )
        log.debug("the worker %s at %s has joined: %s", client.name, client.address, client.device.name)
        client.on_lost(self._on_lost)
        self._publish()
        return client

    def _on_lost(self, client: WorkerClient) -> None:
        with self._changed:
            if self._clients.get(client.instance) is client:
                del self._clients[client.instance]
            self._changed.notify_all()
        self._publish()

    def _publish(self) -> None:
        for callback in list(self._subscribers):
            callback()

    def _add_given(self, address: str) -> None:
        with self._changed:
            if address in self._given:
                return
            self._given[address] = None
            if not self._ring.keys:
                self._given[address] = f"cannot use the worker at {address}: this machine has no key; {JOIN_REMEDY}"
                return
        self._start(self._keep_looking_up, address)

    def _keep_looking_up(self, address: str) -> None:
        source = f"given {address}"
        while not self._closed:
            try:
                found = resolve(address)
            except WorkerUnreachable as problem:
                with self._changed:
                    if not isinstance(self._given[address], list):
                        self._given[address] = str(problem)
                    self._changed.notify_all()
            else:
                with self._changed:
                    self._given[address] = found
                    self._withdraw(source, keep=found)
                    for each in found:
                        self._aim(each, source)
                if found == [address]:
                    return
            with self._changed:
                self._changed.wait_for(lambda: self._closed, _LOOKUP_SECONDS)

    def _targets_of(self, address: str) -> list[_Target]:
        found = self._given[address]
        return [self._targets[each] for each in found if each in self._targets] if isinstance(found, list) else []

    def _await_given(self, address: str) -> WorkerClient:
        deadline = time.monotonic() + OUTAGE_SECONDS
        with self._changed:
            while not self._closed:
                found, targets = self._given[address], self._targets_of(address)
                if isinstance(found, str):
                    raise WorkerUnreachable(found)
                if client := next(filter(None, map(self._connected, targets)), None):
                    return client
                hopeful = time.monotonic() < deadline and any(isinstance(each.problem, NoAnswer) for each in targets)
                if targets and not hopeful and all(target.tried and target.problem for target in targets):
                    raise WorkerUnreachable(str(targets[0].problem).replace(targets[0].address, address))
                self._changed.wait(1)
        raise Cancelled

    def _on_record(self, service: str, record: Record | None) -> None:
        with self._changed:
            self._records.pop(service, None)
            self._strangers.pop(service, None)
            hosts = [join_address(host, record.port) for host in record.hosts] if record else []
            addresses = list(filter(self._may_discover, hosts))
            if record is None or not addresses:
                self._withdraw(f"announced {service}", keep=())
                return
            if len(self._records) < _MAX_TARGETS:
                self._records[service] = record
            problem = self._problem_with(record)
            self._withdraw(f"announced {service}", keep=() if problem else addresses)
            if problem is None:
                for address in addresses:
                    self._aim(address, f"announced {service}", record.instance, record.cluster)
            elif len(self._strangers) < _MAX_TARGETS:
                self._strangers[service] = addresses[0], problem

    def _problem_with(self, record: Record) -> str | None:
        tags = {record.cluster, *record.other_tags}
        if tags.intersection(self._ring.tags):
            problem = version_problem(record.name, record.protocol)
            if problem:
                log.warning("%s", problem)
            return problem
        if tags.intersection(self._ring.revoked):
            remedy = "run `sdnet key` here, and then `sdnet join KEY` on its machine"
            return f"the worker {record.name} has a key that was revoked; if you still trust it, {remedy}"
        return f"the worker {record.name} has another cluster's key; if it is yours, {JOIN_REMEDY}"

    def _may_discover(self, address: str) -> bool:
        return not self._on_loopback_only or _is_loopback(split_address(address)[0])

    def _aim(self, address: str, source: str, instance: str = "", tag: str = "") -> None:
        with self._changed:
            if instance and address not in self._targets and len(self._targets) >= _MAX_TARGETS:
                return
            target = self._targets.setdefault(address, _Target(address))
            if source not in target.sources:
                target.sources.add(source)
                target.due, target.delay = 0.0, _FIRST_RETRY
            if instance and not self._connected(target):
                target.instance = instance
            target.tag = tag or target.tag
            self._changed.notify_all()

    def _withdraw(self, source: str, keep: Sequence[str]) -> None:
        for target in list(self._targets.values()):
            if target.address not in keep:
                target.sources.discard(source)
                if not target.sources:
                    del self._targets[target.address]

    def _connected(self, target: _Target) -> WorkerClient | None:
        client = self._clients.get(target.instance)
        return client if client and client.alive else None

    def _keep_dialling(self) -> None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                idle = [each for each in self._targets.values() if not each.dialling and not self._connected(each)]
                for target in idle:
                    if target.due <= now:
                        target.dialling = True
                        self._start(self._dial, target)
                self._changed.wait(min((each.due - now for each in idle if each.due > now), default=None))

    def _dial(self, target: _Target) -> None:
        client, problem, began = None, None, time.monotonic()
        expected = target.sources != {"saved"} or bool(target.instance)
        try:
            dialled = pairing.connect(
                target.address, self._membership, target.tag, insistent=expected, cancelled=lambda: self._closed
            )
            self._apply_keys()  # before this one counts as connected, so that `settle` waits for those that it leads to
            client = self._admit(dialled)
            if client.key not in self._membership.ring.keys:  # it was given up during the dialling
                client.drop(pairing.KEY_GIVEN_UP)
        except SdnetError as error:
            problem = error.with_traceback(None)
        finally:
            with self._changed:
                target.dialling, target.tried, target.problem = False, True, problem
                target.failed_at = time.monotonic()
                longest = _LAST_RETRY if expected else _LAST_RETRY_OF_SAVED
                target.delay = _FIRST_RETRY if client else min(2 * target.delay, longest)
                target.due = began + target.delay
                if client:
                    target.instance, target.tag = client.instance, client.key.tag
                    if not any(source.startswith("given") for source in target.sources):
                        target.sources.add("saved")  # it may outlast its announcement
                self._changed.notify_all()
        if client and client.address == target.address:
            self._saved.remember(target.address, client.given_name, client.key.tag)

    def _start(self, target: Callable[..., None], *arguments: object) -> None:
        with self._changed:
            if not self._closed:
                thread = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True)
                thread.start()
                self._threads.add(thread)

    def close(self) -> None:
        """Local workers end. Others keep their models warm for the next coordinator."""
        with self._changed:
            self._closed = True
            clients, self._clients = list(self._clients.values()), {}
            self._changed.notify_all()
        self._stop.set()
        atexit.unregister(self.close)
        if self._browser:
            self._browser.close()
        for process in list(self._starting):
            process.stop(0)
        for client in clients:
            client.close()
        # A thread that is inside a native library when the interpreter exits can abort the process.
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host == "::1"
