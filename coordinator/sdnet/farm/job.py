"""One request in the scheduler, and each try at drawing it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from sdnet.cluster import Plan
from sdnet.context import Cancellation, Events, Step
from sdnet.families.interface import IMAGE_ENCODER, TEXT_ENCODER, UPSCALER
from sdnet.farm.losses import Work
from sdnet.farm.replicas import Replica
from sdnet.pipeline.request import Part, PreparedSeries, Request, Upscaling, groups
from sdnet_proto.errors import Cancelled

if TYPE_CHECKING:
    from PIL.Image import Image

    from sdnet.pipeline.result import Picture, Result


def parts_of(request: Request) -> tuple[Part, ...]:
    return request.parts if isinstance(request, PreparedSeries) else (request,)


def _runs_an_upscaler(part: Part) -> bool:
    ways = (part.how,) if isinstance(part, Upscaling) else (part.between, part.after)
    return any(how and how.network for how in ways)


class Harvest:
    """The pictures that a job's attempts have finished. Where two draw the same one, the first stands."""

    def __init__(self) -> None:
        self.pictures: dict[int, Picture] = {}  # by their place in the batch
        self.watcher: Callable[[], None] | None = None

    def add(self, picture: Picture) -> None:
        if self.pictures.setdefault(picture.index, picture) is picture:
            self.changed()

    def changed(self) -> None:
        if watcher := self.watcher:
            watcher()


class Job:
    """Made by `Scheduler.submit`. Everything here may be used from any thread."""

    def __init__(self, id: int, prepared: Request, alone: bool = False, hold: Callable[[], bool] | None = None) -> None:
        self.id = id
        self.alone = alone  # no other job runs beside it
        self._hold = hold
        self.harvest = Harvest()
        self.prepared = prepared
        self.options = prepared.options  # with every default filled in, and a random seed drawn
        self.attempts: tuple[Attempt, ...] = ()  # under way; two when a faster worker tries to overtake a slow one
        parts = parts_of(prepared)
        self.only_enlarges = isinstance(parts[0], Upscaling)
        self.enlarges = self.only_enlarges or any(map(_runs_an_upscaler, parts))
        # Whether its workload is all that it does, so that a forecast of that says how long it takes.
        self.is_forecast = not self.enlarges and len(groups(parts)) == 1
        self.is_forecast &= len({(part.total_steps, part.sizes) for part in parts}) == 1
        self.overtaken = False
        self.losses = 0  # attempts that ended with the loss of a worker
        self.passed_over = 0  # by later jobs whose model was warm
        self._leader: Attempt | None = None
        self._future: Future[Result] = Future()

    @property
    def state(self) -> str:
        """queued, running, done, failed or cancelled."""
        if not self._future.done():
            return "running" if self.attempts else "queued"
        error = self._future.exception()
        return "done" if error is None else "cancelled" if isinstance(error, Cancelled) else "failed"

    @property
    def held(self) -> bool:
        """Whether it may not start just now."""
        return self._hold is not None and self._hold()

    def _furthest(self) -> Attempt | None:
        return max(self.attempts, key=lambda attempt: attempt.done, default=self._leader)

    @property
    def step(self) -> int:
        """Sampling steps finished, over the whole batch."""
        return attempt.done if (attempt := self._furthest()) else 0

    @property
    def steps(self) -> int:
        return self.prepared.total_steps

    @property
    def placement(self) -> Mapping[str, tuple[str, ...]]:
        """Worker names by module; empty while queued."""
        return attempt.placement if (attempt := self._furthest()) else {}

    @property
    def workers(self) -> tuple[str, ...]:
        work = attempt.work if (attempt := self._furthest()) else {}
        return tuple(dict.fromkeys(name for seats in work.values() for name in seats))

    def preview(self) -> Image | None:
        """A rough picture of the latest step, computed now and with no worker."""
        attempt = self._furthest()
        return attempt.latest.preview() if attempt and attempt.latest else None

    def finished(self) -> dict[int, Picture]:
        """The pictures so far, by their place in the batch. They stay if the job is cancelled or fails."""
        return dict(sorted(self.harvest.pictures.copy().items()))

    def watch(self, watcher: Callable[[], None] | None) -> None:
        """Called now, when the job starts or goes back to the queue, and after each picture. It must not wait."""
        self.harvest.watcher = watcher
        self.harvest.changed()

    def settle(self, seconds: float) -> None:
        """Wait for the attempts of a job that has ended to stop. They may still hand over pictures."""
        for attempt in self.attempts:
            attempt.stopped.wait(seconds)

    def cancel(self) -> None:
        """Does nothing once the job has ended."""
        self.finish(Cancelled())

    def done(self) -> bool:
        return self._future.done()

    def result(self, timeout: float | None = None) -> Result:
        """Raises what drawing raised, `Cancelled`, or `TimeoutError`."""
        return self._future.result(timeout)

    def add_done_callback(self, callback: Callable[[Job], None]) -> None:
        """Called once, on the thread that ends the job, or at once if it has ended."""
        # The future keeps its callbacks for good, and a cycle through them would keep finished pictures in memory.
        once = [self]
        self._future.add_done_callback(lambda _: callback(once.pop()))

    def finish(self, outcome: Result | BaseException) -> None:
        """For the scheduler. The first outcome stands, and stops every attempt."""
        self._leader = self._furthest()
        with suppress(InvalidStateError):
            if isinstance(outcome, BaseException):
                self._future.set_exception(outcome)
            else:
                self._future.set_result(outcome)
        for attempt in self.attempts:
            attempt.cancellation.cancel()


class Attempt(Events):
    """A job on a replica. It holds the replica's workers until its last step begins, when the next job may start.

    It keeps no reference to the job, which would then wait for the garbage collector.
    """

    def __init__(
        self,
        job: Job,
        replica: Replica,
        seconds: float,
        cold: bool,
        on_release: Callable[[Attempt], None],
        on_move: Callable[[Work, Work], None],
    ) -> None:
        self.replica, self.cold, self.is_forecast = replica, cold, job.is_forecast
        self.placement = replica.placement
        self.cancellation = Cancellation()
        self.stopped = threading.Event()
        self.holding = True
        self.done, self.total = 0, job.steps
        self.latest: Step | None = None
        self.started = self._heard = time.monotonic()
        self._steps: dict[int, int] = {}
        self._seconds_left = seconds
        self._harvest, self._on_release, self._on_move = job.harvest, on_release, on_move
        self._enlarges = job.enlarges
        self._tilers: tuple[str, ...] = ()  # of an upscaler that runs beside the drawing, and so is in no plan

    @property
    def stepping(self) -> set[str]:
        """The workers that it samples on, which a failover changes."""
        return self.replica.workload.stepping_workers(self.placement)

    @property
    def work(self) -> Work:
        """Its placement, with the workers that enlarge its picture just now."""
        return {**self.placement, UPSCALER: self._tilers} if self._tilers else self.placement

    @property
    def work_left(self) -> Work:
        done = (TEXT_ENCODER, IMAGE_ENCODER) if self.latest else ()
        return {module: seats for module, seats in self.work.items() if module not in done}

    def planned(self, plan: Plan) -> None:
        before, self.placement = self.placement, {**self.placement, **plan.placement}  # a grid's cells may lack some
        self._on_move(before, self.placement)

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        self._hear_of(worker, stage == "tiles")

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        super().decision(worker, text, warning)
        self._hear_of(worker, False)

    def _hear_of(self, worker: str, has_tiles: bool) -> None:
        is_placed = any(worker in seats for seats in self.placement.values())
        if self._enlarges and worker and worker not in self._tilers and (has_tiles or not is_placed):
            self._tilers += (worker,)

    def picture(self, picture: Picture) -> None:
        self._tilers = ()
        self._harvest.add(picture)

    def step(self, step: Step) -> None:
        self.latest, self._heard, self._tilers = step, time.monotonic(), ()
        self._steps[step.picture] = step.done  # several pictures may be in flight
        self.done = sum(list(self._steps.values()))
        if step.done > 1:  # the first step may have waited for a load
            self._seconds_left = step.seconds * (self.total - self.done + self.replica.decode_share * self.total)
        if self.holding and self.done >= self.total - 1:
            self._on_release(self)

    def seconds_left(self, now: float) -> float:
        """The longer it has been silent beyond expectation, the longer it is expected to stay so."""
        silent = now - self._heard
        return abs(self._seconds_left - silent)
