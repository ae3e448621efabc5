"""`sdnet farm`: draw every row of a job file."""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os.path import expanduser
from pathlib import Path

from sdnet.cli import flags
from sdnet.cli.progress import LINE_SECONDS, load_tqdm, shown_progress
from sdnet.context import Context, active_context
from sdnet.farm.batch import BatchListener, BatchTotals, explained, run_batch
from sdnet.farm.engine import FarmEngine, LocalEngine
from sdnet.farm.jobfile import BadRow, JobRow, read_jobs
from sdnet.options import Options
from sdnet.options.expansion import picture_count
from sdnet.planning.reasons import format_seconds
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

SOME_ROWS_FAILED = 1
REPEATS_SHOWN = 20  # of one message in a row; the manifest has them all
COUNT_AFTER_SECONDS = 2.0  # counting the rows would slow the first picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", metavar="JOBS", help="a text file of prompts, a CSV or JSON Lines; a row may set any option below")
    add("-o", "--output", required=True, metavar="FOLDER", help="for the pictures; the same command resumes there")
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


class _FarmProgress(BatchListener):
    """It shows a bar on a terminal, and otherwise logs a line now and then."""

    def __init__(self, jobs: Path, defaults: Options) -> None:
        self._jobs = jobs
        self._defaults = defaults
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
            rows = read_jobs(self._jobs, self._defaults)
            self._total = sum(map(_pictures_of, rows))

    def progress(self, totals: BatchTotals, activity: Callable[[], str]) -> None:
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
    rows = iter(read_jobs(jobs, defaults))
    first = list(itertools.islice(rows, 1))  # a file that cannot be read leaves no folder behind

    with shown_progress(), _unwinding_on_signals():
        progress = _FarmProgress(jobs, defaults)
        try:
            totals = run_batch(itertools.chain(first, rows), folder, lambda: _open_engine(args), progress)
            progress.progress(totals, str)
        except (KeyboardInterrupt, SystemExit):
            log.info("the finished pictures are kept, and the same command draws the rest")
            raise
        finally:
            progress.close()

    if totals.manifest is None:
        raise SdnetError(f"no row of {jobs.name} could be drawn")
    _report(totals, time.monotonic() - start, as_json=args.json)
    return SOME_ROWS_FAILED if totals.failed else 0


def _report(totals: BatchTotals, seconds: float, *, as_json: bool) -> None:
    drawn = f"{totals.drawn} drawn in {format_seconds(seconds)}"
    if totals.by_worker:
        shares = ", ".join(f"{name} {count}" for name, count in sorted(totals.by_worker.items()))
        drawn += f" ({shares})"
    log.info("%s, %d already there, %d failed; see %s", drawn, totals.kept, totals.failed, totals.manifest)
    if as_json:
        counts = {"drawn": totals.drawn, "kept": totals.kept, "failed": totals.failed, "workers": totals.by_worker}
        print(json.dumps({**counts, "seconds": round(seconds, 3), "manifest": str(totals.manifest)}))
