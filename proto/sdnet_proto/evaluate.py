"""Evaluates weight expressions in numpy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sdnet_proto.errors import GraphError
from sdnet_proto.halves import widened
from sdnet_proto.quants import BLOCK_TYPES, QUANTS, dequantise, random_blocks, row_bytes
from sdnet_proto.weights import ITEM_BYTES, Dims, FileSpan, Weight, concat

# numpy lacks bf16 and the quantised types, so their bits are carried as integers.
CARRIER = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16, **dict.fromkeys(QUANTS, np.uint8)}

# A source gives the bytes of a stored weight.
WeightSource = Callable[[Weight], memoryview | bytes]


@dataclass(frozen=True)
class HostTensor:
    """Contiguous values in `dtype`. They may be a read-only, unaligned view of a mapped file.

    In a block type, the second axis counts bytes.
    """

    data: np.ndarray
    dtype: str
    scales: np.ndarray | None = None  # of a quantised matrix: a multiplier for each row
    key: str = ""  # of a model's weight on its way to a device: equal keys mean equal values, on every machine
    digests: tuple[str, ...] = ()  # of the stored tensors that such a weight was made from
    change: tuple[np.ndarray, np.ndarray] | None = None  # two f32 matrices whose product is still to be added

    def floats(self) -> np.ndarray:
        if self.dtype == "bf16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "f16":
            return widened(self.data)
        if self.dtype not in QUANTS:
            return self.data.astype(np.float32, copy=False)
        shape = (len(self.data), -1, *self.data.shape[2:]) if self.dtype in BLOCK_TYPES else self.data.shape
        values = dequantise(self.data, self.dtype).reshape(shape)
        if self.scales is not None:
            values *= self.scales.reshape(-1, *[1] * (values.ndim - 1))
        return values

    def plain(self) -> HostTensor:
        """The same values in a type that is not made of blocks and has no row multipliers."""
        return self if self.dtype in ITEM_BYTES and self.scales is None else HostTensor(self.floats(), "f32")

    def row_scales(self) -> np.ndarray:
        return np.ones(len(self.data), np.float32) if self.scales is None else self.scales

    def take(self, rows: slice | np.ndarray) -> HostTensor:
        return HostTensor(self.data[rows], self.dtype, None if self.scales is None else self.scales[rows])


def _carried(dtype: str, shape: Dims) -> Dims:
    """The shape of the array that carries a weight. In a block type, its second axis counts bytes."""
    return (shape[0], row_bytes(dtype, shape[1]), *shape[2:]) if dtype in BLOCK_TYPES else shape


def local_bytes(weight: Weight) -> memoryview | bytes:
    """The source for weights that carry their own location, as the coordinator's do."""
    if weight.location is None:
        raise GraphError(f"the weight {weight.digest[:12]} is not on this machine")
    return weight.location.map() if isinstance(weight.location, FileSpan) else weight.location


def evaluate(weight: Weight, source: WeightSource = local_bytes) -> HostTensor:
    """Computes the weight. Selecting and joining keep the stored type.

    Arithmetic gives f32, unless it leaves a matrix quantised.
    """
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


def unmerged(weight: Weight, source: WeightSource = local_bytes) -> HostTensor:
    """The weight in a plain type, with its LoRAs left in `change`, for a device that adds them faster than numpy."""
    base, products = _without_products(weight)
    tensor = evaluate(base, source).plain()
    if not products:
        return tensor
    down = np.concatenate([evaluate(product.operands[1], source).floats() for _, product in products])
    up = np.zeros((weight.shape[0], len(down)), np.float32)
    column = 0
    for row, product in products:
        rows, rank = product.operands[0].shape
        up[row : row + rows, column : column + rank] = evaluate(product.operands[0], source).floats()
        column += rank
    return replace(tensor, change=(up, down))


def _without_products(weight: Weight) -> tuple[Weight, list[tuple[int, Weight]]]:
    """What is left of the weight, and the products that are added to it, each with the row at which it begins."""
    match weight.kind, weight.operands:
        case "add", [a, b] if a.shape == b.shape:
            product = b.operands[0] if b.kind == "reshape" else b
            if product.kind == "matmul" and product.shape[:1] == a.shape[:1]:
                base, products = _without_products(a)
                return base, [*products, (0, product)]
        case "concat", parts:
            bases: list[Weight] = []
            products = []
            for base, own in map(_without_products, parts):
                start = sum(earlier.shape[0] for earlier in bases)
                products += [(start + row, product) for row, product in own]
                bases.append(base)
            return concat(bases), products
    return weight, []


def _apply(weight: Weight, operands: list[HostTensor], source: WeightSource) -> HostTensor:
    if weight.quant and operands:
        return _still_quantised(weight, operands)
    operands = [operand.plain() for operand in operands]
    match weight.kind, operands:
        case "stored", _:
            data = source(weight)
            dtype = weight.dtype
            if len(data) != weight.stored_bytes:
                raise GraphError(f"the weight {weight.digest[:12]} has {len(data)} bytes, not {weight.stored_bytes}")
            return HostTensor(np.frombuffer(data, CARRIER[dtype]).reshape(_carried(dtype, weight.shape)), dtype)
        case "random", _ if weight.dtype:
            return made_up_matrix(weight.dtype, weight.shape, weight.index, weight.factor)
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


def _still_quantised(weight: Weight, operands: list[HostTensor]) -> HostTensor:
    a = operands[0]
    match weight.kind:
        case "reshape":
            return HostTensor(a.data.reshape(_carried(a.dtype, weight.shape)), a.dtype, a.scales)
        case "rows":
            return a.take(slice(weight.index, weight.index + weight.shape[0]))
        case "concat":
            data = [part.data for part in operands]
            scales = [part.row_scales() for part in operands]
            return HostTensor(np.concatenate(data), a.dtype, np.concatenate(scales))
    factor = np.float32(weight.factor) if weight.kind == "scale" else operands[1].floats().reshape(-1)
    return HostTensor(a.data, a.dtype, a.row_scales() * factor)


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
        case "rotate":
            return (x[0].reshape(-1, len(x[1])) @ x[1]).reshape(weight.shape)
    others = tuple(axis for axis in range(x[0].ndim) if axis != weight.index)
    with np.errstate(over="ignore"):  # the inverse of a length of zero is huge, and its own inverse is rightly zero
        return 1 / np.maximum(np.sqrt(np.square(x[0]).sum(others, keepdims=True)), 1e-20)


def _made_up(weight: Weight) -> np.ndarray:
    # Drawing a billion normals takes a phone minutes. A repeating block of prime length is as good for timing.
    block = np.random.default_rng(weight.index).standard_normal(min(weight.size, 65521), np.float32) * weight.factor
    return np.resize(block.astype(np.float16), weight.shape)


def made_up_matrix(dtype: str, shape: Dims, seed: int, deviation: float) -> HostTensor:
    data, values = random_blocks(dtype, seed)
    scales = np.full(shape[0], deviation / values.std(), np.float32)
    return HostTensor(np.resize(data, _carried(dtype, shape)), dtype, scales)
