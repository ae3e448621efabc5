"""The call that shows both sides that the other lives. Work cannot, since an honest step can take a minute."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from sdnet_proto.channel import grpc
from sdnet_proto.wire import Message, messages, printable

BEAT_SECONDS = 1.0
SILENT_BEATS = 10
WORDED = (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED)


def reason_of(code: grpc.StatusCode, details: str | None) -> str:
    """The worker's own words, where it has given some."""
    return printable(details or "") if code in WORDED else "the connection closed"


class Heartbeat:
    """`on_end` is called, with the reason, only if the worker or the connection ends the call."""

    def __init__(
        self, attend: Any, headers: Any, on_echo: Callable[[Heartbeat], None], on_end: Callable[[Heartbeat, str], None]
    ) -> None:
        self._on_echo, self._on_end = on_echo, on_end
        self._stop = threading.Event()
        self._call = attend(self._beats(), metadata=headers)
        self._listener = threading.Thread(target=self._listen, name="heartbeat", daemon=True)
        self._listener.start()

    def _beats(self) -> Iterator[Message]:
        yield messages.Beat()
        while not self._stop.wait(BEAT_SECONDS):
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
