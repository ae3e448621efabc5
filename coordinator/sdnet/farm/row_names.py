"""Makes a row's name template from its `output` cell or from --name, and refuses a name that another row has."""

from __future__ import annotations

import re
import sqlite3
import unicodedata

from sdnet.farm.columns import Columns, UnknownColumn, resembles, unknown_column
from sdnet.farm.picture_names import file_type, without_ending
from sdnet.options import OptionError, Options
from sdnet.options.name_templates import (
    MAX_NAME_BYTES,
    UNSAFE_SIGN,
    escaped,
    fields_in,
    filled,
    is_field,
    partly_filled,
    similar_field,
)
from sdnet.options.values import shown

_HIDDEN_OR_DEVICE = re.compile(r"\.|(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_PADDING = re.compile(r"(?<=[^{}]):0?[1-9]d?(?=\})")  # as in {number:03}
_CELL_BYTES = 120  # a longer cell is cut short


def is_built_in_field(key: str) -> bool:
    """Whether a name can use this field without any column."""
    return key == "line" or is_field(key)


def checked_name(value: object) -> str:
    """A name as the user wrote it, which may have fields."""
    name = str(value)
    is_safe = name.isprintable() and not UNSAFE_SIGN.search(_PADDING.sub("", name) if fields_in(name) else name)
    is_safe = is_safe and not _HIDDEN_OR_DEVICE.match(name) and not name.endswith((".", " "))
    if not (isinstance(value, str | int) and is_safe and len(name.encode()) <= MAX_NAME_BYTES):
        raise OptionError(f"output must be a plain file name such as house.png, with no folder, not {shown(value)}")
    return name


def name_template(name: str, columns: Columns, line: int, *, may_be_plain: bool) -> str:
    """The name with the columns and {line} filled in.

    With `may_be_plain`, braces are part of the name if none of them holds a known field, as in logo{v2}.png.
    """
    keys = fields_in(name)
    unknown = [key for key in keys if key not in columns and not is_built_in_field(key)]
    if may_be_plain and len(unknown) == len(keys) and not UNSAFE_SIGN.search(name):
        columns.unknown(unknown)
        return escaped(name)
    if unknown:
        raise _unknown_field(unknown[0], columns)
    cells = {key: _cut_short(columns.needed(key, "the file's name")) for key in keys if key in columns}
    template = partly_filled(name, {"line": str(line)} | cells).rstrip(". ")
    if not template or _HIDDEN_OR_DEVICE.match(template):
        template = f"_{template}"
    if len(template.encode()) > MAX_NAME_BYTES:
        raise OptionError(
            f"the name {shown(template)} has over {MAX_NAME_BYTES} bytes", remedy="use fewer columns in it"
        )
    return template


def _unknown_field(key: str, columns: Columns) -> UnknownColumn:
    resembles_a_column = any(resembles(key, heading) for heading in columns.cells)
    if not resembles_a_column and (meant := similar_field(key)):
        return UnknownColumn(f"a file's name cannot use {{{key}}}", remedy=f"did you mean {{{meant}}}?")
    return unknown_column(key, columns.cells)


def _cut_short(cell: str) -> str:
    return cell.encode(errors="replace")[:_CELL_BYTES].decode(errors="ignore")


class TakenNames:
    """The names of the rows so far. SQLite spills them to a temporary file, so that memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # a generator may be closed on any thread
        self._db.execute("CREATE TABLE names (name TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def refusal(self, template: str, options: Options, line: int) -> str | None:
        """Take the name for this row, or say why not. A name that still has fields is settled by the farm."""
        if fields_in(template):
            return None
        written = filled(template, options, number=1)
        name = without_ending(written) + file_type(written, options).suffix
        # Windows and macOS take names that differ only in case, or in how an accent is stored, for one file.
        key = unicodedata.normalize("NFC", name).casefold()
        if earlier := self._db.execute("SELECT line FROM names WHERE name = ?", (key,)).fetchone():
            return f"line {earlier[0]} already writes {name}; give each row its own name"
        self._db.execute("INSERT INTO names VALUES (?, ?)", (key, line))
        return None

    def close(self) -> None:
        self._db.close()
