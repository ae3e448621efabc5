"""The A1111 routes that draw or that concern what is being drawn, and their answers."""

from __future__ import annotations

import json
import time
from itertools import compress
from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request
from PIL import Image

from sdnet import pictures
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.pipeline.result import Picture
from sdnet.server import control_units, inputs, scripts
from sdnet.server.detection import control_maps
from sdnet.server.jobs import EncodedPicture, JobOutcome, ServerJob
from sdnet.server.routing import PartlyDrawn, TheService, address_of, encoded, outcome_of, with_pictures
from sdnet.server.schemas import DrawingAnswer, DrawingRequest, Img2Img, PngInfo, Txt2Img
from sdnet.server.service import JobService
from sdnet.text import wildcards
from sdnet_proto.errors import Cancelled

router = APIRouter(tags=["A1111: drawing"])
_NOT_ECHOED = {"init_images", "ref_images", "ip_adapter_images", "mask", "alwayson_scripts", "override_settings"}


@router.post("/sdapi/v1/txt2img")
async def txt2img(request: Txt2Img, connection: Request, service: TheService) -> DrawingAnswer:
    """Draw from a prompt. It answers when the pictures are done, or at once with 503 if the queue is full."""
    return await _draw(request, connection, service)


@router.post("/sdapi/v1/img2img")
async def img2img(request: Img2Img, connection: Request, service: TheService) -> DrawingAnswer:
    """Draw from a picture, or repaint the part under a mask."""
    return await _draw(request, connection, service)


async def _draw(request: DrawingRequest, connection: Request, service: JobService) -> DrawingAnswer:
    queued: ServerJob = await with_pictures(connection, service.submit, request, address_of(connection))
    outcome = await outcome_of(queued, connection)
    answer = await to_thread.run_sync(_answer, request, queued, outcome, service)
    if answer.images and not outcome.error and request.alwayson_scripts:
        answer.images += await with_pictures(connection, _returned_maps, request, queued, service)
    return answer


def _returned_maps(request: DrawingRequest, queued: ServerJob, service: JobService) -> list[str]:
    """The ControlNet extension puts its maps after the pictures. The pipeline still remembers what it detected."""
    setup = queued.job.request.tasks[0].diffusion
    if setup is None or setup.inputs.tiles or request.override_settings.get("control_net_no_detectmap"):
        return []
    units = zip(control_units.units_of(request)[0], setup.options.controls, strict=False)  # a grid may drop one
    wanted = [control_units.returns_map(unit, decided) for unit, decided in units]
    maps = compress(control_maps(setup, service.models), wanted) if any(wanted) else ()
    return [encoded(pictures.encode_picture(each)) for each in maps if each]


def _own(connection: Request, service: JobService) -> ServerJob | None:
    """A1111 has one current job. Here it is the oldest that came from the caller's address."""
    mine = (queued for queued in service.jobs() if queued.client == address_of(connection) and not queued.job.done())
    return next(mine, None)


@router.get("/sdapi/v1/progress")
def progress(connection: Request, service: TheService, skip_current_image: bool = False) -> dict[str, Any]:
    """The progress of the caller's oldest unfinished request, or else of anyone's."""
    unfinished = [queued for queued in service.jobs() if not queued.job.done()]
    queued = _own(connection, service) or next(iter(unfinished), None)
    if queued is None:
        return _progress(job_count=0)
    job = queued.job
    step = job.step
    preview = None if skip_current_image else job.preview()
    answer = _progress(len(unfinished))
    answer["progress"] = min(max(step / max(job.steps, 1), 0.01), 0.99)  # Clients take zero for an idle server.
    if step:
        answer["eta_relative"] = (time.monotonic() - queued.submitted) * (job.steps - step) / step
    answer["state"] |= {
        "job": f"job {job.id}",
        "job_no": len(job.finished()),
        "sampling_step": step,
        "sampling_steps": job.steps,
    }
    if preview:
        answer["current_image"] = encoded(pictures.encode_picture(preview))
    answer["textinfo"] = job.state
    return answer


def _progress(job_count: int) -> dict[str, Any]:
    state = {
        "skipped": False,
        "interrupted": False,
        "job": "",
        "job_count": job_count,
        "job_timestamp": "0",
        "job_no": 0,
        "sampling_step": 0,
        "sampling_steps": 0,
    }
    return {"progress": 0.0, "eta_relative": 0.0, "state": state, "current_image": None, "textinfo": None}


@router.post("/sdapi/v1/interrupt")
@router.post("/sdapi/v1/skip")
def interrupt(connection: Request, service: TheService) -> dict[str, Any]:
    """Stop the oldest unfinished request from the caller's address. It answers with its finished pictures."""
    if queued := _own(connection, service):
        service.dismiss(queued.id)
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


def _answer(request: DrawingRequest, queued: ServerJob, outcome: JobOutcome, service: JobService) -> DrawingAnswer:
    shown = outcome.pictures
    interrupted = isinstance(outcome.error, Cancelled)
    if outcome.error and not interrupted:
        images = [encoded(each.png) for each in shown if request.send_images]
        raise PartlyDrawn(outcome.error, images) if images else outcome.error
    if interrupted and not shown:
        shown = _last_preview(queued)
    drawn = [each.picture for each in shown]
    if outcome.grid:
        is_alone = scripts.name_of(request) == scripts.PLOT and not scripts.plot(request).lone_images
        shown = [outcome.grid] if is_alone else [outcome.grid, *shown]
    info = _info(queued, drawn, service.library) | {
        "index_of_first_image": int(outcome.grid is not None),
        "infotexts": [each.picture.parameters for each in shown],
        "comments": "\n".join([*scripts.remarks(request), *service.warnings_of(queued)]),
        "interrupted": interrupted,
    }
    return DrawingAnswer(
        images=[encoded(each.png) for each in shown] if request.send_images else [],
        parameters=request.model_dump(exclude={*_NOT_ECHOED, *(request.model_extra or ())}),
        info=json.dumps(info),
    )


def _last_preview(queued: ServerJob) -> list[EncodedPicture]:
    """A1111's clients expect a picture even from a request that was interrupted before it had one."""
    if (preview := queued.job.preview()) is None:
        return []
    first = queued.job.request.tasks[0]
    assert first.diffusion is not None
    options = first.options
    region = first.diffusion.inputs.region
    image = preview.resize(first.diffusion.inputs.sizes[0], Image.Resampling.BICUBIC)
    picture = Picture(region.paste(image) if region else image, options.seed, "", None)
    picture.prompt, picture.negative_prompt = map(wildcards.literal, (options.prompt, options.negative_prompt))
    picture.subseed = options.subseed
    return [EncodedPicture(picture, picture.png())]


def _info(queued: ServerJob, drawn: list[Picture], library: ModelsFolder) -> dict[str, Any]:
    options = queued.job.request.tasks[0].options  # of the first picture, with every default filled in
    settings = pictures.Parameters.parse(drawn[0].parameters).settings if drawn else {}
    is_varied = options.subseed_strength or any("subseed-strength" in picture.varied for picture in drawn)
    return {
        "prompt": drawn[0].prompt if drawn else options.prompt,
        "all_prompts": [picture.prompt for picture in drawn],
        "negative_prompt": drawn[0].negative_prompt if drawn else options.negative_prompt,
        "all_negative_prompts": [picture.negative_prompt for picture in drawn],
        "seed": drawn[0].seed if drawn else options.seed,
        "all_seeds": [picture.seed for picture in drawn],
        "subseed": options.subseed if is_varied else -1,
        "all_subseeds": [picture.subseed if is_varied else -1 for picture in drawn],
        "subseed_strength": options.subseed_strength,
        "width": options.width,
        "height": options.height,
        "sampler_name": settings.get("Sampler", options.sampling_method),
        "cfg_scale": options.cfg_scale,
        "steps": options.steps,
        "batch_size": queued.job.options.batch_count,
        "denoising_strength": options.hires_denoising_strength if options.hires else options.strength,
        "clip_skip": options.clip_skip or 1,
        "sd_model_name": library.name_of("model", options.main_file),
        "sd_model_hash": settings.get("Model hash"),
        "extra_generation_params": {},
        "styles": [],
        "plan": dict(queued.job.placement),
        "varied": [dict(picture.varied) for picture in drawn],
    }
