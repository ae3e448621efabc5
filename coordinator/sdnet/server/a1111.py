"""The A1111 routes that draw, or that concern what is being drawn."""

from __future__ import annotations

import asyncio
import time
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Request

from sdnet import pictures
from sdnet.server import inputs
from sdnet.server.answers import answer, encoded
from sdnet.server.schemas import Detect, Drawing, Drawn, Img2Img, PngInfo, Txt2Img
from sdnet.server.studio import Studio
from sdnet.server.tickets import Outcome, Ticket
from sdnet_proto.errors import SdnetError

router = APIRouter(tags=["A1111: drawing"])


async def _studio(connection: Request) -> Studio:
    studio: Studio = connection.app.state.studio
    return studio


TheStudio = Annotated[Studio, Depends(_studio)]


async def with_pictures(connection: Request, function: Any, *arguments: Any) -> Any:
    """Run work that decodes pictures. Few run at once, because a small file can unpack to a large picture."""
    return await to_thread.run_sync(function, *arguments, limiter=connection.app.state.decoders)


def address_of(connection: Request) -> str:
    return connection.client.host if connection.client else ""


@router.post("/sdapi/v1/txt2img")
async def txt2img(request: Txt2Img, connection: Request, studio: TheStudio) -> Drawn:
    """Draw from a prompt. Answers when the pictures are done, or at once with 503 if the queue is full."""
    return await _draw(request, connection, studio)


@router.post("/sdapi/v1/img2img")
async def img2img(request: Img2Img, connection: Request, studio: TheStudio) -> Drawn:
    """Draw from a picture, or repaint the part under a mask."""
    return await _draw(request, connection, studio)


async def _draw(request: Drawing, connection: Request, studio: Studio) -> Drawn:
    ticket: Ticket = await with_pictures(connection, studio.submit, request, address_of(connection))
    return await to_thread.run_sync(answer, request, ticket, await outcome_of(ticket, connection), studio.library)


async def outcome_of(ticket: Ticket, connection: Request) -> Outcome:
    watcher = asyncio.create_task(_cancel_if_abandoned(connection, ticket))
    try:
        return await asyncio.wrap_future(ticket.outcome)
    finally:
        watcher.cancel()


async def _cancel_if_abandoned(connection: Request, ticket: Ticket) -> None:
    while (await connection.receive())["type"] != "http.disconnect":
        pass
    if not ticket.keep:
        await to_thread.run_sync(ticket.job.cancel)


def _own(connection: Request, studio: Studio) -> Ticket | None:
    """A1111 has one current job. Here it is the oldest that came from the caller's address."""
    mine = (ticket for ticket in studio.tickets() if ticket.client == address_of(connection) and not ticket.job.done())
    return next(mine, None)


@router.get("/sdapi/v1/progress")
def progress(connection: Request, studio: TheStudio, skip_current_image: bool = False) -> dict[str, Any]:
    """Of the caller's oldest unfinished request, or else of anyone's."""
    unfinished = [ticket for ticket in studio.tickets() if not ticket.job.done()]
    ticket = _own(connection, studio) or next(iter(unfinished), None)
    step, steps = (ticket.job.step, ticket.job.steps) if ticket else (0, 0)
    preview = ticket.job.preview() if ticket and not skip_current_image else None
    return {
        # Above zero while there is a job, because clients take zero for idle.
        "progress": min(max(step / max(steps, 1), 0.01), 0.99) if ticket else 0.0,
        "eta_relative": (time.monotonic() - ticket.submitted) * (steps - step) / step if ticket and step else 0.0,
        "state": {
            "skipped": False,
            "interrupted": False,
            "job": f"job {ticket.job.id}" if ticket else "",
            "job_count": len(unfinished),
            "job_timestamp": "0",
            "job_no": len(ticket.job.finished()) if ticket else 0,
            "sampling_step": step,
            "sampling_steps": steps,
        },
        "current_image": encoded(pictures.encode_picture(preview)) if preview else None,
        "textinfo": ticket.job.state if ticket else None,
    }


@router.post("/sdapi/v1/interrupt")
@router.post("/sdapi/v1/skip")
def interrupt(connection: Request, studio: TheStudio) -> dict[str, Any]:
    """Stop the oldest unfinished request from the caller's address. It answers with its finished pictures."""
    if ticket := _own(connection, studio):
        studio.dismiss(ticket.id)
    return {}


@router.post("/sdapi/v1/png-info")
async def png_info(request: PngInfo, connection: Request) -> dict[str, Any]:
    """The parameters that a picture records."""
    file = inputs.decode(request.image, "image")
    metadata = await with_pictures(connection, lambda: pictures.read_metadata(file, max_pixels=inputs.MAX_PIXELS))
    return describe_parameters(metadata.parameters or "")


def describe_parameters(text: str) -> dict[str, Any]:
    parsed = pictures.Parameters.parse(text)
    fields = {"Prompt": parsed.prompt, "Negative prompt": parsed.negative_prompt, **parsed.settings}
    return {"info": text, "items": {}, "parameters": fields if text else {}}


@router.post("/controlnet/detect")
async def detect(request: Detect, connection: Request) -> dict[str, Any]:
    """Run a preprocessor. The shorter side is scaled to controlnet_processor_res first."""
    return {"images": await with_pictures(connection, _detect, request), "info": "Success"}


def _detect(request: Detect) -> list[str]:
    if not request.controlnet_images:
        raise SdnetError("controlnet_input_images holds no picture")
    maps = []
    for text in request.controlnet_images:
        picture = inputs.read_picture(text, "image")
        side = request.controlnet_processor_res if request.controlnet_processor_res > 0 else 512
        scale = min(side / min(picture.size), 4096 / max(picture.size))
        picture = pictures.resize_picture(
            picture, (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
        )
        thresholds = request.controlnet_threshold_a, request.controlnet_threshold_b
        maps.append(
            encoded(pictures.encode_picture(inputs.preprocess(picture, request.controlnet_module, *thresholds)))
        )
    return maps
