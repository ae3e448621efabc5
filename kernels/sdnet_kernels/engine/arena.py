"""Gives each block of working memory an address, so that blocks whose lives do not meet share space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sdnet_kernels.backend import aligned


class Block(NamedTuple):
    nbytes: int
    first: int  # it lives from this moment to `last`, both included
    last: int
    apart: bool = False  # shares chunks only with others that are


class Address(NamedTuple):
    chunk: int
    offset: int


@dataclass(frozen=True)
class Arena:
    chunks: Sequence[int]  # the size of each
    addresses: Sequence[Address]  # of each block

    @property
    def nbytes(self) -> int:
        return sum(self.chunks)


def plan_arena(blocks: Sequence[Block], limit: int) -> Arena:
    """The largest block first, each in the tightest gap, or else where a chunk grows least. No chunk passes `limit`."""
    chunks: list[int] = []
    addresses: dict[int, Address] = {}
    for apart in (False, True):
        members = [index for index, block in enumerate(blocks) if block.apart == apart]
        arena = _packed([blocks[index] for index in members], limit)
        for index, (chunk, offset) in zip(members, arena.addresses, strict=True):
            addresses[index] = Address(len(chunks) + chunk, offset)
        chunks += arena.chunks
    return Arena(chunks, [addresses[index] for index in range(len(blocks))])


def _packed(blocks: Sequence[Block], limit: int) -> Arena:
    order = sorted(range(len(blocks)), key=lambda index: (-blocks[index].nbytes, blocks[index].first))
    firsts = np.array([blocks[index].first for index in order])
    lasts = np.array([blocks[index].last for index in order])
    chunks: list[int] = []
    placed: list[tuple[int, int, int]] = []  # chunk, start and end, in the order above
    for count, index in enumerate(order):
        nbytes, first, last, _ = blocks[index]
        size = aligned(nbytes)
        if size > limit:
            raise ValueError(f"a block of {size} bytes cannot lie in chunks of {limit}")
        neighbours = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first)).tolist()
        chunk, offset = _best_gap(size, sorted(placed[i] for i in neighbours), chunks, limit)
        if chunk == len(chunks):
            chunks.append(0)
        chunks[chunk] = max(chunks[chunk], offset + size)
        placed.append((chunk, offset, offset + size))
    by_block = dict(zip(order, placed, strict=True))
    return Arena(chunks, [Address(*by_block[index][:2]) for index in range(len(blocks))])


def _best_gap(size: int, taken: list[tuple[int, int, int]], chunks: list[int], limit: int) -> Address:
    options = [(size, 0, len(chunks), 0)]  # growth, space left over, chunk, offset
    ends = [0] * len(chunks)
    for chunk, start, end in taken:
        if start - ends[chunk] >= size:
            options.append((0, start - ends[chunk] - size, chunk, ends[chunk]))
        ends[chunk] = max(ends[chunk], end)
    for chunk, end in enumerate(ends):
        if end + size <= limit:
            options.append((max(0, end + size - chunks[chunk]), max(0, chunks[chunk] - end - size), chunk, end))
    return Address(*min(options)[2:])
