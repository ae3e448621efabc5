"""Cutting work into blocks, so that temporaries stay small and in the cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def length(span: slice) -> int:
    return span.stop - span.start


def spans(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Covers `count` with the fewest spans of at most about `most`, of even length. The first is the longest."""
    pieces = cdiv(count, max(most, 1))
    step = cdiv(count, pieces * multiple) * multiple
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class Block(NamedTuple):
    """Whole batch items, or some rows of one: either way contiguous. It indexes a tensor."""

    items: slice
    rows: slice

    @property
    def lines(self) -> int:
        return length(self.items) * length(self.rows)


def row_blocks(items: int, rows: int, row_bytes: int, limit: int) -> list[Block]:
    """The first block is the largest."""
    most = limit // row_bytes
    if most >= rows:
        return [Block(some, slice(0, rows)) for some in spans(items, most // rows)]
    return [Block(item, some) for item in spans(items, 1) for some in spans(rows, most)]


def phases(span: slice, offset: int) -> Iterator[tuple[int, slice, slice]]:
    """Splits the positions of `span` by the parity of position + offset.

    Gives each parity, where its positions lie within the span, and their (position + offset) // 2.
    """
    for skip in range(min(2, length(span))):
        first = span.start + skip + offset
        count = (length(span) - skip + 1) // 2
        yield first % 2, slice(skip, None, 2), slice(first // 2, first // 2 + count)
