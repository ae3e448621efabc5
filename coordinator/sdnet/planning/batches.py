"""How many pictures of a batch are drawn at once, and where each is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sdnet.planning.device import Device
from sdnet.planning.place import Placement
from sdnet.planning.splits import LAYERS, PICTURES, Seats, method_of
from sdnet.runs import Workload

MOST_CALLS_IN_FLIGHT = 14  # a worker queues 16 for one coordinator


def depth(workload: Workload, seats: Seats) -> int:
    """The pictures that keep a denoiser's workers busy: one for each part of the layers, and one on the way."""
    if method_of(seats) == LAYERS:
        return min(len(seats) + 1, MOST_CALLS_IN_FLIGHT // (1 + workload.guided))
    return len(seats) if method_of(seats) == PICTURES else 1


def is_crowded(workload: Workload, devices: Sequence[Device]) -> bool:
    """Whether whole steps keep their chips busy. They cost less than their halves, which each read all weights."""
    enough_pictures = len(devices) < min(workload.pictures, MOST_CALLS_IN_FLIGHT // 2)
    return workload.guided and (enough_pictures or all(device.crowding(devices) >= 2 for device in devices))


def turn(placement: Placement, number: int) -> Placement:
    """Of one picture. Workers that share a module by pictures take it in turn."""
    return {
        module: (seats[number % len(seats)],) if method_of(seats) == PICTURES else seats
        for module, seats in placement.items()
    }


def in_flight(workload: Workload, placement: Placement) -> list[Placement]:
    """A placement for each picture that is drawn at once."""
    seats = placement[workload.denoiser]
    count = min(depth(workload, seats), workload.pictures)
    if method_of(seats) == LAYERS and not workload.steady_state:  # a last round with too few would leave parts idle
        rounds = workload.pictures // count
        count = min(math.ceil(workload.pictures / rounds), MOST_CALLS_IN_FLIGHT // (1 + workload.guided))
    return [turn(placement, number) for number in range(count)]
