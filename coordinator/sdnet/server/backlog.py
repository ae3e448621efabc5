"""Finished pictures on their way to the gallery, which may be full, read-only or gone for a while."""

from __future__ import annotations

import logging
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sdnet.farm import Busy
from sdnet.server.gallery import Gallery
from sdnet.server.store import Store
from sdnet_proto.sizes import MIB
from sdnet_proto.storage import PRIVATE_FILE, write_atomically

log = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 256 * MIB


@dataclass
class _Waiting:
    path: Path  # its place in the queue's folder
    png: bytes | None = None  # until it has been written there

    @property
    def seed(self) -> int:
        return int(self.path.stem.rpartition("-")[2])

    def read(self) -> bytes:
        return self.png or self.path.read_bytes()


class Backlog:
    """Thread-safe. What the gallery cannot take waits in the queue's folder, or in memory if that is full too."""

    def __init__(self, gallery: Gallery, store: Store, ids: Iterator[int]) -> None:
        self._gallery, self._store, self._ids = gallery, store, ids
        self._waiting = deque(map(_Waiting, store.unsaved_pictures()))
        self._callbacks: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self.problem = ""  # why the gallery refused the last picture, as the system words it

    def add(self, png: bytes, seed: int) -> None:
        with self._lock:
            self._waiting.append(_Waiting(self._store.unsaved_picture(next(self._ids), seed), png))
        self.flush()

    def when_on_disk(self, callback: Callable[[], None]) -> None:
        """Call it once no picture is in memory alone, which is usually at once."""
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
        pictures = {each.path.name: each.png for each in self._waiting if each.png}
        if not pictures:
            return
        try:
            folder = Path(tempfile.mkdtemp(prefix="sdnet-"))
            for name, png in pictures.items():
                write_atomically(folder / name, png)
            log.warning("the pictures that the gallery could not take were saved in %s", folder)
        except OSError as problem:
            log.error("the pictures that the gallery could not take cannot be saved anywhere: %s", problem.strerror)

    def _deliver(self, picture: _Waiting) -> None:
        try:
            png = picture.read()
        except FileNotFoundError:  # the user has moved it
            return
        self._gallery.add(png, picture.seed)
        with suppress(OSError):
            picture.path.unlink()

    def _spool(self) -> None:
        with suppress(OSError):
            for picture in self._waiting:
                if picture.png:
                    write_atomically(picture.path, picture.png, mode=PRIVATE_FILE)
                    picture.png = None

    def _call_back(self) -> None:
        if not any(each.png for each in self._waiting):
            callbacks, self._callbacks = self._callbacks, []
            for callback in callbacks:
                callback()
