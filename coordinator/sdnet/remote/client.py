"""The connection to one worker."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any, Self

from sdnet.context import Context
from sdnet.remote.control import Control
from sdnet.remote.dial import CONNECT_SECONDS, Dialler, dial
from sdnet.remote.errors import NoAnswer, WorkerLost
from sdnet.remote.graph import RemoteGraph
from sdnet.remote.lane import Exchange, Lanes, numbered_call
from sdnet.remote.watchdog import Watchdog
from sdnet_proto import wire
from sdnet_proto.addresses import own_addresses, split_address
from sdnet_proto.channel import open_channel
from sdnet_proto.encoding import encode_graph
from sdnet_proto.errors import SdnetError
from sdnet_proto.failures import ProtocolError, WorkerBusy, from_failure
from sdnet_proto.graph import Graph
from sdnet_proto.heap import keep_frame_memory
from sdnet_proto.key import Key, KeyRing
from sdnet_proto.reports import DeviceInfo, LoadOptions, LoadReport, MemoryReport, Speed
from sdnet_proto.sizes import KIB, MIB
from sdnet_proto.wire import Message, messages, unpack

if TYPE_CHECKING:
    from sdnet.remote.local import LocalProcess

_LINK_SECONDS, _LINK_BYTES = 0.1, 4 * MIB  # a trial that takes this long, or is this large, is the last
_HASHES_AT_ONCE = 100_000
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Link:
    bytes_per_second: float
    round_trip_seconds: float


@dataclass(frozen=True)
class WorkerStatus:
    memory: MemoryReport
    queued: int  # calls running or waiting, from all coordinators
    coordinators: int  # counting this one
    busy_seconds: float
    uptime_seconds: float
    paused: bool  # for a hot battery
    cache_bytes: int
    cache_limit_bytes: int
    models: tuple[str, ...]  # the labels of graphs whose weights are all in its cache
    loaded: tuple[str, ...]  # the keys of the graphs that its device has been given
    parts: tuple[str, ...] = ()  # those of them that are a part of a module, in words


def new_headers() -> tuple[tuple[str, str], ...]:
    """What each call says of its caller, who is known to the worker by a random name."""
    return (wire.PROTOCOL_HEADER, str(wire.PROTOCOL)), (wire.COORDINATOR_HEADER, secrets.token_hex(12))


class WorkerClient:
    """Connects to IP:PORT, or raises WorkerUnreachable. `dialling` goes to `dial`.

    Calls outlast the connections that carry them. Once the worker is lost, every call raises WorkerLost.
    """

    name: str  # a roster makes it unique among its workers
    given_name: str
    instance: str  # random for each start of the worker
    identity: str  # the same for each start, or empty
    host: str  # equal for workers that share one machine's cores and memory
    cores: tuple[int, ...]  # those it may run on
    threads: int
    device: DeviceInfo
    duty: float

    def __init__(self, address: str, key: Key, process: LocalProcess | None = None, **dialling: Any) -> None:
        self.address = self.name = address
        self.key = key
        self.process = process
        keep_frame_memory()
        self.memory: MemoryReport | None = None  # the latest that any reply has brought
        self.upload_lock = threading.Lock()
        self._lock = threading.Lock()
        self._link_lock = threading.Lock()
        self._loss: str | None = None
        self.ended_at = 0.0  # by time.monotonic
        self._callbacks: list[Callable[[WorkerClient], None]] = []
        self._speed: Speed | None = None
        self._link: Link | None = None
        self._upload_rate: float | None = None
        self._headers = new_headers()
        # A local worker that is slow to answer is on a machine that is short of memory, which no other would mend.
        patience = 6 if process else 1
        control, self.version = dial(address, key, patience * CONNECT_SECONDS, **dialling)
        work = open_channel(*split_address(address), key)
        self._control = Control(control, self._headers, lambda: self.name, self._lose)
        self.lanes = Lanes(work, self._headers, lambda: self.name, self._lose)
        self.traffic = self.lanes.traffic
        dialler = partial(Dialler, address, key, "Describe", self._headers, CONNECT_SECONDS)
        self._watchdog = Watchdog(self._control, self.lanes, dialler, self._lose)
        try:
            self._control.start()
            self._watchdog.start()
            self._describe(self._ask("Describe", messages.Empty()))
            self._control.answered.wait()
            self._check_alive()
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise NoAnswer(f"cannot use the worker at {address}: {error.reason}") from None
            raise

    def _describe(self, description: Message) -> None:
        self.name = self.given_name = wire.printable(description.name, wire.MAX_NAME).strip() or self.address
        self.instance, self.host = description.instance, description.host
        self.identity = description.identity[: wire.MAX_NAME]
        self.cores, self.threads = tuple(description.cores), description.threads or len(description.cores)
        self.device, self.duty = unpack(DeviceInfo, description.device), description.duty
        self._watchdog.description = description

    def __repr__(self) -> str:
        return f"<worker {self.name} at {self.address}{'' if self.alive else ', lost'}>"

    @property
    def alive(self) -> bool:
        return self._loss is None

    @property
    def is_local(self) -> bool:
        """Started by this coordinator. It maps the model's files in place, so they need no upload."""
        return self.process is not None

    @property
    def same_host(self) -> bool:
        return self.host == wire.host_identity()

    @property
    def is_over_network(self) -> bool:
        """Whether its traffic takes this machine's link."""
        host = split_address(self.address)[0]
        return not (self.is_local or ip_address(host).is_loopback or host in own_addresses())

    def status(self) -> WorkerStatus:
        """One round trip, which never waits behind work."""
        reply = self._ask("Report", messages.Empty())
        self.memory = unpack(MemoryReport, reply.memory)
        return unpack(WorkerStatus, reply, memory=self.memory)

    def speed(self, context: Context | None = None) -> Speed:
        """Measured by the worker once, and already lowered by its --duty."""
        if self._speed is None:
            call = numbered_call(kind=messages.Call.SPEED)
            done = self.lanes.converse(context or Context(), lambda exchange: exchange.call(call))
            self._speed = unpack(Speed, done.speed)
        return self._speed

    def link(self) -> Link:
        """Measured once, in about 0.3 s. After a large upload, the rate is that upload's."""
        with self._link_lock:
            if self._link is None:
                delay = min(self.time_padding(0) for _ in range(4))
                size = 64 * KIB
                while (seconds := self.time_padding(size) - delay) < _LINK_SECONDS and size < _LINK_BYTES:
                    size = min(
                        4 * size, _LINK_BYTES, max(2 * size, int(size * 1.5 * _LINK_SECONDS / max(seconds, 1e-6)))
                    )
                self._link = Link(size / max(seconds, 1e-4), delay)
            return Link(self._upload_rate or self._link.bytes_per_second, self._link.round_trip_seconds)

    def time_padding(self, size: int, echo: bool = False) -> float:
        """The seconds to send so many bytes. With `echo` they come back meanwhile, unless the worker is too old."""
        block = os.urandom(min(size, wire.FRAME_BYTES // 4))  # random, in case something on the way compresses

        def requests() -> Iterator[Message]:
            for start in range(0, max(size, 1), max(len(block), 1)):
                last = start + len(block) >= size
                yield messages.Request(padding={"data": block[: size - start], "last": last, "echo": echo})

        def timed(exchange: Exchange) -> float:
            began = time.perf_counter()
            exchange.send(requests())
            while exchange.receive().WhichOneof("kind") != "done":
                pass
            return time.perf_counter() - began

        return self.lanes.converse(Context(), timed)

    def note_upload(self, size: int, seconds: float) -> None:
        if size > 4 * _LINK_BYTES and seconds > 1:
            self._upload_rate = size / seconds

    def held(self, digests: Iterable[str]) -> set[str]:
        """Those of the weights that need no upload."""
        if self.is_local:
            return set(digests)
        asked, held = [bytes.fromhex(digest) for digest in digests], set()
        for start in range(0, len(asked), _HASHES_AT_ONCE):
            reply = self._ask("Holds", messages.Digests(digests=asked[start : start + _HASHES_AT_ONCE]))
            held |= {digest.hex() for digest in reply.digests}
        return held

    def forecast(
        self, graphs: Sequence[Graph], options: LoadOptions, context: Context | None = None
    ) -> tuple[list[LoadReport | SdnetError], int]:
        """How each graph would be loaded or why not, and the peak over them all."""
        requests = [messages.Request(forecast={"definition": encode_graph(graph, options)}) for graph in graphs]
        requests[-1].forecast.last = True

        def ask(exchange: Exchange) -> Message:
            exchange.send(requests)
            return exchange.receive().done

        done = self.lanes.converse(context or Context(), ask)
        if len(done.fits) != len(graphs):
            raise ProtocolError(f"{self.name} left some graphs out of its forecast")
        return [
            unpack(LoadReport, fit.load) if fit.HasField("load") else from_failure(fit.failure, self.name)
            for fit in done.fits
        ], done.peak_bytes

    def cached(self) -> dict[str, int]:
        """The bytes on its disk, by model."""
        return {each.model: each.bytes for each in self._ask("ListCache", messages.Empty()).models}

    def free_cached(self, model: str) -> int:
        return int(self._ask("FreeCache", messages.CachedModel(model=model)).bytes)

    def share_keys(self, ring: KeyRing) -> KeyRing:
        """Give the worker these keys, and get all that it then holds."""
        reply = self._control.ask("ShareKeys", messages.Keys(keys=ring.texts, revoked=ring.revoked))
        return KeyRing.parse(reply.keys, reply.revoked)

    def reset_peak(self) -> None:
        self._ask("ResetPeak", messages.Empty())

    def graph(self, graph: Graph, options: LoadOptions | None = None, label: str = "", part: str = "") -> RemoteGraph:
        """Sends nothing yet. `label`, such as "sd15 unet", names the cached weights in `sdnet workers`.

        `part` names the graph there, if it is a part of a module.
        """
        return RemoteGraph(self, graph, options or LoadOptions(), label, part)

    def release(self, handle: bytes) -> None:
        with contextlib.suppress(WorkerLost, WorkerBusy):
            self._ask("Release", messages.Handle(handle=handle))

    def _ask(self, method: str, request: Message) -> Any:
        reply = self._control.ask(method, request)
        self.traffic.add(sent=request.ByteSize(), received=reply.ByteSize())
        return reply

    def on_lost(self, callback: Callable[[WorkerClient], None]) -> None:
        """Called once, from any thread, and at once if the worker is lost already. `close` does not call it."""
        with self._lock:
            if self.alive:
                self._callbacks.append(callback)
                return
        callback(self)

    def drop(self, reason: str) -> None:
        """Treat the worker as lost."""
        self._lose(reason)

    def _check_alive(self) -> None:
        if self._loss is not None:
            raise WorkerLost(self.name, self._loss)

    def _lose(self, reason: str) -> WorkerLost:
        callbacks = self._end(reason)
        if callbacks is not None:
            log.debug("lost the worker %s: %s", self.name, reason)
            # The caller may hold locks that the callbacks want.
            threading.Thread(target=self._after_loss, args=(callbacks,), name="worker-lost", daemon=True).start()
        return WorkerLost(self.name, self._loss or reason)

    def _after_loss(self, callbacks: list[Callable[[WorkerClient], None]]) -> None:
        self._disconnect(0)
        for callback in callbacks:
            callback(self)

    def _end(self, reason: str) -> list[Callable[[WorkerClient], None]] | None:
        """The callbacks, for the first to end the connection."""
        with self._lock:
            if not self.alive:
                return None
            self._loss, self.ended_at = reason, time.monotonic()
            callbacks, self._callbacks = self._callbacks, []
        self._watchdog.stop()
        self._control.close()
        self.lanes.close()
        return callbacks

    def _disconnect(self, wait_seconds: float) -> None:
        self._control.disconnect(wait_seconds)
        self.lanes.disconnect()
        if self.process:
            self.process.stop(wait_seconds * 3)

    def close(self) -> None:
        """A local worker ends. Any other keeps the graphs warm for a while."""
        if self._end("it was closed") is not None:
            self._disconnect(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
