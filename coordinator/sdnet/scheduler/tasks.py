"""What the scheduler is given to run, and each attempt at running one task."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from sdnet.cluster import Assignment, Cluster, ClusterReport, FailoverLog, Plan, PlanRequest, Session
from sdnet.context import Context
from sdnet.planning import Placement
from sdnet.planning.splits import workers_of
from sdnet.runs import PhaseKind
from sdnet.scheduler.replicas import Replica
from sdnet_proto.errors import Cancelled


@dataclass(eq=False)
class TaskGroup:
    """Tasks that run the same workload, such as the pictures of a batch or the tiles of a picture.

    `run` does one task, on the attempt's session. It calls `Attempt.claim` before it hands anything over.
    """

    request: PlanRequest
    indices: Sequence[int]
    run: Callable[[Attempt], None]
    report: ClusterReport
    # Replicas that were planned for this group alone. Without them, its tasks wait their turn on the shared ones.
    replicas: Sequence[Replica] | None = None
    model: object = None  # a worker that ran it last counts as warm
    is_uniform: bool = True  # the tasks take equally long and do nothing else, so one may be timed or run twice
    one_at_a_time: bool = False  # each task spreads tiles of its own over the workers
    are_tiles: bool = False

    def __post_init__(self) -> None:
        self.waiting = deque(self.indices)
        self.log = FailoverLog(on_move=self.report.add_failover)


@dataclass(eq=False)
class QueueEntry:
    """The groups of one job, which start in their order. The first error cancels the rest.

    `finished` is set when every task is done, or after an error when every attempt has stopped.
    """

    groups: Sequence[TaskGroup]
    context: Context
    job_id: int | None = None
    alone: bool = False  # no other job runs beside it
    hold: Callable[[], bool] | None = None  # while it gives True, the job does not start
    finished: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.context = self.context.child()
        self.tasks_left = sum(len(group.indices) for group in self.groups)
        self.attempts: list[Attempt] = []  # under way
        self.latest: dict[Replica, Attempt] = {}  # on each of its reserved replicas, until the entry is finished
        self.winners: dict[int, int] = {}  # by task, the id of the attempt whose result stands
        self.repeated: set[int] = set()  # the tasks that were given a second attempt
        self.error: BaseException | None = None
        self.started = False
        self.times_overtaken = 0  # by later jobs whose model was warm
        self.placement: Placement = {}  # where its latest picture ran
        self._groups_left = deque(self.groups)

    @property
    def is_reserved(self) -> bool:
        return self.groups[0].replicas is not None

    @property
    def is_held(self) -> bool:
        return not self.started and self.hold is not None and self.hold()

    def next_group(self) -> TaskGroup | None:
        """The group whose task may start next, if one may."""
        while self._groups_left and not self._groups_left[0].waiting:
            self._groups_left.popleft()
        if not self._groups_left or self.context.cancellation.cancelled:
            return None
        group = self._groups_left[0]
        return None if group.one_at_a_time and self.attempts else group


class Attempt:
    """One task on one replica. A task gets a second attempt when a faster replica could overtake the first."""

    def __init__(
        self,
        entry: QueueEntry,
        group: TaskGroup,
        index: int,
        replica: Replica,
        placement: Placement,
        seconds: float,
        cluster: Cluster,
        on_change: Callable[[Attempt, Placement], None],
    ) -> None:
        """`on_change` is called after a failover and before the last step, with the placement that it had before."""
        self.entry = entry
        self.group = group
        self.index = index
        self.replica = replica
        self.placement = placement  # a failover changes it
        self.context = entry.context.child()
        self.alternatives: Sequence[Replica] = ()  # the replicas that it was chosen from
        self.holding = True  # until its last step, when the next task may start on the same workers
        self.step_seconds: float | None = None  # of its latest step
        self.started = time.monotonic()
        self._heard = self.started
        self._seconds_left = seconds
        self._cluster = cluster
        self._on_change = on_change
        self._session: Session | None = None
        self._has_moved = False

    @property
    def session(self) -> Session:
        """It is opened on first use, since a task that only hands out tiles needs none."""
        if self._session is None:
            assignment = Assignment(Plan(self.placement), self.replica.workers)
            log = self.group.log if self.entry.is_reserved else FailoverLog(on_move=self.group.report.add_failover)
            self._session = self._cluster.open_session(self.group.request, assignment, self.context, log, self._moved)
        return self._session

    @property
    def workers(self) -> set[str]:
        return set(workers_of(self.placement))

    @property
    def uses_workers(self) -> bool:
        """A cut-out or a plain resizing waits its turn like any task, but the coordinator does it alone."""
        return bool(self.replica.workload.phases)

    @property
    def stepping(self) -> set[str]:
        """The workers that it samples on."""
        return self.replica.workload.stepping_workers(self.placement)

    @property
    def placement_ahead(self) -> Placement:
        """Its placement without the modules that only encode the prompts, once it is past those."""
        if self.step_seconds is None:
            return self.placement
        phases = (phase for phase in self.replica.workload.phases if phase.stage != PhaseKind.TEXT)
        return {run.module: self.placement[run.module] for phase in phases for run in phase.runs}

    @property
    def busy_seconds(self) -> float:
        """Its time so far, without uploading and loading."""
        return time.monotonic() - self.started - (self._session.loading_seconds if self._session else 0)

    @property
    def has_won(self) -> bool:
        return self.entry.winners.get(self.index) == id(self)

    def claim(self) -> None:
        """Make this attempt's result the one that stands, and stop its rival. It raises if the rival was first."""
        if self.entry.winners.setdefault(self.index, id(self)) != id(self):
            raise Cancelled
        for rival in self.rivals():
            rival.context.cancellation.cancel()

    def rivals(self) -> list[Attempt]:
        return [other for other in list(self.entry.attempts) if other.index == self.index and other is not self]

    def note_step(self, seconds: float, done: int, total: int) -> None:
        self.step_seconds = seconds
        self._heard = time.monotonic()
        if done > 1:  # the first step may have been slowed by a load
            self._seconds_left = seconds * (total - done + self.replica.decode_share * total)
        if self.holding and done >= total - 1 and not self.entry.is_reserved:
            self.holding = False
            self._on_change(self, self.placement)

    def seconds_left(self, now: float) -> float:
        """The longer it has been silent beyond expectation, the longer it is expected to stay so."""
        return abs(self._seconds_left - (now - self._heard))

    def close(self) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        session.close()
        if self.has_won:
            self.group.report.add(session, self.replica, by_tiles=self.group.are_tiles)
        if self.entry.is_reserved and self._has_moved:  # the group's next task goes on from where a failover has led
            self.replica.placement = session.placement
            self.replica.workers = session.assignment.workers

    def _moved(self, plan: Plan) -> None:
        before = self.placement
        self.placement = plan.placement
        self._has_moved = True
        self._on_change(self, before)
        if not self.group.are_tiles:  # a tile's failover must not pass for the plan of the whole picture
            self.context.events.planned(plan)
