"""Runs the server until it is told to stop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from sdnet.server.studio import Studio
from sdnet_proto.errors import SdnetError

MAX_CONNECTIONS = 512
GRACE_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if there is one
        return socket.create_server(address[:2], family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as problem:
        reason = str(getattr(problem, "strerror", problem)).partition(" (")[0]
        raise SdnetError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None


class Server(uvicorn.Server):
    def __init__(
        self, app: FastAPI, studio: Studio, on_ready: Callable[[], None], certificate: str | None, key: str | None
    ) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            ws="none",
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
        self._studio, self._on_ready = studio, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Cancel the jobs first: their clients then get an answer, where uvicorn alone would wait and cut them off.
        await asyncio.to_thread(self._studio.scheduler.close)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again at the end, which would skip stopping the local workers.
        self.force_exit, self.should_exit = self.should_exit, True
