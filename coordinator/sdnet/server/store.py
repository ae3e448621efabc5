"""The queue on disk, so that it outlasts the server.

Each server locks a folder of its own, named after its gallery and its port. In it a job is a folder with its input
pictures and a job.json, which is written last and removed first.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sdnet import pictures
from sdnet.options import MODEL_FILES, Options, option_name
from sdnet.pipeline.library import is_local
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import locked, write_atomically

VERSION = 1
_JOB, _LOCK = "job.json", ".lock"
_PICTURES = ("init_img", "mask", "control_image", "ref_image", "ip_adapter_image")
_FILES = (
    *(*MODEL_FILES, "control_net", "ip_adapter", "clip_vision", "upscale_model", "hires_upscaler"),
    *("lora_model_dir", "embd_dir", "wildcards_dir", "upscalers_dir"),
)
_PRIVATE = 0o600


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
    kept: list[int] = []  # the places in the batch of the pictures that are in the gallery
    adding: tuple[int, str] | None = None  # the place and the SHA-256 of one that may or may not have got there
    drawing: bool = False  # stays set if the server dies
    crashes: int = 0  # in a row, while it was being drawn


class StoredJob:
    """Thread-safe. Writing raises OSError."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        self.folder, self.entry = folder, entry
        self._lock, self._removed = threading.Lock(), False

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

    def write(self, options: Options | None) -> None:
        numbers = itertools.count(1)

        def stored(picture: Any) -> str:
            name = f"picture-{next(numbers)}"
            data = picture if isinstance(picture, bytes) else pictures.encode_picture(picture)
            write_atomically(self.folder / name, data, mode=_PRIVATE)
            return name

        given = options and _changed(_changed(options.to_dict(), _PICTURES, stored), _FILES, _absolute)
        if options and given and options.lora:
            given["lora"] = [[_absolute(lora.path), lora.weight] for lora in options.lora]
        self.update(options=given)

    def options(self) -> Options:
        try:
            given = _changed(self.entry.options or {}, _PICTURES, lambda name: (self.folder / name).read_bytes())
        except (OSError, TypeError, ValueError):
            raise SdnetError("one of its input pictures is missing") from None
        return Options.from_dict(given)

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.entry = self.entry.model_copy(update=changes)
            if not self._removed:  # through json, which can escape the half surrogates of a file's name
                write_atomically(self.folder / _JOB, json.dumps(self.entry.model_dump()).encode(), mode=_PRIVATE)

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

    def jobs(self) -> list[Path]:
        """Oldest first."""
        return _jobs_in(self.folder)

    def strays(self) -> Iterator[Path]:
        """The jobs of other servers that are not running. Each one's folder is locked while it is looked at."""
        for folder in sorted(self._root.glob("*-*")):
            if folder != self.folder and _jobs_in(folder):
                with suppress(OSError), locked(folder / _LOCK, wait=False):
                    yield from _jobs_in(folder)

    def new(self, id: int, title: str, client: str | None, request_id: str | None) -> StoredJob:
        """Not yet written."""
        entry = Entry(id=id, title=title, gallery=self.gallery, client=client, request_id=request_id)
        return StoredJob(self.folder / str(id), entry)

    def close(self) -> None:
        self._held.close()


def _jobs_in(folder: Path) -> list[Path]:
    return sorted((path.parent for path in folder.glob(f"*/{_JOB}")), key=lambda job: (len(job.name), job.name))


def _changed(given: dict[str, Any], names: tuple[str, ...], change: Callable[[Any], Any]) -> dict[str, Any]:
    def each(value: Any) -> Any:
        return list(map(each, value)) if isinstance(value, list) else value and change(value)

    return {flag: each(value) if option_name(flag) in names else value for flag, value in given.items()}


def _absolute(name: Any) -> str:
    """The server may be started again from another folder."""
    return os.path.abspath(name) if is_local(name) else str(name)
