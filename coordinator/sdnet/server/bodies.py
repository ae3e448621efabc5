"""Takes in request bodies, within bounds on their size, their number of values and their silence."""

from __future__ import annotations

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from sdnet_proto.sizes import KIB, format_size

RETRY = {"Retry-After": "2"}
SILENT_SECONDS = 15.0
_LEAST_BYTES = 8 * KIB  # in each such time, or a trickle could hold its room for good
# Bodies stay in memory while their jobs wait, so their sum is bounded too: at this many of the largest allowed.
_BODIES_HELD = 16
# Each JSON value becomes an object of a hundred bytes or more. Commas and brackets count them without parsing; base64
# has none, and this allows for prompts made of nothing else.
_MOST_VALUES = 120_000
_CLOSE = {"Connection": "close"}


class Bodies:
    """All that are in memory."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0

    def check_size(self, size: int) -> None:
        if size > self.limit:
            limit = format_size(self.limit)
            raise HTTPException(413, f"a request may have {limit}; send a smaller picture, or raise --max-request")


class Body:
    """`receive` stands in for ASGI's. Call `release` when the request has been answered."""

    def __init__(self, bodies: Bodies, receive: Receive, is_json: bool = True) -> None:
        self._bodies, self._receive, self._is_json = bodies, receive, is_json
        self._size = self._values = 0
        self._whole = False
        self._due_size, self._deadline = _LEAST_BYTES, time.monotonic() + SILENT_SECONDS

    async def receive(self) -> Message:
        if self._whole:  # the route is waiting to hear whether its client leaves
            return await self._receive()
        try:
            message = await asyncio.wait_for(self._receive(), self._deadline - time.monotonic())
        except TimeoutError:
            raise HTTPException(408, f"the request stalled for {SILENT_SECONDS:.0f} s; send it again", _CLOSE) from None
        self._whole = not message.get("more_body")
        self._count(message.get("body", b""))
        return message

    def _count(self, data: bytes) -> None:
        bodies = self._bodies
        self._size, bodies.held = self._size + len(data), bodies.held + len(data)
        if self._size >= self._due_size:
            self._due_size, self._deadline = self._size + _LEAST_BYTES, time.monotonic() + SILENT_SECONDS
        bodies.check_size(self._size)
        if data and bodies.held > bodies.limit * _BODIES_HELD:
            raise HTTPException(503, "busy: too many large requests are waiting; try again shortly", RETRY)
        self._values += sum(map(data.count, b",[{")) if self._is_json else 0
        if self._values > _MOST_VALUES:
            raise HTTPException(
                422,
                f"the request holds over {_MOST_VALUES:,} values; in init_images and elsewhere, "
                "a picture must be a PNG, JPEG or WebP file in base64, not a list of pixels",
            )

    def release(self) -> None:
        self._bodies.held -= self._size
