"""Rounds tensors to exactly one byte a value, for links that are slow.

Each block of 32 values has a scale, as the inputs of 8-bit products do. The scale is a power of the fourth root of two,
and its exponent is a byte that lies in the lowest bits of the block's first eight codes. The error is about 0.8% of the
block's root mean square.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from sdnet_proto.halves import widened

PACKED = np.dtype("i1")
BLOCK = 32
_SCALE_BITS = 8
_LARGEST_CODE = 126
_SCALES = np.exp2((np.arange(256) - 160) / 4).astype(np.float32)
_HALF_SCALES = range(np.searchsorted(_SCALES, 2.0**-16), np.searchsorted(_SCALES, 2.0**9))  # f16 holds their blocks
_BLOCKS_AT_ONCE = 8192  # so that the intermediate arrays stay in the cache


def can_pack(size: int) -> bool:
    return size % BLOCK == 0


def pack(tensor: np.ndarray) -> np.ndarray:
    """The codes, in the tensor's shape. A tensor whose values or size do not suit is returned as it is."""
    if not can_pack(tensor.size):
        return tensor
    blocks = np.ascontiguousarray(tensor).reshape(-1, BLOCK)
    codes = np.empty(blocks.shape, PACKED)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        some = slice(start, start + _BLOCKS_AT_ONCE)
        values = widened(blocks[some])
        peaks = np.abs(values).reshape(-1)
        while len(peaks) > len(values):  # numpy's own maximum is slow along a short axis
            peaks = np.maximum(peaks[0::2], peaks[1::2])
        if not peaks.max() < _LARGEST_CODE * _SCALES[-2]:
            return tensor
        least_scales = np.maximum(peaks / _LARGEST_CODE, _SCALES[0])
        exponents = np.ceil(4 * np.log2(least_scales / _SCALES[0])).astype(np.uint8)
        values = values * np.repeat(1 / _SCALES[exponents], BLOCK).reshape(values.shape)
        bits = np.unpackbits(exponents)
        carriers = 2 * np.rint((values[:, :_SCALE_BITS].reshape(-1) - bits) / 2) + bits
        codes[some] = np.rint(values, out=values)
        codes[some].view(np.int64)[:, 0] = carriers.astype(PACKED).view(np.int64)
    return codes.reshape(tensor.shape)


def unpack(codes: np.ndarray) -> np.ndarray:
    """The values, in f16 where that holds them, since most devices compute in it."""
    blocks = codes.view(np.uint8).reshape(-1, BLOCK)
    exponents = np.packbits(blocks[:, :_SCALE_BITS] & 1).astype(np.intp)
    used = exponents[exponents > 0]  # a block of zeros has the exponent 0
    fits_half = not used.size or (used.min() in _HALF_SCALES and used.max() in _HALF_SCALES)
    table = _table(np.float16 if fits_half else np.float32)
    values = np.empty(blocks.shape, table.dtype)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        some = slice(start, start + _BLOCKS_AT_ONCE)
        table.take((exponents[some, None] << 8) + blocks[some], out=values[some], mode="wrap")
    return values.reshape(codes.shape)


@cache
def _table(dtype: type[np.floating]) -> np.ndarray:
    """The value of each exponent and code."""
    with np.errstate(over="ignore"):
        return np.outer(_SCALES, np.arange(256).astype(PACKED)).astype(dtype).reshape(-1)
