"""The graphs that workers have been given, kept from one picture to the next."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sdnet.cluster.events import Events
from sdnet.cluster.graphs import Autoencoder, Recipe, Text, graph_of
from sdnet.cluster.trace import Trace
from sdnet.remote import CancelToken, Traffic, WorkerClient
from sdnet_proto.errors import Cancelled
from sdnet_proto.reports import LoadOptions, LoadReport

GRAPHS_PER_WORKER = 24


@dataclass(frozen=True)
class Caller:
    """On whose behalf a worker is called."""

    events: Events
    cancel: CancelToken
    traffic: Traffic
    trace: Trace | None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"events": self.events, "cancel": self.cancel, "traffic": self.traffic}


def options_key(options: LoadOptions) -> tuple[object, ...]:
    return (options.dtype, tuple(options.conv_direct.items()), tuple(options.flash_attention.items()))


def _networks(recipe: Recipe) -> list[object]:
    if isinstance(recipe, Text):
        return [recipe.net]
    if isinstance(recipe, Autoencoder):
        return [recipe.nets]
    return [recipe.unet] * recipe.predicts + [net for _, net in recipe.controlnets]


class WarmGraph:
    """One graph on one worker. Whichever thread comes first uploads or loads it, and the others wait."""

    def __init__(self, worker: WorkerClient, recipe: Recipe, options: LoadOptions, model: str) -> None:
        graph = graph_of(recipe)
        self.worker, self.recipe = worker, recipe
        self.name = "+".join(graph.modules)
        self.remote = worker.graph(graph, options, f"{model} {self.name}")
        self.uploaded = worker.is_local
        self.has_run = False
        self.latest_seconds = math.inf  # of a run
        self.report: LoadReport | None = None
        self._lock = threading.Lock()

    def upload(self, caller: Caller) -> None:
        if not self.uploaded:
            with self._turn(caller, "link", "upload"):
                if not self.uploaded:
                    self.remote.upload(**caller.keywords)
                    self.uploaded = True

    def load(self, caller: Caller) -> None:
        self.upload(caller)
        if self.report is None:
            with self._turn(caller, "device", "load"):
                if self.report is None:
                    self.report = self.remote.load(**caller.keywords)

    @contextmanager
    def _turn(self, caller: Caller, track: str, action: str) -> Iterator[None]:
        waited = False
        while not self._lock.acquire(timeout=0.05 if waited else 0):
            waited = True
            if caller.cancel.cancelled:
                raise Cancelled
        start = time.perf_counter()
        try:
            yield
        finally:
            self._lock.release()
        if caller.trace and not waited:
            caller.trace.add(self.worker.name, track, f"{action} {self.name}", start, time.perf_counter())


class WarmGraphs:
    """Bounded for each worker: the graph used longest ago is released."""

    def __init__(self) -> None:
        self._graphs: dict[WorkerClient, OrderedDict[tuple[object, ...], WarmGraph]] = {}
        self._lock = threading.Lock()

    def get(self, worker: WorkerClient, recipe: Recipe, options: LoadOptions, model: str) -> WarmGraph:
        key = (recipe, options_key(options))
        with self._lock:
            if (kept := self._graphs.get(worker)) and (graph := kept.get(key)):
                kept.move_to_end(key)
                return graph
        made = WarmGraph(worker, recipe, options, model)  # slow, so outside the lock
        with self._lock:
            self._graphs = {owner: kept for owner, kept in self._graphs.items() if owner.alive}
            kept = self._graphs.setdefault(worker, OrderedDict())
            graph = kept.setdefault(key, made)
            oldest = kept.popitem(last=False)[1] if len(kept) > GRAPHS_PER_WORKER else None
        if oldest:
            oldest.remote.release()
        return graph

    def has_loaded(self, worker: WorkerClient, recipes: list[Recipe]) -> bool:
        """Whether the networks of these recipes have been on the device, at whatever size."""
        with self._lock:
            graphs = [graph for graph in self._graphs.get(worker, {}).values() if graph.report]
        loaded = {network for graph in graphs for network in _networks(graph.recipe)}
        return all(network in loaded for recipe in recipes for network in _networks(recipe))
