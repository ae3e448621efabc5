"""The pictures that were given to the web page. Each is kept as it came, under its SHA-256."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdnet import pictures
from sdnet.server.gallery import NotFound
from sdnet.server.inputs import MAX_PIXELS
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import write_atomically

MAX_BYTES = 1 << 30
MAX_FILES = 2000
_ID = re.compile(r"[0-9a-f]{64}")


class Uploads:
    """Thread-safe. Beyond its bounds, those that were used longest ago are deleted."""

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES, max_files: int = MAX_FILES) -> None:
        self._folder, self._max_bytes, self._max_files = folder, max_bytes, max_files
        self._lock = threading.Lock()

    def add(self, data: bytes, name: str) -> dict[str, Any]:
        """What the page knows it by. The size is that of the upright picture."""
        width, height = pictures.read_picture(data, f"file “{name}”", alpha=True, max_pixels=MAX_PIXELS).size
        id = hashlib.sha256(data).hexdigest()
        try:
            with self._lock:
                write_atomically(self._folder / id, data)
                self._trim(id)
        except OSError as problem:
            raise SdnetError(f"“{name}” cannot be kept in {self._folder}: {problem.strerror}") from None
        return {"id": id, "name": name, "width": width, "height": height}

    def path(self, id: str, name: str = "that picture") -> Path:
        """This counts as a use."""
        if _ID.fullmatch(id):
            with suppress(FileNotFoundError):
                os.utime(self._folder / id)
                return self._folder / id
        raise NotFound(f"the server no longer has “{name}”; choose it again")

    def _trim(self, newest: str) -> None:
        stats = {}
        for name in filter(_ID.fullmatch, os.listdir(self._folder)):
            with suppress(FileNotFoundError):  # another server may share the folder
                stats[name] = (self._folder / name).stat()
        total = stats.pop(newest).st_size
        for count, name in enumerate(sorted(stats, key=lambda name: -stats[name].st_mtime_ns), 2):
            total += stats[name].st_size
            if total > self._max_bytes or count > self._max_files:
                (self._folder / name).unlink(missing_ok=True)
