"""Rewrites that cut a program into smaller pieces with the same result: along its batch, its weights or its rows."""

from __future__ import annotations

from bisect import bisect
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from sdnet_proto import ops
from sdnet_proto.errors import DoesNotFit, GraphError
from sdnet_proto.fused import FusedAttention, FusedConv, FusedGroupNorm, MergeMoments, Moments
from sdnet_proto.graph import Node, module_title
from sdnet_proto.operation import Op, Shape, Span
from sdnet_proto.ops import Rows
from sdnet_proto.program import Feed, OutputPart, Program, ProgramWriter
from sdnet_proto.state import SlotWrite
from sdnet_proto.weights import Weight, concat

CHANNEL_STEP = 64  # kernels are fastest on round numbers of channels


def items_in_turn(program: Program) -> Program:
    """Runs the batch one item after another. The work that the items share runs once."""
    writer = ProgramWriter()
    moved: dict[tuple[int, int], int] = {}

    def find(position: int, item: int) -> int:
        return moved[position, item if program.nodes[position].shape.n > 1 else 0]

    for item in range(max(node.shape.n for node in program.nodes)):
        for position, node in enumerate(program.nodes):
            if item >= node.shape.n:
                continue
            inputs = tuple(find(source, item) for source in node.inputs)
            if isinstance(node.op, ops.Repeat):
                moved[position, item] = inputs[0]
            else:
                op = replace(node.op, item=item) if isinstance(node.op, Feed | SlotWrite) else node.op
                moved[position, item] = writer.add(replace(node, op=op, inputs=inputs, shape=node.shape._replace(n=1)))
    outputs = {
        name: [OutputPart(find(part.position, item), item) for item in range(program.nodes[part.position].shape.n)]
        for name, [part] in program.outputs.items()
    }
    return Program(writer.nodes, outputs)


def split_weights(program: Program, max_elements: int) -> Program:
    """Computes each convolution whose weight is too large in several ranges of output channels."""
    writer = ProgramWriter()
    moved: list[int] = []
    for old in program.nodes:
        node = replace(old, inputs=tuple(moved[source] for source in old.inputs))
        if isinstance(node.op, FusedConv) and node.weights[0].size > max_elements and node.shape.c > 1:
            moved.append(_in_channel_ranges(writer, node, node.op, max_elements))
        else:
            moved.append(writer.add(node))
    return Program(writer.nodes, program.outputs_at(moved))


def _in_channel_ranges(writer: ProgramWriter, node: Node, op: FusedConv, max_elements: int) -> int:
    channels = node.shape.c
    most = max(1, max_elements // (node.weights[0].size // channels))
    step = CHANNEL_STEP if most >= CHANNEL_STEP else 1
    count = -(-channels // (most - most % step))
    width = -(-channels // (count * step)) * step

    def rows(weight: Weight, start: int, stop: int) -> Weight:
        if op.activation == "geglu":
            return concat([weight.rows(start, stop), weight.rows(channels + start, channels + stop)])
        return weight.rows(start, stop)

    parts = []
    for start in range(0, channels, width):
        shift_start = None if op.shift_start is None else op.shift_start + start
        parts.append(
            writer.apply(
                replace(op, shift_start=shift_start, residual=False),
                node.inputs[:-1] if op.residual else node.inputs,
                node.module,
                [rows(weight, start, min(start + width, channels)) for weight in node.weights],
            )
        )
    whole = reduce(lambda a, b: writer.apply(ops.Concat(), [a, b], node.module), parts)
    return writer.apply(ops.Add(), [whole, node.inputs[-1]], node.module) if op.residual else whole


class Band(NamedTuple):
    """The node that holds the rows from `start` to `stop` of a value."""

    position: int
    start: int
    stop: int


def in_bands(program: Program, limit: int, item_bytes: int, wanted: int | None = None) -> Program:
    """Computes large values in bands of rows, so that none exceeds `limit` bytes.

    None exceeds `wanted` either, if its operation can be cut that finely.
    """
    wanted = min(wanted or limit, limit)
    if all(node.shape.size * item_bytes <= wanted for node in program.nodes):
        return program
    band_writer = _BandWriter(program, limit, item_bytes, wanted)
    outputs = {
        name: [
            part._replace(position=band.position, row=band.start)
            for part in parts
            for band in band_writer.bands[part.position]
        ]
        for name, parts in program.outputs.items()
    }
    return Program(band_writer.writer.nodes, outputs)


def _band_of(node: Node, shapes: list[Shape], start: int, stop: int) -> tuple[Op, list[Span]]:
    return node.op.band(shapes, [weight.shape for weight in node.weights], (start, stop))


def _check_band(node: Node, shapes: list[Shape], op: Op, spans: list[Span], rows: int) -> None:
    """Kernels do not check their indices, so an operation that declares the wrong rows is stopped here."""
    inside = all(0 <= first < last <= shape.h for shape, (first, last) in zip(shapes, spans, strict=True))
    parts = [shape._replace(h=last - first) for shape, (first, last) in zip(shapes, spans, strict=True)]
    if shapes and not (inside and op.rule(parts, [w.shape for w in node.weights]) == node.shape._replace(h=rows)):
        raise GraphError(f"{node.op} declares the rows {spans} of its inputs, which do not give {rows} of its own")


class _BandWriter:
    def __init__(self, program: Program, limit: int, item_bytes: int, wanted: int) -> None:
        self._old = program.nodes
        self._limit = limit
        self._item_bytes = item_bytes
        self._wanted = wanted
        self.writer = ProgramWriter()
        self.bands: list[list[Band]] = []
        for node in program.nodes:
            self.bands.append(self._rewrite(node))

    def _rewrite(self, node: Node) -> list[Band]:
        if isinstance(node.op, SlotWrite):  # a slot is one buffer
            if (needed := node.shape.size * self._item_bytes) > self._limit:
                raise DoesNotFit(f"one buffer of the {module_title(node.module)}, for its state,", needed, self._limit)
            inputs = tuple(band.position for band in self.bands[node.inputs[0]])
            return [Band(self.writer.add(replace(node, inputs=inputs)), 0, node.shape.h)]
        if isinstance(node.op, Rows):
            return self._stacked(node, node.op)
        shapes = [self._old[source].shape for source in node.inputs]
        cuts = self._cuts(node, shapes)
        moments = []
        if isinstance(node.op, FusedGroupNorm) and len(cuts) > 2:
            moments.append(self._moments(node, node.op.groups))
        gathered: dict[tuple[int, Span], int] = {}  # every band of queries reads the same keys
        bands = []
        for start, stop in pairwise(cuts):
            op, spans = _band_of(node, shapes, start, stop)
            if len(cuts) > 2:
                _check_band(node, shapes, op, spans, stop - start)
            reads = list(zip(node.inputs, spans, strict=True))
            for read in reads:
                if read not in gathered:
                    gathered[read] = self._gather(*read, node.module)
            inputs = (*(gathered[read] for read in reads), *moments)
            band = replace(node, op=op, inputs=inputs, shape=node.shape._replace(h=stop - start))
            bands.append(Band(self.writer.add(band), start, stop))
        return bands

    def _stacked(self, node: Node, op: Rows) -> list[Band]:
        """The bands of a `Rows` node. It keeps the bands of its inputs, so only the ends of its range are copied."""
        bands = []
        top = -op.start
        for source in node.inputs:
            for band in self.bands[source]:
                start, stop = max(band.start, -top), min(band.stop, op.count - top)
                if start < stop:
                    bands.append(Band(self._gather(source, (start, stop), node.module), top + start, top + stop))
            top += self._old[source].shape.h
        return bands

    def _largest(self, node: Node, shapes: list[Shape], cuts: list[int], keys: bool = False) -> int:
        """The bytes of the largest tensor in any band. Attention's keys cannot be cut, and count only with `keys`."""
        largest = 0
        for start, stop in pairwise(cuts):
            spans = [(start, stop), *_band_of(node, shapes, start, stop)[1]]
            sizes = [s.size // s.h * (b - a) for s, (a, b) in zip([node.shape, *shapes], spans, strict=True)]
            largest = max(largest, *(sizes[:2] if isinstance(node.op, FusedAttention) and not keys else sizes))
        return largest * self._item_bytes

    def _cuts(self, node: Node, shapes: list[Shape]) -> list[int]:
        """The rows at which the node's bands begin, and then its height."""
        height = node.shape.h
        cuts = [0, height]
        if (whole := self._largest(node, shapes, cuts)) > self._wanted:
            # Cutting where an input is cut saves copying its rows.
            inherited = [[0, *(band.stop for band in self.bands[source])] for source in node.inputs]
            suitable = (c for c in inherited if c[-1] == height and all(node.op.can_start(row) for row in c[1:-1]))
            cuts = next((c for c in suitable if self._largest(node, shapes, c) <= self._wanted), cuts)
            # Otherwise bands start at half the allowed size, which leaves later operations room to inherit them.
            rows = max(1, height * self._wanted // (2 * whole))
            while rows and self._largest(node, shapes, cuts) > self._wanted:
                starts = {row if node.op.can_start(row) else row + 1 for row in range(rows, height, rows)}
                cuts = [0, *sorted(row for row in starts if row < height and node.op.can_start(row)), height]
                rows //= 2
        if (needed := self._largest(node, shapes, cuts, keys=True)) > self._limit:
            part = "the keys of its attention" if isinstance(node.op, FusedAttention) else "its thinnest band"
            raise DoesNotFit(f"one buffer of the {module_title(node.module)}, for {part},", needed, self._limit)
        return cuts

    def _gather(self, source: int, span: Span, module: str) -> int:
        """The position of a node that holds just these rows of a value."""
        start, stop = span
        bands = self.bands[source]
        bands = bands[bisect(bands, start, key=attrgetter("stop")) : bisect(bands, stop - 1, key=attrgetter("start"))]
        if len(bands) == 1 and (bands[0].start, bands[0].stop) == span:
            return bands[0].position
        return self.writer.apply(Rows(start - bands[0].start, stop - start), [band.position for band in bands], module)

    def _moments(self, node: Node, groups: int) -> int:
        """The position of a node that holds the group statistics of the whole of the node's input."""
        first, *others = self.bands[node.inputs[0]]
        total = self.writer.apply(Moments(groups), [first.position], node.module)
        for band in others:
            part = self.writer.apply(Moments(groups), [band.position], node.module)
            total = self.writer.apply(MergeMoments((band.stop - band.start) / band.stop), [total, part], node.module)
        return total
