"""Runs the server until it is told to stop."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI

from sdnet.server import bodies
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
        self._studio, self._on_ready = studio, on_ready
        self._idle_since: dict[tuple[Any, ...], float] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        """uvicorn waits for ever on a client that sends no headers or reads no answer, and its connections run out."""
        now = time.monotonic()
        idle = [
            (connection, connection.cycle, connection.transport.get_write_buffer_size())
            for connection in self._connections()
            if connection.cycle is None or connection.cycle.response_complete
        ]
        self._idle_since = {state: self._idle_since.get(state, now) for state in idle}
        for (connection, *_), since in self._idle_since.items():
            if now - since > bodies.SILENT_SECONDS:
                connection.transport.abort()
        return await super().on_tick(counter)

    def _connections(self) -> list[Any]:
        return list(self.server_state.connections)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Cancel the jobs first: their clients then get an answer, where uvicorn alone would wait and cut them off.
        await asyncio.to_thread(self._studio.stop)
        for connection in self._connections():
            if connection.cycle and connection.cycle.more_body and not connection.cycle.response_started:
                connection.transport.abort()  # a request that is half sent could not be drawn any more
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again at the end, which would skip stopping the local workers.
        self.force_exit, self.should_exit = self.should_exit, True
        self._studio.stopping = True  # at once, since the signal may have reached the local workers too
