"""The server's side of a job: who asked for it, where it is stored, and what becomes of its pictures."""

from __future__ import annotations

import hashlib
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from sdnet.jobs import Job
from sdnet.pipeline.result import Picture
from sdnet.server.gallery import GalleryBacklog
from sdnet.server.job_store import StoredJob
from sdnet_proto.errors import Problem


class EncodedPicture(NamedTuple):
    picture: Picture
    png: bytes


class JobOutcome(NamedTuple):
    """An API caller is answered with this. A job that failed may still have finished some pictures."""

    pictures: list[EncodedPicture]
    grid: EncodedPicture | None = None
    error: BaseException | None = None


class ServerJob:
    def __init__(
        self, job: Job, stored: StoredJob, client: str | None, keep: bool, restored: bool = False, skipped: int = 0
    ) -> None:
        self.id = job.id  # which is never used again, even after a restart
        self.job = job  # the scheduler's
        self.stored = stored
        self.client = client  # the address of an API caller, or None for the page's jobs and for restored ones
        self.keep = keep  # whether its pictures go to the gallery
        self.restored = restored
        self.total = skipped + job.request.pictures  # without the grid
        self.warnings: list[Problem] = []
        self.submitted = time.monotonic()
        self.outcome: Future[JobOutcome] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._skipped = skipped  # pictures at the start of the batch that were finished before a restart
        self._encoded: dict[int, EncodedPicture] = {}
        self._taken: set[int] = set()
        self._lock = threading.Lock()

    @property
    def kept(self) -> int:
        """The number of its pictures that are in the gallery, or wait on disk for it."""
        return sum(index < self.total for index in self.stored.entry.kept)

    def collect(self, backlog: GalleryBacklog, grid: Picture | None = None) -> JobOutcome:
        """Encode and save the pictures that were finished since the last call."""
        with self._lock:
            drawing = self.job.state == "running"
            if self.keep and drawing != self.stored.entry.drawing:
                self.note(drawing=drawing)
            for index, picture in self.job.finished().items():
                self._take(self._skipped + index, picture, backlog)
            if grid:
                self._take(self.total, grid, backlog)
            pictures = [each for index, each in sorted(self._encoded.items()) if index < self.total]
            return JobOutcome(pictures, self._encoded.get(self.total))

    def note(self, **changes: Any) -> None:
        with suppress(OSError):  # `DiskUpkeep` tries again, and reports it if that fails too
            self.stored.update(**changes)

    def _take(self, index: int, picture: Picture, backlog: GalleryBacklog) -> None:
        if index in self._taken or index in self.stored.entry.kept:
            return
        png = picture.png()
        self._taken.add(index)
        if self.client is not None:
            self._encoded[index] = EncodedPicture(picture, png)
        if self.keep:
            self.note(adding=(index, hashlib.sha256(png).hexdigest()))
            backlog.add(png, picture.seed)
            backlog.when_on_disk(partial(self.stored.mark_kept, index))
