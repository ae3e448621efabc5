"""Builds the web application from the routes and the guard, and turns errors into answers."""

from __future__ import annotations

import json
from functools import cache
from typing import Any

from anyio import CapacityLimiter
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from jinja2 import Environment, FileSystemLoader
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

import sdnet
from sdnet.cluster import NoWorker
from sdnet.jobs import Busy
from sdnet.lookup.catalogue import NotPulled
from sdnet.options import flag_of
from sdnet.server import (
    a1111,
    detection,
    extras,
    listings,
    openai,
    page,
    page_catalogue,
    page_gallery,
    page_invitations,
    page_maps,
)
from sdnet.server.gallery import NotFound
from sdnet.server.guard import PAGE, RETRY, AsciiJson, Guard, error_response, refusal_response
from sdnet.server.https import STATIC
from sdnet.server.messages import BUG
from sdnet.server.routing import PartlyDrawn, TheService
from sdnet.server.service import JobService
from sdnet_proto.errors import Cancelled, SdnetError

DECODERS = 2
DETECTORS = 1  # one takes every core
PROPOSERS = 1  # each makes many requests to the hub, which counts them


def create_app(
    service: JobService,
    tab_server: page_invitations.OnDemandTabServer,
    *,
    credential: str | None,
    max_request_bytes: int,
    https_only: bool,
) -> FastAPI:
    app = FastAPIOffline(
        title="sdnet",
        version=sdnet.__version__,
        summary="A1111's API and OpenAI's images API, drawn by the devices of an sdnet cluster.",
        default_response_class=AsciiJson,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = service
    app.state.tab_server = tab_server
    app.state.max_request_bytes = max_request_bytes
    app.state.decoders = CapacityLimiter(DECODERS)
    app.state.detectors = CapacityLimiter(DETECTORS)
    app.state.proposers = CapacityLimiter(PROPOSERS)
    app.state.links = openai.PictureLinks()
    app.state.archives = page_gallery.new_archives()
    of_the_page = (page, page_catalogue, page_gallery, page_invitations, page_maps)
    for module in (a1111, detection, extras, listings, openai, *of_the_page):
        app.include_router(module.router)
    app.add_api_route("/metrics", metrics, tags=["Monitoring"], response_class=Response)
    app.add_api_route("/", index, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(Guard, credential=credential, max_request_bytes=max_request_bytes, https_only=https_only)
    for kind in (SdnetError, PartlyDrawn, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


@cache
def _page() -> str:
    return Environment(loader=FileSystemLoader(STATIC), autoescape=True).get_template("index.html").render()


def index() -> HTMLResponse:
    return HTMLResponse(_page())


def metrics(service: TheService) -> Response:
    """The metrics, in Prometheus's text format."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _answer_error(request: Request, error: BaseException) -> Response:
    path = request.url.path
    match error:
        case PartlyDrawn():
            plain = await _answer_error(request, error.error)
            return AsciiJson(json.loads(bytes(plain.body)) | {"images": error.images}, plain.status_code)
        case SdnetError():
            return _answer_sdnet_error(error, path, request.app.state.service)
        case HTTPException():
            return refusal_response(error, path)
        case RequestValidationError() | ValidationError():
            # FastAPI's own answer quotes the input, which may be megabytes of picture.
            return error_response(path, 422, "; ".join(map(_describe, error.errors()[:5])))
    return refusal_response(HTTPException(500, BUG), path)


def _answer_sdnet_error(error: SdnetError, path: str, service: JobService) -> Response:
    is_for_page = path.startswith(PAGE)
    text = service.for_page(error.problem) if is_for_page else service.redacted(str(error))
    match error:
        case Busy() | Cancelled():
            return error_response(path, 503, text, RETRY)
        case NoWorker():
            return error_response(path, 503, text, name="no worker")
        case NotFound():
            return error_response(path, 404, text)
    entry = error.entry if isinstance(error, NotPulled) else ""
    return error_response(path, 400, text, flag=flag_of(error.problem.field), entry=entry)


def _describe(problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"] if part != "body")
    if not place or problem["type"] == "json_invalid":
        return f"expected a JSON object, sent as application/json ({problem['msg']})"
    return f"{place}: {problem['msg']}"
