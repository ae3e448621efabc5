"""Takes in what the server stored in earlier formats: queues of versions 1 and 2, and uploads of version 1.

In those versions of the queue, each server locks a folder of its own. In it, a job is a folder with its input
pictures and a job.json, which is written last and removed first. Pictures for the gallery wait beside the jobs.
Version 1 has no `picks`, `files` or `names`, gives a LoRA only its path and weight, and reads A1111's comments.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from sdnet.migrations.prompts import with_a1111_comments
from sdnet.options import Lora, NamedPicture, Options
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import is_partial, locked

_LAST_FOLDER_VERSION = 2
_JOB_FILE = "job.json"
_LOCK_FILE = ".lock"
_SERVER_FOLDER = re.compile(r"[0-9a-f]{12}-[0-9]+(-[0-9]+)?")
_WAITING_PICTURE = re.compile(r"unsaved-([0-9]+)-([0-9]+)\.png")
_PICTURE_KEYS = ("init-img", "mask", "ref-image", "ip-adapter-image", "control-image")  # all that those versions have
_UPLOAD = re.compile(r"[0-9a-f]{64}")


class CurrentQueue(Protocol):
    """The queue that the jobs move into."""

    def add_server(self, name: str) -> None: ...

    def import_job(self, server: str, fields: Mapping[str, Any], options: Options | None) -> None:
        """It must ignore a job that it has already, and raise ValueError for fields that it cannot take."""

    def import_picture(self, server: str, id: int, seed: int, path: Path) -> None: ...


class _UnreadableJob(Exception):
    """The message completes a sentence that begins with the job."""


def take_in_job_folders(root: Path, queue: CurrentQueue) -> list[tuple[Path, str]]:
    """Move the jobs and pictures of stopped servers into `queue`, and return the jobs that stay, each with the reason.

    A job's folder is deleted only after the queue has the job, so the next call finishes what a kill has cut short.
    A server's own folder and its lock file stay, because an older server may be about to lock it.
    """
    left: list[tuple[Path, str]] = []
    for folder in sorted(root.iterdir()):
        if not _SERVER_FOLDER.fullmatch(folder.name):
            continue
        with suppress(OSError):
            queue.add_server(folder.name)
        with suppress(OSError):  # the lock of a running server raises TimeoutError, which is one
            if set(os.listdir(folder)) - {_LOCK_FILE}:
                with locked(folder / _LOCK_FILE, wait=False):
                    _take_in_server(folder, queue, left)
    return left


def _take_in_server(folder: Path, queue: CurrentQueue, left: list[tuple[Path, str]]) -> None:
    for path in sorted(folder.iterdir()):
        try:
            if waiting := _WAITING_PICTURE.fullmatch(path.name):
                queue.import_picture(folder.name, int(waiting[1]), int(waiting[2]), path)
            elif is_partial(path.name):
                path.unlink()
            elif (path / _JOB_FILE).exists():
                _take_in_job(path, queue)
            elif path.name.isdecimal():  # a kill has left the pictures of a job that was being added or removed
                shutil.rmtree(path, ignore_errors=True)
        except _UnreadableJob as problem:
            left.append((path, str(problem)))
        except OSError as problem:
            left.append((path, f"cannot be moved into the queue's database until the next start ({problem.strerror})"))


def _take_in_job(folder: Path, queue: CurrentQueue) -> None:
    try:
        fields = json.loads((folder / _JOB_FILE).read_bytes())
        if fields["version"] > _LAST_FOLDER_VERSION:
            raise _UnreadableJob("was stored by a newer sdnet, which can draw it")
        if str(fields["id"]) != folder.name:  # a copy would be drawn twice
            raise _UnreadableJob("is in a folder that is not its own")
        options = None if fields.get("options") is None else _options_of(folder, fields)
        queue.import_job(folder.parent.name, fields, options)
    except FileNotFoundError:
        raise _UnreadableJob("lacks one of its input pictures") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, SdnetError):
        raise _UnreadableJob("is damaged") from None
    (folder / _JOB_FILE).unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _options_of(folder: Path, fields: dict[str, Any]) -> Options:
    names = fields.get("names", {})

    def pictures(stored: Any) -> Any:
        if isinstance(stored, list):
            return [pictures(each) for each in stored]
        return NamedPicture((folder / stored).read_bytes(), names.get(stored, "")) if stored else None

    given = dict(fields["options"])
    given |= {key: pictures(given[key]) for key in _PICTURE_KEYS if key in given}
    given["lora"] = [Lora(*each) for each in given.get("lora", ())]
    options = Options.from_dict(given)
    return with_a1111_comments(options) if fields["version"] == 1 else options


class OldUploads:
    """The uploads of version 1, which are kept as they came, with such metadata as where a photo was taken."""

    def __init__(self, root: Path, keep: Callable[[str, bytes, int], None]) -> None:
        """`keep` stores a file in the current format. It gets the id, the file, and its last use in nanoseconds."""
        self.folder = root / "v1"
        self._keep = keep

    def move(self, id: str) -> Path | None:
        """Move one upload, if it is here. One that cannot be moved, as on a full disk, stays and is returned."""
        path = self.folder / id
        with suppress(OSError, SdnetError):
            last_use = path.stat().st_mtime_ns
            self._keep(id, path.read_bytes(), last_use)
            path.unlink()
        return path if path.is_file() else None

    def move_all(self, stop: threading.Event) -> None:
        for path in self.folder.glob("*"):
            if _UPLOAD.fullmatch(path.name) and not stop.is_set():
                self.move(path.name)
