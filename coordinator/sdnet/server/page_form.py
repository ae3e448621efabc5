"""The routes behind the page's form: what it may choose from, what it sends, and a picture's settings for it."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sdnet.farm import Busy
from sdnet.options import UPSCALERS, option_name
from sdnet.sampling import SAMPLERS, SCHEDULES
from sdnet.server.a1111 import TheStudio, with_pictures
from sdnet.server.page_jobs import FILE_FLAGS, JobReader, PageJob
from sdnet.server.page_pictures import TheUploads
from sdnet.server.page_settings import as_shown, job_of_picture
from sdnet.server.remarks import warnings_heard
from sdnet.server.studio import Studio
from sdnet.text.wildcard_files import WildcardFolder
from sdnet.text.wildcards import default_folder

router = APIRouter()

MAX_JOBS = 64
_PLACEHOLDERS = (
    *("prompt", "negative-prompt", "width", "height", "steps", "cfg-scale", "sampling-method"),
    *("mask-blur", "only-masked-padding", "ip-adapter-strength", "subseed-strength", "tile-size", "tile-overlap"),
    *("hires-steps", "hires-denoising-strength", "upscale-scale"),
)


class Jobs(BaseModel):
    id: str = Field(max_length=100)  # sending it again queues nothing more
    jobs: list[PageJob] = Field(min_length=1, max_length=MAX_JOBS)


@router.get("/choices")
def choices(studio: TheStudio) -> dict[str, list[str]]:
    kinds = {"models": "model", "loras": "LoRA", "controlnets": "ControlNet", "adapters": "IP-Adapter"}
    networks = list(studio.library.listing("upscaler"))
    return {name: list(studio.library.listing(kind)) for name, kind in kinds.items()} | {
        "samplers": [sampler.label for sampler in SAMPLERS.values()],
        "schedules": [schedule.label for schedule in SCHEDULES.values()],
        "networks": networks,
        "upscalers": [*networks, *(name for name in UPSCALERS if not name.startswith("Latent"))],
        "enlargers": [*networks, *UPSCALERS],
        "wildcards": WildcardFolder(studio.settings.overridden({}).wildcards_dir or default_folder()).names(),
    }


@router.get("/placeholders")
def placeholders(studio: TheStudio, model: str = "") -> dict[str, Any]:
    """What each blank field stands for, by flag."""
    options = studio.defaults(model or None)
    shown = {flag: as_shown(flag, options) for flag in _PLACEHOLDERS}
    shown["model"] = studio.library.name_of("model", studio.settings.options.main_file)
    shown["hires-scale"] = options.hires_scale if options.hires else None
    for flag in ("ip-adapter", "upscale-model"):
        file = getattr(studio.settings.options, option_name(flag))
        shown[flag] = file and studio.library.name_of(FILE_FLAGS[flag], file)
    return {flag: value for flag, value in shown.items() if value not in (None, "")}


@router.post("/jobs")
async def submit(request: Jobs, connection: Request, studio: TheStudio, uploads: TheUploads) -> Any:
    return await with_pictures(connection, _submit, request, studio, JobReader(studio.settings, uploads))


@router.post("/gallery/{name}/settings")
async def settings(name: str, connection: Request, studio: TheStudio, uploads: TheUploads) -> Any:
    """The pictures in its record become uploads."""
    path, reader = studio.gallery.path(name), JobReader(studio.settings, uploads)
    found = await with_pictures(connection, job_of_picture, path, reader, reader.library, uploads)
    return found | {"notes": list(map(studio.redacted, found["notes"]))}


def _submit(request: Jobs, studio: Studio, reader: JobReader) -> dict[str, Any]:
    """All of the jobs are queued, or none."""
    if len(request.jobs) > studio.scheduler.queue_size:
        raise Busy(f"these pictures make {len(request.jobs)} jobs, and the queue holds {studio.scheduler.queue_size}")
    ids: list[int] = []
    try:
        with warnings_heard() as notes:
            for number, job in enumerate(request.jobs):
                ids.append(studio.submit_options(reader.options(job), f"{request.id}-{number}").id)
    except BaseException:
        for id in ids:
            studio.dismiss(id)
        raise
    return {"ids": ids, "notes": list(map(studio.redacted, notes))}
