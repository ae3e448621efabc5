"""What a batch needs of whatever draws its pictures, and the engine that uses the workers within reach."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sdnet.farm.job import Job
from sdnet.farm.scheduler import Scheduler
from sdnet.pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from sdnet.options import Options
    from sdnet.pipeline.result import Result


class Drawn(NamedTuple):
    png: bytes
    workers: tuple[str, ...]
    seconds: float

    @classmethod
    def of(cls, result: Result, png: bytes) -> Drawn:
        workers = dict.fromkeys(name for seats in result.statistics["plan"].values() for name in seats)
        return cls(png, tuple(workers), result.seconds)


class Engine(Protocol):
    """Called from one thread. An `SdnetError`, raised or in the future, fails that row; `NoWorker` ends the run."""

    @property
    def capacity(self) -> int:
        """How many unfinished pictures to keep it supplied with. It may change."""

    def draw(self, options: Options) -> Future[Drawn]:
        """One picture, with its seed fixed and no `output`."""

    def drain(self) -> None:
        """No more pictures will come."""

    def activity(self) -> str:
        """A few words for the progress line. It must not wait."""

    def close(self) -> None:
        """Stop whatever still runs."""


class LocalEngine:
    """Takes the arguments of `Pipeline`."""

    def __init__(self, **settings: Any) -> None:
        self._pipeline = Pipeline(**settings)
        self._scheduler = Scheduler(self._pipeline, queue_size=1 << 20, bulk=True)  # `capacity` bounds the queue

    @property
    def capacity(self) -> int:
        # Enough to keep every worker fed, and to find jobs for the models that are warm.
        return 3 * self._scheduler.worker_count + 16

    def draw(self, options: Options) -> Future[Drawn]:
        future: Future[Drawn] = Future()

        def finish(job: Job) -> None:
            try:
                result = job.result()
                future.set_result(Drawn.of(result, result.pictures[0].png()))
            except BaseException as error:
                future.set_exception(error)

        self._scheduler.submit(options).add_done_callback(finish)
        return future

    def drain(self) -> None:
        self._scheduler.drain()

    def activity(self) -> str:
        snapshot = self._scheduler.snapshot()
        if len(snapshot.workers) > 4:
            return (
                f"{sum(worker.job is not None for worker in snapshot.workers)} of {len(snapshot.workers)} workers busy"
            )
        steps = {job.id: f" (step {job.step}/{job.steps})" for job in snapshot.jobs}
        return ", ".join(f"{each.name}: {each.pictures}{steps.get(each.job or 0, '')}" for each in snapshot.workers)

    def close(self) -> None:
        try:
            self._scheduler.close()
        finally:
            self._pipeline.close()
