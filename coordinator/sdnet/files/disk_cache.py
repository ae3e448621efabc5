"""The coordinator's cache under SDNET_HOME, which holds downloads and converted tensors.

A lease keeps `sdnet cache free` from deleting a folder that a running process uses. Each process locks a file of its
own for each such folder, and the system releases the lock however the process ends.
"""

from __future__ import annotations

import atexit
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from sdnet.files.integrity import name_for_path, read_record
from sdnet_proto.home import home
from sdnet_proto.storage import locked

VERSION = 1  # it is part of each folder's path, so that other versions' files are never touched

# Leases outlast the models, since a waiting job may need one that is no longer cached.
_leased: dict[Path, ExitStack] = {}
_leases_lock = threading.Lock()


def downloads_folder() -> Path:
    return home().absolute() / "hub" / f"v{VERSION}"


def download_folder_of(repository: str) -> Path:
    return downloads_folder() / repository.replace("/", "--")


def converted_folder() -> Path:
    return home().absolute() / "converted" / f"v{VERSION}"


def digests_file(name: str) -> Path:
    """Return the file with the hashes of one model file's tensors. `name` is that file's `name_for_path`."""
    return home().absolute() / "hashes" / f"v{VERSION}" / f"{name}.json"


class DiskCacheEntry(NamedTuple):
    """A folder that `sdnet cache` lists."""

    model: str
    what: str
    folder: Path

    def free(self) -> int:
        """Delete the folder unless another running process has leased it, and return the bytes that were freed."""
        before = size_of(self.folder)
        remove_unless_leased(self.folder)
        return before - size_of(self.folder)


def size_of(path: str | Path) -> int:
    """Return the bytes in a file or below a folder. Links inside do not count, since deleting one frees nothing."""
    with suppress(OSError):
        if os.path.isfile(path):
            return os.path.getsize(path)
    files = [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
    total = 0
    for file in files:
        with suppress(OSError):
            total += 0 if file.is_symlink() else file.stat().st_size
    return total


def cache_entries() -> Iterator[DiskCacheEntry]:
    downloads = downloads_folder()
    for folder in sorted(downloads.glob("*--*")):
        yield DiskCacheEntry(folder.name.replace("--", "/", 1), "download", folder)
    for folder in sorted(converted_folder().glob("*/")):
        match read_record(digests_file(folder.name)):
            case {"path": str(source)}:
                model = _model_of(Path(source), downloads.resolve())
            case _:
                model = "(unknown)"
        yield DiskCacheEntry(model, "converted tensors", folder)
    for name in ("programs", "triton"):
        if (home() / name).is_dir():
            yield DiskCacheEntry("(kernels)", "compiled", home() / name)


def _model_of(file: Path, downloads: Path) -> str:
    if file.is_relative_to(downloads):
        return file.relative_to(downloads).parts[0].replace("--", "/", 1)
    return file.parents[1].name if any(file.parent.parent.glob("*model_index.json")) else file.stem


def lease(folder: Path) -> None:
    """Protect `folder` until this process ends. Call it before looking at what the folder holds."""
    leases = _leases_of(folder)
    with _leases_lock, suppress(OSError):  # nothing can be freed from a read-only home
        if leases not in _leased:
            with locked(leases / "gate"):
                _drop_ended(leases)
                held = ExitStack()
                held.enter_context(locked(leases / f"{secrets.token_hex(8)}.lock"))
                _leased[leases] = held


@atexit.register
def _end_leases() -> None:
    """Left to the interpreter's shutdown, each lock would fail to release and print a traceback."""
    with _leases_lock:
        while _leased:
            _leased.popitem()[1].close()


def remove_unless_leased(folder: Path) -> None:
    """Delete `folder` unless another process has leased it. This process gives up its own lease."""
    leases = _leases_of(folder)
    with _leases_lock, ExitStack() as stack:
        if leases in _leased:
            _leased.pop(leases).close()
        with suppress(OSError):  # a full disk must not stop its user from making room
            stack.enter_context(locked(leases / "gate"))
        _drop_ended(leases)
        if not any(leases.glob("*.lock")):
            shutil.rmtree(folder, ignore_errors=True)  # Windows keeps a file that is mapped


def _leases_of(folder: Path) -> Path:
    return home().absolute() / "leases" / f"v{VERSION}" / name_for_path(folder.resolve())


def _drop_ended(leases: Path) -> None:
    for file in leases.glob("*.lock"):
        with suppress(OSError):  # TimeoutError is one, and means that its process is running
            with locked(file, wait=False):
                pass
            file.unlink()
