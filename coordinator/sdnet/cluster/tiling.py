"""Running a graph over overlapping tiles, and blending them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np


def starts(length: int, tile: int) -> list[int]:
    """Evenly spread, and overlapping by a quarter or more. All tiles have one size, so one graph serves."""
    if length <= tile:
        return [0]
    gaps = math.ceil((length - tile) / (tile - tile // 4))
    return [round(index * (length - tile) / gaps) for index in range(gaps + 1)]


def _ramp(begins: list[int], index: int, length: int, scale: int) -> np.ndarray:
    """A tile's weight along one axis: it fades over each overlap, where its padding makes it least right."""
    centres = np.arange(length * scale, dtype=np.float32) + 0.5
    weight = np.ones_like(centres)
    if index > 0:
        weight *= np.minimum(centres / ((begins[index - 1] + length - begins[index]) * scale), 1)
    if index + 1 < len(begins):
        weight *= np.minimum(centres[::-1] / ((begins[index] + length - begins[index + 1]) * scale), 1)
    return weight


def tiled(
    run: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    tile: int,
    scales: tuple[int, int],
    progress: Callable[[int, int], None],
) -> np.ndarray:
    """`scales` holds the pixels to a latent cell in `x` and in the result."""
    before, after = scales
    rows, columns = x.shape[1] // before, x.shape[2] // before
    tops, lefts, height, width = starts(rows, tile), starts(columns, tile), min(rows, tile), min(columns, tile)
    total: np.ndarray | None = None
    weights = np.zeros((rows * after, columns * after, 1), np.float32)
    for i, top in enumerate(tops):
        for j, left in enumerate(lefts):
            y = run(x[:, top * before : (top + height) * before, left * before : (left + width) * before])
            if total is None:
                total = np.zeros((*weights.shape[:2], y.shape[3]), np.float32)
            weight = np.outer(_ramp(tops, i, height, after), _ramp(lefts, j, width, after))[..., None]
            area = np.s_[top * after : (top + height) * after, left * after : (left + width) * after]
            total[area] += y[0] * weight
            weights[area] += weight
            progress(i * len(lefts) + j + 1, len(tops) * len(lefts))
    assert total is not None
    total /= weights
    return total[None]
