"""The page's routes to the library: listing, showing, marking, deleting and saving pictures, and redoing rejects."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import date, datetime
from typing import Annotated, Any

from anyio import to_thread
from cachetools import TTLCache
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, BeforeValidator

from sdnet.library.archive import zipped
from sdnet.library.facts import header_metadata
from sdnet.library.folders import Kind, readable
from sdnet.library.library import Filters, Library, Outcome, PictureFile, VerdictOrNone
from sdnet.library.marks import Verdict
from sdnet.library.sources import may_have_source, source_of
from sdnet.library.thumbnails import THUMBNAIL_SIDE, VIEW_SIDE, reduced
from sdnet.pictures import PictureError
from sdnet.pictures.reading import opened
from sdnet.pictures.writing import file_bytes
from sdnet.server.a1111 import describe_parameters
from sdnet.server.gallery import NotFound
from sdnet.server.guard import AsciiJson
from sdnet.server.page_jobs import JobReader
from sdnet.server.page_settings import job_of_picture
from sdnet.server.routing import NEVER_CHANGES, TheService, lasting, with_pictures
from sdnet.server.service import JobService
from sdnet_proto.errors import Problem

router = APIRouter(prefix="/page/gallery", include_in_schema=False)

MAX_COUNT = 5000
_ARCHIVES_KEPT = 16
_ARCHIVE_SECONDS = 3600
_LOOKED_UP_TOGETHER = 500
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "WEBP": "image/webp"}
_BlankIsNone = BeforeValidator(lambda value: value or None)


async def _filters(
    q: str = "",
    model: str = "",
    since: Annotated[date | None, _BlankIsNone] = None,
    until: Annotated[date | None, _BlankIsNone] = None,
    starred: Annotated[bool | None, _BlankIsNone] = None,
    verdict: Annotated[VerdictOrNone | None, _BlankIsNone] = None,
    folder: str = "",
    deleted: Annotated[bool | None, _BlankIsNone] = None,
) -> Filters:
    return Filters(q, model, since, until, bool(starred), verdict, folder, bool(deleted))


def _file(key: str, service: TheService) -> PictureFile:
    if file := service.pictures.current(key):
        return file
    raise NotFound("the gallery has no such picture")


TheFilters = Annotated[Filters, Depends(_filters)]
TheFile = Annotated[PictureFile, Depends(_file)]


class Selection(BaseModel):
    keys: list[str]


class Marking(Selection):
    starred: bool | None = None
    verdict: VerdictOrNone | None = None


def _describe(file: PictureFile, library: Library) -> dict[str, Any]:
    """The seed is text, because it can be too large for a JavaScript number. The time is in seconds since 1970."""
    row = file.row
    folder = file.directory.placement.folder
    return {
        "key": row.key,
        "name": file.name,
        "folder": folder.id,
        "path": readable("/".join([*file.directory.path.parts[len(folder.path.parts) :], row.name])),
        "prompt": row.prompt,
        "model": row.model,
        "seed": row.seed,
        "width": row.width,
        "height": row.height,
        "time": row.time,
        "starred": row.content in library.follower.stars,
        "verdict": file.verdict,
        "in_farm": file.in_farm,
        "damaged": bool(row.damaged),
        "deleted": row.deleted,
    }


@router.get("")
def listing(
    service: TheService,
    filters: TheFilters,
    offset: Annotated[int, Query(ge=0)] = 0,
    count: Annotated[int, Query(ge=0, le=MAX_COUNT)] = 24,
    around: str = "",
) -> Response:
    """With `around`, the pictures begin at `start`, and that one is at `offset`, which is null if it is not listed."""
    library = service.pictures
    keys = library.keys(filters)
    answer: dict[str, Any] = {"total": len(keys)}
    if around:
        answer["offset"] = keys.index(around) if around in keys else None
        offset = max((answer["offset"] or 0) - count // 2, 0)
    files = library.files(keys[offset : offset + count], prefers_deleted=filters.deleted)
    return AsciiJson(answer | {"start": offset, "pictures": [_describe(file, library) for file in files]})


@router.get("/keys")
def all_keys(service: TheService, filters: TheFilters) -> Response:
    return AsciiJson({"keys": service.pictures.keys(filters)})


@router.get("/facets")
def facets(service: TheService) -> dict[str, Any]:
    found = service.pictures.facets()
    folders = [
        {"id": folder.id, "name": folder.name, "is_farm": folder.kind is Kind.FARM, "count": count}
        | {verdict.value: found.verdicts.get(folder, Counter())[verdict] for verdict in Verdict}
        for folder, count in found.folders.items()
    ]
    return {"models": found.models, "folders": folders, "deleted": found.deleted}


def _answer(outcome: Outcome, service: JobService) -> Response:
    problems = [service.for_page(Problem.of(text)) for text in outcome.problems]
    return AsciiJson(asdict(outcome) | {"problems": problems})


@router.post("/marks")
def mark(marking: Marking, service: TheService) -> Response:
    return _answer(service.pictures.mark(marking.keys, marking.starred, marking.verdict), service)


@router.post("/delete")
def delete(selection: Selection, service: TheService) -> Response:
    return _answer(service.pictures.delete(selection.keys), service)


@router.post("/restore")
def restore(selection: Selection, service: TheService) -> Response:
    return _answer(service.pictures.restore(selection.keys), service)


@router.post("/purge")
def purge(selection: Selection, service: TheService) -> Response:
    return _answer(service.pictures.purge(selection.keys), service)


def new_archives() -> TTLCache[str, list[str]]:
    """The selections that wait to be downloaded, by token. Only the event loop's thread uses it."""
    return TTLCache(_ARCHIVES_KEPT, _ARCHIVE_SECONDS)


@router.post("/archives")
async def prepare_archive(selection: Selection, connection: Request, service: TheService) -> dict[str, str]:
    """A browser streams a download to its disk only from a link, and a link cannot hold the keys."""
    keys = list(dict.fromkeys(selection.keys))
    found = await to_thread.run_sync(lambda: sum(1 for _ in _files(service.pictures, keys)))
    if not keys or found < len(keys):
        raise NotFound(f"the gallery has only {found:,} of these {len(keys):,} pictures", remedy="select them again")
    token = secrets.token_urlsafe(16)
    connection.app.state.archives[token] = keys
    return {"url": f"page/gallery/archives/{token}"}


@router.get("/archives/{token}")
async def archive(token: str, connection: Request, service: TheService) -> Response:
    if (keys := connection.app.state.archives.get(token)) is None:
        raise NotFound("this download has expired", remedy="save the pictures again")
    headers = {"Content-Disposition": f'attachment; filename="sdnet-{datetime.now():%Y%m%d-%H%M%S}.zip"'}
    return StreamingResponse(zipped(_files(service.pictures, keys), len(keys)), 200, headers, "application/zip")


def _files(library: Library, keys: Sequence[str]) -> Iterator[PictureFile]:
    for start in range(0, len(keys), _LOOKED_UP_TOGETHER):
        yield from library.files(keys[start : start + _LOOKED_UP_TOGETHER])


@router.post("/folders/{id}/redo")
def redo(id: str, service: TheService) -> dict[str, Any] | None:
    folder = service.pictures.folders().get(id)
    if folder is None or folder.kind is not Kind.FARM:
        raise NotFound("the gallery has no such farm")
    service.redoer.start(folder)
    return service.redoer.describe()


@router.delete("/folders/{id}/redo")
def stop_redo(id: str, service: TheService) -> dict[str, Any] | None:
    service.redoer.stop(id)
    return service.redoer.describe()


@router.get("/{key}")
def original(file: TheFile) -> Response:
    """The type goes by the content, since a file from anywhere must never be taken for a page."""
    media_type = "application/octet-stream"
    with suppress(PictureError), opened(file.path, "picture") as picture:
        media_type = _MEDIA_TYPES.get(picture.format or "", media_type)
    if not file.row.content:
        raise NotFound(f"the server may not read “{file.name}”")
    return FileResponse(
        file.path, 200, NEVER_CHANGES, media_type, filename=file.name, content_disposition_type="inline"
    )


@router.get("/{key}/thumbnail")
async def thumbnail(file: TheFile, connection: Request, service: TheService) -> Response:
    index = service.pictures.index

    def make() -> bytes:
        data = reduced(file.path, THUMBNAIL_SIDE, alpha=True)
        index.keep_thumbnail(file.row.key, data)
        return data

    kept = await to_thread.run_sync(index.thumbnail, file.row.key)
    return lasting(kept or await with_pictures(connection, make))


@router.get("/{key}/view")
async def view(file: TheFile, connection: Request) -> Response:
    if max(file.row.width, file.row.height) <= VIEW_SIDE and not file.row.damaged:
        whole = await to_thread.run_sync(original, file)
        if whole.media_type in _MEDIA_TYPES.values():
            return whole
    return lasting(await with_pictures(connection, reduced, file.path, VIEW_SIDE, True))


@router.get("/{key}/parameters")
async def parameters(file: TheFile, connection: Request, service: TheService) -> Any:
    about = await to_thread.run_sync(_about, file)
    source = None
    if about.pop("may_have_source"):
        source = await with_pictures(connection, source_of, service.pictures, file)
    return about | {
        "picture": _describe(file, service.pictures),
        "source": source and _describe(source.file, service.pictures) | {"relation": source.relation},
    }


def _about(file: PictureFile) -> dict[str, Any]:
    """A damaged picture is described too, so that it can be opened and deleted."""
    about = describe_parameters("") | {"width": file.row.width, "height": file.row.height}
    about |= {"has_settings": False, "transparent": False, "may_have_source": False}
    with suppress(PictureError):
        with opened(file.path, "picture") as picture:
            about["transparent"] = picture.has_transparency_data
        text, record = header_metadata(file.path)
        about |= describe_parameters(text or "")
        about["has_settings"] = record is not None or bool(file.row.seed)  # a grid and a photo have none
        about["may_have_source"] = may_have_source(record)
    return about


@router.post("/{key}/settings")
async def settings(file: TheFile, connection: Request, service: TheService) -> Any:
    """Send the job that draws a picture again. The input pictures in its record become uploads."""
    reader = JobReader(service.settings, service.uploads)
    job, notes = await with_pictures(connection, job_of_picture, file.path, reader, service.uploads)
    return {"job": job, "notes": [service.for_page(note) for note in notes]}


@router.post("/{key}/upload")
async def copy_to_uploads(file: TheFile, connection: Request, service: TheService) -> Any:
    """The form gets a copy, so that deleting the picture takes nothing out of it."""
    return await with_pictures(connection, lambda: service.uploads.add(file_bytes(file.path), file.name))
