"""Pins, which are places once the workers that they mean are known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice

from sdnet.planning.splits import Seats

Pin = tuple[tuple[str, ...], ...]  # for each seat, the workers that may take it. A place may match several
Pins = Mapping[str, Pin]

MOST_SEATINGS = 4096


def seatings(pin: Pin, most: int = MOST_SEATINGS) -> list[Seats]:
    """The first ways to fill a pin's seats, each with a different worker."""

    def filled(taken: Seats) -> Iterator[Seats]:
        left = [set(seat).difference(taken) for seat in pin[len(taken) :]]
        if not left:
            yield taken
        elif all(sum(other <= seat for other in left) <= len(seat) for seat in left):  # or the search is hopeless
            for name in pin[len(taken)]:
                if name not in taken:
                    yield from filled((*taken, name))

    return list(islice(filled(()), most))


def can_fill(pin: Pin) -> bool:
    return bool(seatings(pin, 1))


def anyone(pin: Pin) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for seat in pin for name in seat))
