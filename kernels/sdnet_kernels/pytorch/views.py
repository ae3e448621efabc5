"""torch tensors over the engine's buffers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sdnet_kernels.backend import Region, Tensor, aligned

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
class Buffer:
    data: torch.Tensor  # bytes
    # Weights that oneDNN insists on holding itself, by the offset of the region that they stand for.
    packed: dict[int, Any] = field(default_factory=dict)


def view(region: Region, dtype: str, dims: Sequence[int]) -> torch.Tensor:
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
    return flat[: math.prod(dims)].view(*dims)


# The parts of a task's scratch space, each as a type and a number of elements.
Parts = dict[str, tuple[str, int]]


def _padded_bytes(dtype: str, count: int) -> int:
    return aligned(count * TORCH_TYPE[dtype].itemsize)


def parts_bytes(parts: Parts) -> int:
    return sum(_padded_bytes(*part) for part in parts.values())


def carve(scratch: Region | None, parts: Parts) -> dict[str, torch.Tensor]:
    """A flat tensor for each part that is not empty."""
    carved, used = {}, 0
    for name, (dtype, count) in parts.items():
        if count:
            assert scratch is not None
            nbytes = _padded_bytes(dtype, count)
            carved[name] = view(Region(scratch.buffer, scratch.offset + used, nbytes), dtype, [count])
            used += nbytes
    return carved
