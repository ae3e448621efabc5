"""The report of which workers a request used, and what they did to make it fit."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

from sdnet.cluster.loading import PlacedGraph
from sdnet.cluster.session import Session
from sdnet.context import Traffic
from sdnet.planning.place import by_public_name
from sdnet.planning.splits import PICTURES, TILES, ModuleSplit, WorkerNames, splits_report
from sdnet.remote import WorkerClient

_MEMORY_FIGURES = ("peak_bytes", "predicted_peak_bytes", "largest_buffer_bytes", "budget_bytes")


class ClusterReport:
    """It collects the sessions of one request, from any thread."""

    def __init__(self) -> None:
        self._planned: dict[str, WorkerNames] = {}
        self._ran: dict[str, dict[Hashable, WorkerNames]] = {}  # by module and then by replica, where it ran last
        self._tiled: set[str] = set()
        self._graphs: dict[PlacedGraph, None] = {}
        self._tilings: dict[tuple[WorkerClient, str], None] = {}
        self._failovers: list[dict[str, Any]] = []
        self._lock = threading.Lock()

    def add(self, session: Session, replica: Hashable, *, by_tiles: bool = False) -> None:
        """`replica` is equal for sessions that followed one another on the same workers or on their replacements."""
        with self._lock:
            self._planned |= session.placement
            for module, workers in session.ran.items():
                self._ran.setdefault(module, {})[replica] = workers
            if by_tiles:
                self._tiled.update(session.ran)
            self._graphs |= session.used
            self._tilings |= session.tilings

    def add_failover(self, move: dict[str, Any], repeated: bool) -> None:
        """Pictures in flight all meet the same loss, which is listed once unless one picture met it twice."""
        with self._lock:
            if repeated or move not in self._failovers[-1:]:
                self._failovers.append(move)

    def statistics(self, traffic: Traffic) -> dict[str, Any]:
        """The keys of `generate --json` that docs/cluster.md describes."""
        with self._lock:
            placement = {module: self._workers_of(module) for module in self._planned}
            workers = dict.fromkeys(graph.worker for graph in self._graphs)
            return {
                "plan": by_public_name(placement),
                "splits": splits_report(placement),
                "bytes_sent": traffic.sent,
                "bytes_received": traffic.received,
                "weight_bytes_sent": traffic.weights_sent,
                "failovers": list(self._failovers),
                "workers": {worker.name: self._describe(worker) for worker in workers},
            }

    def _workers_of(self, module: str) -> WorkerNames:
        ran = list(dict.fromkeys(self._ran.get(module, {}).values()))
        if len(ran) <= 1:
            return ran[0] if ran else self._planned[module]
        names = dict.fromkeys(name for workers in ran for name in workers)
        return ModuleSplit(names, TILES if module in self._tiled else PICTURES)

    def _describe(self, worker: WorkerClient) -> dict[str, Any]:
        reports = [(graph.name, graph.report) for graph in self._graphs if graph.worker is worker and graph.report]
        measures = [f"{name}: {measure}" for name, report in reports for measure in report.measures]
        measures += [measure for owner, measure in self._tilings if owner is worker]
        memory = {figure: getattr(worker.memory, figure, 0) for figure in _MEMORY_FIGURES}  # as of its latest reply
        return {
            "kind": worker.device.kind,
            "device": worker.device.name,
            "types": {name: report.dtype for name, report in reports},
            **memory,
            "measures": list(dict.fromkeys(measures)),
            "lost": not worker.alive,
        }
