"""How several workers divide a module, and how a batch's pictures share them.

| Method | Also known as | Each worker has |
| --- | --- | --- |
| `guidance` | CFG parallel | the whole module, and one half of classifier-free guidance |
| `layers` | pipeline parallel | a range of the module's blocks |
| `tokens` | sequence parallel | the whole module, and a share of the tokens |
| `patches` | PipeFusion | a range of the blocks, through which the picture flows in patches |
| `pictures`, `tiles` | data parallel | the whole module, and some of the pictures or tiles |
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from sdnet.options.values import MOST_PATCHES
from sdnet.runs import Workload

AUTO = "auto"
GUIDANCE = "guidance"
LAYERS = "layers"
TOKENS = "tokens"
PATCHES = "patches"
BY_BLOCKS = (LAYERS, PATCHES)  # Each worker holds only a range of the blocks.
# The user cannot ask for these two. They appear in plans and reports.
PICTURES = "pictures"
TILES = "tiles"

MOST_WORKERS = 16  # for one module of one picture
MOST_CALLS_IN_FLIGHT = 14  # A worker queues at most 16 calls for one coordinator.

# The workers of one module: a single name, two names for the guidance halves, or a `ModuleSplit`.
WorkerNames = tuple[str, ...]
Placement = Mapping[str, WorkerNames]  # by module


class Transfer(NamedTuple):
    """How values travel between the workers of a split by tokens or by patches."""

    eight_bit: bool = False  # where the products round to 8 bits anyway
    sends_inputs: bool = False  # By tokens, a block's input travels in place of its keys and values,
    chunks: int = 1  # and a worker computes its tokens in so many chunks, each of which leaves when it is done.


PLAIN_TRANSFER = Transfer()


class ModuleSplit(tuple[str, ...]):
    """The names of the workers that divide a module, with the method and each worker's share.

    Shares are proportions, so that they serve a module's graphs at every size. For layers, they count the blocks of the
    largest graph. A split by layers is `crowded` if whole steps already keep its processors busy, so that the guidance
    halves need not be sent separately.
    """

    method: str
    shares: tuple[int, ...]
    crowded: bool
    transfer: Transfer

    def __new__(
        cls,
        workers: Iterable[str],
        method: str = PICTURES,
        shares: Iterable[int] = (),
        crowded: bool = False,
        transfer: Transfer = PLAIN_TRANSFER,
    ) -> Self:
        split = super().__new__(cls, workers)
        split.method = method
        split.shares = tuple(map(int, shares)) or (1,) * len(split)
        split.crowded = crowded
        split.transfer = transfer
        return split

    def with_transfer(self, transfer: Transfer) -> ModuleSplit:
        return ModuleSplit(self, self.method, self.shares, self.crowded, transfer)

    @property
    def _identity(self) -> tuple[object, ...]:
        return *self, self.method, self.shares, self.crowded, self.transfer

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleSplit) and self._identity == other._identity

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        crowded = ", crowded=True" if self.crowded else ""
        transfer = f", transfer={self.transfer}" if self.transfer != PLAIN_TRANSFER else ""
        return f"ModuleSplit({tuple(self)}, {self.method!r}, {self.shares}{crowded}{transfer})"


def workers_of(placement: Placement) -> tuple[str, ...]:
    """Each worker of the placement once, in the order of the modules."""
    return tuple(dict.fromkeys(name for workers in placement.values() for name in workers))


def method_of(workers: WorkerNames) -> str:
    """Return the method that divides the module, or an empty string if one worker has all of it."""
    if isinstance(workers, ModuleSplit):
        return workers.method
    return GUIDANCE if len(workers) == 2 else ""


def with_workers(workers: WorkerNames, names: Iterable[str]) -> WorkerNames:
    """Return the same division of a module among other workers."""
    if isinstance(workers, ModuleSplit):
        return ModuleSplit(names, workers.method, workers.shares, workers.crowded, workers.transfer)
    return tuple(names)


def bounds(length: int, shares: Sequence[float]) -> list[int]:
    """Return where each share of `length` begins, and then the end. No share is empty, if the length allows that."""
    cuts = [0]
    for index, total in enumerate(accumulate(shares), 1):
        wanted = min(round(length * total / sum(shares)), length - len(shares) + index)
        cuts.append(min(max(wanted, cuts[-1] + 1), length))
    return cuts


def blocks_text(start: int, stop: int, count: int) -> str:
    return f"blocks {start + 1}-{stop} of {count}" if stop > start + 1 else f"block {stop} of {count}"


def tokens_text(shares: Sequence[int], index: int) -> str:
    return f"{shares[index] / sum(shares):.0%} of the tokens"


def parts_in_words(workers: WorkerNames) -> dict[str, str]:
    """Say what each worker has of a module. The result is empty if one worker has all of it."""
    if not isinstance(workers, ModuleSplit):
        return dict.fromkeys(workers, "one guidance half") if len(workers) == 2 else {}
    if workers.method in BY_BLOCKS:
        cuts = list(accumulate(workers.shares, initial=0))
        return {name: blocks_text(cuts[index], cuts[index + 1], cuts[-1]) for index, name in enumerate(workers)}
    if workers.method == TOKENS:
        return {name: tokens_text(workers.shares, index) for index, name in enumerate(workers)}
    return dict.fromkeys(workers, "tiles" if workers.method == TILES else "whole pictures")


def transfer_in_words(split: ModuleSplit) -> str:
    """Say what travels in a split by tokens or by patches."""
    transfer = split.transfer
    if split.method == PATCHES:
        words = "activations"
    else:
        words = "blocks' inputs" if transfer.sends_inputs else "keys and values"
    if transfer.eight_bit:
        words += " in 8 bits"
    if transfer.chunks > 1:
        words += f", in {transfer.chunks} chunks"
    return words


def held_in_words(module: str, workers: WorkerNames, worker: str) -> str:
    return f"{module} ({parts_in_words(workers)[worker]})" if len(workers) > 1 else module


def placed_in_words(module: str, workers: WorkerNames) -> str:
    where = f"{module} on {'+'.join(workers)}"
    return f"{where} by {workers.method}" if isinstance(workers, ModuleSplit) else where


def splits_report(placement: Placement) -> dict[str, Any]:
    """Return the value of `splits` in the JSON reports."""
    report = {}
    for module, workers in placement.items():
        if len(workers) > 1:
            report[module] = {"method": method_of(workers), "parts": parts_in_words(workers)}
        if isinstance(workers, ModuleSplit) and workers.method in (TOKENS, PATCHES):
            report[module]["sends"] = transfer_in_words(workers)
    return report


def default_patches(steps: int, workers: int) -> int:
    """Return the quickest number of patches for so many named workers, or for four if the planner is to choose them.

    One patch more than there are workers keeps them all busy. Fewer may be quicker, since they need fewer exact steps.
    The number does not follow the planner's choice, so that the same command gives the same picture.
    """
    workers = workers if workers > 1 else 4

    def whole_steps(patches: int) -> float:
        exact = default_exact_steps(steps, patches)
        return exact + (steps - exact) / min(workers, patches - 0.4)  # A patch also spends some time on the links.

    return min(range(2, min(workers + 1, MOST_PATCHES) + 1), key=whole_steps)


def default_exact_steps(steps: int, patches: int) -> int:
    """Return how many exact steps keep the change to the picture within Q4_0's own, as docs/performance.md shows.

    The change grows with the size of a step and with the number of patches.
    """
    lacking = 3 + 2.5 * patches - steps  # of the steps with which one exact step is enough
    return max(1, min(steps, 2 + math.ceil(lacking / 2))) if lacking > 0 else 1


def _most_pictures_in_flight(workload: Workload) -> int:
    return MOST_CALLS_IN_FLIGHT // (2 if workload.guided else 1)


def pipeline_depth(workload: Workload, workers: WorkerNames) -> int:
    """Return how many pictures at once keep a denoiser's workers busy.

    A split by layers needs one for each worker, and one more whose activations are on the network.
    """
    if method_of(workers) == LAYERS:
        return min(len(workers) + 1, _most_pictures_in_flight(workload))
    return len(workers) if method_of(workers) == PICTURES else 1


def placement_of_picture(placement: Placement, number: int) -> Placement:
    """Return the placement of one picture of a batch. Workers that share a module by pictures take it in turn."""
    return {
        module: (workers[number % len(workers)],) if method_of(workers) == PICTURES else workers
        for module, workers in placement.items()
    }


def in_flight(workload: Workload, placement: Placement) -> list[Placement]:
    """Return a placement for each of the pictures that are drawn at once."""
    workers = placement[workload.denoiser]
    count = min(pipeline_depth(workload, workers), workload.pictures)
    if method_of(workers) == LAYERS and not workload.steady_state:
        # The rounds are made equal, since a last round with too few pictures would leave workers idle.
        rounds = workload.pictures // count
        count = min(math.ceil(workload.pictures / rounds), _most_pictures_in_flight(workload))
    return [placement_of_picture(placement, number) for number in range(count)]
