"""What both the API and the page act on: the scheduler's jobs, the settings and the gallery."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

from sdnet import pictures
from sdnet.families.interface import Defaults
from sdnet.farm import Busy, Job, Scheduler
from sdnet.options import Options
from sdnet.pipeline.pipeline import Pipeline
from sdnet.pipeline.result import Picture
from sdnet.server.gallery import Gallery, NotFound
from sdnet.server.metrics import Metrics
from sdnet.server.schemas import Drawing
from sdnet.server.settings import Settings
from sdnet.server.translate import Order, translate
from sdnet_proto.errors import Cancelled, SdnetError

log = logging.getLogger(__name__)

FAILURES_KEPT = 8


class Finished(NamedTuple):
    png: bytes
    seed: int
    parameters: str


class Failure(NamedTuple):
    id: int
    prompt: str
    error: str


@dataclass(eq=False)
class Ticket:
    """A job, and who waits for it."""

    job: Job
    order: Order
    client: str | None  # the address of an API caller; None for the page's jobs
    keep: bool  # in the gallery
    submitted: float = field(default_factory=time.monotonic)
    pictures: Future[list[Finished]] = field(default_factory=Future)


class Studio:
    """Thread-safe."""

    def __init__(self, pipeline: Pipeline, settings: Settings, gallery: Gallery, *, queue_size: int) -> None:
        self.settings, self.library, self.gallery = settings, settings.library, gallery
        self.scheduler = Scheduler(pipeline, queue_size=queue_size)
        self.metrics = Metrics(self.scheduler)
        self._pipeline = pipeline
        self._tickets: dict[int, Ticket] = {}
        self._failures: deque[Failure] = deque(maxlen=FAILURES_KEPT)
        self._lock = threading.Lock()
        # Encoding and saving must not hold up the scheduler's threads.
        self._finisher = ThreadPoolExecutor(2, "sdnet-finish")

    def defaults(self, model: str | None = None) -> Options:
        """What an empty request would draw with, every default filled in. It raises if the model cannot be loaded."""
        return self._pipeline.prepare(self.settings.overridden({"sd_model_checkpoint": model})).options

    def submit(self, request: Drawing, client: str | None) -> Ticket:
        """Raises `Busy`, or whatever is wrong with the request."""
        try:
            # The scheduler has the last word. Asking first spares decoding pictures that would be turned away.
            if sum(ticket.job.state == "queued" for ticket in self.tickets()) >= self.scheduler.queue_size:
                raise Busy(f"busy: {self.scheduler.queue_size} requests are waiting already; try again later")
            order = translate(request, self.settings, self._model_defaults)
            job = self.scheduler.submit(order.options)
        except Busy:
            self.metrics.jobs.labels("busy").inc()
            raise
        if not request.override_settings_restore_afterwards:
            self.settings.update(request.override_settings)
        ticket = Ticket(job, order, client, keep=client is None or request.save_images)
        ticket.pictures.set_running_or_notify_cancel()  # so that no waiter can cancel it
        with self._lock:
            self._tickets[job.id] = ticket

        def finish_later(_: Job) -> None:
            self._finisher.submit(self._finish, ticket)

        job.add_done_callback(finish_later)
        return ticket

    def tickets(self) -> list[Ticket]:
        """Unfinished, oldest first."""
        with self._lock:
            return list(self._tickets.values())

    def ticket(self, id: int) -> Ticket:
        if ticket := self._tickets.get(id):
            return ticket
        raise NotFound(f"job {id} has ended, or never was")

    def failures(self) -> list[Failure]:
        """Of the page's latest jobs, which nobody waits on to hear the error."""
        with self._lock:
            return list(self._failures)

    def dismiss(self, id: int) -> None:
        """Cancel a job, or forget that it failed."""
        with self._lock:
            self._failures = deque((each for each in self._failures if each.id != id), FAILURES_KEPT)
        if ticket := self._tickets.get(id):
            ticket.job.cancel()

    def unfinished_picture(self, ticket: Ticket) -> list[Finished]:
        """What an interrupted job had come to, since A1111's clients expect a picture even then."""
        options, preview = ticket.job.options, ticket.job.preview()
        if preview is None or not options.width or not options.height:
            return []
        picture = preview.resize((options.width, options.height), Image.Resampling.BICUBIC)
        if ticket.order.paste:
            picture = ticket.order.paste(picture)
        return [Finished(pictures.encode_picture(picture), options.seed, "")]

    def close(self) -> None:
        self.scheduler.close()
        self._finisher.shutdown()

    def _model_defaults(self, options: Options) -> Defaults:
        return self._pipeline.prepare(options).model.defaults

    def _finish(self, ticket: Ticket) -> None:
        job = ticket.job
        try:
            result = job.result()
            finished = [_encode(picture, ticket.order) for picture in result.pictures]
            if ticket.keep:
                self._keep(finished, ticket)
            self.metrics.record(result, time.monotonic() - ticket.submitted)
        except BaseException as error:
            self._fail(ticket, error)
        else:
            ticket.pictures.set_result(finished)
        finally:
            with self._lock:
                del self._tickets[job.id]

    def _keep(self, finished: list[Finished], ticket: Ticket) -> None:
        try:
            for picture in finished:
                self.gallery.add(picture.png, picture.seed)
        except SdnetError as error:
            if ticket.client is None:
                raise
            log.error("%s", error)  # the caller still gets its pictures

    def _fail(self, ticket: Ticket, error: BaseException) -> None:
        cancelled, expected = isinstance(error, Cancelled), isinstance(error, SdnetError)
        self.metrics.jobs.labels("cancelled" if cancelled else "failed").inc()
        if not cancelled:
            log.error("job %d failed: %s", ticket.job.id, error, exc_info=None if expected else error)
        if not cancelled and ticket.client is None:
            text = str(error) if expected else "sdnet met a bug; the server's log has the details"
            with self._lock:
                self._failures.append(Failure(ticket.job.id, ticket.job.options.prompt, text))
        ticket.pictures.set_exception(error)


def _encode(picture: Picture, order: Order) -> Finished:
    if order.paste is None:
        return Finished(picture.png(), picture.seed, picture.parameters)
    # Without sdnet's record, which would describe only the part that was drawn.
    parameters = None if order.options.disable_image_metadata else picture.parameters
    png = pictures.encode_picture(order.paste(picture.image), parameters=parameters)
    return Finished(png, picture.seed, picture.parameters)
