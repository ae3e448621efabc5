"""The context of one request: its events, warnings, cancellation and trace.

The pipeline, the cluster and the calls to workers take a `Context` as an argument. Code that only reads files and
prompts calls `warn` and `report_reading`, which use the context that is active on the calling thread.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from sdnet.trace import COORDINATOR, StageClock, Trace
from sdnet_proto.errors import Cancelled, Flag, Problem

if TYPE_CHECKING:
    from PIL.Image import Image

    from sdnet.pipeline.result import Picture
    from sdnet.planning import Plan

log = logging.getLogger("sdnet")


@dataclass(frozen=True)
class Step:
    """A finished sampling step. `done` and `total` count over both passes of a hires fix."""

    picture: int  # within the batch, from 0
    pictures: int
    done: int
    total: int
    seconds: float
    # A rough picture at the latent's size. It is computed when called, with no worker, and may be called later.
    preview: Callable[[], Image] = field(repr=False)


class Events:
    """Subclass it to show progress. Methods are called from several threads and should return quickly."""

    def reading(self, task: str, done: int, total: int) -> None:
        """While a model file is downloaded, converted or hashed, in bytes."""

    def planned(self, plan: Plan) -> None:
        """When the placement is chosen, and after each failover."""
        for reason in plan.reasons:
            log.debug("%s", reason)

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        """The stages are upload (in bytes), probe, load and tiles."""

    def stage_changed(self, stage: str, worker: str, what: str, running: bool) -> None:
        """When read, plan, upload, load, detect, text, encode, sampling, decode or upscale starts, and when it ends."""

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        """An automatic choice with its reason. `worker` is empty where it concerns no single one."""
        log.log(logging.WARNING if warning else logging.DEBUG, "%s", f"{worker}: {text}" if worker else text)

    def sampling(self, picture: int, pictures: int, steps: int) -> None:
        """Before a picture's first step, which can be a minute away on a slow device."""

    def step(self, step: Step) -> None:
        """After each sampling step."""

    def picture(self, picture: Picture) -> None:
        """After each picture of the batch is finished and, if there is an output, saved."""


class Cancellation:
    """Pass one to `Pipeline.generate`. `cancel` then stops the workers' work and makes it raise `Cancelled`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may cancel while the lock is held
        self._event = threading.Event()
        self._callbacks: set[Callable[[], object]] = set()
        self._children: WeakSet[Cancellation] = WeakSet()
        self._parent: Cancellation | None = None

    @property
    def cancelled(self) -> bool:
        return self._event.is_set()

    def cancel(self) -> None:
        """It may be called from any thread and at any time, also before the picture has begun."""
        with self._lock:
            self._event.set()
            callbacks = [*self._callbacks, *(child.cancel for child in self._children)]
        for callback in callbacks:
            callback()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def wait(self, seconds: float) -> None:
        """Sleep, but wake as soon as this is cancelled."""
        self._event.wait(seconds)

    def child(self) -> Cancellation:
        """A cancellation that follows this one, and that can also be cancelled alone."""
        child = Cancellation()
        child._parent = self  # which keeps the chain alive for as long as the child is
        with self._lock:
            self._children.add(child)
            if self.cancelled:
                child.cancel()
        return child

    def attach(self, callback: Callable[[], object]) -> None:
        """The callback is called on `cancel`, or at once if that has happened."""
        with self._lock:
            self._callbacks.add(callback)
            cancelled = self.cancelled
        if cancelled:
            callback()

    def detach(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._callbacks.discard(callback)

    @contextmanager
    def attached(self, callback: Callable[[], object]) -> Iterator[None]:
        self.attach(callback)
        try:
            yield
        finally:
            self.detach(callback)

    @contextmanager
    def holding(self, lock: threading.Lock) -> Iterator[None]:
        """Hold the lock. It raises `Cancelled` if this is cancelled while it waits."""
        while not lock.acquire(timeout=0.05):
            self.check()
        try:
            yield
        finally:
            lock.release()


class Traffic:
    """Counts the bytes of messages, without heartbeats. `sent` includes `weights_sent`."""

    def __init__(self) -> None:
        self.sent = self.received = self.weights_sent = 0
        self.advances = 0  # times that an upload or a load came nearer to its end than it had ever been
        self._left: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def note_left(self, work: Hashable, left: int) -> None:
        with self._lock:
            least = self._left.get(work, left)
            self._left[work] = min(least, left)
            self.advances += left < least

    def add(self, sent: int = 0, received: int = 0, weights_sent: int = 0) -> None:
        with self._lock:
            self.sent += sent
            self.received += received
            self.weights_sent += weights_sent


@dataclass(frozen=True, eq=False)
class Context:
    """It may be used from any thread. Copies made by `child` share everything but the cancellation."""

    events: Events = field(default_factory=Events)
    cancellation: Cancellation = field(default_factory=Cancellation)
    trace: Trace | None = None
    traffic: Traffic = field(default_factory=Traffic)
    clock: StageClock = field(default_factory=StageClock)
    warnings: dict[Problem, None] = field(default_factory=dict)  # an ordered set

    def child(self) -> Context:
        """For a part of the work that can be cancelled without the rest."""
        return replace(self, cancellation=self.cancellation.child())

    @contextmanager
    def active(self) -> Iterator[Context]:
        """While inside, `warn` and `report_reading` on this thread go to this context."""
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)

    @contextmanager
    def stage(self, stage: str, worker: str = "", what: str = "") -> Iterator[None]:
        self.clock.note_stage(stage, worker, running=True)
        self.events.stage_changed(stage, worker, what, True)
        try:
            yield
        finally:
            self.clock.note_stage(stage, worker, running=False)
            self.events.stage_changed(stage, worker, what, False)

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        if stage == "probe":
            self.clock.note_probing(worker, running=done < total)
        self.events.progress(worker, stage, done, total)

    @contextmanager
    def span(self, name: str, track: str = "picture", **details: Any) -> Iterator[None]:
        """Put the coordinator's time inside on the trace, if there is one."""
        start = time.perf_counter()
        try:
            yield
        finally:
            if self.trace:
                self.trace.add(COORDINATOR, track, name, start, time.perf_counter(), **details)


_active: ContextVar[Context | None] = ContextVar("sdnet.context", default=None)


def active_context() -> Context:
    """The context that is active on this thread, or else a new one that only logs."""
    return _active.get() or Context()


def warn(*cause: str | Flag, field: str = "", remedy: str = "", usage: str = "") -> None:
    """Log a warning about the request, once for each context. The arguments are those of `Problem`."""
    problem, warnings = Problem.of(*cause, field=field, remedy=remedy, usage=usage), active_context().warnings
    if problem not in warnings:
        warnings[problem] = None
        log.warning("%s", problem)


def report_reading(task: str, done: int, total: int) -> None:
    """Report slow work on a file, in bytes, such as "hashing model.safetensors". It raises `Cancelled` when asked to.

    The last call for a task has `done` equal to `total`.
    """
    if context := _active.get():
        context.cancellation.check()
        context.events.reading(task, done, total)
