"""Tells a job file's format, and splits the file into rows: a list of prompts, a table or JSON."""

from __future__ import annotations

import csv
import io
import itertools
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from sdnet.context import warn
from sdnet.farm.columns import column_key, path_fields, resembles, unknown_column
from sdnet.farm.headings import how_to_mark, is_note, known, misspelt_option, option_of_column
from sdnet.options import OptionError, flag_of
from sdnet.options.values import shown
from sdnet.text.dialects import COMMENT_LINE
from sdnet.text_files import as_text, may_be_misread
from sdnet_proto.errors import SdnetError

MAX_LINE = 1 << 20
_HEAD_LINES = 20  # how far down the header may stand, not counting blank lines
_SAVE_AS_CSV = "save it as CSV (File > Save As > CSV UTF-8) and give that file"
_OTHER_FORMATS = {
    b"PK\x03\x04": f"is an Excel workbook (.xlsx) or another zipped document; {_SAVE_AS_CSV}",
    b"\xd0\xcf\x11\xe0": f"is an Excel workbook (.xls) or another Office document; {_SAVE_AS_CSV}",
    b"{\\rtf": "is rich text; save it as plain text (in TextEdit: Format > Make Plain Text)",
    b"%PDF-": "is a PDF; give a text, CSV or JSON Lines file",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
}
_FENCE = re.compile(r"```\w*\s*")
_BLANK_OR_COMMENT = re.compile(rf"\s*({COMMENT_LINE}|//|$)")
_BETWEEN_JSON_ITEMS = re.compile(r"[\s,]*")

_OPEN_CELL = re.compile(r'(?:^|[,;\t|])"[^",;\t|][^"]{0,200}$')

_ONE_COLUMN = "\x1f"  # a delimiter that no line holds, so that a prompt keeps its commas
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_TOTALS = ("total", "totals", "grand total", "sum")


class Table(NamedTuple):
    """What the rows under one header have in common."""

    delimiter: str
    own: frozenset[str]  # the headings that set no option


class ColumnsRow(NamedTuple):
    """A row that gives its values by heading or by key."""

    line: int
    values: dict[str, object]  # in the file's order; None keeps the default
    table: Table | None = None


class FlagsRow(NamedTuple):
    """A line such as --prompt "a red house" --steps 8."""

    line: int
    text: str


class BadRow(NamedTuple):
    line: int
    message: str
    columns: Mapping[str, str] = MappingProxyType({})  # the user's own cells, by heading
    output: str | None = None  # the name, if the row was refused because an earlier one has it


RawRow = ColumnsRow | FlagsRow | BadRow


class _TextLine(NamedTuple):
    number: int
    text: str


def read_rows(path: Path, fields: Sequence[str] = ()) -> Iterator[RawRow]:
    """The rows in order, read as they are needed. A problem with the whole file raises `SdnetError`.

    `fields` are what the command line has in braces. They help to find a header that names no option.
    """
    overlong: deque[int] = deque()

    def refused(before: float) -> Iterator[BadRow]:
        while overlong and overlong[0] < before:
            yield BadRow(overlong.popleft(), f"is over {MAX_LINE:,} characters long; put each job on its own line")

    for row in _rows_by_format(path, _read_lines(path, overlong.append), fields):
        yield from refused(row.line)
        yield row
    yield from refused(math.inf)


def _rows_by_format(path: Path, source: Iterator[_TextLine], fields: Sequence[str]) -> Iterator[RawRow]:
    lines, again = itertools.tee(source)
    head = list(itertools.islice((line for line in again if line.text.strip(' \t\n,;"')), _HEAD_LINES))
    del again  # or the tee would keep every line for it
    suffix = path.suffix.lower()
    start = "".join(line.text for line in head if not _BLANK_OR_COMMENT.match(line.text)).lstrip()
    if re.match(r'\[\s*\{\s*"|\{\s*\n\s*"', start) or (suffix == ".json" and start.startswith("[")):
        return _json_document_rows(lines, path)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\{\s*"[^"]*"\s*:', start):
        return _json_rows(lines)
    is_spreadsheet = suffix in (".csv", ".tsv")
    header = _find_header(head, fields if is_spreadsheet else ())
    if is_spreadsheet and head:
        header = header or _assumed_header(path, head, fields)
    # Excel's "Unicode Text" is a table in a .txt file. In a list of prompts, only a clear header makes one.
    elif not (header and ("prompt" in header.options or (header.delimiter == "\t" and len(header.options) > 1))):
        header = _header_by_fields(head, fields)
    if header:
        return _table_rows(lines, header, _table(path, header, head, fields))
    return _prompt_rows(lines)


def _read_lines(path: Path, on_overlong: Callable[[int], None]) -> Iterator[_TextLine]:
    """A pipe works too. Each line keeps its newline. One that is too long is reported, and left blank."""
    try:
        with open(path, "rb") as file, _opened(path, file) as text:
            yield from _numbered(path, text, on_overlong)
    except OSError as error:
        raise SdnetError(f"cannot read the job file {path}: {error.strerror}") from None


def _opened(path: Path, file: io.BufferedReader) -> io.TextIOWrapper:
    for signature, complaint in _OTHER_FORMATS.items():
        if file.peek().startswith(signature):
            raise SdnetError(f"{path} {complaint}")
    try:
        return as_text(file)
    except ValueError as problem:
        raise SdnetError(f"{path} {problem}; a job file is a list of prompts, a CSV or JSON Lines") from None


def _numbered(path: Path, file: io.TextIOWrapper, on_overlong: Callable[[int], None]) -> Iterator[_TextLine]:
    warned = False
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(text) == MAX_LINE and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE)
            on_overlong(number)
            text = "\n"
        if not warned and may_be_misread(text, file):
            warned = True
            warn(
                f"{path}, line {number} is not UTF-8 and is read as {text[:80]!r}",
                remedy="if that is wrong, save the file as UTF-8",
            )
        if _FENCE.fullmatch(text):  # pasted from a chat or a web page
            text = "\n"
        # Files joined with `cat` have marks in the middle, and those joined with Windows's `copy` end in Ctrl-Z.
        yield _TextLine(number, text.lstrip("\ufeff").rstrip("\x1a\0"))


def _meaningful(lines: Iterable[_TextLine]) -> Iterator[_TextLine]:
    return (_TextLine(number, text.strip()) for number, text in lines if not _BLANK_OR_COMMENT.match(text))


def _prompt_rows(lines: Iterable[_TextLine]) -> Iterator[RawRow]:
    for number, text in _meaningful(lines):
        if re.match(r"--#?[a-zA-Z]", text):
            yield FlagsRow(number, text)
        else:
            yield ColumnsRow(number, {"prompt": text})


def _json_row(number: int, item: object) -> RawRow:
    if isinstance(item, str):
        return ColumnsRow(number, {"prompt": item})
    if not isinstance(item, dict):
        return BadRow(number, f'must be an object such as {{"prompt": "a red house"}}, not {shown(item)}')
    return ColumnsRow(number, item)


def _json_rows(lines: Iterable[_TextLine]) -> Iterator[RawRow]:
    for number, text in _meaningful(lines):
        try:
            yield _json_row(number, json.loads(text.removesuffix(","), strict=False))
        except json.JSONDecodeError as error:
            yield BadRow(number, f"is not JSON: {error.msg} at character {error.colno}")
        except (ValueError, RecursionError):
            yield BadRow(number, "is not JSON: too large")


def _json_document_rows(lines: Iterable[_TextLine], path: Path) -> Iterator[RawRow]:
    """Read an array, or objects that are spread over several lines. Unlike the other formats, this is read whole."""
    text = "".join("\n" if _BLANK_OR_COMMENT.match(line.text) else line.text for line in lines).rstrip()
    if text.lstrip().startswith("["):
        text = text.replace("[", " ", 1).removesuffix("]")
    decoder = json.JSONDecoder(strict=False)
    number = 1
    start = end = 0
    while (gap := _BETWEEN_JSON_ITEMS.match(text, end)) and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            item, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            raise SdnetError(f"{path}, line {getattr(error, 'lineno', number)} is not JSON: {cause}") from None
        yield _json_row(number, item)


@dataclass(frozen=True)
class _TableHeader:
    line: int  # 0 for a bare column of prompts
    delimiter: str
    headings: tuple[str, ...]

    @property
    def options(self) -> set[str]:
        names = (known(heading) for heading in self.headings if 0 < len(heading) < 40)
        return {name for name in names if name}

    def named_by(self, fields: Sequence[str]) -> set[str]:
        """The keys of the fields that it has a column for."""
        return set(map(column_key, fields)).intersection(map(column_key, self.headings)) if fields else set()


def _split(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [text]


def _with_wrapped_cells_joined(head: Sequence[_TextLine]) -> Iterator[_TextLine]:
    """A heading may hold a line break. The joined line has the number of its last part."""
    index = 0
    while index < len(head):
        end = index
        if _OPEN_CELL.search(head[index].text):
            quotes = itertools.accumulate(line.text.count('"') for line in head[index:])
            end = next((at for at, count in enumerate(quotes, index) if count % 2 == 0), index)
        yield _TextLine(head[end].number, " ".join(line.text.rstrip("\n") for line in head[index : end + 1]))
        index = end + 1


def _possible_headers(head: Sequence[_TextLine]) -> Iterator[list[_TableHeader]]:
    """Each line as each delimiter splits it. Excel's `sep=` line settles the delimiter."""
    stated = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0].text, re.IGNORECASE) if head else None
    delimiters = (stated[1],) if stated and stated[1] not in '" ' else _DELIMITERS
    for line in _with_wrapped_cells_joined(head):
        text = line.text if len(line.text) < 4000 else ""
        yield [_TableHeader(line.number, delimiter, tuple(_split(text, delimiter))) for delimiter in delimiters]


def _find_header(head: Sequence[_TextLine], fields: Sequence[str]) -> _TableHeader | None:
    """The line and delimiter that give the most options and fields. Titles may stand above it."""
    best = None
    best_score = (0, False, 0, 0)
    most_named = 0
    for index, headers in enumerate(_possible_headers(head)):
        for header in headers:
            names = header.options
            named = header.named_by(fields)
            filled = sum(map(bool, header.headings)) if named else 0  # a title may be one of the fields too
            score = (len(names | named), "prompt" in names, len(header.headings), filled)
            # One name proves little below the top: 'a castle, hires' is a prompt.
            convincing = len(names) > 1 or "prompt" in names or named or (names and index == 0)
            # A product may be called Seed or Mask, so no later line wins with fewer of the fields.
            if convincing and score > best_score and len(named) >= most_named:
                most_named = len(named)
                best = header
                best_score = score
        option_count, has_prompt, *_ = best_score
        if option_count > 1 and has_prompt:
            break
    return best


def _header_by_fields(head: Sequence[_TextLine], fields: Sequence[str]) -> _TableHeader | None:
    """A pipe or a text file is a table if a line has tabs and a field, or if the first line has every field."""
    header = _find_header(head, fields) if fields else None
    if not header or not (named := header.named_by(fields)):
        return None
    is_complete = header.line == head[0].number and named == set(map(column_key, fields))
    return header if is_complete or header.delimiter == "\t" else None


def _assumed_header(path: Path, head: Sequence[_TextLine], fields: Sequence[str]) -> _TableHeader:
    """A CSV file without a header must be one column of prompts. A spreadsheet quotes cells that hold its delimiter."""
    is_table = any(all(len(_split(line.text, delimiter)) > 1 for line in head) for delimiter in ",;\t")
    if fields:
        headers = itertools.chain.from_iterable(_possible_headers(head[:3] if is_table else head[:1]))
        headings = max((list(filter(None, header.headings)) for header in headers), key=len)
        if is_table or any(resembles(name, heading) for name in fields for heading in headings):
            raise SdnetError(f"{path}: {unknown_column(fields[0], headings)}")
        warn(f"{path} is read as a list of prompts, since it has no column for {{{fields[0]}}}")
    if is_table:
        raise SdnetError(
            f"{path} has no header that names an option, such as prompt,seed,steps. If the columns are your own, "
            'use them as in --prompt "a photo of {product}". If it is a plain list of prompts, rename it to end in .txt'
        )
    return _TableHeader(0, _ONE_COLUMN, ("prompt",))


def _table(path: Path, header: _TableHeader, head: Sequence[_TextLine], fields: Sequence[str]) -> Table:
    where = f"{path}, line {header.line}"
    below = [line for line in head if line.number > header.line]
    first_rows = [cells for _, cells in _records(below, header.delimiter) if cells]
    options = set()
    own = []
    for index, heading in enumerate(_distinct(header.headings)):
        first_cells = [cells[index] for cells in first_rows if index < len(cells) and cells[index]]
        name = option_of_column(header.headings[index], first_cells)
        if name in options:
            raise OptionError(f"{where}: two columns give {name}", remedy=f"remove one, or {how_to_mark(heading)}")
        if name:
            options.add(name)
        elif heading:
            own.append(heading)
    # A misspelt option would spoil every row, so it stops the run.
    for heading in header.headings:
        meant = None if is_note(heading) or known(heading) else misspelt_option(heading)
        if meant and not _is_used(heading, fields, head, path):
            raise OptionError(
                f"{where}: the column {shown(heading)} is not an option; did you mean {flag_of(meant)!r}? "
                f"If it is your own, call it {shown('#' + heading)}"
            )
    return Table("," if header.delimiter == _ONE_COLUMN else header.delimiter, frozenset(own))


def _is_used(heading: str, fields: Sequence[str], head: Sequence[_TextLine], path: Path) -> bool:
    """Whether the command line or any row has the heading in braces. Of a pipe, only the first rows can be seen."""
    lines = _read_lines(path, lambda _: None) if path.is_file() else head
    in_rows = (name.partition(":")[0] for line in lines for name in path_fields(line.text))
    return column_key(heading) in map(column_key, itertools.chain(fields, in_rows))


def _distinct(headings: Sequence[str]) -> list[str]:
    """A heading that comes again is given a number, as in 'Notes (2)'."""
    counts = (headings[:index].count(heading) if heading else 0 for index, heading in enumerate(headings))
    return [f"{heading} ({count + 1})" if count else heading for heading, count in zip(headings, counts, strict=True)]


def _records(lines: Iterable[_TextLine], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and its cells. A quote that never closes gives None, and costs only its own line."""
    source = iter(lines)
    again: deque[_TextLine] = deque()  # lines that a quote swallowed, which are to be read again
    taken: list[_TextLine] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line.text

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            # Strict reading also refuses text after a closing quote, which is harmless.
            balanced = len(taken) == 1 and taken[0].text.count('"') % 2 == 0
            yield taken[0].number, _split(taken[0].text, delimiter) if balanced else None
            continue
        if cells is None:
            return
        yield taken[0].number, [cell.strip() for cell in cells]


def _is_filler(cells: list[str], header: _TableHeader) -> bool:
    """Whether the record is empty, a repeated header or a comment."""
    empty = not any(cell.strip(",; \t") for cell in cells)
    return empty or tuple(cells) == header.headings or cells[0].startswith("# ")


def _table_rows(lines: Iterable[_TextLine], header: _TableHeader, table: Table) -> Iterator[RawRow]:
    headings = _distinct(header.headings)
    width = max(index for index, heading in enumerate(headings) if heading) + 1
    for number, cells in _records((line for line in lines if line.number > header.line), header.delimiter):
        if cells is None:
            yield BadRow(number, 'a quote is never closed; inside quotes, write a quote as ""')
            continue
        if _is_filler(cells, header):
            continue
        headed = {heading: cell for heading, cell in itertools.zip_longest(headings, cells, fillvalue="") if heading}
        own = {heading: cell for heading, cell in headed.items() if heading in table.own}
        if next(filter(None, cells)).lower().rstrip(":") in _TOTALS and width > 1:
            yield BadRow(number, "looks like a row of totals, and is not drawn", own)
        elif any(cells[width:]):
            advice = f"put quotes around text with {header.delimiter!r}"
            yield BadRow(number, f"has more cells than the header's {width}; {advice}", own)
        else:
            yield ColumnsRow(number, {heading: cell or None for heading, cell in headed.items()}, table)
