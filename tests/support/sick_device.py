"""A real OpenCL device that is slow, or that has a few of its kernels beside some that are wrong, crash or hang."""

import ctypes
import os
import time
from dataclasses import replace

from sdnet_kernels.devices import open_backend
from sdnet_proto.errors import DeviceError
from sdnet_proto.ops import Add
from support.faults import Spoiled, multiplying


def healthy(device, threads):
    backend = open_backend(device, threads)
    real = backend.variants
    backend.variants = lambda task: real(task) if isinstance(task.op, Add) else []
    return backend


def with_faults(device, threads, faults):
    backend = healthy(device, threads)
    real = backend.variants
    known = {
        "wrong": multiplying(backend, 2),
        "crashing": lambda *_: ctypes.string_at(0),
        "hanging": lambda *_: time.sleep(600),
    }

    def variants(task):
        offered = list(real(task))
        return offered and [*(Spoiled(offered[0], name, known[name]) for name in faults), *offered]

    backend.variants = variants
    return backend


def sick(device, threads):
    return with_faults(device, threads, ["wrong", "crashing"])


def hanging(device, threads):
    return with_faults(device, threads, ["hanging"])


def throttled(device, threads):
    """Six times as slow on any machine. On a crowded one `--duty` slows nothing, since waiting for a core is rest."""
    backend = open_backend(device, threads)
    real = backend.timed

    def timed(work):
        seconds = real(work)
        time.sleep(5 * seconds)
        return 6 * seconds

    backend.timed = timed
    return backend


def absent(device, threads):
    raise DeviceError("the card is gone")


def with_bad_webgpu(device, threads):
    """Whatever is asked for is the OpenCL device. As a webgpu device, it has the fault that BAD_DRIVER names."""
    fault = os.environ["BAD_DRIVER"] if device.startswith("webgpu") else None
    if fault == "absent":
        absent(device, threads)
    if fault == "crashing":
        ctypes.string_at(0)
    backend = open_backend("opencl", threads)
    if fault == "wrong":
        real = backend.variants
        doubled = multiplying(backend, 2)
        backend.variants = lambda task: [Spoiled(each, f"wrong-{each.name}", doubled) for each in real(task)[:1]]
    if fault:
        backend.device = replace(backend.device, kind="webgpu")
    return backend
