"""Uploading and loading a picture's later graphs while its earlier ones compute."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence

from sdnet.cluster.warm import WarmGraph
from sdnet.context import Context
from sdnet.remote import WorkerClient
from sdnet_proto.errors import SdnetError

log = logging.getLogger("sdnet.cluster")


class Preloader:
    """Weights travel at once. A graph is loaded only onto an idle worker, so it never evicts one that is computing.

    Errors are left for the call that needs the graph, which meets them again.
    """

    def __init__(self, graphs: Sequence[WarmGraph], context: Context) -> None:
        self._context = context
        self._upcoming: dict[WorkerClient, list[WarmGraph]] = {}
        self._started: set[WarmGraph] = set()
        for graph in graphs:
            self._upcoming.setdefault(graph.worker, []).append(graph)
        for each in self._upcoming.values():
            if lacking := [graph for graph in each if not graph.uploaded]:
                self._in_background([graph.upload for graph in lacking])

    def running(self, graphs: Sequence[WarmGraph]) -> None:
        """These are about to run: load them side by side, and load the next graph of every other worker."""
        stage, busy = graphs[0].stage, {graph.worker for graph in graphs}
        for worker, upcoming in self._upcoming.items():
            upcoming[:] = [graph for graph in upcoming if graph.stage > stage]
            if upcoming and worker not in busy:
                self._load(upcoming[0])
        for graph in graphs[1:]:
            self._load(graph)

    def _load(self, graph: WarmGraph) -> None:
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
