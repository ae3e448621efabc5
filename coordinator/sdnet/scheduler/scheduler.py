"""Starts each queued task on a replica, and follows it to its end."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from operator import attrgetter

from sdnet.cluster import Cluster, NoWorker
from sdnet.cluster.planner import REJOIN_SECONDS
from sdnet.context import Context
from sdnet.planning import Placement
from sdnet.planning.splits import in_flight, placement_of_picture
from sdnet.scheduler.losses import Losses
from sdnet.scheduler.pool import WorkerPool, WorkerView
from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.tasks import Attempt, QueueEntry, TaskGroup
from sdnet.scheduler.timetable import Estimate, Timetable
from sdnet_proto.errors import Cancelled, SdnetError

PATIENCE = 16  # times that a job lets later ones go first because their model is warm
TICK_SECONDS = 0.2
MOST_THREADS = 1024

_own_seconds: Estimate = attrgetter("seconds")


class Scheduler:
    """It may be used from any thread.

    `run` is for a group with replicas of its own: a call of `Pipeline.generate`, or the tiles of a picture. `add` is
    for the jobs of the server and the farm, which share the replicas that the pool forms from all workers.

    With `bulk`, every replica takes whatever is next until `drain` is called, and no picture is split for speed.
    """

    def __init__(self, cluster: Cluster, *, bulk: bool = False, ids: Iterator[int] | None = None) -> None:
        self.cluster = cluster
        self.bulk = bulk
        self.losses = Losses(ids or itertools.count(1))  # it stays empty in a bulk run, which nobody watches
        self._wake = threading.Event()
        self.pool = WorkerPool(cluster, self._wake.set, bulk=bulk)
        self._entries: list[QueueEntry] = []
        self._lock = threading.RLock()
        self._threads = ThreadPoolExecutor(MOST_THREADS, "sdnet-task")
        self._dispatcher: threading.Thread | None = None
        self._turns = itertools.count()
        self._more_coming = bulk
        self._has_started_any = False
        self._deserted_since: float | None = None
        self._closed = False

    def watch_workers(self) -> None:
        """Begin to measure and follow all workers, which shared replicas need."""
        self.pool.watch()
        self._start_dispatcher()

    def add(self, entry: QueueEntry) -> None:
        with self._lock:
            if self._closed:
                raise Cancelled("the scheduler is closed")
            self._entries.append(entry)
        entry.context.cancellation.attach(self._wake.set)
        self._start_dispatcher()

    def run(self, group: TaskGroup, context: Context, job_id: int | None = None) -> None:
        """Run a group on its own replicas, and wait for it."""
        assert group.replicas
        entry = QueueEntry([group], context, job_id)
        if job_id is None and (len(group.replicas) == 1 or len(group.indices) == 1 or group.one_at_a_time):
            self._run_here(entry, group, group.replicas[0])
            return
        self.add(entry)
        try:
            entry.finished.result()
        except BaseException:  # such as Ctrl-C, after which pictures that are being saved must get their time
            entry.context.cancellation.cancel()
            wait([entry.finished])
            raise

    def _run_here(self, entry: QueueEntry, group: TaskGroup, replica: Replica) -> None:
        """With nothing to choose, a task starts at once on the caller's thread."""
        for index in group.indices:
            attempt = Attempt(entry, group, index, replica, replica.placement, 0, self.cluster, self._note_change)
            try:
                entry.context.cancellation.check()
                group.run(attempt)
            finally:
                attempt.close()

    def tile_replicas(self, attempt: Attempt) -> Sequence[Replica]:
        """The replicas over which a picture may spread tiles of its own workload. In a bulk run it keeps to its own."""
        if attempt.group.replicas is not None:
            return attempt.group.replicas
        shared = [attempt.replica] if self.bulk else attempt.alternatives
        return [
            replace(replica, placement=placement, seconds=replica.seconds / replica.workload.pictures)
            for replica in shared
            for placement in in_flight(replica.workload, replica.placement)
        ]

    def is_alone(self, attempt: Attempt) -> bool:
        """Whether no other picture waits or is being drawn, so that this one may use every worker."""
        if attempt.entry not in self._entries:  # it runs on the caller's thread, where nothing counts the tasks
            return len(attempt.group.indices) == 1
        with self._lock:
            pictures = sum(entry.tasks_left for entry in self._entries if not entry.groups[0].are_tiles)
        return pictures == 1 and not self._more_coming

    def drain(self) -> None:
        """Say that a bulk run has no more jobs, so that slow workers take only what they would finish in time."""
        self._more_coming = False
        self._wake.set()

    def attempts(self, job_id: int | None = None) -> list[Attempt]:
        """What the workers are doing for one job, or else for all jobs.

        A worker that waits between two tiles still belongs to its job, so its latest tile is listed too.
        """
        with self._lock:
            entries = [entry for entry in self._entries if job_id in (None, entry.job_id)]
            return [each for entry in entries for each in dict.fromkeys([*entry.attempts, *entry.latest.values()])]

    def worker_views(self) -> list[WorkerView]:
        """It never waits for a worker. The memory figures are at most a few seconds old."""
        states = {state.worker.name: state for state in self.losses.states()} | self.pool.states
        attempts = self.attempts()
        return [state.view(attempts) for _, state in sorted(states.items())]

    def close(self) -> None:
        """Cancel every unfinished task, and wait for them to stop."""
        with self._lock:
            self._closed = True
            entries = list(self._entries)
        for entry in entries:
            entry.context.cancellation.cancel()
        self._wake.set()
        if self._dispatcher:
            self._dispatcher.join()
        self.pool.close()
        for entry in entries:
            self._finish_if_over(entry)
        self._threads.shutdown(wait=not threading.current_thread().name.startswith("sdnet-task"))

    def _start_dispatcher(self) -> None:
        with self._lock:
            if self._dispatcher is None:
                self._dispatcher = threading.Thread(target=self._dispatch_forever, name="sdnet-dispatch", daemon=True)
                self._dispatcher.start()
        self._wake.set()

    def _dispatch_forever(self) -> None:
        while True:
            self._wake.wait(TICK_SECONDS if self._entries else None)
            self._wake.clear()
            if self._closed:
                return
            try:
                self._dispatch()
            except Exception as error:  # this is a bug, and jobs had better fail with it than wait for ever
                self._fail(list(self._entries), error)

    def _dispatch(self) -> None:
        self.pool.refresh()
        with self._lock:
            entries = list(self._entries)
        for entry in entries:
            self._finish_if_over(entry)
        if not self.bulk:
            self.losses.update(self.pool.states, [attempt for entry in entries for attempt in list(entry.attempts)])
        now = time.monotonic()
        for entry in entries:
            if entry.is_reserved:
                self._dispatch_reserved(entry, now)
        self._dispatch_shared([entry for entry in entries if not entry.is_reserved], now)

    def _dispatch_reserved(self, entry: QueueEntry, now: float) -> None:
        [group] = entry.groups
        assert group.replicas
        running = list(entry.attempts)
        timetable = Timetable(running, now, reserved=True)
        if entry.next_group():
            self._start_tasks(entry, group, group.replicas, _own_seconds, timetable)
        for attempt in running:
            self._overtake(attempt, group.replicas, _own_seconds, timetable)

    def _dispatch_shared(self, entries: list[QueueEntry], now: float) -> None:
        running = [attempt for entry in entries for attempt in list(entry.attempts)]
        queue = [entry for entry in entries if entry.next_group() and not entry.is_held]
        if self._is_deserted(queue, now):
            return
        timetable = Timetable(running, now, reserved=False)
        is_lone = not running and sum(entry.tasks_left for entry in queue) == 1
        for entry in self._warm_first(_next_in_turn(queue, entries), timetable):
            if timetable.is_full(self.pool.states):
                return
            try:
                if not self._dispatch_job(entry, timetable, is_lone):
                    return
            except SdnetError as error:
                self._fail([entry], error)
        if self._more_coming or timetable.is_full(self.pool.states):
            return
        for attempt in sorted(running, key=lambda attempt: -attempt.seconds_left(now)):
            try:
                choices = self.pool.choices(attempt.group.request)
            except NoWorker:
                continue
            if choices:
                estimate = partial(self.pool.estimate, choices, attempt.group.model)
                self._overtake(attempt, choices.replicas, estimate, timetable)

    def _dispatch_job(self, entry: QueueEntry, timetable: Timetable, is_lone: bool) -> bool:
        """False if its replicas are being formed just now, so that later jobs must not jump the queue."""
        while group := entry.next_group():
            choices = self.pool.choices(group.request)
            if not (choices and choices.replicas) and self._more_coming and not self._has_started_any:
                choices = self.pool.unmeasured(group.request) or choices
            if choices is None:
                return False
            replicas = choices.replicas
            if is_lone and choices.together and not self._more_coming:
                replicas = [*replicas, choices.together]
            self._start_tasks(entry, group, replicas, partial(self.pool.estimate, choices, group.model), timetable)
            if group.waiting:
                break
        return True

    def _start_tasks(
        self, entry: QueueEntry, group: TaskGroup, replicas: Sequence[Replica], estimate: Estimate, timetable: Timetable
    ) -> None:
        for _ in range(1 if group.one_at_a_time else len(group.waiting)):
            free = [replica for replica in replicas if timetable.is_free(replica)]
            if not free:
                return
            takes_any = self._more_coming and not entry.is_reserved
            if booking := timetable.book(free if takes_any else replicas, estimate):
                self._start(entry, group, group.waiting.popleft(), *booking, replicas)

    def _overtake(
        self, attempt: Attempt, replicas: Sequence[Replica], estimate: Estimate, timetable: Timetable
    ) -> None:
        entry, group, index = attempt.entry, attempt.group, attempt.index
        if not group.is_uniform or index in entry.repeated or index in entry.winners:
            return
        if replica := timetable.overtaker(attempt, replicas, estimate):
            entry.repeated.add(index)
            self._start(entry, group, index, replica, estimate(replica), replicas)

    def _is_deserted(self, queue: list[QueueEntry], now: float) -> bool:
        """With no worker at all, jobs wait a while for one to join."""
        if not queue or self.pool.has_usable_worker:
            self._deserted_since = None
            return False
        self._deserted_since = self._deserted_since or now
        if now - self._deserted_since > REJOIN_SECONDS:
            self._fail(queue, self.cluster.resolver.nobody())
        return True

    def _warm_first(self, queue: list[QueueEntry], timetable: Timetable) -> list[QueueEntry]:
        """Jobs whose model a free worker has loaded go first, until the oldest job has lost its patience."""
        states = self.pool.states
        if not queue or queue[0].times_overtaken >= max(PATIENCE, 2 * len(states)):
            return queue
        warm = {id(None), *(id(states[name].model) for name in timetable.free_workers(states))}
        return sorted(queue, key=lambda entry: not entry.started and id(entry.groups[0].model) not in warm)

    def _start(
        self,
        entry: QueueEntry,
        group: TaskGroup,
        index: int,
        replica: Replica,
        seconds: float,
        alternatives: Sequence[Replica],
    ) -> None:
        placement = replica.placement
        if not entry.is_reserved and replica.depth > 1:
            placement = placement_of_picture(placement, next(self._turns))
        attempt = Attempt(entry, group, index, replica, placement, seconds, self.cluster, self._note_change)
        attempt.alternatives = alternatives
        with self._lock:
            if entry.context.cancellation.cancelled or entry not in self._entries:
                return
            if entry.is_reserved:
                entry.latest[replica] = attempt
            else:
                oldest = next((each for each in self._entries if not each.started and not each.is_reserved), entry)
                oldest.times_overtaken += not entry.started and oldest.groups[0].model is not group.model
                entry.placement = placement
                if attempt.uses_workers:
                    self.pool.note_start(placement, group.model)
                self._has_started_any = True
            entry.started = True
            entry.attempts.append(attempt)
            self._threads.submit(self._execute, attempt)

    def _note_change(self, attempt: Attempt, before: Placement) -> None:
        if attempt.placement is not before:
            self.losses.moved(attempt, before)
            attempt.entry.placement = attempt.placement
        elif attempt.replica.depth == 1:
            self._time(attempt)
        self._wake.set()

    def _time(self, attempt: Attempt) -> None:
        """What a task has really taken stands in for the forecast, until the replicas are formed again."""
        if attempt.group.is_uniform and attempt.placement == attempt.replica.placement:
            attempt.replica.seconds = attempt.busy_seconds

    def _execute(self, attempt: Attempt) -> None:
        entry = attempt.entry
        error: BaseException | None = None
        try:
            try:
                attempt.context.cancellation.check()
                attempt.group.run(attempt)
                if entry.is_reserved:
                    attempt.replica.seconds = attempt.busy_seconds
            finally:
                attempt.close()
        except BaseException as raised:
            error = raised
        if error is None and not entry.is_reserved:
            self.pool.note_picture(attempt)
        self.losses.ended(attempt, error)
        with self._lock:
            is_left_to_rival = not attempt.has_won and (attempt.index in entry.winners or attempt.rivals())
            if error is None:
                entry.tasks_left -= 1
            elif not is_left_to_rival:
                entry.error = entry.error or error
            entry.attempts.remove(attempt)
        if entry.error:
            entry.context.cancellation.cancel()
        self._wake.set()
        self._finish_if_over(entry)

    def _fail(self, entries: Sequence[QueueEntry], error: BaseException) -> None:
        for entry in entries:
            entry.error = entry.error or error
            entry.context.cancellation.cancel()
            self._finish_if_over(entry)

    def _finish_if_over(self, entry: QueueEntry) -> None:
        with self._lock:
            has_stopped = entry.context.cancellation.cancelled and not entry.attempts
            if (entry.tasks_left and not has_stopped) or entry not in self._entries:
                return
            self._entries.remove(entry)
            entry.latest.clear()  # an attempt refers to its entry, and the cycle would keep both in memory
        if entry.tasks_left:
            entry.finished.set_exception(entry.error or Cancelled())
        else:
            entry.context.cancellation.cancel()  # which stops a second attempt that began just as the first one won
            entry.finished.set_result(None)


def _next_in_turn(queue: list[QueueEntry], entries: list[QueueEntry]) -> list[QueueEntry]:
    """The jobs that may start a task, given that some must run alone."""
    started = [entry for entry in entries if entry.started and not entry.finished.done()]
    if any(entry.alone for entry in started):
        return [entry for entry in queue if entry.started]
    ahead = list(itertools.takewhile(lambda entry: not entry.alone, queue))
    ahead += [entry for entry in queue[len(ahead) :] if entry.started]
    return ahead if ahead or started else queue[:1]
