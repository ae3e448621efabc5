"""Sequence parallel, or `--split tokens`: cuts a transformer's graph along its tokens, with the same result.

Each token is a row of a value. A worker computes the operations that work row by row for its own rows only. Where an
operation needs all rows, as attention does of its keys and values, the workers send each other theirs (an all-gather).
Every worker computes in full the nodes that run only once for a job.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sdnet.planning.splits import bounds
from sdnet.runs import Blueprint, graph_of
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Node, Value, per_step
from sdnet_proto.operation import Lowered
from sdnet_proto.program import OutputPart, Program
from sdnet_proto.transformer_ops import Headroom, Receive, Send

WORTH_CUTTING = 0.5  # A graph can be split by tokens if more than this share of a step's FLOPs is divided.


class RowRange(NamedTuple):
    """Some rows of a sequence of `length`, which is divided among the workers in proportion to their shares."""

    length: int
    start: int
    stop: int


RowLayout = tuple[RowRange, ...]  # It says where the rows of a value came from.
# A node's position, with True for the worker's own rows of its value, or False for all rows.
ValueForm = tuple[int, bool]


class ExchangeRound(NamedTuple):
    """The work from one exchange to the next, summed over all workers."""

    lead_flops: int  # the work before the first value can be sent
    flops: int
    elements: int  # how many are sent


def _owners(layout: RowLayout, shares: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each run of rows that one worker has, yield that worker and the run's start and stop within the value."""
    top = 0
    for length, start, stop in layout:
        for worker, (low, high) in enumerate(pairwise(bounds(length, shares))):
            count = min(high, stop) - max(low, start)
            if count > 0:
                yield worker, top, top + count
                top += count


def _window(layout: RowLayout, start: int, count: int) -> RowLayout:
    """Return the layout of `count` rows of a value, from the row `start`."""
    kept: list[RowRange] = []
    for each in layout:
        low = max(each.start, each.start + start)
        high = min(each.stop, each.start + start + count)
        start -= each.stop - each.start
        if low < high:
            kept.append(RowRange(each.length, low, high))
    return tuple(kept)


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


class TokenAnalysis:
    """Records which values of a graph are divided and which are exchanged, whatever the shares are.

    It is cached under a weak reference to the graph, so it must not refer to the graph itself.
    """

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._outputs = graph.outputs
        self._layouts: dict[int, RowLayout] = {}  # of the values that are divided
        self._row_inputs: dict[int, list[bool]] = {}
        changes = per_step(graph.nodes)
        for position, node in enumerate(graph.nodes):
            if changes[position]:
                self._divide(graph, position, node)

        forms = self._needed([(position, False) for position in graph.outputs.values()])
        self._exchanged = [position for position, own in forms if not own and self._is_exchanged(position)]
        self._order, levels = self._ordered(forms)
        self.rounds = [self._round(graph, list(own)) for _, own in groupby(self._order, levels.__getitem__)]
        needed = {position for position, _ in forms}
        step_flops = sum(graph.node_flops(graph.nodes[position]) for position in needed if changes[position])
        self.worth_cutting = sum(each.flops for each in self.rounds) > WORTH_CUTTING * step_flops

    def _divide(self, graph: Graph, position: int, node: Node) -> None:
        """Give the node a layout, if it reads divided rows or is the first arithmetic on a sequence."""
        if isinstance(node.op, ops.Rows):
            if any(source in self._layouts for source in node.inputs):
                stacked = sum(map(self._layout, node.inputs), ())
                self._layouts[position] = _window(stacked, node.op.start, node.op.count)
        elif reads := _by_rows(graph, node):
            divided = [i for i, by_row in zip(node.inputs, reads, strict=True) if by_row and i in self._layouts]
            if divided or (node.shape.w == 1 and graph.node_flops(node)):
                self._layouts[position] = self._layout(divided[0] if divided else position)
                self._row_inputs[position] = reads

    def _layout(self, position: int) -> RowLayout:
        rows = self._nodes[position].shape.h
        return self._layouts.get(position) or (RowRange(rows, 0, rows),)

    def _is_exchanged(self, position: int) -> bool:
        """Stacks and repeats are rebuilt from whole values, so that rows which every worker has do not travel."""
        node = self._nodes[position]
        stacks = isinstance(node.op, ops.Rows) and node.shape.h == sum(self._nodes[i].shape.h for i in node.inputs)
        return position in self._layouts and not stacks and not isinstance(node.op, ops.Repeat)

    def _reads(self, form: ValueForm) -> list[ValueForm]:
        position, own = form
        node = self._nodes[position]
        if not own:
            return [(position, True)] if self._is_exchanged(position) else [(i, False) for i in node.inputs]
        if isinstance(node.op, ops.Rows):
            return [(source, source in self._layouts) for source in node.inputs]
        return [
            (source, by_row and self._layouts.get(source) == self._layouts[position])
            for source, by_row in zip(node.inputs, self._row_inputs[position], strict=True)
        ]

    def _needed(self, wanted: Sequence[ValueForm]) -> list[ValueForm]:
        """Return the wanted values and all that they depend on, in an order in which they can be computed."""
        found, waiting = set(wanted), list(wanted)
        while waiting:
            new = set(self._reads(waiting.pop())) - found
            found |= new
            waiting += new
        return sorted(found, key=lambda form: (form[0], not form[1]))

    def _ordered(self, forms: Sequence[ValueForm]) -> tuple[list[ValueForm], dict[ValueForm, int]]:
        """Order the values so that sending overlaps computing, and count the exchanges that come before each.

        After each exchange comes the work for the next values to be sent. All other work follows, while those travel.
        """
        levels: dict[ValueForm, int] = {}
        for form in forms:
            exchanged = not form[1] and self._is_exchanged(form[0])
            levels[form] = max(map(levels.__getitem__, self._reads(form)), default=0) + exchanged
        urgency = {(position, True): index for index, position in enumerate(self._exchanged)}
        for form in reversed(forms):
            for read in self._reads(form) if form in urgency else ():
                if levels[read] == levels[form]:
                    urgency[read] = min(urgency[form], urgency.get(read, len(forms)))
        return sorted(forms, key=lambda form: (levels[form], urgency.get(form, len(forms)))), levels

    def _round(self, graph: Graph, forms: Sequence[ValueForm]) -> ExchangeRound:
        own = [position for position, is_own in forms if is_own]
        done = list(accumulate((graph.node_flops(self._nodes[position]) for position in own), initial=0))
        sent = [index for index, position in enumerate(own) if position in self._exchanged]
        elements = sum(self._nodes[own[index]].shape.size for index in sent)
        return ExchangeRound(done[sent[0] + 1] if sent else done[-1], done[-1], elements)

    def workers(self, shares: Sequence[int]) -> list[int]:
        """Return the workers that get any rows. The first always takes part, since it gives the outputs."""
        layouts = {self._layouts[position] for position in self._exchanged}
        return sorted({0, *(worker for layout in layouts for worker, _, _ in _owners(layout, shares))})

    def share(self, shares: Sequence[int], worker: int) -> Graph:
        """Build one worker's graph."""
        writer = _ShareWriter(self._nodes, shares, worker)
        b = writer.builder
        made: dict[ValueForm, Value | None] = {}  # A value is None if the worker has no rows of it.
        outputs = {}
        for form in self._order:
            position, own = form
            node = self._nodes[position]
            reads = self._reads(form)
            inputs = [made[read] for read in reads]
            b.module = node.module
            if not own and self._is_exchanged(position):
                made[form] = writer.gathered(position, self._layouts[position], inputs[0])
                continue
            if own and isinstance(node.op, ops.Rows):
                layouts = [self._layout(source) for source in node.inputs]
                parts = [writer.own_rows(*each) for each in zip(inputs, reads, layouts, strict=True)]
                made[form] = writer.window(parts, sum(layouts, ()), node.op)
            elif own and not writer.rows(self._layouts[position]):
                made[form] = None
            else:
                for index, by_row in enumerate(self._row_inputs[position] if own else ()):
                    if by_row:
                        inputs[index] = writer.own_rows(inputs[index], reads[index], self._layouts[position])
                made[form] = b.apply(node.op, *filter(None, inputs), weights=node.weights)
            if own and position in self._exchanged and (value := made[form]):
                outputs[_exchange_name(position, worker)] = b.apply(Send(), value)

        if worker == 0:
            for name, position in self._outputs.items():
                value = made[position, False]
                assert value
                outputs[name] = value
        return _pruned(b.finish(**outputs))


def _exchange_name(position: int, worker: int) -> str:
    return f"{position}/{worker}"


class _ShareWriter:
    """Adds the nodes that cut and gather rows. A worker's own rows of a value form one tensor, in their order."""

    def __init__(self, nodes: Sequence[Node], shares: Sequence[int], worker: int) -> None:
        self.builder = Builder("")
        self._nodes = nodes
        self._shares = shares
        self._worker = worker
        self._taken: dict[tuple[ValueForm, RowLayout], Value | None] = {}

    def rows(self, layout: RowLayout) -> list[tuple[int, int]]:
        return [(start, stop) for worker, start, stop in _owners(layout, self._shares) if worker == self._worker]

    def own_rows(self, value: Value | None, form: ValueForm, layout: RowLayout) -> Value | None:
        if form[1] or value is None:
            return value
        if (form, layout) not in self._taken:
            parts = [self.builder.rows(value, start, stop - start) for start, stop in self.rows(layout)]
            self._taken[form, layout] = self.builder.stack(*parts) if parts else None
        return self._taken[form, layout]

    def window(self, parts: Sequence[Value | None], layout: RowLayout, op: ops.Rows) -> Value | None:
        def before(row: int) -> int:
            return sum(max(0, min(stop, row) - start) for start, stop in self.rows(layout))

        start, stop = before(op.start), before(op.start + op.count)
        if start >= stop:
            return None
        return self.builder.rows(self.builder.stack(*filter(None, parts)), start, stop - start)

    def gathered(self, position: int, layout: RowLayout, own: Value | None) -> Value:
        """Return the whole value, from this worker's rows and those that it receives from the others."""
        b = self.builder
        shape = self._nodes[position].shape
        runs = list(_owners(layout, self._shares))
        pieces = {self._worker: own} if own else {}
        used: dict[int, int] = {}  # by worker, the rows of its piece that have been placed
        parts = []
        for worker, start, stop in runs:
            if worker not in pieces:
                rows = sum(high - low for owner, low, high in runs if owner == worker)
                pieces[worker] = b.apply(Receive(_exchange_name(position, worker), tuple(shape._replace(h=rows))))
            parts.append(b.rows(pieces[worker], used.get(worker, 0), stop - start))
            used[worker] = used.get(worker, 0) + stop - start
        return b.stack(*parts)


def _pruned(graph: Graph) -> Graph:
    """Remove the nodes that no output needs, so that only the first worker is sent what the results depend on."""
    program = Program(graph.nodes, {name: [OutputPart(position)] for name, position in graph.outputs.items()}).pruned()
    return Graph(tuple(program.nodes), {name: part.position for name, [part] in program.outputs.items()})


_tokens: WeakKeyDictionary[Graph, TokenAnalysis] = WeakKeyDictionary()


def tokens_of(graph: Graph) -> TokenAnalysis:
    if graph not in _tokens:
        _tokens[graph] = TokenAnalysis(graph)
    return _tokens[graph]


def token_share_graph(whole: Blueprint, shares: tuple[int, ...], worker: int) -> Graph:
    return tokens_of(graph_of(whole)).share(shares, worker)
