"""What a weight expression means, in numpy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from sdnet_proto.errors import GraphError
from sdnet_proto.weights import FileSpan, Weight

# numpy lacks bf16 and the FP8 types, so their bits are carried as integers.
CARRIER = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16, "f8e4m3": np.uint8, "f8e5m2": np.uint8}

# Gives the bytes of a stored weight.
WeightSource = Callable[[Weight], memoryview | bytes]


@dataclass(frozen=True)
class HostTensor:
    """Contiguous values in `dtype`. They may be a read-only, unaligned view of a mapped file."""

    data: np.ndarray
    dtype: str

    def floats(self) -> np.ndarray:
        if self.dtype == "bf16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        if self.dtype.startswith("f8"):
            return _fp8_table(self.dtype)[self.data]
        return self.data.astype(np.float32, copy=False)


@cache
def _fp8_table(dtype: str) -> np.ndarray:
    bits = np.arange(256)
    if dtype == "f8e5m2":  # the top byte of a half
        return (bits << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent, mantissa = (bits >> 3) & 15, (bits & 7) / 8
    magnitude = np.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    magnitude[(bits & 127) == 127] = np.nan
    return np.where(bits & 128, -magnitude, magnitude).astype(np.float32)


def local_bytes(weight: Weight) -> memoryview | bytes:
    """The source for weights that carry their own location, as the coordinator's do."""
    if weight.location is None:
        raise GraphError(f"the weight {weight.digest[:12]} is not on this machine")
    return weight.location.map() if isinstance(weight.location, FileSpan) else weight.location


def evaluate(weight: Weight, source: WeightSource = local_bytes) -> HostTensor:
    """Selecting and joining keep the stored type. Arithmetic gives f32."""
    terms = list(weight.walk())
    uses = Counter(id(operand) for term in terms for operand in term.operands)
    values: dict[int, HostTensor] = {}
    for term in terms:
        values[id(term)] = _apply(term, [values[id(operand)] for operand in term.operands], source)
        for operand in term.operands:
            uses[id(operand)] -= 1
            if not uses[id(operand)]:
                del values[id(operand)]
    return values[id(weight)]


def _apply(weight: Weight, operands: list[HostTensor], source: WeightSource) -> HostTensor:
    match weight.kind, operands:
        case "stored", _:
            data = source(weight)
            if len(data) != weight.stored_bytes:
                raise GraphError(f"the weight {weight.digest[:12]} has {len(data)} bytes, not {weight.stored_bytes}")
            return HostTensor(np.frombuffer(data, CARRIER[weight.dtype]).reshape(weight.shape), weight.dtype)
        case "random", _:
            return HostTensor(_made_up(weight), "f16")
        case "reshape", [a]:
            return HostTensor(a.data.reshape(weight.shape), a.dtype)
        case "transpose", [a]:
            return HostTensor(np.ascontiguousarray(a.data.T), a.dtype)
        case "rows", [a]:
            return HostTensor(a.data[weight.index : weight.index + weight.shape[0]], a.dtype)
        case "concat", [first, *rest] if all(part.dtype == first.dtype for part in rest):
            return HostTensor(np.concatenate([part.data for part in operands]), first.dtype)
    result = _arithmetic(weight, [operand.floats() for operand in operands])
    return HostTensor(np.asarray(result, np.float32, order="C"), "f32")


def _arithmetic(weight: Weight, x: list[np.ndarray]) -> np.ndarray:
    match weight.kind:
        case "concat":
            return np.concatenate(x)
        case "scale":
            return x[0] * np.float32(weight.factor)
        case "add":
            return x[0] + x[1]
        case "multiply":
            return x[0] * x[1]
        case "matmul":
            return x[0] @ x[1]
        case "kron":
            return np.kron(x[0], x[1])
    others = tuple(axis for axis in range(x[0].ndim) if axis != weight.index)
    return 1 / np.maximum(np.sqrt(np.square(x[0]).sum(others, keepdims=True)), 1e-20)


def _made_up(weight: Weight) -> np.ndarray:
    # Drawing a billion normals takes a phone minutes. A repeating block of prime length is as good for timing.
    block = np.random.default_rng(weight.index).standard_normal(min(weight.size, 65521), np.float32) * weight.factor
    return np.resize(block.astype(np.float16), weight.shape)
