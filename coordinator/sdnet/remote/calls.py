"""What a caller may pass along with a call: where to report, how to stop it, and where to count its bytes."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from sdnet_proto.errors import Cancelled

log = logging.getLogger("sdnet.remote")


class EventSink(Protocol):
    def progress(self, worker: str, stage: str, done: int, total: int) -> None: ...

    def decision(self, worker: str, text: str, warning: bool = False) -> None: ...


class RemoteEvents:
    """Any object with these two methods will do. They are called from several threads and should return quickly."""

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        """The stages are upload (in bytes), probe and load."""

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        """An automatic choice, with its reason."""
        log.log(logging.WARNING if warning else logging.DEBUG, "%s: %s", worker, text)


class CancelToken:
    """Pass one to any number of calls. After `cancel`, from any thread, they raise Cancelled and their work stops."""

    def __init__(self) -> None:
        self.cancelled = False
        self._lock = threading.RLock()  # a signal handler may cancel
        self._callbacks: set[Callable[[], object]] = set()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled, callbacks = True, list(self._callbacks)
        for callback in callbacks:
            callback()

    def attach(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._callbacks.add(callback)
            cancelled = self.cancelled
        if cancelled:
            callback()

    def detach(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._callbacks.discard(callback)


@contextmanager
def holding(lock: threading.Lock, cancel: CancelToken | None) -> Iterator[None]:
    """Raises Cancelled if `cancel` comes while it waits for the lock."""
    while not lock.acquire(timeout=0.05):
        if cancel and cancel.cancelled:
            raise Cancelled
    try:
        yield
    finally:
        lock.release()


class Traffic:
    """Bytes of messages, without heartbeats. `sent` includes `weights_sent`."""

    def __init__(self) -> None:
        self.sent = self.received = self.weights_sent = 0
        self.advances = 0  # times that an upload or a load came nearer to its end than it had ever been
        self._left: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def note_left(self, work: Hashable, left: int) -> None:
        with self._lock:
            least = self._left.get(work, left)
            self._left[work] = min(least, left)
            self.advances += left < least

    def add(self, sent: int = 0, received: int = 0, weights_sent: int = 0) -> None:
        with self._lock:
            self.sent += sent
            self.received += received
            self.weights_sent += weights_sent


@dataclass(frozen=True)
class CallContext:
    events: EventSink | None = None
    cancel: CancelToken | None = None
    traffic: Traffic | None = None
    warnings: set[str] = field(default_factory=set)  # passed on already; a worker repeats them when a call resumes

    @property
    def cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.cancelled
