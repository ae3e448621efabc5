"""The interface behind `--engine`, and the local engine, which hands each picture to the scheduler."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sdnet.jobs import Job, JobQueue
from sdnet.pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from sdnet.options import Options
    from sdnet.pipeline.result import Result


class FinishedFile(NamedTuple):
    data: bytes
    workers: tuple[str, ...]
    seconds: float

    @classmethod
    def of(cls, result: Result, data: bytes) -> FinishedFile:
        workers = dict.fromkeys(name for names in result.statistics["plan"].values() for name in names)
        return cls(data, tuple(workers), result.seconds)


class FarmEngine(Protocol):
    """One thread calls it. An `SdnetError`, raised or set on a future, fails that row, but `NoWorker` ends the run."""

    @property
    def capacity(self) -> int:
        """How many unfinished pictures to keep it supplied with. It may change."""

    def draw(self, options: Options) -> Future[FinishedFile]:
        """Begin one picture. Its seed is fixed, it has no `output`, and its `output_format` decides the file's type."""

    def drain(self) -> None:
        """No more pictures will come."""

    def activity(self) -> str:
        """A few words for the progress line. It must not wait."""

    def close(self) -> None:
        """Stop whatever still runs."""


class LocalEngine:
    """It takes the arguments of `Pipeline`."""

    def __init__(self, **settings: Any) -> None:
        self._pipeline = Pipeline(**settings)
        self._scheduler = JobQueue(self._pipeline, queue_size=1 << 20, bulk=True)  # `capacity` bounds the queue

    @property
    def capacity(self) -> int:
        # This is enough to keep every worker busy, and to find rows for the models that are loaded.
        return 3 * self._scheduler.worker_count + 16

    def draw(self, options: Options) -> Future[FinishedFile]:
        future: Future[FinishedFile] = Future()
        self._scheduler.submit(options).add_done_callback(partial(_deliver, future, options))
        return future

    def drain(self) -> None:
        self._scheduler.drain()

    def activity(self) -> str:
        snapshot = self._scheduler.snapshot()
        if len(snapshot.workers) > 4:
            busy = sum(worker.job is not None for worker in snapshot.workers)
            return f"{busy} of {len(snapshot.workers)} workers busy"
        steps = {job.id: f" (step {job.step}/{job.steps})" for job in snapshot.jobs}
        return ", ".join(f"{each.name}: {each.pictures}{steps.get(each.job or 0, '')}" for each in snapshot.workers)

    def close(self) -> None:
        with self._pipeline:
            self._scheduler.close()


def _deliver(future: Future[FinishedFile], options: Options, job: Job) -> None:
    try:
        result = job.result()
        data = result.pictures[0].encoded(options.output_format or "png", quality=options.quality)
        future.set_result(FinishedFile.of(result, data))
    except BaseException as error:
        future.set_exception(error)
