"""Shows a run's progress: each stage as it runs, where the time went, and the file of `--preview`.

A terminal gets progress bars on standard error, and a log file gets a line now and then.
"""

from __future__ import annotations

import logging
import os
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from sdnet import pictures
from sdnet.cli.streams import on_one_line
from sdnet.context import Events, Step
from sdnet.pictures.writing import check_destination, numbered_names
from sdnet.pipeline import Picture, Result
from sdnet.pipeline.output import InputFiles
from sdnet.planning import Plan
from sdnet.planning.reasons import format_seconds
from sdnet.planning.splits import placed_in_words

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
LINE_SECONDS = 10.0  # between the lines that stand in for a bar
QUIET_SECONDS = 0.5  # A stage that ends sooner is not shown.
_FIRST_LINE_SECONDS = 2.0
DEFAULT_PREVIEW = "preview.png"
_PREVIEW_MARK = "An sdnet preview"  # By this the next run knows that the file is not the user's.
_STAGES = {"upload": "uploading to {}", "probe": "probing kernels on {}", "load": "loading on {}", "tiles": "tiles"}
_ACTIVITIES = {
    "read": "reading the model",
    "plan": "finding and measuring the workers",
    "upload": "checking what {worker} holds of the {what}",
    "load": "loading the {what} on {worker}",
    "detect": "detecting the {what}",
    "text": "encoding the prompt on {worker}",
    "encode": "encoding the picture on {worker}",
    "decode": "decoding on {worker}",
}
_ALWAYS_SUMMARISED = ("upload", "probe", "load", "sampling", "decode")
_SHARE: dict[str, Any] = {"bar_format": "{l_bar}{bar}| [{elapsed}<{remaining}]"}
_BYTES: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
# tqdm's own rate would count the loading before the first step.
_STEPS: dict[str, Any] = {"bar_format": "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"}
_ACTIVITY: dict[str, Any] = {"bar_format": "{desc} [{elapsed}]"}


@cache
def load_tqdm() -> Any:
    """It is slow to import, and a log file first needs it when the steps are running."""
    from tqdm import tqdm

    # tqdm's own lock is a multiprocessing one, which Android lacks and which starts a helper process elsewhere.
    tqdm.set_lock(threading.RLock())
    return tqdm


def open_bar(title: str, total: int | None, delay: float, **style: Any) -> Any:
    """A bar with no `total` shows only its title and its time, and goes when it is closed."""
    title = on_one_line(title)
    if not sys.stderr.isatty():
        return _ProgressLines(title, total, delay, **style)
    stays = total is not None and not delay
    style |= _extent()
    return load_tqdm()(desc=title, total=total, delay=delay, file=sys.stderr, leave=stays, miniters=0, **style)


class _ProgressLines:
    """Stands in for a bar where carriage returns would litter a file."""

    def __init__(self, desc: str, total: int | None, delay: float, **style: Any) -> None:
        self.n = 0
        self.total = total
        bar_format = style.get("bar_format", "{l_bar}{bar}{r_bar}").replace("{bar}", "")
        self._style = {"prefix": desc, **style, "bar_format": bar_format}
        self._delay = delay
        self._start = time.monotonic()
        self._due = self._start + _FIRST_LINE_SECONDS
        self._printed = -1

    def set_postfix_str(self, text: str, refresh: bool) -> None:
        self._style["postfix"] = text

    def update(self, more: int) -> None:
        self.n += more
        if time.monotonic() >= self._due:
            self._print()

    def close(self) -> None:
        if self.total and self._printed != self.n and time.monotonic() - self._start >= self._delay:
            self._print()

    def _print(self) -> None:
        now = time.monotonic()
        self._due = now + LINE_SECONDS
        self._printed = self.n
        line = load_tqdm().format_meter(self.n, self.total, now - self._start, **self._style)
        sys.stderr.write(line.replace("||", "") + "\n")


def _extent() -> dict[str, Any]:
    """Terminals that a container or a script opens may report no size, and tqdm then draws nothing."""
    with suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            return {"dynamic_ncols": True}
    return {"ncols": 79, "nrows": 24}


def _title(picture: int, count: int) -> str:
    return "sampling" if count == 1 else f"picture {picture + 1} of {count}"


class Progress(Events):
    """One bar for each worker and stage, and one for each picture's steps."""

    def __init__(self) -> None:
        self._bars: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._running: dict[str, tuple[int, float]] = {}  # by title: how many are running, and since when
        self._activity: dict[str, Any] = {}  # the one of them that is shown
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._said: list[tuple[str, str]] = []
        self._pictures = 1
        self.shows_seeds = True
        self.preview: Callable[[Step], None] | None = None
        threading.Thread(target=self._tick, name="sdnet-progress", daemon=True).start()

    def planned(self, plan: Plan) -> None:
        log.info("%s", ", ".join(placed_in_words(module, workers) for module, workers in plan.placement.items()))
        for reason in plan.reasons:
            log.debug("%s", reason)

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        """Each decision is logged once, though a worker repeats some for every module that it loads."""
        if (warning or log.isEnabledFor(logging.DEBUG)) and (worker, text) not in self._said:
            self._said.append((worker, text))
            super().decision(worker, text, warning)

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        style = _BYTES if stage == "upload" else _SHARE
        self._show(_STAGES.get(stage, stage + " on {}").format(worker), done, total, QUIET_SECONDS, **style)

    def stage_changed(self, stage: str, worker: str, what: str, running: bool) -> None:
        if stage in _ACTIVITIES:
            title = _ACTIVITIES[stage].format(worker=worker, what=what)
            with self._lock:
                count, began = self._running.pop(title, (0, time.monotonic()))
                count += 1 if running else -1
                if count:
                    self._running[title] = count, began
                elif title in self._activity:
                    self._show_activity(None)

    def reading(self, task: str, done: int, total: int) -> None:
        self._show(task, done, total, QUIET_SECONDS, initial=done, **_BYTES)  # what was resumed is no part of the rate

    def sampling(self, picture: int, pictures: int, steps: int) -> None:
        self._pictures = pictures
        if steps:
            self._show(_title(picture, pictures), 0, steps, 0, **_STEPS)

    def step(self, step: Step) -> None:
        with self._lock:
            self._step_seconds.append(step.seconds)
            seconds = statistics.median(self._step_seconds)
        rate = f"{format_seconds(seconds)}/step"
        if left := step.total - step.done:
            rate += f", {load_tqdm().format_interval(seconds * left)} left"
        self._show(_title(step.picture, step.pictures), step.done, step.total, 0, rate, **_STEPS)
        if self.preview:
            self.preview(step)

    def summarise(self, result: Result) -> None:
        """Say what was done to fit each device, where that has not been said yet, and where the time went."""
        for name, worker in result.statistics["workers"].items():
            for module, _, measure in (entry.rpartition(": ") for entry in worker["measures"]):
                if not any(speaker == name and measure in text for speaker, text in self._said):
                    log.info("%s: to fit the %s: %s", name, module or "device", measure)
        told = {
            stage: seconds
            for stage, seconds in result.stage_seconds.items()
            if stage in _ALWAYS_SUMMARISED or seconds > 0.5
        }
        times = ", ".join(f"{stage} {format_seconds(seconds)}" for stage, seconds in told.items())
        log.info("took %s: %s", format_seconds(result.seconds), times)

    def picture(self, picture: Picture) -> None:
        with self._lock:  # its bar is still open if a repair found nothing, and so made fewer steps than were expected
            if bar := self._bars.pop(_title(picture.index, self._pictures), None):
                bar.total = bar.n
                bar.close()
        log.info("saved %s%s", picture.path, f" (seed {picture.seed})" if self.shows_seeds else "")

    def _show(self, title: str, done: int, total: int, delay: float, postfix: str = "", **style: Any) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            if title not in self._bars:
                self._bars[title] = open_bar(title, total, delay, **style)
            bar = self._bars[title]
            bar.total = total
            bar.set_postfix_str(postfix, refresh=False)
            bar.update(done - bar.n)
            if done >= total:
                self._bars.pop(title).close()

    def _tick(self) -> None:
        """Keep the bars' clocks going, and say what the run is waiting for wherever no bar does."""
        while not self._closed.wait(TICK_SECONDS):
            with self._lock:
                since = time.monotonic() - QUIET_SECONDS
                waits = [title for title, (_, began) in self._running.items() if began < since]
                has_bar = any(not title.startswith(("sampling", "picture")) for title in self._bars)
                shows_wait = waits and not has_bar and not self._closed.is_set()
                self._show_activity(waits[-1] if shows_wait else None)
                for bar in [*self._bars.values(), *self._activity.values()]:
                    bar.update(0)

    def _show_activity(self, title: str | None) -> None:
        if title not in self._activity:
            for bar in self._activity.values():
                bar.close()
            self._activity = {title: open_bar(title, None, 0, **_ACTIVITY)} if title else {}

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._show_activity(None)
            while self._bars:
                self._bars.popitem()[1].close()


class _AboveBars:
    """A stream for log handlers that lifts the bars out of a line's way."""

    def write(self, text: str) -> None:
        load_tqdm().write(text, file=sys.stderr, end="")

    def flush(self) -> None:
        sys.stderr.flush()


@contextmanager
def shown_progress() -> Iterator[Progress]:
    handlers = [
        handler
        for handler in logging.getLogger().handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr and sys.stderr.isatty()
    ]
    progress = Progress()
    for handler in handlers:
        handler.setStream(_AboveBars())
    try:
        yield progress
    finally:
        progress.close()
        for handler in handlers:
            handler.setStream(sys.stderr)


class PreviewFile:
    """A file that shows the picture while it is drawn. Call it with each finished step."""

    def __init__(self, path: str | None, interval: int, inputs: InputFiles) -> None:
        self._path = _default_preview_path(inputs) if path is None else Path(os.path.expanduser(path))
        self._interval = interval
        check_destination(self._path)
        inputs.refuse("--preview-path", self._path)

    def __call__(self, step: Step) -> None:
        if step.done % self._interval == 0 or step.done == step.total:
            try:
                pictures.save_picture(step.preview(), self._path, overwrite=True, parameters=_PREVIEW_MARK)
            except pictures.PictureError as problem:  # A failed preview must not cost the picture.
                log.warning("%s", problem)


def _default_preview_path(inputs: InputFiles) -> Path:
    """The first of preview.png, preview_2.png and so on that is free or holds an earlier preview."""
    names = numbered_names(Path(DEFAULT_PREVIEW))
    path = next(name for name in names if not os.path.lexists(name) or (_is_preview(name) and name not in inputs))
    if path.name != DEFAULT_PREVIEW:
        log.info("%s is kept, and the preview goes to %s", DEFAULT_PREVIEW, path)
    return path


def _is_preview(path: Path) -> bool:
    with suppress(pictures.PictureError):
        return path.is_file() and pictures.read_metadata(path).parameters == _PREVIEW_MARK
    return False
