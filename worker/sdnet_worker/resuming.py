"""Calls that outlast their connection. A phone's step may take longer than its Wi-Fi stays up."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np

from sdnet_proto.errors import Cancelled
from sdnet_worker.supervisor import DeviceCaller

RESULT_SECONDS = 30.0  # a result is kept this long for a coordinator that may not have got it
WORTH_KEEPING_SECONDS = 0.5  # a quicker call is simply made again, so a fast card's results do not pile up
T = TypeVar("T")


class _ResumableCall(DeviceCaller):
    """It reports to the newest caller that still wants it, and stops when none does."""

    def __init__(self, first: DeviceCaller) -> None:
        self.callers = [first]
        self.outcome: Future[Any] = Future()
        self.expiry = math.inf
        self._stages: dict[str, tuple[int, int]] = {}
        self._warnings: list[str] = []

    def join(self, caller: DeviceCaller) -> None:
        """Add a caller, and repeat to it the warnings and progress that may have been lost with the last connection."""
        self.callers.append(caller)
        for text in list(self._warnings):
            caller.decision(text, True)
        for stage in list(self._stages):
            caller.progress(stage, *self._stages[stage])

    @property
    def has_reported(self) -> bool:
        return bool(self._stages or self._warnings)

    def _present(self) -> DeviceCaller:
        return next((caller for caller in reversed(self.callers) if not caller.has_left()), self.callers[-1])

    def started(self) -> None:
        self.callers[0].started()

    def progress(self, stage: str, done: int, total: int) -> None:
        self._stages[stage] = done, total
        self._present().progress(stage, done, total)

    def decision(self, text: str, warning: bool = False) -> None:
        if warning:
            self._warnings.append(text)
        self._present().decision(text, warning)

    def input(self, name: str, seconds: float) -> np.ndarray | None:
        return self._present().input(name, seconds)

    def wants_to_stop(self) -> bool:
        return self._present().wants_to_stop()

    def wants_to_pause(self) -> bool:
        return self._present().wants_to_pause()


class ResumableCalls:
    """The calls that are under way or lately finished. A repeated call waits for the first one's result."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, _ResumableCall] = {}
        self._lock = threading.Lock()

    def run(
        self, key: Hashable, caller: DeviceCaller, work: Callable[[DeviceCaller], T], on_resumed: Callable[[], None]
    ) -> T:
        """The result of `work`, which is done only if no call with this key is under way or lately finished."""
        while True:
            own = _ResumableCall(caller)
            with self._lock:
                call = self._calls.setdefault(key, own)
            try:
                return self._lead(key, call, work) if call is own else self._follow(call, caller, on_resumed)
            except Cancelled:
                if caller.wants_to_stop():  # or else it was stopped for another caller's reasons
                    raise

    def _lead(self, key: Hashable, call: _ResumableCall, work: Callable[[DeviceCaller], T]) -> T:
        began = time.monotonic()
        try:
            result = work(call)
        except BaseException as error:
            self._settle(key, call, keep=False)
            call.outcome.set_exception(error)
            raise
        self._settle(key, call, keep=call.has_reported or time.monotonic() - began > WORTH_KEEPING_SECONDS)
        call.outcome.set_result(result)
        return result

    def _settle(self, key: Hashable, call: _ResumableCall, keep: bool) -> None:
        with self._lock:
            if keep:
                call.expiry = time.monotonic() + RESULT_SECONDS
            else:
                del self._calls[key]

    @staticmethod
    def _follow(call: _ResumableCall, caller: DeviceCaller, on_resumed: Callable[[], None]) -> Any:
        call.join(caller)
        if not call.outcome.done():
            on_resumed()
        while not wait([call.outcome], 0.1).done:
            if caller.has_left():
                raise Cancelled
        return call.outcome.result()

    def forget(self, key: Hashable) -> None:
        with self._lock:
            if (call := self._calls.get(key)) and call.outcome.done():
                del self._calls[key]

    def expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._calls = {key: call for key, call in self._calls.items() if call.expiry > now}
