"""Finds the groups of workers that could share a module, and the methods that could divide it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate

from sdnet.planning.balancing import block_shares, split_by_blocks, split_by_tokens
from sdnet.planning.device import DeviceProfile
from sdnet.planning.forecast import Forecaster
from sdnet.planning.parts import has_tokens, main_run
from sdnet.planning.pipeline_parallel import blocks_of
from sdnet.planning.splits import (
    AUTO,
    BY_BLOCKS,
    GUIDANCE,
    LAYERS,
    MOST_WORKERS,
    PATCHES,
    PICTURES,
    TOKENS,
    ModuleSplit,
    WorkerNames,
)
from sdnet.runs import Workload, graph_of
from sdnet_proto.errors import Flag, SdnetError

MOST_TRIED = 8  # workers in a group, unless the model needs more
LINK_CLASSES = 4  # Links are classed by powers of three of their rates, and this many of the fastest classes are tried.
# Blocks move only if that saves both this share of the time and these seconds, since short timings are noisy.
WORTH_MOVING = 0.1
WORTH_MOVING_SECONDS = 2.0


def _block_count(workload: Workload, module: str) -> int:
    _, run = main_run(workload, module)
    return blocks_of(graph_of(run.blueprint)).count


def methods_for(workload: Workload, module: str) -> list[str]:
    """Return the methods that can divide the module within one picture."""
    phases = [phase for phase, _ in workload.runs_of(module)]
    if not phases:
        return []
    if any(phase.patches for phase in phases):
        return [PATCHES]
    methods = []
    if any(phase.guided for phase in phases):
        methods.append(GUIDANCE)
    if _block_count(workload, module) > 1:
        methods.append(LAYERS)
    if module == workload.denoiser and all(map(has_tokens, phases)):
        methods.append(TOKENS)
    return methods


def check_method(workload: Workload, method: str) -> None:
    """Refuse a method that cannot divide the denoiser, and name those that can."""
    if not method or not workload.calls:
        return
    possible = methods_for(workload, workload.denoiser)
    if method in possible:
        return
    causes: dict[str, tuple[str | Flag, ...]] = {
        GUIDANCE: ("there is only one half at ", Flag("cfg_scale"), " 1"),
        LAYERS: (f"the denoiser of {workload.label} has no blocks to cut between",),
        TOKENS: (f"the denoiser of {workload.label} is not a transformer",),
    }
    if workload.in_patches:
        causes[method] = ("the picture is drawn in ", Flag("patches"))
    choices = " or ".join([*possible, AUTO])
    raise SdnetError(
        Flag("split"),
        f" {method} cannot be used, since ",
        *causes[method],
        remedy=f"use {choices}",
        usage=f"use --split {choices}",
    )


class SplitFinder:
    """Proposes splits of one module.

    `kept` are the splits of earlier pictures. `seconds` predicts the whole workload's time with the module on some
    workers.
    """

    def __init__(
        self,
        forecaster: Forecaster,
        module: str,
        kept: Collection[ModuleSplit],
        seconds: Callable[[WorkerNames], float],
    ) -> None:
        self._forecaster = forecaster
        self._workload = forecaster.workload
        self._module = module
        self._kept = kept
        self._seconds = seconds

    def eligible(self, method: str, names: Sequence[str], forced: bool) -> list[str]:
        """Return the workers that may take part in a split by this method.

        A share of the tokens needs the whole model. A worker that would stream it takes one only if that is `forced`.
        """
        if method != TOKENS:
            return list(names)
        return [
            device.name
            for device in self._devices(names)
            if device.exchanges and (forced or self._forecaster.holds(device, self._module))
        ]

    def split(self, method: str, names: Sequence[str], ordered: bool = False) -> WorkerNames | None:
        """Divide the module among these workers, if that can be done. With `ordered`, layers follow their order."""
        if method == GUIDANCE:
            return tuple(names) if len(names) == 2 else None
        if method == PICTURES:
            return ModuleSplit(names) if len(names) <= self._workload.pictures else None

        devices = self._devices(names)
        same = (each for each in self._kept if each.method == method and set(each) == set(names))
        kept = [each for each in same if not ordered or tuple(each) == tuple(names)]
        if method == TOKENS:
            # Kept shares come from real steps, so they are better than a forecast.
            split = split_by_tokens(self._forecaster, self._module, self._devices(kept[0]) if kept else devices)
            return kept[0].with_transfer(split.transfer) if kept else split
        if not ordered:
            devices.sort(key=lambda device: (min(device.held_blocks.get(self._module) or [math.inf]), device.name))
        return self._split_by_blocks(method, devices, kept)

    def best(self, method: str, ranked: Sequence[str]) -> list[WorkerNames]:
        """Return the two most promising splits among these workers. Those that are quickest alone must come first."""
        groups = {frozenset(group): group for group in self._groups(method, self._devices(ranked)) if len(group) > 1}
        splits = filter(None, (self.split(method, group) for group in groups.values()))
        return sorted(splits, key=self._seconds)[:2]

    def _devices(self, names: Sequence[str]) -> list[DeviceProfile]:
        return [self._forecaster.devices[name] for name in names]

    def _split_by_blocks(
        self, method: str, devices: Sequence[DeviceProfile], kept: Sequence[ModuleSplit]
    ) -> ModuleSplit | None:
        split = partial(split_by_blocks, self._forecaster, self._module, method)
        devices = devices[: _block_count(self._workload, self._module)]
        names = [device.name for device in devices]
        choices = [split(each, each.shares) for each in kept]
        choices += (split(names, shares) for shares in block_shares(self._forecaster, self._module, devices))
        if not choices:
            return None
        best, *others = choices
        streams = self._forecaster.streams
        for other in others:
            ends_streaming = streams(self._module, best) and not streams(self._module, other)
            least_gain = 0 if ends_streaming else max(WORTH_MOVING * self._seconds(best), WORTH_MOVING_SECONDS)
            if self._seconds(best) - self._seconds(other) > least_gain:
                best = other
        return best

    def _groups(self, method: str, devices: Sequence[DeviceProfile]) -> Iterator[list[str]]:
        names = {device.name for device in devices}
        yield from (list(each) for each in self._kept if each.method == method and names.issuperset(each))
        orders = [devices]
        if method in BY_BLOCKS:
            # A worker's time alone says little if it would stream, so they are ranked by speed and by memory instead.
            cost = self._forecaster.cost(*main_run(self._workload, self._module))
            by_speed = sorted(devices, key=lambda device: (device.compute_seconds(cost), device.name))
            orders = [by_speed, sorted(by_speed, key=lambda device: -_capacity(device))]
            yield [device.name for device in by_speed if device.held_blocks.get(self._module)][:MOST_WORKERS]

        # One slow link holds up a whole group, so groups are also formed without the slowest links.
        classes = sorted({math.floor(math.log(device.link_bytes_per_second, 3)) for device in devices})
        floors = classes[:1]
        if method != PICTURES:
            floors += classes[1:][-LINK_CLASSES:]
        for floor in floors:
            for order in orders:
                linked = [device for device in order if device.link_bytes_per_second >= 3**floor]
                for size in self._sizes(method, linked):
                    yield [device.name for device in linked[:size]]

    def _sizes(self, method: str, devices: Sequence[DeviceProfile]) -> list[int]:
        """Return how many of the first devices to try as a group."""
        if method == GUIDANCE:
            return [2]
        if method == TOKENS:
            return list(range(2, MOST_TRIED + 1))
        pictures = self._workload.pictures
        if method == PICTURES:
            return [*range(2, MOST_TRIED + 1), *range(MOST_TRIED, pictures, MOST_TRIED)[:8], pictures]
        weight_bytes = self._forecaster.cost(*main_run(self._workload, self._module)).weight_bytes(2)
        pooled = accumulate(map(_capacity, devices))
        least = max(2, 1 + sum(size < weight_bytes for size in pooled))
        sizes = [least, least + 1, least + 2]
        if method == PATCHES or pictures > 1:  # The parts then compute at the same time, so each worker adds speed.
            sizes += range(least + 3, MOST_TRIED + 1)
        return [min(size, MOST_WORKERS) for size in sizes]


def _capacity(device: DeviceProfile) -> float:
    """Return the bytes of weights that the worker can both store and load."""
    return min(device.budget_bytes, device.cache_bytes)
