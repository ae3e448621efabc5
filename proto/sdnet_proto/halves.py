"""Functions of half-precision arrays, by table. On x86 numpy converts each half by itself, three times slower."""

from __future__ import annotations

import numpy as np

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)  # in the order of their bits


def looked_up(table: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """`table` has an entry for each of EVERY_HALF."""
    return table.take(halves.view(np.uint16), mode="wrap")  # no index is out of range, and checking takes time


def widened(array: np.ndarray) -> np.ndarray:
    """In f32, and not copied if it is so already."""
    return looked_up(EVERY_HALF, array) if array.dtype == np.float16 else array.astype(np.float32, copy=False)
