"""Draws every row of a job file into a folder, once."""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import queue
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from sdnet.cluster import NoWorker
from sdnet.families import ModelError
from sdnet.farm import jobfile
from sdnet.farm.engine import Drawn, Engine
from sdnet.farm.journal import Claim, Journal, JournalError
from sdnet.farm.ownership import is_copy_of
from sdnet.farm.sheet import write_contact_sheets, write_manifest
from sdnet.options import Options
from sdnet.pictures.writing import write_if_absent
from sdnet.remote import WorkerUnreachable
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import write_atomically

TICK_SECONDS = 0.25
_SLUG_BYTES = 60
# These say where and how a picture is computed, not what it shows. Changing them draws nothing again.
_INCIDENTAL = ("place", "split", "failover", "output", "batch-count", "conv-direct", "flash-attn")
_INPUT_PICTURES = ("ref-image", "init-img", "mask", "control-image")
_BAD_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)  # the disk refuses this name, and would take another
log = logging.getLogger(__name__)


@dataclass
class Tally:
    drawn: int = 0
    kept: int = 0  # finished by an earlier run
    failed: int = 0
    by_worker: dict[str, int] = field(default_factory=dict)
    manifest: Path | None = None


class Listener:
    """Called on the thread that runs the batch."""

    def progress(self, tally: Tally, activity: Callable[[], str]) -> None:
        """After each picture, and a few times a second."""

    def failed(self, line: int, message: str) -> None:
        """A row, or one picture of it, cannot be drawn. The rest go on."""


@lru_cache(256)
def _file_digest(path: str, _size: int, _modified: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _contents(value: Any) -> Any:
    """An input picture counts by what it holds: editing it draws again, and moving it does not."""
    if isinstance(value, list):
        return [_contents(each) for each in value]
    with suppress(OSError, ValueError):  # the pipeline will say what is wrong with it
        if os.path.isfile(value):
            status = os.stat(value)
            return _file_digest(os.fspath(value), status.st_size, status.st_mtime_ns)
    return value


def request_key(options: Options, output: str | None) -> str:
    given = {flag: value for flag, value in options.to_dict().items() if flag not in _INCIDENTAL}
    given |= {flag: _contents(given[flag]) for flag in _INPUT_PICTURES if flag in given}
    return hashlib.sha256(json.dumps([given, output], sort_keys=True, default=str).encode()).hexdigest()[:32]


def _slug(prompt: str) -> str:
    words = "-".join(re.findall(r"[^\W_]+", prompt[:200].lower()))
    return words.encode()[:_SLUG_BYTES].decode(errors="ignore").rstrip("-")


def _pictures(job: jobfile.Job) -> Iterator[tuple[Options, str | None]]:
    """A row with a batch count is that many pictures, which may go to different workers."""
    options, count = job.options, job.options.batch_count
    stem = re.sub(r"\.(png|jpe?g|webp)$", "", job.output, flags=re.IGNORECASE) if job.output else None
    if stem and stem.lower().startswith("contact-sheet"):
        stem = f"picture-{stem}"
    for index in range(count):
        seed = options.seed + index if options.seed >= 0 else -1
        same = count == 1 and seed == options.seed and options.output is None
        one = options if same else replace(options, seed=seed, batch_count=1, output=None)
        yield one, f"{stem}_{index + 1}" if stem and index else stem


def explained(error: BaseException) -> str:
    """One row that meets a bug must not end a night's work."""
    if isinstance(error, SdnetError | OSError):
        return str(error)
    log.debug("the error came from here", exc_info=error)
    return "this machine ran out of memory" if isinstance(error, MemoryError) else f"{error!r:.300}; -v shows where"


def _write(path: Path, png: bytes) -> bool:
    """False if another file has the name."""
    try:
        if not is_copy_of(path, png):
            return write_if_absent(path, png)
        write_atomically(path, png)
    except OSError as error:
        kind = SdnetError if error.errno in _BAD_NAME else JournalError
        raise kind(f"cannot write {path}: {error.strerror}") from error
    return True


class _Batch:
    def __init__(self, journal: Journal, open_engine: Callable[[], Engine], listener: Listener) -> None:
        self.tally = Tally()
        self._journal, self._open_engine, self._listener = journal, open_engine, listener
        self._engine: Engine | None = None
        self._outcomes: queue.SimpleQueue[tuple[int, Claim, Drawn | BaseException, bool]] = queue.SimpleQueue()
        self._unfinished = 0
        self._told = 0.0
        self._bad_models: dict[tuple[object, ...], str] = {}

    def run(self, rows: Iterable[jobfile.Job | jobfile.BadRow]) -> None:
        try:
            unreadable = self._begin_all(iter(rows))
            if self._engine:
                self._engine.drain()
            while self._unfinished:
                self._collect(wait=True)
            if unreadable:
                raise unreadable
        finally:
            try:
                if self._engine:
                    self._engine.close()
            finally:
                self._keep_last_pictures()

    def _begin_all(self, rows: Iterator[jobfile.Job | jobfile.BadRow]) -> SdnetError | None:
        """Why the rest of the job file cannot be read, if it cannot. The rows before that are still drawn."""
        while True:
            try:
                row = next(rows, None)
            except SdnetError as error:
                return error
            if row is None:
                return None
            if isinstance(row, jobfile.BadRow):
                self._journal.refused(row.line, row.message)
                self._fail(row.line, row.message)
                continue
            for options, stem in _pictures(row):
                self._collect(wait=False)
                while self._engine and self._unfinished >= self._engine.capacity:
                    self._collect(wait=True)
                self._begin(row.line, options, stem)

    def _begin(self, line: int, options: Options, stem: str | None) -> None:
        seed = options.seed if options.seed >= 0 else secrets.randbits(32)
        prompt = options.prompt.encode(errors="replace").decode()
        key = request_key(options, stem)
        claim = self._journal.claim(line, prompt, key, seed, stem or _slug(prompt), numbered=not stem)
        if claim.finished:
            self.tally.kept += 1
            return
        # Looking for a model that is not there can take seconds, and ten thousand rows may name it.
        files = (*options.model_files, options.lora, *(unit.model for unit in options.controls))
        problem = self._bad_models.get(files)
        if problem is None:
            self._engine = self._engine or self._open_engine()
            try:
                future = self._engine.draw(options if options.seed == claim.seed else replace(options, seed=claim.seed))
            except (NoWorker, WorkerUnreachable):
                raise
            except Exception as error:
                problem = explained(error)
                prompts_name_files = options.embd_dir or "<" in options.prompt + options.negative_prompt
                if isinstance(error, ModelError) and not prompts_name_files and len(self._bad_models) < 256:
                    self._bad_models[files] = problem
            else:
                self._unfinished += 1
                future.add_done_callback(partial(self._save, line, claim))
                return
        self._journal.failed(claim, problem)
        self._fail(line, problem)

    def _save(self, line: int, claim: Claim, future: Future[Drawn]) -> None:
        """On the engine's thread, so that a finished picture reaches the disk even while this one reads a model."""
        try:
            drawn = future.result()
            self._outcomes.put((line, claim, drawn, _write(claim.path, drawn.png)))
        except BaseException as error:
            self._outcomes.put((line, claim, error, False))

    def _collect(self, *, wait: bool) -> None:
        with suppress(queue.Empty):
            line, claim, outcome, written = self._outcomes.get(wait, TICK_SECONDS)
            self._unfinished -= 1
            self._told = 0.0
            try:
                if isinstance(outcome, BaseException):
                    raise outcome
                self._finish(claim, outcome, written)
            except (NoWorker, JournalError):
                raise
            except Exception as error:
                self._journal.failed(claim, problem := explained(error))
                self._fail(line, problem)
        if time.monotonic() - self._told >= TICK_SECONDS:
            self._told = time.monotonic()
            self._listener.progress(self.tally, self._engine.activity if self._engine else str)

    def _finish(self, claim: Claim, drawn: Drawn, written: bool) -> None:
        while not written:
            log.warning("%s was not drawn by this farm, so it is kept", claim.path)
            claim = self._journal.renamed(claim)
            written = _write(claim.path, drawn.png)
        self._journal.finished(claim, drawn.workers, drawn.seconds)
        self.tally.drawn += 1
        for name in drawn.workers:
            self.tally.by_worker[name] = self.tally.by_worker.get(name, 0) + 1

    def _fail(self, line: int, message: str) -> None:
        self.tally.failed += 1
        self._listener.failed(line, message)

    def _keep_last_pictures(self) -> None:
        with suppress(SdnetError):
            while not self._outcomes.empty():
                _, claim, outcome, written = self._outcomes.get()
                if isinstance(outcome, Drawn):
                    self._finish(claim, outcome, written)


def run_batch(
    rows: Iterable[jobfile.Job | jobfile.BadRow],
    folder: Path,
    open_engine: Callable[[], Engine],
    listener: Listener | None = None,
) -> Tally:
    """The engine is opened only if there is something to draw. A run that is stopped writes no manifest."""
    with Journal(folder) as journal:
        batch = _Batch(journal, open_engine, listener or Listener())
        batch.run(rows)
        if batch.tally.drawn or batch.tally.kept:  # so that a mistyped flag does not wipe an earlier run's
            try:
                write_contact_sheets(folder, journal.entries())
                batch.tally.manifest = write_manifest(folder, journal.entries())
            except OSError as error:
                raise JournalError(
                    f"the pictures are in {folder}, but the manifest and contact sheets cannot be written there: "
                    f"{error.strerror}. The same command writes them"
                ) from error
        return batch.tally
