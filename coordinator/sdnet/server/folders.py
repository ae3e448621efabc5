"""Care of the folders that the server writes to: who may read them, and what a kill leaves in them."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
ABANDONED_SECONDS = 3600
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")  # as `partial_beside` names them

Partials = Mapping[Path, tuple[int, int]]  # each file's size and modification time


def make_private(folder: Path) -> None:
    """Create it, or close it to other users if it exists. A link leads to a folder of the user's, which is left."""
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    if not folder.is_symlink():
        with suppress(OSError):  # FAT and some network shares have no modes
            folder.chmod(PRIVATE_FOLDER)


def clear_partials(folders: Sequence[Path], earlier: Partials) -> Partials:
    """Delete the half-written files that kills have left. Gives those that another process may still be writing.

    A write takes seconds at most. So a file is stale if it is an hour old, or has not changed since an `earlier` call.
    """
    recent = {}
    for path in (path for folder in folders for path in _partials_in(folder)):
        with suppress(OSError):
            status = path.lstat()
            stamp = status.st_size, status.st_mtime_ns
            if earlier.get(path) == stamp or time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
            else:
                recent[path] = stamp
    return recent


def _partials_in(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if _PARTIAL.fullmatch(name)]
    except OSError:
        return []
