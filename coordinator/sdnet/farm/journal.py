"""The SQLite file in a farm's folder, which lets the same command carry on where it stopped.

It has a record for each file that the farm has made or is about to make. A picture's name and seed are committed
before it is drawn.
"""

from __future__ import annotations

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from sdnet.farm.ownership import is_plain_file
from sdnet.library.marks import EARLIER, JOURNAL
from sdnet.migrations.journal import EarlierRules, upgrade
from sdnet.options.expansion import random_seed
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import is_partial, locked

VERSION = 5
LOCK = ".lock"
_APPLICATION_ID = int.from_bytes(b"sdnf")
_SCHEMA = f"""
BEGIN;
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY,
    request TEXT NOT NULL,              -- a hash of all that decides the picture; equal rows share it
    first INTEGER NOT NULL,             -- the first picture for this request and row; redoing or converting adds more
    chosen INTEGER NOT NULL,            -- whether it is the one of those that the row stands for
    lineage INTEGER NOT NULL,           -- shared by the pictures that have replaced each other, also through edits
    version INTEGER,                    -- its number in the lineage, once it has been set aside
    run INTEGER NOT NULL,               -- the last run whose job file asked for it
    slot TEXT COLLATE NOCASE,           -- the name that its row asks for, with no ending; NULL if it is numbered
    name TEXT NOT NULL COLLATE NOCASE,  -- the name that it is delivered under
    file TEXT COLLATE NOCASE,           -- where it is: under that name, in earlier/, or nowhere
    encoding TEXT NOT NULL,
    content TEXT,                       -- the content id that the farm last gave its file
    seed INTEGER NOT NULL,
    subseed INTEGER,                    -- of a variation that was redone
    caption TEXT,
    workers TEXT NOT NULL DEFAULT '[]',
    seconds REAL,
    files TEXT                          -- the model files that drew it; NULL until it is seen finished
);
CREATE INDEX by_request ON pictures (request, run DESC);
CREATE INDEX by_lineage ON pictures (lineage);
CREATE INDEX by_slot ON pictures (slot, run);
CREATE INDEX by_name ON pictures (name);
CREATE INDEX by_file ON pictures (file);
-- The pictures that are on their way to a file, with those that they replace.
CREATE TABLE moves (
    picture INTEGER PRIMARY KEY, file TEXT, content TEXT, replaced INTEGER, aside TEXT, version INTEGER
);
-- The random seeds of rows whose pictures share them, or need them for wildcards.
CREATE TABLE seeds (request TEXT NOT NULL, run INTEGER NOT NULL, seed INTEGER NOT NULL, subseed INTEGER NOT NULL);
CREATE INDEX seeds_by_request ON seeds (request, run DESC);
CREATE TABLE folder AS SELECT hex(randomblob(16)) AS identity;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class JournalError(SdnetError):
    """The folder or its journal cannot be used."""


class FolderInUse(JournalError):
    """Another run has the journal open."""


class Caption(NamedTuple):
    """What the manifest says of a picture's settings."""

    prompt: str
    settings: dict[str, str]  # as they are shown, by flag
    varied: dict[str, str]  # what sets it apart from the other pictures of its row

    def stored(self) -> str:
        return json.dumps(self)


class Picture(NamedTuple):
    """A record of the table `pictures`, which says what the fields mean."""

    id: int
    request: str
    first: int
    lineage: int
    version: int | None
    run: int
    slot: str | None
    name: str
    file: str | None
    encoding: str
    content: str | None
    seed: int
    subseed: int | None
    files: str | None

    @property
    def is_current(self) -> bool:
        """Whether it has its delivery name."""
        return self.file == self.name


def _checked(picture: Picture) -> Picture:
    names = (picture.name, (picture.file or picture.name).removeprefix(f"{EARLIER}/"))
    if any(os.path.basename(name) != name for name in names) or not isinstance(picture.seed, int):
        raise sqlite3.DatabaseError("a row is damaged")
    return picture


class Journal:
    """It locks the folder against other runs until it is closed. A thread holds `lock` for steps that go together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = threading.RLock()
        if os.path.isfile(folder):
            raise JournalError(f"{folder} is a file, but -o takes a folder")
        with ExitStack() as stack, self.explained():
            try:
                stack.enter_context(locked(folder / LOCK, wait=False))
            except TimeoutError:
                raise FolderInUse(
                    f"another `sdnet farm` is using {folder}; let it finish, or choose another -o"
                ) from None
            self._db = sqlite3.connect(folder / JOURNAL, check_same_thread=False)
            stack.callback(self._db.close)
            self._open()
            self.earlier_rules = EarlierRules(self.query, folder)
            self.identity: str = self.value("SELECT identity FROM folder")
            runs = "SELECT run FROM pictures UNION ALL SELECT run FROM seeds"
            self.run: int = self.value(f"SELECT coalesce(max(run), 0) + 1 FROM ({runs})")
            for path in (*folder.glob(".*"), *folder.glob(f"{EARLIER}/.*")):
                if is_partial(path.name) and is_plain_file(path):  # left by a crash
                    path.unlink()
            self._stack = stack.pop_all()

    def _open(self) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # the log then needs no shared memory, which network drives lack
        version = db.execute("PRAGMA user_version").fetchone()[0]
        application = db.execute("PRAGMA application_id").fetchone()[0]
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
            db.executescript(_SCHEMA)
        else:
            upgrade(db, version, self.folder)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Within it, this thread alone uses the journal, and any failure to do so is a `JournalError`."""
        try:
            with self.lock:
                yield
        except (OSError, sqlite3.OperationalError) as error:
            raise JournalError(f"cannot write to {self.folder}: {getattr(error, 'strerror', error)}") from error
        except (sqlite3.DatabaseError, ValueError, TypeError, OverflowError) as error:  # the last are damaged values
            raise JournalError(
                f"cannot read {self.folder / JOURNAL}: {error}. Choose another -o, or delete that file: "
                "the pictures that are there will be kept, and drawn again under new names"
            ) from error

    def query(self, sql: str, *values: object) -> list[Any]:
        with self.explained():
            return self._db.execute(sql, values).fetchall()

    def streamed(self, sql: str) -> Iterator[Any]:
        """As `query`, for a long result. The caller is within `explained`."""
        return self._db.execute(sql)

    def value(self, sql: str, *values: object) -> Any:
        """The first value of the result, or None."""
        rows = self.query(sql, *values)
        return rows[0][0] if rows else None

    def insert(self, table: str, **columns: object) -> int:
        marks = ", ".join("?" for _ in columns)
        with self.explained():
            cursor = self._db.execute(
                f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", [*columns.values()]
            )
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    def update(self, picture: int, **columns: object) -> None:
        changes = ", ".join(f"{column} = ?" for column in columns)
        self.query(f"UPDATE pictures SET {changes} WHERE id = ?", *columns.values(), picture)

    def commit(self) -> None:
        with self.explained():
            self._db.commit()

    def pictures(self, condition: str, *values: object) -> list[Picture]:
        with self.explained():
            rows = self._db.execute(f"SELECT {', '.join(Picture._fields)} FROM pictures WHERE {condition}", values)
            return [_checked(Picture(*row)) for row in rows]

    def picture(self, condition: str, *values: object) -> Picture | None:
        return next(iter(self.pictures(f"{condition} LIMIT 1", *values)), None)

    def next_id(self, *, is_first: bool) -> int:
        """A first picture's id is the number in its name. Later ones count down, so that the numbers have no gaps."""
        following = "max(coalesce(max(id), 0), 0) + 1" if is_first else "min(min(id), 0) - 1"
        return int(self.value(f"SELECT {following} FROM pictures"))

    def claim(self, picture: Picture) -> None:
        """Note that a row of this run stands for the picture, so that no other row takes it or its name."""
        self.query(
            "UPDATE pictures SET run = ? WHERE request = ? AND first = ?", self.run, picture.request, picture.first
        )

    def is_free(self, name: str) -> bool:
        """Whether no file has this name, whoever made it, and no picture of this run has or awaits it."""
        if os.path.lexists(self.folder / name):
            return False
        awaited = "SELECT 1 FROM pictures WHERE name = ? AND run = ? AND content IS NULL AND file IS NULL"
        if self.value(awaited, name, self.run):
            return False
        return not self.value("SELECT 1 FROM pictures WHERE file = ?", name)

    def free_name(self, name: str, picture: int) -> str:
        """The name, or else one like it that has the picture's number."""
        stem, suffix = os.path.splitext(name)
        while not self.is_free(stem + suffix):
            stem += f"-{picture}"
        return stem + suffix

    def random_seeds(self, key: str) -> tuple[int, int]:
        """The seed and subseed that an earlier run drew for this row, or else new ones."""
        db = self._db
        with self.explained():
            query = "SELECT rowid, seed, subseed FROM seeds WHERE request = ? AND run < ? ORDER BY run DESC, rowid"
            if known := db.execute(f"{query} LIMIT 1", (key, self.run)).fetchone():
                rowid, seed, subseed = known
                db.execute("UPDATE seeds SET run = ? WHERE rowid = ?", (self.run, rowid))
                return int(seed), int(subseed)
            seeds = random_seed(), random_seed()
            db.execute("INSERT INTO seeds VALUES (?, ?, ?, ?)", (key, self.run, *seeds))  # committed with its picture
        return seeds

    def file_lists(self) -> list[str]:
        return [files for (files,) in self.query("SELECT DISTINCT files FROM pictures WHERE files IS NOT NULL")]

    def close(self) -> None:
        # What is not yet committed is worked out again by the next run.
        with self.lock, self._stack, suppress(sqlite3.Error):
            self._db.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
