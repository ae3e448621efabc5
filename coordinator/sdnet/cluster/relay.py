"""Carries the outputs of one part of a phase to the parts that it feeds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sdnet.cluster.warm import WarmGraph
from sdnet.planning.cuts import Part
from sdnet.planning.layers import is_carried
from sdnet.remote import Outputs, RemoteRun
from sdnet.runs import Arrays

_HALF_MAX = float(np.finfo(np.float16).max)


class Finished(NamedTuple):
    part: Part
    warm: WarmGraph
    sent: float  # when it was started, by time.perf_counter
    outputs: Outputs


def inputs_of(part: Part, warm: WarmGraph, inputs: Arrays) -> dict[str, np.ndarray]:
    """Those that the part's graph reads, and of a batch of two the part's half."""
    own = {name: inputs[name] for name in warm.graph.inputs if name in inputs}
    if part.half is None:
        return own
    return {name: value[part.half : part.half + 1] if len(value) == 2 else value for name, value in own.items()}


def job_of(part: Part, job: Hashable) -> Hashable:
    return None if job is None else (job, part.half)


def result_of(results: Sequence[tuple[Part, Arrays]]) -> Arrays:
    """The phase's outputs, from those of its parts."""
    halves: dict[int, dict[str, np.ndarray]] = {}
    for part, outputs in results:
        if not part.feeds:
            own = {name: value for name, value in outputs.items() if not is_carried(name, part.runs[0].module)}
            halves.setdefault(part.half or 0, {}).update(own)
    return (
        halves[0] if len(halves) == 1 else {name: np.concatenate([x, halves[1][name]]) for name, x in halves[0].items()}
    )


class Turn:
    """A part's run. One that its own worker feeds starts only once that source has computed.

    It could otherwise reach the device first, and hold it while it waits for the source.
    """

    def __init__(self, part: Part, warm: WarmGraph, start: Callable[[], RemoteRun]) -> None:
        self.part, self.warm, self._start = part, warm, start
        self._run = None if any(source.worker == part.worker for source in part.sources) else start()

    def started(self) -> RemoteRun:
        self._run = self._run or self._start()
        return self._run

    def cancel(self) -> None:
        if self._run:
            self._run.cancel()


class Relay:
    """Passes each output on as soon as it has come from all of a part's sources, so that both links work at once.

    Several sources' values are summed here, so the receiver's link carries one set.
    """

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns = turns
        self._arrived: dict[tuple[int, str], list[tuple[Part, np.ndarray]]] = {}

    def add(self, source: Part, name: str, value: np.ndarray) -> None:
        for index, turn in enumerate(self._turns):
            part, warm = turn.part, turn.warm
            if source in part.sources and name in warm.graph.inputs:
                run = turn.started()
                terms = self._arrived.setdefault((index, name), [])
                terms.append((source, value))
                senders = sum(each.part in part.sources and name in each.warm.graph.outputs for each in self._turns)
                if len(terms) == senders:
                    del self._arrived[index, name]
                    run.supply({name: summed(part, warm.graph.inputs[name].dims, terms)})


def summed(part: Part, shape: tuple[int, ...], terms: Sequence[tuple[Part, np.ndarray]]) -> np.ndarray:
    placed = []
    for source, value in terms:
        rows = slice(None)
        if part.half is not None and len(value) == 2:
            value = value[part.half : part.half + 1]
        elif part.half is None and source.half is not None:
            rows = slice(source.half, source.half + 1)
        placed.append((rows, value))
    if len(placed) == 1 and placed[0][1].shape == shape:
        return placed[0][1]
    total = np.zeros(shape, np.float32)
    for rows, value in placed:
        total[rows] += value
    half = all(value.dtype == np.float16 for _, value in placed) and np.abs(total).max() <= _HALF_MAX
    return total.astype(np.float16) if half else total
