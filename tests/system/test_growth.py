"""Tests that a family from outside the package is planned, cut and drawn like any other."""

from dataclasses import replace

import numpy as np
import pytest

from sdnet import Events, Options, Pipeline, SdnetError, options_from_picture
from sdnet.families import register, registry
from support.toy_family import Toy, write_toy
from support.workers import KEY, Worker, start_workers


class Heard(Events):
    def __init__(self, at_second_step=None):
        self.previews = []
        self._action = at_second_step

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
        with start_workers(*(Worker(name=name, args=["-t", 1]) for name in "ab")) as started:
            yield {worker.name: worker for worker in started}


@pytest.fixture(scope="module")
def two(workers):
    with Pipeline([workers[name].address for name in "ab"], discover=False) as pipeline:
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
