"""How much of a module each worker of a group should get."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from sdnet.planning.batches import is_crowded
from sdnet.planning.cost import block_costs, cost_of_share
from sdnet.planning.cuts import in_halves, main_run
from sdnet.planning.device import Device
from sdnet.planning.forecast import Forecaster
from sdnet.planning.layers import blocks_of
from sdnet.planning.splits import LAYERS, TOKENS, Split, bounds

TOKEN_UNITS = 64  # shares come in these, so that rows stay round numbers and few different graphs are ever built
ALIKE = 1.15  # twins whose measured speeds are this close are taken to be equal
WORKING_MARGIN = 2  # rough working memory leaves out the kernels' scratch


def token_shares(rates: Sequence[float]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in pairwise(bounds(TOKEN_UNITS, rates)))


def by_tokens(forecaster: Forecaster, module: str, devices: Sequence[Device]) -> Split:
    """So that all take the same time, though each has a fixed cost too."""
    whole = forecaster.cost(*main_run(forecaster.workload, module))
    seconds = np.array([device.compute_seconds(whole) * device.crowding(devices) for device in devices])
    fixed = seconds * [each.by_rates(cost_of_share(whole, 0).work) / each.by_rates(whole.work) for each in devices]
    rates = 1 / (seconds - fixed)
    shares = np.maximum(((1 + fixed @ rates) / rates.sum() - fixed) * rates, 0)
    alike = len({device.kernels for device in devices}) == 1 and seconds.max() < ALIKE * seconds.min()
    return Split((each.name for each in devices), TOKENS, token_shares([1] * len(devices) if alike else list(shares)))


def by_layers(forecaster: Forecaster, module: str, devices: Sequence[Device]) -> Iterator[Split]:
    """In order of preference: with the blocks that the workers hold, at an even pace, and for one quick call."""
    crowded = is_crowded(forecaster.workload, devices)
    tables = _Tables(forecaster, module, crowded)
    seconds, uploads, excess = (np.array(each) for each in zip(*map(tables.of, devices), strict=True))
    streaming = np.array([device.stream_seconds(each) for device, each in zip(devices, excess, strict=True)])
    resident = np.where(excess > 0, np.inf, seconds)

    names = [device.name for device in devices]
    held = np.array([tables.sums(tables.lacking(device)) == 0 for device in devices])
    if shares := _cheapest(np.where(held, resident, np.inf), np.maximum):
        yield Split(names, LAYERS, shares, crowded)
    for combine in (np.maximum, np.add):
        if shares := _cheapest(resident + uploads, combine) or _cheapest(seconds + uploads + streaming, combine):
            yield Split(names, LAYERS, shares, crowded)


def _cheapest(costs: np.ndarray, combine: np.ufunc) -> list[int] | None:
    """`costs` is by worker, first block and end. Gives each worker's count of blocks, one or more."""
    best, starts = costs[0, 0], []
    for own in costs[1:]:
        # The sum breaks ties, so that the workers that do not set the pace are balanced too.
        totals = combine(best[:, None], own) + 1e-3 * (best[:, None] + own)
        starts.append(totals.argmin(0))
        best = totals.min(0)
    if not np.isfinite(best[-1]):
        return None
    cuts = [len(best) - 1]
    for each in reversed(starts):
        cuts.append(int(each[cuts[-1]]))
    return [stop - start for start, stop in pairwise([0, *reversed(cuts)])]


class _Tables:
    """What each range of a module's blocks would take, by its first block and its end."""

    def __init__(self, forecaster: Forecaster, module: str, crowded: bool) -> None:
        self._forecaster, self._module, workload = forecaster, module, forecaster.workload
        phase, run = main_run(workload, module)
        halved = in_halves(phase, run) and not crowded
        graph, self._whole = forecaster.graph(run, halved), forecaster.cost(phase, run, halved)
        self._calls = sum(each.calls for each, _ in workload.runs_of(module)) * workload.pictures * (1 + halved)
        self._costs, blocks = block_costs(graph, phase.stage), blocks_of(graph)
        self._crossing = np.array(blocks.crossing())
        self._valid = np.triu(np.ones((blocks.count + 1,) * 2, bool), 1)
        working = np.array([0, *(cost.working_elements if cost else 0 for cost in self._costs)])
        self._working = np.maximum.accumulate(np.where(self._valid, working, 0), 1)

    def sums(self, values: Sequence[float]) -> np.ndarray:
        totals = np.concatenate([[0], np.cumsum(values)])
        return totals - totals[:, None]

    def lacking(self, device: Device) -> list[float]:
        held = device.held_blocks.get(self._module, ())
        complete = not device.missing_bytes.get(self._module)
        return [float(not complete and index not in held) for index in range(len(self._costs))]

    def of(self, device: Device) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The seconds of a call, the seconds of uploading for each call, and the bytes beyond its memory."""
        costs, forecaster = self._costs, self._forecaster
        correction = device.compute_seconds(self._whole) / device.by_rates(self._whole.work)
        seconds = self.sums([correction * device.by_rates(cost.work) if cost else 0 for cost in costs])
        travelling = device.item_bytes * (self._crossing + self._crossing[:, None])
        seconds += travelling / device.link_bytes_per_second
        stored = self.sums([cost.stored_bytes if cost else 0 for cost in costs])
        uploads = self.sums(forecaster.missing_blocks(device, self._module)) / device.link_bytes_per_second

        needed = self.sums([cost.weight_bytes(2) if cost else 0 for cost in costs])
        needed += device.item_bytes * (
            WORKING_MARGIN * self._working + np.maximum.outer(self._crossing, self._crossing)
        )
        excess = np.maximum(needed - forecaster.room(device, self._module), 0)
        return np.where(self._valid & (stored <= device.cache_bytes), seconds, np.inf), uploads / self._calls, excess
