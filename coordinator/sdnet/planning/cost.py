"""What a graph costs, counted over the operations that a worker really launches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sdnet.planning.layers import blocks_of
from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.fusion import fuse
from sdnet_proto.graph import Graph, per_step
from sdnet_proto.ops import Shape
from sdnet_proto.program import Feed
from sdnet_proto.quants import row_bytes

# Narrow layers run below the rates that workers measure, and wide ones a little above.
MEASURED_CHANNELS, HALF_RATE_CHANNELS = 320, 80
EXPANDING_PASSES = 4  # over a quantised matrix, which is expanded before each product


class Work(NamedTuple):
    """Of one run, apart from what runs once a job. Narrow layers count for more than their FLOPs."""

    conv_flops: float = 0
    linear_flops: float = 0
    attention_flops: float = 0
    elements: float = 0  # read or written, beyond what the products' rates account for
    launches: float = 0

    @property
    def flops(self) -> float:
        return self.conv_flops + self.linear_flops + self.attention_flops


class Timing(NamedTuple):
    """What a real run took."""

    stage: int
    parameters: int
    work: Work
    seconds: float

    def distance(self, cost: Cost) -> float:
        """How unlike the two graphs are: 0.7 for twice the work."""
        ratios = ((self.work.flops + 1) / (cost.work.flops + 1), (self.parameters + 1) / (cost.parameters + 1))
        return sum(abs(math.log(ratio)) for ratio in ratios)


@dataclass(frozen=True, eq=False)
class Cost:
    stage: int  # of the picture; only graphs of one stage are compared
    work: Work
    parameters: int
    working_elements: int  # the most that are alive at once
    input_bytes: int  # of one run, in f32, without those that other runs feed
    output_bytes: int
    job_bytes: int  # the inputs that travel once
    late_share: float  # of its work, what comes after it needs its first late input
    last_share: float  # of that, what comes after the last
    batch: int
    quantised_parameters: int = 0
    quantised_bytes: int = 0
    stored_bytes: int = 0  # in a worker's cache
    job_flops: float = 0
    taken_elements: int = 0  # of a part of the layers: from the parts before it, and to those after it
    given_elements: int = 0

    def weight_bytes(self, item_bytes: int) -> int:
        return (self.parameters - self.quantised_parameters) * item_bytes + self.quantised_bytes

    def least_bytes(self, item_bytes: int) -> int:
        """To run without streaming, with the weights in half precision."""
        return self.weight_bytes(2) + self.working_elements * item_bytes // self.batch


_costs: WeakKeyDictionary[Graph, Cost] = WeakKeyDictionary()  # each is kept as long as its graph


def cost_of(graph: Graph, stage: int) -> Cost:
    if graph not in _costs:
        _costs[graph] = _counted(graph, int(stage))
    return _costs[graph]


_block_costs: WeakKeyDictionary[Graph, list[Cost | None]] = WeakKeyDictionary()


def block_costs(graph: Graph, stage: int) -> list[Cost | None]:
    """None for a block that no output needs."""
    if graph not in _block_costs:
        blocks = blocks_of(graph)
        _block_costs[graph] = [
            _counted(blocks.part("", index, index + 1), int(stage))
            if blocks.given(index, index + 1) or blocks.results(index, index + 1)
            else None
            for index in range(blocks.count)
        ]
    return _block_costs[graph]


def cost_of_layers(graph: Graph, stage: int, start: int, stop: int) -> Cost:
    """Summed over the blocks, since a search tries too many cuts to build the graph of each."""
    whole, blocks, costs = (
        cost_of(graph, stage),
        blocks_of(graph),
        list(filter(None, block_costs(graph, stage)[start:stop])),
    )
    taken, given = (blocks.elements(each(start, stop)) for each in (blocks.taken, blocks.given))
    summed = ("parameters", "quantised_parameters", "quantised_bytes", "stored_bytes", "job_flops")
    return replace(
        whole,
        work=Work(*map(sum, zip(*(cost.work for cost in costs), strict=True))),
        working_elements=max(cost.working_elements for cost in costs) + max(taken, given),
        output_bytes=4 * blocks.elements(list(blocks.results(start, stop).values())),
        late_share=float(blocks.is_fed(start, stop)),
        taken_elements=taken,
        given_elements=given,
        **{name: sum(getattr(cost, name) for cost in costs) for name in summed},
    )


def cost_of_share(whole: Cost, share: float) -> Cost:
    """Whatever its share of the tokens, a worker reads every weight and makes every launch."""
    work = whole.work
    fixed = min(work.elements, whole.parameters + (EXPANDING_PASSES - 1) * whole.quantised_parameters)
    flops = (share * each for each in (work.conv_flops, work.linear_flops, work.attention_flops))
    return replace(
        whole,
        work=Work(*flops, fixed + share * (work.elements - fixed), work.launches),  # type: ignore[call-arg]
        working_elements=int(whole.working_elements * (1 + share) / 2),  # keys and values stay whole
    )


def _counted(graph: Graph, stage: int) -> Cost:
    nodes = fuse(graph).scheduled().nodes
    totals = dict.fromkeys(Work._fields, 0.0)
    last_use = {source: position for position, node in enumerate(nodes) for source in node.inputs}
    alive = peak = job_flops = 0
    before_late: list[float] = []  # the FLOPs done when each late input is needed
    for position, (node, repeated) in enumerate(zip(nodes, per_step(nodes), strict=True)):
        op, inputs = node.op, [nodes[source].shape for source in node.inputs]
        alive += node.shape.size
        peak = max(peak, alive)
        alive -= sum(nodes[source].shape.size for source in set(node.inputs) if last_use[source] == position)
        if isinstance(op, Feed) and op.lifetime == "late":
            before_late.append(Work(**totals).flops)
        flops = op.flops(inputs, [weight.shape for weight in node.weights], node.shape)
        if isinstance(op, Feed) or not repeated:
            job_flops += flops
            continue
        totals["launches"] += 1
        if isinstance(op, FusedConv):
            *channels, _, side = node.weights[0].shape
            slowdown = (1 + HALF_RATE_CHANNELS / min(channels)) / (1 + HALF_RATE_CHANNELS / MEASURED_CHANNELS)
            totals["conv_flops" if side > 1 else "linear_flops"] += flops * slowdown
            totals["elements"] += node.weights[0].size * (EXPANDING_PASSES if node.weights[0].quant else 1)
        elif isinstance(op, FusedAttention):
            totals["attention_flops"] += flops
        else:
            totals["linear_flops"] += flops
            totals["elements"] += node.shape.size + sum(shape.size for shape in inputs)

    def input_bytes(lifetime: str) -> int:
        return sum(4 * Shape(*op.dims).size for op in graph.inputs.values() if op.lifetime == lifetime)

    work, weights = Work(**totals), {weight for node in nodes for weight in node.weights}
    quantised = [weight for weight in weights if weight.quant]
    after_late = [work.flops - done for done in before_late] or [0.0]
    return Cost(
        stage,
        work,
        sum(weight.size for weight in weights) if quantised else graph.parameters,
        peak,
        input_bytes=input_bytes("step"),
        output_bytes=sum(4 * shape.size for shape in graph.output_shapes.values()),
        job_bytes=input_bytes("job"),
        late_share=after_late[0] / max(work.flops, 1),
        last_share=after_late[-1] / max(after_late[0], 1),
        batch=max(shape.n for shape in graph.output_shapes.values()),
        quantised_parameters=sum(weight.size for weight in quantised),
        quantised_bytes=sum(row_bytes(weight.quant, weight.size) for weight in quantised),
        stored_bytes=sum(weight.stored_bytes for weight in graph.stored.values()),
        job_flops=job_flops,
    )
