"""Which of a device's measured rates price which layers."""

from dataclasses import replace

import pytest

from sdnet.cluster.survey import in_type
from sdnet.planning.cost import cost_of, cost_of_share
from sdnet.planning.parts import main_run
from sdnet.runs import graph_of
from sdnet_proto.reports import Speed
from support.invented import device, transformer, workload

PHONE = device("phone", 1)


def step_of(asked):
    phase, run = main_run(asked, "unet")
    return cost_of(graph_of(run.blueprint), phase.stage)


def with_rates(**rates):
    return replace(PHONE, speed=replace(PHONE.speed, **rates))


@pytest.mark.parametrize(("quantise", "kind"), [("q4_0", "rounded"), ("q8_0", "quantised"), (None, "wide")])
def test_a_transformer_is_priced_at_the_rate_of_its_kind_of_matrix(quantise, kind):
    step = step_of(transformer(quantise=quantise))
    seconds = PHONE.compute_seconds(step)
    assert seconds == pytest.approx(step.work.flops / 1e12, rel=0.05)
    assert with_rates(**{f"{kind}_flops": 0.5e12}).compute_seconds(step) > 1.8 * seconds
    assert with_rates(linear_flops=0.5e12, attention_flops=0.5e12).compute_seconds(step) < 1.01 * seconds


def test_stable_diffusion_needs_no_wide_rates_and_a_transformer_can_do_without():
    asked = workload()
    assert not any(cost_of(graph_of(run.blueprint), p.stage).work.is_wide for p in asked.phases for run in p.runs)
    step = step_of(transformer())
    unmeasured = replace(PHONE, speed=Speed("f16", 1e12, 1e12, 1e12, 5e10, 5e-6, 2e9))
    assert step.work.is_wide
    assert unmeasured.compute_seconds(step) == pytest.approx(PHONE.compute_seconds(step), rel=0.2)


def test_a_forced_type_gains_nothing_from_8_bit_products():
    step = step_of(transformer())
    quick = with_rates(rounded_flops=3e12)
    assert in_type(quick, "auto", "opencl").compute_seconds(step) < 0.6 * PHONE.compute_seconds(step)
    assert in_type(quick, "f16", "opencl").compute_seconds(step) == PHONE.compute_seconds(step)


def test_each_pass_over_a_share_reads_all_the_weights():
    step = step_of(transformer())
    whole = PHONE.compute_seconds(step)
    one_pass = PHONE.compute_seconds(cost_of_share(step, 0))
    assert one_pass == pytest.approx(step.parameters / PHONE.speed.rounded_weights_per_second, rel=0.1)
    assert PHONE.compute_seconds(cost_of_share(step, 0.25, 3)) == pytest.approx((whole - one_pass) / 4 + 3 * one_pass)


def test_a_duty_slows_all_computing_alike():
    step = step_of(transformer())
    resting = replace(PHONE, speed=PHONE.speed.at_duty(0.4))
    assert resting.compute_seconds(step) == pytest.approx(PHONE.compute_seconds(step) / 0.4)
