"""A TCP connection to a worker that can be replaced while calls are under way, and the one that has the heartbeat."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from sdnet.remote.errors import WorkerLost
from sdnet_proto.channel import grpc, stub
from sdnet_proto.failures import ProtocolError, WorkerBusy
from sdnet_proto.wire import Message, messages, printable

# With these codes, the details of a failed call are the worker's own words.
CODES_WITH_REASON = (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED)
_CLOSING_SECONDS = 0.25


def in_background(close: Callable[[], None], wait_seconds: float = 0) -> None:
    closer = threading.Thread(target=close, name="grpc-close", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python 3.12 may refuse threads at exit, which closes everything anyway
        closer.start()
        closer.join(wait_seconds)


def close_without_hanging(close: Callable[[], None]) -> None:
    """Wait briefly for `close`, and then leave it to finish alone.

    gRPC cannot take back a write that the socket has no room for. On a dead link, closing waits for that write until
    TCP gives up, which takes a quarter of an hour.
    """
    in_background(close, _CLOSING_SECONDS)


def reason_of(code: grpc.StatusCode, details: str | None) -> str:
    """The worker's own words, where it has given some."""
    return printable(details or "") if code in CODES_WITH_REASON else "the connection closed"


class Interrupted(Exception):
    """The connection failed or was replaced, and the worker is not lost. Make the call again."""


class Connection(ABC):
    """Silence is counted in heartbeats and not by the clock, so a coordinator that was suspended blames nobody."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.broken = False  # it has failed outright
        self.silence = 0.0  # since it last carried anything
        self.answers = 0  # messages from the worker
        self.replacements = 0  # since work last advanced
        self.stalled = 0.0  # the silence before those replacements

    def heard(self) -> None:
        self.silence = 0.0
        self.answers += 1

    def advanced(self) -> None:
        self.replacements = 0
        self.stalled = 0.0

    @abstractmethod
    def tick(self, beats: float) -> None:
        """Count some time as silence, if an answer is due."""

    @abstractmethod
    def replace(self, channel: grpc.Channel) -> None:
        """Go on over `channel`, without waiting. Calls that were under way are made again."""


class Heartbeat:
    """The call that shows each side that the other is alive. Work cannot show that, since a step can take a minute.

    `on_end` is called, with the reason, only if the worker or the connection ends the call.
    """

    BEAT_SECONDS = 1.0

    def __init__(
        self, attend: Any, headers: Any, on_echo: Callable[[Heartbeat], None], on_end: Callable[[Heartbeat, str], None]
    ) -> None:
        self._on_echo = on_echo
        self._on_end = on_end
        self._stop = threading.Event()
        self._call = attend(self._beats(), metadata=headers)
        self._listener = threading.Thread(target=self._listen, name="heartbeat", daemon=True)
        self._listener.start()

    def _beats(self) -> Iterator[Message]:
        yield messages.Beat()
        while not self._stop.wait(self.BEAT_SECONDS):
            yield messages.Beat()
        yield messages.Beat(goodbye=True)

    def _listen(self) -> None:
        reason = "it stopped"
        try:
            for _ in self._call:
                self._on_echo(self)
        except grpc.RpcError as error:
            reason = reason_of(error.code(), error.details())
        if not self._stop.is_set():
            self._stop.set()
            self._on_end(self, reason)

    def abandon(self) -> None:
        """End without a goodbye, since another heartbeat goes on."""
        self._call.cancel()
        self._stop.set()

    def stop(self, wait_seconds: float = 0) -> None:
        """Say goodbye, and wait a little for the worker to take it in."""
        self._stop.set()
        if wait_seconds:
            self._listener.join(wait_seconds)
        self._call.cancel()


class ControlConnection(Connection):
    """Carries the heartbeat and short questions, so that they never wait behind work.

    The worker keeps a coordinator's graphs and work for as long as any of its heartbeats is open.
    """

    def __init__(
        self, channel: grpc.Channel, headers: Any, name: Callable[[], str], lose: Callable[[str], WorkerLost]
    ) -> None:
        super().__init__(channel)
        self.answered = threading.Event()  # set on the first echo, or on closing
        self._headers = headers
        self._name = name
        self._lose = lose
        self._lock = threading.Lock()
        self._stub = stub(channel)
        self._questions: set[grpc.Future] = set()
        self._heartbeats: list[tuple[Heartbeat, grpc.Channel]] = []  # the present one last
        self._closed = False

    def start(self) -> None:
        self.replace(self.channel)

    def tick(self, beats: float) -> None:
        self.silence += beats

    def replace(self, channel: grpc.Channel) -> None:
        with self._lock:
            if self._closed:
                in_background(channel.close)
                return
            self.channel = channel
            self._stub = stub(channel)
            heartbeat = Heartbeat(self._stub.Attend, self._headers, self._echoed, self._ended)
            self._heartbeats.append((heartbeat, channel))
            questions = list(self._questions)
        for question in questions:
            question.cancel()

    def _echoed(self, heartbeat: Heartbeat) -> None:
        with self._lock:
            if heartbeat is not self._heartbeats[-1][0]:
                return
            # Only now may the earlier ones end, or the worker could take this coordinator for gone.
            earlier = self._heartbeats[:-1]
            self._heartbeats = self._heartbeats[-1:]
            if not self._questions:
                self.advanced()
        self.heard()
        self.answered.set()
        for old, channel in earlier:
            old.abandon()
            in_background(channel.close)

    def _ended(self, heartbeat: Heartbeat, reason: str) -> None:
        with self._lock:
            present = heartbeat is self._heartbeats[-1][0]
        if present:
            self._lose(reason)

    def ask(self, method: str, request: Message) -> Any:
        """Call a method and return its reply. It has no deadline but the watchdog's, and may reach the worker twice."""
        while True:
            with self._lock:
                if self._closed:
                    break
                channel = self.channel
                question = getattr(self._stub, method).future(request, metadata=self._headers)
                self._questions.add(question)
            try:
                reply = question.result()
            except grpc.FutureCancelledError:
                continue
            except grpc.RpcError as error:
                if channel is self.channel:
                    raise self._explained(error) from None
                continue
            finally:
                with self._lock:
                    self._questions.discard(question)
            self.heard()
            self.advanced()
            return reply
        raise self._lose("the connection closed")

    def _explained(self, error: grpc.RpcError) -> Exception:
        reason = reason_of(error.code(), error.details())
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return WorkerBusy(f"{self._name()}: {reason}")
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            return ProtocolError(f"{self._name()}: {printable(error.details() or '')}")
        return self._lose(reason)

    def close(self) -> None:
        """End every question."""
        with self._lock:
            self._closed = True
            questions = list(self._questions)
        for question in questions:
            question.cancel()
        self.answered.set()

    def disconnect(self, wait_seconds: float) -> None:
        """Call this after `close`. The worker is given `wait_seconds` to receive the goodbye."""
        for heartbeat, channel in reversed(self._heartbeats):
            heartbeat.stop(wait_seconds if channel is self.channel else 0)
            close_without_hanging(channel.close)
