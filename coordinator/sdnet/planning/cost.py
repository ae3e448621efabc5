"""What a graph costs, counted over the operations that a worker really launches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sdnet.planning.pipeline_parallel import blocks_of
from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.fusion import fuse
from sdnet_proto.graph import Graph, per_step
from sdnet_proto.ops import Shape
from sdnet_proto.program import Feed
from sdnet_proto.quants import row_bytes
from sdnet_proto.weights import Weight

# Workers measure their rates at this width. Narrower layers run slower, and wider ones a little faster.
MEASURED_CHANNELS = 320
HALF_RATE_CHANNELS = 80
EXPANDING_PASSES = 4  # A quantised matrix is expanded before each product, which takes this many passes over it.
# Workers measure a transformer's layers apart. No layer of Stable Diffusion has so many inputs and outputs.
WIDE_CHANNELS = 1536
WIDE_HEAD_CHANNELS = 128


class OperationCounts(NamedTuple):
    """The work of one run of a graph, without the nodes that run only once for a job.

    Narrow layers count for more than their real FLOPs. The fields are stored in this order in timings.json.
    """

    conv_flops: float = 0
    linear_flops: float = 0
    attention_flops: float = 0
    elements: float = 0  # read or written by the operations that are not products
    launches: float = 0
    weight_elements: float = 0  # read by the products that are not wide
    # These are the wide products, of the three kinds that `Speed` has rates for.
    wide_flops: float = 0
    wide_weights: float = 0
    quantised_flops: float = 0
    quantised_weights: float = 0
    rounded_flops: float = 0
    rounded_weights: float = 0
    wide_attention_flops: float = 0

    @property
    def flops(self) -> float:
        narrow = self.conv_flops + self.linear_flops + self.attention_flops
        return narrow + self.wide_flops + self.quantised_flops + self.rounded_flops + self.wide_attention_flops

    @property
    def is_wide(self) -> bool:
        return bool(self.wide_weights or self.quantised_weights or self.rounded_weights)


# These counts are the same for a pass over any number of tokens.
_PER_PASS = ("launches", "weight_elements", "wide_weights", "quantised_weights", "rounded_weights")


class MeasuredRun(NamedTuple):
    """The time that a real run of a graph took on a device."""

    stage: int
    parameters: int
    work: OperationCounts
    seconds: float

    def distance(self, cost: GraphCost) -> float:
        """Say how unlike the measured graph another one is. It is 0 for the same work, and 0.7 for twice the work."""
        ratios = ((self.work.flops + 1) / (cost.work.flops + 1), (self.parameters + 1) / (cost.parameters + 1))
        return sum(abs(math.log(ratio)) for ratio in ratios)


class LateInput(NamedTuple):
    """An input that may arrive after its run has started."""

    size_share: float  # of the elements of all late inputs
    work_share: float  # of the late work, that which cannot be done without it


@dataclass(frozen=True, eq=False)
class GraphCost:
    """The work, the memory and the traffic of one graph, whichever device runs it."""

    stage: int  # A measured run corrects only the forecasts for graphs of its own stage.
    work: OperationCounts
    job_work: OperationCounts  # of the nodes that run only once for a job
    parameters: int
    working_elements: int  # the most that are alive at once
    input_bytes: int  # of one run, in f32, without those that other runs feed
    output_bytes: int
    job_bytes: int  # the inputs that travel once
    late_share: float  # the share of its work that comes after it needs its first late input
    late_inputs: tuple[LateInput, ...]  # in the order of need
    batch: int
    quantised_parameters: int = 0
    quantised_bytes: int = 0
    stored_bytes: int = 0  # in a worker's cache
    job_flops: float = 0
    # A range of blocks takes these from earlier ranges, and gives these to later ones.
    taken_elements: int = 0
    given_elements: int = 0

    def weight_bytes(self, item_bytes: int) -> int:
        return (self.parameters - self.quantised_parameters) * item_bytes + self.quantised_bytes

    def least_bytes(self, item_bytes: int) -> int:
        """Return the least memory that runs the graph without streaming, with its weights in half precision."""
        return self.weight_bytes(2) + self.working_elements * item_bytes // self.batch


_costs: WeakKeyDictionary[Graph, GraphCost] = WeakKeyDictionary()


def cost_of(graph: Graph, stage: int) -> GraphCost:
    if graph not in _costs:
        _costs[graph] = _counted(graph, int(stage))
    return _costs[graph]


_block_costs: WeakKeyDictionary[Graph, list[GraphCost | None]] = WeakKeyDictionary()


def block_costs(graph: Graph, stage: int) -> list[GraphCost | None]:
    """Return the cost of each block, or None for a block that no output needs."""
    if graph not in _block_costs:
        blocks = blocks_of(graph)
        costs: list[GraphCost | None] = []
        for start, stop in pairwise(range(blocks.count + 1)):
            is_needed = blocks.given(start, stop) or blocks.results(start, stop)
            costs.append(_counted(blocks.part("", start, stop), int(stage)) if is_needed else None)
        _block_costs[graph] = costs
    return _block_costs[graph]


def cost_of_layers(graph: Graph, stage: int, start: int, stop: int) -> GraphCost:
    """Sum the costs of a range of blocks. A search tries too many ranges to build the graph of each."""
    whole = cost_of(graph, stage)
    blocks = blocks_of(graph)
    costs = [cost for cost in block_costs(graph, stage)[start:stop] if cost]
    taken = blocks.elements(blocks.taken(start, stop))
    given = blocks.elements(blocks.given(start, stop))
    summed = ("parameters", "quantised_parameters", "quantised_bytes", "stored_bytes", "job_flops")
    sums: dict[str, Any] = {name: sum(getattr(cost, name) for cost in costs) for name in summed}
    return replace(
        whole,
        work=OperationCounts(*map(sum, zip(*(cost.work for cost in costs), strict=True))),
        job_work=OperationCounts(*map(sum, zip(*(cost.job_work for cost in costs), strict=True))),
        working_elements=max(cost.working_elements for cost in costs) + max(taken, given),
        output_bytes=4 * blocks.elements(list(blocks.results(start, stop).values())),
        late_share=float(blocks.is_fed(start, stop)),
        taken_elements=taken,
        given_elements=given,
        **sums,
    )


def cost_of_share(whole: GraphCost, share: float, passes: float = 1) -> GraphCost:
    """Return the cost of a share of the tokens that is computed in so many passes.

    Each pass reads all weights and makes all launches.
    """
    counts = whole.work._asdict()
    own_work = OperationCounts(*(count * (passes if name in _PER_PASS else share) for name, count in counts.items()))
    working_elements = int(whole.working_elements * (1 + share) / 2)  # Keys and values stay whole.
    return replace(whole, work=own_work, working_elements=working_elements)


def _product_counts(op: FusedConv, weight: Weight, flops: int) -> dict[str, float]:
    *channels, _, side = weight.shape
    if side == 1 and min(channels) >= WIDE_CHANNELS:
        kind = "quantised" if weight.quant else "wide"
        if op.rounding.rounds_input_of(weight.quant):
            kind = "rounded"
        return {f"{kind}_flops": flops, f"{kind}_weights": weight.size}
    slowdown = (1 + HALF_RATE_CHANNELS / min(channels)) / (1 + HALF_RATE_CHANNELS / MEASURED_CHANNELS)
    return {
        "conv_flops" if side > 1 else "linear_flops": flops * slowdown,
        "weight_elements": weight.size * (EXPANDING_PASSES if weight.quant else 1),
    }


def _counted(graph: Graph, stage: int) -> GraphCost:
    nodes = fuse(graph).scheduled().nodes
    step_totals, job_totals = (dict.fromkeys(OperationCounts._fields, 0.0) for _ in range(2))
    last_use = {source: position for position, node in enumerate(nodes) for source in node.inputs}
    alive = peak = job_flops = 0
    late: list[tuple[int, float]] = []  # each late input's elements, and the FLOPs done when it is needed
    for position, (node, repeated) in enumerate(zip(nodes, per_step(nodes), strict=True)):
        op = node.op
        inputs = [nodes[source].shape for source in node.inputs]
        alive += node.shape.size
        peak = max(peak, alive)
        alive -= sum(nodes[source].shape.size for source in set(node.inputs) if last_use[source] == position)
        if isinstance(op, Feed) and op.lifetime == "late":
            late.append((node.shape.size, OperationCounts(**step_totals).flops))
        flops = op.flops(inputs, [weight.shape for weight in node.weights], node.shape)
        if isinstance(op, Feed):
            continue
        job_flops += 0 if repeated else flops
        totals = step_totals if repeated else job_totals
        totals["launches"] += 1
        if isinstance(op, FusedConv):
            for name, count in _product_counts(op, node.weights[0], flops).items():
                totals[name] += count
        elif isinstance(op, FusedAttention):
            totals["wide_attention_flops" if op.width == op.heads * WIDE_HEAD_CHANNELS else "attention_flops"] += flops
        else:
            totals["linear_flops"] += flops
            totals["elements"] += node.shape.size + sum(shape.size for shape in inputs)

    def input_bytes(lifetime: str) -> int:
        return sum(4 * Shape(*op.dims).size for op in graph.inputs.values() if op.lifetime == lifetime)

    output_sizes = {name: shape.size for name, shape in graph.output_shapes.items()}
    work = OperationCounts(**step_totals)
    weights = {weight for node in nodes for weight in node.weights}
    quantised = [weight for weight in weights if weight.quant]
    late_flops = work.flops - late[0][1] if late else 0.0
    late_elements = sum(size for size, _ in late)
    return GraphCost(
        stage,
        work,
        OperationCounts(**job_totals),
        sum(weight.size for weight in weights) if quantised else graph.parameters,
        peak,
        input_bytes=input_bytes("step"),
        output_bytes=sum((1 if name in graph.pixels else 4) * size for name, size in output_sizes.items()),
        job_bytes=input_bytes("job"),
        late_share=late_flops / max(work.flops, 1),
        late_inputs=tuple(
            LateInput(size / late_elements, (work.flops - done) / max(late_flops, 1)) for size, done in late
        ),
        batch=max(shape.n for shape in graph.output_shapes.values()),
        quantised_parameters=sum(weight.size for weight in quantised),
        quantised_bytes=sum(row_bytes(weight.quant, weight.size) for weight in quantised),
        stored_bytes=graph.stored_bytes,
        job_flops=job_flops,
    )
