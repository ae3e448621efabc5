"""The real OpenCL back end with some bad kernels put first. A worker gets it with `settings=FAULTY`.

An Affine operation's factor chooses the fault.
"""

import ctypes
import os
import signal
import time
from pathlib import Path

from sdnet_kernels import devices
from sdnet_kernels.backend import Launch, Variant
from sdnet_kernels.engine import pacing
from sdnet_proto import ops

FAULTY = {"backend": "support.faulty_device:open_backend"}
CRASHES_COMPILING, HANGS_COMPILING, CRASHES_RUNNING, IS_KILLED_ONCE, SLOW = 3.0, 5.0, 7.0, 9.0, 1.0
SLOW_SECONDS = 0.02


def trigger(name):
    """A file whose presence sets off a fault at run time."""
    return Path(os.environ["SDNET_HOME"], f"trigger-{name}")


class Faulty(Variant):
    def __init__(self, sound, fault):
        self.sound, self.fault, self.name = sound, fault, f"faulty-{fault:g}"

    def layouts(self, task):
        return self.sound.layouts(task)

    def bind(self, task, operands, pieces):
        if self.fault == CRASHES_COMPILING:
            ctypes.string_at(0)
        if self.fault == HANGS_COMPILING:
            ctypes.PyDLL(None).sleep(1000)  # holding the interpreter's lock, as a driver may
        launches = self.sound.bind(task, operands, pieces)

        def run():
            if self.fault == SLOW:
                time.sleep(SLOW_SECONDS)
            if self.fault == CRASHES_RUNNING and trigger("crash").exists():
                os.abort()
            if self.fault == IS_KILLED_ONCE and trigger("kill").exists():
                trigger("kill").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            for launch in launches:
                launch.run()

        return [Launch(run)]


def open_backend(spec, threads):
    backend = devices.open_backend(spec, threads)
    sound_variants, attempt, patience = backend.variants, pacing.Pacer._attempt, pacing.HANG_SECONDS
    faults = (CRASHES_COMPILING, HANGS_COMPILING, CRASHES_RUNNING, IS_KILLED_ONCE, SLOW)

    def variants(task):
        sound = list(sound_variants(task))
        if type(task.op) is not ops.Affine or task.op.factor not in faults:
            return sound
        return [Faulty(sound[0], task.op.factor), *([] if task.op.factor == SLOW else sound)]

    def impatient_attempt(pacer, variant, task):
        pacing.HANG_SECONDS = 1 if getattr(variant, "fault", None) == HANGS_COMPILING else patience
        return attempt(pacer, variant, task)

    backend.variants, pacing.Pacer._attempt = variants, impatient_attempt
    reset_peak = backend.reset_peak
    backend.reset_peak = lambda: os.abort() if trigger("reset").exists() else reset_peak()
    pacing.CPU_SLICE_SECONDS = pacing.GPU_SLICE_SECONDS
    return backend
