"""Seeded failover trials on small models: three workers and a coordinator, each in a network namespace."""

import faulthandler
import json
import os
import pickle
import random
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from PIL import Image, ImageDraw

from sdnet import Control, Options, Pipeline
from sdnet.context import Events
from support.netns import JUMBO, Network, cable
from support.pixels import psnr
from support.workers import KEY, Worker, start_workers, wait_until

FAULTS = ("kill", "freeze", "partition")
VICTIMS = ("unet", "controlnet", "vae", "clip", "half")
SPLITS = ("layers", "tokens", "patches")
STEPS = 6
SAME = 70  # dB, in f32. Other shares take other kernels, which round differently


def edges(side=128):
    picture = Image.new("RGB", (side, side))
    ImageDraw.Draw(picture).rectangle([side // 4, side // 3, side // 2, side * 3 // 4], outline="white")
    return picture


@contextmanager
def fresh_home():
    """Whatever starts inside knows no saved addresses, speeds or timings."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, SDNET_HOME=home):
        yield


def in_namespaces(module, function, hosts, *arguments, mtu=1500, own_rate=None):
    """Call `function(hosts, key, *arguments)` in a new process, inside one more host. It returns JSON's types.

    `hosts` is their number, or a Wifi for each. `own_rate` limits the link of that process, as in "1gbit".
    """
    with Network(mtu) as network:
        links = [None] * hosts if isinstance(hosts, int) else hosts
        coordinator, others = network.host(), [network.host(link) for link in links]
        if own_rate:
            coordinator.limit(own_rate)
        code = f"import json, pickle, sys, {module}; "
        code += f"print(json.dumps({module}.{function}(*pickle.loads(bytes.fromhex(sys.stdin.read())))))"
        env = {"SDNET_KEY": KEY, "PYTHONPATH": ":".join(sys.path)}
        given = pickle.dumps((others, KEY, *arguments)).hex()
        done = coordinator.run([sys.executable, "-c", code], env=env, input=given)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def run_trials(seeds):
    """One record for each seed. Consecutive seeds go through every fault and every victim."""
    return in_namespaces("support.trials", "_trials", 3, list(seeds))


def run_split_trials(seeds, transformer, splits=SPLITS):
    """As `run_trials`, with a folder's model cut by one of `splits`, over links with a delay."""
    links = [cable(200)] * 3
    return in_namespaces("support.trials", "_split_trials", links, list(seeds), transformer, splits, mtu=JUMBO)


class _Saboteur(Events):
    def __init__(self, strike, step, delay):
        self._step, self.timer, self.warnings = step, threading.Timer(delay, strike), []
        self._once = threading.Lock()

    def planned(self, plan):
        self._at(0)

    def step(self, step):
        self._at(step.done)

    def _at(self, step):
        if step == self._step and self._once.acquire(blocking=False):  # a batch's pictures report side by side
            self.timer.start()
            if step in (0, STEPS - 1):  # the text encoder and the last step are too quick to be hit by chance
                self.timer.join()

    def decision(self, worker, text, warning=False):
        self.warnings += [text] * warning


def _three(hosts, key):
    return [Worker(name=name, key=key, namespace=host, args=["-t", 1]) for name, host in zip("abc", hosts, strict=True)]


def _trials(hosts, key, seeds):
    workers = _three(hosts, key)
    options = Options(prompt="a red house at sunset", model="demo", steps=STEPS, controls=(Control("demo", edges()),))
    with start_workers(*workers), fresh_home(), Pipeline() as pipeline:
        _wait_for_all(pipeline, workers)
        undisturbed = {
            False: pipeline.generate(options, place="a,controlnet=b").image.tobytes(),
            True: pipeline.generate(options, place="a+b").image.tobytes(),
        }
        return [_trial(pipeline, workers, options, undisturbed, seed) for seed in seeds]


def _wait_for_all(pipeline, workers):
    roster = pipeline.cluster.roster
    try:
        wait_until(lambda: len(roster.workers()) == 3, 90, "the workers to join")
    except AssertionError as error:
        faulthandler.dump_traceback()
        error.add_note(f"The roster has {roster.workers()}, and these problems: {roster.problems()}")
        for worker in workers:
            error.add_note(f"{worker.name} has the exit code {worker.process.poll()} and this log:\n{worker.log()}")
        raise


def _trial(pipeline, workers, options, undisturbed, seed):
    chance, module = random.Random(seed), VICTIMS[seed % len(VICTIMS)]
    victim, second, third = chance.sample(workers, 3)
    x, y, z = victim.name, second.name, third.name
    place = {
        "unet": f"{y},unet={x}",
        "controlnet": f"{y},controlnet={x}",
        "vae": f"{y},controlnet={z},vae={x}",
        "clip": f"{y},controlnet={z},clip={x}",
        "half": f"{y},unet={x}+{y},controlnet={x}+{y}",
    }[module]
    step = 0 if module == "clip" else chance.randrange(STEPS)
    result, record = _struck(pipeline, workers, replace(options, place=place), victim, seed, step, chance)
    return {**record, "module": module, "matches": result.image.tobytes() == undisturbed[module == "half"]}


def _split_trials(hosts, key, seeds, transformer, splits):
    options = Options(prompt="a lighthouse", model=transformer, width=96, height=64, steps=STEPS, type="f32")
    with start_workers(*_three(hosts, key)) as workers, fresh_home(), Pipeline() as pipeline:
        _wait_for_all(pipeline, workers)
        undisturbed = {
            scale: pipeline.generate(replace(options, cfg_scale=scale, batch_count=3), place="a").pictures
            for scale in (1, 3)
        }
        return [_split_trial(pipeline, workers, options, undisturbed, seed, splits) for seed in seeds]


def _split_trial(pipeline, workers, options, undisturbed, seed, splits):
    """A share is lost, with a spare or with none, from one picture or from several in flight."""
    chance, split = random.Random(seed), splits[(seed + seed // len(FAULTS)) % len(splits)]
    group, scale = chance.sample(workers, chance.choice([2, 3])), chance.choice(list(undisturbed))
    place = f"{chance.choice(workers).name},unet={'+'.join(worker.name for worker in group)}"
    options = replace(options, place=place, split=split, cfg_scale=scale, batch_count=chance.choice([1, 3]))
    if split == "patches":  # By default, half of so few steps would be exact.
        options = replace(options, patches=len(group) + 1, exact_steps=1)
    result, record = _struck(pipeline, workers, options, chance.choice(group), seed, chance.randrange(STEPS), chance)
    expected = undisturbed[scale]
    if split == "patches":  # Each picture must be the one that its record describes.
        recorded = replace(result.options, split="auto", place="a", batch_count=1)
        expected = [pipeline.generate(replace(recorded, seed=x.seed, exact_at=x.exact_at)) for x in result.pictures]
    worst = min(psnr(x.image, y.image) for x, y in zip(result.pictures, expected, strict=False))
    exact_steps = sum(len(picture.exact_at) for picture in result.pictures)
    return {**record, "module": split, "place": place, "matches": bool(worst > SAME), "exact_steps": exact_steps}


def _struck(pipeline, workers, options, victim, seed, step, chance):
    fault = FAULTS[seed % len(FAULTS)]
    strike, mend = {
        "kill": (victim.kill, victim.restart),
        "freeze": (victim.freeze, victim.thaw),
        "partition": (victim.namespace.partition, victim.namespace.heal),
    }[fault]
    moments, noticed = [], threading.Event()
    client = pipeline.cluster.roster.wait_for(lambda worker: worker.name == victim.name, 0)
    client.on_lost(lambda _: (moments.append(time.monotonic()), noticed.set()))
    delay = 0 if step in (0, STEPS - 1) else chance.uniform(0, 0.03)
    saboteur = _Saboteur(lambda: (moments.append(time.monotonic()), strike()), step, delay)

    result = pipeline.generate(options, saboteur)
    saboteur.timer.join()
    if not noticed.wait(60):
        faulthandler.dump_traceback()
        raise AssertionError(f"seed {seed}: the {fault} of {client} ({options.place}, step {step}) was not reported")
    mend()
    _wait_for_all(pipeline, workers)
    return result, {
        "seed": seed,
        "fault": fault,
        "step": step,
        "noticed_seconds": moments[1] - moments[0],
        "steps": len(result.step_seconds) / options.batch_count,
        "failovers": result.statistics["failovers"],
        "warnings": saboteur.warnings,
    }
