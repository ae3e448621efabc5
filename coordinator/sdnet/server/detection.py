"""Runs a detector for a client that draws nothing, and has the extensions' routes that do so.

Detectors run on the server's own cores, outside the queue. So one request detects at a time, and few may wait.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from anyio import to_thread
from fastapi import APIRouter, Request
from PIL.Image import Image

from sdnet import pictures
from sdnet.context import Cancellation, Context, active_context
from sdnet.jobs import Busy
from sdnet.pictures.cut_out import cut_out
from sdnet.pictures.frames import Frame
from sdnet.pipeline.inputs import Inputs
from sdnet.pipeline.maps import make_map, subject_of
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import DiffusionSetup, wanted_detectors
from sdnet.pipeline.sizes import scaled
from sdnet.pipeline.stages.preprocess import Preprocess
from sdnet.server import control_units, inputs
from sdnet.server.routing import TheService, encoded, on_disconnect
from sdnet.server.schemas import Detect, Rembg
from sdnet.server.service import JobService
from sdnet_proto.errors import SdnetError

router = APIRouter(tags=["A1111: detectors"])

MOST_WAITING = 8
_USUAL_SIDE = 512
_LONGEST_SIDE = 4096

T = TypeVar("T")


async def detecting(connection: Request, function: Callable[..., T], *arguments: Any) -> T:
    """Run the function when its turn comes, unless the client has left by then."""
    limiter = connection.app.state.detectors
    if limiter.statistics().tasks_waiting >= MOST_WAITING:
        raise Busy(f"busy: {MOST_WAITING} requests are waiting for a detector; try again shortly")
    cancellation = Cancellation()

    def run() -> T:
        with Context(cancellation=cancellation).active():
            cancellation.check()
            return function(*arguments)

    async with on_disconnect(connection, cancellation.cancel):
        return await to_thread.run_sync(run, limiter=limiter)


def detected_inputs(setup: DiffusionSetup, models: ModelCache) -> Inputs:
    """Return the pictures that a task is drawn from, once its detectors have run."""
    return Preprocess(models).inputs(setup) if wanted_detectors(setup.options) else setup.inputs


def control_maps(setup: DiffusionSetup, models: ModelCache) -> list[Image | None]:
    """Return what each ControlNet sees in the last pass. None stands for the picture that tiles redraw."""
    inputs = detected_inputs(setup, models)
    frame = inputs.frames[-1]
    if inputs.tiles:
        frame = Frame.exact(scaled(frame.size, min(1, _LONGEST_SIDE / max(frame.size))))
    hints = inputs.hints(setup.options, frame)
    return [frame.cropped(hint) if given else None for hint, given in zip(hints, inputs.maps, strict=True)]


@router.post("/controlnet/detect")
async def detect(request: Detect, connection: Request, service: TheService) -> dict[str, Any]:
    """Run a preprocessor. The map's shorter side is controlnet_processor_res."""
    if not request.controlnet_images:
        raise SdnetError("controlnet_input_images holds no picture")
    return {"images": await detecting(connection, _maps, request, service), "info": "Success"}


def _maps(request: Detect, service: JobService) -> list[str]:
    module = control_units.preprocessor(request.controlnet_module)
    options = service.settings.overridden({})
    side = request.controlnet_processor_res if request.controlnet_processor_res > 0 else _USUAL_SIDE
    thresholds = request.controlnet_threshold_a, request.controlnet_threshold_b
    maps = []
    for text in request.controlnet_images:
        active_context().cancellation.check()
        picture = inputs.read_picture(text, "image")
        size = scaled(picture.size, min(side / min(picture.size), _LONGEST_SIDE / max(picture.size)))
        picture = pictures.resize_picture(picture, size)
        if module in control_units.DETECTED:
            found = make_map(module, picture, options, service.models)
        else:
            found = control_units.preprocess(picture, module, *thresholds)
        maps.append(encoded(pictures.encode_picture(found)))
    return maps


@router.post("/rembg")
async def rembg(request: Rembg, connection: Request, service: TheService) -> dict[str, str]:
    """Remove a picture's background, or return the mask of its subject."""
    return {"image": encoded(await detecting(connection, _without_background, request, service))}


def _without_background(request: Rembg, service: JobService) -> bytes:
    raster = pictures.read_raster(inputs.decode(request.input_image, "image"), "image", max_pixels=inputs.MAX_PIXELS)
    if request.model.lower() in ("", "none"):
        return pictures.encode_picture(raster)
    alpha = subject_of(raster.in_srgb(), service.settings.overridden({}), service.models)
    return pictures.encode_picture(alpha if request.return_mask else cut_out(raster, alpha))
