"""The operations that diffusion transformers and language models add to those of ops.py. All compute in f32.

With `Send` and `Receive`, the workers of a sequence-parallel split trade keys and values in the middle of a run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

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
    values_at,
    vector_at,
)
from sdnet_proto.ops import BinaryOp, Input, UnaryOp, operation, sigmoid
from sdnet_proto.weights import Dims

_X = Shape(2, 37, 1, 192)
_VECTOR = Shape(1, 1, 1, 192)


def _are_vectors(shapes: Shapes, x: Shape) -> bool:
    return all(shape.n in (1, x.n) and shape[1:] == (1, 1, x.c) for shape in shapes)


def _rms_normed(x: np.ndarray, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)


@operation
class AdaNorm(RowsOfFirst):
    """norm(x) * gain * (1 + scale) + shift: an RMS norm, or if `centred` a layer norm.

    Inputs: x, then optionally the vector scale, then the vector shift. Weights: optionally the gain.
    """

    epsilon: float
    centred: bool = False

    example = Example([_X, _VECTOR, _VECTOR._replace(n=2)], (1e-6, True), [(192,)])

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = 1 <= len(inputs) <= 3 and _are_vectors(inputs[1:], inputs[0]) and 0 < self.epsilon < 1
        return inputs[0] if valid and list(weights) in ([], [(inputs[0].c,)]) else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        x = values_at(inputs[0], at)
        if self.centred:
            x = x - x.mean(1, keepdims=True)
        y = _rms_normed(x, self.epsilon)
        if weights:
            y = y * weights[0]
        if len(inputs) > 1:
            y = y * (1 + vector_at(inputs[1], at))
        if len(inputs) > 2:
            y = y + vector_at(inputs[2], at)
        return y


@operation
class Rotary(RowWise):
    """Rotary position embedding (Su et al. 2021), which rotates pairs of each head's channels.

    A pair is two neighbours, or with `halves` one channel from each half of the head. The inputs are x and a table that
    is as wide as a head, with the cosines and then the sines for each position. An optional weight is the gain of an
    RMS norm that each head goes through first.
    """

    epsilon: float = 1e-6
    halves: bool = False

    example = Example([_X, Shape(1, 37, 1, 64)], weights=[(64,)])

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        match inputs:
            case [x, table] if table.n in (1, x.n) and table[1:3] == x[1:3] and x.c % table.c == table.c % 2 == 0:
                return x if list(weights) in ([], [(table.c,)]) and 0 < self.epsilon < 1 else None
        return None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        cos, sin = np.split(values_at(inputs[1], (at[0] % len(inputs[1]), at[1], at[2]))[:, None], 2, -1)
        half = cos.shape[-1]
        x = values_at(inputs[0], at).reshape(len(cos), -1, 2 * half)
        x = _rms_normed(x, self.epsilon) * weights[0] if weights else x
        first, second = (np.s_[..., :half], np.s_[..., half:]) if self.halves else (np.s_[..., ::2], np.s_[..., 1::2])
        x[first], x[second] = x[first] * cos - x[second] * sin, x[second] * cos + x[first] * sin
        return x.reshape(len(x), -1)


@operation
class Glu(BinaryOp, RowWise):
    """A gated linear unit: sigmoid(gate) * value * factor. With `swish` it is SwiGLU, and has silu for the sigmoid."""

    factor: float = 1.0
    swish: bool = True

    example = Example([_X, _X], (0.5,))

    def result(self, a: Shape, b: Shape) -> Shape | None:
        return a if a == b and math.isfinite(self.factor) else None

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        gate = values_at(inputs[0], at)
        opening = sigmoid(gate) * gate if self.swish else sigmoid(gate)
        return opening * values_at(inputs[1], at) * self.factor


@operation
class GatedAdd(Op):
    """x + y * gate, where the gate is a vector."""

    example = Example([_X, _X, _VECTOR])

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = len(inputs) == 3 and not weights and inputs[0] == inputs[1] and _are_vectors(inputs[2:], inputs[0])
        return inputs[0] if valid else None

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [rows, rows, (0, 1)]

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return values_at(inputs[0], at) + values_at(inputs[1], at) * vector_at(inputs[2], at)


@operation
class Headroom(UnaryOp, Lowered):
    """A mark that returns x unchanged.

    It says that x, and the sums and products that are made of it, may be `factor` times too large for f16.
    """

    factor: float

    example = Example([_X], (16.0,))

    def result(self, x: Shape) -> Shape | None:
        return x if 1 <= self.factor <= 1024 else None


@operation
class Send(UnaryOp, Lowered):
    """Returns x as an output that leaves as soon as it is computed. No node may read it."""

    example = Example([_X])

    def result(self, x: Shape) -> Shape | None:
        return x


@operation
class Receive(Input):
    """A late input that is dropped once it is read, since a step's keys and values outgrow a phone's memory."""

    lifetime: str = "late"
    example = Example([], ("x", tuple(_X)))

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return super().rule(inputs, weights) if self.lifetime == "late" else None
