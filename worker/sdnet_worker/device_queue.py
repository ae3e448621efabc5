"""The queue for the device, which shares its time fairly between coordinators."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sdnet_proto.errors import Cancelled
from sdnet_proto.failures import WorkerBusy

MAX_WAITING_EACH = 16
MAX_WAITING = 128


@dataclass(eq=False)
class _Turn:
    owner: Hashable


class DeviceQueue:
    """The next turn goes to the owner that has had the least of the device's time; its own calls go in order.

    Time that an owner did not ask for is not saved up, so a newcomer cannot shut the others out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._waiting: list[_Turn] = []
        self._holder: _Turn | None = None
        self._used: dict[Hashable, float] = {}
        self._floor = 0.0  # what the owner of the latest turn had used when it began

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def queued(self) -> int:
        return len(self._waiting) + (self._holder is not None)

    @contextmanager
    def take(self, owner: Hashable, cancelled: Callable[[], bool] = lambda: False) -> Iterator[None]:
        turn = _Turn(owner)
        with self._changed:
            own = sum(other.owner == owner for other in self._waiting)
            if own >= MAX_WAITING_EACH or len(self._waiting) >= MAX_WAITING:
                raise WorkerBusy(
                    f"busy, with {len(self._waiting)} calls waiting", remedy="try again when some have finished"
                )
            self._used[owner] = max(self._used.get(owner, 0.0), self._floor)
            self._waiting.append(turn)
            self._hand_on()
            while self._holder is not turn:
                if cancelled():
                    self._waiting.remove(turn)
                    raise Cancelled
                self._changed.wait(0.1)
        start = self._clock()
        try:
            yield
        finally:
            with self._changed:
                self._used[owner] += self._clock() - start
                self._holder = None
                self._hand_on()

    @contextmanager
    def take_if_free(self) -> Iterator[bool]:
        with self._changed:
            free = self._holder is None
            if free:
                self._holder = _Turn(None)
        try:
            yield free
        finally:
            if free:
                with self._changed:
                    self._holder = None
                    self._hand_on()

    def _hand_on(self) -> None:
        if self._holder is None and self._waiting:
            self._holder = min(self._waiting, key=lambda turn: self._used[turn.owner])
            self._waiting.remove(self._holder)
            self._floor = self._used[self._holder.owner]
            self._changed.notify_all()

    def forget_absent(self) -> None:
        """Called when an owner has left. The accounts of all who are not in the queue start afresh."""
        with self._changed:
            present = {turn.owner for turn in (*self._waiting, self._holder) if turn}
            self._used = {other: used for other, used in self._used.items() if other in present}
