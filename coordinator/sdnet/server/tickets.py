"""A job of the server's, and what becomes of its pictures."""

from __future__ import annotations

import hashlib
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sdnet.farm import Job
from sdnet.pipeline.result import Picture
from sdnet.server.backlog import Backlog
from sdnet.server.store import StoredJob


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
    _taken: set[int] = field(default_factory=set)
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
        """Those that are in the gallery, or wait on disk for it."""
        return sum(index < self.total for index in self.stored.entry.kept)

    def collect(self, backlog: Backlog, grid: Picture | None = None) -> Outcome:
        """Take in what has been finished since the last call."""
        with self._lock:
            drawing = self.job.state == "running"
            if self.keep and drawing != self.stored.entry.drawing:
                self.note(drawing=drawing)
            for index, picture in self.job.finished().items():
                self._take(self.skipped + index, picture, backlog)
            if grid:
                self._take(self.total, grid, backlog)
            pictures = [each for index, each in sorted(self._encoded.items()) if index < self.total]
            return Outcome(pictures, self._encoded.get(self.total))

    def note(self, **changes: Any) -> None:
        with suppress(OSError):  # `Upkeep` tries again, and says so if that fails too
            self.stored.update(**changes)

    def _take(self, index: int, picture: Picture, backlog: Backlog) -> None:
        if index in self._taken or index in self.stored.entry.kept:
            return
        png = picture.png()
        self._taken.add(index)
        if self.client is not None:
            self._encoded[index] = Finished(picture, png)
        if self.keep:
            self.note(adding=(index, hashlib.sha256(png).hexdigest()))
            backlog.add(png, picture.seed)
            backlog.when_on_disk(partial(_mark_kept, self.stored, index))


def _mark_kept(stored: StoredJob, index: int) -> None:
    with suppress(OSError):
        stored.mark_kept(index)
