"""The device's buffers, and the weights that lie in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from sdnet_kernels.backend import Backend, Region, aligned
from sdnet_kernels.engine.fetching import fetched
from sdnet_kernels.engine.pacing import Pacer
from sdnet_kernels.engine.plan import Entry, entry_bytes
from sdnet_proto.evaluate import WeightSource
from sdnet_proto.sizes import MIB

SHELF_BYTES = 64 * MIB
REUSE_SHARE = 0.9  # of a shelf that a graph must need, to take it as it is


class Allocator:
    """Counts every buffer of the engine."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.backend, self.limit = backend, limit
        self.held = self.largest = self.predicted_peak = 0
        self._sizes = Counter[int]()  # of the buffers that are held
        self.wanted = 0  # the total that the latest work aimed at, which tells where an allocation failed

    def expect(self, extra: int) -> None:
        """Work is about to take `extra` bytes beside those held."""
        self.wanted = self.held + extra + self.backend.overhead_bytes
        self.predicted_peak = max(self.predicted_peak, self.wanted)

    def allocate(self, nbytes: int) -> Region:
        if nbytes > self.limit:
            raise ValueError(f"a buffer of {nbytes} bytes was planned under a limit of {self.limit}")
        region = Region(self.backend.allocate(nbytes), 0, nbytes)
        self.held += nbytes
        self._sizes[nbytes] += 1
        self.largest = max(self.largest, nbytes)
        return region

    def release(self, region: Region) -> None:
        self.held -= region.nbytes
        self._sizes[region.nbytes] -= 1
        if not self._sizes[region.nbytes]:
            del self._sizes[region.nbytes]
        self.backend.release(region.buffer)

    def reset_peak(self) -> None:
        self.predicted_peak = self.held
        self.largest = max(self._sizes, default=0)


@dataclass(frozen=True, eq=False)
class Shelf:
    """One buffer of weights. It is evicted whole."""

    whole: Region
    regions: dict[Entry, Region]


class Shelves:
    """The weights on the device, least recently used first. They outlast their graphs, for the next to find."""

    def __init__(self, allocator: Allocator, pacer: Pacer) -> None:
        self._allocator, self._pacer = allocator, pacer
        self.all: list[Shelf] = []

    def reusable(self, entries: Collection[Entry], slack: int) -> tuple[list[Shelf], list[Entry]]:
        """Shelves that hold some of `entries` and at most `slack` bytes of other weights, and the entries left."""
        missing = dict.fromkeys(entries)
        found = []
        for shelf in reversed(self.all):
            useful = [entry for entry in shelf.regions if entry in missing]
            waste = shelf.whole.nbytes - entry_bytes(useful)
            if waste <= min(slack, shelf.whole.nbytes * (1 - REUSE_SHARE)):
                slack -= waste
                found.append(shelf)
                for entry in useful:
                    del missing[entry]
        return found, list(missing)

    def stock(self, entries: Sequence[Entry], source: WeightSource, progress: Callable[[int], None]) -> list[Shelf]:
        groups = list(self._packed(entries))
        shelves, done = [], 0
        with closing(fetched((entry for group in groups for entry in group), source)) as tensors:
            for group in groups:
                progress(done)
                shelf = Shelf(self._allocator.allocate(entry_bytes(group)), {})
                try:
                    offset = 0
                    for entry in group:
                        shelf.regions[entry] = Region(shelf.whole.buffer, offset, entry.layout.nbytes)
                        self._pacer.store(shelf.regions[entry], entry.layout, next(tensors))
                        offset += aligned(entry.layout.nbytes)
                    self._pacer.settle()
                except BaseException:
                    self._allocator.release(shelf.whole)
                    raise
                self.all.append(shelf)
                shelves.append(shelf)
                done += shelf.whole.nbytes
        if groups:
            progress(done)
        return shelves

    def _packed(self, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
        """Products lie apart from the rest, since most LoRAs change only them."""

        def is_product(entry: Entry) -> bool:
            return entry.weight.shape[2:] == (1, 1)

        capacity = min(SHELF_BYTES, self._allocator.limit)
        for _, alike in groupby(sorted(entries, key=is_product), is_product):
            group: list[Entry] = []
            size = 0
            for entry in alike:
                if group and size + aligned(entry.layout.nbytes) > capacity:
                    yield group
                    group, size = [], 0
                group.append(entry)
                size += aligned(entry.layout.nbytes)
            yield group

    def touch(self, shelves: Collection[Shelf]) -> None:
        self.all.sort(key=set(shelves).__contains__)

    def evict(self, shelf: Shelf) -> None:
        self.all.remove(shelf)
        self._allocator.release(shelf.whole)
