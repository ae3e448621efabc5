"""A progress bar on a terminal, or a line now and then in a log file."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from sdnet.cli.streams import on_one_line

LINE_SECONDS = 10.0  # between the lines that stand in for a bar
QUIET_SECONDS = 0.5  # a stage that ends sooner is not shown
_FIRST_LINE_SECONDS = 2.0


def open_bar(title: str, total: int | None, delay: float, **style: Any) -> Any:
    """With no `total` it shows only its title and its time, and goes when it is closed."""
    title = on_one_line(title)
    if not sys.stderr.isatty():
        return _Lines(title, total, delay, **style)
    keeps = total is not None and not delay
    return tqdm(desc=title, total=total, delay=delay, file=sys.stderr, leave=keeps, miniters=0, **_extent(), **style)


class _Lines:
    """Stands in for a bar where carriage returns would litter a file."""

    def __init__(self, desc: str, total: int | None, delay: float, **style: Any) -> None:
        self.n, self.total, self._style = 0, total, {"prefix": desc, **style}
        self._style["bar_format"] = style.get("bar_format", "{l_bar}{bar}{r_bar}").replace("{bar}", "")
        self._start = time.monotonic()
        self._due, self._delay, self._printed = self._start + _FIRST_LINE_SECONDS, delay, -1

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
        self._due, self._printed = now + LINE_SECONDS, self.n
        line = tqdm.format_meter(self.n, self.total, now - self._start, **self._style)
        sys.stderr.write(line.replace("||", "") + "\n")


def _extent() -> dict[str, Any]:
    """Terminals that a container or a script opens may report no size, and tqdm then draws nothing."""
    with suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            return {"dynamic_ncols": True}
    return {"ncols": 79, "nrows": 24}
