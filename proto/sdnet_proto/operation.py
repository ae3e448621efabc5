"""What every operation declares: its shape rule, its cost, how it is cut into bands, and its result in numpy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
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
        """Positions in one batch item."""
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


def added(default: Any) -> Any:
    """An argument that the operation gained after its first release. `default` must mean what it did before."""
    return field(default=default, metadata={"added": True})


@dataclass(frozen=True, repr=False)
class Op(ABC):
    """Fields are ints, floats, bools, strings or tuples of ints. Batch items never mix."""

    example: ClassVar[Example]

    @abstractmethod
    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        """The result's shape, or None if the operands do not suit."""

    @abstractmethod
    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        """The operation that gives only these rows of the result, and the rows that it reads of each input."""

    @abstractmethod
    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        """The right channels at each position of the result. It must be cheap even where the whole result is not."""

    def can_start(self, row: int) -> bool:
        """Whether a band may begin at this row of the result."""
        return True

    def flops(self, inputs: Shapes, weights: Sequence[Dims], output: Shape) -> int:
        """Only products count, as in published figures."""
        return 0

    def shape(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape:
        shape = self.rule(inputs, weights)
        if shape is None or min(shape) < 1:
            raise GraphError(f"{self} cannot take inputs {[tuple(s) for s in inputs]} and weights {list(weights)}")
        return shape

    def arguments(self) -> dict[str, Any]:
        """Without the added ones at the end that have their defaults, so that an older worker can read them."""
        given = list(fields(self))
        while given and given[-1].metadata.get("added") and getattr(self, given[-1].name) == given[-1].default:
            given.pop()
        return {each.name: getattr(self, each.name) for each in given}

    def needs(self) -> Iterator[str]:
        """The features that a worker must have to run it."""
        name, given = type(self).__name__, self.arguments()
        yield f"op:{name}"
        yield from (f"op:{name}.{f.name}" for f in fields(self) if f.metadata.get("added") and f.name in given)

    @classmethod
    def features(cls) -> Iterator[str]:
        """All that `needs` can give."""
        yield f"op:{cls.__name__}"
        yield from (f"op:{cls.__name__}.{each.name}" for each in fields(cls) if each.metadata.get("added"))

    def __repr__(self) -> str:
        """Graphs' keys and probe records are made from it, so it stays the same when an argument is added."""
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.arguments().items())})"


class RowWise(Op):
    """Each row of the result comes from the same row of every input."""

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [rows] * len(inputs)


class RowsOfFirst(Op):
    """Each row of the result comes from the same row of the first input, and from all of the others."""

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [rows, *((0, shape.h) for shape in inputs[1:])]


class Uncut(Op):
    """It runs whole, so its inputs and its result must each fit in a buffer."""

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return self, [(0, shape.h) for shape in inputs]

    def can_start(self, row: int) -> bool:
        return False


class Lowered(Uncut):
    """Fusion replaces it, so no back end meets it. Its replacement says how it is cut and what it gives."""

    def reference(self, inputs: Arrays, weights: Arrays, at: Positions) -> np.ndarray:
        raise TypeError(f"fusion has not replaced {self}")


def values_at(x: np.ndarray, at: Positions) -> np.ndarray:
    return x[at].astype(np.float32)


def vector_at(x: np.ndarray, at: Positions) -> np.ndarray:
    """The vector of each position's batch item. A batch of one serves all."""
    return x[at[0] % len(x), 0, 0].astype(np.float32)
