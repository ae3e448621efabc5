"""Views of the engine's buffers as torch tensors, and the blocks that keep temporaries small and in the cache."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from sdnet_kernels.backend import BufferRegion, Tensor, aligned

# torch has no read-only tensors, and warns of each mapped file that it is shown.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

TORCH_TYPE = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "i8": torch.int8,
    "u8": torch.uint8,
}


@dataclass(eq=False)
class TorchBuffer:
    data: torch.Tensor  # bytes
    # Weights that oneDNN insists on holding itself, by the offset of the region that they stand for.
    packed: dict[int, Any] = field(default_factory=dict)


def view(region: BufferRegion, dtype: str, dims: Sequence[int]) -> torch.Tensor:
    end = region.offset + math.prod(dims) * TORCH_TYPE[dtype].itemsize
    return region.buffer.data[region.offset : end].view(TORCH_TYPE[dtype]).view(*dims)


def tensor_view(tensor: Tensor) -> torch.Tensor:
    return view(tensor.region, tensor.dtype, tensor.shape)


def host_bytes(values: np.ndarray) -> torch.Tensor:
    """The bytes of `values`, with no copy if they are contiguous. They must only be read."""
    return torch.from_numpy(np.ascontiguousarray(values).reshape(-1).view(np.uint8))


def planar(x: torch.Tensor) -> torch.Tensor:
    """The same memory with the axes that torch's convolutions and norms expect."""
    return x.permute(0, 3, 1, 2)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1)


def front(flat: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """A view of this shape over the start of a flat tensor."""
    return flat[: math.prod(dims)].view(*dims)


# The parts of a task's scratch space, each as a type and a number of elements.
ScratchParts = dict[str, tuple[str, int]]


def _padded_bytes(dtype: str, count: int) -> int:
    return aligned(count * TORCH_TYPE[dtype].itemsize)


def parts_bytes(parts: ScratchParts) -> int:
    return sum(_padded_bytes(*part) for part in parts.values())


def carve(scratch: BufferRegion | None, parts: ScratchParts) -> dict[str, torch.Tensor]:
    """A flat tensor for each part that is not empty."""
    carved = {}
    used = 0
    for name, (dtype, count) in parts.items():
        if count:
            assert scratch is not None
            nbytes = _padded_bytes(dtype, count)
            carved[name] = view(BufferRegion(scratch.buffer, scratch.offset + used, nbytes), dtype, [count])
            used += nbytes
    return carved


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def length(span: slice) -> int:
    return span.stop - span.start


def spans(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Covers `count` with the fewest spans of at most about `most`, of even length. The first is the longest."""
    pieces = cdiv(count, max(most, 1))
    step = cdiv(count, pieces * multiple) * multiple
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class RowBlock(NamedTuple):
    """An index for a contiguous part of a tensor: some whole batch items, or some rows of one item."""

    items: slice
    rows: slice

    @property
    def lines(self) -> int:
        return length(self.items) * length(self.rows)


def row_blocks(items: int, rows: int, row_bytes: int, limit: int) -> list[RowBlock]:
    """Cuts the rows into blocks of about `limit` bytes at most. The first block is the largest."""
    most = limit // row_bytes
    if most >= rows:
        return [RowBlock(some, slice(0, rows)) for some in spans(items, most // rows)]
    return [RowBlock(item, some) for item in spans(items, 1) for some in spans(rows, most)]


def phases(span: slice, offset: int) -> Iterator[tuple[int, slice, slice]]:
    """Splits the positions of `span` by the parity of position + offset.

    Gives each parity, where its positions lie within the span, and their (position + offset) // 2.
    """
    for skip in range(min(2, length(span))):
        first = span.start + skip + offset
        count = (length(span) - skip + 1) // 2
        yield first % 2, slice(skip, None, 2), slice(first // 2, first // 2 + count)
