"""Placement as a pure function: from costs, measured devices and pins to the placement with the lowest time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sdnet.planning.device import UNFIT_SECONDS, Device
from sdnet.planning.forecast import Forecaster
from sdnet.planning.place import Placement
from sdnet.planning.reasons import explain
from sdnet.runs import Workload

# For each pinned module, one or two seats, each with the workers that may take it. A place may match several.
Pins = Mapping[str, tuple[tuple[str, ...], ...]]
Seats = tuple[str, ...]

SHORTLIST = 4  # workers for each module that the search looks at closely
EXHAUSTIVE = 300  # up to this many placements are all tried
# Each further worker must save this share of the time, since it is one more that can fail.
WORTH_A_WORKER = 0.02
# After a loss, a spare that computes the same bits is taken unless it is this much slower than the best.
TWIN_FACTOR, TWIN_SECONDS = 1.5, 5.0


@dataclass(frozen=True)
class Plan:
    placement: Placement
    reasons: tuple[str, ...] = ()
    seconds: float | None = None  # None where there was no choice, so nothing was measured
    stages: Mapping[str, float] = field(default_factory=dict)  # waiting, text, encode, sampling and decode
    memory: Mapping[str, int] = field(default_factory=dict)  # the peak by worker


def plan(
    workload: Workload, devices: Sequence[Device], pins: Pins | None = None, settled: Placement | None = None
) -> Plan:
    """With `settled`, that placement is described and no other is looked for."""
    search = _Search(Forecaster(workload, devices), pins or {})
    return search.describe(settled or search.best())


def replan(
    workload: Workload, devices: Sequence[Device], placement: Placement, lost: str, kernels: str, pins: Pins
) -> Plan:
    """Move what ran on `lost`, which is not among `devices`, and nothing else. `kernels` are the lost worker's."""
    kept = {module: tuple((name,) for name in seats) for module, seats in placement.items() if lost not in seats}
    search = _Search(Forecaster(workload, devices), {**pins, **kept})
    best = search.best()
    # Merging two runs of a step into one graph changes the last bits, so a twin must not be in the step already.
    swaps = [
        {module: tuple(spare.name if name == lost else name for name in seats) for module, seats in placement.items()}
        for spare in devices
        if spare.kernels == kernels and not {lost, spare.name} <= workload.stepping_workers(placement)
    ]
    twin = min((swap for swap in swaps if search.allows(swap)), key=search.score, default=None)
    if twin is not None and search.score(twin) <= search.score(best) * TWIN_FACTOR + TWIN_SECONDS:
        best = twin
    return search.describe(best)


def seatings(pin: tuple[tuple[str, ...], ...]) -> list[Seats]:
    """The ways to fill a pin's seats, each with a different worker."""
    return [seats for seats in itertools.product(*pin) if len(set(seats)) == len(seats)]


class _Search:
    def __init__(self, forecaster: Forecaster, pins: Pins) -> None:
        self._forecast, self._workload, self._pins = forecaster, forecaster.workload, pins
        self._runs = {module: self._workload.runs_of(module) for module in self._workload.modules}
        self._scores: dict[tuple[Seats, ...], float] = {}

    def score(self, placement: Placement) -> float:
        key = tuple(placement[module] for module in self._workload.modules)
        if key not in self._scores:
            workers = {name for seats in key for name in seats}
            self._scores[key] = self._forecast(placement).seconds * (1 + WORTH_A_WORKER * (len(workers) - 1))
        return self._scores[key]

    def allows(self, placement: Placement) -> bool:
        return all(
            len(placement[module]) == len(pin) and all(map(tuple.__contains__, pin, placement[module]))
            for module, pin in self._pins.items()
        )

    def best(self) -> Placement:
        """The denoiser's seats, called the lead here, are chosen first, since it takes most of the time."""
        modules = self._workload.modules
        shortlists = {module: self._candidates(module) for module in modules}
        leads = shortlists.pop(self._workload.denoiser)
        if len(leads) * math.prod(len(seats) + 1 for seats in shortlists.values()) <= EXHAUSTIVE:
            return min((each for lead in leads for each in self._all(lead, shortlists)), key=self.score)

        best: Placement | None = None
        for lead in sorted(leads, key=self._least_seconds):
            if best is not None and self._least_seconds(lead) >= self.score(best):
                break
            found = self._descend(lead, shortlists)
            best = found if best is None else min(best, found, key=self.score)
        assert best is not None
        return best

    def _candidates(self, module: str) -> list[Seats]:
        if module in self._pins:
            return seatings(tuple(self._shortlist(module, names) for names in self._pins[module]))
        names = self._shortlist(module, self._forecast.devices)
        pairs = itertools.combinations(names, 2) if module == self._workload.denoiser and self._workload.guided else ()
        return [*((name,) for name in names), *pairs]

    def _shortlist(self, module: str, names: Iterable[str]) -> tuple[str, ...]:
        ranked = sorted(names, key=lambda name: (self._alone_seconds(module, self._forecast.devices[name]), name))
        return tuple(ranked[:SHORTLIST])

    def _alone_seconds(self, module: str, device: Device) -> float:
        """A rough figure, for ranking: the module's upload, load and runs with nothing overlapped."""
        runs = [(phase, run, self._forecast.cost(phase, run)) for phase, run in self._runs[module]]
        if not runs:
            return 0.0
        seconds = self._workload.pictures * sum(
            phase.calls
            * (self._forecast.run(device, phase, ((run,), False))[0] + device.call_seconds(cost.output_bytes))
            for phase, run, cost in runs
        )
        if module in device.loaded:
            return seconds
        upload = device.transfer_seconds(device.missing_bytes.get(module, 0))
        return seconds + upload + device.first_load_seconds(runs[0][2])

    def _least_seconds(self, lead: Seats) -> float:
        """No placement with the denoiser there can be quicker."""
        seconds = 0.0
        for phase, run in self._runs[self._workload.denoiser]:
            names = lead if phase.guided else lead[:1]
            cost = self._forecast.cost(phase, run, halved=len(names) == 2)
            seconds += phase.calls * max(self._forecast.devices[name].compute_seconds(cost) for name in names)
        return self._workload.pictures * seconds

    def _choices(self, module: str, lead: Seats, shortlists: Mapping[str, list[Seats]]) -> list[Seats]:
        """Beside the denoiser comes first, so that it wins a tie."""
        if module in self._pins:
            return shortlists[module]
        beside = [lead] if module in self._workload.stepping else [(name,) for name in lead]
        return list(dict.fromkeys([*beside, *shortlists[module]]))

    def _all(self, lead: Seats, shortlists: Mapping[str, list[Seats]]) -> Iterable[Placement]:
        for chosen in itertools.product(*(self._choices(module, lead, shortlists) for module in shortlists)):
            yield {self._workload.denoiser: lead, **dict(zip(shortlists, chosen, strict=True))}

    def _descend(self, lead: Seats, shortlists: Mapping[str, list[Seats]]) -> Placement:
        """Move one module at a time while that helps."""
        choices = {module: self._choices(module, lead, shortlists) for module in shortlists}
        best = {self._workload.denoiser: lead, **{module: seats[0] for module, seats in choices.items()}}
        while True:
            start = best
            for module, each in choices.items():
                best = min((best, *({**best, module: seats} for seats in each)), key=self.score)
            if best is start:
                return best

    def describe(self, placement: Placement) -> Plan:
        placement = {module: placement[module] for module in self._workload.modules}
        forecast, memory = self._forecast(placement), self._forecast.memory(placement)
        reasons = tuple(explain(self._forecast, placement, set(self._pins)))
        if forecast.seconds >= UNFIT_SECONDS:
            return Plan(placement, reasons, memory=memory)
        return Plan(placement, reasons, forecast.seconds, forecast.stages, memory)
