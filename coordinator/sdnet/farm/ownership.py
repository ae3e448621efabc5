"""Tells the farm's own files from the user's, since the output folder may hold other things."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PNG_END = b"IEND\xaeB`\x82"
_JPEG_START = b"\xff\xd8"
_JPEG_SCAN = b"\xff\xda"
_JPEG_END = b"\xff\xd9"
_HEAD_BYTES = 1 << 18  # holds the parameters of any prompt
log = logging.getLogger(__name__)


def is_plain_file(path: Path) -> bool:
    """The farm writes only plain files, so a link, a folder or a pipe is the user's."""
    return os.path.isfile(path) and not os.path.islink(path)


def head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    """The first bytes of a plain file. The result is empty for anything else, and if the file cannot be read."""
    with suppress(OSError):
        if is_plain_file(path):
            with open(path, "rb") as file:
                return file.read(size)
    return b""


def own_name(path: Path, is_ours: Callable[[Path], bool], *, quietly: bool = False) -> Path:
    """The first of NAME, sdnet-NAME, sdnet-2-NAME and so on that is free or holds what an earlier run wrote there."""
    prefixes = itertools.chain(("", "sdnet-"), (f"sdnet-{number}-" for number in itertools.count(2)))
    names = (path.with_name(prefix + path.name) for prefix in prefixes)
    chosen = next(name for name in names if not os.path.lexists(name) or is_ours(name))
    if chosen != path and not chosen.exists() and not quietly:
        log.warning("%s was not made by sdnet, so it is kept, and the farm writes %s", path, chosen.name)
    return chosen


def is_whole(path: Path) -> bool:
    """Whether the file is a picture that is not cut off. An editor may have saved it as another type than it was."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                start = file.read(12)
                size = file.seek(0, os.SEEK_END)
                if start.startswith(b"RIFF"):
                    return size >= int.from_bytes(start[4:8], "little") + 8
                end = _JPEG_END if start.startswith(_JPEG_START) else _PNG_END
                file.seek(-len(end), os.SEEK_END)
                if file.read() == end:
                    return True
            # Some editors append data. A JPEG's thumbnail has an end too, but that comes before the last scan.
            data = path.read_bytes()
            return end in (data.rpartition(_JPEG_SCAN)[2] if end == _JPEG_END else data)
    return False


def is_copy_of(path: Path, data: bytes) -> bool:
    """Whether the file holds these bytes, or only their beginning, so that nothing is lost if they replace it."""
    with suppress(OSError):
        return is_plain_file(path) and path.stat().st_size <= len(data) and data.startswith(path.read_bytes())
    return False
