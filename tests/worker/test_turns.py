"""A worker's side of the runs that share a state, also with a coordinator that gets it wrong."""

import pytest

from sdnet_proto.failures import LacksKept, ProtocolError
from sdnet_proto.graph import Builder
from sdnet_proto.state import Recall, Store, Turn
from support.small_graphs import F32, SHAPE, X


@pytest.fixture
def remote(client):
    """Section 1 replaces the state, and section 2 reads it."""
    b = Builder("unet")
    x, new = b.input("x", SHAPE), b.input("new", SHAPE, section=1)
    for value in (x, new):
        b.apply(Store("kept", 0, 0, SHAPE[1]), value)
    return client.graph(b.finish(y=x + x, written=new + new, read=b.apply(Recall("kept", SHAPE, section=2))), F32)


def test_a_run_that_arrives_early_waits_for_the_one_that_it_follows(remote):
    assert list(remote.start({"x": X}, "job", turn=Turn(0, 1)).result()) == ["y"]
    early = remote.start({}, "job", turn=Turn(2, 3, follows=2))
    assert remote.worker.status().queued == 0
    remote.start({"new": 5 * X}, "job", turn=Turn(1, 2, follows=1)).result()
    assert (early.result()["read"] == 5 * X).all()


def test_a_run_without_a_state_or_a_section_is_refused_and_the_worker_goes_on(remote):
    with pytest.raises(LacksKept):
        remote.start({}, "job", turn=Turn(2, 2, follows=1)).result()
    with pytest.raises(ProtocolError, match="has no section 3"):
        remote.start({}, "job", turn=Turn(3, 2, follows=1)).result()
    with pytest.raises(ProtocolError, match="a tensor to pack"):
        remote.start({"x": X}, "job", packed=["x"]).result()
    assert (remote.start({"x": X}, "job").result()["y"] == 2 * X).all()
