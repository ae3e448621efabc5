"""Several runs of one graph in one call, each fed by a little arithmetic on the outputs of those before.

A fast card then goes from step to step without waiting for its coordinator. The arithmetic is IEEE f32, one operation
at a time, so every machine gets the same bits.

Values are numbered as they appear: the batch items of the first run's outputs, by the outputs' names; the terms of the
first `NextRun`; the items of the second run; and so on.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sdnet_proto.failures import ProtocolError
from sdnet_proto.graph import Graph
from sdnet_proto.halves import widened
from sdnet_proto.sizes import MIB
from sdnet_proto.wire import MAX_NAME, Message

# These are Python's operators, so that they serve the arrays of numpy and of a device alike.
ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
MAX_NEXT_RUNS = 64
MAX_TERMS = 4096
MAX_BYTES = 256 * MIB  # of all its values together

Tensors = Mapping[str, np.ndarray]
# A key of ARITHMETIC with two values' numbers, "given" with a shape, or "number" with the last field. A chain has
# hundreds, and a class would take milliseconds to make and to pickle.
Term = tuple[str, tuple[int, ...], float]


class NextRun(NamedTuple):
    """The arithmetic that leads to a further run, and the values that feed it. Other inputs stay as they were."""

    terms: list[Term]
    inputs: dict[str, int]


@dataclass
class Chain:
    next_runs: list[NextRun] = field(default_factory=list)
    given: dict[str, np.ndarray] = field(default_factory=dict)  # by `given_name`; they travel as frames
    finished: list[Tensors] = field(default_factory=list)  # the outputs that a crashed process had reported

    def encode(self, into: Message) -> None:
        for terms, inputs in self.next_runs:
            into.add(
                inputs=inputs,
                ops=[op for op, _, _ in terms],
                numbers=[number for _, _, number in terms],
                argument_counts=[len(arguments) for _, arguments, _ in terms],
                arguments=[value for _, arguments, _ in terms for value in arguments],
            )

    def follow(self, run: Callable[[Tensors], Tensors], report: Callable[[Tensors], None]) -> Tensors:
        """Makes every run of the chain. `run` is given the inputs that have changed.

        The outputs of the last run are returned, and those of the others go to `report`.
        """
        values = ChainValues(self, np.asarray)
        changed: Tensors = {}
        for index in range(len(self.next_runs)):
            outputs = self.finished[index] if index < len(self.finished) else run(changed)
            with np.errstate(all="ignore"):  # the engine refuses inputs that are not finite
                changed = {**changed, **values.after({name: widened(array) for name, array in outputs.items()})}
            if index >= len(self.finished):
                report(outputs)
        return run(changed)


class ChainValues:
    """Does a chain's arithmetic, on the host or on a device. `place` puts an f32 array where that happens."""

    def __init__(self, chain: Chain, place: Callable[[np.ndarray], Any]) -> None:
        self._next_runs = enumerate(chain.next_runs)
        self._given = chain.given
        self._place = place
        self._last_use = {value: index for index, each in enumerate(chain.next_runs) for value in _read_by(each)}
        self._values: dict[int, Any] = {}
        self._count = 0

    def after(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the outputs of one run in f32, and gives the inputs that change for the next."""
        index, (terms, inputs) = next(self._next_runs)
        for name in sorted(outputs):
            for item in outputs[name]:
                self._add(item[None])
        for op, arguments, number in terms:
            if op in ARITHMETIC:
                self._add(ARITHMETIC[op](self._values[arguments[0]], self._values[arguments[1]]))
            elif op == "number":
                self._add(self._place(np.array(number, np.float32)))
            else:
                self._add(self._place(widened(self._given[given_name(self._count)])))
        changed = {name: self._values[value] for name, value in inputs.items()}
        self._values = {value: array for value, array in self._values.items() if self._last_use.get(value, 0) > index}
        return changed

    def _add(self, array: Any) -> None:
        self._values[self._count] = array
        self._count += 1


def given_name(value: int) -> str:
    return f"#{value}"


def _read_by(next_run: NextRun) -> list[int]:
    operands = [value for op, arguments, _ in next_run.terms if op in ARITHMETIC for value in arguments]
    return [*operands, *next_run.inputs.values()]


def decode_chain(next_runs: Iterable[Message], graph: Graph) -> tuple[Chain, dict[str, tuple[int, ...]]]:
    """The checked chain, and the shapes of the given tensors that must follow it."""
    chain = Chain()
    given = {}
    size = term_count = 0
    items = [(1, *shape[1:]) for _, shape in sorted(graph.output_shapes.items()) for _ in range(shape[0])]
    shapes: list[tuple[int, ...]] = []
    for next_run in next_runs:
        term_count += len(next_run.ops)
        if len(chain.next_runs) == MAX_NEXT_RUNS or term_count > MAX_TERMS:
            raise ProtocolError(f"a chain may have {MAX_NEXT_RUNS} further runs and {MAX_TERMS} terms")
        start = len(shapes)
        terms = _terms_of(next_run)
        shapes += items
        for kind, arguments, _ in terms:
            if kind == "given":
                given[given_name(len(shapes))] = arguments
            shapes.append(_shape_of(kind, arguments, shapes))
        size += 4 * sum(map(math.prod, shapes[start:]))
        if size > MAX_BYTES:
            raise ProtocolError(f"the values of a chain may take {MAX_BYTES // MIB} MiB")
        inputs = dict(next_run.inputs)
        for name, value in inputs.items():
            op = graph.inputs.get(name)
            if op is None or op.lifetime != "step" or value >= len(shapes) or shapes[value] != tuple(op.dims):
                raise ProtocolError(f"a chain cannot feed its value {value} to the input {name[:MAX_NAME]!r}")
        chain.next_runs.append(NextRun(terms, inputs))
    if any(op.lifetime == "late" or name in given for name, op in graph.inputs.items()):
        raise ProtocolError("a graph with late inputs, or with inputs named like given tensors, cannot run in a chain")
    return chain, given


def _terms_of(next_run: Message) -> list[Term]:
    ops = next_run.ops[:]
    numbers = next_run.numbers[:]
    counts = next_run.argument_counts[:]
    arguments = tuple(next_run.arguments[:])
    if not len(ops) == len(numbers) == len(counts) or sum(counts) != len(arguments):
        raise ProtocolError("the terms of a chain are malformed")
    terms = zip(ops, numbers, counts, itertools.accumulate(counts), strict=True)
    return [(op, arguments[end - count : end], number) for op, number, count, end in terms]


def _shape_of(op: str, arguments: tuple[int, ...], earlier: list[tuple[int, ...]]) -> tuple[int, ...]:
    if op == "number" and not arguments:
        return ()
    if op == "given" and len(arguments) == 4 and all(arguments):
        return arguments
    if op in ARITHMETIC and len(arguments) == 2 and max(arguments) < len(earlier):
        first, second = earlier[arguments[0]], earlier[arguments[1]]
        if first == second or not first or not second:
            return first or second
    raise ProtocolError(f"the value {len(earlier)} of a chain, {op[:MAX_NAME]!r} of {arguments[:5]}, is malformed")
