"""Keeps a quantised matrix quantised where its formula changes it.

x (W + U D)^T becomes x W^T + (x D^T) U^T, so a LoRA runs beside the matrix. A rotation moves onto x in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from sdnet_proto import ops
from sdnet_proto.graph import Node
from sdnet_proto.program import Program, ProgramWriter
from sdnet_proto.quants import is_matrix
from sdnet_proto.weights import Weight


def summands(weight: Weight) -> list[Weight] | None:
    """The matrices that add up to the weight: quantised ones, and products of small factors.

    The result is None if the weight cannot be written so, and has to be computed.
    """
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
    """The term with its rows rescaled. For a product, that rescales its first factor."""
    if term.kind in ("matmul", "rotate"):
        return replace(term, operands=(rescaled(term.operands[0]), term.operands[1]))
    return rescaled(term)


def factored(program: Program) -> Program:
    """The same program, with each changed quantised matrix replaced by the products of its summands."""
    if not any(map(_terms_of, program.nodes)):
        return program
    products = _ProductWriter()
    moved: list[int] = []
    for old in program.nodes:
        node = replace(old, inputs=tuple(moved[source] for source in old.inputs))
        terms = _terms_of(node)
        moved.append(products.sum_of(node, terms) if terms else products.writer.add(node))
    return Program(products.writer.nodes, program.outputs_at(moved))


def _terms_of(node: Node) -> list[Weight] | None:
    is_linear = isinstance(node.op, ops.Conv2d) and node.op.stride == 1 and not any(node.op.padding)
    return summands(node.weights[0]) if is_linear and not node.weights[0].quant else None


class _ProductWriter:
    def __init__(self) -> None:
        self.writer = ProgramWriter()
        # Equal nodes are written once, so query, key and value share a rotation and the first half of a LoRA.
        self._made: dict[tuple[object, ...], int] = {}

    def sum_of(self, node: Node, terms: list[Weight]) -> int:
        """Writes the nodes that replace the linear layer `node`, and returns the position of the last."""
        first, *others = sorted(terms, key=_is_quantised, reverse=True)
        parts = [self._times(node, first, *node.weights[1:])]
        parts += [self._times(node, term) for term in others]
        return reduce(lambda a, b: self.writer.apply(ops.Add(), [a, b], node.module), parts)

    def _times(self, node: Node, term: Weight, *bias: Weight) -> int:
        """Writes the product of the node's input and one summand of its matrix."""
        assert isinstance(node.op, ops.Conv2d)
        [x] = node.inputs
        own = node.op.rounding

        def apply(op: ops.Op, source: int, *weights: Weight) -> int:
            key = op, source, weights, node.module
            if key not in self._made:
                self._made[key] = self.writer.apply(op, [source], node.module, weights)
            return self._made[key]

        def linear(source: int, matrix: Weight, *bias: Weight, rounding: ops.Rounding = ops.DEFAULT_ROUNDING) -> int:
            op = ops.Conv2d(eight_bit=rounding.eight_bit, half_sums=rounding.half_sums)
            return apply(op, source, matrix.reshape(*matrix.shape[:2], 1, 1), *bias)

        def regrouped(source: int, channels: int, swapped: int = 1) -> int:
            """The same values with `channels` at each position, after transposing each group of `swapped` positions."""
            _, _, columns, old = self.writer.nodes[source].shape
            dims = (1, columns // swapped, old, swapped)
            strides = (0, swapped * old, 1, old)
            if swapped == 1:
                dims, strides = (1, 1, 1, columns * old), (0, 0, 0, 1)
            return apply(ops.Rearrange((1, 1), columns * old // channels, channels, dims, strides), source)

        match term.kind, term.operands:
            case _ if term.quant:
                return linear(x, term, *bias, rounding=own)
            case "rotate", [matrix, rotation]:
                rotated = linear(regrouped(x, rotation.shape[0]), rotation)
                return linear(regrouped(rotated, term.shape[1]), matrix, *bias, rounding=own)
            case "matmul", [up, down]:
                # A LoRA is little work, so it is summed in f32 wherever its layer limits half-precision sums.
                rounding = ops.Rounding(half_sums="long" if own.half_sums == "long" else "none")
                return linear(linear(x, down, rounding=rounding), up, rounding=rounding)
            case "rows", [whole]:
                return apply(ops.Slice(term.index, term.shape[0]), self._times(node, whole))
        # In a Kronecker product, one factor acts within groups of channels and the other across them.
        outer, inner = term.operands
        within = linear(regrouped(x, inner.shape[1]), inner)
        across = linear(regrouped(within, outer.shape[1], outer.shape[1]), outer)
        return regrouped(across, term.shape[0], inner.shape[0])
