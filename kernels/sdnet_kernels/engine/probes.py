"""Checks and times variants on the device at a graph's own shapes, and ranks them by the results (autotuning)."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from sdnet_kernels.backend import Backend, KernelTask, Precision, Variant
from sdnet_kernels.engine.fitting import largest_buffer
from sdnet_kernels.engine.memory import Allocator
from sdnet_kernels.engine.pacing import Pacer, VariantFailed, cost
from sdnet_kernels.engine.plan import PlannedKernel
from sdnet_kernels.engine.records import ProbeRecords, describe, kind_of, record_key
from sdnet_kernels.engine.trial import KernelTrial, trial_bytes
from sdnet_kernels.observer import Observer
from sdnet_proto.errors import DeviceError, SdnetError
from sdnet_proto.reports import LoadOptions

MARGIN = 1.05  # a challenger must beat the default by this much, so that noise seldom decides
PRECISION_MARGIN = 1.25  # f32 also costs twice the memory
PRECISION_FLOPS = (1e9, 4e10)  # a task that is worth timing, and quick to


class NoVariant(DeviceError):
    """Every way to run a task in this type is disabled."""


def override(task: KernelTask, module: str, options: LoadOptions) -> tuple[str, str, str]:
    """The flag that governs the task, its mode in the module, and the family of variants that `on` means."""
    kind = kind_of(task)
    if kind == "attention":
        flag, modes, family = "--flash-attn", options.flash_attention, "fused"
    elif kind.startswith("conv"):
        flag, modes, family = "--conv-direct", options.conv_direct, "direct"
    else:
        return "", "auto", ""
    names = (module, module.rstrip("0123456789"), "")  # such as controlnet2, every ControlNet, and every module
    return flag, next((modes[name] for name in names if name in modes), "auto"), family


class VariantChooser:
    """Says which variants may run a task and in what order, by the probe records and the user's flags."""

    def __init__(self, backend: Backend, records: ProbeRecords, observer: Observer) -> None:
        self._backend = backend
        self._records = records
        self._observer = observer
        # A failure is cheap to meet again and may be temporary, so it is not stored on disk.
        self._failures: dict[tuple[str, KernelTask], str] = {}
        self._suspects: set[str] = set()

    def disable(self, name: str, reason: str, dtype: str = "") -> None:
        """Disables a variant on this device, in one type or in all."""
        self._records.put("disabled", f"{name} {dtype}".strip(), reason)
        self._records.sync()
        scope = f" in {dtype}" if dtype else ""
        self._observer.decision(f"the kernel {name} is disabled{scope} on this device: it {reason}", warning=True)

    def note_failure(self, failure: VariantFailed) -> None:
        name = failure.variant.name
        self._failures[name, failure.task] = failure.reason
        text = f"the kernel {name} is skipped: on {describe(failure.task)} it {failure.reason}"
        self._observer.decision(text, warning=name not in self._suspects)
        self._suspects.add(name)

    def _why_unusable(self, variant: Variant, task: KernelTask) -> str | None:
        name = variant.name
        get = self._records.get
        disabled = get("disabled", name) or get("disabled", f"{name} {task.precision.activations}")
        return disabled or self._failures.get((name, task))

    def allowed(self, task: KernelTask) -> list[Variant]:
        """The variants that are neither disabled nor failing, with the best first."""
        offered = self._backend.variants(task)
        usable = [variant for variant in offered if not self._why_unusable(variant, task)]
        if not usable:
            reasons = "".join(f"; {variant.name} {self._why_unusable(variant, task)}" for variant in offered)
            raise NoVariant(
                f"{self._backend.device.name} has no working kernel for {describe(task)} in "
                f"{task.precision.activations}{reasons}",
                remedy="place the module on another device, or update the driver. "
                f"To try the disabled kernels again, delete {self._records.path}",
            )
        order = (self._records.get("task", record_key(task)) or {}).get("order", [])
        rank = {name: place for place, name in enumerate(order)}
        return sorted(usable, key=lambda variant: (variant.name in self._suspects, rank.get(variant.name, len(order))))

    def ranking(self, options: LoadOptions, task: KernelTask, module: str) -> list[Variant]:
        """The allowed variants that follow the user's flags, or all of them if none does."""
        allowed = self.allowed(task)
        _, mode, family = override(task, module, options)
        wanted = [variant for variant in allowed if mode == "auto" or (variant.family == family) == (mode == "on")]
        return wanted or allowed

    def reason(self, options: LoadOptions, task: KernelTask, module: str, variant: Variant) -> str:
        """Says why the variant was chosen, for the verbose log."""
        flag, mode, family = override(task, module, options)
        if mode != "auto":
            obeyed = (variant.family == family) == (mode == "on")
            return f"{flag} is {mode}" if obeyed else f"no kernel here can follow {flag} {mode}"
        record = self._records.get("task", record_key(task)) or {}
        if variant.name != self.allowed(task)[0].name:
            return "the preferred kernel needs too much memory"
        if times := record.get("seconds"):
            return "checked; " + ", ".join(f"{name} {seconds * 1000:.3g} ms" for name, seconds in times.items())
        return f"not timed; it won on {record['like']}" if "like" in record else "not timed; the default here"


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
    """Runs the probes. `make_room(nbytes)` evicts what is idle, and says whether that many bytes now fit."""

    def __init__(
        self,
        allocator: Allocator,
        pacer: Pacer,
        records: ProbeRecords,
        choices: VariantChooser,
        make_room: Callable[[int], bool],
    ) -> None:
        self._allocator = allocator
        self._pacer = pacer
        self._records = records
        self._choices = choices
        self._make_room = make_room
        self.allowance = probe_allowance(pacer.backend.probe_seconds)

    def _runnable(self, task: KernelTask, variants: Iterable[Variant]) -> list[Variant]:
        limit = self._allocator.limit
        return [v for v in variants if largest_buffer(v, task) <= limit and self._make_room(trial_bytes(task, v))]

    def _passes(self, trial: KernelTrial, task: KernelTask, variant: Variant) -> bool:
        try:
            problem = trial.problem(variant)
        except VariantFailed as failure:
            self._choices.note_failure(failure)
            return False
        if problem:
            # One wrong answer disables the variant in this type, because it cannot be checked at every other shape.
            self._choices.disable(variant.name, f"{problem} on {describe(task)}", task.precision.activations)
        else:
            self._records.put("checked", _check_key(task, variant), True)
        return not problem

    def race(self, task: KernelTask, deadline: float = math.inf) -> dict[str, float]:
        """Times the variants, and returns their seconds with the winner first.

        The winner's answer has been checked at this very shape.
        """
        times: dict[Variant, float] = {}
        variants = self._runnable(task, self._choices.allowed(task))
        with KernelTrial(task, self._allocator, self._pacer) as trial:

            def time_once(variant: Variant) -> None:
                try:
                    times[variant] = min(trial.seconds(variant), times.get(variant, math.inf))
                except VariantFailed as failure:
                    self._choices.note_failure(failure)

            def handicapped(variant: Variant) -> float:
                return times[variant] * (1 if variant is variants[0] else MARGIN)

            for variant in variants:
                if not times or time.monotonic() <= deadline:
                    time_once(variant)
            # A GPU lowers its clocks while the operands are made up, so a default that has lost gets a second try.
            if times and not self._pacer.backend.device.is_cpu and min(times, key=handicapped) is not variants[0]:
                time_once(next(iter(times)))
            order = sorted(times, key=handicapped)
            while order and not self._passes(trial, task, order[0]):
                order.pop(0)
        return {variant.name: times[variant] for variant in order}

    def _may_be_timed(self, task: KernelTask) -> bool:
        """Whether the task has no final choice yet.

        A stored choice is final, so that a picture can be drawn again exactly, unless the user now allows more time.
        """
        record = self._records.get("task", record_key(task)) or {"allowance": 0}
        return record.get("allowance", math.inf) < self.allowance

    def time_variants(self, kernels: Iterable[PlannedKernel], deadline: float) -> bool:
        """Times the costliest tasks until the deadline, and says whether it recorded anything new.

        The other tasks take the winner of the nearest shape.
        """
        totals: Counter[str] = Counter()
        tasks: dict[str, KernelTask] = {}
        for kernel in kernels:
            totals[record_key(kernel.task)] += cost(kernel.task)
            tasks.setdefault(record_key(kernel.task), kernel.task)
        ordered = [tasks[key] for key, _ in totals.most_common()]
        waiting = [task for task in ordered if self._may_be_timed(task) and len(self._choices.allowed(task)) > 1]
        saved = time.monotonic()
        untimed = list(waiting)
        # The estimates fall as the device's rate is learnt, so a task that seemed too long may get its turn later.
        while task := self._first_affordable(untimed, deadline):
            self._pacer.observer.progress("probe", len(waiting) - len(untimed), len(waiting))
            untimed.remove(task)
            times = self.race(task, deadline)
            if len(times) > 1:
                self._records.put("task", record_key(task), {"order": list(times), "seconds": times})
            if time.monotonic() > saved + 2:  # a crashing driver would take unsaved results with it
                self._records.sync()
                saved = time.monotonic()
        for task in filter(self._may_be_timed, waiting):
            self._records.put(
                "task", record_key(task), self._from_nearest_shape(task, ordered) | {"allowance": self.allowance}
            )
        if waiting:
            self._pacer.observer.progress("probe", len(waiting), len(waiting))
            self._records.sync()
        return bool(waiting)

    def _first_affordable(self, tasks: list[KernelTask], deadline: float) -> KernelTask | None:
        """At least two variants must each run twice."""
        left = deadline - time.monotonic()
        return next((task for task in tasks if 4 * self._pacer.estimate(task) < left), None)

    def _from_nearest_shape(self, task: KernelTask, others: list[KernelTask]) -> dict[str, Any]:
        def extents(of: KernelTask) -> tuple[int, ...]:
            return of.output.n * of.output.pixels, of.output.c, of.inputs[0].c

        def distance(other: KernelTask) -> float:
            return sum(abs(math.log2(a / b)) for a, b in zip(extents(task), extents(other), strict=True))

        def offered(of: KernelTask) -> list[str]:
            return [variant.name for variant in self._pacer.backend.variants(of)]

        # The back end's default for a shape is overruled only where the same default lost on a shape like it.
        own = offered(task)
        for other in sorted((other for other in others if kind_of(other) == kind_of(task)), key=distance):
            record = self._records.get("task", record_key(other)) or {}
            if "seconds" in record and offered(other)[0] == own[0] and record["order"][0] in own:
                return {"order": record["order"][:1], "like": describe(other)}
        return {}

    def verify(self, kernels: Iterable[PlannedKernel], every_shape: bool = False) -> bool:
        """Checks each variant that is new on this device on its smallest task, and says whether all passed."""
        passed = True
        distinct = {(kernel.task, kernel.variant.name): kernel.variant for kernel in kernels}
        for (task, name), variant in sorted(distinct.items(), key=lambda item: cost(item[0][0])):
            if not every_shape and self._records.get("checked", _check_key(task, variant)):
                continue
            if any(other.name == name for other in self._choices.allowed(task)) and self._runnable(task, [variant]):
                with KernelTrial(task, self._allocator, self._pacer) as trial:
                    passed &= self._passes(trial, task, variant)
        self._records.sync()
        return passed

    def wide_is_faster(self, kernels: Iterable[PlannedKernel]) -> str | None:
        """Why f32 should replace the type of these kernels, if it should. Some devices only emulate half precision."""
        flops: Counter[KernelTask] = Counter()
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

    def _default_seconds(self, task: KernelTask) -> float | None:
        if max(shape.size for shape in (*task.inputs, task.output)) * 4 > self._allocator.limit:
            return None
        try:
            return next(iter(self.race(task, deadline=0).values()), None)
        except NoVariant:
            return None


def _check_key(task: KernelTask, variant: Variant) -> str:
    return f"{variant.name} {kind_of(task)} {task.precision.activations}/{task.precision.weights}"
