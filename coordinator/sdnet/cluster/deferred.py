"""Arrays that are computed only when they are read, so that a sampler can be run ahead of the denoiser."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[..., np.ndarray]


def _operator(function: Function, reflected: bool = False) -> Callable[[Deferred, Any], Deferred]:
    def apply(self: Deferred, other: Any) -> Deferred:
        if not isinstance(other, Deferred):
            other = np.asarray(other, np.float32) if isinstance(other, np.ndarray) else np.float32(other)
        return Deferred(self.shape, function, (other, self) if reflected else (self, other))

    return apply


class Deferred:
    """An f32 array with the four operators. One without a function waits for someone to set `known`."""

    __slots__ = ("function", "known", "operands", "shape")
    __array_ufunc__ = None  # so that an array on the left of an operator leaves the work to this class

    def __init__(
        self, shape: tuple[int, ...], function: Function | None = None, operands: tuple[Any, ...] = ()
    ) -> None:
        self.shape, self.function, self.operands = shape, function, operands
        self.known: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Deferred:
        deferred = cls(array.shape)
        deferred.known = np.asarray(array, np.float32)
        return deferred

    def value(self) -> np.ndarray:
        if self.known is None:
            assert self.function, "it depends on a prediction that has not come"
            self.known = self.function(*(each.value() if type(each) is Deferred else each for each in self.operands))
            self.operands = ()  # lets go of the earlier steps' arrays
        return self.known

    __add__, __radd__ = _operator(np.add), _operator(np.add, reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, reflected=True)
    __truediv__ = _operator(np.divide)
