"""Taking in weights from coordinators, and going on where a dead connection left off."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from sdnet_proto.failures import ProtocolError
from sdnet_proto.wire import Message, messages
from sdnet_worker.cache import Arrival, WeightCache
from sdnet_worker.residency import Coordinator

_ABANDONED_SECONDS = 8.0  # a coordinator that has lost this worker comes back under another name, after this at least
_ENDING_SECONDS = 5.0


class Upload:
    """`hang_up` ends its stream, from any thread."""

    def __init__(self, coordinator: Coordinator, sizes: Mapping[str, int], hang_up: Callable[[], None]) -> None:
        self.coordinator, self.sizes, self.hang_up = coordinator, sizes, hang_up
        self.heard = time.monotonic()
        self.ended = threading.Event()

    def receive(self, cache: WeightCache, read: Callable[[], Message], send: Callable[[Message], None]) -> None:
        sizes = self.sizes
        wanted = {digest: cache.resume_offset(digest, size) for digest, size in sizes.items()}
        arrival: Arrival | None = None
        with cache.room_for(sum(sizes[digest] - offset for digest, offset in wanted.items())) as written:
            pieces = [{"digest": bytes.fromhex(digest), "offset": offset} for digest, offset in wanted.items()]
            send(messages.Reply(wanted={"pieces": pieces}))
            try:
                while (request := read()).WhichOneof("kind") == "weights":
                    self.heard = time.monotonic()
                    for piece in request.weights.pieces:
                        digest, data = piece.digest.hex(), piece.data
                        if arrival is None and digest in wanted:
                            arrival = cache.receive(digest, sizes[digest], wanted.pop(digest))
                        if arrival is None or arrival.digest != digest:
                            raise ProtocolError(f"the weight {digest[:12]} was not asked for")
                        arrival.write(piece.offset, data)
                        written(len(data))
                        if arrival.complete:
                            arrival.finish()
                            arrival = None
                    if request.weights.last:
                        return
                raise ProtocolError("a message came in the middle of an upload")
            finally:
                if arrival:
                    arrival.suspend()


class Uploads:
    """Those under way. One on a dead connection holds the beginning of a weight, and its room in the cache."""

    def __init__(self) -> None:
        self._all: set[Upload] = set()

    @contextmanager
    def listed(self, upload: Upload) -> Iterator[Upload]:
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
        abandoned = [
            upload
            for upload in list(self._all)
            if not upload.sizes.keys().isdisjoint(digests)
            if upload.coordinator is coordinator or time.monotonic() - upload.heard > _ABANDONED_SECONDS
        ]
        for upload in abandoned:
            upload.hang_up()
            upload.ended.wait(_ENDING_SECONDS)
        return bool(abandoned)
