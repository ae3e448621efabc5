"""The page's "Get a model": the catalogue, what an entry would download, and the download itself."""

from __future__ import annotations

from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from sdnet import catalogue
from sdnet.catalogue import CatalogueEntry, Proposal
from sdnet.context import Cancellation
from sdnet.lookup.catalogue import entry_named
from sdnet.options.values import shown
from sdnet.server.gallery import NotFound
from sdnet.server.routing import TheService, on_disconnect
from sdnet.server.service import JobService
from sdnet_proto.errors import SdnetError

router = APIRouter(prefix="/page", include_in_schema=False)


class WantedQuant(BaseModel):
    quant: str = Field("", max_length=100)  # empty for the one that suits the devices


@router.get("/catalogue")
def entries(service: TheService) -> list[dict[str, Any]]:
    library = service.settings.for_request().library
    keys = ("name", "title", "about", "kind", "size", "licence", "page")
    return [
        {key: getattr(entry, key) for key in keys} | {"present": catalogue.is_here(entry, library)}
        for entry in catalogue.entries()
    ]


@router.post("/catalogue/{name}")
async def propose(name: str, wanted: WantedQuant, connection: Request, service: TheService) -> dict[str, Any]:
    """It reads headers from the hub and asks the devices, which takes a while, so it stops if the page leaves."""
    entry = entry_named(name)
    if entry is None:  # `catalogue.propose` would take it for an address or a path
        raise NotFound(f"the catalogue has no {shown(name)}")
    cancellation = Cancellation()
    async with on_disconnect(connection, cancellation.cancel):
        limiter = connection.app.state.proposers
        return await to_thread.run_sync(_proposed, entry, wanted.quant, cancellation, service, limiter=limiter)


def _proposed(entry: CatalogueEntry, quant: str, cancellation: Cancellation, service: JobService) -> dict[str, Any]:
    id, proposal = service.downloads.propose(entry, quant, cancellation)
    files = [
        {"role": file.role, "name": file.name, "size": file.size, "licence": file.licence, "present": file.is_here}
        for file in proposal.files
    ]
    return {
        "id": id,
        "quant": proposal.quant,
        "quants": proposal.quants,
        "reasons": list(map(service.redacted, proposal.reasons)),
        "fits": proposal.fits,
        "files": files,
        "bytes": proposal.bytes,
        "problem": _lack_of_room(proposal, service),
    }


def _lack_of_room(proposal: Proposal, service: JobService) -> str:
    """It comes with the proposal and not in its place, so that a smaller type can still be chosen."""
    try:
        catalogue.check_disk(proposal)
    except SdnetError as error:
        return service.for_page(error.problem)
    return ""


@router.put("/downloads/{id}")
def start(id: str, service: TheService) -> None:
    service.downloads.start(id)


@router.post("/downloads/{id}/cancel")
def cancel(id: str, service: TheService) -> None:
    service.downloads.cancel(id)


@router.delete("/downloads/{id}")
def dismiss(id: str, service: TheService) -> None:
    service.downloads.dismiss(id)


def describe_download(service: JobService) -> dict[str, Any] | None:
    download = service.downloads.latest
    if download is None:
        return None
    return {key: getattr(download.proposal, key) for key in ("name", "title", "kind", "licence", "page")} | {
        "id": download.id,
        "state": download.state,
        "done": download.done,
        "total": download.total,
        "seconds_left": download.seconds_left,
        "activity": service.redacted(download.text),
        "error": service.for_page(download.problem) if download.problem else "",
    }
