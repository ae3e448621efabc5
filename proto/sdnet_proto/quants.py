"""The quantised types that a matrix keeps on the device.

Each row is a whole number of blocks, so rows can be taken and joined as bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

_VALUES_AT_ONCE = 1 << 18


class Quant(NamedTuple):
    values: int  # in a block
    nbytes: int
    # By their offset, the f16 fields of a block, each with a value that centres a block of random bytes on zero.
    halves: Mapping[int, float] = {}
    scales: bytes = b""  # where a block starts with scales of another type than f16, some that are near 1
    levels: tuple[float, ...] = ()  # the value of each 4-bit code, if the values are not evenly spaced


def _signed(*sizes: float) -> tuple[float, ...]:
    return (*sizes, *(-size for size in sizes))


_E2M1 = _signed(0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# These two are bitsandbytes' tables. NF4's levels are quantiles of the normal distribution.
_FP4 = _signed(*(size / 12 for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_F32_ONE = np.array(1, "<f4").tobytes()

# The block types are ggml's, byte for byte, except three that ggml lacks:
# - nf4 and fp4 are laid out like nvfp4, with one f32 scale in place of its four E4M3 scales. After the scales, each
#   8 bytes hold 16 codes: the first 8 in their low halves, and the others in their high halves.
# - mxfp8 has two E8M0 scales, which are powers of two, and then 32 E4M3 values for each.
QUANTS = {
    "q4_0": Quant(32, 18, {0: 1}),
    "q4_1": Quant(32, 20, {0: 1, 2: -7.5}),
    "q5_0": Quant(32, 22, {0: 1}),
    "q5_1": Quant(32, 24, {0: 1, 2: -15.5}),
    "q8_0": Quant(32, 34, {0: 1}),
    "q2_k": Quant(256, 84, {80: 1, 82: 1.5}),
    "q3_k": Quant(256, 110, {108: 1}),
    "q4_k": Quant(256, 144, {0: 1, 2: 7.5}),
    "q5_k": Quant(256, 176, {0: 1, 2: 15.5}),
    "q6_k": Quant(256, 210, {208: 1}),
    "nvfp4": Quant(64, 36, scales=bytes([0x38, 0x40, 0x34, 0x3C]), levels=_E2M1),
    "nf4": Quant(64, 36, scales=_F32_ONE, levels=_NF4),
    "fp4": Quant(64, 36, scales=_F32_ONE, levels=_FP4),
    "mxfp8": Quant(64, 66, scales=bytes([127, 128])),
    "i8": Quant(1, 1),
    "f8e4m3": Quant(1, 1),
    "f8e5m2": Quant(1, 1),
}
BLOCK_TYPES = tuple(name for name, quant in QUANTS.items() if quant.values > 1)
# These types are coarse, and have one scale for each 32 values.
ONE_STEP_TYPES = ("q4_0", "q4_1", "q4_k", "q5_0", "q5_1", "q5_k")


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether this is the shape of a linear layer's weight, which may be written as a 1x1 convolution's."""
    return len(shape) > 1 and math.prod(shape[2:]) == 1


def can_hold(dtype: str, shape: tuple[int, ...]) -> bool:
    return dtype in QUANTS and is_matrix(shape) and shape[1] % QUANTS[dtype].values == 0


def row_bytes(dtype: str, columns: int) -> int:
    return columns // QUANTS[dtype].values * QUANTS[dtype].nbytes


def dequantise(data: np.ndarray, dtype: str) -> np.ndarray:
    """Flat f32 values from bytes. It takes these types, and any other that the gguf package reads."""
    if dtype == "i8":
        return data.view(np.int8).astype(np.float32).reshape(-1)
    if dtype.startswith("f8"):
        return _fp8_table(dtype)[data].reshape(-1)
    count, nbytes, decode = _decoder(dtype)
    blocks = data.reshape(-1, nbytes)
    step = _VALUES_AT_ONCE // count
    values = np.empty((len(blocks), count), np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), step):
            some = slice(start, start + step)
            values[some] = decode(blocks[some]).reshape(-1, count)
    return values.reshape(-1)


def _decoder(dtype: str) -> tuple[int, int, Callable[[np.ndarray], np.ndarray]]:
    """The values and the bytes in a block, and a function that decodes some blocks."""
    if dtype in ("nf4", "fp4", "mxfp8"):
        quant = QUANTS[dtype]
        return quant.values, quant.nbytes, partial(_from_levels, quant.levels) if quant.levels else _from_mxfp8
    import gguf  # slow to import, and most work never needs it

    kind = gguf.GGMLQuantizationType[dtype.upper()]
    count, nbytes = gguf.GGML_QUANT_SIZES[kind]
    # The blocks go in as one long row, because the package loops over rows.
    return count, nbytes, lambda blocks: gguf.dequantize(blocks.reshape(1, -1), kind)


def _from_levels(levels: tuple[float, ...], blocks: np.ndarray) -> np.ndarray:
    pairs = blocks[:, 4:].reshape(-1, 4, 8)
    codes = np.concatenate([pairs & 15, pairs >> 4], axis=-1)
    scales = blocks[:, :4].copy().view("<f4")
    return np.array(levels, np.float32)[codes] * scales[..., None]


def _from_mxfp8(blocks: np.ndarray) -> np.ndarray:
    scales = (blocks[:, :2].astype(np.uint32) << 23).view(np.float32)
    return _fp8_table("f8e4m3")[blocks[:, 2:]].reshape(-1, 2, 32) * scales[..., None]


@cache
def _fp8_table(dtype: str) -> np.ndarray:
    bits = np.arange(256)
    if dtype == "f8e5m2":  # the top byte of a half
        return (bits << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent = (bits >> 3) & 15
    mantissa = (bits & 7) / 8
    magnitude = np.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    magnitude[(bits & 127) == 127] = np.nan
    return np.where(bits & 128, -magnitude, magnitude).astype(np.float32)


def random_blocks(dtype: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and the values of some random blocks, which are repeated to fill a matrix.

    Their number is prime, so that the rows of the matrix differ.
    """
    quant = QUANTS[dtype]
    count = {1: 65521, 32: 2039, 64: 1021}.get(quant.values, 251)
    data = np.random.default_rng(seed).integers(0, 256, (count, quant.nbytes))
    blocks = data.astype(np.uint8)
    if dtype in ("f8e4m3", "f8e5m2", "mxfp8"):
        blocks &= 0xBF  # which keeps it finite
    blocks[:, : len(quant.scales)] = np.frombuffer(quant.scales, np.uint8)
    for offset, value in quant.halves.items():
        blocks[:, offset : offset + 2] = np.array([value], "<f2").view(np.uint8)
    return blocks.reshape(-1), dequantise(blocks, dtype)
