"""Rewrites that cut a program along its batch or along its weights, with the same result."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from sdnet_proto import ops
from sdnet_proto.fused import FusedConv
from sdnet_proto.graph import Node
from sdnet_proto.program import Feed, Part, Program, Writer
from sdnet_proto.weights import Weight, concat

CHANNEL_STEP = 64  # kernels are fastest on round numbers of channels


def items_in_turn(program: Program) -> Program:
    """Run the batch one item after another. What the items share runs once."""
    writer = Writer()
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
                op = replace(node.op, item=item) if isinstance(node.op, Feed) else node.op
                moved[position, item] = writer.add(replace(node, op=op, inputs=inputs, shape=node.shape._replace(n=1)))
    outputs = {
        name: [Part(find(part.position, item), item) for item in range(program.nodes[part.position].shape.n)]
        for name, [part] in program.outputs.items()
    }
    return Program(writer.nodes, outputs)


def split_weights(program: Program, max_elements: int) -> Program:
    """Compute a convolution whose weight is too large a range of output channels at a time."""
    writer = Writer()
    moved: list[int] = []
    for old in program.nodes:
        node = replace(old, inputs=tuple(moved[source] for source in old.inputs))
        if isinstance(node.op, FusedConv) and node.weights[0].size > max_elements and node.shape.c > 1:
            moved.append(_in_channel_ranges(writer, node, node.op, max_elements))
        else:
            moved.append(writer.add(node))
    return Program(writer.nodes, program.outputs_at(moved))


def _in_channel_ranges(writer: Writer, node: Node, op: FusedConv, max_elements: int) -> int:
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
