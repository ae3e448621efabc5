"""What Prometheus reads at /metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sdnet.jobs import JobQueue
from sdnet.pipeline.result import Result

# The buckets reach from a card's hundredth of a second to a phone's minutes.
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_WORKER_GAUGES = {
    "online": ("up", "Whether the worker answers."),
    "memory_bytes": ("memory_bytes", "Device memory in use."),
    "budget_bytes": ("budget_bytes", "Device memory that may be used."),
    "flops": ("flops", "Measured convolution rate, in operations a second."),
    "step_seconds": ("step_seconds", "Length of its latest sampling step."),
}


class Metrics(Collector):
    def __init__(self, job_queue: JobQueue) -> None:
        self._job_queue = job_queue
        self.registry = registry = CollectorRegistry()
        self.jobs = Counter("sdnet_jobs", "Requests to draw, by how they ended.", ["outcome"], registry=registry)
        self._pictures = Counter("sdnet_pictures", "Pictures finished.", registry=registry)
        self._bytes = Counter("sdnet_link_bytes", "Traffic with workers.", ["direction"], registry=registry)
        self._job = Histogram("sdnet_job_seconds", "From request to result.", buckets=_SECONDS, registry=registry)
        self._step = Histogram("sdnet_step_seconds", "One sampling step.", buckets=_SECONDS, registry=registry)
        for outcome in ("done", "failed", "cancelled", "busy"):
            self.jobs.labels(outcome)
        registry.register(self)
        ProcessCollector(registry=registry)

    def record(self, result: Result, seconds: float) -> None:
        self.jobs.labels("done").inc()
        self._pictures.inc(len(result.pictures))
        self._job.observe(seconds)
        for step in result.step_seconds:
            self._step.observe(step)
        for direction in ("sent", "received"):
            self._bytes.labels(direction).inc(result.statistics[f"bytes_{direction}"])

    def record_unfinished(self, outcome: str, pictures: int) -> None:
        self.jobs.labels(outcome).inc()
        self._pictures.inc(pictures)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        snapshot = self._job_queue.snapshot()
        states = [job.state for job in snapshot.jobs]
        yield GaugeMetricFamily("sdnet_jobs_queued", "Jobs that wait.", states.count("queued"))
        yield GaugeMetricFamily("sdnet_jobs_running", "Jobs being drawn.", states.count("running"))
        yield GaugeMetricFamily("sdnet_queue_size", "The most jobs that may wait.", self._job_queue.queue_size)
        for attribute, (name, meaning) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"sdnet_worker_{name}", meaning, labels=["worker", "device"])
            for worker in snapshot.workers:
                if (value := getattr(worker, attribute)) is not None:
                    gauge.add_metric([worker.name, worker.device], float(value))
            yield gauge
