"""Weights on disk, each in a file named by its SHA-256. Several workers may share the folder."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import logging
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from sdnet_proto.errors import GraphError
from sdnet_proto.failures import CacheFull, ProtocolError
from sdnet_proto.home import make_private_folder
from sdnet_proto.sizes import MIB, format_size
from sdnet_worker.files import Stamp, WeightFile, stamp_of
from sdnet_worker.labels import Labels

LAYOUT = "v1"  # another layout gets a folder of its own, so no release misreads another's files
FREE_SHARE = 0.75  # of the space that a cache with no fixed limit could have
_COARSEST_CLOCK_NS = 2 * 10**9  # FAT's: a second change this soon may leave a folder's time as it was
_ENTRY = re.compile(r"([0-9a-f]{64})(\.partial)?")
_WRITING = re.compile(r"([0-9a-f]{64})\.([0-9]{1,9})-[0-9a-f]+")
_REMEDY = "free some space, or move it with SDNET_HOME or the worker's --cache-dir"
log = logging.getLogger(__name__)


class Contents(NamedTuple):
    names: Collection[str]  # unchecked
    nbytes: int
    labels: list[str]  # those whose weights are all here


class WeightCache:
    """A file is hashed once by each worker process, and again if its size or modification time changes.

    That also catches a write that a power cut lost, so nothing here waits for the disk.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        """With no `limit`, it follows the free space."""
        self._limit = limit
        self._folder = folder / LAYOUT
        self._labels = Labels(self._folder / "labels")
        self._checked: dict[str, Stamp] = {}
        self._pins: dict[object, Collection[str]] = {}
        self._promised = 0  # to uploads that are under way
        self._listing: tuple[tuple[int, ...], Contents] | None = None
        self._lock = threading.Lock()
        self._adopt_orphans()

    @property
    def limit(self) -> int:
        if self._limit is not None:
            return self._limit
        existing = next(folder for folder in self.path("x").absolute().parents if folder.exists())
        return int((shutil.disk_usage(existing).free + self.contents().nbytes) * FREE_SHARE)

    def create(self) -> None:
        with _disk_errors():
            # The user may have named a folder that holds other things, so one that exists keeps its permissions.
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            make_private_folder(self._folder)

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def find(self, digest: str, size: int, on_damage: Callable[[], None] = lambda: None) -> WeightFile | None:
        """The checked entry. A damaged one is removed."""
        path = self.path(digest)
        try:
            status = path.stat()
            if self._checked.get(digest) != stamp_of(status):
                with open(path, "rb") as file:
                    sound = hashlib.file_digest(file, "sha256").hexdigest() == digest
                if not sound:
                    raise OSError(errno.EIO, "wrong hash")
                self._checked[digest] = stamp_of(status)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            self._remove(path)
            on_damage()
            return None
        if status.st_size != size:
            raise GraphError(f"the weight {digest[:12]} has {status.st_size} bytes, not {size}")
        with contextlib.suppress(OSError):  # the time of last use, which many disks do not keep by themselves
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
        return WeightFile(str(path), 0, size, stamp_of(status))

    def resume_offset(self, digest: str, size: int) -> int:
        try:
            have = self.path(f"{digest}.partial").stat().st_size
        except OSError:
            return 0
        return have if have < size else 0

    @contextlib.contextmanager
    def pinned(self, digests: Collection[str]) -> Iterator[None]:
        """Keep these entries from being evicted."""
        pin = object()
        self._pins[pin] = digests
        try:
            yield
        finally:
            del self._pins[pin]

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[Callable[[int], None]]:
        """Evict the entries used longest ago until `size` more bytes fit. Gives a function to count bytes written."""
        with self._lock, _disk_errors():
            self.create()
            self._evict(size)
            self._promised += size
        left = size

        def written(count: int) -> None:
            nonlocal left
            with self._lock:
                count = min(count, left)
                left, self._promised = left - count, self._promised - count

        try:
            yield written
        finally:
            written(left)

    def _pinned(self) -> set[str]:
        return {digest for digests in list(self._pins.values()) for digest in digests}

    def _evict(self, size: int) -> None:
        self._adopt_orphans()
        entries, pinned, limit = self._entries(), self._pinned(), self.limit
        spare = sorted(
            (status.st_atime_ns, name, status.st_size)
            for name, status in entries.items()
            if (match := _ENTRY.fullmatch(name)) and match[1] not in pinned
        )
        used, evictable = sum(status.st_size for status in entries.values()), sum(entry[2] for entry in spare)
        disk = shutil.disk_usage(self._folder)
        # A phone with no space at all stops working. A small upload need not leave much, or it would never be made.
        free = disk.free - min(512 * MIB, disk.total // 20, 8 * size)
        over_limit, over_disk = used + self._promised + size - limit, self._promised + size - free
        if over_limit > evictable:
            needed = format_size(limit + over_limit - evictable)
            raise CacheFull(
                f"the weights need {needed} of cache and the limit is {format_size(limit)}; "
                "give the worker a larger --cache-size"
            )
        if over_disk > evictable:
            raise CacheFull(f"the disk is full: the weights need {format_size(over_disk - evictable)} more; {_REMEDY}")
        excess = max(over_limit, over_disk)
        for _, name, entry_size in spare:
            if excess <= 0:
                break
            self._remove(self.path(name))
            excess -= entry_size

    def _entries(self) -> dict[str, os.stat_result]:
        entries = {}
        with contextlib.suppress(OSError), os.scandir(self._folder) as listing:
            for entry in listing:
                if _ENTRY.fullmatch(entry.name) or _WRITING.fullmatch(entry.name):
                    with contextlib.suppress(OSError):  # another worker may be evicting
                        entries[entry.name] = entry.stat()
        return entries

    def _remove(self, path: Path) -> None:
        self._checked.pop(path.name, None)
        with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
            path.unlink()

    def _adopt_orphans(self) -> None:
        """Let what a killed worker was writing be resumed."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if (match := _WRITING.fullmatch(name)) and not psutil.pid_exists(int(match[2])):
                    os.replace(self.path(name), self.path(f"{match[1]}.partial"))

    def receive(self, digest: str, size: int, offset: int) -> Arrival:
        return Arrival(self, digest, size, offset)

    def mark_checked(self, digest: str) -> None:
        self._checked[digest] = stamp_of(self.path(digest).stat())

    def label(self, label: str, digests: Collection[str]) -> None:
        """Remember what people call these weights."""
        self._labels.add(label, digests, lambda digest: self.path(digest).exists())

    def _models(self) -> dict[str, dict[str, int]]:
        """Each one's entries with their sizes. Those that no label names, such as unfinished ones, are under ""."""
        sizes, models = {name: status.st_size for name, status in self._entries().items()}, dict[str, dict[str, int]]()
        for label in self._labels:
            models.setdefault(label.model, {}).update({name: sizes[name] for name in label.digests & sizes.keys()})
        named = {name for own in models.values() for name in own}
        models[""] = {name: size for name, size in sizes.items() if name not in named and _ENTRY.fullmatch(name)}
        return {model: own for model, own in sorted(models.items()) if own}

    def by_model(self) -> dict[str, int]:
        """A weight that two models share counts for each."""
        return {model: sum(own.values()) for model, own in self._models().items()}

    def free(self, model: str) -> int:
        """Gives the bytes freed. What is in use stays, and so does what another model shares."""
        with self._lock:
            models = self._models()
            own = models.pop(model, {})
            kept = self._pinned().union(*models.values())
            spare = [name for name in own if name.removesuffix(".partial") not in kept]
            for path in [*map(self.path, spare), *(label.path for label in self._labels if label.model == model)]:
                self._remove(path)
            return sum(own[name] for name in spare if not self.path(name).exists())

    def contents(self) -> Contents:
        """Planning asks for this before each picture, so the folder is read again only when it has changed."""
        times = tuple(_modified(folder) for folder in (self._folder, self._labels.folder))
        if self._listing and self._listing[0] == times:
            return self._listing[1]
        settled = time.time_ns() - max(times) > _COARSEST_CLOCK_NS
        entries = self._entries()
        labels = [label.text for label in self._labels if label.digests <= entries.keys()]
        contents = Contents(entries.keys(), sum(status.st_size for status in entries.values()), sorted(labels))
        self._listing = (times, contents) if settled else None
        return contents


def _modified(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return 0


class Arrival:
    """One weight on its way in. It is written under a private name, so two senders never mix their bytes."""

    def __init__(self, cache: WeightCache, digest: str, size: int, offset: int) -> None:
        self.digest, self.offset = digest, offset
        self._cache, self._size = cache, size
        self._partial = cache.path(f"{digest}.partial")
        self._private = cache.path(f"{digest}.{os.getpid()}-{secrets.token_hex(4)}")
        with _disk_errors():
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._partial, self._private)
            self._file = open(self._private, "a+b", buffering=0)  # noqa: SIM115
            try:
                # If another sender took the beginning meanwhile, zeros stand in for it and the hash will not match.
                self._file.truncate(offset)
                self._file.seek(0)
                self._hash = hashlib.file_digest(self._file, "sha256") if offset else hashlib.sha256()
            except OSError:
                self.suspend()
                raise

    @property
    def complete(self) -> bool:
        return self.offset == self._size

    def write(self, offset: int, data: bytes) -> None:
        if offset != self.offset or not 0 < len(data) <= self._size - offset:
            raise ProtocolError(f"the pieces of the weight {self.digest[:12]} do not make its {self._size} bytes")
        rest = memoryview(data)
        with _disk_errors():
            while rest:
                rest = rest[self._file.write(rest) :]
        self._hash.update(data)
        self.offset += len(data)

    def finish(self) -> bool:
        """Keep the weight if it matches its hash."""
        sound = self._hash.hexdigest() == self.digest
        with _disk_errors():
            self._file.close()
            # Replacing another sender's copy would make it look changed to those who have checked it.
            if sound and self._cache.find(self.digest, self._size) is None:
                os.replace(self._private, self._cache.path(self.digest))
                self._cache.mark_checked(self.digest)
            self._private.unlink(missing_ok=True)
        return sound

    def suspend(self) -> None:
        """Keep what has come, for the next sender to go on from."""
        with contextlib.suppress(OSError):
            self._file.close()
            os.replace(self._private, self._partial)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheFull(f"the weight cache cannot be written ({error.strerror}); {_REMEDY}") from None
