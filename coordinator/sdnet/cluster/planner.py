"""Surveys the workers and has `sdnet.planning` choose among them, at a workload's start and after a loss."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sdnet.cluster.history import History
from sdnet.cluster.memory import TIGHT, with_forecasts
from sdnet.cluster.resolver import NoWorker, PlaceResolver, Seats, names_of
from sdnet.cluster.survey import kernels_of, survey
from sdnet.cluster.timings import Timings
from sdnet.cluster.warm import WarmGraphs
from sdnet.context import Context
from sdnet.planning import Place, Placement, Plan, search
from sdnet.planning.cost import cost_of
from sdnet.planning.device import Device
from sdnet.planning.pins import can_fill, seatings
from sdnet.planning.splits import GUIDANCE, LAYERS, TOKENS, method_of, renamed
from sdnet.remote import WorkerClient, WorkerLost
from sdnet.runs import Workload, graph_of
from sdnet_proto.errors import Cancelled, DeviceError
from sdnet_proto.reports import LoadOptions

PLANS_KEPT = 256
MEMORY_ROUNDS = 4  # of asking workers about a plan's memory, and planning again with their answers
PLAN_SECONDS = 30.0  # a plan is reused for this long, unless workers come or go
REJOIN_SECONDS = 60.0  # with no worker left, a picture waits this long for one
RECONNECT_SECONDS = 0.5  # a worker whose connection was only reset is back by then
_LOST = "\0lost"  # a restarted worker may already have the lost one's name


@dataclass(frozen=True)
class Request:
    workload: Workload
    place: Place
    options: LoadOptions

    @property
    def methods(self) -> dict[str, str]:
        methods = {module: self.place.method(module, self.workload.denoiser) for module in self.workload.modules}
        return {module: method for module, method in methods.items() if method}


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    workers: Mapping[str, WorkerClient]  # those in the plan, by name

    @classmethod
    def of(cls, plan: Plan, workers: Sequence[WorkerClient]) -> Assignment:
        used = {name for seats in plan.placement.values() for name in seats}
        return cls(plan, {worker.name: worker for worker in workers if worker.name in used})


def _forced(request: Request, pins: Mapping[str, Seats], free: Sequence[WorkerClient]) -> Plan | None:
    """The plan, if there is only one."""
    workload, placement = request.workload, {}
    for module in workload.modules:
        seats = pins.get(module, (tuple(free),))
        ways = seatings(names_of(seats), 3)
        if len({frozenset(way) for way in ways}) != 1 or (len(seats) > 1 and not _are_halves(request, module, seats)):
            return None
        placement[module] = ways[0]
    why = {module: "as placed" if module in pins else "the only worker" for module in placement}
    return Plan(placement, tuple(f"{module} on {'+'.join(placement[module])}: {why[module]}" for module in placement))


def _are_halves(request: Request, module: str, seats: Seats) -> bool:
    """Whether a+b plainly means guidance halves, since both have room to spare."""
    workload, method = request.workload, request.methods.get(module, "")
    if len(seats) != 2 or module not in workload.stepping or method not in ("", GUIDANCE):
        return False
    if method or module != workload.denoiser:
        return True
    costs = [cost_of(graph_of(run.blueprint), phase.stage) for phase, run in workload.runs_of(module)]
    need = max((cost.least_bytes(4) for cost in costs), default=0)
    with suppress(WorkerLost):
        budgets = [(worker.memory or worker.status().memory).budget_bytes for seat in seats for worker in seat]
        return workload.guided and need < TIGHT * min(budgets)
    return False


class Planner:
    def __init__(self, resolver: PlaceResolver, warm: WarmGraphs) -> None:
        self.resolver, self._warm = resolver, warm
        self.timings = Timings()
        self._plans: OrderedDict[tuple[object, ...], tuple[Assignment, float]] = OrderedDict()
        self._history = History()
        self._lock = threading.Lock()
        self._choosing = threading.Lock()  # so that pictures which begin or fail together get the same shares
        resolver.roster.subscribe(self._forget)

    def _forget(self) -> None:
        with self._lock:
            self._plans.clear()

    def note_shares(self, workload: Workload, placement: Placement, left_out: Sequence[WorkerClient]) -> None:
        """A picture has divided its tokens anew. Those `left_out` get none for a while."""
        self._history.keep(workload, placement)
        self._history.stop_tokens(left_out)
        self._forget()

    def recall(self, request: Request, context: Context) -> Assignment:
        """A recent plan for the same request, or a new one."""
        workload, place = request.workload, request.place
        refused = self.resolver.refusals.of(workload)
        key = (workload, refused, place.key, request.options.dtype)
        with self._lock:
            assignment, expiry = self._plans.get(key, (None, 0.0))
        if assignment and time.monotonic() < expiry and all(worker.alive for worker in assignment.workers.values()):
            return assignment
        assignment = self.assign(request, context)
        with self._lock:
            self._plans[key] = assignment, time.monotonic() + PLAN_SECONDS
            if len(self._plans) > PLANS_KEPT:
                self._plans.popitem(last=False)
        return assignment

    def assign(self, request: Request, context: Context, *, measure: bool = False) -> Assignment:
        """Without `measure`, workers are surveyed only if there is a choice, and asked of memory only if tight."""
        workload, method = request.workload, request.methods.get(request.workload.denoiser, "")
        if request.place.scheduled:
            return self._choose(request, context, measure)
        assignment = self._choose(request, context, measure)
        if method and workload.calls and method_of(assignment.plan.placement[workload.denoiser]) != method:
            context.events.decision(
                "", f"--split {method} has no effect, since it needs two workers that can take part", True
            )
        return assignment

    def _choose(self, request: Request, context: Context, measure: bool) -> Assignment:
        workload, willing = request.workload, self.resolver.refusals.willing
        pins = self.resolver.pins(request.place, workload.modules)
        for module, seats in pins.items():
            if can_fill(names_of(narrowed := tuple(tuple(willing(seat, workload)) for seat in seats))):
                pins[module] = narrowed
        free = willing(self.resolver.everyone(), workload) if len(pins) < len(workload.modules) else []
        workers = list(
            dict.fromkeys([*(worker for seats in pins.values() for seat in seats for worker in seat), *free])
        )
        if not workers:
            raise self.resolver.nobody()
        if not measure and (plan := self._scheduled(request, workers) or _forced(request, pins, workers)):
            return Assignment.of(plan, workers)
        with self._choosing:
            assignment = self._search(request, pins, workers, context, measure)
            if not measure:
                self._history.keep(workload, assignment.plan.placement)
        return assignment

    def _scheduled(self, request: Request, workers: Sequence[WorkerClient]) -> Plan | None:
        """A scheduler's choice stands. It does not know which layers the workers hold, so those are shared out here."""
        place, workload, kept = request.place, request.workload, self._history.kept(request.workload)
        placement = {module: place.of(module) for module in workload.modules}
        if not place.scheduled or not all(placement.values()) or LAYERS in request.methods.values():
            return None
        if method_of(seats := placement[workload.denoiser]) == TOKENS:
            able = [worker.name for worker in workers if worker.name in seats and self._history.takes_tokens(worker)]
            measured = (each for each in kept.get(workload.denoiser, ()) if each.method == TOKENS)
            seats = next((each for each in measured if set(each) == set(seats)), seats)
            placement[workload.denoiser] = seats if len(able) == len(seats) else tuple(able[:1] or seats[:1])
        return Plan(placement)

    def _survey(self, request: Request, workers: Sequence[WorkerClient], context: Context) -> list[Device]:
        devices = survey(workers, request.workload, request.options.dtype, self._warm, self.timings, context)
        if TOKENS in request.methods.values():
            return devices
        resting = {worker.name for worker in workers if not self._history.takes_tokens(worker)}
        return [replace(device, exchanges=False) if device.name in resting else device for device in devices]

    def _search(
        self,
        request: Request,
        pins: Mapping[str, Seats],
        workers: Sequence[WorkerClient],
        context: Context,
        measure: bool,
    ) -> Assignment:
        workload, devices = request.workload, self._survey(request, workers, context)
        answered = [worker for worker in workers if any(device.name == worker.name for device in devices)]
        seated = {
            module: names_of(tuple(tuple(worker for worker in seat if worker in answered) for seat in seats))
            for module, seats in pins.items()
        }
        if not answered or not all(map(can_fill, seated.values())):
            silent = ", ".join(worker.name for worker in workers if worker not in answered)
            raise NoWorker(f"{silent} could not be measured; `sdnet workers` shows who is within reach")

        wishes = search.Wishes(request.methods, self._history.kept(workload))
        plan = search.plan(workload, devices, seated, wishes)
        for rounds_left in reversed(range(MEMORY_ROUNDS)):
            informed = with_forecasts(devices, answered, workload, plan, request.options, always=measure)
            if informed == devices:
                break
            devices = informed
            plan = search.plan(workload, devices, seated, wishes, settled=None if rounds_left else plan.placement)
        return Assignment.of(plan, answered)

    def recover(self, lost: WorkerClient, context: Context, *, irreplaceable: bool) -> bool:
        """Whether the worker is there again. One that this coordinator started is simply started again."""
        roster = self.resolver.roster
        if lost.is_local:
            with suppress(DeviceError):
                return roster.local(lost.device).alive
            return False
        if roster.await_return(lost, RECONNECT_SECONDS, lambda: context.cancellation.cancelled):
            return True
        if irreplaceable:
            context.events.decision(lost.name, f"lost; waiting up to {REJOIN_SECONDS:.0f} s for it to return", True)
        return irreplaceable and roster.await_return(lost, REJOIN_SECONDS, lambda: context.cancellation.cancelled)

    def spares(self, lost: WorkerClient, shunned: Collection[WorkerClient], context: Context) -> list[WorkerClient]:
        """Who could take over. Waits a while if there is nobody."""
        roster, deadline = self.resolver.roster, None
        while True:
            spares = [worker for worker in self.resolver.everyone() if worker.alive and worker not in shunned]
            if spares or lost.alive:
                return spares
            if deadline is None:
                deadline = time.monotonic() + REJOIN_SECONDS
                context.events.decision("", f"no worker is left; waiting {REJOIN_SECONDS:.0f} s for one to join", True)
            if context.cancellation.cancelled:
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
        context: Context,
    ) -> Assignment:
        """Move the modules of `lost`. One that the user placed stays within its place if anybody there is left."""
        workload = request.workload
        if len(spares) == 1:
            return Assignment.of(Plan(dict.fromkeys(workload.modules, (spares[0].name,))), spares)
        with context.cancellation.holding(self._choosing):
            devices = self._survey(request, spares, context)
            spares = [worker for worker in spares if any(device.name == worker.name for device in devices)]
            if not spares:
                raise NoWorker(f"{lost.name} was lost, and none of the other workers answers")

            placement, present = {}, {worker.name for worker in spares}
            for module, seats in old.plan.placement.items():
                successor = self._history.successor(workload, module, seats, old.workers)
                marked = renamed(seats, (name if old.workers[name] in spares else _LOST for name in seats))
                placement[module] = successor if successor and present.issuperset(successor) else marked
            pins = {
                module: pin
                for module in workload.modules
                if (pin := self.resolver.seats(request.place, module, workload.stepping, spares))
            }
            methods = {module: method for module, method in request.methods.items() if not request.place.scheduled}
            left, wishes = workload.after(calls_done), search.Wishes(methods, self._history.kept(workload))
            plan = search.replan(left, devices, placement, _LOST, kernels_of(lost), pins, wishes)
            self._history.note_move(workload, old.plan.placement, old.workers, plan.placement)
            self._history.keep(workload, plan.placement)
        return Assignment.of(plan, spares)
