"""Puts the stored jobs back in the queue, and says what became of those that cannot go there."""

from __future__ import annotations

import hashlib
import itertools
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sdnet.farm.losses import listed
from sdnet.options import Options
from sdnet.server.gallery import Gallery
from sdnet.server.notices import Notices
from sdnet.server.store import Store, StoredJob, Unreadable
from sdnet_proto.errors import Cancelled, SdnetError

log = logging.getLogger(__name__)

MOST_CRASHES = 3  # the last of them with the job drawn alone, so that no other is blamed
_NEWEST = 16  # pictures of the gallery, among which is the one that was being added
_NAMED = 20

Resume = Callable[[StoredJob, Options, int], None]  # takes what is left to draw, and the pictures that this skips


class Restorer:
    """A job that is refused stays stored until its notice is dismissed, and is tried again when a worker joins."""

    def __init__(self, store: Store, gallery: Gallery, notices: Notices, resume: Resume) -> None:
        self._store, self._gallery, self._notices, self._resume = store, gallery, notices, resume
        self._refused: dict[StoredJob, int] = {}  # with its notice
        self._lock = threading.Lock()

    def restore(self) -> None:
        resumed, unheard = 0, []
        with self._lock:
            for folder in self._store.jobs():
                try:
                    job = StoredJob.read(folder)
                except Unreadable as problem:
                    self._notices.add(f"A job from before the restart {problem}. It is left as it is, in {folder}.")
                    continue
                if job.entry.options is None:
                    unheard.append(job)
                else:
                    resumed += self._recover(job)
        if resumed:
            jobs = "1 unfinished job is" if resumed == 1 else f"{resumed} unfinished jobs are"
            self._notices.add(f"The server was restarted, and {jobs} back in the queue.")
        self._drop(unheard)
        self._name_strays()

    def retry(self) -> None:
        """Returns at once."""

        def retry() -> None:
            with self._lock:
                for job, notice in list(self._refused.items()):
                    del self._refused[job]
                    if self._notices.withdraw(notice):
                        self._submit(job)

        if self._refused:
            threading.Thread(target=retry, name="sdnet-restore", daemon=True).start()

    def hold(self, job: StoredJob, reason: str) -> int:
        return self._notices.add(
            f"The job for {job.entry.title} from before the restart cannot be drawn now: {reason}. "
            "It is kept for the next start, unless this is dismissed.",
            job.folder,
        )

    def _recover(self, job: StoredJob) -> bool:
        entry = job.entry
        kept, crashes = entry.kept, entry.crashes + entry.drawing
        if entry.adding and self._is_saved(entry.adding[1]):
            kept = [*kept, entry.adding[0]]
        with suppress(OSError):
            job.update(kept=kept, adding=None, crashes=crashes, drawing=False)
        if crashes < MOST_CRASHES:
            return self._submit(job)
        self._notices.add(
            f"The server died {crashes} times while it drew {entry.title}, so that job is not tried again. "
            f"Its settings and pictures are in {job.folder}, until this is dismissed.",
            job.folder,
        )
        return False

    def _submit(self, job: StoredJob) -> bool:
        try:
            options, skipped = _remainder(job.options(), job.entry.kept)
            if options is None:
                job.remove()
                return False
            with suppress(OSError):
                job.update(drawing=True)  # reading its files may be what ends the server
            self._resume(job, options, skipped)
            return True
        except BaseException as error:
            with suppress(OSError):
                job.update(drawing=False)
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, SdnetError):
                log.exception("job %d cannot be restored", job.entry.id)
            if not isinstance(error, Cancelled):
                self._refused[job] = self.hold(job, str(error))
            return False

    def _is_saved(self, digest: str) -> bool:
        newest = [self._gallery.folder / name for name in self._gallery.names()[:_NEWEST]]
        for path in (*newest, *self._store.unsaved_pictures()[-_NEWEST:]):
            with suppress(OSError):
                if hashlib.sha256(path.read_bytes()).hexdigest() == digest:
                    return True
        return False

    def _drop(self, jobs: list[StoredJob]) -> None:
        for first in range(0, len(jobs), _NAMED):
            named = listed(f"{job.entry.title} from {job.entry.client}" for job in jobs[first : first + _NAMED])
            self._notices.add(
                f"The restart cut off API requests that had no save_images, so nobody is left to take their "
                f"pictures: {named}. Send them again."
            )
        for job in jobs:
            job.remove()

    def _name_strays(self) -> None:
        for folder, jobs in itertools.groupby(self._store.strays(), lambda job: job.parent):
            entries = []
            for job in jobs:
                with suppress(Unreadable):
                    entries.append(StoredJob.read(job).entry)
            if entries := [entry for entry in entries if entry.options is not None]:
                gallery, port = entries[0].gallery, folder.name.split("-")[1]
                text = f"Another server left {len(entries)} unfinished; they go on when it is started again"
                if gallery == self._store.gallery:
                    self._notices.add(f"{text}, with this gallery and --port {port}.")
                else:
                    log.warning("%s, with --port %s -o %s.", text, port, gallery)


def _remainder(options: Options, kept: list[int]) -> tuple[Options | None, int]:
    """Without the pictures at the start that are finished. A grid needs them all, so its job begins again."""
    if options.vary:
        return options, 0
    skipped = next(index for index in itertools.count() if index not in kept)
    if skipped >= options.batch_count:
        return None, skipped
    seed, subseed = options.seeds(skipped)
    return replace(options, seed=seed, subseed=subseed, batch_count=options.batch_count - skipped), skipped
