"""Fills the user's own columns into prompts and paths, as in "a photo of {product name}"."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from sdnet.farm.headings import differ_by_one_slip
from sdnet.options import OptionError
from sdnet.options.name_templates import field_key
from sdnet.options.values import shown
from sdnet.text.verbatim import masked

_NAME = r'[^{}|"\\\n]{1,100}'
_DOUBLED = rf"\{{\{{(?P<doubled>{_NAME})\}}\}}"
_FIELD = rf"\{{(?P<name>{_NAME})\}}"
_IN_PATH = re.compile(f"{_DOUBLED}|{_FIELD}")
# A backslash escapes a field as it does a wildcard. In a path it parts two folders.
_IN_PROMPT = re.compile(rf"{_DOUBLED}|\\\{{(?P<escaped>{_NAME})\\?\}}|{_FIELD}")
_WORDS = re.compile(r"[\w #-]*[^\W\d_][\w #-]*")
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
_HEADINGS_SHOWN = 12


class UnknownColumn(OptionError):
    """A field in braces names no column."""


@lru_cache(4096)
def column_key(name: str) -> str:
    """What a heading and a field must have in common. Case, spacing and a leading # do not matter."""
    return field_key(name.strip().removeprefix("#")).replace("-", "")


def prompt_fields(prompt: str) -> list[str]:
    """What the prompt has in single braces, as it is written. These need not be columns."""
    return [found["name"] for found in _IN_PROMPT.finditer(prompt) if found["name"]]


def path_fields(path: str) -> list[str]:
    return [found["name"] for found in _IN_PATH.finditer(path) if found["name"]]


def may_be_heading(name: str) -> bool:
    """It is false for other things in braces, such as {3::red} and {0}."""
    return bool(_WORDS.fullmatch(name))


@lru_cache(4096)
def resembles(name: str, heading: str) -> bool:
    """Whether the field is the heading with a typo, or only the start of it, as {product} is of 'Product name'."""
    typed = column_key(name)
    key = column_key(heading)
    if field_key(heading.lstrip("# ")).startswith(f"{field_key(name)}-"):
        return True
    is_slip = len(key) > 2 and differ_by_one_slip(typed, key)
    return is_slip or difflib.SequenceMatcher(None, typed, key).ratio() > 0.8


def unknown_column(name: str, headings: Iterable[str]) -> UnknownColumn:
    headings = list(headings)
    if meant := next((heading for heading in headings if resembles(name, heading)), None):
        advice = f"did you mean {{{meant.lstrip('# ')}}}?"
    elif headings:
        advice = f"your columns are {', '.join(map(shown, headings[:_HEADINGS_SHOWN]))}"
    else:
        advice = "this row has none of your own"
    return UnknownColumn(f"there is no column for {{{name}}}", remedy=advice)


class Columns:
    """The user's own cells in one row."""

    def __init__(self, cells: Mapping[str, str]) -> None:
        self.cells = cells
        self._headings: dict[str, str] = {}
        for heading in sorted(cells, key=lambda each: each.startswith("#")):  # 'Colour' wins over '#Colour'
            self._headings.setdefault(column_key(heading), heading)

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._headings

    def __getitem__(self, name: str) -> str:
        return self.cells[self._headings[column_key(name)]]

    def needed(self, name: str, purpose: str) -> str:
        """A cell that must hold something."""
        if not any(each.isprintable() and not each.isspace() for each in self[name]):
            heading = self._headings[column_key(name)]
            raise OptionError(f"the column {shown(heading)} is empty, but {purpose} needs it", remedy="fill it in")
        return self[name]

    def unknown(self, names: list[str], *, strict: bool = False) -> list[str]:
        """The fields that name no column, and so stay text. It raises for one that was surely meant to name one.

        That is so if it resembles a heading, if another field beside it names a column, or if the caller is `strict`.
        """
        strict = strict or any(name in self for name in names)
        unknown = [name for name in names if name not in self and may_be_heading(name)]
        for name in unknown:
            if strict or any(resembles(name, heading) for heading in self.cells):
                raise unknown_column(name, self.cells)
        return unknown

    def in_prompt(self, prompt: str) -> str:
        is_json = _JSON_START.match(prompt)

        def fill(found: re.Match[str]) -> str:
            name = found["name"] or found["doubled"] or found["escaped"]
            if name not in self:
                return found[0]
            if not found["name"]:
                return masked(f"{{{name}}}")
            return masked(json.dumps(self[name], ensure_ascii=False)[1:-1] if is_json else self[name])

        return _IN_PROMPT.sub(fill, prompt)

    def in_path(self, path: str) -> str:
        """A cell may hold a whole path, with its folders."""
        self.unknown(path_fields(path))

        def fill(found: re.Match[str]) -> str:
            name = found["name"] or found["doubled"]
            if name not in self:
                return found[0]
            return self.needed(name, "a picture's path") if found["name"] else f"{{{name}}}"

        return _IN_PATH.sub(fill, path)
