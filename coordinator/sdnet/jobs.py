"""The queue of jobs that the server and the farm submit. Each job is a request whose pictures share all workers."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from cachetools import LRUCache, TTLCache

from sdnet.context import Context, active_context
from sdnet.options import Options
from sdnet.pipeline import Picture, Pipeline, Request, Result
from sdnet.pipeline.run import RequestRun
from sdnet.planning import Placement
from sdnet.planning.splits import workers_of
from sdnet.remote import WorkerUnreachable
from sdnet.scheduler.pool import WorkerView
from sdnet.scheduler.scheduler import Scheduler
from sdnet.scheduler.tasks import QueueEntry
from sdnet_proto.errors import Cancelled, Problem, SdnetError, error_from

if TYPE_CHECKING:
    from PIL.Image import Image

REFUSAL_SECONDS = 30.0  # a place that does not exist is not looked for again for this long
PLACES_KEPT = 256


class Busy(SdnetError):
    """The queue is full."""


class Job:
    """`JobQueue.submit` makes it. Everything here may be used from any thread."""

    def __init__(self, id: int, run: RequestRun, entry: QueueEntry, scheduler: Scheduler) -> None:
        self.id = id
        self.request = run.request
        self.options = run.request.options  # with every default filled in, and a random seed drawn
        self._run = run
        self._entry = entry
        self._scheduler = scheduler
        self._outcome: Future[Result] = Future()
        self._stopped = threading.Event()
        _call_once(entry.finished, self._conclude)

    @property
    def alone(self) -> bool:
        """Whether no other job may run beside it."""
        return self._entry.alone

    @property
    def state(self) -> str:
        """It is queued, running, done, failed or cancelled."""
        if not self._outcome.done():
            return "running" if self._entry.started else "queued"
        error = self._outcome.exception()
        if error is None:
            return "done"
        return "cancelled" if isinstance(error, Cancelled) else "failed"

    @property
    def held(self) -> bool:
        """Whether it may not start just now."""
        return self._entry.is_held

    @property
    def step(self) -> int:
        """The sampling steps that are finished, over all its pictures."""
        return self._run.steps_done

    @property
    def steps(self) -> int:
        return self._run.total_steps

    @property
    def placement(self) -> Placement:
        """The workers of its latest picture, by module. It is empty while the job is queued."""
        return self._entry.placement

    @property
    def workers(self) -> tuple[str, ...]:
        """Those that work for it now, or else those of its latest picture."""
        placements = [attempt.placement for attempt in self._scheduler.attempts(self.id)] or [self.placement]
        return tuple(dict.fromkeys(name for each in placements for name in workers_of(each)))

    @property
    def warnings(self) -> list[Problem]:
        """Those that were raised while it was drawn."""
        return list(self._run.context.warnings)

    def preview(self) -> Image | None:
        """A rough picture of the latest step, which is computed now and with no worker."""
        step = self._run.latest_step
        return step.preview() if step else None

    def finished(self) -> dict[int, Picture]:
        """The pictures so far, by their place in the batch. They stay if the job is cancelled or fails."""
        return dict(sorted(self._run.announced.copy().items()))

    def watch(self, watcher: Callable[[], None] | None) -> None:
        """The watcher is called now, when a picture starts and when one is finished. It must not wait."""
        self._run.watcher = watcher
        if watcher:
            watcher()

    def settle(self, seconds: float) -> None:
        """Wait for the work of a job that has ended to stop, since that may still hand over pictures."""
        self._stopped.wait(seconds)

    def cancel(self) -> None:
        """It does nothing once the job has ended."""
        self.finish(Cancelled())

    def done(self) -> bool:
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> Result:
        """It raises what drawing raised, `Cancelled` or `TimeoutError`."""
        return self._outcome.result(timeout)

    def add_done_callback(self, callback: Callable[[Job], None]) -> None:
        """It is called once, on the thread that ends the job, or at once if the job has ended."""
        _call_once(self._outcome, lambda: callback(self))

    def finish(self, outcome: Result | BaseException) -> None:
        """The first outcome stands, and stops whatever still runs."""
        with suppress(InvalidStateError):
            if isinstance(outcome, BaseException):
                self._outcome.set_exception(outcome)
            else:
                self._outcome.set_result(outcome)
        self._run.context.cancellation.cancel()

    def _conclude(self) -> None:
        outcome: Result | BaseException
        try:
            self._run.announce_the_rest()
            outcome = self._entry.finished.exception() or self._run.result()
        except BaseException as error:
            outcome = error
        self._stopped.set()
        self.finish(outcome)


def _call_once(future: Future, callback: Callable[[], None]) -> None:
    """A future keeps its callbacks for good, and a cycle through them would keep finished pictures in memory."""
    waiting = [callback]
    future.add_done_callback(lambda _: waiting.pop()())


@dataclass(frozen=True)
class Snapshot:
    workers: tuple[WorkerView, ...]
    jobs: tuple[Job, ...]  # those that are unfinished, oldest first


class JobQueue:
    """It may be used from any thread. `queue_size` bounds the jobs that wait. The pipeline stays open after `close`.

    `bulk` is for a long run that nobody watches, as `Scheduler` describes.
    """

    def __init__(
        self, pipeline: Pipeline, *, queue_size: int = 64, bulk: bool = False, ids: Iterator[int] | None = None
    ) -> None:
        self.queue_size = queue_size
        self._pipeline = pipeline
        self._ids = ids or itertools.count(1)
        self._scheduler = Scheduler(pipeline.cluster, bulk=bulk, ids=self._ids)
        self.losses = self._scheduler.losses
        self._jobs: dict[int, Job] = {}  # those that are unfinished
        self._found_places: LRUCache[Hashable, bool] = LRUCache(PLACES_KEPT)
        self._refused_places: TTLCache[Hashable, SdnetError] = TTLCache(PLACES_KEPT, REFUSAL_SECONDS)
        self._lock = threading.RLock()
        self._closed = False
        pipeline.cluster.roster.subscribe(self._forget_refusals)
        self._scheduler.watch_workers()

    @property
    def worker_count(self) -> int:
        return len(self._scheduler.pool.states)

    def submit(
        self,
        options: Options | Request,
        *,
        id: int | None = None,
        admitted: bool = False,
        alone: bool = False,
        hold: Callable[[], bool] | None = None,
    ) -> Job:
        """The files are read and the options are checked on this thread, so a bad request raises here.

        So does `Busy`, unless the job was `admitted` before, as one is that comes back after a restart with its `id`.
        While `hold` gives True, the job waits and later ones go first. It is called often, and must be quick.
        """
        self.check_room(admitted)
        request = self._pipeline.prepare(options) if isinstance(options, Options) else options
        self._find_workers(request)
        with self._lock:
            self.check_room(admitted)
            id = id or next(self._ids)
            # All the rows of a farm share their warnings, so that each is given once.
            context = Context(warnings=active_context().warnings) if self._scheduler.bulk else Context()
            run = RequestRun(request, self._pipeline.models, self._scheduler, context, job_id=id)
            entry = QueueEntry(run.shared_groups(), run.context, id, alone, hold)
            job = self._jobs[id] = Job(id, run, entry, self._scheduler)
            job.add_done_callback(self._forget)
            self._scheduler.add(entry)
        return job

    def check_room(self, admitted: bool = False) -> None:
        if self._closed:
            raise Cancelled("the scheduler is closed")
        if admitted or len(self._jobs) < self.queue_size:
            return
        waiting = sum(job.state == "queued" for job in self._unfinished())
        if waiting >= self.queue_size:
            raise Busy(f"busy: {waiting} requests are waiting already", remedy="try again later")

    def drain(self) -> None:
        """Say that a bulk run has no more jobs, so that slow workers take only what they would finish in time."""
        self._scheduler.drain()

    def snapshot(self) -> Snapshot:
        """It never waits for a worker. A server that has none yet starts this machine's."""
        if not self._scheduler.pool.states and not self._scheduler.bulk:
            self._scheduler.pool.recruit()
        return Snapshot(tuple(self._scheduler.worker_views()), tuple(self._unfinished()))

    def close(self) -> None:
        """Cancel every unfinished job, and wait for them to stop."""
        with self._lock:
            self._closed = True
        for job in self._unfinished():
            job.cancel()
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unfinished(self) -> list[Job]:
        with self._lock:
            return [job for _, job in sorted(self._jobs.items()) if not job.done()]

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._jobs.pop(job.id, None)

    def _forget_refusals(self) -> None:
        with self._lock:
            self._refused_places.clear()

    def _find_workers(self, request: Request) -> None:
        """Once for each place, refuse it if it does not exist, and start the local workers that it needs."""
        place = request.tasks[0].plan_request.place
        modules = request.tasks[0].workload.modules
        key = (place.key, modules)
        with self._lock:
            if self._found_places.get(key):
                return
            if refusal := self._refused_places.get(key):
                raise refusal.with_traceback(None)
        resolver = self._pipeline.cluster.resolver
        resolver.workers()  # a --worker that cannot be reached is no fault of this job's
        try:
            if len(resolver.pins(place, modules)) < len(modules):
                self._scheduler.pool.wants_everyone = True
                if not resolver.everyone():
                    raise resolver.nobody()
        except SdnetError as error:
            refusal = error
            if isinstance(error, WorkerUnreachable):  # which would end a farm's whole run, and not only this row
                refusal = error_from(SdnetError, error.problem)
            with self._lock:
                self._refused_places[key] = refusal
            raise refusal from None
        with self._lock:
            self._found_places[key] = True
