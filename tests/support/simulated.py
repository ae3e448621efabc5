"""Workers that sleep instead of computing, under the real scheduler. The pipeline is real up to `generate`."""

import threading
import time
from types import SimpleNamespace

from sdnet import Pipeline
from sdnet.cluster import NoWorker
from sdnet.cluster.resolver import PlaceResolver
from sdnet.context import Step
from sdnet.remote import Link, WorkerStatus
from sdnet_proto import features
from sdnet_proto.reports import DeviceInfo, MemoryReport
from sdnet_proto.sizes import GIB
from support.invented import speed


class SimulatedWorker:
    """`claimed` is the step time that its measured speed suggests, if that differs from the real one."""

    is_local, same_host, version, cores, threads, duty = False, True, "0", (), 1, 1.0
    is_over_network = False
    features = features.of_graphs()

    def __init__(self, name, step_seconds, claimed=None):
        self.name = self.address = self.host = name
        self.step_seconds, self.alive, self.busy = step_seconds, True, threading.Lock()
        self.device = DeviceInfo("cuda", 0, "simulated", "", 8 * GIB, GIB, False, ("f16", "f32"))
        self._speed = speed(0.0006 / max(claimed or step_seconds, 1e-4))  # a demo step is about 0.6 GFLOP
        self.models = []

    def speed(self, context=None):
        return self._speed

    def link(self):
        return Link(1e10, 1e-5)

    def status(self):
        return WorkerStatus(
            MemoryReport(8 * GIB, GIB, GIB, GIB, GIB), 0, 1, 0, 0, False, 0, GIB, ("demo clip+unet+vae",), ()
        )


class SimulatedRoster:
    def __init__(self, workers):
        self._workers, self._subscribers = list(workers), []

    def workers(self):
        return [worker for worker in self._workers if worker.alive]

    settle = workers

    def subscribe(self, callback):
        self._subscribers.append(callback)

    def join(self, worker):
        self._workers.append(worker)
        self._publish()

    def lose(self, worker):
        worker.alive = False
        self._publish()

    def _publish(self):
        for callback in self._subscribers:
            callback()


class SimulatedPipeline(Pipeline):
    def __init__(self, *workers):
        self.roster = SimulatedRoster(workers)
        super().__init__(cluster=SimpleNamespace(roster=self.roster, resolver=PlaceResolver(self.roster)))

    def generate(self, prepared, events, *, place, cancellation):
        (name,) = place.of("unet")
        worker = next(worker for worker in reversed(self.roster._workers) if worker.name == name)
        worker.models.append(prepared.model)
        stopped = threading.Event()
        with cancellation.stopping(stopped.set):
            for done in range(1, prepared.steps + 1):
                with worker.busy:
                    began = time.perf_counter()
                    stopped.wait(worker.step_seconds)
                cancellation.check()
                if not worker.alive:
                    raise NoWorker(f"{name} was lost")
                events.step(Step(0, 1, done, prepared.steps, time.perf_counter() - began, lambda: None))
        return name
