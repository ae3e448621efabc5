"""A sampler's calls of the denoiser, learnt before they are due, and written as a chain that a worker can follow."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from sdnet.cluster.loading import PlacedGraph
from sdnet.context import Cancellation
from sdnet.remote import Outputs, RemoteRun
from sdnet.runs import Phase
from sdnet_proto.chain import ARITHMETIC, MAX_BYTES, MAX_TERMS, Chain, NextRun, Term, given_name

_OPS: dict[object, str] = {function: name for name, function in ARITHMETIC.items()}


Function = Callable[..., np.ndarray]


def _operator(function: Function, reflected: bool = False) -> Callable[[Deferred, Any], Deferred]:
    def apply(self: Deferred, other: Any) -> Deferred:
        if not isinstance(other, Deferred):
            other = np.asarray(other, np.float32) if isinstance(other, np.ndarray) else np.float32(other)
        return Deferred(self.shape, function, (other, self) if reflected else (self, other))

    return apply


class Deferred:
    """An f32 array with the four operators. One without a function waits for someone to set `known`."""

    __slots__ = ("function", "future", "known", "operands", "shape")
    __array_ufunc__ = None  # so that an array on the left of an operator leaves the work to this class

    def __init__(
        self, shape: tuple[int, ...], function: Function | None = None, operands: tuple[Any, ...] = ()
    ) -> None:
        self.shape, self.function, self.operands = shape, function, operands
        self.known: np.ndarray | None = None
        self.future: Future[np.ndarray] | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Deferred:
        deferred = cls(array.shape)
        deferred.known = np.asarray(array, np.float32)
        return deferred

    @classmethod
    def of_future(cls, shape: tuple[int, ...], future: Future[np.ndarray]) -> Deferred:
        """A chain does not wait for it, but ends before the call that needs it."""
        deferred = cls(shape, future.result)
        deferred.future = future
        return deferred

    def at_hand(self) -> np.ndarray | None:
        """Its value, if that takes neither arithmetic nor waiting."""
        return self.value() if self.future and self.future.done() else self.known

    def value(self) -> np.ndarray:
        if self.known is None:
            assert self.function, "it depends on a prediction that has not come"
            self.known = self.function(*(each.value() if type(each) is Deferred else each for each in self.operands))
            self.operands = ()  # lets go of the earlier steps' arrays
        return self.known

    def value_of(self, rows: slice, found: dict[int, np.ndarray]) -> np.ndarray:
        """Some rows of its value. `found` has those rows of values by their ids, such as of a prediction under way."""
        if id(self) not in found:
            if self.known is not None or self.future:
                found[id(self)] = self.value()[:, rows]
            else:
                assert self.function, "it depends on a prediction that has not come"
                found[id(self)] = self.function(*(_rows_of(each, rows, found) for each in self.operands))
        return found[id(self)]

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__ = _operator(operator.truediv)


def _rows_of(value: Any, rows: slice, found: dict[int, np.ndarray]) -> Any:
    if isinstance(value, Deferred):
        return value.value_of(rows, found)
    return value[:, rows] if value.ndim == 4 and value.shape[1] > 1 else value  # the others are the same for all rows


class DenoiserCall(NamedTuple):
    phase: Phase
    inputs: Mapping[str, Deferred | np.ndarray]  # those that change from call to call
    rows: tuple[Deferred, ...]  # of the prediction, one for each item of the batch
    job: Hashable = None  # stands for its other inputs
    is_stale: bool = False  # in patches, it may use the keys and values of the call before it

    def values(self) -> dict[str, np.ndarray]:
        return {name: each.value() if isinstance(each, Deferred) else each for name, each in self.inputs.items()}

    def values_of(
        self, rows: slice, previous: DenoiserCall | None = None, prediction: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Its inputs for some rows of the latent. Of the `previous` call, it needs only those rows' `prediction`."""
        found = {}
        if previous and prediction is not None:
            found = {id(item): values[None] for item, values in zip(previous.rows, prediction, strict=True)}
        return {name: _rows_of(each, rows, found) for name, each in self.inputs.items()}


# Gives the call that is due and those after it, up to a number in all.
Upcoming = Callable[[int], Sequence[DenoiserCall]]


class Lookahead:
    """The sampler computes on Deferred arrays, and its denoiser calls `ask`."""

    def __init__(self) -> None:
        self._calls: deque[DenoiserCall] = deque()  # asked, and not yet answered
        self._answered = 0

    def ask(
        self,
        phase: Phase,
        inputs: Mapping[str, Deferred | np.ndarray],
        shape: tuple[int, ...],
        job: Hashable = None,
        batch: int = 0,
        is_stale: bool = False,
    ) -> tuple[Deferred, ...]:
        """`shape` is that of one item of the prediction. The items are the guidance halves, without a `batch`."""
        rows = tuple(Deferred(shape) for _ in range(batch or 1 + phase.guided))
        self._calls.append(DenoiserCall(phase, inputs, rows, job, is_stale))
        return rows

    def run(
        self, sampler: Iterator[Sequence[Any]], predict: Callable[[DenoiserCall, Upcoming], np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """The values of each step that the sampler yields. It is run ahead only as far as `predict` looks."""
        steps: deque[tuple[Sequence[Deferred], int]] = deque()  # each with the number of calls made by its end

        def advance() -> bool:
            if (step := next(sampler, None)) is not None:
                steps.append((step, self._answered + len(self._calls)))
            return step is not None

        def upcoming(count: int) -> list[DenoiserCall]:
            while len(self._calls) < count and advance():
                pass
            return list(self._calls)[:count]

        while steps or advance():
            step, calls = steps.popleft()
            while self._answered < calls:
                for row, values in zip(self._calls[0].rows, predict(self._calls[0], upcoming), strict=True):
                    row.known = values[None]
                self._calls.popleft()
                self._answered += 1
            yield [deferred.value() for deferred in step]


class _Unchainable(Exception):
    pass


def chain_of(calls: Sequence[DenoiserCall]) -> Chain:
    """It ends before a call that needs another graph or job, or whose inputs a worker could not work out."""
    chain, previous = Chain(), calls[0]
    numbers: dict[int, int] = {}  # by id
    alive: list[object] = []  # every value so far, which keeps the ids apart
    terms: list[Term] = []
    given: dict[str, np.ndarray] = {}
    size = 0

    def count(value: Any) -> int:
        nonlocal size
        size += 4 * math.prod(value.shape)
        if size > MAX_BYTES or len(alive) >= MAX_TERMS:
            raise _Unchainable
        numbers[id(value)] = len(alive)
        alive.append(value)
        return len(alive) - 1

    def number_of(value: Any) -> int:
        if id(value) in numbers:
            return numbers[id(value)]
        known = value.at_hand() if isinstance(value, Deferred) else value
        if known is None:
            if value.function not in _OPS:
                raise _Unchainable
            terms.append((_OPS[value.function], tuple(map(number_of, value.operands)), 0))
        elif known.shape:
            terms.append(("given", known.shape, 0))
            given[given_name(len(alive))] = known
        else:
            terms.append(("number", (), float(known)))
        return count(value)

    for call in takewhile(lambda call: (call.phase, call.job) == (calls[0].phase, calls[0].job), calls[1:]):
        terms, given = [], {}
        try:
            for row in previous.rows:
                count(row)
            fed = {name: number_of(value) for name, value in call.inputs.items()}
        except _Unchainable:
            break
        chain.next_runs.append(NextRun(terms, fed))
        chain.given.update(given)
        previous = call
    return chain


class RunAhead:
    """Holds a chain whose later results are still to be read."""

    def __init__(self) -> None:
        self._held: tuple[RemoteRun, PlacedGraph, Upcoming | None] | None = None

    def keep(self, run: RemoteRun, graph: PlacedGraph, upcoming: Upcoming | None) -> None:
        self._held = (run, graph, upcoming) if run.results_left else None

    def take(
        self, graph: PlacedGraph, upcoming: Upcoming | None, cancellation: Cancellation
    ) -> tuple[Outputs, RemoteRun] | None:
        """The next result, unless the chain has ended or failed, or is for another graph or sampler."""
        held, self._held = self._held, None
        if held is None:
            return None
        run = held[0]
        if held[1:] != (graph, upcoming):
            run.cancel()
            return None
        with cancellation.attached(run.cancel):
            outputs = run.result()
        self.keep(run, graph, upcoming)
        return outputs, run

    def cancel(self) -> None:
        """From any thread."""
        if held := self._held:
            held[0].cancel()
