"""Progress on standard error: bars on a terminal, and a line now and then in a log file."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from sdnet.cluster import Plan
from sdnet.pipeline import Events, Picture, Result, Step
from sdnet.planning.splits import placed_in_words

log = logging.getLogger(__name__)

LINE_SECONDS = 10.0  # between the lines that stand in for a bar
QUIET_SECONDS = 0.5  # a stage that ends sooner is not shown
_STAGES = {"upload": "uploading to {}", "probe": "probing kernels on {}", "load": "loading on {}", "tiles": "tiles"}
_SHARE: dict[str, Any] = {"bar_format": "{l_bar}{bar}| [{elapsed}<{remaining}]"}
_BYTES: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}


class _Lines:
    """Stands in for a bar where carriage returns would litter a file."""

    def __init__(self, desc: str, total: int, delay: float, **style: Any) -> None:
        self.n, self.total, self._style = 0, total, {"prefix": desc, **style}
        self._style["bar_format"] = style.get("bar_format", "{l_bar}{bar}{r_bar}").replace("{bar}", "")
        self._start = time.monotonic()
        self._due, self._delay, self._printed = self._start + LINE_SECONDS, delay, -1

    def update(self, more: int) -> None:
        self.n += more
        if time.monotonic() >= self._due:
            self._print()

    def close(self) -> None:
        if self._printed != self.n and time.monotonic() - self._start >= self._delay:
            self._print()

    def _print(self) -> None:
        now = time.monotonic()
        self._due, self._printed = now + LINE_SECONDS, self.n
        line = tqdm.format_meter(self.n, self.total, now - self._start, **self._style)
        sys.stderr.write(line.replace("||", "") + "\n")


def _extent() -> dict[str, Any]:
    """Terminals that a container or a script opens may report no size, and tqdm then draws nothing."""
    with suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            return {"dynamic_ncols": True}
    return {"ncols": 79, "nrows": 24}


def _title(picture: int, pictures: int) -> str:
    return "sampling" if pictures == 1 else f"picture {picture + 1} of {pictures}"


class Progress(Events):
    """One bar for each worker and stage, and one for each picture's steps."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._bars: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._said: list[tuple[str, str]] = []
        self.with_seeds = True
        self.preview: Callable[[Step], None] | None = None

    def planned(self, plan: Plan) -> None:
        log.info("%s", ", ".join(placed_in_words(module, seats) for module, seats in plan.placement.items()))
        for reason in plan.reasons:
            log.debug("%s", reason)

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        """Each is said once, though a worker repeats some for every module that it loads."""
        if (warning or log.isEnabledFor(logging.DEBUG)) and (worker, text) not in self._said:
            self._said.append((worker, text))
            super().decision(worker, text, warning)

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        style = _BYTES if stage == "upload" else _SHARE
        self._show(_STAGES.get(stage, stage + " on {}").format(worker), done, total, QUIET_SECONDS, **style)

    def reading(self, task: str, done: int, total: int) -> None:
        self._show(task, done, total, QUIET_SECONDS, **_BYTES)

    def sampling(self, picture: int, pictures: int, steps: int) -> None:
        if steps:
            self._show(_title(picture, pictures), 0, steps, 0, unit="step")

    def step(self, step: Step) -> None:
        self._show(_title(step.picture, step.pictures), step.done, step.total, 0, unit="step")
        if self.preview:
            self.preview(step)

    def summarise(self, result: Result) -> None:
        """Say what was done to fit each device, where that has not been said yet."""
        for name, worker in result.statistics["workers"].items():
            for module, _, measure in (entry.rpartition(": ") for entry in worker["measures"]):
                if not any(speaker == name and measure in text for speaker, text in self._said):
                    log.info("%s: to fit the %s: %s", name, module or "device", measure)

    def picture(self, picture: Picture) -> None:
        log.info("saved %s%s", picture.path, f" (seed {picture.seed})" * self.with_seeds)

    def _show(self, title: str, done: int, total: int, delay: float, **style: Any) -> None:
        with self._lock:
            if self._closed:
                return
            if title not in self._bars:
                if self._terminal:
                    style |= {"file": sys.stderr, "leave": not delay, **_extent()}
                self._bars[title] = (tqdm if self._terminal else _Lines)(desc=title, total=total, delay=delay, **style)
            bar = self._bars[title]
            bar.total = total
            bar.update(done - bar.n)
            if done >= total:
                self._bars.pop(title).close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._bars:
                self._bars.popitem()[1].close()


class _AboveBars:
    """A stream for log handlers that lifts the bars out of a line's way."""

    def write(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr, end="")

    def flush(self) -> None:
        sys.stderr.flush()


@contextmanager
def shown_progress() -> Iterator[Progress]:
    # tqdm's own lock is a multiprocessing one, which Android lacks and which starts a helper process elsewhere.
    tqdm.set_lock(threading.RLock())
    handlers = [h for h in logging.getLogger().handlers if isinstance(h, logging.StreamHandler)]
    handlers = [handler for handler in handlers if handler.stream is sys.stderr]
    progress = Progress()
    for handler in handlers:
        handler.setStream(_AboveBars())
    try:
        yield progress
    finally:
        progress.close()
        for handler in handlers:
            handler.setStream(sys.stderr)
