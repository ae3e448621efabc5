"""Outputs as pixels, and chains whose arithmetic is done on the device. A CUDA card takes part if there is one."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch

from sdnet_kernels.backend import OutOfMemory
from sdnet_kernels.engine import Engine
from sdnet_kernels.observer import Observer
from sdnet_proto.chain import Chain, NextRun, given_name
from sdnet_proto.errors import Cancelled, GraphError
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.graph import Builder
from sdnet_proto.reports import LoadOptions
from sdnet_proto.weights import from_array
from support import as_card

CARDS = ["cuda"] if torch.cuda.is_available() else []
DEVICES = ["cpu", *CARDS]
SHAPE = (1, 8, 8, 16)
RNG = np.random.default_rng(0)
INPUTS = {"x": RNG.standard_normal(SHAPE, np.float32), "text": RNG.standard_normal((2, *SHAPE[1:]), np.float32)}


class Watcher(Observer):
    def __init__(self):
        self.warnings = []
        self.paces_left = math.inf

    def decision(self, text, warning=False):
        self.warnings += [text] * warning

    def pace(self, busy_seconds):
        self.paces_left -= 1
        if self.paces_left == 0:
            raise Cancelled


class Denoiser:
    """A guided step that has run until it is only a replay."""

    def __init__(self, device, dtype):
        b = Builder("unet")
        x = b.linear(b.input("x", SHAPE), from_array(2 * np.eye(16, dtype=np.float32)[::-1]))
        self.graph = b.finish(y=x + b.affine(b.input("text", (2, *SHAPE[1:]), "job"), 0.5))
        self.options = LoadOptions(dtype)
        self.watcher = Watcher()
        self.engine = Engine(as_card.open_backend(device, None), self.watcher)
        for _ in range(6):
            self.run({})
        self.queued = 0
        stream = self.engine.backend.stream
        submit = stream.submit

        def counted(work):
            self.queued += 1
            return submit(work)

        stream.submit = counted

    def run(self, changed):
        return self.engine.run(self.graph, local_bytes, self.options, INPUTS | changed, "earlier job")

    def on_device(self, chain):
        seen = []
        last = self.engine.follow(
            self.graph, local_bytes, self.options, INPUTS, "job", copy.deepcopy(chain), seen.append
        )
        return np.stack([outputs["y"] for outputs in (*seen, last)])

    def on_host(self, chain):
        seen = []
        last = chain.follow(self.run, seen.append)
        return np.stack([outputs["y"] for outputs in (*seen, last)])


def sampler(factors):
    """Each next x is (unguided + (guided - unguided) * factor) / 3.7 + noise."""
    chain = Chain()
    for step, factor in enumerate(factors):
        at = 10 * step
        terms = [("subtract", (at + 1, at), 0), ("number", (), factor), ("multiply", (at + 2, at + 3), 0)]
        terms += [("add", (at, at + 4), 0), ("number", (), 3.7), ("divide", (at + 5, at + 6), 0)]
        terms += [("given", SHAPE, 0), ("add", (at + 7, at + 8), 0)]
        chain.next_runs.append(NextRun(terms, {"x": at + 9}))
        chain.given[given_name(at + 8)] = np.random.default_rng(step).standard_normal(SHAPE, np.float32)
    return chain


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_a_chain_gives_the_same_bits_on_the_device_as_on_the_host(device, dtype):
    denoiser = Denoiser(device, dtype)
    chain = sampler([7.5, 0.3, -2.1, 1e-3, 4.4])
    ahead = denoiser.on_device(chain)
    assert denoiser.queued == 6
    denoiser.watcher.rests = True  # which makes the engine wait for each run
    np.testing.assert_array_equal(ahead, denoiser.on_host(chain))


@pytest.mark.filterwarnings("ignore:invalid value")  # the next input is worked out before the overflow is seen
@pytest.mark.parametrize("device", ["opencl", *CARDS])
def test_an_overflow_within_a_chain_is_made_good_from_that_run_on(device):
    denoiser = Denoiser(device, "f16")
    chain = sampler([1, 1, 3e5, 1])
    ahead = denoiser.on_device(chain)
    assert denoiser.queued >= 4
    assert len(ahead) == 5
    assert np.isfinite(ahead).all()
    assert np.abs(ahead[3]).max() > 65504
    assert "not finite in f16" in denoiser.watcher.warnings[-1]
    np.testing.assert_allclose(ahead, Denoiser(device, "f32").on_host(chain), atol=0.02 * np.abs(ahead).max())


@pytest.mark.parametrize("device", DEVICES)
def test_a_chain_can_be_cancelled_and_the_next_is_right(device):
    denoiser = Denoiser(device, "f32")
    chain = sampler([2] * 20)
    denoiser.watcher.paces_left = 5
    with pytest.raises(Cancelled):
        denoiser.on_device(chain)
    assert 0 < denoiser.queued < 10
    np.testing.assert_array_equal(denoiser.on_device(chain), denoiser.on_host(chain))


def test_a_chain_goes_on_from_the_host_if_the_device_has_no_room_for_its_values():
    denoiser = Denoiser("cpu", "f32")
    chain = sampler([2, 3, 4, 5])
    stream = denoiser.engine.backend.stream
    stream.copy_of = mock.Mock(wraps=stream.copy_of, side_effect=[mock.DEFAULT, mock.DEFAULT, OutOfMemory()])
    np.testing.assert_array_equal(denoiser.on_device(chain), denoiser.on_host(chain))
    assert stream.copy_of.call_count == 3
    assert not denoiser.watcher.warnings


def test_nothing_is_queued_ahead_of_a_rest():
    denoiser = Denoiser("cpu", "f32")
    denoiser.watcher.rests = True
    assert len(denoiser.on_device(sampler([2, 2]))) == 3
    assert not denoiser.queued


@pytest.mark.parametrize("device", [*DEVICES, "opencl"])
@pytest.mark.parametrize(("dtype", "max_alloc"), [("f32", None), ("f16", None), ("f32", 1 << 21)])
def test_pixels_come_as_bytes(device, dtype, max_alloc):
    shape = (1, 1024 if device == "cuda" else 256, 768, 3)  # a card converts this in two parts
    b = Builder("vae")
    graph = b.finish(y=b.affine(b.input("x", shape), 1.5))
    engine = Engine(as_card.open_backend(device, None), max_alloc=max_alloc)
    x = np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)

    def run(graph):
        return engine.run(graph, local_bytes, LoadOptions(dtype), {"x": x})["y"]

    *earlier, pixels = (run(graph.with_pixels("y")) for _ in range(6))  # the last ones are queued ahead
    np.testing.assert_array_equal(earlier[0], pixels)
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, np.rint((run(graph).astype(np.float32) + 1) * 127.5).clip(0, 255))
    x[0, -1, -1, -1] = np.nan
    with pytest.raises(GraphError, match="not finite"):
        run(graph.with_pixels("y"))
