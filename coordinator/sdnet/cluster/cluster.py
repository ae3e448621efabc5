"""The workers within reach, and the graphs that are warm on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from sdnet.cluster.events import Events
from sdnet.cluster.place import Place
from sdnet.cluster.planner import Plan
from sdnet.cluster.session import Session
from sdnet.cluster.trace import Trace
from sdnet.cluster.workload import Workload
from sdnet_proto.reports import LoadOptions


class Cluster:
    """Thread-safe: several sessions may run at once. `threads` and the memory limits apply to local workers."""

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
    ) -> None:
        pass

    def plan(self, workload: Workload, place: Place | str | None = None, options: LoadOptions | None = None) -> Plan:
        """The placement with its predicted time and memory. Measures the workers that it needs to."""
        raise NotImplementedError

    def begin(
        self,
        workload: Workload,
        place: Place | str | None = None,
        options: LoadOptions | None = None,
        events: Events | None = None,
        *,
        failover: bool = True,
        trace: Trace | None = None,
    ) -> Session:
        """Plan, and start loading in the background. `failover=False` forbids moving a module that `place` pins."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
