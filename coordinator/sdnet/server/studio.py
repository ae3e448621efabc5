"""What both the API and the page act on: the scheduler's jobs, the settings and the gallery."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from sdnet.families.interface import Defaults
from sdnet.farm import Busy, Job, Notice, Scheduler
from sdnet.farm.job import parts_of
from sdnet.options import Options
from sdnet.pipeline.pipeline import Pipeline
from sdnet.pipeline.prepare import Prepared
from sdnet.pipeline.request import PreparedSeries
from sdnet.series import replaying
from sdnet.server.backlog import Backlog
from sdnet.server.gallery import Gallery, NotFound
from sdnet.server.limits import check_count, check_pixels
from sdnet.server.metrics import Metrics
from sdnet.server.notices import Notices, title_of
from sdnet.server.redaction import Redactor
from sdnet.server.remarks import warnings_heard
from sdnet.server.restarts import MOST_CRASHES, Restorer
from sdnet.server.same_files import called_by, prepared_as_before, used_by
from sdnet.server.schemas import Drawing
from sdnet.server.settings import Settings
from sdnet.server.store import Store, StoredJob
from sdnet.server.tickets import Ended, Outcome, Ticket
from sdnet.server.translate import translate
from sdnet.server.upkeep import Upkeep
from sdnet.server.uploads import Uploads
from sdnet.server.varying import with_library_axes
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.home import home

log = logging.getLogger(__name__)

FAILURES_KEPT = 8
REQUEST_IDS_KEPT = 1024
SETTLE_SECONDS = 2.0  # for a job that was stopped to hand over the pictures that it had finished
BUG = "sdnet met a bug; the server's log has the details"


class Failure(NamedTuple):
    id: int
    prompt: str
    error: str


class Studio:
    """Thread-safe. Jobs and notices draw their ids from one count, which only rises.

    It starts at the time in milliseconds, or after the stored ids if the clock has gone back.
    """

    def __init__(
        self, pipeline: Pipeline, settings: Settings, gallery: Gallery, store: Store, *, queue_size: int
    ) -> None:
        self.settings, self.library, self.gallery = settings, settings.library, gallery
        ids = itertools.count(max(time.time_ns() // 1_000_000, store.last_id() + 1))
        self.scheduler = Scheduler(pipeline, queue_size=queue_size, ids=ids)
        self.metrics = Metrics(self.scheduler)
        self.stopping = False  # from then on, a job that ends unfinished stays stored
        self._pipeline, self._store, self._notices = pipeline, store, Notices(ids)
        self.uploads = Uploads(home() / "uploads")
        self._backlog = Backlog(gallery, store, ids)
        self.redacted = Redactor()  # every message for a client goes through it
        self.redacted.add(gallery.folder, "the gallery")
        self.redacted.add_options(settings.options)
        self._upkeep = Upkeep(gallery, self._backlog, self.uploads, self._notices, self._stored_jobs)
        self._restorer = Restorer(store, gallery, self._notices, self._resume)
        self._tickets: dict[int, Ticket] = {}
        self._requests: dict[str, Ticket | Ended] = {}
        self._failures: deque[Failure] = deque(maxlen=FAILURES_KEPT)
        self._lock, self._page_lock = threading.Lock(), threading.Lock()
        # Encoding and saving must not hold up the scheduler's threads.
        self._finisher = ThreadPoolExecutor(4, "sdnet-finish")

    def defaults(self, model: str | None = None) -> Options:
        """What an empty request would draw with, every default filled in. It raises if the model cannot be loaded."""
        return self._prepare(self.settings.overridden({"sd_model_checkpoint": model})).options

    def restore(self) -> None:
        """Take up the jobs that were unfinished when the server last stopped, and begin to look after the disks."""
        self._upkeep.start()
        self._restorer.restore()
        self._pipeline.cluster.roster.subscribe(self._restorer.retry)

    def submit(self, request: Drawing, client: str | None) -> Ticket:
        """Raises `Busy`, or whatever is wrong with the request."""
        settings = self.settings.for_request()
        with warnings_heard() as heard:
            ticket = self.submit_request(
                lambda: translate(request, settings, self.model_defaults),
                client,
                keep=client is None or request.save_images,
            )
        ticket.warnings[:0] = map(self.redacted, heard)
        if not request.override_settings_restore_afterwards:
            self.settings.update(request.override_settings)
        return ticket

    def submit_options(self, options: Options, request_id: str | None = None) -> Ticket | Ended:
        """A job of the page. A `request_id` that was seen before queues nothing, and gives that job."""
        with self._page_lock:
            if request_id and (known := self._requests.get(request_id)):
                return known
            return self.submit_request(lambda: options, None, keep=True, request_id=request_id)

    def submit_request(
        self,
        read: Callable[[], Options],
        client: str | None,
        *,
        keep: bool = False,
        request_id: str | None = None,
        admitted: bool = False,
    ) -> Ticket:
        """`read` is called only if there is room, which spares decoding pictures that would be turned away.

        A further job of a request that was `admitted` finds room in any case.
        """
        with self._counting_busy():
            if not admitted:
                self.scheduler.check_room()
            if keep:
                self._backlog.check_room()
            options = self.settings.applicable(with_library_axes(read(), self.settings.for_request().library))
            check_count(options)
            prepared = self._pipeline.prepare(options)
            check_pixels(prepared.sizes, bool(options.vary))
            # A caller who waits gets the pictures whatever the gallery does, so only the page's jobs are held.
            hold = self._gallery_is_blocked if client is None else None
            job = self.scheduler.submit(prepared, admitted=admitted, hold=hold)
        stored = self._store.new(job.id, title_of(options), client, request_id)
        seeded = replace(options, seed=job.options.seed, subseed=job.options.subseed, prompt_files=called_by(prepared))
        cells = prepared.series.cells if keep and isinstance(prepared, PreparedSeries) else []
        try:
            stored.write(seeded if keep else None, [cell.picks for cell in cells], used_by(prepared) if keep else ())
        except OSError as problem:
            self._upkeep.report_queue(problem)
        return self._follow(Ticket(job, stored, client, keep))

    def tickets(self) -> list[Ticket]:
        """Unfinished, oldest first."""
        with self._lock:
            return sorted(self._tickets.values(), key=lambda ticket: ticket.id)

    def ticket(self, id: int) -> Ticket:
        if ticket := self._tickets.get(id):
            return ticket
        raise NotFound(f"job {id} has ended, or never was")

    def failures(self) -> list[Failure]:
        """Of the page's latest jobs, which nobody waits on to hear the error."""
        with self._lock:
            return list(self._failures)

    def notices(self) -> list[Notice]:
        """Who was lost and where its work went, and what a restart did to the queue. Oldest first."""
        return sorted([*self._notices.all(), *self.scheduler.losses.notices()])

    def dismiss(self, id: int) -> None:
        """Cancel a job, or forget a failure or a notice."""
        with self._lock:
            self._failures = deque((each for each in self._failures if each.id != id), FAILURES_KEPT)
        self._notices.dismiss(id)
        self.scheduler.losses.dismiss(id)
        if ticket := self._tickets.get(id):
            ticket.stored.remove()  # first, so that no restart brings it back
            ticket.job.cancel()

    def stop(self) -> None:
        """End every job, and leave it stored."""
        self.stopping = True
        self.scheduler.close()

    def close(self) -> None:
        self.stop()
        self._finisher.shutdown()
        self._upkeep.close()
        self._backlog.close()

    def _gallery_is_blocked(self) -> bool:
        return bool(self._backlog.problem)

    def _stored_jobs(self) -> list[StoredJob]:
        return [ticket.stored for ticket in self.tickets()]

    @contextmanager
    def _counting_busy(self) -> Iterator[None]:
        try:
            yield
        except Busy:
            self.metrics.jobs.labels("busy").inc()
            raise

    def model_defaults(self, options: Options) -> Defaults:
        return self._prepare(options).model.defaults

    def _prepare(self, defaults: Options) -> Prepared:
        [first, *_] = parts_of(self._pipeline.prepare(self.settings.applicable(defaults)))  # they may hold wildcards
        assert isinstance(first, Prepared)
        return first

    def _resume(self, stored: StoredJob, options: Options, skipped: int) -> None:
        now = self.settings.options  # where to draw is for the server that runs to say
        options = replace(options, place=now.place, split=now.split, failover=now.failover)
        alone = stored.entry.crashes >= MOST_CRASHES - 1
        self.redacted.add_options(options)  # the server that stored it may have had other folders
        with replaying(stored.entry.picks[skipped:]):
            prepared = prepared_as_before(self._pipeline, options, stored.entry.files)
        hold = self._gallery_is_blocked
        job = self.scheduler.submit(prepared, id=stored.entry.id, admitted=True, alone=alone, hold=hold)
        self._follow(Ticket(job, stored, None, keep=True, restored=True, skipped=skipped))

    def _follow(self, ticket: Ticket) -> Ticket:
        ticket.outcome.set_running_or_notify_cancel()  # so that no waiter can cancel it
        with self._lock:
            self._tickets[ticket.id] = ticket
            self._remember(ticket, ticket)

        def collect_later() -> None:
            self._finisher.submit(self._collect, ticket)

        def finish_later(_: Job) -> None:
            self._finisher.submit(self._finish, ticket)

        ticket.job.watch(collect_later)
        ticket.job.add_done_callback(finish_later)
        return ticket

    def _remember(self, ticket: Ticket, answer: Ticket | Ended) -> None:
        if request_id := ticket.stored.entry.request_id:
            self._requests[request_id] = answer
            if len(self._requests) > REQUEST_IDS_KEPT:
                del self._requests[next(iter(self._requests))]

    def _collect(self, ticket: Ticket) -> None:
        try:
            ticket.collect(self._backlog)
        except Exception as error:
            ticket.job.finish(error)

    def _finish(self, ticket: Ticket) -> None:
        job, outcome = ticket.job, Outcome([])
        try:
            if job.state != "done":
                job.settle(SETTLE_SECONDS)
            outcome = ticket.collect(self._backlog)
            result = job.result()
            outcome = ticket.collect(self._backlog, result.grid)
            self.metrics.record(result, time.monotonic() - ticket.submitted)
            self._backlog.when_on_disk(ticket.stored.remove)  # until then, a restart must draw it again
        except BaseException as error:
            outcome = outcome._replace(error=error)
            self._fail(ticket, error)
        finally:
            job.watch(None)
            self._upkeep.report_gallery()
            if ticket.keep and (problem := self._backlog.problem):
                ticket.warnings.append(f"the gallery cannot be written ({problem}); the pictures go there once it can")
            with self._lock:
                del self._tickets[ticket.id]
                self._remember(ticket, Ended(ticket.id, ticket.kept, ticket.restored))
            ticket.outcome.set_result(outcome)

    def _fail(self, ticket: Ticket, error: BaseException) -> None:
        cancelled, expected = isinstance(error, Cancelled), isinstance(error, SdnetError)
        self.metrics.record_unfinished("cancelled" if cancelled else "failed", len(ticket.job.finished()))
        if not cancelled:
            log.error("job %d failed: %s", ticket.id, error, exc_info=None if expected else error)
        text = str(error) if expected else BUG
        if self.stopping:
            ticket.note(drawing=False)
        elif ticket.restored and not cancelled:
            self._restorer.hold(ticket.stored, text)
        else:
            ticket.stored.remove()
            if not cancelled and ticket.client is None:
                with self._lock:
                    self._failures.append(Failure(ticket.id, ticket.job.options.prompt, text))
