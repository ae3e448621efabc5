"""Fusion, splitting and bands never change a result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.families.sd.synthetic import synthetic_model
from sdnet.families.sd.unet import unet
from sdnet_kernels.engine.splitting import in_bands, items_in_turn, split_weights
from sdnet_proto import ops, weights
from sdnet_proto.errors import DoesNotFit, GraphError
from sdnet_proto.evaluate import evaluate
from sdnet_proto.fused import FusedConv
from sdnet_proto.fusion import fuse, merge_siblings
from sdnet_proto.graph import Builder, per_step
from sdnet_proto.operation import Lowered, RowWise
from sdnet_proto.program import window
from sdnet_proto.state import Recall, Store
from support.random_graphs import inputs_for, random_graph
from support.torch_oracle import relative_error, run_graph, run_nodes

seeds = st.integers(0, 10**6)


def assert_same(graph, program):
    inputs = inputs_for(graph)
    values = run_nodes(
        program.nodes, lambda node: window(inputs[node.op.name], node.op.item, node.op.row, node.shape), program.results
    )
    for name, expected in run_graph(graph, inputs).items():
        whole = np.full(expected.shape, np.nan)
        for position, item, row, _ in program.outputs[name]:
            window(whole, item, row, program.nodes[position].shape)[...] = values[position]
        assert relative_error(whole, expected) < 2e-4


@given(seeds)
def test_fusion_keeps_the_result(seed):
    graph = random_graph(seed)
    assert_same(graph, merge_siblings(fuse(graph), 1 << 20).scheduled())


@given(seeds, st.integers(100, 1000))
def test_split_weights_keep_the_result_and_the_limit(seed, most):
    graph = random_graph(seed)
    program = split_weights(merge_siblings(fuse(graph), most), most)
    assert all(node.weights[0].size <= most or node.shape.c == 1 for node in program.nodes if node.weights)
    assert_same(graph, program)


@given(seeds)
def test_items_in_turn_keep_the_result(seed):
    graph = random_graph(seed)
    program = items_in_turn(merge_siblings(fuse(graph), 1 << 20)).scheduled()
    assert all(node.shape.n == 1 for node in program.nodes)
    assert_same(graph, program)


@given(seeds, st.integers(1, 30), st.booleans())
def test_bands_keep_the_result_and_the_limit(seed, parts, in_turn):
    graph = random_graph(seed)
    program = items_in_turn(fuse(graph)) if in_turn else fuse(graph)
    limit = 4 * max(node.shape.size for node in program.nodes) // parts
    try:
        banded = in_bands(program, limit, 4)
    except DoesNotFit as refusal:
        assert refusal.needed > refusal.available == limit
        limit, banded = 1 << 30, in_bands(program, 1 << 30, 4, wanted=limit)
    assert all(4 * node.shape.size <= limit for node in banded.nodes)
    assert_same(graph, banded.scheduled())


def test_keys_larger_than_a_buffer_are_refused_by_name():
    b = Builder("vae")
    x = b.input("x", (1, 32, 32, 8))
    with pytest.raises(DoesNotFit, match="vae, for the keys of its attention, needs 32 KiB, but there is 16 KiB"):
        in_bands(fuse(b.finish(y=b.attention(x, x, x, 1))), 16384, 4)


def test_a_unet_step_is_left_with_little_but_products_and_norms():
    b = Builder("unet")
    inputs = b.input("x", (1, 64, 64, 4)), b.input("time", (1, 1, 1, 320)), b.input("text", (2, 77, 1, 768), "job")
    program = merge_siblings(fuse(b.finish(y=unet(b, synthetic_model().unet, *inputs))), 1 << 28)
    step = [node for node, changes in zip(program.nodes, per_step(program.nodes), strict=True) if changes]
    assert not any(
        isinstance(node.op, ops.Add | ops.Shift | ops.Geglu | ops.Upsample | ops.Activation) for node in step
    )
    linears = [node for node in step if isinstance(node.op, FusedConv)]
    assert sum(node.shape.pixels == 1 for node in linears) == 3, "the time perceptron, then all projections as one"
    assert not any(node.shape.h == 77 for node in linears), "the text's keys and values belong to the job"


def example_graph(kind):
    b, (shapes, arguments, dims) = Builder("unet"), kind.example
    inputs = [b.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    return b.finish(y=b.apply(kind(*arguments), *inputs, weights=[weights.random(each, 1, 0.1) for each in dims]))


# A store and a recall make a graph only together, and planning/test_patches.py cuts that into bands.
@pytest.mark.parametrize("kind", [kind for kind in ops.WIRE_OPS.values() if kind not in (Store, Recall)])
def test_every_operations_bands_and_reference_give_its_result(kind):
    """A new operation is tried here on its `example`, with no edit to any test."""
    graph = example_graph(kind)
    program = fuse(graph)
    banded = in_bands(program, 1 << 30, 4, max(node.shape.size for node in graph.nodes))
    assert len(banded.nodes) > len(program.nodes) or not graph.nodes[-1].op.can_start(2)
    if not issubclass(kind, Lowered):
        assert relative_error(by_reference(banded, graph), by_reference(program, graph)) < 1e-6


def by_reference(program, graph):
    inputs, values = inputs_for(graph), []
    for node in program.nodes:
        if isinstance(node.op, ops.Input):
            values.append(window(inputs[node.op.name], node.op.item, node.op.row, node.shape))
            continue
        at, own = tuple(np.indices(node.shape[:3]).reshape(3, -1)), [evaluate(each).floats() for each in node.weights]
        values.append(node.op.reference([values[source] for source in node.inputs], own, at).reshape(node.shape))
    return np.concatenate([values[part.position] for part in program.outputs["y"]], axis=1)


def test_an_operation_that_asks_for_rows_that_its_input_lacks_is_stopped(monkeypatch):
    monkeypatch.setattr(ops.Upsample, "band", RowWise.band)
    with pytest.raises(GraphError, match="declares the rows"):
        in_bands(fuse(example_graph(ops.Upsample)), 100_000, 4)
