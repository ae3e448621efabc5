"""Encodes and decodes graphs. Decoding checks everything, because shapes drive unchecked indexing in the kernels."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from sdnet_proto import ops
from sdnet_proto.errors import GraphError
from sdnet_proto.graph import MAX_INPUTS, MAX_NODES, Graph, Node
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import GIB, KIB, format_size
from sdnet_proto.weights import DTYPES, KINDS, MAX_TERMS, Weight
from sdnet_proto.wire import MAX_MESSAGE_BYTES, MAX_NAME, Message, messages

MAX_DEFINITION_BYTES = MAX_MESSAGE_BYTES - 4 * KIB
MAX_WEIGHTS = 200_000
MAX_TENSORS = 256  # inputs, and outputs
MAX_TENSOR_BYTES = 2 * GIB  # all the inputs together, and all the outputs
MAX_TRADED = 4096  # sent or received during a run. They pass one by one, so each may have MAX_TENSOR_BYTES
# Checking a formula walks all of it, so a small message could otherwise cost minutes.
MAX_TOTAL_TERMS = 5_000_000

_SLOTS = {"int": "whole", "float": "real", "bool": "flag", "str": "text", "tuple[int, ...]": "wholes"}
_Item = TypeVar("_Item")


def handle_of(definition: bytes) -> bytes:
    return hashlib.sha256(definition).digest()


def encode_graph(graph: Graph, options: LoadOptions) -> bytes:
    """Gives the same bytes for the same graph. The locations of the weights are left out."""
    message = messages.Definition(
        outputs=graph.outputs,
        dtype=options.dtype,
        conv_direct=options.conv_direct,
        flash_attention=options.flash_attention,
    )
    weight_positions: dict[str, int] = {}
    op_positions: dict[ops.Op, int] = {}

    def place(weight: Weight) -> int:
        if weight.key not in weight_positions:
            operands = [place(operand) for operand in weight.operands]
            weight_positions[weight.key] = len(message.weights)
            message.weights.add(
                kind=weight.kind,
                shape=weight.shape,
                operands=operands,
                digest=bytes.fromhex(weight.digest),
                dtype=weight.dtype,
                index=weight.index,
                factor=weight.factor,
            )
        return weight_positions[weight.key]

    for node in graph.nodes:
        if node.op not in op_positions:
            op_positions[node.op] = len(message.ops)
            message.ops.append(_encode_op(node.op))
        weights = [place(weight) for weight in node.weights]
        message.nodes.add(op=op_positions[node.op], inputs=node.inputs, weights=weights, module=node.module)
    data = message.SerializeToString(deterministic=True)
    if len(data) > MAX_DEFINITION_BYTES:
        limit = format_size(MAX_DEFINITION_BYTES)
        raise GraphError(
            f"the graph takes {format_size(len(data))} and the limit is {limit}",
            field="lora",
            remedy="use fewer LoRAs at once",
        )
    return data


def _slots(kind: type[ops.Op]) -> list[str]:
    return [_SLOTS[str(field.type)] for field in dataclasses.fields(kind)]


def _encode_op(op: ops.Op) -> Message:
    message = messages.Op(name=type(op).__name__)
    for slot, value in zip(_slots(type(op)), op.arguments().values(), strict=True):
        message.arguments.add(**{slot: messages.Wholes(values=value) if slot == "wholes" else value})
    return message


def decode_graph(data: bytes) -> tuple[Graph, LoadOptions]:
    """Raises GraphError, and nothing else, for anything that breaks a rule or a limit."""
    try:
        message = messages.Definition.FromString(data)
    except DecodeError:
        raise GraphError("the graph is not a well-formed message") from None
    _at_most(message.nodes, MAX_NODES, "nodes")
    _at_most(message.ops, MAX_NODES, "operations")
    _at_most(message.outputs, MAX_TENSORS + MAX_TRADED, "outputs")
    weights = _decode_weights(message.weights)
    operations = [_decode_op(op) for op in message.ops]
    nodes: list[Node] = []
    for node in message.nodes:
        _at_most(node.inputs, MAX_INPUTS, "inputs to a node")
        _at_most(node.weights, 8, "weights in a node")
        [op] = _pick(operations, [node.op])
        own = _pick(weights, node.weights)
        shape = op.shape([source.shape for source in _pick(nodes, node.inputs)], [weight.shape for weight in own])
        nodes.append(Node(op, tuple(node.inputs), own, shape, _name(node.module)))
    graph = Graph(tuple(nodes), {_name(name): position for name, position in sorted(message.outputs.items())})
    _check_tensors(graph)
    return graph, _decode_options(message)


def _decode_weights(entries: Sequence[Message]) -> list[Weight]:
    _at_most(entries, MAX_WEIGHTS, "weights")
    weights: list[Weight] = []
    sizes: dict[str, int] = {}
    terms = 0
    for entry in entries:
        _at_most(entry.shape, 4, "axes in a weight")
        _at_most(entry.operands, MAX_TERMS, "operands in a weight")
        if entry.kind != "stored" and (entry.digest or (entry.dtype and entry.kind != "random")):
            raise GraphError("only a stored weight has a hash and a type")
        if entry.kind not in KINDS or (entry.dtype and entry.dtype not in DTYPES):
            unknown = f"{entry.kind} {entry.dtype}".strip()[:MAX_NAME]
            raise GraphError(f"{unknown!r} is not a kind of weight that this worker knows")
        kind = _name(entry.kind)
        operands = _pick(weights, entry.operands)
        weight = Weight(kind, tuple(entry.shape), operands, entry.digest.hex(), entry.dtype, entry.index, entry.factor)
        if kind == "stored" and sizes.setdefault(weight.digest, weight.stored_bytes) != weight.stored_bytes:
            raise GraphError(f"the weight {weight.digest[:12]} is given two sizes")
        terms += sum(1 + len(term.operands) for term in weight.walk())
        if terms > MAX_TOTAL_TERMS:
            raise GraphError("the weights' formulas are too long", field="lora", remedy="use fewer LoRAs at once")
        weights.append(weight)
    return weights


def _decode_op(message: Message) -> ops.Op:
    kind = ops.WIRE_OPS.get(message.name)
    if kind is None:
        raise GraphError(f"{message.name[:MAX_NAME]!r} is not an operation that this worker knows")
    slots = _slots(kind)
    if [argument.WhichOneof("value") for argument in message.arguments] != slots:
        raise GraphError(f"{message.name} takes the arguments ({', '.join(slots)})")
    values: list[Any] = []
    for argument, slot in zip(message.arguments, slots, strict=True):
        value = getattr(argument, slot)
        if slot == "wholes":
            _at_most(value.values, 4, "numbers in an argument")
            value = tuple(value.values)
        values.append(_name(value) if slot == "text" else value)
    return kind(*values)


def _decode_options(message: Message) -> LoadOptions:
    if message.dtype not in ("auto", "f32", "f16", "bf16"):
        raise GraphError(f"{message.dtype[:MAX_NAME]!r} is not a type to compute in")
    return LoadOptions(message.dtype, _modes(message.conv_direct), _modes(message.flash_attention))


def _modes(modes: Mapping[str, str]) -> dict[str, str]:
    _at_most(modes, MAX_TENSORS, "kernel choices")
    if not set(modes.values()) <= {"on", "off", "auto"}:
        raise GraphError("a kernel choice must be on, off or auto")
    return {_name(module): mode for module, mode in sorted(modes.items())}


def _check_tensors(graph: Graph) -> None:
    inputs = {name: ops.Shape(*op.dims) for name, op in graph.inputs.items()}
    outputs = dict(graph.output_shapes)
    traded = [inputs.pop(name) for name in graph.received] + [outputs.pop(name) for name in graph.sent]
    _at_most(traded, MAX_TRADED, "values to send and receive")
    _check_size(inputs.values(), "inputs")
    _check_size(outputs.values(), "outputs")
    for shape in traded:
        _check_size([shape], "traded values")


def _check_size(shapes: Collection[ops.Shape], what: str) -> None:
    _at_most(shapes, MAX_TENSORS, what)
    total = 4 * sum(shape.size for shape in shapes)
    if total > MAX_TENSOR_BYTES:
        limit = format_size(MAX_TENSOR_BYTES)
        raise GraphError(f"the graph's {what} take {format_size(total)} and the limit is {limit}")


def _at_most(items: Any, limit: int, what: str) -> None:
    if len(items) > limit:
        raise GraphError(f"a graph may have {limit} {what}, not {len(items)}")


def _pick(items: Sequence[_Item], positions: Iterable[int]) -> tuple[_Item, ...]:
    try:
        return tuple(items[position] for position in positions)
    except IndexError:
        raise GraphError("the graph refers to an entry that does not come before the reference") from None


def _name(text: str) -> str:
    if len(text) > MAX_NAME or not text.isprintable():
        raise GraphError(f"a name in a graph must be at most {MAX_NAME} printable characters")
    return text
