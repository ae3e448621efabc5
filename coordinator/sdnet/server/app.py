"""Builds the web application from the routes and the guard, turns errors into answers, and runs it with uvicorn."""

from __future__ import annotations

import asyncio
import json
import socket
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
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
from sdnet.jobs import Busy
from sdnet.options import flag_of
from sdnet.server import a1111, extras, listings, openai, page
from sdnet.server.gallery import NotFound
from sdnet.server.guard import PAGE, RETRY, SILENT_SECONDS, AsciiJson, Guard, error_response, refusal_response
from sdnet.server.messages import BUG
from sdnet.server.routing import PartlyDrawn, TheService
from sdnet.server.service import JobService
from sdnet_proto.errors import Cancelled, SdnetError

STATIC = Path(__file__).with_name("static")
DECODERS = 2
MAX_CONNECTIONS = 512
GRACE_SECONDS = 5


def create_app(service: JobService, *, credential: str | None, max_request_bytes: int) -> FastAPI:
    app = FastAPIOffline(
        title="sdnet",
        version=sdnet.__version__,
        summary="A1111's API and OpenAI's images API, drawn by the devices of an sdnet cluster.",
        default_response_class=AsciiJson,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = service
    app.state.decoders = CapacityLimiter(DECODERS)
    app.state.links = openai.PictureLinks()
    for module in (a1111, extras, listings, openai, page):
        app.include_router(module.router)
    app.add_api_route("/metrics", metrics, tags=["Monitoring"], response_class=Response)
    app.add_api_route("/", index, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(Guard, credential=credential, max_request_bytes=max_request_bytes)
    for kind in (SdnetError, PartlyDrawn, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


def index() -> FileResponse:
    return FileResponse(STATIC / "index.html")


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
    return error_response(path, 400, text, flag=flag_of(error.problem.field))


def _describe(problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"] if part != "body")
    if not place or problem["type"] == "json_invalid":
        return f"expected a JSON object, sent as application/json ({problem['msg']})"
    return f"{place}: {problem['msg']}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if there is one
        return socket.create_server(address[:2], family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as problem:
        reason = str(getattr(problem, "strerror", problem)).partition(" (")[0]
        raise SdnetError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: FastAPI, service: JobService, on_ready: Callable[[], None], certificate: str | None, key: str | None
    ) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=GRACE_SECONDS,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        try:
            config.load()
        except OSError as problem:
            raise SdnetError(f"--tls-cert and --tls-key must be a certificate and its key in PEM: {problem}") from None
        super().__init__(config)
        self._service = service
        self._on_ready = on_ready
        self._idle_since: dict[tuple[Any, ...], float] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        """Close connections that send no headers or read no answer. uvicorn would wait until none were left."""
        now = time.monotonic()
        idle = [
            (connection, connection.cycle, connection.transport.get_write_buffer_size())
            for connection in self._connections()
            if connection.cycle is None or connection.cycle.response_complete
        ]
        self._idle_since = {state: self._idle_since.get(state, now) for state in idle}
        for (connection, *_), since in self._idle_since.items():
            if now - since > SILENT_SECONDS:
                connection.transport.abort()
        return await super().on_tick(counter)

    def _connections(self) -> list[Any]:
        return list(self.server_state.connections)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Cancel the jobs first: their clients then get an answer, where uvicorn alone would wait and cut them off.
        await asyncio.to_thread(self._service.stop)
        for connection in self._connections():
            if connection.cycle and connection.cycle.more_body and not connection.cycle.response_started:
                connection.transport.abort()  # a request that is half sent could not be drawn any more
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, which would skip stopping the local workers.
        self.force_exit = self.should_exit  # for a second signal
        self.should_exit = True
        self._service.stopping = True  # at once, since the signal may have reached the local workers too
