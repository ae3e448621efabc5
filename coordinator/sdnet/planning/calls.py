"""How long one call of a phase takes, from the times of its parts and the links between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sdnet.planning.cost import Cost
from sdnet.planning.cuts import Layers, Part, Share
from sdnet.planning.device import CALL_SECONDS, Device, chain_length
from sdnet.planning.tokens import tokens_of
from sdnet.runs import graph_of

Usage = dict[tuple[str, str], float]  # seconds, by a worker and its "device", "in" or "out"
HUB = "", "hub"  # the coordinator's link


class Timed(NamedTuple):
    part: Part
    device: Device
    costs: Sequence[Cost]  # of each of its runs
    seconds: float  # on the device, with nothing beside it


def call(parts: Sequence[Timed], calls: int) -> tuple[float, Usage]:
    """The time until the result, and for how long it keeps other pictures from each device and link."""
    if any(isinstance(each.part.piece, Layers) for each in parts):
        return _by_layers(parts)
    if isinstance(parts[0].part.piece, Share):
        seconds = _by_tokens(parts)
    elif len(parts) == 1 and parts[0].device.runs_ahead:
        seconds = _chained(parts[0], calls)
    else:
        seconds = _side_by_side(parts)
    return seconds, {(each.device.name, "device"): seconds for each in parts}


def _side_by_side(parts: Sequence[Timed]) -> float:
    """All parts start at once. Each works until it needs a late input, and then takes them as they arrive."""
    busy = list(dict.fromkeys(each.device for each in parts))
    free: dict[str, float] = defaultdict(float)
    sent: dict[Part, tuple[float, float, float]] = {}  # when outputs start to leave, for how long, bytes an item
    finish = 0.0
    for part, device, costs, seconds in parts:
        first = costs[0]
        late = first.late_share * min(device.compute_seconds(first), seconds)
        waiting_from = free[part.worker] + device.transfer_seconds(first.input_bytes)
        waiting_from += (seconds - late) * device.crowding(busy)
        late *= device.crowding([other.device for other in parts if other.part.feeds == part.feeds])
        end = waiting_from + late
        for start, leaving, item_size in map(sent.__getitem__, part.sources):
            size = item_size * first.batch
            arrived = start + max(leaving, device.transfer_seconds(size))
            fed_end = max(max(waiting_from, start) + late, arrived + first.last_share * late)
            end = max(end, fed_end + device.load_seconds(size))
        if part.feeds:
            size = max(cost.output_bytes for cost in costs) * device.item_bytes / 4
            free[part.worker] = end + device.load_seconds(size)
            sent[part] = (free[part.worker] + device.call_seconds(0), device.transfer_seconds(size), size / first.batch)
        else:
            finish = max(finish, end + device.call_seconds(first.output_bytes))
    return finish


def _chained(timed: Timed, calls: int) -> float:
    """A chain makes one round trip, and each other result travels during the next step."""
    _, device, (cost, *_), seconds = timed
    length = min(chain_length(seconds), max(calls, 1))
    first = seconds + device.call_seconds(cost.input_bytes + cost.output_bytes)
    return (first + (length - 1) * max(seconds, device.transfer_seconds(cost.output_bytes))) / length


def _by_layers(parts: Sequence[Timed]) -> tuple[float, Usage]:
    """A part starts once the coordinator has all that it needs."""
    usage: Usage = defaultdict(float)
    free: dict[str, float] = defaultdict(float)
    ends: list[tuple[Part, float, float]] = []  # with the bytes that it feeds another module
    halves = {each.part.half for each in parts}
    for part, device, costs, seconds in parts:
        cost, item = costs[0], device.item_bytes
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


def _by_tokens(parts: Sequence[Timed]) -> float:
    """Each round ends when the slowest has computed it, and has been sent all that the others gave."""
    devices, rounds = [each.device for each in parts], tokens_of(graph_of(parts[0].part.runs[0].blueprint)).rounds
    pieces = [each.part.piece for each in parts if isinstance(each.part.piece, Share)]
    shares = [piece.shares[piece.number] / sum(piece.shares) for piece in pieces]
    given = [share * device.item_bytes for share, device in zip(shares, devices, strict=True)]  # bytes for each element
    total, elements = sum(given), sum(each.elements for each in rounds)

    slowest = max(
        (each.seconds + each.device.load_seconds(total * elements)) * each.device.crowding(devices) for each in parts
    )
    links = (device.transfer_seconds(max(own, total - own)) for own, device in zip(given, devices, strict=True))
    on_hub = [own for own, device in zip(given, devices, strict=True) if math.isfinite(device.hub_bytes_per_second)]
    hub = max(sum(on_hub), sum(total - own for own in on_hub)) / min(each.hub_bytes_per_second for each in devices)
    each_element = max(hub, *links)
    delay = CALL_SECONDS + sum(sorted(device.round_trip_seconds for device in devices)[-2:]) / 2

    pace = slowest / sum(each.flops for each in rounds)
    seconds = sum(
        max(pace * each.flops, pace * each.lead_flops + bool(each.elements) * delay + each.elements * each_element)
        for each in rounds
    )
    cost = parts[0].costs[0]
    return seconds + max(device.call_seconds(cost.input_bytes + cost.output_bytes) for device in devices)
