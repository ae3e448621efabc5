"""The base classes of operations. Each declares its shape rule, its cost, its bands of rows and its numpy reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdnet_proto.errors import GraphError
from sdnet_proto.weights import Dims


class Shape(NamedTuple):
    n: int
    h: int
    w: int
    c: int

    @property
    def pixels(self) -> int:
        """The number of positions in one batch item."""
        return self.h * self.w

    @property
    def size(self) -> int:
        return self.n * self.h * self.w * self.c


Shapes = Sequence[Shape]
Arrays = Sequence[np.ndarray]
Span = tuple[int, int]  # the first row, and the one after the last
Positions = tuple[np.ndarray, np.ndarray, np.ndarray]  # the batch item, row and column of each


class Example(NamedTuple):
    """A small use of an operation, on which `sdnet doctor` and the tests try it."""

    inputs: Shapes
    arguments: tuple[Any, ...] = ()
    weights: Sequence[Dims] = ()


@dataclass(frozen=True)
class Op(ABC):
    """An operation, whose fields are its arguments: ints, floats, bools, strings or tuples of ints.

    No operation mixes the items of a batch.
    """

    example: ClassVar[Example]

    @abstractmethod
    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        """The result's shape, or None if the operands do not suit."""

    @abstractmethod
    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        """The operation that gives only these rows of the result, and the rows that it reads of each input."""

    @abstractmethod
    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        """The correct values at some positions of the result. It must be cheap even where the whole result is not."""

    def can_start(self, row: int) -> bool:
        """Whether a band may begin at this row of the result."""
        return True

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        """The arithmetic of the operation. Only products count, as in published figures."""
        return 0

    def shape(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape:
        shape = self.rule(inputs, weights)
        if shape is None or min(shape) < 1:
            raise GraphError(f"{self} cannot take inputs {[tuple(s) for s in inputs]} and weights {list(weights)}")
        return shape

    def arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


class RowWise(Op):
    """Each row of the result comes from the same row of every input."""

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [rows] * len(inputs)


class RowsOfFirst(Op):
    """Each row of the result comes from the same row of the first input, and from all of the others."""

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [rows, *((0, shape.h) for shape in inputs[1:])]


class Uncut(Op):
    """An operation that cannot be cut into bands, so its inputs and its result must each fit in a buffer."""

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [(0, shape.h) for shape in inputs]

    def can_start(self, row: int) -> bool:
        return False


class Lowered(Uncut):
    """An operation that fusion replaces, so no back end runs it. Its replacement has the bands and the reference."""

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        raise TypeError(f"fusion has not replaced {self}")


def values_at(x: np.ndarray, at: Positions) -> np.ndarray:
    return x[at].astype(np.float32)


def vector_at(x: np.ndarray, at: Positions) -> np.ndarray:
    """The vector of each position's batch item. A batch of one vector serves all items."""
    return x[at[0] % len(x), 0, 0].astype(np.float32)
