"""What a worker keeps for its coordinators, and for how long.

All of it is a cache with a bound: a coordinator sends again whatever has been forgotten.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np

from sdnet_proto.failures import LacksGraph, LacksJob, WorkerBusy
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.sizes import MIB
from sdnet_worker.supervisor import Program

MAX_COORDINATORS = 64
MAX_JOBS, MAX_JOB_BYTES = 16, 128 * MIB  # for each coordinator; its latest job is kept whatever its size

Tensors = dict[str, np.ndarray]


@dataclass(eq=False)
class Coordinator:
    name: str
    gone: bool = False
    heartbeats: int = 0  # more than one while it moves to a new connection
    handles: set[bytes] = field(default_factory=set)
    jobs: OrderedDict[tuple[bytes, int], Tensors] = field(default_factory=OrderedDict)


class Residency:
    """It records who holds what, and frees nothing. `changed` is set when the device has something to free."""

    def __init__(self, keep_warm_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.changed = threading.Event()
        self._keep_warm, self._clock = keep_warm_seconds, clock
        self._lock = threading.Lock()
        self._coordinators: dict[str, Coordinator] = {}
        self._programs: GraphCache[bytes, Program] = GraphCache()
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
        """One of its heartbeats has ended. Says whether the coordinator is gone with it."""
        with self._lock:
            coordinator.heartbeats -= 1
            if coordinator.gone or (coordinator.heartbeats and not said_goodbye):
                return False
            coordinator.gone = True
            del self._coordinators[coordinator.name]
            coordinator.jobs.clear()
            for handle in list(coordinator.handles):
                self._let_go(coordinator, handle, self._keep_warm if said_goodbye else 0)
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
                self._trim_at = self._clock() + self._keep_warm

    @staticmethod
    def _drop(coordinator: Coordinator, handle: bytes) -> None:
        coordinator.handles.discard(handle)
        for key in [key for key in coordinator.jobs if key[0] == handle]:
            del coordinator.jobs[key]

    def known(self, handle: bytes) -> Program | None:
        return self._programs.get(handle)

    def parts(self, loaded: Container[bytes]) -> list[str]:
        """In words. Of graphs with the same label, the one that was used last speaks for all."""
        with self._lock:
            latest = {each.label: each.part for each in self._programs.values() if each.handle in loaded}
        return list(filter(None, latest.values()))

    def add(self, coordinator: Coordinator, program: Program) -> Program:
        with self._lock:
            program = self._programs.get(program.handle, program)
            dropped = self._programs.put(program.handle, program, program.graph)
            self._hold(coordinator, program.handle)
            for oldest in dropped:
                self._expiries.pop(oldest, None)
                for other in self._coordinators.values():
                    self._drop(other, oldest)
                self._trim_at = self._trim_at or self._clock() + self._keep_warm
                self.changed.set()
            return program

    def use(self, coordinator: Coordinator, handle: bytes) -> Program:
        with self._lock:
            program = self._programs.use(handle)
            if program is None or program.files is None:
                raise LacksGraph("the graph is not defined")
            self._hold(coordinator, handle)
            return program

    def _hold(self, coordinator: Coordinator, handle: bytes) -> None:
        coordinator.handles.add(handle)
        self._expiries.pop(handle, None)
        if coordinator.gone:  # a call that outlived its coordinator
            self._let_go(coordinator, handle, 0)

    def keep_job(self, coordinator: Coordinator, handle: bytes, job: int, inputs: Tensors) -> None:
        with self._lock:
            jobs = coordinator.jobs
            jobs[handle, job] = inputs
            jobs.move_to_end((handle, job))
            while len(jobs) > MAX_JOBS or (len(jobs) > 1 and _bytes_of(coordinator) > MAX_JOB_BYTES):
                jobs.popitem(last=False)

    def job(self, coordinator: Coordinator, handle: bytes, job: int) -> Tensors:
        with self._lock:
            if (handle, job) not in coordinator.jobs:
                raise LacksJob("the job's inputs are not here")
            coordinator.jobs.move_to_end((handle, job))
            return coordinator.jobs[handle, job]

    def expire(self) -> bool:
        """Forget the graphs whose time is up. Returns whether idle weights should be freed too."""
        with self._lock:
            now = self._clock()
            for handle in [handle for handle, expiry in self._expiries.items() if expiry <= now]:
                del self._expiries[handle]
                self._programs.discard(handle)
            trim = self._trim_at is not None and self._trim_at <= now
            if trim:
                self._trim_at = max(self._expiries.values(), default=None)
            return trim


def _bytes_of(coordinator: Coordinator) -> int:
    return sum(tensor.nbytes for inputs in coordinator.jobs.values() for tensor in inputs.values())
