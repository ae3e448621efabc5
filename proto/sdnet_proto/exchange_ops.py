"""The operations with which workers that share a transformer's tokens trade values in the middle of a run."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet_proto.operation import Example, Lowered, Shape, Shapes
from sdnet_proto.ops import Input, UnaryOp, operation
from sdnet_proto.weights import Dims

_X = Shape(2, 37, 1, 192)


@operation
class Send(UnaryOp, Lowered):
    """x itself, as an output that leaves as soon as it is computed. No node may read it."""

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
