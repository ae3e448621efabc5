"""A graph on one worker, and its runs."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

import numpy as np
from cachetools import LRUCache

from sdnet.context import Context
from sdnet.remote.connection import Interrupted
from sdnet.remote.errors import LinkBroke
from sdnet.remote.kept import KeptTensor
from sdnet.remote.upload import GraphUpload
from sdnet.remote.work import Exchange, numbered_call
from sdnet.remote.worker_connection import WorkerConnection
from sdnet_proto.chain import Chain
from sdnet_proto.errors import Cancelled, GraphError, SdnetError
from sdnet_proto.failures import LacksGraph, LacksJob, LacksKept, ProtocolError, StartAgain
from sdnet_proto.framing import Assembler, returned_shapes, room_shape
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions, LoadReport, MemoryReport, OpTiming
from sdnet_proto.state import FIRST_SECTION, Turn
from sdnet_proto.wire import Message, messages, unpack

_REMEMBERED_JOBS = 4
_TRIES = 3
_job_numbers = itertools.count(1)

Inputs = Mapping[str, np.ndarray | KeptTensor]


class Outputs(dict[str, np.ndarray]):
    """A run's outputs by name, with its times. They are in f32, or in f16 where the device computed in that."""

    def __init__(self, tensors: Mapping[str, np.ndarray], done: Message, memory: MemoryReport | None) -> None:
        super().__init__(tensors)
        self.seconds: float = done.seconds  # on the device
        self.waited_seconds: float = done.waited_seconds  # of those, for late inputs
        self.queued_seconds: float = done.queued_seconds
        self.memory = memory  # the latest that the worker has reported
        self.kept: dict[str, KeptTensor] = {}  # the outputs and inputs that stayed on the worker


class RemoteGraph:
    """Keep this object between runs, since it encodes the graph only once.

    The worker may forget the graph, a weight or a job's inputs. The next call then sends them again.
    """

    def __init__(self, worker: WorkerConnection, graph: Graph, options: LoadOptions, label: str, part: str) -> None:
        self.worker = worker
        self.graph = graph
        self.options = options
        self.report: LoadReport | None = None  # of the last `load`
        self._upload = GraphUpload(worker, graph, options, label, part)
        self._defined = False
        self._lock = threading.Lock()
        self._define_lock = threading.Lock()
        self._jobs: LRUCache[Hashable, int] = LRUCache(_REMEMBERED_JOBS)

    @property
    def _handle(self) -> bytes:
        return self._upload.handle

    def upload(self, context: Context | None = None) -> None:
        """Send the graph and the weights that the worker lacks. This leaves the device free, and is done once."""
        self._define(context or Context())

    def load(self, context: Context | None = None) -> LoadReport:
        """Upload if need be, and make the graph ready to run. Once that is done it costs one round trip."""
        done = self._call(messages.Call.LOAD, context or Context())
        self.report = unpack(LoadReport, done.load)
        return self.report

    def profile(self, context: Context | None = None) -> list[OpTiming]:
        done = self._call(messages.Call.PROFILE, context or Context())
        return [unpack(OpTiming, timing) for timing in done.timings]

    def start(
        self,
        inputs: Inputs,
        job: Hashable = None,
        *,
        half: bool = False,
        keep: Collection[str] = (),
        chain: Chain | None = None,
        turn: Turn = FIRST_SECTION,
        packed: Collection[str] = (),
        context: Context | None = None,
    ) -> RemoteRun:
        """Begin a run, waiting only for a first upload. Late inputs may be left out, and supplied afterwards.

        Pass the job inputs every time. They travel only when `job` is new to the worker, or is None. With `half`,
        outputs computed in bf16 travel as f16 where they fit. Leave the arrays unchanged until the result has come.
        With a `chain`, there is a further result for each of its next runs, and all but the last are read-only.

        The outputs and inputs named in `keep` stay on the worker, and come as `Outputs.kept`. A chain can keep only
        inputs. The outputs named in `packed` come as 8-bit codes, which any run takes as an input.
        """
        needed = self.graph.inputs_of(turn.section)
        missing = [name for name, op in needed.items() if op.lifetime != "late" and name not in inputs]
        if missing:
            raise GraphError(f"the run lacks the inputs {missing}")
        if not all(name in self.graph.outputs or name in self.graph.inputs for name in keep):
            raise GraphError(f"the graph lacks some of the tensors {sorted(keep)}")
        if half and self.report is None:
            self.load(context)
        narrow = half and self.report is not None and self.report.dtype != "f32"
        call = numbered_call(kind=messages.Call.RUN, handle=self._handle, half=narrow, packed=packed)
        call.section, call.turn, call.follows = turn
        return RemoteRun(self, call, self._checked(inputs), job, keep, chain or Chain(), context or Context())

    def run(
        self,
        inputs: Inputs,
        job: Hashable = None,
        *,
        half: bool = False,
        keep: Collection[str] = (),
        context: Context | None = None,
    ) -> Outputs:
        """Start a run with all its inputs, and wait for the result. It uploads and loads if need be."""
        if missing := [name for name in self.graph.inputs if name not in inputs]:
            raise GraphError(f"the run lacks the inputs {missing}")
        return self.start(inputs, job, half=half, keep=keep, context=context).result()

    def release(self) -> None:
        """Free its working memory on the worker. This never raises, and never waits for the device."""
        with self._lock:
            defined = self._defined
            self._defined = False
            self._jobs.clear()
        if defined:
            self.worker.release(self._handle)

    def _checked(self, inputs: Inputs) -> dict[str, np.ndarray | KeptTensor]:
        for name, tensor in inputs.items():
            op = self.graph.inputs.get(name)
            if op is None:
                raise GraphError(f"the graph has no input {name!r}")
            if isinstance(tensor, KeptTensor):
                if tensor.worker is not self.worker:
                    raise GraphError(f"the input {name!r} is kept on {tensor.worker.name}, not on {self.worker.name}")
                fits = math.prod(tensor.shape) == math.prod(op.dims)
            else:
                fits = tensor.shape == tuple(op.dims)
            if not fits:
                raise GraphError(f"the input {name!r} has the shape {tensor.shape}, not {tuple(op.dims)}")
        return dict(inputs)

    def _job_number(self, job: Hashable) -> tuple[int, bool]:
        """The job's number on the wire, and whether it is new."""
        if job is None:
            return 0, True
        with self._lock:
            new = job not in self._jobs
            if new:
                self._jobs[job] = next(_job_numbers)
            return self._jobs[job], new

    def forget_job(self, job: Hashable) -> None:
        with self._lock:
            self._jobs.pop(job, None)

    def _call(self, kind: int, context: Context) -> Message:
        call = numbered_call(kind=kind, handle=self._handle)
        for _ in range(_TRIES):
            self._define(context)
            try:
                done = self.worker.work.converse(context, lambda exchange: exchange.call(call))
            except LacksGraph:
                self._defined = False
                continue
            self.worker.memory = unpack(MemoryReport, done.memory)
            return done
        raise self._keeps_forgetting()

    def _keeps_forgetting(self) -> SdnetError:
        return SdnetError(
            f"{self.worker.name} keeps losing this graph's weights",
            remedy="check its disk and the size of its cache",
            usage="check its disk and its --cache-size",
        )

    def _note_forgotten(self, error: LacksGraph | LacksJob) -> None:
        if isinstance(error, LacksGraph):
            self._defined = False

    def _define(self, context: Context) -> None:
        if self._defined:
            return
        with context.cancellation.holding(self._define_lock):
            for _ in range(_TRIES):
                if self._defined:
                    return
                with contextlib.suppress(LacksGraph):
                    self._upload.send(context)
                    self._defined = True
                    return
        raise SdnetError(
            f"the weights sent to {self.worker.name} do not match their hashes",
            remedy="if the model's file has changed, load it again",
        )


class RemoteRun:
    """A run under way. End it with `result` or `cancel`.

    While it waits for a late input it gives the device to other work, so runs that feed each other cannot deadlock.
    """

    def __init__(
        self,
        remote: RemoteGraph,
        call: Message,
        inputs: dict[str, np.ndarray | KeptTensor],
        job: Hashable,
        keep: Collection[str],
        chain: Chain,
        context: Context,
    ) -> None:
        self._remote = remote
        self._inputs = inputs
        self._context = context
        self._warned: set[str] = set()
        self._chain = chain
        self._results = 0  # that the caller has had
        self._passed_on: set[str] = set()  # the next result's outputs that `on_output` has had
        self._lock = threading.RLock()
        self._cancelled = self._reading = False
        self._call = call
        call.job, new = remote._job_number(job)
        shapes = remote.graph.output_shapes
        self._kept = {
            name: KeptTensor(remote.worker, shapes.get(name) or remote.graph.inputs[name].dims) for name in keep
        }
        self._call.keep.update({name: kept.number for name, kept in self._kept.items()})
        self._shapes = returned_shapes(remote.graph, self._call)
        chain.encode(self._call.next_runs)
        self._begin(new)

    @property
    def results_left(self) -> int:
        return len(self._chain.next_runs) + 1 - self._results

    @property
    def kept(self) -> Mapping[str, KeptTensor]:
        """A run that is queued behind this one may read these. If it overtakes this one, it raises LacksKept."""
        return self._kept

    def _begin(self, brings_job: bool) -> None:
        remote = self._remote
        remote._define(self._context)
        self._repeats = self._results  # a chain that starts again sends these once more
        with self._lock:
            if self._cancelled:
                raise Cancelled
            inputs = self._inputs | self._chain.given
            self._exchange = Exchange(remote.worker.work, self._context, self._warned)
            try:
                self._exchange.send(_run_requests(self._exchange, self._call, remote, inputs, brings_job))
            except BaseException:
                self._exchange.close()
                raise

    def supply(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Send late inputs, from any thread, without waiting."""
        self._remote._checked(inputs)
        with self._lock:
            if repeated := inputs.keys() & self._inputs.keys():
                raise GraphError(f"the inputs {sorted(repeated)} were given already")
            self._inputs.update(inputs)
            if inputs:
                self._exchange.send(self._exchange.carrying(dict(inputs)))

    def result(self, on_output: Callable[[str, np.ndarray], None] | None = None) -> Outputs:
        """`on_output` gets each output as soon as it is whole, on this thread."""
        self._reading = True
        forgotten = 0
        while True:
            try:
                return self._next_result(on_output)
            except Interrupted:
                self._remote.worker.work.await_repair(lambda: self._cancelled or self._context.cancellation.cancelled)
            except (LacksGraph, LacksJob) as error:
                self._remote._note_forgotten(error)
                if self._call.section:
                    raise LacksKept(str(error)) from None  # the state has gone with them
                forgotten += 1
                if forgotten > _TRIES:
                    raise self._remote._keeps_forgetting() from None
            self._begin(brings_job=not self._call.section)

    def _next_result(self, on_output: Callable[[str, np.ndarray], None] | None) -> Outputs:
        try:
            for _ in range(self._repeats):
                self._collect(None)
            self._repeats = 0
            outputs = self._collect(on_output)
        except BaseException:
            self._exchange.close()
            raise
        with self._lock:
            self._results += 1
            self._reading = False
            self._passed_on = set()
            if self._cancelled or not self.results_left:
                self._exchange.close()
        return outputs

    def _collect(self, on_output: Callable[[str, np.ndarray], None] | None) -> Outputs:
        if self._cancelled:
            raise Cancelled
        worker = self._remote.worker
        assembler = Assembler(self._shapes, self._exchange.memory.shared)
        while True:
            reply = self._exchange.receive()
            for name in assembler.add(reply.frames):
                if on_output and name not in self._passed_on:
                    self._passed_on.add(name)
                    on_output(name, assembler.tensors[name])
            if (ending := reply.WhichOneof("kind")) in ("done", "interim"):
                break
        is_last = self.results_left == 1 and not self._repeats
        if not assembler.complete or (ending == "done") != is_last:
            raise ProtocolError(f"{worker.name} left out some of the run's outputs")
        if ending == "done":
            worker.memory = unpack(MemoryReport, reply.done.memory)
        else:
            for tensor in assembler.tensors.values():
                tensor.flags.writeable = False  # after a crash, the worker's chain goes on from this very memory
        self._exchange.count(received=self._exchange.memory.bytes_among(list(assembler.tensors.values())))
        outputs = Outputs(assembler.tensors, getattr(reply, ending), worker.memory)
        outputs.kept.update(self._kept)
        return outputs

    def cancel(self) -> None:
        """Any thread may call this. It does nothing once the last result has come."""
        with self._lock:
            self._cancelled = True
            self._exchange.cancel()
            if not self._reading:
                self._exchange.close()


class ShareRun:
    """A run of one share of the tokens, which exchanges values with the other shares through this coordinator.

    It is under way until `close`. Frames pass through as they come and are not kept, so it cannot resume by itself.
    """

    def __init__(
        self, remote: RemoteGraph, inputs: Inputs, job: Hashable, packed: Collection[str], context: Context
    ) -> None:
        self._remote = remote
        self._job = job
        self._context = context
        self._finished = False
        self._inputs = remote._checked(inputs)  # the kept tensors among them must outlast the run
        remote._define(context)
        number, new = remote._job_number(job)
        call = messages.Call(kind=messages.Call.RUN, handle=remote._handle, job=number, packed=packed)
        self._shapes = returned_shapes(remote.graph, call)
        self._exchange = Exchange(remote.worker.work, context)
        self._exchange.send(_run_requests(self._exchange, call, remote, self._inputs, new))

    def offer(self, frame: Message) -> None:
        """Pass on a frame that another share has sent, if this one needs it. It never waits, on any thread."""
        if frame.name in self._remote.graph.received:
            self._exchange.send([messages.Request(frames=[frame])])

    def result(self, on_sent: Callable[[Message], None]) -> Outputs:
        """Raises StartAgain where all the shares must be run again."""
        worker = self._remote.worker
        try:
            return self._collect(on_sent)
        except Interrupted:
            worker.work.await_repair(lambda: self._context.cancellation.cancelled)
            raise LinkBroke(f"the connection to {worker.name} broke in the middle of a step") from None
        except (LacksGraph, LacksJob) as error:
            self._remote._note_forgotten(error)
            raise StartAgain(str(error)) from None

    def _collect(self, on_sent: Callable[[Message], None]) -> Outputs:
        graph = self._remote.graph
        worker = self._remote.worker
        assembler = Assembler(self._shapes, self._exchange.memory.shared)
        while True:
            reply = self._exchange.receive()
            for frame in reply.frames:
                if frame.name in graph.sent:
                    on_sent(frame)
                else:
                    assembler.add([frame])
            if reply.WhichOneof("kind") == "done":
                break
        if not assembler.complete:
            raise ProtocolError(f"{worker.name} left out some of the run's outputs")
        self._finished = True
        self._exchange.count(received=self._exchange.memory.bytes_among(list(assembler.tensors.values())))
        worker.memory = unpack(MemoryReport, reply.done.memory)
        return Outputs(assembler.tensors, reply.done, worker.memory)

    def close(self) -> None:
        self._exchange.close()
        if not self._finished:  # the job's inputs may never have arrived
            self._remote.forget_job(self._job)


def _run_requests(
    exchange: Exchange, call: Message, remote: RemoteGraph, inputs: Inputs, brings_job: bool
) -> Iterator[Message]:
    held = set() if brings_job else {name for name, op in remote.graph.inputs.items() if op.lifetime == "job"}
    arrays = {name: each for name, each in inputs.items() if not isinstance(each, KeptTensor) and name not in held}
    requests = exchange.carrying(arrays)
    first = next(requests)
    first.call.CopyFrom(call)
    first.call.brings_job = brings_job
    first.call.kept_inputs.update({name: each.number for name, each in inputs.items() if isinstance(each, KeptTensor)})
    if (room_at := exchange.memory.lend_room(room_shape(remote.graph, call))) is not None:
        first.call.room_at = room_at
    first.call.dropped.extend(remote.worker.work.take_dropped())
    yield first
    yield from requests
