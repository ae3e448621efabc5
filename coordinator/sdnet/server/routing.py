"""What the routes of both APIs and of the page share."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any

from anyio import to_thread
from fastapi import Depends, Request, Response

from sdnet.server.jobs import JobOutcome, ServerJob
from sdnet.server.service import JobService

NEVER_CHANGES = {"Cache-Control": "private, max-age=31536000, immutable"}


class PartlyDrawn(Exception):
    """A request failed after some of its pictures were finished. They are sent with the error."""

    def __init__(self, error: BaseException, images: list[str]) -> None:
        self.error = error
        self.images = images


async def _service(connection: Request) -> JobService:
    service: JobService = connection.app.state.service
    return service


TheService = Annotated[JobService, Depends(_service)]


async def with_pictures(connection: Request, function: Any, *arguments: Any) -> Any:
    """Run work that decodes pictures. Few calls run at once, because a small file can unpack to a large picture."""
    return await to_thread.run_sync(function, *arguments, limiter=connection.app.state.decoders)


def lasting(picture: bytes) -> Response:
    """Send a PNG or a JPEG that the browser may keep for ever."""
    media_type = "image/png" if picture.startswith(b"\x89PNG") else "image/jpeg"
    return Response(picture, media_type=media_type, headers=NEVER_CHANGES)


def address_of(connection: Request) -> str:
    return connection.client.host if connection.client else ""


def encoded(file: bytes) -> str:
    return base64.b64encode(file).decode()


async def outcome_of(queued: ServerJob, connection: Request) -> JobOutcome:
    """Wait for the job to end. It is cancelled if the client disconnects, unless its pictures go to the gallery."""
    async with nullcontext() if queued.keep else on_disconnect(connection, queued.job.cancel):
        return await asyncio.wrap_future(queued.outcome)


@asynccontextmanager
async def on_disconnect(connection: Request, callback: Callable[[], object]) -> AsyncIterator[None]:
    """Call back, on a thread, if the client disconnects while this is entered."""

    async def watch() -> None:
        while (await connection.receive())["type"] != "http.disconnect":
            pass
        await to_thread.run_sync(callback)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
