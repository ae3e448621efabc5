"""A card that computes nothing and sleeps for as long as an H100 would work. A worker gets it with `settings=IDLE`."""

import time
from dataclasses import dataclass

import numpy as np

from sdnet_kernels.backend import Backend, Launch, Layout, Variant
from sdnet_kernels.engine.trial import KernelTrial
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB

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


class _IdleCard(Backend):
    kernel_version = "idle"
    probe_seconds = 0

    def __init__(self):
        self.device = DeviceInfo("cuda", 0, "idle card", "none", 64 * GIB, 64 * GIB, False, ("f16", "f32"))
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
        return lambda: time.sleep(seconds)

    def _ignore(self, *_):
        pass

    release = store = write = synchronize = reset_peak = _ignore


def open_backend(spec, threads):
    KernelTrial.problem = lambda self, variant: None  # the probes would rightly disable a kernel that computes nothing
    return _IdleCard()
