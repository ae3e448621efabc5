"""Checks and times variants on the device, at a graph's own shapes."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from sdnet_kernels.backend import Precision, Task, Variant
from sdnet_kernels.engine.choices import Choices, NoVariant
from sdnet_kernels.engine.fitting import largest_buffer
from sdnet_kernels.engine.memory import Allocator
from sdnet_kernels.engine.pacing import Pacer, VariantFailed, cost
from sdnet_kernels.engine.plan import Kernel
from sdnet_kernels.engine.records import Records
from sdnet_kernels.engine.tasks import describe, kind_of, record_key
from sdnet_kernels.engine.trial import Trial, trial_bytes
from sdnet_proto.errors import SdnetError

MARGIN = 1.05  # a challenger must beat the default by this much, so that noise seldom decides
PRECISION_MARGIN = 1.25  # f32 also costs twice the memory
PRECISION_FLOPS = (1e9, 4e10)  # a task that is worth timing, and quick to


def probe_allowance(default: float) -> float:
    text = os.environ.get("SDNET_PROBE_SECONDS", "")
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = -1
    if not 0 <= seconds < math.inf:
        raise SdnetError(f"SDNET_PROBE_SECONDS must be a number of seconds, not {text!r}")
    return seconds


class Prober:
    """`make_room(nbytes)` evicts what is idle, and says whether that many bytes now fit."""

    def __init__(
        self, allocator: Allocator, pacer: Pacer, records: Records, choices: Choices, make_room: Callable[[int], bool]
    ) -> None:
        self._allocator, self._pacer, self._records, self._choices = allocator, pacer, records, choices
        self._make_room = make_room
        self.allowance = probe_allowance(pacer.backend.probe_seconds)

    def _runnable(self, task: Task, variants: Iterable[Variant]) -> list[Variant]:
        limit = self._allocator.limit
        return [v for v in variants if largest_buffer(v, task) <= limit and self._make_room(trial_bytes(task, v))]

    def _passes(self, trial: Trial, task: Task, variant: Variant) -> bool:
        try:
            problem = trial.problem(variant)
        except VariantFailed as failure:
            self._choices.note_failure(failure)
            return False
        if problem:
            # One wrong shape condemns the variant in this type: it cannot be checked at every other.
            self._choices.bar(variant.name, f"{problem} on {describe(task)}", task.precision.activations)
        else:
            self._records.put("checked", _check_key(task, variant), True)
        return not problem

    def race(self, task: Task, deadline: float = math.inf) -> dict[str, float]:
        """Seconds by variant, the winner first. The winner's answer has been checked at this very shape."""
        times: dict[Variant, float] = {}
        variants = self._runnable(task, self._choices.allowed(task))
        with Trial(task, self._allocator, self._pacer) as trial:
            for variant in variants:
                if times and time.monotonic() > deadline:
                    break
                try:
                    times[variant] = trial.seconds(variant)
                except VariantFailed as failure:
                    self._choices.note_failure(failure)
            order = sorted(times, key=lambda variant: times[variant] * (1 if variant is variants[0] else MARGIN))
            while order and not self._passes(trial, task, order[0]):
                order.pop(0)
        return {variant.name: times[variant] for variant in order}

    def _is_open(self, task: Task) -> bool:
        """A choice is final, so that a picture can be drawn again exactly, unless the user allows more time."""
        record = self._records.get("task", record_key(task)) or {"allowance": 0}
        return record.get("allowance", math.inf) < self.allowance

    def time_variants(self, kernels: Iterable[Kernel], deadline: float) -> bool:
        """Race the costliest tasks until the deadline. The rest follow the nearest shape. Says if anything is new."""
        totals: Counter[str] = Counter()
        tasks: dict[str, Task] = {}
        for kernel in kernels:
            totals[record_key(kernel.task)] += cost(kernel.task)
            tasks.setdefault(record_key(kernel.task), kernel.task)
        ordered = [tasks[key] for key, _ in totals.most_common()]
        waiting = [task for task in ordered if self._is_open(task) and len(self._choices.allowed(task)) > 1]
        saved = time.monotonic()
        for done, task in enumerate(waiting):
            self._pacer.observer.progress("probe", done, len(waiting))
            # At least two variants must each run twice.
            affordable = time.monotonic() + 4 * self._pacer.estimate(task) < deadline
            times = self.race(task, deadline) if affordable else {}
            if len(times) > 1:
                self._records.put("task", record_key(task), {"order": list(times), "seconds": times})
            if time.monotonic() > saved + 2:  # a crashing driver would take unsaved results with it
                self._records.sync()
                saved = time.monotonic()
        for task in filter(self._is_open, waiting):
            self._records.put("task", record_key(task), self._borrowed(task, ordered) | {"allowance": self.allowance})
        if waiting:
            self._pacer.observer.progress("probe", len(waiting), len(waiting))
            self._records.sync()
        return bool(waiting)

    def _borrowed(self, task: Task, others: list[Task]) -> dict[str, Any]:
        def extents(of: Task) -> tuple[int, ...]:
            return of.output.n * of.output.pixels, of.output.c, of.inputs[0].c

        def distance(other: Task) -> float:
            return sum(abs(math.log2(a / b)) for a, b in zip(extents(task), extents(other), strict=True))

        def offered(of: Task) -> list[str]:
            return [variant.name for variant in self._pacer.backend.variants(of)]

        # The back end's default for a shape is overruled only where the same default lost on a shape like it.
        own = offered(task)
        for other in sorted((other for other in others if kind_of(other) == kind_of(task)), key=distance):
            record = self._records.get("task", record_key(other)) or {}
            if "seconds" in record and offered(other)[0] == own[0] and record["order"][0] in own:
                return {"order": record["order"][:1], "like": describe(other)}
        return {}

    def verify(self, kernels: Iterable[Kernel], every_shape: bool = False) -> bool:
        """No variant runs unchecked: one that is new here is tried on its smallest task. Says whether all passed."""
        passed = True
        distinct = {(kernel.task, kernel.variant.name): kernel.variant for kernel in kernels}
        for (task, name), variant in sorted(distinct.items(), key=lambda item: cost(item[0][0])):
            if not every_shape and self._records.get("checked", _check_key(task, variant)):
                continue
            if any(other.name == name for other in self._choices.allowed(task)) and self._runnable(task, [variant]):
                with Trial(task, self._allocator, self._pacer) as trial:
                    passed &= self._passes(trial, task, variant)
        self._records.sync()
        return passed

    def wide_is_faster(self, kernels: Iterable[Kernel]) -> str | None:
        """Why f32 should replace the type of these kernels, if it should. Some devices only emulate half precision."""
        flops: Counter[Task] = Counter()
        for kernel in kernels:
            if (
                kind_of(kernel.task).startswith("conv")
                and PRECISION_FLOPS[0] <= kernel.task.flops <= PRECISION_FLOPS[1]
            ):
                flops[kernel.task] += kernel.task.flops
        if not flops or not self.allowance:
            return None
        narrow = flops.most_common(1)[0][0]
        weights = narrow.precision.weights if self._pacer.backend.widens_weights_freely else "f32"
        wide = replace(narrow, precision=Precision("f32", weights))
        if self._records.get("precision", record_key(narrow)) is None:
            self._records.put("precision", record_key(narrow), [self._default_seconds(task) for task in (narrow, wide)])
            self._records.sync()
        slow, quick = self._records.get("precision", record_key(narrow))
        if not slow or not quick or slow < quick * PRECISION_MARGIN:
            return None
        return f"{describe(narrow)} is {slow / quick:.1f} times slower in {narrow.precision.activations}"

    def _default_seconds(self, task: Task) -> float | None:
        if max(shape.size for shape in (*task.inputs, task.output)) * 4 > self._allocator.limit:
            return None
        try:
            return next(iter(self.race(task, deadline=0).values()), None)
        except NoVariant:
            return None


def _check_key(task: Task, variant: Variant) -> str:
    return f"{variant.name} {kind_of(task)} {task.precision.activations}/{task.precision.weights}"
