"""Brings weights from their files to the host's memory a little ahead of their use."""

from __future__ import annotations

import mmap
import tempfile
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

import numpy as np

from sdnet_kernels.engine.fitting import is_computed
from sdnet_kernels.engine.plan import Entry
from sdnet_proto.evaluate import HostTensor, WeightSource, evaluate
from sdnet_proto.home import home
from sdnet_proto.quants import QUANTS
from sdnet_proto.sizes import MIB
from sdnet_proto.weights import Weight

AHEAD_BYTES = 64 * MIB
AHEAD_COUNT = 8  # each mapping holds a file descriptor


class Spool:
    """Keeps streamed weights that took arithmetic in an unnamed file, so that a LoRA is not merged at every step."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[Entry, tuple[int, str, np.dtype]] = {}
        self._full = False

    def get(self, entry: Entry) -> HostTensor | None:
        if self._file is None or entry not in self._places:
            return None
        offset, name, carrier = self._places[entry]
        self._file.seek(offset)
        return HostTensor(np.fromfile(self._file, carrier, entry.weight.size).reshape(entry.weight.shape), name)

    def put(self, entry: Entry, tensor: HostTensor) -> None:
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


def _make(entry: Entry, leaves: dict[Weight, memoryview | bytes], spool: Spool | None) -> HostTensor:
    if spool and (spooled := spool.get(entry)):
        return spooled
    tensor = evaluate(entry.weight, leaves.__getitem__)
    tensor = tensor if entry.layout.dtype in QUANTS else tensor.plain()
    tensor.data.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()  # takes the page faults on this thread
    if spool:
        spool.put(entry, tensor)
    return tensor


def fetched(
    entries: Iterable[Entry], source: WeightSource, spool: Spool | None = None
) -> Generator[HostTensor, None, None]:
    """The value of each entry in turn. `source` is called on the caller's thread only."""
    queue: deque[tuple[int, Future[HostTensor]]] = deque()
    with ThreadPoolExecutor(1, "sdnet-prefetch") as pool:
        for entry in entries:
            leaves = {leaf: source(leaf) for leaf in entry.weight.leaves()}
            queue.append((entry.layout.nbytes, pool.submit(_make, entry, leaves, spool)))
            while len(queue) > AHEAD_COUNT or (len(queue) > 1 and sum(size for size, _ in queue) > AHEAD_BYTES):
                yield queue.popleft()[1].result()
        while queue:
            yield queue.popleft()[1].result()
