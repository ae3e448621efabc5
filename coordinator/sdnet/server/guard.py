"""Decides which requests reach the routes: who may ask, from which page, and how much they may send."""

from __future__ import annotations

import asyncio
import base64
import hmac
import json
import time
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdnet.server.https import (
    OVER_TLS,
    is_browser,
    is_in_the_clear,
    is_proxied,
    redirect_to_https,
    requested_host,
)
from sdnet.server.messages import page_sentence
from sdnet_proto.addresses import is_loopback
from sdnet_proto.errors import Problem
from sdnet_proto.sizes import KIB, format_size

RETRY = {"Retry-After": "2"}
SILENT_SECONDS = 15.0
_LEAST_BYTES = 8 * KIB  # must come in each such time, or a trickle could hold its memory for ever
# Bodies stay in memory while their jobs wait, so their sum is bounded too: at this many of the largest allowed.
_BODIES_HELD = 16
# Each JSON value becomes an object of a hundred bytes or more. Commas and brackets count them without parsing; base64
# has none, and this allows for prompts made of nothing else.
_MOST_VALUES = 120_000
_CLOSE = {"Connection": "close"}
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="sdnet", charset="UTF-8"'}
OPENAI = "/v1/"
LINKS = "/v1/images/files/"
PAGE = "/page/"
_PAGES = ("/", "/docs")
_APIS = (OPENAI, "/sdapi/", "/controlnet/", "/adetailer/", "/rembg", "/metrics", "/openapi.json")
_POLICY = "default-src 'self'{}; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"
_RESPONSE_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_ERROR_NAMES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not found",
    408: "timed out",
    413: "too large",
    500: "failed",
    503: "busy",
}


class Refusal(HTTPException):
    """An HTTP error whose message names an option, so that the page can word it in its own way."""

    def __init__(self, status: int, problem: Problem) -> None:
        super().__init__(status, str(problem))
        self.problem = problem


class BodyBudget:
    """Counts the bytes of all the request bodies that are in memory."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # for one body
        self.held = 0

    def check_size(self, size: int) -> None:
        if size > self.limit:
            problem = Problem.of(
                f"a request may have {format_size(self.limit)}",
                remedy="send a smaller picture",
                usage="send a smaller picture, or raise --max-request",
            )
            raise Refusal(413, problem)


class BoundedBody:
    """Takes in one request body, within bounds on its size, its number of values and its silence.

    `receive` stands in for ASGI's. Call `release` when the request has been answered.
    """

    def __init__(self, budget: BodyBudget, receive: Receive, is_json: bool = True) -> None:
        self._budget = budget
        self._receive = receive
        self._is_json = is_json
        self._size = 0
        self._values = 0
        self._whole = False
        self._renew_deadline()

    def _renew_deadline(self) -> None:
        self._due_size = self._size + _LEAST_BYTES
        self._deadline = time.monotonic() + SILENT_SECONDS

    async def receive(self) -> Message:
        if self._whole:  # the route is waiting to hear whether its client leaves
            return await self._receive()
        try:
            message = await asyncio.wait_for(self._receive(), self._deadline - time.monotonic())
        except TimeoutError:
            raise HTTPException(408, f"the request stalled for {SILENT_SECONDS:.0f} s; send it again", _CLOSE) from None
        self._whole = not message.get("more_body")
        self._count(message.get("body", b""))
        return message

    def _count(self, data: bytes) -> None:
        budget = self._budget
        self._size += len(data)
        budget.held += len(data)
        if self._size >= self._due_size:
            self._renew_deadline()
        budget.check_size(self._size)
        if data and budget.held > budget.limit * _BODIES_HELD:
            raise HTTPException(503, "busy: too many large requests are waiting; try again shortly", RETRY)
        if self._is_json:
            self._values += sum(map(data.count, b",[{"))
        if self._values > _MOST_VALUES:
            raise HTTPException(
                422,
                f"the request holds over {_MOST_VALUES:,} values; in init_images and elsewhere, "
                "a picture must be a PNG, JPEG or WebP file in base64, not a list of pixels",
            )

    def release(self) -> None:
        self._budget.held -= self._size


class AsciiJson(JSONResponse):
    """Requests and file names can hold half of a surrogate pair, which JSON can escape but UTF-8 cannot encode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def error_response(
    path: str,
    status: int,
    detail: str,
    headers: dict[str, str] | None = None,
    *,
    name: str = "",
    flag: str = "",
    entry: str = "",
) -> JSONResponse:
    """Return an error in the form that the API at `path` has.

    Only the page is told the `flag` that is at fault, and the catalogue's `entry` that the server lacks.
    """
    name = name or _ERROR_NAMES.get(status, "bad request")
    if path.startswith(OPENAI):
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": detail, "type": kind, "param": None, "code": name.replace(" ", "_")}
        return AsciiJson({"error": error}, 400 if status == 422 else status, headers)
    content = {"error": name, "detail": detail}
    if path.startswith(PAGE):
        content |= {key: value for key, value in (("field", flag), ("entry", entry)) if value}
    return AsciiJson(content, status, headers)


def refusal_response(refusal: HTTPException, path: str) -> JSONResponse:
    problem = refusal.problem if isinstance(refusal, Refusal) else Problem.of(refusal.detail)
    detail = page_sentence(problem) if path.startswith(PAGE) else str(problem)
    return error_response(path, refusal.status_code, detail, dict(refusal.headers or {}))


class Guard:
    """ASGI middleware. `credential` is USER:PASSWORD; without one, only this machine's own names are served.

    Programs may use plain HTTP, unless `https_only` is set. Browsers beyond loopback never may.
    """

    def __init__(self, app: ASGIApp, credential: str | None, max_request_bytes: int, https_only: bool) -> None:
        self._app = app
        self._credential = credential
        self._https_only = https_only
        self._budget = BodyBudget(max_request_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_form = scope["path"] == f"{OPENAI}images/edits" and is_multipart(headers)
        body = BoundedBody(self._budget, receive, is_json=not is_form)
        answering = False

        async def hardened_send(message: Message) -> None:
            nonlocal answering
            if message["type"] == "http.response.start":
                answering = True
                policy = _POLICY.format(" 'unsafe-inline'" if scope["path"] == "/docs" else "")  # Swagger UI needs it
                for name, value in {**_RESPONSE_HEADERS, "Content-Security-Policy": policy}.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        if self._credential and _must_move_to_https(scope["path"], headers, scope["state"][OVER_TLS]):
            return await redirect_to_https(scope, headers)(scope, receive, hardened_send)
        try:
            self._check(scope, headers)
        except HTTPException as refusal:
            response = refusal_response(refusal, scope["path"])
            return await response(scope, receive, hardened_send)
        try:
            await self._app(scope, body.receive, hardened_send)
        except asyncio.CancelledError:  # by a server that is stopping, which would log it as a bug
            if not answering:
                response = refusal_response(HTTPException(503, "the server is stopping", RETRY), scope["path"])
                await response(scope, receive, hardened_send)
        finally:
            body.release()

    def _check(self, scope: Scope, headers: Headers) -> None:
        over_tls = scope["state"][OVER_TLS]
        if self._https_only and not over_tls:
            raise HTTPException(403, "with --tls-cert this server answers only over HTTPS; use an https:// address")
        if _from_another_origin(scope, headers):
            raise HTTPException(403, "a web page from another origin may not use this server")
        if self._credential is None:
            # Another name means a site that points its own name at this machine, or a proxy that lets others in.
            if not is_loopback(requested_host(headers)) or is_proxied(headers):
                raise HTTPException(403, "without --api-auth this server answers only as localhost, and to no proxy")
        elif scope["path"].startswith(LINKS) and scope["method"] == "GET":
            pass  # clients fetch a link without their key, and its name is the secret
        elif not _authorised(headers.get("authorization", ""), self._credential):
            would_prompt_in_the_clear = is_browser(headers) and is_in_the_clear(headers, over_tls)
            challenge = None if would_prompt_in_the_clear else _CHALLENGE
            raise HTTPException(401, "give the user and password of this server's --api-auth", challenge)
        self._budget.check_size(int(headers.get("content-length") or 0))


def is_multipart(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


def _must_move_to_https(path: str, headers: Headers, over_tls: bool) -> bool:
    """Programs cannot click through a certificate warning, so their calls are answered over HTTP too."""
    if not is_in_the_clear(headers, over_tls) or path.startswith(LINKS):
        return False
    has_credential = "authorization" in headers
    if is_browser(headers):
        # A program that is built on a browser's engine calls an API with the credential, and is never prompted.
        return not (has_credential and path.startswith(_APIS))
    return path == "/" and not has_credential


def _from_another_origin(scope: Scope, headers: Headers) -> bool:
    """Browsers say where a request comes from, and pages cannot change what they say. Other clients say nothing."""
    if (site := headers.get("sec-fetch-site")) is not None:
        follows_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not (follows_link and scope["path"] in _PAGES)
    origin = headers.get("origin")
    return origin is not None and origin.lower().partition("://")[2] != headers.get("host", "").lower()


def _authorised(header: str, credential: str) -> bool:
    scheme, _, given = header.partition(" ")
    if scheme.lower() == "bearer":
        keys = credential.partition(":")[2], credential
        return any(hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in keys)
    with suppress(ValueError):
        return scheme.lower() == "basic" and hmac.compare_digest(base64.b64decode(given), credential.encode())
    return False
