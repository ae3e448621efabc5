"""Every sampler, written as chains and followed as a worker would, gives the bits that it gives on plain arrays."""

from concurrent.futures import Future

import numpy as np
import pytest

from sdnet.cluster import Deferred, Lookahead
from sdnet.cluster.lookahead import chain_of
from sdnet.families.sd.model import SAMPLING
from sdnet.families.sd.versions import BETAS
from sdnet.pipeline.noise_ahead import NoiseAhead
from sdnet.runs import Phase, PhaseKind
from sdnet.sampling import SAMPLERS, Diffusion, Flow, Noise, choose_recipe
from sdnet_proto.chain import decode_chain
from sdnet_proto.graph import Builder
from sdnet_proto.wire import messages

SHAPE, STEPS, PHASE = (1, 4, 4, 4), 7, Phase(PhaseKind.SAMPLING, (), guided=True)
PROCESSES = {"epsilon": Diffusion(BETAS), "v": Diffusion(BETAS, prediction="v"), "flow": Flow(3)}


def unet(x):
    return np.concatenate([np.tanh(x), np.sin(x)]).astype(np.float16)


def sample(name, prediction, ask, wrap=np.asarray, finish=lambda denoised: denoised, later=lambda noise: noise):
    process = PROCESSES[prediction]

    def denoise(x, sigma):
        first, second = ask(process.model_input(x, sigma))
        return finish(process.denoised(x, first + (second - first) * 7.5, sigma))

    recipe, noise = choose_recipe(SAMPLING, sampler=name, steps=STEPS), Noise(1)
    sigmas = recipe.sigmas(process)
    return recipe.sample(denoise, wrap(recipe.start(noise(SHAPE), sigmas, process)), sigmas, process, later(noise))


def followed(name, prediction, length, **changes):
    """The steps, and the number of runs in each chain."""
    b = Builder("unet")
    graph, lookahead, waiting, lengths = b.finish(y=b.repeat(b.input("x", SHAPE), 2)), Lookahead(), [], []

    def predict(call, upcoming):
        if not waiting:
            written, message = chain_of(upcoming(length)), messages.Call()
            written.encode(message.next_runs)
            chain, shapes = decode_chain(message.next_runs, graph)
            chain.given = {name: written.given[name] for name in shapes}
            last = chain.follow(lambda changed: {"y": unet(changed.get("x", call.values()["x"]))}, waiting.append)
            waiting.append(last)
            lengths.append(len(waiting))
        return waiting.pop(0)["y"].astype(np.float32)

    steps = sample(name, prediction, lambda x: lookahead.ask(PHASE, {"x": x}, SHAPE), Deferred.of, **changes)
    return list(lookahead.run(steps, predict)), lengths


def plain(name, prediction, **changes):
    return list(sample(name, prediction, lambda x: unet(x).astype(np.float32)[:, None], **changes))


@pytest.mark.parametrize("prediction", PROCESSES)
@pytest.mark.parametrize("name", SAMPLERS)
def test_chains_of_any_length_give_the_same_bits(name, prediction):
    expected = plain(name, prediction)
    for length in (1, 3, 64):
        steps, lengths = followed(name, prediction, length)
        np.testing.assert_array_equal(steps, expected, strict=True)
        assert lengths[0] == min(length, sum(lengths)) and sum(lengths) >= STEPS


@pytest.mark.parametrize("name", [name for name, sampler in SAMPLERS.items() if sampler.eta or name == "lcm"])
def test_noise_from_another_thread_gives_the_same_bits(name):
    for prediction in ("epsilon", "flow"):
        steps, _ = followed(name, prediction, 64, later=NoiseAhead)
        np.testing.assert_array_equal(steps, plain(name, prediction), strict=True)


def test_a_chain_takes_the_noise_that_is_drawn_and_waits_for_no_other():
    lookahead, futures = Lookahead(), [Future(), Future()]
    x = Deferred.of(np.zeros(SHAPE))
    for future in (*futures, Future()):
        x = lookahead.ask(PHASE, {"x": x}, SHAPE)[0] + Deferred.of_future(SHAPE, future)
    for drawn, future in enumerate(futures):
        assert len(chain_of(list(lookahead._calls)).next_runs) == drawn
        future.set_result(np.ones(SHAPE, np.float32))
    assert len(chain_of(list(lookahead._calls)).next_runs) == 2


def test_a_chain_ends_before_what_a_worker_cannot_compute():
    steps, lengths = followed("euler", "v", 64, finish=lambda denoised: Deferred(SHAPE, np.tanh, (denoised,)))
    np.testing.assert_array_equal(steps, plain("euler", "v", finish=np.tanh))
    assert lengths == [1] * STEPS


def test_a_chain_ends_at_the_workers_limit(monkeypatch):
    monkeypatch.setattr("sdnet.cluster.lookahead.MAX_TERMS", 40)
    steps, lengths = followed("euler", "epsilon", 64)
    np.testing.assert_array_equal(steps, plain("euler", "epsilon"))
    assert 1 < lengths[0] < STEPS
