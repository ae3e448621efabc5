"""Writing files that several processes share, and that a crash must not leave half written."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def partial_beside(path: Path) -> Path:
    """Where to write before taking `path`. The farm knows its own leftovers by the shape of this name."""
    return path.with_name(f".{secrets.token_hex(8)}.partial")


def write_atomically(path: Path, data: bytes, *, mode: int = 0o666) -> None:
    """A reader sees the old content or the new, never a part. Missing folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(path)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path` against all other holders. It is freed if this process dies.

    Without `wait`, a lock that is taken raises TimeoutError.
    """
    import filelock  # here, since it brings in asyncio and many commands take no lock

    with filelock.FileLock(path, blocking=wait, poll_interval=0.005):
        yield
