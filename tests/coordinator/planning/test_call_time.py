"""What links and a picture's first step add to a forecast."""

from dataclasses import replace

import pytest

from sdnet.planning.forecast import Forecaster
from sdnet.planning.search import SplitPreferences, plan
from sdnet.planning.splits import LAYERS, TOKENS, method_of
from sdnet.runs import PhaseKind
from sdnet_proto.wire import FRAME_BYTES
from support.invented import MBIT, device, transformer, workload

APART = {"clip": ("a",), "unet": ("a",), "vae": ("a",), "controlnet1": ("b",)}


def sampling_seconds(asked, devices, placement):
    return Forecaster(asked, devices)(placement).stages["sampling"]


def pair(tflops, mbit, **traits):
    return [device(name, tflops, mbit=mbit, **traits) for name in "ab"]


def test_residuals_that_fit_one_frame_cross_the_two_links_in_turn():
    asked = workload(1, side=64, guided=False, calls=1000)
    size = Forecaster(asked, []).cost(*asked.runs_of("controlnet1")[0]).output_bytes / 2
    assert size < FRAME_BYTES
    step = sampling_seconds(asked, pair(1000, 10), APART) / 1000
    assert step == pytest.approx(2 * size / (10 * MBIT), rel=0.2)


def test_many_frames_cross_both_cables_at_once_but_take_turns_on_wifi():
    asked = workload(1, calls=1000)
    one_way = Forecaster(asked, []).cost(*asked.runs_of("controlnet1")[0]).output_bytes / 2 / (100 * MBIT)
    assert one_way < sampling_seconds(asked, pair(1000, 100), APART) / 1000 < 1.4 * one_way
    assert sampling_seconds(asked, pair(1000, 100, wifi=True), APART) / 1000 == pytest.approx(2 * one_way, rel=0.05)


def test_a_controlnets_hint_is_paid_once_on_its_own_worker():
    devices = [device("a", 1000, mbit=1e6), device("b", 0.01, mbit=1e6)]
    asked = workload(1)
    hint = devices[1].job_seconds(Forecaster(asked, []).cost(*asked.runs_of("controlnet1")[0]))
    one, two = (sampling_seconds(workload(1, calls=calls), devices, APART) for calls in (1, 2))
    assert hint > 1 and one - (two - one) == pytest.approx(hint, rel=0.01)


def test_guidance_halves_share_the_air():
    halves = {"clip": ("a",), "unet": ("a", "b"), "vae": ("a",)}
    cables, wifi = (sampling_seconds(workload(calls=1000), pair(1e4, 1, wifi=each), halves) for each in (False, True))
    assert wifi == pytest.approx(2 * cables, rel=0.05)


def test_a_batch_by_layers_sends_each_activation_through_the_air_twice():
    whole = transformer(pictures=64)
    asked = replace(whole, phases=tuple(phase for phase in whole.phases if phase.stage == PhaseKind.SAMPLING))

    def seconds(**traits):
        devices = pair(1000, 10, **traits)
        return plan(asked, devices, {"unet": (("a",), ("b",))}, SplitPreferences({"unet": LAYERS})).stages["sampling"]

    assert seconds(wifi=True) == pytest.approx(2 * seconds(hub_bytes_per_second=10 * MBIT), rel=0.1)


@pytest.mark.parametrize(("weights_per_second", "method"), [(7e9, TOKENS), (0.1e9, "")])
def test_a_slow_worker_takes_tokens_if_a_pass_over_its_weights_is_cheap(weights_per_second, method):
    fast = device("a", 0.12, mbit=700)
    fast = replace(fast, speed=replace(fast.speed, rounded_weights_per_second=weights_per_second))
    slow = replace(fast, name="b", speed=fast.speed.at_duty(0.3))
    asked = transformer("z-image", side=256, guided=True, calls=20)
    assert method_of(plan(asked, [fast, slow]).placement["unet"]) == method
