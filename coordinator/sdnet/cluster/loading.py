"""Uploads and loads graphs on workers, ahead of their use where it can, and keeps them for the next picture."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from sdnet.cluster.kept import KeptConstants
from sdnet.context import Context
from sdnet.planning.parts import BlockRange, GraphSlice
from sdnet.remote import WorkerClient
from sdnet.runs import Blueprint, PhaseKind, graph_of
from sdnet_proto.errors import SdnetError
from sdnet_proto.graph import Graph
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.reports import LoadOptions, LoadReport

log = logging.getLogger("sdnet.cluster")


def _options_key(options: LoadOptions) -> tuple[object, ...]:
    return (options.dtype, tuple(options.conv_direct.items()), tuple(options.flash_attention.items()))


class PlacedGraph:
    """One graph on one worker. Whichever thread comes first uploads or loads it, and the others wait."""

    def __init__(
        self, worker: WorkerClient, graph: Graph, stage: PhaseKind, options: LoadOptions, model: str, piece: GraphSlice
    ) -> None:
        self.worker, self.graph, self.stage = worker, graph, stage
        self.name = "+".join(graph.modules)
        self.title = f"{self.name} ({piece})" if piece else self.name
        cached = self.title if isinstance(piece, BlockRange) else self.name  # a share of the tokens needs every weight
        self.remote = worker.graph(graph, options, f"{model} {cached}", f"{model} {self.title}" if piece else "")
        self.uploaded = False
        self.constants = KeptConstants()
        self.has_run = False
        self.latest_seconds = math.inf  # of a run
        self.report: LoadReport | None = None
        self._lock = threading.Lock()

    def upload(self, context: Context) -> None:
        """A local worker is sent only the graph and reads the weights in place, so that is not shown as an upload."""
        if not self.uploaded:
            with nullcontext() if self.worker.is_local else self._turn(context, "link", "upload"):
                if not self.uploaded:
                    self.remote.upload(context)
                    self.uploaded = True

    def load(self, context: Context) -> None:
        if not self.worker.is_local:  # or else loading sends the graph, unless that was done ahead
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


class PlacedGraphs:
    """A `GraphCache` for each worker. A graph that it drops is released there."""

    def __init__(self) -> None:
        self._graphs: dict[WorkerClient, GraphCache[tuple[object, ...], PlacedGraph]] = {}
        self._lock = threading.Lock()

    def get(
        self,
        worker: WorkerClient,
        blueprint: Blueprint,
        stage: PhaseKind,
        options: LoadOptions,
        model: str,
        piece: GraphSlice,
    ) -> PlacedGraph:
        key = (blueprint, stage, _options_key(options))
        with self._lock:
            if (kept := self._graphs.get(worker)) and (placed := kept.use(key)):
                return placed
        made = PlacedGraph(worker, graph_of(blueprint), stage, options, model, piece)  # slow, so outside the lock
        with self._lock:
            self._graphs = {owner: kept for owner, kept in self._graphs.items() if owner.alive}
            kept = self._graphs.setdefault(worker, GraphCache())
            placed = kept.get(key, made)
            dropped = kept.put(key, placed, placed.graph)
        for old in dropped.values():
            old.remote.release()
        return placed

    def has_loaded(self, worker: WorkerClient, graph: Graph) -> bool:
        """Whether the graph's weights have been on the device, at whatever size."""
        with self._lock:
            loaded = [placed.graph for placed in self._graphs.get(worker, GraphCache()).values() if placed.report]
        return any(graph.weights <= other.weights for other in loaded)


class Preloader:
    """Uploads at once. A graph is loaded only onto an idle worker, so it never evicts one that is computing.

    Errors are left for the call that needs the graph, which meets them again.
    """

    def __init__(self, graphs: Sequence[PlacedGraph], context: Context) -> None:
        self._context = context
        self._upcoming: dict[WorkerClient, list[PlacedGraph]] = {}
        self._started: set[PlacedGraph] = set()
        for graph in graphs:
            self._upcoming.setdefault(graph.worker, []).append(graph)
        for each in self._upcoming.values():
            if lacking := [graph for graph in each if not graph.uploaded]:
                self._in_background([graph.upload for graph in lacking])

    def running(self, graphs: Sequence[PlacedGraph]) -> None:
        """These are about to run: load them side by side, and load the next graph of every other worker."""
        stage, busy = graphs[0].stage, {graph.worker for graph in graphs}
        for worker, upcoming in self._upcoming.items():
            upcoming[:] = [graph for graph in upcoming if graph.stage > stage]
            if upcoming and worker not in busy:
                self._load(upcoming[0])
        for graph in graphs[1:]:
            self._load(graph)

    def _load(self, graph: PlacedGraph) -> None:
        if graph.report is None and graph not in self._started:
            self._started.add(graph)
            self._in_background([graph.load])

    def _in_background(self, calls: Sequence[Callable[[Context], None]]) -> None:
        def work() -> None:
            try:
                for call in calls:
                    call(self._context)
            except SdnetError as error:
                log.debug("loading ahead stopped: %s", error)

        threading.Thread(target=work, name="sdnet-preload", daemon=True).start()

    def stop(self) -> None:
        self._context.cancellation.cancel()
