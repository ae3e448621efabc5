"""The operations a graph may hold, each with its shape rule and its cost.

Every value is (batch, rows, columns, channels) with channels last. A sequence is (batch, tokens, 1, channels) and a
vector is (batch, 1, 1, channels), so no operation only reshapes. Batch items never mix.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdnet_proto.errors import GraphError
from sdnet_proto.weights import Dims

ACTIVATIONS = ("silu", "gelu", "quick_gelu", "relu", "tanh")  # gelu is the exact one, by erf
MAX_KERNEL = 7


class Shape(NamedTuple):
    n: int
    h: int
    w: int
    c: int

    @property
    def pixels(self) -> int:
        """Positions in one batch item."""
        return self.h * self.w

    @property
    def size(self) -> int:
        return self.n * self.h * self.w * self.c


Shapes = Sequence[Shape]


@dataclass(frozen=True)
class Op:
    """Fields are ints, floats, bools, strings or tuples of ints."""

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        """The result's shape, or None if the operands do not suit."""
        raise NotImplementedError

    def shape(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape:
        shape = self.rule(inputs, weights)
        if shape is None or min(shape) < 1:
            raise GraphError(f"{self} cannot take inputs {[tuple(s) for s in inputs]} and weights {list(weights)}")
        return shape

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        """Only products count, as in published figures."""
        return 0


@dataclass(frozen=True)
class Input(Op):
    """A `job` input stays the same over a picture's steps, so work that depends on nothing else runs once.

    A `late` input is a step input that may arrive after the run has started.
    """

    name: str
    dims: tuple[int, ...]
    lifetime: str = "step"

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = not inputs and not weights and len(self.dims) == 4 and self.lifetime in ("job", "step", "late")
        return Shape(*self.dims) if valid else None


@dataclass(frozen=True)
class Conv2d(Op):
    """Weights: (out, in, k, k) and optionally a bias. A linear layer is the case k = 1."""

    stride: int = 1
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        match inputs, weights, self.padding:
            case [x], [(out, channels, k, k2), *bias], (top, left, bottom, right):
                if channels != x.c or k != k2 or k > MAX_KERNEL or bias not in ([], [(out,)]):
                    return None
                if self.stride not in (1, 2) or not all(0 <= pad < k for pad in self.padding):
                    return None
                rows, columns = x.h + top + bottom - k, x.w + left + right - k
                return Shape(x.n, rows // self.stride + 1, columns // self.stride + 1, out)
        return None

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return 2 * output.n * output.pixels * math.prod(weights[0])


@dataclass(frozen=True)
class LayerNorm(Op):
    """Weights: gain and bias."""

    epsilon: float = 1e-5

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = len(inputs) == 1 and list(weights) == [(inputs[0].c,)] * 2 and 0 < self.epsilon < 1
        return inputs[0] if valid else None


@dataclass(frozen=True)
class GroupNorm(Op):
    """Weights: gain and bias."""

    groups: int
    epsilon: float = 1e-5

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        shape = LayerNorm(self.epsilon).rule(inputs, weights)
        return shape if shape and self.groups > 0 and shape.c % self.groups == 0 else None


@dataclass(frozen=True)
class Attention(Op):
    """softmax(q k^T / sqrt(head size)) v, with every position a token and the heads side by side in the channels."""

    heads: int
    causal: bool = False

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        match inputs, weights:
            case [q, k, v], [] if k == v and (q.n, q.c) == (k.n, k.c) and self.heads > 0 and q.c % self.heads == 0:
                return None if self.causal and q.pixels != k.pixels else q
        return None

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return 4 * output.size * inputs[1].pixels


@dataclass(frozen=True)
class UnaryOp(Op):
    """One input and no weights."""

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return self.result(inputs[0]) if len(inputs) == 1 and not weights else None

    def result(self, x: Shape) -> Shape | None:
        raise NotImplementedError


@dataclass(frozen=True)
class Activation(UnaryOp):
    kind: str

    def result(self, x: Shape) -> Shape | None:
        return x if self.kind in ACTIVATIONS else None


@dataclass(frozen=True)
class Geglu(UnaryOp):
    """The first half of the channels times the gelu of the second."""

    def result(self, x: Shape) -> Shape | None:
        return None if x.c % 2 else x._replace(c=x.c // 2)


@dataclass(frozen=True)
class Affine(UnaryOp):
    """x * factor + offset."""

    factor: float
    offset: float = 0.0

    def result(self, x: Shape) -> Shape | None:
        return x if math.isfinite(self.factor) and math.isfinite(self.offset) else None


@dataclass(frozen=True)
class Slice(UnaryOp):
    """A range of channels."""

    start: int
    count: int

    def result(self, x: Shape) -> Shape | None:
        return x._replace(c=self.count) if 0 <= self.start <= x.c - self.count else None


@dataclass(frozen=True)
class Upsample(UnaryOp):
    """Doubles each pixel. The last row or column may be left off, to meet a skip connection of odd size."""

    rows: int
    columns: int

    def result(self, x: Shape) -> Shape | None:
        valid = (self.rows + 1) // 2 == x.h and (self.columns + 1) // 2 == x.w
        return x._replace(h=self.rows, w=self.columns) if valid else None


@dataclass(frozen=True)
class Repeat(UnaryOp):
    """Copies a batch of one. Everything before it is shared by the guidance halves."""

    times: int

    def result(self, x: Shape) -> Shape | None:
        return x._replace(n=self.times) if x.n == 1 else None


@dataclass(frozen=True)
class BinaryOp(Op):
    """Two inputs and no weights."""

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return self.result(*inputs) if len(inputs) == 2 and not weights else None

    def result(self, a: Shape, b: Shape) -> Shape | None:
        raise NotImplementedError


@dataclass(frozen=True)
class Add(BinaryOp):
    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if a == b else None


@dataclass(frozen=True)
class Shift(BinaryOp):
    """Adds a vector to every position. A batch of one vector serves all items."""

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if b.n in (1, a.n) and b[1:] == (1, 1, a.c) else None


@dataclass(frozen=True)
class Scale(BinaryOp):
    """Multiplies by a single number that is known only at run time."""

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if b.size == 1 else None


@dataclass(frozen=True)
class Concat(BinaryOp):
    """Joins channels."""

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a._replace(c=a.c + b.c) if a[:3] == b[:3] else None


# The only operations that a worker accepts from the network.
WIRE_OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        *(Input, Conv2d, LayerNorm, GroupNorm, Attention),
        *(Activation, Geglu, Affine, Slice, Upsample, Repeat),
        *(Add, Shift, Scale, Concat),
    )
}
