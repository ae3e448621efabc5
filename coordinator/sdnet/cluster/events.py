"""What a picture tells its caller on the way."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdnet.planning import Plan

log = logging.getLogger("sdnet.cluster")


class Events:
    """Subclass it to show progress. Methods are called from several threads and should return quickly."""

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        """The stages are upload (in bytes), probe, load and tiles."""

    def stage_changed(self, stage: str, worker: str, what: str, running: bool) -> None:
        """When read, plan, upload, load, text, encode, sampling, decode or upscale starts, and when it ends."""

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        """An automatic choice with its reason. `worker` is empty where it concerns no single one."""
        log.log(logging.WARNING if warning else logging.DEBUG, "%s", f"{worker}: {text}" if worker else text)

    def planned(self, plan: Plan) -> None:
        for reason in plan.reasons:
            log.debug("%s", reason)


@contextmanager
def in_stage(events: Events, stage: str, worker: str = "", what: str = "") -> Iterator[None]:
    events.stage_changed(stage, worker, what, True)
    try:
        yield
    finally:
        events.stage_changed(stage, worker, what, False)
