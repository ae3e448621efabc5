"""The routes behind the web page. They are not a stable interface, so the OpenAPI page leaves them out."""

from __future__ import annotations

import dataclasses
from typing import Any

from fastapi import APIRouter, Request, Response

from sdnet import pictures
from sdnet.options import UPSCALE
from sdnet.sampling import SAMPLERS, SCHEDULES
from sdnet.server import page_form, page_pictures
from sdnet.server.a1111 import TheStudio, with_pictures
from sdnet.server.gallery import NotFound
from sdnet.server.schemas import Img2Img, Txt2Img
from sdnet.server.tickets import Ticket

router = APIRouter(prefix="/page", include_in_schema=False)
router.include_router(page_form.router)
router.include_router(page_pictures.router)

_PROMPT_SHOWN = 300


@router.get("/defaults")
def defaults(studio: TheStudio, model: str | None = None) -> dict[str, Any]:
    options = studio.defaults(model)
    return {
        "model": studio.library.name_of("model", options.main_file),
        "width": options.width,
        "height": options.height,
        "steps": options.steps,
        "cfg_scale": options.cfg_scale,
        "sampler_name": SAMPLERS[str(options.sampling_method)].label,
        "scheduler": SCHEDULES[str(options.scheduler)].label,
    }


@router.get("/state")
def state(studio: TheStudio) -> dict[str, Any]:
    failures = (
        {"id": each.id, "prompt": each.prompt[:_PROMPT_SHOWN], "error": studio.redacted(each.error)}
        for each in studio.failures()
    )
    return {
        "workers": [dataclasses.asdict(worker) for worker in studio.scheduler.snapshot().workers],
        "jobs": list(map(_describe, studio.tickets())),
        "failures": list(failures),
        "notices": [{"id": notice.id, "text": studio.redacted(notice.text)} for notice in studio.notices()],
        "gallery": studio.gallery.changes,
    }


def _describe(ticket: Ticket) -> dict[str, Any]:
    job, upscaling = ticket.job, ticket.job.options.mode == UPSCALE
    return (
        {"id": ticket.id, "prompt": "" if upscaling else job.options.prompt[:_PROMPT_SHOWN], "upscaling": upscaling}
        | {"state": job.state, "step": job.step, "steps": job.steps, "workers": job.workers}
        | {"kept": ticket.kept, "pictures": ticket.total, "restored": ticket.restored, "held": job.held}
    )


@router.post("/txt2img")
async def txt2img(request: Txt2Img, connection: Request, studio: TheStudio) -> dict[str, int]:
    return {"id": (await with_pictures(connection, studio.submit, request, None)).id}


@router.post("/img2img")
async def img2img(request: Img2Img, connection: Request, studio: TheStudio) -> dict[str, int]:
    return {"id": (await with_pictures(connection, studio.submit, request, None)).id}


@router.delete("/jobs/{id}")
def dismiss(id: int, studio: TheStudio) -> None:
    studio.dismiss(id)


@router.get("/jobs/{id}/preview")
def preview(id: int, studio: TheStudio) -> Response:
    """Empty before the first step and after the end: the page is always a little behind."""
    try:
        picture = studio.ticket(id).job.preview()
    except NotFound:
        picture = None
    return Response(pictures.encode_picture(picture), media_type="image/png") if picture else Response(status_code=204)
