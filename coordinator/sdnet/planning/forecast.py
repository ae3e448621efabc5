"""Predicts the time and the memory that a placement would take."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sdnet.planning.call_time import ResourceUsage, TimedPart, time_call
from sdnet.planning.cost import GraphCost, block_costs, cost_of, cost_of_layers, cost_of_share
from sdnet.planning.device import UNFIT_SECONDS, DeviceProfile, MemoryFit
from sdnet.planning.overlap import by_patches, by_tokens
from sdnet.planning.parts import (
    BlockRange,
    GraphSlice,
    PartKey,
    PhasePart,
    TokenShare,
    blueprint_of,
    cut,
    main_run,
    parts_of,
)
from sdnet.planning.patch_parallel import patches_of
from sdnet.planning.residuals import oversized_residuals
from sdnet.planning.splits import PICTURES, Placement, WorkerNames, in_flight, method_of
from sdnet.runs import Phase, PhaseKind, Run, Workload, graph_of
from sdnet_proto.graph import Graph

TILING_OVERHEAD = 1.6  # Tiles overlap, so they take this many times as long as the whole.

# The tightest fit, by worker and module. Runs that are joined into one graph count under the first one's module.
MemoryFits = dict[tuple[str, str], MemoryFit]


class Forecast(NamedTuple):
    stages: dict[str, float]  # seconds: waiting for uploads and loads, then text, encode, sampling and decode
    fits: MemoryFits
    period: float  # the seconds from one picture to the next, while the workers are warm and always have work
    uploads: dict[str, float]  # bytes, by worker

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    @property
    def warm_seconds(self) -> float:
        return self.seconds - self.stages["waiting"]


class _ModuleLoad(NamedTuple):
    device: DeviceProfile
    module: str
    cost: GraphCost
    missing_bytes: float


class _PlacedPhase(NamedTuple):
    stage: PhaseKind
    seconds: float  # of all its calls
    usage: ResourceUsage
    busy: list[DeviceProfile]
    loads: list[_ModuleLoad]  # what must be on the devices first
    fits: list[tuple[tuple[str, str], MemoryFit]]


class Forecaster:
    """Call it with a placement to get a forecast.

    It remembers each phase's time on each set of workers, since a search meets the same ones again and again.
    """

    def __init__(self, workload: Workload, devices: Sequence[DeviceProfile]) -> None:
        self.workload = workload
        self.devices = {device.name: device for device in devices}
        self._costs: dict[tuple[Run, bool, GraphSlice], GraphCost] = {}
        self._runs: dict[tuple[DeviceProfile, PartKey], tuple[float, MemoryFit]] = {}
        self._phases: dict[tuple[object, ...], _PlacedPhase] = {}

    def __call__(self, placement: Placement) -> Forecast:
        workload = self.workload
        pictures = [self._picture(each) for each in in_flight(workload, placement)]
        fits = _tightest_fits(pictures)

        timeline = _LoadTimeline()
        stages = dict.fromkeys(("waiting", *(stage.name.lower() for stage in PhaseKind)), 0.0)
        for placed in pictures[0]:
            if len(pictures) == 1 or not self._repeats(placed):
                timeline.prepare(placed.loads)
                times = workload.pictures if self._repeats(placed) else 1
                stages[placed.stage.name.lower()] += times * timeline.compute(placed.busy, placed.seconds)

        pictures = [list(filter(self._repeats, phases)) for phases in pictures]
        usages = [self._usage(phases) for phases in pictures]
        if len(pictures) == 1:
            reloads = sum(self._reloads(pictures[0]).values())
            stages["waiting"] = timeline.waited + (workload.pictures - 1) * reloads
            return Forecast(stages, fits, max(usages[0].values(), default=0.0), timeline.uploads)

        is_data_parallel = method_of(placement[workload.denoiser]) == PICTURES
        waited, seconds = self._batch(pictures, usages, timeline, is_data_parallel)
        stages["waiting"] = timeline.waited + waited
        alone = sum(placed.seconds for placed in pictures[0])
        for placed in pictures[0]:
            stages[placed.stage.name.lower()] += seconds * placed.seconds / alone
        return Forecast(stages, fits, seconds / workload.pictures, timeline.uploads)

    def _repeats(self, placed: _PlacedPhase) -> bool:
        """Whether every picture runs this phase. A batch encodes its text once."""
        return placed.stage != PhaseKind.TEXT or self.workload.steady_state

    def _picture(self, placement: Placement) -> list[_PlacedPhase]:
        phases = []
        for index, phase in enumerate(self.workload.phases):
            key = (index, *(placement[run.module] for run in phase.runs))
            if key not in self._phases:
                self._phases[key] = self._placed(phase, cut(phase, placement))
            phases.append(self._phases[key])
        return phases

    def _batch(
        self,
        pictures: Sequence[Sequence[_PlacedPhase]],
        usages: Sequence[ResourceUsage],
        timeline: _LoadTimeline,
        is_data_parallel: bool,
    ) -> tuple[float, float]:
        """Return the wait for weights and the time of a batch, of which `pictures` are drawn at once.

        Each further picture goes where it would end first.
        """
        timeline.prepare([load for phases in pictures for placed in phases for load in placed.loads])
        devices = [list({device for placed in phases for device in placed.busy}) for phases in pictures]
        everyone = list({device for each in devices for device in each})
        crowding = {device.name: device.crowding(everyone) for device in everyone}
        starts = [timeline.ready(each) for each in devices]
        times = []
        for phases, own in zip(pictures, devices, strict=True):
            seconds = sum(placed.seconds for placed in phases) + sum(self._reloads(phases).values())
            if is_data_parallel:
                seconds *= max(crowding[device.name] for device in own)
            times.append(seconds)

        counts = Counter(range(len(pictures)))
        next_ends = sorted((starts[index] + 2 * times[index], index) for index in counts)
        for _ in range(self.workload.pictures - len(pictures)):
            end, index = next_ends[0]
            heapq.heapreplace(next_ends, (end + times[index], index))
            counts[index] += 1

        loads: ResourceUsage = defaultdict(float)
        for index, usage in enumerate(usages):
            for (name, kind), seconds in usage.items():
                loads[name, kind] += counts[index] * seconds * (crowding[name] if kind == "device" else 1)
        end = max(starts[index] + counts[index] * times[index] for index in counts)
        return min(starts) - timeline.now, max(end - min(starts), *loads.values())

    def _usage(self, phases: Sequence[_PlacedPhase]) -> ResourceUsage:
        usage: ResourceUsage = defaultdict(
            float, {(name, "device"): each for name, each in self._reloads(phases).items()}
        )
        for placed in phases:
            for resource, seconds in placed.usage.items():
                usage[resource] += seconds
        return usage

    def _reloads(self, phases: Sequence[_PlacedPhase]) -> dict[str, float]:
        """Return each worker's seconds of reloading for a picture. Modules that do not fit together take turns."""
        if self.workload.pictures == 1:
            return {}
        return self._evictions(dict(each for placed in phases for each in placed.fits))

    def _evictions(self, fits: MemoryFits) -> dict[str, float]:
        seconds = {}
        for worker in {worker for worker, _ in fits}:
            device = self.devices[worker]
            own = [fit for (name, _), fit in fits.items() if name == worker]
            if len(own) > 1 and resident_bytes(own) > device.budget_bytes:
                seconds[worker] = device.stream_seconds(sum(fit.weight_bytes for fit in own))
        return seconds

    def graph(self, run: Run, halved: bool) -> Graph:
        return graph_of(blueprint_of(PhasePart("", 0 if halved else None, (run,))))

    def cost(self, phase: Phase, run: Run, halved: bool = False, piece: GraphSlice = None) -> GraphCost:
        if (run, halved, piece) not in self._costs:
            match piece:
                case BlockRange(start, stop, _, patches):
                    graph = self.graph(run, halved)
                    cost = cost_of_layers(graph, phase.stage, start, stop)
                    if patches > 1:
                        kept = patches_of(graph).state_elements(start, stop)
                        cost = replace(cost, working_elements=cost.working_elements + kept)
                case TokenShare(shares, number, _, chunks):
                    cost = cost_of_share(self.cost(phase, run), shares[number] / sum(shares), chunks)
                case _:
                    cost = cost_of(self.graph(run, halved), phase.stage)
            self._costs[run, halved, piece] = cost
        return self._costs[run, halved, piece]

    def _costs_of(self, phase: Phase, key: PartKey) -> list[GraphCost]:
        return [self.cost(phase, run, key.halved, key.piece) for run in key.runs]

    def run(self, device: DeviceProfile, phase: Phase, key: PartKey) -> tuple[float, MemoryFit]:
        """Return the seconds that a part takes on the device, and how it fits there."""
        if (device, key) not in self._runs:
            costs = self._costs_of(phase, key)
            lead = key.runs[0]
            fit = device.fits.get(key)
            if fit is None:
                fit = device.rough_fit(costs, lead.tiling is not None, self.room(device, lead.module))
            if sum(cost.stored_bytes for cost in costs) > device.cache_bytes:
                fit = fit._replace(fits=False)
            seconds = sum(map(device.compute_seconds, costs)) + device.stream_seconds(fit.streamed_bytes)
            if fit.tiled:
                seconds *= TILING_OVERHEAD
            if not fit.fits:
                seconds += UNFIT_SECONDS
            self._runs[device, key] = seconds, fit
        return self._runs[device, key]

    def room(self, device: DeviceProfile, module: str) -> int:
        """Return the budget that rough estimates of the module should be held against.

        If the worker has said that a range of the module's blocks would stream, its budget is reduced by the amount
        that the rough estimate of that range missed.
        """
        if not device.fits:
            return device.budget_bytes
        missed = 0
        for phase, run in self.workload.runs_of(module):
            for key, fit in device.fits.items():
                if key.runs == (run,) and isinstance(key.piece, BlockRange) and fit.streamed_bytes:
                    rough = self._costs_of(phase, key)[0].least_bytes(device.item_bytes)
                    missed = max(missed, device.budget_bytes + fit.streamed_bytes - rough)
        return device.budget_bytes - missed

    def holds(self, device: DeviceProfile, module: str, halved: bool = False) -> bool:
        """Whether the device could run all of the module without streaming."""
        for phase, run in self.workload.runs_of(module):
            _, fit = self.run(device, phase, PartKey((run,), halved and phase.guided))
            if not fit.is_resident:
                return False
        return True

    def streams(self, module: str, workers: WorkerNames) -> bool:
        """Whether any of these workers would have to stream its part of the module."""
        phase, run = main_run(self.workload, module)
        alone = phase._replace(runs=(run._replace(feeds=""),))
        for part in cut(alone, {module: workers}):
            _, fit = self.run(self.devices[part.worker], phase, part.key._replace(runs=(run,)))
            if not fit.is_resident:
                return True
        return False

    def memory(self, placement: Placement) -> dict[str, int]:
        """Return each worker's peak memory.

        That is its own forecast if it was asked. Otherwise it is a rough one, in which all that fits stays loaded.
        """
        keys: dict[str, set[PartKey]] = defaultdict(set)
        for _, part in parts_of(self.workload, in_flight(self.workload, placement)):
            keys[part.worker].add(part.key)
        fits = self(placement).fits
        memory = {}
        for worker, own_keys in keys.items():
            device = self.devices[worker]
            own = [fit for (name, _), fit in fits.items() if name == worker]
            rough = max(min(resident_bytes(own), device.budget_bytes), *(fit.peak_bytes for fit in own))
            memory[worker] = device.peaks.get(frozenset(own_keys), rough)
        return memory

    def _placed(self, phase: Phase, parts: Sequence[PhasePart]) -> _PlacedPhase:
        timed, loads, fits = [], [], []
        job_seconds = 0.0
        for part in parts:
            device = self.devices[part.worker]
            costs = self._costs_of(phase, part.key)
            seconds, fit = self.run(device, phase, part.key)
            if oversized_residuals(part):
                seconds += UNFIT_SECONDS
            timed.append(TimedPart(part, device, costs, seconds))
            fits.append(((part.worker, part.runs[0].module), fit))
            for run, cost in zip(part.runs, costs, strict=True):
                loads.append(_ModuleLoad(device, run.module, cost, self._missing_bytes(device, run.module, part.piece)))
            job_seconds = max(job_seconds, device.transfer_seconds(max(cost.job_bytes for cost in costs)))

        seconds, usage = self._time_call(phase, timed)
        # Graphs of one step that do not fit in a worker together evict each other at every call.
        for worker, lost in self._evictions(dict(fits)).items():
            seconds += lost
            usage[worker, "device"] += lost
        usage = {resource: phase.calls * each for resource, each in usage.items()}
        busy = list(dict.fromkeys(each.device for each in timed))
        return _PlacedPhase(phase.stage, job_seconds + phase.calls * seconds, usage, busy, loads, fits)

    def _time_call(self, phase: Phase, timed: Sequence[TimedPart]) -> tuple[float, ResourceUsage]:
        once = [sum(map(each.device.job_seconds, each.costs)) / max(phase.calls, 1) for each in timed]
        if phase.patches:
            seconds = by_patches(timed, phase) + sum(once)
        elif isinstance(timed[0].part.piece, TokenShare):
            whole = self.cost(phase, phase.runs[0])
            seconds = by_tokens(timed, [each.device.compute_seconds(whole) for each in timed]) + max(once)
        else:
            seconds, usage = time_call(timed, phase.calls)
            # Whole graphs have their job's work counted there, since it may overlap another worker's.
            if any(each.part.piece for each in timed):
                seconds += sum(once)
            return seconds, usage
        return seconds, {(each.device.name, "device"): seconds for each in timed}

    def run_seconds(self, module: str, workers: WorkerNames) -> float:
        """Return the time of all calls of the module's largest run, which must be alone in its phase."""
        phase, _ = main_run(self.workload, module)
        return self._placed(phase, cut(phase, {module: workers})).seconds

    def missing_blocks(self, device: DeviceProfile, module: str) -> list[float]:
        """Return the bytes that the worker lacks of each block of the module's largest graph."""
        phase, run = main_run(self.workload, module)
        costs = block_costs(graph_of(run.blueprint), phase.stage)
        held = device.held_blocks.get(module, ())
        sizes = [cost.weight_bytes(2) if cost and index not in held else 0 for index, cost in enumerate(costs)]
        return [device.missing_bytes.get(module, 0) * size / max(sum(sizes), 1) for size in sizes]

    def _missing_bytes(self, device: DeviceProfile, module: str, piece: GraphSlice) -> float:
        if not isinstance(piece, BlockRange):
            return device.missing_bytes.get(module, 0)
        missing = self.missing_blocks(device, module)
        return sum(missing[len(missing) * piece.start // piece.blocks : len(missing) * piece.stop // piece.blocks])


def _tightest_fits(pictures: Sequence[Sequence[_PlacedPhase]]) -> MemoryFits:
    fits: MemoryFits = {}
    for phases in pictures:
        for placed in phases:
            for where, fit in placed.fits:
                fits[where] = max(fit, fits[where], key=MemoryFit.tightness) if where in fits else fit
    return fits


def resident_bytes(fits: Sequence[MemoryFit]) -> int:
    """Return the memory that holds all these modules' weights, while the one with the most working memory runs."""
    return sum(fit.weight_bytes + fit.streamed_bytes for fit in fits) + max(fit.working_bytes for fit in fits)


class _LoadTimeline:
    """Simulates how each worker uploads and loads its modules, in the order of need, while other workers compute."""

    def __init__(self) -> None:
        self.now = self.waited = self._hub = 0.0
        self.uploads: dict[str, float] = defaultdict(float)
        # These say when each worker's link and device are next free, as `_hub` does for the coordinator's link.
        self._link: dict[DeviceProfile, float] = defaultdict(float)
        self._device: dict[DeviceProfile, float] = defaultdict(float)
        self._prepared: set[tuple[DeviceProfile, str]] = set()

    def prepare(self, loads: Sequence[_ModuleLoad]) -> None:
        """Uploads that go on at once share the coordinator's link."""
        new: Mapping[tuple[DeviceProfile, str], _ModuleLoad] = {
            load[:2]: load
            for load in reversed(loads)
            if load.module not in load.device.loaded and load[:2] not in self._prepared
        }
        self._prepared.update(new)
        self._hub += sum(device.hub_seconds(size) for device, _, _, size in new.values())
        for device, _, cost, size in reversed(list(new.values())):
            self.uploads[device.name] += size
            self._link[device] += device.transfer_seconds(size)
            arrived = max(self._link[device], self._hub if device.hub_seconds(size) else 0.0)
            self._device[device] = max(self._device[device], arrived) + device.first_load_seconds(cost)

    def ready(self, devices: Sequence[DeviceProfile]) -> float:
        return max(self.now, *(self._device[device] for device in devices))

    def compute(self, devices: Sequence[DeviceProfile], seconds: float) -> float:
        start = self.ready(devices)
        self.waited += start - self.now
        self.now = start + seconds
        self._device.update(dict.fromkeys(devices, self.now))
        return seconds
