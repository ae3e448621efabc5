"""Helpers for work that runs on several threads at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_AT_ONCE = 32


def side_by_side(function: Callable[[T], R], items: Collection[T]) -> list[R]:
    """An error or Ctrl-C does not wait for the other calls, which end when their workers are closed."""
    pool = ThreadPoolExecutor(MOST_AT_ONCE, "sdnet-ask")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def all_or_none(function: Callable[[T], R], items: Collection[T], stop: Callable[[], object]) -> list[R]:
    """For calls that depend on each other. The first error, or Ctrl-C, stops the others and is the one raised."""
    errors: list[BaseException] = []

    def guarded(item: T) -> R:
        try:
            return function(item)
        except BaseException as error:
            errors.append(error)
            stop()
            raise

    with ThreadPoolExecutor(len(items), "sdnet-part") as pool:
        try:
            futures = [pool.submit(guarded, item) for item in items]
            wait(futures)
        except BaseException:
            stop()
            raise
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


class InOrder(Generic[T]):
    """Takes numbered results from any thread, and passes them to `take` in the order of their numbers."""

    def __init__(self) -> None:
        self._waiting: dict[int, T] = {}
        self._due = 0
        self._lock = threading.Lock()

    def add(self, index: int, result: T, take: Callable[[int, T], None]) -> None:
        with self._lock:
            self._waiting[index] = result
            while self._due in self._waiting:
                self._due += 1
                take(self._due - 1, self._waiting.pop(self._due - 1))

    def flush(self, take: Callable[[int, T], None]) -> None:
        """Pass on the results that still wait for an earlier one, which will never come."""
        with self._lock:
            for index in sorted(self._waiting):
                take(index, self._waiting.pop(index))
