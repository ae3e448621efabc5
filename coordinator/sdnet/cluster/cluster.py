"""The workers within reach, their planner, and the graphs that they have been given."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self
from weakref import WeakSet

from sdnet.cluster.failover import Failover, FailoverLog, NoFailover
from sdnet.cluster.loading import PlacedGraphs
from sdnet.cluster.planner import Assignment, Planner, PlanRequest
from sdnet.cluster.resolver import PlaceResolver
from sdnet.cluster.session import Session
from sdnet.cluster.survey import Survey
from sdnet.context import Context
from sdnet.planning import Plan
from sdnet.remote import Roster, WorkerClient, WorkerLost


class Cluster:
    """Several sessions may run at once, from any threads. `threads` and the memory limits apply to local workers."""

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
        roster: Roster | None = None,
    ) -> None:
        self.roster = roster or Roster(
            addresses, discover=discover, threads=threads, max_memory=max_memory, max_alloc=max_alloc
        )
        self.resolver = PlaceResolver(self.roster)
        self._graphs = PlacedGraphs()
        self.survey = Survey(self._graphs)
        self.planner = Planner(self.resolver, self.survey)
        self._failovers: WeakSet[Failover] = WeakSet()
        self._met: WeakSet[WorkerClient] = WeakSet()
        self._lock = threading.Lock()
        self.roster.subscribe(self._notice_losses)

    def open_session(
        self,
        request: PlanRequest,
        assignment: Assignment | None = None,
        context: Context | None = None,
        log: FailoverLog | None = None,
        on_plan: Callable[[Plan], None] | None = None,
    ) -> Session:
        """Start loading the request's graphs in the background. With no `assignment`, the planner chooses one.

        `on_plan` hears of the new plan after each failover.
        """
        context = (context or Context()).child()
        assignment = assignment or self.planner.assign(request, context)
        with self._lock:
            new = [worker for worker in assignment.workers.values() if worker not in self._met]
            self._met.update(new)
        for worker in new:
            if not worker.is_local:
                with suppress(WorkerLost):
                    worker.reset_peak()  # so that the report does not show an earlier command's peak
        on_plan = on_plan or context.events.planned
        failover = Failover(request, assignment, self.planner, self._graphs, context, log or FailoverLog(), on_plan)
        return self._session_with(failover)

    def open_side_session(self, request: PlanRequest, assignment: Assignment, context: Context) -> Session:
        """A session for work that is done ahead of need, on workers that another session leaves idle."""
        on_plan = context.events.planned
        failover = NoFailover(request, assignment, self.planner, self._graphs, context.child(), FailoverLog(), on_plan)
        return self._session_with(failover)

    def _session_with(self, failover: Failover) -> Session:
        with self._lock:
            self._failovers.add(failover)
        return Session(failover, self.survey.timings)

    def _live_failovers(self) -> list[Failover]:
        with self._lock:
            return list(self._failovers)

    def _notice_losses(self) -> None:
        for failover in self._live_failovers():
            failover.notice_losses()

    def close(self) -> None:
        for failover in self._live_failovers():
            failover.cancel()
        self.roster.close()
        self.survey.timings.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
