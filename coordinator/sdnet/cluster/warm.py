"""The graphs that workers have been given, kept from one picture to the next."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sdnet.context import Context
from sdnet.planning.cuts import Layers, Piece
from sdnet.remote import WorkerClient
from sdnet.runs import Blueprint, Stage, graph_of
from sdnet_proto.graph import Graph
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.reports import LoadOptions, LoadReport


def _options_key(options: LoadOptions) -> tuple[object, ...]:
    return (options.dtype, tuple(options.conv_direct.items()), tuple(options.flash_attention.items()))


class WarmGraph:
    """One graph on one worker. Whichever thread comes first uploads or loads it, and the others wait."""

    def __init__(
        self, worker: WorkerClient, graph: Graph, stage: Stage, options: LoadOptions, model: str, piece: Piece
    ) -> None:
        self.worker, self.graph, self.stage = worker, graph, stage
        self.name = "+".join(graph.modules)
        self.title = f"{self.name} ({piece})" if piece else self.name
        cached = self.title if isinstance(piece, Layers) else self.name  # a share of the tokens needs every weight
        self.remote = worker.graph(graph, options, f"{model} {cached}", f"{model} {self.title}" if piece else "")
        self.uploaded = worker.is_local
        self.has_run = False
        self.latest_seconds = math.inf  # of a run
        self.report: LoadReport | None = None
        self._lock = threading.Lock()

    def upload(self, context: Context) -> None:
        if not self.uploaded:
            with self._turn(context, "link", "upload"):
                if not self.uploaded:
                    self.remote.upload(context)
                    self.uploaded = True

    def load(self, context: Context) -> None:
        self.upload(context)
        if self.report is None:
            with self._turn(context, "device", "load"):
                if self.report is None:
                    self.report = self.remote.load(context)

    @contextmanager
    def _turn(self, context: Context, track: str, action: str) -> Iterator[None]:
        waited = self._lock.locked()
        with context.stage(action, self.worker.name, self.title), context.cancellation.holding(self._lock):
            start = time.perf_counter()
            yield
        if context.trace and not waited:
            context.trace.add(self.worker.name, track, f"{action} {self.title}", start, time.perf_counter())


class WarmGraphs:
    """A `GraphCache` for each worker. A graph that it drops is released there."""

    def __init__(self) -> None:
        self._graphs: dict[WorkerClient, GraphCache[tuple[object, ...], WarmGraph]] = {}
        self._lock = threading.Lock()

    def get(
        self, worker: WorkerClient, blueprint: Blueprint, stage: Stage, options: LoadOptions, model: str, piece: Piece
    ) -> WarmGraph:
        key = (blueprint, stage, _options_key(options))
        with self._lock:
            if (kept := self._graphs.get(worker)) and (warm := kept.use(key)):
                return warm
        made = WarmGraph(worker, graph_of(blueprint), stage, options, model, piece)  # slow, so outside the lock
        with self._lock:
            self._graphs = {owner: kept for owner, kept in self._graphs.items() if owner.alive}
            kept = self._graphs.setdefault(worker, GraphCache())
            warm = kept.get(key, made)
            dropped = kept.put(key, warm, warm.graph)
        for old in dropped.values():
            old.remote.release()
        return warm

    def has_loaded(self, worker: WorkerClient, graph: Graph) -> bool:
        """Whether the graph's weights have been on the device, at whatever size."""
        with self._lock:
            loaded = [warm.graph for warm in self._graphs.get(worker, GraphCache()).values() if warm.report]
        return any(graph.weights <= other.weights for other in loaded)
