"""Deleted pictures wait in a hidden subfolder of their own directory, which is always on the same disk.

An *entry* is a file's path within its directory: NAME, or .sdnet-trash/TIME-RANDOM/NAME once it is deleted. So the
trash needs no record but itself.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from sdnet.pictures.writing import numbered_names

TRASH = ".sdnet-trash"
KEPT_SECONDS = 30 * 24 * 3600
_BIN = re.compile(r"\d{1,12}-[0-9a-f]{8}", re.ASCII)


def new_bin() -> str:
    """The place for the pictures that are deleted together."""
    return f"{TRASH}/{int(time.time())}-{secrets.token_hex(4)}"


def bins(directory: Path) -> list[str]:
    with suppress(OSError):
        if not (directory / TRASH).is_symlink():
            with os.scandir(directory / TRASH) as found:
                names = [each.name for each in found if each.is_dir(follow_symlinks=False)]
            return [f"{TRASH}/{name}" for name in names if _BIN.fullmatch(name)]
    return []


def is_deleted(entry: str) -> bool:
    return entry.startswith(TRASH)


def name_of(entry: str) -> str:
    return entry.rpartition("/")[2]


def is_expired(entry: str) -> bool:
    return is_deleted(entry) and time.time() - int(entry.split("/")[1].partition("-")[0]) > KEPT_SECONDS


def delete(directory: Path, name: str, bin: str) -> str:
    """Return the new entry. Like the other changes, it raises OSError."""
    if (directory / TRASH).is_symlink():
        raise OSError(errno.ELOOP, f"{TRASH} is a link")
    (directory / bin).mkdir(parents=True, exist_ok=True)
    (directory / name).rename(directory / bin / name)
    return f"{bin}/{name}"


def restore(directory: Path, entry: str) -> str:
    """Return the name, which is numbered if another file has taken the old one."""
    path = next(filter(_reserve, numbered_names(directory / name_of(entry))))
    try:
        os.replace(directory / entry, path)
    except OSError:
        path.unlink()
        raise
    _remove_empty_bin(directory / entry)
    return path.name


def purge(directory: Path, entry: str) -> None:
    (directory / entry).unlink(missing_ok=True)
    _remove_empty_bin(directory / entry)


def _reserve(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _remove_empty_bin(file: Path) -> None:
    with suppress(OSError):
        file.parent.rmdir()
        file.parent.parent.rmdir()
