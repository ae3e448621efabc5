"""sdnet can grow: a family from outside the package, and workers that are too old for a graph."""

from dataclasses import replace

import numpy as np
import pytest

from sdnet import Control, Events, Options, Pipeline, SdnetError, options_from_picture
from sdnet.families import register, registry
from sdnet.farm import Scheduler
from sdnet.planning import Place
from sdnet_proto.errors import Unsupported
from support.pixels import psnr
from support.toy_family import Toy, write_toy
from support.trials import edges
from support.workers import KEY, Worker, start_workers, wait_until

# A worker from before the operation that scales a ControlNet's residuals.
WITHOUT_SCALE = "from sdnet_proto import ops; del ops.WIRE_OPS['Scale']"
WITHOUT_Q4_0 = "; from sdnet_proto import weights; weights.DTYPES.remove('q4_0')"
CONTROLLED = Options(prompt="a house", model="demo", steps=2, type="f32", controls=(Control("demo", edges()),))


class Heard(Events):
    def __init__(self, at_second_step=None):
        self.warnings, self.previews, self._action = [], [], at_second_step

    def decision(self, worker, text, warning=False):
        self.warnings += [f"{worker}: {text}"] * warning

    def step(self, step):
        self.previews.append(step.preview())
        if self._action and step.done == 2:
            self._action()


@pytest.fixture(scope="module")
def workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNET_KEY", KEY)
        patch.setattr(registry, "_registered", [])
        register(Toy())
        new = [Worker(name=name, args=["-t", 1]) for name in "ab"]
        with start_workers(*new, Worker(name="old", args=["-t", 1], prelude=WITHOUT_SCALE + WITHOUT_Q4_0)) as started:
            yield {worker.name: worker for worker in started}


@pytest.fixture(scope="module")
def two(workers):
    with Pipeline([workers[name].address for name in "ab"], discover=False) as pipeline:
        yield pipeline


@pytest.fixture
def mixed(workers):
    with Pipeline([workers[name].address for name in ("a", "old")], discover=False) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Options(prompt="red", model=write_toy(tmp_path_factory.mktemp("toy") / "toy.safetensors"), type="f32")


def pixels(result):
    return np.asarray(result.image, int)


def test_a_family_from_outside_draws_with_its_own_defaults(two, toy):
    heard = Heard()
    red, teal = two.generate(toy, heard), two.generate(replace(toy, prompt="teal"))
    assert (red.image.size, red.options.steps, heard.previews[-1].size) == ((64, 64), 6, (32, 32))
    np.testing.assert_allclose(pixels(red).mean((0, 1)), (255, 0, 0), atol=8)
    np.testing.assert_allclose(pixels(teal).mean((0, 1)), (0, 128, 128), atol=8)
    assert (pixels(two.generate(replace(toy, prompt="teal", seed=1))) != pixels(teal)).any()
    assert (pixels(two.generate(options_from_picture(teal.pictures[0].png()))) == pixels(teal)).all()
    with pytest.raises(SdnetError, match="no LoRAs for models like toy"):
        two.generate(toy.updated({"lora": str(toy.model)}))


@pytest.mark.parametrize("place", ["a,palette=b", "a+b", "a,unet=a+b", "a,palette=a+b"])
def test_its_step_is_cut_like_any_other(two, toy, place):
    guided = replace(toy, prompt="teal", negative_prompt="red", cfg_scale=1.2, sampling_method="euler_a")
    split = two.generate(guided, place=place)
    assert set(split.statistics["workers"]) == {"a", "b"}
    assert np.abs(pixels(split) - pixels(two.generate(guided, place="a"))).max() <= 1


def test_it_is_planned(two, toy):
    plan = two.plan(replace(toy, place="palette=b,vae=a"))
    assert list(plan.placement) == ["clip", "unet", "vae", "palette"] and "palette on b: as placed" in plan.reasons
    assert plan.stages["sampling"] > plan.stages["decode"] > 0 and set(plan.memory) == {"a", "b"}


def test_it_outlasts_the_loss_of_a_worker(two, toy, workers):
    teal = replace(toy, prompt="teal")
    result = two.generate(teal, Heard(workers["b"].kill), place="a,unet=b")
    [move] = result.statistics["failovers"]
    assert (move["worker"], move["moved"], move["unet_calls"]) == ("b", {"unet": ["a"]}, 2)
    assert np.abs(pixels(result) - pixels(two.generate(teal, place="a"))).max() <= 1


def test_the_planner_leaves_an_old_worker_out_of_only_what_it_cannot_run(mixed):
    heard = Heard()
    result = mixed.generate(CONTROLLED, heard, place="unet=old")
    assert (result.statistics["plan"]["controlnet"], result.statistics["failovers"]) == (["a"], [])
    assert heard.warnings == ["old: left out of controlnet1, since it lacks op:Scale; upgrade sdnet on that worker"]


def test_a_place_that_needs_an_upgrade_is_refused_before_any_upload(mixed):
    with pytest.raises(Unsupported, match="old cannot run controlnet1: it lacks op:Scale; upgrade sdnet"):
        mixed.generate(CONTROLLED, place="old")
    assert not any(worker.traffic.weights_sent for worker in mixed.cluster.roster.workers())


def test_an_unsupported_graph_moves_like_any_refusal(mixed):
    result = mixed.generate(CONTROLLED, place=Place(("old",), scheduled=True))
    [move] = result.statistics["failovers"]
    assert move["worker"] == "old" and "upgrade sdnet" in move["reason"]
    assert result.statistics["plan"]["controlnet"] == ["a"]


def test_a_worker_refuses_by_itself_what_it_was_thought_to_have(mixed, workers):
    mixed.cluster.resolver.workers()
    by_name = {worker.name: worker for worker in mixed.cluster.roster.workers()}
    by_name["old"].features = by_name["a"].features
    [move] = mixed.generate(CONTROLLED, place=Place(("old",), scheduled=True)).statistics["failovers"]
    assert move["reason"] == "old: 'Scale' is not an operation that this worker knows; upgrade sdnet there"


def test_a_farm_gives_an_old_worker_only_what_it_can_draw(mixed):
    with Scheduler(mixed) as scheduler:
        wait_until(lambda: sum(bool(view.flops) for view in scheduler.snapshot().workers) == 2, 120)
        jobs = [scheduler.submit(replace(CONTROLLED, seed=seed)) for seed in range(4)]
        reports = [job.result().statistics for job in jobs]
    assert [(report["plan"]["controlnet"], report["failovers"]) for report in reports] == [(["a"], [])] * 4


def test_an_old_worker_is_sent_quantised_weights_expanded(mixed):
    quantised = Options(prompt="a house", model="demo", steps=2, type="q4_0")
    new, old = (mixed.generate(quantised, place=f"a,unet={name}") for name in ("a", "old"))
    assert old.statistics["plan"]["unet"] == ["old"] and psnr(old.image, new.image) > 45
    assert psnr(new.image, mixed.generate(replace(quantised, type="auto"), place="a").image) < 45
