"""Looking after a phone: its battery's temperature, and the lock that keeps it awake."""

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
log = logging.getLogger(__name__)


def _termux(command: str) -> str | None:
    """These hang for ever when the Termux:API app is missing."""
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
    """`hot` from when the battery passes the limit until it has cooled a little."""

    def __init__(self, limit: float | None, read: Callable[[], float | None] = battery_temperature) -> None:
        self.hot = False
        self._limit, self._read = limit, read
        self._temperature: float | None = None

    @property
    def reason(self) -> str:
        assert self._limit is not None
        return f"the battery is over {self._limit:g} C, so work pauses until it is down to {self._limit - _COOL_BY:g} C"

    def check(self) -> None:
        if self._limit is None:
            return
        was_hot, self._temperature = self.hot, self._read()
        # A sensor that stops answering must not pause the worker for good.
        self.hot = self._temperature is not None and self._temperature > self._limit - _COOL_BY * was_hot
        if self.hot != was_hot:
            log.warning("%s", self.reason if self.hot else "the battery has cooled; work goes on")

    def watch(self, stop: threading.Event) -> None:
        self.check()
        if self._limit is None or (self._temperature is None and not shutil.which("termux-battery-status")):
            return
        if self._temperature is None:
            log.warning("the battery's temperature cannot be read; install the Termux:API app to pause when it is hot")
        while not stop.wait(60 if self._temperature is None else 3 if self.hot else 10):
            self.check()


@contextmanager
def wake_lock() -> Iterator[None]:
    """Without it Android puts the processor and Wi-Fi to sleep with the screen. Elsewhere this does nothing."""
    held = _termux("termux-wake-lock") is not None
    try:
        yield
    finally:
        if held:
            _termux("termux-wake-unlock")
