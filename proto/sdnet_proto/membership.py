"""The keys of a running coordinator or worker. They follow the key file, and grow by what other members share."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from sdnet_proto.key import BadKey, Key, KeyFile, KeyRing, key_from_environment

_POLL_SECONDS = 0.25
log = logging.getLogger(__name__)


class Membership:
    """With a `key`, or with SDNET_KEY, the file is neither read nor written, and shared keys stay in memory."""

    def __init__(self, key: Key | None = None) -> None:
        key = key or key_from_environment()
        self._file = None if key else KeyFile()
        self._lock = threading.Lock()
        self._stamp = self._file.stamp() if self._file else None
        self.ring = self._file.read() if self._file else KeyRing.of([key] if key else [])
        self._changes = 0  # counted, since a key may come, admit a caller and go again between two polls

    def learn(self, shared: KeyRing) -> KeyRing | None:
        """Take in another member's keys, and return all that are now held.

        Returns None if the two have no key in common, as on a connection that was opened before a revocation.
        """
        with self._lock:
            self._follow_file()
            if not self.ring.overlaps(shared):
                return None
            merged = self.ring.merged(shared)
            if merged != self.ring and self._file:
                with suppress(BadKey):  # a home that cannot be written; the keys then last as long as this process
                    self._file.merge(merged)
            self._hold(merged)
            return merged

    def current(self) -> KeyRing:
        with self._lock:
            self._follow_file()
            return self.ring

    def watch(self, on_change: Callable[[], None], stop: threading.Event) -> None:
        """Call `on_change` whenever the keys have changed, until `stop` is set."""
        applied = 0
        while not stop.wait(_POLL_SECONDS):
            self.current()
            if self._changes != applied:
                applied = self._changes
                on_change()

    def _hold(self, ring: KeyRing) -> None:
        if ring != self.ring:
            self.ring = ring
            self._changes += 1

    def _follow_file(self) -> None:
        if self._file is None or (stamp := self._file.stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            stored = self._file.read()
        except BadKey as problem:
            log.warning("%s. The keys that were read before stay in use", problem)
            return
        if stored.keys:
            self._hold(stored)
