"""The queue on disk, so that it outlasts the server.

Each server locks a folder of its own, named after its gallery and its port. In it a job is a folder with its input
pictures and a job.json, which is written last and removed first. Beside the jobs lie the finished pictures that the
gallery could not take.

Version 2 of job.json adds `picks`, `files`, `names`, and a LoRA's text weight and rank. Version 1 is read as having
none of them, and its prompts keep A1111's comments.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sdnet import pictures
from sdnet.option_parts import NamedPicture
from sdnet.options import Lora, Options, option_name
from sdnet.pipeline.naming import with_absolute_paths
from sdnet.pipeline.prompting import with_a1111_comments
from sdnet.series import Picks
from sdnet.series.axes import PICTURES
from sdnet.server.same_files import UsedFile
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import make_private_folder
from sdnet_proto.storage import PRIVATE_FILE, locked, write_atomically

VERSION = 2
_JOB, _LOCK = "job.json", ".lock"
_UNSAVED = re.compile(r"unsaved-[0-9]+-[0-9]+\.png")


class Unreadable(SdnetError):
    """The message completes a sentence that begins with the job."""


class Entry(BaseModel):
    """A job.json."""

    version: int = VERSION
    id: int
    title: str  # what a notice calls it
    gallery: str
    client: str | None = None
    request_id: str | None = None
    options: dict[str, Any] | None = None  # by flag; None for a request that only its caller can receive
    picks: list[Picks] = []  # what the wildcards gave for each picture, since their lists may be edited
    files: list[UsedFile] | None = None  # the model files that it was accepted with
    names: dict[str, str] = {}  # that the user knows its pictures by
    kept: list[int] = []  # the places in the batch of the pictures that are in the gallery, or wait on disk for it
    adding: tuple[int, str] | None = None  # the place and the SHA-256 of one that may or may not have got there
    drawing: bool = False  # stays set if the server dies
    crashes: int = 0  # in a row, while it was being drawn


class StoredJob:
    """Thread-safe. Writing raises OSError, and `flush` then tries it again."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        self.folder, self.entry = folder, entry
        self._lock, self._removed = threading.Lock(), False
        self._unwritten: dict[str, bytes] = {}  # by file name

    @classmethod
    def read(cls, folder: Path) -> StoredJob:
        try:
            given = json.loads((folder / _JOB).read_bytes())
            if given["version"] > VERSION:
                raise Unreadable("was stored by a newer sdnet, which can draw it")
            if str((entry := Entry.model_validate(given)).id) != folder.name:  # a copy would be drawn twice
                raise Unreadable("is in a folder that is not its own")
            return cls(folder, entry)
        except OSError as problem:
            raise Unreadable(f"cannot be read ({problem.strerror})") from None
        except (ValueError, KeyError, TypeError, RecursionError, ValidationError):
            raise Unreadable("is damaged") from None

    def write(self, options: Options | None, picks: Sequence[Picks] = (), used: Sequence[UsedFile] = ()) -> None:
        files: dict[str, bytes] = {}

        def stored(picture: Any) -> str:
            name = f"picture-{len(files) + 1}"
            files[name] = picture if isinstance(picture, bytes) else pictures.encode_picture(picture)
            return name

        given = None
        if options is not None:
            options = with_absolute_paths(options)
            given = _with_pictures(options.to_dict(), stored)
            given["lora"] = [astuple(lora) for lora in options.lora]
        self._unwritten = files
        names = {name: data.name for name, data in files.items() if isinstance(data, NamedPicture)}
        self.update(options=given, picks=list(picks), files=list(used), names=names)

    def options(self) -> Options:
        def picture(name: str) -> NamedPicture:
            return NamedPicture((self.folder / name).read_bytes(), self.entry.names.get(name, ""))

        try:
            given = _with_pictures(self.entry.options or {}, picture)
        except (OSError, TypeError, ValueError):
            raise SdnetError("one of its input pictures is missing") from None
        options = Options.from_dict(given | {"lora": [Lora(*each) for each in given.get("lora", ())]})
        return with_a1111_comments(options) if self.entry.version == 1 else options

    def update(self, **changes: Any) -> None:
        with self._lock:
            self._update(changes)

    def mark_kept(self, index: int) -> None:
        with self._lock:
            self._update({"kept": [*self.entry.kept, index], "adding": None, "crashes": 0})

    def flush(self) -> None:
        with self._lock:
            self._flush()

    def _update(self, changes: dict[str, Any]) -> None:
        self.entry = self.entry.model_copy(update=changes)
        # Through json, which can escape the half surrogates of a file's name.
        self._unwritten[_JOB] = json.dumps(self.entry.model_dump()).encode()
        self._flush()

    def _flush(self) -> None:
        if self._unwritten and not self._removed:
            make_private_folder(self.folder)
            for name, data in list(self._unwritten.items()):
                write_atomically(self.folder / name, data, mode=PRIVATE_FILE)
                del self._unwritten[name]

    def remove(self) -> None:
        with self._lock:
            self._removed = True
            remove_job(self.folder)


def remove_job(folder: Path) -> None:
    with suppress(OSError):
        (folder / _JOB).unlink()
    shutil.rmtree(folder, ignore_errors=True)


class Store:
    """A server that is new on its port takes over the jobs that a stopped one left for the same gallery."""

    def __init__(self, root: Path, gallery: Path, port: int) -> None:
        self.gallery = os.path.realpath(gallery)
        self._root, self._held = root, ExitStack()
        self._prefix = hashlib.sha256(os.fsencode(self.gallery)).hexdigest()[:12]
        self.folder = root / f"{self._prefix}-{port}"
        with suppress(OSError):  # the server works without, and says so when a job cannot be stored
            self._claim()

    def _claim(self) -> None:
        make_private_folder(self._root)
        first = self.folder
        for number in itertools.count(2):  # servers share a port's number if it is 0, or on different addresses
            is_new = not self.folder.exists()
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(TimeoutError):
                self._held.enter_context(locked(self.folder / _LOCK, wait=False))
                break
            self.folder = first.with_name(f"{first.name}-{number}")
        for job in self.strays() if is_new else ():
            if job.parent.name.startswith(self._prefix):
                job.rename(self.folder / job.name)
        for leftover in set(self.folder.glob("[0-9]*")) - set(self.jobs()):
            shutil.rmtree(leftover, ignore_errors=True)
        for partial in self.folder.rglob(".*.partial"):  # the lock shows that nobody is writing them
            partial.unlink()
        for picture in self._of_stopped_servers(_unsaved_in):
            if picture.parent.name.startswith(self._prefix):
                picture.rename(self.folder / picture.name)

    def jobs(self) -> list[Path]:
        """Oldest first."""
        return _jobs_in(self.folder)

    def strays(self) -> Iterator[Path]:
        """The jobs of other servers that are not running."""
        return self._of_stopped_servers(_jobs_in)

    def _of_stopped_servers(self, found_in: Callable[[Path], list[Path]]) -> Iterator[Path]:
        """Each one's folder is locked while it is looked at."""
        for folder in sorted(self._root.glob("*-*")):
            if folder != self.folder and found_in(folder):
                with suppress(OSError), locked(folder / _LOCK, wait=False):
                    yield from found_in(folder)

    def unsaved_picture(self, id: int, seed: int) -> Path:
        """Where a picture may wait for the gallery."""
        return self.folder / f"unsaved-{id}-{seed}.png"

    def unsaved_pictures(self) -> list[Path]:
        """Oldest first."""
        return _unsaved_in(self.folder)

    def last_id(self) -> int:
        """The highest that a stored job or picture has."""
        jobs = (int(job.name) for job in self.jobs() if job.name.isdecimal())
        return max([0, *jobs, *map(_id_of_unsaved, self.unsaved_pictures())])

    def new(self, id: int, title: str, client: str | None, request_id: str | None) -> StoredJob:
        """Not yet written."""
        entry = Entry(id=id, title=title, gallery=self.gallery, client=client, request_id=request_id)
        return StoredJob(self.folder / str(id), entry)

    def close(self) -> None:
        self._held.close()


def _jobs_in(folder: Path) -> list[Path]:
    return sorted((path.parent for path in folder.glob(f"*/{_JOB}")), key=lambda job: (len(job.name), job.name))


def _unsaved_in(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("*.png") if _UNSAVED.fullmatch(path.name)), key=_id_of_unsaved)


def _id_of_unsaved(path: Path) -> int:
    return int(path.name.split("-")[1])


def _with_pictures(given: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    def each(value: Any) -> Any:
        return list(map(each, value)) if isinstance(value, list) else value and change(value)

    return {flag: each(value) if option_name(flag) in PICTURES else value for flag, value in given.items()}
