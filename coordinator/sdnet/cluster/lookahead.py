"""A sampler's calls of the UNet, learnt before they are due, and written as a chain that a worker can follow."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdnet.cluster.deferred import Deferred
from sdnet_proto.chain import ARITHMETIC, MAX_BYTES, MAX_SEQUELS, MAX_TERMS, Chain, Sequel, Term, given_name

CHAIN_SECONDS = 0.25  # a chain is one turn on the device, so other coordinators wait this long
_OPS: dict[object, str] = {function: name for name, function in ARITHMETIC.items()}


class Call(NamedTuple):
    x: Deferred
    timestep: float
    strengths: Sequence[float]
    rows: tuple[Deferred, ...]  # of the prediction, one for each guidance half


# Gives the call that is due and those after it, up to a number in all.
Upcoming = Callable[[int], Sequence[Call]]


def chain_length(step_seconds: float) -> int:
    """How many steps a card is asked for at once."""
    return max(1, min(MAX_SEQUELS, int(CHAIN_SECONDS / max(step_seconds, 1e-6))))


class Lookahead:
    """The sampler computes on Deferred arrays, and its denoiser calls `ask`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._calls: deque[Call] = deque()  # asked, and not yet answered
        self._answered = 0

    def ask(self, x: Deferred, timestep: float, strengths: Sequence[float]) -> tuple[Deferred, ...]:
        self._calls.append(Call(x, timestep, strengths, tuple(Deferred(x.shape) for _ in range(self._rows))))
        return self._calls[-1].rows

    def run(
        self, sampler: Iterator[Sequence[Any]], predict: Callable[[Call, Upcoming], np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """The values of each step that the sampler yields. It is run ahead only as far as `predict` looks."""
        steps: deque[tuple[Sequence[Deferred], int]] = deque()  # each with the number of calls made by its end

        def advance() -> bool:
            if (step := next(sampler, None)) is not None:
                steps.append((step, self._answered + len(self._calls)))
            return step is not None

        def upcoming(count: int) -> list[Call]:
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


def chain_of(first: Call, later: Iterable[tuple[Call, Mapping[str, object]]]) -> Chain:
    """`later` has calls with their inputs, deferred or not. The chain ends where a worker could not work one out."""
    chain, previous = Chain(), first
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
        known = value.known if isinstance(value, Deferred) else value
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

    for call, inputs in later:
        terms, given = [], {}
        try:
            for row in previous.rows:
                count(row)
            fed = {name: number_of(value) for name, value in inputs.items()}
        except _Unchainable:
            break
        chain.sequels.append(Sequel(terms, fed))
        chain.given.update(given)
        previous = call
    return chain
