"""The worker's side of a Work stream: defining graphs, and calls on the device."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sdnet_proto.chain import Chain, decode_chain
from sdnet_proto.channel import grpc
from sdnet_proto.encoding import decode_graph, handle_of
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.failures import LacksGraph, ProtocolError, StartAgain, WorkerBusy, to_failure
from sdnet_proto.framing import Assembler, framed
from sdnet_proto.graph import MAX_NODES, Graph
from sdnet_proto.reports import Speed
from sdnet_proto.wire import Message, messages, pack, printable
from sdnet_worker.cache import WeightCache, WeightFile
from sdnet_worker.device_queue import DeviceQueue
from sdnet_worker.graph_registry import Coordinator, GraphRegistry, Tensors
from sdnet_worker.phone import Thermostat
from sdnet_worker.resuming import ResumableCalls
from sdnet_worker.settings import WorkerSettings
from sdnet_worker.supervisor import DefinedGraph, DeviceCaller, StaleWeights, Supervisor
from sdnet_worker.uploads import ActiveUploads, WeightUpload

if TYPE_CHECKING:
    from sdnet_worker.tabs.relay import TabRelay

# A run that waits for a late input gives the device to others after this long. The input may be queued behind it, here
# or on a worker that is waiting for this one.
_GIVE_WAY_SECONDS = 0.5
MAX_FORECAST_GRAPHS = 256
_ENGINE_METHODS = {
    messages.Call.LOAD: "load",
    messages.Call.RUN: "run",
    messages.Call.PROFILE: "profile",
    messages.Call.SPEED: "speed",
}
_unnamed_jobs = itertools.count()


class ShareTraffic:
    """The values that a share of the tokens exchanges with the other shares, through the coordinator.

    None of them is kept, so when the device begins a run again, all the other shares must begin again too.
    """

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.peers_run = False  # it is past its first exchange, so every peer has its own device
        self._send = send
        self._sender = ThreadPoolExecutor(1, "sender")  # so that a slow link does not hold up the device
        self._traded: set[str] = set()
        self._has_received = False

    def _trade(self, name: str) -> None:
        if name in self._traded:
            raise StartAgain("the device had to begin its share of the step again")
        self._traded.add(name)

    def send(self, name: str, tensor: np.ndarray) -> None:
        self._trade(name)
        self.peers_run = self._has_received
        self._sender.submit(self._send_frames, name, tensor)

    def _send_frames(self, name: str, tensor: np.ndarray) -> None:
        for reply in framed(messages.Reply, {name: tensor}):
            self._send(reply)

    def note_received(self, name: str) -> None:
        self._trade(name)
        self._has_received = True

    def finish(self) -> None:
        """Waits until all that it sends has left."""
        self._sender.shutdown()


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
    speed: Speed | None = None


def _halved(tensor: np.ndarray) -> np.ndarray:
    fits = tensor.dtype == np.float32 and max(tensor.max(), -tensor.min()) <= np.finfo(np.float16).max
    return tensor.astype(np.float16) if fits else tensor


class WorkStream(DeviceCaller):
    """Serves one exchange after another. sdnet.proto lists the kinds of exchange."""

    def __init__(
        self,
        resources: WorkerResources,
        coordinator: Coordinator,
        requests: Iterator[Message],
        send: Callable[[Message], None],
        hang_up: Callable[[], None],
    ) -> None:
        self._shared = resources
        self._coordinator = coordinator
        self._requests = requests
        self._write = send
        self._hang_up = hang_up
        self._writing = threading.Lock()  # a call that this stream has taken over reports from its first thread
        self._number = 0  # of the latest call
        self._padding_bytes = 0
        self._ended = False
        self._arrived = threading.Condition()
        self._reset()

    def _reset(self) -> None:
        self._assembler = Assembler({})
        self._job_inputs: Tensors = {}
        self._late_error: SdnetError | None = None
        self._chain: Chain | None = None
        self._share: ShareTraffic | None = None
        self._received: frozenset[str] = frozenset()
        self._interim_seconds = 0.0
        self._waited = 0.0
        self._giving_way = self._told_of_pause = False

    def end(self) -> None:
        self._ended = True

    def _send(self, reply: Message) -> None:
        with self._writing:
            self._write(reply)

    def fail(self, error: SdnetError) -> None:
        self._send(messages.Reply(failure=to_failure(error)))

    def serve(self) -> None:
        for request in self._requests:
            self._shared.calls.forget((self._coordinator, self._number))  # its result has evidently arrived
            self._number = 0 if request.call.next_runs else request.call.number
            match request.WhichOneof("kind"):
                case "call":
                    self._call(request)
                    self._reset()
                case "define":
                    self._define(request.define)
                case "forecast":
                    self._forecast(request)
                case "padding":
                    self._pad(request.padding)
                case _:
                    raise ProtocolError("a message came out of turn")

    def _pad(self, padding: Message) -> None:
        """A tab's worker passes the padding on, so that the coordinator measures the whole way to the device."""
        self._padding_bytes += len(padding.data)
        if padding.echo:
            self._send(messages.Reply(frames=[{"data": padding.data}]))
        if padding.last:
            if self._shared.tab:
                self._shared.tab.carry(self._padding_bytes, padding.echo)
            self._padding_bytes = 0
            self._send(messages.Reply(done={}))

    def _next(self) -> Message:
        try:
            return next(self._requests)
        except (StopIteration, grpc.RpcError):
            raise Cancelled from None

    def _define(self, define: Message) -> None:
        shared = self._shared
        definition = define.definition
        handle = handle_of(definition)
        defined = shared.registry.known(handle) or DefinedGraph(handle, *decode_graph(definition))
        defined = shared.registry.add(self._coordinator, defined)
        sizes = {digest: weight.stored_bytes for digest, weight in defined.graph.stored.items()}
        with shared.cache.pinned(sizes):
            files = self._locate(sizes)
            if shared.uploads.take_over(self._coordinator, sizes.keys() - files.keys()):
                files = self._locate(sizes)
            if lacking := {digest: size for digest, size in sizes.items() if digest not in files}:
                with shared.uploads.listed(WeightUpload(self._coordinator, lacking, self._hang_up)) as upload:
                    upload.receive(shared.cache, self._next, self._send)
                files = self._locate(sizes)
        if len(files) < len(sizes):
            raise LacksGraph("some weights did not match their hashes")
        if files != defined.files:
            defined.files = files
        defined.label = printable(define.label, 200)
        defined.part = printable(define.part, 200)
        if defined.label and sizes and not shared.is_local:
            shared.cache.label(defined.label, sizes)
        self._send(messages.Reply(done={}))

    def _forecast(self, request: Message) -> None:
        graphs = [decode_graph(request.forecast.definition)]
        while not request.forecast.last:
            request = self._next()
            if request.WhichOneof("kind") != "forecast":
                raise ProtocolError("a message came before the forecast had all its graphs")
            graphs.append(decode_graph(request.forecast.definition))
            if len(graphs) > MAX_FORECAST_GRAPHS or sum(len(graph.nodes) for graph, _ in graphs) > 2 * MAX_NODES:
                raise ProtocolError(f"a forecast may have {MAX_FORECAST_GRAPHS} graphs and {2 * MAX_NODES} nodes")
        (fits, peak), done = self._on_device("forecast", None, graphs)
        done.peak_bytes = peak
        for fit in fits:
            if isinstance(fit, SdnetError):
                done.fits.add(failure=to_failure(fit))
            else:
                done.fits.add(load=pack(fit))
        self._send(messages.Reply(done=done))

    def _locate(self, sizes: Mapping[str, int]) -> dict[str, WeightFile]:
        files = {}
        damaged = []
        for digest, size in sizes.items():
            if self.has_left():
                raise Cancelled
            file = self._shared.shared_files.get(digest)
            if not (file and file.length == size and file.unchanged()):
                file = self._shared.cache.find(digest, size, lambda: damaged.append(True))
            if file:
                files[digest] = file
        if damaged:
            self.decision(f"{len(damaged)} of the cached weights were damaged, and are sent again", warning=True)
        return files

    def _call(self, request: Message) -> None:
        kind = _ENGINE_METHODS.get(request.call.kind)
        if kind is None or ((request.frames or request.call.next_runs) and kind != "run"):
            raise ProtocolError("the call is of no known kind")
        if kind == "speed":
            self._send(messages.Reply(done={"speed": pack(self._speed())}))
            return
        defined = self._shared.registry.use(self._coordinator, request.call.handle)
        if kind == "run":
            with self._sharing(defined.graph):
                self._run(defined, request)
            return
        result, done = self._on_device(kind, defined)
        if kind == "load":
            done.load.CopyFrom(pack(result))
        else:
            done.timings.extend(map(pack, result))
        self._send(messages.Reply(done=done))

    @contextmanager
    def _sharing(self, graph: Graph) -> Iterator[None]:
        if not (graph.sent or graph.received):
            yield
            return
        self._share = ShareTraffic(self._send)
        self._received = graph.received
        self._number = 0  # a share cannot be resumed
        self._shared.shares.add(self._share)
        try:
            yield
        finally:
            self._shared.shares.discard(self._share)
            self._share.finish()

    def _speed(self) -> Speed:
        shared = self._shared
        if shared.speed is None:
            speed, _ = self._on_device("speed")
            rates = ("conv_flops", "linear_flops", "attention_flops", "bytes_per_second")
            slowed = {rate: getattr(speed, rate) * shared.settings.duty for rate in rates}
            shared.speed = replace(speed, launch_seconds=speed.launch_seconds / shared.settings.duty, **slowed)
        return shared.speed

    def _read_early_inputs(self, defined: DefinedGraph, request: Message) -> Tensors:
        """Read frames until the run can start, and return the inputs that it starts with."""
        call = request.call
        registry = self._shared.registry
        inputs = defined.graph.inputs
        of_job = [name for name, op in inputs.items() if op.lifetime == "job"]
        if of_job and not call.brings_job:
            self._job_inputs = registry.job(self._coordinator, defined.handle, call.job)
        shapes: dict[str, Sequence[int]] = {
            name: op.dims for name, op in inputs.items() if name not in self._job_inputs
        }
        early = [name for name in shapes if inputs[name].lifetime != "late"]
        if call.next_runs:
            self._chain, of_chain = decode_chain(call.next_runs, defined.graph)
            shapes.update(of_chain)
            early += of_chain
        self._assembler = assembler = Assembler(shapes)
        assembler.add(request.frames)
        while not all(name in assembler.tensors for name in early):
            assembler.add(self._next_frames())
        if of_job and call.brings_job and call.job:
            kept = {name: assembler.tensors[name] for name in of_job}
            registry.keep_job(self._coordinator, defined.handle, call.job, kept)
        if self._chain:
            self._chain.given = {name: assembler.tensors[name] for name in of_chain}
        return {
            name: tensor for name, tensor in assembler.tensors.items() if name in inputs and name not in self._received
        }

    def _run(self, defined: DefinedGraph, request: Message) -> None:
        call = request.call
        given = self._read_early_inputs(defined, request)
        job = (self._coordinator.name, call.job) if call.job else next(_unnamed_jobs)
        if not self._assembler.complete:
            threading.Thread(target=self._read_late_inputs, args=(self._assembler,), daemon=True).start()
        try:
            outputs, done = self._on_device("run", defined, given, job)
        except Cancelled:
            if not self._giving_way:
                raise self._late_error or Cancelled() from None
            self._await_inputs()
            self._giving_way = False
            outputs, done = self._on_device("run", defined, given, job)
        self._await_inputs()  # those that the graph never read must still be taken off the stream
        if call.half:
            outputs = {name: _halved(tensor) for name, tensor in outputs.items()}
        done.seconds -= self._interim_seconds
        done.waited_seconds = self._waited
        if self._share:
            self._share.finish()
        self._send_outputs(outputs, messages.Reply(done=done))

    def interim(self, outputs: Mapping[str, np.ndarray], seconds: float) -> None:
        assert self._chain
        self._chain.finished.append(outputs)  # after a crash, the chain goes on from what the coordinator has seen
        self._interim_seconds += seconds
        self._send_outputs(outputs, messages.Reply(interim={"seconds": seconds}))

    def send(self, name: str, values: np.ndarray) -> None:
        assert self._share
        try:
            self._share.send(name, values)
        except StartAgain as error:
            self._late_error = error

    def _send_outputs(self, outputs: Mapping[str, np.ndarray], ending: Message) -> None:
        replies = framed(messages.Reply, outputs)
        reply = next(replies)
        for following in replies:
            self._send(reply)
            reply = following
        reply.MergeFrom(ending)
        self._send(reply)

    def _next_frames(self) -> Any:
        request = self._next()
        if request.WhichOneof("kind") is not None or not request.frames:
            raise ProtocolError("a message came before the run had all its inputs")
        return request.frames

    def _read_late_inputs(self, assembler: Assembler) -> None:
        while not assembler.complete and not self._late_error:
            try:
                assembler.add(self._next_frames())
            except SdnetError as error:
                self._late_error = error
            with self._arrived:
                self._arrived.notify_all()

    def _await_inputs(self) -> None:
        with self._arrived:
            while not self._assembler.complete:
                if self.has_left():
                    raise self._late_error or Cancelled()
                self._arrived.wait(0.1)

    def _on_device(
        self, kind: str, defined: DefinedGraph | None = None, inputs: object = None, job: object = None
    ) -> tuple[Any, Message]:
        shared = self._shared

        def work(caller: DeviceCaller) -> tuple[Any, dict[str, Any]]:
            asked = time.perf_counter()
            weights = defined.graph.stored if defined else ()
            with shared.cache.pinned(weights), shared.device_queue.take(self._coordinator.name, caller.wants_to_stop):
                while caller.wants_to_pause() and not caller.wants_to_stop():
                    time.sleep(0.1)
                if caller.wants_to_stop():
                    raise Cancelled
                began = time.perf_counter()
                try:
                    result = shared.device.call(kind, caller, defined, inputs, job, self._chain)
                except StaleWeights as error:
                    raise LacksGraph(str(error)) from None
                times = {"seconds": time.perf_counter() - began, "queued_seconds": began - asked}
                return result, {**times, "memory": pack(shared.device.memory)}

        if self._number:
            result, done = shared.calls.run((self._coordinator, self._number), self, work, self._say_resumed)
        else:
            result, done = work(self)
        return result, messages.Done(**done)

    def _say_resumed(self) -> None:
        self._send(messages.Reply(resumed={}))

    def has_left(self) -> bool:
        return self._ended or self._coordinator.gone or self._late_error is not None

    def wants_to_stop(self) -> bool:
        return self._giving_way or self.has_left()

    def wants_to_pause(self) -> bool:
        hot = self._shared.thermostat.hot
        if hot and not self._told_of_pause:
            self._told_of_pause = True
            self._send(messages.Reply(decision={"text": self._shared.thermostat.reason, "warning": True}))
        return hot

    def input(self, name: str, seconds: float) -> np.ndarray | None:
        if name in self._job_inputs:
            return self._job_inputs[name]
        assembler = self._assembler
        began = time.perf_counter()
        with self._arrived:
            arrived = self._arrived.wait_for(lambda: assembler.has_had(name), seconds)
        self._waited += time.perf_counter() - began
        if arrived:
            return self._take(name) if name in self._received else assembler.tensors[name]
        if self._waited < _GIVE_WAY_SECONDS:
            return None
        if not self._share:
            self._giving_way |= bool(self._shared.device_queue.waiting)
        elif not self._share.peers_run and len(self._shared.shares) > 1:
            # Two steps may each hold a device that the other needs. Any other kind of run ends, or gives way itself.
            self._late_error = WorkerBusy("busy with a share of another picture's tokens")
        return None

    def _take(self, name: str) -> np.ndarray | None:
        assert self._share
        try:
            self._share.note_received(name)
        except StartAgain as error:
            self._late_error = error
        return self._assembler.tensors.pop(name, None)

    def progress(self, stage: str, done: int, total: int) -> None:
        self._send(messages.Reply(progress={"stage": stage, "done": int(done), "total": int(total)}))

    def decision(self, text: str, warning: bool = False) -> None:
        if not self._shared.is_local:  # a local worker writes to its coordinator's terminal
            super().decision(text, warning)
        self._send(messages.Reply(decision={"text": printable(text), "warning": warning}))
