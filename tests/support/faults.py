"""Real back ends with a fault put in, and an observer that keeps what it is told."""

import numpy as np

from sdnet_kernels.backend import KernelFailure, Launch, OutOfMemory, Variant
from sdnet_kernels.engine.records import kind_of
from sdnet_kernels.observer import Observer


class Listener(Observer):
    def __init__(self):
        self.decisions, self.warnings, self.stages, self.busy = [], [], [], []

    def decision(self, text, warning=False):
        (self.warnings if warning else self.decisions).append(text)

    def progress(self, stage, done, total):
        self.stages.append((stage, done, total))

    def pace(self, busy_seconds):
        self.busy.append(busy_seconds)


class Spoiled(Variant):
    """Does the work of another variant, then calls `after(task, output)`."""

    def __init__(self, inner, name, after):
        self.inner, self.name, self.family, self.after = inner, name, inner.family, after

    def layouts(self, task):
        return self.inner.layouts(task)

    def scratch_bytes(self, task):
        return self.inner.scratch_bytes(task)

    def hidden_bytes(self, task):
        return self.inner.hidden_bytes(task)

    def bind(self, task, operands, pieces):
        return [*self.inner.bind(task, operands, pieces), Launch(lambda: self.after(task, operands.output), 0.0)]


def prefer(backend, name, after, kind="conv 3x3"):
    """Offer a spoiled copy of the default variant ahead of the real ones."""
    real = backend.variants

    def variants(task):
        offered = list(real(task))
        return [Spoiled(offered[0], name, after), *offered] if kind_of(task) == kind else offered

    backend.variants = variants


def multiplying(backend, factor, when=lambda task: True):
    def after(task, output):
        if when(task):
            backend.write(output, backend.read(output) * np.float16(factor))

    return after


def refuse_to_launch(task, output):
    raise KernelFailure("out of resources")


def limit_memory_late(backend, capacity):
    """Allocations succeed, and fail only when they are used, as on a phone."""
    sizes = {}
    allocate, release, synchronize = backend.allocate, backend.release, backend.synchronize

    def counted_allocate(nbytes):
        buffer = allocate(nbytes)
        sizes[id(buffer)] = nbytes
        return buffer

    def counted_release(buffer):
        del sizes[id(buffer)]
        release(buffer)

    def failing_synchronize():
        synchronize()
        if sum(sizes.values()) > capacity:
            raise OutOfMemory("at first use")

    backend.allocate, backend.release, backend.synchronize = counted_allocate, counted_release, failing_synchronize
