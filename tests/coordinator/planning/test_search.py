import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.planning.device import MemoryFit
from sdnet.planning.forecast import Forecaster
from sdnet.planning.parts import PartKey
from sdnet.planning.search import WORTH_A_WORKER, plan, replan
from sdnet_proto.sizes import GIB, KIB
from support.invented import device, workload


def where(chosen):
    return {module: "+".join(workers) for module, workers in chosen.placement.items()}


SAME_CARD = {"processor": "desk/card"}
FOUR_CORES = {"processor": "desk/cpu", "cores": frozenset(range(4)), "threads": 4}
CASES = {
    "a slow phone is left out": ([device("gpu", 20), device("phone", 1)], {}, {"unet": "gpu", "vae": "gpu"}),
    "equals share the halves": ([device("a", 1), device("b", 1)], {}, {"unet": "a+b"}),
    "two workers that hold the model beat quicker ones that stream": (
        [
            *(device(name, 5, gib=0.6, mbit=20, dtype="f32") for name in "xyz"),
            *(device(name, 1.2, gib=2, mbit=20) for name in "ab"),
        ],
        {},
        {"unet": "a+b"},
    ),
    "two ControlNets leave the denoiser together": (
        [device(name, 0.25, gib=2 if name == "a" else 0.6, mbit=20, cold=True, dtype="f32") for name in "abc"],
        {"controlnets": 2},
        {"unet": "a"},
    ),
    "no halves without guidance": ([device("a", 1), device("b", 1)], {"guided": False}, {"unet": "a"}),
    "one card is not two": ([device("a", 1, **SAME_CARD), device("b", 0.9, **SAME_CARD)], {}, {"unet": "a"}),
    "nor are the same cores": ([device("a", 1, **FOUR_CORES), device("b", 0.9, **FOUR_CORES)], {}, {"unet": "a"}),
    "but separate cores are": (
        [device(name, 1, processor="desk/cpu", cores=frozenset([core])) for core, name in enumerate("ab")],
        {},
        {"unet": "a+b"},
    ),
    "100 Mbit/s keeps a ControlNet beside a fast UNet": (
        [device("gpu", 10, mbit=100), device("other", 3, mbit=100)],
        {"controlnets": 1},
        {"unet": "gpu", "controlnet1": "gpu"},
    ),
    "a ControlNet overlaps a slow UNet": (
        [device("a", 0.2), device("b", 0.15)],
        {"controlnets": 1, "guided": False},
        {"unet": "a", "controlnet1": "b"},
    ),
    "halves take their ControlNets along": (
        [device("a", 2, mbit=100), device("b", 2, mbit=100)],
        {"controlnets": 2},
        {"unet": "a+b", "controlnet1": "a+b", "controlnet2": "a+b"},
    ),
    "held weights win one picture": ([device("new", 20, mbit=100, cold=True), device("old", 2)], {}, {"unet": "old"}),
    "many pictures pay for the upload": (
        [device("new", 20, mbit=100, cold=True), device("old", 2)],
        {"pictures": 50},
        {"unet": "new+old"},
    ),
    "streaming costs more than it saves": (
        [device("small", 40, gib=0.5), device("large", 10)],
        {"guided": False},
        {"unet": "large"},
    ),
    "a busy worker counts for less": (
        [device("busy", 3, share=0.25), device("idle", 2)],
        {"guided": False},
        {"unet": "idle"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_invented_clusters(case):
    devices, asked, expected = CASES[case]
    chosen = where(plan(workload(**asked), devices))
    assert {module: chosen[module] for module in expected} == expected


def test_costs_are_those_of_the_published_networks():
    sd15 = workload(1)
    unet, decode, control = (
        Forecaster(sd15, []).cost(*sd15.runs_of(each)[0]) for each in ("unet", "vae", "controlnet1")
    )
    # The UNet's layers are wider than those that workers are timed on, and most of the VAE's work is in narrower ones.
    assert 0.85 * 1.607e12 < unet.work.flops < 1.607e12
    assert 2.515e12 < decode.work.flops < 1.2 * 2.515e12
    assert unet.input_bytes + unet.output_bytes < 256 * KIB
    assert 0.25 < 1 - unet.late_share < 0.45
    assert control.output_bytes / 2 == pytest.approx(26.9e6, rel=0.11)


def test_pins_stand_and_the_rest_is_planned():
    devices = [device("gpu", 20), device("phone", 1)]
    assert where(plan(workload(), devices, {"unet": (("phone",),)})) == {"clip": "gpu", "unet": "phone", "vae": "gpu"}
    assert where(plan(workload(), devices, {"vae": (("phone", "gpu"),)}))["vae"] == "gpu"


def test_reasons_name_what_was_left_out_and_what_would_help():
    devices = [device("old", 2), device("new", 20, mbit=100, cold=True), device("watch", 0.01)]
    reasons = "\n".join(plan(workload(), devices).reasons)
    assert "watch is left out: at best" in reasons
    assert "until it has the weights: --place unet=new takes" in reasons


def test_a_tight_budget_is_told_and_kept():
    chosen = plan(workload(), [device("phone", 1, gib=1)])
    assert any("unet streams" in reason for reason in chosen.reasons)
    assert chosen.memory["phone"] <= GIB
    assert chosen.seconds > plan(workload(), [device("phone", 1)]).seconds
    hopeless = plan(workload(), [device("watch", 1, gib=0.001)])
    assert hopeless.seconds is None
    assert any("may not fit" in reason for reason in hopeless.reasons)


def test_a_controlnet_costs_only_its_own_steps():
    def seconds(*args, **settings):
        return plan(workload(*args, **settings), [device("a", 1)]).stages["sampling"]

    controlled = workload(1)
    hint = device("a", 1).job_seconds(Forecaster(controlled, []).cost(*controlled.runs_of("controlnet1")[0]))
    fixed = seconds(0) + hint
    assert seconds(1, control_end=0.25) - fixed == pytest.approx((seconds(1) - fixed) / 4, rel=0.02)


def test_what_is_left_of_a_picture():
    whole = workload(1, control_end=0.25)

    def steps(left):
        return [(phase.calls, len(phase.runs)) for phase, _ in left.runs_of("unet")]

    assert steps(whole.after(3)) == [(2, 2), (15, 1)]
    assert steps(whole.after(12)) == [(8, 1)]
    assert steps(whole.after(20)) == steps(whole.after(25)) == steps(whole.after(45)) == []
    assert whole.after(20).runs_of("vae") and not whole.after(3).runs_of("clip")
    assert workload(pictures=3).after(21).pictures == 2
    assert steps(workload(pictures=3).after(45)) == [(15, 1)]


def test_a_workers_own_forecast_overrules_the_rough_one():
    asked, fast, slow = workload(guided=False), device("fast", 2), device("slow", 1)
    assert where(plan(asked, [fast, slow]))["unet"] == "fast"
    [(phase, _)] = asked.runs_of("unet")
    streaming = replace(fast, fits={PartKey(phase.runs): MemoryFit(GIB // 2, GIB // 2, streamed_bytes=2 * GIB)})
    assert where(plan(asked, [streaming, slow]))["unet"] == "fast+slow"


class TestAfterALoss:
    def moved(self, spares, placement, asked=None, pins=None):
        placement = {module: tuple(workers.split("+")) for module, workers in placement.items()}
        return where(replan(asked or workload(), spares, placement, "gone", "same", pins or {}))

    def test_a_warm_spare_is_preferred_and_nothing_else_moves(self):
        spares = [device("cold", 1, cold=True, mbit=100), device("warm", 1), device("slow", 0.01)]
        moved = self.moved(spares, {"clip": "slow", "unet": "gone", "vae": "slow"})
        assert moved == {"clip": "slow", "unet": "warm", "vae": "slow"}

    def test_a_twin_keeps_the_shape_of_the_step(self):
        spares = [device("a", 20, kernels="same"), device("twin", 20, kernels="same")]
        placement = {"clip": "a", "unet": "a", "vae": "a", "controlnet1": "gone"}
        assert self.moved(spares, placement, workload(1).after(18))["controlnet1"] == "twin"

    def test_a_twin_is_not_worth_any_wait(self):
        spares = [device("fast", 20), device("twin", 0.1, kernels="same")]
        assert self.moved(spares, {"clip": "fast", "unet": "gone", "vae": "fast"})["unet"] == "fast"

    def test_the_users_place_is_kept_while_anybody_is_there(self):
        spares, placement = [device("fast", 20), device("phone", 1)], {"clip": "fast", "unet": "gone", "vae": "fast"}
        assert self.moved(spares, placement, pins={"unet": (("phone",),)})["unet"] == "phone"


devices = st.builds(
    device,
    st.just(""),
    st.sampled_from([0.05, 0.2, 0.25, 1, 1.2, 5, 40]),
    gib=st.sampled_from([0.6, 2, 8]),
    mbit=st.sampled_from([20, 100, 1000, 20000]),
    cold=st.booleans(),
    dtype=st.sampled_from(["f16", "f32"]),
)


def clusters(most):
    return st.lists(devices, min_size=1, max_size=most).map(
        lambda each: [replace(one, name=f"w{index}") for index, one in enumerate(each)]
    )


@given(clusters(4), st.integers(0, 1), st.booleans())
def test_the_search_finds_the_best_placement(cluster, controlnets, guided):
    asked = workload(controlnets, guided=guided)
    forecast, singles = Forecaster(asked, cluster), [(each.name,) for each in cluster]
    pairs = [a + b for a, b in itertools.combinations(singles, 2)]
    best = min(
        forecast(dict(zip(asked.modules, (clip, unet, vae, *controls), strict=True))).seconds
        for clip, unet, vae in itertools.product(singles, singles + pairs, singles)
        for controls in itertools.product({unet, *singles}, repeat=controlnets)
    )
    assert forecast(plan(asked, cluster).placement).seconds <= best * (1 + 3 * WORTH_A_WORKER)


@given(clusters(12), devices, st.integers(0, 2))
def test_another_device_never_slows_the_picture(cluster, extra, controlnets):
    asked = workload(controlnets)
    before, after = plan(asked, cluster), plan(asked, [*cluster, replace(extra, name="extra")])
    assert after.seconds <= before.seconds * (1 + 4 * WORTH_A_WORKER)
    assert plan(asked, cluster[::-1]).placement == before.placement


@given(clusters(64), st.data())
def test_pins_always_hold(cluster, data):
    asked, names = workload(2), [each.name for each in cluster]
    term = st.lists(st.sampled_from(names), min_size=1, unique=True).map(tuple)
    pins = data.draw(st.dictionaries(st.sampled_from(asked.modules), st.tuples(term)))
    chosen = plan(asked, cluster, pins)
    assert tuple(chosen.placement) == asked.modules
    assert all(
        len(chosen.placement[module]) == 1 and chosen.placement[module][0] in pin[0] for module, pin in pins.items()
    )
    assert sum(chosen.stages.values()) == pytest.approx(chosen.seconds)


@pytest.mark.parametrize(("tflops", "gains"), [(100, True), (1, False)])
def test_only_a_fast_card_hides_its_link_by_running_ahead(tflops, gains):
    waiting, ahead = (plan(workload(), [device("card", tflops, mbit=100, runs_ahead=flag)]) for flag in (False, True))
    share = ahead.stages["sampling"] / waiting.stages["sampling"]
    assert share < 0.7 if gains else share == pytest.approx(1)
