"""The workers of one session, and how one that is lost is replaced."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sdnet.cluster.demand import itinerary, recipe_cost
from sdnet.cluster.directory import NoWorker
from sdnet.cluster.events import Events
from sdnet.cluster.graphs import Recipe, Stage, Step
from sdnet.cluster.layout import Placement
from sdnet.cluster.placer import Assignment, Placer, Request
from sdnet.cluster.preload import Preloader
from sdnet.cluster.survey import compete
from sdnet.cluster.trace import Trace
from sdnet.cluster.warm import Caller, WarmGraph, WarmGraphs
from sdnet.remote import CacheFull, CancelToken, Traffic, WorkerBusy, WorkerClient, WorkerLost
from sdnet_proto.errors import Cancelled, DeviceError, DoesNotFit, SdnetError

T = TypeVar("T")

MOVES_PER_CALL = 6  # more losses than this with no advance mean that the call itself brings workers down
BUSY_SECONDS = 300.0


class Crew:
    """Used by one thread at a time, apart from `cancel` and `notice_losses`."""

    def __init__(
        self, request: Request, placer: Placer, warm: WarmGraphs, events: Events, failover: bool, trace: Trace | None
    ) -> None:
        self.request, self._placer, self._warm, self._failover = request, placer, warm, failover
        self.traffic = Traffic()
        self.failovers: list[dict[str, Any]] = []
        self.used: dict[WarmGraph, None] = {}
        self.calls_done = 0
        self.addressed: WorkerClient | None = None  # by the latest call, so the one to blame for a refusal
        self._whole = Caller(events, CancelToken(), self.traffic, trace)  # cancelled with the session alone
        self._attempt = self._whole
        self._engaged: Sequence[WorkerClient] = ()
        self._preloader: Preloader | None = None
        self._shunned: set[WorkerClient] = set()
        self._stranded: dict[str, str] = {}  # modules that may not move, with the error for whoever needs them
        self._stage = Stage.TEXT
        self._fastest: dict[WarmGraph, float] = {}
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._adopt(placer.recall(request, events, self._whole.cancel))

    @property
    def placement(self) -> Placement:
        return self.assignment.plan.placement

    def _adopt(self, assignment: Assignment) -> None:
        self.assignment: Assignment = assignment
        stops = itinerary(self.request.workload, self.placement)
        graphs = [self.graph(name, recipe) for name, recipe in stops if recipe.stage >= self._stage]
        with self._lock:
            if self._preloader:
                self._preloader.stop()
            if not self._cancelled.is_set():
                self._preloader = Preloader(graphs, replace(self._whole, cancel=CancelToken()))

    def graph(self, worker: str, recipe: Recipe) -> WarmGraph:
        request = self.request
        return self._warm.get(self.assignment.workers[worker], recipe, request.options, request.workload.model.label)

    def ready(self, graphs: Sequence[WarmGraph], caller: Caller) -> None:
        """Have these loaded, for the attempt that is under way."""
        self._engaged = [graph.worker for graph in graphs]
        if self._preloader:
            self._preloader.running(graphs)
        for graph in graphs:
            self.addressed = graph.worker
            graph.load(caller)
            self.used[graph] = None

    def attempt(self, stage: Stage, modules: Sequence[str], action: Callable[[Caller], T]) -> T:
        """Call `action`, again and again while that loses a worker. It reads `placement` afresh each time."""
        self._stage, moves, busy_since = stage, len(self.failovers), None
        advances = self.traffic.advances
        while True:
            if self.traffic.advances > advances:
                advances, moves = self.traffic.advances, len(self.failovers)
            self._replace_lost(modules)
            if len(self.failovers) - moves > MOVES_PER_CALL:
                names = ", ".join(dict.fromkeys(move["worker"] for move in self.failovers[moves:]))
                raise SdnetError(f"{names} failed again and again while running {modules[0]}; try `sdnet doctor` there")
            with self._lock:
                if self._cancelled.is_set():
                    raise Cancelled
                self._attempt = caller = replace(self._whole, cancel=CancelToken())
            try:
                return action(caller)
            except BaseException as error:
                if self._cancelled.is_set() and isinstance(error, SdnetError):
                    raise Cancelled from None
                if isinstance(error, WorkerBusy):
                    busy_since = self._wait_for_room(error, busy_since)
                elif isinstance(error, CacheFull | DeviceError | DoesNotFit):
                    self._move_from_refusing(error, modules)
                elif not isinstance(error, WorkerLost | Cancelled) or all(w.alive for w in self._engaged):
                    raise
            finally:
                self._engaged = ()

    def _pinned(self, module: str) -> tuple[str, ...]:
        return () if self.request.place.scheduled else self.request.place.of(module)

    def _wait_for_room(self, error: WorkerBusy, since: float | None) -> float:
        if since is None:
            since = time.monotonic()
            self._whole.events.decision("", f"{error}; waiting for a turn", True)
        if time.monotonic() - since > BUSY_SECONDS:
            raise error
        self._cancelled.wait(0.25)
        return since

    def _move_from_refusing(self, error: SdnetError, modules: Sequence[str]) -> None:
        """The planner's choice can be wrong. The user's stands."""
        worker = self.addressed
        assert worker is not None
        refusals = self._placer.directory.refusals
        refusals.note(worker, self.request.workload, error)
        if any(self._pinned(module) for module in modules if worker.name in self.placement[module]):
            raise error
        self._shunned |= refusals.of(self.request.workload)
        spares = self._placer.spares(worker, self._shunned, self._whole.events, self._whole.cancel)
        if not spares:
            raise error
        self._move(worker, spares, str(error), only=modules)

    def _replace_lost(self, needed: Sequence[str]) -> None:
        """Also the workers of later modules, so that their spares load while this one computes."""
        later = ("vae",) if self._stage == Stage.DECODE else [m for m in self.placement if m != "clip"]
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
        held = [m for m, seats in self.placement.items() if lost.name in seats and place.of(m) and not self._failover]
        if not self._placer.recover(lost, events, self._whole.cancel, irreplaceable=any(m in needed for m in held)):
            for module in held:
                self._stranded[module] = (
                    f"the worker {lost.name} was lost, and --no-failover forbids moving {module} from "
                    f"{'+'.join(place.of(module))}"
                )
                if module in needed:
                    raise NoWorker(self._stranded[module])
            events.decision(lost.name, "lost; looking for another worker", True)
        return self._placer.spares(lost, self._shunned, self._whole.events, self._whole.cancel)

    def _move(self, source: WorkerClient, spares: list[WorkerClient], why: str, only: Sequence[str] = ()) -> None:
        start, old, whole = time.perf_counter(), self.assignment, self._whole
        new = self._placer.reassign(self.request, old, source, spares, self.calls_done, whole.events, whole.cancel)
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
            strays = places and not self._placer.directory.seats(self.request.place, module, workers)
            despite = f", though --place put it on {'+'.join(places)} (--no-failover forbids this)" if strays else ""
            whole.events.decision("", f"{why}: {module} moves to {'+'.join(names)}{despite}", True)
        self.failovers.append({"worker": source.name, "reason": why, "unet_calls": self.calls_done, "moved": moved})
        if whole.trace:
            whole.trace.add("coordinator", "failover", why, start, time.perf_counter(), moved=moved)
        self._adopt(new)
        whole.events.planned(new.plan)

    def notice_losses(self) -> None:
        """Stop waiting for one worker's share of a step when another's can no longer come."""
        with self._lock:
            attempt, engaged = self._attempt, self._engaged
        if not all(worker.alive for worker in engaged):
            attempt.cancel.cancel()

    def timed(self, graph: WarmGraph, seconds: float) -> None:
        """Keep the time of a run that waited for nothing and had its device to itself."""
        first, graph.has_run, graph.latest_seconds = not graph.has_run, True, seconds
        if isinstance(graph.recipe, Step) and (first or graph.recipe.late):
            return
        if not any(compete(graph.worker, other) for other in self._engaged):
            self._fastest[graph] = min(seconds, self._fastest.get(graph, seconds))

    def close(self) -> None:
        self.cancel()
        while self._fastest:
            graph, seconds = self._fastest.popitem()
            if graph.report and not graph.report.streamed_bytes:
                self._placer.timings.note(graph.worker, self.request.options.dtype, recipe_cost(graph.recipe), seconds)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
        self._whole.cancel.cancel()
        self._attempt.cancel.cancel()
        if self._preloader:
            self._preloader.stop()
