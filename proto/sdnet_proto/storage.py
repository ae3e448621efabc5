"""Writing files that several processes share, and that a crash must not leave half written."""

from __future__ import annotations

import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sdnet_proto.home import home, is_kept_in_home

PRIVATE_FILE = 0o600
ABANDONED_SECONDS = 3600

Partials = Mapping[Path, tuple[int, int]]  # each file's size and modification time


def partial_beside(path: Path) -> Path:
    """A temporary name in the same folder, for a file that will be renamed to `path`."""
    return path.with_name(f".{secrets.token_hex(8)}.partial")


def is_partial(name: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{16}\.partial", name))


def clear_partials(folders: Sequence[Path], earlier: Partials) -> Partials:
    """Delete the half-written files of killed processes, and return those that another may still be writing.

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
        return [folder / name for name in os.listdir(folder) if is_partial(name)]
    except OSError:
        return []


def write_atomically(path: Path, data: bytes, *, mode: int = 0o666) -> None:
    """Write a file so that a reader sees the old content or the new, never a part. Missing folders are made.

    A file that is replaced keeps its permissions as far as `mode` allows, and a symbolic link is written through.
    """
    _make_folder_of(path)
    if is_kept_in_home(path):
        mode &= 0o700
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # such as /dev/null, which must stay what it is
        path.write_bytes(data)
        return
    target = path.resolve()
    partial = partial_beside(target)
    first_mode = mode & 0o700 if old else mode
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
            if old:
                _copy_access(old, file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _make_folder_of(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_kept_in_home(path):
        home()  # which closes the new folder to other users, before anything is put in it


def _copy_access(old: os.stat_result, descriptor: int, mode: int) -> None:
    if sys.platform == "win32":
        return
    mode &= old.st_mode
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:  # the old group's rights must not pass to another group
        mode &= ~stat.S_IRWXG
    with suppress(OSError):  # a disk that has no permissions
        os.fchmod(descriptor, mode)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path` against all other holders. It is freed if this process dies.

    Without `wait`, a lock that is taken raises TimeoutError.
    """
    import filelock  # here, since it brings in asyncio and many commands take no lock

    _make_folder_of(path)
    with filelock.FileLock(path, blocking=wait, poll_interval=0.005):
        yield
