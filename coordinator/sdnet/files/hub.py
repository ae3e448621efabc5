"""Fetches files from a Hugging Face hub. The hub's own client needs a Rust extension that phones cannot install."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from sdnet.files.disk_cache import VERSION, downloads_folder, lease
from sdnet.files.errors import ModelError, quoted
from sdnet.files.integrity import is_intact, note_download, relies_on, sha256_of
from sdnet_proto.storage import locked, write_atomically

DEFAULT_ENDPOINT = "https://huggingface.co"

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_REFERENCE = re.compile(rf"({_WORD}/{_WORD})(?:@({_WORD}))?(?::(.+))?", re.ASCII)
_HEX = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# A chooser picks the files that are needed from a list, or raises ModelError. It may read the folder, if there is one.
# If it picks one JSON file alone, it is asked again once that is in the folder.
Chooser = Callable[[Collection[str], Path | None], list[str]]


@dataclass(frozen=True)
class HubReference:
    """A hub id, which is OWNER/NAME with an optional @REVISION and an optional :FILE."""

    repository: str
    revision: str = "main"
    file: str = ""

    @staticmethod
    def parse(text: str) -> HubReference | None:
        match = _REFERENCE.fullmatch(text)
        if match is None or "--" in match[1] or (match[3] and not _stays_inside(match[3])):
            return None
        return HubReference(match[1], match[2] or "main", match[3] or "")


class _ListedFile(NamedTuple):
    size: int | None
    sha256: str  # empty for small files


def fetch(reference: HubReference, choose: Chooser) -> tuple[Path, list[str]]:
    """Return a folder and the chosen files in it. The network is used only if no cache has them all intact."""
    root = _root(reference)
    if root.is_dir():
        lease(root)
    folder, names = _cached(root, reference, choose) or _downloaded(root, reference, choose)
    for name in names:
        relies_on(folder / name)
    return folder, names


def _downloaded(root: Path, reference: HubReference, choose: Chooser) -> tuple[Path, list[str]]:
    # The branch may have moved on, and a repair must bring back the same model.
    repaired = _damaged_commit(root, reference)
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        state = "is damaged and must be downloaded again" if repaired else "has not been downloaded"
        raise ModelError(f"{reference.repository} {state}, and HF_HUB_OFFLINE forbids it")

    from sdnet.files.download import ExpectedFile, HubClient  # importing requests takes a tenth of a second

    endpoint = (os.environ.get("HF_ENDPOINT") or DEFAULT_ENDPOINT).rstrip("/")
    with HubClient(reference.repository, _token()) as client:
        revision = repaired or reference.revision
        answer = client.json(f"{endpoint}/api/models/{reference.repository}/revision/{revision}?blobs=true")
        commit, listed = _listing(reference, answer)
        names = choose(listed, None)
        folder = root / "snapshots" / commit
        lease(root)

        def download(name: str) -> None:
            target = folder / name
            if not is_intact(target, listed[name].sha256) and not _link_cached_blob(reference, listed[name], target):
                url = f"{endpoint}/{reference.repository}/resolve/{commit}/{quote(name)}"
                partial = root / "partial" / hashlib.sha256(f"{commit}/{name}".encode()).hexdigest()
                sha256 = client.download(url, name, partial, ExpectedFile(*listed[name]))
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(partial, target)
                note_download(target, sha256)

        try:
            with locked(root / "lock"):
                _write_record(root / "refs" / f"{reference.revision}.json", commit, listed)
                if len(names) == 1 and names[0].endswith(".json"):
                    download(names[0])
                    names = choose(listed, folder)
                for name in names:
                    download(name)
        except OSError as problem:
            raise ModelError(
                f"cannot save {reference.repository} in {root}: {problem.strerror}",
                remedy="make room there, or point SDNET_HOME at another disk",
            ) from None
    return folder, names


def cached_commit(reference: HubReference) -> str | None:
    """Return the commit of the files that were downloaded, if there are any."""
    snapshots = (folder for folder, _ in _snapshots(_root(reference), reference))
    return next((folder.name for folder in snapshots if folder.is_dir()), None)


def _root(reference: HubReference) -> Path:
    return downloads_folder() / reference.repository.replace("/", "--")


def files_in(folder: Path) -> list[str]:
    """List the files of a folder and of its subfolders, as a hub would."""
    found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _cached(root: Path, reference: HubReference, choose: Chooser) -> tuple[Path, list[str]] | None:
    def is_usable(file: Path) -> bool:
        if file.is_relative_to(root):
            return is_intact(file)
        blob = file.resolve().name  # Hugging Face's cache names a large file by its SHA-256
        return is_intact(file, blob) if len(blob) == 64 and _HEX.fullmatch(blob) else file.is_file()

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
        theirs = _huggingface_folder(reference)
        commit = reference.revision
        if not _HEX.fullmatch(commit):
            commit = (theirs / "refs" / commit).read_text().strip()
        folder = theirs / "snapshots" / commit
        yield folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _write_record(path: Path, commit: str, listed: Collection[str]) -> None:
    write_atomically(path, json.dumps({"version": VERSION, "commit": commit, "files": sorted(listed)}).encode())


def _listing(reference: HubReference, answer: object) -> tuple[str, dict[str, _ListedFile]]:
    match answer:
        case {"sha": str(commit), "siblings": list(entries)} if _HEX.fullmatch(commit):
            listed = {}
            for entry in entries:
                match entry:
                    case {"rfilename": str(name)} if not _stays_inside(name):
                        continue
                    case {"rfilename": str(name), "lfs": {"sha256": str(digest), "size": int(size)}}:
                        listed[name] = _ListedFile(size, digest if _HEX.fullmatch(digest) else "")
                    case {"rfilename": str(name)}:
                        listed[name] = _ListedFile(entry["size"] if isinstance(entry.get("size"), int) else None, "")
            return commit, listed
    raise ModelError(
        f"the hub's answer about {quoted(reference.repository)} lists no files", remedy="check HF_ENDPOINT"
    )


def _stays_inside(name: str) -> bool:
    return name.isprintable() and not set(name) & set("\\:") and not {"", ".", ".."} & set(name.split("/"))


def _link_cached_blob(reference: HubReference, listed: _ListedFile, target: Path) -> bool:
    """Link to a file that is already in Hugging Face's cache, although the rest of the model is not."""
    blob = _huggingface_folder(reference) / "blobs" / listed.sha256
    if listed.sha256 and blob.is_file() and blob.stat().st_size == listed.size and sha256_of(blob) == blob.name:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a link whose blob was deleted
        for link in (os.link, os.symlink):
            with suppress(OSError, AttributeError):
                link(blob.absolute(), target)
                note_download(target, listed.sha256)
                return True
    return False


def _huggingface_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("HF_HOME") or cache / "huggingface"))


def _huggingface_folder(reference: HubReference) -> Path:
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or _huggingface_home() / "hub"
    return Path(os.path.expanduser(cache)) / f"models--{reference.repository.replace('/', '--')}"


def _token() -> str:
    """Return the token from the environment, or the one that `hf auth login` saved."""
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not token:
        with suppress(OSError, ValueError):
            token = Path(
                os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or _huggingface_home() / "token")
            ).read_text()
    if not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise ModelError("the Hugging Face token has characters that no token has", remedy="check HF_TOKEN")
    return token
