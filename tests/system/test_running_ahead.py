"""A card that runs its steps in chains draws the pictures that it draws step by step."""

from unittest import mock

import pytest
from PIL import Image

from sdnet import Control, Options, Pipeline
from sdnet.context import Cancellation, Events
from sdnet.remote.graph import RemoteGraph
from sdnet_proto.errors import Cancelled
from support.as_card import AS_CARD
from support.ip_adapters import write_for_demo
from support.pixels import psnr
from support.trials import edges
from support.upscalers import write_upscaler
from support.workers import KEY, Worker, start_workers, wait_until

SIDE, STEPS = 64, 8
BASE = Options(prompt="a red house", model="demo", width=SIDE, height=SIDE, steps=STEPS, seed=3, place="card")
GREY = Image.new("RGB", (SIDE, SIDE), "grey")


@pytest.fixture(scope="module")
def cards():
    with start_workers(
        *(Worker("opencl", name, args=["-t", 1], settings=AS_CARD) for name in ("card", "spare"))
    ) as made:
        yield made


@pytest.fixture
def draw(cards, monkeypatch):
    monkeypatch.setenv("SDNET_KEY", KEY)
    with Pipeline([card.address for card in cards], discover=False) as pipeline:

        def draw(options, ahead, *events, **settings):
            monkeypatch.setattr("sdnet.planning.device.CHAIN_SECONDS", 1000 if ahead else 0)
            return pipeline.generate(options, *events, **settings)

        yield draw


class AtStep(Events):
    def __init__(self, number, action):
        self.number, self.action, self.done = number, action, []

    def step(self, step):
        self.done.append(step.done)
        if step.done == self.number:
            self.action()


@pytest.mark.parametrize(
    ("changes", "unet_calls"),
    [
        ({}, 1),
        ({"cfg_scale": 1, "type": "f32", "sampling_method": "heun", "batch_count": 2}, 2),
        ({"controls": (Control("demo", edges(SIDE), 0.8, 0.25, 0.75),)}, 3),
        ({"init_img": GREY, "sampling_method": "dpm++2m", "hires": True, "hires_scale": 1.5}, 2),
        ({"init_img": GREY, "mask": edges(SIDE), "strength": 1}, 1),
        ({"prompt": "a [red:blue:0.5] house", "sampling_method": "unipc"}, 2),
        ({"sampling_method": "euler_cfg_pp", "cfg_scale": 1}, 1),
        ({"prompt": "a red house AND a green tree :0.5"}, 1),
        ({"place": "card,unet=card+spare"}, 2 * STEPS),
    ],
)
def test_the_picture_is_the_same_and_takes_fewer_calls(draw, changes, unet_calls):
    options = BASE.updated(changes)
    draw(options, False)
    one_by_one = draw(options, False)
    with mock.patch.object(RemoteGraph, "start", autospec=True, side_effect=RemoteGraph.start) as start:
        ahead = draw(options, True)
    assert [each.image.tobytes() for each in ahead.pictures] == [each.image.tobytes() for each in one_by_one.pictures]
    assert len(ahead.step_seconds) == len(one_by_one.step_seconds)
    assert sum("latent" in call.args[1] for call in start.call_args_list) == unet_calls


def test_one_batch_for_and_draws_what_separate_runs_draw(draw, tmp_path):
    adapter, encoder = write_for_demo(tmp_path)
    changes = {"prompt": "a red house AND a green BREAK tree :0.5", "negative": "a boat", "type": "f32", "steps": 2}
    changes |= {"ip_adapter": adapter, "clip_vision": encoder, "ip_adapter_image": edges(SIDE)}
    options = BASE.updated(changes)
    with mock.patch.object(RemoteGraph, "start", autospec=True, side_effect=RemoteGraph.start) as start:
        batched = draw(options, False).image
    assert [call.args[1]["text"].shape[:2] for call in start.call_args_list if "latent" in call.args[1]] == [
        (3, 154)
    ] * 2
    with mock.patch("sdnet.families.sd.model.MOST_BATCHED", 2):
        assert psnr(batched, draw(options, False).image) > 60


def test_tiles_in_flight_give_the_picture_of_one_at_a_time(draw, tmp_path):
    network = write_upscaler(tmp_path / "x2.safetensors", "compact", 2)
    options = Options(mode="upscale", init_img=edges(SIDE), upscale_model=network, upscale_tile_size=32, place="card")
    result = draw(options, True)
    assert len(result.step_seconds) > 3 and result.statistics["plan"] == {"upscaler": ["card"]}
    with mock.patch("sdnet.pipeline.stages.upscale.TILES_IN_FLIGHT", 1):
        assert draw(options, True).image.tobytes() == result.image.tobytes()


def test_cancelling_frees_the_card_for_the_next_picture(draw, cards):
    expected, stop = draw(BASE, True), Cancellation()
    events = AtStep(2, stop.cancel)
    with pytest.raises(Cancelled):
        draw(BASE.updated({"steps": 60}), True, events, cancellation=stop)
    assert events.done == [1, 2]
    with cards[0].connect() as client:
        wait_until(lambda: not client.status().queued)
    assert draw(BASE, True).image.tobytes() == expected.image.tobytes()


def test_a_card_that_is_lost_in_a_chain_costs_no_finished_step(draw, cards):
    options = BASE.updated({"steps": 60, "width": 128, "height": 128, "sampling_method": "dpm++2m_sde"})
    expected, events = draw(options, True), AtStep(3, cards[0].kill)
    try:
        result = draw(options, True, events)
    finally:
        cards[0].restart()
    [failover] = result.statistics["failovers"]
    assert failover["unet_calls"] >= 3 and failover["moved"]["unet"] == ["spare"]
    assert events.done == list(range(1, 61))
    assert result.image.tobytes() == expected.image.tobytes()
