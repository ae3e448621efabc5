"""Progress on standard error: each stage as it runs, and at the end where the time went."""

from __future__ import annotations

import logging
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from sdnet.cli.bars import QUIET_SECONDS, open_bar
from sdnet.cluster import Plan
from sdnet.context import Events, Step
from sdnet.pipeline import Picture, Result
from sdnet.planning.reasons import format_seconds
from sdnet.planning.splits import placed_in_words

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
_STAGES = {"upload": "uploading to {}", "probe": "probing kernels on {}", "load": "loading on {}", "tiles": "tiles"}
_ACTIVITIES = {
    "read": "reading the model",
    "plan": "finding and measuring the workers",
    "upload": "checking what {worker} holds of the {what}",
    "load": "loading the {what} on {worker}",
    "text": "encoding the prompt on {worker}",
    "encode": "encoding the picture on {worker}",
    "decode": "decoding on {worker}",
}
_ALWAYS_TOLD = ("upload", "probe", "load", "sampling", "decode")
_SHARE: dict[str, Any] = {"bar_format": "{l_bar}{bar}| [{elapsed}<{remaining}]"}
_BYTES: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
# tqdm's own rate would count the loading before the first step.
_STEPS: dict[str, Any] = {"bar_format": "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"}
_ACTIVITY: dict[str, Any] = {"bar_format": "{desc} [{elapsed}]"}


def _title(picture: int, pictures: int) -> str:
    return "sampling" if pictures == 1 else f"picture {picture + 1} of {pictures}"


class Progress(Events):
    """One bar for each worker and stage, and one for each picture's steps."""

    def __init__(self) -> None:
        self._bars: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._running: dict[str, tuple[int, float]] = {}  # by title: how many are, and since when
        self._activity: dict[str, Any] = {}  # the one of them that is shown
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._said: list[tuple[str, str]] = []
        self.with_seeds = True
        self.preview: Callable[[Step], None] | None = None
        threading.Thread(target=self._tick, name="sdnet-progress", daemon=True).start()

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

    def stage_changed(self, stage: str, worker: str, what: str, running: bool) -> None:
        if stage in _ACTIVITIES:
            title = _ACTIVITIES[stage].format(worker=worker, what=what)
            with self._lock:
                count, began = self._running.pop(title, (0, time.monotonic()))
                if count := count + (1 if running else -1):
                    self._running[title] = count, began
                elif title in self._activity:
                    self._show_activity(None)

    def reading(self, task: str, done: int, total: int) -> None:
        self._show(task, done, total, QUIET_SECONDS, **_BYTES)

    def sampling(self, picture: int, pictures: int, steps: int) -> None:
        if steps:
            self._show(_title(picture, pictures), 0, steps, 0, **_STEPS)

    def step(self, step: Step) -> None:
        with self._lock:
            self._step_seconds.append(step.seconds)
            seconds, left = statistics.median(self._step_seconds), step.total - step.done
        rate = f"{format_seconds(seconds)}/step" + f", {tqdm.format_interval(seconds * left)} left" * bool(left)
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
            stage: seconds for stage, seconds in result.stage_seconds.items() if stage in _ALWAYS_TOLD or seconds > 0.5
        }
        times = ", ".join(f"{stage} {format_seconds(seconds)}" for stage, seconds in told.items())
        log.info("took %s: %s", format_seconds(result.seconds), times)

    def picture(self, picture: Picture) -> None:
        log.info("saved %s%s", picture.path, f" (seed {picture.seed})" * self.with_seeds)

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
        """Keeps the clocks going, and says what is being waited for wherever no bar does."""
        while not self._closed.wait(TICK_SECONDS):
            with self._lock:
                since = time.monotonic() - QUIET_SECONDS
                waits = [title for title, (_, began) in self._running.items() if began < since]
                has_bar = any(not title.startswith(("sampling", "picture")) for title in self._bars)
                self._show_activity(waits[-1] if waits and not has_bar and not self._closed.is_set() else None)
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
