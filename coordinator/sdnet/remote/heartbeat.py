"""Judging whether a worker lives. Its work cannot tell us, since an honest step can take a minute."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from sdnet_proto.channel import grpc
from sdnet_proto.wire import Message, messages, printable

BEAT_SECONDS = 1.0
SILENT_BEATS = 10


def reason_of(code: grpc.StatusCode, details: str | None) -> str:
    """The worker's own words, where it has given some."""
    worded = (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED)
    return printable(details or "") if code in worded else "the connection closed"


class Heartbeat:
    """Silence is counted in beats and not by the clock, so a coordinator that was suspended blames nobody."""

    def __init__(self, attend: Any, headers: Any, on_lost: Callable[[str], None], silent_beats: int | None) -> None:
        self.answered = threading.Event()  # set on the first echo, or when the call ends
        self._on_lost, self._silent_beats = on_lost, silent_beats
        self._unanswered = 0
        self._stop = threading.Event()
        self._call = attend(self._beats(), metadata=headers)
        self._listener = threading.Thread(target=self._listen, name="heartbeat", daemon=True)
        self._listener.start()
        threading.Thread(target=self._watch, name="heartbeat-watch", daemon=True).start()

    def heard(self) -> None:
        """Any message from the worker shows that it lives."""
        self._unanswered = 0

    def _beats(self) -> Iterator[Message]:
        yield messages.Beat()
        while not self._stop.wait(BEAT_SECONDS):
            yield messages.Beat()
        yield messages.Beat(goodbye=True)

    def _listen(self) -> None:
        reason = "it stopped"
        try:
            for _ in self._call:
                self.heard()
                self.answered.set()
        except grpc.RpcError as error:
            reason = reason_of(error.code(), error.details())
        if not self._stop.is_set():
            self._stop.set()
            self._on_lost(reason)
        self.answered.set()

    def _watch(self) -> None:
        while self._silent_beats and not self._stop.wait(BEAT_SECONDS):
            self._unanswered += 1
            if self._unanswered > self._silent_beats:
                self._on_lost(f"it has not answered for {self._silent_beats * BEAT_SECONDS:.0f} s")

    def stop(self, wait_seconds: float = 0) -> None:
        """Say goodbye, and wait a little for the worker to take it in."""
        self._stop.set()
        if wait_seconds:
            self._listener.join(wait_seconds)
        self._call.cancel()
