"""One request in the scheduler, and each try at drawing it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from sdnet.cluster import Plan
from sdnet.farm.replicas import Replica
from sdnet.pipeline.events import Cancellation, Events, Step
from sdnet_proto.errors import Cancelled

if TYPE_CHECKING:
    from PIL.Image import Image

    from sdnet.pipeline.prepare import Prepared
    from sdnet.pipeline.result import Result


class Job:
    """Made by `Scheduler.submit`. Everything here may be used from any thread."""

    def __init__(self, id: int, prepared: Prepared) -> None:
        self.id = id
        self.prepared = prepared
        self.options = prepared.options  # with every default filled in, and a random seed drawn
        self.attempts: tuple[Attempt, ...] = ()  # under way; two when a faster worker tries to overtake a slow one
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
        return tuple(dict.fromkeys(name for seats in self.placement.values() for name in seats))

    def preview(self) -> Image | None:
        """A rough picture of the latest step, computed now and with no worker."""
        attempt = self._furthest()
        return attempt.latest.preview() if attempt and attempt.latest else None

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
    """A job on a replica. It holds the replica's workers until its last step begins, when the next job may start."""

    def __init__(self, replica: Replica, seconds: float, cold: bool, on_release: Callable[[Attempt], None]) -> None:
        self.replica, self.cold = replica, cold
        self.placement = replica.placement
        self.cancellation = Cancellation()
        self.holding = True
        self.done = self.total = 0
        self.latest: Step | None = None
        self.started = self._heard = time.monotonic()
        self._steps: dict[int, int] = {}
        self._seconds_left = seconds
        self._on_release = on_release

    @property
    def stepping(self) -> set[str]:
        """The workers that it samples on, which a failover changes."""
        return self.replica.workload.stepping_workers(self.placement)

    def planned(self, plan: Plan) -> None:
        self.placement = plan.placement

    def step(self, step: Step) -> None:
        self.latest, self._heard = step, time.monotonic()
        self._steps[step.picture] = step.done  # several pictures may be in flight
        self.done, self.total = sum(list(self._steps.values())), step.pictures * step.total
        if step.done > 1:  # the first step may have waited for a load
            self._seconds_left = step.seconds * (self.total - self.done + self.replica.decode_share * self.total)
        if self.holding and self.done >= self.total - 1:
            self._on_release(self)

    def seconds_left(self, now: float) -> float:
        """The longer it has been silent beyond expectation, the longer it is expected to stay so."""
        silent = now - self._heard
        return abs(self._seconds_left - silent)
