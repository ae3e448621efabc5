"""Cuts a transformer's graph along its tokens, with the same result.

Whatever works row by row is computed for a worker's own rows. Where an operation needs all rows of such a value, as
attention does of its keys, the workers send each other theirs. What runs once a job, each computes in full.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sdnet.planning.splits import bounds
from sdnet.runs import Blueprint, graph_of
from sdnet_proto import ops
from sdnet_proto.exchange_ops import Receive, Send
from sdnet_proto.graph import Builder, Graph, Node, Value, per_step
from sdnet_proto.operation import Lowered
from sdnet_proto.program import Part, Program
from sdnet_proto.transformer_ops import Headroom

WORTH_CUTTING = 0.5  # the share of a step's arithmetic that must be divided


class Stretch(NamedTuple):
    """Some rows of a sequence of `length`, which is divided among the workers in proportion to their shares."""

    length: int
    start: int
    stop: int


Layout = tuple[Stretch, ...]  # where the rows of a value came from
Form = tuple[int, bool]  # a node's position, and whether it is the worker's own rows or else all of them


class Round(NamedTuple):
    """The work from one exchange to the next, over all workers."""

    lead_flops: int  # until the first value is sent
    flops: int
    elements: int  # that are sent


def _owners(layout: Layout, shares: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each run of rows that one worker has: the worker, and the run's start and stop in the value."""
    top = 0
    for length, start, stop in layout:
        for worker, (low, high) in enumerate(pairwise(bounds(length, shares))):
            if (count := min(high, stop) - max(low, start)) > 0:
                yield worker, top, (top := top + count)


def _window(layout: Layout, start: int, count: int) -> Layout:
    kept: list[Stretch] = []
    for each in layout:
        low, high = max(each.start, each.start + start), min(each.stop, each.start + start + count)
        start -= each.stop - each.start
        if low < high:
            kept.append(Stretch(each.length, low, high))
    return tuple(kept)


def _by_rows(graph: Graph, node: Node) -> list[bool] | None:
    """For each input, whether a row of the result reads its same row, or else all. None if it does neither."""
    op, shapes = node.op, [graph.nodes[source].shape for source in node.inputs]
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
    banded, spans = op.band(shapes, [weight.shape for weight in node.weights], (1, 2))
    reads = [span == (1, 2) and shape.h == node.shape.h for span, shape in zip(spans, shapes, strict=True)]
    whole = [span == (0, shape.h) for span, shape in zip(spans, shapes, strict=True)]
    return reads if banded == op and any(reads) and all(map(bool.__or__, reads, whole)) else None


class Tokens:
    """What is divided and what is exchanged, for any shares. It must not keep the graph alive."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._outputs = graph.nodes, graph.outputs
        self._layouts: dict[int, Layout] = {}  # of the values that are divided
        self._row_inputs: dict[int, list[bool]] = {}
        changes = per_step(graph.nodes)
        for position, node in enumerate(graph.nodes):
            if changes[position]:
                self._divide(graph, position, node)

        forms = self._needed([(position, False) for position in graph.outputs.values()])
        self._exchanged = [position for position, own in forms if not own and self._is_exchanged(position)]
        self._order, levels = self._ordered(forms)
        self.rounds = [self._round(graph, list(own)) for _, own in groupby(self._order, levels.__getitem__)]
        step_flops = sum(graph.node_flops(graph.nodes[at]) for at in {at for at, _ in forms} if changes[at])
        self.worth_cutting = sum(each.flops for each in self.rounds) > WORTH_CUTTING * step_flops

    def _divide(self, graph: Graph, position: int, node: Node) -> None:
        if isinstance(node.op, ops.Rows):
            if any(source in self._layouts for source in node.inputs):
                stacked = sum(map(self._layout, node.inputs), ())
                self._layouts[position] = _window(stacked, node.op.start, node.op.count)
        elif reads := _by_rows(graph, node):
            divided = [i for i, by_row in zip(node.inputs, reads, strict=True) if by_row and i in self._layouts]
            if divided or (node.shape.w == 1 and graph.node_flops(node)):
                self._layouts[position] = self._layout(divided[0] if divided else position)
                self._row_inputs[position] = reads

    def _layout(self, position: int) -> Layout:
        rows = self._nodes[position].shape.h
        return self._layouts.get(position) or (Stretch(rows, 0, rows),)

    def _is_exchanged(self, position: int) -> bool:
        """Stacks and copies are made from whole values, so that what every worker has anyway does not travel."""
        node = self._nodes[position]
        stacks = isinstance(node.op, ops.Rows) and node.shape.h == sum(self._nodes[i].shape.h for i in node.inputs)
        return position in self._layouts and not stacks and not isinstance(node.op, ops.Repeat)

    def _reads(self, form: Form) -> list[Form]:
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

    def _needed(self, wanted: Sequence[Form]) -> list[Form]:
        """With all that they read, each after what it reads."""
        found, waiting = set(wanted), list(wanted)
        while waiting:
            new = set(self._reads(waiting.pop())) - found
            found |= new
            waiting += new
        return sorted(found, key=lambda form: (form[0], not form[1]))

    def _ordered(self, forms: Sequence[Form]) -> tuple[list[Form], dict[Form, int]]:
        """After each exchange comes what the next one sends, and then all that need not wait for it."""
        levels: dict[Form, int] = {}  # how many exchanges lie before it
        for form in forms:
            exchanged = not form[1] and self._is_exchanged(form[0])
            levels[form] = max(map(levels.__getitem__, self._reads(form)), default=0) + exchanged
        urgency = {(position, True): index for index, position in enumerate(self._exchanged)}
        for form in reversed(forms):
            for read in self._reads(form) if form in urgency else ():
                if levels[read] == levels[form]:
                    urgency[read] = min(urgency[form], urgency.get(read, len(forms)))
        return sorted(forms, key=lambda form: (levels[form], urgency.get(form, len(forms)))), levels

    def _round(self, graph: Graph, forms: Sequence[Form]) -> Round:
        own = [position for position, is_own in forms if is_own]
        done = list(accumulate((graph.node_flops(self._nodes[position]) for position in own), initial=0))
        sent = [index for index, position in enumerate(own) if position in self._exchanged]
        elements = sum(self._nodes[own[index]].shape.size for index in sent)
        return Round(done[sent[0] + 1] if sent else done[-1], done[-1], elements)

    def workers(self, shares: Sequence[int]) -> list[int]:
        """Those that get any rows. The first always takes part, since it gives the outputs."""
        layouts = {self._layouts[position] for position in self._exchanged}
        return sorted({0, *(worker for layout in layouts for worker, _, _ in _owners(layout, shares))})

    def share(self, shares: Sequence[int], worker: int) -> Graph:
        writer, outputs = _ShareWriter(self._nodes, shares, worker), {}
        b, made = writer.builder, dict[Form, Value | None]()  # None where the worker has no rows
        for form in self._order:
            (position, own), reads = form, self._reads(form)
            node, inputs = self._nodes[position], [made[read] for read in reads]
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

        for name, position in self._outputs.items() if worker == 0 else ():
            value = made[position, False]
            assert value
            outputs[name] = value
        return _pruned(b.finish(**outputs))


def _exchange_name(position: int, worker: int) -> str:
    return f"{position}/{worker}"


class _ShareWriter:
    """One worker's rows of a value are kept together, in their order."""

    def __init__(self, nodes: Sequence[Node], shares: Sequence[int], worker: int) -> None:
        self.builder = Builder("")
        self._nodes, self._shares, self._worker = nodes, shares, worker
        self._taken: dict[tuple[Form, Layout], Value | None] = {}

    def rows(self, layout: Layout) -> list[tuple[int, int]]:
        return [(start, stop) for worker, start, stop in _owners(layout, self._shares) if worker == self._worker]

    def own_rows(self, value: Value | None, form: Form, layout: Layout) -> Value | None:
        if form[1] or value is None:
            return value
        if (form, layout) not in self._taken:
            parts = [self.builder.rows(value, start, stop - start) for start, stop in self.rows(layout)]
            self._taken[form, layout] = self.builder.stack(*parts) if parts else None
        return self._taken[form, layout]

    def window(self, parts: Sequence[Value | None], layout: Layout, op: ops.Rows) -> Value | None:
        def before(row: int) -> int:
            return sum(max(0, min(stop, row) - start) for start, stop in self.rows(layout))

        start, stop, present = before(op.start), before(op.start + op.count), list(filter(None, parts))
        return self.builder.rows(self.builder.stack(*present), start, stop - start) if start < stop else None

    def gathered(self, position: int, layout: Layout, own: Value | None) -> Value:
        b, shape, runs = self.builder, self._nodes[position].shape, list(_owners(layout, self._shares))
        pieces, used, parts = {self._worker: own} if own else {}, dict[int, int](), []
        for worker, start, stop in runs:
            if worker not in pieces:
                rows = sum(high - low for owner, low, high in runs if owner == worker)
                pieces[worker] = b.apply(Receive(_exchange_name(position, worker), tuple(shape._replace(h=rows))))
            parts.append(b.rows(pieces[worker], used.get(worker, 0), stop - start))
            used[worker] = used.get(worker, 0) + stop - start
        return b.stack(*parts)


def _pruned(graph: Graph) -> Graph:
    """So that a worker is not sent what only the first one's outputs need."""
    program = Program(graph.nodes, {name: [Part(position)] for name, position in graph.outputs.items()}).pruned()
    return Graph(tuple(program.nodes), {name: part.position for name, [part] in program.outputs.items()})


_tokens: WeakKeyDictionary[Graph, Tokens] = WeakKeyDictionary()


def tokens_of(graph: Graph) -> Tokens:
    if graph not in _tokens:
        _tokens[graph] = Tokens(graph)
    return _tokens[graph]


def token_share(whole: Blueprint, shares: tuple[int, ...], worker: int) -> Graph:
    return tokens_of(graph_of(whole)).share(shares, worker)
