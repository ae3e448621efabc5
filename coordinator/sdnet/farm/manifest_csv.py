"""Writes manifest.csv, whose cells stay text in a spreadsheet, and never replaces one that the user has edited."""

from __future__ import annotations

import csv
import hashlib
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sdnet.farm.manifest_entry import JobFile, ManifestEntry, replacing
from sdnet.farm.ownership import is_plain_file, own_name

_NAME = "manifest.csv"
_STATE = ".sdnet-lists.json"
_STATE_VERSION = 1
_HEADINGS = ("file", "status", "verdict", "seed", "prompt", "varied", "error", "line")

_FORMULA = re.compile(r"['\t\r]|\s*[=+\-@＝＋－＠]")
_SMALL_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")  # Excel shows, and saves, twelve digits as 1.23457E+11
_CONSTANT = re.compile(
    r"\s*(?:true|false|wahr|falsch|vrai|faux|verdader|verdadeiro|verdadero|vero|falso|waar|onwaar|#\S+[!?]|#n/?[adv])\s*",
    re.IGNORECASE,
)
_LETTERS = re.compile(r"[^\W\d_]+")
_AFTER_A_NUMBER = re.compile(r"[edapthz]|am|pm|uhr|de|[年月日時时分秒년월일]", re.IGNORECASE)
_CURRENCY = re.compile(r"kr|zł|kč|ft|lei|fr|r|rs|us|eur|usd|gbp|chf", re.IGNORECASE)
# A spreadsheet reads dates in its user's language, and takes the start of these words too.
_DATE_WORDS = """
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
    januar jänner februar märz mrz mai juni juli oktober dezember
    janvier février mars avril juin juillet août septembre octobre novembre décembre
    enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre
    gennaio febbraio aprile maggio giugno luglio settembre ottobre dicembre
    januari februari maart mrt mei augustus maj augusti desember
    janeiro fevereiro março maio junho julho setembro outubro novembro dezembro
"""
_DATE_STARTS = {word[:length] for word in _DATE_WORDS.split() for length in range(3, len(word) + 1)}
log = logging.getLogger(__name__)


def as_cell(text: str) -> str:
    """The text with an apostrophe before it, if a spreadsheet would run it or turn it into something else."""
    return f"'{text}" if _FORMULA.match(text) or _CONSTANT.fullmatch(text) or _may_be_converted(text) else text


def _may_be_converted(text: str) -> bool:
    """Whether it has digits, and no word that could not be part of a number, a price, a date or a time."""
    digit = re.search(r"\d", text)
    if not digit or _SMALL_NUMBER.fullmatch(text):
        return False
    return all(_may_go_with_digits(word[0], word.start() > digit.start()) for word in _LETTERS.finditer(text))


@lru_cache(4096)
def _may_go_with_digits(word: str, is_after_digit: bool) -> bool:
    is_unit = _CURRENCY.fullmatch(word) or (is_after_digit and _AFTER_A_NUMBER.fullmatch(word))
    return bool(is_unit) or unicodedata.normalize("NFC", word).lower() in _DATE_STARTS


class _Written(NamedTuple):
    """What is remembered of the last CSV. It has two digests, since a crash may leave the old file or the new."""

    name: str = ""
    digests: Sequence[str] = ()
    delimiter: str = ","


def _read_state(folder: Path) -> _Written:
    with suppress(OSError, ValueError, KeyError, TypeError):  # then no CSV is known to be the farm's
        stored = json.loads((folder / _STATE).read_bytes())
        written = _Written(Path(stored["name"]).name, list(stored["digests"]), stored["delimiter"])
        if stored["version"] == _STATE_VERSION and isinstance(written.delimiter, str) and len(written.delimiter) == 1:
            return written
    return _Written()


def _digest(path: Path) -> str:
    with suppress(OSError):
        if is_plain_file(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _is_job_file(path: Path, job_file: JobFile | None) -> bool:
    with suppress(OSError):
        return job_file is not None and os.path.samefile(path, job_file.path)
    return False


def write_csv(
    folder: Path, entries: Iterable[ManifestEntry], headings: Sequence[str], job_file: JobFile | None
) -> None:
    """`headings` are those of the user's columns. Without a `job_file`, the last delimiter is kept."""
    last = _read_state(folder)
    delimiter = job_file.delimiter if job_file else last.delimiter

    def is_ours(path: Path) -> bool:
        return path.name == last.name and _digest(path) in last.digests and not _is_job_file(path, job_file)

    def destination(finished: Path) -> Path:
        """This is settled last, in case the user saves the file while a long list is written."""
        path = own_name(folder / _NAME, is_ours, quietly=True)
        if path.name not in (_NAME, last.name):
            log.warning("%s is yours or has your edits, so it is kept, and the farm writes %s", _NAME, path.name)
        if path.name != last.name and is_ours(folder / last.name):
            (folder / last.name).unlink()
        written = _Written(path.name, list(filter(None, map(_digest, (path, finished)))), delimiter)
        with replacing(folder / _STATE) as state:
            json.dump({"version": _STATE_VERSION, **written._asdict()}, state)
        return path

    try:
        with replacing(folder / _NAME, destination) as file:
            file.write("\ufeff")  # Excel takes a file without this mark for its own code page.
            # Every cell is quoted, since LibreOffice splits at commas, semicolons and tabs alike.
            table = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
            table.writerow(map(as_cell, [*headings, *_own_headings(headings)]))
            table.writerows(map(as_cell, _cells(entry, headings)) for entry in entries)
    except PermissionError:  # Windows locks a file that is open in Excel.
        log.warning("%s cannot be replaced, so it is out of date; close it, and give the command again", _NAME)


def _own_headings(headings: Sequence[str]) -> list[str]:
    """The user's headings stay as they are. Where the farm's would be the same, it gets "sdnet" before it."""
    taken = {heading.casefold() for heading in headings}
    names = []
    for name in _HEADINGS:
        while name in taken:
            name = f"sdnet {name}"
        names.append(name)
    return names


def _cells(entry: ManifestEntry, headings: Sequence[str]) -> list[str]:
    return [
        *(entry.columns.get(heading, "") for heading in headings),
        entry.file or "",
        "failed" if entry.error or not entry.file else "drawn",
        entry.verdict or "",
        "" if entry.seed is None else str(entry.seed),
        entry.prompt,
        ", ".join(entry.differences),
        entry.error or "",
        str(entry.line),
    ]
