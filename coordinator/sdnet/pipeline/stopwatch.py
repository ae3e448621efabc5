"""Where a call's time went."""

from __future__ import annotations

import threading
import time
from collections import Counter

from sdnet import cluster
from sdnet.cluster import Plan

STAGES = ("read", "plan", "upload", "probe", "load", "text", "encode", "sampling", "decode", "upscale")


class Stopwatch(cluster.Events):
    """Passes events on, and counts for each stage the time during which any worker was in it."""

    def __init__(self, events: cluster.Events) -> None:
        self._events, self._lock = events, threading.Lock()
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._running = Counter[tuple[str, str]]()  # by stage and worker
        self._probing: set[str] = set()
        self._since = time.perf_counter()

    def _catch_up(self) -> None:
        now = time.perf_counter()
        # A worker probes its kernels as a part of loading.
        for stage in {"probe" if stage == "load" and who in self._probing else stage for stage, who in +self._running}:
            self._seconds[stage] += now - self._since
        self._since = now

    def seconds(self) -> dict[str, float]:
        with self._lock:
            self._catch_up()
            return dict(self._seconds)

    def stage_changed(self, stage: str, worker: str, what: str, running: bool) -> None:
        with self._lock:
            self._catch_up()
            self._running[stage, worker] += 1 if running else -1
            if stage == "load" and not self._running[stage, worker]:
                self._probing.discard(worker)
        self._events.stage_changed(stage, worker, what, running)

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        if stage == "probe":
            with self._lock:
                self._catch_up()
                (self._probing.add if done < total else self._probing.discard)(worker)
        self._events.progress(worker, stage, done, total)

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        self._events.decision(worker, text, warning)

    def planned(self, plan: Plan) -> None:
        self._events.planned(plan)
