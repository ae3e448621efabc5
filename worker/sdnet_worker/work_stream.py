"""The worker's side of a Work stream: it reads each exchange's first request, and serves or hands on the exchange."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from sdnet_proto.channel import grpc
from sdnet_proto.encoding import decode_graph, handle_of
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.failures import LacksGraph, ProtocolError, to_failure
from sdnet_proto.framing import framed
from sdnet_proto.graph import MAX_NODES
from sdnet_proto.reports import Speed
from sdnet_proto.shared_memory import SharedMemory
from sdnet_proto.wire import Message, messages, pack, printable
from sdnet_worker.cache import WeightCache, WeightFile
from sdnet_worker.calls import RunCall, ShareTraffic, StreamCall
from sdnet_worker.device_queue import DeviceQueue
from sdnet_worker.graph_registry import Coordinator, GraphRegistry
from sdnet_worker.phone import Thermostat
from sdnet_worker.resuming import ResumableCalls
from sdnet_worker.settings import WorkerSettings
from sdnet_worker.supervisor import DefinedGraph, Supervisor
from sdnet_worker.uploads import ActiveUploads, WeightUpload

if TYPE_CHECKING:
    from sdnet_worker.tabs.relay import TabRelay

MAX_FORECAST_GRAPHS = 256
_PROOF_BYTES = 16


@dataclass
class WorkerResources:
    """What all the streams of one worker share."""

    device: Supervisor
    cache: WeightCache
    registry: GraphRegistry
    thermostat: Thermostat
    settings: WorkerSettings
    is_local: bool
    tab: TabRelay | None = None  # the way to the device, if that is a browser tab
    device_queue: DeviceQueue = field(default_factory=DeviceQueue)
    uploads: ActiveUploads = field(default_factory=ActiveUploads)
    calls: ResumableCalls = field(default_factory=ResumableCalls)
    shared_files: dict[str, WeightFile] = field(default_factory=dict)  # from the coordinator that started this worker
    shares: set[ShareTraffic] = field(default_factory=set)  # that run or wait for a turn
    keepers: set[Coordinator] = field(default_factory=set)  # for which the device process has kept tensors
    speeds: dict[bool, Speed] = field(default_factory=dict)  # by whether the wide rates were asked for
    port: int = 0  # on which the worker listens, if it is known

    def free_unused(self) -> None:
        """Make an idle device process let go of what nobody needs. A busy one does so at its next call."""
        for coordinator in [each for each in list(self.keepers) if each.gone]:
            self.keepers.discard(coordinator)
            self.device.tell_later("drop", coordinator.name, None)
        if self.device.has_untold:
            with self.device_queue.take_if_free() as free:
                if free:
                    self.device.ask("memory")


class WorkStream:
    """Serves one exchange after another. sdnet.proto lists the kinds of exchange."""

    def __init__(
        self,
        resources: WorkerResources,
        coordinator: Coordinator,
        requests: Iterator[Message],
        send: Callable[[Message], None],
        hang_up: Callable[[], None],
    ) -> None:
        self.resources = resources
        self.coordinator = coordinator
        self.memory: SharedMemory | None = None  # shared with the coordinator, which alone allocates in it
        self._requests = requests
        self._write = send
        self._hang_up = hang_up
        self._writing = threading.Lock()  # a call that this stream has taken over reports from its first thread
        self._number = 0  # of the latest call
        self._padding_bytes = 0
        self._ended = False

    @property
    def has_ended(self) -> bool:
        return self._ended or self.coordinator.gone

    def end(self) -> None:
        self._ended = True

    def send(self, reply: Message) -> None:
        with self._writing:
            self._write(reply)

    def send_tensors(self, tensors: Mapping[str, np.ndarray], ending: Message) -> None:
        """`ending` shares a message with the last of the frames."""
        replies = framed(messages.Reply, tensors, self.memory)
        reply = next(replies)
        for following in replies:
            self.send(reply)
            reply = following
        reply.MergeFrom(ending)
        self.send(reply)

    def fail(self, error: SdnetError) -> None:
        self.send(messages.Reply(failure=to_failure(error)))

    def serve(self) -> None:
        try:
            self._serve()
        finally:
            self.memory = None  # gRPC may hold this object for a while yet

    def _serve(self) -> None:
        for request in self._requests:
            if request.memory_proof:
                self._offer_memory(request.memory_proof)
            self.resources.calls.forget((self.coordinator, self._number))  # its result has evidently arrived
            self._number = request.call.number
            match request.WhichOneof("kind"):
                case "call":
                    self._call(request)
                case "define":
                    self._define(request.define)
                case "forecast":
                    self._forecast(request)
                case "padding":
                    self._pad(request.padding)
                case _:
                    raise ProtocolError("a message came out of turn")

    def _offer_memory(self, proof: bytes) -> None:
        if self.memory or len(proof) != _PROOF_BYTES:
            raise ProtocolError(f"a stream may ask for shared memory once, with a proof of {_PROOF_BYTES} bytes")
        self.memory = self.resources.device.stream_memory(proof.hex())
        if self.memory:
            self.send(messages.Reply(memory={**self.memory.address._asdict(), "port": self.resources.port}))

    def _pad(self, padding: Message) -> None:
        """A tab's worker passes the padding on, so that the coordinator measures the whole way to the device."""
        self._padding_bytes += len(padding.data)
        if padding.echo:
            self.send(messages.Reply(frames=[{"data": padding.data}]))
        if padding.last:
            if self.resources.tab:
                self.resources.tab.carry(self._padding_bytes, padding.echo)
            self._padding_bytes = 0
            self.send(messages.Reply(done={}))

    def next_request(self) -> Message:
        try:
            return next(self._requests)
        except (StopIteration, grpc.RpcError):
            raise Cancelled from None

    def _define(self, define: Message) -> None:
        shared = self.resources
        definition = define.definition
        handle = handle_of(definition)
        defined = shared.registry.known(handle) or DefinedGraph(handle, *decode_graph(definition))
        defined = shared.registry.add(self.coordinator, defined)
        sizes = {digest: weight.stored_bytes for digest, weight in defined.graph.stored.items()}
        with shared.cache.pinned(sizes):
            files = self._locate(sizes)
            if shared.uploads.take_over(self.coordinator, sizes.keys() - files.keys()):
                files = self._locate(sizes)
            if lacking := {digest: size for digest, size in sizes.items() if digest not in files}:
                with shared.uploads.listed(WeightUpload(self.coordinator, lacking, self._hang_up)) as upload:
                    upload.receive(shared.cache, self.next_request, self.send)
                files = self._locate(sizes)
        if len(files) < len(sizes):
            raise LacksGraph("some weights did not match their hashes")
        if files != defined.files:
            defined.files = files
        defined.label = printable(define.label, 200)
        defined.part = printable(define.part, 200)
        if defined.label and sizes and not shared.is_local:
            shared.cache.label(defined.label, sizes)
        self.send(messages.Reply(done={}))

    def _forecast(self, request: Message) -> None:
        graphs = [decode_graph(request.forecast.definition)]
        while not request.forecast.last:
            request = self.next_request()
            if request.WhichOneof("kind") != "forecast":
                raise ProtocolError("a message came before the forecast had all its graphs")
            graphs.append(decode_graph(request.forecast.definition))
            if len(graphs) > MAX_FORECAST_GRAPHS or sum(len(graph.nodes) for graph, _ in graphs) > 2 * MAX_NODES:
                raise ProtocolError(f"a forecast may have {MAX_FORECAST_GRAPHS} graphs and {2 * MAX_NODES} nodes")
        (fits, peak), done = StreamCall(self).on_device("forecast", None, graphs)
        done.peak_bytes = peak
        for fit in fits:
            if isinstance(fit, SdnetError):
                done.fits.add(failure=to_failure(fit))
            else:
                done.fits.add(load=pack(fit))
        self.send(messages.Reply(done=done))

    def _locate(self, sizes: Mapping[str, int]) -> dict[str, WeightFile]:
        files = {}
        damaged = []
        stat = cache(os.stat)  # a model's file has a thousand weights, and system calls may be slow
        for digest, size in sizes.items():
            if self.has_ended:
                raise Cancelled
            file = self.resources.shared_files.get(digest)
            if not (file and file.length == size and file.unchanged(stat)):
                file = self.resources.cache.find(digest, size, lambda: damaged.append(True))
            if file:
                files[digest] = file
        if damaged:
            StreamCall(self).decision(
                f"{len(damaged)} of the cached weights were damaged, and are sent again", warning=True
            )
        return files

    def _call(self, request: Message) -> None:
        call = request.call
        if (request.frames or call.next_runs) and call.kind != messages.Call.RUN:
            raise ProtocolError("only a run takes inputs")
        if call.dropped and self.coordinator in self.resources.keepers:
            self.resources.device.tell_later("drop", self.coordinator.name, list(call.dropped))
        match call.kind:
            case messages.Call.RUN:
                RunCall(self, self._graph(call), call).run(request.frames)
            case messages.Call.LOAD:
                report, done = StreamCall(self, call.number).on_device("load", self._graph(call))
                done.load.CopyFrom(pack(report))
                self.send(messages.Reply(done=done))
            case messages.Call.PROFILE:
                timings, done = StreamCall(self, call.number).on_device("profile", self._graph(call))
                done.timings.extend(map(pack, timings))
                self.send(messages.Reply(done=done))
            case messages.Call.SPEED:
                self.send(messages.Reply(done={"speed": pack(self._speed(call))}))
            case messages.Call.FETCH:
                self._fetch(call)
            case _:
                raise ProtocolError("the call is of no known kind")

    def _graph(self, call: Message) -> DefinedGraph:
        return self.resources.registry.use(self.coordinator, call.handle)

    def _fetch(self, call: Message) -> None:
        if len(call.kept_inputs) != 1:
            raise ProtocolError("a call may fetch only one kept tensor")
        [(name, number)] = call.kept_inputs.items()
        tensor, done = StreamCall(self).on_device("fetch", None, (self.coordinator.name, number))
        self.send_tensors({name: tensor}, messages.Reply(done=done))

    def _speed(self, call: Message) -> Speed:
        shared = self.resources
        if call.wide not in shared.speeds:
            speed, _ = StreamCall(self, call.number).on_device("speed", None, call.wide)
            shared.speeds[call.wide] = speed.at_duty(shared.settings.duty)
        return shared.speeds[call.wide]
