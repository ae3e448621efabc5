"""The folder of pictures that the web page shows. The files are the only record, so they can be moved freely."""

from __future__ import annotations

import os
import re
import time
from datetime import datetime
from pathlib import Path

from sdnet import pictures
from sdnet_proto.errors import SdnetError

# Only files that the server named are listed, served or deleted, whatever else the folder holds.
_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-\d{1,20}(?:_\d{1,9})?\.png", re.ASCII)


class NotFound(SdnetError):
    """A picture or a job that is not there, or no longer."""


class Gallery:
    def __init__(self, folder: Path) -> None:
        pictures.check_destination(folder / "picture.png")
        self._folder = folder
        # The page asks for the listing again when this moves, so it must not come back to a value after a restart.
        self.changes = time.time_ns() // 1_000_000

    def add(self, png: bytes, seed: int) -> str:
        name = self._folder / f"{datetime.now():%Y%m%d-%H%M%S-%f}-{seed}.png"
        try:
            return pictures.write_new(name, png).name
        except OSError as problem:
            raise SdnetError(f"the picture cannot be saved in {self._folder}: {problem.strerror}") from None
        finally:
            self.changes += 1

    def names(self) -> list[str]:
        """Newest first."""
        return sorted(filter(_NAME.fullmatch, os.listdir(self._folder) if self._folder.is_dir() else ()), reverse=True)

    def path(self, name: str) -> Path:
        if not _NAME.fullmatch(name) or not (self._folder / name).is_file():
            raise NotFound("the gallery has no such picture")
        return self._folder / name

    def delete(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)
        self.changes += 1
