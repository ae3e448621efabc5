"""Repacks a weight whose codes and block scales are separate tensors into the blocks that workers take.

Nothing is rounded, and nothing is read until the values are needed. `sdnet_proto.quants` describes the blocks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from sdnet.files.errors import damaged
from sdnet.files.tensors import Encoding, StoredTensor
from sdnet.files.unsupported import unsupported
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.quants import QUANTS, can_hold, dequantise
from sdnet_proto.weights import Dims

BLOCK = 64  # values, in each of these types
_TILE_ROWS, _TILE_COLUMNS = 128, 4


class BlockScales(ABC):
    """The scales of a weight, in the order of its values."""

    @abstractmethod
    def read(self, first: int, count: int) -> np.ndarray:
        """Return the bytes that start each of `count` blocks, from the block `first` on."""


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    """The shape of a grid of scales once it is padded to whole tiles."""
    return rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS


@dataclass(frozen=True)
class ScaleGrid(BlockScales):
    """NVFP4's and MXFP8's scales: one byte for each `group` values of a row."""

    tensor: StoredTensor
    grid: tuple[int, int]  # without the padding
    group: int
    is_tiled: bool  # in cuBLAS's "swizzled" order, and not row by row

    def read(self, first: int, count: int) -> np.ndarray:
        per_block = BLOCK // self.group
        rows, columns = self.grid
        wanted = np.arange(first * per_block, (first + count) * per_block)
        places = np.minimum(wanted, rows * columns - 1)  # the last block may reach past the weight's end
        if self.is_tiled:
            row, column = np.divmod(places, columns)
            tile = row // _TILE_ROWS * -(-columns // _TILE_COLUMNS) + column // _TILE_COLUMNS
            places = tile * 512 + row % 32 * 16 + row % _TILE_ROWS // 32 * 4 + column % _TILE_COLUMNS
        lowest = int(places.min())
        scales = self.tensor.bytes_at(lowest, int(places.max()) + 1)[places - lowest]
        if scales.max() >= (127 if self.group == 16 else 255):
            raise damaged(self.tensor.path, "a block's scale is negative or not a number")
        return scales.reshape(count, per_block)


@dataclass(frozen=True)
class NestedScales:
    """bitsandbytes' double quantisation, in which the scales are themselves 8-bit codes with a scale for each group."""

    levels: StoredTensor
    scales: StoredTensor
    group: int
    offset: float


@dataclass(frozen=True)
class AbsmaxScales(BlockScales):
    """bitsandbytes' scales: the largest size in each `group` values, counted across the rows."""

    tensor: StoredTensor
    group: int
    dtype: str
    levels: StoredTensor
    nested: NestedScales | None

    def read(self, first: int, count: int) -> np.ndarray:
        if not np.allclose(self.levels.floats(), QUANTS[self.dtype].levels, atol=1e-2):
            raise unsupported(self.tensor.path, f"bitsandbytes' {self.dtype.upper()} with levels of its own")
        places = np.arange(first, first + count) // (self.group // BLOCK)
        lowest = int(places[0])
        scales = self.tensor.rows(lowest, int(places[-1]) + 1).floats()[places - lowest]
        if nested := self.nested:
            levels = nested.levels.floats()[scales.astype(np.uint8)]
            scales = levels * nested.scales.floats()[places // nested.group] + np.float32(nested.offset)
        return scales.astype("<f4").view(np.uint8).reshape(count, 4)


@dataclass(frozen=True, kw_only=True)
class RepackedTensor(StoredTensor):
    """A weight as if its file held it in blocks. Where a row is no whole number of blocks, they run across rows."""

    codes: StoredTensor
    scales: BlockScales
    high_first: bool  # whether the first of a byte's two codes is in its high half
    start: int = 0  # its first value, among those of the whole weight

    @property
    def mappable(self) -> bool:
        return False

    @property
    def decoded_type(self) -> str:
        in_blocks = can_hold(self.encoding.name, self.shape) and self.strides is None and self.start % BLOCK == 0
        return self.encoding.name if in_blocks else "f16"

    def decode(self) -> HostTensor:
        if self.decoded_type == "f16":
            return super().decode()
        blocks = self._blocks(self.start // BLOCK, self.size // BLOCK)
        return HostTensor(blocks.reshape(self.shape[0], -1, *self.shape[2:]), self.encoding.name)

    def skipping(self, values: int) -> RepackedTensor:
        # The offset is never read from, but it tells the parts of one weight apart in the cache of converted tensors.
        offset = self.codes.offset + (self.start + values) * self._code_bytes // BLOCK
        return replace(self, start=self.start + values, offset=offset)

    def unpadded(self, shape: Dims) -> StoredTensor:
        multiple = {"nvfp4": 16, "mxfp8": 32}.get(self.encoding.name, 1)
        if shape == self.shape or len(shape) != 2 or len(self.shape) != 2:
            return self
        if all(own in (n, n + -n % multiple) for n, own in zip(shape, self.shape, strict=True)):
            return self.with_strides(shape, self.strides or (self.shape[1], 1))
        return self

    @property
    def _code_bytes(self) -> int:
        """In one block."""
        return BLOCK // 2 if QUANTS[self.encoding.name].levels else BLOCK

    def flat_values(self) -> np.ndarray:
        first, lead = divmod(self.start, BLOCK)
        blocks = self._blocks(first, -(-(lead + self.extent) // BLOCK))
        return dequantise(blocks, self.encoding.name)[lead : lead + self.extent]

    def _blocks(self, first: int, count: int) -> np.ndarray:
        width = self._code_bytes
        codes = self.codes.bytes_at(first * width, min((first + count) * width, self.codes.length))
        codes = np.pad(codes, (0, count * width - len(codes)))
        if width < BLOCK:
            eights = _spread_codes(self.high_first).take(codes.view("<u2")).view("<u8")
            codes = (eights[0::2] | eights[1::2] << 4).view(np.uint8)
        return np.concatenate([self.scales.read(first, count), codes.reshape(count, width)], axis=1)


@cache
def _spread_codes(high_first: bool) -> np.ndarray:
    """A table from two bytes to their four codes, in order and each in a byte."""
    shifts = (4, 0, 12, 8) if high_first else (0, 4, 8, 12)
    codes = np.arange(1 << 16)[:, None] >> np.array(shifts) & 15
    return codes.astype(np.uint8).view("<u4").reshape(-1)


def repacked(dtype: str, shape: Dims, codes: StoredTensor, scales: BlockScales, high_first: bool) -> RepackedTensor:
    encoding = Encoding(dtype, QUANTS[dtype].nbytes, BLOCK)
    return RepackedTensor(codes.path, encoding, shape, codes.offset, codes=codes, scales=scales, high_first=high_first)
