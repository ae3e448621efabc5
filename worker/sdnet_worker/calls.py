"""One call on the device, made for a Work stream: its turn in the queue, its inputs, and its reports and outputs."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from sdnet_proto import eight_bit
from sdnet_proto.chain import decode_chain
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.failures import LacksGraph, LacksJob, LacksKept, ProtocolError, StartAgain, WorkerBusy
from sdnet_proto.framing import BYTE, Assembler, framed, room_shape
from sdnet_proto.shared_memory import SharedMemory, empty_in
from sdnet_proto.state import Turn
from sdnet_proto.wire import Message, messages, pack, printable
from sdnet_worker.graph_registry import Tensors
from sdnet_worker.pipe import RunOrder
from sdnet_worker.supervisor import DefinedGraph, DeviceCaller, StaleWeights

if TYPE_CHECKING:
    from sdnet_worker.work_stream import WorkStream

# A run that waits for a late input gives the device to others after this long. The input may be queued behind it, here
# or on a worker that is waiting for this one.
_GIVE_WAY_SECONDS = 0.5
_unnamed_jobs = itertools.count()


def _packed_to_send(outputs: Tensors, packed: Collection[str]) -> Tensors:
    """The service rounds them to 8 bits, so that the device can go on meanwhile."""
    return {name: eight_bit.pack(tensor) if name in packed else tensor for name, tensor in outputs.items()}


class ShareTraffic:
    """The values that a share of the tokens exchanges with the other shares, through the coordinator.

    None of them is kept, so when the device begins a run again, all the other shares must begin again too.
    """

    def __init__(self, send: Callable[[Message], None], packed: Collection[str]) -> None:
        self.peers_run = False  # it is past its first exchange, so every peer has its own device
        self._send = send
        self._packed = packed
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
        for reply in framed(messages.Reply, _packed_to_send({name: tensor}, self._packed)):
            self._send(reply)

    def note_received(self, name: str) -> None:
        self._trade(name)
        self._has_received = True

    def finish(self) -> None:
        """Waits until all that it sends has left."""
        self._sender.shutdown()


class StreamCall(DeviceCaller):
    """Reports to a stream. Unless `number` is 0, a later call with the same number resumes it."""

    def __init__(self, stream: WorkStream, number: int = 0) -> None:
        self._stream = stream
        self._resources = stream.resources
        self._coordinator = stream.coordinator
        self._number = number
        self._told_of_pause = False

    def on_device(
        self, kind: str, defined: DefinedGraph | None = None, inputs: object = None, order: RunOrder | None = None
    ) -> tuple[Any, Message]:
        """Wait for a turn and make the call. Returns its result, and a Done with its times."""
        shared = self._resources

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
                    result = shared.device.call(kind, caller, defined, inputs, order)
                except StaleWeights as error:
                    raise LacksGraph(str(error)) from None
                finally:
                    if order and order.keep:
                        shared.keepers.add(self._coordinator)
                times = {"seconds": time.perf_counter() - began, "queued_seconds": began - asked}
                return result, {**times, "memory": pack(shared.device.memory)}

        if self._number:
            result, done = shared.calls.run((self._coordinator, self._number), self, work, self._say_resumed)
        else:
            result, done = work(self)
        return result, messages.Done(**done)

    def _say_resumed(self) -> None:
        self._stream.send(messages.Reply(resumed={}))

    def has_left(self) -> bool:
        return self._stream.has_ended

    def wants_to_pause(self) -> bool:
        thermostat = self._resources.thermostat
        hot = thermostat.hot
        if hot and not self._told_of_pause:
            self._told_of_pause = True
            self._stream.send(messages.Reply(decision={"text": thermostat.reason, "warning": True}))
        return hot

    def progress(self, stage: str, done: int, total: int) -> None:
        self._stream.send(messages.Reply(progress={"stage": stage, "done": int(done), "total": int(total)}))

    def decision(self, text: str, warning: bool = False) -> None:
        if not self._resources.is_local:  # a local worker writes to its coordinator's terminal
            super().decision(text, warning)
        self._stream.send(messages.Reply(decision={"text": printable(text), "warning": warning}))


class RunCall(StreamCall):
    """A run of a graph, or a chain of runs."""

    def __init__(self, stream: WorkStream, defined: DefinedGraph, call: Message) -> None:
        graph = defined.graph
        is_share = bool(graph.sent or graph.received)
        super().__init__(stream, 0 if is_share or call.next_runs else call.number)
        self._defined = defined
        self._call = call
        self._order = self._read_order()
        self._share = ShareTraffic(stream.send, set(call.packed)) if is_share else None
        self._assembler = Assembler({})
        self._job_inputs: Tensors = {}
        self._new_job: Tensors = {}  # the job inputs that came with this call, until the registry has them
        self._taken: list[np.ndarray] = []  # the device may read shared memory until the call ends
        self._late_error: SdnetError | None = None
        self._arrived = threading.Condition()
        self._interim_seconds = 0.0
        self._waited = 0.0
        self._giving_way = False

    def _read_order(self) -> RunOrder:
        call = self._call
        graph = self._defined.graph
        owner = self._coordinator.name
        if not all(name in graph.inputs and name not in graph.received for name in call.kept_inputs):
            raise ProtocolError("a kept tensor is given for something that is not an input of the graph")
        for name in call.keep:
            if name not in graph.outputs and name not in graph.inputs:
                raise ProtocolError("a tensor to keep is neither an input nor an output of the graph")
            if name in graph.sent or name in graph.received or (name in graph.outputs and call.next_runs):
                raise ProtocolError("neither a chain's outputs nor the values that shares exchange can be kept")
        if not all(name in graph.outputs and name not in graph.pixels for name in call.packed):
            raise ProtocolError("a tensor to pack is not one of the graph's outputs in floats")
        if call.section >= graph.section_count:
            raise ProtocolError(f"the graph has no section {call.section}")
        if graph.section_count > 1 and (call.next_runs or call.keep or graph.sent or graph.received):
            raise ProtocolError("a graph with state can neither run in a chain, keep tensors nor exchange any")
        return RunOrder(
            turn=Turn(call.section, call.turn, call.follows),
            job=(owner, call.job) if call.job else next(_unnamed_jobs),
            half=call.half,
            kept_inputs={name: (owner, number) for name, number in call.kept_inputs.items()},
            keep={name: (owner, number) for name, number in call.keep.items()},
        )

    def run(self, frames: Sequence[Message]) -> None:
        """`frames` are those that came with the call."""
        with self._listed_if_share():
            given = self._read_early_inputs(frames)
            if not self._assembler.complete:
                threading.Thread(target=self._read_late_inputs, daemon=True).start()
            with self._in_turn() as waited_seconds:
                outputs, done = self._run_giving_way(given)
            done.queued_seconds += waited_seconds
            self._keep_job()  # a call that resumed another was never started
            self._await_inputs()  # those that the graph never read must still be taken off the stream
        done.seconds -= self._interim_seconds
        done.waited_seconds = self._waited
        self._stream.send_tensors(_packed_to_send(outputs, self._call.packed), messages.Reply(done=done))

    @contextmanager
    def _in_turn(self) -> Iterator[float]:
        """Runs that share a state arrive side by side, so that their inputs travel early. They run in their order."""
        began = time.perf_counter()
        turn = self._order.turn
        handle = self._defined.handle
        coordinator = self._coordinator
        with coordinator.turn_ended:
            while turn.section and coordinator.turns.get(handle, 0) < turn.follows:
                if self.has_left():
                    raise Cancelled
                if handle not in coordinator.turns:
                    raise LacksKept("the graph has no state")
                coordinator.turn_ended.wait(0.1)
        yield time.perf_counter() - began
        if turn.number:
            with coordinator.turn_ended:
                coordinator.turns[handle] = max(turn.number, coordinator.turns.get(handle, 0))
                coordinator.turn_ended.notify_all()

    @contextmanager
    def _listed_if_share(self) -> Iterator[None]:
        if self._share is None:
            yield
            return
        self._resources.shares.add(self._share)
        try:
            yield
        finally:
            self._resources.shares.discard(self._share)
            self._share.finish()

    def _run_giving_way(self, given: Tensors) -> tuple[Tensors, Message]:
        try:
            return self.on_device("run", self._defined, given, self._order)
        except Cancelled:
            if not self._giving_way:
                raise self._late_error or Cancelled() from None
        self._await_inputs()
        self._giving_way = False
        return self.on_device("run", self._defined, given, self._order)

    def _read_early_inputs(self, frames: Sequence[Message]) -> Tensors:
        """Read frames until the run can start, and return the inputs that it starts with."""
        call = self._call
        graph = self._defined.graph
        registry = self._resources.registry
        inputs = {name: op for name, op in graph.inputs_of(call.section).items() if name not in self._order.kept_inputs}
        of_job = [name for name, op in inputs.items() if op.lifetime == "job"]
        if of_job and not call.brings_job:
            self._job_inputs = registry.job(self._coordinator, self._defined.handle, call.job)
            if not all(name in self._job_inputs for name in of_job):  # it was a kept tensor the last time
                raise LacksJob("the job's inputs are not here")
        shapes: dict[str, Sequence[int]] = {
            name: op.dims for name, op in inputs.items() if name not in self._job_inputs
        }
        early = [name for name in shapes if inputs[name].lifetime != "late"]
        if call.next_runs:
            self._order.chain, of_chain = decode_chain(call.next_runs, graph)
            shapes.update(of_chain)
            early += of_chain
        self._order.room = self._room()
        self._assembler = Assembler(shapes, self._stream.memory, self._resources.device.shared, unpacks=True)
        tensors = self._assembler.tensors
        self._assembler.add(frames)
        while not all(name in tensors for name in early):
            self._assembler.add(self._next_frames())
        if of_job and call.brings_job and call.job:
            self._new_job = {name: tensors[name] for name in of_job}
            if self._stream.memory is None or self._resources.device_queue.queued:
                self._keep_job()  # there is nothing to copy, or there is time for it
        if self._order.chain:
            self._order.chain.given = {name: tensors[name] for name in of_chain}
        return {name: tensor for name, tensor in tensors.items() if name in inputs and name not in graph.received}

    def _room(self) -> np.ndarray | None:
        """The outputs go straight to the coordinator's memory if it has lent some, and else to the worker's."""
        shape = room_shape(self._defined.graph, self._call)
        if not self._call.HasField("room_at"):
            own = self._resources.device.shared
            return own.allocate(shape, BYTE) if own else None
        if self._stream.memory is None:
            raise ProtocolError("the call names a place in shared memory, and there is none")
        return self._stream.memory.view(self._call.room_at, shape, BYTE)

    def started(self) -> None:
        self._keep_job()

    def _keep_job(self) -> None:
        if self._new_job:
            inputs = {name: self._lasting(tensor) for name, tensor in self._new_job.items()}
            self._new_job = {}
            self._resources.registry.keep_job(self._coordinator, self._defined.handle, self._call.job, inputs)

    def _lasting(self, tensor: np.ndarray) -> np.ndarray:
        """The coordinator reuses the stream's memory after this call, so what lies there is copied."""
        if self._stream.memory is None or SharedMemory.holding(tensor) is not self._stream.memory:
            return tensor
        copy = empty_in(self._resources.device.shared, tensor.shape, tensor.dtype)
        copy[...] = tensor
        return copy

    def _next_frames(self) -> Any:
        request = self._stream.next_request()
        if request.WhichOneof("kind") is not None or not request.frames:
            raise ProtocolError("a message came before the run had all its inputs")
        return request.frames

    def _read_late_inputs(self) -> None:
        while not self._assembler.complete and not self._late_error:
            try:
                self._assembler.add(self._next_frames())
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

    def interim(self, outputs: Mapping[str, np.ndarray], seconds: float) -> None:
        assert self._order.chain
        self._order.chain.finished.append(outputs)  # after a crash, it goes on from what the coordinator has seen
        self._interim_seconds += seconds
        self._stream.send_tensors(outputs, messages.Reply(interim={"seconds": seconds}))

    def send(self, name: str, values: np.ndarray) -> None:
        assert self._share
        try:
            self._share.send(name, values)
        except StartAgain as error:
            self._late_error = error

    def has_left(self) -> bool:
        return super().has_left() or self._late_error is not None

    def wants_to_stop(self) -> bool:
        return self._giving_way or self.has_left()

    def input(self, name: str, seconds: float) -> np.ndarray | None:
        if name in self._job_inputs:
            return self._job_inputs[name]
        assembler = self._assembler
        began = time.perf_counter()
        with self._arrived:
            arrived = self._arrived.wait_for(lambda: assembler.has_had(name), seconds)
        self._waited += time.perf_counter() - began
        if arrived:
            return self._take(name) if name in self._defined.graph.received else assembler.tensors[name]
        if self._waited < _GIVE_WAY_SECONDS:
            return None
        if not self._share:
            self._giving_way |= bool(self._resources.device_queue.waiting)
        elif not self._share.peers_run and len(self._resources.shares) > 1:
            # Two steps may each hold a device that the other needs. Any other kind of run ends, or gives way itself.
            self._late_error = WorkerBusy("busy with a share of another picture's tokens")
        return None

    def _take(self, name: str) -> np.ndarray | None:
        assert self._share
        try:
            self._share.note_received(name)
        except StartAgain as error:
            self._late_error = error
        tensor = self._assembler.tensors.pop(name, None)
        if tensor is not None and SharedMemory.holding(tensor):
            self._taken.append(tensor)
        return tensor
