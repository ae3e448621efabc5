"""Reads the compressed entries of the zip files that torch writes."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

from sdnet.files.errors import damaged
from sdnet.files.stand_ins import open_bytes

# What zipfile raises for a damaged, encrypted or exotic archive.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError, OverflowError)


def read_member(path: Path, member: str, offset: int, length: int) -> bytes:
    try:
        with open_bytes(path) as file, zipfile.ZipFile(file).open(member) as entry:
            entry.seek(offset)
            return entry.read(length)
    except ZIP_ERRORS as problem:
        raise damaged(path, f"its archive cannot be unpacked ({problem})") from None
