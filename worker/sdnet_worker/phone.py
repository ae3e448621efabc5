"""Keeps a phone usable while it works: the duty cycle, the pause for a hot battery, and the wake lock."""

from __future__ import annotations

import json
import logging
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SENSOR = Path("/sys/class/power_supply/battery/temp")  # Android's, in tenths of a degree; often unreadable
_COOL_BY = 2.0  # degrees below the limit at which work goes on
# Idle time counts towards the rest that later work needs, but only this much, since a phone cannot store coolness.
_MAX_CREDIT_SECONDS = 0.05
log = logging.getLogger(__name__)


class Duty:
    """Limits the share of the time for which a device is busy, as --duty asks."""

    def __init__(self, share: float) -> None:
        self._rest_per_busy = (1 - share) / share
        self._owed = 0.0
        self._last: float | None = None

    def rest_after(self, busy_seconds: float, now: float, displaced_seconds: float = 0.0) -> float:
        """How long to rest after a submission that has just finished. All the time between submissions is rest.

        `displaced_seconds` is the time within the submission for which another process had the core. It is rest too.
        """
        idle = 0.0 if self._last is None else max(now - self._last - busy_seconds - displaced_seconds, 0.0)
        self._last = now
        earned = busy_seconds * self._rest_per_busy - displaced_seconds
        self._owed = max(self._owed - idle, -_MAX_CREDIT_SECONDS) + earned
        return max(self._owed, 0.0)


def _termux(command: str) -> str | None:
    """Run one of Termux's commands, with a time limit because they hang when the Termux:API app is missing."""
    if program := shutil.which(command):
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                [program], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=10, check=True
            ).stdout
    return None


def battery_temperature() -> float | None:
    with suppress(OSError, ValueError):
        return int(_SENSOR.read_text()) / 10
    with suppress(ValueError, KeyError, TypeError):
        return float(json.loads(_termux("termux-battery-status") or "")["temperature"])
    return None


class Thermostat:
    """Watches the battery, and is `hot` from when it passes the limit until it has cooled a little."""

    def __init__(self, limit: float | None, read: Callable[[], float | None] = battery_temperature) -> None:
        self.hot = False
        self._limit = limit
        self._read = read
        self._temperature: float | None = None

    @property
    def reason(self) -> str:
        assert self._limit is not None
        return f"the battery is over {self._limit:g} C, so work pauses until it is down to {self._limit - _COOL_BY:g} C"

    def check(self) -> None:
        if self._limit is None:
            return
        was_hot = self.hot
        threshold = self._limit - _COOL_BY if was_hot else self._limit
        self._temperature = self._read()
        # A sensor that stops answering must not pause the worker for good.
        self.hot = self._temperature is not None and self._temperature > threshold
        if self.hot != was_hot:
            log.warning("%s", self.reason if self.hot else "the battery has cooled; work goes on")

    def watch(self, stop: threading.Event) -> None:
        self.check()
        if self._limit is None or (self._temperature is None and not shutil.which("termux-battery-status")):
            return
        if self._temperature is None:
            log.warning("the battery's temperature cannot be read; install the Termux:API app to pause when it is hot")
        while not stop.wait(self._seconds_between_checks()):
            self.check()

    def _seconds_between_checks(self) -> float:
        if self._temperature is None:
            return 60
        return 3 if self.hot else 10


@contextmanager
def wake_lock() -> Iterator[None]:
    """Without it Android puts the processor and Wi-Fi to sleep with the screen. Elsewhere this does nothing."""
    held = _termux("termux-wake-lock") is not None
    try:
        yield
    finally:
        if held:
            _termux("termux-wake-unlock")
