"""OpenAI's images API. A request becomes one of A1111's, whose fields it may also carry."""

from __future__ import annotations

import io
import re
import secrets
import sys
import time
from collections import OrderedDict
from typing import Annotated, Any, Literal

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps
from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, PlainValidator
from starlette.datastructures import UploadFile

from sdnet import pictures
from sdnet.context import Context
from sdnet.foreign.fields import HARMLESS, Rule, Translation, unless, warn_unfollowed
from sdnet.options import MAX_REFERENCES
from sdnet.options.values import shown
from sdnet.server import inputs
from sdnet.server.gallery import NotFound
from sdnet.server.guard import LINKS, is_multipart
from sdnet.server.jobs import EncodedPicture, ServerJob
from sdnet.server.limits import MAX_PICTURES
from sdnet.server.routing import TheService, address_of, encoded, outcome_of, with_pictures
from sdnet.server.schemas import ApiBody, DrawingRequest, Img2Img, Txt2Img
from sdnet.server.service import JobService
from sdnet_proto.errors import SdnetError
from sdnet_proto.sizes import MIB

router = APIRouter(tags=["OpenAI"])

LINK_SECONDS = 3600
LINK_BYTES = 256 * MIB
_THEIR_MODELS = re.compile(r"dall-e|(chat)?gpt-image|$")  # clients send these by default, and get the server's own
_ADDRESS = re.compile(r"\s*(?!data:)[a-z][a-z0-9+.-]{0,20}:", re.IGNORECASE)
_REFERENCE = '{"image_url": "data:image/png;base64,..."}'
_OPENAI_FIELDS: dict[str, Rule] = {
    **dict.fromkeys(("user", "safety_identifier", "moderation", "partial_images", "store"), HARMLESS),
    "quality": unless("auto", "standard"),
    "background": unless("auto", "opaque", "transparent"),
    "input_fidelity": unless("low"),
    "style": unless(),
}


class Generation(ApiBody):
    model_config = ConfigDict(extra="allow")

    prompt: str
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_PICTURES)
    size: Annotated[str, Field(pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})?$")] = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False


def _file_of(reference: Any) -> bytes:
    """OpenAI's form is {"image_url": URL}. Clients also send the URL alone, or nest it as the chat API does."""
    match reference:
        case bytes():
            return reference
        case {"file_id": file_id} if file_id:
            raise SdnetError("sdnet stores no files, so it cannot use a file_id", remedy=f"send {_REFERENCE}")
        case {"image_url": url} | {"url": url}:
            return _file_of(url)
        case str() if _ADDRESS.match(reference):
            raise SdnetError("sdnet fetches no address", remedy=f"send the picture itself, as {_REFERENCE}")
        case str():
            return inputs.decode(reference, "picture")
    raise ValueError(f"a picture must look like {_REFERENCE}")


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


PictureFile = Annotated[bytes, PlainValidator(_file_of)]


class Edit(Generation):
    images: Annotated[list[PictureFile], Field(max_length=MAX_REFERENCES + 1), BeforeValidator(_listed)] = Field(
        [], validation_alias=AliasChoices("images", "image")
    )
    mask: PictureFile | None = None


class PictureLinks:
    """The pictures behind `response_format=url`. They are held in memory, and the oldest are dropped first."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    def add(self, file: bytes, suffix: str) -> str:
        name = f"{secrets.token_urlsafe(24)}.{suffix}"
        self._files[name] = time.monotonic() + LINK_SECONDS, file
        while len(self._files) > MAX_PICTURES and sum(len(each) for _, each in self._files.values()) > LINK_BYTES:
            self._files.popitem(last=False)
        return name

    def get(self, name: str) -> bytes:
        expiry, file = self._files.get(name, (0.0, b""))
        if expiry < time.monotonic():
            raise NotFound("this link has expired")
        return file


@router.get("/v1/models")
def models(service: TheService) -> dict[str, Any]:
    return {"object": "list", "data": list(map(_described, service.library.listing("model")))}


@router.get("/v1/models/{name:path}")
def model(name: str, service: TheService) -> dict[str, Any]:
    if name not in service.library.listing("model"):
        raise NotFound(f"there is no model {shown(name)}; /v1/models lists them")
    return _described(name)


def _described(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "sdnet"}


@router.get(LINKS + "{name}", include_in_schema=False)
async def link(name: str, connection: Request) -> Response:
    return Response(connection.app.state.links.get(name), media_type=f"image/{name.rpartition('.')[2]}")


@router.post("/v1/images/generations")
async def generations(request: Generation, connection: Request, service: TheService) -> dict[str, Any]:
    """Further fields are txt2img's, such as negative_prompt, steps and seed."""
    return await _draw(request, [], None, connection, service)


@router.post("/v1/images/edits")
async def edits(connection: Request, service: TheService) -> dict[str, Any]:
    """A multipart form with the files image and mask, or JSON with images and mask as {"image_url": DATA_URL}.

    The transparent part of the optional mask is repainted. The other fields are those above.
    """
    if is_multipart(connection.headers):
        request = Edit.model_validate(await _form_fields(connection))
    else:
        request = await with_pictures(connection, Edit.model_validate_json, await connection.body())
    if not request.images:
        raise SdnetError(
            "an edit needs its picture",
            remedy=f"send it as the file 'image' of a multipart form, or in JSON as images: [{_REFERENCE}]",
        )
    return await _draw(request, request.images, request.mask, connection, service)


async def _form_fields(connection: Request) -> dict[str, Any]:
    """Beside a mask that is a file, OpenAI's package sends `images` as the fields images[][image_url]."""
    fields: dict[str, Any] = {"images": []}
    # The guard has bounded the whole body, and a field may hold a picture.
    async with connection.form(max_files=MAX_REFERENCES + 1, max_fields=100, max_part_size=sys.maxsize) as form:
        for key, each in form.multi_items():
            value = await each.read() if isinstance(each, UploadFile) else each
            if key.partition("[")[0] in ("image", "images"):
                fields["images"].append({"file_id": value} if key.endswith("[file_id]") else value)
            else:
                fields[key] = value
    return fields


async def _draw(
    request: Generation, images: list[bytes], mask: bytes | None, connection: Request, service: JobService
) -> dict[str, Any]:
    if request.stream:
        raise SdnetError("sdnet does not stream partial pictures; leave stream out")
    queued: ServerJob = await with_pictures(connection, _submit, request, images, mask, service, address_of(connection))
    outcome = await outcome_of(queued, connection)
    if outcome.error:
        raise outcome.error
    data: list[dict[str, Any]] = []
    for finished in outcome.pictures:
        file = await to_thread.run_sync(_file, finished, request)
        if request.response_format == "url":
            name = connection.app.state.links.add(file, request.output_format)
            data.append({"url": str(connection.url_for("link", name=name))})
        else:
            data.append({"b64_json": encoded(file)})
        data[-1] |= {"revised_prompt": finished.picture.prompt, "seed": finished.picture.seed}
    answer = {"created": int(time.time()), "data": data, "output_format": request.output_format}
    return answer | {"warnings": service.warnings_of(queued)}


def _submit(
    request: Generation, images: list[bytes], mask: bytes | None, service: JobService, client: str
) -> ServerJob:
    extra = dict(request.model_extra or {})
    if extra.get("background") == "transparent":
        if request.output_format == "jpeg":
            raise SdnetError("a JPEG file cannot have a transparent background; ask for png or webp")
        extra["remove_background"] = True
    found = Translation()
    found.take(_OPENAI_FIELDS, {key: extra.pop(key) for key in _OPENAI_FIELDS if key in extra})
    fields = extra | {"prompt": request.prompt, "batch_size": request.n}
    if "x" in request.size:
        fields["width"], fields["height"] = request.size.split("x")
    chosen = None if _THEIR_MODELS.match(request.model) else request.model
    with Context().active():
        warn_unfollowed(found.unfollowed)
        drawing = _edit(fields, images, mask, service, chosen) if images else Txt2Img.model_validate(fields)
        drawing.override_settings.setdefault("sd_model_checkpoint", chosen)
        return service.submit(drawing, client)


def _edit(
    fields: dict[str, Any], images: list[bytes], mask: bytes | None, service: JobService, model: str | None
) -> DrawingRequest:
    """With no mask, a model that edits takes the pictures as references, and any other starts from the one."""
    defaults = service.model_defaults(service.settings.overridden({"sd_model_checkpoint": model}))
    if mask is None and defaults.takes_references:
        return Txt2Img.model_validate(fields | {"ref_images": list(map(encoded, images))})
    fields |= {"init_images": [encoded(images[0])], "ref_images": list(map(encoded, images[1:]))}
    marked = pictures.read_picture(
        mask or images[0], "mask" if mask else "image", alpha=True, max_pixels=inputs.MAX_PIXELS
    )
    painted = ImageOps.invert(marked.getchannel("A")) if marked.mode == "RGBA" else Image.new("L", (1, 1))
    if painted.getbbox():
        # The picture is made opaque, since the pipeline would keep the hole that marks the place.
        flat = pictures.read_picture(images[0], "image", max_pixels=inputs.MAX_PIXELS)
        fields["init_images"] = [encoded(pictures.encode_picture(flat))]
        mask = pictures.encode_picture(painted)
    inpainting = {"mask": encoded(mask), "denoising_strength": 1, "inpaint_full_res": False} if mask else {}
    return Img2Img.model_validate({"resize_mode": 1} | inpainting | fields)


def _file(finished: EncodedPicture, request: Generation) -> bytes:
    if request.output_format == "png":
        return finished.png
    image = finished.picture.image
    file = io.BytesIO()
    image = pictures.flattened(image) if request.output_format == "jpeg" else image
    image.save(file, request.output_format, quality=request.output_compression)
    return file.getvalue()
