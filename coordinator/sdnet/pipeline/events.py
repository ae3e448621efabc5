"""What a caller hears while a picture is drawn, and how it stops one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sdnet import cluster
from sdnet_proto.errors import Cancelled

if TYPE_CHECKING:
    from PIL.Image import Image

    from sdnet.pipeline.result import Picture


@dataclass(frozen=True)
class Step:
    """A finished sampling step. `done` and `total` count over both passes of a hires fix."""

    picture: int  # within the batch, from 0
    pictures: int
    done: int
    total: int
    seconds: float
    # A rough picture at the latent's size. It is computed when called, with no worker, and may be called later.
    preview: Callable[[], Image] = field(repr=False)


class Events(cluster.Events):
    """Subclass it to show progress. Methods are called from several threads and should return quickly."""

    def reading(self, task: str, done: int, total: int) -> None:
        """While a model file is downloaded, converted or hashed, in bytes."""

    def sampling(self, picture: int, pictures: int, steps: int) -> None:
        """Before a picture's first step, which can be a minute away on a slow device."""

    def step(self, step: Step) -> None:
        """After each sampling step."""

    def picture(self, picture: Picture) -> None:
        """After each picture of the batch is finished and, if there is an output, saved."""


class Cancellation:
    """Pass one to `Pipeline.generate`; `cancel` then stops the workers' work and makes it raise `Cancelled`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stops: list[Callable[[], None]] = []
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """From any thread, at any time, also before the picture has begun."""
        with self._lock:
            self._cancelled, stops = True, list(self._stops)
        for stop in stops:
            stop()

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled

    @contextmanager
    def stopping(self, stop: Callable[[], None]) -> Iterator[None]:
        """While inside, `cancel` calls `stop`."""
        with self._lock:
            self.check()
            self._stops.append(stop)
        try:
            yield
        finally:
            with self._lock:
                self._stops.remove(stop)
