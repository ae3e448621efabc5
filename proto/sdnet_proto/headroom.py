"""Keeps f16 from overflowing: values that a network has marked are held scaled down until a norm undoes the scale."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from sdnet_proto import ops
from sdnet_proto.graph import Graph, Node
from sdnet_proto.program import Program, ProgramWriter
from sdnet_proto.transformer_ops import AdaNorm, GatedAdd, Headroom

# A stretch multiplies the factors of a graph's marks. After each overflow, the engine tries the next one.
STRETCHES = (1, 8, 64, 512)


def is_marked(graph: Graph) -> bool:
    """Whether the network has marked any value as too large for f16."""
    return any(isinstance(node.op, Headroom) for node in graph.nodes)


def with_headroom(program: Program, stretch: int) -> Program:
    """A program with the same result, whose marked values are scaled down.

    A `stretch` of 0 scales nothing, and is for the types that have enough range.
    """
    return _scaled(program, stretch)[0]


def headroom_of(graph: Graph) -> list[float]:
    """For each node, how many times too large for f16 the marks say that it may be."""
    if not is_marked(graph):
        return [1.0] * len(graph.nodes)
    return [max(1 / scale, 1.0) for scale in _scaled(Program(graph.nodes, {}), STRETCHES[0])[1]]


def _scaled(program: Program, stretch: int) -> tuple[Program, list[float]]:
    """The rewritten program, and for each old node the factor between its stored value and its true one."""
    writer = ProgramWriter()
    held: list[tuple[int, float]] = []  # for each old node: its new position, and its scale

    @cache
    def at_scale(source: int, wanted: float) -> int:
        position, scale = held[source]
        module = writer.nodes[position].module
        return position if scale == wanted else writer.apply(ops.Affine(wanted / scale), [position], module)

    def rewritten(node: Node) -> tuple[int, float]:
        scales = [held[source][1] for source in node.inputs]
        wanted = [1.0] * len(scales)  # the scale at which it reads each input
        result = 1.0
        match node.op:
            case Headroom(factor):
                scale = min(scales[0], 1 / (factor * stretch)) if stretch else scales[0]
                return at_scale(node.inputs[0], scale), scale
            case ops.Affine(factor, 0.0) if stretch and 2**-8 <= factor <= 2**8:
                return held[node.inputs[0]][0], scales[0] / factor
            case AdaNorm(epsilon) | ops.LayerNorm(epsilon) if 0 < epsilon * scales[0] ** 2 < 1:
                wanted[0] = scales[0]
                node = replace(node, op=replace(node.op, epsilon=epsilon * scales[0] ** 2))
            case ops.Conv2d() if scales[0] != 1:
                wanted[0] = result = scales[0]
                node = replace(node, weights=(node.weights[0], *(bias.scale(result) for bias in node.weights[1:])))
            case ops.Add() | ops.Concat() | ops.Rows() | ops.Slice() | ops.Rearrange() | ops.Repeat():
                result = min(scales)
                wanted = [result] * len(scales)
            case ops.Scale():
                wanted[0] = result = scales[0]
            case GatedAdd():  # the gate takes up the difference, since it is small
                result = min(scales[:2])
                wanted = [result, scales[1], result / scales[1]]
        return writer.add(replace(node, inputs=tuple(map(at_scale, node.inputs, wanted)))), result

    results = program.results
    restored = {}
    for position, node in enumerate(program.nodes):
        held.append(rewritten(node))
        if position in results:  # A result is restored at once, because a peer may be waiting for it.
            restored[position] = at_scale(position, 1.0)
    return Program(writer.nodes, program.outputs_at(restored)), [scale for _, scale in held]
