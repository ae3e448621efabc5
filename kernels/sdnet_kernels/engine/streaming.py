"""Brings weights to the device ahead of their use: from their files on a thread, or from pinned memory on the host."""

from __future__ import annotations

import mmap
import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import IO, Generic, TypeVar

import numpy as np

from sdnet_kernels.backend import Backend, BufferRegion, Launch, aligned
from sdnet_kernels.engine.fitting import is_computed
from sdnet_kernels.engine.plan import DeviceWeight, entry_bytes
from sdnet_proto.evaluate import HostTensor, WeightSource, evaluate, unmerged
from sdnet_proto.home import home
from sdnet_proto.quants import QUANTS
from sdnet_proto.sizes import MIB
from sdnet_proto.weights import Weight

AHEAD_BYTES = 64 * MIB
AHEAD_COUNT = 8  # each mapping holds a file descriptor

K = TypeVar("K")  # a kernel
Stores = Sequence[tuple[DeviceWeight, BufferRegion]]


class MergedWeightFile:
    """Keeps computed weights in a temporary file, so that a streamed LoRA is not merged again at every step."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[DeviceWeight, tuple[int, str, np.dtype]] = {}
        self._full = False

    def get(self, entry: DeviceWeight) -> HostTensor | None:
        if self._file is None or entry not in self._places:
            return None
        offset, name, carrier = self._places[entry]
        self._file.seek(offset)
        return HostTensor(np.fromfile(self._file, carrier, entry.weight.size).reshape(entry.weight.shape), name)

    def put(self, entry: DeviceWeight, tensor: HostTensor) -> None:
        if self._full or not is_computed(entry.weight):
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=home(), buffering=0)  # noqa: SIM115
            offset = self._file.seek(0, 2)
            tensor.data.tofile(self._file)
            self._places[entry] = offset, tensor.dtype, tensor.data.dtype
        except OSError:
            self._full = True  # the rest is computed each time

    def close(self) -> None:
        if self._file:
            self._file.close()


def _make(
    entry: DeviceWeight, source: WeightSource, merged: MergedWeightFile | None, device_merges: bool
) -> HostTensor:
    if merged and (kept := merged.get(entry)):
        return kept
    if entry.layout.dtype in QUANTS:
        tensor = evaluate(entry.weight, source)
    else:
        tensor = unmerged(entry.weight, source) if device_merges else evaluate(entry.weight, source).plain()
    tensor.data.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()  # takes the page faults on this thread
    if merged:
        merged.put(entry, tensor)
    return tensor


def _keyed(
    entry: DeviceWeight, leaves: dict[Weight, memoryview | bytes], merged: MergedWeightFile | None, device_merges: bool
) -> HostTensor:
    """The weight, with the names under which a device may keep it. Made-up weights are not worth keeping."""
    tensor = _make(entry, leaves.__getitem__, merged, device_merges)
    digests = tuple(leaf.digest for leaf in leaves)
    return replace(tensor, key=f"{entry.weight.key} {tensor.dtype}", digests=digests) if digests else tensor


def fetched(
    entries: Iterable[DeviceWeight],
    source: WeightSource,
    merged: MergedWeightFile | None = None,
    device_merges: bool = False,
) -> Generator[HostTensor, None, None]:
    """Yields the value of each weight in turn, and reads ahead. `source` is called only on the caller's thread."""
    queue: deque[tuple[int, Future[HostTensor]]] = deque()
    with ThreadPoolExecutor(1, "sdnet-prefetch") as pool:
        for entry in entries:
            leaves = {leaf: source(leaf) for leaf in entry.weight.leaves()}
            queue.append((entry.layout.nbytes, pool.submit(_keyed, entry, leaves, merged, device_merges)))
            while len(queue) > AHEAD_COUNT or (len(queue) > 1 and sum(size for size, _ in queue) > AHEAD_BYTES):
                yield queue.popleft()[1].result()
        while queue:
            yield queue.popleft()[1].result()


class Prefetcher(Generic[K]):
    """Fetches a step's streamed weights from the back end's weight store, each while the kernels before it run.

    A step's first run stores each weight from its file, and `keep` copies it into the store. If the back end has no
    store, this class does nothing.
    """

    def __init__(self, backend: Backend, segments: Sequence[Mapping[K, Stores]]) -> None:
        """`segments` has the kernels of each segment in order. One segment may be replayed while another is not."""
        kernels = {kernel: stores for segment in segments for kernel, stores in segment.items()}
        entries = {entry for stores in kernels.values() for entry, _ in stores}
        self._store = backend.weight_store(entry_bytes(entries)) if entries else None
        self._kernels = kernels if self._store else {}
        sizes = (aligned(entry.layout.nbytes) for entry in entries)
        self._places = dict(zip(entries, accumulate(sizes, initial=0), strict=False))
        self._kept: set[DeviceWeight] = set()
        self._asks: dict[K, list[Stores]] = {}
        # A segment's first kernel asks for the first weights, and each kernel that needs some asks for the next.
        for segment in segments:
            storing = [kernel for kernel, stores in segment.items() if stores]
            askers = list(segment)[:1] + storing
            for asking, needing in zip(askers, [*storing, None], strict=False):
                self._asks.setdefault(asking, []).append(segment[needing] if needing else ())

    def serves(self, kernel: K) -> bool:
        return kernel in self._kernels

    def keep(self, kernel: K) -> None:
        for entry, region in self._kernels.get(kernel, ()):
            if self._store and entry not in self._kept:
                self._store.keep(self._places[entry], region)
                self._kept.add(entry)

    def launches(self, kernel: K) -> list[Launch]:
        """The launches to put before the kernel's own."""
        asks = ([(self._places[entry], to) for entry, to in stores] for stores in self._asks.get(kernel, ()))
        return list(map(self._store.prefetch, asks)) if self._store else []

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store = None
        self._kernels = {}
        self._asks = {}
