"""One worker as the cluster sees it: what it is, how fast it and its link are, and the graphs to run on it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from operator import attrgetter

from sdnet.context import Context
from sdnet.remote.graph import RemoteGraph
from sdnet.remote.local_process import LocalProcess
from sdnet.remote.work import Exchange, numbered_call
from sdnet.remote.worker_connection import WorkerConnection
from sdnet_proto import wire
from sdnet_proto.addresses import own_addresses, split_address
from sdnet_proto.encoding import encode_graph
from sdnet_proto.errors import SdnetError
from sdnet_proto.failures import ProtocolError, from_failure
from sdnet_proto.graph import Graph
from sdnet_proto.key import Key, KeyRing
from sdnet_proto.reports import DeviceInfo, LoadOptions, LoadReport, MemoryReport, Speed
from sdnet_proto.sizes import KIB, MIB
from sdnet_proto.wire import Message, messages, unpack

# The link is timed with ever larger messages, until one takes this long or is this large.
_LINK_SECONDS = 0.1
_LINK_BYTES = 4 * MIB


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


class WorkerClient(WorkerConnection):
    """A connected worker. Any thread may call it."""

    def __init__(
        self,
        address: str,
        key: Key,
        process: LocalProcess | None = None,
        *,
        insistent: bool = True,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(address, key, process, insistent=insistent, cancelled=cancelled)
        description = self._description
        self.given_name = self.name  # what it calls itself
        self.instance: str = description.instance  # random for each start of the worker
        self.identity: str = description.identity[: wire.MAX_NAME]  # the same for each start, or empty
        self.host: str = description.host  # equal for workers that share one machine's cores and memory
        self.cores: tuple[int, ...] = tuple(description.cores)  # those that it may run on
        self.threads: int = description.threads or len(description.cores)
        self.device = unpack(DeviceInfo, description.device)
        self.duty: float = description.duty
        self._speed: Speed | None = None
        self._asked_wide = False
        self._link = Link(*process.link) if process and process.link else None
        self._link_lock = threading.Lock()

    @property
    def same_host(self) -> bool:
        return self.host == wire.host_identity()

    @property
    def is_tab(self) -> bool:
        """Whether its device is a browser tab. The worker then passes all work on over a further link."""
        return self.host.startswith(wire.TAB_HOST_PREFIX)

    @property
    def is_over_network(self) -> bool:
        """Whether its traffic takes this machine's link."""
        if self.is_local:
            return False
        host = split_address(self.address)[0]
        return self.is_tab or not (ip_address(host).is_loopback or host in own_addresses())

    def status(self) -> WorkerStatus:
        """This takes one round trip, which never waits behind work."""
        reply = self._ask("Report", messages.Empty())
        self.memory = unpack(MemoryReport, reply.memory)
        return unpack(WorkerStatus, reply, memory=self.memory)

    def speed(self, context: Context | None = None, wide: bool = False) -> Speed:
        """The worker measures its speed once. The figures already allow for its --duty.

        With `wide`, it also measures the rates at a transformer's widths, which takes a few seconds more.
        """
        if self._speed is None or (wide and not self._asked_wide):
            call = numbered_call(kind=messages.Call.SPEED, wide=wide)
            done = self.work.converse(context or Context(), lambda exchange: exchange.call(call))
            self._speed = unpack(Speed, done.speed)
            self._asked_wide = wide
        return self._speed

    def link(self) -> Link:
        """The link is measured once, in about 0.3 s. After a large upload, the rate is that upload's."""
        with self._link_lock:
            if self.is_tab:
                # An upload ends at the tab's worker, so it cannot correct the rate. Hence the tab is given two tries,
                # of which the first also makes the browser open its connections.
                self._link = self._link or max(
                    self._measure_link(), self._measure_link(), key=attrgetter("bytes_per_second")
                )
                return self._link
            if self._link is None:
                self._link = self._measure_link()
                if self.process:
                    self.process.remember_link(self._link.bytes_per_second, self._link.round_trip_seconds)
            return Link(self.upload_rate or self._link.bytes_per_second, self._link.round_trip_seconds)

    def _measure_link(self) -> Link:
        delay = min(self.time_padding(0) for _ in range(4))
        size = 64 * KIB
        while (seconds := self.time_padding(size) - delay) < _LINK_SECONDS and size < _LINK_BYTES:
            enough = int(size * 1.5 * _LINK_SECONDS / max(seconds, 1e-6))
            size = min(max(enough, 2 * size), 4 * size, _LINK_BYTES)
        return Link(size / max(seconds, 1e-4), delay)

    def time_padding(self, size: int, echo: bool = False) -> float:
        """The seconds that it takes to send so many bytes. With `echo`, the worker sends them back meanwhile."""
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

        return self.work.converse(Context(), timed)

    def forecast(
        self, graphs: Sequence[Graph], options: LoadOptions, context: Context | None = None
    ) -> tuple[list[LoadReport | SdnetError], int]:
        """Ask how each graph would be loaded, or why it would not. The second result is the peak over them all."""
        requests = [messages.Request(forecast={"definition": encode_graph(graph, options)}) for graph in graphs]
        requests[-1].forecast.last = True

        def ask(exchange: Exchange) -> Message:
            exchange.send(requests)
            return exchange.receive().done

        done = self.work.converse(context or Context(), ask)
        if len(done.fits) != len(graphs):
            raise ProtocolError(f"{self.name} left some graphs out of its forecast")
        fits = [
            unpack(LoadReport, fit.load) if fit.HasField("load") else from_failure(fit.failure, self.name)
            for fit in done.fits
        ]
        return fits, done.peak_bytes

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
        """Nothing is sent yet. `label`, such as "sd15 unet", names the cached weights in `sdnet workers`.

        `part` names the graph there, if it is a part of a module.
        """
        return RemoteGraph(self, graph, options or LoadOptions(), label, part)
