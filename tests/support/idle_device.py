"""A card that computes nothing and sleeps for as long as an H100 would work. A worker gets it with `settings=IDLE`."""

import time
from dataclasses import dataclass

import numpy as np

from sdnet_kernels.backend import Backend, Launch, Layout, Variant
from sdnet_kernels.engine.trial import KernelTrial
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB
from support.as_card import HostStream

IDLE = {"backend": "support.idle_device:open_backend"}
FLOPS = 275e12  # gives a guided SD 1.5 step its 5.7 ms


@dataclass
class _Work:
    flops: int

    def __call__(self):
        pass


class _Nothing(Variant):
    name = "nothing"

    def layouts(self, task):
        return [Layout("none", task.precision.weights, 2 * int(np.prod(dims))) for dims in task.weights]

    def bind(self, task, operands, pieces):
        return [Launch(_Work(task.flops))]


class _IdleStream(HostStream):
    def submit(self, work):
        seconds = work()
        ends = self._backend.ends

        def wait():
            _sleep_until(ends)
            return seconds

        return wait

    def start_reading(self, tensors, pixels=()):
        ends = self._backend.ends

        def arrays():
            _sleep_until(ends)
            return self._backend.read_results(tensors, pixels)

        return arrays

    def copy_of(self, tensor):
        return np.zeros(tensor.shape, np.float32)


def _sleep_until(moment):
    time.sleep(max(0, moment - time.perf_counter()))


class _IdleCard(Backend):
    kernel_version = "idle"
    probe_seconds = 0
    merges_loras = True

    def __init__(self):
        self.device = DeviceInfo("cuda", 0, "idle card", "none", 64 * GIB, 64 * GIB, False, ("f16", "f32"))
        self.stream = _IdleStream(self)
        self.ends = 0.0  # when the work that is queued will be done
        self._variants = [_Nothing()]
        self._noise = (np.random.default_rng(0).standard_normal(2**24) / 2).astype(np.float16)

    def variants(self, task):
        return self._variants

    def allocate(self, nbytes):
        return object()

    def read(self, tensor):
        values = self._noise[: tensor.shape.size].reshape(tensor.shape)
        return values.astype(np.float16 if tensor.dtype == "f16" else np.float32)

    def free_bytes(self):
        return self.device.memory_bytes

    def peak_bytes(self):
        return 0

    def record(self, launches):
        seconds = sum(launch.run.flops for launch in launches) / FLOPS

        def queue():
            self.ends = max(self.ends, time.perf_counter()) + seconds
            return seconds

        return queue

    def synchronize(self):
        _sleep_until(self.ends)

    def read_results(self, tensors, pixels=()):
        """A card checks its results, and makes pixels of them, by itself."""
        return [np.full(each.shape, 128, np.uint8) if each in pixels else self.read(each) for each in tensors]

    def _ignore(self, *_):
        pass

    release = store = write = reset_peak = _ignore


def open_backend(spec, threads):
    KernelTrial.problem = lambda self, variant: None  # the probes would rightly disable a kernel that computes nothing
    return _IdleCard()
