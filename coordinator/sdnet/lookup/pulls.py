"""SDNET_HOME/models, and the list in it of which files each pulled name stands for."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sdnet.files.integrity import is_intact, read_record
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

VERSION = 1
_LIST_NAME = "pulled.json"

_is_trying = ContextVar("is_trying", default=False)


class PulledFile(NamedTuple):
    path: str  # of a file or a diffusers folder
    published: str = ""  # the name that its makers gave it
    sha256: str = ""
    is_own: bool = False  # the user had it already

    def is_whole(self) -> bool:
        """Whether it is there and undamaged. It is hashed only if it has been written to since the pull."""
        return is_intact(Path(self.path), self.sha256) if self.sha256 else os.path.exists(self.path)


class Pull(NamedTuple):
    name: str
    kind: str  # as `ModelsFolder` names it
    address: str  # the hub id that means the same files, if there is one
    quant: str
    main: PulledFile
    companions: dict[str, PulledFile]  # by the option that takes each
    quants: tuple[str, ...] = ()  # all that were on offer


def home_models(*, make: bool = True) -> Path:
    """It is the user's data and no cache, and it may not exist yet. `make` is about the home around it."""
    return home(make=make).absolute() / "models"


def _list_file() -> Path:
    return home_models() / _LIST_NAME


def pulls() -> list[Pull]:
    """The pulls whose main file is still there, the latest first."""
    return [pull for pull in _stored_pulls() if os.path.exists(pull.main.path)]


def _stored_pulls() -> tuple[Pull, ...]:
    """A damaged list counts as empty, since pulling again finds the files and downloads nothing."""
    folder = home_models(make=False)
    try:
        return _parsed((folder / _LIST_NAME).read_bytes(), folder)
    except (OSError, ValueError, RecursionError):
        return ()


@lru_cache(maxsize=1)
def _parsed(text: bytes, folder: Path) -> tuple[Pull, ...]:
    """Each request asks several times."""
    match json.loads(text):
        case {"version": version, "pulls": list(stored)} if version == VERSION:
            return tuple(pull for each in stored if (pull := _read_pull(each, folder)))
    return ()


def _read_pull(stored: object, folder: Path) -> Pull | None:
    match stored:
        case {
            "name": str(name),
            "kind": str(kind),
            "address": str(address),
            "quant": str(quant),
            "files": dict(files),
            "quants": list(quants),
        }:
            read = {field: file for field, each in files.items() if (file := _read_file(each, folder))}
            if main := read.pop("main", None):
                return Pull(name, kind, address, quant, main, read, tuple(map(str, quants)))
    return None


def _read_file(stored: object, folder: Path) -> PulledFile | None:
    match stored:
        case {"path": str(path), "published": str(published), "sha256": str(sha256), "is_own": bool(is_own)}:
            return PulledFile(str(folder / path), published, sha256, is_own)
    return None


def pull_named(name: str, kind: str = "") -> Pull | None:
    """`name` may be the hub id that was pulled."""
    of_kind = (pull for pull in pulls() if kind in ("", pull.kind))
    return next((pull for pull in of_kind if name and name.casefold() in _names(pull)), None)


def _names(pull: Pull) -> tuple[str, str]:
    return pull.name.casefold(), pull.address.casefold()


def pull_of_file(path: str | os.PathLike[str]) -> Pull | None:
    whole = os.path.abspath(path)
    if not os.path.exists(whole):  # a hub id or the demo, for which the list need not be read
        return None
    return next((pull for pull in _stored_pulls() if pull.main.path == whole), None)


def is_pulled(path: str | os.PathLike[str]) -> bool:
    return _is_trying.get() or pull_of_file(path) is not None


@contextmanager
def as_if_pulled() -> Iterator[None]:
    """Inside, any model counts as pulled, so that a type is tried with the plan that it would really get."""
    token = _is_trying.set(True)
    try:
        yield
    finally:
        _is_trying.reset(token)


def published_name(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The name to guess a preset from. A pull may have found its file under a name that says nothing, or misleads."""
    pull = pull_of_file(path)
    return pull.main.published if pull and pull.main.is_own and pull.main.published else path


def check_writable() -> None:
    match read_record(_list_file()):
        case {"version": int(version)} if version > VERSION:
            raise SdnetError(f"{_list_file()} was written by a newer sdnet", remedy="upgrade this one")


def remember(pull: Pull) -> None:
    with locked(home_models() / ".pulled.lock"):
        check_writable()
        others = [each for each in _stored_pulls() if (each.name, each.kind) != (pull.name, pull.kind)]
        stored = {"version": VERSION, "pulls": [_stored(each) for each in (pull, *others)]}
        write_atomically(_list_file(), json.dumps(stored, indent=1).encode())


def _stored(pull: Pull) -> dict[str, Any]:
    """Paths inside the folder are relative, so that SDNET_HOME can be moved."""
    files = {}
    for field, file in {"main": pull.main, **pull.companions}.items():
        path = Path(file.path)
        if path.is_relative_to(home_models()):
            path = path.relative_to(home_models())
        files[field] = file._replace(path=str(path))._asdict()
    return {key: getattr(pull, key) for key in ("name", "kind", "address", "quant", "quants")} | {"files": files}
