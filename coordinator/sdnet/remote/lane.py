"""Work streams. Each is kept open and used again, since a new call costs as much as a round trip."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from sdnet.remote.calls import CallContext, RemoteEvents, Traffic
from sdnet.remote.errors import WorkerLost
from sdnet.remote.heartbeat import reason_of
from sdnet_proto.channel import grpc
from sdnet_proto.errors import Cancelled
from sdnet_proto.failures import WorkerBusy, from_failure
from sdnet_proto.wire import MAX_NAME, Message, printable

_MAX_IDLE = 4


class Lane:
    def __init__(self, work: Any, headers: Any) -> None:
        self.outbox: queue.SimpleQueue[Iterable[Message] | None] = queue.SimpleQueue()
        self.error: Exception | None = None
        self.call = work(self._requests(), metadata=headers)

    def _requests(self) -> Iterator[Message]:
        """gRPC's thread draws each message only when the last has left, so an upload is read as the link takes it."""
        while (batch := self.outbox.get()) is not None:
            try:
                yield from batch
            except Exception as error:  # gRPC would log it, and hide it from the caller
                self.error = error
                self.call.cancel()
                return

    def close(self) -> None:
        self.call.cancel()
        self.outbox.put(None)


class Lanes:
    """One worker's streams, and what an exchange on them needs to know of that worker."""

    def __init__(
        self,
        work: Any,
        headers: Any,
        name: Callable[[], str],
        heard: Callable[[], None],
        lose: Callable[[str], WorkerLost],
    ) -> None:
        self.name, self.heard, self.lose = name, heard, lose
        self.traffic = Traffic()
        self._work, self._headers = work, headers
        self._lock = threading.Lock()
        self._idle: list[Lane] = []
        self._open: set[Lane] = set()
        self._closed = False

    def take(self) -> Lane:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if not self._closed:
                lane = Lane(self._work, self._headers)
                self._open.add(lane)
                return lane
        raise self.lose("the connection closed")

    def give_back(self, lane: Lane, reusable: bool) -> None:
        with self._lock:
            if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
                self._idle.append(lane)
                return
            self._open.discard(lane)
        lane.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            lanes, self._open, self._idle = self._open, set(), []
        for lane in lanes:
            lane.close()


class Exchange:
    """Some requests and their replies. Leaving it before `done` has come cancels the worker's work."""

    def __init__(self, lanes: Lanes, context: CallContext) -> None:
        if context.cancel and context.cancel.cancelled:
            raise Cancelled
        self.events = context.events or RemoteEvents()
        self._lanes, self._cancel = lanes, context.cancel
        self._meters = [lanes.traffic, context.traffic] if context.traffic else [lanes.traffic]
        self._lock = threading.RLock()
        self._cancelled = self._finished = self._closed = False
        self._lane = lanes.take()
        if self._cancel:
            self._cancel.attach(self.cancel)

    def send(self, requests: Iterable[Message]) -> None:
        """Returns at once. The iterable is read on another thread."""
        with self._lock:
            if not self._closed:
                self._lane.outbox.put(self._counted(requests))

    def _counted(self, requests: Iterable[Message]) -> Iterator[Message]:
        for request in requests:
            self.count(sent=request.ByteSize())
            yield request

    def count(self, **amounts: int) -> None:
        for meter in self._meters:
            meter.add(**amounts)

    def receive(self) -> Message:
        """The next reply that is not progress or a decision. A failure is raised."""
        while True:
            reply = self._next()
            self._lanes.heard()
            self.count(received=reply.ByteSize())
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
            return next(self._lane.call)
        except StopIteration:
            reason = "it stopped"
        except grpc.RpcError as error:
            reason = reason_of(error)
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise WorkerBusy(f"{self._lanes.name()}: {reason}") from None
        except ValueError:  # the channel was closed by another thread
            reason = "the connection closed"
        if self._cancelled:
            raise Cancelled
        raise self._lane.error or self._lanes.lose(reason)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if not self._closed:
                self._lane.call.cancel()

    def close(self) -> None:
        if self._cancel:
            self._cancel.detach(self.cancel)
        with self._lock:
            if not self._closed:
                self._closed = True
                self._lanes.give_back(self._lane, self._finished and not self._cancelled)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
