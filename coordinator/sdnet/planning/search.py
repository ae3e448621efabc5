"""Searches for the placement with the lowest predicted time, given measured devices and the user's pins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from sdnet.planning.device import UNFIT_SECONDS, DeviceProfile
from sdnet.planning.forecast import Forecaster
from sdnet.planning.groups import MOST_TRIED, SplitFinder, methods_for
from sdnet.planning.parts import PartKey
from sdnet.planning.place import Pin, Pins, allowed_workers, worker_combinations
from sdnet.planning.reasons import explain
from sdnet.planning.splits import (
    GUIDANCE,
    LAYERS,
    PATCHES,
    PICTURES,
    TOKENS,
    ModuleSplit,
    Placement,
    WorkerNames,
    method_of,
    with_workers,
)
from sdnet.runs import PhaseKind, Workload

SHORTLIST = 4  # The search looks closely at this many workers for each module.
EXHAUSTIVE = 300  # If there are at most this many placements, all of them are tried.
# Each further worker must save this share of the time, since it is one more that can fail.
WORTH_A_WORKER = 0.02
# Streaming the denoiser counts as this much slower. Storage's speed is a guess, and the worker must store all of it.
STREAMING_PENALTY = 0.07
# Where a workload avoids streaming, these count in its place, for the denoiser and for each other module.
AVOIDED_STREAMING_PENALTY = 1.0
AVOIDED_OTHER_STREAMING_PENALTY = 0.25
# Steps by tokens count as this much slower. Each exchange waits for whichever worker happens to be last.
TOKENS_PENALTY = 0.03
# After a loss, a spare that computes the same bits is taken unless it is this much slower than the best.
TWIN_FACTOR = 1.5
TWIN_SECONDS = 5.0


@dataclass(frozen=True)
class Plan:
    placement: Placement
    reasons: tuple[str, ...] = ()
    seconds: float | None = None  # It is None if nothing was measured, or if the placement may not fit.
    stages: Mapping[str, float] = field(default_factory=dict)  # waiting, text, encode, sampling and decode
    memory: Mapping[str, int] = field(default_factory=dict)  # the peak by worker
    streamed: frozenset[str] = frozenset()  # the modules whose weights do not all stay in their workers' memory


@dataclass(frozen=True)
class SplitPreferences:
    """What guides the planner's choice of splits, by module."""

    methods: Mapping[str, str] = field(default_factory=dict)  # the method to use, if there are enough workers
    kept: Mapping[str, Collection[ModuleSplit]] = field(default_factory=dict)  # the splits of earlier pictures


def plan(
    workload: Workload,
    devices: Sequence[DeviceProfile],
    pins: Pins | None = None,
    preferences: SplitPreferences | None = None,
    settled: Placement | None = None,
) -> Plan:
    """Choose a placement, and give its forecast and reasons. A `settled` placement is only described."""
    search = _PlacementSearch(Forecaster(workload, devices), pins or {}, preferences or SplitPreferences())
    return search.describe(settled or search.best())


def replan(
    workload: Workload,
    devices: Sequence[DeviceProfile],
    placement: Placement,
    lost: str,
    kernels: str,
    pins: Pins,
    preferences: SplitPreferences | None = None,
) -> Plan:
    """Move what ran on the worker `lost`, and nothing else.

    `lost` is not among `devices`. `kernels` identifies its kernels, so that a spare with the same ones is preferred.
    """
    staying = {module: workers for module, workers in placement.items() if lost not in workers}
    search = _PlacementSearch(Forecaster(workload, devices), pins, preferences or SplitPreferences(), staying)

    # Merging two runs of a step into one graph changes the last bits, so a spare must not be in the step already.
    stepping = workload.stepping_workers(placement)
    spares = [spare for spare in devices if not {lost, spare.name} <= stepping]
    swaps = {spare: _swapped(placement, lost, spare.name) for spare in spares}
    swaps = {spare: swap for spare, swap in swaps.items() if search.allows(swap)}

    best = search.best()
    for module, workers in placement.items():
        if isinstance(workers, ModuleSplit) and lost in workers:
            rest = search.among(module, workers.method, [name for name in workers if name != lost])
            choices = [swap[module] for swap in swaps.values()] + rest
            others = [{**best, module: choice} for choice in choices]
            best = min([*filter(search.allows, others), best], key=search.score)

    twin = min((swap for spare, swap in swaps.items() if spare.kernels == kernels), key=search.score, default=None)
    if twin is not None and search.score(twin) <= search.score(best) * TWIN_FACTOR + TWIN_SECONDS:
        best = twin
    return Plan({module: best[module] for module in workload.modules})


def _swapped(placement: Placement, lost: str, spare: str) -> Placement:
    return {
        module: with_workers(workers, (spare if name == lost else name for name in workers))
        for module, workers in placement.items()
    }


class _PlacementSearch:
    """One search. It chooses the denoiser's workers, called the lead, first, since the denoiser takes most of the time.

    After a loss, `staying` has the modules that must not move. The pictures in flight then go on as they are, so no
    batch is planned.
    """

    def __init__(
        self, forecaster: Forecaster, pins: Pins, preferences: SplitPreferences, staying: Placement | None = None
    ) -> None:
        self._forecast = forecaster
        self._workload = forecaster.workload
        self._pins = pins
        self._preferences = preferences
        self._staying = staying or {}
        self._is_batch = staying is None and self._workload.pictures > 1
        self._runs = {module: self._workload.runs_of(module) for module in self._workload.modules}
        self._scores: dict[tuple[WorkerNames, ...], float] = {}
        self._ranked = cache(self._rank)
        self._candidates = cache(self._find_candidates)

    def score(self, placement: Placement) -> float:
        """Return the predicted seconds, with penalties for what makes a forecast less certain."""
        key = tuple(placement[module] for module in self._workload.modules)
        if key not in self._scores:
            denoiser = self._workload.denoiser
            forecast = self._forecast(placement)
            used = {name for workers in key for name in workers}
            margin = WORTH_A_WORKER * (len(used) - 1)
            streamed = {module for (_, module), fit in forecast.fits.items() if fit.streamed_bytes}
            if self._workload.avoids_streaming:
                margin += AVOIDED_STREAMING_PENALTY * (denoiser in streamed)
                margin += AVOIDED_OTHER_STREAMING_PENALTY * len(streamed - {denoiser})
            elif denoiser in streamed:
                margin += STREAMING_PENALTY
            score = forecast.seconds * (1 + margin)
            if method_of(placement[denoiser]) == TOKENS:
                score += TOKENS_PENALTY * forecast.stages["sampling"]
            self._scores[key] = score
        return self._scores[key]

    def allows(self, placement: Placement) -> bool:
        return all(self._allows_module(module, workers) for module, workers in placement.items())

    def _allows_module(self, module: str, workers: WorkerNames) -> bool:
        if len(set(workers)) != len(workers):
            return False
        if method_of(workers) == TOKENS and not all(self._forecast.devices[name].exchanges for name in workers):
            return False
        pin = self._pins.get(module)
        if module in self._staying or pin is None:
            return True
        if len(pin) > 1 and module == self._workload.denoiser and len(workers) != len(pin):
            return False
        return set(workers) <= set(allowed_workers(pin))

    def best(self) -> Placement:
        """Try every placement if there are few. Otherwise try the leads in turn, until none that is left can win."""
        leads = self._candidates(self._workload.denoiser)
        others = [module for module in self._workload.modules if module != self._workload.denoiser]
        if len(leads) * math.prod(len(self._candidates(module)) + 1 for module in others) <= EXHAUSTIVE:
            return min((each for lead in leads for each in self._all(lead)), key=self.score)

        best: Placement | None = None
        for lead in sorted(leads, key=self._least_seconds):
            if best is not None and self._least_seconds(lead) >= self.score(best):
                break
            found = self._descend(lead)
            best = found if best is None else min(best, found, key=self.score)
        assert best is not None
        return best

    def _split_finder(self, module: str) -> SplitFinder:
        kept = self._preferences.kept.get(module, ())
        return SplitFinder(self._forecast, module, kept, partial(self._seconds_on, module))

    def _can_divide(self, module: str, method: str) -> bool:
        return method == PICTURES or method in methods_for(self._workload, module)

    def _seconds_on(self, module: str, workers: WorkerNames) -> float:
        """Score one module's workers before the other modules have theirs, by giving those their likeliest ones."""
        placement = {name: self._staying.get(name) or self._ranked(name)[:1] for name in self._workload.modules}
        if module == self._workload.denoiser:
            placement |= {name: beside[0] for name in placement if (beside := self._beside(name, workers))}
        return self.score({**placement, module: workers})

    def among(self, module: str, method: str, names: Sequence[str]) -> list[WorkerNames]:
        """Divide the module among all these workers, in this order. The list has that split, or is empty."""
        if len(names) == 1:
            return [tuple(names)]
        if not names or not self._can_divide(module, method):
            return []
        split = self._split_finder(module).split(method, names, ordered=True)
        return [split] if split else []

    def _find_candidates(self, module: str) -> list[WorkerNames]:
        """Return the single workers and the splits that are worth trying for a module."""
        if module in self._staying:
            return [self._staying[module]]
        pin = self._pins.get(module)
        method = self._preferences.methods.get(module)
        if pin and len(pin) > 1 and (pinned := self._pinned_candidates(module, pin, method)):
            return pinned

        ranked = self._ranked(module)
        found: list[WorkerNames] = [(name,) for name in ranked[:SHORTLIST]]
        if len(ranked) < 2 or not self._runs[module]:
            return found
        finder = self._split_finder(module)
        if method:
            if not self._can_divide(module, method):
                return found
            return finder.best(method, finder.eligible(method, ranked, forced=True)) or found

        is_denoiser = module == self._workload.denoiser
        if is_denoiser and not pin:  # A pin with a single term means one worker for each picture.
            if self._workload.in_patches:
                found += finder.best(PATCHES, ranked)
            elif self._workload.guided:
                found += itertools.combinations(self._shortlist_for_halves(module), 2)
            if self._can_divide(module, TOKENS):
                found += finder.best(TOKENS, finder.eligible(TOKENS, ranked, forced=False))
        if (not pin or len(pin) > 1) and self._is_too_large(module, ranked) and self._can_divide(module, LAYERS):
            found += finder.best(LAYERS, ranked)
        if is_denoiser and self._is_batch and not self._workload.steady_state:
            found += finder.best(PICTURES, ranked)
        return found

    def _shortlist_for_halves(self, module: str) -> list[str]:
        """Return the quickest workers, and the quickest two that hold the module without streaming.

        Those two may be the best pair, since a guidance half streams as many weights as a whole step does.
        """
        ranked = self._ranked(module)
        holding = (name for name in ranked if self._forecast.holds(self._forecast.devices[name], module, halved=True))
        return list(dict.fromkeys([*ranked[:SHORTLIST], *itertools.islice(holding, 2)]))

    def _is_too_large(self, module: str, ranked: Sequence[str]) -> bool:
        """Whether the module is too large for a worker that would otherwise be a good choice."""
        cost = self._forecast.cost(*self._runs[module][0])
        devices = [self._forecast.devices[name] for name in ranked]
        likely = devices[:MOST_TRIED] if self._is_batch else devices[:1]
        likely.append(min(devices, key=lambda device: device.compute_seconds(cost)))
        return not all(self._forecast.holds(device, module) for device in likely)

    def _pinned_candidates(self, module: str, pin: Pin, method: str | None) -> list[WorkerNames]:
        """Return the candidates for a pin of several terms, such as a+b+c, in which every term takes part.

        The list is empty for a module other than the denoiser that may as well go to any one of those workers.
        """
        workload = self._workload
        is_denoiser = module == workload.denoiser
        shortlists = tuple(self._ranked(module, term)[: SHORTLIST + len(pin) - 2] for term in pin)
        combinations = worker_combinations(shortlists) or worker_combinations(pin, 1)
        may_halve = (
            len(pin) == 2 and module in workload.stepping and method in (None, GUIDANCE) and not workload.in_patches
        )
        if may_halve and (method or not is_denoiser):
            return combinations
        if not method and not is_denoiser:
            return []

        possible = methods_for(workload, module)
        if method:
            methods = [method] if self._can_divide(module, method) else []
        elif self._is_batch and not workload.steady_state:
            methods = [*possible, PICTURES]
        else:
            methods = possible

        finder = self._split_finder(module)
        is_ordered = all(len(term) == 1 for term in pin)
        # Of the combinations that have the same workers, only the first is kept.
        distinct = list({frozenset(names): names for names in reversed(combinations)}.values())[::-1]
        found: list[WorkerNames] = []
        for names in distinct[: 2 * SHORTLIST]:
            devices = (self._forecast.devices[name] for name in names)
            both_hold_it = may_halve and all(self._forecast.holds(device, module, halved=True) for device in devices)
            if both_hold_it and (workload.guided or TOKENS not in possible):
                found.append(names)  # Without guidance, the first worker computes everything.
                if workload.guided or not self._is_batch:
                    continue
            for each in methods:
                all_are_eligible = len(finder.eligible(each, names, forced=bool(method))) == len(names)
                if all_are_eligible and (split := finder.split(each, names, is_ordered)):
                    found.append(split)
        return found

    def _rank(self, module: str, names: WorkerNames = ()) -> WorkerNames:
        """Sort workers by the module's time on each alone. By default they are all those that its pin allows."""
        if not names:
            names = allowed_workers(self._pins[module]) if module in self._pins else tuple(self._forecast.devices)
        return tuple(sorted(names, key=lambda name: (self._alone_seconds(module, self._forecast.devices[name]), name)))

    def _alone_seconds(self, module: str, device: DeviceProfile) -> float:
        """Return a rough time for ranking workers: the module's upload, load and runs, with nothing overlapped."""
        runs = [(phase, run, self._forecast.cost(phase, run)) for phase, run in self._runs[module]]
        if not runs:
            return 0.0
        seconds = 0.0
        for phase, run, cost in runs:
            run_seconds, _ = self._forecast.run(device, phase, PartKey((run,)))
            seconds += phase.calls * (run_seconds + device.call_seconds(cost.output_bytes))
        if self._repeats(module):
            seconds *= self._workload.pictures
        if module in device.loaded:
            return seconds
        upload = device.transfer_seconds(device.missing_bytes.get(module, 0))
        return seconds + upload + device.first_load_seconds(runs[0][2])

    def _repeats(self, module: str) -> bool:
        """Whether every picture of a batch runs it."""
        return self._workload.steady_state or any(phase.stage != PhaseKind.TEXT for phase, _ in self._runs[module])

    def _least_seconds(self, lead: WorkerNames) -> float:
        """Return a lower bound on the time of any placement with this lead."""
        seconds = 0.0
        devices = [self._forecast.devices[name] for name in lead]
        for phase, run in self._runs[self._workload.denoiser]:
            halved = phase.guided and len(lead) > 1
            times = [device.compute_seconds(self._forecast.cost(phase, run, halved)) for device in devices]
            if isinstance(lead, ModuleSplit):
                call_seconds = 1 / sum(1 / each for each in times)
            else:
                call_seconds = max(times[:2]) if halved else times[0]
            seconds += phase.calls * call_seconds
        return self._workload.pictures * seconds

    def _beside(self, module: str, lead: WorkerNames) -> list[WorkerNames]:
        """Return the ways to put the module on the denoiser's workers, as far as its pin allows."""
        method = method_of(lead)
        pin = self._pins.get(module)
        stepping = module in self._workload.stepping
        if module in self._staying or module in self._preferences.methods or (stepping and pin and len(pin) == 2):
            return [lead] if method == PICTURES and pin and set(lead) <= set(allowed_workers(pin)) else []
        if stepping and not isinstance(lead, ModuleSplit):
            return [lead] if not pin else []
        names = [name for name in lead if not pin or name in allowed_workers(pin)]
        in_turn = method == PICTURES or (method == LAYERS and self._is_batch and not stepping)
        shared: list[WorkerNames] = [ModuleSplit(names)] if in_turn and len(names) > 1 and self._repeats(module) else []
        return [*shared, *((name,) for name in names[:SHORTLIST])]

    def _choices(self, lead: WorkerNames) -> dict[str, list[WorkerNames]]:
        """Return the choices for each other module. Those beside the denoiser come first, so that they win a tie."""
        choices = {}
        for module in self._workload.modules:
            if module == self._workload.denoiser:
                continue
            found = [*self._beside(module, lead), *self._candidates(module)]
            is_free = module not in self._staying and not self._pins.get(module)
            if is_free and method_of(lead) == LAYERS and module in self._workload.stepping:
                found += self.among(module, LAYERS, lead)
            choices[module] = list(dict.fromkeys(found))
        return choices

    def _all(self, lead: WorkerNames) -> Iterable[Placement]:
        choices = self._choices(lead)
        for chosen in itertools.product(*choices.values()):
            yield {self._workload.denoiser: lead, **dict(zip(choices, chosen, strict=True))}

    def _descend(self, lead: WorkerNames) -> Placement:
        """Improve a placement by coordinate descent: move one module, or all ControlNets, for as long as that helps."""
        choices = self._choices(lead)
        best = {self._workload.denoiser: lead, **{module: workers[0] for module, workers in choices.items()}}
        moves = [[{module: workers} for workers in each] for module, each in choices.items()]
        # A step waits for its last ControlNet, so moving one of several may show no gain.
        controlnets = [module for module in choices if module in self._workload.stepping]
        if len(controlnets) > 1:
            shared = (each for each in choices[controlnets[0]] if all(each in choices[name] for name in controlnets))
            moves.append([dict.fromkeys(controlnets, workers) for workers in shared])
        while True:
            start = best
            for alternatives in moves:
                best = min((best, *({**best, **move} for move in alternatives)), key=self.score)
            if best is start:
                return best

    def describe(self, placement: Placement) -> Plan:
        denoiser = self._workload.denoiser
        placement = {module: placement[module] for module in self._workload.modules}
        forecast = self._forecast(placement)
        memory = self._forecast.memory(placement)
        leads = sorted(self._candidates(denoiser), key=partial(self._seconds_on, denoiser), reverse=True)
        rivals = {method_of(lead): lead for lead in leads}  # The quickest of each method comes last, and so is kept.
        rivals.pop(method_of(placement[denoiser]), None)
        others = [self._descend(lead) for lead in rivals.values()] if any(map(method_of, leads)) else []
        reasons = tuple(explain(self._forecast, placement, set(self._pins), others))
        streamed = frozenset(module for (_, module), fit in forecast.fits.items() if not fit.is_resident)
        if forecast.seconds >= UNFIT_SECONDS:
            return Plan(placement, reasons, memory=memory, streamed=streamed)
        return Plan(placement, reasons, forecast.seconds, forecast.stages, memory, streamed)
