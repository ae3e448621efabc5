"""One denoiser on three real workers, by layers and by tokens, against the same picture on one."""

import json
import threading
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest

from sdnet import Cancelled, Control, Options, Pipeline, SdnetError
from sdnet.cli.main import main
from sdnet.cluster import Assignment, Plan, failover
from sdnet.context import Cancellation, Events
from sdnet.families import Prompts, krea2
from sdnet.jobs import JobQueue
from sdnet.planning import balancing
from sdnet.planning.sequence_parallel import tokens_of
from sdnet.planning.splits import TOKENS, ModuleSplit, Transfer
from sdnet.remote import ShareRun
from sdnet.remote.connection import Interrupted
from sdnet.runs import graph_of
from sdnet.trace import Trace
from support.pixels import blotches, psnr
from support.small_transformers import FAMILIES, save, state, write_files, write_folder
from support.trials import edges
from support.workers import Worker, start_workers, wait_until

DEMO = Options(prompt="a red house at sunset", model="demo", steps=3, type="f32")
SAME = 70  # dB. Other shapes take other kernels, which round differently


class Heard(Events):
    def __init__(self, at_step=None, step=1):
        self.texts, self.seeds, self._at_step, self._step = [], [], at_step, step

    def decision(self, worker, text, warning=False):
        self.texts += [text] * (warning or not worker)

    def step(self, step):
        if self._at_step and step.done == self._step:
            self._at_step, act = None, self._at_step
            act()

    def picture(self, picture):
        self.seeds.append(picture.seed)


@pytest.fixture(scope="module")
def workers():
    kinds = {"a": "cpu", "b": "opencl", "c": "opencl"}
    with start_workers(*(Worker(kind, name, args=["-t", 1]) for name, kind in kinds.items())) as started:
        yield {worker.name: worker for worker in started}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = cache(lambda family: write_folder(tmp_path_factory.mktemp(family), family))
    base = Options(prompt="a lighthouse", width=96, height=64, steps=3, type="f32")
    return lambda family="z-image", **changes: replace(base, model=folder(family), **changes)


@pytest.fixture(scope="module")
def alone(pipeline):
    drawn = {}
    return lambda options: (
        drawn.get(repr(options)) or drawn.setdefault(repr(options), pipeline.generate(options, place="a"))
    )


def rejoin(pipeline, worker):
    worker.restart()
    wait_until(lambda: len(pipeline.cluster.roster.workers()) == 3, what="the worker to rejoin")


def spans(trace, start):
    return [each for each in trace.events() if each["ph"] == "X" and each["name"].startswith(start)]


def test_each_worker_is_sent_only_its_layers_and_the_next_command_sends_nothing(workers, capsys, tmp_path):
    flags = [word for worker in workers.values() for word in ("--worker", worker.address)]
    asked = ["a house", "-m", "demo", "--steps", "2", "--place", "a,unet=a+b+c", "--split", "layers", *flags]

    def report(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    first, second = (report("generate", *asked, "-o", str(tmp_path)) for _ in range(2))
    assert first["plan"]["unet"] == list("abc") and first["splits"]["unet"]["method"] == "layers"
    assert second["splits"] == first["splits"] == report("plan", *asked)["splits"] and not second["weight_bytes_sent"]

    listed = {each["name"]: each for each in report("workers", *flags)["workers"]}
    for name, part in first["splits"]["unet"]["parts"].items():
        assert f"demo unet ({part})" in listed[name]["parts"] and "demo unet" not in listed[name]["models"]
    assert sum(each["cache_bytes"] for each in listed.values()) == first["weight_bytes_sent"]
    assert main(["plan", *asked]) == main(["workers", *flags]) == 0
    assert capsys.readouterr().out.count(f"unet ({first['splits']['unet']['parts']['b']})") == 3


@pytest.mark.parametrize("place", ["a,unet=b+a+c", "c,unet=a+b,controlnet=b+c,clip=b+a", "a,controlnet=c+b"])
def test_a_unet_its_controlnets_and_its_encoder_by_layers(pipeline, alone, place):
    options = replace(DEMO, controls=(Control("demo", edges(), 0.7), Control("demo", edges().rotate(90), end=0.5)))
    result = pipeline.generate(replace(options, split="layers"), place=place)
    assert psnr(result.image, alone(options).image) > SAME
    named = {item.partition("=")[0] for item in place.split(",") if "+" in item}
    assert {
        module.rstrip("12") for module, each in result.statistics["splits"].items() if each["method"] == "layers"
    } == named


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("split", ["layers", "tokens"])
def test_every_family_with_references_and_uneven_guidance(pipeline, small, alone, family, split, monkeypatch):
    monkeypatch.setattr("sdnet.families.qwen_image.model.REFERENCE_SIDE", 96)
    references = () if family in ("z-image", "krea2", "anima") else (blotches(1),)
    options = small(family, steps=2, cfg_scale=2, negative_prompt="blurry, " * 45, ref_image=references)
    trace, place = Trace(), "a,unet=b+a" + ",clip=b+a" * (split == "layers" and family in ("z-image", "krea2"))
    result = pipeline.generate(replace(options, split=split), place=place, trace=trace)
    assert psnr(result.image, alone(options).image) > SAME
    parts = result.statistics["splits"]["unet"]["parts"]
    assert list(parts) == ["b", "a"] and all(spans(trace, f"unet ({part})") for part in parts.values())


def test_krea_sends_its_keys_and_values_unrepeated():
    model = krea2.FAMILY.synthetic("krea2")
    [step] = model.step(model.parse(Prompts("a lighthouse", None)), 128, 128, {})
    *blocks, _, _ = tokens_of(graph_of(step.blueprint)).rounds
    assert [each.elements for each in blocks] == [2 * (4096 + 64) * 12 * 128] * 28


def test_workers_of_different_half_types_share_tokens_in_sixteen_bits(pipeline, small, alone):
    wide, narrow = (
        pipeline.generate(small(split="tokens", type=each), place="a,unet=a+b+c") for each in ("f32", "f16")
    )
    assert psnr(wide.image, alone(small()).image) > SAME and psnr(narrow.image, wide.image) > 35
    if narrow.statistics["workers"]["a"]["types"]["unet"] != "f32":
        assert narrow.statistics["bytes_received"] < 0.6 * wide.statistics["bytes_received"]


def test_a_quantised_model_sends_a_byte_a_value_and_half_of_that_as_inputs(pipeline, tmp_path, monkeypatch):
    options = Options(prompt="a lighthouse", width=96, height=64, steps=2, **write_files(tmp_path, "klein", "Q4_0"))
    expected = pipeline.generate(options, place="b").image

    def received(transfer):
        split = ModuleSplit("bc", TOKENS, (32, 32), transfer=transfer)
        monkeypatch.setattr("sdnet.planning.groups.split_by_tokens", lambda *_: split)
        pipeline.cluster.planner.cache.clear()
        result = pipeline.generate(replace(options, split="tokens"), place="b,unet=b+c")
        assert psnr(result.image, expected) > 45
        item_bytes = 4 if result.statistics["workers"]["c"]["types"]["unet"] == "f32" else 2
        return result.statistics["bytes_received"], item_bytes

    (plain, item_bytes), (keys, _), (inputs, _) = map(received, [Transfer(), Transfer(True), Transfer(True, True, 2)])
    exchanged = 2 * 5 * (512 + 24) * 2 * 64  # values, in two steps of five blocks
    assert plain - keys == pytest.approx((item_bytes - 1) * exchanged, rel=0.03)
    assert 0.35 * exchanged < keys - inputs < 0.5 * exchanged


@pytest.mark.parametrize(("split", "factor"), [("layers", 2**13), ("tokens", 2**12 * 3)])
def test_a_part_that_overflows_f16_is_scaled_down_and_run_again(pipeline, small, alone, tmp_path, split, factor):
    large = {
        name: value * np.float16(factor if ".w2." in name or ".w3." in name else 1)
        for name, value in state("z-image", "transformer").items()
    }
    files = write_files(tmp_path, "z-image") | {"diffusion_model": save(tmp_path / "large.safetensors", large)}
    options, said = Options(prompt="a lighthouse", width=96, height=64, steps=3, type="f32", **files), []
    heard = Events()
    heard.decision = lambda worker, text, warning=False: said.append(text)
    result = pipeline.generate(replace(options, split=split, type="f16"), heard, place="a,unet=b+c")
    assert psnr(result.image, alone(options).image) > 45 and result.statistics["splits"]["unet"]["method"] == split
    assert any("scaled further down" in text for text in said) and not any("now runs in" in text for text in said)


def test_a_share_beyond_a_workers_buffer_limit_is_computed_in_bands(workers, small, alone, monkeypatch):
    monkeypatch.setattr(balancing, "CHUNKS", (1,))  # A chunk of the share would fit in one buffer.
    options = small(width=512, height=512, steps=1)
    narrow = [Worker("opencl", name, args=["-t", 1, "--max-alloc", "400K"]) for name in ("x", "y")]
    with start_workers(*narrow), Pipeline([each.address for each in (workers["a"], *narrow)], discover=False) as own:
        result = own.generate(replace(options, split="tokens"), place="a,unet=x+y")
    parts = result.statistics["splits"]["unet"]["parts"]
    used = result.statistics["workers"][max(parts, key=lambda name: int(parts[name].split("%")[0]))]
    assert used["largest_buffer_bytes"] <= 400 << 10 and any("bands" in measure for measure in used["measures"])
    assert psnr(result.image, alone(options).image) > SAME


def test_a_batch_by_layers_has_several_pictures_in_flight(pipeline, alone, tmp_path):
    heard, trace, batch = Heard(), Trace(), replace(DEMO, batch_count=6, cfg_scale=1)
    options = replace(batch, split="layers", output=tmp_path / "out.png")
    result = pipeline.generate(options, heard, place="b+c", trace=trace)
    assert all(psnr(x.image, y.image) > SAME for x, y in zip(result.pictures, alone(batch).pictures, strict=True))
    assert heard.seeds == list(range(42, 48)) and len(result.step_seconds) == 18
    assert [each.path.name for each in result.pictures][:2] == ["out.png", "out_2.png"]
    first, _, third = spans(trace, "picture")[:3]
    assert third["ts"] < first["ts"] + first["dur"] and len(spans(trace, "clip")) == 1


@pytest.mark.usefixtures("no_overtaking")
def test_a_batch_uses_idle_workers_and_survives_one(pipeline, workers, alone, monkeypatch):
    monkeypatch.setattr("sdnet.cluster.survey.processor_of", lambda worker: worker.name)  # as if on three machines
    batch = replace(DEMO, batch_count=12, cfg_scale=1)
    for name in "bc":
        pipeline.generate(replace(batch, batch_count=1), place=name)
    result = pipeline.generate(batch, place="opencl")
    assert result.statistics["splits"]["unet"]["method"] == "pictures" and sorted(
        result.statistics["plan"]["unet"]
    ) == ["b", "c"]
    broken = pipeline.generate(batch, Heard(workers["c"].kill), place="opencl")
    rejoin(pipeline, workers["c"])
    assert [move["worker"] for move in broken.statistics["failovers"]] == ["c"]
    for drawn in (result, broken):
        assert all(psnr(x.image, y.image) > SAME for x, y in zip(drawn.pictures, alone(batch).pictures, strict=True))


def test_a_farm_keeps_every_part_of_the_layers_busy(pipeline, alone):
    options = replace(DEMO, cfg_scale=1, steps=12)
    with JobQueue(pipeline, bulk=True) as scheduler:
        jobs = [scheduler.submit(replace(options, place="b+c", split="layers")) for _ in range(6)]
        wait_until(lambda: sum(0 < job.step < job.steps - 1 for job in jobs) > 1, what="two pictures in flight")
        assert all("block" in each.parts["unet"] for each in scheduler.snapshot().workers if each.name != "a")
        results = [job.result(120) for job in jobs]
    assert all(psnr(each.image, alone(options).image) > SAME for each in results)
    assert len({json.dumps(each.statistics["splits"]["unet"]) for each in results}) == 1


@pytest.mark.parametrize("split", ["layers", "tokens"])
def test_a_lost_share_costs_one_step_and_pictures_in_flight_agree_on_its_place(pipeline, workers, small, alone, split):
    options = small(batch_count=3 if split == "layers" else 1)
    result = pipeline.generate(replace(options, split=split), Heard(workers["c"].kill), place="a,unet=a+c+b")
    rejoin(pipeline, workers["c"])
    assert all(psnr(x.image, y.image) > SAME for x, y in zip(result.pictures, alone(options).pictures, strict=True))
    assert (
        len(result.step_seconds) == 3 * options.batch_count and result.statistics["splits"]["unet"]["method"] == split
    )
    assert {tuple(move["moved"]["unet"]) for move in result.statistics["failovers"]} in ({("a", "b")}, {("b", "a")})


def test_a_slow_worker_gets_fewer_tokens_now_and_in_the_next_picture(workers, small, alone, monkeypatch):
    monkeypatch.setattr(balancing, "CHANGE_SECONDS", 0)
    monkeypatch.setattr(failover.Failover, "is_asked_for", lambda *_: True)
    even = Plan({"clip": ("a",), "unet": ModuleSplit(("b", "hot"), TOKENS, (32, 32)), "vae": ("a",)})
    # Large, so that computing takes longer than exchanging.
    options, addresses = small(width=512, height=512, steps=4), [worker.address for worker in workers.values()]
    with (
        Worker("opencl", "hot", args=["-t", 1], settings={"backend": "support.sick_device:throttled"}) as hot,
        Pipeline([*addresses, hot.address], discover=False) as own,
    ):
        heard = Heard()
        options = replace(options, place="a,unet=b+hot", split="tokens")
        own.cluster.resolver.workers()
        chosen = Assignment.of(even, own.cluster.roster.workers())
        with mock.patch.object(own.cluster.planner, "assign", return_value=chosen):
            first = own.generate(options, heard)
        second = own.generate(replace(options, steps=1))
    assert any("speeds differ, so now b has" in text for text in heard.texts)
    assert int(second.statistics["splits"]["unet"]["parts"]["hot"].partition("%")[0]) < 40
    assert psnr(first.image, alone(replace(options, split="auto")).image) > SAME


@pytest.mark.parametrize("breaks", [1, 100])
def test_a_broken_connection_costs_a_step_and_one_that_keeps_breaking_ends_the_split(
    workers, small, alone, monkeypatch, breaks
):
    collect, left = ShareRun._collect, list(range(breaks))

    def breaking(run, on_sent):
        def pass_on(frame):
            if left and frame.name.endswith("/1"):
                left.pop()
                raise Interrupted
            on_sent(frame)

        return collect(run, pass_on)

    monkeypatch.setattr(ShareRun, "_collect", breaking)
    with Pipeline([worker.address for worker in workers.values()], discover=False) as own:
        heard = Heard()
        result = own.generate(small(split="tokens"), heard, place="a,unet=a+b")
        assert psnr(result.image, alone(small()).image) > SAME
        assert len(result.statistics["plan"]["unet"]) == (2 if breaks == 1 else 1)
        if breaks > 1:
            assert any("again and again" in text and "alone" in text for text in heard.texts)
            with pytest.raises(SdnetError, match="again and again; leave out --no-failover"):
                own.generate(small(split="tokens", failover=False, steps=2), place="a,unet=a+c")


def test_two_coordinators_that_share_tokens_on_the_same_workers_do_not_deadlock(workers, small, alone):
    results, options = [], small(steps=12)

    def draw(place):
        with Pipeline([worker.address for worker in workers.values()], discover=False) as own:
            results.append(own.generate(replace(options, split="tokens"), place=place))

    threads = [threading.Thread(target=draw, args=(place,)) for place in ("a,unet=a+b", "a,unet=b+a")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert [psnr(result.image, alone(options).image) > SAME for result in results] == [True, True]


@pytest.mark.parametrize("split", ["layers", "tokens"])
def test_cancelling_leaves_the_workers_ready(pipeline, small, alone, split):
    stop = Cancellation()
    soon = threading.Timer(0.01, stop.cancel)
    with pytest.raises(Cancelled):
        pipeline.generate(
            small(steps=500, batch_count=3, split=split), Heard(soon.start), place="a,unet=a+b", cancellation=stop
        )
    wait_until(lambda: not any(worker.status().queued for worker in pipeline.cluster.roster.workers()))
    assert psnr(pipeline.generate(small(split=split), place="a,unet=a+b").image, alone(small()).image) > SAME


def test_what_cannot_be_split_says_so(pipeline):
    with pytest.raises(SdnetError, match="not a transformer"):
        pipeline.generate(replace(DEMO, split="tokens"))
    with pytest.raises(SdnetError, match="needs 3 different workers, but finds only"):
        pipeline.generate(DEMO, place="unet=opencl+opencl+opencl")
    heard = Heard()
    pipeline.generate(replace(DEMO, split="layers"), heard, place="a")
    assert any("--split layers has no effect" in text for text in heard.texts)
