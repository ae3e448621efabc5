"""Work streams. Each is kept open and used again, since a new call costs as much as a round trip."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from google.protobuf.message import DecodeError

from sdnet.remote.calls import CallContext, RemoteEvents, Traffic
from sdnet.remote.errors import WorkerLost
from sdnet.remote.heartbeat import reason_of
from sdnet.remote.streams import DirectStream, Stream, StreamEnded, ThreadedStream
from sdnet_proto.channel import grpc
from sdnet_proto.errors import Cancelled
from sdnet_proto.failures import ProtocolError, WorkerBusy, from_failure
from sdnet_proto.wire import MAX_NAME, Message, messages, printable

_MAX_IDLE = 4
log = logging.getLogger(__name__)


class Lanes:
    """One worker's streams, and what an exchange on them needs to know of that worker."""

    def __init__(
        self,
        channel: grpc.Channel,
        headers: Any,
        name: Callable[[], str],
        heard: Callable[[], None],
        lose: Callable[[str], WorkerLost],
    ) -> None:
        self.name, self.heard, self.lose = name, heard, lose
        self.traffic = Traffic()
        self._channel, self._headers = channel, headers
        self._lock = threading.Lock()
        self._idle: dict[type[Stream], list[Stream]] = {ThreadedStream: [], DirectStream: []}
        self._open: set[Stream] = set()
        self._closed = False
        self._quickest: type[Stream] = DirectStream

    def take(self, one_request: bool) -> Stream:
        with self._lock:
            if not self._closed:
                try:
                    return self._take(self._quickest if one_request else ThreadedStream)
                except (ImportError, AttributeError, TypeError) as error:
                    log.debug("this release of grpcio has no direct streams (%r), so each step takes longer", error)
                    self._quickest = ThreadedStream
                    return self._take(ThreadedStream)
        raise self.lose("the connection closed")

    def _take(self, kind: type[Stream]) -> Stream:
        if self._idle[kind]:
            return self._idle[kind].pop()
        stream = kind(self._channel, self._headers)
        self._open.add(stream)
        return stream

    def give_back(self, stream: Stream, finished: bool) -> None:
        with self._lock:
            if finished and stream.reusable and not self._closed and len(self._idle[type(stream)]) < _MAX_IDLE:
                self._idle[type(stream)].append(stream)
                return
            self._open.discard(stream)
        stream.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            streams, self._open = self._open, set()
        for stream in streams:
            stream.close()


class Exchange:
    """Some requests and their replies. Leaving it before `done` has come cancels the worker's work."""

    def __init__(self, lanes: Lanes, context: CallContext, *, one_request: bool = False) -> None:
        if context.cancel and context.cancel.cancelled:
            raise Cancelled
        self.events = context.events or RemoteEvents()
        self._lanes, self._cancel = lanes, context.cancel
        self._meters = [lanes.traffic, context.traffic] if context.traffic else [lanes.traffic]
        self._lock = threading.RLock()
        self._cancelled = self._finished = self._closed = False
        self._stream = lanes.take(one_request)
        if self._cancel:
            self._cancel.attach(self.cancel)

    def send(self, requests: Iterable[Message]) -> None:
        """Returns at once. Unless there is only one request, the iterable is read on another thread."""
        with self._lock:
            if not self._closed:
                self._stream.send(self._counted(requests))

    def _counted(self, requests: Iterable[Message]) -> Iterator[bytes]:
        for request in requests:
            data = request.SerializeToString()
            self.count(sent=len(data))
            yield data

    def count(self, **amounts: int) -> None:
        for meter in self._meters:
            meter.add(**amounts)

    def receive(self) -> Message:
        """The next reply that is not progress or a decision. A failure is raised."""
        while True:
            reply = self._next()
            match reply.WhichOneof("kind"):
                case "progress":
                    stage, done, total = reply.progress.stage, reply.progress.done, reply.progress.total
                    self.events.progress(self._lanes.name(), printable(stage, MAX_NAME), done, total)
                case "decision":
                    self.events.decision(self._lanes.name(), printable(reply.decision.text), reply.decision.warning)
                case "failure":
                    error = from_failure(reply.failure, self._lanes.name())
                    # Had we cancelled, no reply would have come: the worker is stopping, or has given us up.
                    if isinstance(error, Cancelled) and not self._cancelled:
                        raise self._lanes.lose("it stopped")
                    raise error
                case kind:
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
            raise self._lanes.lose(reason) from None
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
        if self._cancel:
            self._cancel.detach(self.cancel)
        with self._lock:
            if not self._closed:
                self._closed = True
                self._lanes.give_back(self._stream, self._finished and not self._cancelled)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
