"""All that planning knows of a worker, and how long work takes there."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sdnet.planning.cost import EXPANDING_PASSES, GraphCost, MeasuredRun, OperationCounts
from sdnet.planning.parts import PartKey
from sdnet_proto.chain import MAX_NEXT_RUNS
from sdnet_proto.reports import Speed

# A run that probably cannot fit is not ruled out, since the worker's memory may change. It loses to any that can.
UNFIT_SECONDS = 1e6
CALL_SECONDS = 0.001  # A call spends this in the coordinator and the worker, beyond the link's delay.
BINDING_SECONDS = 0.0015  # to plan and bind one operation, when a graph is loaded
RELEVANT_DISTANCE = 3.0  # At this distance, a measured run of another graph has lost most of its weight.
STORAGE_BYTES_PER_SECOND = 1e9  # This is a guess at a phone's flash storage, and was not measured.
CHAIN_SECONDS = 1.0  # A chain of steps holds the device, so other coordinators wait this long.


def chain_length(step_seconds: float) -> int:
    """Return how many steps a fast GPU is asked for at once."""
    return max(1, min(MAX_NEXT_RUNS, math.ceil(CHAIN_SECONDS / max(step_seconds, 1e-6))))


class MemoryFit(NamedTuple):
    """How a part would fit in a worker's memory budget."""

    weight_bytes: int  # resident
    working_bytes: int
    streamed_bytes: int = 0
    tiled: bool = False
    fits: bool = True

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes

    @property
    def is_resident(self) -> bool:
        return self.fits and not self.streamed_bytes

    def tightness(self) -> tuple[int, ...]:
        """Return a sort key that is larger for a worse fit."""
        return not self.fits, self.tiled, self.streamed_bytes, self.peak_bytes


@dataclass(frozen=True, eq=False)
class DeviceProfile:
    """What the planner knows of one worker: its speed, its memory, its link and the weights that it holds."""

    name: str
    speed: Speed
    budget_bytes: int
    link_bytes_per_second: float
    round_trip_seconds: float
    missing_bytes: Mapping[str, int] = field(default_factory=dict)  # by module, the weights that it does not hold
    loaded: frozenset[str] = frozenset()  # modules whose weights are on the device
    share: float = 1.0  # of the device's time that we would get, given its other users
    processor: str = ""  # equal for workers that compute on the same chip; empty if it has its own
    cores: frozenset[int] = frozenset()  # those that a worker on the host's processor may use
    threads: int = 1
    duty: float = 1.0  # `speed` allows for this already, but the pauses leave the processor to others.
    kernels: str = ""  # equal for workers that compute the same bits
    timings: tuple[MeasuredRun, ...] = ()
    runs_ahead: bool = False  # whether it is given quick steps in chains
    held_blocks: Mapping[str, frozenset[int]] = field(default_factory=dict)  # by module, where it holds only some
    cache_bytes: float = math.inf
    streams_from_storage: bool = False  # Its memory is the host's, so what does not fit is read from disk again.
    exchanges: bool = True  # whether it may take a share of the tokens just now
    hub_bytes_per_second: float = math.inf  # of the coordinator's link, which the workers on other machines share
    shares_medium: bool = False  # As on Wi-Fi, what goes to those workers and what comes from them share that rate.
    # If the worker was asked, these are its own forecasts of how each part fits, and of the peak over a set of parts.
    fits: Mapping[PartKey, MemoryFit] = field(default_factory=dict)
    peaks: Mapping[frozenset[PartKey], int] = field(default_factory=dict)

    @property
    def item_bytes(self) -> int:
        return 4 if self.speed.dtype == "f32" else 2

    def compute_seconds(self, cost: GraphCost) -> float:
        """Predict a graph's time from the measured rates, corrected by the most similar graph that really ran here."""
        seconds = self.by_rates(cost.work)
        known = [(timing.distance(cost), timing) for timing in self.timings if timing.stage == cost.stage]
        if known:
            distance, timing = min(known)
            relevance = math.exp(-((distance / RELEVANT_DISTANCE) ** 2))
            seconds *= (timing.seconds / self.by_rates(timing.work)) ** relevance
        return seconds / self.share

    def job_seconds(self, cost: GraphCost) -> float:
        """Predict the time that a picture's first run of a graph adds, such as that of a ControlNet's hint."""
        return self.by_rates(cost.job_work) / self.share

    def by_rates(self, work: OperationCounts) -> float:
        return sum(map(operator.mul, work, self._unit_seconds))

    @cached_property
    def _unit_seconds(self) -> OperationCounts:
        """The time of one of each count. Where the wide rates are unknown, those at SD's widths stand in."""
        speed = self.speed
        element_rate = speed.bytes_per_second / self.item_bytes
        return OperationCounts(
            conv_flops=1 / speed.conv_flops,
            linear_flops=1 / speed.linear_flops,
            attention_flops=1 / speed.attention_flops,
            elements=1 / element_rate,
            launches=speed.launch_seconds,
            weight_elements=1 / element_rate,
            wide_flops=1 / (speed.wide_flops or speed.linear_flops),
            wide_weights=1 / (speed.wide_weights_per_second or element_rate),
            quantised_flops=1 / (speed.quantised_flops or speed.linear_flops),
            quantised_weights=1 / (speed.quantised_weights_per_second or element_rate / EXPANDING_PASSES),
            rounded_flops=1 / (speed.rounded_flops or speed.linear_flops),
            rounded_weights=1 / (speed.rounded_weights_per_second or element_rate / EXPANDING_PASSES),
            wide_attention_flops=1 / (speed.wide_attention_flops or speed.attention_flops),
        )

    def transfer_seconds(self, size: float) -> float:
        return size / self.link_bytes_per_second

    def hub_seconds(self, size: float) -> float:
        """Return an upload's time on the coordinator's link.

        That link's rate was measured with traffic both ways. For an upload, it is at least the rate of this worker's.
        """
        return size / max(self.hub_bytes_per_second, self.link_bytes_per_second)

    def call_seconds(self, size: float) -> float:
        """What a call that moves `size` bytes takes, apart from computing."""
        return CALL_SECONDS + self.round_trip_seconds + self.transfer_seconds(size)

    def first_load_seconds(self, cost: GraphCost) -> float:
        return self.load_seconds(cost.weight_bytes(self.item_bytes)) + cost.work.launches * BINDING_SECONDS

    def load_seconds(self, size: float) -> float:
        return size / self.speed.load_bytes_per_second

    def stream_seconds(self, size: float) -> float:
        limit = STORAGE_BYTES_PER_SECOND if self.streams_from_storage else math.inf
        return size / min(self.speed.load_bytes_per_second, limit)

    def rough_fit(self, costs: Sequence[GraphCost], tiles: bool, budget: int) -> MemoryFit:
        """Return a lower bound on a part's memory, for choosing which workers to ask.

        Only a worker knows its kernels, its bands and its buffer limit. `tiles` says whether the run can be tiled.
        """
        weights = sum(cost.weight_bytes(self.item_bytes) for cost in costs)
        working = max(cost.working_elements for cost in costs) * self.item_bytes
        if weights + working <= budget:
            return MemoryFit(weights, working)
        # The worker would next hold the weights in half precision, and compute one batch item at a time.
        weights = sum(cost.weight_bytes(2) for cost in costs)
        working //= costs[0].batch
        tiled = working >= budget
        if tiled and not tiles:
            return MemoryFit(0, working, weights, fits=False)
        working = budget // 2 if tiled else working
        streamed = max(0, weights + working - budget)
        return MemoryFit(weights - streamed, working, streamed, tiled)

    def crowding(self, others: Sequence[DeviceProfile]) -> float:
        """Return how many times slower it runs while `others` compute too, since some may share its processor."""
        if not self.processor:
            return 1.0
        rivals = [other for other in others if other is not self and other.processor == self.processor]
        if not self.cores:
            return max(1.0, self.duty + sum(rival.duty for rival in rivals))
        rivals = [self, *(other for other in rivals if other.cores & self.cores)]
        cores = frozenset().union(*(rival.cores for rival in rivals))
        return max(1.0, sum(min(rival.threads, len(rival.cores)) * rival.duty for rival in rivals) / len(cores))


def relay_seconds(devices: Sequence[DeviceProfile], received: Sequence[float], sent: Sequence[float]) -> float:
    """Return the time in which each worker receives and sends so many bytes, all at once, through the coordinator."""
    seconds = 0.0
    down = up = 0.0  # the seconds of the coordinator's link, each way
    for device, taken, given in zip(devices, received, sent, strict=True):
        seconds = max(seconds, device.transfer_seconds(max(taken, given)))
        down += taken / device.hub_bytes_per_second
        up += given / device.hub_bytes_per_second
    return max(seconds, down + up if any(device.shares_medium for device in devices) else max(down, up))
