"""The folder that the server saves its pictures in, and the finished pictures that wait for it."""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sdnet import pictures
from sdnet.jobs import Busy
from sdnet.library.facts import SERVERS_NAME
from sdnet.server.job_store import JobStore, WaitingFile
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import make_private_folder
from sdnet_proto.sizes import MIB
from sdnet_proto.storage import PRIVATE_FILE, write_atomically

_LAST_STAMP = 10**20 - 1
log = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 256 * MIB


class NotFound(SdnetError):
    """A picture or a job that is not there, or no longer."""


class Gallery:
    def __init__(self, folder: Path, private: bool = False) -> None:
        """A folder that is `private` is closed to the machine's other users."""
        pictures.check_destination(folder / "picture.png")
        self.folder = folder
        self.on_added: Callable[[str], None] = lambda name: None
        self._private = private
        self._last_stamp: int | None = None
        if private and folder.is_dir():
            make_private_folder(folder)

    def add(self, png: bytes, seed: int) -> str:
        """Save a picture and return its name. It raises OSError if the folder cannot be written."""
        if self._private:
            make_private_folder(self.folder)
        name = pictures.write_new(self.folder / f"{self._next_stamp()}-{seed}.png", png).name
        self.on_added(name)
        return name

    def _next_stamp(self) -> str:
        """Return the time. If the clock has gone back, return one just after the newest picture's."""
        stamp = int(f"{datetime.now():%Y%m%d%H%M%S%f}")
        if self._last_stamp is None:  # only once, since the folder may hold very many
            self._last_stamp = int("".join(next(iter(self.names()), "0").split("-")[:3]))
        self._last_stamp = stamp = max(stamp, self._last_stamp + 1)
        digits = f"{min(stamp, _LAST_STAMP):020}"
        return f"{digits[:8]}-{digits[8:14]}-{digits[14:]}"

    def names(self) -> list[str]:
        """Return the names that a server gave, newest first."""
        with suppress(OSError):
            return sorted(filter(SERVERS_NAME.fullmatch, os.listdir(self.folder)), reverse=True)
        return []


@dataclass
class _WaitingPicture:
    file: WaitingFile
    png: bytes | None = None  # until it has been written to that file

    def read(self) -> bytes:
        return self.png or self.file.path.read_bytes()


class GalleryBacklog:
    """Finished pictures on their way to the gallery, which may be full, read-only or gone for a while.

    What the gallery cannot take waits in the queue's folder, or in memory if that is full too. It is thread-safe.
    """

    def __init__(self, gallery: Gallery, store: JobStore, ids: Iterator[int]) -> None:
        self._gallery = gallery
        self._store = store
        self._ids = ids
        self._waiting = deque(map(_WaitingPicture, store.waiting_files()))
        self._callbacks: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self.problem = ""  # why the gallery refused the last picture, as the system words it

    def add(self, png: bytes, seed: int) -> None:
        with self._lock:
            self._waiting.append(_WaitingPicture(self._store.waiting_file(next(self._ids), seed), png))
        self.flush()

    def when_on_disk(self, callback: Callable[[], None]) -> None:
        """Call `callback` once no picture is in memory alone, which is usually at once."""
        with self._lock:
            self._callbacks.append(callback)
            self._call_back()

    def flush(self) -> None:
        """Move as many pictures to the gallery as it takes, in their order."""
        with self._lock:
            try:
                while self._waiting:
                    self._deliver(self._waiting[0])
                    self._waiting.popleft()
                self.problem = ""
            except OSError as problem:
                self.problem = problem.strerror or str(problem)
                self._spool()
            self._call_back()

    def check_room(self) -> None:
        with self._lock:
            held = sum(len(each.png) for each in self._waiting if each.png)
        if held > MAX_MEMORY_BYTES:
            raise Busy(f"busy: the gallery cannot be written ({self.problem}), and too many pictures wait for it")

    def close(self) -> None:
        """Pictures that are still in memory alone go to the system's temporary folder, which is often another disk."""
        self.flush()
        pictures = {each.file.path.name: each.png for each in self._waiting if each.png}
        if not pictures:
            return
        try:
            folder = Path(tempfile.mkdtemp(prefix="sdnet-"))
            for name, png in pictures.items():
                write_atomically(folder / name, png)
            log.warning("the pictures that the gallery could not take were saved in %s", folder)
        except OSError as problem:
            log.error("the pictures that the gallery could not take cannot be saved anywhere: %s", problem.strerror)

    def _deliver(self, picture: _WaitingPicture) -> None:
        try:
            png = picture.read()
        except FileNotFoundError:  # the user has moved it
            return
        self._gallery.add(png, picture.file.seed)
        with suppress(OSError):
            picture.file.path.unlink()

    def _spool(self) -> None:
        with suppress(OSError):
            for picture in self._waiting:
                if picture.png:
                    write_atomically(picture.file.path, picture.png, mode=PRIVATE_FILE)
                    picture.png = None

    def _call_back(self) -> None:
        if not any(each.png for each in self._waiting):
            callbacks, self._callbacks = self._callbacks, []
            for callback in callbacks:
                callback()
