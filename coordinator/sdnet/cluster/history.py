"""What earlier pictures have settled about splits, so that shares stay put and pictures in flight agree on them."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable, Iterable, Mapping
from weakref import WeakKeyDictionary

from cachetools import FIFOCache

from sdnet.planning import Placement
from sdnet.planning.splits import BY_BLOCKS, TOKENS, ModuleSplit, WorkerNames, method_of
from sdnet.remote import WorkerClient
from sdnet.runs import Workload

ENTRIES_KEPT = 256
NO_TOKENS_SECONDS = 600.0  # by then a link may be better


class History:
    def __init__(self) -> None:
        self._splits: FIFOCache[tuple[str, str, str, frozenset[str]], ModuleSplit] = FIFOCache(ENTRIES_KEPT)
        self._successors: FIFOCache[Hashable, WorkerNames] = FIFOCache(ENTRIES_KEPT)
        self._no_tokens: WeakKeyDictionary[WorkerClient, float] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def keep(self, workload: Workload, placement: Placement) -> None:
        with self._lock:
            for module, names in placement.items():
                if isinstance(names, ModuleSplit) and names.method in (*BY_BLOCKS, TOKENS):
                    self._splits[workload.label, module, names.method, frozenset(names)] = names

    def kept(self, workload: Workload) -> dict[str, list[ModuleSplit]]:
        with self._lock:
            own = [(module, split) for (label, module, *_), split in self._splits.items() if label == workload.label]
        return {module: [split for other, split in own if other == module] for module, _ in own}

    def note_move(
        self, workload: Workload, old: Placement, workers: Mapping[str, WorkerClient], new: Placement
    ) -> None:
        with self._lock:
            for module, names in old.items():
                if method_of(names) in BY_BLOCKS and new[module] != names:
                    self._successors[_move_key(workload, module, names, workers)] = new[module]

    def successor(
        self, workload: Workload, module: str, names: WorkerNames, workers: Mapping[str, WorkerClient]
    ) -> WorkerNames:
        """Where another picture went when these same workers failed it. Empty if none has."""
        with self._lock:
            return self._successors.get(_move_key(workload, module, names, workers), ())

    def stop_tokens(self, workers: Iterable[WorkerClient]) -> None:
        with self._lock:
            self._no_tokens.update(dict.fromkeys(workers, time.monotonic() + NO_TOKENS_SECONDS))

    def takes_tokens(self, worker: WorkerClient) -> bool:
        with self._lock:
            return self._no_tokens.get(worker, 0.0) <= time.monotonic()


def _move_key(workload: Workload, module: str, names: WorkerNames, workers: Mapping[str, WorkerClient]) -> Hashable:
    return workload.label, module, names, tuple((workers[name].instance, workers[name].alive) for name in names)
