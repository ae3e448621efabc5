import contextlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet_proto import ops, weights
from sdnet_proto.encoding import decode_graph, encode_graph
from sdnet_proto.errors import GraphError
from sdnet_proto.graph import Builder
from sdnet_proto.reports import LoadOptions
from sdnet_proto.state import Recall, Store
from sdnet_proto.transformer_ops import Receive, Send
from sdnet_proto.wire import messages

OPTIONS = LoadOptions("f16", {"": "auto", "vae": "off"}, {"clip": "on"})


def every_operation():
    square = weights.stored("ab" * 32, "bf16", (8, 8), weights.FileSpan(Path("/private/model.safetensors"), 0, 128))
    small, vector = weights.random((2, 2), 5, 0.1), weights.from_array(np.ones(8))
    merged = square + (square.transpose() @ small.kron(small).kron(small)).scale(0.5)
    merged = weights.concat([merged.rows(0, 4), (merged * merged.inverse_norm(0)).rows(4, 8)])
    b = Builder("unet")
    x = b.linear(b.input("x", (1, 4, 4, 8)), merged, vector, ops.Rounding("coarse", "short"))
    x = b.layer_norm(b.group_norm(x, vector, vector, 2, 1e-6), vector, vector)
    x = b.rows(b.stack(x, b.headroom(b.swiglu(x, x), 4)), 2, 4)
    x = b.rotary(b.apply(ops.Rearrange((1, 1), 4, 8, (1, 1, 8, 4), (0, 0, 1, 8)), x), x, vector, 1e-6, halves=True)
    x = b.gated_add(b.ada_norm(x, 1e-6, gate := b.input("gate", (1, 1, 1, 8)), gain=vector), x, gate)
    x = b.attention(x, x, x, 2, visible=b.input("visible", (1, 1, 1, 2)))
    x = b.linear(x, weights.random((8, 8), 1, 0.1, "i8").rotate(small))
    b.module = "controlnet"
    x = b.activation(b.attention(x, x, x, 2, causal=True), "silu")
    x = b.scale(b.shift(x, b.input("t", (2, 1, 1, 8), "job")), b.input("s", (1, 1, 1, 1), "late"))
    b.apply(Store("keys", 0, 1, 2), x)
    return b.finish(
        recalled=b.apply(Recall("keys", tuple(x.shape._replace(h=2)), section=1)),
        y=b.upsample(b.slice(b.affine(b.geglu(b.concat(x, x + x)), 2, 1), 1, 3)),
        hidden=x,
        picture=b.apply(ops.Pixels(), x),
        sent=b.apply(Send(), b.apply(Receive("peer", (1, 2, 1, 8)))),
    )


GRAPH = every_operation()
DATA = encode_graph(GRAPH, OPTIONS)


def test_every_operation_and_kind_of_weight_survives():
    graph, options = decode_graph(DATA)
    assert {type(node.op) for node in graph.nodes} == set(ops.WIRE_OPS.values())
    assert (graph.key, graph.nodes, options) == (GRAPH.key, GRAPH.nodes, OPTIONS)
    assert encode_graph(graph, options) == DATA


def test_no_path_travels():
    assert b"private" not in DATA
    assert all(weight.location is None for weight in decode_graph(DATA)[0].stored.values())


def stored_weight(message):
    return next(weight for weight in message.weights if weight.kind == "stored")


def set_dims(message, *dims):
    message.ops[0].arguments[1].wholes.values[:] = dims


def add_huge_input(message):
    arguments = [{"text": "huge"}, {"wholes": {"values": [1, 32768, 32768, 4]}}, {"text": "step"}, {"whole": 0}]
    message.ops.add(name="Input", arguments=arguments)
    message.nodes.add(op=len(message.ops) - 1)


def add_deep_formula(message):
    for _ in range(200):
        message.weights.add(kind="scale", shape=message.weights[-1].shape, operands=[len(message.weights) - 1])


BREAKAGES = {
    "not an operation": lambda m: setattr(m.ops[1], "name", "FusedConv"),
    "takes the arguments": lambda m: setattr(m.ops[1].arguments[0], "text", "1"),
    "half_sums='some'": lambda m: setattr(m.ops[1].arguments[3], "text", "some"),
    "eight_bit='yes'": lambda m: setattr(m.ops[1].arguments[2], "text", "yes"),
    "cannot take inputs": lambda m: set_dims(m, 1, -4, 4, 8),
    "4 numbers": lambda m: set_dims(m, 1, 4, 4, 8, 1),
    "does not come before": lambda m: m.nodes[1].inputs.__setitem__(0, 1),
    "some of its nodes": lambda m: m.outputs.__setitem__("y", 999),
    "cannot be made": lambda m: setattr(stored_weight(m), "digest", b"../../key"),
    "cannot have the shape": lambda m: stored_weight(m).shape.__setitem__(0, 1 << 31),
    "two sizes": lambda m: m.weights.add(kind="stored", shape=[3], dtype="f32", digest=stored_weight(m).digest),
    "only a stored weight": lambda m: setattr(m.weights[1], "dtype", "f32"),
    "formula is too long": add_deep_formula,
    "inputs take 16": add_huge_input,
    "not a type": lambda m: setattr(m, "dtype", "f64"),
    "on, off or auto": lambda m: m.conv_direct.__setitem__("vae", "maybe"),
    "printable": lambda m: setattr(m.nodes[0], "module", "\x1b[2J"),
    "50000 nodes": lambda m: m.nodes.extend([messages.Node()] * 50_000),
}


@pytest.mark.parametrize("complaint", BREAKAGES)
def test_a_broken_graph_is_refused_with_the_cause(complaint):
    message = messages.Definition.FromString(DATA)
    BREAKAGES[complaint](message)
    with pytest.raises(GraphError, match=complaint):
        decode_graph(message.SerializeToString())


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(DATA) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_give_a_sound_graph_or_a_graph_error(changes):
    data = bytearray(DATA)
    for position, value in changes:
        data[position] = value
    with contextlib.suppress(GraphError):
        graph, options = decode_graph(bytes(data))
        assert decode_graph(encode_graph(graph, options))[0].nodes == graph.nodes
