"""Tells the farm's own files from the user's, since the output folder may hold other things."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PNG_END = b"IEND\xaeB`\x82"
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


def is_whole_png(path: Path) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(-len(_PNG_END), os.SEEK_END)
                return file.read() == _PNG_END
    return False


def was_drawn_with(path: Path, seed: int) -> bool:
    return f" Seed: {seed},".encode() in head(path)


def is_copy_of(path: Path, png: bytes) -> bool:
    """Whether the file holds this picture, or is a cut-off one with the same header, whichever device drew it."""
    with suppress(OSError):
        if is_plain_file(path) and path.stat().st_size < 2 * len(png):
            found = path.read_bytes()
            if _PNG_END in found:
                return found == png
            header_size = png.index(b"IDAT") - 4
            return png.startswith(found[:header_size])
    return False
