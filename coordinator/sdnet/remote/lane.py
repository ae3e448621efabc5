"""Work streams. Each is kept open and used again, since a new call costs as much as a round trip."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from google.protobuf.message import DecodeError

from sdnet.context import Context, Traffic
from sdnet.remote.connection import Connection, Interrupted
from sdnet.remote.errors import WorkerLost
from sdnet.remote.heartbeat import WORDED, reason_of
from sdnet.remote.streams import Stream, StreamEnded
from sdnet.remote.teardown import close_without_hanging, in_background
from sdnet_proto.channel import grpc, stub
from sdnet_proto.errors import Cancelled
from sdnet_proto.failures import ProtocolError, WorkerBusy, from_failure
from sdnet_proto.wire import MAX_NAME, Message, messages, printable

_MAX_IDLE = 4
T = TypeVar("T")
_call_numbers = itertools.count(1)


def numbered_call(**fields: object) -> Message:
    """If it is sent again, the worker goes on with it instead of beginning anew."""
    return messages.Call(number=next(_call_numbers), **fields)


class Lanes(Connection):
    """One worker's streams, and what an exchange on them needs to know of that worker."""

    def __init__(
        self, channel: grpc.Channel, headers: Any, name: Callable[[], str], lose: Callable[[str], WorkerLost]
    ) -> None:
        super().__init__(channel)
        self.name, self.lose = name, lose
        self.traffic = Traffic()
        self._headers = headers
        self._changed = threading.Condition()
        self._idle: list[Stream] = []
        self._open: set[Stream] = set()
        self._ping: grpc.Future | None = None
        self._closed = False

    def await_repair(self, cancelled: Callable[[], bool]) -> None:
        with self._changed:
            while self.broken and not self._closed and not cancelled():
                self._changed.wait(0.1)

    def take(self) -> Stream:
        with self._changed:
            if not self._closed:
                stream = self._idle.pop() if self._idle else Stream(self.channel, self._headers)
                self._open.add(stream)
                return stream
        raise self.lose("the connection closed")

    def give_back(self, stream: Stream, finished: bool) -> None:
        with self._changed:
            if finished and stream in self._open and len(self._idle) < _MAX_IDLE:
                self._idle.append(stream)
                return
            self._open.discard(stream)
        stream.close()

    def failed(self, stream: Stream) -> None:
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
            old, self.channel, self.broken, self._ping = self.channel, channel, False, None
            streams = self._forget_streams()
        for stream in streams:
            in_background(stream.close)
        in_background(old.close)
        if self._closed:
            in_background(channel.close)

    def _forget_streams(self) -> set[Stream]:
        streams, self._open, self._idle = self._open, set(), []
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

    def __init__(self, lanes: Lanes, context: Context, warned: set[str] | None = None) -> None:
        """`warned` holds the warnings that were passed on already, since a worker repeats them when a call resumes."""
        context.cancellation.check()
        self.context, self._lanes = context, lanes
        self._warnings = set() if warned is None else warned
        self._meters = [lanes.traffic, context.traffic]
        self._lock = threading.RLock()
        self._cancelled = self._finished = self._closed = False
        self._handle = b""
        self._stream = lanes.take()
        context.cancellation.attach(self.cancel)

    def send(self, requests: Iterable[Message]) -> None:
        """Returns at once. The iterable is read on another thread."""
        with self._lock:
            if not self._closed:
                self._stream.send(self._counted(requests))

    def _counted(self, requests: Iterable[Message]) -> Iterator[bytes]:
        for request in requests:
            data = request.SerializeToString()
            self.count(sent=len(data))
            yield data
            self._lanes.silence = 0.0  # the connection takes data, though a ping may be queued behind it

    def count(self, **amounts: int) -> None:
        for meter in self._meters:
            meter.add(**amounts)

    def note_left(self, handle: bytes, stage: str, left: int) -> None:
        for meter in self._meters[1:]:  # the caller's, which outlasts this worker's loss and return
            meter.note_left((self._lanes.name(), handle, stage), left)

    def call(self, call: Message) -> Message:
        """The `done` of a call that takes no inputs."""
        self.send([messages.Request(call=call)])
        self._handle = call.handle
        return self.receive().done

    def receive(self) -> Message:
        """The next reply that is not progress or a decision. A failure is raised."""
        while True:
            reply = self._next()
            kind = reply.WhichOneof("kind")
            if kind in ("done", "interim", "resumed"):
                self._lanes.advanced()
            match kind:
                case "resumed":
                    pass
                case "progress":
                    stage, done, total = reply.progress.stage, reply.progress.done, reply.progress.total
                    self.note_left(self._handle, stage, total - done)
                    self.context.progress(self._lanes.name(), printable(stage, MAX_NAME), done, total)
                case "decision":
                    text, warning = printable(reply.decision.text), reply.decision.warning
                    if text not in self._warnings:
                        self._warnings.update([text] * warning)
                        self.context.events.decision(self._lanes.name(), text, warning)
                case "failure":
                    error = from_failure(reply.failure, self._lanes.name())
                    # Had we cancelled, no reply would have come: the worker is stopping, or has given us up.
                    if isinstance(error, Cancelled) and not self._cancelled:
                        raise self._lanes.lose("it stopped")
                    raise error
                case _:
                    self._finished = kind == "done"
                    return reply

    def _next(self) -> Message:
        try:
            data = self._stream.receive()
        except StreamEnded as end:
            if self._cancelled:
                raise Cancelled from None
            reason = reason_of(end.code, end.details)
            if end.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise WorkerBusy(f"{self._lanes.name()}: {reason}") from None
            if end.code in WORDED:
                raise self._lanes.lose(reason) from None
            self._lanes.failed(self._stream)
            raise Interrupted from None
        self._lanes.heard()
        self.count(received=len(data))
        try:
            return messages.Reply.FromString(data)
        except DecodeError:
            raise ProtocolError(f"{self._lanes.name()} sent a reply that cannot be read") from None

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
                self._lanes.give_back(self._stream, self._finished and not self._cancelled)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
