"""Leaving a device idle for a share of the time."""

from __future__ import annotations

# Idle time counts towards the rest that later work earns, but only this much: a phone cannot save up coolness.
_MAX_CREDIT_SECONDS = 0.05


class Duty:
    def __init__(self, share: float) -> None:
        self._rest_per_busy = (1 - share) / share
        self._owed = 0.0
        self._last: float | None = None

    def rest_after(self, busy_seconds: float, now: float, displaced_seconds: float = 0.0) -> float:
        """How long to rest after a submission that has just finished. All the time between submissions is rest.

        So is the time within it for which another process had the core.
        """
        idle = 0.0 if self._last is None else max(now - self._last - busy_seconds - displaced_seconds, 0.0)
        self._last = now
        earned = busy_seconds * self._rest_per_busy - displaced_seconds
        self._owed = max(self._owed - idle, -_MAX_CREDIT_SECONDS) + earned
        return max(self._owed, 0.0)
