"""Follows a chain with its arithmetic on the device, so that each run is queued before the one before it has ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from sdnet_kernels.backend import DeviceStream
from sdnet_kernels.engine.executable import Executable, Segment, input_array
from sdnet_kernels.engine.pacing import Timing
from sdnet_kernels.observer import Observer
from sdnet_proto.chain import Chain, ChainValues, Tensors
from sdnet_proto.program import window

MAX_QUEUED = 2  # One submission runs while the next waits. More would only delay a cancellation.


def run_ahead(
    executable: Executable,
    step: Segment,
    stream: DeviceStream,
    observer: Observer,
    inputs: Tensors,
    chain: Chain,
    report: Callable[[Tensors], None],
) -> Tensors:
    """As `Chain.follow`. What it reports is added to `chain.finished`, from where the host can take over."""
    names = list(executable.plan.program.outputs)
    tensors = executable.tensors_of(names)
    fed = {feed.name: stream.array(input_array(inputs, feed)) for feed, _ in step.feeds}
    values = ChainValues(chain, stream.array)
    queued: deque[Timing] = deque()
    reading = None
    for runs_left in reversed(range(len(chain.next_runs) + 1)):
        for feed, tensor in step.feeds:
            stream.write(tensor, window(fed[feed.name], feed.item, feed.row, tensor.shape))
        for submission in step.submissions or ():
            if len(queued) == MAX_QUEUED:
                observer.pace(queued.popleft()())
            queued.append(stream.submit(submission.run))
            if reading:  # the device has work again, so there is time for the last run's outputs
                chain.finished.append(executable.joined(names, reading()))
                report(chain.finished[-1])
                reading = None
        reading = stream.start_reading(tensors)
        if runs_left:
            fed |= values.after(dict(zip(names, map(stream.copy_of, tensors), strict=True)))
    for timing in queued:
        observer.pace(timing())
    assert reading
    return executable.joined(names, reading())
