"""What txt2img and img2img answer with."""

from __future__ import annotations

import base64
import json
from typing import Any

from PIL import Image

from sdnet import pictures
from sdnet.farm.job import parts_of
from sdnet.pipeline.models_folder import ModelsFolder
from sdnet.pipeline.prepare import Prepared
from sdnet.pipeline.result import Picture
from sdnet.server import scripts
from sdnet.server.schemas import Drawing, Drawn
from sdnet.server.tickets import Finished, Outcome, Ticket
from sdnet.text import wildcards
from sdnet_proto.errors import Cancelled

_NOT_ECHOED = {"init_images", "ref_images", "ip_adapter_images", "mask", "alwayson_scripts", "override_settings"}


class Unfinished(Exception):
    """A request failed after some of its pictures were finished. They go out with the error."""

    def __init__(self, error: BaseException, images: list[str]) -> None:
        self.error, self.images = error, images


def encoded(file: bytes) -> str:
    return base64.b64encode(file).decode()


def answer(request: Drawing, ticket: Ticket, outcome: Outcome, library: ModelsFolder) -> Drawn:
    shown, interrupted = outcome.pictures, isinstance(outcome.error, Cancelled)
    if outcome.error and not interrupted:
        images = [encoded(each.png) for each in shown if request.send_images]
        raise Unfinished(outcome.error, images) if images else outcome.error
    if interrupted and not shown:
        shown = _last_preview(ticket)
    drawn = [each.picture for each in shown]
    if outcome.grid:
        is_alone = scripts.name_of(request) == scripts.PLOT and not scripts.plot(request).lone_images
        shown = [outcome.grid, *([] if is_alone else shown)]
    info = _info(ticket, drawn, library) | {
        "index_of_first_image": int(outcome.grid is not None),
        "infotexts": [each.picture.parameters for each in shown],
        "comments": "\n".join([*scripts.remarks(request), *ticket.warnings]),
        "interrupted": interrupted,
    }
    return Drawn(
        images=[encoded(each.png) for each in shown] if request.send_images else [],
        parameters=request.model_dump(exclude={*_NOT_ECHOED, *(request.model_extra or ())}),
        info=json.dumps(info),
    )


def _last_preview(ticket: Ticket) -> list[Finished]:
    """A1111's clients expect a picture even from a request that was interrupted before it had one."""
    if (preview := ticket.job.preview()) is None:
        return []
    first = parts_of(ticket.job.prepared)[0]
    assert isinstance(first, Prepared)
    options, region = first.options, first.inputs.region
    image = preview.resize(first.inputs.sizes[0], Image.Resampling.BICUBIC)
    picture = Picture(region.paste(image) if region else image, options.seed, "", None)
    picture.prompt, picture.negative_prompt = map(wildcards.literal, (options.prompt, options.negative_prompt))
    picture.subseed = options.subseed
    return [Finished(picture, picture.png())]


def _info(ticket: Ticket, drawn: list[Picture], library: ModelsFolder) -> dict[str, Any]:
    options = parts_of(ticket.job.prepared)[0].options  # of the first picture, with every default filled in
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
        "batch_size": ticket.job.options.batch_count,
        "denoising_strength": options.hires_denoising_strength if options.hires else options.strength,
        "clip_skip": options.clip_skip or 1,
        "sd_model_name": library.name_of("model", options.main_file),
        "sd_model_hash": settings.get("Model hash"),
        "extra_generation_params": {},
        "styles": [],
        "plan": dict(ticket.job.placement),
        "varied": [dict(picture.varied) for picture in drawn],
    }
