"""Hands independent pieces of one job, such as an upscaler's tiles, to whichever worker is free."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from sdnet.cluster.batch import Batch
from sdnet.cluster.parallel import all_or_none
from sdnet.cluster.session import Session
from sdnet_proto.errors import Cancelled

T = TypeVar("T")

OVERDUE = 1.5  # times its own time for a piece: an idle session then repeats one that another still works on


def spread(batch: Batch, count: int, work: Callable[[Session, int], T], take: Callable[[int, T], None]) -> None:
    """`take` gets each piece's result once, in their order. A slow or frozen worker holds up nothing for long."""
    pieces = _Pieces(count, take)

    def stop() -> None:
        pieces.stop()
        batch.cancel()

    def run(session: Session) -> None:
        own = math.inf
        while (index := pieces.next(own)) is not None:
            began = time.monotonic()
            try:
                result = work(session, index)
            except Cancelled:
                if pieces.are_done:
                    return
                raise
            own = time.monotonic() - began
            pieces.finish(index, result)
        if pieces.are_done:
            stop()

    all_or_none(run, batch.sessions[:count], stop)


class _Pieces(Generic[T]):
    def __init__(self, count: int, take: Callable[[int, T], None]) -> None:
        self._count, self._take, self._stopped = count, take, False
        self._handed = self._taken = 0
        self._began: dict[int, float] = {}  # of those in hand, when somebody last began each
        self._results: dict[int, T] = {}  # that wait for an earlier one
        self._changed = threading.Condition()

    @property
    def are_done(self) -> bool:
        return self._taken == self._count

    def next(self, own_seconds: float) -> int | None:
        with self._changed:
            while not self._stopped and (self._began or self._handed < self._count):
                if self._handed < self._count:
                    index, self._handed = self._handed, self._handed + 1
                else:
                    index = min(self._began, key=self._began.__getitem__)
                    if (left := self._began[index] + OVERDUE * own_seconds - time.monotonic()) > 0:
                        self._changed.wait(min(left, threading.TIMEOUT_MAX))
                        continue
                self._began[index] = time.monotonic()
                return index
        return None

    def finish(self, index: int, result: T) -> None:
        with self._changed:
            if self._began.pop(index, None) is not None:
                self._results[index] = result
            while self._taken in self._results:
                self._take(self._taken, self._results.pop(self._taken))
                self._taken += 1
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
