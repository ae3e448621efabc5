"""Surveys the workers and has `sdnet.planning` choose among them, at a workload's start and after a loss."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sdnet.cluster.events import Events
from sdnet.cluster.memory import with_forecasts
from sdnet.cluster.resolver import NoWorker, PlaceResolver, Seats, names_of
from sdnet.cluster.survey import kernels_of, shortfalls, survey
from sdnet.cluster.timings import Timings
from sdnet.cluster.warm import WarmGraphs
from sdnet.planning import Place, Plan, search
from sdnet.planning.search import seatings
from sdnet.remote import CancelToken, WorkerClient
from sdnet.runs import Workload
from sdnet_proto.errors import Cancelled, DeviceError, Unsupported
from sdnet_proto.features import upgrade_advice
from sdnet_proto.reports import LoadOptions

PLANS_KEPT = 256
MEMORY_ROUNDS = 3  # of asking workers about a plan's memory, and planning again with their answers
PLAN_SECONDS = 30.0  # a plan is reused for this long, unless workers come or go
REJOIN_SECONDS = 60.0  # with no worker left, a picture waits this long for one
RECONNECT_SECONDS = 0.5  # a worker whose connection was only reset is back by then
_LOST = "\0lost"  # a restarted worker may already have the lost one's name


@dataclass(frozen=True)
class Request:
    workload: Workload
    place: Place
    options: LoadOptions


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    workers: Mapping[str, WorkerClient]  # those in the plan, by name

    @classmethod
    def of(cls, plan: Plan, workers: Sequence[WorkerClient]) -> Assignment:
        used = {name for seats in plan.placement.values() for name in seats}
        return cls(plan, {worker.name: worker for worker in workers if worker.name in used})


def _forced(workload: Workload, pins: Mapping[str, Seats], free: Sequence[WorkerClient]) -> Plan | None:
    """The plan, if there is only one."""
    placement = {}
    for module in workload.modules:
        ways = seatings(names_of(pins.get(module, (tuple(free),))))
        if len({frozenset(way) for way in ways}) != 1:
            return None
        placement[module] = ways[0]
    why = {module: "as placed" if module in pins else "the only worker" for module in placement}
    return Plan(placement, tuple(f"{module} on {'+'.join(placement[module])}: {why[module]}" for module in placement))


class Planner:
    def __init__(self, resolver: PlaceResolver, warm: WarmGraphs) -> None:
        self.resolver, self._warm = resolver, warm
        self.timings = Timings()
        self._plans: OrderedDict[tuple[object, ...], tuple[Assignment, float]] = OrderedDict()
        self._lock = threading.Lock()
        resolver.roster.subscribe(self._forget)

    def _forget(self) -> None:
        with self._lock:
            self._plans.clear()

    def recall(self, request: Request, events: Events, cancel: CancelToken) -> Assignment:
        """A recent plan for the same request, or a new one."""
        workload, place = request.workload, request.place
        refused = self.resolver.refusals.of(workload)
        key = (workload, refused, place.default, *place.modules.items(), request.options.dtype)
        with self._lock:
            assignment, expiry = self._plans.get(key, (None, 0.0))
        if assignment and time.monotonic() < expiry and all(worker.alive for worker in assignment.workers.values()):
            return assignment
        assignment = self.assign(request, events, cancel)
        with self._lock:
            self._plans[key] = assignment, time.monotonic() + PLAN_SECONDS
            if len(self._plans) > PLANS_KEPT:
                self._plans.popitem(last=False)
        return assignment

    def assign(
        self, request: Request, events: Events, cancel: CancelToken | None = None, *, measure: bool = False
    ) -> Assignment:
        """Without `measure`, workers are surveyed only if there is a choice, and asked of memory only if tight."""
        assignment = self._choose(request, events, cancel, measure)
        for module, names in assignment.plan.placement.items() if not request.place.scheduled else ():
            for name in names:  # so that nothing is uploaded for a picture that cannot be finished
                if lacking := shortfalls(assignment.workers[name], request.workload).get(module):
                    raise Unsupported(f"{name} cannot run {module}: it {upgrade_advice(lacking)}")
        return assignment

    def _choose(self, request: Request, events: Events, cancel: CancelToken | None, measure: bool) -> Assignment:
        workload = request.workload
        pins, willing = (
            self.resolver.pins(request.place, workload.modules, workload.stepping),
            self.resolver.refusals.willing,
        )
        for module, seats in pins.items():
            if seatings(names_of(narrowed := tuple(tuple(willing(seat, workload)) for seat in seats))):
                pins[module] = narrowed
        free = willing(self.resolver.everyone(), workload) if len(pins) < len(workload.modules) else []
        workers = list(
            dict.fromkeys([*(worker for seats in pins.values() for seat in seats for worker in seat), *free])
        )
        if not workers:
            raise self.resolver.nobody()
        if not measure and (plan := _forced(workload, pins, workers)):
            return Assignment.of(plan, workers)

        devices = survey(workers, workload, request.options.dtype, self._warm, self.timings, events, cancel)
        answered = [worker for worker in workers if any(device.name == worker.name for device in devices)]
        seated = {
            module: names_of(tuple(tuple(worker for worker in seat if worker in answered) for seat in seats))
            for module, seats in pins.items()
        }
        if not answered or not all(map(seatings, seated.values())):
            silent = ", ".join(worker.name for worker in workers if worker not in answered)
            raise NoWorker(f"{silent} could not be measured; `sdnet workers` shows who is within reach")
        plan = search.plan(workload, devices, seated)
        for rounds_left in reversed(range(MEMORY_ROUNDS)):
            informed = with_forecasts(devices, answered, workload, plan, request.options, cancel, always=measure)
            if informed == devices:
                break
            devices = informed
            plan = search.plan(workload, devices, seated, settled=None if rounds_left else plan.placement)
        return Assignment.of(plan, answered)

    def recover(self, lost: WorkerClient, events: Events, cancel: CancelToken, *, irreplaceable: bool) -> bool:
        """Whether the worker is there again. One that this coordinator started is simply started again."""
        roster = self.resolver.roster
        if lost.is_local:
            with suppress(DeviceError):
                return roster.local(lost.device).alive
            return False
        if roster.await_return(lost, RECONNECT_SECONDS, lambda: cancel.cancelled):
            return True
        if irreplaceable:
            events.decision(lost.name, f"lost; waiting up to {REJOIN_SECONDS:.0f} s for it to return", True)
        return irreplaceable and roster.await_return(lost, REJOIN_SECONDS, lambda: cancel.cancelled)

    def spares(
        self, lost: WorkerClient, shunned: Collection[WorkerClient], events: Events, cancel: CancelToken
    ) -> list[WorkerClient]:
        """Who could take over. Waits a while if there is nobody."""
        roster, deadline = self.resolver.roster, None
        while True:
            spares = [worker for worker in self.resolver.everyone() if worker.alive and worker not in shunned]
            if spares or lost.alive:
                return spares
            if deadline is None:
                deadline = time.monotonic() + REJOIN_SECONDS
                events.decision("", f"no worker is left; waiting {REJOIN_SECONDS:.0f} s for one to join", True)
            if cancel.cancelled:
                raise Cancelled
            if time.monotonic() > deadline:
                raise NoWorker(f"{lost.name} was lost, and {self.resolver.nobody()}")
            roster.wait_for(lambda worker: worker not in shunned, 0.2)

    def reassign(
        self,
        request: Request,
        old: Assignment,
        lost: WorkerClient,
        spares: Sequence[WorkerClient],
        calls_done: int,
        events: Events,
        cancel: CancelToken,
    ) -> Assignment:
        """Move the modules of `lost`. One that the user placed stays within its place if anybody there is left."""
        workload = request.workload
        if len(spares) == 1:
            return Assignment.of(Plan(dict.fromkeys(workload.modules, (spares[0].name,))), spares)
        devices = survey(spares, workload, request.options.dtype, self._warm, self.timings, events, cancel)
        spares = [worker for worker in spares if any(device.name == worker.name for device in devices)]
        if not spares:
            raise NoWorker(f"{lost.name} was lost, and none of the other workers answers")
        placement = {
            module: tuple(name if old.workers[name] in spares else _LOST for name in seats)
            for module, seats in old.plan.placement.items()
        }
        pins = {
            module: pin
            for module in workload.modules
            if (pin := self.resolver.seats(request.place, module, workload.stepping, spares))
        }
        plan = search.replan(workload.after(calls_done), devices, placement, _LOST, kernels_of(lost), pins)
        return Assignment.of(replace(plan, reasons=()), spares)
