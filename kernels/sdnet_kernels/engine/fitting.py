"""Finds the cheapest way to run a graph within a memory budget and a buffer limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from sdnet_kernels.backend import KernelTask, Precision, Variant
from sdnet_kernels.engine.plan import DeviceWeight, ExecutionPlan, PlannedKernel, entries_of, entry_bytes, make_plan
from sdnet_kernels.engine.splitting import in_bands, items_in_turn, split_weights
from sdnet_proto.errors import DoesNotFit
from sdnet_proto.fused import FusedConv
from sdnet_proto.fusion import join_swiglu, merge_siblings
from sdnet_proto.graph import Node, module_title
from sdnet_proto.ops import EIGHT_BIT_TYPES, Rows
from sdnet_proto.program import Feed, Program, TooManyParts
from sdnet_proto.sizes import MIB, format_size
from sdnet_proto.state import SlotWrite
from sdnet_proto.weights import ITEM_BYTES, Weight

LEAN_WEIGHT_SLACK = 1.2  # allows for padding, but not for Winograd's larger weights
LEAN_SCRATCH_SLACK = 16 * MIB
HOPELESS_BYTES = 1024 * MIB  # A graph with a larger tensor than this may be refused without working out its whole need.
THIN_BANDS = 16  # When bands serve to save memory, the largest tensor is cut into this many.

# A ranking gives the variants that may run a task in a module, with the best first.
Ranking = Callable[[KernelTask, str], list[Variant]]


@dataclass(frozen=True)
class FitStrategy:
    """The measures that are taken to save memory."""

    half_weights: bool = False  # keep weights in half precision while computing in f32
    lean: bool = False  # prefer the variants that need least memory
    in_turn: bool = False  # run the items of the batch one after another
    stream: bool = False  # keep only some of the weights on the device
    thin: bool = False  # compute in bands even what would fit in a buffer


def is_computed(weight: Weight) -> bool:
    """Whether making it takes arithmetic, as a LoRA does, rather than just reading a file."""
    return not weight.quant and any(term.kind not in ("stored", "reshape", "rows", "concat") for term in weight.walk())


def _exact_dtype(node: Node) -> str:
    """The narrowest type that holds the node's weights unchanged."""
    kinds = {term.dtype or term.kind for weight in node.weights for term in weight.walk()}
    kinds -= {"reshape", "rows", "concat", "transpose"}
    if kinds <= {"f16", "f8e4m3", "f8e5m2", "random"}:
        return "f16"
    return "bf16" if kinds == {"bf16"} else "f32"


class _NoRoomInBuffer(DoesNotFit):
    """Every variant of a task needs a buffer over the limit, for scratch or for padded weights."""


@dataclass(frozen=True)
class Fitter:
    """Finds an execution plan for one fused graph in one type. `limit` is the size of the largest buffer."""

    fused: Program
    what: str  # the modules' names, for messages
    dtype: str
    limit: int
    ranking: Ranking
    widens_weights_freely: bool = False
    stretch: int = 0  # the headroom that `fused` was made with
    overhead: int = 0  # what the back end takes from the budget before any graph
    rounds: bool = False  # products may round their inputs to 8 bits, where their networks allow it
    joins_swiglu: bool = False
    prefetches: bool = False

    def _refusal(self, what: str, nbytes: int, budget: int) -> DoesNotFit:
        """The error for a graph that does not fit. Its need includes the overhead, as `--max-memory` does."""
        return DoesNotFit(what, nbytes + self.overhead, budget + self.overhead)

    def fit(self, budget: int) -> ExecutionPlan:
        # A value's bands all exist at once, so this refuses an absurd size without planning it.
        largest = max(node.shape.size // node.shape.n for node in self.fused.nodes) * ITEM_BYTES[self.dtype]
        if largest > max(budget, HOPELESS_BYTES):
            raise self._refusal(f"one tensor of the {self.what}", largest, budget)
        failure = None
        for strategy in self._strategies():
            try:
                program, kernels, cuts = self._lower(strategy)
                plan = self._within(budget, program, kernels, strategy)
            except DoesNotFit as error:
                failure = error
            except TooManyParts:
                failure = failure or DoesNotFit(f"the largest tensor of the {self.what}", largest, self.limit)
                break
            else:
                return replace(plan, measures=(*cuts, *self._measures(strategy, plan)), stretch=self.stretch)
        assert failure is not None
        raise DoesNotFit(failure.what, failure.needed, failure.available)

    def _strategies(self) -> Iterator[FitStrategy]:
        """Yields the strategies in the order of their cost."""
        # Peers wait for every item of what is sent, so such items cannot take turns.
        sends = any(parts[0].sent for parts in self.fused.outputs.values())
        batched = not sends and any(node.shape.n > 1 for node in self.fused.nodes)
        yield FitStrategy()
        if self.dtype == "f32":
            yield FitStrategy(half_weights=True)
        lean = FitStrategy(half_weights=self.dtype == "f32", lean=True)
        yield lean
        if batched:
            yield replace(lean, in_turn=True)
        # Items in turn would each stream the weights again, so streaming is tried on the whole batch first.
        yield replace(lean, stream=True)
        if batched:
            yield replace(lean, stream=True, in_turn=True)
        yield replace(lean, stream=True, in_turn=batched, thin=True)

    def _lower(self, strategy: FitStrategy) -> tuple[Program, dict[int, PlannedKernel], list[str]]:
        """Rewrites the program and chooses its kernels.

        It cuts more finely where a variant needs too large a buffer.
        """
        size = self.limit
        while True:
            program, cuts = self._rewrite(strategy, size)
            try:
                return program, self._kernels(program, strategy), cuts
            except _NoRoomInBuffer:
                if size <= self.limit // 8:
                    raise
                size //= 2

    def _rewrite(self, strategy: FitStrategy, size: int) -> tuple[Program, list[str]]:
        """The program with no tensor or weight over `size` bytes, and the cuts that this took, in words."""
        item_bytes = ITEM_BYTES[self.dtype]
        elements = size // item_bytes
        # Merged weights are copied together on the host, which streaming would do at every step.
        whole = self.fused if strategy.stream else merge_siblings(self.fused, elements)
        whole = join_swiglu(whole) if self.joins_swiglu and not strategy.lean else whole
        split = split_weights(whole, elements)
        turns = items_in_turn(split) if strategy.in_turn else split
        if strategy.thin:
            size = min(size, max(node.shape.size for node in turns.nodes) * item_bytes // THIN_BANDS)
        banded = in_bands(turns, self.limit, item_bytes, size)
        cuts = []
        if len(split.nodes) > len(whole.nodes):
            cuts.append(f"weights over {format_size(elements * item_bytes)} are split across buffers")
        if len(banded.nodes) > len(turns.nodes):
            cuts.append(f"tensors over {format_size(size)} are computed in bands")
        return banded.scheduled(), cuts

    def _kernels(self, program: Program, strategy: FitStrategy) -> dict[int, PlannedKernel]:
        chosen: dict[tuple[KernelTask, str], Variant] = {}
        kernels = {}
        for position, node in enumerate(program.nodes):
            if isinstance(node.op, Feed):
                continue
            inputs = tuple(program.nodes[source].shape for source in node.inputs)
            precision = self._precision(node, strategy)
            op = Rows(node.op.start, node.op.count) if isinstance(node.op, SlotWrite) else node.op
            task = KernelTask(op, inputs, tuple(weight.shape for weight in node.weights), node.shape, precision)
            if (task, node.module) not in chosen:
                chosen[task, node.module] = self._variant(task, node.module, strategy.lean)
            variant = chosen[task, node.module]
            entries = tuple(map(DeviceWeight, node.weights, variant.layouts(task)))
            kernels[position] = PlannedKernel(
                task, variant, entries, variant.scratch_bytes(task), variant.hidden_bytes(task)
            )
        return kernels

    def _precision(self, node: Node, strategy: FitStrategy) -> Precision:
        weights = self._weight_dtype(node, strategy)
        if not isinstance(node.op, FusedConv):
            return Precision(self.dtype, weights)
        may_round = self.rounds and weights in EIGHT_BIT_TYPES[node.op.rounding.eight_bit]
        return Precision(self.dtype, weights, may_round, node.op.rounding.half_sums)

    def _weight_dtype(self, node: Node, strategy: FitStrategy) -> str:
        if isinstance(node.op, FusedConv) and node.weights[0].quant:
            return node.weights[0].quant
        if self.dtype != "f32" or not node.weights:
            return self.dtype
        exact = _exact_dtype(node)
        if strategy.half_weights and exact == "f32" and len(node.weights[0].shape) > 1:
            return "f16"
        return exact if strategy.half_weights or self.widens_weights_freely else "f32"

    def _variant(self, task: KernelTask, module: str, lean: bool) -> Variant:
        ranked = self.ranking(task, module)
        fitting = [variant for variant in ranked if largest_buffer(variant, task) <= self.limit]
        if not fitting:
            needed = min(largest_buffer(variant, task) for variant in ranked)
            raise _NoRoomInBuffer(f"one buffer of the {module_title(module)}", needed, self.limit)
        if lean:
            weights = [sum(layout.nbytes for layout in variant.layouts(task)) for variant in fitting]
            fitting = [v for v, size in zip(fitting, weights, strict=True) if size <= min(weights) * LEAN_WEIGHT_SLACK]
            extras = [variant.scratch_bytes(task) + variant.hidden_bytes(task) for variant in fitting]
            fitting = [v for v, size in zip(fitting, extras, strict=True) if size <= min(extras) + LEAN_SCRATCH_SLACK]
        return fitting[0]

    def _within(
        self, budget: int, program: Program, kernels: Mapping[int, PlannedKernel], strategy: FitStrategy
    ) -> ExecutionPlan:
        """The plan that keeps to the budget. If the strategy allows it, as few weights as possible are streamed."""
        entries = entries_of(kernels)
        stream = strategy.stream
        if not stream and (weight_bytes := entry_bytes(entries)) > budget:
            raise self._refusal(f"the {self.what}", weight_bytes, budget)
        plan = make_plan(program, self.dtype, kernels, self.limit)
        stepping = {e: kernel for at, kernel in kernels.items() if at >= plan.first_step for e in kernel.entries}

        def rank(entry: DeviceWeight) -> tuple[bool, bool, int, int]:
            """Sorts the weights so that the first to stream comes last.

            Those that are used once a job are streamed first, then plain ones before computed ones, and then the large
            ones. With prefetching, the weights whose kernels take longest go before the large ones, since that hides
            the copy.
            """
            hidden = self.prefetches and entry in stepping and entry.layout.nbytes >= MIB
            work = stepping[entry].task.output.pixels if hidden else 0
            return entry not in stepping, not is_computed(entry.weight), work, entry.layout.nbytes

        entries.sort(key=rank)
        streamed: set[DeviceWeight] = set()
        while stream and entries and (excess := plan.nbytes - budget) > 0:
            while entries and excess > 0:
                excess -= entries[-1].layout.nbytes
                streamed.add(entries.pop())
            plan = make_plan(program, self.dtype, kernels, self.limit, streamed, self.prefetches and not strategy.thin)
        if plan.nbytes > budget:
            raise self._refusal(f"the {self.what}", plan.nbytes, budget)
        return plan

    def _measures(self, strategy: FitStrategy, plan: ExecutionPlan) -> Iterator[str]:
        if strategy.half_weights:
            yield "weights are kept in half precision while computing in f32"
        if strategy.lean:
            yield "kernels are chosen for their small memory"
        if strategy.in_turn:
            yield "the guidance halves run in turn"
        if plan.streams:
            streamed = format_size(entry_bytes({entry for _, entry in plan.streams}))
            yield f"{format_size(plan.weight_bytes)} of weights stay resident and {streamed} are streamed"


def largest_buffer(variant: Variant, task: KernelTask) -> int:
    return max([variant.scratch_bytes(task), *(layout.nbytes for layout in variant.layouts(task))])
