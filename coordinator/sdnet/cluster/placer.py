"""Choosing workers for a workload, at its start and after a loss."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sdnet.cluster import planner
from sdnet.cluster.demand import demand_of
from sdnet.cluster.directory import Directory, NoWorker, Seats, names_of
from sdnet.cluster.events import Events
from sdnet.cluster.place import Place
from sdnet.cluster.planner import Plan, seatings
from sdnet.cluster.survey import kernels_of, survey
from sdnet.cluster.timings import Timings
from sdnet.cluster.warm import WarmGraphs
from sdnet.cluster.workload import Workload
from sdnet.remote import CancelToken, WorkerClient
from sdnet_proto.errors import Cancelled, DeviceError
from sdnet_proto.reports import LoadOptions

PLANS_KEPT = 256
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


class Placer:
    def __init__(self, directory: Directory, warm: WarmGraphs) -> None:
        self.directory, self._warm = directory, warm
        self.timings = Timings()
        self._plans: OrderedDict[tuple[object, ...], tuple[Assignment, float]] = OrderedDict()
        self._lock = threading.Lock()
        directory.roster.subscribe(self._forget)

    def _forget(self) -> None:
        with self._lock:
            self._plans.clear()

    def recall(self, request: Request, events: Events, cancel: CancelToken) -> Assignment:
        """A recent plan for the same request, or a new one."""
        workload, place = request.workload, request.place
        refused = self.directory.refusals.of(workload)
        key = (workload.key, refused, place.default, *place.modules.items(), request.options.dtype)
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
        """Without `measure`, nothing is measured unless there is a choice to make."""
        workload = request.workload
        pins, willing = self.directory.pins(request.place, workload.modules), self.directory.refusals.willing
        for module, seats in pins.items():
            if seatings(names_of(narrowed := tuple(tuple(willing(seat, workload)) for seat in seats))):
                pins[module] = narrowed
        free = willing(self.directory.everyone(), workload) if len(pins) < len(workload.modules) else []
        workers = list(
            dict.fromkeys([*(worker for seats in pins.values() for seat in seats for worker in seat), *free])
        )
        if not workers:
            raise self.directory.nobody()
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
        return Assignment.of(planner.plan(demand_of(workload), devices, seated), answered)

    def recover(self, lost: WorkerClient, events: Events, cancel: CancelToken, *, irreplaceable: bool) -> bool:
        """Whether the worker is there again. One that this coordinator started is simply started again."""
        roster = self.directory.roster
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
        roster, deadline = self.directory.roster, None
        while True:
            spares = [worker for worker in self.directory.everyone() if worker.alive and worker not in shunned]
            if spares or lost.alive:
                return spares
            if deadline is None:
                deadline = time.monotonic() + REJOIN_SECONDS
                events.decision("", f"no worker is left; waiting {REJOIN_SECONDS:.0f} s for one to join", True)
            if cancel.cancelled:
                raise Cancelled
            if time.monotonic() > deadline:
                raise NoWorker(f"{lost.name} was lost, and {self.directory.nobody()}")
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
            module: pin for module in workload.modules if (pin := self.directory.seats(request.place, module, spares))
        }
        demand = demand_of(workload).after(calls_done)
        plan = planner.replan(demand, devices, placement, _LOST, kernels_of(lost), pins)
        return Assignment.of(replace(plan, reasons=()), spares)
