"""A timeline across workers, in the JSON format that Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sdnet_proto.errors import SdnetError

COORDINATOR = "coordinator"


class Trace:
    """Spans are timed on the coordinator with `time.perf_counter`, so workers' clocks do not matter."""

    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._spans: list[tuple[str, str, str, float, float, dict[str, Any]]] = []

    def add(self, worker: str, track: str, name: str, start: float, end: float, **details: Any) -> None:
        self._spans.append((worker, track, name, start, end, details))

    @contextmanager
    def span(self, name: str, worker: str = COORDINATOR, track: str = "picture") -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(worker, track, name, start, time.perf_counter())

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
