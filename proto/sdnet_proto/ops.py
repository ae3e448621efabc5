"""The operations that a graph may hold. docs/extending.md says how to add one.

Every value is (batch, rows, columns, channels) with channels last. A sequence is (batch, tokens, 1, channels) and a
vector is (batch, 1, 1, channels). transformer_ops.py has more.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike

from sdnet_proto.operation import (
    Arrays,
    Example,
    Lowered,
    Op,
    Positions,
    RowsOfFirst,
    RowWise,
    Shape,
    Shapes,
    Span,
    Uncut,
    values_at,
    vector_at,
)
from sdnet_proto.quants import ONE_STEP_TYPES
from sdnet_proto.weights import Dims

T = TypeVar("T", bound=Op)

MAX_KERNEL = 7
WIRE_OPS: dict[str, type[Op]] = {}  # the only operations that a worker accepts from the network

_X = Shape(2, 17, 18, 128)
_VECTOR = Shape(1, 1, 1, 128)
_GRID = np.linspace(-6, 6, 4097)
_NORMAL_CDF = np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in _GRID])


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


# The OpenCL kernels number them in this order.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * np.interp(x, _GRID, _NORMAL_CDF),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def geglu(x: np.ndarray) -> np.ndarray:
    value, gate = np.split(x, 2, axis=-1)
    return value * ACTIVATIONS["gelu"](gate)


@dataclass_transform(frozen_default=True)
def operation(kind: type[T]) -> type[T]:
    """Registers the class as an operation of the protocol. Its annotated attributes become its arguments."""
    WIRE_OPS[kind.__name__] = dataclass(frozen=True)(kind)
    return kind


@operation
class Input(Lowered):
    """A named input of the graph. A `step` input changes at every run.

    A `job` input stays the same over a picture's steps, so the work that depends only on such inputs runs once. A
    `late` input is a step input that may arrive after the run has started. state.py describes sections.
    """

    name: str
    dims: tuple[int, ...]
    lifetime: str = "step"
    section: int = 0

    example = Example([], ("x", tuple(_X)))

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = not inputs and not weights and len(self.dims) == 4 and self.lifetime in ("job", "step", "late")
        has_section = self.section == 0 or (self.section > 0 and self.lifetime == "step")
        return Shape(*self.dims) if valid and has_section else None


# For each value of `Rounding.eight_bit`, these are the types of matrix whose input may be rounded to 8 bits. The coarse
# types have a far larger error of their own. "native" adds the types that 8-bit tensor cores read as they are.
EIGHT_BIT_TYPES = {"never": (), "coarse": ONE_STEP_TYPES, "native": (*ONE_STEP_TYPES, "i8", "f8e4m3")}
HALF_SUMS = ("long", "short", "none")


class Rounding(NamedTuple):
    """The rounding that a network allows in one of its products. A kernel may always be more exact."""

    # For which types of matrix the input may be rounded to 8 bits. A key of EIGHT_BIT_TYPES.
    eight_bit: str = "never"
    # How many terms a kernel may add in half precision before it moves their sum into f32. One of HALF_SUMS.
    half_sums: str = "long"

    def rounds_input_of(self, quant: str | None) -> bool:
        """Whether a matrix of this type is coarse enough for its input to be rounded without 8-bit tensor cores."""
        return self.eight_bit != "never" and quant in ONE_STEP_TYPES


DEFAULT_ROUNDING = Rounding()


@operation
class Conv2d(Lowered):
    """A convolution, whose weights are (out, in, k, k) and optionally a bias. A linear layer is the case k = 1."""

    stride: int = 1
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    eight_bit: str = "never"  # this and `half_sums` are the fields of `Rounding`
    half_sums: str = "long"

    example = Example([_X], (2, (0, 0, 1, 1)), [(8, 128, 3, 3)])

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.eight_bit, self.half_sums)

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        match inputs, weights, self.padding:
            case [x], [(out, channels, k, k2), *bias], (top, left, bottom, right):
                if channels != x.c or k != k2 or k > MAX_KERNEL or bias not in ([], [(out,)]):
                    return None
                if self.stride not in (1, 2) or not all(0 <= pad < k for pad in self.padding):
                    return None
                if self.eight_bit not in EIGHT_BIT_TYPES or self.half_sums not in HALF_SUMS:
                    return None
                rows, columns = x.h + top + bottom - k, x.w + left + right - k
                return Shape(x.n, rows // self.stride + 1, columns // self.stride + 1, out)
        return None

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return 2 * output.n * output.pixels * math.prod(weights[0])


@operation
class LayerNorm(RowWise):
    """A layer norm over the channels. Its weights are the gain and the bias."""

    epsilon: float = 1e-5

    example = Example([_X], weights=[(128,), (128,)])

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = len(inputs) == 1 and list(weights) == [(inputs[0].c,)] * 2 and 0 < self.epsilon < 1
        return inputs[0] if valid else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        x = values_at(inputs[0], at)
        centred = x - x.mean(1, keepdims=True)
        return centred / np.sqrt(centred.var(1, keepdims=True) + self.epsilon) * weights[0] + weights[1]


@operation
class GroupNorm(Lowered):
    """A group norm. Its weights are the gain and the bias."""

    groups: int
    epsilon: float = 1e-5

    example = Example([_X], (32,), [(128,), (128,)])

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        shape = LayerNorm(self.epsilon).rule(inputs, weights)
        return shape if shape and self.groups > 0 and shape.c % self.groups == 0 else None


@operation
class Attention(Lowered):
    """softmax(q k^T / sqrt(head size)) v, with every position a token and the heads side by side in the channels.

    If `limited`, a fourth input from `visible_keys` says how many keys a batch item sees, or each of its queries.
    """

    heads: int
    causal: bool = False
    limited: bool = False

    example = Example([_X, *[Shape(2, 7, 1, 128)] * 2], (2,))

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        if self.limited:
            if self.causal or len(inputs) != 4:
                return None
            *inputs, limits = inputs
            if limits not in ((inputs[0].n, 1, 1, 2), (*inputs[0][:3], 2)):
                return None
        match inputs, weights:
            case [q, k, v], [] if k == v and (q.n, q.c) == (k.n, k.c) and self.heads > 0 and q.c % self.heads == 0:
                return None if self.causal and q.pixels != k.pixels else q
        return None

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return 4 * output.size * inputs[1].pixels


def visible_keys(counts: ArrayLike) -> np.ndarray:
    """The fourth input of `Attention`, from counts of shape (batch, 1 or queries).

    Each count becomes two digits in base 256, which even bf16 holds exactly.
    """
    return np.stack(np.divmod(counts, 256), -1)[:, :, None].astype(np.float32)


class UnaryOp(Op):
    """An operation with one input and no weights."""

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return self.result(inputs[0]) if len(inputs) == 1 and not weights else None

    @abstractmethod
    def result(self, x: Shape) -> Shape | None: ...


@operation
class Activation(UnaryOp, RowWise):
    kind: str

    example = Example([_X], ("quick_gelu",))

    def result(self, x: Shape) -> Shape | None:
        return x if self.kind in ACTIVATIONS else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return ACTIVATIONS[self.kind](values_at(inputs[0], at))


@operation
class Pixels(UnaryOp, Lowered):
    """Returns x, which is from -1 to 1, as an output of bytes from 0 to 255. No node may read it."""

    example = Example([_X])

    def result(self, x: Shape) -> Shape | None:
        return x


@operation
class Geglu(UnaryOp, RowWise):
    """The first half of the channels times the gelu of the second."""

    example = Example([_X])

    def result(self, x: Shape) -> Shape | None:
        return None if x.c % 2 else x._replace(c=x.c // 2)

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return geglu(values_at(inputs[0], at))


@operation
class Affine(UnaryOp, RowWise):
    """x * factor + offset."""

    factor: float
    offset: float = 0.0

    example = Example([_X], (0.5, 1.0))

    def result(self, x: Shape) -> Shape | None:
        return x if math.isfinite(self.factor) and math.isfinite(self.offset) else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return values_at(inputs[0], at) * self.factor + self.offset


@operation
class Slice(UnaryOp, RowWise):
    """A range of channels."""

    start: int
    count: int

    example = Example([_X], (3, 7))

    def result(self, x: Shape) -> Shape | None:
        return x._replace(c=self.count) if 0 <= self.start <= x.c - self.count else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return values_at(inputs[0], at)[:, self.start : self.start + self.count]


@operation
class Upsample(UnaryOp):
    """Doubles each pixel. The last row or column may be left off, to meet a skip connection of odd size."""

    rows: int
    columns: int

    example = Example([_X], (33, 36))

    def result(self, x: Shape) -> Shape | None:
        valid = (self.rows + 1) // 2 == x.h and (self.columns + 1) // 2 == x.w
        return x._replace(h=self.rows, w=self.columns) if valid else None

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        start, stop = rows
        return replace(self, rows=stop - start), [(start // 2, (stop + 1) // 2)]

    def can_start(self, row: int) -> bool:
        return row % 2 == 0

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return inputs[0][at[0], at[1] // 2, at[2] // 2]


@operation
class Repeat(UnaryOp, RowWise):
    """Repeats a batch of one. All the work before it is shared by the guidance halves."""

    times: int

    example = Example([_X._replace(n=1)], (2,))

    def result(self, x: Shape) -> Shape | None:
        return x._replace(n=self.times) if x.n == 1 else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return inputs[0][0, at[1], at[2]]


@operation
class Rearrange(UnaryOp):
    """Moves values as a strided view does. Each `rows[0]` rows of the input give `rows[1]` rows of the result.

    `dims`, `strides` and `start` describe the view over the values of one such group of input rows.
    """

    rows: tuple[int, ...]
    columns: int
    channels: int
    dims: tuple[int, ...]  # There are always four, and as many strides.
    strides: tuple[int, ...]
    start: int = 0

    example = Example([_X], ((1, 2), 36, 32, (2, 18, 2, 32), (2, 128, 1, 4)))

    def result(self, x: Shape) -> Shape | None:
        match self.rows, self.dims, self.strides:
            case (taken, given), (_, _, _, _), (_, _, _, _) if min(taken, given, *self.dims) > 0 and x.h % taken == 0:
                last = self.start + sum((n - 1) * stride for n, stride in zip(self.dims, self.strides, strict=True))
                inside = min(self.start, *self.strides) >= 0 and last < taken * x.w * x.c
                if inside and math.prod(self.dims) == given * self.columns * self.channels:
                    return Shape(x.n, x.h // taken * given, self.columns, self.channels)
        return None

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        taken, given = self.rows
        return self, [(rows[0] // given * taken, rows[1] // given * taken)]

    def can_start(self, row: int) -> bool:
        return row % self.rows[1] == 0

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        n, y, x = (index[:, None] for index in at)
        taken, given = self.rows
        places = np.unravel_index((y % given * self.columns + x) * self.channels + np.arange(self.channels), self.dims)
        offsets = self.start + sum(place * stride for place, stride in zip(places, self.strides, strict=True))
        return inputs[0].reshape(len(inputs[0]), inputs[0].shape[1] // taken, -1)[n, y // given, offsets]


@operation
class Rows(Uncut):
    """Stacks any number of inputs along their rows, and takes `count` rows from `start` on.

    The engine gathers bands with this operation, so it has a rule of its own for cutting it.
    """

    start: int
    count: int

    example = Example([_X, _X], (5, 20))

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        alike = len({shape._replace(h=self.count) for shape in inputs}) == 1 and not weights
        inside = 0 <= self.start <= sum(shape.h for shape in inputs) - self.count
        return inputs[0]._replace(h=self.count) if alike and inside else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return np.concatenate(inputs, 1)[at[0], at[1] + self.start, at[2]]


class BinaryOp(Op):
    """An operation with two inputs and no weights."""

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return self.result(*inputs) if len(inputs) == 2 and not weights else None

    @abstractmethod
    def result(self, a: Shape, b: Shape) -> Shape | None: ...


@operation
class Add(BinaryOp, RowWise):
    example = Example([_X, _X])

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if a == b else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return values_at(inputs[0], at) + values_at(inputs[1], at)


@operation
class Shift(BinaryOp, RowsOfFirst):
    """Adds a vector to every position. A batch of one vector serves all items."""

    example = Example([_X, _VECTOR])

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if b.n in (1, a.n) and b[1:] == (1, 1, a.c) else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return values_at(inputs[0], at) + vector_at(inputs[1], at)


@operation
class Scale(BinaryOp, RowsOfFirst):
    """Multiplies by a single number that is known only at run time."""

    example = Example([_X, Shape(1, 1, 1, 1)])

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if b.size == 1 else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return values_at(inputs[0], at) * vector_at(inputs[1], at)


@operation
class Concat(BinaryOp, RowWise):
    """Joins channels."""

    example = Example([_X, _X])

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a._replace(c=a.c + b.c) if a[:3] == b[:3] else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return np.concatenate([values_at(x, at) for x in inputs], 1)
