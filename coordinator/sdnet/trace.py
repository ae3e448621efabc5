"""Where a request's time went: the totals for each stage, and a timeline across the workers."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from sdnet_proto.errors import SdnetError

COORDINATOR = "coordinator"
STAGES = ("read", "plan", "upload", "probe", "load", "detect", "text", "encode", "sampling", "decode", "upscale")


class StageClock:
    """Counts for each stage the time during which any worker was in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._running = Counter[tuple[str, str]]()  # by stage and worker
        self._probing: set[str] = set()
        self._since = time.perf_counter()

    def note_stage(self, stage: str, worker: str, *, running: bool) -> None:
        with self._lock:
            self._catch_up()
            self._running[stage, worker] += 1 if running else -1
            if stage == "load" and not self._running[stage, worker]:
                self._probing.discard(worker)

    def note_probing(self, worker: str, *, running: bool) -> None:
        """A worker probes its kernels while it loads, and that time is counted apart."""
        with self._lock:
            self._catch_up()
            if running:
                self._probing.add(worker)
            else:
                self._probing.discard(worker)

    def seconds(self) -> dict[str, float]:
        with self._lock:
            self._catch_up()
            return dict(self._seconds)

    def _catch_up(self) -> None:
        now = time.perf_counter()
        stages = {"probe" if stage == "load" and who in self._probing else stage for stage, who in +self._running}
        for stage in stages:
            self._seconds[stage] = self._seconds.get(stage, 0.0) + now - self._since
        self._since = now


class Trace:
    """It is written in the JSON format that Perfetto and chrome://tracing open.

    Spans are timed on the coordinator with `time.perf_counter`, so workers' clocks do not matter.
    """

    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._spans: list[tuple[str, str, str, float, float, dict[str, Any]]] = []

    def add(self, worker: str, track: str, name: str, start: float, end: float, **details: Any) -> None:
        self._spans.append((worker, track, name, start, end, details))

    def events(self) -> list[dict[str, Any]]:
        processes: dict[str, int] = {}
        threads: dict[tuple[str, str], int] = {}
        events: list[dict[str, Any]] = []
        for worker, track, name, start, end, details in sorted(self._spans, key=lambda span: (span[3], -span[4])):
            if worker not in processes:
                processes[worker] = len(processes) + 1
                events.append({"ph": "M", "name": "process_name", "pid": processes[worker], "args": {"name": worker}})
            ids = {"pid": processes[worker], "tid": threads.get((worker, track), len(threads) + 1)}
            if (worker, track) not in threads:
                threads[worker, track] = ids["tid"]
                events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": track}})
            begin, finish = (round((moment - self._origin) * 1e6) for moment in (start, end))
            events.append({"ph": "X", "name": name, **ids, "ts": begin, "dur": finish - begin, "args": details})
        return events

    def write(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(json.dumps({"traceEvents": self.events(), "displayTimeUnit": "ms"}), "utf-8")
        except OSError as error:
            raise SdnetError(f"cannot write the trace {path}: {error.strerror}") from error
