"""Where a weight's bytes lie, with the means to tell that the file has changed since they were checked."""

from __future__ import annotations

import os
from typing import NamedTuple

Stamp = tuple[int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class WeightFile(NamedTuple):
    path: str
    offset: int
    length: int
    stamp: Stamp

    def unchanged(self) -> bool:
        try:
            return stamp_of(os.stat(self.path)) == self.stamp and self.offset + self.length <= self.stamp[0]
        except OSError:
            return False
