"""Turns a graph into an execution plan whose type and kernels have been probed on the device."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from functools import cache, partial

from sdnet_kernels.backend import Backend
from sdnet_kernels.engine.fitting import Fitter
from sdnet_kernels.engine.plan import ExecutionPlan
from sdnet_kernels.engine.probes import NoVariant, Prober, VariantChooser
from sdnet_kernels.engine.records import ProbeRecords, describe
from sdnet_kernels.observer import Observer
from sdnet_proto.errors import DoesNotFit, GraphError
from sdnet_proto.fusion import fuse
from sdnet_proto.graph import Graph, module_title
from sdnet_proto.headroom import STRETCHES, is_marked
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import format_size

BY_RANGE = ("f16", "bf16", "f32")


def title(graph: Graph) -> str:
    """What errors and warnings call the graph."""
    return " with ".join(module_title(module) for module in graph.modules if module) or "graph"


def weights_key(graph: Graph) -> str:
    """A key that is the same for one module of a model at every picture size."""
    keys = sorted({weight.key for weight in graph.weights})
    return hashlib.sha256("".join(keys).encode()).hexdigest()[:32]


class GraphCompiler:
    def __init__(
        self, backend: Backend, observer: Observer, records: ProbeRecords, choices: VariantChooser, prober: Prober
    ) -> None:
        self._backend = backend
        self._observer = observer
        self._records = records
        self._choices = choices
        self._prober = prober

    def wider(self, dtype: str) -> str | None:
        """The next type with more range that the device prefers, if it has one."""
        later = BY_RANGE[BY_RANGE.index(dtype) + 1 :]
        return next((other for other in later if other in self._backend.preferred_dtypes), None)

    def _first_dtype(self, graph: Graph, asked: str) -> tuple[str, str]:
        """The type to try first, and the reason for it."""
        device = self._backend.device
        dtype = self._backend.preferred_dtypes[0]
        reason = "the device's preferred type"
        if asked in device.dtypes:
            dtype, reason = asked, "as asked"
        elif asked not in ("auto", *BY_RANGE):
            raise GraphError(f"there is no type {asked!r}; choose auto, {', '.join(BY_RANGE)}")
        remembered = self._records.get("widened", weights_key(graph))
        if remembered in device.dtypes and BY_RANGE.index(remembered) > BY_RANGE.index(dtype):
            return remembered, f"these weights gave values that were not finite in {dtype}"
        return dtype, reason

    def stretch(self, graph: Graph, plan: ExecutionPlan) -> bool:
        """Gives these weights more headroom in f16 than `plan` had, if there is more to give."""
        further = next((each for each in STRETCHES if each > plan.stretch > 0), None)
        if further:
            self._records.put("stretch", weights_key(graph), further)
        return bool(further)

    def _fitter(self, graph: Graph, options: LoadOptions, limit: int) -> Callable[..., Fitter]:
        """A function that gives the graph's fitter for a type. It fuses the graph only once for each headroom."""
        backend = self._backend
        fused = cache(partial(fuse, graph))
        f16_stretch = 0
        if is_marked(graph):
            f16_stretch = self._records.get("stretch", weights_key(graph)) or STRETCHES[0]

        def fitter(dtype: str, widens_weights_freely: bool = backend.widens_weights_freely) -> Fitter:
            stretch = f16_stretch if dtype == "f16" else 0
            return Fitter(
                fused=fused(stretch),
                what=title(graph),
                dtype=dtype,
                limit=limit,
                ranking=partial(self._choices.ranking, options),
                widens_weights_freely=widens_weights_freely,
                stretch=stretch,
                overhead=backend.overhead_bytes,
                rounds=options.dtype == "auto",
                joins_swiglu=backend.joins_swiglu,
                prefetches=backend.prefetches and graph.section_count == 1,  # it must know which weight is next
            )

        return fitter

    def draft(self, graph: Graph, options: LoadOptions, limit: int, room: int) -> ExecutionPlan:
        """The plan that `plan` would give if its probes changed no choice. It does not touch the device."""
        self._records.sync()
        return self._fitter(graph, options, limit)(self._first_dtype(graph, options.dtype)[0]).fit(room)

    def plan(
        self, graph: Graph, options: LoadOptions, dtype: str | None, limit: int, room: Callable[[], int]
    ) -> ExecutionPlan:
        """Fits and probes the graph until its choices are settled. `dtype` overrules the type in the options."""
        self._records.sync()
        device = self._backend.device
        if not dtype and options.dtype in BY_RANGE and options.dtype not in device.dtypes:
            text = f"{device.name} does not compute in {options.dtype}, so {self._backend.preferred_dtypes[0]} is used"
            self._observer.decision(text, warning=True)
        dtype, reason = (dtype, "the narrower type overflowed") if dtype else self._first_dtype(graph, options.dtype)
        deadline = time.monotonic() + self._prober.allowance
        fitter = self._fitter(graph, options, limit)
        may_time_types = options.dtype == "auto" and dtype != "f32"
        while True:
            try:
                plan = fitter(dtype).fit(room())
                if may_time_types:
                    may_time_types = False
                    slower = self._prober.wide_is_faster(plan.kernels.values())
                    if slower and self._fits_plainly(fitter("f32", widens_weights_freely=True), room()):
                        dtype, reason = "f32", slower
                        continue
                # Each probe may change a choice, and with it the memory needed and the shapes of the bands.
                if self._prober.time_variants(plan.kernels.values(), deadline):
                    continue
                if self._prober.verify(plan.kernels.values()):
                    self._explain(graph, options, plan, reason)
                    return plan
            except NoVariant:
                if (wider := self.wider(dtype)) is None:
                    raise
                reason = f"no kernel is right in {dtype} on this device"
                dtype = wider
                may_time_types = False
                self._observer.decision(f"the {title(graph)} runs in {dtype}: {reason}", warning=True)

    @staticmethod
    def _fits_plainly(fitter: Fitter, room: int) -> bool:
        try:
            return not fitter.fit(room).streams
        except (DoesNotFit, NoVariant):
            return False

    def _explain(self, graph: Graph, options: LoadOptions, plan: ExecutionPlan, reason: str) -> None:
        say = self._observer.decision
        distinct = {}
        for position, kernel in plan.kernels.items():
            if kernel.task.flops:
                module = plan.program.nodes[position].module
                distinct[module, describe(kernel.task), kernel.variant.name] = kernel
        for (module, what, name), kernel in distinct.items():
            say(f"{module}: {what}: {name} ({self._choices.reason(options, kernel.task, module, kernel.variant)})")
        modules = " with ".join(filter(None, graph.modules)) or "graph"
        say(
            f"the {modules} runs in {plan.dtype} ({reason}), with {format_size(plan.weight_bytes)} of weights "
            f"and {format_size(plan.working_bytes)} of working memory"
        )
        if plan.measures:
            # A user would notice streaming as a slowdown, so it is reported as a warning.
            say(f"to fit the {title(graph)}: {'; '.join(plan.measures)}", warning=bool(plan.streams))
