"""Operations that exist only inside a worker: those that fusion makes, and those that bands need.

A back end runs these, and those of ops.py and transformer_ops.py that are not `Lowered`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sdnet_proto import ops
from sdnet_proto.operation import (
    Arrays,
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
from sdnet_proto.ops import Rows as Rows
from sdnet_proto.transformer_ops import Glu
from sdnet_proto.weights import Dims

FUSED_ACTIVATIONS = ("silu", "gelu", "quick_gelu", "relu", "tanh")  # Every product can end in one of these.


def _activated(kind: str, x: np.ndarray) -> np.ndarray:
    if kind == "geglu":
        return ops.geglu(x)
    return ops.ACTIVATIONS[kind](x) if kind else x


@dataclass(frozen=True)
class FusedConv(Op):
    """activation(conv(upsample(x)) + bias + shift) + residual.

    Inputs: x, then the shift and the residual where present. Weights: (out, in, k, k) and optionally a bias.
    """

    stride: int = 1
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    upsample: tuple[int, ...] = ()  # the rows and columns that x is first doubled to
    shift_start: int | None = None  # the shift is (1 or batch, 1, 1, at least out) and is read from this channel on
    activation: str = ""  # one of FUSED_ACTIVATIONS, or "geglu", which halves the channels and takes no shift
    residual: bool = False
    # Two operations are equal whatever their marks. The engine passes the mark to kernels in the task's precision.
    rounding: ops.Rounding = field(default=ops.DEFAULT_ROUNDING, compare=False)

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        x = ops.Upsample(*self.upsample).shape(inputs[:1], []) if self.upsample else inputs[0]
        y = ops.Conv2d(self.stride, self.padding).shape([x], weights)
        return ops.Geglu().shape([y], []) if self.activation == "geglu" else y

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return ops.Conv2d().flops(inputs, weights, output)

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        top, left, _, right = self.padding
        height = self.upsample[0] if self.upsample else inputs[0].h
        first = rows[0] * self.stride - top
        last = (rows[1] - 1) * self.stride - top + weights[0][-1]
        op = replace(self, padding=(max(0, -first), left, max(0, last - height), right))
        first, last = max(0, first), min(height, last)
        if self.upsample:
            op = replace(op, upsample=(last - first, self.upsample[1]))
            first, last = first // 2, (last + 1) // 2
        spans = [(first, last)]
        if self.shift_start is not None:
            spans.append((0, 1))
        if self.residual:
            spans.append(rows)
        return op, spans

    def can_start(self, row: int) -> bool:
        """A band that doubles its input must begin between two pairs of rows."""
        return not self.upsample or (row - self.padding[0]) % 2 == 0

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        n, y, x = (index[:, None, None] for index in at)
        taps = np.arange(weights[0].shape[-1])
        rows = y * self.stride - self.padding[0] + taps[:, None]
        columns = x * self.stride - self.padding[1] + taps
        height, width = self.upsample or inputs[0].shape[1:3]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        zoom = 2 if self.upsample else 1
        patches = values_at(inputs[0], (n, rows.clip(0, height - 1) // zoom, columns.clip(0, width - 1) // zoom))
        flat = (patches * inside[..., None]).transpose(0, 3, 1, 2).reshape(len(patches), -1)
        result = flat @ weights[0].reshape(len(weights[0]), -1).T + sum(weights[1:])
        if self.shift_start is not None:
            result += vector_at(inputs[1], at)[:, self.shift_start : self.shift_start + result.shape[1]]
        return _activated(self.activation, result) + (values_at(inputs[-1], at) if self.residual else 0)


@dataclass(frozen=True)
class FusedGroupNorm(RowsOfFirst):
    """A group norm with an optional activation. Its weights are the gain and the bias.

    A band has a second input: the `Moments` of the whole tensor, which it uses in place of its own.
    """

    groups: int
    epsilon: float
    activation: str = ""  # "" or "silu"

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        moments = (inputs[1] if len(inputs) == 2 else _moments(inputs[0], self.groups))[at[0], 0]
        mean, variance = moments.astype(np.float32).repeat(inputs[0].shape[3] // self.groups, 1).transpose(2, 0, 1)
        normed = (values_at(inputs[0], at) - mean) / np.sqrt(variance + self.epsilon)
        return _activated(self.activation, normed * weights[0] + weights[1])


@dataclass(frozen=True)
class FusedAttention(Op):
    """Attention that reads `width` channels of q, k and v from `starts` on, so one product may give all three.

    A fourth input limits the keys. Scores and their sums are kept in f32 whatever the storage type.
    """

    heads: int
    causal: bool
    width: int
    starts: tuple[int, ...] = (0, 0, 0)

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]._replace(c=self.width)

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return ops.Attention(self.heads).flops(inputs, weights, output)

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        limits = [rows if shape.h > 1 else (0, 1) for shape in inputs[3:]]
        return self, [rows, (0, inputs[1].h), (0, inputs[2].h), *limits]

    def can_start(self, row: int) -> bool:
        """A causal mask counts from the first row."""
        return not self.causal

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        q, k, v = (x[..., start : start + self.width] for x, start in zip(inputs[:3], self.starts, strict=True))
        size = self.width // self.heads

        def by_head(values: np.ndarray) -> np.ndarray:
            return values.astype(np.float32).reshape(-1, self.heads, size).transpose(1, 0, 2)

        result = np.empty((len(at[0]), self.width), np.float32)
        for item in np.unique(at[0]):
            mine = at[0] == item
            y, x = at[1][mine], at[2][mine]
            scores = by_head(q[item, y, x]) @ by_head(k[item]).transpose(0, 2, 1) / math.sqrt(size)
            if self.causal:
                scores[:, np.arange(scores.shape[2]) > (y * q.shape[2] + x)[:, None]] = -np.inf
            for limits in inputs[3:]:
                high, low = np.floor(limits[item, y % limits.shape[1], x % limits.shape[2]].astype(np.float32)).T
                scores[:, np.arange(scores.shape[2]) >= np.maximum(256 * high + low, 1)[:, None]] = -np.inf
            shares = np.exp(scores - scores.max(2, keepdims=True))
            mixed = shares / shares.sum(2, keepdims=True) @ by_head(v[item])
            result[mine] = mixed.transpose(1, 0, 2).reshape(-1, self.width)
        return result


@dataclass(frozen=True)
class JoinedSwiGlu(RowWise):
    """Concat(front, Glu(gate, value)), for a back end that `joins_swiglu`. Inputs: gate, value and front."""

    factor: float
    swish = True

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]._replace(c=inputs[0].c + inputs[2].c)

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return np.hstack([values_at(inputs[2], at), Glu(self.factor).reference(inputs, weights, at)])


@dataclass(frozen=True)
class Moments(Uncut):
    """Each group's mean and population variance, as (batch, 1, groups, 2). They are always stored in f32."""

    groups: int

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return Shape(inputs[0].n, 1, self.groups, 2)

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        return _moments(inputs[0], self.groups)[at]


@dataclass(frozen=True)
class MergeMoments(Uncut):
    """The `Moments` of two parts together, of which the second is `share` of the whole. They are stored in f32."""

    share: float

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        (mean_a, variance_a), (mean_b, variance_b) = (values_at(x, at).T for x in inputs)
        share = self.share
        variance = (1 - share) * variance_a + share * variance_b + share * (1 - share) * (mean_a - mean_b) ** 2
        return np.stack([(1 - share) * mean_a + share * mean_b, variance], 1)


def _moments(values: np.ndarray, groups: int) -> np.ndarray:
    batch, _, _, channels = values.shape
    sums = np.zeros((2, batch, channels))
    for row in values.transpose(1, 0, 2, 3):  # a row at a time, to make no second copy of a large tensor
        wide = row.astype(np.float32)
        sums += wide.sum(1), np.square(wide).sum(1)
    mean, square = sums.reshape(2, batch, 1, groups, -1).sum(-1) / (values[0].size // groups)
    return np.stack([mean, square - mean**2], -1)
