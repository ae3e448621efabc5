"""The memory that some graphs would take, found by loading their plans onto a device that is only counted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sdnet_kernels.backend import Backend, Region
from sdnet_kernels.engine.budget import Budget
from sdnet_kernels.engine.memory import Allocator, Shelf, Shelves
from sdnet_kernels.engine.pacing import Pacer
from sdnet_kernels.engine.plan import Entry, Plan, entry_bytes
from sdnet_kernels.engine.residency import Residency
from sdnet_kernels.observer import Observer
from sdnet_proto.weights import Weight


class _CountingAllocator(Allocator):
    def allocate(self, nbytes: int) -> Region:
        self.held += nbytes
        return Region(None, 0, nbytes)

    def release(self, region: Region) -> None:
        self.held -= region.nbytes


class _EmptyShelves(Shelves):
    def stock(self, entries: Sequence[Entry], source: object, progress: object) -> list[Shelf]:
        shelves = []
        for group in self._packed(entries):
            whole = self._allocator.allocate(entry_bytes(group))
            shelves.append(Shelf(whole, dict.fromkeys(group, whole)))
        self.all += shelves
        return shelves


class _FixedBudget(Budget):
    """It claims nothing from the host's other workers."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes, self._ledger = nbytes, None

    def total(self, held: int) -> int:
        return self._nbytes


def _no_weights(weight: Weight) -> memoryview:
    raise AssertionError("a forecast reads no weight")


def peak_of(plans: Iterable[Plan], backend: Backend, limit: int, room: int) -> int:
    """With the plans loaded in this order, sharing weights and evicting each other as they really would."""
    allocator, pacer = _CountingAllocator(backend, limit), Pacer(backend, Observer(), None)
    residency = Residency(
        allocator, _EmptyShelves(allocator, pacer), pacer, _FixedBudget(room + backend.overhead_bytes)
    )
    for plan in plans:
        residency.admit(plan, plan, _no_weights)
    residency.drop_all()
    return allocator.predicted_peak
