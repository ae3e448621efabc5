"""The graphs and job inputs that a worker keeps for its coordinators, and how long it keeps them.

All of it is a cache with a bound: a coordinator sends again whatever has been forgotten.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache

from sdnet_proto.failures import LacksGraph, LacksJob, WorkerBusy
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.sizes import MIB
from sdnet_worker.supervisor import DefinedGraph

MAX_COORDINATORS = 64
MAX_JOBS = 16  # for each coordinator
MAX_JOB_BYTES = 128 * MIB

Tensors = dict[str, np.ndarray]


def _job_cost(inputs: Tensors) -> int:
    """The lower bound limits the number of jobs. The upper bound keeps the latest job, whatever its size."""
    size = sum(tensor.nbytes for tensor in inputs.values())
    return min(max(size, MAX_JOB_BYTES // MAX_JOBS), MAX_JOB_BYTES)


@dataclass(eq=False)
class Coordinator:
    """A connected coordinator, with the handles of its graphs and its jobs' inputs by handle and job number."""

    name: str
    gone: bool = False
    heartbeats: int = 0  # more than one while it moves to a new connection
    handles: set[bytes] = field(default_factory=set)
    jobs: LRUCache[tuple[bytes, int], Tensors] = field(default_factory=lambda: LRUCache(MAX_JOB_BYTES, _job_cost))
    turns: dict[bytes, int] = field(default_factory=dict)  # by handle, the latest that has run on a graph's state
    turn_ended: threading.Condition = field(default_factory=threading.Condition)


class GraphRegistry:
    """It records who holds what, and frees nothing. `changed` is set when the device has something to free."""

    def __init__(self, keep_warm_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.on_new_graph: Callable[[], None] = lambda: None  # called before the graph can take any memory
        self.changed = threading.Event()
        self.keep_warm_seconds = keep_warm_seconds
        self._clock = clock
        self._lock = threading.Lock()
        self._coordinators: dict[str, Coordinator] = {}
        self._graphs: GraphCache[bytes, DefinedGraph] = GraphCache()
        self._expiries: dict[bytes, float] = {}  # of graphs that no coordinator holds
        self._trim_at: float | None = None

    @property
    def coordinators(self) -> int:
        return len(self._coordinators)

    def arrive(self, name: str) -> Coordinator:
        with self._lock:
            if name not in self._coordinators and len(self._coordinators) >= MAX_COORDINATORS:
                raise WorkerBusy(f"busy, with {MAX_COORDINATORS} coordinators")
            coordinator = self._coordinators.setdefault(name, Coordinator(name))
            coordinator.heartbeats += 1
            return coordinator

    def coordinator(self, name: str) -> Coordinator | None:
        return self._coordinators.get(name)

    def leave(self, coordinator: Coordinator, said_goodbye: bool) -> bool:
        """Note that one of the coordinator's heartbeats has ended, and return whether the coordinator is now gone."""
        with self._lock:
            coordinator.heartbeats -= 1
            if coordinator.gone or (coordinator.heartbeats and not said_goodbye):
                return False
            coordinator.gone = True
            del self._coordinators[coordinator.name]
            coordinator.jobs.clear()
            for handle in list(coordinator.handles):
                self._let_go(coordinator, handle, self.keep_warm_seconds if said_goodbye else 0)
                if not said_goodbye:
                    self._trim_at = self._clock()
        self.changed.set()
        return True

    def release(self, coordinator: Coordinator, handle: bytes) -> None:
        """The graph's working memory goes now. Its weights stay a while, since another size of it often follows."""
        with self._lock:
            if handle in coordinator.handles:
                self._let_go(coordinator, handle, 0)
        self.changed.set()

    def _let_go(self, coordinator: Coordinator, handle: bytes, seconds: float) -> None:
        self._drop(coordinator, handle)
        if not any(handle in other.handles for other in self._coordinators.values()):
            self._expiries[handle] = self._clock() + seconds
            if self._trim_at is None or self._trim_at > self._clock():
                self._trim_at = self._clock() + self.keep_warm_seconds

    @staticmethod
    def _drop(coordinator: Coordinator, handle: bytes) -> None:
        coordinator.handles.discard(handle)
        coordinator.turns.pop(handle, None)
        for key in [key for key in coordinator.jobs if key[0] == handle]:
            del coordinator.jobs[key]

    def known(self, handle: bytes) -> DefinedGraph | None:
        return self._graphs.get(handle)

    def parts(self, loaded: Container[bytes]) -> list[str]:
        """Describe the loaded parts of modules. Of graphs with the same label, only the one used last is listed."""
        with self._lock:
            latest = {each.label: each.part for each in self._graphs.values() if each.handle in loaded}
        return list(filter(None, latest.values()))

    def add(self, coordinator: Coordinator, defined: DefinedGraph) -> DefinedGraph:
        if not self.known(defined.handle):
            self.on_new_graph()
        with self._lock:
            defined = self._graphs.get(defined.handle, defined)
            dropped = self._graphs.put(defined.handle, defined, defined.graph)
            self._hold(coordinator, defined.handle)
            for oldest in dropped:
                self._expiries.pop(oldest, None)
                for other in self._coordinators.values():
                    self._drop(other, oldest)
                self._trim_at = self._trim_at or self._clock() + self.keep_warm_seconds
                self.changed.set()
            return defined

    def use(self, coordinator: Coordinator, handle: bytes) -> DefinedGraph:
        with self._lock:
            defined = self._graphs.use(handle)
            if defined is None or defined.files is None:
                raise LacksGraph("the graph is not defined")
            self._hold(coordinator, handle)
            return defined

    def _hold(self, coordinator: Coordinator, handle: bytes) -> None:
        coordinator.handles.add(handle)
        self._expiries.pop(handle, None)
        if coordinator.gone:  # a call that outlived its coordinator
            self._let_go(coordinator, handle, 0)

    def keep_job(self, coordinator: Coordinator, handle: bytes, job: int, inputs: Tensors) -> None:
        with self._lock:
            coordinator.jobs[handle, job] = inputs

    def job(self, coordinator: Coordinator, handle: bytes, job: int) -> Tensors:
        with self._lock:
            if (handle, job) not in coordinator.jobs:
                raise LacksJob("the job's inputs are not here")
            return coordinator.jobs[handle, job]

    def expire(self) -> bool:
        """Forget the graphs whose time is up. Returns whether idle weights should be freed too."""
        with self._lock:
            now = self._clock()
            for handle in [handle for handle, expiry in self._expiries.items() if expiry <= now]:
                del self._expiries[handle]
                self._graphs.discard(handle)
            trim = self._trim_at is not None and self._trim_at <= now
            if trim:
                self._trim_at = max(self._expiries.values(), default=None)
            return trim
