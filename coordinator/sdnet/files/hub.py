"""Finds the files of a hub id: in sdnet's cache, in Hugging Face's, or else on the hub."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sdnet.files.addresses import HubReference
from sdnet.files.disk_cache import VERSION, download_folder_of, lease
from sdnet.files.errors import ModelError
from sdnet.files.hosts import HUGGING_FACE
from sdnet.files.integrity import is_intact, relies_on
from sdnet.files.listings import COMMIT

# A chooser picks the files that are needed from a list, or raises ModelError. It may read the folder, if there is one.
# If it picks one JSON file alone, it is asked again once that is in the folder.
Chooser = Callable[[Collection[str], Path | None], list[str]]


def fetch(reference: HubReference, choose: Chooser) -> tuple[Path, list[str]]:
    """Return a folder and the chosen files in it. The network is used only if no cache has them all intact.

    Inside `headers_only`, the files that are not here are stand-ins.
    """
    root = download_folder_of(reference.repository)
    if root.is_dir():
        lease(root)
    folder, names = _cached(root, reference, choose) or _from_hub(root, reference, choose)
    for name in names:
        relies_on(folder / name)
    return folder, names


def _from_hub(root: Path, reference: HubReference, choose: Chooser) -> tuple[Path, list[str]]:
    # The branch may have moved on, and a repair must bring back the same model.
    repaired = _damaged_commit(root, reference)
    if HUGGING_FACE.is_forbidden:
        state = "is damaged and must be downloaded again" if repaired else "has not been downloaded"
        raise ModelError(f"{reference.repository} {state}, and HF_HUB_OFFLINE forbids it")

    from sdnet.files.hub_transfer import bring_chosen  # a model that is here needs none of that code

    return bring_chosen(root, reference, repaired or reference.revision, choose)


def is_cached(reference: HubReference, choose: Chooser) -> bool:
    return _cached(download_folder_of(reference.repository), reference, choose) is not None


def cached_commit(reference: HubReference) -> str | None:
    """Return the commit of the files that were downloaded, if there are any."""
    snapshots = (folder for folder, _ in _snapshots(download_folder_of(reference.repository), reference))
    return next((folder.name for folder in snapshots if folder.is_dir()), None)


def files_in(folder: Path) -> list[str]:
    """List the files of a folder and of its subfolders, as a hub would."""
    found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _cached(root: Path, reference: HubReference, choose: Chooser) -> tuple[Path, list[str]] | None:
    def is_usable(file: Path) -> bool:
        if file.is_relative_to(root):
            return is_intact(file)
        blob = file.resolve().name  # Hugging Face's cache names a large file by its SHA-256
        return is_intact(file, blob) if len(blob) == 64 and COMMIT.fullmatch(blob) else file.is_file()

    for folder, listed in _snapshots(root, reference):
        with suppress(ModelError, OSError):
            names = choose(listed, folder)
            if all(is_usable(folder / name) for name in names):
                return folder, names
        if folder.is_relative_to(root) and _damaged_commit(root, reference):
            break  # Hugging Face's cache may hold another commit
    return None


def _damaged_commit(root: Path, reference: HubReference) -> str | None:
    """Return the commit of sdnet's own download, if one of its files is damaged."""
    for folder, listed in _snapshots(root, reference):
        present = (folder / name for name in listed if folder.is_relative_to(root) and (folder / name).is_file())
        with suppress(OSError):
            if not all(is_intact(file) for file in present):
                return folder.name
    return None


def _snapshots(root: Path, reference: HubReference) -> Iterator[tuple[Path, list[str]]]:
    """Yield sdnet's own snapshot with the hub's list of files, and then the one in Hugging Face's cache."""
    with suppress(OSError, ValueError):
        match json.loads((root / "refs" / f"{reference.revision}.json").read_bytes()):
            case {"version": version, "commit": str(commit), "files": list(names)} if version == VERSION:
                yield root / "snapshots" / commit, [name for name in names if isinstance(name, str)]
    with suppress(OSError, ValueError):
        theirs = HUGGING_FACE.cache_of(reference.repository)
        commit = reference.revision
        if not COMMIT.fullmatch(commit):
            commit = (theirs / "refs" / commit).read_text().strip()
        folder = theirs / "snapshots" / commit
        yield folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
