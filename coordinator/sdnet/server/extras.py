"""A1111's extras routes, which enlarge pictures."""

from __future__ import annotations

import html
from dataclasses import replace
from typing import Any

import numpy as np
from fastapi import APIRouter, Request

from sdnet import pictures
from sdnet.options import UPSCALE, Options
from sdnet.pictures.regions import Size
from sdnet.pipeline.enlargement import scaled
from sdnet.server import inputs
from sdnet.server.a1111 import TheStudio, address_of, outcome_of, with_pictures
from sdnet.server.answers import Unfinished, encoded
from sdnet.server.limits import check_pixels
from sdnet.server.schemas import Extras, ExtrasBatch, ExtrasSingle
from sdnet.server.studio import Studio
from sdnet.server.tickets import Finished, Ticket
from sdnet_proto.errors import Cancelled, SdnetError

router = APIRouter(tags=["A1111: upscaling"])

_FROM_THE_SERVER = (
    *("type", "conv_direct", "place", "failover", "upscale_tile_size"),
    *("disable_image_metadata", "embed_inputs"),
)


@router.post("/sdapi/v1/extra-single-image")
async def single(request: ExtrasSingle, connection: Request, studio: TheStudio) -> dict[str, Any]:
    """Enlarge a picture. With upscaler_1 "None" it comes back as it is."""
    if not (images := await _enlarged(request, [request.image], connection, studio)):
        raise Cancelled("the upscale was interrupted")
    return {"image": images[0], "html_info": _described(request)}


@router.post("/sdapi/v1/extra-batch-images")
async def batch(request: ExtrasBatch, connection: Request, studio: TheStudio) -> dict[str, Any]:
    """Enlarge several, one after the other. When interrupted, it answers with those that are finished."""
    images = await _enlarged(request, [each.data for each in request.imageList], connection, studio)
    cut_short = f"<p>Interrupted after {len(images)} of {len(request.imageList)}.</p>"
    return {"images": images, "html_info": _described(request) + cut_short * (len(images) < len(request.imageList))}


async def _enlarged(request: Extras, sent: list[str], connection: Request, studio: Studio) -> list[str]:
    studio.scheduler.check_room()
    images: list[str] = []
    for file, jobs in await with_pictures(connection, _jobs, request, sent, studio):
        drawn: list[Finished] = []
        try:
            for options in jobs:
                ticket = await with_pictures(connection, _submit, studio, options, connection, bool(images or drawn))
                outcome = await outcome_of(ticket, connection)
                if outcome.error:
                    raise outcome.error
                drawn += outcome.pictures
        except Cancelled:
            break
        except SdnetError as error:
            raise Unfinished(error, images) if images else error from None
        images.append(encoded(await with_pictures(connection, _combined, request, file, drawn)))
    return images


def _submit(studio: Studio, options: Options, connection: Request, admitted: bool) -> Ticket:
    return studio.submit_request(lambda: options, address_of(connection), admitted=admitted)


def _upscalers(request: Extras) -> list[str]:
    """The second is blended over the first, and without a first there is nothing to do."""
    first, second = (name if name.lower() != "none" else "" for name in (request.upscaler_1, request.upscaler_2))
    return [first, *[second] * bool(second and request.extras_upscaler_2_visibility)] if first else []


def _factor(request: Extras, size: Size) -> float:
    if request.resize_mode == 0:
        return request.upscaling_resize
    return max(request.upscaling_resize_w / size[0], request.upscaling_resize_h / size[1])


def _read(file: bytes) -> pictures.Raster:
    return pictures.read_raster(file, "image", max_pixels=inputs.MAX_PIXELS)


def _jobs(request: Extras, sent: list[str], studio: Studio) -> list[tuple[bytes, list[Options]]]:
    """Each file with a job for each upscaler. Whatever is wrong with any of them is raised before one is begun."""
    if restorers := [name for name in ("gfpgan_visibility", "codeformer_visibility") if getattr(request, name)]:
        raise SdnetError(f"sdnet has no face restorers; set {' and '.join(restorers)} to 0")
    if not sent or not all(sent):
        raise SdnetError("the request holds no picture; send each as a file's bytes in base64")
    models = [studio.library.find("upscaler", name) for name in _upscalers(request)]
    files = [inputs.decode(text, "image") for text in sent]
    factors, sizes = [], []
    for file in files:
        size = _read(file).size
        factors.append(_factor(request, size) if models else 1)
        sizes.append(scaled(size, factors[-1]))
        check_pixels(sizes)  # before the next is decoded
    base = Options(mode=UPSCALE, **{name: getattr(studio.settings.options, name) for name in _FROM_THE_SERVER})
    return [
        (file, [base.updated({"init_img": file, "upscale_model": model, "upscale_scale": factor}) for model in models])
        for file, factor in zip(files, factors, strict=True)
    ]


def _combined(request: Extras, file: bytes, drawn: list[Finished]) -> bytes:
    if not drawn:
        return pictures.encode_picture(_read(file))
    raster = drawn[0].picture.raster
    values = raster.values
    if len(drawn) > 1:
        share = np.float32(request.extras_upscaler_2_visibility)
        values = np.rint(values * (1 - share) + drawn[1].picture.raster.values * share).astype(values.dtype)
    width, height = request.upscaling_resize_w, request.upscaling_resize_h
    if request.resize_mode == 1 and request.upscaling_crop and raster.size != (width, height):
        left, top = raster.size[0] // 2 - width // 2, raster.size[1] // 2 - height // 2
        values = values[top : top + height, left : left + width]
    # The record would draw it again without the blend or the crop.
    return drawn[0].png if values is raster.values else pictures.encode_picture(replace(raster, values=values))


def _described(request: Extras) -> str:
    if not (names := _upscalers(request)):
        return "<p></p>"
    size = f"{request.upscaling_resize_w}x{request.upscaling_resize_h}"
    parts = [f"upscale to: {size}" if request.resize_mode else f"upscale by: {request.upscaling_resize:g}"]
    parts += [f"{label}: {name}" for label, name in zip(("upscaler", "upscaler 2"), names, strict=False)]
    return f"<p>{html.escape(', '.join(f'Postprocess {part}' for part in parts))}</p>"
