"""Placement as a pure function: from costs, measured devices and pins to the placement with the lowest time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from sdnet.planning.cuts import PartKey
from sdnet.planning.device import UNFIT_SECONDS, Device
from sdnet.planning.forecast import Forecaster
from sdnet.planning.groups import Groups, methods_for
from sdnet.planning.pins import Pin, Pins, anyone, seatings
from sdnet.planning.place import Placement
from sdnet.planning.reasons import explain
from sdnet.planning.splits import GUIDANCE, LAYERS, PICTURES, TOKENS, Seats, Split, method_of, renamed
from sdnet.runs import Stage, Workload

SHORTLIST = 4  # workers for each module that the search looks at closely
EXHAUSTIVE = 300  # up to this many placements are all tried
# Each further worker must save this share of the time, since it is one more that can fail.
WORTH_A_WORKER = 0.02
# Streaming the denoiser counts as this much slower. Storage's speed is a guess, and the worker must store all of it.
STREAMING_DOUBT = 0.07
# And steps by tokens as this much. Each exchange waits for whoever is late, and the transport takes processor time.
TOKENS_DOUBT = 0.2
# After a loss, a spare that computes the same bits is taken unless it is this much slower than the best.
TWIN_FACTOR, TWIN_SECONDS = 1.5, 5.0


@dataclass(frozen=True)
class Plan:
    placement: Placement
    reasons: tuple[str, ...] = ()
    seconds: float | None = None  # None where there was no choice, so nothing was measured
    stages: Mapping[str, float] = field(default_factory=dict)  # waiting, text, encode, sampling and decode
    memory: Mapping[str, int] = field(default_factory=dict)  # the peak by worker


@dataclass(frozen=True)
class Wishes:
    """By module, what bears on the choice besides pins."""

    methods: Mapping[str, str] = field(default_factory=dict)  # that it must be divided by, if there are workers enough
    kept: Mapping[str, Collection[Split]] = field(default_factory=dict)  # by earlier pictures


def plan(
    workload: Workload,
    devices: Sequence[Device],
    pins: Pins | None = None,
    wishes: Wishes | None = None,
    settled: Placement | None = None,
) -> Plan:
    """With `settled`, that placement is described and no other is looked for."""
    search = _Search(Forecaster(workload, devices), pins or {}, wishes or Wishes())
    return search.describe(settled or search.best())


def replan(
    workload: Workload,
    devices: Sequence[Device],
    placement: Placement,
    lost: str,
    kernels: str,
    pins: Pins,
    wishes: Wishes | None = None,
) -> Plan:
    """Move what ran on `lost`, which is not among `devices`, and nothing else. `kernels` are the lost worker's."""
    staying = {module: seats for module, seats in placement.items() if lost not in seats}
    search = _Search(Forecaster(workload, devices), pins, wishes or Wishes(), staying)

    # Merging two runs of a step into one graph changes the last bits, so a spare must not be in the step already.
    swaps = {
        spare: {
            module: renamed(seats, (spare.name if name == lost else name for name in seats))
            for module, seats in placement.items()
        }
        for spare in devices
        if not {lost, spare.name} <= workload.stepping_workers(placement)
    }
    swaps = {spare: swap for spare, swap in swaps.items() if search.allows(swap)}

    best = search.best()
    for module, seats in placement.items():
        if isinstance(seats, Split) and lost in seats:
            rest = search.among(module, seats.method, [name for name in seats if name != lost])
            others = ({**best, module: each} for each in (*(swap[module] for swap in swaps.values()), *rest))
            best = min((*filter(search.allows, others), best), key=search.score)

    twin = min((swap for spare, swap in swaps.items() if spare.kernels == kernels), key=search.score, default=None)
    if twin is not None and search.score(twin) <= search.score(best) * TWIN_FACTOR + TWIN_SECONDS:
        best = twin
    return Plan({module: best[module] for module in workload.modules})


class _Search:
    """`staying` is given after a loss. The pictures that are in flight then go on as they are, and no others join."""

    def __init__(self, forecaster: Forecaster, pins: Pins, wishes: Wishes, staying: Placement | None = None) -> None:
        self._forecast, self._workload, self._pins, self._wishes = forecaster, forecaster.workload, pins, wishes
        self._staying, self._is_batch = staying or {}, staying is None and self._workload.pictures > 1
        self._runs = {module: self._workload.runs_of(module) for module in self._workload.modules}
        self._scores: dict[tuple[Seats, ...], float] = {}
        self._ranked, self._candidates = cache(self._rank), cache(self._find_candidates)

    def score(self, placement: Placement) -> float:
        key = tuple(placement[module] for module in self._workload.modules)
        if key not in self._scores:
            workers = {name for seats in key for name in seats}
            forecast, denoiser = self._forecast(placement), self._workload.denoiser
            streams = any(fit.streamed_bytes for (_, module), fit in forecast.fits.items() if module == denoiser)
            margin = WORTH_A_WORKER * (len(workers) - 1) + STREAMING_DOUBT * streams
            exchanging = forecast.stages["sampling"] * (method_of(placement[denoiser]) == TOKENS)
            self._scores[key] = forecast.seconds * (1 + margin) + TOKENS_DOUBT * exchanging
        return self._scores[key]

    def allows(self, placement: Placement) -> bool:
        def allowed(module: str, seats: Seats) -> bool:
            pin = self._pins.get(module)
            if method_of(seats) == TOKENS and not all(self._forecast.devices[name].exchanges for name in seats):
                return False
            if module in self._staying or pin is None:
                return len(set(seats)) == len(seats)
            if len(pin) > 1 and module == self._workload.denoiser and len(seats) != len(pin):
                return False
            return len(set(seats)) == len(seats) and set(seats) <= set(anyone(pin))

        return all(itertools.starmap(allowed, placement.items()))

    def best(self) -> Placement:
        """The denoiser's seats, called the lead here, are chosen first, since it takes most of the time."""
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

    def _groups(self, module: str) -> Groups:
        return Groups(self._forecast, module, self._wishes.kept.get(module, ()), partial(self._seconds_on, module))

    def _seconds_on(self, module: str, seats: Seats) -> float:
        """For comparing a module's own choices, before the others have theirs."""
        placement = {name: self._staying.get(name) or self._ranked(name)[:1] for name in self._workload.modules}
        if module == self._workload.denoiser:
            placement |= {name: beside[0] for name in placement if (beside := self._beside(name, seats))}
        return self.score({**placement, module: seats})

    def among(self, module: str, method: str, names: Sequence[str]) -> list[Seats]:
        """The module on all these workers, in this order."""
        if len(names) == 1:
            return [tuple(names)]
        able = names and (method == PICTURES or method in methods_for(self._workload, module))
        return list(filter(None, [self._groups(module).split(method, names, ordered=True)])) if able else []

    def _find_candidates(self, module: str) -> list[Seats]:
        if module in self._staying:
            return [self._staying[module]]
        pin, ranked, method = self._pins.get(module), self._ranked(module), self._wishes.methods.get(module)
        singles: list[Seats] = [(name,) for name in ranked[:SHORTLIST]]
        if pin and len(pin) > 1 and (named := self._named(module, pin, method)):
            return named

        is_denoiser, groups = module == self._workload.denoiser, self._groups(module)
        free = is_denoiser and not pin  # one place means one worker for a picture
        if len(ranked) < 2 or not self._runs[module]:
            return singles
        if method:
            able = method == PICTURES or method in methods_for(self._workload, module)
            return (able and groups.best(method, groups.able(method, ranked, forced=True))) or singles

        found = list(singles)
        if free and self._workload.guided:
            found += itertools.combinations(ranked[:SHORTLIST], 2)
        if free and TOKENS in methods_for(self._workload, module):
            found += groups.best(TOKENS, groups.able(TOKENS, ranked, forced=False))
        if (not pin or len(pin) > 1) and self._is_too_large(module, ranked):
            found += groups.best(LAYERS, ranked) if LAYERS in methods_for(self._workload, module) else []
        if is_denoiser and self._is_batch and not self._workload.steady_state:
            found += groups.best(PICTURES, ranked)
        return found

    def _is_too_large(self, module: str, ranked: Sequence[str]) -> bool:
        """For a worker that would otherwise be a good choice."""
        cost = self._forecast.cost(*self._runs[module][0])
        devices = [self._forecast.devices[name] for name in ranked]
        likely = (*devices[: SHORTLIST if self._is_batch else 1], min(devices, key=lambda d: d.compute_seconds(cost)))
        return not all(self._forecast.holds(device, module) for device in likely)

    def _named(self, module: str, pin: Pin, method: str | None) -> list[Seats]:
        """For a+b+c. All take part in the denoiser. Nothing, where a module may as well go to any one of them."""
        workload, groups = self._workload, self._groups(module)
        ordered = all(len(seat) == 1 for seat in pin)
        shortlists = tuple(self._ranked(module, seat)[: SHORTLIST + len(pin) - 2] for seat in pin)
        ways = seatings(shortlists) or seatings(pin, 1)
        halves = len(pin) == 2 and module in workload.stepping and method in (None, GUIDANCE)
        if halves and (method or module != workload.denoiser):
            return ways
        if not (method or module == workload.denoiser):
            return []

        found: list[Seats] = []
        able = methods_for(workload, module)
        methods = [method] if method else [*able, *[PICTURES] * (self._is_batch and not workload.steady_state)]
        for names in list({frozenset(way): way for way in reversed(ways)}.values())[::-1][: 2 * SHORTLIST]:
            hold = halves and all(self._forecast.holds(self._forecast.devices[n], module, halved=True) for n in names)
            if hold and (workload.guided or TOKENS not in able):
                found.append(names)  # without guidance, the first computes it all
                if workload.guided or not self._is_batch:
                    continue
            for each in methods:
                if each in (*able, PICTURES) and len(groups.able(each, names, forced=bool(method))) == len(names):
                    found += filter(None, [groups.split(each, names, ordered)])
        return found

    def _rank(self, module: str, names: Seats = ()) -> Seats:
        names = names or (anyone(self._pins[module]) if module in self._pins else tuple(self._forecast.devices))
        return tuple(sorted(names, key=lambda name: (self._alone_seconds(module, self._forecast.devices[name]), name)))

    def _alone_seconds(self, module: str, device: Device) -> float:
        """A rough figure, for ranking: the module's upload, load and runs with nothing overlapped."""
        runs = [(phase, run, self._forecast.cost(phase, run)) for phase, run in self._runs[module]]
        if not runs:
            return 0.0
        seconds = (self._workload.pictures if self._repeats(module) else 1) * sum(
            phase.calls
            * (self._forecast.run(device, phase, PartKey((run,)))[0] + device.call_seconds(cost.output_bytes))
            for phase, run, cost in runs
        )
        if module in device.loaded:
            return seconds
        upload = device.transfer_seconds(device.missing_bytes.get(module, 0))
        return seconds + upload + device.first_load_seconds(runs[0][2])

    def _repeats(self, module: str) -> bool:
        """Whether every picture of a batch runs it."""
        return self._workload.steady_state or any(phase.stage != Stage.TEXT for phase, _ in self._runs[module])

    def _least_seconds(self, lead: Seats) -> float:
        """No placement with the denoiser there can be quicker."""
        seconds, devices = 0.0, [self._forecast.devices[name] for name in lead]
        for phase, run in self._runs[self._workload.denoiser]:
            halved = phase.guided and len(lead) > 1
            times = [device.compute_seconds(self._forecast.cost(phase, run, halved)) for device in devices]
            together = 1 / sum(1 / each for each in times)
            seconds += phase.calls * (together if isinstance(lead, Split) else max(times[: 1 + halved]))
        return self._workload.pictures * seconds

    def _beside(self, module: str, lead: Seats) -> list[Seats]:
        """The module on the denoiser's workers, as far as its pin allows."""
        method, pin, stepping = method_of(lead), self._pins.get(module), module in self._workload.stepping
        if module in self._staying or module in self._wishes.methods or (stepping and pin and len(pin) == 2):
            return [lead] if method == PICTURES and pin and set(lead) <= set(anyone(pin)) else []
        if stepping and not isinstance(lead, Split):
            return [lead] if not pin else []
        names = [name for name in lead if not pin or name in anyone(pin)]
        in_turn = method == PICTURES or (method == LAYERS and self._is_batch and not stepping)
        shared: list[Seats] = [Split(names)] if in_turn and len(names) > 1 and self._repeats(module) else []
        return [*shared, *((name,) for name in names[:SHORTLIST])]

    def _choices(self, lead: Seats) -> dict[str, list[Seats]]:
        """Beside the denoiser comes first, so that it wins a tie."""
        choices = {}
        for module in self._workload.modules:
            if module != self._workload.denoiser:
                found = [*self._beside(module, lead), *self._candidates(module)]
                if method_of(lead) == LAYERS and module not in self._staying and not self._pins.get(module):
                    found += self.among(module, LAYERS, lead) if module in self._workload.stepping else []
                choices[module] = list(dict.fromkeys(found))
        return choices

    def _all(self, lead: Seats) -> Iterable[Placement]:
        choices = self._choices(lead)
        for chosen in itertools.product(*choices.values()):
            yield {self._workload.denoiser: lead, **dict(zip(choices, chosen, strict=True))}

    def _descend(self, lead: Seats) -> Placement:
        """Move one module at a time while that helps."""
        choices = self._choices(lead)
        best = {self._workload.denoiser: lead, **{module: seats[0] for module, seats in choices.items()}}
        while True:
            start = best
            for module, each in choices.items():
                best = min((best, *({**best, module: seats} for seats in each)), key=self.score)
            if best is start:
                return best

    def describe(self, placement: Placement) -> Plan:
        denoiser, placement = self._workload.denoiser, {module: placement[module] for module in self._workload.modules}
        forecast, memory = self._forecast(placement), self._forecast.memory(placement)
        leads = sorted(self._candidates(denoiser), key=partial(self._seconds_on, denoiser), reverse=True)
        rivals = {method_of(lead): lead for lead in leads}
        rivals.pop(method_of(placement[denoiser]), None)
        others = [self._descend(lead) for lead in rivals.values()] if any(map(method_of, leads)) else []
        reasons = tuple(explain(self._forecast, placement, set(self._pins), others))
        if forecast.seconds >= UNFIT_SECONDS:
            return Plan(placement, reasons, memory=memory)
        return Plan(placement, reasons, forecast.seconds, forecast.stages, memory)
