"""A1111's extras routes, which enlarge pictures."""

from __future__ import annotations

import html
from dataclasses import replace
from typing import Any

import numpy as np
from fastapi import APIRouter, Request

from sdnet import pictures
from sdnet.options import FIELDS, UPSCALE, Options
from sdnet.pictures.regions import Size
from sdnet.pipeline.sizes import covering, scaled
from sdnet.server import inputs
from sdnet.server.jobs import EncodedPicture, ServerJob
from sdnet.server.limits import check_pixels
from sdnet.server.routing import PartlyDrawn, TheService, address_of, encoded, outcome_of, with_pictures
from sdnet.server.schemas import Extras, ExtrasBatch, ExtrasSingle
from sdnet.server.service import JobService
from sdnet_proto.errors import Cancelled, SdnetError

router = APIRouter(tags=["A1111: upscaling"])

# A request has no field for these options, so it takes the server's.
_FROM_THE_SERVER = (
    *(name for name, field in FIELDS.items() if field.in_upscale and field.server_only),
    "upscale_tile_size",
)


@router.post("/sdapi/v1/extra-single-image")
async def single(request: ExtrasSingle, connection: Request, service: TheService) -> dict[str, Any]:
    """Enlarge a picture. With upscaler_1 "None" it comes back as it is."""
    if not (images := await _enlarged(request, [request.image], connection, service)):
        raise Cancelled("the upscale was interrupted")
    return {"image": images[0], "html_info": _described(request)}


@router.post("/sdapi/v1/extra-batch-images")
async def batch(request: ExtrasBatch, connection: Request, service: TheService) -> dict[str, Any]:
    """Enlarge several, one after the other. When interrupted, it answers with those that are finished."""
    images = await _enlarged(request, [each.data for each in request.imageList], connection, service)
    info = _described(request)
    if len(images) < len(request.imageList):
        info += f"<p>Interrupted after {len(images)} of {len(request.imageList)}.</p>"
    return {"images": images, "html_info": info}


async def _enlarged(request: Extras, sent: list[str], connection: Request, service: JobService) -> list[str]:
    service.job_queue.check_room()
    images: list[str] = []
    for file, jobs in await with_pictures(connection, _jobs, request, sent, service):
        drawn: list[EncodedPicture] = []
        try:
            for options in jobs:
                queued = await with_pictures(connection, _submit, service, options, connection, bool(images or drawn))
                outcome = await outcome_of(queued, connection)
                if outcome.error:
                    raise outcome.error
                drawn += outcome.pictures
        except Cancelled:
            break
        except SdnetError as error:
            raise PartlyDrawn(error, images) if images else error from None
        images.append(encoded(await with_pictures(connection, _combined, request, file, drawn)))
    return images


def _submit(service: JobService, options: Options, connection: Request, admitted: bool) -> ServerJob:
    return service.submit_request(lambda: options, address_of(connection), admitted=admitted)


def _upscalers(request: Extras) -> list[str]:
    """The second is blended over the first, and without a first there is nothing to do."""
    first, second = (name if name.lower() != "none" else "" for name in (request.upscaler_1, request.upscaler_2))
    if not first:
        return []
    return [first, second] if second and request.extras_upscaler_2_visibility else [first]


def _sizing(request: Extras, size: Size) -> tuple[dict[str, Any], Size]:
    """Return the options that say how large the result is, and its size before any crop."""
    if request.resize_mode == 0:
        return {"upscale_scale": request.upscaling_resize}, scaled(size, request.upscaling_resize)
    sides = request.upscaling_resize_w, request.upscaling_resize_h
    whole = covering(size, *sides)
    width, height = sides if request.upscaling_crop else whole
    return {"upscale_width": width, "upscale_height": height}, whole


def _read(file: bytes) -> pictures.Raster:
    return pictures.read_raster(file, "image", max_pixels=inputs.MAX_PIXELS)


def _jobs(request: Extras, sent: list[str], service: JobService) -> list[tuple[bytes, list[Options]]]:
    """Return each file with a job for each upscaler. Any mistake is raised before the first job begins."""
    if restorers := [name for name in ("gfpgan_visibility", "codeformer_visibility") if getattr(request, name)]:
        raise SdnetError(f"sdnet has no face restorers; set {' and '.join(restorers)} to 0")
    if not sent or not all(sent):
        raise SdnetError("the request holds no picture; send each as a file's bytes in base64")
    models = [service.library.find("upscaler", name) for name in _upscalers(request)]
    files = [inputs.decode(text, "image") for text in sent]
    wanted = []
    sizes = []
    for file in files:
        size = _read(file).size
        sizing, size = _sizing(request, size) if models else ({}, size)
        wanted.append({"init_img": file, **sizing})
        sizes.append(size)
        check_pixels(sizes)  # before the next is decoded
    base = Options(mode=UPSCALE, **{name: getattr(service.settings.options, name) for name in _FROM_THE_SERVER})
    return [
        (file, [base.updated(own | {"upscale_model": model}) for model in models])
        for file, own in zip(files, wanted, strict=True)
    ]


def _combined(request: Extras, file: bytes, drawn: list[EncodedPicture]) -> bytes:
    if not drawn:
        return pictures.encode_picture(_read(file))
    if len(drawn) == 1:
        return drawn[0].png
    first, second = (each.picture.raster for each in drawn)
    share = np.float32(request.extras_upscaler_2_visibility)
    values = np.rint(first.values * (1 - share) + second.values * share).astype(first.values.dtype)
    return pictures.encode_picture(replace(first, values=values))  # with no record, which would leave out the blend


def _described(request: Extras) -> str:
    if not (names := _upscalers(request)):
        return "<p></p>"
    size = f"{request.upscaling_resize_w}x{request.upscaling_resize_h}"
    parts = [f"upscale to: {size}" if request.resize_mode else f"upscale by: {request.upscaling_resize:g}"]
    parts += [f"{label}: {name}" for label, name in zip(("upscaler", "upscaler 2"), names, strict=False)]
    return f"<p>{html.escape(', '.join(f'Postprocess {part}' for part in parts))}</p>"
