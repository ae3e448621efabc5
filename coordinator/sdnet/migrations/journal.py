"""Resumes a farm's folder that an earlier version of the journal describes.

Version 1 (release 0.1) drew wildcards, comments and edits as text. Version 2 (release 0.2) took every # for the start
of a comment. An upgraded journal marks the pictures that those versions began, and they keep being drawn that way.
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
from sdnet.options import OptionError, Options
from sdnet.options.expansion import is_series
from sdnet.pictures.reading import PictureError, opened
from sdnet.sampling import SamplingError, find_sampler
from sdnet.text.wildcards import escaped, literal

_EVERY_PICTURE = 1 << 62

# The script that takes a journal from each version to the next.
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
        ALTER TABLE pictures ADD COLUMN a1111_comments INTEGER NOT NULL DEFAULT 0;
        UPDATE pictures SET a1111_comments = 1;
    """,
    3: "",  # Version 4 differs only in that a new journal has neither `first_release` nor `a1111_comments`.
}

_VERSION_1_WORD = re.compile(r'(?:[^ \t\r\n"]+|"[^"]*")+')
_PICTURES_A_SHEET = 100
_SHEET_BACKGROUND = (0x1B, 0x1B, 0x1F)


def upgrade(db: sqlite3.Connection, version: int) -> None:
    """Bring a journal to the current version. Each step is one transaction."""
    for start, script in _UPGRADES.items():
        if start >= version:
            db.executescript(f"BEGIN; {script} PRAGMA user_version = {start + 1}; COMMIT;")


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
        self._is_upgraded = bool(query("SELECT 1 FROM sqlite_master WHERE name = 'first_release'"))
        self._last_of_version_1 = query("SELECT last_picture FROM first_release")[0][0] if self._is_upgraded else 0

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

    def for_picture(self, picture: int, options: Options) -> Options:
        """The options with which to draw the picture that has this id in the journal."""
        if self._is_upgraded and self._query("SELECT 1 FROM pictures WHERE id = ? AND a1111_comments", picture):
            return with_a1111_comments(options)
        return options

    def note_run_completed(self) -> None:
        """The whole job file has been drawn, so a row that the journal does not know is new from now on."""
        if self._is_upgraded:
            last = "(SELECT coalesce(max(id), 0) FROM pictures)"
            self._query(f"UPDATE first_release SET last_picture = min(last_picture, {last})")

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
