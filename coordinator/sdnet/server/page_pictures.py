"""The page's routes for the gallery and for uploads."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse
from PIL import Image
from pydantic import BaseModel, Field

from sdnet import pictures, values
from sdnet.pictures.reading import opened
from sdnet.server.a1111 import TheStudio, describe_parameters, with_pictures
from sdnet.server.gallery import NotFound
from sdnet.server.inputs import decode
from sdnet.server.uploads import MAX_FILES, Uploads

router = APIRouter()

THUMBNAIL_SIDE = 384
VIEW_SIDE = 2048  # phones cannot show a print's pixels, and need not fetch them
_NEVER_CHANGES = {"Cache-Control": "private, max-age=31536000, immutable"}
_NAME = values.text(1000)


async def _uploads(studio: TheStudio) -> Uploads:
    return studio.uploads


TheUploads = Annotated[Uploads, Depends(_uploads)]


class Upload(BaseModel):
    name: str = Field(max_length=1000)
    data: str  # in base64


class InUse(BaseModel):
    ids: list[str] = Field(max_length=MAX_FILES)  # the most needed last


@router.get("/gallery")
def gallery(studio: TheStudio, count: Annotated[int, Query(ge=1)] = 24) -> dict[str, Any]:
    names = studio.gallery.names()
    return {"names": names[:count], "total": len(names)}


@router.get("/gallery/{name}")
def picture(name: str, studio: TheStudio) -> FileResponse:
    return FileResponse(studio.gallery.path(name), headers=_NEVER_CHANGES)


@router.get("/gallery/{name}/thumbnail")
async def thumbnail(name: str, connection: Request, studio: TheStudio) -> Response:
    return _lasting(await with_pictures(connection, _thumbnail, studio.gallery.path(name)))


@router.get("/gallery/{name}/view")
async def view(name: str, connection: Request, studio: TheStudio) -> Response:
    with opened(path := studio.gallery.path(name), "picture") as file:
        if max(file.size) <= VIEW_SIDE:
            return picture(name, studio)
    return _lasting(await with_pictures(connection, _reduced, path, VIEW_SIDE))


@router.get("/gallery/{name}/parameters")
def parameters(name: str, studio: TheStudio) -> dict[str, Any]:
    with opened(path := studio.gallery.path(name), "picture") as file:
        width, height = file.size
    metadata = pictures.read_metadata(path)
    has_settings = metadata.record is not None  # a grid has none
    return describe_parameters(metadata.parameters or "") | {
        "width": width,
        "height": height,
        "has_settings": has_settings,
    }


@router.delete("/gallery/{name}")
def delete(name: str, studio: TheStudio) -> None:
    studio.gallery.delete(name)


@router.post("/gallery/{name}/upload")
async def copy_to_uploads(name: str, connection: Request, studio: TheStudio, uploads: TheUploads) -> Any:
    """A copy, so that deleting the picture takes nothing out of the form."""
    return await with_pictures(connection, lambda: uploads.add(studio.gallery.path(name).read_bytes(), name))


@router.post("/uploads")
async def upload(file: Upload, connection: Request, uploads: TheUploads) -> Any:
    return await with_pictures(connection, lambda: uploads.add(decode(file.data, "upload"), _NAME(file.name)))


@router.put("/uploads/in-use")
def mark_in_use(used: InUse, uploads: TheUploads) -> None:
    """A browser's forms hold these, so others are deleted first. It shows them from its cache, without asking."""
    for id in used.ids:
        with suppress(NotFound):
            uploads.path(id)


@router.get("/uploads/{id}/thumbnail")
async def upload_thumbnail(id: str, connection: Request, uploads: TheUploads) -> Response:
    return _lasting(await with_pictures(connection, _thumbnail, uploads.path(id)))


@router.get("/uploads/{id}/view")
async def upload_view(id: str, connection: Request, uploads: TheUploads) -> Response:
    """As the pipeline reads it, so that the brush paints on the same upright picture whatever the browser can open."""
    return _lasting(await with_pictures(connection, _reduced, uploads.path(id), VIEW_SIDE))


@router.get("/uploads/{id}/mask")
async def upload_mask(id: str, of: str, connection: Request, uploads: TheUploads) -> Response:
    """Opaque where it repaints the upload `of`."""
    return _lasting(await with_pictures(connection, _overlay, uploads.path(id), uploads.path(of)), "image/png")


def _lasting(data: bytes, media_type: str = "image/jpeg") -> Response:
    return Response(data, media_type=media_type, headers=_NEVER_CHANGES)


def _reduced(path: Path, side: int) -> bytes:
    image = pictures.read_picture(path)
    image.thumbnail((side, side))
    return pictures.encode_picture(image, "JPEG")


@lru_cache(maxsize=256)
def _thumbnail(path: Path) -> bytes:
    return _reduced(path, THUMBNAIL_SIDE)


def _overlay(path: Path, picture: Path) -> bytes:
    mask = pictures.read_mask(path, picture=pictures.read_picture(picture, alpha=True))
    mask.thumbnail((VIEW_SIDE, VIEW_SIDE))
    return pictures.encode_picture(Image.merge("LA", (mask, mask)))
