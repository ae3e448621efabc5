"""What real runs took, kept on disk, so that the planner's forecasts get better with use."""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from statistics import median_low
from typing import Any

from sdnet.planning.cost import GraphCost, MeasuredRun, OperationCounts
from sdnet.remote import WorkerClient
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

log = logging.getLogger("sdnet.cluster")

VERSION = 1
SAMPLES, GRAPHS_KEPT, DEVICES_KEPT = 3, 32, 128
SAVE_SECONDS = 60.0

# By device, then by graph: its stage, parameters and work as JSON. The values are its latest times in seconds.
Table = dict[str, dict[str, list[float]]]


def _device_key(worker: WorkerClient, dtype: str) -> str:
    device = worker.device
    limits = (worker.threads, len(worker.cores)) if device.is_cpu else ()
    parts = (worker.host, device.kind, device.index, device.name, device.driver, worker.version, worker.duty, dtype)
    return "/".join(map(str, (*parts, *limits)))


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
        self._table = self._read() or {}
        self._unsaved: Table = {}
        self._saved = time.monotonic()
        self._lock = threading.Lock()

    def _read(self) -> Table | None:
        try:
            stored: Any = json.loads(self._path.read_bytes())
            if stored["version"] > VERSION:
                return None
            for graphs in stored["devices"].values():
                for graph, samples in graphs.items():
                    _timing(graph, samples)
            return dict(stored["devices"])
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}

    def of(self, worker: WorkerClient, dtype: str) -> tuple[MeasuredRun, ...]:
        with self._lock:
            return tuple(_timing(*entry) for entry in self._table.get(_device_key(worker, dtype), {}).items())

    def note(self, worker: WorkerClient, dtype: str, cost: GraphCost, seconds: float) -> None:
        device, graph = _device_key(worker, dtype), str([cost.stage, max(cost.parameters, 1), *map(int, cost.work)])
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
                if (table := self._read()) is not None:
                    for device, graphs in unsaved.items():
                        for graph, samples in graphs.items():
                            _put(table, device, graph, samples)
                    write_atomically(self._path, json.dumps({"version": VERSION, "devices": table}).encode())
        except OSError as error:
            log.debug("cannot save %s: %s", self._path, error)
