"""The arrays that go into and come out of the runs of one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np

from sdnet.cluster.graphs import Step, graph_of
from sdnet.cluster.layout import Part
from sdnet.cluster.lookahead import Call, Upcoming, chain_of
from sdnet.cluster.warm import WarmGraph
from sdnet.cluster.workload import Conditioning
from sdnet.networks import UNet
from sdnet.remote import CancelToken, Outputs, RemoteRun
from sdnet_proto.chain import Chain

Arrays = Mapping[str, np.ndarray]
_HALF_MAX = float(np.finfo(np.float16).max)


def part_inputs(part: Part, shared: Arrays, conditioning: Conditioning, strengths: Sequence[float]) -> Arrays:
    rows = slice(None) if part.half is None else slice(part.half, part.half + 1)
    inputs = {**shared, "text": conditioning.text[rows, :, None]}
    if conditioning.added is not None:
        inputs["added"] = conditioning.added.reshape(len(conditioning.added), 1, 1, -1)[rows]
    for index in part.controlnets:
        inputs[f"hint{index}"] = conditioning.hints[index]
    return inputs | _strength_inputs(part.controlnets, strengths)


def _strength_inputs(controlnets: Sequence[int], strengths: Sequence[float]) -> dict[str, np.ndarray]:
    return {f"strength{index}": np.full((1, 1, 1, 1), strengths[index], np.float32) for index in controlnets}


def acting(strengths: Sequence[float]) -> list[int]:
    return [index for index, strength in enumerate(strengths) if strength]


def step_chain(unet: UNet, calls: Sequence[Call]) -> Chain:
    """From the first call through those that need the same graph, with every ControlNet beside the UNet."""
    active = acting(calls[0].strengths)
    alike = takewhile(lambda call: acting(call.strengths) == active, calls[1:])
    later = (
        (call, {"latent": call.x, "time": unet.time_input(call.timestep), **_strength_inputs(active, call.strengths)})
        for call in alike
    )
    return chain_of(calls[0], later)


class RunAhead:
    """Holds a chain whose later results are still to be read."""

    def __init__(self) -> None:
        self._held: tuple[RemoteRun, WarmGraph, Upcoming | None] | None = None

    def keep(self, run: RemoteRun, graph: WarmGraph, upcoming: Upcoming | None) -> None:
        self._held = (run, graph, upcoming) if run.results_left else None

    def take(self, graph: WarmGraph, upcoming: Upcoming | None, cancel: CancelToken) -> Outputs | None:
        """The next result, unless the chain has ended or failed, or is for another graph or sampler."""
        held, self._held = self._held, None
        if held is None:
            return None
        run = held[0]
        if held[1:] != (graph, upcoming):
            run.cancel()
            return None
        cancel.attach(run.cancel)
        try:
            outputs = run.result()
        finally:
            cancel.detach(run.cancel)
        self.keep(run, graph, upcoming)
        return outputs

    def cancel(self) -> None:
        """From any thread."""
        if held := self._held:
            held[0].cancel()


class Relay:
    """Passes each residual on as soon as it has come from every ControlNet worker, so that both links work at once.

    Several workers' residuals are summed here, and a UNet's link carries one set.
    """

    def __init__(self, controls: Sequence[Part], unets: Sequence[tuple[Part, Step, RemoteRun]]) -> None:
        self._controls, self._unets = controls, unets
        self._arrived: dict[str, dict[Part, np.ndarray]] = {}

    def add(self, source: Part, name: str, residual: np.ndarray) -> None:
        arrived = self._arrived.setdefault(name, {})
        arrived[source] = residual
        if len(arrived) == len(self._controls):
            del self._arrived[name]
            for part, recipe, run in self._unets:
                if terms := [(each, arrived[each]) for each in self._controls if each.feeds(part)]:
                    run.supply({name: _summed(part, graph_of(recipe).inputs[name].dims, terms)})


def _summed(part: Part, shape: tuple[int, ...], terms: Sequence[tuple[Part, np.ndarray]]) -> np.ndarray:
    placed = []
    for source, residual in terms:
        rows = slice(None)
        if part.half is not None and len(residual) == 2:
            residual = residual[part.half : part.half + 1]
        elif part.half is None and source.half is not None:
            rows = slice(source.half, source.half + 1)
        placed.append((rows, residual))
    if len(placed) == 1 and placed[0][1].shape == shape:
        return placed[0][1]
    total = np.zeros(shape, np.float32)
    for rows, residual in placed:
        total[rows] += residual
    half = all(residual.dtype == np.float16 for _, residual in placed) and np.abs(total).max() <= _HALF_MAX
    return total.astype(np.float16) if half else total
