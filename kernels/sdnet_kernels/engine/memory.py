"""Allocates the device's buffers, and packs weights into them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from sdnet_kernels.backend import Backend, BufferRegion, aligned
from sdnet_kernels.engine.pacing import Pacer
from sdnet_kernels.engine.plan import DeviceWeight, entry_bytes
from sdnet_kernels.engine.streaming import fetched
from sdnet_proto.evaluate import WeightSource
from sdnet_proto.sizes import MIB

WEIGHT_BUFFER_BYTES = 64 * MIB
REUSE_SHARE = 0.9  # A graph reuses a buffer of weights only if it needs this share of it.


class Allocator:
    """Allocates and counts every buffer of the engine."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.backend = backend
        self.limit = limit
        self.held = self.largest = self.predicted_peak = 0
        self._sizes = Counter[int]()  # of the buffers that are held
        self.wanted = 0  # the total that the latest work aimed at, which tells where an allocation failed

    def expect(self, extra: int) -> None:
        """Notes that some work is about to take `extra` bytes beside those that are held."""
        self.wanted = self.held + extra + self.backend.overhead_bytes
        self.predicted_peak = max(self.predicted_peak, self.wanted)

    def allocate(self, nbytes: int) -> BufferRegion:
        if nbytes > self.limit:
            raise ValueError(f"a buffer of {nbytes} bytes was planned under a limit of {self.limit}")
        region = BufferRegion(self.backend.allocate(nbytes), 0, nbytes)
        self.held += nbytes
        self._sizes[nbytes] += 1
        self.largest = max(self.largest, nbytes)
        return region

    def release(self, region: BufferRegion) -> None:
        self.held -= region.nbytes
        self._sizes[region.nbytes] -= 1
        if not self._sizes[region.nbytes]:
            del self._sizes[region.nbytes]
        self.backend.release(region.buffer)

    def reset_peak(self) -> None:
        self.predicted_peak = self.held
        self.largest = max(self._sizes, default=0)


@dataclass(frozen=True, eq=False)
class WeightBuffer:
    """One buffer of weights. It is evicted whole."""

    whole: BufferRegion
    regions: dict[DeviceWeight, BufferRegion]


class WeightBuffers:
    """The weights on the device, with the least recently used first.

    They outlast their graphs, so others can reuse them.
    """

    def __init__(self, allocator: Allocator, pacer: Pacer) -> None:
        self._allocator = allocator
        self._pacer = pacer
        self.all: list[WeightBuffer] = []

    def reusable(self, entries: Collection[DeviceWeight], slack: int) -> tuple[list[WeightBuffer], list[DeviceWeight]]:
        """The buffers that hold some of `entries`, and the entries that none of them holds.

        Together, those buffers hold at most `slack` bytes of other weights.
        """
        missing = dict.fromkeys(entries)
        found = []
        for buffer in reversed(self.all):
            useful = [entry for entry in buffer.regions if entry in missing]
            waste = buffer.whole.nbytes - entry_bytes(useful)
            if waste <= min(slack, buffer.whole.nbytes * (1 - REUSE_SHARE)):
                slack -= waste
                found.append(buffer)
                for entry in useful:
                    del missing[entry]
        return found, list(missing)

    def load(
        self, entries: Sequence[DeviceWeight], source: WeightSource, progress: Callable[[int], None]
    ) -> list[WeightBuffer]:
        """Stores the weights in new buffers. `progress` is told how many bytes are done."""
        groups = list(self._packed(entries))
        weight_buffers: list[WeightBuffer] = []
        settled = done = 0
        try:
            ordered = (entry for group in groups for entry in group)
            with closing(fetched(ordered, source, device_merges=self._pacer.backend.merges_loras)) as tensors:
                for group in groups:
                    progress(done)
                    buffer = WeightBuffer(self._allocator.allocate(entry_bytes(group)), {})
                    weight_buffers.append(buffer)
                    offset = 0
                    for entry in group:
                        buffer.regions[entry] = BufferRegion(buffer.whole.buffer, offset, entry.layout.nbytes)
                        self._pacer.store(buffer.regions[entry], entry.layout, next(tensors))
                        offset += aligned(entry.layout.nbytes)
                    done += buffer.whole.nbytes
                    if self._pacer.waits_freely or group is groups[-1]:
                        self._pacer.settle()
                        settled = len(weight_buffers)
        finally:
            # After an error or a cancellation, only the buffers that the device has confirmed are kept.
            self.all += weight_buffers[:settled]
            for buffer in weight_buffers[settled:]:
                self._allocator.release(buffer.whole)
        if groups:
            progress(done)
        return weight_buffers

    def _packed(self, entries: Sequence[DeviceWeight]) -> Iterator[list[DeviceWeight]]:
        """Groups the weights by buffer.

        Linear layers are kept apart from the rest, because most LoRAs change only them.
        """

        def is_product(entry: DeviceWeight) -> bool:
            return entry.weight.shape[2:] == (1, 1)

        capacity = min(WEIGHT_BUFFER_BYTES, self._allocator.limit)
        for _, alike in groupby(sorted(entries, key=is_product), is_product):
            group: list[DeviceWeight] = []
            size = 0
            for entry in alike:
                if group and size + aligned(entry.layout.nbytes) > capacity:
                    yield group
                    group = []
                    size = 0
                group.append(entry)
                size += aligned(entry.layout.nbytes)
            yield group

    def touch(self, weight_buffers: Collection[WeightBuffer]) -> None:
        """Marks the buffers as the most recently used."""
        self.all.sort(key=set(weight_buffers).__contains__)

    def evict(self, buffer: WeightBuffer) -> None:
        self.all.remove(buffer)
        self._allocator.release(buffer.whole)
