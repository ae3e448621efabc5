"""The workers of one session, and how one that is lost is replaced."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sdnet.cluster.planner import Assignment, Planner, Request
from sdnet.cluster.preload import Preloader
from sdnet.cluster.resolver import NoWorker
from sdnet.cluster.warm import WarmGraph, WarmGraphs
from sdnet.context import Context, Traffic
from sdnet.planning import Placement
from sdnet.planning.cuts import Part, parts_of, tries_of
from sdnet.planning.splits import Seats, Split, parts_in_words
from sdnet.remote import CacheFull, LinkBroke, StartAgain, WorkerBusy, WorkerClient, WorkerLost
from sdnet.runs import Blueprint, Stage
from sdnet_proto.errors import Cancelled, DeviceError, DoesNotFit, SdnetError

T = TypeVar("T")

MOVES_PER_CALL = 6  # more losses than this with no advance mean that the call itself brings workers down
BUSY_SECONDS = 300.0
# Of one step by tokens. A worker may need a few starts to find its type, but a link that keeps breaking will not mend.
MOST_STARTS, MOST_BREAKS = 64, 3


@dataclass
class Tally:
    """What the sessions of a batch count together."""

    traffic: Traffic
    failovers: list[dict[str, Any]] = field(default_factory=list)
    calls: int = 0  # of the denoiser


class Failover:
    """Used by one thread at a time, apart from `cancel` and `notice_losses`. The lock guards what those two read."""

    def __init__(
        self,
        request: Request,
        assignment: Assignment,
        planner: Planner,
        warm: WarmGraphs,
        context: Context,
        tally: Tally,
        may_unpin: bool,
    ) -> None:
        self.request, self._planner, self._warm, self._may_unpin = request, planner, warm, may_unpin
        self.tally = tally
        self._left: list[str] = []  # the worker of each move
        self._whole = context  # each attempt has its own token besides
        self._attempt = self._whole
        self._engaged: Sequence[WorkerClient] = ()
        self._preloader: Preloader | None = None
        self._shunned: set[WorkerClient] = set()
        self._stranded: dict[str, str] = {}  # modules that may not move, with the error for whoever needs them
        self._stage = Stage.TEXT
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
        graphs = list(dict.fromkeys(self.graph(part, tries_of(part)[0], phase.stage) for phase, part in ahead))
        with self._lock:
            if self._preloader:
                self._preloader.stop()
            if not self._whole.cancellation.cancelled:
                self._preloader = Preloader(graphs, self._whole.child())

    def graph(self, part: Part, blueprint: Blueprint, stage: Stage) -> WarmGraph:
        worker, request = self.assignment.workers[part.worker], self.request
        return self._warm.get(worker, blueprint, stage, request.options, request.workload.label, part.piece)

    def ready(self, graphs: Sequence[WarmGraph], context: Context) -> None:
        """Have these loaded, for the attempt that is under way."""
        self._engage([graph.worker for graph in graphs])
        if self._preloader:
            self._preloader.running(graphs)
        for graph in graphs:
            graph.load(context)

    def _engage(self, workers: Sequence[WorkerClient]) -> None:
        with self._lock:
            self._engaged = workers

    def attempt(self, stage: Stage, modules: Sequence[str], action: Callable[[Context], T]) -> T:
        """Call `action`, again and again while that loses a worker. It reads `placement` afresh each time."""
        self._stage, moves, busy_since = stage, len(self._left), None
        advances, starts = self._whole.traffic.advances, list[StartAgain]()
        while True:
            if self._whole.traffic.advances > advances:
                advances, moves = self._whole.traffic.advances, len(self._left)
            self._replace_lost(modules)
            if len(self._left) - moves > MOVES_PER_CALL:
                names = ", ".join(dict.fromkeys(self._left[moves:]))
                raise SdnetError(f"{names} failed again and again while running {modules[0]}; try `sdnet doctor` there")
            with self._lock:
                if self._whole.cancellation.cancelled:
                    raise Cancelled
                self._attempt = context = self._whole.child()
            try:
                return action(context)
            except BaseException as error:
                if self._whole.cancellation.cancelled and isinstance(error, SdnetError):
                    raise Cancelled from None
                if isinstance(error, WorkerBusy):
                    busy_since = self._wait_for_room(error, busy_since)
                elif isinstance(error, StartAgain):
                    starts += [error] * all(worker.alive for worker in self._engaged)
                    self._start_again(modules[0], starts)
                elif isinstance(error, CacheFull | DeviceError | DoesNotFit):
                    self._move_from_refusing(error, modules)
                elif not isinstance(error, WorkerLost | Cancelled) or all(w.alive for w in self._engaged):
                    raise
            finally:
                self._engage(())

    def _pinned(self, module: str) -> tuple[str, ...]:
        return () if self.request.place.scheduled else self.request.place.of(module)

    def is_asked_for(self, module: str) -> bool:
        """Whether the user, and not the planner, chose to divide it."""
        place = self.request.place
        return not place.scheduled and (len(place.of(module)) > 1 or bool(place.method(module, module)))

    def _start_again(self, module: str, errors: Sequence[StartAgain]) -> None:
        if len(errors) < MOST_STARTS and sum(isinstance(error, LinkBroke) for error in errors) < MOST_BREAKS:
            return
        split = self.placement[module]
        if not isinstance(split, Split) or (self.is_asked_for(module) and not self._may_unpin):
            raise SdnetError(f"{errors[-1]}, again and again; leave out --no-failover, or use --split layers")
        largest = split[split.shares.index(max(split.shares))]
        self.reshare(module, (largest,), f"{errors[-1]}, again and again")

    def reshare(self, module: str, seats: Seats, why: str) -> None:
        """Divide a module's tokens anew among its workers, or leave them all to one."""
        old, events = self.assignment, self._whole.events
        parts = ", ".join(f"{name} has {part}" for name, part in parts_in_words(seats).items())
        events.decision("", f"{why}, so now {parts or f'{seats[0]} runs {module} alone'}", len(seats) == 1)
        plan = replace(old.plan, placement={**self.placement, module: seats}, reasons=())
        left_out = [old.workers[name] for name in self.placement[module] if name not in seats]
        self._planner.note_shares(self.request.workload, plan.placement, left_out)
        self._adopt(replace(old, plan=plan))
        events.planned(plan)

    def _wait_for_room(self, error: WorkerBusy, since: float | None) -> float:
        if since is None:
            since = time.monotonic()
            self._whole.events.decision("", f"{error}; waiting for a turn", True)
        if time.monotonic() - since > BUSY_SECONDS:
            raise error
        self._whole.cancellation.wait(
            random.uniform(0.1, 0.4)
        )  # two pictures that gave way to each other must not meet again
        return since

    def _move_from_refusing(self, error: SdnetError, modules: Sequence[str]) -> None:
        """Moves the modules that the planner gave the refusing worker. Those that the user pinned there raise."""
        if (worker := self.assignment.workers.get(error.worker)) is None:
            raise error
        refusals = self._planner.resolver.refusals
        refusals.note(worker, self.request.workload, error)
        if any(self._pinned(module) for module in modules if worker.name in self.placement[module]):
            raise error
        self._shunned |= refusals.of(self.request.workload)
        spares = self._planner.spares(worker, self._shunned, self._whole)
        if not spares:
            raise error
        self._move(worker, spares, str(error), only=modules)

    def _replace_lost(self, needed: Sequence[str]) -> None:
        """Also the workers of later modules, so that their spares load while this one computes."""
        later = [
            run.module for phase in self.request.workload.phases if phase.stage >= self._stage for run in phase.runs
        ]
        while lost := next(
            (
                worker
                for module in (*needed, *later)
                for name in self.placement[module]
                if not (worker := self.assignment.workers[name]).alive
            ),
            None,
        ):
            self._move(lost, self._spares_for(lost, (*needed, *later)), f"{lost.name} was lost")
        for module in needed:
            if module in self._stranded:
                raise NoWorker(self._stranded[module])

    def _spares_for(self, lost: WorkerClient, needed: Sequence[str]) -> list[WorkerClient]:
        place, events = self.request.place, self._whole.events
        held = [m for m, seats in self.placement.items() if lost.name in seats and place.of(m) and not self._may_unpin]
        if not self._planner.recover(lost, self._whole, irreplaceable=any(m in needed for m in held)):
            for module in held:
                self._stranded[module] = (
                    f"the worker {lost.name} was lost, and --no-failover forbids moving {module} from "
                    f"{'+'.join(place.of(module))}"
                )
                if module in needed:
                    raise NoWorker(self._stranded[module])
            events.decision(lost.name, "lost; looking for another worker", True)
        return self._planner.spares(lost, self._shunned, self._whole)

    def _move(self, source: WorkerClient, spares: list[WorkerClient], why: str, only: Sequence[str] = ()) -> None:
        start, old, whole = time.perf_counter(), self.assignment, self._whole
        new = self._planner.reassign(self.request, old, source, spares, self.tally.calls, whole)
        if only:  # a worker that refuses one module keeps those that the user gave it
            kept = {module: seats for module, seats in old.plan.placement.items() if self._pinned(module)}
            plan = replace(new.plan, placement={**new.plan.placement, **kept})
            new = Assignment.of(plan, [*old.workers.values(), *new.workers.values()])
        moved = {
            module: list(seats)
            for module, seats in new.plan.placement.items()
            if [new.workers[name] for name in seats] != [old.workers[name] for name in old.plan.placement[module]]
        }
        for module, names in moved.items():
            places, workers = self._pinned(module), [new.workers[name] for name in names]
            strays = places and not self._planner.resolver.seats(
                self.request.place, module, self.request.workload.stepping, workers
            )
            despite = f", though --place put it on {'+'.join(places)} (--no-failover forbids this)" if strays else ""
            seats = new.plan.placement[module]
            how = f" by {seats.method}" if isinstance(seats, Split) else ""
            whole.events.decision("", f"{why}: {module} moves to {'+'.join(names)}{how}{despite}", True)
        self._left.append(source.name)
        move = {"worker": source.name, "reason": why, "unet_calls": self.tally.calls, "moved": moved}
        if move not in self.tally.failovers[-1:] or self._left[-2:] == [source.name] * 2:  # another picture's too
            self.tally.failovers.append(move)
        if whole.trace:
            whole.trace.add("coordinator", "failover", why, start, time.perf_counter(), moved=moved)
        self._adopt(new)
        whole.events.planned(new.plan)

    def notice_losses(self) -> None:
        """Stop waiting for one worker's share of a step when another's can no longer come."""
        with self._lock:
            attempt, engaged = self._attempt, self._engaged
        if not all(worker.alive for worker in engaged):
            attempt.cancellation.cancel()

    def cancel(self) -> None:
        self._whole.cancellation.cancel()
