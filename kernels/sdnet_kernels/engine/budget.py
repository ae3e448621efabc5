"""The memory budget of a device, and the claims through which the workers on one host share its memory."""

from __future__ import annotations

import getpass
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from sdnet_kernels.backend import Backend
from sdnet_kernels.host_memory import host_memory
from sdnet_proto.home import make_private_folder
from sdnet_proto.sizes import GIB, MIB
from sdnet_proto.storage import locked

# After a failed allocation, the budget is this share of what was needed. A first failure is often a near miss.
FIRST_LOWERING, LATER_LOWERING = 0.95, 0.8
LOWERED_SECONDS = 600  # After this long, whatever took the memory may have gone.


class HostLedger:
    """Records the memory that workers on this host have decided to take but have not touched yet.

    The system still reports that memory as free. Each claim is an empty file, which is named by its process, its owner
    in that process, and its size.
    """

    def __init__(self, folder: Path | None = None) -> None:
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        self._folder = folder or Path(tempfile.gettempdir(), f"sdnet-{user}-memory-v1")
        self._own: Path | None = None

    def _is_usable(self) -> bool:
        """Another user may have taken the name in the temporary folder. Each worker then goes by free memory alone."""
        try:
            return make_private_folder(self._folder)
        except OSError:
            return False

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """Keeps others from reading the claims until this worker has made its own."""
        with ExitStack() as stack:
            if self._is_usable():
                with suppress(OSError):
                    stack.enter_context(locked(self._folder / "lock"))
            yield

    def claimed_by_others(self) -> int:
        if not self._is_usable():
            return 0
        total = 0
        for path in self._folder.glob("*-*-*"):
            with suppress(ValueError, OSError):
                process, _, nbytes = map(int, path.name.split("-"))
                if not psutil.pid_exists(process):
                    path.unlink()
                elif path != self._own:
                    total += nbytes
        return total

    def claim(self, nbytes: int) -> None:
        if not self._is_usable():
            return
        with suppress(OSError):
            old = self._own
            self._own = self._folder / f"{os.getpid()}-{id(self)}-{nbytes}" if nbytes > 0 else None
            if self._own:
                self._own.touch()
            if old and old != self._own:
                old.unlink()


class MemoryBudget:
    def __init__(self, backend: Backend, max_memory: int | None) -> None:
        self._backend = backend
        self._max_memory = max_memory
        self._ledger = HostLedger() if backend.device.shares_host_memory else None
        self._lowered: tuple[int, float] | None = None
        self._claimed = 0
        if max_memory:
            backend.cap(max_memory)

    def total(self, held: int) -> int:
        """The most that the device may hold now, including the `held` bytes that it holds already."""
        device = self._backend.device
        bounds = [self._max_memory or device.memory_bytes]
        if self._ledger:
            available, size = host_memory()
            free = available - self._ledger.claimed_by_others() - self._claimed
            headroom = min(max(size // 10, 512 * MIB), 2 * GIB)
        else:
            reported = self._backend.free_bytes()
            free = device.memory_bytes - held if reported is None else reported
            headroom = min(max(device.memory_bytes // 16, 256 * MIB), GIB)
        # Someone who states a budget has chosen their own headroom.
        # On a crowded device a small module may still take a part of the headroom.
        reachable = held + free
        bounds.append(reachable if self._max_memory else max(reachable - headroom, reachable // 4))
        if self._lowered and time.monotonic() < self._lowered[1]:
            bounds.append(self._lowered[0])
        return max(0, min(bounds))

    def lower(self, failed_at: int) -> int:
        """Lowers the budget for a while, and returns it.

        An allocation failed when the total was `failed_at`, so the driver has less memory than it reports.
        """
        share = LATER_LOWERING if self._lowered and time.monotonic() < self._lowered[1] else FIRST_LOWERING
        self._lowered = int(failed_at * share), time.monotonic() + LOWERED_SECONDS
        return self._lowered[0]

    @contextmanager
    def deciding(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._ledger:
                stack.enter_context(self._ledger.deciding())
            yield

    def claim(self, untouched: int, allocated: int = 0) -> None:
        """Tells the host's other workers of `untouched` bytes, of which `allocated` already count as held."""
        self._claimed = allocated
        if self._ledger:
            self._ledger.claim(untouched)
