"""However a phase is cut, its parts together compute what its runs do."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sdnet.cluster.step import result_of, summed, supplies
from sdnet.planning.parts import blueprint_of, cut
from sdnet.planning.sequence_parallel import tokens_of
from sdnet.planning.splits import LAYERS, TOKENS, ModuleSplit, Transfer, bounds
from sdnet.runs import Blueprint, Phase, PhaseKind, Run, graph_of
from sdnet_proto.encoding import decode_graph, encode_graph
from sdnet_proto.evaluate import evaluate
from sdnet_proto.fusion import fuse
from sdnet_proto.graph import Builder
from sdnet_proto.ops import Attention
from sdnet_proto.reports import LoadOptions
from sdnet_proto.weights import from_array
from support import invented
from support.pipefusion import random_dit
from support.random_graphs import inputs_for, random_graph, random_transformer
from support.torch_oracle import apply, relative_error, run_graph

X, TEXT = np.random.default_rng(0).standard_normal((2, 2, 3, 3, 4), np.float32)
INPUTS = {"x": X[:1], "text": TEXT, "vector": TEXT[:, :1, :1]}
MIXER = from_array(np.eye(4) / 2 + 0.1)


def network(number, fed, pooled, output):
    """Like a UNet, it has a batch of one until it meets the text. A pooled one gives a single vector."""
    b = Builder(f"m{number}")
    b.begin_block()
    if pooled:
        y = b.affine(b.input("vector", (2, 1, 1, 4), "job"), number)
    else:
        y = b.affine(b.input("x", (1, 3, 3, 4)), number + 1) + b.input("text", (2, 3, 3, 4), "job")
    y = skip = b.linear(y, MIXER)
    b.begin_block()
    if fed:
        y = b.activation(y + b.input(f"to{number}", y.shape, "late"), "tanh")
    b.begin_block()
    return b.finish(**{output: y + skip})


@st.composite
def phases(draw):
    """Any tree of up to five runs."""
    consumers = [draw(st.integers(0, number - 1)) for number in range(1, draw(st.integers(1, 5)))]
    runs = [Run("m0", Blueprint(network, (0, bool(consumers), False, "y")))]
    for number, consumer in enumerate(consumers, 1):
        fed = number in consumers
        shape = (number, fed, not fed and draw(st.booleans()), f"to{consumer}")
        runs.append(Run(f"m{number}", Blueprint(network, shape), feeds=f"m{consumer}"))
    return Phase(PhaseKind.SAMPLING, tuple(runs), guided=True)


def uncut(phase, run):
    graph = graph_of(run.blueprint)
    fed = sum(uncut(phase, other) for other in phase.runs if other.feeds == run.module)
    late = {name: np.broadcast_to(fed, op.dims) for name, op in graph.inputs.items() if op.lifetime == "late"}
    [y] = run_graph(graph, INPUTS | late).values()
    return y


def by_parts(phase, placement, inputs):
    outputs = {}
    for part in cut(phase, placement):
        graph = graph_of(blueprint_of(part))
        own = {k: x if part.half is None or len(x) == 1 else x[part.half, None] for k, x in inputs.items()}
        for name, op in graph.inputs.items():
            if terms := [(other, y[name]) for other, y in outputs.items() if name in y and supplies(other, part, name)]:
                own[name] = summed(part, op.dims, terms)
        outputs[part] = run_graph(graph, own)
    return result_of(list(outputs.items()))


shares = st.lists(st.integers(1, 9), min_size=2, max_size=6)
layers = shares.map(lambda each: ModuleSplit("abcdef"[: len(each)], LAYERS, each))
worker_names = st.lists(st.sampled_from("abc"), min_size=1, max_size=2, unique=True).map(tuple) | layers
graphs = st.builds(Blueprint, st.sampled_from([random_graph, random_transformer]), st.tuples(st.integers(0, 1 << 20)))

dits = st.builds(Blueprint, st.just(random_dit), st.tuples(st.integers(0, 1 << 20)))


@given(phases(), st.lists(worker_names, min_size=5, max_size=5))
def test_any_placement_of_any_tree_of_runs_gives_the_same_result(phase, chosen):
    result = by_parts(phase, {f"m{number}": each for number, each in enumerate(chosen)}, INPUTS)
    np.testing.assert_allclose(result["y"], uncut(phase, phase.runs[0]), atol=1e-5)


@given(graphs, layers)
@example(Blueprint(random_transformer, (6400,)), ModuleSplit("ab", LAYERS, (1, 1)))  # cut at a strided value
def test_any_graph_cut_between_any_blocks_gives_the_same_result(blueprint, split):
    graph, phase = graph_of(blueprint), Phase(PhaseKind.SAMPLING, (Run("unet", blueprint),))
    inputs = inputs_for(graph)
    result, expected = by_parts(phase, {"unet": split}, inputs), run_graph(graph, inputs)
    assert result.keys() == expected.keys()
    assert all(np.array_equal(result[name], expected[name]) for name in expected)
    weights = [weight for part in cut(phase, {"unet": split}) for weight in graph_of(blueprint_of(part)).weights]
    assert len(weights) == len(set(weights))


def in_lockstep(graphs, inputs, stretch):
    """In the order that an engine runs them, each on a thread. One that waits before it has sent times out."""
    traded = {name: Future() for graph in graphs for name in graph.sent}

    def run(graph):
        assert decode_graph(encode_graph(graph, LoadOptions()))[0].key == graph.key
        program, values = fuse(graph, stretch).scheduled(), []
        departures = program.departures()
        for position, node in enumerate(program.nodes):
            if node.inputs:
                weights = [torch.tensor(evaluate(weight).floats()) for weight in node.weights]
                values.append(apply(node.op, [values[source] for source in node.inputs], weights))
            else:
                name = node.op.name
                values.append(traded[name].result(10) if name in graph.received else torch.tensor(inputs[name]))
            for name in (name for name, end in departures.items() if end == position):
                traded[name].set_result(values[program.outputs[name][0].position])
        return {name: values[part.position] for name, [part] in program.outputs.items() if name not in graph.sent}

    with ThreadPoolExecutor(len(graphs)) as pool:
        first, *others = pool.map(run, graphs)
    assert not any(others)
    return first


@given(graphs | dits, shares, st.sampled_from([0, 8]), st.booleans(), st.integers(1, 3))
def test_any_graph_in_any_shares_of_its_tokens_gives_the_same_result(blueprint, shares, stretch, sends_inputs, chunks):
    graph = graph_of(blueprint)
    tokens, inputs = tokens_of(graph, sends_inputs), inputs_for(graph)
    graphs = [tokens.share(shares, worker, chunks) for worker in tokens.workers(shares, chunks)]
    result = in_lockstep(graphs, inputs, stretch)
    for name, expected in run_graph(graph, inputs).items():
        assert relative_error(result[name], expected) < 1e-4


@given(st.integers(0, 100), shares)
def test_shares_are_in_proportion_and_not_empty(length, shares):
    sizes = np.diff(bounds(length, shares))
    assert sizes.sum() == length and (sizes > 0).sum() == min(length, len(shares))
    assert np.abs(sizes - length * np.array(shares) / sum(shares)).max() <= len(shares)


@pytest.mark.parametrize(("name", "megabytes", "attentions"), [("klein", 708, 25), ("z-image", 1036, 32)])
def test_published_transformers_trade_their_keys_and_values_and_nothing_else(name, megabytes, attentions):
    [(phase, run)] = invented.transformer(name, side=1024).runs_of("unet")
    whole = graph_of(run.blueprint)
    first, second = (graph_of(blueprint_of(part)) for part in cut(phase, {"unet": ModuleSplit("ab", TOKENS)}))
    assert sum(2 * second.output_shapes[each].size for each in second.sent) == pytest.approx(1e6 * megabytes, rel=0.03)
    assert first.received == second.sent and len(tokens_of(whole).rounds) == attentions + 2
    assert first.flops == pytest.approx(whole.flops / 2, rel=0.01)


def test_work_that_needs_no_keys_comes_between_sending_and_receiving_them():
    [(phase, _)] = invented.transformer("klein").runs_of("unet")
    graph = graph_of(blueprint_of(cut(phase, {"unet": ModuleSplit("ab", TOKENS)})[0]))
    *_, before, last = (at for at, node in enumerate(graph.nodes) if isinstance(node.op, Attention))
    sent = min(graph.outputs[name] for name in graph.sent if graph.outputs[name] > before)
    block, hidden = (sum(map(graph.node_flops, graph.nodes[start:last])) for start in (before, sent))
    assert hidden > 0.55 * block


@pytest.mark.parametrize(("name", "share"), [("klein", 0.5), ("z-image", 0.5), ("qwen-image", 0.5), ("krea2", 1)])
def test_a_blocks_input_travels_where_it_is_smaller_than_its_keys_and_values(name, share):
    [(_, run)] = invented.transformer(name).runs_of("unet")
    keys, inputs = (tokens_of(graph_of(run.blueprint), each).rounds[1:-2] for each in (False, True))
    assert sum(each.elements for each in inputs) == pytest.approx(share * sum(each.elements for each in keys), rel=0.01)


@pytest.mark.parametrize(
    ("name", "quantise", "share"), [("klein", "q4_0", 1), ("klein", "q8_0", 0), ("krea2", "q4_0", 0)]
)
def test_only_what_a_rounding_product_reads_or_makes_may_travel_in_eight_bits(name, quantise, share):
    [(_, run)] = invented.transformer(name, quantise).runs_of("unet")
    for sends_inputs in (False, True):
        *blocks, result, _ = tokens_of(graph_of(run.blueprint), sends_inputs).rounds
        assert all(each.packable_elements == share * each.elements for each in blocks) and not result.packable_elements


def test_a_chunk_leaves_before_the_next_one_attends():
    [(phase, _)] = invented.transformer("klein").runs_of("unet")
    split = ModuleSplit("ab", TOKENS, transfer=Transfer(chunks=2))
    graph = graph_of(blueprint_of(cut(phase, {"unet": split})[0]))
    attentions = [at for at, node in enumerate(graph.nodes) if isinstance(node.op, Attention)]
    assert all(any(one < graph.outputs[name] < two for name in graph.sent) for one, two in pairwise(attentions))


def test_runs_on_one_worker_share_a_graph():
    runs = (Run("unet", None), *(Run(f"controlnet{number}", None, "unet") for number in (1, 2, 3)))

    def outline(guided, **placement):
        parts = cut(Phase(PhaseKind.SAMPLING, runs[: len(placement)], guided=guided), placement)
        return [(part.worker, part.half, "".join(run.module[-1] for run in part.runs)) for part in parts]

    assert outline(True, unet="a", controlnet1="b", controlnet2="a", controlnet3="b") == [
        ("b", None, "13"),
        ("a", None, "t2"),
    ]
    assert outline(True, unet="ab", controlnet1="ba") == [("a", 0, "t1"), ("b", 1, "t1")]
    assert outline(False, unet="ab", controlnet1="ba") == [("a", None, "t1")]
