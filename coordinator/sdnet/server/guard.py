"""Decides which requests reach the routes: who may ask, from which page, and how much."""

from __future__ import annotations

import asyncio
import base64
import hmac
import ipaddress
import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdnet.server.bodies import RETRY, Bodies, Body

OPENAI, LINKS = "/v1/", "/v1/images/files/"
_PAGES = ("/", "/docs")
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


class AsciiJson(JSONResponse):
    """Requests and file names can hold half of a surrogate pair, which JSON can escape but UTF-8 cannot encode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def error_response(
    status: int, detail: str, headers: dict[str, str] | None = None, name: str = "", *, path: str = ""
) -> JSONResponse:
    """In the form that the API at `path` has."""
    name = name or _ERROR_NAMES.get(status, "bad request")
    if path.startswith(OPENAI):
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": detail, "type": kind, "param": None, "code": name.replace(" ", "_")}
        return AsciiJson({"error": error}, 400 if status == 422 else status, headers)
    return AsciiJson({"error": name, "detail": detail}, status, headers)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Guard:
    """ASGI middleware. `credential` is USER:PASSWORD; without one, only this machine's own names are served."""

    def __init__(self, app: ASGIApp, credential: str | None, max_request_bytes: int) -> None:
        self._app, self._credential, self._bodies = app, credential, Bodies(max_request_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body, answering = Body(self._bodies, receive, is_json=scope["path"] != f"{OPENAI}images/edits"), False

        async def hardened_send(message: Message) -> None:
            nonlocal answering
            if message["type"] == "http.response.start":
                answering = True
                policy = _POLICY.format(" 'unsafe-inline'" if scope["path"] == "/docs" else "")  # Swagger UI needs it
                for name, value in {**_RESPONSE_HEADERS, "Content-Security-Policy": policy}.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        try:
            self._check(scope, Headers(scope=scope))
        except HTTPException as refusal:
            response = error_response(
                refusal.status_code, refusal.detail, dict(refusal.headers or {}), path=scope["path"]
            )
            return await response(scope, receive, hardened_send)
        try:
            await self._app(scope, body.receive, hardened_send)
        except asyncio.CancelledError:  # by a server that is stopping, which would log it as a bug
            if not answering:
                await error_response(503, "the server is stopping", RETRY, path=scope["path"])(
                    scope, receive, hardened_send
                )
        finally:
            body.release()

    def _check(self, scope: Scope, headers: Headers) -> None:
        if _from_another_origin(scope, headers):
            raise HTTPException(403, "a web page from another origin may not use this server")
        if self._credential is None:
            # Another name means a site that points its own name at this machine, or a proxy that lets others in.
            if not is_loopback(_host_name(headers)) or "x-forwarded-for" in headers or "forwarded" in headers:
                raise HTTPException(403, "without --api-auth this server answers only as localhost, and to no proxy")
        elif scope["path"].startswith(LINKS) and scope["method"] == "GET":
            pass  # clients fetch a link without their key, and its name is the secret
        elif not _authorised(headers.get("authorization", ""), self._credential):
            challenge = {"WWW-Authenticate": 'Basic realm="sdnet", charset="UTF-8"'}
            raise HTTPException(401, "give the user and password of this server's --api-auth", challenge)
        self._bodies.check_size(int(headers.get("content-length") or 0))


def _host_name(headers: Headers) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    return ""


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
