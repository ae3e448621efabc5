"""How long one call of a phase takes, from the times of its parts and the links between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sdnet.planning.cost import GraphCost
from sdnet.planning.device import DeviceProfile, chain_length
from sdnet.planning.parts import BlockRange, PhasePart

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
    seconds = _chained(parts[0], calls) if is_chained else _side_by_side(parts)
    return seconds, {(each.device.name, "device"): seconds for each in parts}


def _side_by_side(parts: Sequence[TimedPart]) -> float:
    """All parts start at once. Each works until it needs a late input, and then takes those as they arrive."""
    busy = list(dict.fromkeys(each.device for each in parts))
    free_at: dict[str, float] = defaultdict(float)
    # For a part that feeds another: when its outputs start to leave, how long that takes, and their bytes per item.
    sent: dict[PhasePart, tuple[float, float, float]] = {}
    finish = 0.0
    for part, device, costs, seconds in parts:
        first = costs[0]
        late = first.late_share * min(device.compute_seconds(first), seconds)
        waiting_from = free_at[part.worker] + device.transfer_seconds(first.input_bytes)
        waiting_from += (seconds - late) * device.crowding(busy)
        late *= device.crowding([other.device for other in parts if other.part.feeds == part.feeds])
        end = waiting_from + late
        for source in part.sources:
            start, leaving, item_size = sent[source]
            size = item_size * first.batch
            arrived = start + max(leaving, device.transfer_seconds(size))
            fed_end = max(max(waiting_from, start) + late, arrived + first.last_share * late)
            end = max(end, fed_end + device.load_seconds(size))
        if part.feeds:
            size = max(cost.output_bytes for cost in costs) * device.item_bytes / 4
            free_at[part.worker] = end + device.load_seconds(size)
            leaves_at = free_at[part.worker] + device.call_seconds(0)
            sent[part] = (leaves_at, device.transfer_seconds(size), size / first.batch)
        else:
            finish = max(finish, end + device.call_seconds(first.output_bytes))
    return finish


def _chained(timed: TimedPart, calls: int) -> float:
    """A chain of steps makes one round trip. Each later result travels during the next step."""
    _, device, costs, seconds = timed
    cost = costs[0]
    length = min(chain_length(seconds), max(calls, 1))
    first = seconds + device.call_seconds(cost.input_bytes + cost.output_bytes)
    return (first + (length - 1) * max(seconds, device.transfer_seconds(cost.output_bytes))) / length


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
        usage[HUB] += taken / device.hub_bytes_per_second
    return max(end for _, end, _ in ends), usage
