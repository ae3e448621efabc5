"""What a run tells its caller: progress, failures and totals."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)


@dataclass
class BatchTotals:
    drawn: int = 0
    kept: int = 0  # finished by an earlier run, whatever their verdict
    failed: int = 0
    replaced: int = 0  # moved to earlier/
    postponed: int = 0  # new or edited, and left alone by a redo
    protected: list[str] = field(default_factory=list)  # marked as kept, though their rows have changed
    rejects: list[str] = field(default_factory=list)  # still marked as rejected at the end
    unlisted_rejects: list[str] = field(default_factory=list)  # those that no row asks for
    by_worker: dict[str, int] = field(default_factory=dict)
    manifest: Path | None = None


class BatchListener:
    """Its methods are called on the thread that runs the batch."""

    def opened(self, identity: str) -> None:
        """The folder is locked. `identity` tells its journal from any other."""

    def progress(self, totals: BatchTotals, activity: Callable[[], str]) -> None:
        """This is called after each picture, and a few times a second."""

    def failed(self, line: int, message: str) -> None:
        """A row, or one picture of it, cannot be drawn. The rest go on."""


def explained(error: BaseException) -> str:
    """A message for any error, since one row that meets a bug must not end a night's work."""
    if isinstance(error, SdnetError | OSError):
        return str(error)
    log.debug("the error came from here", exc_info=error)
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    return f"{error!r:.300}; -v shows where"
