"""The SQLite file of the index. It is only a cache, so whatever is wrong with it is mended by starting it afresh."""

from __future__ import annotations

import itertools
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from sdnet_proto.home import make_private_folder
from sdnet_proto.storage import PRIVATE_FILE, locked

log = logging.getLogger(__name__)

UNUSED_SECONDS = 30 * 24 * 3600  # after which the index of a gallery that is no longer served is deleted

Statement = tuple[str, Iterable[Sequence[object]]]  # with the parameters of each time that it runs


class CacheDatabase:
    """It is thread-safe, and never raises for its file. Each running server has a file to itself.

    `generation` rises whenever the contents were lost. If no file can be written, they are kept in memory.
    """

    def __init__(self, folder: Path, name: str, schema: str, version: int) -> None:
        self.generation = 0
        self._schema = f"BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT"
        self._version = version
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._path: Path | None = None
        try:
            self._path = self._claim(folder, name)
            _delete_unused(folder)
        except OSError as problem:
            log.warning("the library's index is kept in memory, as %s cannot be written: %s", folder, problem.strerror)
        try:
            self._connection = self._open()
        except (sqlite3.Error, OSError) as problem:
            self._connection = self._afresh(problem)

    def select(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            try:
                return self._connection.execute(query, parameters).fetchall()
            except sqlite3.DatabaseError as problem:
                self._recover(problem)
                return self._connection.execute(query, parameters).fetchall()

    def write(self, *statements: Statement) -> None:
        with self._lock:
            try:
                with self._connection:
                    for statement, parameters in statements:
                        self._connection.executemany(statement, parameters)
            except sqlite3.DatabaseError as problem:
                self._recover(problem)

    def close(self) -> None:
        with self._lock, self._held:
            self._connection.close()
            if self._path:
                with suppress(OSError):
                    os.utime(self._path)

    def _claim(self, folder: Path, name: str) -> Path:
        make_private_folder(folder)
        paths = (folder / f"{name}-{number}.sqlite" for number in itertools.count(1))
        path = next(filter(self._take_lock, paths))
        path.touch(PRIVATE_FILE)
        return path

    def _take_lock(self, path: Path) -> bool:
        try:
            self._held.enter_context(locked(path.with_suffix(".lock"), wait=False))
        except TimeoutError:
            return False
        return True

    def _open(self) -> sqlite3.Connection:
        with ExitStack() as on_failure:
            connection = sqlite3.connect(self._path or ":memory:", check_same_thread=False)
            on_failure.callback(connection.close)
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("PRAGMA secure_delete = ON")  # a purged picture leaves no prompt or thumbnail
            connection.execute("PRAGMA temp_store = MEMORY")
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if not version:
                connection.executescript(self._schema)
            elif version != self._version:
                raise sqlite3.DatabaseError("it is from another version of sdnet")
            on_failure.pop_all()
        return connection

    def _recover(self, problem: sqlite3.DatabaseError) -> None:
        if isinstance(problem, sqlite3.ProgrammingError):
            raise problem
        self._connection.close()
        self._connection = self._afresh(problem)
        self.generation += 1

    def _afresh(self, problem: Exception) -> sqlite3.Connection:
        log.warning("the library's index is built again from the files: %s", problem)
        if self._path:
            with suppress(OSError, sqlite3.Error):
                _delete(self._path)
                # A disk that is full or failing would do the same again.
                if not getattr(problem, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                    self._path.touch(PRIVATE_FILE)
                    return self._open()
        self._path = None
        return self._open()


def _delete(path: Path) -> None:
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _delete_unused(folder: Path) -> None:
    for path in folder.glob("*.sqlite"):
        with suppress(OSError):  # which includes a lock that is taken
            if time.time() - path.stat().st_mtime > UNUSED_SECONDS:
                with locked(path.with_suffix(".lock"), wait=False):
                    _delete(path)
