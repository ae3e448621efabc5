"""Draws every row of a job file into a folder, once."""

from __future__ import annotations

import errno
import logging
import queue
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sdnet.cluster import NoWorker
from sdnet.families import ModelError
from sdnet.farm import jobfile
from sdnet.farm.engine import Drawn, Engine
from sdnet.farm.journal import Claim, Journal, JournalError, Request
from sdnet.farm.manifest import listed_before, write_manifest
from sdnet.farm.ownership import is_copy_of
from sdnet.farm.requests import Rows
from sdnet.farm.same_files import SameFiles
from sdnet.farm.sheet import earlier_sheets, write_contact_sheets
from sdnet.options import Options
from sdnet.pictures import encode_picture, read_picture
from sdnet.pictures.writing import write_if_absent
from sdnet.pipeline.prompting import with_a1111_comments
from sdnet.remote import WorkerUnreachable
from sdnet.series import Series
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import write_atomically

TICK_SECONDS = 0.25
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


@dataclass
class _Grid:
    """That of a row with `vary`. It is made when the last of its pictures is there."""

    line: int
    series: Series
    files: dict[int, Path | None] = field(default_factory=dict)  # by claim, in order; None for one that failed
    waiting: int = 0
    claim: Claim | None = None  # made after those of its pictures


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
        self._unrecorded: dict[Claim, tuple[Drawn, bool]] = {}  # Ctrl-C may come after the queue has given one up
        self._unfinished = 0
        self._told = 0.0
        self._rows = Rows(journal)
        self._same_files = SameFiles(journal)
        self._file_lists: dict[int, Callable[[], str]] = {}  # by claim, until it is settled
        self._grids: dict[int, _Grid] = {}  # by the claims that they wait for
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
                self._refuse(row.line, row.message)
            else:
                self._begin_row(row)

    def _begin_row(self, job: jobfile.Job) -> None:
        try:
            row = self._rows.read(job)
        except JournalError:
            raise
        except Exception as error:
            self._refuse(job.line, explained(error))
            return
        grid = _Grid(job.line, row.series) if row.series else None
        for options, request in row.pictures:
            self._collect(wait=False)
            while self._engine and self._unfinished >= self._engine.capacity:
                self._collect(wait=True)
            self._begin(options, request, grid)
        if grid and row.grid:
            grid.claim = self._journal.claim(row.grid, 0)
            self._write_grid(grid)

    def _begin(self, options: Options, request: Request, grid: _Grid | None) -> None:
        line = request.line
        claim = self._journal.claim(request, options.seed if options.seed >= 0 else secrets.randbits(32))
        if grid:
            self._grids[claim.row], grid.files[claim.row] = grid, None
            grid.waiting += 1
        options = with_a1111_comments(options) if claim.a1111_comments else options
        options, used = self._same_files.settle(options, claim.files)
        self._file_lists[claim.row] = partial(self._same_files.drawn, options, used)
        if claim.finished:
            self._note_files(claim)
            self.tally.kept += 1
            self._settle(claim, claim.path)
            return
        # Looking for a model that is not there can take seconds, and ten thousand rows may name it.
        files = (
            *(options.mode, *options.model_files, options.lora, *(unit.model for unit in options.controls)),
            *(options.ip_adapter, options.clip_vision),
            *(options.upscale_model, options.hires and options.hires_upscaler, options.upscalers_dir),
        )
        problem = self._bad_models.get(files)
        if problem is None:
            self._engine = self._engine or self._open_engine()
            try:
                future = self._engine.draw(options if options.seed == claim.seed else replace(options, seed=claim.seed))
            except (NoWorker, WorkerUnreachable):
                raise
            except Exception as error:
                problem = explained(error)
                prompts_name_files = (
                    options.embd_dir or options.prompt_files or "<" in options.prompt + options.negative_prompt
                )
                if isinstance(error, ModelError) and not prompts_name_files and len(self._bad_models) < 256:
                    self._bad_models[files] = problem
            else:
                self._unfinished += 1
                future.add_done_callback(partial(self._save, line, claim))
                return
        self._journal.failed(claim, problem)
        self._fail(line, problem)
        self._settle(claim, None)

    def _save(self, line: int, claim: Claim, future: Future[Drawn]) -> None:
        """On the engine's thread, so that a finished picture reaches the disk even while this one reads a model."""
        try:
            drawn = future.result()
            self._unrecorded[claim] = saved = drawn, _write(claim.path, drawn.png)
            self._outcomes.put((line, claim, *saved))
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
                self._settle(claim, None)
            self._unrecorded.pop(claim, None)
        if time.monotonic() - self._told >= TICK_SECONDS:
            self._told = time.monotonic()
            self._listener.progress(self.tally, self._engine.activity if self._engine else str)

    def _record(self, claim: Claim, drawn: Drawn, written: bool) -> Path:
        while not written:
            log.warning("%s was not drawn by this farm, so it is kept", claim.path)
            claim = self._journal.renamed(claim)
            written = _write(claim.path, drawn.png)
        self._note_files(claim)
        self._journal.finished(claim, drawn.workers, drawn.seconds)
        return claim.path

    def _note_files(self, claim: Claim) -> None:
        """A picture of an earlier release is taken to have been drawn with the files that are there now."""
        if (file_list := self._file_lists.get(claim.row)) and claim.files is None:
            self._journal.note_files(claim, file_list())

    def _finish(self, claim: Claim, drawn: Drawn, written: bool) -> None:
        path = self._record(claim, drawn, written)
        self.tally.drawn += 1
        for name in drawn.workers:
            self.tally.by_worker[name] = self.tally.by_worker.get(name, 0) + 1
        self._settle(claim, path)

    def _settle(self, claim: Claim, file: Path | None) -> None:
        self._file_lists.pop(claim.row, None)
        if grid := self._grids.pop(claim.row, None):
            grid.files[claim.row] = file
            grid.waiting -= 1
            self._write_grid(grid)

    def _write_grid(self, grid: _Grid) -> None:
        if grid.waiting or not grid.claim or grid.claim.finished:
            return
        if len(files := [file for file in grid.files.values() if file]) < len(grid.files):
            log.warning("line %d gets its grid once all its pictures can be drawn", grid.line)
            self._journal.failed(grid.claim, None)
            return
        try:
            picture = grid.series.grid(map(read_picture, files))
            assert picture is not None
            drawn = Drawn(encode_picture(picture), (), 0.0)
            self._record(grid.claim, drawn, _write(grid.claim.path, drawn.png))
        except JournalError:
            raise
        except Exception as error:
            self._journal.failed(grid.claim, None)
            self._refuse(grid.line, f"its grid cannot be made: {explained(error)}")

    def _refuse(self, line: int, message: str) -> None:
        self._journal.refused(line, message)
        self._fail(line, message)

    def _fail(self, line: int, message: str) -> None:
        self.tally.failed += 1
        self._listener.failed(line, message)

    def _keep_last_pictures(self) -> None:
        with suppress(SdnetError):
            for claim, saved in self._unrecorded.copy().items():
                self._finish(claim, *saved)


def run_batch(
    rows: Iterable[jobfile.Job | jobfile.BadRow],
    folder: Path,
    open_engine: Callable[[], Engine],
    listener: Listener | None = None,
) -> Tally:
    """The engine is opened only if there is something to draw. A run that is stopped lists what there is."""
    with Journal(folder) as journal:
        batch = _Batch(journal, open_engine, listener or Listener())
        try:
            batch.run(rows)
        except BaseException:
            try:
                if _write_lists(journal, batch.tally, unfinished=True):
                    log.info("%s lists the pictures so far", batch.tally.manifest)
            except Exception as error:  # what stopped the run matters more
                log.warning("%s", explained(error))
            raise
        if batch.tally.drawn or batch.tally.kept:
            journal.ended()
        _write_lists(journal, batch.tally, unfinished=False)
        return batch.tally


def _write_lists(journal: Journal, tally: Tally, *, unfinished: bool) -> bool:
    if not (tally.drawn or tally.kept):  # so that a mistyped flag does not wipe an earlier run's
        return False
    folder = journal.folder
    try:
        sheets = earlier_sheets(folder)
        if unfinished:
            journal.carry_over(listed_before(folder))
        # The manifest is quick, and a process that is told to stop may soon be killed.
        tally.manifest = write_manifest(folder, journal.entries(), unfinished=unfinished)
        write_contact_sheets(folder, journal.entries(), sheets)
    except OSError as error:
        raise JournalError(
            f"the pictures are in {folder}, but the manifest and contact sheets cannot be written there: "
            f"{error.strerror}. The same command writes them"
        ) from error
    return True
