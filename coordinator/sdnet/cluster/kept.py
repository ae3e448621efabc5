"""Tensors that stay on a worker between runs: a text encoder's output, and inputs that many pictures share.

A worker may lose either. The output is then made again, and the inputs are sent again.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from sdnet.context import Cancellation, Context
from sdnet.remote import KeptTensor, LacksKept, Outputs, RemoteRun, WorkerClient, WorkerLost
from sdnet.remote.graph import Inputs
from sdnet.runs import Arrays, ConstantInput, OpaqueOutput, Phase
from sdnet_proto.errors import SdnetError


class KeptConstants:
    """The constant that a worker has kept for each input of one graph."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[weakref.ref[np.ndarray], KeptTensor]] = {}

    def substituted(self, inputs: Inputs) -> dict[str, np.ndarray | KeptTensor]:
        """The inputs, with each constant that the worker has replaced by its handle."""
        own = dict(inputs)
        for name, (array, kept) in self._kept.copy().items():
            if name in inputs and inputs[name] is array():
                own[name] = kept
        return own

    def note(self, inputs: Inputs, outputs: Outputs) -> None:
        for name, kept in outputs.kept.items():
            if isinstance(array := inputs.get(name), ConstantInput):
                self._kept[name] = weakref.ref(array), kept

    def forget(self) -> None:
        self._kept = {}


def constants_among(inputs: Inputs) -> list[str]:
    """A slice of a constant, such as a guidance half, is a new array at each run and is not worth keeping."""
    return [
        name
        for name, value in inputs.items()
        if isinstance(value, ConstantInput) and not isinstance(value.base, ConstantInput)
    ]


class OutputLost(Exception):
    """The output must be made again, and then the run that reads it can be repeated."""

    def __init__(self, output: KeptOutput) -> None:
        self.output = output


class KeptOutput(OpaqueOutput):
    """The one output of a run. It may be under way, on a worker, here or lost. Sessions on any threads may share it."""

    def __init__(self, phase: Phase, inputs: Arrays, name: str, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._phase = phase
        self.inputs = inputs
        self._name = name
        self._run: RemoteRun | None = None
        self._kept: KeptTensor | None = None
        self._array: np.ndarray | None = None
        self._lock = threading.Lock()

    def expect(self, run: RemoteRun) -> None:
        """Leave the run's result to whoever first needs it."""
        self._run = run

    def take(self, outputs: Outputs) -> None:
        self._kept = outputs.kept.get(self._name)
        self._array = outputs.get(self._name)

    def wait(self, cancellation: Cancellation) -> Outputs | None:
        """Give the first caller the expected result. A failure counts as a loss, so `make_again` meets it again."""
        outputs = None
        with cancellation.holding(self._lock):
            run, self._run = self._run, None
            if run:
                with cancellation.attached(run.cancel), suppress(SdnetError):
                    outputs = run.result()
                    self.take(outputs)
        cancellation.check()
        return outputs

    def value_for(self, reader: WorkerClient | None, context: Context) -> np.ndarray | KeptTensor:
        """The tensor that `reader` has kept, or else the array, which is fetched only once. It raises OutputLost."""
        if (kept := self._kept) and kept.worker is reader:
            return kept
        self.wait(context.cancellation)
        with context.cancellation.holding(self._lock):
            if self._kept and self._kept.worker is reader:
                return self._kept
            if self._array is None and self._kept and self._kept.worker.alive:
                with suppress(LacksKept, WorkerLost):
                    self._array = self._kept.fetch(context)
            if self._array is None:
                raise OutputLost(self)
            return self._array

    def forget_kept(self) -> None:
        self._kept = None

    def make_again(self, run: Callable[[Phase, Arrays], Arrays], cancellation: Cancellation) -> None:
        """`run` must bring the values here, so that they cannot be lost twice."""
        with cancellation.holding(self._lock):
            self._kept = None
            if self._array is None:
                self._array = run(self._phase, self.inputs)[self._name]
