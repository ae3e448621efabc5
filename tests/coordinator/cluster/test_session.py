"""Whole pictures of the demo model on three real workers."""

import json
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from sdnet import Cancelled, Control, Options, Pipeline, SdnetError
from sdnet.cli.main import main
from sdnet.cluster import Assignment, NoWorker, Plan, planner
from sdnet.context import Cancellation, Events
from sdnet.remote import WorkerClient
from sdnet.trace import Trace
from sdnet_proto import graph_cache
from sdnet_proto.errors import DeviceError
from support.trials import edges
from support.workers import Worker, start_workers, wait_until

PLAIN = Options(prompt="a red house at sunset", model="demo", steps=3, type="f32")
CONTROLS = (Control("demo", edges(), 0.7), Control("demo", edges().rotate(90), 0.5, end=0.5))
CONTROLLED = replace(PLAIN, controls=CONTROLS)


class Heard(Events):
    def __init__(self, at_step=None):
        self.warnings, self.decisions, self.stages, self._at_step = [], [], set(), at_step

    def decision(self, worker, text, warning=False):
        (self.warnings if warning else self.decisions).append(text)

    def progress(self, worker, stage, done, total):
        self.stages.add(stage)

    def step(self, step):
        if self._at_step and step.done == 1:
            self._at_step()


def psnr(a, b):
    error = np.mean((np.asarray(a.image, float) - np.asarray(b.image, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


@pytest.fixture(scope="module")
def workers():
    with start_workers(*(Worker(name=name, args=["-t", 1]) for name in "abc")) as started:
        yield {worker.name: worker for worker in started}


@pytest.fixture(scope="module")
def plain(pipeline):
    return pipeline.generate(PLAIN, place="a")


@pytest.fixture(scope="module")
def controlled(pipeline):
    return pipeline.generate(CONTROLLED, place="a")


def rejoin(pipeline, worker):
    worker.restart()
    wait_until(lambda: len(pipeline.cluster.roster.workers()) == 3, what="the worker to rejoin")


def test_later_modules_travel_and_load_while_earlier_ones_compute(pipeline, plain):
    trace = Trace()
    result = pipeline.generate(replace(PLAIN, steps=12), place="a,vae=c", trace=trace)
    spans = [event for event in trace.events() if event["ph"] == "X"]
    last_step = max(span["ts"] for span in spans if span["name"] == "unet")
    assert all(next(s["ts"] for s in spans if s["name"] == name) < last_step for name in ("upload vae", "load vae"))
    assert result.statistics["weight_bytes_sent"] > 0


def test_a_warm_picture_measures_nothing_and_sends_no_weights(pipeline, plain, monkeypatch):
    for name in ("speed", "link", "status", "held", "graph"):
        monkeypatch.setattr(WorkerClient, name, None)
    again = pipeline.generate(PLAIN, place="a")
    assert again.image.tobytes() == plain.image.tobytes()
    assert again.statistics["weight_bytes_sent"] == 0
    report = again.statistics["workers"]["a"]
    assert 0 < report["largest_buffer_bytes"] <= report["peak_bytes"]
    assert report["predicted_peak_bytes"] == pytest.approx(report["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    "place",
    [
        "a,controlnet=b",
        "a,controlnet1=b,controlnet2=c",
        "a+b",
        "a,unet=a+b,controlnet1=c,controlnet2=a",
        "a,controlnet=b+c",
    ],
)
def test_every_split_draws_the_same_picture(pipeline, plain, controlled, place):
    assert psnr(plain, controlled) < 40
    assert psnr(pipeline.generate(CONTROLLED, place=place), controlled) > 55


def test_controlnets_on_one_worker_send_one_set_of_residuals_in_their_type(pipeline, plain):
    def received(options):
        result = pipeline.generate(options, place="a,controlnet=b")
        return result.statistics["bytes_received"] - plain.statistics["bytes_received"]

    one = received(replace(PLAIN, controls=CONTROLS[:1]))
    assert received(CONTROLLED) == pytest.approx(one, rel=0.02)
    assert received(replace(PLAIN, controls=(replace(CONTROLS[0], end=0.34),))) < 0.7 * one
    assert received(replace(PLAIN, controls=CONTROLS[:1], type="f16")) < 0.52 * one


def test_without_guidance_the_second_worker_rests(pipeline):
    result = pipeline.generate(replace(PLAIN, cfg_scale=1), place="a,unet=a+b")
    assert result.statistics["plan"]["unet"] == list(result.statistics["workers"]) == ["a"]


def test_places_by_address_kind_and_device(pipeline, workers, plain):
    part = pipeline.cluster.roster.workers()[0].device.name[2:9].upper()
    result = pipeline.generate(PLAIN, place=f"clip={workers['b'].address},unet=opencl,vae={part}")
    assert result.statistics["plan"]["clip"] == ["b"]
    assert set(result.statistics["workers"]) <= set("abc")
    assert psnr(result, plain) > 55


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("unet=opencl:7", r"no place 'opencl:7'. Workers within reach: a"),
        ("unet=a+a", "needs two workers"),
        ("controlnet2=a", "has 0 of --control-net"),
    ],
)
def test_places_that_cannot_be(pipeline, place, cause):
    with pytest.raises(SdnetError, match=cause):
        pipeline.generate(PLAIN, place=place)


def test_tiles_when_asked(pipeline, plain):
    heard = Heard()
    tiled = pipeline.generate(replace(PLAIN, vae_tiling=True), heard, place="a")
    assert 15 < psnr(tiled, plain) < 60
    assert "tiles" in heard.stages and any("tiles of 64 pixels, as asked" in text for text in heard.decisions)


def test_a_small_worker_tiles_the_vae_and_a_full_one_is_passed_over(workers):
    small = Worker(name="small", args=["--max-memory", "11M"])
    full = Worker(name="full", args=["--cache-size", "100K"])
    with start_workers(small, full), Pipeline([small.address, full.address], discover=False) as pipeline:
        pipeline.cluster.roster.connect(workers["a"].address)
        heard = Heard()
        result = pipeline.generate(replace(PLAIN, width=256, height=256, steps=1), heard, place="a,vae=small")
        assert result.image.size == (256, 256)
        assert any("blended tiles" in text and "needs" in text for text in heard.warnings)
        assert any("tiles" in measure for measure in result.statistics["workers"]["small"]["measures"])

        with pytest.raises(SdnetError, match="cache"):
            pipeline.generate(PLAIN, place="a,unet=full")
        placement = {"clip": ("a",), "unet": ("full",), "vae": ("a",)}
        chosen = Assignment.of(Plan(placement), pipeline.cluster.roster.workers())
        with mock.patch.object(pipeline.cluster.planner, "assign", return_value=chosen):
            [move] = pipeline.generate(PLAIN, place="a,unet=opencl").statistics["failovers"]
        assert move["worker"] == "full"
        later = pipeline.generate(replace(PLAIN, steps=2), place="a,unet=opencl").statistics
        assert not later["failovers"] and later["plan"]["unet"] != ["full"]


def test_two_pictures_that_feed_each_other_do_not_deadlock(pipeline, controlled):
    results = []
    places = ("a,controlnet=b", "b,controlnet=a")
    threads = [
        threading.Thread(target=lambda p=p: results.append(pipeline.generate(CONTROLLED, place=p))) for p in places
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert [psnr(result, controlled) > 55 for result in results] == [True, True]


def test_cancelling_leaves_the_workers_ready(pipeline, controlled):
    stop = Cancellation()
    soon = threading.Timer(0.02, stop.cancel)
    with pytest.raises(Cancelled):
        pipeline.generate(replace(CONTROLLED, steps=500), Heard(soon.start), place="a,controlnet=b", cancellation=stop)
    wait_until(lambda: not any(worker.status().queued for worker in pipeline.cluster.roster.workers()))
    assert pipeline.generate(CONTROLLED, place="a").image.tobytes() == controlled.image.tobytes()


def test_the_graphs_on_a_worker_are_bounded(pipeline, plain, monkeypatch):
    monkeypatch.setattr(graph_cache, "NODES_KEPT", 3 * graph_cache.LEAST_NODES)
    with Pipeline([worker.address for worker in pipeline.cluster.roster.workers()], discover=False) as other:
        released = []
        monkeypatch.setattr(WorkerClient, "release", lambda worker, handle: released.append(handle))
        for options in (PLAIN, replace(PLAIN, cfg_scale=1), PLAIN):
            last = other.generate(options, place="a")
    assert len(released) >= 4 and last.image.tobytes() == plain.image.tobytes()


def test_plan_and_workers_commands(workers, plain, capsys, monkeypatch):
    monkeypatch.setattr("sdnet.remote.Roster.local_devices", lambda *_: [])  # spares the import of torch
    flags = [word for worker in workers.values() for word in ("--worker", worker.address)]
    assert main(["plan", "-m", "demo", "--place", "vae=c", "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["plan"]["vae"] == ["c"] and plan["seconds"] == pytest.approx(sum(plan["stages"].values()))
    assert plan["workers"]["c"]["predicted_peak_bytes"] > 0
    assert main(["plan", "a boat", "-m", "demo", "-o", "x.png", "--place", "vae=c", *flags]) == 0
    assert "vae on c: as placed" in capsys.readouterr().out

    assert main(["workers", "--json", *flags]) == 0
    listed = {worker["name"]: worker for worker in json.loads(capsys.readouterr().out)["workers"]}
    assert "demo unet" in listed["a"]["models"] and listed["b"]["budget_bytes"] > 0
    assert main(["workers", *flags]) == 0
    assert workers["c"].address in capsys.readouterr().out


def test_no_failover_keeps_a_pin_but_only_while_it_is_needed(pipeline, workers, plain):
    strict = replace(PLAIN, failover=False)
    finished_with = pipeline.generate(strict, Heard(workers["c"].kill), place="a,clip=c")
    assert finished_with.image.tobytes() == plain.image.tobytes()
    assert finished_with.statistics["plan"]["clip"] == ["c"] and not finished_with.statistics["failovers"]
    rejoin(pipeline, workers["c"])
    with pytest.raises(SdnetError, match="c was lost, and --no-failover forbids moving unet"):
        pipeline.generate(strict, Heard(workers["c"].kill), place="a,unet=c")


def test_a_local_worker_that_dies_is_started_again(plain):
    with Pipeline(discover=False, threads=1) as pipeline:

        def kill():
            (worker,) = pipeline.cluster.roster.workers()
            worker.process.kill()

        result = pipeline.generate(replace(PLAIN, place="opencl", failover=False), Heard(kill))
    assert result.image.tobytes() == plain.image.tobytes()
    assert [move["worker"] for move in result.statistics["failovers"]] == ["local-opencl"]


def test_with_no_worker_left_a_picture_waits_for_one(workers, plain, monkeypatch):
    def no_device(roster, device):
        raise DeviceError("this machine has no device")

    class Rescue(Heard):
        def decision(self, worker, text, warning=False):
            if "waiting" in text:
                only.restart()

    monkeypatch.setattr("sdnet.remote.Roster.local", no_device)
    only = workers["b"]
    with Pipeline([only.address], discover=False) as pipeline:
        assert pipeline.generate(PLAIN, Rescue(only.kill)).image.tobytes() == plain.image.tobytes()

        monkeypatch.setattr(planner, "REJOIN_SECONDS", 0.2)
        with pytest.raises(NoWorker, match=r"b was lost, and there is no worker within reach.*has no device"):
            pipeline.generate(PLAIN, Heard(only.kill))
