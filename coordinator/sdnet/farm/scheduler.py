"""Spreads whole pictures over all workers."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Self

from sdnet.cluster import NoWorker, Place
from sdnet.cluster.planner import REJOIN_SECONDS
from sdnet.families.interface import UPSCALER
from sdnet.farm.job import Attempt, Job
from sdnet.farm.losses import Losses
from sdnet.farm.monitor import Monitor
from sdnet.farm.replicas import Replica, pinned_placements
from sdnet.farm.snapshot import Snapshot, view_of
from sdnet.options import Options
from sdnet.planning.batches import turn
from sdnet.planning.splits import AUTO
from sdnet.remote import WorkerUnreachable
from sdnet_proto.errors import Cancelled, SdnetError

if TYPE_CHECKING:
    from sdnet.pipeline.pipeline import Pipeline
    from sdnet.pipeline.request import Request
    from sdnet.pipeline.result import Result
    from sdnet_proto.reports import DeviceInfo

IN_FLIGHT = 2  # on one worker: one picture samples while the one before is decoded and saved
PATIENCE = 16  # times that a job lets later ones go first because their model is warm
LOSSES_PER_JOB = 3
OVERTAKE_FACTOR, OVERTAKE_SECONDS = 1.3, 0.25  # an idle replica draws a running job too if it would win by this much
TICK_SECONDS = 0.2
REFUSAL_SECONDS = 30.0  # a place that does not exist is not looked for again for this long
PLACES_KEPT = 256
MOST_THREADS = 1024


class Busy(SdnetError):
    """The queue is full."""


def _pipe(replica: Replica) -> tuple[object, ...]:
    """Equal for replicas that run the same layers of the same model on the same workers."""
    return replica.workload.label, replica.placement[replica.workload.denoiser]


def _with_room(running: Iterable[Attempt]) -> Counter[tuple[object, ...]]:
    """How many more jobs each replica that is at work needs, to keep all the parts of its layers busy."""
    holders = [attempt.replica for attempt in running if attempt.holding]
    return Counter({_pipe(replica): replica.depth for replica in holders}) - Counter(map(_pipe, holders))


def _next_in_turn(queue: list[Job], running: list[Job]) -> list[Job]:
    """The jobs that may start, given that some must run alone."""
    if any(job.alone for job in running):
        return []
    ahead = list(itertools.takewhile(lambda job: not job.alone, queue))
    return ahead if ahead or running else queue[:1]


class Scheduler:
    """Thread-safe. `queue_size` bounds the jobs that wait. The pipeline stays open after `close`.

    A job goes to the replica that would finish it first, and a lone job may be split as `Pipeline.generate` would split
    it. With `bulk` every replica takes whatever is next until `drain` is called, and no picture is split for speed.
    """

    def __init__(
        self, pipeline: Pipeline, *, queue_size: int = 64, bulk: bool = False, ids: Iterator[int] | None = None
    ) -> None:
        self.queue_size = queue_size
        self._pipeline, self._bulk, self._more_coming = pipeline, bulk, bulk
        self._queue: list[Job] = []
        self._running: dict[Attempt, Job] = {}
        self._ids, self._turns = ids or itertools.count(1), itertools.count()
        self.losses = Losses(self._ids)  # stays empty in a bulk run, which nobody watches
        self._places: set[tuple[object, ...]] = set()  # that were found
        self._refusals: dict[tuple[object, ...], tuple[SdnetError, float]] = {}
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._closed = self._wants_everyone = self._recruiting = self._began = False
        self._deserted_since: float | None = None
        self._monitor = Monitor(pipeline.cluster, self._wake.set, always_measure=not bulk)
        self._threads = ThreadPoolExecutor(MOST_THREADS, "sdnet-job")
        self._dispatcher = threading.Thread(target=self._dispatch_forever, name="sdnet-dispatch", daemon=True)
        pipeline.cluster.roster.subscribe(self._refusals.clear)
        self._dispatcher.start()
        self._wake.set()

    @property
    def worker_count(self) -> int:
        return len(self._monitor.states)

    def submit(
        self,
        options: Options | Request,
        *,
        id: int | None = None,
        admitted: bool = False,
        alone: bool = False,
        hold: Callable[[], bool] | None = None,
    ) -> Job:
        """Reads the files and checks the options on this thread, so a bad request raises here.

        So does `Busy`, unless the job was `admitted` before, as one is that comes back after a restart with its `id`.
        While `hold` gives True, the job waits and later ones go first. It is called often, and must be quick.
        """
        self.check_room(admitted)
        prepared = self._pipeline.prepare(options) if isinstance(options, Options) else options
        self._find_workers(prepared)
        with self._lock:
            self.check_room(admitted)
            job = Job(id or next(self._ids), prepared, alone, hold)
            self._queue.append(job)
        job.add_done_callback(self._dequeue)
        self._wake.set()
        return job

    def drain(self) -> None:
        """Say that a bulk run has no more jobs, so that slow workers take only what they would finish in time."""
        self._more_coming = False
        self._wake.set()

    def snapshot(self) -> Snapshot:
        """Never waits for a worker. The memory figures are at most a few seconds old."""
        with self._lock:
            running, queue = dict(self._running), list(self._queue)
            if not self._monitor.states and not self._bulk:
                self._recruit()
        states = {state.worker.name: state for state in self.losses.states()} | self._monitor.states
        views = [view_of(state, running) for _, state in sorted(states.items())]
        jobs = sorted({job for job in (*running.values(), *queue) if not job.done()}, key=lambda job: job.id)
        return Snapshot(tuple(views), tuple(jobs))

    def close(self) -> None:
        """Cancel every unfinished job, and wait for them to stop."""
        with self._lock:
            self._closed = True
            jobs = [*self._queue, *self._running.values()]
        for job in jobs:
            job.cancel()
        self._wake.set()
        self._dispatcher.join()
        self._monitor.close()
        self._threads.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_room(self, admitted: bool = False) -> None:
        if self._closed:
            raise Cancelled("the scheduler is closed")
        if len(self._queue) >= self.queue_size and not admitted:
            raise Busy(f"busy: {len(self._queue)} requests are waiting already; try again later")

    def _find_workers(self, prepared: Request) -> None:
        """Once for each place: refuse one that does not exist, and start the local workers that it needs."""
        place, modules, resolver = prepared.place, prepared.workload.modules, self._pipeline.cluster.resolver
        key = (place.key, modules)
        if key in self._places:
            return
        if len(self._places) + len(self._refusals) > PLACES_KEPT:
            self._places.clear()
            self._refusals.clear()
        refusal, expiry = self._refusals.get(key, (None, 0.0))
        if refusal and time.monotonic() < expiry:
            raise refusal.with_traceback(None)
        resolver.workers()  # a --worker that cannot be reached is no fault of this job's
        try:
            if len(resolver.pins(place, modules)) < len(modules):
                self._wants_everyone = True
                if not resolver.everyone():
                    raise resolver.nobody()
        except SdnetError as error:
            refusal = SdnetError(str(error)) if isinstance(error, WorkerUnreachable) else error
            self._refusals[key] = refusal, time.monotonic() + REFUSAL_SECONDS
            raise refusal from None
        self._places.add(key)

    def _recruit(self, lost: Sequence[DeviceInfo] = ()) -> None:
        """Start this machine's workers, or start them again, without holding up the others."""
        cluster = self._pipeline.cluster

        def start() -> None:
            with suppress(SdnetError):  # a job that finds no worker says why
                for device in lost:
                    cluster.roster.local(device)
                if self._wants_everyone or not cluster.roster.workers():
                    cluster.resolver.everyone()
            self._recruiting = False

        if (lost or not self._recruiting) and not self._closed:
            self._recruiting = True
            threading.Thread(target=start, name="sdnet-recruit", daemon=True).start()

    def _dequeue(self, job: Job) -> None:
        with self._lock:
            if job in self._queue:
                self._queue.remove(job)
        self.losses.ended(job.id, job.state)

    def _dispatch_forever(self) -> None:
        while True:
            self._wake.wait(TICK_SECONDS if self._queue or self._running else None)
            self._wake.clear()
            if self._closed:
                return
            try:
                self._dispatch()
            except Exception as error:  # a bug: better that jobs fail with it than wait for ever
                for job in list(self._queue):
                    job.finish(error)

    def _dispatch(self) -> None:
        monitor, now = self._monitor, time.monotonic()
        if lost := monitor.refresh():
            self._recruit([worker.device for worker in lost if worker.is_local])
        with self._lock:
            queue, running = [job for job in self._queue if not job.held], dict(self._running)
            if not self._bulk:
                works = {job.id: attempt.work_left for attempt, job in running.items() if not job.done()}
                self.losses.update(monitor.states, works)
        if self._deserted(queue, now):
            return
        queue = _next_in_turn(queue, list(running.values()))

        held = {name for attempt in running if attempt.holding for name in attempt.stepping}
        flying = Counter(name for attempt in running for name in attempt.stepping)
        free = {name for name in monitor.states if name not in held and flying[name] < IN_FLIGHT}
        piped = _with_room(running)
        if not free and not piped:
            return
        clock = dict.fromkeys(monitor.states, 0.0)  # when each worker could start another job
        for attempt in running:
            for name in attempt.stepping & clock.keys():
                clock[name] = max(clock[name], attempt.seconds_left(now))

        alone = len(queue) == 1 and not running
        for job in self._warm_first(queue, free):
            try:
                choices = monitor.choices(job.prepared)
            except SdnetError as error:
                job.finish(error)
                continue
            replicas = choices.replicas or self._unmeasured(job)
            if joinable := next((replica for replica in replicas if piped[_pipe(replica)] > 0), None):
                piped[_pipe(joinable)] -= 1
                self._start(job, joinable, monitor.seconds(joinable, choices, job.prepared) * joinable.depth)
                continue
            if self._more_coming:
                replicas = [replica for replica in replicas if replica.lead in free and replica.stepping <= free]
            elif alone and choices.together:
                replicas = [*replicas, choices.together]
            if not replicas:
                continue
            ends = {
                replica: max(clock[name] for name in replica.stepping) + monitor.seconds(replica, choices, job.prepared)
                for replica in replicas
            }
            replica = min(replicas, key=lambda replica: (ends[replica], not replica.stepping <= free))
            if replica.stepping <= free:
                self._start(job, replica, ends[replica] * replica.depth)
                piped[_pipe(replica)] = replica.depth - 1
            free -= replica.stepping  # taken now, or kept for this job
            clock.update(dict.fromkeys(replica.stepping, ends[replica]))
            if not free and not +piped:
                return
        if not self._more_coming:
            self._overtake(running, free - flying.keys(), now)

    def _deserted(self, queue: list[Job], now: float) -> bool:
        """With no worker at all, jobs wait a while for one to join."""
        if not queue or any(not state.unusable for state in self._monitor.states.values()):
            self._deserted_since = None
            return False
        self._deserted_since = self._deserted_since or now
        if now - self._deserted_since > REJOIN_SECONDS:
            for job in queue:
                job.finish(self._pipeline.cluster.resolver.nobody())
        return True

    def _warm_first(self, queue: list[Job], free: set[str]) -> list[Job]:
        if not queue or queue[0].passed_over >= max(PATIENCE, 2 * len(self._monitor.states)):
            return queue
        warm = {id(self._monitor.states[name].model) for name in free}
        return sorted(queue, key=lambda job: id(job.prepared.model) not in warm and not job.only_enlarges)

    def _unmeasured(self, job: Job) -> list[Replica]:
        """A long run's first picture need not wait until the workers are measured."""
        place, workload = job.prepared.place, job.prepared.workload
        if self._began or not self._more_coming or any(map(place.of, workload.modules)) or place.split != AUTO:
            return []
        largest = max(self._monitor.states.values(), key=lambda state: state.worker.device.memory_bytes)
        return [Replica(workload, pinned_placements(workload, [largest.worker.name], {})[0])]

    def _overtake(self, running: dict[Attempt, Job], idle: set[str], now: float) -> None:
        """An idle replica draws a slow one's job too, and the first to finish wins.

        A job that saves files is left, and so is one whose time is not known.
        """
        for attempt in sorted(running, key=lambda attempt: -attempt.seconds_left(now)) if idle else ():
            job = running[attempt]
            if job.overtaken or job.options.output is not None or not job.is_forecast or job.done():
                continue
            try:
                choices = self._monitor.choices(job.prepared)
            except NoWorker:
                continue
            times = {
                replica: self._monitor.seconds(replica, choices, job.prepared)
                for replica in choices.replicas
                if replica.stepping <= idle
            }
            replica = min((replica for replica in times if replica.seconds), key=times.__getitem__, default=None)
            if replica and times[replica] * OVERTAKE_FACTOR + OVERTAKE_SECONDS < attempt.seconds_left(now):
                job.overtaken = True
                self._start(job, replica, times[replica])
                idle -= replica.stepping

    def _start(self, job: Job, replica: Replica, seconds: float) -> None:
        states, model = self._monitor.states, job.prepared.model
        cold = states[replica.lead].model is not model
        attempt = Attempt(job, replica, seconds, cold, self._release, partial(self.losses.moved, job.id))
        if replica.depth > 1:
            attempt.placement = turn(replica.placement, next(self._turns))
        with self._lock:
            if job.done() or self._closed:
                return
            if job in self._queue:
                self._queue[0].passed_over += self._queue[0].prepared.model is not model
                self._queue.remove(job)
            job.attempts += (attempt,)
            self._running[attempt], self._began = job, True
            self._threads.submit(self._draw, job, attempt)
        self.losses.restarted(job.id, replica.members)
        for name in replica.members:
            states[name].placement = attempt.placement
            if not job.only_enlarges:  # an upscaler is too small to push a model out
                states[name].model = model

    def _release(self, attempt: Attempt) -> None:
        attempt.holding = False
        is_typical = attempt.is_forecast and not attempt.cold and attempt.replica.depth == 1
        if is_typical and attempt.placement == attempt.replica.placement:
            self._monitor.learn(attempt.replica, time.monotonic() - attempt.started)
        self._wake.set()

    def _draw(self, job: Job, attempt: Attempt) -> None:
        states = [self._monitor.states.get(name) for seats in attempt.placement.values() for name in seats]
        outcome: Result | BaseException
        try:
            if job.done():
                raise Cancelled
            job.harvest.changed()
            tilers = attempt.replica.members if self._bulk else ()  # otherwise tiles go to every worker
            place = Place(modules={**attempt.placement, UPSCALER: tilers}, scheduled=True)
            outcome = self._pipeline.generate(job.prepared, attempt, place=place, cancellation=attempt.cancellation)
        except BaseException as error:
            outcome = error
        failed = isinstance(outcome, BaseException)
        for each in filter(None, states):  # the planner or a failover may have changed the shares
            each.placement = attempt.placement
        lost = failed and not all(state and state.worker.alive for state in states)
        with self._lock:
            del self._running[attempt]
            job.losses += lost
            rivals = len(job.attempts) > 1
            again = lost and not rivals and job.losses <= LOSSES_PER_JOB and not job.done() and not self._closed
            if again:
                self._queue.insert(0, job)
                self.losses.requeued(job.id, attempt.work)
            if again or (failed and rivals):
                job.attempts = tuple(other for other in job.attempts if other is not attempt)
        if (
            not failed
            and not job.done()
            and (state := self._monitor.states.get(attempt.placement[attempt.replica.workload.denoiser][0]))
        ):
            state.pictures += job.prepared.pictures
            state.step_seconds = attempt.latest.seconds if attempt.latest else None
        if again:
            job.harvest.changed()
        attempt.stopped.set()
        self._wake.set()
        if not failed or not (again or rivals):
            job.finish(outcome)
