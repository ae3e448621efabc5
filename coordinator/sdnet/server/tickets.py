"""A job of the server's, and what becomes of its pictures."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sdnet.farm import Job
from sdnet.pipeline.result import Picture
from sdnet.server.gallery import Gallery
from sdnet.server.store import StoredJob
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)


class Finished(NamedTuple):
    picture: Picture
    png: bytes


class Outcome(NamedTuple):
    """What an API caller is answered with. Pictures may come with an error."""

    pictures: list[Finished]
    grid: Finished | None = None
    error: BaseException | None = None


class Ended(NamedTuple):
    """Stands in for a ticket whose job is over, so that its pictures need not stay in memory."""

    id: int
    kept: int
    restored: bool


@dataclass(eq=False)
class Ticket:
    """A job, and who waits for it."""

    job: Job
    stored: StoredJob
    client: str | None  # the address of an API caller; None for the page's jobs and for restored ones
    keep: bool  # in the gallery
    restored: bool = False
    skipped: int = 0  # pictures at the start of the batch that were finished before a restart, and are not in `job`
    warnings: list[str] = field(default_factory=list)  # for an API caller
    submitted: float = field(default_factory=time.monotonic)
    outcome: Future[Outcome] = field(default_factory=Future)
    _encoded: dict[int, Finished] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def id(self) -> int:
        """Never used again, even after a restart."""
        return self.job.id

    @property
    def total(self) -> int:
        """Its pictures, without the grid."""
        return self.skipped + self.job.prepared.pictures

    @property
    def kept(self) -> int:
        """Those that are in the gallery."""
        return sum(index < self.total for index in self.stored.entry.kept)

    def collect(self, gallery: Gallery, grid: Picture | None = None) -> Outcome:
        """Take in what has been finished since the last call. Raises if nobody would get a picture."""
        with self._lock:
            drawing = self.job.state == "running"
            if self.keep and drawing != self.stored.entry.drawing:
                self.note(drawing=drawing)
            for index, picture in self.job.finished().items():
                self._take(self.skipped + index, picture, gallery)
            if grid:
                self._take(self.total, grid, gallery)
            pictures = [each for index, each in sorted(self._encoded.items()) if index < self.total]
            return Outcome(pictures, self._encoded.get(self.total))

    def note(self, **changes: Any) -> None:
        try:
            self.stored.update(**changes)
        except OSError as problem:
            log.warning("the progress of job %d cannot be stored: %s", self.id, problem.strerror)

    def _take(self, index: int, picture: Picture, gallery: Gallery) -> None:
        if index in self._encoded or index in self.stored.entry.kept:
            return
        png = picture.png()
        if self.client is not None:
            self._encoded[index] = Finished(picture, png)
        if not self.keep:
            return
        self.note(adding=(index, hashlib.sha256(png).hexdigest()))
        try:
            gallery.add(png, picture.seed)
        except SdnetError as error:
            if self.client is None:
                raise
            log.error("%s", error)  # the caller still gets its pictures
        else:
            self.note(kept=[*self.stored.entry.kept, index], adding=None, crashes=0)
