"""Downloads one file. A download resumes where it stopped, and is checked against its hash.

The bytes collect in a hidden file beside the target. A note beside that says which version of the remote file they
are from, so that two versions are never joined.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sdnet.context import active_context, report_reading
from sdnet.files import web
from sdnet.files.digests import note_digests
from sdnet.files.disk_cache import download_folder_of
from sdnet.files.errors import ModelError
from sdnet.files.hosts import HUGGING_FACE, host_name
from sdnet.files.integrity import note_download, origin_of, read_record, remembered_sha256
from sdnet.files.listings import RemoteFile
from sdnet.files.trailing_hash import Span, TrailingHash
from sdnet_proto.sizes import format_size
from sdnet_proto.storage import locked, write_atomically

VERSION = 1  # of the note
REPORT_SECONDS = 0.1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def download(file: RemoteFile, target: Path, *, replace: bool = False) -> None:
    """Make `target` a checked copy of `file`, reporting progress on the active context, or raise ModelError.

    A target that holds the file already is left alone. One that holds something else is an error, unless `replace`.
    """
    try:
        if _holds(target, file):
            return
        with _only_downloader(file, target):
            if _holds(target, file):  # the download that this one waited for has brought it
                return
            may_be_same = not file.sha256 and file.size in (None, _size(target))
            if os.path.exists(target) and not (replace or may_be_same):
                raise _name_taken(file, target)
            if not _link_cached_copy(file, target):
                check_room({target: file})
                _complete(file, target, replace)
    except OSError as problem:
        if problem.errno in _NO_ROOM:
            raise _no_room(_existing(target), file.name, _not_received(file, target)) from None
        cause = f"cannot save {file.name} in {target.parent}: {problem.strerror}"
        if problem.errno == errno.EFBIG:  # FAT32 holds no file of 4 GiB
            raise ModelError(cause, remedy="use a disk whose format allows large files") from None
        raise ModelError(cause, remedy="make that folder writable, or use another") from None


def bytes_left(file: RemoteFile, target: Path) -> int:
    """Return how much of the file has still to come, after what a stopped download or a hub's cache holds."""
    if any(_size(path) == file.size for path in (target, *_cached_copies(file))):
        return 0
    return _not_received(file, target)


def _not_received(file: RemoteFile, target: Path) -> int:
    return max(0, (file.size or 0) - _size(_beside(target, "part")))


def check_room(files: Mapping[Path, RemoteFile]) -> None:
    """Raise ModelError unless each disk has room for all the files that go to it. The keys are their targets."""
    by_disk: dict[int, tuple[Path, list[Path]]] = {}
    for target in files:
        folder = _existing(target)
        by_disk.setdefault(folder.stat().st_dev, (folder, []))[1].append(target)
    for folder, targets in by_disk.values():
        needed = sum(bytes_left(files[target], target) for target in targets)
        if needed > shutil.disk_usage(folder).free:
            raise _no_room(folder, files[targets[0]].name if len(targets) == 1 else "the download", needed)


def cached_copy(file: RemoteFile) -> Path | None:
    """Return an intact copy of the file from sdnet's cache of hub ids, or from Hugging Face's own cache."""
    for path in _cached_copies(file):
        with suppress(OSError):
            if _size(path) == file.size and remembered_sha256(path) == file.sha256:
                return path.resolve()
    return None


def _cached_copies(file: RemoteFile) -> list[Path]:
    repository = HUGGING_FACE.repository_of(file.url)
    if not (repository and file.sha256):
        return []
    snapshots = (download_folder_of(repository) / "snapshots").glob("*")
    return [HUGGING_FACE.cache_of(repository) / "blobs" / file.sha256, *(folder / file.name for folder in snapshots)]


def _link_cached_copy(file: RemoteFile, target: Path) -> bool:
    if copy := cached_copy(file):
        partial = _beside(target, "link")
        partial.unlink(missing_ok=True)
        for link in ("link", "symlink"):  # a hard link outlives the cache, but Android and other disks have none
            with suppress(OSError, AttributeError):
                getattr(os, link)(copy, partial)
                os.replace(partial, target)
                note_download(target, file.sha256)
                _discard_partial(target)
                return True
    return False


def _complete(file: RemoteFile, target: Path, replace: bool) -> None:
    sha256, digests = _Transfer(file, target).run()
    if replace or not os.path.exists(target):
        os.replace(_beside(target, "part"), target)
    elif remembered_sha256(target) != sha256:
        raise _name_taken(file, target)
    _discard_partial(target)
    note_download(target, sha256, _origin(file))
    note_digests(target, digests)


def _name_taken(file: RemoteFile, target: Path) -> ModelError:
    return ModelError(f"{target} exists, and is not the published {file.name}", remedy="rename or delete it")


def _origin(file: RemoteFile) -> str:
    """Models of one kind often share a name and a size, so a file with no hash is known by its link's hash."""
    return hashlib.sha256(f"{file.size} {file.url}".encode(errors="replace")).hexdigest()


def _holds(target: Path, file: RemoteFile) -> bool:
    if not target.is_file():
        return False
    if file.sha256:
        return remembered_sha256(target) == file.sha256
    return origin_of(target) == _origin(file)


@contextmanager
def _only_downloader(file: RemoteFile, target: Path) -> Iterator[None]:
    """Wait for any other download to the same target, showing its progress."""
    lock = _beside(target, "lock")
    cancellation = active_context().cancellation
    size = file.size or 1
    has_waited = False
    with ExitStack() as stack:
        while True:
            with suppress(TimeoutError):
                stack.enter_context(locked(lock, wait=False))
                break
            has_waited = True
            report_reading(_task(file), min(_size(_beside(target, "part")), size - 1), size)
            cancellation.wait(REPORT_SECONDS)
            cancellation.check()
        if has_waited and target.exists():
            report_reading(_task(file), size, size)
        yield
        with suppress(OSError):  # whoever still waits for this lock finds the target, and writes nothing
            lock.unlink()


class _FileVersion(NamedTuple):
    """What a host says of the bytes that it sends."""

    size: int | None = None
    sha256: str = ""
    validator: str = ""  # its ETag, or else its date

    def is_same(self, other: _FileVersion) -> bool:
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256
        return bool(self.validator) and (self.validator, self.size) == (other.validator, other.size)


class _Transfer:
    def __init__(self, file: RemoteFile, target: Path) -> None:
        self._file = file
        self._target = target
        self._partial = _beside(target, "part")
        self._note = _beside(target, "json")
        self._version = _FileVersion()
        match read_record(self._note):
            case {"version": 1, "size": int() | None as size, "sha256": str(sha256), "validator": str(validator)}:
                self._version = _FileVersion(size, sha256, validator)
        self._hash = TrailingHash(self._partial)

    def run(self) -> tuple[str, dict[Span, str]]:
        """Complete the partial file and check it. Return its hash, and its tensors' hashes."""
        file = self._file
        with closing(self._hash):
            try:
                web.with_retries(self._attempt, lambda: _size(self._partial))
            except web.TransientError as problem:
                raise ModelError(
                    f"the download of {file.name} from {host_name(file.url)} broke off: {problem}",
                    remedy="try again to resume it",
                    usage="run the command again to resume it",
                ) from None
            sha256, digests = self._hash.finish(f"checking {file.name}")
        if self._version.sha256 not in ("", sha256) or self._version.size not in (None, _size(self._partial)):
            _discard_partial(self._target)
            cause = f"{file.name} from {host_name(file.url)} arrived damaged"
            raise ModelError(cause, remedy="try again", usage="run the command again")
        return sha256, digests

    def _attempt(self) -> None:
        # Asking for the last byte again keeps the range valid when the file is in fact complete.
        start = max(0, _size(self._partial) - 1)
        if self._file.size is not None and start >= self._file.size:
            start = 0
        while not self._receive_from(start):
            start = 0

    def _receive_from(self, start: int) -> bool:
        """Return False, having written nothing, if the host's file is not the one that was begun."""
        with web.get(self._file.url, start) as answer:
            etag = answer.headers.get("ETag", "")
            validator = etag if etag.startswith('"') else answer.headers.get("Last-Modified", "")
            size = self._file.size if answer.size is None else answer.size
            version = _FileVersion(size, self._file.sha256 or answer.sha256, validator)
            if answer.start not in (0, start):
                raise web.TransientError("the server sent another part of the file")
            if answer.start and not version.is_same(self._version):
                return False
            with open(self._partial, "ab") as output:
                output.truncate(answer.start)
                if not answer.start:
                    self._hash.restart()
                    write_atomically(self._note, json.dumps({"version": VERSION, **version._asdict()}).encode())
                self._version = version
                self._write(answer, output)
        return True

    def _write(self, answer: web.WebAnswer, output: BinaryIO) -> None:
        size = self._version.size
        done = answer.start
        due = 0.0
        for chunk in answer.chunks:
            done += output.write(chunk)
            if size is not None and done > size:
                break
            if time.monotonic() >= due or done == size:
                due = time.monotonic() + REPORT_SECONDS
                output.flush()
                self._hash.advance(done, size)
                active_context().cancellation.check()
                if size is not None and size > web.CHUNK_BYTES:
                    report_reading(_task(self._file), done, size)
        if done < (size or 0):
            raise web.TransientError("the connection closed early")
        output.flush()
        os.fsync(output.fileno())


def _task(file: RemoteFile) -> str:
    return f"downloading {file.name}"


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{suffix}")


def _discard_partial(target: Path) -> None:
    for suffix in ("part", "json"):
        _beside(target, suffix).unlink(missing_ok=True)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _existing(path: Path) -> Path:
    """Return the nearest folder above `path` that exists."""
    return next(folder for folder in path.absolute().parents if os.path.isdir(folder))


def _no_room(folder: Path, what: str, needed: int) -> ModelError:
    free = shutil.disk_usage(folder).free
    return ModelError(
        f"there is no room in {folder}: {what} needs {format_size(needed)} more, and {format_size(free)} is free",
        remedy="make room and try again, which keeps what has arrived",
        usage="make room and run the command again, which keeps what has arrived, or move SDNET_HOME or the models "
        "folder to another disk",
    )
