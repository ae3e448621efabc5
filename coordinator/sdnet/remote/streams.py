"""Two ways to hold a Work stream open."""

from __future__ import annotations

import queue
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sdnet.remote.teardown import close_without_hanging
from sdnet_proto.channel import grpc
from sdnet_proto.wire import SERVICE

_METHOD = f"/{SERVICE.full_name}/Work"
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class StreamEnded(Exception):
    def __init__(self, code: grpc.StatusCode, details: str = "") -> None:
        self.code, self.details = code, details


class ThreadedStream:
    """gRPC's own: its threads send whatever is queued, whether or not anyone is waiting for a reply."""

    reusable = True

    def __init__(self, channel: grpc.Channel, headers: Any) -> None:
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


class DirectStream:
    """For exchanges of one request, such as a step. The caller's thread drives the call, with no hand-offs.

    That makes a third as many thread switches. gRPC does the same for its blocking unary calls, but has no public way
    to do it for a stream, so construction may raise on a future release; ThreadedStream then serves.
    """

    def __init__(self, channel: grpc.Channel, headers: Any) -> None:
        from grpc._cython import cygrpc

        self._core = cygrpc
        self._reading = threading.Lock()
        self._ended: StreamEnded | None = None
        self._cancelled = False
        opening = (
            ((cygrpc.SendInitialMetadataOperation(headers, 0), cygrpc.ReceiveStatusOnClientOperation(0)), "status"),
            ((cygrpc.ReceiveInitialMetadataOperation(0),), "headers"),
        )
        self._due = {"status", "headers"}
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        self._call = channel._channel.segregated_call(
            flags, _METHOD.encode(), None, None, headers, None, opening, None, None
        )

    @property
    def reusable(self) -> bool:
        """The next request would have to wait until gRPC has confirmed the last, and no cancel could end that wait."""
        return "send" not in self._due

    @contextmanager
    def _ctrl_c_deferred(self) -> Iterator[None]:
        """Ctrl-C cancels the call, and is raised afterwards: inside gRPC it could leave the channel's lock held."""
        usual = signal.getsignal(signal.SIGINT)
        raises = getattr(usual, "__wrapped__", usual) is signal.default_int_handler
        if threading.current_thread() is not threading.main_thread() or not raises:
            yield
            return
        pressed = False

        def on_press(*_: object) -> None:
            nonlocal pressed
            pressed = True
            self.cancel()

        signal.signal(signal.SIGINT, on_press)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
            if pressed:
                raise KeyboardInterrupt from None

    def _start(self, operation: Any, tag: str) -> None:
        if self._due and self._call.operate((operation,), tag):
            self._due.add(tag)

    def _finish(self, tag: str) -> Any:
        """Take events until the operation with this tag is done, and give that operation."""
        try:
            while tag in self._due:
                event = self._call.next_event()
                self._due.discard(event.tag)
                if event.tag == "status":
                    status = event.batch_operations[1]
                    self._ended = StreamEnded(
                        _CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details() or ""
                    )
                if event.tag == tag:
                    return event.batch_operations[0]
        except BaseException:  # from a program's own signal handler: an event may be lost, or the call taken apart
            self._due.clear()
            raise
        return None

    def send(self, requests: Iterable[bytes]) -> None:
        [request] = requests
        with self._reading, self._ctrl_c_deferred():
            self._start(self._core.SendMessageOperation(request, 0), "send")

    def receive(self) -> bytes:
        with self._reading, self._ctrl_c_deferred():
            self._start(self._core.ReceiveMessageOperation(0), "receive")
            operation = self._finish("receive")
            if operation and (reply := operation.message()) is not None:
                return reply
            if not self._cancelled:  # the status comes with the sending of the headers, which may be stalled
                self._finish("status")
            raise self._ended or StreamEnded(grpc.StatusCode.CANCELLED)

    def cancel(self) -> None:
        self._cancelled = True
        self._call.cancel(self._core.StatusCode.cancelled, "cancelled")

    def close(self) -> None:
        self.cancel()
        close_without_hanging(self._drain)

    def _drain(self) -> None:
        with self._reading:  # gRPC frees the call when its last event has been taken
            for tag in list(self._due):
                self._finish(tag)


Stream = ThreadedStream | DirectStream
