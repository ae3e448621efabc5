"""The weight cache. Each weight is a file named by its SHA-256, and several workers may share the folder."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from sdnet_proto.errors import GraphError
from sdnet_proto.failures import CacheFull
from sdnet_proto.home import make_private_folder
from sdnet_proto.sizes import MIB, format_size
from sdnet_proto.storage import PRIVATE_FILE, write_atomically

LAYOUT = "v1"  # another layout would get a folder of its own, so that no release misreads another's files
FREE_SHARE = 0.75  # of the available space, for a cache that has no fixed limit
_COARSEST_CLOCK_NS = 2 * 10**9  # on FAT, a second change this soon may leave a folder's time as it was
_ENTRY = re.compile(r"([0-9a-f]{64})(\.partial)?")
_WRITING = re.compile(r"([0-9a-f]{64})\.([0-9]{1,9})-[0-9a-f]+")  # the second group is the writer's process id
_LABEL_FILES = "[0-9a-f]" * 16 + ".json"
_MAX_LABELS = 256
_MODULE_IN_LABEL = re.compile(r" \S+( \([^()]*\))?$")


Stamp = tuple[int, int]  # a file's size and modification time


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class WeightFile(NamedTuple):
    """Where a weight's bytes are, and the stamp that the file had when they were checked."""

    path: str
    offset: int
    length: int
    stamp: Stamp

    def unchanged(self, stat: Callable[[str], os.stat_result] = os.stat) -> bool:
        try:
            return stamp_of(stat(self.path)) == self.stamp and self.offset + self.length <= self.stamp[0]
        except OSError:
            return False


class CacheLabel(NamedTuple):
    """What people call some cached weights. It names a model and a module, as in "sd15 unet (layers 1-4)"."""

    text: str
    digests: frozenset[str]
    path: Path

    @property
    def model(self) -> str:
        return _MODULE_IN_LABEL.sub("", self.text)


class CacheLabels:
    """A folder with one JSON file for each label."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __iter__(self) -> Iterator[CacheLabel]:
        return filter(None, map(_read_label, self.folder.glob("*.json")))

    def add(self, text: str, digests: Collection[str], is_held: Callable[[str], bool]) -> None:
        """A module may have several graphs, as a VAE has, so the label keeps those of its weights that are held."""
        path = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
        known = _read_label(path)
        before = known.digests if known else frozenset()
        after = {*digests, *filter(is_held, before.difference(digests))}
        if after == before:
            return
        with contextlib.suppress(OSError):
            write_atomically(path, json.dumps({"label": text, "digests": sorted(after)}).encode(), mode=PRIVATE_FILE)
            oldest_first = sorted(self.folder.glob(_LABEL_FILES), key=lambda each: each.stat().st_mtime)
            for old in oldest_first[:-_MAX_LABELS]:
                old.unlink()


def _read_label(path: Path) -> CacheLabel | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        return CacheLabel(str(stored["label"]), frozenset(stored["digests"]), path)
    return None


class CacheContents(NamedTuple):
    names: Collection[str]  # of the files, whose hashes may not have been checked yet
    nbytes: int
    labels: list[str]  # those whose weights are all here


class WeightCache:
    """A file is hashed once by each worker process, and again if its size or modification time changes.

    That also catches a write that a power cut lost, so nothing here waits for the disk.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        """Without a `limit`, the cache's size follows the free space on the disk."""
        self._limit = limit
        self._folder = folder / LAYOUT
        self._labels = CacheLabels(self._folder / "labels")
        self._checked: dict[str, Stamp] = {}
        self._pins: dict[object, Collection[str]] = {}
        self._promised = 0  # bytes that are reserved for uploads under way
        self._listing: tuple[tuple[int, ...], CacheContents] | None = None
        self._lock = threading.Lock()
        self._adopt_orphans()

    @property
    def limit(self) -> int:
        if self._limit is not None:
            return self._limit
        existing = next(folder for folder in self.path("x").absolute().parents if folder.exists())
        return int((shutil.disk_usage(existing).free + self.contents().nbytes) * FREE_SHARE)

    def create(self) -> None:
        with disk_errors():
            # The user may have named a folder that holds other things, so one that exists keeps its permissions.
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            make_private_folder(self._folder)

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def find(self, digest: str, size: int, on_damage: Callable[[], None] = lambda: None) -> WeightFile | None:
        """Return the weight's file once its hash has been checked. A damaged file is removed."""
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
        """Evict the entries used longest ago until `size` more bytes fit. It yields a counter of written bytes."""
        with self._lock, disk_errors():
            self.create()
            self._evict(size)
            self._promised += size
        left = size

        def written(count: int) -> None:
            nonlocal left
            with self._lock:
                count = min(count, left)
                left -= count
                self._promised -= count

        try:
            yield written
        finally:
            written(left)

    def _pinned(self) -> set[str]:
        return {digest for digests in list(self._pins.values()) for digest in digests}

    def _evict(self, size: int) -> None:
        self._adopt_orphans()
        entries = self._entries()
        pinned = self._pinned()
        limit = self.limit
        spare = sorted(
            (status.st_atime_ns, name, status.st_size)
            for name, status in entries.items()
            if (match := _ENTRY.fullmatch(name)) and match[1] not in pinned
        )
        used = sum(status.st_size for status in entries.values())
        evictable = sum(entry_size for _, _, entry_size in spare)
        disk = shutil.disk_usage(self._folder)
        # A phone with no space at all stops working. A small upload need not leave much, or it would never be made.
        free = disk.free - min(512 * MIB, disk.total // 20, 8 * size)
        over_limit = used + self._promised + size - limit
        over_disk = self._promised + size - free
        if over_limit > evictable:
            needed = format_size(limit + over_limit - evictable)
            raise CacheFull(
                f"the weights need {needed} of cache and the limit is {format_size(limit)}",
                remedy="give the worker a larger cache",
                usage="give the worker a larger --cache-size",
            )
        if over_disk > evictable:
            raise _disk_problem(f"the disk is full: the weights need {format_size(over_disk - evictable)} more")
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
        """Turn the files that a killed worker was writing into partial entries, so that their uploads can resume."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if (match := _WRITING.fullmatch(name)) and not psutil.pid_exists(int(match[2])):
                    os.replace(self.path(name), self.path(f"{match[1]}.partial"))

    def mark_checked(self, digest: str) -> None:
        self._checked[digest] = stamp_of(self.path(digest).stat())

    def label(self, label: str, digests: Collection[str]) -> None:
        """Remember what people call these weights."""
        self._labels.add(label, digests, lambda digest: self.path(digest).exists())

    def _models(self) -> dict[str, dict[str, int]]:
        """The size of each entry, by model. Entries without a label, such as unfinished ones, are under ""."""
        sizes = {name: status.st_size for name, status in self._entries().items()}
        models: dict[str, dict[str, int]] = {}
        for label in self._labels:
            models.setdefault(label.model, {}).update({name: sizes[name] for name in label.digests & sizes.keys()})
        named = {name for own in models.values() for name in own}
        models[""] = {name: size for name, size in sizes.items() if name not in named and _ENTRY.fullmatch(name)}
        return {model: own for model, own in sorted(models.items()) if own}

    def by_model(self) -> dict[str, int]:
        """The bytes that each model takes. A weight that two models share counts for each."""
        return {model: sum(own.values()) for model, own in self._models().items()}

    def free(self, model: str) -> int:
        """Delete a model's weights and return the bytes freed. Those in use or shared with another model stay."""
        with self._lock:
            models = self._models()
            own = models.pop(model, {})
            kept = self._pinned().union(*models.values())
            spare = [name for name in own if name.removesuffix(".partial") not in kept]
            labels = [label.path for label in self._labels if label.model == model]
            for path in [*map(self.path, spare), *labels]:
                self._remove(path)
            return sum(own[name] for name in spare if not self.path(name).exists())

    def labels_where(self, is_held: Callable[[str], bool]) -> list[str]:
        """The labels whose weights are all held by some other store."""
        return sorted(label.text for label in self._labels if all(map(is_held, label.digests)))

    def contents(self) -> CacheContents:
        """Planning asks for this before each picture, so the folder is read again only when it has changed."""
        times = tuple(_modified(folder) for folder in (self._folder, self._labels.folder))
        if self._listing and self._listing[0] == times:
            return self._listing[1]
        settled = time.time_ns() - max(times) > _COARSEST_CLOCK_NS
        entries = self._entries()
        labels = [label.text for label in self._labels if label.digests <= entries.keys()]
        contents = CacheContents(entries.keys(), sum(status.st_size for status in entries.values()), sorted(labels))
        self._listing = (times, contents) if settled else None
        return contents


def _modified(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return 0


def _disk_problem(cause: str) -> CacheFull:
    return CacheFull(
        cause,
        remedy="free some space on the worker's disk",
        usage="free some space, or move it with SDNET_HOME or the worker's --cache-dir",
    )


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Report a failed write as CacheFull."""
    try:
        yield
    except OSError as error:
        raise _disk_problem(f"the weight cache cannot be written ({error.strerror})") from None
