"""Hashes whole files, and notices when a file that sdnet keeps has been damaged or deleted.

A file is hashed again only when its stamp (size and times) has changed, so a warm start reads nothing.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

from sdnet.context import report_reading, warn
from sdnet.files.stand_ins import not_downloaded, remote_behind
from sdnet_proto.home import home
from sdnet_proto.sizes import MIB
from sdnet_proto.storage import write_atomically

VERSION = 1
Stamp = list[int]

# Less than this is hashed in milliseconds, so it gets neither a record nor a progress bar.
WORTH_REMEMBERING = 16 * MIB
_SETTLED_SECONDS = 2.0  # FAT keeps times no finer


def stamp_of(path: Path) -> Stamp:
    """The change time is included, because models of a family have one size and a copy can keep its other time."""
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def lasting_stamp(status: os.stat_result) -> tuple[int, ...] | None:
    """A stamp that any later write changes. It is None for a file so new that a write might leave its times alone."""
    if abs(time.time() - status.st_ctime) < _SETTLED_SECONDS or abs(time.time() - status.st_mtime) < _SETTLED_SECONDS:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def sha256_of(path: Path, task: str = "") -> str:
    """With a `task`, progress through a large file is reported under that name."""
    if remote_behind(path):
        raise not_downloaded(path)
    digest = hashlib.sha256()
    size = path.stat().st_size
    with open(path, "rb") as file:
        while block := file.read(16 * MIB):
            digest.update(block)
            if task and size > 16 * MIB:
                report_reading(task, file.tell(), size)
    return digest.hexdigest()


def name_for_path(path: Path) -> str:
    """Return a file name for the records that sdnet keeps about this path."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def read_record(file: Path) -> object:
    """Read a JSON file. Return None if it is missing or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def write_record(file: Path, record: object) -> None:
    with suppress(OSError):  # a read-only home costs only time
        write_atomically(file, json.dumps(record).encode())


def note_download(path: Path, sha256: str, origin: str = "") -> None:
    """Record that the file has just been checked against this hash, which is then its fingerprint too."""
    stamp = stamp_of(path)
    write_record(_record_of(path), {"expected": sha256, "found": sha256, "stamp": stamp, "origin": origin})
    _note_fingerprint(path.resolve(), stamp, sha256)


def origin_of(path: Path) -> str:
    """Return the origin that `note_download` was given, unless the file has changed since."""
    match read_record(_record_of(path)):
        case {"origin": str(origin), "stamp": stamp} if stamp == stamp_of(path):
            return origin
    return ""


def is_intact(path: Path, expected: str = "") -> bool:
    """Whether a download still has the bytes that it arrived with. A file with no record is trusted and recorded."""
    if not path.is_file():
        return False
    stamp = stamp_of(path)
    match read_record(_record_of(path)):
        case {"expected": str(noted), "found": str(found), "stamp": noted_stamp}:
            expected = expected or noted
            if noted_stamp == stamp:
                return found == expected
    found = sha256_of(path, f"checking {path.name}")
    expected = expected or found
    write_record(_record_of(path), {"expected": expected, "found": found, "stamp": stamp})
    if found != expected:
        warn(f"{path} has been damaged since it was downloaded")
    return found == expected


def _record_of(path: Path) -> Path:
    return home() / "hashes" / f"v{VERSION}" / "downloads" / f"{name_for_path(path.absolute())}.json"


def _fingerprint_of(path: Path) -> Path:
    return home() / "fingerprints" / f"v{VERSION}" / f"{name_for_path(path)}.json"


def _note_fingerprint(path: Path, stamp: Stamp, sha256: str) -> None:
    if stamp[0] >= WORTH_REMEMBERING:
        write_record(_fingerprint_of(path), {"stamp": stamp, "sha256": sha256})


class Watch:
    """The converted tensors and downloads that a model was loaded from, with their stamps at that time."""

    def __init__(self) -> None:
        self.stamps: dict[Path, Stamp] = {}

    @property
    def has_stand_ins(self) -> bool:
        return any(map(remote_behind, self.stamps))

    def has_changed(self) -> bool:
        try:
            return any(stamp_of(path) != stamp for path, stamp in self.stamps.items())
        except OSError:
            return True


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching() -> Iterator[Watch]:
    """Collect the files that this thread passes to `relies_on` inside the block."""
    watch = Watch()
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        _watch.reset(token)


def relies_on(path: Path) -> None:
    if watch := _watch.get():
        with suppress(OSError):  # reading the file reports it
            watch.stamps[path] = stamp_of(path)


class _HashedFile:
    """One version of one file. Threads that ask for its hash at the same time wait for the first."""

    def __init__(self, path: Path, stamp: tuple[int, ...]) -> None:
        self._path = path
        self._stamp = list(stamp)
        self._lock = threading.Lock()
        self._digest = ""

    def digest(self) -> str:
        with self._lock:
            self._digest = self._digest or self._recall_or_hash()
            return self._digest

    def _recall_or_hash(self) -> str:
        match read_record(_fingerprint_of(self._path)):
            case {"stamp": self._stamp, "sha256": str(digest)} if digest:
                return digest
        digest = sha256_of(self._path, f"checking {self._path.name}")
        _note_fingerprint(self._path, self._stamp, digest)
        return digest


_hashed = lru_cache(maxsize=1024)(_HashedFile)


def remembered_sha256(path: Path) -> str:
    """Return the SHA-256 of a whole file, which is remembered until the file changes. It may raise OSError."""
    return _hashed(path.resolve(), tuple(stamp_of(path))).digest()
