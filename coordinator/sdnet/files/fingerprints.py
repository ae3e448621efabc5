"""The SHA-256 of a whole file, remembered until the file changes."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sdnet.files.digests import WORTH_REMEMBERING
from sdnet.files.progress import Progress, silent
from sdnet_proto.home import home
from sdnet_proto.sizes import MIB
from sdnet_proto.storage import write_atomically

VERSION = 1


class _Hashed:
    """One version of one file. Threads that ask together wait for the first."""

    def __init__(self, path: Path, stamp: tuple[int, ...]) -> None:
        self._path, self._stamp = path, list(stamp)
        self._lock = threading.Lock()
        self._digest = ""

    def digest(self, progress: Progress) -> str:
        with self._lock:
            self._digest = self._digest or self._remembered() or self._read(progress)
            return self._digest

    @property
    def _note(self) -> Path:
        name = hashlib.sha256(os.fsencode(self._path)).hexdigest()[:32]
        return home() / "fingerprints" / f"v{VERSION}" / f"{name}.json"

    def _remembered(self) -> str:
        with suppress(OSError, ValueError):
            match json.loads(self._note.read_bytes()):
                case {"stamp": self._stamp, "sha256": str(digest)}:
                    return digest
        return ""

    def _read(self, progress: Progress) -> str:
        size, digest = self._stamp[0], hashlib.sha256()
        is_large = size >= WORTH_REMEMBERING
        with open(self._path, "rb", buffering=0) as file:
            while block := file.read(8 * MIB):
                digest.update(block)
                if is_large:
                    progress(f"checking {self._path.name}", min(file.tell(), size), size)
        if is_large:
            with suppress(OSError):  # a read-only home costs only time
                write_atomically(self._note, json.dumps({"stamp": self._stamp, "sha256": digest.hexdigest()}).encode())
        return digest.hexdigest()


_hashed = lru_cache(maxsize=1024)(_Hashed)


def sha256_of(path: Path, progress: Progress = silent) -> str:
    """Raises OSError."""
    status = path.stat()
    return _hashed(path.resolve(), (status.st_size, status.st_mtime_ns, status.st_ctime_ns)).digest(progress)
