"""`sdnet farm`: draw every row of a job file."""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os.path import expanduser
from pathlib import Path

from sdnet.cli import flags
from sdnet.cli.progress import LINE_SECONDS, load_tqdm, shown_progress
from sdnet.context import Context, active_context
from sdnet.farm.batch import run_batch
from sdnet.farm.engine import FarmEngine, LocalEngine
from sdnet.farm.jobfile import BadRow, JobRow, read_jobs
from sdnet.farm.last_command import LastCommand, last_command, remember
from sdnet.farm.reporting import BatchListener, BatchTotals, explained
from sdnet.library.marks import EARLIER, is_farm_folder
from sdnet.options.expansion import picture_count
from sdnet.planning.reasons import format_seconds
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

SOME_ROWS_FAILED = 1
REPEATS_SHOWN = 20  # of one message in a row; the manifest has them all
NAMES_SHOWN = 3
COUNT_AFTER_SECONDS = 2.0  # counting the rows would slow the first picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", metavar="JOBS", help="a text file of prompts, a CSV or JSON Lines; a row may set any option below")
    add("-o", "--output", required=True, metavar="FOLDER", help="for the pictures; the same command resumes there")
    add("--name", metavar="TEMPLATE", help="for rows with no output, such as {sku}.jpg or {seed}-{prompt}")
    add("--redo", action="store_true", help="draw only the rejected pictures, with new seeds; see `sdnet pick`")
    add("--engine", choices=("local", "ray"), default="local", help="the workers within reach, or a Ray cluster")
    add("--ray-address", metavar="ADDRESS", help="of the Ray cluster (default: start one on this machine)")
    add("--json", action="store_true", help="print the totals as JSON")
    flags.add_picture_flags(parser, prompt_argument=False)
    flags.add_cluster_flags(parser)


def _pictures_of(row: JobRow | BadRow) -> int:
    """A row that is refused counts as one."""
    with suppress(SdnetError):
        if isinstance(row, JobRow):
            return picture_count(row.options)
    return 1


class _CommandToRepeat:
    """Keeps the command for `sdnet redo`, once it has shown that it is not mistyped."""

    def __init__(self, words: list[str], jobs: Path, folder: Path) -> None:
        self.identity = ""
        self._words = [word for word in words if word not in ("--json", "--redo")]
        is_stream = not jobs.is_file() or os.path.abspath(jobs).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
        self._jobs = None if is_stream else os.path.abspath(jobs)
        self._folder = folder
        self._is_saved = False

    def note(self, totals: BatchTotals, *, has_ended: bool = False) -> None:
        if self._is_saved or not (totals.drawn or totals.replaced or (has_ended and self._fits_the_folder(totals))):
            return
        self._is_saved = True
        try:
            remember(self._folder, LastCommand(self.identity, os.getcwd(), self._words, self._jobs))
        except OSError as error:
            log.warning("the command cannot be saved for `sdnet redo`: %s", error)

    def _fits_the_folder(self, totals: BatchTotals) -> bool:
        if totals.kept <= totals.postponed + len(totals.protected):
            return False
        is_exact = not (totals.failed or totals.postponed or totals.protected or totals.unlisted_rejects)
        return is_exact or last_command(self._folder, self.identity) is None


class _FarmProgress(BatchListener):
    """It shows a bar on a terminal, and otherwise logs a line now and then."""

    def __init__(
        self, jobs: Path, read_rows: Callable[[], Iterator[JobRow | BadRow]], command: _CommandToRepeat
    ) -> None:
        self._jobs = jobs
        self._read_rows = read_rows
        self._command = command
        self._total: int | None = None
        self._start = time.monotonic()
        self._due = self._start + LINE_SECONDS
        self._bar = load_tqdm()(unit="picture", dynamic_ncols=True, smoothing=0.05) if sys.stderr.isatty() else None
        self._message = ""  # of the last row that failed
        self._repeats = 0
        self._kept = 0
        self._counter = threading.Timer(COUNT_AFTER_SECONDS, self._count, [active_context()])
        self._counter.daemon = True
        if jobs.is_file():  # a pipe can be read only once
            self._counter.start()

    def _count(self, context: Context) -> None:
        with context.active(), suppress(Exception):  # the run itself meets the same problem, and reports it
            self._total = sum(map(_pictures_of, self._read_rows()))

    def opened(self, identity: str) -> None:
        self._command.identity = identity

    def progress(self, totals: BatchTotals, activity: Callable[[], str]) -> None:
        self._command.note(totals)
        done = totals.drawn + totals.kept + totals.failed
        now = time.monotonic()
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.set_postfix_str(activity(), refresh=False)
            if skipped := totals.kept - self._kept:  # these took no time, and must not count towards the rate
                self._bar.n += skipped
                self._bar.last_print_n += skipped
                self._bar.initial = self._kept = totals.kept
            if done > self._bar.n:
                self._bar.update(done - self._bar.n)
            else:
                self._bar.refresh()
        elif now >= self._due:
            self._due = now + LINE_SECONDS
            seconds = now - self._start
            meter = load_tqdm().format_meter(done, self._total, seconds, 0, unit="picture", initial=totals.kept)
            log.info("%s %s", meter, activity())

    def failed(self, line: int, message: str) -> None:
        self._repeats = self._repeats + 1 if message == self._message else 1
        self._message = message
        if self._repeats <= REPEATS_SHOWN:
            log.error("%s line %d: %s", self._jobs.name, line, message.replace("\n", " "))
        elif self._repeats == REPEATS_SHOWN + 1:
            log.error("further rows fail in the same way")

    def close(self) -> None:
        self._counter.cancel()
        if self._bar is not None:
            self._bar.close()


def _terminate(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make a signal unwind as Ctrl-C does, so that the manifest is written. Only the main thread may set a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # SIGHUP comes when the terminal closes. Windows has none, and under nohup it stays ignored.
    numbers = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    before = {}
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            before[number] = signal.signal(number, _terminate)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _open_engine(args: argparse.Namespace) -> FarmEngine:
    settings = flags.cluster_settings(args)
    if args.engine == "local":
        return LocalEngine(**settings)
    from sdnet.farm.ray_engine import RayEngine

    del settings["addresses"]
    with _unwinding_on_signals():  # Ray sets a handler of its own, which this takes away again
        return RayEngine(args.ray_address, **settings)


def run(args: argparse.Namespace) -> int:
    try:
        # With one context for the run, a warning that ten thousand rows would give is given once.
        with Context().active():
            return _run(args)
    except (SdnetError, BrokenPipeError):
        raise
    except Exception as error:  # Python's own exit code would say that only some rows failed
        raise SdnetError(f"the run cannot go on: {explained(error)}") from error


def _run(args: argparse.Namespace) -> int:
    if args.ray_address and args.engine != "ray":
        raise SdnetError("--ray-address needs --engine ray")
    if args.worker and args.engine == "ray":
        raise SdnetError("--worker has no use with --engine ray, where each node draws on its own device")
    start = time.monotonic()
    jobs = Path(expanduser(args.jobs))
    folder = Path(expanduser(args.output))
    defaults = flags.read_options(args).updated({"output": None})
    if args.redo and not is_farm_folder(folder):
        raise SdnetError(f"no farm has drawn in {folder}, so there is nothing to redo; leave out --redo, or mend -o")
    read_rows = partial(read_jobs, jobs, defaults, args.name)
    rows = read_rows()
    first = list(itertools.islice(rows, 1))  # a file that cannot be read leaves no folder behind

    with shown_progress(), _unwinding_on_signals():
        command = _CommandToRepeat(args.words, jobs, folder)
        progress = _FarmProgress(jobs, read_rows, command)
        try:
            open_engine = partial(_open_engine, args)
            totals = run_batch(itertools.chain(first, rows), folder, open_engine, progress, redo=args.redo)
            command.note(totals, has_ended=True)
            progress.progress(totals, str)
        except (KeyboardInterrupt, SystemExit):
            log.info("the finished pictures are kept, and the same command draws the rest")
            raise
        finally:
            progress.close()

    _advise(totals, folder, redo=args.redo)
    if totals.postponed and not (totals.drawn or totals.kept):
        raise SdnetError(f"no row of {jobs.name} has a picture in {folder}; give the job file and flags that drew it")
    if not (totals.drawn or totals.kept):
        raise SdnetError(f"no row of {jobs.name} could be drawn")
    _report(totals, time.monotonic() - start, as_json=args.json)
    return SOME_ROWS_FAILED if totals.failed else 0


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def _advise(totals: BatchTotals, folder: Path, *, redo: bool) -> None:
    typed = shlex.quote(str(folder))
    if totals.protected:
        log.warning(
            "marked as kept, and so not replaced though the row or a flag has changed: %s. "
            "`sdnet pick %s --clear NAME` lets the next run replace one",
            _some(totals.protected),
            typed,
        )
    if redo and totals.unlisted_rejects:
        log.warning("not redone, since no good row of the job file asks for them: %s", _some(totals.unlisted_rejects))
    if totals.postponed:
        log.info("new, changed or missing pictures that wait for a run without --redo: %d", totals.postponed)
    if totals.replaced:
        log.info("pictures that were replaced, and are now in %s: %d", folder / EARLIER, totals.replaced)
    if totals.rejects and not redo:
        log.info("marked as rejected: %s. `sdnet redo %s` draws them with new seeds", _some(totals.rejects), typed)
    if redo and not (totals.drawn or totals.replaced or totals.rejects or totals.unlisted_rejects):
        log.info("no picture is marked as rejected; `sdnet pick %s --reject NAME` marks one", typed)


def _report(totals: BatchTotals, seconds: float, *, as_json: bool) -> None:
    drawn = f"{totals.drawn} drawn in {format_seconds(seconds)}"
    if totals.by_worker:
        shares = ", ".join(f"{name} {count}" for name, count in sorted(totals.by_worker.items()))
        drawn += f" ({shares})"
    log.info("%s, %d already there, %d failed; see %s", drawn, totals.kept, totals.failed, totals.manifest)
    if as_json:
        counts = {"drawn": totals.drawn, "kept": totals.kept, "failed": totals.failed, "workers": totals.by_worker}
        marks = {"replaced": totals.replaced, "protected": len(totals.protected), "rejects": len(totals.rejects)}
        print(json.dumps({**counts, **marks, "seconds": round(seconds, 3), "manifest": str(totals.manifest)}))
