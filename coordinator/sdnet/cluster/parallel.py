"""Waiting for several workers at once."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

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
