"""Draws the noise that a sampler adds on another thread, so that the steps before it need not wait."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from sdnet.cluster import Deferred
from sdnet.sampling import Noise

_thread = ThreadPoolExecutor(1, "sdnet-noise")  # a stream of noise must be drawn in order


class NoiseAhead:
    """As `Noise`, but it gives Deferred arrays. What is still to be drawn when it is left is dropped."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._draws: WeakSet[Future[np.ndarray]] = WeakSet()

    def __call__(self, shape: tuple[int, ...]) -> Deferred:
        return self._later(shape, self._noise, shape)

    def path(self, shape: tuple[int, ...], low: float, high: float) -> Callable[[float, float], Deferred]:
        return partial(self._later, shape, self._noise.path(shape, low, high))

    def _later(self, shape: tuple[int, ...], draw: Callable[..., np.ndarray], *arguments: Any) -> Deferred:
        future = _thread.submit(draw, *arguments)
        self._draws.add(future)
        return Deferred.of_future(shape, future)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in list(self._draws):
            future.cancel()
