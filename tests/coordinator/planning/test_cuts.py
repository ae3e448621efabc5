"""However a phase is cut, its parts together compute what its runs do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sdnet.cluster.relay import _summed
from sdnet.planning.cuts import blueprint_of, cut
from sdnet.runs import Blueprint, Phase, Run, Stage, graph_of
from sdnet_proto.graph import Builder
from support.torch_oracle import run_graph

X, TEXT = np.random.default_rng(0).standard_normal((2, 2, 3, 3, 4), np.float32)
INPUTS = {"x": X[:1], "text": TEXT, "vector": TEXT[:, :1, :1]}


def network(number, fed, pooled, output):
    """Like a UNet, it has a batch of one until it meets the text. A pooled one gives a single vector."""
    b = Builder(f"m{number}")
    if pooled:
        y = b.affine(b.input("vector", (2, 1, 1, 4), "job"), number)
    else:
        y = b.affine(b.input("x", (1, 3, 3, 4)), number + 1) + b.input("text", (2, 3, 3, 4), "job")
    if fed:
        y = b.activation(y + b.input(f"to{number}", y.shape, "late"), "tanh")
    return b.finish(**{output: y})


@st.composite
def phases(draw):
    """Any tree of up to five runs."""
    consumers = [draw(st.integers(0, number - 1)) for number in range(1, draw(st.integers(1, 5)))]
    runs = [Run("m0", Blueprint(network, (0, bool(consumers), False, "y")))]
    for number, consumer in enumerate(consumers, 1):
        fed = number in consumers
        shape = (number, fed, not fed and draw(st.booleans()), f"to{consumer}")
        runs.append(Run(f"m{number}", Blueprint(network, shape), feeds=f"m{consumer}"))
    return Phase(Stage.SAMPLING, tuple(runs), guided=True)


def uncut(phase, run):
    graph = graph_of(run.blueprint)
    fed = sum(uncut(phase, other) for other in phase.runs if other.feeds == run.module)
    late = {name: np.broadcast_to(fed, op.dims) for name, op in graph.inputs.items() if op.lifetime == "late"}
    [y] = run_graph(graph, INPUTS | late).values()
    return y


seats = st.lists(st.sampled_from("abc"), min_size=1, max_size=2, unique=True).map(tuple)


@given(phases(), st.lists(seats, min_size=5, max_size=5))
def test_any_placement_of_any_tree_of_runs_gives_the_same_result(phase, chosen):
    outputs = {}
    for part in cut(phase, {f"m{number}": each for number, each in enumerate(chosen)}):
        graph = graph_of(blueprint_of(part))
        given = {k: x if part.half is None or len(x) == 1 else x[part.half, None] for k, x in INPUTS.items()}
        for name, op in graph.inputs.items():
            if op.lifetime == "late":
                terms = [(source, outputs[source][name]) for source in part.sources if name in outputs[source]]
                given[name] = _summed(part, op.dims, terms)
        outputs[part] = run_graph(graph, given)
    result = np.concatenate([each["y"] for part, each in outputs.items() if not part.feeds])
    np.testing.assert_allclose(result, uncut(phase, phase.runs[0]), atol=1e-5)


def test_runs_on_one_seat_share_a_graph():
    runs = (Run("unet", None), *(Run(f"controlnet{number}", None, "unet") for number in (1, 2, 3)))

    def outline(guided, **placement):
        parts = cut(Phase(Stage.SAMPLING, runs[: len(placement)], guided=guided), placement)
        return [(part.worker, part.half, "".join(run.module[-1] for run in part.runs)) for part in parts]

    assert outline(True, unet="a", controlnet1="b", controlnet2="a", controlnet3="b") == [
        ("b", None, "13"),
        ("a", None, "t2"),
    ]
    assert outline(True, unet="ab", controlnet1="ba") == [("a", 0, "t1"), ("b", 1, "t1")]
    assert outline(False, unet="ab", controlnet1="ba") == [("a", None, "t1")]
