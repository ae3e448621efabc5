"""The routes behind the web page. They are not a stable interface, so the OpenAPI page leaves them out."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from sdnet import pictures
from sdnet.sampling import SAMPLERS, SCHEDULES
from sdnet.server.a1111 import TheStudio, describe_picture, with_pictures
from sdnet.server.gallery import NotFound
from sdnet.server.schemas import Img2Img, Txt2Img

router = APIRouter(prefix="/page", include_in_schema=False)

_NEVER_CHANGES = {"Cache-Control": "private, max-age=31536000, immutable"}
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
    jobs = [ticket.job for ticket in studio.tickets()]
    return {
        "workers": [dataclasses.asdict(worker) for worker in studio.scheduler.snapshot().workers],
        "jobs": [
            {"id": job.id, "prompt": job.options.prompt[:_PROMPT_SHOWN], "state": job.state}
            | {"step": job.step, "steps": job.steps, "workers": job.workers}
            for job in jobs
        ],
        "failures": [each._replace(prompt=each.prompt[:_PROMPT_SHOWN])._asdict() for each in studio.failures()],
        "gallery": studio.gallery.changes,
    }


@router.post("/txt2img")
async def txt2img(request: Txt2Img, connection: Request, studio: TheStudio) -> dict[str, int]:
    return {"id": (await with_pictures(connection, studio.submit, request, None)).job.id}


@router.post("/img2img")
async def img2img(request: Img2Img, connection: Request, studio: TheStudio) -> dict[str, int]:
    return {"id": (await with_pictures(connection, studio.submit, request, None)).job.id}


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


@router.get("/gallery")
def gallery(studio: TheStudio, count: Annotated[int, Query(ge=1)] = 24) -> dict[str, Any]:
    names = studio.gallery.names()
    return {"names": names[:count], "total": len(names)}


@router.get("/gallery/{name}")
def picture(name: str, studio: TheStudio) -> FileResponse:
    return FileResponse(studio.gallery.path(name), headers=_NEVER_CHANGES)


@router.get("/gallery/{name}/thumbnail")
def thumbnail(name: str, studio: TheStudio) -> Response:
    return Response(studio.gallery.thumbnail(name), media_type="image/jpeg", headers=_NEVER_CHANGES)


@router.get("/gallery/{name}/parameters")
def parameters(name: str, studio: TheStudio) -> dict[str, Any]:
    return describe_picture(studio.gallery.path(name).read_bytes())


@router.delete("/gallery/{name}")
def delete(name: str, studio: TheStudio) -> None:
    studio.gallery.delete(name)
