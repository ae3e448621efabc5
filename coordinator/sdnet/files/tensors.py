"""Describes each tensor by its place in a file, so that opening a file reads only its header."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sdnet.files.errors import ModelError, damaged, quoted, truncated, unreadable
from sdnet.files.stand_ins import open_bytes
from sdnet_proto.evaluate import CARRIER, HostTensor
from sdnet_proto.quants import can_hold, dequantise
from sdnet_proto.sizes import MIB
from sdnet_proto.weights import ITEM_BYTES, MAX_ELEMENTS, Dims

# SDXL with optimiser state has about 10,000 tensors, and the largest real headers (LoRAs with a preview) a few MiB.
MAX_HEADER_BYTES = 32 * MIB
MAX_TENSORS = 50_000
MAX_DIMENSIONS = 8
MAX_NAME_LENGTH = 1024


_INTEGER_TYPES: dict[str, np.dtype] = {
    f"{kind}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
}
_INTEGER_TYPES["bool"] = np.dtype("u1")
_NUMPY_TYPES: dict[str, np.dtype] = {name: np.dtype(CARRIER[name]) for name in ITEM_BYTES}
_NUMPY_TYPES |= {"f64": np.dtype("<f8"), **_INTEGER_TYPES}


class Encoding(NamedTuple):
    """How values are stored. They come in blocks, which hold a single value unless the type is quantised."""

    name: str
    block_bytes: int
    block_values: int = 1
    is_integer: bool = False  # whole numbers or booleans with no scale of their own


PLAIN = {
    name: Encoding(name, dtype.itemsize, is_integer=name in _INTEGER_TYPES) for name, dtype in _NUMPY_TYPES.items()
}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file, and how to decode it."""

    path: Path
    encoding: Encoding
    shape: Dims
    offset: int  # in the file, or in `member`
    strides: Dims | None = None  # in values; None when the tensor is contiguous
    member: str = ""  # the compressed entry of a zip file that holds it
    scale: float | StoredTensor = 1.0  # a multiplier that the file keeps beside the weight, or one for each row
    rotation: int = 0  # the values were stored after a Hadamard rotation of so many columns at a time
    target: str = ""  # the type to convert it to, if not the nearest that workers take

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The number of stored values from its first to its last."""
        if self.strides is None or not self.size:
            return self.size
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def length(self) -> int:
        """The bytes from its first value to its last."""
        values = math.prod(self.shape) if self.strides is None else self.extent
        return values // self.encoding.block_values * self.encoding.block_bytes

    @property
    def mappable(self) -> bool:
        """Whether a worker can take the file's bytes as they are."""
        name = self.encoding.name.lower()
        known = name in ITEM_BYTES or can_hold(name, self.shape)
        return known and self.strides is None and not self.member and not self.target

    @property
    def stored_type(self) -> str:
        """The type in which workers receive it."""
        return self.target or (self.encoding.name.lower() if self.mappable else self.decoded_type)

    def with_strides(self, shape: Dims, strides: Dims) -> StoredTensor:
        plain = all(n == 1 or a == b for n, a, b in zip(shape, strides, _contiguous_strides(shape), strict=True))
        return replace(self, shape=shape, strides=None if plain else strides)

    def transposed(self) -> StoredTensor:
        return self.with_strides(self.shape[::-1], (self.strides or _contiguous_strides(self.shape))[::-1])

    def skipping(self, values: int) -> StoredTensor:
        """Return a tensor of the same shape that starts so many values later."""
        return replace(self, offset=self.offset + values // self.encoding.block_values * self.encoding.block_bytes)

    def unpadded(self, shape: Dims) -> StoredTensor:
        """Return the tensor in `shape`, if its format has padded it from that shape. Otherwise return it as it is."""
        return self

    def rows(self, start: int, stop: int) -> StoredTensor:
        skipped = start * (self.strides or _contiguous_strides(self.shape))[0]
        scale = self.scale.rows(start, stop) if isinstance(self.scale, StoredTensor) else self.scale
        return replace(self.skipping(skipped), shape=(stop - start, *self.shape[1:]), scale=scale)

    def selected(self, axis: int, index: int) -> StoredTensor:
        """Return one slice along an axis, without that axis. It does not work for a quantised block type."""
        strides = self.strides or _contiguous_strides(self.shape)
        moved = self.skipping(index * strides[axis])
        return moved.with_strides(self.shape[:axis] + self.shape[axis + 1 :], strides[:axis] + strides[axis + 1 :])

    def floats(self) -> np.ndarray:
        """Read the values, with the scale and the rotation applied."""
        values = self._values("f32" if self.encoding.block_values > 1 else self.decoded_type).floats()
        if self.scale != 1:
            values = values * (self.scale.floats() if isinstance(self.scale, StoredTensor) else np.float32(self.scale))
        if self.rotation:
            values = (values.reshape(-1, self.rotation) @ hadamard(self.rotation)).reshape(self.shape)
        return values

    def floats_of_rows(self, rows: Sequence[int]) -> np.ndarray:
        """Read some rows as `floats` would. In a plain layout, the file is opened once and they are decoded at once."""
        if not self.mappable or self.scale != 1:
            return np.concatenate([self.rows(row, row + 1).floats() for row in rows])
        offsets = tuple(self.offset + row * (self.length // self.shape[0]) for row in rows)
        shape = (len(rows), *self.shape[1:])
        return _ScatteredRows(
            self.path, self.encoding, shape, offsets[0], rotation=self.rotation, offsets=offsets
        ).floats()

    def number(self) -> float:
        if self.size != 1 or not math.isfinite(value := float(self.floats().reshape(-1)[0])):
            raise damaged(self.path, "a tensor that should hold one finite number does not")
        return value

    @property
    def decoded_type(self) -> str:
        if self.encoding.block_values > 1:
            return "f16"  # finer than any quantised type, at half the disk of f32
        return self.encoding.name if self.encoding.name in ITEM_BYTES else "f32"

    def decode(self) -> HostTensor:
        """Read contiguous values in `decoded_type`, without applying `scale` and `rotation`."""
        return self._values(self.decoded_type)

    def _values(self, dtype: str) -> HostTensor:
        if max(math.prod(n or 1 for n in self.shape), self.length // 8) > MAX_ELEMENTS:
            raise ModelError(f"{self.path} has a tensor of shape {self.shape}; the limit is {MAX_ELEMENTS:,} values")
        if not self.size:
            return HostTensor(np.empty(self.shape, CARRIER[dtype]), dtype)
        flat = self.flat_values()
        if self.strides is None:
            values = flat.reshape(self.shape)
        else:
            strides = [
                stride * flat.itemsize if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)
            ]
            values = np.lib.stride_tricks.as_strided(flat, self.shape, strides)
        with np.errstate(over="ignore"):
            return HostTensor(np.asarray(values, CARRIER[dtype], order="C"), dtype)

    def bytes_at(self, start: int, stop: int) -> np.ndarray:
        """Read a range of its bytes, whatever their type."""
        if self.strides is not None:
            raise damaged(self.path, "a tensor of packed values is not contiguous")
        part = StoredTensor(self.path, PLAIN["u8"], (stop - start,), self.offset + start, member=self.member)
        return part.flat_values()

    def flat_values(self) -> np.ndarray:
        """Read every stored value from its first to its last."""
        data = self._read()
        if self.encoding.name in _NUMPY_TYPES:
            return np.frombuffer(data, _NUMPY_TYPES[self.encoding.name])
        try:
            return dequantise(np.frombuffer(data, np.uint8), self.encoding.name)
        except NotImplementedError:
            raise ModelError(
                f"{self.path} is quantised as {self.encoding.name}, which sdnet cannot read",
                remedy="use Q8_0, Q4_0 or a K type",
            ) from None

    def _read(self) -> bytes:
        try:
            if self.member:
                from sdnet.files.archives import read_member  # zipfile is slow to import, and few tensors are packed

                data = read_member(self.path, self.member, self.offset, self.length)
            else:
                with open_bytes(self.path) as file:
                    data = self._read_from(file)
        except OSError as problem:
            raise unreadable(self.path, problem) from None
        if len(data) != self.length:
            raise truncated(self.path, self.offset + len(data), self.offset + self.length)
        return data

    def _read_from(self, file: BinaryIO) -> bytes:
        file.seek(self.offset)
        return file.read(self.length)


@dataclass(frozen=True)
class _ScatteredRows(StoredTensor):
    offsets: tuple[int, ...] = ()  # of each row in the file

    def _read_from(self, file: BinaryIO) -> bytes:
        rows = []
        for offset in self.offsets:
            file.seek(offset)
            rows.append(file.read(self.length // len(self.offsets)))
        return b"".join(rows)


Tensors = dict[str, StoredTensor]


@dataclass(frozen=True)
class TensorFile:
    path: Path
    tensors: Tensors
    metadata: dict[str, str] = field(default_factory=dict)


def hadamard(size: int) -> np.ndarray:
    """Return ComfyUI's rotation for a size that is a power of four. It is symmetric, and its own inverse."""
    four = (0.5 - np.eye(4, dtype=np.float32))[::-1]
    return reduce(np.kron, [four] * (size.bit_length() // 2))


def _contiguous_strides(shape: Dims) -> Dims:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def checked_shape(path: Path, name: str, shape: object) -> Dims:
    if len(name) > MAX_NAME_LENGTH:
        raise damaged(path, f"a tensor's name is longer than {MAX_NAME_LENGTH} characters")
    if not isinstance(shape, list | tuple) or len(shape) > MAX_DIMENSIONS or not all(map(is_count, shape)):
        raise damaged(path, f"the tensor {quoted(name)} has no valid shape")
    return tuple(shape)


def check_count(path: Path, count: int) -> None:
    if count > MAX_TENSORS:
        raise ModelError(f"{path} lists more than {MAX_TENSORS:,} tensors, which no model that sdnet runs has")


def check_complete(path: Path, size: int, tensors: Tensors) -> None:
    end = max((tensor.offset + tensor.length for tensor in tensors.values() if not tensor.member), default=0)
    if end > size:
        raise truncated(path, size, end)


def under(tensors: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def under_first(tensors: Tensors, prefixes: Iterable[str]) -> Tensors:
    """Return the tensors under the first of `prefixes` that has any, or else `tensors` itself."""
    for prefix in prefixes:
        if found := under(tensors, prefix):
            return found
    return tensors


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    return first.size == second.size and np.array_equal(first.floats().ravel(), second.floats().ravel(), equal_nan=True)


def by_name(named: Iterable[tuple[str, StoredTensor]]) -> Tensors:
    """Collect renamed tensors. Two may have the same name only if they hold the same values."""
    found: Tensors = {}
    for name, tensor in named:
        if name in found and not same_values(found[name], tensor):
            raise ModelError(
                f"{tensor.path} has two different tensors for {quoted(name)}, and sdnet cannot tell which is meant",
                remedy="save it again with only one, or use another copy of the model",
            )
        found[name] = tensor
    return found


def renamed(tensors: Tensors, new_name: Callable[[str], str]) -> Tensors:
    return by_name((new_name(name), tensor) for name, tensor in tensors.items())
