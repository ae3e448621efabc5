"""Keeps `sdnet cache free` from deleting the downloads and converted tensors of a process that is still running.

Each process locks a file of its own for each folder that it uses. The system frees the lock however the process ends.
"""

from __future__ import annotations

import secrets
import shutil
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from sdnet.files.integrity import name_for_path
from sdnet_proto.home import home
from sdnet_proto.storage import locked

VERSION = 1

# They outlast the models, since a waiting job may need one that is no longer cached.
_leased: dict[Path, ExitStack] = {}
_lock = threading.Lock()


def lease(folder: Path) -> None:
    """Keeps `folder` until this process ends. Call it before looking at what the folder holds."""
    leases = _leases_of(folder)
    with _lock, suppress(OSError):  # nothing can be freed from a read-only home
        if leases not in _leased:
            with locked(leases / "gate"):
                _drop_ended(leases)
                held = ExitStack()
                held.enter_context(locked(leases / f"{secrets.token_hex(8)}.lock"))
                _leased[leases] = held


def remove_unless_leased(folder: Path) -> None:
    """A process that asks for this gives up its own lease."""
    leases = _leases_of(folder)
    with _lock, ExitStack() as stack:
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
