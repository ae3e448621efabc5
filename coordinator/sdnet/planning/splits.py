"""How several workers divide a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

AUTO, GUIDANCE, LAYERS, TOKENS = "auto", "guidance", "layers", "tokens"
PICTURES = "pictures"  # each worker draws some of a batch. `--split` does not take it
TILES = "tiles"  # the same, for the tiles of one picture
MOST_WORKERS = 16  # for one module of one picture

Seats = tuple[str, ...]  # one worker, two for the guidance halves, or a Split


class Split(tuple[str, ...]):
    """Workers' names, as in any placement, with the method and each one's share.

    Shares are proportions, so that they serve a module's graphs at every size. For layers they count the blocks of the
    largest one. Layers are `crowded` where whole steps keep the chips busy, so guidance halves need not go apart.
    """

    method: str
    shares: tuple[int, ...]
    crowded: bool

    def __new__(
        cls, workers: Iterable[str], method: str = PICTURES, shares: Iterable[int] = (), crowded: bool = False
    ) -> Self:
        split = super().__new__(cls, workers)
        split.method, split.shares = method, tuple(map(int, shares)) or (1,) * len(split)
        split.crowded = crowded
        return split

    @property
    def _identity(self) -> tuple[object, ...]:
        return *self, self.method, self.shares, self.crowded

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and self._identity == other._identity

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Split({tuple(self)}, {self.method!r}, {self.shares}{', crowded=True' * self.crowded})"


def method_of(seats: Seats) -> str:
    """Empty for one worker."""
    return seats.method if isinstance(seats, Split) else GUIDANCE if len(seats) == 2 else ""


def renamed(seats: Seats, names: Iterable[str]) -> Seats:
    """The same division, among other workers."""
    return Split(names, seats.method, seats.shares, seats.crowded) if isinstance(seats, Split) else tuple(names)


def bounds(length: int, shares: Sequence[float]) -> list[int]:
    """Where each share of `length` begins, and the end. None is empty, as far as the length goes."""
    cuts = [0]
    for index, total in enumerate(accumulate(shares), 1):
        wanted = min(round(length * total / sum(shares)), length - len(shares) + index)
        cuts.append(min(max(wanted, cuts[-1] + 1), length))
    return cuts


def blocks_text(start: int, stop: int, count: int) -> str:
    return f"blocks {start + 1}-{stop} of {count}" if stop > start + 1 else f"block {stop} of {count}"


def tokens_text(shares: Sequence[int], index: int) -> str:
    return f"{shares[index] / sum(shares):.0%} of the tokens"


def parts_in_words(seats: Seats) -> dict[str, str]:
    """What each worker has of a module. Empty where one has all of it."""
    if not isinstance(seats, Split):
        return dict.fromkeys(seats, "one guidance half") if len(seats) == 2 else {}
    if seats.method == LAYERS:
        cuts = list(accumulate(seats.shares, initial=0))
        return {name: blocks_text(cuts[index], cuts[index + 1], cuts[-1]) for index, name in enumerate(seats)}
    if seats.method == TOKENS:
        return {name: tokens_text(seats.shares, index) for index, name in enumerate(seats)}
    return dict.fromkeys(seats, "tiles" if seats.method == TILES else "whole pictures")


def held_in_words(module: str, seats: Seats, worker: str) -> str:
    return f"{module} ({parts_in_words(seats)[worker]})" if len(seats) > 1 else module


def placed_in_words(module: str, seats: Seats) -> str:
    return f"{module} on {'+'.join(seats)}" + (f" by {seats.method}" if isinstance(seats, Split) else "")


def splits_report(placement: Mapping[str, Seats]) -> dict[str, Any]:
    return {
        module: {"method": method_of(seats), "parts": parts_in_words(seats)}
        for module, seats in placement.items()
        if len(seats) > 1
    }
