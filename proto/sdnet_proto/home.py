"""SDNET_HOME, the private folder in which a machine keeps its keys, pictures, settings and caches."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from sdnet_proto.errors import SdnetError

DEFAULT_NAME = ".sdnet"
# All that sdnet keeps directly in its home, up to the first dot of each name. In a folder that also holds other things,
# this tells sdnet's files from the rest. A test fails if the source uses a name that is not listed.
ENTRIES = frozenset(
    {
        "converted",
        "defaults",
        "devices",
        "farms",
        "fingerprints",
        "gallery",
        "hashes",
        "hub",
        "identity",
        "index",
        "inputs",
        "key",
        "leases",
        "models",
        "opencl-driver",
        "probes",
        "programs",
        "queue",
        "rescued",
        "tabs",
        "timings",
        "trials",
        "triton",
        "uploads",
        "warm",
        "weights",
        "wildcards",
        "workers",
    }
)
_ENDINGS = ("", "json", "lock", "previous", "toml")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def home(*, make: bool = True) -> Path:
    """`SDNET_HOME`, or `~/.sdnet`. With `make`, it is made if it is missing, and sdnet's part is made private.

    A home that cannot be made is still returned, since many commands can do without it.
    """
    folder = _location()
    if str(folder).startswith("~"):
        raise SdnetError(f"{folder} begins with a home folder that is not known; set SDNET_HOME to a full path")
    if make:
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _close_to_others(folder)
    return folder


def is_kept_in_home(path: Path) -> bool:
    """Whether this is one of sdnet's own files, and not a user's file in a folder that also serves as the home."""
    folder, path = _location().absolute(), path.absolute()
    return folder in path.parents and _is_entry(path.relative_to(folder).parts[0])


def make_private_folder(folder: Path) -> bool:
    """Make a folder that is sdnet's alone, or close an existing one to other users. Returns whether it is private."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return _make_private(folder)


def _location() -> Path:
    return Path(os.path.expanduser(os.environ.get("SDNET_HOME") or f"~/{DEFAULT_NAME}"))


def _is_entry(name: str) -> bool:
    stem, _, ending = name.partition(".")
    return stem in ENTRIES and ending in _ENDINGS


def _close_to_others(folder: Path) -> None:
    mode = folder.stat().st_mode
    if sys.platform == "win32" or not mode & _OTHERS:
        return
    names = [name for name in os.listdir(folder) if not name.endswith(".partial")]
    is_shared = bool(mode & stat.S_ISVTX) or not all(map(_is_entry, names))
    is_sdnets_alone = folder.name == DEFAULT_NAME or not is_shared
    if is_sdnets_alone and _make_private(folder.resolve()):
        return
    # Others may need this folder, or it is not ours to change, as with a volume in Kubernetes.
    for name in filter(_is_entry, set(names) - {"models"}):  # other programs may read the same models
        _make_private(folder / name)


def _make_private(path: Path) -> bool:
    """A symbolic link, and anything that another user owns, is left as it is."""
    if sys.platform == "win32":  # where a file takes its folder's access list, and modes mean nothing
        return True
    try:
        status = path.lstat()
        if status.st_uid != os.geteuid() or stat.S_ISLNK(status.st_mode):
            return False
        if status.st_mode & _OTHERS:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
    except OSError:  # a read-only disk, or one that has no permissions
        return False
    return True
