"""Draws every row of a job file into a folder, once."""

from __future__ import annotations

import json
import logging
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cachetools import LRUCache

from sdnet.cluster import NoWorker
from sdnet.families import ModelError
from sdnet.farm.engine import FarmEngine, FinishedFile
from sdnet.farm.folder import FarmFolder, opened_folder
from sdnet.farm.jobfile import BadRow, JobRow
from sdnet.farm.journal import JournalError, Picture
from sdnet.farm.manifest import JobFile
from sdnet.farm.picture_names import without_ending
from sdnet.farm.pinned_files import PinnedFiles
from sdnet.farm.plans import Action, Claim, Plan, Planner
from sdnet.farm.reporting import BatchListener, BatchTotals, explained
from sdnet.farm.row_expansion import WantedPicture, expand_row
from sdnet.farm.tasks import Grid, Task
from sdnet.library.marks import Verdict
from sdnet.options import FieldKind, Options, files_of
from sdnet.pictures import encode_picture, read_metadata, read_raster
from sdnet.remote import WorkerUnreachable
from sdnet_proto.errors import Problem, SdnetError, error_from

TICK_SECONDS = 0.25
_MAX_BAD_MODELS = 256
_NOT_DRAWN = "not drawn yet; a run without --redo draws it"
log = logging.getLogger(__name__)


def _model_key(options: Options) -> tuple[object, ...]:
    """What decides which model files are read."""
    files = tuple(files_of(options, FieldKind.MODEL_FILE))
    return files, options.mode, options.hires, options.tiled, options.upscalers_dir


def _prompts_may_name_files(options: Options) -> bool:
    return bool(options.embd_dir or options.prompt_files or "<" in options.prompt + options.negative_prompt)


class _BatchRun:
    def __init__(
        self, folder: FarmFolder, open_engine: Callable[[], FarmEngine], listener: BatchListener, redo: bool
    ) -> None:
        self.totals = BatchTotals()
        self.job_file: JobFile | None = None
        self._folder = folder
        self._journal = folder.journal
        self._listing = folder.listing
        self._planner = Planner(folder.journal, folder.delivery, folder.verdicts, redo=redo)
        self._redo = redo
        self._open_engine = open_engine
        self._listener = listener
        self._engine: FarmEngine | None = None
        self._outcomes: queue.SimpleQueue[tuple[Task, tuple[Picture, FinishedFile] | BaseException]]
        self._outcomes = queue.SimpleQueue()
        self._unfinished = 0
        self._reported_at = 0.0
        self._pinned_files = PinnedFiles(folder.journal)
        self._put_off: list[Task] = []  # until every row has claimed its own picture
        self._bad_rows: list[tuple[int, str]] = []  # of a redo, each with its line and its error
        self._repeated_names: dict[str, int] = {}  # with the line that was refused for repeating each
        # Looking for a model that is not there can take seconds, and ten thousand rows may name it.
        self._bad_models: LRUCache[tuple[object, ...], Problem] = LRUCache(_MAX_BAD_MODELS)

    def run(self, rows: Iterable[JobRow | BadRow]) -> None:
        try:
            unreadable = self._begin_all(iter(rows))
            if not unreadable:  # The rows that were not read may own the pictures that these would replace.
                self._begin_put_off()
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
            if isinstance(row, JobRow):
                self._begin_row(row)
                continue
            if row.output:
                self._repeated_names[without_ending(row.output).casefold()] = row.line
            self._refuse(row.line, row.columns, row.message)

    def _begin_row(self, row: JobRow) -> None:
        self.job_file = row.job_file
        try:
            expanded = expand_row(row, self._journal)
        except JournalError:
            raise
        except Exception as error:
            self._refuse(row.line, row.columns, explained(error) + row.advice(error))
            return
        grid = Grid(expanded.series) if expanded.grid else None
        for wanted in expanded.pictures:
            task = self._claimed(row, wanted, grid)
            if grid:
                grid.cells.append(task)
            self._begin_or_put_off(task)
        if grid and expanded.grid:
            grid.task = self._claimed(row, expanded.grid, grid)
            self._begin_or_put_off(grid.task, after=grid.cells)

    def _claimed(self, row: JobRow, wanted: WantedPicture, grid: Grid | None) -> Task:
        claim = Claim(self._listing.add(wanted.line, wanted.caption.prompt, wanted.columns, grid=wanted.grid), wanted)
        self._planner.claim_own(claim)
        return Task(row, claim, grid)

    def _begin_or_put_off(self, task: Task, after: Iterable[Task] = ()) -> None:
        if any(each.plan is None for each in after) or self._planner.must_wait(task.claim):
            self._put_off.append(task)
            self._collect(wait=False)
        else:
            self._begin(task)

    def _begin_put_off(self) -> None:
        for task in self._put_off:
            if task.claim.own is None:
                self._planner.claim_own(task.claim, of_any_type=True)
        self._put_off.reverse()
        while self._put_off:
            self._begin(self._put_off.pop())

    def _begin(self, task: Task) -> None:
        self._collect(wait=False)
        while self._engine and self._unfinished >= self._engine.capacity:
            self._collect(wait=True)
        task.plan = plan = self._planned(task)
        if plan.action is Action.DRAW and not task.claim.wanted.grid:
            self._engine = self._engine or self._open_engine()
        try:
            self._carry_out(task, plan)
        except (NoWorker, WorkerUnreachable, JournalError):
            raise
        except Exception as error:
            self._fail(task, error)

    def _planned(self, task: Task) -> Plan:
        claim = task.claim
        encoding = claim.wanted.type.encoding
        may_make = not self._redo
        if task.grid and claim.wanted.grid:  # It follows its pictures, in a redo too.
            encoding = task.grid.encoding(claim.wanted.type)
            may_make = task.grid.has_true_labels
        with self._journal.lock:
            current = self._planner.current(claim)
            plan = self._planner.plan(claim, current, encoding, may_make=may_make)
            self._listing.show(claim.entry, current if plan.is_current_there else None, plan.picture)
        return plan

    def _carry_out(self, task: Task, plan: Plan) -> None:
        claim = task.claim
        wanted = claim.wanted
        line = self._repeated_names.get(str(wanted.name.slot).casefold())
        if line and plan.picture and plan.current and plan.current != claim.own:
            raise SdnetError(f"line {line} writes {plan.current.name} too; give each row its own output")
        if plan.action is Action.PROTECT and plan.current:
            self.totals.protected.append(plan.current.name)
        if plan.action is Action.WAIT and not wanted.grid:
            self.totals.postponed += 1
            self._listing.failed(claim.entry, None if plan.is_current_there else _NOT_DRAWN)

        if plan.action is Action.DRAW and task.grid and wanted.grid:
            self._make_grid(task.grid)
        elif plan.action is Action.DRAW and plan.picture:
            self._submit(task, plan.picture, self._pinned(task, plan.picture))
        elif plan.source and plan.picture:
            self._reuse(task, plan.source, plan.picture, plan)
        else:
            if plan.action is Action.NOTHING and plan.current and not wanted.grid:
                self._pinned(task, plan.current)
            self._end_without_drawing(task, plan.current if plan.is_current_there else None)

    def _pinned(self, task: Task, picture: Picture) -> Options:
        """The picture's options, with the model files that drew the folder's other pictures."""
        options = self._journal.earlier_rules.for_picture(picture.request, task.claim.wanted.options)
        options, used = self._pinned_files.resolve(options, picture.files)
        task.file_list = partial(self._pinned_files.pin, options, used)
        return options

    def _reuse(self, task: Task, source: Picture, picture: Picture, plan: Plan) -> None:
        delivery = self._folder.delivery
        if plan.action is Action.RENAME:
            result = delivery.rename(source, picture.name, None if plan.current == source else plan.current)
        else:
            kind = task.claim.wanted.type
            path = self._folder.path / str(source.file)
            metadata = read_metadata(path)._asdict()
            data = encode_picture(read_raster(path), kind.format.upper(), quality=kind.quality, **metadata)
            copy = "UPDATE pictures SET (workers, seconds) = (SELECT workers, seconds FROM pictures WHERE id = ?)"
            self._journal.query(f"{copy} WHERE id = ?", source.id, picture.id)
            result = delivery.deliver(picture, data, plan.current)
        self._end_without_drawing(task, result)

    def _submit(self, task: Task, picture: Picture, options: Options) -> None:
        model = _model_key(options)
        if model in self._bad_models:
            raise error_from(ModelError, self._bad_models[model])
        assert self._engine is not None
        kind = task.claim.wanted.type
        subseed = options.subseed if picture.subseed is None else picture.subseed
        options = replace(options, seed=picture.seed, subseed=subseed, output_format=kind.format, quality=kind.quality)
        try:
            future = self._engine.draw(options)
        except ModelError as error:
            if not _prompts_may_name_files(options):
                self._bad_models[model] = error.problem
            raise
        self._unfinished += 1
        future.add_done_callback(partial(self._save, task))

    def _save(self, task: Task, future: Future[FinishedFile]) -> None:
        """This runs on the engine's thread, so that a picture reaches the disk even while the batch reads a model."""
        try:
            drawn = future.result()
            self._outcomes.put((task, (self._deliver(task, drawn), drawn)))
        except BaseException as error:
            self._outcomes.put((task, error))

    def _deliver(self, task: Task, drawn: FinishedFile) -> Picture:
        assert task.plan and task.plan.picture
        self._journal.update(task.plan.picture.id, workers=json.dumps(drawn.workers), seconds=drawn.seconds)
        return self._folder.delivery.deliver(task.plan.picture, drawn.data, task.plan.current)

    def _collect(self, *, wait: bool) -> None:
        """Record one picture that has ended, if there is one, and report progress."""
        with suppress(queue.Empty):
            task, outcome = self._outcomes.get(wait, TICK_SECONDS)
            self._unfinished -= 1
            self._reported_at = 0.0
            try:
                if isinstance(outcome, BaseException):
                    raise outcome
                self._end_drawn(task, *outcome)
            except (NoWorker, JournalError):
                raise
            except Exception as error:
                self._fail(task, error)
        if time.monotonic() - self._reported_at >= TICK_SECONDS:
            self._reported_at = time.monotonic()
            self._listener.progress(self.totals, self._engine.activity if self._engine else str)

    def _end_drawn(self, task: Task, picture: Picture, drawn: FinishedFile) -> None:
        self.totals.drawn += 1
        for name in drawn.workers:
            self.totals.by_worker[name] = self.totals.by_worker.get(name, 0) + 1
        self._end(task, picture)

    def _end_without_drawing(self, task: Task, picture: Picture | None) -> None:
        if picture and not task.claim.wanted.grid:
            self.totals.kept += 1
        self._end(task, picture)

    def _end(self, task: Task, picture: Picture | None) -> None:
        task.has_ended = True
        task.result = picture
        # If the journal lists no files for a finished picture, those that are there now are taken as its files.
        if picture and task.file_list and picture.files is None:
            self._journal.update(picture.id, files=task.file_list())
        if task.grid and not task.claim.wanted.grid:
            self._make_grid(task.grid)

    def _make_grid(self, grid: Grid) -> None:
        task = grid.task
        if task is None or not grid.is_due:
            return
        wanted = task.claim.wanted
        if not all(cell.result for cell in grid.cells):
            log.warning("line %d gets its grid once all its pictures can be drawn", wanted.line)
            self._abandon(task, None)
            return
        try:
            data = grid.encoded(self._folder.path, wanted.type)
            self._end(task, self._deliver(task, FinishedFile(data, (), 0.0)))
        except JournalError:
            raise
        except Exception as error:
            self._abandon(task, None)
            self._refuse(wanted.line, wanted.columns, f"its grid cannot be made: {explained(error)}")

    def _fail(self, task: Task, error: Exception) -> None:
        message = explained(error) + task.row.advice(error)
        stays = task.plan and task.plan.is_current_there
        self._report(task.claim.wanted.line, message)
        self._abandon(
            task, f"the picture from before stays, since its replacement failed: {message}" if stays else message
        )

    def _abandon(self, task: Task, error: str | None) -> None:
        self._listing.failed(task.claim.entry, error)
        if task.plan and task.plan.picture:
            self._planner.abandon(task.plan.picture)
        self._end(task, None)

    def _refuse(self, line: int, columns: Mapping[str, str], message: str) -> None:
        self._listing.failed(self._listing.add(line, "", columns), message)
        if self._redo:
            self._bad_rows.append((line, message))
        else:
            self._report(line, message)

    def count_rejects(self) -> None:
        """A row that cannot be read fails a redo only if it may be a reject's."""
        totals = self.totals
        for name in self._folder.verdicts.marked(Verdict.REJECTED):
            rejects = totals.rejects if self._listing.has(name) else totals.unlisted_rejects
            rejects.append(name)
        if totals.unlisted_rejects:
            for line, message in self._bad_rows:
                self._report(line, message)

    def _report(self, line: int, message: str) -> None:
        self.totals.failed += 1
        self._listener.failed(line, message)

    def _keep_last_pictures(self) -> None:
        with suppress(SdnetError, queue.Empty):
            while True:
                task, outcome = self._outcomes.get_nowait()
                if not isinstance(outcome, BaseException):
                    self._end_drawn(task, *outcome)


def run_batch(
    rows: Iterable[JobRow | BadRow],
    path: Path,
    open_engine: Callable[[], FarmEngine],
    listener: BatchListener | None = None,
    *,
    redo: bool = False,
) -> BatchTotals:
    """The engine is opened only if there is something to draw. A run that is stopped still writes its manifest."""
    listener = listener or BatchListener()
    with opened_folder(path) as folder:
        listener.opened(folder.journal.identity)
        folder.delivery.bring_back_kept()
        batch = _BatchRun(folder, open_engine, listener, redo)
        totals = batch.totals
        try:
            batch.run(rows)
        except BaseException:
            try:
                folder.delivery.recover()
                if manifest := folder.write_lists(batch.job_file, unfinished=True):
                    log.info("%s lists the pictures so far", manifest)
            except Exception as error:  # what stopped the run matters more
                log.warning("%s", explained(error))
            raise
        if (totals.drawn or totals.kept) and not redo:
            folder.journal.earlier_rules.note_run_completed()
        folder.delivery.bring_back_kept()  # which the user asked for during the run
        totals.replaced = folder.delivery.set_aside
        batch.count_rejects()
        totals.manifest = folder.write_lists(batch.job_file, unfinished=False)
        return totals
