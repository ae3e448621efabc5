"""Draws every row of a job file into a folder, once."""

from __future__ import annotations

import errno
import logging
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from sdnet.cluster import NoWorker
from sdnet.families import ModelError
from sdnet.farm.contact_sheets import earlier_sheets, write_contact_sheets
from sdnet.farm.engine import FarmEngine, FinishedPng
from sdnet.farm.jobfile import BadRow, JobRow
from sdnet.farm.journal import Claim, Journal, JournalError, WantedPicture
from sdnet.farm.manifest import listed_before, write_manifest
from sdnet.farm.ownership import is_copy_of
from sdnet.farm.pinned_files import PinnedFiles
from sdnet.farm.row_expansion import expand_row
from sdnet.options import FieldKind, Options, files_of
from sdnet.options.expansion import Series, random_seed
from sdnet.pictures import encode_picture, read_picture
from sdnet.pictures.writing import write_if_absent
from sdnet.remote import WorkerUnreachable
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import write_atomically

TICK_SECONDS = 0.25
_MAX_BAD_MODELS = 256
_BAD_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)  # the disk refuses this name, and would take another
log = logging.getLogger(__name__)


@dataclass
class BatchTotals:
    drawn: int = 0
    kept: int = 0  # finished by an earlier run
    failed: int = 0
    by_worker: dict[str, int] = field(default_factory=dict)
    manifest: Path | None = None


class BatchListener:
    """Its methods are called on the thread that runs the batch."""

    def progress(self, totals: BatchTotals, activity: Callable[[], str]) -> None:
        """This is called after each picture, and a few times a second."""

    def failed(self, line: int, message: str) -> None:
        """A row, or one picture of it, cannot be drawn. The rest go on."""


@dataclass
class _PendingGrid:
    """The grid of a row with `vary`. It is made when the last of its pictures is there."""

    line: int
    series: Series
    files: dict[int, Path | None] = field(default_factory=dict)  # by claim, in order; None for one that failed
    waiting: int = 0
    claim: Claim | None = None  # made after those of its pictures


class _SavedPicture(NamedTuple):
    drawn: FinishedPng
    written: bool  # False if another file has taken its name


def explained(error: BaseException) -> str:
    """A message for any error, since one row that meets a bug must not end a night's work."""
    if isinstance(error, SdnetError | OSError):
        return str(error)
    log.debug("the error came from here", exc_info=error)
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    return f"{error!r:.300}; -v shows where"


def _model_key(options: Options) -> tuple[object, ...]:
    """What decides which model files are read."""
    files = tuple(files_of(options, FieldKind.MODEL_FILE))
    return files, options.mode, options.hires, options.tiled, options.upscalers_dir


def _prompts_may_name_files(options: Options) -> bool:
    return bool(options.embd_dir or options.prompt_files or "<" in options.prompt + options.negative_prompt)


def _write(path: Path, png: bytes) -> bool:
    """Write a picture, or return False if another file has its name."""
    try:
        if not is_copy_of(path, png):
            return write_if_absent(path, png)
        write_atomically(path, png)
    except OSError as error:
        kind = SdnetError if error.errno in _BAD_NAME else JournalError
        raise kind(f"cannot write {path}: {error.strerror}") from error
    return True


class _BatchRun:
    def __init__(self, journal: Journal, open_engine: Callable[[], FarmEngine], listener: BatchListener) -> None:
        self.totals = BatchTotals()
        self._journal = journal
        self._open_engine = open_engine
        self._listener = listener
        self._engine: FarmEngine | None = None
        self._outcomes: queue.SimpleQueue[tuple[int, Claim, _SavedPicture | BaseException]] = queue.SimpleQueue()
        self._unrecorded: dict[Claim, _SavedPicture] = {}  # Ctrl-C may come after one has left the queue
        self._unfinished = 0
        self._reported_at = 0.0
        self._pinned_files = PinnedFiles(journal)
        self._file_lists: dict[int, Callable[[], str]] = {}  # by claim, until it is settled
        self._grids: dict[int, _PendingGrid] = {}  # by the claims that they wait for
        # Looking for a model that is not there can take seconds, and ten thousand rows may name it.
        self._bad_models: LRUCache[tuple[object, ...], str] = LRUCache(_MAX_BAD_MODELS)

    def run(self, rows: Iterable[JobRow | BadRow]) -> None:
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

    def _begin_all(self, rows: Iterator[JobRow | BadRow]) -> SdnetError | None:
        """If the job file cannot be read to its end, the error is returned, so that the rows before it are finished."""
        while True:
            try:
                row = next(rows, None)
            except SdnetError as error:
                return error
            if row is None:
                return None
            if isinstance(row, BadRow):
                self._refuse(row.line, row.message)
            else:
                self._begin_row(row)

    def _begin_row(self, row: JobRow) -> None:
        try:
            expanded = expand_row(row, self._journal)
        except JournalError:
            raise
        except Exception as error:
            self._refuse(row.line, explained(error))
            return
        grid = _PendingGrid(row.line, expanded.series) if expanded.grid else None
        for options, wanted in expanded.pictures:
            self._collect(wait=False)
            while self._engine and self._unfinished >= self._engine.capacity:
                self._collect(wait=True)
            self._begin_picture(options, wanted, grid)
        if grid and expanded.grid:
            grid.claim = self._journal.claim(expanded.grid, 0)
            self._write_grid(grid)

    def _begin_picture(self, options: Options, wanted: WantedPicture, grid: _PendingGrid | None) -> None:
        claim = self._journal.claim(wanted, options.seed if options.seed >= 0 else random_seed())
        if grid:
            self._grids[claim.row] = grid
            grid.files[claim.row] = None
            grid.waiting += 1
        options = self._journal.earlier_rules.for_picture(claim.picture, options)
        options, used = self._pinned_files.resolve(options, claim.files)
        self._file_lists[claim.row] = partial(self._pinned_files.pin, options, used)
        if claim.finished:
            self._note_files(claim)
            self.totals.kept += 1
            self._settle(claim, claim.path)
        else:
            self._submit(wanted.line, claim, options)

    def _submit(self, line: int, claim: Claim, options: Options) -> None:
        model = _model_key(options)
        if model in self._bad_models:
            self._fail_picture(line, claim, self._bad_models[model])
            return
        self._engine = self._engine or self._open_engine()
        try:
            future = self._engine.draw(options if options.seed == claim.seed else replace(options, seed=claim.seed))
        except (NoWorker, WorkerUnreachable):
            raise
        except Exception as error:
            message = explained(error)
            if isinstance(error, ModelError) and not _prompts_may_name_files(options):
                self._bad_models[model] = message
            self._fail_picture(line, claim, message)
        else:
            self._unfinished += 1
            future.add_done_callback(partial(self._save, line, claim))

    def _save(self, line: int, claim: Claim, future: Future[FinishedPng]) -> None:
        """This runs on the engine's thread, so that a picture reaches the disk even while the batch reads a model."""
        try:
            drawn = future.result()
            saved = _SavedPicture(drawn, _write(claim.path, drawn.png))
            self._unrecorded[claim] = saved
            self._outcomes.put((line, claim, saved))
        except BaseException as error:
            self._outcomes.put((line, claim, error))

    def _collect(self, *, wait: bool) -> None:
        """Record one picture that has ended, if there is one, and report progress."""
        with suppress(queue.Empty):
            line, claim, outcome = self._outcomes.get(wait, TICK_SECONDS)
            self._unfinished -= 1
            self._reported_at = 0.0
            try:
                if isinstance(outcome, BaseException):
                    raise outcome
                self._finish(claim, *outcome)
            except (NoWorker, JournalError):
                raise
            except Exception as error:
                self._fail_picture(line, claim, explained(error))
            self._unrecorded.pop(claim, None)
        if time.monotonic() - self._reported_at >= TICK_SECONDS:
            self._reported_at = time.monotonic()
            self._listener.progress(self.totals, self._engine.activity if self._engine else str)

    def _record(self, claim: Claim, drawn: FinishedPng, written: bool) -> Path:
        while not written:
            log.warning("%s was not drawn by this farm, so it is kept", claim.path)
            claim = self._journal.renamed(claim)
            written = _write(claim.path, drawn.png)
        self._note_files(claim)
        self._journal.finished(claim, drawn.workers, drawn.seconds)
        return claim.path

    def _note_files(self, claim: Claim) -> None:
        """If the journal lists no files for a finished picture, those that are there now are taken as its files."""
        if (file_list := self._file_lists.get(claim.row)) and claim.files is None:
            self._journal.note_files(claim, file_list())

    def _finish(self, claim: Claim, drawn: FinishedPng, written: bool) -> None:
        path = self._record(claim, drawn, written)
        self.totals.drawn += 1
        for name in drawn.workers:
            self.totals.by_worker[name] = self.totals.by_worker.get(name, 0) + 1
        self._settle(claim, path)

    def _settle(self, claim: Claim, file: Path | None) -> None:
        """A picture has ended. `file` is None if it failed."""
        self._file_lists.pop(claim.row, None)
        if grid := self._grids.pop(claim.row, None):
            grid.files[claim.row] = file
            grid.waiting -= 1
            self._write_grid(grid)

    def _write_grid(self, grid: _PendingGrid) -> None:
        if grid.waiting or not grid.claim or grid.claim.finished:
            return
        files = [file for file in grid.files.values() if file]
        if len(files) < len(grid.files):
            log.warning("line %d gets its grid once all its pictures can be drawn", grid.line)
            self._journal.failed(grid.claim, None)
            return
        try:
            picture = grid.series.grid(map(read_picture, files))
            assert picture is not None
            drawn = FinishedPng(encode_picture(picture), (), 0.0)
            self._record(grid.claim, drawn, _write(grid.claim.path, drawn.png))
        except JournalError:
            raise
        except Exception as error:
            self._journal.failed(grid.claim, None)
            self._refuse(grid.line, f"its grid cannot be made: {explained(error)}")

    def _fail_picture(self, line: int, claim: Claim, message: str) -> None:
        self._journal.failed(claim, message)
        self._fail(line, message)
        self._settle(claim, None)

    def _refuse(self, line: int, message: str) -> None:
        self._journal.refused(line, message)
        self._fail(line, message)

    def _fail(self, line: int, message: str) -> None:
        self.totals.failed += 1
        self._listener.failed(line, message)

    def _keep_last_pictures(self) -> None:
        with suppress(SdnetError):
            for claim, saved in self._unrecorded.copy().items():
                self._finish(claim, *saved)


def run_batch(
    rows: Iterable[JobRow | BadRow],
    folder: Path,
    open_engine: Callable[[], FarmEngine],
    listener: BatchListener | None = None,
) -> BatchTotals:
    """The engine is opened only if there is something to draw. A run that is stopped still writes its manifest."""
    with Journal(folder) as journal:
        batch = _BatchRun(journal, open_engine, listener or BatchListener())
        try:
            batch.run(rows)
        except BaseException:
            try:
                if _write_lists(journal, batch.totals, unfinished=True):
                    log.info("%s lists the pictures so far", batch.totals.manifest)
            except Exception as error:  # what stopped the run matters more
                log.warning("%s", explained(error))
            raise
        if batch.totals.drawn or batch.totals.kept:
            journal.earlier_rules.note_run_completed()
        _write_lists(journal, batch.totals, unfinished=False)
        return batch.totals


def _write_lists(journal: Journal, totals: BatchTotals, *, unfinished: bool) -> bool:
    if not (totals.drawn or totals.kept):  # so that a mistyped flag does not wipe an earlier run's
        return False
    folder = journal.folder
    try:
        sheets = earlier_sheets(folder)
        if unfinished:
            journal.carry_over(listed_before(folder))
        # The manifest is quick, and a process that is told to stop may soon be killed.
        totals.manifest = write_manifest(folder, journal.entries(), unfinished=unfinished)
        write_contact_sheets(folder, journal.entries(), sheets)
    except OSError as error:
        raise JournalError(
            f"the pictures are in {folder}, but the manifest and contact sheets cannot be written there: "
            f"{error.strerror}. The same command writes them"
        ) from error
    return True
