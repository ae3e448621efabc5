"""Tells a job file's format, and splits the file into rows: a list of prompts, a table or JSON."""

from __future__ import annotations

import csv
import difflib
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
from sdnet.foreign.job_lines import field_name
from sdnet.options import FIELDS, OptionError, flag_of, known_option, option_name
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

_ONE_COLUMN = "\x1f"  # a delimiter that no line holds, so that a prompt keeps its commas
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_NOTES = ("id", "note", "notes", "comment", "comments")
_TOTALS = ("total", "totals", "grand total", "sum")
_SYNONYMS = {"prompts": "prompt", "positive prompt": "prompt", "guidance": "cfg_scale", "guidance scale": "cfg_scale"}
_SPELLINGS = (*FIELDS, "sampler")
_SHORT_HEADING = 5


class ColumnsRow(NamedTuple):
    """A row that gives its values by heading or by key."""

    line: int
    values: dict[str, object]
    columns: Mapping[str, str] = MappingProxyType({})


class FlagsRow(NamedTuple):
    """A line such as --prompt "a red house" --steps 8."""

    line: int
    text: str


class BadRow(NamedTuple):
    line: int
    message: str
    columns: Mapping[str, str] = MappingProxyType({})  # the user's own cells, by heading


RawRow = ColumnsRow | FlagsRow | BadRow


class _TextLine(NamedTuple):
    number: int
    text: str


def read_rows(path: Path) -> Iterator[RawRow]:
    """The rows in order, read as they are needed. A problem with the whole file raises `SdnetError`."""
    overlong: deque[int] = deque()

    def refused(before: float) -> Iterator[BadRow]:
        while overlong and overlong[0] < before:
            yield BadRow(overlong.popleft(), f"is over {MAX_LINE:,} characters long; put each job on its own line")

    for row in _rows_by_format(path, _read_lines(path, overlong.append)):
        yield from refused(row.line)
        yield row
    yield from refused(math.inf)


def _rows_by_format(path: Path, source: Iterator[_TextLine]) -> Iterator[RawRow]:
    lines, again = itertools.tee(source)
    head = list(itertools.islice((line for line in again if line.text.strip(' \t\n,;"')), _HEAD_LINES))
    del again  # or the tee would keep every line for it
    suffix = path.suffix.lower()
    start = "".join(line.text for line in head if not _BLANK_OR_COMMENT.match(line.text)).lstrip()
    if re.match(r'\[\s*\{\s*"|\{\s*\n\s*"', start) or (suffix == ".json" and start.startswith("[")):
        return _json_document_rows(lines, path)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\{\s*"[^"]*"\s*:', start):
        return _json_rows(lines)
    header = _find_header(head)
    if suffix in (".csv", ".tsv") and head:
        header = header or _bare_column(head)
        if not header:
            raise SdnetError(
                f"{path} has no header. Its first row must name the columns, such as prompt,seed,steps. "
                "If it is a plain list of prompts, rename it to end in .txt"
            )
        return _table_rows(lines, header, str(path))
    # Excel's "Unicode Text" is a table in a .txt file. In a list of prompts, only a clear header makes one.
    if header and ("prompt" in header.options or (header.delimiter == "\t" and len(header.options) > 1)):
        return _table_rows(lines, header, str(path))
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
        if re.match(r"--[a-zA-Z]", text):
            yield FlagsRow(number, text)
        else:
            yield ColumnsRow(number, {"prompt": text})


def _json_row(number: int, item: object) -> RawRow:
    if isinstance(item, str):
        return ColumnsRow(number, {"prompt": item})
    if not isinstance(item, dict):
        return BadRow(number, f'must be an object such as {{"prompt": "a red house"}}, not {shown(item)}')
    return ColumnsRow(number, {key: value for key, value in item.items() if value is not None and not _is_note(key)})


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
        names = (_known(heading) for heading in self.headings if 0 < len(heading) < 40)
        return {name for name in names if name}


def _plain(heading: str) -> str:
    """Turn 'negativePrompt' into 'negative prompt', and 'Width (px):' into 'width'."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|\(.*?\)|[-_*:\u200b]", " ", heading[:100])
    return " ".join(spaced.lower().split())


def _known(heading: str) -> str | None:
    plain = _plain(heading)
    return known_option(heading) or known_option(_SYNONYMS.get(plain, plain)) or field_name(plain)


def _is_note(heading: str) -> bool:
    return heading.lstrip().startswith("#") or _plain(heading) in _NOTES


def option_for(heading: str) -> str:
    """The option that a column's heading or a JSON key names. An unknown one raises `OptionError` with a suggestion."""
    return _known(heading) or option_name(heading)


def _split(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [text]


def _find_header(head: Sequence[_TextLine]) -> _TableHeader | None:
    """The line and delimiter that give the most options. Titles and Excel's `sep=` line may stand above it."""
    stated = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0].text, re.IGNORECASE) if head else None
    delimiters = (stated[1],) if stated and stated[1] not in '" ' else _DELIMITERS
    best = None
    best_score = (0, False, 0)
    for line in head:
        for delimiter in delimiters:
            cells = _split(line.text, delimiter) if len(line.text) < 4000 else []
            header = _TableHeader(line.number, delimiter, tuple(cells))
            names = header.options
            score = (len(names), "prompt" in names, len(cells))
            # One name proves little below the top: 'a castle, hires' is a prompt.
            convincing = len(names) > 1 or "prompt" in names or (names and line is head[0])
            if convincing and score > best_score:
                best = header
                best_score = score
        option_count, has_prompt, _ = best_score
        if option_count > 1 and has_prompt:
            break
    return best


def _bare_column(head: Sequence[_TextLine]) -> _TableHeader | None:
    """The header to assume for a single column of prompts. A spreadsheet quotes the cells that hold its delimiter."""
    if any(all(len(_split(line.text, delimiter)) > 1 for line in head) for delimiter in ",;\t"):
        return None
    return _TableHeader(0, _ONE_COLUMN, ("prompt",))


def _columns(header: _TableHeader, source: str) -> list[str | None]:
    """Each column's option, or None for a column that is ignored."""
    columns: list[str | None] = []
    where = f"{source}, line {header.line}"
    for heading in header.headings:
        name = None if _is_note(heading) else _known(heading)
        if name and name in columns:
            raise OptionError(f"{where}: two columns give {name}; remove or rename one")
        if heading and not name and not _is_note(heading):
            _report_unknown_column(heading, where)
        columns.append(name)
    return columns


def _report_unknown_column(heading: str, where: str) -> None:
    """A misspelt option would spoil every row, so it stops the run. Any other heading only gets a warning."""
    spelt = _plain(heading).replace(" ", "_")
    close = difflib.get_close_matches(spelt, _SPELLINGS, 3, 0.75)
    # Short words resemble each other by chance, as 'title' does 'tiled' and 'mood' does 'mode'.
    meant = [name for name in close if len(spelt) > _SHORT_HEADING or _differ_by_one_slip(spelt, name)]
    if meant:
        raise OptionError(
            f"{where}: the column {shown(heading)} is not an option; did you mean {flag_of(meant[0])!r}? "
            "To keep a column of notes, put # before its heading"
        )
    hint = f"did you mean {flag_of(close[0])!r}?" if close else ""
    warn(f"{where}: the column {shown(heading)} is not an option, and is ignored", remedy=hint)


def _differ_by_one_slip(typed: str, name: str) -> bool:
    """Whether one letter after the first is missing, extra or wrong, or two neighbours are swapped."""
    if typed[0] != name[0]:
        return False
    while typed and name and typed[0] == name[0]:
        typed = typed[1:]
        name = name[1:]
    missing = typed == name[1:]
    extra = typed[1:] == name
    wrong = typed[1:] == name[1:]
    swapped = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return missing or extra or wrong or swapped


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


def _table_rows(lines: Iterable[_TextLine], header: _TableHeader, source: str) -> Iterator[RawRow]:
    columns = _columns(header, source)
    width = max(index for index, heading in enumerate(header.headings) if heading) + 1
    for number, cells in _records((line for line in lines if line.number > header.line), header.delimiter):
        if cells is None:
            yield BadRow(number, 'a quote is never closed; inside quotes, write a quote as ""')
        elif _is_filler(cells, header):
            continue
        elif next(filter(None, cells)).lower().rstrip(":") in _TOTALS and width > 1:
            yield BadRow(number, "looks like a row of totals, and is not drawn")
        elif any(cells[width:]):
            advice = f"put quotes around text with {header.delimiter!r}"
            yield BadRow(number, f"has more cells than the header's {width}; {advice}")
        else:
            given = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
            headed = zip(header.headings, columns, itertools.chain(cells, itertools.repeat("")), strict=False)
            yield ColumnsRow(number, given, {heading: cell for heading, name, cell in headed if heading and not name})
