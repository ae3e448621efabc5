"""The plan's memory beside what the workers' devices measure."""

from dataclasses import replace

import pytest

from sdnet import Control, Options, Pipeline
from sdnet.remote import WorkerClient
from sdnet_proto.sizes import KIB, MIB
from support.trials import edges
from support.workers import Worker, start_workers

PLAIN = Options(prompt="a house", model="demo", steps=2, type="f32", place="opencl")
CONTROLLED = replace(PLAIN, controls=(Control("demo", edges()),))
CASES = {
    "roomy": (replace(CONTROLLED, hires=True, hires_scale=1.5), {}, None),
    "bands": (PLAIN, {"max_alloc": 512 * KIB}, "in bands"),
    "streaming": (CONTROLLED, {"max_memory": 10 * MIB}, "are streamed"),
    "tiles": (replace(PLAIN, width=256, height=256), {"max_memory": 11 * MIB}, "blended tiles"),
}


@pytest.mark.parametrize(("options", "limits", "measure"), CASES.values(), ids=CASES)
def test_the_forecast_is_within_a_tenth_of_the_measured_peak(options, limits, measure):
    with Pipeline(discover=False, **limits) as pipeline:
        plan = pipeline.plan(options)
        [worker] = pipeline.cluster.roster.workers()
        worker.reset_peak()  # measuring its speed took memory too
        report = pipeline.generate(options).statistics["workers"][worker.name]
    assert any(measure in text for text in report["measures"]) if measure else not report["measures"]
    assert plan.memory[worker.name] == pytest.approx(report["peak_bytes"], rel=0.1)
    for said, done in (("streams", "are streamed"), ("in tiles", "blended tiles")):
        assert any(said in reason for reason in plan.reasons) == any(done in text for text in report["measures"])


def test_a_picture_waits_for_forecasts_only_where_memory_is_tight(monkeypatch):
    asked, forecast = [], WorkerClient.forecast
    monkeypatch.setattr(WorkerClient, "forecast", lambda worker, *rest: asked.append(worker) or forecast(worker, *rest))
    small, large = Worker(name="small", args=["--max-memory", "10M"]), Worker(name="large")
    with start_workers(small, large), Pipeline([small.address, large.address], discover=False) as pipeline:
        pipeline.generate(replace(PLAIN, place="unet=small,vae=large"))
    assert {worker.name for worker in asked} == {"small"}
