"""Byte-pair encoding (Sennrich et al. 2016), as CLIP and Qwen both do it."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import TypeVar

Symbol = TypeVar("Symbol", str, bytes)


def merged(
    symbols: Sequence[Symbol], tokens: Sequence[int], token_of: Callable[[Symbol, Symbol], int | None]
) -> tuple[int, ...]:
    """Merge the pair with the lowest token until none has one. A heap keeps this quick for scripts without spaces."""
    symbols, tokens, count = list(symbols), list(tokens), len(symbols)
    before, after = list(range(-1, count - 1)), list(range(1, count + 1))

    def token_at(left: int) -> int | None:
        if left < 0 or not symbols[left] or after[left] == count:
            return None
        return token_of(symbols[left], symbols[after[left]])

    heap = sorted((token, left) for left in range(count) if (token := token_at(left)) is not None)
    while heap:
        token, left = heapq.heappop(heap)
        if token_at(left) != token:  # one of the pair has been merged since
            continue
        right = after[left]
        symbols[left], symbols[right] = symbols[left] + symbols[right], symbols[right][:0]
        tokens[left], after[left] = token, after[right]
        if after[left] < count:
            before[after[left]] = left
        for neighbour in (before[left], left):
            if (token := token_at(neighbour)) is not None:
                heapq.heappush(heap, (token, neighbour))
    return tuple(token for token, symbol in zip(tokens, symbols, strict=True) if symbol)
