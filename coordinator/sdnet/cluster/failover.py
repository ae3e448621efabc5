"""The workers of one session, and how one that is lost is replaced."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sdnet.cluster.loading import PlacedGraph, PlacedGraphs, Preloader
from sdnet.cluster.planner import Assignment, Planner, PlanRequest
from sdnet.cluster.resolver import NoWorker
from sdnet.context import Context
from sdnet.planning import Placement, Plan
from sdnet.planning.parts import PhasePart, blueprints_to_try, parts_of
from sdnet.planning.splits import ModuleSplit, WorkerNames, parts_in_words
from sdnet.remote import CacheFull, LacksKept, LinkBroke, StartAgain, WorkerBusy, WorkerClient, WorkerLost
from sdnet.runs import Blueprint, PhaseKind
from sdnet_proto.errors import Cancelled, DeviceError, DoesNotFit, Flag, SdnetError

T = TypeVar("T")

MOVES_PER_CALL = 6  # more losses than this with no advance mean that the call itself brings workers down
BUSY_SECONDS = 300.0
# Of one step by tokens. A worker may need a few starts to find its type, but a link that keeps breaking will not mend.
MOST_STARTS, MOST_BREAKS = 64, 3


@dataclass
class FailoverLog:
    """What the sessions of one workload count together, and whom they tell of a move."""

    calls: int = 0  # of the denoiser
    on_move: Callable[[dict[str, Any], bool], None] = lambda move, repeated: None


class Failover:
    """One thread uses it at a time, apart from `cancel` and `notice_losses`. The lock guards what those two read.

    It is the only place where work is tried again after a worker was lost or refused it.
    """

    def __init__(
        self,
        request: PlanRequest,
        assignment: Assignment,
        planner: Planner,
        graphs: PlacedGraphs,
        context: Context,
        log: FailoverLog,
        on_plan: Callable[[Plan], None],
    ) -> None:
        self.request = request
        self.log = log
        self._on_plan = on_plan
        self.context = context
        self._planner = planner
        self._graphs = graphs
        self._left: list[str] = []  # the worker that each move left
        self._attempt = context  # each attempt gets a child, so that it can be stopped alone
        self._engaged: Sequence[WorkerClient] = ()
        self._preloader: Preloader | None = None
        self._shunned: set[WorkerClient] = set()
        self._stranded: dict[str, NoWorker] = {}  # modules that may not move, with the error for whoever needs them
        self._stage = PhaseKind.TEXT
        self._lock = threading.Lock()
        self._adopt(assignment)

    @property
    def placement(self) -> Placement:
        return self.assignment.plan.placement

    def _adopt(self, assignment: Assignment) -> None:
        self.assignment: Assignment = assignment
        ahead = [
            (phase, part)
            for phase, part in parts_of(self.request.workload, [self.placement])
            if phase.stage >= self._stage
        ]
        graphs = list(dict.fromkeys(self.graph(part, blueprints_to_try(part)[0], phase.stage) for phase, part in ahead))
        with self._lock:
            if self._preloader:
                self._preloader.stop()
            if not self.context.cancellation.cancelled:
                self._preloader = Preloader(graphs, self.context.child())

    def graph(self, part: PhasePart, blueprint: Blueprint, stage: PhaseKind) -> PlacedGraph:
        worker = self.assignment.workers[part.worker]
        request = self.request
        return self._graphs.get(worker, blueprint, stage, request.options, request.workload.label, part.piece)

    def ready(self, graphs: Sequence[PlacedGraph], context: Context) -> None:
        """Load these graphs for the attempt that is under way."""
        self._engage([graph.worker for graph in graphs])
        if self._preloader:
            self._preloader.running(graphs)
        for graph in graphs:
            graph.load(context)

    def _engage(self, workers: Sequence[WorkerClient]) -> None:
        with self._lock:
            self._engaged = workers

    def attempt(self, stage: PhaseKind, modules: Sequence[str], action: Callable[[Context], T]) -> T:
        """Call `action`, again and again while that loses a worker. It reads `placement` afresh each time."""
        self._stage = stage
        traffic = self.context.traffic
        advances = traffic.advances
        moves = len(self._left)  # as of the latest advance
        busy_since: float | None = None
        starts: list[StartAgain] = []
        lacks = 0
        while True:
            if traffic.advances > advances:
                advances = traffic.advances
                moves = len(self._left)
            self._replace_lost(modules)
            if len(self._left) - moves > MOVES_PER_CALL:
                names = ", ".join(dict.fromkeys(self._left[moves:]))
                raise SdnetError(
                    f"{names} failed again and again while running {modules[0]}", usage="try `sdnet doctor` there"
                )
            with self._lock:
                if self.context.cancellation.cancelled:
                    raise Cancelled
                self._attempt = context = self.context.child()
            try:
                return action(context)
            except BaseException as error:
                if self.context.cancellation.cancelled and isinstance(error, SdnetError):
                    raise Cancelled from None
                if isinstance(error, WorkerBusy):
                    busy_since = self._wait_for_room(error, busy_since)
                elif isinstance(error, LacksKept) and lacks < MOVES_PER_CALL:
                    lacks += 1  # the action has forgotten its kept tensors, and now does without them
                elif isinstance(error, StartAgain):
                    if all(worker.alive for worker in self._engaged):
                        starts.append(error)
                    self._start_again(modules[0], starts)
                elif isinstance(error, CacheFull | DeviceError | DoesNotFit):
                    self._move_from_refusing(error, modules)
                elif not isinstance(error, WorkerLost | Cancelled) or all(w.alive for w in self._engaged):
                    raise
            finally:
                self._engage(())

    def is_asked_for(self, module: str) -> bool:
        """Whether the user, and not the planner, chose to divide it."""
        place = self.request.place
        return len(place.of(module)) > 1 or bool(place.method(module, module))

    def _start_again(self, module: str, errors: Sequence[StartAgain]) -> None:
        if len(errors) < MOST_STARTS and sum(isinstance(error, LinkBroke) for error in errors) < MOST_BREAKS:
            return
        split = self.placement[module]
        if not isinstance(split, ModuleSplit) or (self.is_asked_for(module) and not self.request.may_move):
            raise SdnetError(f"{errors[-1]}, again and again", usage="leave out --no-failover, or use --split layers")
        largest = split[split.shares.index(max(split.shares))]
        self.reshare(module, (largest,), f"{errors[-1]}, again and again")

    def reshare(self, module: str, names: WorkerNames, why: str) -> None:
        """Divide a module's tokens anew among its workers, or leave them all to one."""
        old = self.assignment
        parts = ", ".join(f"{name} has {part}" for name, part in parts_in_words(names).items())
        outcome = parts or f"{names[0]} runs {module} alone"
        self.context.events.decision("", f"{why}, so now {outcome}", len(names) == 1)
        plan = replace(old.plan, placement={**self.placement, module: names}, reasons=())
        left_out = [old.workers[name] for name in self.placement[module] if name not in names]
        self._planner.note_shares(self.request.workload, plan.placement, left_out)
        self._adopt(replace(old, plan=plan))
        self._on_plan(plan)

    def _wait_for_room(self, error: WorkerBusy, since: float | None) -> float:
        if since is None:
            since = time.monotonic()
            self.context.events.decision("", f"{error}; waiting for a turn", True)
        if time.monotonic() - since > BUSY_SECONDS:
            raise error
        # The wait is random, so that two pictures which gave way to each other do not meet again.
        self.context.cancellation.wait(random.uniform(0.1, 0.4))
        return since

    def _move_from_refusing(self, error: SdnetError, modules: Sequence[str]) -> None:
        """Move these modules off the worker that refused them. One that the user placed must stay within its place."""
        if (worker := self.assignment.workers.get(error.worker)) is None:
            raise error
        resolver = self._planner.resolver
        workload = self.request.workload
        place = self.request.place
        resolver.refusals.note(worker, workload, error)
        self._shunned |= resolver.refusals.of(workload)
        others = [each for each in resolver.workers() if each not in self._shunned]
        for module in modules:
            is_placed_there = place.of(module) and worker.name in self.placement[module]
            if is_placed_there and not resolver.pin_among(place, module, workload.stepping, others):
                raise error
        spares = self._planner.spares(worker, self._shunned, self.context)
        if not spares:
            raise error
        self._move(worker, spares, str(error), only=modules)

    def _replace_lost(self, needed: Sequence[str]) -> None:
        """The lost workers of later modules are replaced too, so that their spares load while this one computes."""
        later = [
            run.module for phase in self.request.workload.phases if phase.stage >= self._stage for run in phase.runs
        ]
        modules = (*needed, *later)
        while lost := self._first_lost(modules):
            self._move(lost, self._spares_for(lost, modules), f"{lost.name} was lost")
        for module in needed:
            if module in self._stranded:
                raise self._stranded[module]

    def _first_lost(self, modules: Sequence[str]) -> WorkerClient | None:
        workers = (self.assignment.workers[name] for module in modules for name in self.placement[module])
        return next((worker for worker in workers if not worker.alive), None)

    def _spares_for(self, lost: WorkerClient, needed: Sequence[str]) -> list[WorkerClient]:
        place = self.request.place
        held = []
        if not self.request.may_move:
            held = [module for module, names in self.placement.items() if lost.name in names and place.of(module)]
        if not self._planner.recover(lost, self.context, irreplaceable=any(module in needed for module in held)):
            for module in held:
                self._stranded[module] = NoWorker(
                    f"the worker {lost.name} was lost, and ",
                    Flag("no_failover"),
                    f" forbids moving {module} from {'+'.join(place.of(module))}",
                )
                if module in needed:
                    raise self._stranded[module]
            self.context.events.decision(lost.name, "lost; looking for another worker", True)
        return self._planner.spares(lost, self._shunned, self.context)

    def _move(self, source: WorkerClient, spares: list[WorkerClient], why: str, only: Sequence[str] = ()) -> None:
        start = time.perf_counter()
        old = self.assignment
        place = self.request.place
        new = self._planner.reassign(self.request, old, source, spares, self.log.calls, self.context)
        if only:  # a worker that refuses one module keeps the others that the user gave it
            kept = {
                module: names
                for module, names in old.plan.placement.items()
                if place.of(module) and not (module in only and source.name in names)
            }
            plan = replace(new.plan, placement={**new.plan.placement, **kept})
            new = Assignment.of(plan, [*old.workers.values(), *new.workers.values()])
        moved = {
            module: list(names)
            for module, names in new.plan.placement.items()
            if [new.workers[name] for name in names] != [old.workers[name] for name in old.plan.placement[module]]
        }
        for module in moved:
            self.context.events.decision("", f"{why}: {self._move_in_words(module, new)}", True)
        self._left.append(source.name)
        move = {"worker": source.name, "reason": why, "unet_calls": self.log.calls, "moved": moved}
        self.log.on_move(move, self._left[-2:] == [source.name] * 2)
        if self.context.trace:
            self.context.trace.add("coordinator", "failover", why, start, time.perf_counter(), moved=moved)
        self._adopt(new)
        self._on_plan(new.plan)

    def _move_in_words(self, module: str, new: Assignment) -> str:
        names = new.plan.placement[module]
        text = f"{module} moves to {'+'.join(names)}"
        if isinstance(names, ModuleSplit):
            text += f" by {names.method}"
        place = self.request.place
        workers = [new.workers[name] for name in names]
        if place.of(module) and not self._planner.resolver.pin_among(
            place, module, self.request.workload.stepping, workers
        ):
            text += f", though --place put it on {'+'.join(place.of(module))} (--no-failover forbids this)"
        return text

    def notice_losses(self) -> None:
        """Stop waiting for one worker's share of a step when another's can no longer come."""
        with self._lock:
            attempt, engaged = self._attempt, self._engaged
        if not all(worker.alive for worker in engaged):
            attempt.cancellation.cancel()

    def cancel(self) -> None:
        self.context.cancellation.cancel()


class NoFailover(Failover):
    """For work that is done ahead of need. It moves no module, and its first error ends it."""

    def attempt(self, stage: PhaseKind, modules: Sequence[str], action: Callable[[Context], T]) -> T:
        return action(self.context)
