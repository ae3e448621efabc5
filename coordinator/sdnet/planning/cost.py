"""What a graph costs, counted over the operations that a worker really launches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.fusion import fuse
from sdnet_proto.graph import Graph, per_step
from sdnet_proto.ops import Shape
from sdnet_proto.program import Feed
from sdnet_proto.quants import row_bytes

# Narrow layers run below the rates that workers measure, and wide ones a little above.
MEASURED_CHANNELS, HALF_RATE_CHANNELS = 320, 80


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

    def weight_bytes(self, item_bytes: int) -> int:
        return (self.parameters - self.quantised_parameters) * item_bytes + self.quantised_bytes


_costs: WeakKeyDictionary[Graph, Cost] = WeakKeyDictionary()  # each is kept as long as its graph


def cost_of(graph: Graph, stage: int) -> Cost:
    if graph not in _costs:
        _costs[graph] = _counted(graph, int(stage))
    return _costs[graph]


def _counted(graph: Graph, stage: int) -> Cost:
    nodes = fuse(graph).scheduled().nodes
    totals = dict.fromkeys(Work._fields, 0.0)
    last_use = {source: position for position, node in enumerate(nodes) for source in node.inputs}
    alive = peak = 0
    before_late: list[float] = []  # the FLOPs done when each late input is needed
    for position, (node, repeated) in enumerate(zip(nodes, per_step(nodes), strict=True)):
        op, inputs = node.op, [nodes[source].shape for source in node.inputs]
        alive += node.shape.size
        peak = max(peak, alive)
        alive -= sum(nodes[source].shape.size for source in set(node.inputs) if last_use[source] == position)
        if isinstance(op, Feed) and op.lifetime == "late":
            before_late.append(Work(**totals).flops)
        if isinstance(op, Feed) or not repeated:
            continue
        totals["launches"] += 1
        flops = op.flops(inputs, [weight.shape for weight in node.weights], node.shape)
        if isinstance(op, FusedConv):
            *channels, _, side = node.weights[0].shape
            slowdown = (1 + HALF_RATE_CHANNELS / min(channels)) / (1 + HALF_RATE_CHANNELS / MEASURED_CHANNELS)
            totals["conv_flops" if side > 1 else "linear_flops"] += flops * slowdown
            totals["elements"] += node.weights[0].size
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
    )
