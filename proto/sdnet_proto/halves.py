"""Converts half-precision arrays through a table. On x86, numpy's own conversion is three times slower."""

from __future__ import annotations

import numpy as np

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)  # in the order of their bits
_BLOCK_VALUES = 1 << 14


def looked_up(table: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """The entry of `table` for each value. The table has one for each of EVERY_HALF."""
    indices = halves.view(np.uint16).reshape(-1)
    values = np.empty(indices.size, table.dtype)
    # numpy first widens each index to eight bytes, and a block of those stays in the cache.
    for start in range(0, indices.size, _BLOCK_VALUES):
        block = slice(start, start + _BLOCK_VALUES)
        table.take(indices[block], out=values[block], mode="wrap")  # no index is out of range, and checking takes time
    return values.reshape(halves.shape)


def widened(array: np.ndarray) -> np.ndarray:
    """The array in f32. It is not copied if it is in f32 already."""
    return looked_up(EVERY_HALF, array) if array.dtype == np.float16 else array.astype(np.float32, copy=False)
