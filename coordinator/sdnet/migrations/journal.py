"""Resumes a farm's folder that an earlier version of the journal describes.

Version 1 (release 0.1) drew wildcards, comments and edits as text. Version 2 (release 0.2) took every # for the start
of a comment. An upgraded journal marks the pictures that those versions began, and they keep being drawn that way.
Both wrote only PNG, even for an `output` such as x.jpg, and gave an edited row's picture a name such as A-3.png.
"""

from __future__ import annotations

import math
import re
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdnet.context import warn
from sdnet.migrations.prompts import VERSION_1_SYNTAX, needs_version_1_syntax, with_a1111_comments
from sdnet.options import UPSCALE_SIDES, OptionError, Options
from sdnet.options.expansion import is_series
from sdnet.pictures.reading import PictureError, opened
from sdnet.sampling import SamplingError, find_sampler
from sdnet.text.wildcards import escaped, literal

_EVERY_PICTURE = 1 << 62

# The script that takes a journal from each version to the next. Version 4 has the tables of version 3.
_UPGRADES = {
    1: f"""
        CREATE TABLE seeds (
            request TEXT NOT NULL, run INTEGER NOT NULL, seed INTEGER NOT NULL, subseed INTEGER NOT NULL
        );
        CREATE INDEX seeds_by_request ON seeds (request, run DESC);
        -- Version 1 began the pictures up to this id. If it was stopped, it had more rows to come.
        CREATE TABLE first_release AS
            SELECT CASE WHEN count(seconds) < count(*) THEN {_EVERY_PICTURE} ELSE coalesce(max(id), 0) END
            AS last_picture FROM pictures;
    """,
    2: """
        ALTER TABLE pictures ADD COLUMN files TEXT;
        CREATE TABLE a1111_comments (request TEXT PRIMARY KEY);
        INSERT INTO a1111_comments SELECT DISTINCT request FROM pictures;
    """,
    4: """
        ALTER TABLE pictures RENAME TO old;
        DROP INDEX by_request;
        CREATE TABLE pictures (
            id INTEGER PRIMARY KEY, request TEXT NOT NULL, first INTEGER NOT NULL, chosen INTEGER NOT NULL,
            lineage INTEGER NOT NULL, version INTEGER, run INTEGER NOT NULL, slot TEXT COLLATE NOCASE,
            name TEXT NOT NULL COLLATE NOCASE, file TEXT COLLATE NOCASE, encoding TEXT NOT NULL, content TEXT,
            seed INTEGER NOT NULL, subseed INTEGER, caption TEXT, workers TEXT NOT NULL DEFAULT '[]', seconds REAL,
            files TEXT
        );
        INSERT INTO pictures (id, request, first, chosen, lineage, run, slot, name, file, encoding, seed, workers,
                              seconds, files)
            SELECT id, request, id, 1, id, run, slot_of(id, file), file,
                   CASE WHEN seconds IS NOT NULL OR was_drawn_with(file, seed) THEN file END, 'png', seed, workers,
                   seconds, files
            FROM old;
        CREATE TABLE doubled_endings (output TEXT PRIMARY KEY);
        INSERT OR IGNORE INTO doubled_endings SELECT output_of(file) FROM old WHERE output_of(file) IS NOT NULL;
        DROP TABLE old;
        CREATE INDEX by_request ON pictures (request, run DESC);
        CREATE INDEX by_lineage ON pictures (lineage);
        CREATE INDEX by_slot ON pictures (slot, run);
        CREATE INDEX by_name ON pictures (name);
        CREATE INDEX by_file ON pictures (file);
        CREATE TABLE moves (
            picture INTEGER PRIMARY KEY, file TEXT, content TEXT, replaced INTEGER, aside TEXT, version INTEGER
        );
        CREATE TABLE folder AS SELECT hex(randomblob(16)) AS identity;
    """,
}

_DOUBLED_ENDING = re.compile(r"(.+)(\.(?:jpe?g|webp))((?:_\d+|-grid)?)(?:-\d+)*\.png", re.IGNORECASE)
_PARAMETERS_BYTES = 1 << 18
_VERSION_1_WORD = re.compile(r'(?:[^ \t\r\n"]+|"[^"]*")+')
_PICTURES_A_SHEET = 100
_SHEET_BACKGROUND = (0x1B, 0x1B, 0x1F)


def upgrade(db: sqlite3.Connection, version: int, folder: Path) -> None:
    """Bring a journal to the current version. Each step is one transaction."""
    db.create_function("was_drawn_with", 2, lambda name, seed: _was_drawn_with(folder / name, seed))
    db.create_function("slot_of", 2, lambda picture, name: _slot(folder, picture, name))
    db.create_function("output_of", 1, _doubled_output)
    for start, script in _UPGRADES.items():
        if start >= version:
            db.executescript(f"BEGIN; {script} PRAGMA user_version = {start + 1}; COMMIT;")


def _was_drawn_with(path: Path, seed: int) -> bool:
    """Where a picture's end was not recorded, the user may have put a file under the name that it was to have."""
    with suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                return f" Seed: {seed},".encode() in file.read(_PARAMETERS_BYTES)
    return False


def name_before_clash(picture: int, name: str) -> str:
    """A picture whose name was taken got its id added, as in A-3.png."""
    return re.sub(rf"(-{picture})+\.png$", ".png", name)


def _slot(folder: Path, picture: int, name: str) -> str:
    """A guess at the name that the row asked for. The first run that has the row unchanged puts it right."""
    if (folder / name_before_clash(picture, name)).exists():
        name = name_before_clash(picture, name)
    doubled = _DOUBLED_ENDING.fullmatch(name)
    return doubled[1] + doubled[3] if doubled else name.removesuffix(".png")


def _doubled_output(name: str) -> str | None:
    doubled = _DOUBLED_ENDING.fullmatch(name)
    return doubled and doubled[1] + doubled[2]


class RereadableRow(Protocol):
    """What this module needs of a job file's row."""

    @property
    def line(self) -> int: ...

    @property
    def options(self) -> Options: ...

    def reread(self, split: Callable[[str], list[str] | None]) -> Options: ...


class Version1Row(NamedTuple):
    options: Options  # a plain batch, from which the journal's keys are made
    overrides: dict[str, Any]  # what each of its pictures must be drawn with, by field


class EarlierRules:
    """Says how to draw the rows and pictures that an earlier version began. `query` runs SQL on the journal."""

    def __init__(self, query: Callable[..., list[Any]], folder: Path) -> None:
        self._query = query
        self._folder = folder
        self._warned = False
        self._tables = {name for (name,) in query("SELECT name FROM sqlite_master")}
        self._last_of_version_1 = 0
        if "first_release" in self._tables:
            [(self._last_of_version_1,)] = query("SELECT last_picture FROM first_release")

    def output_in_keys(self, output: str | None) -> str | None:
        """A row that was written as x.jpg.png stays known by that name."""
        if "doubled_endings" in self._tables and self._query("SELECT 1 FROM doubled_endings WHERE output = ?", output):
            return f"{output}.png"
        return output

    def for_row(self, row: RereadableRow, first_key: Callable[[Options], str]) -> Version1Row | None:
        """The row as version 1 drew it, if version 1 began it and today's rules would draw something else.

        `first_key` gives the journal's key for the first picture of a plain batch.
        """
        if not self._last_of_version_1:
            return None
        options = _read_as_version_1(row)
        overrides = _version_1_overrides(options)
        if options.wildcards_dir or is_series(options):
            return None
        if options == row.options and not overrides:
            return None
        if not self._began_in_version_1(first_key(options)):
            return None
        # Nearly every LoRA is read as it was, which is not worth a warning.
        differs = options != row.options or _version_1_overrides(replace(options, lora=()))
        if differs and not self._warned:
            self._warned = True
            warn(
                f"the sdnet that began {self._folder} drew wildcards as text, and comments, edits and single quotes "
                f"too, so line {row.line} and others like it keep its rules",
                usage="choose another -o to draw them by today's",
            )
        return Version1Row(options, overrides)

    def for_upscale(self, row: RereadableRow, options: Options, first_key: Callable[[Options], str]) -> Options:
        """Both versions ignored an upscale row's width and height, and the rows that they began go on doing so."""
        cells = {name: getattr(row.options, side) for side, name in UPSCALE_SIDES.items()}
        ignored: dict[str, Any] = {
            name: None for name, cell in cells.items() if cell and cell == getattr(options, name)
        }
        if not ignored or not self._was_begun(first_key(unsized := replace(options, **ignored))):
            return options
        warn(
            f"the sdnet that began {self._folder} ignored the width and height of a row that only upscales, "
            "so its rows still do",
            usage="give them upscale-width and upscale-height cells instead",
        )
        return unsized

    def for_picture(self, key: str, options: Options) -> Options:
        """The options with which to draw the picture that has this key in the journal."""
        return with_a1111_comments(options) if self._was_begun(key) else options

    def note_run_completed(self) -> None:
        """The whole job file has been drawn, so a row that the journal does not know is new from now on."""
        if self._last_of_version_1:
            last = "(SELECT coalesce(max(id), 0) FROM pictures)"
            self._query(f"UPDATE first_release SET last_picture = min(last_picture, {last})")

    def _was_begun(self, key: str) -> bool:
        """Whether version 1 or 2 began this picture."""
        if "a1111_comments" not in self._tables:
            return False
        return bool(self._query("SELECT 1 FROM a1111_comments WHERE request = ?", key))

    def _began_in_version_1(self, key: str) -> bool:
        """A run that was stopped may have held any row."""
        if self._last_of_version_1 == _EVERY_PICTURE:
            return True
        return bool(self._query("SELECT 1 FROM pictures WHERE request = ? AND id <= ?", key, self._last_of_version_1))


def version_1_words(line: str) -> list[str] | None:
    """Split a line of flags by plain double quotes alone. The result is None if a quote is never closed."""
    if line.count('"') % 2:
        return None
    return [word.replace('"', "") for word in _VERSION_1_WORD.findall(line)]


def _read_as_version_1(row: RereadableRow) -> Options:
    try:
        options = row.reread(version_1_words)
    except OptionError:
        options = row.options
    return replace(options, prompt=escaped(options.prompt), negative_prompt=escaped(options.negative_prompt))


def _version_1_overrides(options: Options) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    if options.lora or needs_version_1_syntax(literal(options.prompt), literal(options.negative_prompt)):
        overrides["prompt_syntax"] = options.prompt_syntax or VERSION_1_SYNTAX
    with suppress(SamplingError):
        sampler, schedule = find_sampler(options.sampling_method or "")
        if sampler.plain is not sampler:  # The SDE samplers had no Brownian tree.
            overrides["sampling_method"] = f"{sampler.plain.name} {schedule.name}" if schedule else sampler.plain.name
    return overrides


def unmarked_contact_sheets(manifest: Path) -> set[Path]:
    """Find the contact sheets of version 1, which have no JPEG comment to know them by.

    They are as many as its manifest calls for, and each has the expected size and background.
    """
    with open(manifest, "rb") as lines:
        drawn = sum(b', "file": "' in line[:40] for line in lines)
    sheets = set()
    for index, first in enumerate(range(0, drawn, _PICTURES_A_SHEET)):
        path = manifest.with_name(f"contact-sheet-{index + 1}.jpg" if index else "contact-sheet.jpg")
        if _is_unmarked_sheet(path, min(drawn - first, _PICTURES_A_SHEET)):
            sheets.add(path)
    return sheets


def _is_unmarked_sheet(path: Path, pictures: int) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    columns = math.ceil(math.sqrt(pictures))
    size = (columns * 200 + 8, math.ceil(pictures / columns) * 232 + 8)
    with suppress(PictureError), opened(path, "sheet") as sheet:
        if sheet.size == size and not sheet.getexif():
            corner = np.asarray(sheet.convert("RGB").crop((0, 0, 2, 2)), int)
            return bool(np.abs(corner - _SHEET_BACKGROUND).max() < 48)
    return False
