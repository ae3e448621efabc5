"""Tests that an operation can be added with one class, and that what is kept about graphs is bounded."""

import pytest

from sdnet_proto import graph_cache, ops
from sdnet_proto.encoding import decode_graph, encode_graph
from sdnet_proto.errors import GraphError
from sdnet_proto.failures import from_failure, to_failure
from sdnet_proto.graph import Builder
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.operation import Op, RowWise
from sdnet_proto.reports import LoadOptions
from sdnet_proto.wire import messages
from support.small_graphs import affine


def test_a_new_operation_travels_with_no_change_to_the_wire_format(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(ops.WIRE_OPS, "Clamp", None)  # so that it is removed again

        @ops.operation
        class Clamp(ops.UnaryOp, RowWise):
            ceiling: "float"

            def result(self, x):
                return x

            def reference(self, inputs, weights, at):
                return inputs[0][at].clip(max=self.ceiling)

        b = Builder("unet")
        graph = b.finish(y=b.apply(Clamp(6.0), b.input("x", (1, 1, 1, 4))))
        data = encode_graph(graph, LoadOptions())
        assert decode_graph(data)[0].nodes == graph.nodes
    with pytest.raises(GraphError, match="'Clamp' is not an operation"):
        decode_graph(data)


def test_an_unknown_kind_of_weight_is_refused_with_the_name_of_its_worker():
    definition = messages.Definition(weights=[{"kind": "stored", "dtype": "iq9_z", "shape": [32]}])
    with pytest.raises(GraphError, match="iq9_z") as refusal:
        decode_graph(definition.SerializeToString())
    arrived = from_failure(to_failure(refusal.value), "phone")
    assert (type(arrived), arrived.worker) == (GraphError, "phone")


def test_an_operation_must_say_how_it_is_cut():
    class Flip(Op):
        def rule(self, inputs, weights):
            return inputs[0]

        def reference(self, inputs, weights, at):
            return inputs[0][:, ::-1][at]

    with pytest.raises(TypeError, match="band"):
        Flip()


def test_the_cache_counts_nodes_and_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(graph_cache, "NODES_KEPT", 30)
    monkeypatch.setattr(graph_cache, "LEAST_NODES", 5)
    cache, tiny, large = GraphCache(), affine(1), affine(1, times=19)
    assert not any(cache.put(key, key.upper(), tiny) for key in "abcdef")
    assert cache.use("a") == "A"
    assert cache.put("large", 1, large) == {"b": "B", "c": "C", "d": "D", "e": "E"}
    assert list(cache.put("huge", 2, affine(1, times=99))) == ["f", "a", "large"] and list(cache) == ["huge"]


def test_the_cache_lists_its_keys_in_order_of_use_and_a_look_is_no_use(monkeypatch):
    monkeypatch.setattr(graph_cache, "NODES_KEPT", 3 * graph_cache.LEAST_NODES)
    cache, graph = GraphCache(), affine(1)
    for key in "abc":
        cache.put(key, key, graph)
    cache.use("a")
    assert cache.put("b", "again", graph) == {}
    assert cache.get("c") == "c" and "c" in cache and cache.get("d") is cache.use("d") is None
    assert list(cache.values()) == ["c", "a", "again"]
    assert cache.put("d", "d", graph) == {"c": "c"}
