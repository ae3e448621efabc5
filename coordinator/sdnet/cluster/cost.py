"""What a graph costs, and how long that takes on a measured device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sdnet_proto import ops
from sdnet_proto.graph import Graph, per_step
from sdnet_proto.reports import Speed

# The engine folds these into their neighbours, so they cost neither a launch nor a trip through memory.
_FOLDED = (ops.Input, ops.Activation, ops.Add, ops.Shift, ops.Scale, ops.Affine, ops.Upsample)
# Narrow layers run below the rates that workers measure, and wide ones a little above.
MEASURED_CHANNELS, HALF_RATE_CHANNELS = 320, 80
TILING_OVERHEAD = 1.6  # tiles overlap
# A run that probably cannot fit is not ruled out, since only the worker knows. It just loses to any that can.
UNFIT_SECONDS = 1e6
CALL_SECONDS = 0.001  # that a call takes in the two programs, beyond the link's delay
BINDING_SECONDS = 0.0015  # to plan and bind one operation, when a graph is loaded
RELEVANT_DISTANCE = 3.0  # at which a timing of another graph has lost most of its weight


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
        ratios = ((self.work.flops + 1) / (cost.work.flops + 1), self.parameters / cost.parameters)
        return sum(abs(math.log(ratio)) for ratio in ratios)


@dataclass(frozen=True, eq=False)
class Cost:
    stage: int  # of the picture; only graphs of one stage are compared
    work: Work
    parameters: int
    working_elements: int  # the most that are alive at once
    input_bytes: int  # of one run, in f32
    output_bytes: int
    job_bytes: int = 0  # the inputs that travel once
    early_share: float = 0.0  # of a UNet's work, what comes before it needs the ControlNets' residuals
    batch: int = 1
    tiles: bool = False  # it can be tiled when it does not fit


def cost_of(graph: Graph, stage: int, *, tiles: bool = False) -> Cost:
    nodes = graph.nodes
    totals = dict.fromkeys(Work._fields, 0.0)
    last_use = {source: position for position, node in enumerate(nodes) for source in node.inputs}
    alive = peak = 0
    early: float | None = None
    for position, (node, repeated) in enumerate(zip(nodes, per_step(nodes), strict=True)):
        folded = isinstance(node.op, _FOLDED)
        alive += node.shape.size
        if not folded:
            peak = max(peak, alive)
        alive -= sum(nodes[source].shape.size for source in set(node.inputs) if last_use[source] == position)
        if folded or not repeated:
            continue
        totals["launches"] += 1
        if isinstance(node.op, ops.Conv2d):
            *channels, _, side = node.weights[0].shape
            slowdown = (1 + HALF_RATE_CHANNELS / min(channels)) / (1 + HALF_RATE_CHANNELS / MEASURED_CHANNELS)
            totals["conv_flops" if side > 1 else "linear_flops"] += graph.node_flops(node) * slowdown
            totals["elements"] += node.weights[0].size
        elif isinstance(node.op, ops.Attention):
            totals["attention_flops"] += graph.node_flops(node)
        else:
            totals["elements"] += node.shape.size + sum(nodes[source].shape.size for source in node.inputs)
            if early is None and isinstance(node.op, ops.Concat):  # the up path's first skip connection
                early = totals["conv_flops"] + totals["linear_flops"] + totals["attention_flops"]
    sizes = [(op.lifetime == "job", 4 * ops.Shape(*op.dims).size) for op in graph.inputs.values()]
    work = Work(**totals)
    return Cost(
        stage,
        work,
        graph.parameters,
        peak,
        input_bytes=sum(size for once, size in sizes if not once),
        output_bytes=sum(4 * shape.size for shape in graph.output_shapes.values()),
        job_bytes=sum(size for once, size in sizes if once),
        early_share=(early or 0) / max(work.flops, 1),
        batch=max(shape.n for shape in graph.output_shapes.values()),
        tiles=tiles,
    )


class Fit(NamedTuple):
    """How some graphs that run together would live within a budget."""

    peak_bytes: int
    weight_bytes: int
    streamed_bytes: int = 0
    tiled: bool = False
    fits: bool = True


@dataclass(frozen=True, eq=False)
class Device:
    """All that the planner knows of a worker."""

    name: str
    speed: Speed
    budget_bytes: int
    link_bytes_per_second: float
    round_trip_seconds: float
    missing_bytes: Mapping[str, int] = field(default_factory=dict)  # by module, the weights that it does not hold
    loaded: frozenset[str] = frozenset()  # modules whose weights are on the device
    share: float = 1.0  # of the device's time that we would get, given its duty and its other users
    processor: str = ""  # equal for workers that compute on the same chip; empty if it has its own
    cores: frozenset[int] = frozenset()  # those that a worker on the host's processor may use
    threads: int = 1
    kernels: str = ""  # equal for workers that compute the same bits
    timings: tuple[Timing, ...] = ()
    runs_ahead: bool = False  # it is given quick steps in chains

    @property
    def item_bytes(self) -> int:
        return 4 if self.speed.dtype == "f32" else 2

    def compute_seconds(self, cost: Cost) -> float:
        """By its measured rates, corrected by the most similar graph that it has really run."""
        seconds = self._by_rates(cost.work)
        known = [(timing.distance(cost), timing) for timing in self.timings if timing.stage == cost.stage]
        if known:
            distance, timing = min(known)
            seconds *= (timing.seconds / self._by_rates(timing.work)) ** math.exp(
                -((distance / RELEVANT_DISTANCE) ** 2)
            )
        return seconds / self.share

    def _by_rates(self, work: Work) -> float:
        speed = self.speed
        return (
            work.conv_flops / speed.conv_flops
            + work.linear_flops / speed.linear_flops
            + work.attention_flops / speed.attention_flops
            + work.elements * self.item_bytes / speed.bytes_per_second
            + work.launches * speed.launch_seconds
        )

    def transfer_seconds(self, size: float) -> float:
        return size / self.link_bytes_per_second

    def call_seconds(self, size: float) -> float:
        """What a call that moves `size` bytes takes, apart from computing."""
        return CALL_SECONDS + self.round_trip_seconds + self.transfer_seconds(size)

    def first_load_seconds(self, cost: Cost) -> float:
        return self.load_seconds(cost.parameters * self.item_bytes) + cost.work.launches * BINDING_SECONDS

    def load_seconds(self, size: float) -> float:
        return size / self.speed.load_bytes_per_second

    def fit(self, costs: Sequence[Cost]) -> Fit:
        """The engine's measures in its order: half weights, the guidance halves in turn, streaming, then tiles."""
        parameters = sum(cost.parameters for cost in costs)
        working = max(cost.working_elements for cost in costs) * self.item_bytes
        lean = working // costs[0].batch
        for weights, work in (
            (parameters * self.item_bytes, working),
            (2 * parameters, working),
            (2 * parameters, lean),
        ):
            if weights + work <= self.budget_bytes:
                return Fit(weights + work, weights)
        if lean < self.budget_bytes:
            return Fit(self.budget_bytes, weights, streamed_bytes=weights + lean - self.budget_bytes)
        if costs[0].tiles:
            return Fit(self.budget_bytes, weights, max(0, weights - self.budget_bytes // 2), tiled=True)
        return Fit(lean, weights, weights, fits=False)

    def run_seconds(self, costs: Sequence[Cost]) -> float:
        """On the device, for graphs that run as one."""
        fit = self.fit(costs)
        seconds = sum(self.compute_seconds(cost) for cost in costs) + self.load_seconds(fit.streamed_bytes)
        return seconds * (TILING_OVERHEAD if fit.tiled else 1) + (0 if fit.fits else UNFIT_SECONDS)

    def crowding(self, others: Sequence[Device]) -> float:
        """How many times slower it runs while `others` compute too."""
        if not self.processor:
            return 1.0
        rivals = [other for other in others if other is not self and other.processor == self.processor]
        if not self.cores:
            return 1.0 + len(rivals)
        rivals = [self, *(other for other in rivals if other.cores & self.cores)]
        cores = frozenset().union(*(rival.cores for rival in rivals))
        return max(1.0, sum(min(rival.threads, len(rival.cores)) for rival in rivals) / len(cores))
