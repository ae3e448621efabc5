"""Counts one picture's steps, over its passes and tiles, for the caller's `Events`."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable

from PIL.Image import Image

from sdnet.context import Cancellation, Events, Step


class Steps:
    """Thread-safe, since a picture's tiles are drawn side by side."""

    def __init__(self, picture: int, pictures: int, total: int, events: Events, cancellation: Cancellation) -> None:
        self.seconds: list[float] = []
        self._picture, self._pictures, self._total = picture, pictures, total
        self._events, self._cancellation = events, cancellation
        self._begun, self._lock = threading.Event(), threading.Lock()
        self._frame: Callable[[Image], Image] = lambda preview: preview

    @property
    def left(self) -> int:
        return self._total - len(self.seconds)

    def framed(self, frame: Callable[[Image], Image]) -> Steps:
        """The same count, for a tile. `frame` shows its preview within the whole picture."""
        steps = copy.copy(self)
        steps._frame = frame
        return steps

    def begin(self) -> None:
        with self._lock:
            if not self._begun.is_set():
                self._begun.set()
                self._events.sampling(self._picture, self._pictures, self._total)

    def add(self, seconds: float, preview: Callable[[], Image]) -> None:
        frame = self._frame
        with self._lock:
            self.seconds.append(seconds)
            done = len(self.seconds)
            self._events.step(Step(self._picture, self._pictures, done, self._total, seconds, lambda: frame(preview())))
        self._cancellation.check()
