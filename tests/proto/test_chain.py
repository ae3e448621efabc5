import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet_proto.chain import MAX_NEXT_RUNS, MAX_TERMS, Chain, NextRun, decode_chain
from sdnet_proto.failures import ProtocolError
from sdnet_proto.graph import Builder
from sdnet_proto.halves import widened
from sdnet_proto.wire import messages
from support.small_graphs import SHAPE, X, affine, sum_of_lifetimes


def received(next_runs, graph):
    call = messages.Call()
    Chain(next_runs).encode(call.next_runs)
    return decode_chain(call.next_runs, graph)


@pytest.mark.parametrize(
    ("next_runs", "why"),
    [
        ([NextRun([("power", (0, 0), 0)], {})], "malformed"),
        ([NextRun([("add", (0, 1), 0)], {})], "malformed"),
        ([NextRun([("add", (0,), 0)], {})], "malformed"),
        ([NextRun([("given", (1, 0, 4, 8), 0)], {})], "malformed"),
        ([NextRun([("given", (1, 1, 1, 8), 0), ("add", (0, 1), 0)], {})], "malformed"),
        ([NextRun([("given", (2**31, 2**31, 4, 8), 0)], {})], "256 MiB"),
        ([NextRun([], {"x": 1})], "cannot feed"),
        ([NextRun([], {"z": 0})], "cannot feed"),
        ([NextRun([("number", (), 1)], {"x": 1})], "cannot feed"),
        ([NextRun([], {})] * (MAX_NEXT_RUNS + 1), "may have"),
        ([NextRun([("number", (), 1)] * (MAX_TERMS + 1), {})], "may have"),
    ],
)
def test_a_malformed_chain_is_refused(next_runs, why):
    with pytest.raises(ProtocolError, match=why):
        received(next_runs, affine(1))


def test_only_a_steps_inputs_may_change():
    b = Builder("unet")
    with pytest.raises(ProtocolError, match="cannot feed"):
        received([NextRun([], {"text": 0})], b.finish(y=b.input("x", SHAPE) + b.input("text", SHAPE, "job")))
    with pytest.raises(ProtocolError, match="late inputs"):
        received([NextRun([], {"x": 0})], sum_of_lifetimes())


VALUES = st.integers(0, 2)
TERMS = st.one_of(
    st.tuples(st.sampled_from(["add", "divide", "multiply"]), st.tuples(VALUES, VALUES), st.just(0)),
    st.tuples(st.just("number"), st.just(()), st.floats(width=32)),
    st.tuples(st.just("given"), st.sampled_from([SHAPE, (1, 1, 1, 8)]), st.just(0)),
)


@settings(max_examples=300)
@given(st.lists(st.builds(NextRun, st.lists(TERMS, max_size=3), st.fixed_dictionaries({"x": VALUES})), max_size=3))
def test_a_chain_that_is_accepted_feeds_only_right_shapes(next_runs):
    try:
        chain, shapes = received(next_runs, affine(1))
    except ProtocolError:
        return
    chain.given, fed, reported = {name: np.ones(shape, np.float16) for name, shape in shapes.items()}, [], []

    def run(changed):
        fed.append(changed.get("x", X))
        return {"y": X}

    chain.follow(run, reported.append)
    assert len(fed) == len(reported) + 1 == len(next_runs) + 1
    assert all((x.shape, x.dtype) == (SHAPE, np.float32) for x in fed)


def test_every_half_is_widened_as_numpy_does_it():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256).T
    np.testing.assert_array_equal(widened(halves), halves.astype(np.float32))
