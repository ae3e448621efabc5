"""Hands a batch's pictures to the sessions that draw them side by side."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sdnet.cluster import Batch
from sdnet.cluster.parallel import all_or_none

CLEARLY = 1.1  # a session leaves a picture to the others only if they would be this much quicker


def hand_out(count: int, batch: Batch, draw: Callable[[int, int], None], announce: Callable[[int], None]) -> None:
    """`draw` takes a session's number and a picture's, or a tile's. `announce` gets the latter, in their order."""
    sessions = min(len(batch.sessions), count)
    handout = Handout(count, sessions)

    def run(session: int) -> None:
        for index in handout.indices(session):
            draw(session, index)
            finished(index)

    with in_order(announce) as finished:
        if sessions == 1:
            run(0)
        else:
            all_or_none(run, range(sessions), batch.cancel)


class Handout:
    """Thread-safe. Each session starts with a picture, and at the end a slow one takes none that would come last."""

    def __init__(self, pictures: int, sessions: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._pictures, self._next, self._clock = pictures, sessions, clock
        self._began = dict.fromkeys(range(sessions), clock())  # the picture of each session that still draws
        self._took: dict[int, float] = {}
        self._lock = threading.Lock()

    def indices(self, session: int) -> Iterator[int]:
        index: int | None = session
        while index is not None:
            yield index
            with self._lock:
                index = self._following(session)

    def _following(self, session: int) -> int | None:
        now = self._clock()
        self._took[session] = now - self._began.pop(session)
        end = now + self._took[session] / CLEARLY
        by_others = sum(
            max(0, int((end - max(now, began + self._took[other])) / max(self._took[other], 1e-9)))
            for other, began in self._began.items()
            if other in self._took
        )
        if by_others >= self._pictures - self._next:
            return None
        self._began[session], self._next = now, self._next + 1
        return self._next - 1


@contextmanager
def in_order(announce: Callable[[int], None]) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each finished index. Those that still wait for an earlier one come at the end."""
    waiting: set[int] = set()
    lock, due = threading.Lock(), 0

    def finished(index: int) -> None:
        nonlocal due
        with lock:
            waiting.add(index)
            while due in waiting:
                waiting.remove(due)
                due += 1
                announce(due - 1)

    try:
        yield finished
    finally:
        with lock:
            while waiting:
                waiting.remove(index := min(waiting))
                announce(index)
