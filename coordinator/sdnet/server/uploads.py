"""The pictures given to the web page. Each is kept without its metadata, under the SHA-256 that it came with."""

from __future__ import annotations

import hashlib
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdnet import pictures
from sdnet.migrations.queue import OldUploads
from sdnet.server.gallery import NotFound
from sdnet.server.inputs import MAX_PIXELS
from sdnet.server.stripping import stripped
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import make_private_folder
from sdnet_proto.storage import PRIVATE_FILE, write_atomically

MAX_BYTES = 1 << 30
MAX_FILES = 2000
_ID = re.compile(r"[0-9a-f]{64}")
_TICK_NS = 1000  # some file systems round finer times


class Uploads:
    """It is thread-safe. Beyond its bounds, the uploads that were used longest ago are deleted."""

    def __init__(self, root: Path, max_bytes: int = MAX_BYTES, max_files: int = MAX_FILES) -> None:
        self.folder = root / "v2"
        self._root = root
        self._max_bytes = max_bytes
        self._max_files = max_files
        self._old = OldUploads(root, self._keep_migrated)
        self.folders = (self.folder, self._old.folder)  # all that may hold uploads
        self._lock = threading.Lock()
        if root.is_dir():
            make_private_folder(root)
        times = [status.st_mtime_ns for folder in self.folders for status in _files(folder).values()]
        self._last_use = max(times, default=0)

    def add(self, data: bytes, name: str) -> dict[str, Any]:
        """Keep a picture, and return what the page knows it by. The size is that of the upright picture."""
        width, height = pictures.read_picture(data, f"file “{name}”", alpha=True, max_pixels=MAX_PIXELS).size
        id = hashlib.sha256(data).hexdigest()
        kept = stripped(data)
        try:
            with self._lock:
                self._write(id, kept)
                self._mark_used(self.folder / id)
                self._trim(id)
        except OSError as problem:
            raise SdnetError(f"“{name}” cannot be kept in {self.folder}: {problem.strerror}") from None
        return {"id": id, "name": name, "width": width, "height": height}

    def path(self, id: str, name: str = "that picture") -> Path:
        """Return an upload's file. This counts as a use."""
        if _ID.fullmatch(id):
            unmoved = self._old.move(id)
            path = self.folder / id if (self.folder / id).is_file() else unmoved
            if path:
                with self._lock:
                    self._mark_used(path)
                return path
        raise NotFound(f"the server no longer has “{name}”", remedy="choose it again")

    def migrate(self, stop: threading.Event) -> None:
        self._old.move_all(stop)

    def _keep_migrated(self, id: str, data: bytes, last_use: int) -> None:
        if self._write(id, stripped(data)):
            os.utime(self.folder / id, ns=(last_use, last_use))

    def _write(self, id: str, data: bytes) -> bool:
        """Return False if it is there already, which needs no room on the disk."""
        if (self.folder / id).exists():
            return False
        make_private_folder(self._root)
        write_atomically(self.folder / id, data, mode=PRIVATE_FILE)
        return True

    def _mark_used(self, path: Path) -> None:
        """The times only ever rise, or after the clock went back the newest uploads would be the first to go."""
        self._last_use = max(time.time_ns(), self._last_use + _TICK_NS)
        with suppress(OSError):
            os.utime(path, ns=(self._last_use, self._last_use))

    def _trim(self, newest: str) -> None:
        stats = _files(self.folder)
        total = stats.pop(newest).st_size
        for count, name in enumerate(sorted(stats, key=lambda name: -stats[name].st_mtime_ns), 2):
            total += stats[name].st_size
            if total > self._max_bytes or count > self._max_files:
                (self.folder / name).unlink(missing_ok=True)


def _files(folder: Path) -> dict[str, os.stat_result]:
    stats = {}
    with suppress(OSError):
        for name in filter(_ID.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):  # another server may share the folder
                stats[name] = (folder / name).stat()
    return stats
