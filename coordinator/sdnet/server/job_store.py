"""The queue on disk, which lets jobs outlast the server.

Jobs and their input pictures are rows of an SQLite database. Each job belongs to one server, which is named after
its gallery and its port. A running server holds the lock file of its name, so the others leave its jobs alone. Finished
pictures that the gallery cannot take wait beside the database as plain files, where the user can reach them.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from sdnet import pictures
from sdnet.migrations.queue import take_in_job_folders
from sdnet.options import NamedPicture, Options
from sdnet.options.expansion import Picks
from sdnet.options.serialise import from_json, to_json
from sdnet.server.database import VERSION, QueueDatabase
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import make_private_folder
from sdnet_proto.storage import locked

_WAITING_PICTURE = re.compile(r"(?P<server>[0-9a-f-]+)\.unsaved-(?P<id>[0-9]+)-(?P<seed>[0-9]+)\.png")
_JOB_KEY = "(SELECT key FROM jobs WHERE server = ? AND id = ?)"


class UsedFile(NamedTuple):
    flag: str
    path: str  # or a hub id
    fingerprint: str | None


class JobEntry(BaseModel):
    """All that is stored about a job, except its input pictures. The database holds it as JSON."""

    id: int
    title: str  # what a notice calls it
    gallery: str
    client: str | None = None
    request_id: str | None = None
    options: dict[str, Any] | None = None  # None for a request whose pictures only its caller can receive
    picks: list[Picks] = []  # what the wildcards gave for each picture, since their lists may be edited
    files: list[UsedFile] | None = None  # the model files that it was accepted with, if they are known
    kept: list[int] = []  # the places in the batch of the pictures that are in the gallery, or wait on disk for it
    adding: tuple[int, str] | None = None  # the place and the SHA-256 of one that may or may not have got there
    drawing: bool = False  # stays set if the server dies
    crashes: int = 0  # in a row, while it was being drawn


class WaitingFile(NamedTuple):
    """The file of a finished picture that waits for the gallery."""

    id: int
    seed: int
    server: str
    path: Path


class StoredJob:
    """One job of a `JobStore`. It is thread-safe.

    A change that cannot be written raises OSError. It stays in memory, and `JobStore.flush` tries it again.
    """

    def __init__(self, store: JobStore, entry: JobEntry) -> None:
        self.entry = entry
        self._store = store
        self._lock = threading.Lock()
        self._is_removed = False
        self._unwritten_inputs: list[bytes] = []

    def write(self, options: Options | None, picks: Sequence[Picks] = (), used: Sequence[UsedFile] = ()) -> None:
        stored = None
        if options is not None:
            stored, self._unwritten_inputs = _serialised(options)
        self.update(options=stored, picks=list(picks), files=list(used))

    def options(self) -> Options:
        try:
            inputs = self._store.inputs_of(self.entry.id)
        except OSError as problem:
            raise SdnetError(f"its input pictures cannot be read ({problem.strerror})") from None

        def load_picture(_field: str, stored: Any) -> bytes | str:
            if isinstance(stored, str):
                return stored
            if stored["input"] not in inputs:
                raise SdnetError("one of its input pictures is missing")
            return NamedPicture(inputs[stored["input"]], stored["name"])

        return from_json(self.entry.options or {}, load_picture=load_picture)

    def update(self, **changes: Any) -> None:
        with self._lock:
            self._update(changes)

    def mark_kept(self, index: int) -> None:
        """Note that the picture at this place in the batch is safely on disk."""
        with self._lock, suppress(OSError):
            self._update({"kept": [*self.entry.kept, index], "adding": None, "crashes": 0})

    def remove(self) -> None:
        with self._lock, suppress(OSError):
            self._is_removed = True
            self._unwritten_inputs = []
            self._flush()

    def flush(self) -> None:
        with self._lock:
            self._flush()

    def _update(self, changes: dict[str, Any]) -> None:
        self.entry = self.entry.model_copy(update=changes)
        if not self._is_removed:
            self._flush()

    def _flush(self) -> None:
        unwritten = self._store.unwritten
        try:
            if self._is_removed:
                self._store.delete(self.entry.id)
            else:
                self._store.save(self.entry, self._unwritten_inputs)
        except OSError:
            unwritten[self] = None
            raise
        self._unwritten_inputs = []
        unwritten.pop(self, None)


def _serialised(options: Options) -> tuple[dict[str, Any], list[bytes]]:
    """Return the options as JSON, and the files of their input pictures, which the JSON refers to by number."""
    inputs: list[bytes] = []

    def store_picture(_field: str, picture: Any) -> Any:
        if isinstance(picture, str):  # a file's name
            return picture
        inputs.append(picture if isinstance(picture, bytes) else pictures.encode_picture(picture))
        name = picture.name if isinstance(picture, NamedPicture) else ""
        return {"input": len(inputs) - 1, "name": name}

    return to_json(options, store_picture=store_picture), inputs


class JobStore:
    """One server's part of the queue. The server also works when it cannot be written, and then says so.

    A server that is new on its port takes over the jobs that stopped servers left for the same gallery.
    """

    def __init__(self, root: Path, gallery: Path, port: int) -> None:
        self.gallery = os.path.realpath(gallery)
        self.folder = root / f"v{VERSION}"
        self.database = QueueDatabase(self.folder / "jobs.sqlite")
        self.problems: list[str] = []  # sentences about stored jobs that cannot be restored
        self.strays: dict[str, list[JobEntry]] = {}  # the jobs that stopped servers have left, by server
        self.unwritten: dict[StoredJob, None] = {}  # an ordered set of the jobs whose last change is not on disk
        self._root = root
        self._gallery_hash = hashlib.sha256(os.fsencode(self.gallery)).hexdigest()[:12]
        self.server = f"{self._gallery_hash}-{port}"
        self._claim_lock = threading.Lock()
        self._is_claimed = False
        self._held = ExitStack()
        self._last_id = 0
        with suppress(OSError):
            make_private_folder(root)
            with locked(self.folder / "start.lock"):  # so that no two servers take over the same jobs
                self._start()

    def new(self, id: int, title: str, client: str | None, request_id: str | None) -> StoredJob:
        """Return a job that has not been written yet."""
        return StoredJob(self, JobEntry(id=id, title=title, gallery=self.gallery, client=client, request_id=request_id))

    def jobs(self) -> list[StoredJob]:
        """Return this server's jobs, oldest first. Those that cannot be read are added to `problems`."""
        try:
            entries = self._entries_of(self.server) if self._is_claimed else {}
        except OSError as problem:
            self.problems.append(f"The jobs in {self.database.path} cannot be read ({problem.strerror}).")
            return []
        for id, entry in entries.items():
            if entry is None:
                path = self.database.path
                self.problems.append(f"Job {id} from before the restart is damaged. It is left as it is, in {path}.")
        return [StoredJob(self, entry) for entry in entries.values() if entry]

    def last_id(self) -> int:
        """Return the highest id that a stored job or a waiting picture had when the server started."""
        return self._last_id

    def waiting_file(self, id: int, seed: int) -> WaitingFile:
        return WaitingFile(id, seed, self.server, self._waiting_path(self.server, id, seed))

    def waiting_files(self) -> list[WaitingFile]:
        """Return this server's, oldest first."""
        return [file for file in self._all_waiting_files() if file.server == self.server]

    def flush(self) -> None:
        """Write the changes that have failed so far. It raises OSError if they fail again."""
        for job in list(self.unwritten):
            job.flush()

    def close(self) -> None:
        with suppress(OSError):
            self.flush()
        self._held.close()

    def save(self, entry: JobEntry, inputs: Sequence[bytes]) -> None:
        self._claim()
        self._save(self.server, entry, inputs)

    def delete(self, id: int) -> None:
        if self._has_job(self.server, id):
            self.database.delete("DELETE FROM jobs WHERE server = ? AND id = ?", (self.server, id))

    def inputs_of(self, id: int) -> dict[int, bytes]:
        return dict(self.database.select(f"SELECT number, file FROM inputs WHERE job = {_JOB_KEY}", (self.server, id)))

    def add_server(self, name: str) -> None:
        with self.database.transaction() as connection:
            connection.execute("INSERT OR IGNORE INTO servers VALUES (?)", (name,))

    def import_job(self, server: str, fields: Mapping[str, Any], options: Options | None) -> None:
        """Add a job for the migration, unless it is here already. Wrong `fields` raise ValueError."""
        stored, inputs = _serialised(options) if options else (None, [])
        entry = JobEntry.model_validate({**fields, "options": stored})
        if not self._has_job(server, entry.id):
            self._save(server, entry, inputs)

    def import_picture(self, server: str, id: int, seed: int, path: Path) -> None:
        """Move a picture that waits for the gallery to its place for `server`."""
        path.rename(self._waiting_path(server, id, seed))

    def _waiting_path(self, server: str, id: int, seed: int) -> Path:
        return self.folder / f"{server}.unsaved-{id}-{seed}.png"

    def _start(self) -> None:
        self._claim()
        if damaged := self.database.set_aside_if_damaged():
            self.problems.append(f"The stored queue is damaged, so its jobs are not drawn. It was moved to {damaged}.")
        for folder in self._root.glob("v*"):
            if folder.name[1:].isdecimal() and int(folder.name[1:]) > VERSION:
                self.problems.append(f"A newer sdnet has stored its queue in {folder}. It is left as it is.")
        for folder, reason in take_in_job_folders(self._root, self):
            self.problems.append(f"A job from before the restart {reason}. It is left as it is, in {folder}.")
        with suppress(OSError):  # on a full disk, the jobs stay with their own server
            self._take_over()
        for server in self._stopped_servers():
            entries = self._entries_of(server).values()
            self.strays[server] = [entry for entry in entries if entry and entry.options is not None]
        ids = [id for (id,) in self.database.select("SELECT id FROM jobs WHERE server = ?", (self.server,))]
        self._last_id = max([0, *ids, *(file.id for file in self.waiting_files())])

    def _claim(self) -> None:
        """Lock a name. Servers share a port's number if it is 0 or they are on different addresses, so it may vary."""
        with self._claim_lock:
            if self._is_claimed:
                return
            make_private_folder(self.folder)
            numbered = (f"{self.server}-{number}" for number in itertools.count(2))
            for name in itertools.chain([self.server], numbered):
                with suppress(TimeoutError):
                    self._held.enter_context(locked(self.folder / f"{name}.lock", wait=False))
                    break
            self.server = name
            self._is_claimed = True

    def _take_over(self) -> None:
        same_gallery = [server for server in self._stopped_servers() if server.startswith(self._gallery_hash)]
        for file in self._all_waiting_files():
            if file.server in same_gallery:
                self.import_picture(self.server, file.id, file.seed, file.path)
        with self.database.transaction() as connection:
            is_new = connection.execute("INSERT OR IGNORE INTO servers VALUES (?)", (self.server,)).rowcount
            if is_new:
                for server in same_gallery:
                    connection.execute("UPDATE OR IGNORE jobs SET server = ? WHERE server = ?", (self.server, server))

    def _stopped_servers(self) -> Iterator[str]:
        """Yield the servers that have left jobs or pictures. None of them can start while start.lock is held."""
        names = {name for (name,) in self.database.select("SELECT DISTINCT server FROM jobs")}
        names |= {file.server for file in self._all_waiting_files()}
        for name in sorted(names - {self.server}):
            with suppress(OSError), locked(self.folder / f"{name}.lock", wait=False):
                yield name

    def _all_waiting_files(self) -> list[WaitingFile]:
        files = []
        for path in self.folder.glob("*.png"):
            if found := _WAITING_PICTURE.fullmatch(path.name):
                files.append(WaitingFile(int(found["id"]), int(found["seed"]), found["server"], path))
        return sorted(files)

    def _entries_of(self, server: str) -> dict[int, JobEntry | None]:
        """Return a server's entries by id. A damaged one is None."""
        rows = self.database.select("SELECT id, entry FROM jobs WHERE server = ? ORDER BY id", (server,))
        return {id: _parsed(id, text) for id, text in rows}

    def _has_job(self, server: str, id: int) -> bool:
        return bool(self.database.select("SELECT 1 FROM jobs WHERE server = ? AND id = ?", (server, id)))

    def _save(self, server: str, entry: JobEntry, inputs: Sequence[bytes]) -> None:
        text = json.dumps(entry.model_dump())  # unlike pydantic, json can escape half a surrogate pair in a file's name
        with self.database.transaction() as connection:
            connection.execute(
                "INSERT INTO jobs (server, id, entry) VALUES (?, ?, ?) "
                "ON CONFLICT (server, id) DO UPDATE SET entry = excluded.entry",
                (server, entry.id, text),
            )
            for number, file in enumerate(inputs):
                row = (server, entry.id, number, memoryview(file))
                connection.execute(f"INSERT OR REPLACE INTO inputs (job, number, file) VALUES ({_JOB_KEY}, ?, ?)", row)


def _parsed(id: int, text: str) -> JobEntry | None:
    try:
        entry = JobEntry.model_validate(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return None
    return entry if entry.id == id else None
