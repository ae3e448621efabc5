"""The one rule for slow workers, for pictures and tiles alike.

A task goes to the replica that would finish it first, even if it must wait for that one. Once no task waits, an idle
replica repeats a running task that it would clearly finish sooner, and the first result stands.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.tasks import Attempt

IN_FLIGHT = 2  # on one worker: one picture samples while the one before it is decoded and saved
OVERTAKE_FACTOR, OVERTAKE_SECONDS = 1.3, 0.25  # by this much a second attempt must be expected to win

Estimate = Callable[[Replica], float]  # the seconds that a task would take on a replica, or 0 if that is unknown


class Timetable:
    """When each replica could start another task, worked out afresh for each round of dispatching.

    Shared replicas compete for their workers. Those that are `reserved` for one group were planned to run side by side,
    so each of them only waits for its own task.
    """

    def __init__(self, running: Collection[Attempt], now: float, *, reserved: bool) -> None:
        self._now = now
        self._reserved = reserved
        self._free_at: dict[Hashable, float] = {}
        self._taken: set[Hashable] = set()
        self._in_flight = Counter[Hashable]()
        self._least_seconds: dict[Replica, float] = {}
        self._room = Counter[Hashable]()  # by layer split, the further pictures that would keep all its parts busy
        for attempt in running:
            self._add(attempt)

    def _add(self, attempt: Attempt) -> None:
        replica = attempt.replica
        for claim in [replica] if self._reserved else attempt.stepping:
            self._free_at[claim] = max(self._free_at.get(claim, 0), attempt.seconds_left(self._now))
            self._in_flight[claim] += 1
            if attempt.holding or self._in_flight[claim] >= IN_FLIGHT:
                self._taken.add(claim)
        self._least_seconds[replica] = self._now - attempt.started
        if attempt.holding:
            self._enter(replica)

    def _claims(self, replica: Replica) -> Iterable[Hashable]:
        return [replica] if self._reserved else replica.stepping

    def _enter(self, replica: Replica) -> None:
        if not self._reserved and replica.depth > 1:
            self._room[replica.layers] = self._room.get(replica.layers, replica.depth) - 1

    def _has_room(self, replica: Replica) -> bool:
        return replica.depth > 1 and self._room[replica.layers] > 0

    def is_free(self, replica: Replica) -> bool:
        return self._has_room(replica) or self._taken.isdisjoint(self._claims(replica))

    def is_full(self, workers: Iterable[str]) -> bool:
        return self._taken.issuperset(workers) and not +self._room

    def free_workers(self, workers: Iterable[str]) -> list[str]:
        return [name for name in workers if name not in self._taken]

    def book(self, replicas: Sequence[Replica], estimate: Estimate) -> tuple[Replica, float] | None:
        """Give one task to the replica that would finish it first.

        If it can start now, this returns the replica and the task's seconds. Otherwise that replica is kept for it.
        """
        if joined := next(filter(self._has_room, replicas), None):
            self._enter(joined)
            return joined, estimate(joined) * joined.depth
        ends = {replica: self._end(replica, estimate) for replica in replicas}
        best = min(replicas, key=lambda replica: (ends[replica], not self.is_free(replica)))
        starts_now = self.is_free(best)
        for claim in self._claims(best):
            self._taken.add(claim)
            self._free_at[claim] = ends[best]
        if not starts_now:
            return None
        self._enter(best)
        return best, ends[best] * (1 if self._reserved else best.depth)

    def _end(self, replica: Replica, estimate: Estimate) -> float:
        start = max((self._free_at.get(claim, 0) for claim in self._claims(replica)), default=0)
        # A replica that has not been timed yet takes at least as long as its first task has taken so far.
        return start + (estimate(replica) or self._least_seconds.get(replica, 0))

    def overtaker(self, attempt: Attempt, replicas: Iterable[Replica], estimate: Estimate) -> Replica | None:
        """The idle replica that would clearly finish this attempt's task sooner, if there is one. It is then booked."""
        idle = [
            replica
            for replica in replicas
            if replica.seconds
            and replica.stepping.isdisjoint(attempt.stepping)
            and not any(self._in_flight[claim] or claim in self._taken for claim in self._claims(replica))
        ]
        best = min(idle, key=estimate, default=None)
        if best is None or estimate(best) * OVERTAKE_FACTOR + OVERTAKE_SECONDS >= attempt.seconds_left(self._now):
            return None
        self._taken.update(self._claims(best))
        return best
