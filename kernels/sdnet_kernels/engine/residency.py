"""Keeps track of the graphs and weights on the device, and evicts some when room is needed.

`peak_of` forecasts memory by running the same code on a device whose buffers are only counted.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence

from sdnet_kernels.backend import Backend, BufferRegion
from sdnet_kernels.engine.budget import MemoryBudget
from sdnet_kernels.engine.executable import Executable
from sdnet_kernels.engine.memory import Allocator, WeightBuffer, WeightBuffers
from sdnet_kernels.engine.pacing import Pacer
from sdnet_kernels.engine.plan import DeviceWeight, ExecutionPlan, entry_bytes
from sdnet_kernels.observer import Observer
from sdnet_proto.evaluate import WeightSource
from sdnet_proto.sizes import GIB, format_size
from sdnet_proto.weights import Weight

# Memory must level off long before a large host is full.
MIN_GRAPHS, MAX_GRAPHS = 6, 24
MAX_IDLE_WORKING_BYTES = 2 * GIB
# One picture with IP-Adapters and a face repair runs about this many graphs in turn. If they did not all stay, each
# would push out the one that is needed next, so their working memory may take a larger share of the budget.
PICTURE_GRAPHS, PICTURE_SHARE = 12, 0.25
MAX_IDLE_WEIGHT_BYTES = 8 * GIB
MAX_IDLE_WEIGHTS = 4096  # Small weights would take thousands of LoRAs to fill the bytes, and each keeps its formula.


class DeviceResidency:
    def __init__(self, allocator: Allocator, weight_buffers: WeightBuffers, pacer: Pacer, budget: MemoryBudget) -> None:
        self._allocator = allocator
        self._weight_buffers = weight_buffers
        self._pacer = pacer
        self._budget = budget
        self._loaded: OrderedDict[Hashable, Executable] = OrderedDict()  # least recently used first

    def room(self) -> int:
        """What one graph may take if all else is evicted.

        It is negative if the back end's overhead alone is too much.
        """
        overhead = self._allocator.backend.overhead_bytes
        return self._budget.total(self._allocator.held + overhead) - overhead

    def hidden_bytes(self) -> int:
        return max((executable.plan.hidden_bytes for executable in self._loaded.values()), default=0)

    def get(self, key: Hashable) -> Executable | None:
        if executable := self._loaded.get(key):
            self._loaded.move_to_end(key)
        return executable

    def _idle_buffers(self, keep: Collection[WeightBuffer] = ()) -> list[WeightBuffer]:
        used = {buffer for executable in self._loaded.values() for buffer in executable.weight_buffers}.union(keep)
        return [buffer for buffer in self._weight_buffers.all if buffer not in used]

    def make_room(
        self, nbytes: int, hidden: int = 0, keep: Collection[WeightBuffer] = (), room: int | None = None
    ) -> bool:
        """Evicts until `nbytes` more fit, and says whether they can.

        The weights of no graph go first, then the working memory of idle graphs, and then their weights.
        """
        room = self.room() if room is None else room
        if nbytes + hidden > room:
            return False
        before = self._allocator.held

        def short() -> bool:
            return self._allocator.held + nbytes + max(hidden, self.hidden_bytes()) > room

        def evict_buffers() -> None:
            for buffer in self._idle_buffers(keep) if short() else ():
                if short():
                    self._weight_buffers.evict(buffer)

        evict_buffers()
        while self._loaded and short():
            self.drop(next(iter(self._loaded)))
        evict_buffers()
        if freed := before - self._allocator.held:
            self._pacer.observer.decision(f"evicted {format_size(freed)} of idle modules to stay within the budget")
        return True

    def admit(self, key: Hashable, plan: ExecutionPlan, source: WeightSource) -> Executable | None:
        """Loads the plan onto the device. The result is None if the budget has shrunk below its need."""
        with self._budget.deciding():
            room = self.room()
            if plan.nbytes > room:
                return None
            found, missing = self._weight_buffers.reusable(plan.resident, slack=room - plan.nbytes)
            new_weights = entry_bytes(missing)
            self._budget.claim(new_weights + plan.working_bytes + self._untouched(), self._untouched())
        chunks: list[BufferRegion] = []

        def progress(done: int) -> None:
            # What is stored already shows in the system's own count.
            self._budget.claim(new_weights - done + plan.working_bytes + self._untouched(), self._untouched())
            self._pacer.observer.progress("load", done, new_weights)

        try:
            self._limit_idle(found, room)
            self.make_room(new_weights + plan.arena.nbytes, plan.hidden_bytes, found, room)
            self._allocator.expect(new_weights + plan.arena.nbytes + max(plan.hidden_bytes, self.hidden_bytes()))
            found += self._weight_buffers.load(missing, source, progress)
            for size in plan.arena.chunks:
                chunks.append(self._allocator.allocate(size))
            self._loaded[key] = Executable(plan, chunks, found, self._pacer)
        except BaseException:
            for chunk in chunks:
                self._allocator.release(chunk)
            raise
        finally:
            self.update_claim()
        return self._loaded[key]

    def _limit_idle(self, keep: Collection[WeightBuffer], room: int) -> None:
        def working() -> int:
            return sum(executable.plan.arena.nbytes for executable in self._loaded.values())

        def weights() -> int:
            return sum(buffer.whole.nbytes for buffer in self._weight_buffers.all if buffer not in keep)

        def most_working() -> float:
            return max(MAX_IDLE_WORKING_BYTES, PICTURE_SHARE * room if len(self._loaded) < PICTURE_GRAPHS else 0)

        while len(self._loaded) >= MAX_GRAPHS or (
            len(self._loaded) >= MIN_GRAPHS and (working() > most_working() or weights() > room // 2)
        ):
            self.drop(next(iter(self._loaded)))
        idle = self._idle_buffers(keep)
        while sum(buffer.whole.nbytes for buffer in idle) > min(MAX_IDLE_WEIGHT_BYTES, room // 2):
            self._weight_buffers.evict(idle.pop(0))
        while sum(len(buffer.regions) for buffer in idle) > MAX_IDLE_WEIGHTS:
            self._weight_buffers.evict(idle.pop(0))

    def _untouched(self) -> int:
        """The working memory of the graphs that have not run yet, which the system still reports as free."""
        return sum(executable.plan.arena.nbytes for executable in self._loaded.values() if not executable.has_run)

    def update_claim(self) -> None:
        self._budget.claim(self._untouched(), self._untouched())

    def drop(self, key: Hashable) -> None:
        """Frees a graph's working memory. Its weights stay for the next graph that needs them."""
        if executable := self._loaded.pop(key, None):
            executable.close()
            for chunk in executable.chunks:
                self._allocator.release(chunk)
            self._weight_buffers.touch(executable.weight_buffers)
            self.update_claim()

    def drop_all(self) -> None:
        for key in list(self._loaded):
            self.drop(key)

    def trim(self) -> None:
        for buffer in self._idle_buffers():
            self._weight_buffers.evict(buffer)


class _CountingAllocator(Allocator):
    def allocate(self, nbytes: int) -> BufferRegion:
        self.held += nbytes
        return BufferRegion(None, 0, nbytes)

    def release(self, region: BufferRegion) -> None:
        self.held -= region.nbytes


class _EmptyWeightBuffers(WeightBuffers):
    def load(self, entries: Sequence[DeviceWeight], source: object, progress: object) -> list[WeightBuffer]:
        weight_buffers = []
        for group in self._packed(entries):
            whole = self._allocator.allocate(entry_bytes(group))
            weight_buffers.append(WeightBuffer(whole, dict.fromkeys(group, whole)))
        self.all += weight_buffers
        return weight_buffers


class _FixedBudget(MemoryBudget):
    """A budget that never changes, and claims nothing from the host's other workers."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._ledger = None

    def total(self, held: int) -> int:
        return self._nbytes


def _no_weights(weight: Weight) -> memoryview:
    raise AssertionError("a forecast reads no weight")


def peak_of(plans: Iterable[ExecutionPlan], backend: Backend, limit: int, room: int) -> int:
    """The peak memory if the plans were loaded in this order, sharing weights and evicting each other."""
    allocator = _CountingAllocator(backend, limit)
    pacer = Pacer(backend, Observer(), None)
    residency = DeviceResidency(
        allocator, _EmptyWeightBuffers(allocator, pacer), pacer, _FixedBudget(room + backend.overhead_bytes)
    )
    for plan in plans:
        residency.admit(plan, plan, _no_weights)
    residency.drop_all()
    return allocator.predicted_peak
