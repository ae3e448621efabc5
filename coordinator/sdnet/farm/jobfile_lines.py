"""A job file's numbered lines, in whichever encoding an editor or a spreadsheet saved them."""

from __future__ import annotations

import codecs
import io
import locale
import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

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
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_FENCE = re.compile(r"```\w*\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path, on_overlong: Callable[[int], None]) -> Iterator[Line]:
    """One pass, so a pipe works too. Each line keeps its newline. One that is too long is reported, and left blank."""
    try:
        with open(path, "rb") as file:
            encoding = _encoding(path, file.peek(1024)[:1024])
            errors = "surrogateescape" if encoding == "utf-8" else "replace"
            with io.TextIOWrapper(file, encoding, errors) as text:
                yield from _decoded(path, text, on_overlong)
    except OSError as error:
        raise SdnetError(f"cannot read the job file {path}: {error.strerror}") from None


def _encoding(path: Path, head: bytes) -> str:
    for signature, complaint in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise SdnetError(f"{path} {complaint}")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if 0 in head.rstrip(b"\0"):
        raise SdnetError(f"{path} is not text; a job file is a list of prompts, a CSV or JSON Lines")
    return "utf-8"


def _decoded(path: Path, file: io.TextIOWrapper, on_overlong: Callable[[int], None]) -> Iterator[Line]:
    # Excel's plain "CSV" is in Windows's code page, which the file does not name.
    code_page, warned = locale.getencoding() if sys.platform == "win32" else "cp1252", False
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(text) == MAX_LINE and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE)
            on_overlong(number)
            text = "\n"
        if _UNDECODED.search(text):
            text = text.encode("utf-8", "surrogateescape").decode(code_page, "replace")
            if not warned:
                advice = "if that is wrong, save the file as UTF-8"
                log.warning(
                    "%s, line %d is not UTF-8 and is read as %s: %r; %s", path, number, code_page, text[:80], advice
                )
            warned = True
        if _FENCE.fullmatch(text):  # pasted from a chat or a web page
            text = "\n"
        # Files joined with `cat` have marks in the middle, and those joined with Windows's `copy` end in Ctrl-Z.
        yield Line(number, text.lstrip("\ufeff").rstrip("\x1a\0"))
