"""Streams a step's weights from the host's pinned memory, each while the kernels before it run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from sdnet_kernels.backend import Backend, Launch, Region, aligned
from sdnet_kernels.engine.plan import Entry, entry_bytes

K = TypeVar("K")  # a kernel
Stores = Sequence[tuple[Entry, Region]]


class Prefetcher(Generic[K]):
    """A step's first run stores each weight from its file, and `keep` copies it back. It idles if there is no store."""

    def __init__(self, backend: Backend, segments: Sequence[Mapping[K, Stores]]) -> None:
        """Each of the step's segments has its kernels in their order. One may be replayed while another is not."""
        kernels = {kernel: stores for segment in segments for kernel, stores in segment.items()}
        entries = {entry for stores in kernels.values() for entry, _ in stores}
        self._store = backend.weight_store(entry_bytes(entries)) if entries else None
        self._kernels = kernels if self._store else {}
        sizes = (aligned(entry.layout.nbytes) for entry in entries)
        self._places = dict(zip(entries, accumulate(sizes, initial=0), strict=False))
        self._kept: set[Entry] = set()
        self._asks: dict[K, list[Stores]] = {}
        for segment in segments:  # its first kernel asks for the first weights, and each that needs some for the next
            storing = [kernel for kernel, stores in segment.items() if stores]
            for asking, needing in zip([*segment][:1] + storing, [*storing, None], strict=False):
                self._asks.setdefault(asking, []).append(segment[needing] if needing else ())

    def serves(self, kernel: K) -> bool:
        return kernel in self._kernels

    def keep(self, kernel: K) -> None:
        for entry, region in self._kernels.get(kernel, ()):
            if self._store and entry not in self._kept:
                self._store.keep(self._places[entry], region)
                self._kept.add(entry)

    def launches(self, kernel: K) -> list[Launch]:
        """To go before the kernel's own."""
        asks = ([(self._places[entry], to) for entry, to in stores] for stores in self._asks.get(kernel, ()))
        return list(map(self._store.prefetch, asks)) if self._store else []

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store, self._kernels, self._asks = None, {}, {}
