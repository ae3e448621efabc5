"""Receives weights from coordinators, and resumes an upload where a dead connection left it."""

from __future__ import annotations

import hashlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from sdnet_proto.failures import ProtocolError
from sdnet_proto.wire import Message, messages
from sdnet_worker.cache import WeightCache, disk_errors
from sdnet_worker.graph_registry import Coordinator

# A coordinator that has lost this worker comes back under another name, but never sooner than this.
_ABANDONED_SECONDS = 8.0
_ENDING_SECONDS = 5.0


class IncomingWeight:
    """One weight on its way in. It is written under a private name, so two senders never mix their bytes."""

    def __init__(self, cache: WeightCache, digest: str, size: int, offset: int) -> None:
        self.digest = digest
        self.offset = offset
        self._cache = cache
        self._size = size
        self._partial = cache.path(f"{digest}.partial")
        self._private = cache.path(f"{digest}.{os.getpid()}-{secrets.token_hex(4)}")
        with disk_errors():
            with suppress(FileNotFoundError):
                os.replace(self._partial, self._private)
            self._file = open(self._private, "a+b", buffering=0)  # noqa: SIM115
            try:
                # If another sender took the beginning meanwhile, zeros stand in for it and the hash will not match.
                self._file.truncate(offset)
                self._file.seek(0)
                self._hash = hashlib.file_digest(self._file, "sha256") if offset else hashlib.sha256()
            except OSError:
                self.suspend()
                raise

    @property
    def complete(self) -> bool:
        return self.offset == self._size

    def write(self, offset: int, data: bytes) -> None:
        if offset != self.offset or not 0 < len(data) <= self._size - offset:
            raise ProtocolError(f"the pieces of the weight {self.digest[:12]} do not make its {self._size} bytes")
        rest = memoryview(data)
        with disk_errors():
            while rest:
                rest = rest[self._file.write(rest) :]
        self._hash.update(data)
        self.offset += len(data)

    def finish(self) -> bool:
        """Keep the weight if it matches its hash."""
        sound = self._hash.hexdigest() == self.digest
        with disk_errors():
            self._file.close()
            # Replacing another sender's copy would make it look changed to those who have checked it.
            if sound and self._cache.find(self.digest, self._size) is None:
                os.replace(self._private, self._cache.path(self.digest))
                self._cache.mark_checked(self.digest)
            self._private.unlink(missing_ok=True)
        return sound

    def suspend(self) -> None:
        """Keep the bytes that have arrived, so that the next sender can resume from them."""
        with suppress(OSError):
            self._file.close()
            os.replace(self._private, self._partial)


class WeightUpload:
    """The upload of the weights that one graph lacks. `hang_up` ends its stream, and may be called from any thread."""

    def __init__(self, coordinator: Coordinator, sizes: Mapping[str, int], hang_up: Callable[[], None]) -> None:
        self.coordinator = coordinator
        self.sizes = sizes
        self.hang_up = hang_up
        self.heard = time.monotonic()
        self.ended = threading.Event()

    def receive(self, cache: WeightCache, read: Callable[[], Message], send: Callable[[Message], None]) -> None:
        sizes = self.sizes
        wanted = {digest: cache.resume_offset(digest, size) for digest, size in sizes.items()}
        incoming: IncomingWeight | None = None
        with cache.room_for(sum(sizes[digest] - offset for digest, offset in wanted.items())) as written:
            pieces = [{"digest": bytes.fromhex(digest), "offset": offset} for digest, offset in wanted.items()]
            send(messages.Reply(wanted={"pieces": pieces}))
            try:
                while (request := read()).WhichOneof("kind") == "weights":
                    self.heard = time.monotonic()
                    for piece in request.weights.pieces:
                        digest = piece.digest.hex()
                        data = piece.data
                        if incoming is None and digest in wanted:
                            incoming = IncomingWeight(cache, digest, sizes[digest], wanted.pop(digest))
                        if incoming is None or incoming.digest != digest:
                            raise ProtocolError(f"the weight {digest[:12]} was not asked for")
                        incoming.write(piece.offset, data)
                        written(len(data))
                        if incoming.complete:
                            incoming.finish()
                            incoming = None
                    if request.weights.last:
                        return
                raise ProtocolError("a message came in the middle of an upload")
            finally:
                if incoming:
                    incoming.suspend()


class ActiveUploads:
    """The uploads under way. One on a dead connection still holds a weight's beginning and its room in the cache."""

    def __init__(self) -> None:
        self._all: set[WeightUpload] = set()

    @contextmanager
    def listed(self, upload: WeightUpload) -> Iterator[WeightUpload]:
        self._all.add(upload)
        try:
            yield upload
        finally:
            self._all.remove(upload)
            upload.ended.set()

    def take_over(self, coordinator: Coordinator, digests: Collection[str]) -> bool:
        """End the abandoned uploads of these weights, and say whether there were any.

        A coordinator uploads one graph at a time, so it has abandoned any of its own.
        """

        def is_abandoned(upload: WeightUpload) -> bool:
            return upload.coordinator is coordinator or time.monotonic() - upload.heard > _ABANDONED_SECONDS

        overlapping = [upload for upload in list(self._all) if not upload.sizes.keys().isdisjoint(digests)]
        abandoned = list(filter(is_abandoned, overlapping))
        for upload in abandoned:
            upload.hang_up()
            upload.ended.wait(_ENDING_SECONDS)
        return bool(abandoned)
