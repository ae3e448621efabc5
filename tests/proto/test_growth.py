"""The rules by which operations and their arguments can be added, and the bound on what is kept about graphs."""

from dataclasses import dataclass

import pytest

from sdnet_proto import features, graph_cache, ops
from sdnet_proto.encoding import decode_graph, encode_graph
from sdnet_proto.errors import Unsupported
from sdnet_proto.failures import from_failure, to_failure
from sdnet_proto.graph import Builder
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.operation import Op, added
from sdnet_proto.reports import LoadOptions
from sdnet_proto.wire import messages
from support.small_graphs import affine

RELEASED = ops.Affine


@dataclass(frozen=True, repr=False)
class Affine(RELEASED):
    """As a later release might have it."""

    ceiling: "float" = added(0.0)


def encoded(op):
    b = Builder("unet")
    graph = b.finish(y=b.apply(op, b.input("x", (1, 1, 1, 4))))
    return graph, encode_graph(graph, LoadOptions())


def test_an_added_argument_needs_a_new_worker_only_where_it_is_used(monkeypatch):
    before, old_bytes = encoded(RELEASED(2.0))
    with monkeypatch.context() as patch:
        patch.setitem(ops.WIRE_OPS, "Affine", Affine)
        (unused, unused_bytes), (used, used_bytes) = encoded(Affine(2.0)), encoded(Affine(2.0, 0.0, 6.0))
        assert (unused_bytes, unused.key, unused.needs) == (old_bytes, before.key, before.needs)
        assert used.needs - features.FIRST_RELEASE == {"op:Affine.ceiling"} <= features.of_graphs()
        assert [decode_graph(data)[0].nodes[1].op.ceiling for data in (old_bytes, used_bytes)] == [0, 6]
    with pytest.raises(Unsupported, match=r"Affine with 3 arguments.*upgrade sdnet"):
        decode_graph(used_bytes)


def test_an_unknown_kind_of_weight_asks_for_an_upgrade_and_names_its_worker():
    definition = messages.Definition(weights=[{"kind": "stored", "dtype": "iq9_z", "shape": [32]}])
    with pytest.raises(Unsupported, match="iq9_z") as refusal:
        decode_graph(definition.SerializeToString())
    arrived = from_failure(to_failure(refusal.value), "phone")
    assert (type(arrived), arrived.worker) == (Unsupported, "phone")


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
