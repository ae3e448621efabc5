"""Opens job, prompt and settings files as text, in whichever encoding an editor or a spreadsheet saved them."""

from __future__ import annotations

import io
import locale
import sys

from sdnet_proto.sizes import KIB

# Among all encodings, a few accented letters are too little to go by. Excel's plain CSV is in Windows's code page.
_CODE_PAGE = locale.getencoding() if sys.platform == "win32" else "cp1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _CODE_PAGE)
_SAMPLE_BYTES = 32 * KIB


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Wrap the file so that it is decoded as it is read. A file that is not text raises ValueError."""
    encoding: str | None = "utf-8"
    if not (sample := _sample(file)).isascii() or 0 in sample:
        import chardet  # only when there is something to detect, since it takes 0.2 s to start

        encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("is not text")
    return io.TextIOWrapper(file, encoding, "replace")


def may_be_misread(text: str, file: io.TextIOWrapper) -> bool:
    """Whether this part of the file depends on a guessed code page, or had bytes that could not be decoded."""
    return not text.isascii() and (not file.encoding.lower().startswith("utf") or "\ufffd" in text)


def _sample(file: io.BufferedReader) -> bytes:
    """Return the first block that is not all ASCII, or else the first block. A pipe gives what has come so far."""
    if not file.seekable():
        return file.peek(_SAMPLE_BYTES)
    first = file.read(_SAMPLE_BYTES)
    later = iter(lambda: file.read(_SAMPLE_BYTES), b"") if first.isascii() else ()
    sample = next((block for block in later if not block.isascii()), first)
    sample += file.read(4)  # the block may end inside its only character beyond ASCII
    file.seek(0)
    return sample
