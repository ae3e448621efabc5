"""The SQLite database of the queue, which all servers with the same SDNET_HOME share."""

from __future__ import annotations

import errno
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sdnet_proto.home import make_private_folder
from sdnet_proto.storage import PRIVATE_FILE

VERSION = 3
BUSY_SECONDS = 30.0  # how long to wait while another server writes
_PAGE_BYTES = 4096

# SQLite keeps the start of a row in a page that it shares with other rows, and even with secure_delete it may leave
# copies there when it moves rows about. A page of padding pushes the private columns into pages of their own.
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS servers (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS jobs (
    key INTEGER PRIMARY KEY,
    server TEXT NOT NULL,
    id INTEGER NOT NULL,
    padding BLOB DEFAULT (zeroblob({_PAGE_BYTES})),
    entry TEXT NOT NULL,
    UNIQUE (server, id)
);
CREATE TABLE IF NOT EXISTS inputs (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    padding BLOB DEFAULT (zeroblob({_PAGE_BYTES})),
    file BLOB NOT NULL,
    PRIMARY KEY (job, number)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class DamagedDatabase(OSError):
    """The file is not a database, or its pages contradict each other."""


class QueueDatabase:
    """It is thread-safe, and reports every failure as an OSError.

    Each use opens a connection of its own, so the server recovers by itself when a folder or a disk comes back.
    Input pictures are private, so deleted rows are overwritten, and there is no write-ahead log to keep copies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()  # SQLite's own locks would make this process's threads poll

    def select(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Reading needs no room on the disk, and does not create the database."""
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        with self.transaction() as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def transaction(self, journal_mode: str = "DELETE") -> Iterator[sqlite3.Connection]:
        with self._lock:
            if not self.path.exists():
                make_private_folder(self.path.parent)
                self.path.touch(PRIVATE_FILE)
            try:
                with closing(sqlite3.connect(self.path, BUSY_SECONDS, isolation_level="IMMEDIATE")) as connection:
                    connection.execute(f"PRAGMA journal_mode = {journal_mode}")
                    connection.execute("PRAGMA secure_delete = ON")
                    connection.execute("PRAGMA foreign_keys = ON")
                    if connection.execute("PRAGMA user_version").fetchone() == (0,):
                        connection.executescript(_SCHEMA)
                    with connection:
                        yield connection
            except sqlite3.Error as error:
                is_damaged = getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
                kind = DamagedDatabase if is_damaged else OSError
                raise kind(errno.EIO, str(error)) from None

    def delete(self, statement: str, parameters: Sequence[object]) -> None:
        """A job must be able to end on a full disk, where there is no room for the journal file."""
        try:
            with self.transaction() as connection:
                connection.execute(statement, parameters)
        except OSError:
            with self.transaction(journal_mode="MEMORY") as connection:
                connection.execute(statement, parameters)

    def set_aside_if_damaged(self) -> Path | None:
        """Rename a damaged database, so that a new one can take its place, and return its new path."""
        try:
            if self.select("PRAGMA quick_check(1)") in ([], [("ok",)]):
                return None
        except DamagedDatabase:
            pass
        return self.path.rename(self.path.with_stem(f"damaged-{time.time_ns()}"))
