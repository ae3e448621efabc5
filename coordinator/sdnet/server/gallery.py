"""The folder of pictures that the web page shows. The files are the only record, so they can be moved freely."""

from __future__ import annotations

import os
import re
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from sdnet import pictures
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import make_private_folder

# Only files that the server named are listed, served or deleted, whatever else the folder holds.
_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-\d{1,20}(?:_\d{1,9})?\.png", re.ASCII)
_LAST_STAMP = 10**20 - 1


class NotFound(SdnetError):
    """A picture or a job that is not there, or no longer."""


class Gallery:
    def __init__(self, folder: Path, private: bool = False) -> None:
        """A folder that is `private` is closed to the machine's other users."""
        pictures.check_destination(folder / "picture.png")
        self.folder, self._private = folder, private
        if private and folder.is_dir():
            make_private_folder(folder)
        # The page asks for the listing again when this moves, so it must not come back to a value after a restart.
        self.changes = secrets.randbits(48)

    def add(self, png: bytes, seed: int) -> str:
        """Raises OSError."""
        if self._private:
            make_private_folder(self.folder)
        name = pictures.write_new(self.folder / f"{self._next_stamp()}-{seed}.png", png).name
        self.changes += 1
        return name

    def _next_stamp(self) -> str:
        """The time, or just after the newest picture's if the clock has gone back. The names then keep their order."""
        stamp = int(f"{datetime.now():%Y%m%d%H%M%S%f}")
        if names := self.names():
            newest = int("".join(names[0].split("-")[:3]))
            # Browsers cache pictures by name, and a step of 1 would give a deleted picture's name to the next one.
            stamp = max(stamp, newest + 1 + secrets.randbelow(10_000))
        digits = f"{min(stamp, _LAST_STAMP):020}"
        return f"{digits[:8]}-{digits[8:14]}-{digits[14:]}"

    def names(self) -> list[str]:
        """Newest first."""
        with suppress(OSError):
            return sorted(filter(_NAME.fullmatch, os.listdir(self.folder)), reverse=True)
        return []

    def path(self, name: str) -> Path:
        if not _NAME.fullmatch(name) or not (self.folder / name).is_file():
            raise NotFound("the gallery has no such picture")
        return self.folder / name

    def delete(self, name: str) -> None:
        try:
            self.path(name).unlink(missing_ok=True)
        except OSError as problem:
            raise SdnetError(f"the picture cannot be deleted: {problem.strerror}") from None
        self.changes += 1
