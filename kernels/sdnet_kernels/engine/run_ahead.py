"""Queues a step's work on a card ahead of time, so that the card does not wait for the host.

A chain's arithmetic is done on the card too, and each of its runs is queued before the one before it has ended.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection

import numpy as np

from sdnet_kernels.backend import Backend
from sdnet_kernels.engine.executable import Executable, Segment, input_array
from sdnet_kernels.engine.pacing import Timing
from sdnet_kernels.observer import Observer
from sdnet_proto.chain import Chain, ChainValues, Tensors
from sdnet_proto.program import window

MAX_QUEUED = 2  # One submission runs while the next waits. More would only delay a cancellation.


class QueuedStep:
    """A step whose submissions no longer change, on a back end that can queue work ahead."""

    def __init__(self, executable: Executable, step: Segment, backend: Backend, observer: Observer) -> None:
        assert backend.stream
        self._executable = executable
        self._step = step
        self._backend = backend
        self._stream = backend.stream
        self._observer = observer
        self._names = list(executable.plan.program.outputs)
        self._tensors = executable.tensors_of(self._names)
        self._queued: deque[Timing] = deque()

    def run(self, inputs: Tensors, pixels: Collection[str]) -> dict[str, np.ndarray]:
        for feed, tensor in self._step.feeds:
            values = window(input_array(inputs, feed), feed.item, feed.row, tensor.shape)
            self._backend.write(tensor, np.ascontiguousarray(values))
        for submission in self._step.submissions or ():
            self._submit(submission.run)
        return self._finish(pixels)

    def follow(self, inputs: Tensors, chain: Chain, report: Callable[[Tensors], None]) -> Tensors:
        """As `Chain.follow`. What it reports is added to `chain.finished`, from where the host can take over."""
        stream = self._stream
        fed = {feed.name: stream.array(input_array(inputs, feed)) for feed, _ in self._step.feeds}
        values = ChainValues(chain, stream.array)
        reading = None
        for runs_left in reversed(range(len(chain.next_runs) + 1)):
            for feed, tensor in self._step.feeds:
                stream.write(tensor, window(fed[feed.name], feed.item, feed.row, tensor.shape))
            for submission in self._step.submissions or ():
                self._submit(submission.run)
                if reading:  # the card has work again, so there is time for the last run's outputs
                    chain.finished.append(self._executable.joined(self._names, reading()))
                    report(chain.finished[-1])
                    reading = None
            if runs_left:
                reading = stream.start_reading(self._tensors)
                fed |= values.after(dict(zip(self._names, map(stream.copy_of, self._tensors), strict=True)))
        return self._finish(())

    def _submit(self, work: Callable[[], object]) -> None:
        if len(self._queued) == MAX_QUEUED:
            self._observer.pace(self._queued.popleft()())
        self._queued.append(self._stream.submit(work))

    def _finish(self, pixels: Collection[str]) -> dict[str, np.ndarray]:
        reading = self._stream.start_reading(self._tensors, self._executable.tensors_of(pixels))
        for timing in self._queued:
            self._observer.pace(timing())
        return self._executable.joined(self._names, reading())
