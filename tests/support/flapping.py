"""Seeded trials of the demo model on one worker, with no spare, behind a Wi-Fi link that comes and goes."""

import random
import shutil
import threading
import time
from contextlib import contextmanager
from unittest import mock

from sdnet import Cancelled, Options, Pipeline, SdnetError
from sdnet.context import Cancellation, Events
from sdnet.remote import Roster
from sdnet_proto.errors import DeviceError
from support.netns import Wifi
from support.trials import fresh_home, in_namespaces
from support.workers import Worker

CUT_SECONDS, UP_SECONDS, CUTS = 4, 2, 8
HUNG_SECONDS = 240
PHASES = ("upload", "sampling")
PICTURE = Options(prompt="a red house at sunset", model="demo", steps=40, place="phone")


@contextmanager
def flapping(host, begin=None, cuts=CUTS, delay=0.0, seconds=CUT_SECONDS):
    """Cut and restore the host's link, from `delay` after the event `begin`. Gives the times of the cuts so far."""
    over, times = threading.Event(), []

    def flap():
        while begin and not begin.wait(0.01) and not over.is_set():
            pass
        over.wait(delay)
        while len(times) < cuts and not over.is_set():
            host.cut()
            times.append(time.monotonic())
            over.wait(seconds)
            host.restore()
            over.wait(UP_SECONDS)

    thread = threading.Thread(target=flap)
    thread.start()
    try:
        yield times
    finally:
        over.set()
        thread.join()


def run_trials(seeds):
    """One record for each seed. Even seeds begin to cut during the upload, and odd ones during the sampling."""
    return in_namespaces("support.flapping", "_trials", [Wifi(seed=seeds[0])], list(seeds))


class _Cue(Events):
    def __init__(self, phase, step):
        self._phase, self._step, self.due, self.warnings = phase, step, threading.Event(), []

    def progress(self, worker, stage, done, total):
        if stage == self._phase:
            self.due.set()

    def step(self, step):
        if step.done == self._step:
            self.due.set()

    def decision(self, worker, text, warning=False):
        self.warnings += [text] * warning


def _trials(hosts, key, seeds):
    [host] = hosts
    no_spare = mock.patch.object(Roster, "local", side_effect=DeviceError("this machine has no device"))
    with Worker(name="phone", key=key, namespace=host, args=["-t", 1]) as worker, fresh_home(), no_spare:
        with Pipeline([worker.address]) as pipeline:
            undisturbed = pipeline.generate(PICTURE).image.tobytes()
        return [_trial(worker, undisturbed, seed) for seed in seeds]


def _trial(worker, undisturbed, seed):
    chance, phase = random.Random(seed), PHASES[seed % len(PHASES)]
    if phase == "upload":
        shutil.rmtree(worker.cache)
    cue, stop, began = _Cue(phase, chance.randint(1, PICTURE.steps // 2)), Cancellation(), time.monotonic()
    record = {"seed": seed, "phase": phase, "identical": False, "losses": 0, "error": None}
    watchdog = threading.Timer(HUNG_SECONDS, stop.cancel)
    watchdog.start()
    delay = chance.uniform(0, 2 if phase == "upload" else 0.2)
    with Pipeline([worker.address]) as pipeline, flapping(worker.namespace, cue.due, delay=delay) as cuts:
        try:
            result = pipeline.generate(PICTURE, cue, cancellation=stop)
            record |= {
                "identical": result.image.tobytes() == undisturbed,
                "losses": len(result.statistics["failovers"]),
            }
        except SdnetError as error:
            record["error"] = "hung" if isinstance(error, Cancelled) else str(error)
        finally:
            watchdog.cancel()
    return record | {"cuts": len(cuts), "seconds": time.monotonic() - began, "warnings": cue.warnings}
