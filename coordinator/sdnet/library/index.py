"""The index: a row for each picture file, the queries on them, and the latest thumbnails.

A query gives its many results as one text. Python takes its global lock again for every row, and would wait each time
for a thread that is drawing or indexing.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from sdnet.library import trash
from sdnet.library.database import CacheDatabase
from sdnet.library.facts import SERVERS_NAME, Facts, time_of
from sdnet.library.folders import opaque_id, readable
from sdnet.library.search import folded, natural_key, terms
from sdnet_proto.home import home

VERSION = 1
PROMPT_SHOWN = 300
THUMBNAILS_KEPT = 10_000  # of about 25 kB
_PROMPT_SEARCHED = 10_000  # SQLite refuses a pattern of more than 50,000 bytes
_NAME_SHOWN = 200  # of a model or a seed, which another tool's picture may state at any length
_SHORTEST_DATE = len("2027-01")  # a shorter number would be found in most dates and in most of the server's names

_SCHEMA = """
CREATE TABLE directories (id INTEGER PRIMARY KEY, path BLOB NOT NULL);
CREATE TABLE files (
    key TEXT, directory INTEGER, entry TEXT, content TEXT, size INTEGER, modified TEXT, time REAL, model TEXT,
    seed TEXT, width INTEGER, height INTEGER, damaged INTEGER, deleted INTEGER, stamp INTEGER, origin INTEGER,
    name TEXT, position TEXT, dated TEXT, words TEXT, prompt TEXT
);
CREATE UNIQUE INDEX by_entry ON files (directory, entry);
CREATE INDEX by_key ON files (key);
CREATE INDEX by_name ON files (name);
CREATE INDEX by_seed ON files (seed);
CREATE INDEX by_time ON files (deleted, time, key, directory, origin, model, content);
CREATE TABLE thumbnails (id INTEGER PRIMARY KEY, key TEXT UNIQUE, data BLOB);
CREATE TRIGGER forget_thumbnail AFTER DELETE ON files WHEN NOT EXISTS (SELECT 1 FROM files WHERE key = old.key)
BEGIN DELETE FROM thumbnails WHERE key = old.key; END
"""
# A file's origin decides where it is shown.
_CONTACT_SHEET, _FOREIGN, _RECORDED, _SERVERS = range(4)
_WILDCARDS = re.compile(r"[*?[]")
_LISTED = "(SELECT value FROM json_each(?))"


class Row(NamedTuple):
    key: str
    directory: int
    entry: str
    content: str
    size: int
    modified: str  # in nanoseconds, which can be too many for SQLite's integers
    time: float
    model: str
    seed: str
    width: int
    height: int
    damaged: bool
    prompt: str  # cut short

    @property
    def name(self) -> str:
        return trash.name_of(self.entry)

    @property
    def deleted(self) -> bool:
        return trash.is_deleted(self.entry)


class Scope(NamedTuple):
    """The directories that a query looks in, by id."""

    whole: Sequence[int]
    own_only: Sequence[int]  # where only sdnet's pictures are shown


@dataclass(frozen=True)
class Conditions:
    """None stands for no condition."""

    query: str = ""
    model: str | None = None
    since: float | None = None
    before: float | None = None
    contents: Collection[str] | None = None
    # Each is a directory, a name and a content id.
    among: Collection[tuple[int, str, str]] | None = None
    not_among: Collection[tuple[int, str, str]] | None = None
    deleted: bool = False


def stamp_of(status: os.stat_result) -> int:
    """It changes whenever a file is written, replaced or given other permissions."""
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


class Index:
    """It is thread-safe."""

    def __init__(self, gallery: Path) -> None:
        folder = home() / "index" / f"v{VERSION}"
        self.database = CacheDatabase(folder, opaque_id(os.fsencode(gallery)), _SCHEMA, VERSION)

    def directories(self) -> dict[int, Path]:
        rows = self.database.select("SELECT id, path FROM directories")
        return {id: Path(os.fsdecode(path)) for id, path in rows}

    def remove_directory(self, id: int) -> None:
        self.database.write(
            ("DELETE FROM files WHERE directory = ?", [(id,)]), ("DELETE FROM directories WHERE id = ?", [(id,)])
        )

    def stamps(self, directory: int) -> dict[str, int]:
        query = "SELECT json_group_object(entry, stamp) FROM files WHERE directory = ?"
        return {_unstored(entry): stamp for entry, stamp in self._json(query, [directory]).items()}

    def update(
        self, id: int, path: Path, found: Sequence[tuple[str, os.stat_result, Facts]], gone: Sequence[str]
    ) -> None:
        """Store what was `found` under these entries of a directory."""
        rows = [_row(id, path, *each) for each in found]
        forget = "DELETE FROM files WHERE directory = ? AND entry = ?"
        self.database.write(
            ("INSERT OR IGNORE INTO directories VALUES (?, ?)", [(id, os.fsencode(path))]),
            (f"{forget} AND key != ?", [(id, row[2], row[0]) for row in rows]),
            (f"INSERT OR REPLACE INTO files VALUES ({', '.join('?' * 20)})", rows),
            (forget, [(id, _stored(entry)) for entry in gone]),  # last, so that a moved file keeps its thumbnail
        )

    def keys(self, scope: Scope, conditions: Conditions, by_name: bool = False) -> list[str]:
        """The pictures that meet the conditions, newest first or `by_name`."""
        if conditions.among == []:
            return []
        where, parameters = _where(scope, conditions)
        # Reading the table in its own order and sorting is quicker than visiting every row from the index.
        needs_rows = conditions.query or conditions.not_among
        table = "files NOT INDEXED" if needs_rows and not conditions.deleted else "files INDEXED BY by_time"
        if by_name or conditions.among:  # of a farm, which is a small part of most libraries
            table = "files INDEXED BY by_entry"
        order = "position, key" if by_name else "time DESC, key DESC"
        query = f"SELECT json_group_array(key) FROM (SELECT key FROM {table} WHERE {where} ORDER BY {order})"
        keys: list[str] = self._json(query, parameters)
        return list(dict.fromkeys(keys)) if conditions.deleted else keys  # a copy may have been deleted again

    def rows(self, scope: Scope, keys: Sequence[str]) -> list[Row]:
        return self._rows(scope, f"key IN {_LISTED}", [json.dumps(keys)], "by_key")

    def named(self, scope: Scope, name: str) -> list[Row]:
        return self._rows(scope, "name = ?", [_stored(name)], "by_name")

    def drawn_with(self, scope: Scope, seed: str, prompt: str) -> list[Row]:
        parameters = [readable(seed), readable(prompt[:PROMPT_SHOWN])]
        return self._rows(scope, "seed = ? AND prompt = ?", parameters, "by_seed")

    def latest_of_size(self, scope: Scope, size: tuple[int, int], before: float, count: int) -> list[Row]:
        where = "deleted = 0 AND time <= ? AND width = ? AND height = ?"
        return self._rows(scope, where, [before, *size], "by_time", f"ORDER BY time DESC LIMIT {count}")

    def newest(self, directory: int) -> str | None:
        """The key of the latest picture there that a server named."""
        found = self.database.select(
            f"SELECT key FROM files INDEXED BY by_time WHERE deleted = 0 AND directory = ? AND origin = {_SERVERS} "
            "AND NOT damaged ORDER BY time DESC LIMIT 1",
            [directory],
        )
        return found[0][0] if found else None

    def counts(self, scope: Scope) -> list[tuple[int, str, bool, int]]:
        """How many pictures there are of each directory, model and state of being deleted."""
        shown, parameters = _shown(scope)
        groups = "directory, model, deleted"
        inner = f"SELECT {groups}, count(*) AS n FROM files INDEXED BY by_time WHERE {shown} GROUP BY {groups}"
        found = self._json(f"SELECT json_group_array(json_array({groups}, n)) FROM ({inner})", parameters)
        return list(map(tuple, found))

    def thumbnail(self, key: str) -> bytes | None:
        found = self.database.select("SELECT data FROM thumbnails WHERE key = ?", [key])
        return found[0][0] if found else None

    def keep_thumbnail(self, key: str, data: bytes) -> None:
        add = "INSERT OR IGNORE INTO thumbnails (key, data) SELECT key, ? FROM files WHERE key = ?"
        trim = "DELETE FROM thumbnails WHERE id <= (SELECT max(id) FROM thumbnails) - ?"
        self.database.write((add, [(data, key)]), (trim, [(THUMBNAILS_KEPT,)]))

    def _rows(self, scope: Scope, where: str, parameters: Sequence[object], index: str, limit: str = "") -> list[Row]:
        shown, more = _shown(scope)
        columns = ", ".join(Row._fields)
        inner = f"SELECT {columns} FROM files INDEXED BY {index} WHERE {where} AND {shown} {limit}"
        found = self._json(f"SELECT json_group_array(json_array({columns})) FROM ({inner})", [*parameters, *more])
        return [Row(key, directory, _unstored(entry), *rest) for key, directory, entry, *rest in found]

    def _json(self, query: str, parameters: Sequence[object]) -> Any:
        return json.loads(self.database.select(query, parameters)[0][0])


def _stored(name: str) -> str:
    """A character for each byte, since SQLite's text cannot hold a name that is not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode("latin-1")


def _unstored(name: str) -> str:
    return name if name.isascii() else os.fsdecode(name.encode("latin-1"))


def _row(id: int, directory: Path, entry: str, status: os.stat_result, facts: Facts) -> tuple[Any, ...]:
    name = trash.name_of(entry)
    shown_name = readable(name)
    # The time is in the key because a content id misses a change in the middle of a file.
    key = opaque_id(os.fsencode(f"{directory}/{name}/{facts.content}/{status.st_mtime_ns}"))
    time = time_of(name, status)
    origin = _RECORDED if facts.has_record else _FOREIGN
    if facts.is_contact_sheet:
        origin = _CONTACT_SHEET
    elif SERVERS_NAME.fullmatch(name):
        origin = _SERVERS
    prompt = readable(facts.prompt[:_PROMPT_SEARCHED])
    model = readable(facts.model[:_NAME_SHOWN])
    words = [prompt, model] if origin == _SERVERS else [prompt, model, shown_name]
    dated = name if origin == _SERVERS else ""
    with suppress(ValueError, OverflowError, OSError):
        dated += f"\n{date.fromtimestamp(time)}"
    return (
        *(key, id, _stored(entry), facts.content, status.st_size, str(status.st_mtime_ns), time, model),
        *(readable(facts.seed[:_NAME_SHOWN]), facts.width, facts.height, facts.damaged, trash.is_deleted(entry)),
        *(stamp_of(status), origin, _stored(name), natural_key(shown_name), dated),
        *("\n".join(map(folded, words)), prompt[:PROMPT_SHOWN]),
    )


def _shown(scope: Scope) -> tuple[str, list[object]]:
    where = f"directory IN {_LISTED} AND (origin > {_FOREIGN} OR origin = {_FOREIGN} AND directory IN {_LISTED})"
    return where, [json.dumps([*scope.whole, *scope.own_only]), json.dumps(scope.whole)]


def _where(scope: Scope, conditions: Conditions) -> tuple[str, list[object]]:
    shown, parameters = _shown(scope)
    clauses = [shown]

    def add(clause: str, *values: object) -> None:
        clauses.append(clause)
        parameters.extend(values)

    add("deleted = ?", conditions.deleted)
    if conditions.model is not None:
        add("model = ?", readable(conditions.model))
    if conditions.since is not None:
        add("time >= ?", conditions.since)
    if conditions.before is not None:
        add("time < ?", conditions.before)
    if conditions.contents is not None:
        add(f"content IN {_LISTED}", json.dumps(list(conditions.contents)))
    for test, files in (("IN", conditions.among), ("NOT IN", conditions.not_among)):
        if files is not None:
            listed = [f"{directory}/{_stored(name)}/{content}" for directory, name, content in files]
            add(f"directory || '/' || name || '/' || content {test} {_LISTED}", json.dumps(listed))
    for term in terms(readable(conditions.query)):
        # GLOB is twice as quick as instr().
        pattern = "*" + _WILDCARDS.sub(r"[\g<0>]", term[:_PROMPT_SEARCHED]) + "*"
        if not any(map(str.isdigit, term)):
            add("words GLOB ?", pattern)
        elif len(term) < _SHORTEST_DATE:
            add("(seed = ? OR words GLOB ?)", term, pattern)
        else:
            add("(seed = ? OR dated GLOB ? OR words GLOB ?)", term, pattern, pattern)
    return " AND ".join(clauses), parameters
