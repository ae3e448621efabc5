"""A split by patches on three real workers, against the same patches on one, and against the exact picture."""

import json
import threading
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest

from sdnet import Cancelled, Options, Pipeline, SdnetError
from sdnet.cli.main import main
from sdnet.cli.saved import still_valid
from sdnet.cluster.patch_pipeline import PatchPipeline
from sdnet.context import Cancellation, Events
from sdnet.jobs import JobQueue
from sdnet.planning.parts import blueprint_of, cut
from sdnet.records.from_image import options_from_picture
from sdnet.runs import graph_of
from sdnet.trace import Trace
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine import Engine
from support.pipefusion import assert_is_pipefusion
from support.pixels import blotches, psnr
from support.small_transformers import FAMILIES, write_files, write_folder
from support.workers import Worker, start_workers, wait_until

SAME = 70  # dB
THREE = "a,unet=a+c+b"


class AtStep(Events):
    def __init__(self, step=0, act=None):
        self.warnings, self._step, self._act = [], step, act

    def decision(self, worker, text, warning=False):
        self.warnings += [text] * warning

    def step(self, step):
        if step.done == self._step:
            self._act()


@pytest.fixture(scope="module")
def workers():
    with start_workers(*(Worker("cpu", name, args=["-t", 1]) for name in "abc")) as started:
        yield {worker.name: worker for worker in started}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = cache(lambda family: write_folder(tmp_path_factory.mktemp(family), family))
    base = Options(prompt="a lighthouse", width=64, height=96, steps=4, type="f32", patches=3, exact_steps=1)
    return lambda family="z-image", **changes: replace(base, model=folder(family), **changes)


@pytest.fixture(scope="module")
def engine():
    return Engine(open_backend("cpu", 1))


def together(pipeline, options, events=None, **others):
    return pipeline.generate(replace(options, split="patches"), events, place=THREE, **others)


def alone(pipeline, options, **changes):
    return pipeline.generate(replace(options, **changes), place="a").image


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_references_and_uneven_guidance(pipeline, small, engine, family, monkeypatch):
    monkeypatch.setattr("sdnet.families.qwen_image.model.REFERENCE_SIDE", 96)
    references = () if family in ("z-image", "krea2", "anima") else (blotches(1),)
    options = small(family, cfg_scale=2, negative_prompt="blurry, " * 45, ref_image=references)
    exact, result = alone(pipeline, options, patches=None), together(pipeline, options)
    assert result.statistics["splits"]["unet"]["method"] == "patches" and not result.pictures[0].exact_at
    assert 20 < psnr(result.image, exact) < SAME
    [(_, run)] = pipeline.prepare(options).tasks[0].workload.runs_of("unet")
    assert_is_pipefusion(engine, run.blueprint, 2, (1, 1), steps=1)


def test_with_every_step_exact_it_is_one_workers_picture_and_keeps_no_old_keys(pipeline, small):
    result = together(pipeline, small(exact_steps=None))
    assert result.options.exact_steps == 4 and result.statistics["splits"]["unet"]["method"] == "patches"
    assert psnr(result.image, alone(pipeline, small(), patches=None)) > SAME
    [(phase, _)] = pipeline.prepare(small(exact_steps=None)).tasks[0].workload.runs_of("unet")
    assert not any(graph_of(blueprint_of(part)).slots for part in cut(phase, {"unet": ("a",)}))


@pytest.mark.parametrize(
    "changes",
    [
        {"sampling_method": "euler_a"},
        {"sampling_method": "dpm++3m_sde"},
        {"sampling_method": "uni_pc", "steps": 6},
        {"init_img": blotches(1), "mask": blotches(2).convert("L"), "steps": 6},
        {"hires": True, "hires_steps": 3, "exact_at": (3, 6)},
    ],
    ids=lambda changes: str(next(iter(changes.items())))[:40],
)
def test_a_step_that_begins_early_is_given_what_a_step_that_waits_is(pipeline, small, changes, monkeypatch):
    early = together(pipeline, small(**changes))
    step = PatchPipeline.step
    monkeypatch.setattr(PatchPipeline, "step", lambda self, call, _, context: step(self, call, None, context))
    assert psnr(early.image, alone(pipeline, small(**changes))) > SAME


def test_the_next_steps_patches_have_started_when_a_step_ends_and_each_run_is_traced(pipeline, small):
    trace, sent_by_step_two = Trace(), []
    with mock.patch.object(PatchPipeline, "_start", autospec=True, side_effect=PatchPipeline._start) as start:
        together(pipeline, small(steps=3), AtStep(2, lambda: sent_by_step_two.append(start.call_count)), trace=trace)
    assert sent_by_step_two == [1 + 2 * 3]
    runs = Counter(each["name"] for each in trace.events() if each["ph"] == "X")
    assert [count for name, count in runs.items() if name.startswith("unet (block")] == [1 + 2 * 3] * 3


def test_a_lost_worker_costs_one_exact_step_and_the_record_repeats_that_on_one_worker(
    pipeline, workers, small, tmp_path, capsys
):
    options, heard = small(steps=8, output=tmp_path / "drawn.png"), AtStep(3, workers["c"].kill)
    result = together(pipeline, options, heard)
    workers["c"].restart()
    [exact_at] = result.pictures[0].exact_at
    assert exact_at in (4, 5) and len(result.step_seconds) == 8 and len(result.statistics["plan"]["unet"]) == 2
    assert any(f"step {exact_at} was exact" in warning for warning in heard.warnings)
    again = ["generate", "--from", tmp_path / "drawn.png", "--worker", workers["b"].address, "--place", "b"]
    assert main([*map(str, again), "-o", str(tmp_path / "again.png"), "--json"]) == 0
    assert psnr(json.loads(capsys.readouterr().out)["images"][0], result.image) > SAME
    assert psnr(alone(pipeline, options, output=None), result.image) < SAME
    wait_until(lambda: len(pipeline.cluster.roster.workers()) == 3, what="the worker to rejoin")


def test_pictures_that_take_the_state_from_each_other_both_finish_as_recorded(pipeline, workers, small):
    options, results = small(steps=8), []

    def intrude():
        with Pipeline([worker.address for worker in workers.values()], discover=False) as other:
            results.append(other.generate(replace(options, seed=7), Events(), place="a"))

    results.append(pipeline.generate(options, AtStep(3, intrude), place="a"))
    assert [len(result.pictures[0].exact_at) for result in results] == [0, 1]
    assert psnr(results[0].image, alone(pipeline, options, seed=7)) > SAME
    assert psnr(results[1].image, alone(pipeline, options, exact_at=results[1].pictures[0].exact_at)) > SAME


def test_a_batch_and_a_queue_give_each_picture_as_it_is_alone(pipeline, small):
    options = small(split="patches", place=THREE)
    expected = [alone(pipeline, small(), seed=seed) for seed in (42, 43)]
    batch = pipeline.generate(replace(options, batch_count=2)).pictures
    with JobQueue(pipeline, bulk=True) as queue:
        jobs = [queue.submit(replace(options, seed=seed)) for seed in (42, 43)]
        queued = [job.result(120).pictures[0] for job in jobs]
    for picture, image in zip([*batch, *queued], 2 * expected, strict=True):
        assert psnr(picture.image, image) > SAME and not picture.exact_at


def test_rounded_activations_change_the_picture_less_than_the_patches_do(pipeline, tmp_path, monkeypatch):
    files = write_files(tmp_path, "klein", "Q4_0")
    options = Options(prompt="a lighthouse", width=64, height=96, steps=3, patches=3, exact_steps=1, **files)
    monkeypatch.setattr("sdnet.planning.balancing.WORTH_A_TRANSFER", -1)  # as on a slow link
    result, unrounded = together(pipeline, options), alone(pipeline, options)
    assert result.statistics["splits"]["unet"]["sends"] == "activations in 8 bits"
    assert SAME > psnr(result.image, unrounded) > psnr(alone(pipeline, options, patches=None), unrounded) + 6


def test_from_keeps_a_picture_exact_or_in_patches_unless_a_flag_says_otherwise(pipeline, small, tmp_path):
    together(pipeline, small(output=tmp_path / "drawn.png", exact_at=(3,)))

    def settings(**changes):
        options = options_from_picture(tmp_path / "drawn.png", changes)
        return options.patches, options.exact_steps, options.exact_at

    assert settings() == settings(split="patches") == (3, 1, (3,))
    assert settings(steps=20) == (3, None, ()) and settings(split="layers") == (None, None, ())
    assert still_valid({"split": "patches", "place": "a"}, {"from": "exact.png"}) == {"place": "a"}


def test_cancelling_leaves_the_workers_ready(pipeline, small):
    stop = Cancellation()
    with pytest.raises(Cancelled):
        together(pipeline, small(steps=500), AtStep(2, threading.Timer(0.01, stop.cancel).start), cancellation=stop)
    wait_until(lambda: not any(worker.status().queued for worker in pipeline.cluster.roster.workers()))
    assert psnr(together(pipeline, small()).image, alone(pipeline, small())) > SAME


def test_what_cannot_be_drawn_in_patches_says_why(pipeline, small, caplog):
    asked = small(split="patches")
    refusals = {
        "the sampler heun calls the denoiser twice in a step.*choose from euler, euler_a, lms": {
            "sampling_method": "heun"
        },
        "the sampler dpm2 calls": {"hires": True, "hires_sampling_method": "dpm2"},
        "the denoiser of demo is not a transformer": {"model": "demo"},
        "tiles keep every worker busy": {"init_img": blotches(1), "tiled": True, "width": 2048, "height": 2048},
        "--split tokens cannot be used, since the picture is drawn in --patches": {"split": "tokens"},
    }
    for cause, changes in refusals.items():
        with pytest.raises(SdnetError, match=cause):
            pipeline.prepare(replace(asked, **changes))
    heard = AtStep()
    pipeline.generate(replace(asked, exact_steps=9), heard, place="a")
    assert "every step is exact, and patches save no time" in caplog.text
    assert any("--split patches has no effect" in text for text in heard.warnings)
    heard = AtStep()
    pipeline.generate(asked, heard, place="a")
    assert any("--split patches changes the picture and saves no time" in text for text in heard.warnings)
