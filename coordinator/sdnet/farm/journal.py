"""The SQLite file in a farm's folder, which lets the same command carry on where it stopped.

A picture's file name and seed are committed before it is drawn, and its file appears atomically. So after any crash,
a picture is finished exactly if its file is there.
"""

from __future__ import annotations

import json
import os
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from sdnet.farm.manifest import Entry
from sdnet.farm.ownership import is_plain_file, is_whole_png, was_drawn_with
from sdnet.options import MAX_BATCH, UPSCALE
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import is_partial, locked

VERSION = 3
JOURNAL, LOCK = ".journal.sqlite", ".lock"
_APPLICATION_ID = int.from_bytes(b"sdnf")
_EVERY_PICTURE = 1 << 62
_CONTROL_SETTINGS = ("control-strength", "control-start", "control-end", "canny")
_VERSION_1 = f"""
BEGIN;
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY,
    request TEXT NOT NULL,                      -- a hash of all that decides the picture; equal rows share it
    run INTEGER NOT NULL,                       -- the last run whose job file asked for it
    file TEXT NOT NULL UNIQUE COLLATE NOCASE,
    seed INTEGER NOT NULL,
    workers TEXT NOT NULL DEFAULT '[]',
    seconds REAL
);
CREATE INDEX by_request ON pictures (request, run DESC);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
_VERSION_2 = f"""
BEGIN;
-- The random seeds of rows whose pictures share them, or need them for wildcards.
CREATE TABLE seeds (request TEXT NOT NULL, run INTEGER NOT NULL, seed INTEGER NOT NULL, subseed INTEGER NOT NULL);
CREATE INDEX seeds_by_request ON seeds (request, run DESC);
-- Version 1 drew wildcards as text, in the pictures up to this id. If it was stopped, it had more rows to come.
CREATE TABLE first_release AS
    SELECT CASE WHEN count(seconds) < count(*) THEN {_EVERY_PICTURE} ELSE coalesce(max(id), 0) END AS last_picture
    FROM pictures;
PRAGMA user_version = 2;
COMMIT;
"""
_VERSION_3 = """
BEGIN;
-- The model files that drew a picture, as `same_files.py` lists them. NULL until it is seen finished.
ALTER TABLE pictures ADD COLUMN files TEXT;
-- Version 2 took any # for the start of a comment, in the pictures that it began.
ALTER TABLE pictures ADD COLUMN a1111_comments INTEGER NOT NULL DEFAULT 0;
UPDATE pictures SET a1111_comments = 1;
PRAGMA user_version = 3;
COMMIT;
"""
# What this run's job file holds, in order, for the manifest. On disk, so that memory stays flat.
_ROWS = """
CREATE TEMP TABLE rows (
    id INTEGER PRIMARY KEY, line INTEGER, prompt TEXT, picture INTEGER, error TEXT, done, settings, varied, grid
)"""
_LIST = "INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"


class JournalError(SdnetError):
    """The folder or its journal cannot be used."""


class Request(NamedTuple):
    """One picture that a row asks for."""

    line: int
    key: str
    stem: str  # of its file's name
    numbered: bool
    prompt: str
    settings: dict[str, str]  # as they are shown, by flag
    varied: dict[str, str]  # within its row
    grid: bool = False


class Claim(NamedTuple):
    """One picture of this run."""

    row: int
    picture: int
    path: Path
    seed: int
    finished: bool
    files: str | None = None  # that drew it in an earlier run
    a1111_comments: bool = False


def _storable(text: str) -> str:
    """A file name in a message may not be Unicode."""
    return text.encode(errors="backslashreplace").decode()


class _Differences:
    """Which flags differ between a run's pictures."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._changed: set[str] = set()
        self._given = Counter[str]()
        self._pictures = 0

    def add(self, settings: dict[str, str]) -> None:
        self._pictures += 1
        self._given.update(list(settings))
        self._changed.update(flag for flag, value in settings.items() if self._first.setdefault(flag, value) != value)

    def __contains__(self, flag: str) -> bool:
        # Every ControlNet has these settings, so they say nothing about a picture beside one that has no ControlNet.
        return flag in self._changed or (self._given[flag] < self._pictures and flag not in _CONTROL_SETTINGS)


class Journal:
    """Holds the folder against other runs until it is closed. For one thread."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._differences = _Differences()
        if os.path.isfile(folder):
            raise JournalError(f"{folder} is a file, but -o takes a folder")
        with ExitStack() as stack, self._explained():
            try:
                stack.enter_context(locked(folder / LOCK, wait=False))
            except TimeoutError:
                raise JournalError(
                    f"another `sdnet farm` is using {folder}; let it finish, or choose another -o"
                ) from None
            self._db = sqlite3.connect(folder / JOURNAL)
            stack.callback(self._db.close)
            self._open()
            runs = "SELECT run FROM pictures UNION ALL SELECT run FROM seeds"
            self._run: int = self._db.execute(f"SELECT coalesce(max(run), 0) + 1 FROM ({runs})").fetchone()[0]
            for path in folder.iterdir():
                if is_partial(path.name) and is_plain_file(path):  # left by a crash
                    path.unlink()
            self._stack = stack.pop_all()

    def _open(self) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # the log then needs no shared memory, which network drives lack
        version, application = (
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("user_version", "application_id")
        )
        empty = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if not empty and application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if version > VERSION:
            raise JournalError(
                f"{self.folder / JOURNAL} has version {version}, and this sdnet reads up to {VERSION}; "
                "upgrade sdnet, or choose another -o"
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        if empty:
            db.executescript(_VERSION_1)
        if empty or version < 2:
            db.executescript(_VERSION_2)
        if empty or version < 3:
            db.executescript(_VERSION_3)
        db.execute(_ROWS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise JournalError(f"cannot write to {self.folder}: {getattr(error, 'strerror', error)}") from error
        except (sqlite3.DatabaseError, ValueError, TypeError, OverflowError) as error:  # the last are damaged values
            raise JournalError(
                f"cannot read {self.folder / JOURNAL}: {error}. Choose another -o, or delete that file: "
                "the pictures that are there will be kept, and drawn again under new names"
            ) from error

    def random_seeds(self, key: str) -> tuple[int, int]:
        """The seed and subseed that an earlier run drew for this row, or else new ones."""
        db = self._db
        with self._explained():
            query = "SELECT rowid, seed, subseed FROM seeds WHERE request = ? AND run < ? ORDER BY run DESC, rowid"
            if known := db.execute(f"{query} LIMIT 1", (key, self._run)).fetchone():
                db.execute("UPDATE seeds SET run = ? WHERE rowid = ?", (self._run, known[0]))
                return int(known[1]), int(known[2])
            seed, subseed = (secrets.randbelow(2**32 - MAX_BATCH) for _ in range(2))
            db.execute("INSERT INTO seeds VALUES (?, ?, ?, ?)", (key, self._run, seed, subseed))  # `claim` commits it
        return seed, subseed

    def is_first_releases(self, key: str) -> bool:
        """Whether the first release began this picture, or was stopped in a run that may have held it."""
        query = (
            "SELECT 1 FROM first_release WHERE last_picture = ? "
            "OR EXISTS (SELECT 1 FROM pictures WHERE request = ? AND id <= last_picture)"
        )
        with self._explained():
            return bool(self._db.execute(query, (_EVERY_PICTURE, key)).fetchone())

    def ended(self) -> None:
        """The whole job file has been drawn, so a row that the journal does not know is new from now on."""
        with self._explained():
            last = "(SELECT coalesce(max(id), 0) FROM pictures)"
            self._db.execute(f"UPDATE first_release SET last_picture = min(last_picture, {last})")

    def claim(self, request: Request, seed: int) -> Claim:
        """The picture that an earlier run made or began for this request, or else a new one with `seed`."""
        if not request.grid:
            self._differences.add(request.settings)
        db = self._db
        with self._explained():
            known = db.execute(
                "SELECT id, file, seed, seconds, files, a1111_comments FROM pictures WHERE request = ? AND run < ? "
                "ORDER BY run DESC, id LIMIT 1",
                (request.key, self._run),
            ).fetchone()
            if known:
                picture, name, seed, seconds, *earlier = known
                if Path(name).name != name or not isinstance(seed, int):
                    raise sqlite3.DatabaseError("a row is damaged")
                # Where the end was not recorded, the user may have put a file under the reserved name.
                path = self.folder / name
                finished = is_whole_png(path) and (seconds is not None or was_drawn_with(path, seed))
                db.execute("UPDATE pictures SET run = ? WHERE id = ?", (self._run, picture))
            else:
                picture = db.execute("SELECT coalesce(max(id), 0) + 1 FROM pictures").fetchone()[0]
                stem = f"{picture:05d}-{request.stem}".rstrip("-") if request.numbered else request.stem
                name = self._free_name(stem, picture)
                values, finished = (picture, request.key, self._run, name, seed), False
                earlier = []
                db.execute("INSERT INTO pictures (id, request, run, file, seed) VALUES (?, ?, ?, ?, ?)", values)
            shown = json.dumps(request.settings), json.dumps(request.varied)
            listed = (request.line, request.prompt, picture, None, finished, *shown, request.grid)
            row = db.execute(_LIST, listed).lastrowid
            if not known:
                db.commit()
        assert row is not None
        return Claim(row, picture, self.folder / name, seed, finished, *earlier)

    def _free_name(self, stem: str, picture: int) -> str:
        """No file is ever overwritten, whoever made it."""
        name = f"{stem}.png"
        while True:
            if not os.path.lexists(self.folder / name):
                # An earlier run may have reserved the name for a picture that it never finished.
                self._db.execute(
                    "DELETE FROM pictures WHERE file = ? AND file = ? COLLATE BINARY AND run < ?",
                    (name, name, self._run),
                )
                if not self._db.execute("SELECT 1 FROM pictures WHERE file = ?", (name,)).fetchone():
                    return name
            name = f"{name.removesuffix('.png')}-{picture}.png"

    def renamed(self, claim: Claim) -> Claim:
        """For a picture whose name another file has taken."""
        with self._explained():
            name = self._free_name(f"{claim.path.stem}-{claim.picture}", claim.picture)
            self._db.execute("UPDATE pictures SET file = ? WHERE id = ?", (name, claim.picture))
            self._db.commit()
        return claim._replace(path=self.folder / name)

    def finished(self, claim: Claim, workers: tuple[str, ...], seconds: float) -> None:
        with self._explained():
            values = (json.dumps(workers), seconds, claim.picture)
            self._db.execute("UPDATE pictures SET workers = ?, seconds = ? WHERE id = ?", values)
            self._db.execute("UPDATE rows SET done = 1 WHERE id = ?", (claim.row,))
            self._db.commit()

    def note_files(self, claim: Claim, files: str) -> None:
        with self._explained():
            self._db.execute("UPDATE pictures SET files = ? WHERE id = ?", (files, claim.picture))

    def file_lists(self) -> list[str]:
        with self._explained():
            query = "SELECT DISTINCT files FROM pictures WHERE files IS NOT NULL"
            return [files for (files,) in self._db.execute(query)]

    def failed(self, claim: Claim, error: str | None) -> None:
        """Its number and name are free again, so that a mistyped flag does not use them all up."""
        error = error and _storable(error)
        with self._explained():
            self._db.execute("UPDATE rows SET error = ?, picture = NULL WHERE id = ?", (error, claim.row))
            if claim.files is None:  # one that was drawn before keeps its name, its seed and its files
                self._db.execute("DELETE FROM pictures WHERE id = ?", (claim.picture,))

    def refused(self, line: int, error: str) -> None:
        with self._explained():
            self._db.execute(_LIST, (line, "", None, _storable(error), False, "{}", "{}", False))

    def carry_over(self, earlier: Iterable[Entry]) -> None:
        """List the pictures of an earlier run that this one was stopped before it came to."""
        with self._explained():
            for entry in earlier:
                query = "SELECT id FROM pictures WHERE file = ? AND run < ?"
                known = self._db.execute(query, (_storable(str(entry.file)), self._run)).fetchone()
                if known and is_whole_png(self.folder / str(entry.file)):
                    shown = "{}", json.dumps(entry.varied), entry.grid
                    self._db.execute(_LIST, (entry.line, _storable(entry.prompt), known[0], None, True, *shown))

    def entries(self) -> Iterator[Entry]:
        """This run's finished and failed rows, in the job file's order."""
        query = (
            "SELECT line, CASE WHEN done THEN file END, prompt, seed, workers, seconds, error, settings, varied, grid "
            "FROM rows LEFT JOIN pictures ON pictures.id = picture WHERE done OR error IS NOT NULL "
            "ORDER BY line, rows.id"
        )
        with self._explained():
            for line, file, prompt, seed, workers, seconds, error, settings, own, grid in self._db.execute(query):
                names, varied = tuple(map(str, json.loads(workers or "[]"))), json.loads(own)
                for flag, value in (given := json.loads(settings)).items():
                    if flag in self._differences:
                        varied.setdefault(flag, value)
                seed = None if given.get("mode") == UPSCALE else seed
                yield Entry(line, file, prompt, seed, names, seconds and float(seconds), error, varied, bool(grid))

    def close(self) -> None:
        with self._stack, suppress(sqlite3.Error):  # what is not yet committed is worked out again by the next run
            self._db.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
