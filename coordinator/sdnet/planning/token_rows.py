"""Follows a transformer's tokens through its graph, so that the splits by tokens and by patches can cut along them.

Each token is a row of a value. The rows are divided into *pieces*. An operation that works row by row is computed for
some pieces only. One that needs all rows, as attention does of its keys and values, makes them an *exchanged* value.
The nodes that run once for a job are never divided.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from sdnet.planning.splits import bounds
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Node, Value, per_step
from sdnet_proto.operation import Lowered
from sdnet_proto.transformer_ops import Headroom

WORTH_CUTTING = 0.5  # A graph can be cut along its tokens if more than this share of a step's FLOPs is divided.


class RowRange(NamedTuple):
    """Some rows of a sequence of `length`, which is divided into pieces at multiples of `unit`."""

    length: int
    start: int
    stop: int
    unit: int = 1


RowLayout = tuple[RowRange, ...]  # It says where the rows of a value came from.


class Extent(IntEnum):
    """Which rows of a value are meant."""

    OWN = 0  # those of one piece
    BAND = 1  # those of one piece from every worker
    ALL = 2


ValueForm = tuple[int, Extent]  # with a node's position


def row_runs(layout: RowLayout, shares: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each run of rows that lies in one piece, yield that piece and the run's start and stop within the value."""
    top = 0
    for length, start, stop, unit in layout:
        for piece, (low, high) in enumerate(pairwise(bounds(length // unit, shares))):
            count = min(high * unit, stop) - max(low * unit, start)
            if count > 0:
                yield piece, top, top + count
                top += count


def _window(layout: RowLayout, start: int, count: int) -> RowLayout:
    """Return the layout of `count` rows of a value, from the row `start`."""
    kept: list[RowRange] = []
    for each in layout:
        low = max(each.start, each.start + start)
        high = min(each.stop, each.start + start + count)
        start -= each.stop - each.start
        if low < high:
            kept.append(each._replace(start=low, stop=high))
    return tuple(kept)


def _regrouped(layout: RowLayout, taken: int, given: int) -> RowLayout | None:
    """Return the layout after every `taken` rows have become `given` rows, if no piece ends within such a group."""
    if any(number % taken for each in layout for number in each):
        return None
    return tuple(RowRange(*(number // taken * given for number in each)) for each in layout)


def _by_rows(graph: Graph, node: Node) -> list[bool] | None:
    """Say for each input whether a row of the result reads only the same row of it (True) or all of it (False).

    The result is None for an operation that cannot be computed row by row.
    """
    op = node.op
    shapes = [graph.nodes[source].shape for source in node.inputs]
    match op:
        case _ if node.shape.h == 1:
            return None
        case ops.Conv2d(stride=1) if node.weights[0].shape[-1] == 1:
            return [True]
        case ops.Attention(causal=False):
            return [True, False, False, *(limits.h > 1 for limits in shapes[3:])]
        case Headroom():
            return [True]
        case _ if isinstance(op, Lowered) or not op.can_start(1):
            return None
    # Any other operation is asked which rows it would read to compute the second row alone.
    banded, spans = op.band(shapes, [weight.shape for weight in node.weights], (1, 2))
    reads = [span == (1, 2) and shape.h == node.shape.h for span, shape in zip(spans, shapes, strict=True)]
    whole = [span == (0, shape.h) for span, shape in zip(spans, shapes, strict=True)]
    return reads if banded == op and any(reads) and all(map(bool.__or__, reads, whole)) else None


def rounds_its_input(node: Node) -> bool:
    """Whether the node is a product that workers compute from an input in 8 bits, unless a type is forced."""
    if not isinstance(node.op, ops.Conv2d):
        return False
    return any(node.op.rounding.rounds_input_of(term.quant) for term in node.weights[0].walk())


class TokenRows:
    """Records which values of a graph are divided, whatever the pieces are.

    Division begins at the first arithmetic on each sequence. With `from_inputs`, it begins at the latent itself, so
    that each piece is a band of the picture's rows. It must not refer to the graph, which is a weak key of its cache.
    """

    def __init__(self, graph: Graph, from_inputs: bool = False) -> None:
        self.nodes = graph.nodes
        self.changes = per_step(graph.nodes)
        self.flops = [graph.node_flops(node) for node in graph.nodes]
        self.layouts: dict[int, RowLayout] = {}  # of the values that are divided
        self._row_inputs: dict[int, list[bool]] = {}
        for position, node in enumerate(graph.nodes):
            if not self.changes[position]:
                continue
            if from_inputs and isinstance(node.op, ops.Input) and node.shape.h > 1:
                self._divide_input(position)
            else:
                self._divide(graph, position, node)

    def _divide_input(self, position: int) -> None:
        readers = (node.op for node in self.nodes if position in node.inputs)
        unit = max((op.rows[0] for op in readers if isinstance(op, ops.Rearrange)), default=1)  # 2 where it is packed
        rows = self.nodes[position].shape.h
        self.layouts[position] = (RowRange(rows, 0, rows, unit),)
        self._row_inputs[position] = []

    def _divide(self, graph: Graph, position: int, node: Node) -> None:
        """Give the node a layout, if it reads divided rows or is the first arithmetic on a sequence."""
        if isinstance(node.op, ops.Rows):
            if any(source in self.layouts for source in node.inputs):
                stacked = sum(map(self.layout, node.inputs), ())
                self.layouts[position] = _window(stacked, node.op.start, node.op.count)
        elif isinstance(node.op, ops.Rearrange):
            if layout := _regrouped(self.layouts.get(node.inputs[0], ()), *node.op.rows):
                self.layouts[position] = layout
                self._row_inputs[position] = [True]
        elif reads := _by_rows(graph, node):
            divided = [i for i, by_row in zip(node.inputs, reads, strict=True) if by_row and i in self.layouts]
            if divided or (node.shape.w == 1 and self.flops[position]):
                self.layouts[position] = self.layout(divided[0] if divided else position)
                self._row_inputs[position] = reads

    def layout(self, position: int) -> RowLayout:
        rows = self.nodes[position].shape.h
        return self.layouts.get(position) or (RowRange(rows, 0, rows),)

    def is_exchanged(self, position: int) -> bool:
        """Whether all rows of the value can only be had from the other pieces.

        Stacks and repeats are rebuilt from whole values, so that rows which are not divided are not exchanged.
        """
        node = self.nodes[position]
        stacks = isinstance(node.op, ops.Rows) and node.shape.h == sum(self.nodes[i].shape.h for i in node.inputs)
        return position in self.layouts and not stacks and not isinstance(node.op, ops.Repeat)

    def reads(self, form: ValueForm) -> list[ValueForm]:
        """Return the values that the form is made of."""
        position, extent = form
        node = self.nodes[position]
        if extent == Extent.ALL:
            return [(position, Extent.OWN)] if self.is_exchanged(position) else [(i, extent) for i in node.inputs]
        if isinstance(node.op, ops.Rows | ops.Rearrange):
            return [(source, extent if source in self.layouts else Extent.ALL) for source in node.inputs]
        return [
            (source, extent if by_row and self.layouts.get(source) == self.layouts[position] else Extent.ALL)
            for source, by_row in zip(node.inputs, self._row_inputs[position], strict=True)
        ]

    def by_row(self, position: int) -> list[bool]:
        return self._row_inputs[position]

    def is_worth_cutting(self, forms: Sequence[ValueForm]) -> bool:
        step_flops = sum(self.flops[position] for position in {each for each, _ in forms} if self.changes[position])
        divided_flops = sum(self.flops[position] for position, extent in forms if extent == Extent.OWN)
        return divided_flops > WORTH_CUTTING * step_flops


def needed_forms(wanted: Sequence[ValueForm], reads: Callable[[ValueForm], Sequence[ValueForm]]) -> list[ValueForm]:
    """Return the wanted values and all that they depend on, in an order in which they can be computed."""
    found = set(wanted)
    waiting = list(wanted)
    while waiting:
        new = set(reads(waiting.pop())) - found
        found |= new
        waiting += new
    return sorted(found)


class PieceWriter:
    """Adds the nodes that compute some pieces' rows of a value. Those rows form one tensor, in their order."""

    def __init__(self, rows: TokenRows, shares: Sequence[int]) -> None:
        self.builder = Builder("")
        self._rows = rows
        self._shares = shares
        self._runs: dict[RowLayout, list[tuple[int, int, int]]] = {}
        self._cut: dict[tuple[int, tuple[tuple[int, int], ...]], Value] = {}

    def runs(self, layout: RowLayout) -> list[tuple[int, int, int]]:
        if layout not in self._runs:
            self._runs[layout] = list(row_runs(layout, self._shares))
        return self._runs[layout]

    def spans(self, layout: RowLayout, pieces: Container[int]) -> list[tuple[int, int]]:
        return [(start, stop) for piece, start, stop in self.runs(layout) if piece in pieces]

    def computed(self, form: ValueForm, pieces: Container[int], inputs: Sequence[Value | None]) -> Value | None:
        """Return these pieces' rows of a divided value, or None if it has none. `inputs` are what the form reads."""
        position = form[0]
        rows = self._rows
        node = rows.nodes[position]
        layout = rows.layouts[position]
        if not self.spans(layout, pieces):
            return None
        is_whole = [extent == Extent.ALL for _, extent in rows.reads(form)]
        if isinstance(node.op, ops.Rows):
            layouts = [rows.layout(source) for source in node.inputs]
            each_input = zip(inputs, is_whole, layouts, strict=True)
            parts = [self._rows_of(value, own, pieces) if whole else value for value, whole, own in each_input]
            return self._window(parts, self.spans(sum(layouts, ()), pieces), node.op)
        each = zip(inputs, is_whole, rows.by_row(position), strict=True)
        parts = [self._rows_of(value, layout, pieces) if whole and by_row else value for value, whole, by_row in each]
        return self.builder.apply(node.op, *filter(None, parts), weights=node.weights)

    def _rows_of(self, whole: Value | None, layout: RowLayout, pieces: Container[int]) -> Value | None:
        spans = tuple(self.spans(layout, pieces))
        if whole is None or not spans:
            return None
        if (whole.position, spans) not in self._cut:
            b = self.builder
            self._cut[whole.position, spans] = b.stack(*(b.rows(whole, start, stop - start) for start, stop in spans))
        return self._cut[whole.position, spans]

    def _window(self, parts: Sequence[Value | None], spans: Sequence[tuple[int, int]], op: ops.Rows) -> Value:
        def before(row: int) -> int:
            return sum(max(0, min(stop, row) - start) for start, stop in spans)

        start = before(op.start)
        return self.builder.rows(self.builder.stack(*filter(None, parts)), start, before(op.start + op.count) - start)
