"""The connection that carries uploads and runs, and the exchanges on it."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from sdnet.context import Context, Traffic
from sdnet.remote.connection import (
    CODES_WITH_REASON,
    Connection,
    Interrupted,
    close_without_hanging,
    in_background,
    reason_of,
)
from sdnet.remote.errors import WorkerLost
from sdnet.remote.stream_memory import StreamMemory
from sdnet_proto.channel import grpc, stub
from sdnet_proto.errors import Cancelled
from sdnet_proto.failures import ProtocolError, WorkerBusy, from_failure
from sdnet_proto.framing import framed
from sdnet_proto.wire import MAX_NAME, SERVICE, Message, messages, printable

_METHOD = f"/{SERVICE.full_name}/Work"
_MAX_IDLE = 4  # streams
T = TypeVar("T")
_call_numbers = itertools.count(1)


def numbered_call(**fields: object) -> Message:
    """A call that can be resumed. If it is sent again, the worker goes on with it instead of starting again."""
    return messages.Call(number=next(_call_numbers), **fields)


class StreamEnded(Exception):
    def __init__(self, code: grpc.StatusCode, details: str = "") -> None:
        self.code = code
        self.details = details


class ReusableStream:
    """A Work stream that stays open between exchanges, since opening one costs as much as a round trip.

    gRPC's threads send whatever is queued, whether or not anyone is waiting for a reply.
    """

    def __init__(self, channel: grpc.Channel, headers: Any, address: str) -> None:
        self.memory = StreamMemory(address)
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._call = channel.stream_stream(_METHOD)(self._requests(), metadata=headers)

    def _requests(self) -> Iterator[bytes]:
        """Each message is drawn only when the last has left, so an upload is read as the link takes it."""
        while (batch := self._outbox.get()) is not None:
            try:
                yield from batch
            except Exception as error:  # gRPC would log it, and hide it from the caller
                self._error = error
                self._call.cancel()
                return

    def send(self, requests: Iterable[bytes]) -> None:
        self._outbox.put(requests)

    def receive(self) -> bytes:
        try:
            return next(self._call)
        except StopIteration:
            raise StreamEnded(grpc.StatusCode.OK) from None
        except grpc.RpcError as error:
            raise self._error or StreamEnded(error.code(), error.details() or "") from None
        except ValueError:  # the channel was closed by another thread
            raise StreamEnded(grpc.StatusCode.CANCELLED) from None

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._call.cancel()
        self._outbox.put(None)
        self.memory.close()


class WorkConnection(Connection):
    """A pool of Work streams to one worker. `name` gives the worker's name, and `lose` marks the worker as lost."""

    def __init__(
        self, channel: grpc.Channel, headers: Any, name: Callable[[], str], lose: Callable[[str], WorkerLost]
    ) -> None:
        super().__init__(channel)
        self.address = ""  # as it was dialled; it tells whether memory may be shared
        self.name = name
        self.lose = lose
        self.traffic = Traffic()
        self.dropped: deque[int] = deque()  # the numbers of kept tensors that have become garbage
        self._headers = headers
        self._changed = threading.Condition()
        self._idle: list[ReusableStream] = []
        self._open: set[ReusableStream] = set()
        self._ping: grpc.Future | None = None
        self._closed = False

    def take_dropped(self) -> list[int]:
        numbers = []
        with contextlib.suppress(IndexError):
            while True:
                numbers.append(self.dropped.popleft())
        return numbers

    def await_repair(self, cancelled: Callable[[], bool]) -> None:
        with self._changed:
            while self.broken and not self._closed and not cancelled():
                self._changed.wait(0.1)

    def take(self) -> ReusableStream:
        with self._changed:
            if not self._closed:
                stream = self._idle.pop() if self._idle else ReusableStream(self.channel, self._headers, self.address)
                self._open.add(stream)
                return stream
        raise self.lose("the connection closed")

    def give_back(self, stream: ReusableStream, finished: bool) -> None:
        with self._changed:
            if finished and stream in self._open and len(self._idle) < _MAX_IDLE:
                stream.memory.take_back()
                self._idle.append(stream)
                return
            self._open.discard(stream)
        stream.close()

    def failed(self, stream: ReusableStream) -> None:
        with self._changed:
            self.broken |= stream in self._open

    def tick(self, beats: float) -> None:
        """A step is silent for as long as it takes, so the connection is asked for a sign of life."""
        with self._changed:
            waiting = len(self._open) > len(self._idle)
            self.silence = self.silence + beats if waiting or self.broken else 0.0
            if self.silence >= 1 and not self._closed and (self._ping is None or self._ping.done()):
                self._ping = stub(self.channel).Hello.future(messages.Empty())
                self._ping.add_done_callback(self._pinged)

    def _pinged(self, ping: grpc.Future) -> None:
        if ping.code() == grpc.StatusCode.OK and ping is self._ping:
            self.heard()

    def replace(self, channel: grpc.Channel) -> None:
        with self._changed:
            old = self.channel
            self.channel = channel
            self.broken = False
            self._ping = None
            streams = self._forget_streams()
        for stream in streams:
            in_background(stream.close)
        in_background(old.close)
        if self._closed:
            in_background(channel.close)

    def _forget_streams(self) -> set[ReusableStream]:
        streams = self._open
        self._open = set()
        self._idle = []
        self._changed.notify_all()
        return streams

    def close(self) -> None:
        with self._changed:
            self._closed = True
            streams = self._forget_streams()
        for stream in streams:
            stream.close()

    def disconnect(self) -> None:
        close_without_hanging(self.channel.close)

    def converse(self, context: Context, talk: Callable[[Exchange], T]) -> T:
        """Call `talk` with an exchange, and with another whenever that one is interrupted."""
        warned: set[str] = set()
        while True:
            try:
                with Exchange(self, context, warned) as exchange:
                    return talk(exchange)
            except Interrupted:
                self.await_repair(lambda: context.cancellation.cancelled)


class Exchange:
    """Some requests and their replies. Leaving it before `done` has come cancels the worker's work."""

    def __init__(self, connection: WorkConnection, context: Context, warned: set[str] | None = None) -> None:
        """`warned` holds the warnings that were passed on already, since a worker repeats them when a call resumes."""
        context.cancellation.check()
        self.context = context
        self._connection = connection
        self._warnings = set() if warned is None else warned
        self._lock = threading.RLock()
        self._cancelled = self._finished = self._closed = False
        self._handle = b""
        self._stream = connection.take()
        self.memory = self._stream.memory
        context.cancellation.attach(self.cancel)

    def send(self, requests: Iterable[Message]) -> None:
        """Returns at once. The iterable is read on another thread."""
        with self._lock:
            if not self._closed:
                self._stream.send(self._counted(requests))

    def _counted(self, requests: Iterable[Message]) -> Iterator[bytes]:
        for request in requests:
            self.memory.ask(request)
            data = request.SerializeToString()
            self.count(sent=len(data))
            yield data
            self._connection.silence = 0.0  # the connection takes data, though a ping may be queued behind it

    def carrying(self, tensors: Mapping[str, np.ndarray]) -> Iterator[Message]:
        """The requests that bring the tensors to the worker, through shared memory where they can."""
        lent = {name: self.memory.lend(tensor) for name, tensor in tensors.items()}
        self.count(sent=self.memory.bytes_among(list(lent.values())))
        yield from framed(messages.Request, lent, self.memory.shared)

    def count(self, **amounts: int) -> None:
        self._connection.traffic.add(**amounts)
        self.context.traffic.add(**amounts)

    def note_left(self, handle: bytes, stage: str, left: int) -> None:
        """Record how much of an upload or a load remains. The context's record outlasts the loss of this worker."""
        self.context.traffic.note_left((self._connection.name(), handle, stage), left)

    def call(self, call: Message) -> Message:
        """Make a call that takes no inputs, and return its `done`."""
        self.send([messages.Request(call=call)])
        self._handle = call.handle
        return self.receive().done

    def receive(self) -> Message:
        """The next reply that is not progress or a decision. A failure is raised."""
        while True:
            reply = self._next()
            kind = reply.WhichOneof("kind")
            if kind in ("done", "interim", "resumed"):
                self._connection.advanced()
            match kind:
                case "resumed":
                    pass
                case "memory":
                    self.memory.accept(reply.memory)
                case "progress":
                    self._on_progress(reply.progress)
                case "decision":
                    self._on_decision(reply.decision)
                case "failure":
                    error = from_failure(reply.failure, self._connection.name())
                    # Had we cancelled, no reply would have come: the worker is stopping, or has given us up.
                    if isinstance(error, Cancelled) and not self._cancelled:
                        raise self._connection.lose("it stopped")
                    raise error
                case _:
                    self._finished = kind == "done"
                    return reply

    def _on_progress(self, progress: Message) -> None:
        self.note_left(self._handle, progress.stage, progress.total - progress.done)
        stage = printable(progress.stage, MAX_NAME)
        self.context.progress(self._connection.name(), stage, progress.done, progress.total)

    def _on_decision(self, decision: Message) -> None:
        text = printable(decision.text)
        if text in self._warnings:
            return
        if decision.warning:
            self._warnings.add(text)
        self.context.events.decision(self._connection.name(), text, decision.warning)

    def _next(self) -> Message:
        try:
            data = self._stream.receive()
        except StreamEnded as end:
            if self._cancelled:
                raise Cancelled from None
            reason = reason_of(end.code, end.details)
            if end.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise WorkerBusy(f"{self._connection.name()}: {reason}") from None
            if end.code in CODES_WITH_REASON:
                raise self._connection.lose(reason) from None
            self._connection.failed(self._stream)
            raise Interrupted from None
        self._connection.heard()
        self.count(received=len(data))
        try:
            return messages.Reply.FromString(data)
        except DecodeError:
            raise ProtocolError(f"{self._connection.name()} sent a reply that cannot be read") from None

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if not self._closed:
                self._stream.cancel()

    def close(self) -> None:
        self.context.cancellation.detach(self.cancel)
        with self._lock:
            if not self._closed:
                self._closed = True
                self._connection.give_back(self._stream, self._finished and not self._cancelled)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
