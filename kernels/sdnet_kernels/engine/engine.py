"""The engine, which loads and runs graphs on one back end. A worker's device process uses nothing else."""

from __future__ import annotations

import dataclasses
import os
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sdnet_kernels.backend import ALIGNMENT, Backend, KernelTask, all_finite
from sdnet_kernels.engine.budget import MemoryBudget
from sdnet_kernels.engine.compiler import GraphCompiler, title, weights_key
from sdnet_kernels.engine.executable import BoundKernel, Executable, NotFinite
from sdnet_kernels.engine.memory import Allocator, WeightBuffers
from sdnet_kernels.engine.pacing import VariantFailed, pacer_for
from sdnet_kernels.engine.plan import ExecutionPlan
from sdnet_kernels.engine.probes import NoVariant, Prober, VariantChooser
from sdnet_kernels.engine.records import ProbeRecords, describe
from sdnet_kernels.engine.residency import DeviceResidency, peak_of
from sdnet_kernels.engine.run_ahead import QueuedStep
from sdnet_kernels.engine.speed import measure_speed, measure_wide_rates
from sdnet_kernels.observer import Observer
from sdnet_proto.chain import Chain, Tensors
from sdnet_proto.errors import DeviceError, DoesNotFit, Flag, GraphError
from sdnet_proto.evaluate import WeightSource
from sdnet_proto.graph import Graph
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.reports import LoadOptions, LoadReport, MemoryReport, OpTiming, Speed
from sdnet_proto.sizes import KIB, MIB, format_size
from sdnet_proto.state import FIRST_SECTION, Turn

MAX_FAILED_ALLOCATIONS = 10
MIN_BUFFER_BYTES = 4 * KIB
T = TypeVar("T")


@dataclass(frozen=True)
class _CachedPlan:
    """A plan, with the room that it was made for. It outlasts its graph's eviction, because planning is slow."""

    plan: ExecutionPlan
    room: int

    def suits(self, room: int) -> bool:
        """Whether it fits. A plan that had to save memory is made again once there is clearly more room."""
        return self.plan.nbytes <= room and not (self.plan.measures and room > 1.2 * self.room)


def _key(graph: Graph, options: LoadOptions) -> Hashable:
    overrides = (tuple(sorted(modes.items())) for modes in (options.conv_direct, options.flash_attention))
    return graph.key, options.dtype, *overrides


class Engine:
    """Runs graphs on one device. It is used from one thread.

    With `careful`, the observer is told of every launch, so that a crash can be traced to its variant.
    """

    def __init__(
        self,
        backend: Backend,
        observer: Observer | None = None,
        *,
        max_memory: int | None = None,
        max_alloc: int | None = None,
        careful: bool = False,
    ) -> None:
        limit = min(max_alloc or backend.device.max_alloc_bytes, backend.device.max_alloc_bytes)
        if limit < MIN_BUFFER_BYTES:
            raise DeviceError(
                Flag("max_alloc"), f" {format_size(limit)} is too small for any buffer", remedy="write it like 1024M"
            )
        self.backend = backend
        self._observer = observer or Observer()
        self.careful = careful
        self._records = ProbeRecords(backend)
        self._allocator = Allocator(backend, limit - limit % ALIGNMENT)
        self._pacer = pacer_for(backend, self._observer, self._records.get("rate"))
        self._budget = MemoryBudget(backend, max_memory)
        self._residency = DeviceResidency(
            self._allocator, WeightBuffers(self._allocator, self._pacer), self._pacer, self._budget
        )
        self._choices = VariantChooser(backend, self._records, self._observer)
        self._prober = Prober(self._allocator, self._pacer, self._records, self._choices, self._residency.make_room)
        self._compiler = GraphCompiler(backend, self._observer, self._records, self._choices, self._prober)
        self._plans: GraphCache[Hashable, _CachedPlan] = GraphCache()
        # These are the wider types that are being tried after an overflow. They are kept between calls, because a
        # sequence-parallel run is stopped before its second try.
        self._widening: dict[Hashable, str] = {}

    def load(self, graph: Graph, source: WeightSource, options: LoadOptions | None = None) -> LoadReport:
        return self._recovering(lambda: self._executable(graph, source, options or LoadOptions())).plan.report

    def forecast(self, graphs: Sequence[tuple[Graph, LoadOptions]]) -> tuple[list[LoadReport | DoesNotFit], int]:
        """How each graph would be loaded, and the peak over those that fit. Nothing is probed or allocated."""
        room = self._residency.room()
        limit = self._allocator.limit
        outcomes: list[ExecutionPlan | DoesNotFit] = []
        for graph, options in graphs:
            self._observer.pace(0)  # shows that the process is alive, and lets it be cancelled
            if (planned := self._plans.get(_key(graph, options))) and planned.suits(room):
                outcomes.append(planned.plan)
                continue
            try:
                outcomes.append(self._compiler.draft(graph, options, limit, room))
            except DoesNotFit as refusal:
                outcomes.append(refusal)
        peak = peak_of((each for each in outcomes if isinstance(each, ExecutionPlan)), self.backend, limit, room)
        return [each.report if isinstance(each, ExecutionPlan) else each for each in outcomes], peak

    def run(
        self,
        graph: Graph,
        source: WeightSource,
        options: LoadOptions | None,
        inputs: Mapping[str, np.ndarray],
        job: Hashable = None,
        turn: Turn = FIRST_SECTION,
    ) -> dict[str, np.ndarray]:
        """Runs the graph, in a wider type if it overflows, and returns the outputs that were not sent.

        The job inputs are read when `job` is None or differs from the last run's, and whenever the graph has been
        reloaded. A graph that has been reloaded has lost its state.
        """
        options = options or LoadOptions()
        if job is None:
            job = object()
        outputs = self._ahead(graph, source, options, inputs, job, lambda step: step.run(inputs, graph.pixels))
        if outputs is not None:
            return outputs
        key = _key(graph, options)

        def attempt() -> tuple[ExecutionPlan, dict[str, np.ndarray] | None]:
            executable = self._executable(graph, source, options, self._widening.get(key))
            watch = (lambda bound: None) if self.careful else None
            try:
                outputs = self._run(executable, inputs, source, job, watch, graph.pixels, turn)
            except NotFinite:
                return executable.plan, None
            return executable.plan, outputs

        while True:
            plan, outputs = self._recovering(attempt)
            if outputs is not None:
                break
            self._forget(key)
            tried = self._widening.pop(key, None)  # It is removed first, because the next line may raise.
            if wider := self._after_overflow(graph, plan, inputs, turn.section) or tried:
                self._widening[key] = wider
        if self._widening.pop(key, None):
            self._records.put("widened", weights_key(graph), plan.dtype)
            self._records.sync()
        return outputs

    def follow(
        self,
        graph: Graph,
        source: WeightSource,
        options: LoadOptions,
        inputs: Tensors,
        job: Hashable,
        chain: Chain,
        report: Callable[[Tensors], None],
    ) -> Tensors:
        """Makes every run of a chain. The last one's outputs are returned, and those of the others go to `report`."""
        if job is None:
            job = object()
        if not (chain.finished or graph.pixels):
            ahead = self._ahead(graph, source, options, inputs, job, lambda step: step.follow(inputs, chain, report))
            if ahead is not None:
                return ahead

        def run(changed: Tensors) -> Tensors:
            return self.run(graph, source, options, ChainMap(changed, inputs), job)  # type: ignore[arg-type]

        return chain.follow(run, report)

    def _ahead(
        self,
        graph: Graph,
        source: WeightSource,
        options: LoadOptions,
        inputs: Tensors,
        job: Hashable,
        work: Callable[[QueuedStep], T],
    ) -> T | None:
        """Queues the work ahead on the card. It returns None if the caller must instead wait for each submission."""
        executable = self._residency.get(_key(graph, options))
        step = executable.settled_step() if executable and graph.section_count == 1 else None
        if not (executable and step and self.backend.stream) or self.careful or self._observer.rests:
            return None
        try:
            executable.begin_job(inputs, source, job)
            return work(QueuedStep(executable, step, self.backend, self._observer))
        except Exception as error:
            self.backend.synchronize()
            if isinstance(error, NotFinite | VariantFailed) or self.backend.is_out_of_memory(error):
                return None  # `run` then meets the same problem, and recovers from it
            raise

    def _run(
        self,
        executable: Executable,
        inputs: Mapping[str, np.ndarray],
        source: WeightSource,
        job: Hashable,
        watch: Callable[[BoundKernel], None] | None,
        pixels: Collection[str] = (),
        turn: Turn = FIRST_SECTION,
    ) -> dict[str, np.ndarray]:
        first = not executable.has_run
        self._allocator.expect(self._residency.hidden_bytes())
        outputs = executable.run(inputs, source, job, watch, pixels, turn)
        if first:
            self._residency.update_claim()
            if self._pacer.rate > 1.5 * (self._records.get("rate") or 0):
                self._records.put("rate", "", self._pacer.rate)
                self._records.sync()
        return outputs

    def _after_overflow(
        self, graph: Graph, plan: ExecutionPlan, inputs: Mapping[str, np.ndarray], section: int
    ) -> str | None:
        """Reacts to a result that was not finite, and returns the wider type to try.

        None means the same type again, with more headroom or with other kernels.
        """
        for name in graph.inputs_of(section):
            if name in inputs and name not in graph.received and not all_finite(np.asarray(inputs[name])):
                raise GraphError(f"the {title(graph)} was given values that are not finite, in its input {name!r}")
        if self._compiler.stretch(graph, plan):
            self._observer.decision(f"the {title(graph)} overflowed f16, so its large values are scaled further down")
            return None
        if wider := self._compiler.wider(plan.dtype):
            text = f"the {title(graph)} gave values that are not finite in {plan.dtype}, so it now runs in {wider}"
            self._observer.decision(text, warning=True)
            return wider
        if self._recovering(lambda: self._prober.verify(plan.kernels.values(), every_shape=True)):
            raise GraphError(
                f"the {title(graph)} gives values that are not finite even in f32, although every kernel checks out. "
                "Its weights are damaged, or a LoRA or ControlNet is far too strong"
            )
        self._forget_all()
        return None

    def _executable(
        self, graph: Graph, source: WeightSource, options: LoadOptions, dtype: str | None = None
    ) -> Executable:
        key = _key(graph, options)
        executable = self._residency.get(key)
        while executable is None:
            room = self._residency.room()
            planned = self._plans.get(key)
            if planned is None or not planned.suits(room):
                plan = self._compiler.plan(graph, options, dtype, self._allocator.limit, self._residency.room)
                planned = _CachedPlan(plan, room)
            self._plans.put(key, planned, graph)
            executable = self._residency.admit(key, planned.plan, source)
        return executable

    def _recovering(self, work: Callable[[], T]) -> T:
        """Does the work, and repeats it after a kernel that would not run or an allocation that failed."""
        failures = 0
        while True:
            try:
                result = work()
                self._pacer.flush()
                return result
            except VariantFailed as failure:
                self._choices.note_failure(failure)
            except Exception as error:
                if not self.backend.is_out_of_memory(error):
                    raise
                failures += 1
                self._lower_budget(failures)
            self._forget_all()

    def _lower_budget(self, count: int) -> None:
        allocator = self._allocator
        failed_at = allocator.wanted
        largest = min(allocator.largest, allocator.limit)
        self._residency.drop_all()
        self._residency.trim()
        budget = self._budget.lower(failed_at)
        if count >= MAX_FAILED_ALLOCATIONS:
            raise DoesNotFit("the work that the driver keeps refusing", failed_at, budget)
        text = f"the driver ran out of memory at {format_size(failed_at)}, so the budget is now {format_size(budget)}"
        if count % 3 == 0 and largest >= 128 * MIB:  # The driver may be refusing the size of one buffer.
            allocator.limit = largest // 2 // ALIGNMENT * ALIGNMENT
            text += f" and the largest buffer {format_size(allocator.limit)}"
        self._observer.decision(text, warning=True)

    def _forget(self, key: Hashable) -> None:
        self._residency.drop(key)
        self._plans.discard(key)

    def _forget_all(self) -> None:
        self._residency.drop_all()
        self._plans = GraphCache()

    def release(self, graph: Graph, options: LoadOptions | None = None) -> None:
        """Frees the graph's working memory. Its weights stay until `trim`, or until the room is needed."""
        self._residency.drop(_key(graph, options or LoadOptions()))
        self._pacer.flush()

    def trim(self) -> None:
        self._residency.trim()
        self._pacer.flush()

    def disable(self, variant: str, reason: str) -> None:
        """Disables a variant on this device for good. `reason` completes a sentence that begins with "it"."""
        self._choices.disable(variant, reason)
        self._forget_all()

    def memory(self) -> MemoryReport:
        allocator = self._allocator
        overhead = self.backend.overhead_bytes
        return MemoryReport(
            budget_bytes=self._residency.room() + overhead,
            held_bytes=allocator.held,
            peak_bytes=self.backend.peak_bytes(),
            predicted_peak_bytes=allocator.predicted_peak,
            largest_buffer_bytes=allocator.largest,
        )

    def reset_peak(self) -> None:
        self.backend.reset_peak()
        self._allocator.reset_peak()

    def speed(self, wide: bool = False) -> Speed:
        """The rates at a transformer's widths take longer to measure, so that is done only with `wide`."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        key = f"{self.backend.threads or 'all'} of {cores} cores" if self.backend.device.is_cpu else ""
        self._records.sync()
        if self._records.get("speed", key) is None:
            self._records.put("speed", key, dataclasses.asdict(self._recovering(self._measure_speed)))
            self._records.sync()
        speed = Speed(**self._records.get("speed", key))
        if wide and self._records.get("wide speed", key) is None:
            rates = self._recovering(lambda: measure_wide_rates(self._prober, self._allocator, speed))
            if rates:  # Otherwise a worker with more memory may measure them.
                self._records.put("wide speed", key, rates)
                self._records.sync()
        return dataclasses.replace(speed, **self._records.get("wide speed", key) or {})

    def _measure_speed(self) -> Speed:
        try:
            return measure_speed(self._prober, self._allocator, self.backend.preferred_dtypes[0])
        except NoVariant:
            return measure_speed(self._prober, self._allocator, "f32")

    def profile(self, graph: Graph, source: WeightSource, options: LoadOptions | None = None) -> list[OpTiming]:
        """Times each different operation of one step in place, on random inputs. The costliest comes first."""
        rng = np.random.default_rng(0)
        inputs = {name: rng.standard_normal(op.dims, np.float32) for name, op in graph.inputs.items()}
        seconds: dict[tuple[KernelTask, str], float] = {}

        def watch(bound: BoundKernel) -> None:
            variant = bound.kernel.variant
            task = bound.kernel.task
            if (task, variant.name) not in seconds:
                seconds[task, variant.name] = self._pacer.measure(variant, task, bound.launches)

        def attempt() -> ExecutionPlan:
            executable = self._executable(graph, source, options or LoadOptions())
            with suppress(NotFinite):  # random inputs may overflow, which does not change the times
                self._run(executable, inputs, source, object(), watch)
            return executable.plan

        plan = self._recovering(attempt)
        stepping = [kernel for at, kernel in plan.kernels.items() if at >= plan.first_step] or plan.kernels.values()
        counts: Counter[tuple[str, str]] = Counter()
        totals: dict[tuple[str, str], tuple[float, int]] = {}
        for kernel in stepping:
            row = describe(kernel.task), kernel.variant.name
            time, flops = totals.get(row, (0.0, 0))
            counts[row] += 1
            totals[row] = time + seconds[kernel.task, kernel.variant.name], flops + kernel.task.flops
        return sorted((OpTiming(*row, counts[row], *totals[row]) for row in totals), key=lambda row: -row.seconds)

    def close(self) -> None:
        self._forget_all()
        self.trim()
