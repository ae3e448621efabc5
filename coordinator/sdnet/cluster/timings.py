"""What real runs took, kept on disk, so that the planner's forecasts get better with use."""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from statistics import median_low
from typing import Any

from sdnet.planning.cost import GraphCost, MeasuredRun, OperationCounts, cost_of
from sdnet.remote import WorkerClient
from sdnet_proto.graph import Graph
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

log = logging.getLogger("sdnet.cluster")

VERSION = 1
SAMPLES, GRAPHS_KEPT, DEVICES_KEPT = 3, 32, 128
SAVE_SECONDS = 60.0
OUTLINES_KEPT = 256
SAME_SHARE, SAME_SECONDS = 0.1, 0.0005  # a time that is this near to the stored one is not recorded

# By device, then by graph: its stage, parameters and work as JSON. The values are its latest times in seconds.
Table = dict[str, dict[str, list[float]]]


def _device_key(worker: WorkerClient, dtype: str) -> str:
    device = worker.device
    limits = (worker.threads, len(worker.cores)) if device.is_cpu else ()
    parts = (worker.host, device.kind, device.index, device.name, device.driver, worker.version, worker.duty, dtype)
    return "/".join(map(str, (*parts, *limits)))


def _graph_key(cost: GraphCost) -> str:
    return str([cost.stage, max(cost.parameters, 1), *map(int, cost.work)])


def _is_current(graph: str) -> bool:
    """Earlier releases counted work in fewer kinds, so their times say nothing of how far today's forecasts are off."""
    return graph.count(",") == len(OperationCounts._fields) + 1


def _newest(outlines: dict[str, str]) -> dict[str, str]:
    return dict(list(outlines.items())[-OUTLINES_KEPT:])


def _put(table: Table, device: str, graph: str, samples: list[float]) -> None:
    """The entries that were written longest ago make room."""
    graphs = table[device] = table.pop(device, {})
    graphs.pop(graph, None)
    graphs[graph] = samples
    if len(graphs) > GRAPHS_KEPT:
        del graphs[next(iter(graphs))]
    if len(table) > DEVICES_KEPT:
        del table[next(iter(table))]


def _timing(graph: str, samples: list[float]) -> MeasuredRun:
    stage, parameters, *work = json.loads(graph)
    if not all(0 <= number < math.inf for number in (stage, *work)) or not 0 < min(parameters, *samples) < math.inf:
        raise ValueError(graph)
    return MeasuredRun(stage, parameters, OperationCounts(*work), median_low(samples))


class Timings:
    """A file that is damaged is replaced, and one from a newer sdnet is left alone. Neither stops a picture."""

    def __init__(self) -> None:
        self._path = home() / "timings.json"
        # A graph's outline is its stage, nodes, FLOPs and bytes of weights. It leads to the graph's key in the table.
        self._table, self._outlines = self._read() or ({}, {})
        self._unsaved: Table = {}
        self._saved = time.monotonic()
        self._lock = threading.Lock()

    def _read(self) -> tuple[Table, dict[str, str]] | None:
        try:
            stored: Any = json.loads(self._path.read_bytes())
            if stored["version"] > VERSION:
                return None
            for graphs in stored["devices"].values():
                for graph, samples in graphs.items():
                    _timing(graph, samples)
            return dict(stored["devices"]), {key: str(graph) for key, graph in stored.get("outlines", {}).items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}, {}

    def of(self, worker: WorkerClient, dtype: str) -> tuple[MeasuredRun, ...]:
        with self._lock:
            graphs = self._table.get(_device_key(worker, dtype), {})
            return tuple(_timing(graph, samples) for graph, samples in graphs.items() if _is_current(graph))

    def note_run(self, worker: WorkerClient, dtype: str, graph: Graph, stage: int, seconds: float) -> None:
        """Counting a graph's work would slow a quick command, so a known graph is recognised by its outline."""
        outline = str([int(stage), len(graph.nodes), graph.flops, graph.stored_bytes])
        device = _device_key(worker, dtype)
        with self._lock:
            key = self._outlines.get(outline, "")
            known = self._table.get(device, {}).get(key)
        if not known or not _is_current(key):
            cost = cost_of(graph, stage)
            with self._lock:
                self._outlines = _newest(self._outlines | {outline: _graph_key(cost)})
            self.note(worker, dtype, cost, seconds)
        elif not math.isclose(seconds, median_low(known), rel_tol=SAME_SHARE, abs_tol=SAME_SECONDS):
            self._add(device, key, seconds)

    def note(self, worker: WorkerClient, dtype: str, cost: GraphCost, seconds: float) -> None:
        self._add(_device_key(worker, dtype), _graph_key(cost), seconds)

    def _add(self, device: str, graph: str, seconds: float) -> None:
        with self._lock:
            samples = [*self._table.get(device, {}).get(graph, ()), max(round(seconds, 6), 1e-6)][-SAMPLES:]
            _put(self._table, device, graph, samples)
            _put(self._unsaved, device, graph, samples)
        if time.monotonic() - self._saved > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        with self._lock:
            unsaved, self._unsaved, self._saved = self._unsaved, {}, time.monotonic()
        if not unsaved:
            return
        try:
            with locked(self._path.with_suffix(".lock")):
                if (stored := self._read()) is None:
                    return
                table, outlines = stored
                for device, graphs in unsaved.items():
                    for graph, samples in graphs.items():
                        _put(table, device, graph, samples)
                content = {"version": VERSION, "devices": table, "outlines": _newest(outlines | self._outlines)}
                write_atomically(self._path, json.dumps(content).encode())
        except OSError as error:
            log.debug("cannot save %s: %s", self._path, error)
