"""Keeps one worker connected, and decides when it is lost.

A worker has two TCP connections, one for the heartbeat and one for work. TCP doubles its wait after each lost retry, so
a connection can stay silent for half a minute on a link that was never down for more than seconds. A fresh connection
gets through at once, so the watchdog dials one to take the silent one's place.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Self

from sdnet.remote.connection import Connection, ControlConnection, Heartbeat, in_background
from sdnet.remote.dial import CONNECT_SECONDS, Dialler, dial, new_headers
from sdnet.remote.errors import NoAnswer, WorkerLost
from sdnet.remote.local_process import LocalProcess
from sdnet.remote.work import WorkConnection
from sdnet_proto.channel import open_channel
from sdnet_proto.failures import WorkerBusy
from sdnet_proto.framing import keep_frame_memory
from sdnet_proto.key import Key
from sdnet_proto.reports import MemoryReport
from sdnet_proto.wire import MAX_NAME, Message, messages, printable

SILENT_BEATS = 10  # a worker from which nothing arrives for this long is lost
STALLED_BEATS = 90  # and so is one that answers, but whose work has not advanced for this long
_TICK_BEATS = 0.5
# A silent connection is replaced after this long. That doubles while nothing advances, since a slow link may need
# longer for one message.
_LEAST_PATIENCE_BEATS = 3
_MOST_PATIENCE_BEATS = 20  # the worker drops a silent connection by then
_HASHES_AT_ONCE = 100_000
log = logging.getLogger(__name__)


class Watchdog:
    """Judges each connection by its own traffic, and the worker by whether anything at all gets through.

    `dialler` takes a function to call after each try, and makes a dialler that asks for the worker's description.
    """

    def __init__(
        self,
        control: Connection,
        work: Connection,
        dialler: Callable[[Callable[[], None]], Dialler],
        lose: Callable[[str], object],
    ) -> None:
        self.instance = ""  # of the worker, once it is known
        self._control = control
        self._lose = lose
        self._wake = threading.Event()
        self._stopped = False
        self._diallers = {connection: dialler(self._wake.set) for connection in (work, control)}
        self._silence = 0.0  # of the worker, over all connections
        self._answers = 0

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _watch(self) -> None:
        due = time.monotonic() + _TICK_BEATS * Heartbeat.BEAT_SECONDS
        while not self._stopped:
            if time.monotonic() >= due:
                due = time.monotonic() + _TICK_BEATS * Heartbeat.BEAT_SECONDS
                self._tick()
            for connection, dialler in self._diallers.items():
                self._take_answer(connection, dialler)
            self._wake.wait(max(due - time.monotonic(), 0))
            self._wake.clear()
        for dialler in self._diallers.values():
            dialler.hang_up()

    def _tick(self) -> None:
        answers = sum(connection.answers for connection in self._diallers)
        if answers != self._answers:
            self._answers = answers
            self._silence = 0.0
        self._silence += _TICK_BEATS
        if self._silence > SILENT_BEATS:
            self._lose(f"it has not answered for {SILENT_BEATS * Heartbeat.BEAT_SECONDS:.0f} s")
            return
        for connection, dialler in self._diallers.items():
            connection.tick(_TICK_BEATS)
            if connection.stalled + connection.silence > STALLED_BEATS:
                self._lose("it answers, but the link carries none of its work")
            elif self._is_due(connection) or (connection is self._control and self._silence >= _LEAST_PATIENCE_BEATS):
                dialler.try_again()
            else:
                dialler.hang_up()

    def _patience(self, connection: Connection) -> float:
        return min(_LEAST_PATIENCE_BEATS * 2**connection.replacements, _MOST_PATIENCE_BEATS)

    def _is_due(self, connection: Connection) -> bool:
        return connection.broken or connection.silence >= self._patience(connection)

    def _take_answer(self, connection: Connection, dialler: Dialler) -> None:
        if self._stopped or not (answer := dialler.answer()):
            return
        channel, description = answer
        self._silence = 0.0
        if self.instance and description.instance != self.instance:
            self._lose("it was started again")
        elif self._is_due(connection):
            log.debug("a connection to %s failed or fell silent, and is replaced", dialler.address)
            connection.stalled += max(connection.silence, self._patience(connection))
            connection.replacements += 1
            connection.silence = 0.0
            connection.replace(channel)
            return
        in_background(channel.close)


class WorkerConnection:
    """Connects to the worker at IP:PORT, or raises WorkerUnreachable. `insistent` and `cancelled` are as in `dial`.

    Calls outlast the TCP connections that carry them. Once the worker is lost, every call raises WorkerLost.
    """

    def __init__(
        self,
        address: str,
        key: Key,
        process: LocalProcess | None = None,
        *,
        insistent: bool = True,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        keep_frame_memory()
        self.address = address
        self.name = address  # then the worker's own, which a roster makes unique
        self.key = key
        self.process = process
        self.memory: MemoryReport | None = None  # the latest that any reply has brought
        self.upload_lock = threading.Lock()
        self.upload_rate: float | None = None  # bytes a second, in the latest large upload
        self.ended_at = 0.0  # by time.monotonic
        self._lock = threading.Lock()
        self._loss: str | None = None
        self._callbacks: list[Callable[[], None]] = []
        self._headers = new_headers()
        # A local worker that is slow to answer is on a machine that is short of memory, so it is given longer.
        seconds = 6 * CONNECT_SECONDS if process else CONNECT_SECONDS
        channel, self.version = dial(address, key, seconds, insistent=insistent, cancelled=cancelled)
        self._control = ControlConnection(channel, self._headers, lambda: self.name, self._lose)
        work_channel = open_channel(address, key)
        self.work = WorkConnection(work_channel, self._headers, lambda: self.name, self._lose)
        self.work.address = address
        self.traffic = self.work.traffic
        self._watchdog = Watchdog(self._control, self.work, self._new_dialler, self._lose)
        try:
            self._start()
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise NoAnswer(f"cannot use the worker at {address}: {error.reason}") from None
            raise

    def _new_dialler(self, on_end: Callable[[], None]) -> Dialler:
        return Dialler(self.address, self.key, "Describe", self._headers, CONNECT_SECONDS, on_end)

    def _start(self) -> None:
        self._control.start()
        self._watchdog.start()
        self._description = self._ask("Describe", messages.Empty())
        self._watchdog.instance = self._description.instance
        self.name = printable(self._description.name, MAX_NAME).strip() or self.address
        self._control.answered.wait()
        if self._loss is not None:
            raise WorkerLost(self.name, self._loss)

    def __repr__(self) -> str:
        return f"<worker {self.name} at {self.address}{'' if self.alive else ', lost'}>"

    @property
    def alive(self) -> bool:
        return self._loss is None

    @property
    def is_local(self) -> bool:
        """Whether a coordinator here started it. It then maps the model's files in place, so they need no upload."""
        return self.process is not None

    def held(self, digests: Iterable[str]) -> set[str]:
        """Those of the weights that need no upload."""
        if self.is_local:
            return set(digests)
        asked = [bytes.fromhex(digest) for digest in digests]
        held: set[str] = set()
        for start in range(0, len(asked), _HASHES_AT_ONCE):
            reply = self._ask("Holds", messages.Digests(digests=asked[start : start + _HASHES_AT_ONCE]))
            held.update(digest.hex() for digest in reply.digests)
        return held

    def release(self, handle: bytes) -> None:
        """Tell the worker that this coordinator no longer needs a graph."""
        with contextlib.suppress(WorkerLost, WorkerBusy):
            self._ask("Release", messages.Handle(handle=handle))

    def _ask(self, method: str, request: Message) -> Message:
        reply = self._control.ask(method, request)
        self.traffic.add(sent=request.ByteSize(), received=reply.ByteSize())
        return reply

    def on_lost(self, callback: Callable[[Self], None]) -> None:
        """The callback is called once, from any thread, or at once if the worker is lost. `close` does not call it."""
        with self._lock:
            if self.alive:
                self._callbacks.append(lambda: callback(self))
                return
        callback(self)

    def drop(self, reason: str) -> None:
        """Treat the worker as lost."""
        self._lose(reason)

    def _lose(self, reason: str) -> WorkerLost:
        if self._end(reason):
            log.debug("lost the worker %s: %s", self.name, reason)
            # The caller may hold locks that the callbacks want.
            threading.Thread(target=self._after_loss, name="worker-lost", daemon=True).start()
        return WorkerLost(self.name, self._loss or reason)

    def _after_loss(self) -> None:
        self._disconnect(0)
        if self.process:
            self.process.kill()
        while self._callbacks:
            self._callbacks.pop(0)()

    def _end(self, reason: str) -> bool:
        """End every call. Returns whether this was the first attempt to do so."""
        with self._lock:
            if not self.alive:
                return False
            self.ended_at = time.monotonic()
            self._loss = reason
        self._watchdog.stop()
        self._control.close()
        self.work.close()
        return True

    def _disconnect(self, wait_seconds: float) -> None:
        self._control.disconnect(wait_seconds)
        self.work.disconnect()

    def close(self) -> None:
        """A local worker ends, unless it is a warm one. A worker that goes on keeps the graphs for a while."""
        if self._end("it was closed"):
            self._callbacks.clear()
            self._disconnect(1)
            if self.process:
                self.process.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
