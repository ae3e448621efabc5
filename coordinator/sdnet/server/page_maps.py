"""Makes the map that the page shows before drawing.

The page sends a job with one map in it, and the pipeline prepares that job as it would to draw it. So the map is
cropped, scaled and detected exactly as the one that is used, and the pipeline remembers it for Draw.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, Literal

from fastapi import APIRouter, Request
from PIL.Image import Image
from pydantic import BaseModel, Field

from sdnet import pictures
from sdnet.options import MAX_REFERENCES, Options
from sdnet.pipeline.prepare import DiffusionSetup
from sdnet.pipeline.sizes import first_size
from sdnet.server.detection import control_maps, detected_inputs, detecting
from sdnet.server.page_jobs import JobReader, PageJob, Uploaded
from sdnet.server.routing import TheService
from sdnet.server.service import JobService
from sdnet_proto.errors import SdnetError

router = APIRouter(prefix="/page", include_in_schema=False)


class WantedMap(BaseModel):
    job: PageJob
    of: Literal["control", "reference", "background"]
    index: int = Field(0, ge=0, lt=MAX_REFERENCES)  # of the reference picture
    shape: Uploaded | None = None  # the first control picture, if the result takes its shape from that


@router.post("/maps")
async def preview(wanted: WantedMap, connection: Request, service: TheService) -> dict[str, Any]:
    """The map becomes an upload. There is none if the picture is used as it is."""
    return await detecting(connection, _preview, wanted, service)


def _preview(wanted: WantedMap, service: JobService) -> dict[str, Any]:
    job = wanted.job
    options = replace(JobReader(service.settings, service.uploads).options(job), vary=(), batch_count=1)
    if wanted.shape:
        options = _in_shape_of(wanted.shape, options, service)
    setup = service.first_task(options).diffusion
    if wanted.of == "control" and setup and job.controls:
        kind = "invert" if job.controls[0].kind == "invert" else setup.options.controls[0].detector
        source = job.controls[0].image or job.init_img
        made = None if kind == "none" else control_maps(setup, service.models)[0]
    elif wanted.of == "reference" and setup and wanted.index < len(setup.options.ref_preprocess):
        kind = setup.options.ref_preprocess[wanted.index]
        source = job.ref_image[wanted.index]
        made = detected_inputs(setup, service.models).references[wanted.index]
    elif wanted.of == "background" and setup and options.remove_background == "mask":
        kind = "mask"
        source = job.init_img
        made = _whole_mask(setup, service)
    else:
        raise SdnetError(f"this job makes no map of a {wanted.of}")
    if made is None or source is None:
        return {"map": None}
    name = f"{PurePosixPath(source.name).stem}-{kind}.png"
    return {"kind": kind, "map": service.uploads.add(pictures.encode_picture(made), name)}


def _in_shape_of(upload: Uploaded, options: Options, service: JobService) -> Options:
    model = service.first_task(options).model
    assert model is not None
    width, height = first_size(options, pictures.read_picture(service.uploads.path(upload.id, upload.name)), model)
    return replace(options, width=width, height=height)


def _whole_mask(setup: DiffusionSetup, service: JobService) -> Image | None:
    inputs = detected_inputs(setup, service.models)
    return inputs.region.mask if inputs.region else inputs.mask
