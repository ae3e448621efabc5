"""The time and memory that a placement would take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sdnet.planning.cost import Cost, cost_of
from sdnet.planning.cuts import Part, PartKey, blueprint_of, cut, parts_of
from sdnet.planning.device import UNFIT_SECONDS, Device, Fit, chain_length
from sdnet.planning.place import Placement
from sdnet.runs import Phase, Run, Stage, Workload, graph_of

TILING_OVERHEAD = 1.6  # tiles overlap
UNSUPPORTED_SECONDS = 1000 * UNFIT_SECONDS  # a worker that may lack the memory is still better than one that is too old


class Forecast(NamedTuple):
    stages: dict[str, float]  # seconds: waiting for uploads and loads, then text, encode, sampling and decode
    fits: dict[tuple[str, str], Fit]  # by worker and module, the tightest. Joined runs count under the first

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    @property
    def warm_seconds(self) -> float:
        return self.seconds - self.stages["waiting"]


class _PlacedPhase(NamedTuple):
    seconds: float  # of all its calls
    busy: list[Device]
    loads: list[tuple[Device, str, Cost]]  # each module that must be on a device first
    fits: list[tuple[tuple[str, str], Fit]]


class Forecaster:
    """Remembers each phase's time on each set of workers, since a search meets the same ones again and again."""

    def __init__(self, workload: Workload, devices: Sequence[Device]) -> None:
        self.workload = workload
        self.devices = {device.name: device for device in devices}
        self._costs: dict[tuple[Run, bool], Cost] = {}
        self._runs: dict[tuple[Device, PartKey], tuple[float, Fit]] = {}
        self._phases: dict[tuple[object, ...], _PlacedPhase] = {}

    def __call__(self, placement: Placement) -> Forecast:
        workload, clock = self.workload, _Clock()
        stages = dict.fromkeys(("waiting", *(stage.name.lower() for stage in Stage)), 0.0)
        fits: dict[tuple[str, str], Fit] = {}
        for index, phase in enumerate(workload.phases):
            key = (index, *(placement[run.module] for run in phase.runs))
            if key not in self._phases:
                self._phases[key] = self._placed(phase, cut(phase, placement))
            placed = self._phases[key]
            for load in placed.loads:
                clock.prepare(*load)
            for where, fit in placed.fits:
                fits[where] = fit if where not in fits else max(fit, fits[where], key=Fit.tightness)
            stages[phase.stage.name.lower()] += workload.pictures * clock.compute(placed.busy, placed.seconds)
        stages["waiting"] = clock.waited + (workload.pictures - 1) * self._reloads(fits)
        return Forecast(stages, fits)

    def cost(self, phase: Phase, run: Run, halved: bool = False) -> Cost:
        if (run, halved) not in self._costs:
            alone = Part("", 0 if halved else None, (run,))
            self._costs[run, halved] = cost_of(graph_of(blueprint_of(alone)), phase.stage)
        return self._costs[run, halved]

    def run(self, device: Device, phase: Phase, key: PartKey) -> tuple[float, Fit]:
        """The seconds that a part takes on the device, and how it fits there."""
        if (device, key) not in self._runs:
            runs, halved = key
            costs = [self.cost(phase, run, halved) for run in runs]
            fit = device.fits.get(key) or device.rough_fit(costs, tiles=runs[0].tiling is not None)
            seconds = sum(map(device.compute_seconds, costs)) + device.load_seconds(fit.streamed_bytes)
            seconds = seconds * (TILING_OVERHEAD if fit.tiled else 1) + (0 if fit.fits else UNFIT_SECONDS)
            seconds += sum(UNSUPPORTED_SECONDS for run in runs if run.module in device.lacks)
            self._runs[device, key] = seconds, fit
        return self._runs[device, key]

    def memory(self, placement: Placement) -> dict[str, int]:
        """Each worker's peak: its own forecast if it was asked, or else a rough one with all that fits kept loaded."""
        keys: dict[str, set[PartKey]] = defaultdict(set)
        for _, part in parts_of(self.workload, placement):
            keys[part.worker].add(part.key)
        fits, memory = self(placement).fits, {}
        for worker, own_keys in keys.items():
            device, own = self.devices[worker], [fit for (name, _), fit in fits.items() if name == worker]
            rough = max(min(resident_bytes(own), device.budget_bytes), *(fit.peak_bytes for fit in own))
            memory[worker] = device.peaks.get(frozenset(own_keys), rough)
        return memory

    def _placed(self, phase: Phase, parts: Sequence[Part]) -> _PlacedPhase:
        busy = list(dict.fromkeys(self.devices[part.worker] for part in parts))
        loads, fits, job_seconds = [], [], 0.0
        for part in parts:
            device, costs = self.devices[part.worker], self._part_costs(phase, part)
            loads += [(device, run.module, cost) for run, cost in zip(part.runs, costs, strict=True)]
            fits.append(((part.worker, part.runs[0].module), self.run(device, phase, part.key)[1]))
            job_seconds = max(job_seconds, device.transfer_seconds(max(cost.job_bytes for cost in costs)))
        chained = len(parts) == 1 and busy[0].runs_ahead
        call = self._chained_call(phase, parts[0]) if chained else self._call(phase, parts, busy)
        return _PlacedPhase(job_seconds + phase.calls * call, busy, loads, fits)

    def _part_costs(self, phase: Phase, part: Part) -> list[Cost]:
        return [self.cost(phase, run, part.half is not None) for run in part.runs]

    def _call(self, phase: Phase, parts: Sequence[Part], busy: Sequence[Device]) -> float:
        """All parts start at once. Each works until it needs a late input, and then takes them as they arrive."""
        free: dict[str, float] = defaultdict(float)
        sent: dict[Part, tuple[float, float, float]] = {}  # when outputs start to leave, for how long, bytes an item
        finish = 0.0
        for part in parts:
            device, costs = self.devices[part.worker], self._part_costs(phase, part)
            first, seconds = costs[0], self.run(device, phase, part.key)[0]
            late = first.late_share * min(device.compute_seconds(first), seconds)
            waiting_from = free[part.worker] + device.transfer_seconds(first.input_bytes)
            waiting_from += (seconds - late) * device.crowding(busy)
            late *= device.crowding([self.devices[other.worker] for other in parts if other.feeds == part.feeds])
            end = waiting_from + late
            for start, leaving, item_size in map(sent.__getitem__, part.sources):
                size = item_size * first.batch
                arrived = start + max(leaving, device.transfer_seconds(size))
                fed_end = max(max(waiting_from, start) + late, arrived + first.last_share * late)
                end = max(end, fed_end + device.load_seconds(size))
            if part.feeds:
                size = max(cost.output_bytes for cost in costs) * device.item_bytes / 4
                free[part.worker] = end + device.load_seconds(size)
                sent[part] = (
                    free[part.worker] + device.call_seconds(0),
                    device.transfer_seconds(size),
                    size / first.batch,
                )
            else:
                finish = max(finish, end + device.call_seconds(first.output_bytes))
        return finish

    def _chained_call(self, phase: Phase, part: Part) -> float:
        """A chain makes one round trip, and each other result travels during the next step."""
        device, cost = self.devices[part.worker], self._part_costs(phase, part)[0]
        seconds = self.run(device, phase, part.key)[0]
        length = min(chain_length(seconds), max(phase.calls, 1))
        first = seconds + device.call_seconds(cost.input_bytes + cost.output_bytes)
        return (first + (length - 1) * max(seconds, device.transfer_seconds(cost.output_bytes))) / length

    def _reloads(self, fits: Mapping[tuple[str, str], Fit]) -> float:
        """Modules that do not fit together evict each other, at every further picture."""
        if self.workload.pictures == 1:
            return 0.0
        seconds = 0.0
        for worker in {worker for worker, _ in fits}:
            own, device = [fit for (name, _), fit in fits.items() if name == worker], self.devices[worker]
            if resident_bytes(own) > device.budget_bytes:
                seconds += device.load_seconds(sum(fit.weight_bytes for fit in own))
        return seconds


def resident_bytes(fits: Sequence[Fit]) -> int:
    """With all these modules' weights loaded, while the one with the most working memory runs."""
    return sum(fit.weight_bytes + fit.streamed_bytes for fit in fits) + max(fit.working_bytes for fit in fits)


class _Clock:
    """Each worker uploads and loads its modules in the order they are needed, while other workers compute."""

    def __init__(self) -> None:
        self.now = self.waited = 0.0
        self._link: dict[Device, float] = defaultdict(float)
        self._device: dict[Device, float] = defaultdict(float)
        self._prepared: set[tuple[Device, str]] = set()

    def prepare(self, device: Device, module: str, cost: Cost) -> None:
        if module in device.loaded or (device, module) in self._prepared:
            return
        self._prepared.add((device, module))
        self._link[device] += device.transfer_seconds(device.missing_bytes.get(module, 0))
        start = max(self._device[device], self._link[device])
        self._device[device] = start + device.first_load_seconds(cost)

    def compute(self, devices: Sequence[Device], seconds: float) -> float:
        start = max(self.now, *(self._device[device] for device in devices))
        self.waited += start - self.now
        self.now = start + seconds
        self._device.update(dict.fromkeys(devices, self.now))
        return seconds
