"""A graph may not read state that was never written, or write beyond it."""

import pytest

from sdnet_proto.errors import GraphError
from sdnet_proto.graph import Builder
from sdnet_proto.state import Recall, Store

SHAPE = (1, 4, 1, 8)


def graph(exact=((0, 2), (2, 2)), later=((0, 2),), recalled=SHAPE, mixes=False, stores_late=False):
    b = Builder("unet")
    x, patch = b.input("x", SHAPE), b.input("patch", SHAPE, section=1)
    for row, count in exact:
        b.apply(Store("keys", row, 0, count), x)
    for row, count in later:
        b.apply(Store("keys", row, 0, count), patch)
    keys = b.apply(Recall("keys", recalled, section=1))
    if stores_late:
        b.apply(Store("keys", 2, 0, 2), keys)
    return b.finish(y=x, z=keys + x if mixes else keys)


def test_each_section_has_its_own_inputs_and_outputs():
    sections = [(list(graph().inputs_of(section)), graph().outputs_of(section)) for section in range(2)]
    assert sections == [(["x"], ["y"]), (["patch"], ["z"])]


@pytest.mark.parametrize(
    "fault",
    [
        {"exact": ((0, 2),)},
        {"exact": ((0, 2), (1, 2))},
        {"exact": ((0, 2), (0, 2), (2, 2))},
        {"later": ((0, 3),)},
        {"later": ((1, 2),)},
        {"recalled": (1, 4, 1, 16)},
        {"mixes": True},
        {"stores_late": True},
    ],
    ids=str,
)
def test_a_graph_that_misuses_its_state_is_refused(fault):
    with pytest.raises(GraphError):
        graph(**fault)
