"""The time and memory that a placement would take."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sdnet.planning.batches import in_flight
from sdnet.planning.calls import Timed, Usage, call
from sdnet.planning.cost import Cost, block_costs, cost_of, cost_of_layers, cost_of_share
from sdnet.planning.cuts import Layers, Part, PartKey, Piece, Share, blueprint_of, cut, main_run, parts_of
from sdnet.planning.device import UNFIT_SECONDS, Device, Fit
from sdnet.planning.place import Placement
from sdnet.planning.splits import PICTURES, Seats, method_of
from sdnet.runs import Phase, Run, Stage, Workload, graph_of
from sdnet_proto.graph import Graph

TILING_OVERHEAD = 1.6  # tiles overlap

Fits = dict[tuple[str, str], Fit]  # by worker and module, the tightest. Joined runs count under the first


class Forecast(NamedTuple):
    stages: dict[str, float]  # seconds: waiting for uploads and loads, then text, encode, sampling and decode
    fits: Fits
    period: float  # from one picture to the next, while its workers are warm and are kept supplied
    uploads: dict[str, float]  # bytes, by worker

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    @property
    def warm_seconds(self) -> float:
        return self.seconds - self.stages["waiting"]


class _Load(NamedTuple):
    device: Device
    module: str
    cost: Cost
    missing_bytes: float


class _PlacedPhase(NamedTuple):
    stage: Stage
    seconds: float  # of all its calls
    usage: Usage
    busy: list[Device]
    loads: list[_Load]  # what must be on the devices first
    fits: list[tuple[tuple[str, str], Fit]]


class Forecaster:
    """Remembers each phase's time on each set of workers, since a search meets the same ones again and again."""

    def __init__(self, workload: Workload, devices: Sequence[Device]) -> None:
        self.workload = workload
        self.devices = {device.name: device for device in devices}
        self._costs: dict[tuple[Run, bool, Piece], Cost] = {}
        self._runs: dict[tuple[Device, PartKey], tuple[float, Fit]] = {}
        self._phases: dict[tuple[object, ...], _PlacedPhase] = {}

    def __call__(self, placement: Placement) -> Forecast:
        workload, clock = self.workload, _Clock()
        pictures = [self._picture(each) for each in in_flight(workload, placement)]
        fits: Fits = {}
        for where, fit in (each for phases in pictures for placed in phases for each in placed.fits):
            fits[where] = fit if where not in fits else max(fit, fits[where], key=Fit.tightness)

        stages = dict.fromkeys(("waiting", *(stage.name.lower() for stage in Stage)), 0.0)
        for placed in pictures[0]:
            if len(pictures) == 1 or not self._repeats(placed):
                clock.prepare(placed.loads)
                times = workload.pictures if self._repeats(placed) else 1
                stages[placed.stage.name.lower()] += times * clock.compute(placed.busy, placed.seconds)

        pictures = [list(filter(self._repeats, phases)) for phases in pictures]
        usages = [self._usage(phases) for phases in pictures]
        if len(pictures) == 1:
            reloads = sum(self._reloads(pictures[0]).values())
            stages["waiting"] = clock.waited + (workload.pictures - 1) * reloads
            return Forecast(stages, fits, max(usages[0].values(), default=0.0), clock.uploads)

        waited, seconds = self._batch(pictures, usages, clock, method_of(placement[workload.denoiser]) == PICTURES)
        stages["waiting"], alone = clock.waited + waited, sum(placed.seconds for placed in pictures[0])
        for placed in pictures[0]:
            stages[placed.stage.name.lower()] += seconds * placed.seconds / alone
        return Forecast(stages, fits, seconds / workload.pictures, clock.uploads)

    def _repeats(self, placed: _PlacedPhase) -> bool:
        return placed.stage != Stage.TEXT or self.workload.steady_state

    def _picture(self, placement: Placement) -> list[_PlacedPhase]:
        phases = []
        for index, phase in enumerate(self.workload.phases):
            key = (index, *(placement[run.module] for run in phase.runs))
            if key not in self._phases:
                self._phases[key] = self._placed(phase, cut(phase, placement))
            phases.append(self._phases[key])
        return phases

    def _batch(
        self, pictures: Sequence[Sequence[_PlacedPhase]], usages: Sequence[Usage], clock: _Clock, apart: bool
    ) -> tuple[float, float]:
        """The wait and the time, for pictures drawn at once. Each next one goes where it would end first."""
        clock.prepare([load for phases in pictures for placed in phases for load in placed.loads])
        devices = [list({device for placed in phases for device in placed.busy}) for phases in pictures]
        everyone = list({device for each in devices for device in each})
        crowding = {device.name: device.crowding(everyone) for device in everyone}
        starts = [clock.ready(each) for each in devices]
        times = [
            (sum(placed.seconds for placed in phases) + sum(self._reloads(phases).values()))
            * (max(crowding[device.name] for device in own) if apart else 1)
            for phases, own in zip(pictures, devices, strict=True)
        ]

        counts = Counter(range(len(pictures)))
        next_ends = sorted((starts[index] + 2 * times[index], index) for index in counts)
        for _ in range(self.workload.pictures - len(pictures)):
            end, index = next_ends[0]
            heapq.heapreplace(next_ends, (end + times[index], index))
            counts[index] += 1

        loads: Usage = defaultdict(float)
        for index, usage in enumerate(usages):
            for (name, kind), seconds in usage.items():
                loads[name, kind] += counts[index] * seconds * (crowding[name] if kind == "device" else 1)
        end = max(starts[index] + counts[index] * times[index] for index in counts)
        return min(starts) - clock.now, max(end - min(starts), *loads.values())

    def _usage(self, phases: Sequence[_PlacedPhase]) -> Usage:
        usage: Usage = defaultdict(float, {(name, "device"): each for name, each in self._reloads(phases).items()})
        for placed in phases:
            for resource, seconds in placed.usage.items():
                usage[resource] += seconds
        return usage

    def _reloads(self, phases: Sequence[_PlacedPhase]) -> dict[str, float]:
        """By worker. Modules that do not fit together evict each other, at every further picture."""
        if self.workload.pictures == 1:
            return {}
        return self._evictions(dict(each for placed in phases for each in placed.fits))

    def _evictions(self, fits: Fits) -> dict[str, float]:
        seconds = {}
        for worker in {worker for worker, _ in fits}:
            own, device = [fit for (name, _), fit in fits.items() if name == worker], self.devices[worker]
            if len(own) > 1 and resident_bytes(own) > device.budget_bytes:
                seconds[worker] = device.stream_seconds(sum(fit.weight_bytes for fit in own))
        return seconds

    def graph(self, run: Run, halved: bool) -> Graph:
        return graph_of(blueprint_of(Part("", 0 if halved else None, (run,))))

    def cost(self, phase: Phase, run: Run, halved: bool = False, piece: Piece = None) -> Cost:
        if (run, halved, piece) not in self._costs:
            match piece:
                case Layers(start, stop):
                    cost = cost_of_layers(self.graph(run, halved), phase.stage, start, stop)
                case Share(shares, number):
                    cost = cost_of_share(self.cost(phase, run), shares[number] / sum(shares))
                case _:
                    cost = cost_of(self.graph(run, halved), phase.stage)
            self._costs[run, halved, piece] = cost
        return self._costs[run, halved, piece]

    def _costs_of(self, phase: Phase, key: PartKey) -> list[Cost]:
        return [self.cost(phase, run, key.halved, key.piece) for run in key.runs]

    def run(self, device: Device, phase: Phase, key: PartKey) -> tuple[float, Fit]:
        """The seconds that a part takes on the device, and how it fits there."""
        if (device, key) not in self._runs:
            costs, lead = self._costs_of(phase, key), key.runs[0]
            fit = device.fits.get(key) or device.rough_fit(
                costs, lead.tiling is not None, self.room(device, lead.module)
            )
            if sum(cost.stored_bytes for cost in costs) > device.cache_bytes:
                fit = fit._replace(fits=False)
            seconds = sum(map(device.compute_seconds, costs)) + device.stream_seconds(fit.streamed_bytes)
            seconds = seconds * (TILING_OVERHEAD if fit.tiled else 1) + (0 if fit.fits else UNFIT_SECONDS)
            self._runs[device, key] = seconds, fit
        return self._runs[device, key]

    def room(self, device: Device, module: str) -> int:
        """Its budget, less what rough figures have missed where it said that some of the module's layers stream."""
        missed = 0
        for phase, run in self.workload.runs_of(module) if device.fits else ():
            for key, fit in device.fits.items():
                if key.runs == (run,) and isinstance(key.piece, Layers) and fit.streamed_bytes:
                    rough = self._costs_of(phase, key)[0].least_bytes(device.item_bytes)
                    missed = max(missed, device.budget_bytes + fit.streamed_bytes - rough)
        return device.budget_bytes - missed

    def holds(self, device: Device, module: str, halved: bool = False) -> bool:
        """Whether it could run all of the module without streaming."""
        keys = ((phase, PartKey((run,), halved and phase.guided)) for phase, run in self.workload.runs_of(module))
        return all(fit.fits and not fit.streamed_bytes for _, fit in (self.run(device, *each) for each in keys))

    def streams(self, module: str, seats: Seats) -> bool:
        phase, run = main_run(self.workload, module)
        parts = cut(phase._replace(runs=(run._replace(feeds=""),)), {module: seats})
        keys = [(self.devices[part.worker], part.key._replace(runs=(run,))) for part in parts]
        return any(fit.streamed_bytes or not fit.fits for _, fit in (self.run(d, phase, key) for d, key in keys))

    def memory(self, placement: Placement) -> dict[str, int]:
        """Each worker's peak: its own forecast if it was asked, or else a rough one with all that fits kept loaded."""
        keys: dict[str, set[PartKey]] = defaultdict(set)
        for _, part in parts_of(self.workload, in_flight(self.workload, placement)):
            keys[part.worker].add(part.key)
        fits, memory = self(placement).fits, {}
        for worker, own_keys in keys.items():
            device, own = self.devices[worker], [fit for (name, _), fit in fits.items() if name == worker]
            rough = max(min(resident_bytes(own), device.budget_bytes), *(fit.peak_bytes for fit in own))
            memory[worker] = device.peaks.get(frozenset(own_keys), rough)
        return memory

    def _placed(self, phase: Phase, parts: Sequence[Part]) -> _PlacedPhase:
        timed, loads, fits, job_seconds = [], [], [], 0.0
        for part in parts:
            device, costs = self.devices[part.worker], self._costs_of(phase, part.key)
            seconds, fit = self.run(device, phase, part.key)
            timed.append(Timed(part, device, costs, seconds))
            fits.append(((part.worker, part.runs[0].module), fit))
            for run, cost in zip(part.runs, costs, strict=True):
                loads.append(_Load(device, run.module, cost, self._missing_bytes(device, run.module, part.piece)))
            job_seconds = max(job_seconds, device.transfer_seconds(max(cost.job_bytes for cost in costs)))

        seconds, usage = call(timed, phase.calls)
        for worker, lost in self._evictions(dict(fits)).items():  # graphs that share a step, and not a worker's memory
            seconds, usage[worker, "device"] = seconds + lost, usage[worker, "device"] + lost
        usage = {resource: phase.calls * each for resource, each in usage.items()}
        busy = list(dict.fromkeys(each.device for each in timed))
        return _PlacedPhase(phase.stage, job_seconds + phase.calls * seconds, usage, busy, loads, fits)

    def missing_blocks(self, device: Device, module: str) -> list[float]:
        """The bytes that the worker lacks of each block of the module's largest graph."""
        phase, run = main_run(self.workload, module)
        costs, held = block_costs(graph_of(run.blueprint), phase.stage), device.held_blocks.get(module, ())
        sizes = [cost.weight_bytes(2) if cost and index not in held else 0 for index, cost in enumerate(costs)]
        return [device.missing_bytes.get(module, 0) * size / max(sum(sizes), 1) for size in sizes]

    def _missing_bytes(self, device: Device, module: str, piece: Piece) -> float:
        if not isinstance(piece, Layers):
            return device.missing_bytes.get(module, 0)
        missing = self.missing_blocks(device, module)
        return sum(missing[len(missing) * piece.start // piece.blocks : len(missing) * piece.stop // piece.blocks])


def resident_bytes(fits: Sequence[Fit]) -> int:
    """With all these modules' weights loaded, while the one with the most working memory runs."""
    return sum(fit.weight_bytes + fit.streamed_bytes for fit in fits) + max(fit.working_bytes for fit in fits)


class _Clock:
    """Each worker uploads and loads its modules in the order they are needed, while other workers compute."""

    def __init__(self) -> None:
        self.now = self.waited = self._hub = 0.0
        self.uploads: dict[str, float] = defaultdict(float)
        self._link: dict[Device, float] = defaultdict(float)
        self._device: dict[Device, float] = defaultdict(float)
        self._prepared: set[tuple[Device, str]] = set()

    def prepare(self, loads: Sequence[_Load]) -> None:
        """Uploads that go on at once share the coordinator's link."""
        new: Mapping[tuple[Device, str], _Load] = {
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

    def ready(self, devices: Sequence[Device]) -> float:
        return max(self.now, *(self._device[device] for device in devices))

    def compute(self, devices: Sequence[Device], seconds: float) -> float:
        start = self.ready(devices)
        self.waited += start - self.now
        self.now = start + seconds
        self._device.update(dict.fromkeys(devices, self.now))
        return seconds
