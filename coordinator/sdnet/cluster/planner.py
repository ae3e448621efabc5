"""Surveys the workers and has `sdnet.planning` choose among them, at a workload's start and after a loss."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import TTLCache

from sdnet.cluster.history import History
from sdnet.cluster.memory import TIGHT, with_forecasts
from sdnet.cluster.resolver import Candidates, NoWorker, PlaceResolver, names_of
from sdnet.cluster.survey import Survey, kernels_of
from sdnet.context import Context
from sdnet.planning import Place, Placement, Plan, search
from sdnet.planning.cost import cost_of
from sdnet.planning.device import DeviceProfile
from sdnet.planning.patches_advice import patches_advice
from sdnet.planning.place import Pins, can_satisfy, worker_combinations
from sdnet.planning.residuals import check_residuals
from sdnet.planning.splits import BY_BLOCKS, GUIDANCE, TOKENS, method_of, with_workers, workers_of
from sdnet.remote import WorkerClient, WorkerLost
from sdnet.runs import Workload, graph_of
from sdnet_proto.errors import Cancelled, DeviceError, error_from
from sdnet_proto.reports import LoadOptions

PLANS_KEPT = 256
# These are the most rounds of asking workers about a plan's memory, and planning again with their answers. Where the
# rough estimate wrongly says that a module fits, each of several equal workers is asked in turn before any are pooled.
MEMORY_ROUNDS = 16
PLAN_SECONDS = 30.0  # a plan is reused for this long, unless workers come or go
REJOIN_SECONDS = 60.0  # with no worker left, a picture waits this long for one
RECONNECT_SECONDS = 0.5  # a worker whose connection was only reset is back by then
_LOST = "\0lost"  # a restarted worker may already have the lost one's name


@dataclass(frozen=True)
class PlanRequest:
    """A workload, with what the user asked about where and how it runs."""

    workload: Workload
    place: Place = field(default_factory=Place)
    options: LoadOptions = field(default_factory=LoadOptions)
    may_move: bool = True  # whether a module may leave the place that the user gave it, when a worker is lost

    @property
    def key(self) -> tuple[object, ...]:
        """It is equal for requests that the same plan serves."""
        return self.workload, self.place.key, self.options.dtype, self.may_move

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
        used = workers_of(plan.placement)
        return cls(plan, {worker.name: worker for worker in workers if worker.name in used})


def _forced(request: PlanRequest, pins: Mapping[str, Candidates], free: Sequence[WorkerClient]) -> Plan | None:
    """The plan, if there is only one."""
    workload = request.workload
    placement = {}
    for module in workload.modules:
        candidates = pins.get(module, (tuple(free),))
        ways = worker_combinations(names_of(candidates), 3)
        if len({frozenset(way) for way in ways}) != 1 or (
            len(candidates) > 1 and not _are_halves(request, module, candidates)
        ):
            return None
        placement[module] = ways[0]
    why = {module: "as placed" if module in pins else "the only worker" for module in placement}
    return Plan(placement, tuple(f"{module} on {'+'.join(placement[module])}: {why[module]}" for module in placement))


def _are_halves(request: PlanRequest, module: str, candidates: Candidates) -> bool:
    """Whether a+b plainly means guidance halves, since both have room to spare."""
    workload = request.workload
    method = request.methods.get(module, "")
    if len(candidates) != 2 or module not in workload.stepping or method not in ("", GUIDANCE):
        return False
    if workload.in_patches:
        return False
    if method or module != workload.denoiser:
        return True
    costs = [cost_of(graph_of(run.blueprint), phase.stage) for phase, run in workload.runs_of(module)]
    need = max((cost.least_bytes(4) for cost in costs), default=0)
    with suppress(WorkerLost):
        budgets = [
            (worker.memory or worker.status().memory).budget_bytes for choices in candidates for worker in choices
        ]
        return workload.guided and need < TIGHT * min(budgets)
    return False


class PlanCache:
    """Recent plans, for the planner and for the scheduler. It is emptied whenever what they were based on changes."""

    def __init__(self) -> None:
        self.version = 0
        self._plans: TTLCache[Hashable, Any] = TTLCache(PLANS_KEPT, PLAN_SECONDS)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._plans.get(key)

    def put(self, key: Hashable, plan: Any, version: int) -> None:
        """`version` is the cache's when planning began. A plan that is outdated already is not kept."""
        with self._lock:
            if version == self.version:
                self._plans[key] = plan

    def clear(self) -> None:
        with self._lock:
            self.version += 1
            self._plans.clear()


class Planner:
    def __init__(self, resolver: PlaceResolver, survey: Survey) -> None:
        self.resolver = resolver
        self.cache = PlanCache()
        self._survey = survey
        self._history = History()
        self._choosing = threading.Lock()  # so that pictures which begin or fail together get the same shares
        resolver.roster.subscribe(self.cache.clear)

    def note_shares(self, workload: Workload, placement: Placement, left_out: Sequence[WorkerClient]) -> None:
        """A picture has divided its tokens anew. The workers that it `left_out` get none for a while."""
        self._history.keep(workload, placement)
        self._history.stop_tokens(left_out)
        self.cache.clear()

    def cache_key(self, request: PlanRequest) -> tuple[object, ...]:
        return *request.key, self.resolver.refusals.of(request.workload)

    def assign(self, request: PlanRequest, context: Context) -> Assignment:
        """A recent plan for the same request, or a new one.

        Workers are surveyed only if there is a choice, and asked about their memory only if it is tight.
        """
        key = ("assignment", *self.cache_key(request))
        assignment: Assignment | None = self.cache.get(key)
        if assignment is None or not all(worker.alive for worker in assignment.workers.values()):
            version = self.cache.version
            assignment = self._assign(request, context, measure=False)
            self.cache.put(key, assignment, version)
        return assignment

    def forecast(self, request: PlanRequest, context: Context) -> Plan:
        """The plan with its predicted time and memory, for which every worker in it is measured."""
        return self._assign(request, context, measure=True).plan

    def assign_everywhere(self, request: PlanRequest) -> list[Assignment]:
        """For the tiles of a single module: each worker that its place allows, with nothing measured."""
        [module] = request.workload.modules
        allowed = self.resolver.pins(request.place, [module]).get(module) or (self.resolver.everyone(),)
        workers = list(dict.fromkeys(worker for choices in allowed for worker in choices))
        workers = self.resolver.refusals.willing(workers, request.workload)
        if not workers:
            raise self.resolver.nobody()
        workers.sort(key=lambda worker: worker.device.is_cpu)  # for a picture of fewer tiles than there are workers
        return [Assignment.of(Plan({module: (worker.name,)}), workers) for worker in workers]

    def preferences(self, request: PlanRequest) -> search.SplitPreferences:
        return search.SplitPreferences(request.methods, self._history.kept(request.workload))

    def share_layers(
        self, request: PlanRequest, placement: Placement, workers: Sequence[WorkerClient], devices: list[DeviceProfile]
    ) -> Placement:
        """The same workers for each module, with the layers shared out by what each worker holds and says will fit."""
        pins = {module: tuple((name,) for name in names) for module, names in placement.items()}
        methods = {module: method_of(names) for module, names in placement.items() if method_of(names) in BY_BLOCKS}
        used = workers_of(placement)
        devices = [device for device in devices if device.name in used]
        with self._choosing:
            preferences = search.SplitPreferences(methods, self._history.kept(request.workload))
            plan = self._plan_to_fit(request, pins, workers, devices, preferences, measure=False)
            self._history.keep(request.workload, plan.placement)
        return plan.placement

    def _assign(self, request: PlanRequest, context: Context, *, measure: bool) -> Assignment:
        workload = request.workload
        assignment = self._choose(request, context, measure)
        check_residuals(workload, assignment.plan.placement)
        method = request.methods.get(workload.denoiser, "")
        if method and workload.calls and method_of(assignment.plan.placement[workload.denoiser]) != method:
            has_stale_steps = any(phase.patches > 1 for phase in workload.phases)
            outcome = "changes the picture and saves no time" if has_stale_steps else "has no effect"
            text = f"--split {method} {outcome}, since it needs two workers that can take part"
            context.events.decision("", text, True)
        return assignment

    def _choose(self, request: PlanRequest, context: Context, measure: bool) -> Assignment:
        workload = request.workload
        willing = self.resolver.refusals.willing
        pins = self.resolver.pins(request.place, workload.modules)
        for module, candidates in pins.items():
            narrowed = tuple(tuple(willing(choices, workload)) for choices in candidates)
            if can_satisfy(names_of(narrowed)):
                pins[module] = narrowed
        free = willing(self.resolver.everyone(), workload) if len(pins) < len(workload.modules) else []
        workers = list(
            dict.fromkeys(
                [*(worker for candidates in pins.values() for choices in candidates for worker in choices), *free]
            )
        )
        if not workers:
            raise self.resolver.nobody()
        if not measure and (plan := _forced(request, pins, workers)):
            return Assignment.of(plan, workers)
        with context.cancellation.holding(self._choosing):
            assignment = self._search(request, pins, workers, context, measure)
            if not measure:
                self._history.keep(workload, assignment.plan.placement)
        return assignment

    def survey(self, request: PlanRequest, workers: Sequence[WorkerClient], context: Context) -> list[DeviceProfile]:
        devices = self._survey.describe(workers, request.workload, request.options.dtype, context)
        if TOKENS in request.methods.values():
            return devices
        resting = {worker.name for worker in workers if not self._history.takes_tokens(worker)}
        return [replace(device, exchanges=False) if device.name in resting else device for device in devices]

    def _search(
        self,
        request: PlanRequest,
        pins: Mapping[str, Candidates],
        workers: Sequence[WorkerClient],
        context: Context,
        measure: bool,
    ) -> Assignment:
        devices = self.survey(request, workers, context)
        answered = [worker for worker in workers if any(device.name == worker.name for device in devices)]
        answering = {
            module: names_of(tuple(tuple(worker for worker in choices if worker in answered) for choices in candidates))
            for module, candidates in pins.items()
        }
        if not answered or not all(map(can_satisfy, answering.values())):
            silent = ", ".join(worker.name for worker in workers if worker not in answered)
            raise NoWorker(f"{silent} could not be measured", usage="`sdnet workers` shows who is within reach")

        plan = self._plan_to_fit(request, answering, answered, devices, self.preferences(request), measure=measure)
        if measure:
            plan = replace(
                plan, reasons=(*plan.reasons, *patches_advice(request.workload, devices, answering, plan.placement))
            )
        return Assignment.of(plan, answered)

    def _plan_to_fit(
        self,
        request: PlanRequest,
        pins: Pins,
        workers: Sequence[WorkerClient],
        devices: list[DeviceProfile],
        preferences: search.SplitPreferences,
        *,
        measure: bool,
    ) -> Plan:
        """Plan, ask the chosen workers what memory that would take, and plan again with their answers."""
        workload = request.workload
        plan = search.plan(workload, devices, pins, preferences)
        for rounds_left in reversed(range(MEMORY_ROUNDS)):
            informed = with_forecasts(devices, workers, workload, plan, request.options, always=measure)
            if informed == devices:
                break
            devices = informed
            plan = search.plan(workload, devices, pins, preferences, settled=None if rounds_left else plan.placement)
        return plan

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
        roster = self.resolver.roster
        deadline = None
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
                raise error_from(NoWorker, self.resolver.nobody().problem, f"{lost.name} was lost, and ")
            roster.wait_for(lambda worker: worker not in shunned, 0.2)

    def reassign(
        self,
        request: PlanRequest,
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
            devices = self.survey(request, spares, context)
            spares = [worker for worker in spares if any(device.name == worker.name for device in devices)]
            if not spares:
                raise NoWorker(f"{lost.name} was lost, and none of the other workers answers")

            placement = {}
            present = {worker.name for worker in spares}
            for module, names in old.plan.placement.items():
                successor = self._history.successor(workload, module, names, old.workers)
                marked = with_workers(names, (name if old.workers[name] in spares else _LOST for name in names))
                placement[module] = successor if successor and present.issuperset(successor) else marked
            pins = {
                module: pin
                for module in workload.modules
                if (pin := self.resolver.pin_among(request.place, module, workload.stepping, spares))
            }
            left = workload.after(calls_done)
            preferences = self.preferences(request)
            plan = search.replan(left, devices, placement, _LOST, kernels_of(lost), pins, preferences)
            self._history.note_move(workload, old.plan.placement, old.workers, plan.placement)
            self._history.keep(workload, plan.placement)
        return Assignment.of(plan, spares)
