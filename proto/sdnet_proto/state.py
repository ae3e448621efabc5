"""State: values that stay on the device from one run of a graph to the next, such as PipeFusion's keys and values.

A graph with state has several *sections*, and a run computes one of them. Sections share the job's values, and pass
values to each other only through `Store` and `Recall`. Section 0 stores all of the state and recalls none of it, so it
can always be run. The others can only follow the run before them, which a `Turn` names.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdnet_proto.operation import Example, Lowered, Shape, Shapes
from sdnet_proto.ops import Input, Rows, UnaryOp, operation
from sdnet_proto.weights import Dims

JOB = -1  # the section of the nodes that run once for a job
STATE = "state"  # the lifetime of a value that is recalled


class Turn(NamedTuple):
    """A run's place among the runs that share a state. A coordinator gives out ever larger numbers."""

    section: int = 0
    number: int = 0
    follows: int = 0  # the number of the run that must be the latest to have changed the state


FIRST_SECTION = Turn()


@operation
class Store(UnaryOp, Lowered):
    """Writes `count` rows of x, from `start` on, into the state `name` at `row`. No node may read it."""

    name: str
    row: int
    start: int
    count: int

    example = Example([Shape(2, 37, 1, 192)], ("keys", 0, 5, 20))

    def result(self, x: Shape) -> Shape | None:
        return x._replace(h=self.count) if self.row >= 0 and 0 <= self.start <= x.h - self.count else None


@operation
class Recall(Input):
    """All rows of the state `name`, as the latest stores have left them."""

    lifetime: str = STATE

    example = Example([], ("keys", (2, 20, 1, 192), STATE, 1))

    def rule(self, inputs: Shapes, weights: Sequence[Dims]) -> Shape | None:
        valid = not inputs and not weights and len(self.dims) == 4 and self.lifetime == STATE and self.section > 0
        return Shape(*self.dims) if valid else None


@dataclass(frozen=True)
class SlotWrite(Rows):
    """The form of `Store` that the engine runs. It copies into a slot, which holds some rows of a state."""

    slot: str = ""
    item: int = 0  # of the batch, where its items run in turn


def slot_name(state: str, row: int) -> str:
    return f"{state}/{row}"
