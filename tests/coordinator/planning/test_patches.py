"""The rewrite into patches, run by the engine and held to PipeFusion's definition, and how the planner uses it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.planning.forecast import Forecaster
from sdnet.planning.parts import blueprint_of, cut, in_patches
from sdnet.planning.patch_parallel import patches_of
from sdnet.planning.patches_advice import patches_advice
from sdnet.planning.search import SplitPreferences, plan, replan
from sdnet.planning.splits import LAYERS, PATCHES, ModuleSplit, method_of
from sdnet.runs import Blueprint, PhaseKind, graph_of
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine import Engine
from sdnet_proto.errors import DoesNotFit
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.failures import LacksKept
from sdnet_proto.sizes import KIB
from sdnet_proto.state import Turn
from support.invented import device, transformer, workload
from support.pipefusion import InPatches, assert_is_pipefusion, random_dit
from support.random_graphs import inputs_for
from support.small_graphs import F32


@pytest.fixture(scope="module")
def engine():
    return Engine(open_backend("cpu"))


@settings(max_examples=12)
@given(st.integers(0, 1 << 20), st.integers(2, 9), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_any_transformer_in_any_patches_on_any_workers_is_pipefusion(engine, seed, patches, shares):
    assert_is_pipefusion(engine, Blueprint(random_dit, (seed,)), patches, shares)


@pytest.mark.parametrize("kind", ["opencl", "webgpu"])
def test_the_portable_back_ends_keep_the_state_too(kind):
    assert_is_pipefusion(Engine(open_backend(kind)), Blueprint(random_dit, (5,)), 2)


def test_the_state_outlasts_every_measure_that_saves_memory():
    blueprint = Blueprint(random_dit, (2, 128))
    backend = open_backend("cpu")
    [graph] = InPatches(None, blueprint, 3).graphs
    roomy = Engine(backend).load(graph, local_bytes, F32)
    assert roomy.working_bytes > 4 * patches_of(graph_of(blueprint)).state_elements(0, len(graph_of(blueprint).blocks))
    with pytest.raises(DoesNotFit) as refusal:
        Engine(backend, max_memory=backend.overhead_bytes + 100 * KIB).load(graph, local_bytes, F32)
    engine = Engine(backend, max_memory=refusal.value.needed)
    assert_is_pipefusion(engine, blueprint, 3, tolerance=5e-3)  # its weights are then in f16
    measures = " ".join(engine.load(graph, local_bytes, F32).measures)
    assert all(each in measures for each in ("streamed", "in turn", "bands")), measures


@pytest.mark.parametrize("fault", ["no exact step", "a patch is skipped", "another job", "another picture", "evicted"])
def test_a_patch_is_refused_unless_the_state_is_that_of_the_run_before(engine, fault):
    blueprint = Blueprint(random_dit, (5,))
    ours, inputs = InPatches(engine, blueprint, 2), inputs_for(graph_of(blueprint))
    [graph] = ours.graphs
    engine.release(graph, F32)
    if fault != "no exact step":
        ours.run(0, inputs, job="other" if fault == "another job" else "job")
    if fault == "a patch is skipped":
        next(ours.turns)
    if fault == "another picture":
        engine.run(graph, local_bytes, F32, inputs, "job", Turn(0, 99))
    if fault == "evicted":
        engine.release(graph, F32)
    with pytest.raises(LacksKept):
        ours.patch(0, inputs)


def patched(asked, patches=8):
    phases = (in_patches(each, patches) if each.stage == PhaseKind.SAMPLING else each for each in asked.phases)
    return replace(asked, phases=tuple(phases))


KLEIN = transformer(side=1024, calls=16)
PHONES = [device(name, 1.1, mbit=96, wifi=True, streams_from_storage=True) for name in "abcd"]


def test_each_worker_has_only_its_weights_and_no_more_travels_than_by_layers():
    def moved(asked, method):
        [(phase, _)] = asked.runs_of("unet")
        graphs = [graph_of(blueprint_of(part)) for part in cut(phase, {"unet": ModuleSplit("abc", method)})]
        sections = range(1, phase.patches + 1) if phase.patches else [0]
        steps = [(graph, section) for graph in graphs for section in sections]
        inputs = (op for graph, section in steps for op in graph.inputs_of(section).values() if op.lifetime != "job")
        outputs = (graph.output_shapes[name] for graph, section in steps for name in graph.outputs_of(section))
        return (
            sum(np.prod(op.dims) for op in inputs),
            sum(each.size for each in outputs),
            [g.stored.keys() for g in graphs],
        )

    assert moved(patched(KLEIN, 4), PATCHES) == moved(KLEIN, LAYERS)


def test_the_old_keys_count_in_the_memory_plan():
    placement = {"clip": ("d",), "unet": ModuleSplit("ab", PATCHES), "vae": ("d",)}
    with_keys = Forecaster(patched(KLEIN), PHONES).memory(placement)
    without = Forecaster(KLEIN, PHONES).memory(placement | {"unet": ModuleSplit("ab", LAYERS)})
    assert sum(with_keys[name] - without[name] for name in "ab") == pytest.approx(1.416e9, rel=0.01)


def test_the_planner_advises_patches_and_never_chooses_them():
    def advice(asked, devices):
        chosen = plan(asked, devices).placement
        assert method_of(chosen["unet"]) != PATCHES
        return patches_advice(asked, devices, {}, chosen)

    [sentence] = advice(KLEIN, PHONES)
    assert sentence.startswith("--place unet=a+b+c+d --split patches would be") and "changes the picture" in sentence
    assert not advice(KLEIN, PHONES[:1]) and not advice(workload(guided=False), PHONES)
    assert not advice(transformer(side=1024, calls=2), PHONES)
    assert not advice(KLEIN, [device(name, 1.1, mbit=10_000) for name in "abcd"])  # where tokens are as quick


def test_activations_are_rounded_only_where_the_products_round_and_some_step_is_stale():
    def is_rounded(asked):
        return (
            plan(patched(asked), PHONES, None, SplitPreferences({"unet": PATCHES})).placement["unet"].transfer.eight_bit
        )

    all_exact = replace(KLEIN, phases=tuple(phase._replace(stale_calls=0) for phase in KLEIN.phases))
    assert is_rounded(KLEIN) and not is_rounded(replace(KLEIN, may_round=False)) and not is_rounded(all_exact)
    assert not is_rounded(transformer(quantise="q8_0", side=1024, calls=16))


@pytest.mark.parametrize("method", [PATCHES, "tokens"])
def test_nothing_is_rounded_where_that_takes_longer_than_sending(method):
    cards = [device(name, 400, mbit=10_000, gib=24) for name in "ab"]
    asked = patched(KLEIN) if method == PATCHES else KLEIN
    split = plan(asked, cards, {"unet": (("a",), ("b",))}, SplitPreferences({"unet": method})).placement["unet"]
    assert split.method == method and not split.transfer.eight_bit


def test_the_blocks_of_a_lost_worker_go_to_the_others_still_in_patches():
    old = {"clip": ("a",), "unet": ModuleSplit(("a", "gone", "b"), PATCHES, (9, 8, 8)), "vae": ("a",)}
    new = replan(patched(KLEIN), PHONES[:2], old, "gone", "", {}).placement["unet"]
    assert (method_of(new), set(new), sum(new.shares)) == (PATCHES, {"a", "b"}, 25)
