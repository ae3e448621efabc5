"""The service behind both APIs and the page. It accepts jobs, stores them, and saves their pictures."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cachetools import FIFOCache

from sdnet.context import active_context
from sdnet.families.interface import Defaults
from sdnet.jobs import Busy, Job, JobQueue
from sdnet.library.folders import Roots
from sdnet.library.library import Library
from sdnet.lookup.files import with_absolute_paths
from sdnet.options import FieldKind, Options, Scope, field_names
from sdnet.options.expansion import replaying
from sdnet.pipeline.pipeline import Pipeline
from sdnet.pipeline.request import Request
from sdnet.pipeline.task import Task
from sdnet.scheduler.losses import Notice
from sdnet.server.gallery import Gallery, GalleryBacklog
from sdnet.server.job_store import JobStore, StoredJob
from sdnet.server.jobs import JobOutcome, ServerJob
from sdnet.server.limits import check_count, check_pixels, with_library_axes
from sdnet.server.messages import BUG, Notices, Redactor, page_sentence, title_of, with_page_labels
from sdnet.server.metrics import Metrics
from sdnet.server.model_downloads import ModelDownloads
from sdnet.server.redo import Redoer
from sdnet.server.restarts import MOST_CRASHES, Restorer, called_by, prepared_as_before, used_by
from sdnet.server.schemas import DrawingRequest
from sdnet.server.settings import Settings
from sdnet.server.translate import translate
from sdnet.server.upkeep import DiskUpkeep
from sdnet.server.uploads import Uploads
from sdnet_proto.errors import Cancelled, Problem, SdnetError
from sdnet_proto.home import home

log = logging.getLogger(__name__)

FAILURES_KEPT = 8
WARNINGS_KEPT = 32
REQUEST_IDS_KEPT = 1024
SETTLE_SECONDS = 2.0  # for a job that was stopped to hand over the pictures that it had finished
_PLACEMENT_OPTIONS = field_names(FieldKind.VALUE, Scope.SERVER)


class FailedJob(NamedTuple):
    id: int
    prompt: str
    problem: Problem


class JobService:
    """It is thread-safe. Jobs and notices take their ids from one count, which only rises.

    The count starts at the time in milliseconds, or after the stored ids if the clock has gone back.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        settings: Settings,
        gallery: Gallery,
        store: JobStore,
        *,
        queue_size: int,
        libraries: Sequence[Path] = (),
        after_verdicts: Callable[[Path], None] | None = None,
    ) -> None:
        self.settings = settings
        self.library = settings.library
        self.gallery = gallery
        self.models = pipeline.models
        ids = itertools.count(max(time.time_ns() // 1_000_000, store.last_id() + 1))
        self.job_queue = JobQueue(pipeline, queue_size=queue_size, ids=ids)
        self.metrics = Metrics(self.job_queue)
        self.uploads = Uploads(home() / "uploads")
        self.downloads = ModelDownloads(pipeline, settings)
        self.stopping = False  # Once this is set, a job that ends unfinished stays stored.
        self.redacted = Redactor()  # Every message for a client goes through it.
        self.redacted.add(gallery.folder, "the gallery")
        for folder in libraries:
            self.redacted.add(folder, f"“{folder.name}”")
        self.redacted.add_options(settings.options)
        self.pictures = Library(Roots(gallery.folder, libraries), self._is_drawing, after_verdicts)
        self.redoer = Redoer(self.pictures, self.for_page)
        gallery.on_added = lambda name: self.pictures.follower.notice(self.pictures.roots.gallery / name)
        self._pipeline = pipeline
        self._store = store
        self._notices = Notices(ids)
        self._backlog = GalleryBacklog(gallery, store, ids)
        self._upkeep = DiskUpkeep(gallery, self._backlog, store, self.uploads, self._notices)
        self._restorer = Restorer(store, gallery, self._notices, self._resume)
        self._jobs: dict[int, ServerJob] = {}
        self._job_of_request: FIFOCache[str, int] = FIFOCache(REQUEST_IDS_KEPT)
        self._failures: deque[FailedJob] = deque(maxlen=FAILURES_KEPT)
        self._late_warnings: deque[tuple[int, Problem]] = deque(maxlen=WARNINGS_KEPT)
        self._lock = threading.Lock()
        self._page_lock = threading.Lock()
        # Encoding and saving must not hold up the scheduler's threads.
        self._finisher = ThreadPoolExecutor(4, "sdnet-finish")

    def defaults(self, model: str | None = None) -> Options:
        """Return the options of an empty request, with every default filled in. It raises for an unreadable model."""
        return self.first_task(self.settings.overridden({"sd_model_checkpoint": model})).options

    def restore(self) -> None:
        """Take up the jobs that were unfinished when the server last stopped, and begin to look after the disks."""
        self.pictures.follower.start()
        self._upkeep.start()
        self._restorer.restore()
        self._pipeline.cluster.roster.subscribe(self._restorer.retry)

    def submit(self, request: DrawingRequest, client: str | None) -> ServerJob:
        """Queue an A1111 request. It raises `Busy`, or whatever is wrong with the request."""
        settings = self.settings.for_request()
        keep = client is None or request.save_images
        queued = self.submit_request(lambda: translate(request, settings, self.model_defaults), client, keep=keep)
        if not request.override_settings_restore_afterwards:
            self.settings.update(request.override_settings)
        return queued

    def submit_options(self, options: Options, request_id: str | None = None) -> ServerJob:
        """Queue a job of the page."""
        return self.submit_request(lambda: options, None, keep=True, request_id=request_id)

    def submit_once(self, options: Options, request_id: str) -> int:
        """Queue a job of the page, unless `request_id` has been seen before. Return the job's id in either case."""
        with self._page_lock:
            with self._lock:
                known = self._job_of_request.get(request_id)
            return known or self.submit_options(options, request_id).id

    def submit_request(
        self,
        read: Callable[[], Options],
        client: str | None,
        *,
        keep: bool = False,
        request_id: str | None = None,
        admitted: bool = False,
    ) -> ServerJob:
        """`read` is called only if there is room, which spares decoding pictures that would be turned away.

        A further job of a request that was `admitted` finds room in any case.
        """
        context = active_context()  # which is the caller's, if it has begun to collect the request's warnings
        with self._counting_busy(), context.active():
            if not admitted:
                self.job_queue.check_room()
            if keep:
                self._backlog.check_room()
            options = self.settings.applicable(with_library_axes(read(), self.settings.for_request().library))
            check_count(options)
            prepared = self._pipeline.prepare(options)
            check_pixels(prepared.sizes, bool(options.vary))
            if request_id:  # which only the page's form sends
                prepared = with_page_labels(prepared)
            # A caller who waits gets the pictures whatever the gallery does, so only the page's jobs are held.
            hold = self._gallery_is_blocked if client is None else None
            job = self.job_queue.submit(prepared, admitted=admitted, hold=hold)
        stored = self._store.new(job.id, title_of(options), client, request_id)
        try:
            if keep:
                _write_whole(stored, options, prepared)
            else:
                stored.write(None)  # only so that a restart can report that it was lost
        except OSError as problem:
            self._upkeep.report_queue(problem)
        queued = ServerJob(job, stored, client, keep)
        queued.warnings += context.warnings
        return self._follow(queued)

    def jobs(self) -> list[ServerJob]:
        """Return the unfinished jobs, oldest first."""
        with self._lock:
            return sorted(self._jobs.values(), key=lambda queued: queued.id)

    def job(self, id: int) -> ServerJob | None:
        return self._jobs.get(id)

    def warnings_of(self, queued: ServerJob) -> list[str]:
        """Return a job's warnings as the APIs word them."""
        return [self.redacted(str(warning)) for warning in dict.fromkeys([*queued.warnings, *queued.job.warnings])]

    def for_page(self, problem: Problem) -> str:
        """Return an error or a warning as the page shows it."""
        return self.redacted(page_sentence(problem))

    def failures(self) -> list[FailedJob]:
        """Return the page's latest failed jobs. No request waits for those, so the page has to ask."""
        with self._lock:
            return list(self._failures)

    def late_warnings(self) -> list[tuple[int, Problem]]:
        """Return what the page's latest jobs warned of while they were drawn, each with its job's id."""
        with self._lock:
            return list(self._late_warnings)

    def notices(self) -> list[Notice]:
        """Return the notices for the page, such as a lost worker or a restart, oldest first."""
        return sorted([*self._notices.all(), *self.job_queue.losses.notices()])

    def dismiss(self, id: int) -> None:
        """Cancel a job, or forget a failure or a notice."""
        with self._lock:
            self._failures = deque((each for each in self._failures if each.id != id), FAILURES_KEPT)
        self._notices.dismiss(id)
        self.job_queue.losses.dismiss(id)
        if queued := self._jobs.get(id):
            queued.stored.remove()  # first, so that no restart brings it back
            queued.job.cancel()

    def cancel_all(self) -> None:
        """Those that wait are cancelled first, so that none starts in the place of one that was running."""
        jobs = sorted(self.jobs(), key=lambda queued: queued.job.state != "queued")
        for queued in jobs:
            queued.job.cancel()
        for queued in jobs:  # This waits for the disk, so it comes last.
            queued.stored.remove()

    def stop(self) -> None:
        """End every job, and leave it stored."""
        self.stopping = True
        self.downloads.stop()
        self.job_queue.close()
        self.redoer.close()

    def close(self) -> None:
        self.stop()
        self._finisher.shutdown()
        self.downloads.close()
        self._upkeep.close()
        self._backlog.close()
        self.pictures.close()

    def _is_drawing(self) -> bool:
        return any(queued.job.state == "running" for queued in self.jobs()) or self.redoer.is_running()

    def _gallery_is_blocked(self) -> bool:
        return bool(self._backlog.problem)

    @contextmanager
    def _counting_busy(self) -> Iterator[None]:
        try:
            yield
        except Busy:
            self.metrics.jobs.labels("busy").inc()
            raise

    def model_defaults(self, options: Options) -> Defaults:
        model = self.first_task(options).model
        assert model is not None
        return model.defaults

    def first_task(self, options: Options) -> Task:
        """Read and check the options as for a job, and queue nothing."""
        return self._pipeline.prepare(self.settings.applicable(options)).tasks[0]

    def _resume(self, stored: StoredJob, options: Options, skipped: int) -> Future[JobOutcome]:
        # The running server's flags say where to draw, since the workers may have changed.
        options = replace(options, **{name: getattr(self.settings.options, name) for name in _PLACEMENT_OPTIONS})
        alone = stored.entry.crashes >= MOST_CRASHES - 1
        self.redacted.add_options(options)  # the server that stored it may have had other folders
        with replaying(stored.entry.picks[skipped:]):
            prepared = prepared_as_before(self._pipeline, options, stored.entry.files)
        # A job of format 1 lists no files. It was accepted with flags in its grid, and keeps them.
        if stored.entry.request_id and stored.entry.files is not None:
            prepared = with_page_labels(prepared)
        hold = self._gallery_is_blocked
        job = self.job_queue.submit(prepared, id=stored.entry.id, admitted=True, alone=alone, hold=hold)
        return self._follow(ServerJob(job, stored, None, keep=True, restored=True, skipped=skipped)).outcome

    def _follow(self, queued: ServerJob) -> ServerJob:
        with self._lock:
            self._jobs[queued.id] = queued
            if request_id := queued.stored.entry.request_id:
                self._job_of_request[request_id] = queued.id

        def collect_later() -> None:
            self._finisher.submit(self._collect, queued)

        def finish_later(_: Job) -> None:
            self._finisher.submit(self._finish, queued)

        queued.job.watch(collect_later)
        queued.job.add_done_callback(finish_later)
        return queued

    def _collect(self, queued: ServerJob) -> None:
        try:
            queued.collect(self._backlog)
        except Exception as error:
            queued.job.finish(error)

    def _finish(self, queued: ServerJob) -> None:
        job = queued.job
        outcome = JobOutcome([])
        try:
            if job.state != "done":
                job.settle(SETTLE_SECONDS)
            outcome = queued.collect(self._backlog)
            result = job.result()
            outcome = queued.collect(self._backlog, result.grid)
            self.metrics.record(result, time.monotonic() - queued.submitted)
            if queued.keep:
                self._backlog.when_on_disk(queued.stored.remove)  # Until then, a restart must draw it again.
        except BaseException as error:
            outcome = outcome._replace(error=error)
            self._fail(queued, error)
        finally:
            job.watch(None)
            self._upkeep.report_gallery()
            if queued.keep and (problem := self._backlog.problem):
                warning = Problem.of(f"the gallery cannot be written ({problem}); the pictures go there once it can")
                queued.warnings.append(warning)
            with self._lock:
                if queued.client is None:
                    self._late_warnings.extend((queued.id, each) for each in job.warnings)
                del self._jobs[queued.id]
            queued.outcome.set_result(outcome)
        if not queued.keep and outcome.error is None:
            queued.stored.remove()  # only now, so that the caller does not wait for the disk

    def _fail(self, queued: ServerJob, error: BaseException) -> None:
        cancelled = isinstance(error, Cancelled)
        self.metrics.record_unfinished("cancelled" if cancelled else "failed", len(queued.job.finished()))
        expected = error if isinstance(error, SdnetError) else SdnetError(BUG)
        if not cancelled:
            log.error("job %d failed: %s", queued.id, error, exc_info=None if error is expected else error)
        if self.stopping:
            queued.note(drawing=False)
        elif queued.restored and not cancelled:
            self._restorer.hold(queued.stored, expected.problem)
        else:
            queued.stored.remove()
            if not cancelled and queued.client is None:
                with self._lock:
                    self._failures.append(FailedJob(queued.id, queued.job.options.prompt, expected.problem))


def _write_whole(stored: StoredJob, options: Options, request: Request) -> None:
    """Store a job with all that was settled when it was accepted, so that a restart draws the same pictures."""
    drawn = request.options
    settled = replace(options, seed=drawn.seed, subseed=drawn.subseed, prompt_files=called_by(request))
    picks = [] if request.series.is_plain_batch else [cell.picks for cell in request.series.cells]
    stored.write(with_absolute_paths(settled), picks, used_by(request))  # The next server may run in another folder.
