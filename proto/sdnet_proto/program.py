"""A graph as the engine rewrites it: with fused operations, and with inputs and outputs that may come in parts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sdnet_proto import ops
from sdnet_proto.fused import MergeMoments, Moments
from sdnet_proto.graph import MAX_NODES, Node, sections_of
from sdnet_proto.operation import Op, Shape, Shapes, Span
from sdnet_proto.state import STATE, SlotWrite, Store
from sdnet_proto.weights import Dims, Weight

MAX_PARTS = 2 * MAX_NODES


@dataclass(frozen=True)
class Feed(ops.Input):
    """The part of an input that starts at a batch item and a row. Its extent is the node's shape.

    With the lifetime STATE it names a slot, whose values are on the device already.
    """

    item: int = 0
    row: int = 0

    def band(self, inputs: Shapes, weights: Sequence[Dims], rows: Span) -> tuple[Op, list[Span]]:
        return replace(self, row=rows[0]), []

    def can_start(self, row: int) -> bool:
        return self.lifetime != STATE


def slot_of(op: Op) -> tuple[str, int] | None:
    """The slot and the batch item that an operation writes or stands for, if it is one of the state's."""
    if isinstance(op, SlotWrite):
        return op.slot, op.item
    return (op.name, op.item) if isinstance(op, Feed) and op.lifetime == STATE else None


class OutputPart(NamedTuple):
    """A node that holds a part of an output, which begins at a batch item and a row."""

    position: int
    item: int = 0
    row: int = 0
    sent: bool = False  # the output leaves as soon as it is whole


@dataclass(frozen=True)
class Program:
    nodes: Sequence[Node]
    outputs: Mapping[str, Sequence[OutputPart]]

    @property
    def results(self) -> set[int]:
        """The positions of the nodes that hold outputs."""
        return {part.position for parts in self.outputs.values() for part in parts}

    def departures(self) -> dict[str, int]:
        """For each output that is sent, the position after which it is whole."""
        return {name: max(part.position for part in parts) for name, parts in self.outputs.items() if parts[0].sent}

    def arranged(self, order: Iterable[int]) -> Program:
        """The program with only the nodes in `order`, in that order."""
        moved = {old: new for new, old in enumerate(order)}
        nodes = [replace(self.nodes[old], inputs=tuple(moved[i] for i in self.nodes[old].inputs)) for old in moved]
        return Program(nodes, self.outputs_at(moved))

    def outputs_at(self, moved: Mapping[int, int] | Sequence[int]) -> dict[str, list[OutputPart]]:
        return {
            name: [part._replace(position=moved[part.position]) for part in parts]
            for name, parts in self.outputs.items()
        }

    def pruned(self) -> Program:
        """The program without the nodes that no output and no state needs."""
        needed = self.results
        needed.update(position for position, node in enumerate(self.nodes) if isinstance(node.op, Store | SlotWrite))
        for position in reversed(range(len(self.nodes))):
            if position in needed:
                needed.update(self.nodes[position].inputs)
        return self.arranged(sorted(needed))

    def scheduled(self) -> Program:
        """The program with the job's nodes first, and then each section's.

        Each of these begins with its inputs, but a late input is put just before its first use.
        """
        sections = sections_of(self.nodes)
        late = {i for i, node in enumerate(self.nodes) if isinstance(node.op, Feed) and node.op.lifetime == "late"}
        first_use = {source: i for i, node in reversed(list(enumerate(self.nodes))) for source in node.inputs}

        def rank(position: int) -> tuple[int, float]:
            if position in late:
                return 0, first_use.get(position, len(self.nodes)) - 0.5
            return sections[position], -1 if isinstance(self.nodes[position].op, Feed) else position

        return self.arranged(sorted(range(len(self.nodes)), key=rank))


class TooManyParts(Exception):
    """The buffers are so small for this graph that planning it would take minutes, and running it hours."""


class ProgramWriter:
    """Collects the nodes of a rewritten program."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> int:
        if len(self.nodes) >= MAX_PARTS:
            raise TooManyParts
        self.nodes.append(node)
        return len(self.nodes) - 1

    def apply(self, op: Op, inputs: Sequence[int], module: str, weights: Sequence[Weight] = ()) -> int:
        shape = op.shape([self.nodes[i].shape for i in inputs], [weight.shape for weight in weights])
        return self.add(Node(op, tuple(inputs), tuple(weights), shape, module))


def value_dtype(node: Node, dtype: str) -> str:
    return "f32" if isinstance(node.op, Moments | MergeMoments) else dtype


def window(whole: np.ndarray, item: int, row: int, shape: Shape) -> np.ndarray:
    """The part of a whole input or output that begins at a batch item and a row."""
    return whole[item : item + shape.n, row : row + shape.h]
