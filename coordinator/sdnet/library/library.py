"""The pictures of the gallery and of the --library folders: finding them, marking them and deleting them."""

from __future__ import annotations

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from cachetools import LRUCache

from sdnet.library import trash
from sdnet.library.folders import Folder, Kind, Roots, readable
from sdnet.library.follower import Directory, Follower
from sdnet.library.index import Conditions, Index, Row, Scope
from sdnet.library.marks import Verdict, changing_marks
from sdnet.library.search import natural_key
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

NO_VERDICT = "none"
_LISTINGS_KEPT = 4
_CHANGED_TOGETHER = 200  # files, between which the server's new pictures get their turn

VerdictOrNone = Verdict | Literal["none"]


@dataclass(frozen=True)
class Filters:
    q: str = ""
    model: str = ""
    since: date | None = None
    until: date | None = None  # that day included
    starred: bool = False
    verdict: VerdictOrNone | None = None
    folder: str = ""
    deleted: bool = False


class PictureFile(NamedTuple):
    row: Row
    directory: Directory

    @property
    def path(self) -> Path:
        return self.directory.path / self.row.entry

    @property
    def name(self) -> str:
        return readable(self.row.name)

    @property
    def in_farm(self) -> bool:
        return self.directory.placement.kind is Kind.FARM

    @property
    def verdict(self) -> Verdict | None:
        return self.directory.marks.verdict(self.row.name, self.row.content) if self.in_farm else None

    def is_current(self) -> bool:
        """Whether the file is still the one that was indexed, with no link on the way to it."""
        with suppress(OSError):
            status = self.path.lstat()
            is_same = (status.st_size, str(status.st_mtime_ns)) == (self.row.size, self.row.modified)
            return is_same and os.path.realpath(self.path) == str(self.path)
        return False


@dataclass
class Outcome:
    """Of a change to many pictures, which goes on where one fails."""

    done: list[str] = field(default_factory=list)  # keys
    problems: list[str] = field(default_factory=list)

    def fail(self, files: Sequence[PictureFile], why: str) -> None:
        others = len(files) - 1
        more = f" and {others:,} more" if others else ""
        self.problems.append(f"“{files[0].name}”{more} {why}")


class Facets(NamedTuple):
    models: list[str]
    folders: dict[Folder, int]  # with the number of pictures in each
    verdicts: dict[Folder, Counter[Verdict]]  # of the farms
    deleted: int


class Library:
    """It is thread-safe. Indexing gives way while `is_drawing`.

    `after_verdicts` is called with a farm's folder, in the background, since it may rewrite a long manifest.
    """

    def __init__(
        self,
        roots: Roots,
        is_drawing: Callable[[], bool] = lambda: False,
        after_verdicts: Callable[[Path], None] | None = None,
    ) -> None:
        self.roots = roots
        self.index = Index(roots.gallery)
        self.follower = Follower(roots, self.index, is_drawing)
        self._listings: LRUCache[tuple[Filters, int], list[str]] = LRUCache(_LISTINGS_KEPT)
        self._listings_lock = threading.Lock()
        self._changing = threading.Lock()
        self._after_verdicts = after_verdicts
        self._judged: set[Path] = set()  # the folders that it has yet to be called with
        self._background = ThreadPoolExecutor(1, "sdnet-verdicts")

    def close(self) -> None:
        self._background.shutdown()
        self.follower.close()
        self.index.database.close()

    def keys(self, filters: Filters) -> list[str]:
        """Newest first. One farm's pictures are in their names' order, so that a redone one keeps its place."""
        asked = filters, self.follower.changes
        with self._listings_lock:
            if (known := self._listings.get(asked)) is not None:
                return known
        directories = self._searched(filters)
        by_name = bool(filters.folder) and any(each.placement.kind is Kind.FARM for each in directories)
        keys = self.index.keys(_scope(directories), self._conditions(filters, directories), by_name)
        with self._listings_lock:
            self._listings[asked] = keys
        return keys

    def files(self, keys: Sequence[str], prefers_deleted: bool = False) -> list[PictureFile]:
        """Those that the library has, in the order of the keys. A copy of a deleted file may have the same key."""
        found: dict[str, PictureFile] = {}
        for file in self.select(lambda scope: self.index.rows(scope, keys)):
            if file.row.key not in found or file.row.deleted == prefers_deleted:
                found[file.row.key] = file
        return [found[key] for key in dict.fromkeys(keys) if key in found]

    def select(self, query: Callable[[Scope], list[Row]]) -> list[PictureFile]:
        """Run a query of the index on all that is shown."""
        directories = {each.id: each for each in self.follower.directories()}
        rows = query(_scope(list(directories.values())))
        return [PictureFile(row, directories[row.directory]) for row in rows]

    def current(self, key: str) -> PictureFile | None:
        """The picture, unless its file has changed or gone."""
        for file in self.files([key]):
            if file.is_current():
                return file
            self.follower.refresh(file.directory, [file.row.entry])
        return None

    def folders(self) -> dict[str, Folder]:
        """By id: the roots in their order, each followed by the farms in it."""
        found = {each.placement.folder.path: each.placement.folder for each in self.follower.directories()}

        def place(folder: Folder) -> tuple[int, list[str]]:
            root = next(path for path in (folder.path, *folder.path.parents) if path in self.roots.paths)
            return self.roots.paths.index(root), list(map(natural_key, folder.path.parts))

        return {folder.id: folder for folder in sorted(found.values(), key=place)}

    def facets(self) -> Facets:
        directories = {each.id: each for each in self.follower.directories()}
        models = set()
        counts = Counter[Path]()
        deleted = 0
        for id, model, is_deleted, count in self.index.counts(_scope(list(directories.values()))):
            if is_deleted:
                deleted += count
            else:
                models.add(model)
                counts[directories[id].placement.folder.path] += count
        folders = {folder: counts[folder.path] for folder in self.folders().values()}
        farms = [each for each in directories.values() if each.placement.kind is Kind.FARM]
        verdicts = {farm.placement.folder: self._count_verdicts(farm) for farm in farms}
        return Facets(sorted(filter(None, models), key=str.casefold), folders, verdicts, deleted)

    def mark(self, keys: Sequence[str], starred: bool | None, verdict: VerdictOrNone | None) -> Outcome:
        """None leaves that mark as it is."""
        outcome = Outcome()
        files = self._found(keys, outcome)
        if verdict and (others := [file for file in files if not file.in_farm]):
            outcome.fail(others, "cannot be kept or rejected, which is only for a farm's current pictures")
            files = [file for file in files if file.in_farm]
        failed: set[str] = set()
        for directory, own in self._holders(files, starred).items():
            try:
                with changing_marks(directory.path) as marks:
                    for row, home in own:
                        if starred is not None:
                            (marks.stars.add if starred else marks.stars.discard)(row.content)
                        if verdict and home is directory:
                            marks.set_verdict(row.name, row.content, verdict if isinstance(verdict, Verdict) else None)
            except SdnetError as error:
                cause = str(error).replace(str(directory.path), f"“{directory.placement.folder.name}”")
                outcome.fail(own, f"cannot be marked: {cause}")
                failed.update(file.row.key for file in own)
            else:
                if verdict and directory.path not in self._judged:
                    self._judged.add(directory.path)
                    self._background.submit(self._report_verdicts, directory.path)
            self.follower.read_marks(directory)
        outcome.done = [file.row.key for file in files if file.row.key not in failed]
        return outcome

    def delete(self, keys: Sequence[str]) -> Outcome:
        bin = trash.new_bin()

        def move(file: PictureFile, _: Outcome) -> str:
            return file.row.entry if file.row.deleted else trash.delete(file.directory.path, file.row.name, bin)

        return self._change(keys, move, "deleted")

    def restore(self, keys: Sequence[str]) -> Outcome:
        def move(file: PictureFile, outcome: Outcome) -> str:
            name = trash.restore(file.directory.path, file.row.entry) if file.row.deleted else file.row.name
            if name != file.row.name:
                outcome.fail([file], f"came back as “{readable(name)}”, because another file has its name")
            return name

        return self._change(keys, move, "restored")

    def purge(self, keys: Sequence[str]) -> Outcome:
        """Only a picture that is in the trash can be deleted for good."""

        def remove(file: PictureFile, _: Outcome) -> str:
            if not file.row.deleted:
                raise OSError(0, "it is not in the trash")
            trash.purge(file.directory.path, file.row.entry)
            return file.row.entry

        return self._change(keys, remove, "deleted for good", prefers_deleted=True)

    def _count_verdicts(self, farm: Directory) -> Counter[Verdict]:
        """The marks also have the verdicts on pictures that were replaced or deleted, which do not count."""
        counts = Counter[Verdict]()
        for verdict in Verdict:
            conditions = self._conditions(Filters(verdict=verdict), [farm])
            counts[verdict] = len(self.index.keys(_scope([farm]), conditions))
        return counts

    def _report_verdicts(self, folder: Path) -> None:
        self._judged.discard(folder)
        try:
            if self._after_verdicts:
                self._after_verdicts(folder)
        except SdnetError as error:
            log.warning("%s", error)

    def _searched(self, filters: Filters) -> list[Directory]:
        directories = self.follower.directories()
        if filters.verdict:
            directories = [each for each in directories if each.placement.kind is Kind.FARM]
        if filters.folder:
            return [each for each in directories if each.placement.folder.id == filters.folder]
        if filters.starred or filters.deleted:
            return directories
        return [each for each in directories if each.placement.kind is not Kind.EARLIER]

    def _conditions(self, filters: Filters, directories: Sequence[Directory]) -> Conditions:
        judged = [
            (directory.id, name, content)
            for directory in (directories if filters.verdict else ())
            for name, own in directory.marks.verdicts.items()
            for content, verdict in own.items()
            if filters.verdict in (verdict, NO_VERDICT)
        ]
        return Conditions(
            query=filters.q,
            model=filters.model or None,
            since=_timestamp(datetime.combine(filters.since, datetime.min.time())) if filters.since else None,
            before=_timestamp(datetime.combine(filters.until, datetime.max.time())) if filters.until else None,
            contents=self.follower.stars if filters.starred else None,
            among=judged if filters.verdict in tuple(Verdict) else None,
            not_among=judged if filters.verdict == NO_VERDICT else None,
            deleted=filters.deleted,
        )

    def _found(self, keys: Sequence[str], outcome: Outcome, prefers_deleted: bool = False) -> list[PictureFile]:
        """The pictures whose files are as the page showed them, since no change may hit one that replaced them."""
        current = list(filter(PictureFile.is_current, self.files(keys, prefers_deleted)))
        if missing := len(set(keys)) - len(current):
            count = "1 picture has" if missing == 1 else f"{missing:,} pictures have"
            outcome.problems.append(f"{count} been moved, replaced or removed in the meantime")
        return current

    def _holders(self, files: Sequence[PictureFile], starred: bool | None) -> dict[Directory, list[PictureFile]]:
        """The directories whose marks change. A star is also taken from those that the picture was moved out of."""
        holders = _by_directory(files)
        if starred is False:
            for directory in self.follower.directories():
                if stars := directory.marks.stars:
                    moved = [file for file in files if file.directory is not directory and file.row.content in stars]
                    if moved and directory.path.is_dir():
                        holders.setdefault(directory, []).extend(moved)
        return holders

    def _change(
        self,
        keys: Sequence[str],
        change: Callable[[PictureFile, Outcome], str],
        verb: str,
        prefers_deleted: bool = False,
    ) -> Outcome:
        """`change` returns the file's new entry."""
        outcome = Outcome()
        refused: dict[str, list[PictureFile]] = {}
        with self._changing:
            for directory, files in _in_batches(self._found(keys, outcome, prefers_deleted)):
                entries = []
                for file in files:
                    try:
                        entries += [change(file, outcome), file.row.entry]
                        outcome.done.append(file.row.key)
                    except OSError as problem:
                        why = f"in “{directory.placement.folder.name}” cannot be {verb}: {problem.strerror}"
                        refused.setdefault(why, []).append(file)
                self.follower.refresh(directory, entries)
        for why, files in refused.items():
            outcome.fail(files, why)
        return outcome


def _scope(directories: Sequence[Directory]) -> Scope:
    whole = [each.id for each in directories if each.placement.shows_all]
    return Scope(whole, [each.id for each in directories if not each.placement.shows_all])


def _timestamp(moment: datetime) -> float:
    """A date field passes through the year 2 while 2027 is typed, and the system's clock does not reach so far."""
    return min(max(moment, datetime(1970, 1, 3)), datetime(3000, 1, 1)).timestamp()


def _by_directory(files: Sequence[PictureFile]) -> dict[Directory, list[PictureFile]]:
    grouped: dict[Directory, list[PictureFile]] = {}
    for file in files:
        grouped.setdefault(file.directory, []).append(file)
    return grouped


def _in_batches(files: Sequence[PictureFile]) -> Iterator[tuple[Directory, list[PictureFile]]]:
    for directory, own in _by_directory(files).items():
        for start in range(0, len(own), _CHANGED_TOGETHER):
            yield directory, own[start : start + _CHANGED_TOGETHER]
