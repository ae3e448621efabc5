"""The routes behind the web page. They are not a stable interface, so the OpenAPI page leaves them out.

They send errors, warnings and notices already worded for the page, which shows them as they are.
"""

from __future__ import annotations

import dataclasses
import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, Field

from sdnet import pictures
from sdnet.context import Context
from sdnet.jobs import Busy
from sdnet.library.thumbnails import THUMBNAIL_SIDE, VIEW_SIDE, reduced
from sdnet.lookup.catalogue import entry_of_detector
from sdnet.lookup.detectors import repair_detectors
from sdnet.lookup.models_folder import DETECTOR
from sdnet.options import ADETAILER, FIELDS, SIDES, UPSCALE, UPSCALERS, Options, option_name, values
from sdnet.options import Field as OptionField
from sdnet.options.fields import IP_ADAPTER, MODEL, PROMPTING, SAMPLING
from sdnet.sampling import SAMPLERS, SCHEDULES
from sdnet.server.gallery import NotFound
from sdnet.server.inputs import decode
from sdnet.server.jobs import ServerJob
from sdnet.server.page_catalogue import describe_download
from sdnet.server.page_jobs import FILE_FLAGS, VALUE_FLAGS, JobReader, PageJob
from sdnet.server.page_settings import as_shown, named_files
from sdnet.server.routing import TheService, lasting, with_pictures
from sdnet.server.schemas import Img2Img, Txt2Img
from sdnet.server.service import JobService
from sdnet.server.uploads import MAX_FILES
from sdnet.text.wildcards import WildcardFolder, default_folder

router = APIRouter(prefix="/page", include_in_schema=False)

_PROMPT_SHOWN = 300
MAX_JOBS = 64
_FACES = "yunet"  # it is offered even if the server lacks it, since Draw then offers to download it
_NAME = values.text(1000)
_UPLOAD_NAME_BYTES = 4096


@router.get("/fields.js")
def field_table() -> Response:
    """Send what the page needs of the field table, by flag. It is a module, so the page has it before it starts."""
    table = {
        field.flag: {
            "label": field.label,
            "kind": field.kind.value,
            "style": _is_style(field),
            "adapter": field.group == IP_ADAPTER.title or field.name == "face_encoder",
        }
        for field in FIELDS.values()
    }
    return Response(f"export const FIELDS = {json.dumps(table)};\n", media_type="text/javascript")


def _is_style(field: OptionField) -> bool:
    """Whether an option makes a picture look as it does, and so goes on when the picture is inpainted or enlarged."""
    if field.group not in (PROMPTING.title, MODEL.title, SAMPLING.title) or not field.can_vary:
        return False
    return not field.per_request and field.name not in (*SIDES, "subseed_strength")


@router.get("/state")
def state(service: TheService) -> dict[str, Any]:
    failures = [
        {"id": each.id, "prompt": each.prompt[:_PROMPT_SHOWN], "error": service.for_page(each.problem)}
        for each in service.failures()
    ]
    follower = service.pictures.follower
    progress = follower.progress()
    return {
        "workers": [dataclasses.asdict(worker) for worker in service.job_queue.snapshot().workers],
        "jobs": list(map(_describe, service.jobs())),
        "failures": failures,
        "warnings": [{"job": id, "text": service.for_page(warning)} for id, warning in service.late_warnings()],
        "notices": [{"id": notice.id, "text": service.redacted(notice.text)} for notice in service.notices()],
        "gallery": follower.changes,
        "newest": follower.newest,
        "indexing": progress and {"done": progress[0], "total": progress[1]},
        "redo": service.redoer.describe(),
        "download": describe_download(service),
        "proposing": service.redacted(service.downloads.proposing.text),
    }


def _describe(queued: ServerJob) -> dict[str, Any]:
    job = queued.job
    upscaling = job.options.mode == UPSCALE
    return {
        "id": queued.id,
        "prompt": "" if upscaling else job.options.prompt[:_PROMPT_SHOWN],
        "upscaling": upscaling,
        "activity": _activity(job.options),
        "state": job.state,
        "step": job.step,
        "steps": job.steps,
        "workers": job.workers,
        "kept": queued.kept,
        "pictures": queued.total,
        "restored": queued.restored,
        "held": job.held,
    }


def _activity(options: Options) -> str:
    """What the queue calls a job that has no prompt."""
    if options.mode == UPSCALE and options.upscale_model:
        return "Upscaling"
    if options.mode == ADETAILER:
        return "Repairing"
    return "Cutting out" if options.mode == UPSCALE else ""


@router.post("/txt2img")
async def txt2img(request: Txt2Img, connection: Request, service: TheService) -> dict[str, int]:
    return {"id": (await with_pictures(connection, service.submit, request, None)).id}


@router.post("/img2img")
async def img2img(request: Img2Img, connection: Request, service: TheService) -> dict[str, int]:
    return {"id": (await with_pictures(connection, service.submit, request, None)).id}


@router.delete("/jobs")
def cancel_all(service: TheService) -> None:
    service.cancel_all()


@router.delete("/jobs/{id}")
def dismiss(id: int, service: TheService) -> None:
    service.dismiss(id)


@router.get("/jobs/{id}/preview")
def preview(id: int, service: TheService) -> Response:
    """The answer is empty before the first step and after the end, since the page is always a little behind."""
    queued = service.job(id)
    picture = queued.job.preview() if queued else None
    return Response(pictures.encode_picture(picture), media_type="image/png") if picture else Response(status_code=204)


class PageJobs(BaseModel):
    id: str = Field(max_length=100)  # sending it again queues nothing more
    jobs: list[PageJob] = Field(min_length=1, max_length=MAX_JOBS)


@router.get("/choices")
def choices(service: TheService) -> dict[str, list[str]]:
    kinds = {"models": "model", "loras": "LoRA", "controlnets": "ControlNet", "adapters": "IP-Adapter"}
    detectors = service.library.listing(DETECTOR)
    networks = list(service.library.listing("upscaler"))
    return {name: list(service.library.listing(kind)) for name, kind in kinds.items()} | {
        "samplers": [sampler.label for sampler in SAMPLERS.values()],
        "schedules": [schedule.label for schedule in SCHEDULES.values()],
        "networks": networks,
        "upscalers": [*networks, *(name for name in UPSCALERS if not name.startswith("Latent"))],
        "enlargers": [*networks, *UPSCALERS],
        "repairers": [_FACES, *(name for name in repair_detectors(service.library) if name != _FACES)],
        "face-encoders": [name for name, path in detectors.items() if not entry_of_detector(path)],
        "wildcards": WildcardFolder(service.settings.overridden({}).wildcards_dir or default_folder()).names(),
    }


@router.get("/placeholders")
def placeholders(service: TheService, model: str = "") -> dict[str, Any]:
    """Send what each blank field stands for, by flag."""
    defaults = service.defaults(model or None)
    shown = {flag: as_shown(flag, defaults) for flag in VALUE_FLAGS if _has_placeholder(FIELDS[option_name(flag)])}
    shown["hires-scale"] = defaults.hires_scale if defaults.hires else None
    server = service.settings.overridden({})
    for flag, kind in FILE_FLAGS.items():
        files = [server.main_file] if flag == "model" else named_files(server, option_name(flag))
        if flag == "model" or files != [FIELDS[option_name(flag)].default]:
            shown[flag] = " + ".join(service.library.name_of(kind, file) for file in files)
    return {flag: value for flag, value in shown.items() if value not in (None, "", ()) and type(value) is not bool}


def _has_placeholder(field: OptionField) -> bool:
    """A blank seed is random, and a blank schedule follows the sampler, so neither stands for one value.

    The mode has words of its own on the page.
    """
    return not field.per_request and field.name not in ("scheduler", "mode")


@router.post("/jobs")
async def submit(request: PageJobs, connection: Request, service: TheService) -> Any:
    return await with_pictures(connection, _submit, request, service, JobReader(service.settings, service.uploads))


def _submit(request: PageJobs, service: JobService, reader: JobReader) -> dict[str, Any]:
    """All of the jobs are queued, or none. Those that give no seed share a random one."""
    if len(request.jobs) > service.job_queue.queue_size:
        raise Busy(f"these pictures make {len(request.jobs)} jobs, and the queue holds {service.job_queue.queue_size}")
    ids: list[int] = []
    try:
        with Context().active() as context:
            for number, job in enumerate(request.jobs):
                ids.append(service.submit_once(reader.options(job), f"{request.id}-{number}"))
    except BaseException:
        for id in ids:
            service.dismiss(id)
        raise
    return {"ids": ids, "notes": [service.for_page(warning) for warning in context.warnings]}


class UploadedFile(BaseModel):
    name: str = Field(max_length=1000)
    data: str  # in base64


class UploadsInUse(BaseModel):
    ids: list[str] = Field(max_length=MAX_FILES)  # the most needed last


@router.post("/uploads")
async def upload(file: UploadedFile, connection: Request, service: TheService) -> Any:
    return await with_pictures(connection, lambda: service.uploads.add(decode(file.data, "upload"), _NAME(file.name)))


@router.get("/uploads/limit")
def upload_limit(connection: Request) -> dict[str, int]:
    """Send the size of the largest file that fits in a request, in base64 and beside its name."""
    return {"bytes": max(connection.app.state.max_request_bytes - _UPLOAD_NAME_BYTES, 0) // 4 * 3}


@router.put("/uploads/in-use")
def mark_in_use(used: UploadsInUse, service: TheService) -> None:
    """A browser's forms hold these uploads, so others are deleted first. It may show them without asking for them."""
    for id in used.ids:
        with suppress(NotFound):
            service.uploads.path(id)


@router.get("/uploads/{id}/thumbnail")
async def upload_thumbnail(id: str, connection: Request, service: TheService) -> Response:
    return lasting(await with_pictures(connection, _thumbnail, service.uploads.path(id)))


@router.get("/uploads/{id}/view")
async def upload_view(id: str, connection: Request, service: TheService) -> Response:
    """Send the picture as the pipeline reads it, so that the brush paints on the same upright picture."""
    return lasting(await with_pictures(connection, reduced, service.uploads.path(id), VIEW_SIDE))


@router.get("/uploads/{id}/png")
async def upload_png(id: str, connection: Request, service: TheService) -> Response:
    """Send a map at its full size, to be saved."""
    path = service.uploads.path(id)
    return lasting(await with_pictures(connection, lambda: pictures.encode_picture(pictures.read_picture(path))))


@router.get("/uploads/{id}/mask")
async def upload_mask(id: str, of: str, connection: Request, service: TheService) -> Response:
    """Send a picture that is opaque where this mask repaints the upload `of`."""
    return lasting(await with_pictures(connection, _overlay, service.uploads.path(id), service.uploads.path(of)))


@lru_cache(maxsize=256)
def _thumbnail(path: Path) -> bytes:
    return reduced(path, THUMBNAIL_SIDE)


def _overlay(path: Path, picture: Path) -> bytes:
    mask = pictures.read_mask(path, picture=pictures.read_picture(picture, alpha=True))
    mask.thumbnail((VIEW_SIDE, VIEW_SIDE))
    return pictures.encode_picture(Image.merge("LA", (mask, mask)))
