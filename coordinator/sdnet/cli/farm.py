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
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os.path import expanduser
from pathlib import Path

from tqdm import tqdm

from sdnet.cli import flags
from sdnet.cli.bars import LINE_SECONDS
from sdnet.cli.progress import shown_progress
from sdnet.farm.batch import Listener, Tally, explained, run_batch
from sdnet.farm.engine import Engine, LocalEngine
from sdnet.farm.jobfile import BadRow, Job, read_jobs
from sdnet.options import Options
from sdnet.planning.reasons import format_seconds
from sdnet.series import picture_count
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


def _pictures_of(row: Job | BadRow) -> int:
    """A row that is refused counts as one."""
    with suppress(SdnetError):
        if isinstance(row, Job):
            return picture_count(row.options)
    return 1


class _Progress(Listener):
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, jobs: Path, defaults: Options) -> None:
        self._jobs, self._defaults = jobs, defaults
        self._total: int | None = None
        self._start = time.monotonic()
        self._due = self._start + LINE_SECONDS
        self._bar = tqdm(unit="picture", dynamic_ncols=True, smoothing=0.05) if sys.stderr.isatty() else None
        self._message, self._repeats, self._kept = "", 0, 0
        self._counter = threading.Timer(COUNT_AFTER_SECONDS, self._count)
        self._counter.daemon = True
        if jobs.is_file():  # a pipe can be read only once
            self._counter.start()

    def _count(self) -> None:
        with suppress(Exception):  # the run itself meets the same problem, and reports it
            rows = read_jobs(self._jobs, self._defaults)
            self._total = sum(map(_pictures_of, rows))

    def progress(self, tally: Tally, activity: Callable[[], str]) -> None:
        done, now = tally.drawn + tally.kept + tally.failed, time.monotonic()
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.set_postfix_str(activity(), refresh=False)
            if skipped := tally.kept - self._kept:  # these took no time, and must not count towards the rate
                self._bar.n, self._bar.last_print_n = self._bar.n + skipped, self._bar.last_print_n + skipped
                self._bar.initial = self._kept = tally.kept
            if done > self._bar.n:
                self._bar.update(done - self._bar.n)
            else:
                self._bar.refresh()
        elif now >= self._due:
            self._due = now + LINE_SECONDS
            meter = tqdm.format_meter(done, self._total, now - self._start, 0, unit="picture", initial=tally.kept)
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
    """As on Ctrl-C, so that the manifest is written. Only the main thread may set a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # SIGHUP comes when the terminal closes. Windows has none, and under nohup it stays ignored.
    numbers = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    before = {each: signal.signal(each, _terminate) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Ten thousand rows may hold the same wildcard, or the same form of prompt."""
    sources, said = ("sdnet.text", "sdnet.series", "sdnet.pipeline.prompting"), Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        if not record.name.startswith(sources):
            return True
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    with ExitStack() as stack:
        for handler in logging.getLogger().handlers[:1]:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


def _open_engine(args: argparse.Namespace) -> Engine:
    settings = flags.cluster_settings(args)
    if args.engine == "local":
        return LocalEngine(**settings)
    from sdnet.farm.ray_engine import RayEngine

    del settings["addresses"]
    with _unwinding_on_signals():  # Ray sets a handler of its own, which this takes away again
        return RayEngine(args.ray_address, **settings)


def run(args: argparse.Namespace) -> int:
    try:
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
    jobs, folder, start = Path(expanduser(args.jobs)), Path(expanduser(args.output)), time.monotonic()
    defaults = flags.read_options(args).updated({"output": None})
    rows = iter(read_jobs(jobs, defaults))
    first = list(itertools.islice(rows, 1))  # a file that cannot be read leaves no folder behind
    if not first:
        raise SdnetError(f"{jobs} has no rows; write a prompt on each line")

    with shown_progress(), _unwinding_on_signals(), _each_warning_once():
        progress = _Progress(jobs, defaults)
        try:
            tally = run_batch(itertools.chain(first, rows), folder, lambda: _open_engine(args), progress)
            progress.progress(tally, str)
        except (KeyboardInterrupt, SystemExit):
            log.info("the finished pictures are kept, and the same command draws the rest")
            raise
        finally:
            progress.close()

    if tally.manifest is None:
        raise SdnetError(f"no row of {jobs.name} could be drawn")
    seconds = time.monotonic() - start
    shares = ", ".join(f"{name} {count}" for name, count in sorted(tally.by_worker.items()))
    log.info(
        "%d drawn in %s%s, %d already there, %d failed; see %s",
        *(tally.drawn, format_seconds(seconds), f" ({shares})" if shares else "", tally.kept, tally.failed),
        tally.manifest,
    )
    if args.json:
        totals = {"drawn": tally.drawn, "kept": tally.kept, "failed": tally.failed, "workers": tally.by_worker}
        print(json.dumps({**totals, "seconds": round(seconds, 3), "manifest": str(tally.manifest)}))
    return SOME_ROWS_FAILED if tally.failed else 0
