"""Stand-ins: paths that open like a remote file, and fetch by range requests just the bytes that are read.

On the disk a stand-in is one line of text, in a temporary folder that ends with this process. Only `open_bytes` knows
what it stands for, so nothing else can take it for a model or for a download.
"""

from __future__ import annotations

import bisect
import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from sdnet.context import active_context
from sdnet.files import web
from sdnet.files.errors import ModelError
from sdnet.files.hosts import host_name
from sdnet.files.listings import RemoteFile
from sdnet_proto.errors import SdnetError
from sdnet_proto.sizes import KIB, MIB
from sdnet_proto.storage import write_atomically

FIRST_BYTES = 64 * KIB
BUFFER_BYTES = 8 * KIB
MOST_READ_AHEAD = 2 * MIB
GAP_BYTES = 16 * KIB  # reading over a gap of this size is quicker than another request
_TEXT = b"This stands in for a remote model while sdnet reads its header. It holds no weights.\n"

T = TypeVar("T")
Item = TypeVar("Item")


class RemoteBytes:
    """The parts of a remote file that have been read so far."""

    def __init__(self, file: RemoteFile) -> None:
        self.file = file
        self.size = 0
        self._direct_url = ""  # where the host's redirect led; asking there halves the requests
        self._pieces: list[tuple[int, bytes]] = []  # by offset
        self._lock = threading.Lock()
        self._fetch(0, FIRST_BYTES)

    def open(self) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self), BUFFER_BYTES)

    def read(self, offset: int, count: int, ahead: int = 0) -> bytes:
        """Return up to `count` bytes. If they must be fetched, at least `ahead` bytes are."""
        if offset >= self.size or not count:
            return b""
        if not self._held(offset, 1):
            self._fetch(offset, min(offset + max(count, ahead), self.size))
        return self._held(offset, count)

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Fetch many small spans, each an offset and a length, with few requests that run side by side."""
        ranges: list[list[int]] = []
        for offset, length in sorted(spans):
            stop = min(offset + length, self.size)
            if len(self._held(offset, length)) >= stop - offset:
                continue
            if ranges and offset <= ranges[-1][1] + GAP_BYTES:
                ranges[-1][1] = max(ranges[-1][1], stop)
            else:
                ranges.append([offset, stop])
        side_by_side(lambda each: self._fetch(*each), ranges)

    def _held(self, offset: int, count: int) -> bytes:
        with self._lock:
            index = bisect.bisect_right(self._pieces, offset, key=lambda piece: piece[0])
            start, data = self._pieces[index - 1] if index else (0, b"")
        return data[offset - start : offset - start + count]

    def _fetch(self, start: int, stop: int) -> None:
        try:
            data = web.with_retries(lambda: self._request(start, stop))
        except web.TransientError as problem:
            raise web.unreachable(self.file.url, self.file.name, problem) from None
        with self._lock:
            bisect.insort(self._pieces, (start, data), key=lambda piece: (piece[0], len(piece[1])))

    def _request(self, start: int, stop: int) -> bytes:
        if self._direct_url:
            try:
                return self._receive(self._direct_url, start, stop)
            except ModelError:
                pass  # a signed link expires
        return self._receive(self.file.url, start, stop)

    def _receive(self, url: str, start: int, stop: int) -> bytes:
        name = self.file.name
        data = bytearray()
        with web.get(url, start, stop) as answer:
            size = self.file.size if answer.size is None else answer.size
            is_whole = "Content-Range" not in answer.headers
            if size is None or answer.start != start or (is_whole and size > stop):
                raise NeedsDownload(
                    f"{host_name(url)} sends {name} only as a whole, so its header cannot be read alone"
                )
            if self.size not in (0, size):
                raise ModelError(f"{name} changed on {host_name(url)} while it was being read", remedy="try again")
            wanted = min(stop, size) - start
            for chunk in answer.chunks:
                data += chunk
                if len(data) > wanted:
                    break
        if len(data) < wanted:
            raise web.TransientError("the connection closed early")
        self.size = size
        self._direct_url = answer.url
        return bytes(data[:wanted])


class NeedsDownload(ModelError):
    """A file's header cannot be read without the rest of it. Downloading the file works."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, remedy="download it first", usage="download it first, with sdnet pull")


class _RangeReader(io.RawIOBase):
    def __init__(self, remote: RemoteBytes) -> None:
        self._remote = remote
        self._position = 0
        self._run = 0  # bytes read since the last jump; a long header is fetched in ever larger pieces

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._remote.size)[whence]
        if position < 0:
            raise OSError("a position before the file's start")
        if position != self._position:
            self._run = 0
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        ahead = min(self._run, MOST_READ_AHEAD) if len(buffer) <= BUFFER_BYTES else 0
        data = self._remote.read(self._position, len(buffer), ahead)
        buffer[: len(data)] = data
        self._position += len(data)
        self._run += len(data)
        return len(data)


_stand_ins: dict[str, RemoteBytes] = {}
_folder_lock = threading.Lock()


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sdnet-headers-", ignore_cleanup_errors=True)


def stand_ins_folder() -> Path:
    with _folder_lock:  # threads that ask at once would each make one
        return Path(_temporary_folder().name).resolve()


def add_stand_in(path: Path, remote: RemoteBytes, content: bytes = _TEXT) -> None:
    if path.is_symlink():  # to a real file, which must not be written through
        path.unlink()
    write_atomically(path, content)
    _stand_ins[str(path)] = remote


def remote_behind(path: str | os.PathLike[str]) -> RemoteBytes | None:
    """Return the remote file that `path` stands in for, or None if it is an ordinary path."""
    return _stand_ins.get(os.path.realpath(path)) if _stand_ins else None


def open_bytes(path: Path) -> BinaryIO:
    """Open a model's file for reading, whether it is here or has a stand-in."""
    remote = remote_behind(path)
    return remote.open() if remote else open(path, "rb")


def not_downloaded(path: str | os.PathLike[str]) -> ModelError:
    return NeedsDownload(f"only the header of {Path(path).name} is here")


def side_by_side(work: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Map `work`, which waits for the network, over threads that share the caller's context. One failure ends all."""
    context = active_context().child()

    def in_context(item: Item) -> T:
        with context.active():
            return work(item)

    pool = ThreadPoolExecutor(web.CONNECTIONS, "sdnet-headers")
    try:
        return list(pool.map(in_context, items))
    finally:
        context.cancellation.cancel()
        pool.shutdown(wait=False, cancel_futures=True)


# While a plan is made, this holds what has been loaded from stand-ins for it. Nothing else may get those models.
_planned: ContextVar[dict[Any, Any] | None] = ContextVar("planned", default=None)


def loaded_for_plan() -> dict[Any, Any] | None:
    """Return None unless this thread is inside `headers_only`."""
    return _planned.get()


@contextmanager
def headers_only() -> Iterator[None]:
    """Inside, a hub id whose files are not here opens as stand-ins, and nothing is downloaded."""
    token = _planned.set({})
    try:
        yield
    except SdnetError as error:
        cause = tuple(_by_remote_names(part) if isinstance(part, str) else part for part in error.problem.cause)
        error.problem = replace(error.problem, cause=cause)
        raise
    finally:
        _planned.reset(token)


def _by_remote_names(text: str) -> str:
    for path, remote in list(_stand_ins.items()):
        text = text.replace(path, remote.file.name)
    return text
