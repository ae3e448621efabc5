"""Keeps a quantised matrix quantised where its formula changes it.

x (W + U D)^T becomes x W^T + (x D^T) U^T, so a LoRA runs beside the matrix. A rotation moves onto x in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from sdnet_proto import ops
from sdnet_proto.graph import Node
from sdnet_proto.program import Program, Writer
from sdnet_proto.quants import is_matrix
from sdnet_proto.weights import Weight


def summands(weight: Weight) -> list[Weight] | None:
    """Matrices that add up to it: quantised ones, and products of small factors. None if it has to be computed."""
    if not (is_matrix(weight.shape) and _holds_quantised(weight)):
        return None
    found = _split(weight)
    return found if any(map(_is_quantised, found)) and all(_is_quantised(w) or _is_factored(w) for w in found) else None


def _holds_quantised(weight: Weight) -> bool:
    return any(term.quant for term in weight.walk())


def _is_quantised(weight: Weight) -> bool:
    return bool(weight.quant or (weight.kind == "rotate" and weight.operands[0].quant))


def _is_factored(weight: Weight) -> bool:
    whole = weight.operands[0] if weight.kind == "rows" else weight
    return weight.kind == "matmul" or (whole.kind == "kron" and len(whole.shape) == 2)


def _split(weight: Weight) -> list[Weight]:
    match weight.kind, weight.operands:
        case _ if weight.quant:
            return [weight]
        case "reshape", [a] if a.shape[:2] == weight.shape[:2]:
            return _split(a)
        case "add", [a, b] if a.shape == b.shape:
            return _split(a) + _split(b)
        case "scale", [a]:
            return [_by_rows(term, lambda rows: rows.scale(weight.factor)) for term in _split(a)]
        case "multiply", [a, b] if b.size == b.shape[0]:
            return [_by_rows(term, lambda rows: _flat(rows) * b.reshape(b.size, 1)) for term in _split(a)]
    return [weight]


def _flat(weight: Weight) -> Weight:
    return weight.reshape(*weight.shape[:2])


def _by_rows(term: Weight, rescaled: Callable[[Weight], Weight]) -> Weight:
    """A product's rows are those of its first factor."""
    if term.kind in ("matmul", "rotate"):
        return replace(term, operands=(rescaled(term.operands[0]), term.operands[1]))
    return rescaled(term)


def factored(program: Program) -> Program:
    if not any(map(_terms_of, program.nodes)):
        return program
    products, moved = _Products(), list[int]()
    for old in program.nodes:
        node = replace(old, inputs=tuple(moved[source] for source in old.inputs))
        terms = _terms_of(node)
        moved.append(products.sum_of(node, terms) if terms else products.writer.add(node))
    return Program(products.writer.nodes, program.outputs_at(moved))


def _terms_of(node: Node) -> list[Weight] | None:
    return summands(node.weights[0]) if node.op == ops.Conv2d() and not node.weights[0].quant else None


class _Products:
    def __init__(self) -> None:
        self.writer = Writer()
        self._made: dict[tuple[object, ...], int] = {}  # query, key and value share a rotation and a LoRA's first half

    def sum_of(self, node: Node, terms: list[Weight]) -> int:
        [x], bias = node.inputs, node.weights[1:]
        first, *others = sorted(terms, key=_is_quantised, reverse=True)
        parts = [self._times(x, first, node.module, *bias), *(self._times(x, term, node.module) for term in others)]
        return reduce(lambda a, b: self.writer.apply(ops.Add(), [a, b], node.module), parts)

    def _times(self, x: int, term: Weight, module: str, *bias: Weight) -> int:
        def apply(op: ops.Op, source: int, *weights: Weight) -> int:
            key = op, source, weights, module
            if key not in self._made:
                self._made[key] = self.writer.apply(op, [source], module, weights)
            return self._made[key]

        def linear(source: int, matrix: Weight, *bias: Weight) -> int:
            return apply(ops.Conv2d(), source, matrix.reshape(*matrix.shape[:2], 1, 1), *bias)

        def regrouped(source: int, channels: int, swapped: int = 1) -> int:
            """The same values, `channels` to a position. Each `swapped` positions first trade places with theirs."""
            _, _, columns, old = self.writer.nodes[source].shape
            dims, strides = (1, columns // swapped, old, swapped), (0, swapped * old, 1, old)
            if swapped == 1:
                dims, strides = (1, 1, 1, columns * old), (0, 0, 0, 1)
            return apply(ops.Rearrange((1, 1), columns * old // channels, channels, dims, strides), source)

        match term.kind, term.operands:
            case _ if term.quant:
                return linear(x, term, *bias)
            case "rotate", [matrix, rotation]:
                return linear(
                    regrouped(linear(regrouped(x, rotation.shape[0]), rotation), term.shape[1]), matrix, *bias
                )
            case "matmul", [up, down]:
                return linear(linear(x, down), up)
            case "rows", [whole]:
                return apply(ops.Slice(term.index, term.shape[0]), self._times(x, whole, module))
        outer, inner = term.operands  # a Kronecker product: one factor within groups of channels, and one across them
        within = linear(regrouped(x, inner.shape[1]), inner)
        across = linear(regrouped(within, outer.shape[1], outer.shape[1]), outer)
        return regrouped(across, term.shape[0], inner.shape[0])
