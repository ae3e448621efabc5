"""The noise that A1111 and ComfyUI give their SDE samplers: the Brownian tree that torchsde grows from a seed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

_DIGITS, _POOL = 6, 24  # torchsde's resolution, and the words of entropy behind each seed
_KEPT = 64  # draws; one query needs about fifty, and shares half with the next


class BrownianTree:
    """One path over the levels from `low` to `high`. `draw` gives a seed's first latent."""

    def __init__(self, seed: int, low: float, high: float, draw: Callable[[int], np.ndarray]) -> None:
        self._seed, self._draw = seed, draw
        self._low, self._high = _rounded(low), _rounded(high)
        self._normals = lru_cache(_KEPT)(self._node_normals)

    def __call__(self, sigma: float, following: float) -> np.ndarray:
        """The path's change on the way down, scaled to unit variance."""
        start, stop = max(_rounded(following), self._low), min(_rounded(sigma), self._high)
        whole = self._normals(()) * math.sqrt(self._high - self._low)
        pieces = self._pieces(start, stop, self._low, self._high, whole, 0, 0) if start < stop else ()
        return sum(pieces, np.zeros_like(whole)) / -math.sqrt(sigma - following)

    def _node_normals(self, node: tuple[int, ...]) -> np.ndarray:
        return self._draw(int(np.random.SeedSequence(self._seed, spawn_key=node, pool_size=_POOL).generate_state(1)[0]))

    def _pieces(
        self, start: float, stop: float, low: float, high: float, change: np.ndarray, number: int, depth: int
    ) -> Iterator[np.ndarray]:
        """The changes of the fewest nodes that cover `start` to `stop`. A Brownian bridge halves each node."""
        if start <= low and high <= stop:
            yield change
            return
        middle = round((low + high) / 2, _DIGITS)
        share = (middle - low) / (high - low)
        left = change * share + self._normals((number, depth)) * math.sqrt(share * (high - middle))
        if start < middle:
            yield from self._pieces(start, stop, low, middle, left, 2 * number, depth + 1)
        if stop > middle:
            yield from self._pieces(start, stop, middle, high, change - left, 2 * number + 1, depth + 1)


def _rounded(sigma: float) -> float:
    """Those tools hold their levels in f32."""
    return round(float(np.float32(sigma)), _DIGITS)
