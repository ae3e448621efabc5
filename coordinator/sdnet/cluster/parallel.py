"""Waiting for several workers at once."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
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
