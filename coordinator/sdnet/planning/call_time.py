"""How long one call of a phase takes, from the times of its parts and the links between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sdnet.planning.cost import GraphCost
from sdnet.planning.device import DeviceProfile, chain_length, relay_seconds
from sdnet.planning.parts import BlockRange, PhasePart
from sdnet_proto.wire import FRAME_BYTES

# The seconds for which a call occupies each resource. A key is a worker's name with "device", "in" or "out".
ResourceUsage = dict[tuple[str, str], float]
HUB = "", "hub"  # the coordinator's link


class TimedPart(NamedTuple):
    part: PhasePart
    device: DeviceProfile
    costs: Sequence[GraphCost]  # of each of its runs
    seconds: float  # on the device, with nothing beside it


def time_call(parts: Sequence[TimedPart], calls: int) -> tuple[float, ResourceUsage]:
    """Return the time until a call's result, and how long it keeps other pictures from each device and link.

    `calls` is how many such calls follow one another.
    """
    if any(isinstance(each.part.piece, BlockRange) for each in parts):
        return _by_layers(parts)
    is_chained = len(parts) == 1 and parts[0].device.runs_ahead
    seconds = _chained(parts[0], calls) if is_chained else _side_by_side(parts, calls)
    return seconds, {(each.device.name, "device"): seconds for each in parts}


class _Departure(NamedTuple):
    """The outputs of a part that feeds another."""

    device: DeviceProfile
    start: float  # when they begin to leave the worker
    size: float  # in bytes
    batch: int


def _side_by_side(parts: Sequence[TimedPart], calls: int) -> float:
    """Return the mean time of a call. The first also does the work that is done once for a picture."""
    calls = max(calls, 1)
    first = _one_call(parts, [sum(map(each.device.job_seconds, each.costs)) for each in parts])
    return (first + (calls - 1) * _one_call(parts, [0.0] * len(parts))) / calls


def _one_call(parts: Sequence[TimedPart], job_seconds: Sequence[float]) -> float:
    """All parts start at once. Each works until it needs a late input, and then takes those as they arrive."""
    busy = list(dict.fromkeys(each.device for each in parts))
    free_at: dict[str, float] = defaultdict(float)
    departures: dict[PhasePart, _Departure] = {}
    inputs_seconds = sum(each.costs[0].input_bytes / each.device.hub_bytes_per_second for each in parts)
    results: list[tuple[float, DeviceProfile, int]] = []  # when each is ready to leave, from where, and its bytes
    for (part, device, costs, seconds), once in zip(parts, job_seconds, strict=True):
        first = costs[0]
        late = first.late_share * min(device.compute_seconds(first), seconds)
        shared_seconds = inputs_seconds if math.isfinite(device.hub_bytes_per_second) else 0.0
        end = free_at[part.worker] + max(device.transfer_seconds(first.input_bytes), shared_seconds)
        end += (once + seconds - late) * device.crowding(busy)
        late *= device.crowding([other.device for other in parts if other.part.feeds == part.feeds])
        end += late
        if part.sources:
            end = _fed_end([departures[source] for source in part.sources], device, first, late, end)
        if part.feeds:
            size = max(cost.output_bytes for cost in costs) * device.item_bytes / 4
            free_at[part.worker] = end + device.load_seconds(size)
            departures[part] = _Departure(device, free_at[part.worker] + device.call_seconds(0), size, first.batch)
        else:
            results.append((end, device, first.output_bytes))

    finish = hub_free = 0.0
    for end, device, size in sorted(results, key=lambda result: result[0]):
        if math.isfinite(device.hub_bytes_per_second):
            hub_free = max(hub_free, end) + size / device.hub_bytes_per_second
        finish = max(finish, end + device.call_seconds(size), hub_free + device.call_seconds(0))
    return finish


def _fed_end(
    sources: Sequence[_Departure], device: DeviceProfile, cost: GraphCost, late_seconds: float, end: float
) -> float:
    """Return when a part ends that has to wait for its late inputs, and would otherwise end at `end`.

    The coordinator passes an input on only when it has the frame that completes it, from every source.
    """
    size = max(source.size / source.batch for source in sources) * cost.batch
    devices = [*(source.device for source in sources), device]
    start = min(source.start for source in sources)
    share = arrived = 0.0
    for late_input in cost.late_inputs:
        share += late_input.size_share
        sent = [min(math.ceil(share * source.size / FRAME_BYTES) * FRAME_BYTES, source.size) for source in sources]
        whole = max(each.start + each.device.transfer_seconds(own) for each, own in zip(sources, sent, strict=True))
        arrived = max(arrived, whole) + device.transfer_seconds(late_input.size_share * size)
        arrived = max(arrived, start + relay_seconds(devices, [*(0 for _ in sources), share * size], [*sent, 0]))
        end = max(end, arrived + late_input.work_share * late_seconds)
    return end + device.load_seconds(size)


def _chained(timed: TimedPart, calls: int) -> float:
    """A chain of steps makes one round trip. Each later result travels during the next step."""
    _, device, costs, seconds = timed
    cost = costs[0]
    length = min(chain_length(seconds), max(calls, 1))
    first = seconds + device.call_seconds(cost.input_bytes + cost.output_bytes)
    mean = (first + (length - 1) * max(seconds, device.transfer_seconds(cost.output_bytes))) / length
    return mean + sum(map(device.job_seconds, costs)) / max(calls, 1)


def _by_layers(parts: Sequence[TimedPart]) -> tuple[float, ResourceUsage]:
    """In a pipeline-parallel call, a part starts once the coordinator has all that it needs."""
    usage: ResourceUsage = defaultdict(float)
    free: dict[str, float] = defaultdict(float)
    ends: list[tuple[PhasePart, float, float]] = []  # each part, when it ends, and the bytes of its results
    halves = {each.part.half for each in parts}
    for part, device, costs, seconds in parts:
        cost = costs[0]
        item = device.item_bytes
        earlier = [each for each in ends if part.follows(each[0]) or (cost.late_share and each[0] in part.sources)]
        fed = max((size for other, _, size in earlier if other in part.sources), default=0.0)
        taken = cost.input_bytes + cost.taken_elements * item + fed
        results = max(each.output_bytes for each in costs) * (item / 4 if part.feeds else 1)
        given = cost.given_elements * item + results

        seconds += device.load_seconds(taken + given)
        start = max((end for _, end, _ in earlier), default=0.0) + device.transfer_seconds(taken)
        crowding = device.crowding([each.device for each in parts]) if len(halves) > 1 else 1
        free[part.worker] = max(start, free[part.worker]) + seconds * min(crowding, len(halves))
        ends.append((part, free[part.worker] + device.call_seconds(given), results))

        usage[part.worker, "device"] += seconds
        usage[part.worker, "in"] += device.transfer_seconds(taken)
        usage[part.worker, "out"] += device.transfer_seconds(given)
        usage[HUB] += (taken + given * device.shares_medium) / device.hub_bytes_per_second
    # Guidance halves travel at the same time, so they may wait for each other on a shared link.
    return max(usage[HUB], *(end for _, end, _ in ends)), usage
