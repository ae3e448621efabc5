"""Puts the routes, the page and the guard together, and turns errors into answers."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

from anyio import CapacityLimiter
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

import sdnet
from sdnet.cluster import NoWorker
from sdnet.farm import Busy
from sdnet.server import a1111, extras, listings, openai, page
from sdnet.server.a1111 import TheStudio
from sdnet.server.answers import Unfinished
from sdnet.server.bodies import RETRY
from sdnet.server.gallery import NotFound
from sdnet.server.guard import AsciiJson, Guard, error_response
from sdnet.server.studio import BUG, Studio
from sdnet_proto.errors import Cancelled, SdnetError

STATIC = Path(__file__).with_name("static")
DECODERS = 2


def create_app(studio: Studio, *, credential: str | None, max_request_bytes: int) -> FastAPI:
    app = FastAPIOffline(
        title="sdnet",
        version=sdnet.__version__,
        summary="A1111's API and OpenAI's images API, drawn by the devices of an sdnet cluster.",
        default_response_class=AsciiJson,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.studio, app.state.decoders, app.state.links = studio, CapacityLimiter(DECODERS), openai.Links()
    for module in (a1111, extras, listings, openai, page):
        app.include_router(module.router)
    app.add_api_route("/metrics", metrics, tags=["Monitoring"], response_class=Response)
    app.add_api_route("/", index, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(Guard, credential=credential, max_request_bytes=max_request_bytes)
    for kind in (SdnetError, Unfinished, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


def index() -> FileResponse:
    return FileResponse(STATIC / "index.html")


def metrics(studio: TheStudio) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(studio.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _answer_error(request: Request, error: BaseException) -> Response:
    refusal = partial(error_response, path=request.url.path)
    text = request.app.state.studio.redacted(str(error)) if isinstance(error, SdnetError) else ""
    match error:
        case Unfinished():
            plain = await _answer_error(request, error.error)
            return AsciiJson(json.loads(bytes(plain.body)) | {"images": error.images}, plain.status_code)
        case Busy() | Cancelled():
            return refusal(503, text, RETRY)
        case NoWorker():
            return refusal(503, text, name="no worker")
        case NotFound():
            return refusal(404, text)
        case SdnetError():
            return refusal(400, text)
        case HTTPException():
            return refusal(error.status_code, error.detail, dict(error.headers or {}))
        case RequestValidationError() | ValidationError():
            # FastAPI's own answer quotes the input, which may be megabytes of picture.
            return refusal(422, "; ".join(map(_describe, error.errors()[:5])))
    return refusal(500, BUG)


def _describe(problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"] if part != "body")
    if not place or problem["type"] == "json_invalid":
        return f"expected a JSON object, sent as application/json ({problem['msg']})"
    return f"{place}: {problem['msg']}"
