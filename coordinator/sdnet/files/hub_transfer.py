"""Brings the chosen files of a hub id from the hub: whole, or as stand-ins while a plan is made."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sdnet.files.addresses import HubReference
from sdnet.files.disk_cache import VERSION, lease
from sdnet.files.download import cached_copy, check_room, download
from sdnet.files.errors import ModelError
from sdnet.files.headers import headers_of, place_of
from sdnet.files.integrity import is_intact
from sdnet.files.listings import Listing, RemoteFile, list_repository
from sdnet.files.stand_ins import loaded_for_plan
from sdnet_proto.storage import write_atomically

if TYPE_CHECKING:
    from sdnet.files.hub import Chooser


def bring_chosen(root: Path, reference: HubReference, revision: str, choose: Chooser) -> tuple[Path, list[str]]:
    """Return a folder and the chosen files in it. `revision` may be a commit that the reference once stood for."""
    listing = list_repository(HubReference(reference.repository, revision))
    bring = partial(_download, root, reference, listing) if loaded_for_plan() is None else stand_in
    chosen = choose_among(listing, choose, bring)
    return bring(chosen), [file.name for file in chosen]


def choose_among(listing: Listing, choose: Chooser, bring: Callable[[Sequence[RemoteFile]], Path]) -> list[RemoteFile]:
    """Let `choose` pick from a repository. `bring` puts the index in a folder, if `choose` wants to read that."""
    files = {file.name: file for file in listing.files}
    names = choose(files, None)
    if len(names) == 1 and names[0].endswith(".json"):
        names = choose(files, bring([files[names[0]]]))
    return [files[name] for name in names]


def _download(root: Path, reference: HubReference, listing: Listing, files: Sequence[RemoteFile]) -> Path:
    folder = root / "snapshots" / listing.commit
    lease(root)
    try:
        lacking = {folder / file.name: file for file in files if not is_intact(folder / file.name, file.sha256)}
        check_room(lacking)
        names = [file.name for file in listing.files]
        _write_record(root / "refs" / f"{reference.revision}.json", listing.commit, names)
    except OSError as problem:
        raise ModelError(
            f"cannot save {reference.repository} in {root}: {problem.strerror}",
            remedy="make room there, or point SDNET_HOME at another disk",
        ) from None
    for target, file in lacking.items():
        download(file, target, replace=True)
    return folder


def stand_in(files: Sequence[RemoteFile]) -> Path:
    """Return a folder with stand-ins for these files of one repository.

    A file that a cache has is linked in, so that a plan knows which workers hold its weights already.
    """
    headers_of([file for file in files if not _link_if_cached(file)])
    return place_of(files[0]).parents[files[0].name.count("/")]


def _link_if_cached(file: RemoteFile) -> bool:
    if copy := cached_copy(file):
        path = place_of(file)
        with suppress(OSError):  # Windows allows links only to some users
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.resolve() != copy:
                path.unlink(missing_ok=True)  # a stand-in from before the file was downloaded
                path.symlink_to(copy)
            return True
    return False


def _write_record(path: Path, commit: str, listed: Collection[str]) -> None:
    write_atomically(path, json.dumps({"version": VERSION, "commit": commit, "files": sorted(listed)}).encode())
