"""The SQLite file in a farm's folder, which lets the same command carry on where it stopped.

A picture's file name and seed are committed before it is drawn, and its file appears atomically. So after any crash,
a picture is finished exactly if its file is there.
"""

from __future__ import annotations

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from sdnet.farm.manifest import ManifestEntry
from sdnet.farm.ownership import is_plain_file, is_whole_png, was_drawn_with
from sdnet.migrations.journal import EarlierRules, upgrade
from sdnet.options import FIELDS, UPSCALE, FieldKind
from sdnet.options.expansion import random_seed
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import is_partial, locked

VERSION = 4
JOURNAL = ".journal.sqlite"
LOCK = ".lock"
_APPLICATION_ID = int.from_bytes(b"sdnf")
_CONTROL_SETTINGS = {each.flag for each in FIELDS.values() if each.is_control_column and each.kind is FieldKind.VALUE}
_SCHEMA = f"""
BEGIN;
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY,
    request TEXT NOT NULL,                      -- a hash of all that decides the picture; equal rows share it
    run INTEGER NOT NULL,                       -- the last run whose job file asked for it
    file TEXT NOT NULL UNIQUE COLLATE NOCASE,
    seed INTEGER NOT NULL,
    workers TEXT NOT NULL DEFAULT '[]',
    seconds REAL,
    files TEXT                                  -- the model files that drew it; NULL until it is seen finished
);
CREATE INDEX by_request ON pictures (request, run DESC);
-- The random seeds of rows whose pictures share them, or need them for wildcards.
CREATE TABLE seeds (request TEXT NOT NULL, run INTEGER NOT NULL, seed INTEGER NOT NULL, subseed INTEGER NOT NULL);
CREATE INDEX seeds_by_request ON seeds (request, run DESC);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""
# This table lists what the current run's job file holds, for the manifest. It is on disk, so that memory stays flat.
_LISTING = """
CREATE TEMP TABLE rows (
    id INTEGER PRIMARY KEY, line INTEGER, prompt TEXT, picture INTEGER, error TEXT,
    done DEFAULT 0, settings DEFAULT '{}', varied DEFAULT '{}', grid DEFAULT 0
)"""


class JournalError(SdnetError):
    """The folder or its journal cannot be used."""


class WantedPicture(NamedTuple):
    """One picture that a row asks for."""

    line: int
    key: str  # what the journal knows it by
    stem: str  # of its file's name
    numbered: bool  # whether the name begins with the picture's number
    prompt: str
    settings: dict[str, str]  # as they are shown, by flag
    varied: dict[str, str]  # what sets it apart from the other pictures of its row
    grid: bool = False


class Claim(NamedTuple):
    """The file name and the seed that the journal has reserved for one picture of this run."""

    row: int  # its place in this run's listing
    picture: int  # its id in the journal
    path: Path
    seed: int
    finished: bool = False
    files: str | None = None  # the model files that drew it in an earlier run, as `PinnedFiles` lists them


def _storable(text: str) -> str:
    """SQLite takes only valid Unicode, which a file name in a message may not be."""
    return text.encode(errors="backslashreplace").decode()


class _Differences:
    """Collects the flags whose values differ between a run's pictures."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._changed: set[str] = set()
        self._given = Counter[str]()
        self._pictures = 0

    def add(self, settings: dict[str, str]) -> None:
        self._pictures += 1
        self._given.update(list(settings))
        for flag, value in settings.items():
            if self._first.setdefault(flag, value) != value:
                self._changed.add(flag)

    def __contains__(self, flag: str) -> bool:
        # Every ControlNet has these settings, so they say nothing about a picture beside one that has no ControlNet.
        return flag in self._changed or (self._given[flag] < self._pictures and flag not in _CONTROL_SETTINGS)


class Journal:
    """It locks the folder against other runs until it is closed. Only one thread may use it."""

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
            self.earlier_rules = EarlierRules(self._query, folder)
            runs = "SELECT run FROM pictures UNION ALL SELECT run FROM seeds"
            self._run: int = self._db.execute(f"SELECT coalesce(max(run), 0) + 1 FROM ({runs})").fetchone()[0]
            for path in folder.iterdir():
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
            upgrade(db, version)
        db.execute(_LISTING)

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

    def _query(self, sql: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(sql, values).fetchall()

    def _add_to_listing(self, **columns: object) -> int:
        marks = ", ".join("?" for _ in columns)
        cursor = self._db.execute(f"INSERT INTO rows ({', '.join(columns)}) VALUES ({marks})", list(columns.values()))
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    def random_seeds(self, key: str) -> tuple[int, int]:
        """The seed and subseed that an earlier run drew for this row, or else new ones."""
        db = self._db
        with self._explained():
            query = "SELECT rowid, seed, subseed FROM seeds WHERE request = ? AND run < ? ORDER BY run DESC, rowid"
            if known := db.execute(f"{query} LIMIT 1", (key, self._run)).fetchone():
                rowid, seed, subseed = known
                db.execute("UPDATE seeds SET run = ? WHERE rowid = ?", (self._run, rowid))
                return int(seed), int(subseed)
            seeds = random_seed(), random_seed()
            db.execute("INSERT INTO seeds VALUES (?, ?, ?, ?)", (key, self._run, *seeds))  # `claim` commits it
        return seeds

    def claim(self, wanted: WantedPicture, seed: int) -> Claim:
        """The picture that an earlier run made or began under this key, or else a new one with `seed`."""
        if not wanted.grid:
            self._differences.add(wanted.settings)
        with self._explained():
            row = self._add_to_listing(
                line=wanted.line,
                prompt=wanted.prompt,
                settings=json.dumps(wanted.settings),
                varied=json.dumps(wanted.varied),
                grid=wanted.grid,
            )
            claim = self._earlier_claim(row, wanted.key) or self._new_claim(row, wanted, seed)
            self._db.execute("UPDATE rows SET picture = ?, done = ? WHERE id = ?", (claim.picture, claim.finished, row))
        return claim

    def _earlier_claim(self, row: int, key: str) -> Claim | None:
        query = "SELECT id, file, seed, seconds, files FROM pictures WHERE request = ? AND run < ?"
        known = self._db.execute(f"{query} ORDER BY run DESC, id LIMIT 1", (key, self._run)).fetchone()
        if not known:
            return None
        picture, name, seed, seconds, files = known
        if Path(name).name != name or not isinstance(seed, int):
            raise sqlite3.DatabaseError("a row is damaged")
        path = self.folder / name
        # Where the end was not recorded, the user may have put a file under the reserved name.
        finished = is_whole_png(path) and (seconds is not None or was_drawn_with(path, seed))
        self._db.execute("UPDATE pictures SET run = ? WHERE id = ?", (self._run, picture))
        return Claim(row, picture, path, seed, finished, files)

    def _new_claim(self, row: int, wanted: WantedPicture, seed: int) -> Claim:
        picture = self._db.execute("SELECT coalesce(max(id), 0) + 1 FROM pictures").fetchone()[0]
        stem = f"{picture:05d}-{wanted.stem}".rstrip("-") if wanted.numbered else wanted.stem
        name = self._free_name(stem, picture)
        values = (picture, wanted.key, self._run, name, seed)
        self._db.execute("INSERT INTO pictures (id, request, run, file, seed) VALUES (?, ?, ?, ?, ?)", values)
        self._db.commit()
        return Claim(row, picture, self.folder / name, seed)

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
        """Reserve a new name for a picture whose name another file has taken."""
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
        self._query("UPDATE pictures SET files = ? WHERE id = ?", files, claim.picture)

    def file_lists(self) -> list[str]:
        return [files for (files,) in self._query("SELECT DISTINCT files FROM pictures WHERE files IS NOT NULL")]

    def failed(self, claim: Claim, error: str | None) -> None:
        """Free the picture's number and name, so that a mistyped flag does not use them all up."""
        error = error and _storable(error)
        with self._explained():
            self._db.execute("UPDATE rows SET error = ?, picture = NULL WHERE id = ?", (error, claim.row))
            if claim.files is None:  # one that was drawn before keeps its name, its seed and its files
                self._db.execute("DELETE FROM pictures WHERE id = ?", (claim.picture,))

    def refused(self, line: int, error: str) -> None:
        """List a row that failed before it had any picture."""
        with self._explained():
            self._add_to_listing(line=line, prompt="", error=_storable(error))

    def carry_over(self, earlier: Iterable[ManifestEntry]) -> None:
        """List the pictures of an earlier run that this run did not reach before it was stopped."""
        with self._explained():
            for entry in earlier:
                query = "SELECT id FROM pictures WHERE file = ? AND run < ?"
                known = self._db.execute(query, (_storable(str(entry.file)), self._run)).fetchone()
                if known and is_whole_png(self.folder / str(entry.file)):
                    self._add_to_listing(
                        line=entry.line,
                        prompt=_storable(entry.prompt),
                        picture=known[0],
                        done=True,
                        varied=json.dumps(entry.varied),
                        grid=entry.grid,
                    )

    def entries(self) -> Iterator[ManifestEntry]:
        """This run's finished and failed rows, in the job file's order."""
        query = (
            "SELECT line, CASE WHEN done THEN file END, prompt, seed, workers, seconds, error, settings, varied, grid "
            "FROM rows LEFT JOIN pictures ON pictures.id = picture WHERE done OR error IS NOT NULL "
            "ORDER BY line, rows.id"
        )
        with self._explained():
            for line, file, prompt, seed, workers, seconds, error, shown, own, grid in self._db.execute(query):
                settings = json.loads(shown)
                varied = json.loads(own)
                for flag, value in settings.items():
                    if flag in self._differences:
                        varied.setdefault(flag, value)
                yield ManifestEntry(
                    line=line,
                    file=file,
                    prompt=prompt,
                    seed=None if settings.get("mode") == UPSCALE else seed,
                    workers=tuple(map(str, json.loads(workers or "[]"))),
                    seconds=seconds and float(seconds),
                    error=error,
                    varied=varied,
                    grid=bool(grid),
                )

    def close(self) -> None:
        with self._stack, suppress(sqlite3.Error):  # what is not yet committed is worked out again by the next run
            self._db.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
