"""The workers within reach, and the graphs that are warm on them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self
from weakref import WeakSet

from sdnet.cluster.batch import Batch
from sdnet.cluster.failover import Failover, Tally
from sdnet.cluster.planner import Assignment, Planner, Request
from sdnet.cluster.resolver import PlaceResolver
from sdnet.cluster.session import Session
from sdnet.cluster.warm import WarmGraphs
from sdnet.context import Context
from sdnet.planning import Place, Placement, Plan, parse_place
from sdnet.planning.batches import in_flight
from sdnet.planning.splits import TILES, Split
from sdnet.remote import Roster, WorkerClient, WorkerLost
from sdnet.runs import Workload
from sdnet_proto.reports import LoadOptions


def _request(workload: Workload, place: Place | str | None, options: LoadOptions | None) -> Request:
    return Request(workload, place if isinstance(place, Place) else parse_place(place), options or LoadOptions())


class Cluster:
    """Thread-safe: several sessions may run at once. `threads` and the memory limits apply to local workers."""

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
    ) -> None:
        self.roster = Roster(addresses, discover=discover, threads=threads, max_memory=max_memory, max_alloc=max_alloc)
        self.resolver = PlaceResolver(self.roster)
        self._warm = WarmGraphs()
        self._planner = Planner(self.resolver, self._warm)
        self._failovers: WeakSet[Failover] = WeakSet()
        self._met: WeakSet[WorkerClient] = WeakSet()
        self._lock = threading.Lock()
        self.roster.subscribe(self._notice_losses)

    def plan(
        self,
        workload: Workload,
        place: Place | str | None = None,
        options: LoadOptions | None = None,
        context: Context | None = None,
    ) -> Plan:
        """The placement with its predicted time and memory. Measures the workers that it needs to."""
        return self._planner.assign(_request(workload, place, options), context or Context(), measure=True).plan

    def begin(
        self,
        workload: Workload,
        place: Place | str | None = None,
        options: LoadOptions | None = None,
        context: Context | None = None,
        *,
        failover: bool = True,
    ) -> Batch:
        """Plan, and start loading in the background. `failover=False` forbids moving a module that `place` pins."""
        context, request = context or Context(), _request(workload, place, options)
        assignment = self._planner.recall(request, context)
        return self._batch(request, assignment, in_flight(workload, assignment.plan.placement), context, failover)

    def begin_everywhere(
        self,
        workload: Workload,
        place: Place,
        options: LoadOptions,
        context: Context,
        *,
        failover: bool = True,
    ) -> Batch:
        """For a single module's tiles: a session on each worker that its place allows, with nothing measured."""
        [module], resolver = workload.modules, self.resolver
        seats = resolver.pins(place, [module]).get(module) or (tuple(resolver.everyone()),)
        workers = resolver.refusals.willing(list(dict.fromkeys(itertools.chain(*seats))), workload)
        if not workers:
            raise resolver.nobody()
        workers.sort(key=lambda worker: worker.device.is_cpu)  # for a picture of fewer tiles than there are workers
        names = [worker.name for worker in workers]
        assignment = Assignment.of(Plan({module: Split(names, TILES) if names[1:] else (names[0],)}), workers)
        placements = [{module: (name,)} for name in names[: workload.calls]]
        return self._batch(Request(workload, place, options), assignment, placements, context, failover)

    def _batch(
        self,
        request: Request,
        assignment: Assignment,
        placements: Sequence[Placement],
        context: Context,
        failover: bool,
    ) -> Batch:
        tally, failovers = Tally(context.traffic), []
        for placement in placements:
            own = replace(assignment, plan=replace(assignment.plan, placement=placement))
            context = context.child()
            failovers.append(Failover(request, own, self._planner, self._warm, context, tally, failover))
        with self._lock:
            self._failovers.update(failovers)
            new = [worker for worker in assignment.workers.values() if worker not in self._met]
            self._met.update(new)
        for worker in new:
            if not worker.is_local:
                with suppress(WorkerLost):
                    worker.reset_peak()  # so that the report does not show an earlier command's
        context.events.planned(assignment.plan)
        return Batch(assignment.plan, [Session(each, self._planner.timings) for each in failovers], tally)

    def _live_failovers(self) -> list[Failover]:
        with self._lock:
            return list(self._failovers)

    def _notice_losses(self) -> None:
        for each in self._live_failovers():
            each.notice_losses()

    def close(self) -> None:
        for each in self._live_failovers():
            each.cancel()
        self.roster.close()
        self._planner.timings.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
