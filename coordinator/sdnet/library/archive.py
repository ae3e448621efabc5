"""Streams pictures as a ZIP file, with one piece of one picture in memory."""

from __future__ import annotations

import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sdnet.library.library import PictureFile
from sdnet.pictures.writing import numbered_names
from sdnet_proto.sizes import MIB

LEFT_OUT = "left-out.txt"
_NOT_ON_WINDOWS = re.compile(r'[\\:*?"<>|\x00-\x1f]')


class _Pipe(io.RawIOBase):
    """It cannot seek, so `zipfile` writes each size after its file."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: Any) -> int:
        self._written += data
        return len(data)

    def take(self) -> bytes:
        taken = bytes(self._written)
        self._written.clear()
        return taken


class _Names:
    """Hands out names that differ even on a disk that ignores case."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._candidates: dict[str, Iterator[Path]] = {}

    def free(self, wanted: str) -> str:
        wanted = unicodedata.normalize("NFC", _NOT_ON_WINDOWS.sub("_", wanted))
        if wanted.casefold() in self._taken:
            candidates = self._candidates.setdefault(wanted, numbered_names(Path(wanted)))
            wanted = next(path.name for path in candidates if path.name.casefold() not in self._taken)
        self._taken.add(wanted.casefold())
        return wanted


def zipped(files: Iterable[PictureFile], count: int) -> Iterator[bytes]:
    """The pictures are compressed already, so they are only stored. If fewer than `count` are left, a note says so."""
    pipe = _Pipe()
    names = _Names()
    missing = count
    with zipfile.ZipFile(pipe, "w") as archive:
        for file in files:
            if not file.is_current():
                continue
            try:
                entry = zipfile.ZipInfo.from_file(file.path, names.free(file.name), strict_timestamps=False)
                source = open(file.path, "rb")  # noqa: SIM115, since a later failure must break the download
            except OSError:
                continue
            missing -= 1
            entry.external_attr = 0o100644 << 16
            with source, archive.open(entry, "w") as packed:
                while piece := source.read(MIB):
                    packed.write(piece)
                    yield pipe.take()
        if missing:
            archive.writestr(LEFT_OUT, f"{missing} of the {count} pictures had changed or could not be read.\n")
    yield pipe.take()
