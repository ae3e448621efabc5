"""The connection for the heartbeat and for short questions, which never wait behind work."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from sdnet.remote.connection import Connection
from sdnet.remote.errors import WorkerLost
from sdnet.remote.heartbeat import Heartbeat, reason_of
from sdnet.remote.teardown import close_without_hanging, in_background
from sdnet_proto.channel import grpc, stub
from sdnet_proto.failures import ProtocolError, WorkerBusy
from sdnet_proto.wire import Message, printable


class Control(Connection):
    """The worker keeps a coordinator's graphs and work for as long as any of its heartbeats is open."""

    def __init__(
        self, channel: grpc.Channel, headers: Any, name: Callable[[], str], lose: Callable[[str], WorkerLost]
    ) -> None:
        super().__init__(channel)
        self.answered = threading.Event()  # set on the first echo, or on closing
        self._headers, self._name, self._lose = headers, name, lose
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
            self.channel, self._stub = channel, stub(channel)
            self._heartbeats.append((Heartbeat(self._stub.Attend, self._headers, self._echoed, self._ended), channel))
            questions = list(self._questions)
        for question in questions:
            question.cancel()

    def _echoed(self, heartbeat: Heartbeat) -> None:
        with self._lock:
            if heartbeat is not self._heartbeats[-1][0]:
                return
            # Only now may the earlier ones end, or the worker could take this coordinator for gone.
            earlier, self._heartbeats = self._heartbeats[:-1], self._heartbeats[-1:]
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
        """There is no deadline: the watchdog ends the call. Any question may be asked twice."""
        while True:
            with self._lock:
                if self._closed:
                    break
                channel, question = self.channel, getattr(self._stub, method).future(request, metadata=self._headers)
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
        """After `close`. The worker is given `wait_seconds` to take in the goodbye."""
        for heartbeat, channel in reversed(self._heartbeats):
            heartbeat.stop(wait_seconds if channel is self.channel else 0)
            close_without_hanging(channel.close)
