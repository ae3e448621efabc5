"""Two served workers that the system tests share: `desk` on torch's CPU device and `phone` on OpenCL."""

import json
import os
import subprocess
import sys

import pytest

from sdnet import Options, Pipeline
from support.workers import KEY, Worker, start_workers


@pytest.fixture(scope="session")
def desk_and_phone():
    with start_workers(Worker("cpu", "desk", args=["-t", 1]), Worker("opencl", "phone", args=["-t", 1])) as workers:
        yield workers


@pytest.fixture(scope="module")
def pipeline(desk_and_phone):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNET_KEY", KEY)
        pipeline = Pipeline([worker.address for worker in desk_and_phone], discover=False)
    with pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def draw(pipeline):
    """A quick demo picture on `desk`, with any option changed."""
    base = Options(prompt="a red house in a meadow at sunset", model="demo", steps=4, type="f32", place="desk")
    return lambda events=None, **changes: pipeline.generate(base.updated(changes), events)


class Command:
    """`sdnet generate` as a process, in a folder of its own."""

    def __init__(self, folder, workers=()):
        self.folder, self.workers = folder, workers

    def start(self, *words, **settings):
        command = [sys.executable, "-m", "sdnet", "generate", *map(str, words)]
        command += [word for worker in self.workers for word in ("--worker", worker.address)]
        env = {**os.environ, **({"SDNET_KEY": KEY} if self.workers else {}), **settings.pop("env", {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=env, **{**pipes, **settings})

    def __call__(self, *words, code=0, **settings):
        process = self.start(*words, **settings)
        out, err = process.communicate()
        assert process.returncode == code and "Traceback" not in err, err
        return out, err

    def report(self, *words):
        return json.loads(self(*words, "--json")[0])


@pytest.fixture
def served(tmp_path, desk_and_phone):
    return Command(tmp_path, desk_and_phone)


@pytest.fixture
def alone(tmp_path):
    """On a machine with no key and no served worker."""
    return Command(tmp_path)
