"""The SHA-256 of a whole file, remembered until the file changes."""

from __future__ import annotations

import threading
from functools import lru_cache
from pathlib import Path

from sdnet.files.digests import WORTH_REMEMBERING
from sdnet.files.integrity import name_for_path, read_record, sha256_of, stamp_of, write_record
from sdnet_proto.home import home

VERSION = 1


class _Hashed:
    """One version of one file. Threads that ask together wait for the first."""

    def __init__(self, path: Path, stamp: tuple[int, ...]) -> None:
        self._path, self._stamp = path, list(stamp)
        self._lock = threading.Lock()
        self._digest = ""

    def digest(self) -> str:
        with self._lock:
            self._digest = self._digest or self._recall_or_hash()
            return self._digest

    def _recall_or_hash(self) -> str:
        record = home() / "fingerprints" / f"v{VERSION}" / f"{name_for_path(self._path)}.json"
        match read_record(record):
            case {"stamp": self._stamp, "sha256": str(digest)} if digest:
                return digest
        digest = sha256_of(self._path)
        if self._stamp[0] >= WORTH_REMEMBERING:
            write_record(record, {"stamp": self._stamp, "sha256": digest})
        return digest


_hashed = lru_cache(maxsize=1024)(_Hashed)


def remembered_sha256(path: Path) -> str:
    """Raises OSError."""
    return _hashed(path.resolve(), tuple(stamp_of(path))).digest()
