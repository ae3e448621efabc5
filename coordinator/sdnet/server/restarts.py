"""Puts the stored jobs back in the queue with the files that they had, and reports those that cannot go on."""

from __future__ import annotations

import hashlib
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from sdnet.lookup.files import absolute_if_local, files_in
from sdnet.lookup.fingerprints import Fingerprints
from sdnet.options import EMBEDDING, Options, PromptFile
from sdnet.pipeline.pipeline import Pipeline
from sdnet.pipeline.request import Request
from sdnet.server.gallery import Gallery
from sdnet.server.job_store import JobStore, StoredJob, UsedFile
from sdnet.server.messages import Notices, page_phrase
from sdnet.words import listed
from sdnet_proto.errors import Cancelled, Problem, SdnetError

log = logging.getLogger(__name__)

MOST_CRASHES = 3  # For the last try the job is drawn alone, so that no other job is blamed.
_NEWEST = 16  # pictures of the gallery, among which is the one that was being added
_JOBS_IN_A_NOTICE = 20

# It takes what is left to draw and the number of pictures that this skips, and gives the job's outcome.
Resume = Callable[[StoredJob, Options, int], Future]


class Restorer:
    """A job that is refused stays stored until its notice is dismissed, and is tried again when a worker joins."""

    def __init__(self, store: JobStore, gallery: Gallery, notices: Notices, resume: Resume) -> None:
        self._store = store
        self._gallery = gallery
        self._notices = notices
        self._resume = resume
        self._refused: dict[StoredJob, int] = {}  # each with the id of its notice
        self._lock = threading.Lock()

    def restore(self) -> None:
        jobs = self._store.jobs()
        for problem in self._store.problems:
            self._notices.add(problem)
        with self._lock:
            outcomes = [self._recover(job) for job in jobs if job.entry.options is not None]
        if resumed := [outcome for outcome in outcomes if outcome]:
            self._report_resumed(resumed)
        self._drop([job for job in jobs if job.entry.options is None])
        self._report_strays()

    def retry(self) -> None:
        """Try the refused jobs again, on another thread."""

        def retry() -> None:
            with self._lock:
                for job, notice in list(self._refused.items()):
                    del self._refused[job]
                    if self._notices.withdraw(notice):
                        self._submit(job)

        if self._refused:
            threading.Thread(target=retry, name="sdnet-restore", daemon=True).start()

    def hold(self, job: StoredJob, problem: Problem) -> int:
        """Report a job that cannot be drawn now, and return the notice's id."""

        def text(reason: str) -> str:
            return (
                f"The job for {job.entry.title} from before the restart cannot be drawn now: {reason}. "
                "It is kept for the next start, unless this is dismissed."
            )

        return self._notices.add(text(page_phrase(problem)), job.remove, logged=text(str(problem)))

    def _report_resumed(self, outcomes: list[Future]) -> None:
        """The notice goes when the last of these jobs has ended, however it ends."""
        counted = "1 unfinished job is" if len(outcomes) == 1 else f"{len(outcomes)} unfinished jobs are"
        notice = self._notices.add(f"The server was restarted, and {counted} back in the queue.")

        def withdraw_if_over(_: Future) -> None:
            if all(outcome.done() for outcome in outcomes):
                self._notices.withdraw(notice)

        for outcome in outcomes:
            outcome.add_done_callback(withdraw_if_over)

    def _recover(self, job: StoredJob) -> Future | None:
        entry = job.entry
        kept = entry.kept
        crashes = entry.crashes + 1 if entry.drawing else entry.crashes
        if entry.adding and self._is_saved(entry.adding[1]):
            kept = [*kept, entry.adding[0]]
        with suppress(OSError):
            job.update(kept=kept, adding=None, crashes=crashes, drawing=False)
        if crashes < MOST_CRASHES:
            return self._submit(job)
        self._notices.add(
            f"The server died {crashes} times while it drew {entry.title}, so that job is not tried again. "
            f"Its settings and pictures stay in {self._store.database.path} until this is dismissed.",
            job.remove,
        )
        return None

    def _submit(self, job: StoredJob) -> Future | None:
        """Return the job's outcome, if it is back in the queue."""
        try:
            options, skipped = _remainder(job.options(), job.entry.kept)
            if options is None:
                job.remove()
                return None
            with suppress(OSError):
                job.update(drawing=True)  # reading its files may be what ends the server
            return self._resume(job, options, skipped)
        except BaseException as error:
            with suppress(OSError):
                job.update(drawing=False)
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, SdnetError):
                log.exception("job %d cannot be restored", job.entry.id)
            if not isinstance(error, Cancelled):
                problem = error.problem if isinstance(error, SdnetError) else Problem.of(str(error))
                self._refused[job] = self.hold(job, problem)
            return None

    def _is_saved(self, digest: str) -> bool:
        newest = [self._gallery.folder / name for name in self._gallery.names()[:_NEWEST]]
        waiting = [file.path for file in self._store.waiting_files()[-_NEWEST:]]
        for path in (*newest, *waiting):
            with suppress(OSError):
                if hashlib.sha256(path.read_bytes()).hexdigest() == digest:
                    return True
        return False

    def _drop(self, jobs: list[StoredJob]) -> None:
        for first in range(0, len(jobs), _JOBS_IN_A_NOTICE):
            some = jobs[first : first + _JOBS_IN_A_NOTICE]
            named = listed(f"{job.entry.title} from {job.entry.client}" for job in some)
            self._notices.add(
                f"The restart cut off API requests that had no save_images, so nobody is left to take their "
                f"pictures: {named}. Send them again."
            )
        for job in jobs:
            job.remove()

    def _report_strays(self) -> None:
        for server, entries in self._store.strays.items():
            if not entries:
                continue
            gallery = entries[0].gallery
            port = server.split("-")[1]
            text = f"Another server left {len(entries)} unfinished; they go on when it is started again"
            if gallery == self._store.gallery:
                self._notices.add(f"{text}, with this gallery and --port {port}.")
            else:
                log.warning("%s, with --port %s -o %s.", text, port, gallery)


def _remainder(options: Options, kept: list[int]) -> tuple[Options | None, int]:
    """Return what is left to draw, and how many finished pictures that skips. A grid begins again."""
    if options.vary:
        return options, 0
    skipped = next(index for index in itertools.count() if index not in kept)
    if skipped >= options.batch_count:
        return None, skipped
    seed, subseed = options.seeds(skipped)
    return replace(options, seed=seed, subseed=subseed, batch_count=options.batch_count - skipped), skipped


def called_by(request: Request) -> tuple[PromptFile, ...]:
    """Return the LoRAs and textual inversions that its prompts name."""
    return tuple(dict.fromkeys(each for task in request.tasks for each in task.options.prompt_files))


def used_by(request: Request) -> list[UsedFile]:
    users = {file: task.options for task in request.tasks for file in files_in(task.options)}
    return [
        UsedFile(flag, absolute_if_local(name), Fingerprints(options).of(flag, name))
        for (flag, name), options in users.items()
    ]


def prepared_as_before(pipeline: Pipeline, options: Options, used: Sequence[UsedFile] | None) -> Request:
    """Prepare a stored job, and refuse it if one of its files has changed.

    `options` hold the prompt files that `called_by` gave. `used` is None for a job that was stored without its files.
    """
    request = pipeline.prepare(options)
    if used is None:
        return request
    if new := [each for each in called_by(request) if each.kind == EMBEDDING and each not in options.prompt_files]:
        words = (each._replace(path=None) for each in new)
        return prepared_as_before(pipeline, replace(options, prompt_files=(*options.prompt_files, *words)), used)
    before = {(each.flag, each.path): each.fingerprint for each in used}
    for flag, path, fingerprint in used_by(request):
        if before.get((flag, path)) not in (None, fingerprint):
            raise SdnetError(
                f"{path} holds other weights or settings than when the job was queued", remedy="restore that file"
            )
    return request
