"""Workers that sleep instead of computing, under the real scheduler, planner and failover."""

import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from PIL import Image

from sdnet import Picture, Pipeline
from sdnet.cluster import Cluster
from sdnet.remote import Link, WorkerLost, WorkerStatus
from sdnet.runs import PhaseKind
from sdnet_proto.errors import DeviceError
from sdnet_proto.reports import DeviceInfo, MemoryReport
from sdnet_proto.sizes import GIB
from support.invented import speed


class SimulatedWorker:
    """`claimed` is the step time that its measured speed suggests, if that differs from the real one."""

    is_local, same_host, version, cores, threads, duty = False, True, "0", (), 1, 1.0
    is_over_network = is_tab = False

    def __init__(self, name, step_seconds, claimed=None):
        self.name = self.instance = self.address = self.host = name
        self.step_seconds, self.alive, self.busy = step_seconds, True, threading.Lock()
        self.device = DeviceInfo("cuda", 0, "simulated", "", 8 * GIB, GIB, False, ("f16", "f32"))
        self._speed = speed(0.0006 / max(claimed or step_seconds, 1e-4))  # a demo step is about 0.6 GFLOP
        self.models = []

    def speed(self, context=None, wide=False):
        return self._speed

    def held(self, digests):
        return set(digests)

    def graph(self, *_):
        return SimpleNamespace(upload=lambda context: None, release=lambda: None)

    def reset_peak(self):
        pass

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

    def await_return(self, *_):
        return False

    def local(self, device):
        raise DeviceError("this machine has no device")

    def wait_for(self, matches, seconds):
        time.sleep(seconds)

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


class _Sleep:
    """Stands in for all the stages. The picture's parameters are the name of the worker that made its last step."""

    def run(self, run):
        failover = run.session._failover
        for _ in range(run.task.steps):
            name, seconds = failover.attempt(PhaseKind.SAMPLING, ["unet"], partial(self._step, run, failover))
            run.note_step(seconds, lambda: None)
        run.attempt.claim()
        run.save(Picture(Image.new("RGB", (1, 1)), run.task.seed, name, None))

    def _step(self, run, failover, context):
        worker = failover.assignment.workers[failover.placement["unet"][0]]
        failover._engage([worker])
        if not run.steps_made:
            worker.models.append(run.task.model)
        with worker.busy:
            began = time.perf_counter()
            context.cancellation.wait(worker.step_seconds)
        if not worker.alive:
            raise WorkerLost(worker.name)
        context.cancellation.check()
        return worker.name, time.perf_counter() - began


class SimulatedPipeline(Pipeline):
    def __init__(self, *workers, stages=()):
        self.roster = SimulatedRoster(workers)
        self._stages = stages or (_Sleep(),)
        super().__init__(cluster=Cluster(roster=self.roster))

    def prepare(self, options):
        request = super().prepare(replace(options, disable_image_metadata=True))
        return replace(request, tasks=tuple(replace(task, stages=self._stages) for task in request.tasks))


def drawn_by(job):
    """The worker of each of the job's pictures."""
    return [picture.parameters for picture in job.result(60).pictures]
