"""A graph on one worker."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sdnet.context import Context
from sdnet.remote.connection import Interrupted
from sdnet.remote.lane import Exchange, numbered_call
from sdnet.remote.upload import weight_requests
from sdnet_proto.chain import Chain
from sdnet_proto.encoding import encode_graph, handle_of
from sdnet_proto.errors import Cancelled, GraphError, SdnetError
from sdnet_proto.failures import LacksGraph, LacksJob, ProtocolError
from sdnet_proto.framing import Assembler, framed
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions, LoadReport, MemoryReport, OpTiming
from sdnet_proto.wire import Message, messages, printable, unpack

if TYPE_CHECKING:
    from sdnet.remote.client import WorkerClient

_REMEMBERED_JOBS = 4
_TRIES = 3
_job_numbers = itertools.count(1)


class Outputs(dict[str, np.ndarray]):
    """In f32, or in f16 where the device computed in that."""

    def __init__(self, tensors: Mapping[str, np.ndarray], done: Message, memory: MemoryReport | None) -> None:
        super().__init__(tensors)
        self.seconds: float = done.seconds  # on the device
        self.waited_seconds: float = done.waited_seconds  # of those, for late inputs
        self.queued_seconds: float = done.queued_seconds
        self.memory = memory  # the latest that the worker has reported


class RemoteGraph:
    """Keep it: the graph is encoded once. The worker may forget it, a weight or a job; calls then send that again."""

    def __init__(self, worker: WorkerClient, graph: Graph, options: LoadOptions, label: str, part: str) -> None:
        self.worker, self.graph, self.options, self.label, self.part = worker, graph, options, label, part
        self.report: LoadReport | None = None  # of the last `load`
        self._defined = False
        self._upload_bytes = self._lacking = 0  # of the unfinished upload in all, and when it was last resumed
        self._lock = threading.Lock()
        self._define_lock = threading.Lock()
        self._jobs: OrderedDict[Hashable, int] = OrderedDict()

    @cached_property
    def _definition(self) -> bytes:
        return encode_graph(self.graph, self.options)

    @cached_property
    def _handle(self) -> bytes:
        return handle_of(self._definition)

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
        inputs: Mapping[str, np.ndarray],
        job: Hashable = None,
        *,
        half: bool = False,
        chain: Chain | None = None,
        context: Context | None = None,
    ) -> RemoteRun:
        """Begin a run, waiting only for a first upload. Late inputs may be left out, and supplied afterwards.

        Pass the job inputs every time. They travel only when `job` is new to the worker, or is None. With `half`,
        outputs computed in bf16 travel as f16 where they fit. Leave the arrays unchanged until the result has come.
        With a `chain`, there is a further result for each of its sequels.
        """
        missing = [name for name, op in self.graph.inputs.items() if op.lifetime != "late" and name not in inputs]
        if missing:
            raise GraphError(f"the run lacks the inputs {missing}")
        if half and self.report is None:
            self.load(context)
        narrow = half and self.report is not None and self.report.dtype != "f32"
        return RemoteRun(self, self._checked(inputs), job, narrow, chain or Chain(), context or Context())

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        job: Hashable = None,
        *,
        half: bool = False,
        context: Context | None = None,
    ) -> Outputs:
        """As `start`, with all the inputs. It uploads and loads if need be."""
        if missing := [name for name in self.graph.inputs if name not in inputs]:
            raise GraphError(f"the run lacks the inputs {missing}")
        return self.start(inputs, job, half=half, context=context).result()

    def release(self) -> None:
        """Free its working memory on the worker. Never raises, nor waits for the device."""
        with self._lock:
            defined, self._defined = self._defined, False
            self._jobs.clear()
        if defined:
            self.worker.release(self._handle)

    def _checked(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, tensor in inputs.items():
            op = self.graph.inputs.get(name)
            if op is None:
                raise GraphError(f"the graph has no input {name!r}")
            if tensor.shape != tuple(op.dims):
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
            self._jobs.move_to_end(job)
            while len(self._jobs) > _REMEMBERED_JOBS:
                self._jobs.popitem(last=False)
            return self._jobs[job], new

    def forget_job(self, job: Hashable) -> None:
        with self._lock:
            self._jobs.pop(job, None)

    def _call(self, kind: int, context: Context) -> Message:
        call = numbered_call(kind=kind, handle=self._handle)
        for _ in range(_TRIES):
            self._define(context)
            try:
                done = self.worker.lanes.converse(context, lambda exchange: exchange.call(call))
            except LacksGraph:
                self._defined = False
                continue
            self.worker.memory = unpack(MemoryReport, done.memory)
            return done
        raise self._keeps_forgetting()

    def _keeps_forgetting(self) -> SdnetError:
        return SdnetError(f"{self.worker.name} keeps losing this graph's weights; check its disk and its --cache-size")

    def _define(self, context: Context) -> None:
        if self._defined:
            return
        process = self.worker.process
        with context.cancellation.holding(self._define_lock):
            for _ in range(_TRIES):
                if self._defined:
                    return
                if process and not process.share(self.graph.stored.values()):
                    raise self.worker.lanes.lose("its process ended")
                with contextlib.suppress(LacksGraph):
                    self._define_in_turn(context)
                    self._defined = True
                    return
        raise SdnetError(
            f"the weights sent to {self.worker.name} do not match their hashes. "
            "If the model's file has changed, load it again"
        )

    def _define_in_turn(self, context: Context) -> None:
        """One upload at a time gets the first module working soonest, and sends what two graphs share only once.

        A graph whose weights the worker holds does not wait for that.
        """
        lock = self.worker.upload_lock
        if lock.locked() and len(self.worker.held(self.graph.stored)) == len(self.graph.stored):
            self.worker.lanes.converse(context, self._send_definition)
            return
        with context.cancellation.holding(lock):
            self.worker.lanes.converse(context, self._send_definition)

    def _send_definition(self, exchange: Exchange) -> None:
        names = {"label": printable(self.label, 200), "part": printable(self.part, 200)}
        exchange.send([messages.Request(define={"definition": self._definition, **names})])
        reply = exchange.receive()
        if reply.WhichOneof("kind") == "wanted":
            self._send_weights(exchange, {piece.digest.hex(): piece.offset for piece in reply.wanted.pieces})
        exchange.note_left(self._handle, "upload", 0)

    def _send_weights(self, exchange: Exchange, offsets: dict[str, int]) -> None:
        stored, worker = self.graph.stored, self.worker
        if not all(digest in stored and offset < stored[digest].stored_bytes for digest, offset in offsets.items()):
            raise ProtocolError(f"{worker.name} asked for a weight that the graph does not have")
        lacking = sum(stored[digest].stored_bytes - offset for digest, offset in offsets.items())
        # An upload has advanced by what the worker has kept, not by what was sent.
        exchange.note_left(self._handle, "upload", lacking)
        if lacking < self._lacking:
            worker.lanes.advanced()
        total = self._upload_bytes = max(self._upload_bytes, lacking)
        self._lacking, done = lacking, total - lacking

        def on_sent(count: int) -> None:
            nonlocal done
            done += count
            exchange.count(weights_sent=count)
            if done < total:
                exchange.context.progress(worker.name, "upload", done, total)

        exchange.context.progress(worker.name, "upload", done, total)
        began = time.perf_counter()
        exchange.send(weight_requests(stored, offsets, on_sent))
        exchange.receive()
        self._upload_bytes = self._lacking = 0
        worker.note_upload(lacking, time.perf_counter() - began)
        exchange.context.progress(worker.name, "upload", total, total)


class RemoteRun:
    """A run under way. End it with `result` or `cancel`.

    While it waits for a late input it gives the device to other work, so runs that feed each other cannot deadlock.
    """

    def __init__(
        self,
        remote: RemoteGraph,
        inputs: dict[str, np.ndarray],
        job: Hashable,
        half: bool,
        chain: Chain,
        context: Context,
    ) -> None:
        self._remote, self._inputs, self._context = remote, inputs, context
        self._warned: set[str] = set()
        self._chain = chain
        self._results = 0  # that the caller has had
        self._passed_on: set[str] = set()  # the next result's outputs that `on_output` has had
        self._lock = threading.RLock()
        self._cancelled = self._reading = False
        number, new = remote._job_number(job)
        self._call = numbered_call(kind=messages.Call.RUN, handle=remote._handle, job=number, half=half)
        chain.encode(self._call.sequels)
        self._begin(new)

    @property
    def results_left(self) -> int:
        return len(self._chain.sequels) + 1 - self._results

    def _begin(self, brings_job: bool) -> None:
        remote = self._remote
        remote._define(self._context)
        self._repeats = self._results  # a chain that starts again sends these once more
        with self._lock:
            if self._cancelled:
                raise Cancelled
            requests = run_requests(self._call, remote.graph, self._inputs | self._chain.given, brings_job)
            self._exchange = Exchange(remote.worker.lanes, self._context, self._warned)
            try:
                self._exchange.send(requests)
            except BaseException:
                self._exchange.close()
                raise

    def supply(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Send late inputs, from any thread, without waiting."""
        checked = self._remote._checked(inputs)
        with self._lock:
            if repeated := checked.keys() & self._inputs.keys():
                raise GraphError(f"the inputs {sorted(repeated)} were given already")
            self._inputs.update(checked)
            if checked:
                self._exchange.send(framed(messages.Request, checked))

    def result(self, on_output: Callable[[str, np.ndarray], None] | None = None) -> Outputs:
        """`on_output` gets each output as soon as it is whole, on this thread."""
        self._reading = True
        forgotten = 0
        while True:
            try:
                return self._next_result(on_output)
            except Interrupted:
                self._remote.worker.lanes.await_repair(lambda: self._cancelled or self._context.cancellation.cancelled)
            except (LacksGraph, LacksJob) as error:
                self._remote._defined &= isinstance(error, LacksJob)
                if (forgotten := forgotten + 1) > _TRIES:
                    raise self._remote._keeps_forgetting() from None
            self._begin(brings_job=True)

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
            self._results, self._reading, self._passed_on = self._results + 1, False, set()
            if self._cancelled or not self.results_left:
                self._exchange.close()
        return outputs

    def _collect(self, on_output: Callable[[str, np.ndarray], None] | None) -> Outputs:
        if self._cancelled:
            raise Cancelled
        worker = self._remote.worker
        assembler = Assembler(self._remote.graph.output_shapes)
        while True:
            reply = self._exchange.receive()
            for name in assembler.add(reply.frames):
                if on_output and name not in self._passed_on:
                    self._passed_on.add(name)
                    on_output(name, assembler.tensors[name])
            if (ending := reply.WhichOneof("kind")) in ("done", "interim"):
                break
        if not assembler.complete or (ending == "done") != (self.results_left == 1 and not self._repeats):
            raise ProtocolError(f"{worker.name} left out some of the run's outputs")
        if ending == "done":
            worker.memory = unpack(MemoryReport, reply.done.memory)
        return Outputs(assembler.tensors, getattr(reply, ending), worker.memory)

    def cancel(self) -> None:
        """From any thread. It does nothing once the last result has come."""
        with self._lock:
            self._cancelled = True
            self._exchange.cancel()
            if not self._reading:
                self._exchange.close()


def run_requests(call: Message, graph: Graph, tensors: Mapping[str, np.ndarray], brings_job: bool) -> Iterator[Message]:
    kept = set() if brings_job else {name for name, op in graph.inputs.items() if op.lifetime == "job"}
    requests = framed(messages.Request, {name: tensor for name, tensor in tensors.items() if name not in kept})
    first = next(requests)
    first.call.CopyFrom(call)
    first.call.brings_job = brings_job
    yield first
    yield from requests
