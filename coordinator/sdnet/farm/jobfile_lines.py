"""A job file's numbered lines."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from sdnet.text_files import as_text, may_be_misread
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

MAX_LINE = 1 << 20
_SAVE_AS_CSV = "save it as CSV (File > Save As > CSV UTF-8) and give that file"
_OTHER_FORMATS = {
    b"PK\x03\x04": f"is an Excel workbook (.xlsx) or another zipped document; {_SAVE_AS_CSV}",
    b"\xd0\xcf\x11\xe0": f"is an Excel workbook (.xls) or another Office document; {_SAVE_AS_CSV}",
    b"{\\rtf": "is rich text; save it as plain text (in TextEdit: Format > Make Plain Text)",
    b"%PDF-": "is a PDF; give a text, CSV or JSON Lines file",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
}
_FENCE = re.compile(r"```\w*\s*")


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path, on_overlong: Callable[[int], None]) -> Iterator[Line]:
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


def _numbered(path: Path, file: io.TextIOWrapper, on_overlong: Callable[[int], None]) -> Iterator[Line]:
    warned = False
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(text) == MAX_LINE and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE)
            on_overlong(number)
            text = "\n"
        if not warned and may_be_misread(text, file):
            warned, advice = True, "if that is wrong, save the file as UTF-8"
            log.warning("%s, line %d is not UTF-8 and is read as %r; %s", path, number, text[:80], advice)
        if _FENCE.fullmatch(text):  # pasted from a chat or a web page
            text = "\n"
        # Files joined with `cat` have marks in the middle, and those joined with Windows's `copy` end in Ctrl-Z.
        yield Line(number, text.lstrip("\ufeff").rstrip("\x1a\0"))
