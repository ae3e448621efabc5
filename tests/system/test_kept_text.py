"""A transformer's text states stay on their worker, and whatever loses them, the picture keeps its pixels."""

import math
import threading
from unittest import mock

import pytest

from sdnet import Cancelled, Options, Pipeline
from sdnet.cluster import Cluster, session
from sdnet.cluster.kept import KeptOutput
from sdnet.context import Events
from sdnet.pipeline import text_ahead
from sdnet.remote import KeptTensor, RemoteRun
from support import small_transformers
from support.pixels import blotches
from support.workers import KEY, Worker, wait_until


class AtStep(Events):
    """Calls `action` once, after so many steps. It notes each wait for a text encoder."""

    def __init__(self, done=None, action=None):
        self.done, self.action, self.encoders = done, action, []

    def sampling(self, picture, pictures, steps):
        self._reach(0)

    def step(self, step):
        self._reach(step.done)

    def _reach(self, done):
        if done == self.done:
            self.done = None
            self.action()

    def stage_changed(self, stage, worker, what, running):
        if stage == "text" and running:
            self.encoders.append(worker)


@pytest.fixture(scope="module")
def victim():
    with Worker("cpu", "victim", args=["-t", 1]) as worker:
        yield worker


@pytest.fixture(scope="module")
def draw(victim, desk_and_phone, tmp_path_factory):
    files = small_transformers.write_files(tmp_path_factory.mktemp("klein"), "klein")
    base = Options(prompt="a boat", width=64, height=64, steps=3, seed=7, type="f32", place="victim", **files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNET_KEY", KEY)
        pipeline = Pipeline([victim.address, desk_and_phone[0].address], discover=False)
    with pipeline:
        yield lambda events=None, **changes: pipeline.generate(base.updated(changes), events)


@pytest.fixture(scope="module")
def undisturbed(draw):
    return draw()


@pytest.fixture(params=[0, math.inf], ids=["waiting for the text", "going on meanwhile"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(session, "QUICK_SECONDS", request.param)


@pytest.fixture
def handles(monkeypatch):
    """Every tensor that a worker is asked to keep from now on."""
    made, original = [], KeptTensor.__init__

    def noting(self, *arguments):
        original(self, *arguments)
        made.append(self)

    monkeypatch.setattr(KeptTensor, "__init__", noting)
    return made


def test_neither_the_states_nor_the_constants_travel(draw, undisturbed, either_way, handles):
    warm = draw(prompt="a ship")
    [states] = handles
    assert states.shape[:2] == (1, 512)
    state_bytes = 4 * math.prod(states.shape)
    assert warm.statistics["bytes_received"] < state_bytes / 4
    assert warm.statistics["bytes_sent"] < state_bytes / 2
    assert warm.image.tobytes() != undisturbed.image.tobytes() == draw().image.tobytes()


def test_states_that_another_worker_reads_are_not_kept(draw, undisturbed, either_way, handles):
    assert draw(place="victim,clip=desk").image.tobytes() == undisturbed.image.tobytes()
    assert [each for each in handles if each.worker.name == "desk" and each.shape[1] == 512] == []


@pytest.mark.parametrize(
    "split", [{"cfg_scale": 2}, {"split": "layers"}, pytest.param({"split": "tokens"}, marks=pytest.mark.full_size)]
)
def test_the_parts_of_a_split_fetch_states_that_were_kept(draw, split, monkeypatch):
    """As after a failover that divides the denoiser, or for another replica."""
    expected = draw(place="victim,unet=victim+desk", **split).image
    monkeypatch.setattr(session.Session, "_reads_alone", lambda *_: True)
    events = AtStep()
    assert draw(events, place="victim,unet=victim+desk", **split).image.tobytes() == expected.tobytes()
    assert events.encoders == ["victim"]


def test_tiles_on_another_replica_fetch_states_that_were_kept(draw, monkeypatch):
    tiled = {"init_img": blotches(0, (160, 64)), "width": 160, "tiled": True, "tile_size": 64, "strength": 0.7}
    expected = draw(**tiled).image
    monkeypatch.setattr(session.Session, "_reads_alone", lambda *_: True)
    events = AtStep()
    assert draw(events, place="victim+desk", **tiled).image.tobytes() == expected.tobytes()
    assert len(events.encoders) == 1


def test_states_that_the_worker_dropped_are_made_again_once_for_a_batch(draw, undisturbed, either_way, handles):
    def drop():
        for kept in handles:
            kept.worker.work.dropped.append(kept.number)

    events = AtStep(1, drop)
    result = draw(events, batch_count=2)
    assert result.pictures[0].image.tobytes() == undisturbed.image.tobytes()
    assert result.pictures[1].image.tobytes() == draw(seed=8).image.tobytes()
    assert events.encoders == ["victim"] * 2


def test_a_step_that_overtakes_its_encoder_is_sent_again(draw, undisturbed, monkeypatch):
    monkeypatch.setattr(session, "QUICK_SECONDS", math.inf)
    named = []

    def not_there_yet(run):
        named.extend(KeptTensor(kept.worker, kept.shape) for kept in run._kept.values())
        return {"text": named[0]}

    monkeypatch.setattr(RemoteRun, "kept", property(not_there_yet))
    events = AtStep()
    assert draw(events).image.tobytes() == undisturbed.image.tobytes()
    assert named and events.encoders == ["victim"]


def test_an_encoder_that_fails_while_the_step_waits_is_run_again(draw, undisturbed, monkeypatch):
    monkeypatch.setattr(session, "QUICK_SECONDS", math.inf)
    expect = KeptOutput.expect
    monkeypatch.setattr(KeptOutput, "expect", lambda output, run: (run.cancel(), expect(output, run)))
    assert draw().image.tobytes() == undisturbed.image.tobytes()


@pytest.fixture(scope="module")
def three_prompts(draw):
    """The options of a grid, and its pixels from one worker."""
    grid = {"prompt": "a boat", "vary": ["prompt=boat,ship,raft"], "steps": 2}
    events = AtStep()
    pictures = draw(events, **grid).pictures
    assert events.encoders == ["victim"] * 3
    return grid, [picture.image.tobytes() for picture in pictures]


@pytest.fixture
def own_cores(monkeypatch):
    """The two workers share this machine's processor, where encoding ahead would only slow the steps."""
    monkeypatch.setattr(text_ahead, "compete", lambda *_: False)


def test_the_next_prompt_is_encoded_during_the_steps(draw, three_prompts, own_cores, either_way):
    grid, expected = three_prompts
    events = AtStep(1, lambda: wait_until(lambda: len(events.encoders) == 2, what="the second prompt's turn"))
    pictures = draw(events, place="victim,clip=desk", **grid).pictures
    assert [picture.image.tobytes() for picture in pictures] == expected
    assert events.encoders == ["desk"] * 3


@pytest.mark.parametrize("place", ["victim", "victim,clip=desk"])
def test_nothing_is_encoded_ahead_on_the_processor_that_takes_the_steps(draw, three_prompts, place, monkeypatch):
    begun = []
    monkeypatch.setattr(text_ahead.TextAhead, "_encode", lambda *arguments: begun.append(arguments))
    assert len(draw(place=place, **three_prompts[0]).pictures) == 3 and not begun


def test_no_session_is_opened_for_a_prompt_that_is_already_encoded(draw, own_cores, monkeypatch):
    encode, ended = text_ahead.TextAhead._encode, []
    monkeypatch.setattr(text_ahead.TextAhead, "_encode", lambda *arguments: ended.append(encode(*arguments)))
    events = AtStep(1, lambda: wait_until(lambda: ended, what="the look at the second prompt"))
    with mock.patch.object(
        Cluster, "open_side_session", autospec=True, side_effect=Cluster.open_side_session
    ) as opened:
        assert len(draw(events, place="victim,clip=desk", vary=["seed=1,2"], steps=2).pictures) == 2
    assert events.encoders == ["desk"]
    opened.assert_not_called()


def test_a_prompt_that_failed_ahead_is_encoded_in_its_turn(draw, three_prompts, own_cores, either_way, monkeypatch):
    result, failed = RemoteRun.result, []

    def failing_ahead(run, *arguments):
        if threading.current_thread().name.startswith("sdnet-text"):
            failed.append(run)
            run.cancel()
            raise Cancelled
        return result(run, *arguments)

    monkeypatch.setattr(RemoteRun, "result", failing_ahead)
    grid, expected = three_prompts
    drawn = draw(AtStep(1, lambda: wait_until(lambda: failed)), place="victim,clip=desk", **grid)
    assert [picture.image.tobytes() for picture in drawn.pictures] == expected
    assert not drawn.statistics["failovers"]


def test_a_crash_of_the_device_process_loses_them(draw, undisturbed, victim):
    events = AtStep(1, victim.processes()[1].kill)
    assert draw(events).image.tobytes() == undisturbed.image.tobytes()
    assert set(events.encoders) == {"victim"} and len(events.encoders) > 1


def test_a_lost_worker_takes_them_with_it(draw, undisturbed, victim):
    """It comes last, since the worker stays dead."""
    events = AtStep(1, victim.kill)
    result = draw(events)
    assert result.image.tobytes() == undisturbed.image.tobytes()
    assert events.encoders == ["victim", "desk"]
    assert [move["worker"] for move in result.statistics["failovers"]] == ["victim"]
