"""Shape rules, weight expressions, sizes and shared files."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdnet_proto import ops, weights
from sdnet_proto.errors import GraphError
from sdnet_proto.evaluate import HostTensor, evaluate
from sdnet_proto.graph import Builder, Graph
from sdnet_proto.sizes import format_size, parse_size
from sdnet_proto.storage import locked, write_atomically
from support.random_graphs import random_graph


@given(st.integers(0, 10**6), st.data())
def test_a_graph_with_any_one_shape_changed_is_refused(seed, data):
    graph = random_graph(seed, length=5)
    nodes = list(graph.nodes)
    position, axis = data.draw(st.integers(0, len(nodes) - 1)), data.draw(st.sampled_from("nhwc"))
    shape = nodes[position].shape
    nodes[position] = replace(nodes[position], shape=shape._replace(**{axis: getattr(shape, axis) + 1}))
    with pytest.raises(GraphError):
        Graph(tuple(nodes), graph.outputs)


@pytest.mark.parametrize(
    "op",
    [ops.Slice(6, 3), ops.Slice(-1, 2), ops.Upsample(9, 8), ops.Activation("swish"), ops.Affine(np.inf), ops.Add()],
)
def test_operands_that_do_not_suit_are_refused(op):
    b = Builder("unet")
    with pytest.raises(GraphError, match="cannot take inputs"):
        b.apply(op, b.input("x", (1, 4, 4, 8)))


def test_equal_graphs_have_equal_keys():
    assert random_graph(1).key == random_graph(1).key != random_graph(2).key


def test_weight_formulas_mean_what_numpy_does():
    rng = np.random.default_rng(0)
    base, up, down = (rng.standard_normal(shape, np.float32) for shape in [(6, 4), (6, 2), (2, 4)])
    w, u, d = map(weights.from_array, (base, up, down))
    merged, numbers = w + (u @ d).scale(0.5), base + 0.5 * up @ down
    for formula, expected in [
        (merged * merged.inverse_norm(0), numbers / np.linalg.norm(numbers, axis=1, keepdims=True)),
        (weights.concat([w.rows(1, 3), d]).transpose(), np.concatenate([base[1:3], down]).T),
        (u.kron(d).reshape(8, 12), np.kron(up, down).reshape(8, 12)),
    ]:
        np.testing.assert_allclose(evaluate(formula).floats(), expected, atol=1e-6)
    for wrong in (lambda: w + u, lambda: w @ u, lambda: w.rows(4, 7), lambda: w.reshape(5, 5)):
        with pytest.raises(GraphError):
            wrong()


@pytest.mark.parametrize(("name", "dtype"), [("f8e4m3", torch.float8_e4m3fn), ("f8e5m2", torch.float8_e5m2)])
def test_every_fp8_value_matches_torch(name, dtype):
    bits = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(HostTensor(bits, name).floats(), torch.tensor(bits).view(dtype).float().numpy())


@given(st.integers(1, 1 << 45))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.5 if size < 1 << 20 else 0.05)


@pytest.mark.parametrize("text", ["", "0", "-1G", "five", "1X", "1e9", "9" * 40])
def test_other_text_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "folder" / "file"
    write_atomically(path, b"old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [b"old"]


def test_a_lock_has_one_holder(tmp_path):
    with locked(tmp_path / "lock"), pytest.raises(TimeoutError), locked(tmp_path / "lock", wait=False):
        pass
