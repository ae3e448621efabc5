"""Judges each connection by its own traffic, and a worker by whether anything gets through to it.

TCP doubles its wait after each lost retry, so a connection can stay silent for half a minute on a link that was never
down for more than seconds. A fresh one gets through at once, and takes the silent one's place.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from sdnet.remote import heartbeat
from sdnet.remote.connection import Connection
from sdnet.remote.dial import Dialler
from sdnet.remote.teardown import in_background
from sdnet_proto.wire import Message

TICK = 0.5  # all in beats
LEAST_PATIENCE = 3  # it doubles while nothing advances, since a slow link may carry one message for longer
MOST_PATIENCE = 20  # a worker drops a silent connection by then
STALLED = 90
log = logging.getLogger(__name__)


class Watchdog:
    """`dialler` takes a function to call after each try, and its tries ask for the worker's description."""

    def __init__(
        self,
        control: Connection,
        work: Connection,
        dialler: Callable[[Callable[[], None]], Dialler],
        lose: Callable[[str], object],
    ) -> None:
        self.description: Message | None = None
        self._control, self._lose = control, lose
        self._wake, self._stopped = threading.Event(), False
        self._diallers = {connection: dialler(self._wake.set) for connection in (work, control)}
        self._silence, self._answers = 0.0, 0  # of the worker, over all connections

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _watch(self) -> None:
        due = time.monotonic() + TICK * heartbeat.BEAT_SECONDS
        while not self._stopped:
            if time.monotonic() >= due:
                due = time.monotonic() + TICK * heartbeat.BEAT_SECONDS
                self._tick()
            for connection, dialler in self._diallers.items():
                self._take_answer(connection, dialler)
            self._wake.wait(max(due - time.monotonic(), 0))
            self._wake.clear()
        for dialler in self._diallers.values():
            dialler.hang_up()

    def _tick(self) -> None:
        answers = sum(connection.answers for connection in self._diallers)
        self._silence, self._answers = (self._silence if answers == self._answers else 0) + TICK, answers
        if self._silence > heartbeat.SILENT_BEATS:
            self._lose(f"it has not answered for {heartbeat.SILENT_BEATS * heartbeat.BEAT_SECONDS:.0f} s")
            return
        for connection, dialler in self._diallers.items():
            connection.tick(TICK)
            if connection.stalled + connection.silence > STALLED:
                self._lose("it answers, but the link carries none of its work")
            elif self._is_due(connection) or (connection is self._control and self._silence >= LEAST_PATIENCE):
                dialler.try_again()
            else:
                dialler.hang_up()

    def _patience(self, connection: Connection) -> float:
        return min(LEAST_PATIENCE * 2**connection.replacements, MOST_PATIENCE)

    def _is_due(self, connection: Connection) -> bool:
        return connection.broken or connection.silence >= self._patience(connection)

    def _take_answer(self, connection: Connection, dialler: Dialler) -> None:
        if self._stopped or not (answer := dialler.answer()):
            return
        channel, description = answer
        self._silence = 0.0
        if self.description and description.instance != self.description.instance:
            self._lose("it was started again")
        elif self._is_due(connection):
            log.debug("a connection to %s failed or fell silent, and is replaced", dialler.address)
            connection.stalled += max(connection.silence, self._patience(connection))
            connection.replacements += 1
            connection.silence = 0.0
            connection.replace(channel)
            return
        in_background(channel.close)
