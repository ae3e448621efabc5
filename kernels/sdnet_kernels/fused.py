"""Operations that exist only inside a worker: the fused forms, and the parts of work done in bands.

A back end runs these, plus LayerNorm, Activation, Geglu, Affine, Slice, Upsample, Repeat, Add, Shift, Scale and Concat.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sdnet_proto import ops
from sdnet_proto.ops import Op, Shape, Shapes
from sdnet_proto.weights import Dims


@dataclass(frozen=True)
class FusedConv(Op):
    """activation(conv(upsample(x)) + bias + shift) + residual.

    Inputs: x, then the shift and the residual where present. Weights: (out, in, k, k) and optionally a bias.
    """

    stride: int = 1
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    upsample: tuple[int, ...] = ()  # the rows and columns that x is first doubled to
    shift_start: int | None = None  # the shift is (1 or batch, 1, 1, at least out) and is read from this channel on
    activation: str = ""  # one of ACTIVATIONS, or "geglu", which halves the channels and takes no shift
    residual: bool = False

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        x = ops.Upsample(*self.upsample).shape(inputs[:1], []) if self.upsample else inputs[0]
        y = ops.Conv2d(self.stride, self.padding).shape([x], weights)
        return ops.Geglu().shape([y], []) if self.activation == "geglu" else y

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return ops.Conv2d().flops(inputs, weights, output)


@dataclass(frozen=True)
class FusedGroupNorm(Op):
    """Inputs: x, and optionally the Moments to use in place of its own. Weights: gain and bias."""

    groups: int
    epsilon: float
    activation: str = ""  # "" or "silu"

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]


@dataclass(frozen=True)
class FusedAttention(Op):
    """Reads `width` channels of q, k and v from `starts` on, so all three may be one product's result.

    Scores and their sums are kept in f32 whatever the storage type.
    """

    heads: int
    causal: bool
    width: int
    starts: tuple[int, ...] = (0, 0, 0)

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]._replace(c=self.width)

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        return ops.Attention(self.heads).flops(inputs, weights, output)


@dataclass(frozen=True)
class Moments(Op):
    """Each group's mean and population variance, as (batch, 1, groups, 2). Always stored in f32."""

    groups: int

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return Shape(inputs[0].n, 1, self.groups, 2)


@dataclass(frozen=True)
class MergeMoments(Op):
    """The Moments of two parts together, of which the second is `share` of the whole. Always stored in f32."""

    share: float

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]


@dataclass(frozen=True)
class Rows(Op):
    """Stacks any number of inputs along their rows, and takes `count` rows from `start` on."""

    start: int
    count: int

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        return inputs[0]._replace(h=self.count)
