"""Hashes a file while it is being downloaded, both as a whole and tensor by tensor.

A thread follows the download and reads what has just been written, which the system still has in memory. So neither
the check of the download nor the first picture has to read the file from the disk.
"""

from __future__ import annotations

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sdnet.context import report_reading
from sdnet.files.containers import read_gguf, read_safetensors
from sdnet.files.errors import ModelError
from sdnet.files.tensors import MAX_HEADER_BYTES
from sdnet_proto.sizes import MIB

Span = tuple[int, int]  # an offset and a length


class TrailingHash:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "sdnet-hash")
        self._state = _HashState(path)

    def advance(self, written: int, size: int | None) -> None:
        """Say how many bytes the file has now, of the `size` that it will have."""
        if size is not None and written >= min(size, MAX_HEADER_BYTES):  # the header says where the tensors are
            self._thread.submit(self._state.read_to, written - 1, size)  # a resumed download writes one byte again

    def restart(self) -> None:
        """Forget what was hashed, because the file is written again from its start."""
        self._state.abandoned.set()
        self._state = _HashState(self._path)

    def finish(self, task: str) -> tuple[str, dict[Span, str]]:
        """Return the SHA-256 of the complete file and of each of its tensors, reporting any wait under `task`."""
        size = self._path.stat().st_size
        rest = self._thread.submit(self._state.read_to, size, size)
        has_waited = False
        while wait([rest], 0.2).not_done:
            has_waited = True
            report_reading(task, min(self._state.position, size - 1), size)
        rest.result()
        if has_waited:
            report_reading(task, size, size)
        return self._state.whole.hexdigest(), self._state.digests

    def close(self) -> None:
        self._state.abandoned.set()
        self._thread.shutdown(cancel_futures=True)


class _HashState:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._spans: list[Span] | None = None  # those that are still to come, with the next one last
        self._tensor = hashlib.sha256()
        self.whole = hashlib.sha256()
        self.digests: dict[Span, str] = {}
        self.position = 0
        self.abandoned = threading.Event()

    def read_to(self, stop: int, size: int) -> None:
        with open(self._path, "rb") as file:
            if self._spans is None:
                self._spans = self._tensor_spans(file, size)
            file.seek(self.position)
            while self.position < stop and not self.abandoned.is_set():
                offset, length = self._spans[-1] if self._spans else (size, 0)
                is_inside = self.position >= offset
                boundary = offset + length if is_inside else offset
                block = file.read(min(MIB, min(stop, boundary) - self.position))
                if not block:
                    return
                self.whole.update(block)
                self.position += len(block)
                if is_inside:
                    self._tensor.update(block)
                if is_inside and self.position == boundary:
                    self.digests[self._spans.pop()] = self._tensor.hexdigest()
                    self._tensor = hashlib.sha256()

    def _tensor_spans(self, file: BinaryIO, size: int) -> list[Span]:
        """Of tensors that overlap only the first is taken. A pickle gives none, since its index comes last."""
        spans: list[Span] = []
        reader = read_gguf if file.read(4) == b"GGUF" else read_safetensors
        file.seek(0)
        with suppress(ModelError):
            tensors = reader(self._path, file, size).tensors.values()
            for offset, length in sorted((tensor.offset, tensor.length) for tensor in tensors):
                if length and (not spans or offset >= sum(spans[-1])):
                    spans.append((offset, length))
        return spans[::-1]
