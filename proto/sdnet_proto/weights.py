"""Weights as expressions over stored tensors.

A worker evaluates an expression once, when it loads a graph. So a LoRA travels as its own small tensors and a formula.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from sdnet_proto.errors import GraphError
from sdnet_proto.quants import BLOCK_TYPES, QUANTS, can_hold, is_matrix, row_bytes

ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "f8e4m3": 1, "f8e5m2": 1}
DTYPES = {*ITEM_BYTES, *QUANTS}
KINDS = (
    *("stored", "random", "reshape", "transpose", "rows", "concat"),
    *("scale", "inverse_norm", "add", "multiply", "matmul", "kron", "rotate"),
)
MAX_ELEMENTS = 1 << 28
MAX_DEPTH = 128
MAX_TERMS = 4096
_DIGEST = re.compile(r"[0-9a-f]{64}")

Dims = tuple[int, ...]


@dataclass(frozen=True)
class FileSpan:
    """Where a tensor's bytes lie on this machine. It is never sent over the network."""

    path: Path
    offset: int
    length: int

    def map(self) -> memoryview:
        """The bytes, mapped read-only. The pages leave the process when the last view of them is dropped."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), lead + self.length, offset=self.offset - lead, access=mmap.ACCESS_READ)
        return memoryview(mapped)[lead:]


@dataclass(frozen=True)
class Weight:
    """An expression over stored tensors. Build one with the functions and methods below.

    The constructor checks the shape rule of every kind.
    """

    kind: str
    shape: Dims
    operands: tuple[Weight, ...] = ()
    digest: str = ""  # stored: the SHA-256 of the bytes
    dtype: str = ""  # stored; random, where it is quantised
    index: int = 0  # rows: the first one; inverse_norm: the axis kept; random: the seed
    factor: float = 1.0  # scale: the multiplier; random: the standard deviation
    location: FileSpan | bytes | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.shape) > 4 or min(self.shape, default=1) < 1 or self.size > MAX_ELEMENTS:
            raise GraphError(f"a weight cannot have the shape {self.shape}")
        if self.operands and self._is_too_long():
            raise GraphError("a weight's formula is too long", field="lora", remedy="use fewer LoRAs at once")
        if not math.isfinite(self.factor) or not self._follows_rule():
            shapes = [operand.shape for operand in self.operands]
            raise GraphError(f"a {self.kind!r} weight of shape {self.shape} cannot be made from {shapes}")

    def _is_too_long(self) -> bool:
        may_be = self._terms_with_repeats > min(MAX_DEPTH, MAX_TERMS)  # which spares most formulas the counting
        return may_be and (self.depth > MAX_DEPTH or self.terms > MAX_TERMS)

    @cached_property
    def _terms_with_repeats(self) -> int:
        return 1 + sum(operand._terms_with_repeats if operand.operands else 1 for operand in self.operands)

    def _follows_rule(self) -> bool:
        shape = self.shape
        match self.kind, [operand.shape for operand in self.operands]:
            case "stored", []:
                return _suits(self.dtype, shape) and bool(_DIGEST.fullmatch(self.digest))
            case "random", []:
                return self.index >= 0 and (not self.dtype or can_hold(self.dtype, shape))
            case "reshape", [a]:
                return math.prod(a) == self.size
            case "transpose", [a]:
                return len(a) == 2 and shape == a[::-1]
            case "rows", [a]:
                return len(a) == len(shape) > 0 and a[1:] == shape[1:] and 0 <= self.index <= a[0] - shape[0]
            case "scale", [a]:
                return a == shape
            case "inverse_norm", [a]:
                return 0 <= self.index < len(a) and shape == _keep_axis(a, self.index)
            case "add" | "multiply", [a, b]:
                return a == shape and len(a) == len(b) and all(m in (1, n) for n, m in zip(a, b, strict=True))
            case "matmul", [a, b]:
                return len(a) == len(b) == 2 and a[1] == b[0] and shape == (a[0], b[1])
            case "kron", [a, b]:
                return len(a) == len(b) and shape == tuple(n * m for n, m in zip(a, b, strict=True))
            case "rotate", [a, (size, other)]:
                return a == shape and len(a) == 2 and size == other and a[1] % size == 0
            case "concat", [*parts] if parts and all(parts):
                return all((sum(p[0] for p in parts), *part[1:]) == shape for part in parts)
        return False

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)

    @cached_property
    def terms(self) -> int:
        """How many different sub-expressions there are, or a few more. One that is used twice is evaluated once."""
        return len({id(term) for term in self.walk()}) if self.operands else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype] if self.dtype in ITEM_BYTES else row_bytes(self.dtype, self.size)

    @cached_property
    def quant(self) -> str:
        """The type of a matrix that stays quantised, with a multiplier for each row. Empty for any other weight."""
        match self.kind, self.operands:
            case _ if not is_matrix(self.shape):
                return ""
            case "stored" | "random", _:
                return self.dtype if self.dtype in QUANTS else ""
            case "rows" | "scale" | "reshape", [a] if a.shape[1:2] == self.shape[1:2]:
                return a.quant
            case "multiply", [a, b] if b.size == b.shape[0]:
                return a.quant
            case "concat", [first, *rest] if all(part.quant == first.quant for part in rest):
                return first.quant
        return ""

    @cached_property
    def key(self) -> str:
        """A hash that is equal for equal expressions, on every machine."""
        own = (self.kind, self.shape, self.digest, self.dtype, self.index, float(self.factor))
        return hashlib.sha256(repr((own, [operand.key for operand in self.operands])).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def walk(self, seen: set[int] | None = None) -> Iterator[Weight]:
        """Every sub-expression once, operands first."""
        seen = set() if seen is None else seen
        if id(self) not in seen:
            seen.add(id(self))
            for operand in self.operands:
                yield from operand.walk(seen)
            yield self

    def leaves(self) -> Iterator[Weight]:
        return (term for term in self.walk() if term.kind == "stored")

    def reshape(self, *shape: int) -> Weight:
        if shape == self.shape:
            return self
        if self.kind == "stored" and math.prod(shape) == self.size and _suits(self.dtype, shape):
            return stored(self.digest, self.dtype, shape, self.location)
        return Weight("reshape", shape, (self,))

    def transpose(self) -> Weight:
        return Weight("transpose", self.shape[::-1], (self,))

    def rows(self, start: int, stop: int) -> Weight:
        return Weight("rows", (stop - start, *self.shape[1:]), (self,), index=start)

    def scale(self, factor: float) -> Weight:
        return Weight("scale", self.shape, (self,), factor=float(factor))

    def inverse_norm(self, axis: int) -> Weight:
        """One over the Euclidean norm of each slice along `axis`, shaped to multiply this weight."""
        return Weight("inverse_norm", _keep_axis(self.shape, axis), (self,), index=axis)

    def kron(self, other: Weight) -> Weight:
        return Weight("kron", tuple(n * m for n, m in zip(self.shape, other.shape, strict=False)), (self, other))

    def rotate(self, rotation: Weight) -> Weight:
        """Each group of columns times the square `rotation`."""
        return Weight("rotate", self.shape, (self, rotation))

    def __add__(self, other: Weight) -> Weight:
        return Weight("add", self.shape, (self, other))

    def __mul__(self, other: Weight) -> Weight:
        return Weight("multiply", self.shape, (self, other))

    def __matmul__(self, other: Weight) -> Weight:
        return Weight("matmul", (*self.shape[:1], *other.shape[1:]), (self, other))


def _suits(dtype: str, shape: Dims) -> bool:
    return can_hold(dtype, shape) if dtype in BLOCK_TYPES else dtype in DTYPES


def _keep_axis(shape: Dims, axis: int) -> Dims:
    return tuple(n if i == axis else 1 for i, n in enumerate(shape))


def stored(digest: str, dtype: str, shape: Dims, location: FileSpan | bytes | None = None) -> Weight:
    return Weight("stored", tuple(shape), digest=digest, dtype=dtype, location=location)


def from_array(array: np.ndarray) -> Weight:
    """A small weight held in memory. Half precision stays half; all else becomes f32."""
    half = array.dtype == np.float16
    data = array.astype("<f2" if half else "<f4").tobytes()
    return stored(hashlib.sha256(data).hexdigest(), "f16" if half else "f32", array.shape, data)


def random(shape: Dims, seed: int, deviation: float, quant: str = "") -> Weight:
    """A weight that the worker makes up, so that a device can be measured with no model file and no upload."""
    return Weight("random", tuple(shape), dtype=quant, index=seed, factor=float(deviation))


def concat(parts: list[Weight]) -> Weight:
    """Joins weights along their first axis."""
    return Weight("concat", (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), tuple(parts))
