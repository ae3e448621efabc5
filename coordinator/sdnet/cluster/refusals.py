"""Which workers have refused what, so that the next picture does not ask them again."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable, Sequence

from sdnet.remote import CacheFull, WorkerClient
from sdnet.runs import Workload
from sdnet_proto.errors import SdnetError

KEPT_SECONDS = 600.0  # by then its owner may have freed some room. A restarted worker is asked again at once


class Refusals:
    def __init__(self) -> None:
        self._expiries: dict[tuple[WorkerClient, Hashable], float] = {}
        self._lock = threading.Lock()

    def note(self, worker: WorkerClient, workload: Workload, error: SdnetError) -> None:
        """A full cache refuses the model at every size, and a device only this work."""
        now = time.monotonic()
        with self._lock:
            standing = {key: expiry for key, expiry in self._expiries.items() if expiry > now and key[0].alive}
            scope = workload.label if isinstance(error, CacheFull) else workload
            self._expiries = standing | {(worker, scope): now + KEPT_SECONDS}

    def of(self, workload: Workload) -> frozenset[WorkerClient]:
        now = time.monotonic()
        return frozenset(
            worker
            for (worker, scope), expiry in self._expiries.items()
            if expiry > now and scope in (workload.label, workload)
        )

    def willing(self, workers: Sequence[WorkerClient], workload: Workload) -> list[WorkerClient]:
        """All of them if all have refused, so that the picture fails with a worker's own reason."""
        refused = self.of(workload)
        return [worker for worker in workers if worker not in refused] or list(workers)
