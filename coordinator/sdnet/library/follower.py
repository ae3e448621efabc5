"""Keeps the index and the marks in step with the folders.

It polls, which works on every system and on network disks. A directory's own time tells when files come, go or are
renamed. A file that is overwritten in place leaves no such trace, so a slower sweep looks at every file.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import secrets
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sdnet.library import trash
from sdnet.library.facts import SERVERS_NAME, read_facts, time_of
from sdnet.library.folders import Placement, Roots
from sdnet.library.index import Index, stamp_of
from sdnet.library.marks import Marks, changing_marks, read_marks
from sdnet.pictures.writing import FORMATS
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
# After each kind of work comes a rest that is so many times as long, which bounds its share of a core.
_POLL_REST = 100
_LISTING_REST = 15
_SWEEP_REST = 200
_DRAWING_REST = 4  # after a batch of files, while pictures are being drawn
_LONGEST_POLL_SECONDS = 10.0
_SETTLE_SECONDS = 2.0  # FAT's times are this coarse, so a second change within it leaves a directory's time as it was
_BATCH = 64
_FEW_FILES = 2000  # in a larger directory, only the sweep looks at the files whose name and inode are as before
_DAMAGED_WATCHED = 32
_SUFFIXES = tuple(FORMATS)


@dataclass(eq=False)
class Directory:
    id: int
    path: Path
    placement: Placement
    marks: Marks = field(default_factory=Marks)
    marks_problem: str = ""  # which the log has been told
    stamps: dict[str, int] | None = None  # of its entries in the index, once they are loaded
    inodes: dict[str, int] = field(default_factory=dict)
    pending: set[str] = field(default_factory=set)  # the entries that wait to be read
    damaged: deque[str] = field(default_factory=lambda: deque(maxlen=_DAMAGED_WATCHED))  # perhaps still being written
    children: list[Path] = field(default_factory=list)
    signature: object = None  # as it was when the directory was last listed
    changed_at: float = 0.0
    settled: bool = False
    rests_until: float = 0.0


class Follower:
    """It is thread-safe. `changes` moves whenever a listing may have changed."""

    def __init__(self, roots: Roots, index: Index, is_drawing: Callable[[], bool]) -> None:
        # The page asks for the listing again when this moves, so it must not come back to a value after a restart.
        self.changes = secrets.randbits(48)
        self.newest: str | None = None  # the key of the server's latest picture
        self.stars: frozenset[str] = frozenset()  # of all directories, so that a star goes along with a moved file
        self._roots = roots
        self._index = index
        self._is_drawing = is_drawing
        self._directories: dict[Path, Directory] = {}
        self._queue: list[tuple[float, int, str, Directory]] = []  # a heap, with the newest file first
        self._done = 0  # since the queue was last empty
        self._has_looked = False
        self._moving_stars: frozenset[str] = frozenset()  # those of directories that have just gone
        self._generation = index.database.generation
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sdnet-library", daemon=True)
        stored = index.directories()
        self._ids = itertools.count(max(stored, default=0) + 1)
        for id, path in stored.items():
            if placement := roots.place(path):
                self._directories[path] = Directory(id, path, placement)
                self.read_marks(self._directories[path])
            else:
                index.remove_directory(id)
        self._find_newest()

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def directories(self) -> list[Directory]:
        return list(self._directories.values())

    def progress(self) -> tuple[int, int] | None:
        """How many files have been read, and of how many, while more than a moment's work is left."""
        total = self._done + len(self._queue)
        return (self._done, total) if not self._has_looked or total > _BATCH else None

    def notice(self, path: Path) -> None:
        """Take in a file at once."""
        if directory := self._directory(path.parent):
            self.refresh(directory, [path.name])

    def catch_up(self, path: Path) -> None:
        """Look again at once at the files that a directory is known to have."""
        if directory := self._directories.get(path):
            with self._lock:
                self.refresh(directory, list(self._stamps(directory)))

    def refresh(self, directory: Directory, entries: Iterable[str]) -> None:
        """Bring these entries up to date, whether their files are new, changed or gone."""
        with self._lock:
            if self._directories.get(directory.path) is not directory:
                return
            stamps = self._stamps(directory)
            found = []
            gone = []
            for entry in entries:
                directory.pending.discard(entry)
                path = os.path.join(directory.path, entry)
                status = _status(path)
                if status is None or not stat.S_ISREG(status.st_mode):
                    if stamps.pop(entry, None) is not None:
                        gone.append(entry)
                elif stamp_of(status) != stamps.get(entry):
                    stamps[entry] = stamp_of(status)
                    found.append((entry, status, read_facts(path)))
            if not found and not gone:
                return
            self._index.update(directory.id, directory.path, found, gone)
            for entry, _, facts in found:
                if facts.damaged and entry not in directory.damaged:
                    directory.damaged.append(entry)
            self._carry_stars(directory, {facts.content for _, _, facts in found})
            changed = [*gone, *(entry for entry, _, _ in found)]
            if directory.path == self._roots.gallery and any(map(SERVERS_NAME.fullmatch, changed)):
                self._find_newest()
            self.changes += 1

    def read_marks(self, directory: Directory) -> None:
        with self._lock:
            try:
                marks = read_marks(directory.path)
            except SdnetError as error:
                if directory.marks_problem != str(error):
                    log.warning("%s", error)
                directory.marks_problem = str(error)
                return
            directory.marks_problem = ""
            if marks != directory.marks:
                directory.marks = marks
                self._gather_stars()
                self.changes += 1

    def _gather_stars(self) -> None:
        self.stars = frozenset().union(*(each.marks.stars for each in self._directories.values()))

    def _carry_stars(self, directory: Directory, contents: set[str]) -> None:
        """A starred picture that was moved here keeps its star, even if its old folder is then removed."""
        starred = (contents & self.stars) | (contents & self._moving_stars)
        if carried := starred - directory.marks.stars:
            with suppress(SdnetError), changing_marks(directory.path) as marks:
                marks.stars |= carried
            self.read_marks(directory)

    def _find_newest(self) -> None:
        gallery = self._directories.get(self._roots.gallery)
        self.newest = self._index.newest(gallery.id) if gallery else None

    def _stamps(self, directory: Directory) -> dict[str, int]:
        with self._lock:
            if directory.stamps is None:
                directory.stamps = self._index.stamps(directory.id)
            return directory.stamps

    def _directory(self, path: Path) -> Directory | None:
        with self._lock:
            if path not in self._directories and (placement := self._roots.place(path)):
                self._directories[path] = Directory(next(self._ids), path, placement, stamps={})
            return self._directories.get(path)

    def _run(self) -> None:
        next_poll = next_sweep = 0.0
        while not self._closing.is_set():
            try:
                started = time.monotonic()
                if started >= next_poll:
                    is_sweep = started >= next_sweep and not self._queue
                    worked = time.thread_time()
                    listing_seconds = self._poll(is_sweep)
                    rest = _POLL_REST * (time.thread_time() - worked - listing_seconds)
                    now = time.monotonic()
                    next_poll = now + min(max(rest, POLL_SECONDS), _LONGEST_POLL_SECONDS)
                    if is_sweep:  # by the clock, since a network disk costs more than this thread's own time
                        next_sweep = now + _SWEEP_REST * (now - started)
                self._closing.wait(self._read_batch() or next_poll - time.monotonic())
            except Exception:
                log.exception("the library could not follow its folders")
                self._closing.wait(_LONGEST_POLL_SECONDS)

    def _read_batch(self) -> float:
        """Read the newest files that wait. Return how long to rest before the next, or 0 if there are no more."""
        started = time.monotonic()
        batch: dict[Directory, list[str]] = {}
        for _ in range(min(_BATCH, len(self._queue))):
            _, _, entry, directory = heapq.heappop(self._queue)
            batch.setdefault(directory, []).append(entry)
            self._done += 1
        for directory, entries in batch.items():
            self.refresh(directory, entries)
        self._has_looked = True
        if not self._queue:
            self._done = 0
            self._moving_stars = frozenset()
            return 0
        # Even the shortest rest lets a request that waits for the lock have it.
        return _DRAWING_REST * (time.monotonic() - started) if self._is_drawing() else 0.0005

    def _poll(self, is_sweep: bool) -> float:
        """List the directories that may have changed, and return the seconds that the listing took."""
        if self._generation != self._index.database.generation:
            self._start_afresh()
        unseen = set(self._directories)
        seen = set()
        ahead = list(self._roots.paths)
        seconds = 0.0
        while ahead and not self._closing.is_set():
            path = ahead.pop()
            status = _status(path)
            if path in seen or not status or not stat.S_ISDIR(status.st_mode):
                continue
            if directory := self._directory(path):
                seen.add(path)
                seconds += self._list_if_due(directory, status, is_sweep)
                ahead += directory.children
        if not ahead:
            for path in unseen - seen:
                self._forget(path)
        return seconds

    def _start_afresh(self) -> None:
        with self._lock:
            self._generation = self._index.database.generation
            self._queue.clear()
            for path in list(self._directories):
                self._forget(path)

    def _forget(self, path: Path) -> None:
        """Its marks are in the directory itself, so they come back with it."""
        with self._lock:
            directory = self._directories.pop(path)
            self._index.remove_directory(directory.id)
            if directory.marks.stars:
                self._moving_stars |= directory.marks.stars
                self._gather_stars()
            if path == self._roots.gallery:
                self.newest = None
            self.changes += 1

    def _list_if_due(self, directory: Directory, status: os.stat_result, is_sweep: bool) -> float:
        started = time.monotonic()
        damaged = filter(None, (_status(directory.path / entry) for entry in list(directory.damaged)))
        signature = [status.st_ino, stamp_of(status), *map(stamp_of, damaged)]
        has_changed = signature != directory.signature
        is_due = has_changed or (not directory.settled and started > directory.changed_at + _SETTLE_SECONDS)
        if not is_sweep and (not is_due or started < directory.rests_until):
            return 0
        worked = time.thread_time()
        if has_changed:
            directory.signature = signature
            directory.changed_at = started
        directory.settled = started > directory.changed_at + _SETTLE_SECONDS
        if is_due:
            self._place(directory)
            self.read_marks(directory)
        self._compare(directory, looks_at_all=is_sweep or len(directory.inodes) < _FEW_FILES)
        seconds = time.thread_time() - worked
        if not is_sweep:
            directory.rests_until = started + min(_LISTING_REST * seconds, _LONGEST_POLL_SECONDS)
        return seconds

    def _place(self, directory: Directory) -> None:
        """A directory becomes a farm's when the journal appears."""
        placement = self._roots.place(directory.path)
        if placement and placement != directory.placement:
            with self._lock:
                directory.placement = placement
                self.changes += 1
            for child in filter(None, map(self._directories.get, directory.children)):
                self._place(child)

    def _compare(self, directory: Directory, looks_at_all: bool) -> None:
        stamps = self._stamps(directory)
        damaged = set(directory.damaged)
        inodes = {}
        for entry, file in _files(directory):
            inodes[entry] = inode = file.inode()
            is_as_before = not looks_at_all and directory.inodes.get(entry) == inode and entry in stamps
            if (is_as_before and entry not in damaged) or entry in directory.pending:
                continue
            if trash.is_expired(entry):
                with suppress(OSError):
                    trash.purge(directory.path, entry)
                    del inodes[entry]
            elif (status := _status(file.path)) and stamp_of(status) != stamps.get(entry):
                directory.pending.add(entry)
                heapq.heappush(self._queue, (-time_of(file.name, status), next(self._ids), entry, directory))
        directory.inodes = inodes
        with self._lock:
            self.refresh(directory, stamps.keys() - inodes.keys())


def _files(directory: Directory) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the picture files with their entries, and note the subdirectories. No link is followed."""
    children = []
    for prefix in ("", *(f"{bin}/" for bin in trash.bins(directory.path))):
        with suppress(OSError), os.scandir(directory.path / prefix) as found:
            for each in found:
                if each.name.startswith("."):
                    continue
                if each.is_file(follow_symlinks=False):
                    if each.name.lower().endswith(_SUFFIXES):
                        yield prefix + each.name, each
                elif not prefix and each.is_dir(follow_symlinks=False):
                    children.append(Path(each.path))
    directory.children = children


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None
