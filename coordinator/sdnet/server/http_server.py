"""Runs the application with uvicorn, on one port that answers both HTTP and HTTPS."""

from __future__ import annotations

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import Message, Receive, Scope, Send

from sdnet.server.guard import SILENT_SECONDS
from sdnet.server.https import OVER_TLS
from sdnet.server.service import JobService
from sdnet_proto.sizes import KIB
from sdnet_worker.tabs.listener import accept, begins_with_tls

MAX_CONNECTIONS = 512
GRACE_SECONDS = 5
# A request that is sent just as its connection is closed fails. Many scripts poll every 5 s, which is also
# uvicorn's default timeout.
KEEP_ALIVE_SECONDS = 75
_LINGER_SECONDS = 0.5  # for the end of an answer to leave a server that is stopping
_PIECE_BYTES = 256 * KIB
_PROTOCOL = "protocol"


class HttpServer(uvicorn.Server):
    """uvicorn gives a port one protocol, so this accepts the connections itself and hands each of them to uvicorn.

    Without `tls`, the port answers only HTTP.
    """

    def __init__(
        self,
        app: FastAPI,
        service: JobService,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        on_ready: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self._app = app
        self._service = service
        self._listener = listener
        self._tls = tls
        self._on_ready = on_ready
        self._idle_since: dict[tuple[Any, Any], float] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._accepting = asyncio.create_task(self._accept())
        self._on_ready()

    async def _accept(self) -> None:
        async with asyncio.TaskGroup() as handovers:
            while True:
                connection, _ = await accept(self._listener)
                handovers.create_task(self._hand_over(connection))
                await asyncio.sleep(0)  # A queue of callers must not hold up the requests.

    async def _hand_over(self, connection: socket.socket) -> None:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                tls = self._tls if await begins_with_tls(connection) else None
                protocol = partial(self._http_protocol, over_tls=tls is not None)
                await asyncio.get_running_loop().connect_accepted_socket(protocol, connection, ssl=tls)
        except OSError:  # The client was silent, or left. A browser leaves when it first sees the certificate.
            connection.close()
        except asyncio.CancelledError:
            connection.close()
            raise

    def _http_protocol(self, over_tls: bool) -> asyncio.Protocol:
        protocol_class: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        state: dict[str, Any] = {OVER_TLS: over_tls}  # each request gets a copy
        protocol = protocol_class(config=self.config, server_state=self.server_state, app_state=state)
        state[_PROTOCOL] = protocol
        return protocol

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send long bodies in pieces, and close a connection whose client takes none.

        Under TLS, asyncio does not say how much of a body is unsent, so a slow client would look like an idle one.
        """
        transport = scope["state"][_PROTOCOL].transport

        async def send_or_close(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(SILENT_SECONDS, transport.abort)
            try:
                await send(message)
            finally:
                timer.cancel()

        async def send_in_pieces(message: Message) -> None:
            body = message.get("body", b"")
            starts = range(0, len(body), _PIECE_BYTES)
            if len(starts) > 1:
                for start in starts:
                    await send_or_close({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
                message = {**message, "body": b""}
            await send_or_close(message)

        await self._app(scope, receive, send_in_pieces)

    async def on_tick(self, counter: int) -> bool:
        self._close_idle(unused=SILENT_SECONDS, answered=KEEP_ALIVE_SECONDS)
        return await super().on_tick(counter)

    def _close_idle(self, unused: float, answered: float) -> None:
        """Close connections that have had no request for so many seconds. uvicorn would wait until none were left."""
        now = time.monotonic()
        idle = [(each, each.cycle) for each in self._connections() if not each.cycle or each.cycle.response_complete]
        self._idle_since = {state: self._idle_since.get(state, now) for state in idle}
        for (connection, last_request), since in self._idle_since.items():
            if now - since > (answered if last_request else unused):
                connection.transport.abort()

    async def _keep_closing_idle(self) -> None:
        """Closing a TLS connection waits for the client's reply, which an idle client does not send."""
        while True:
            self._close_idle(unused=_LINGER_SECONDS, answered=_LINGER_SECONDS)
            await asyncio.sleep(_LINGER_SECONDS / 5)

    def _connections(self) -> list[Any]:
        return list(self.server_state.connections)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Cancel the jobs first: their clients then get an answer, where uvicorn alone would wait and cut them off.
        await asyncio.to_thread(self._service.stop)
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        for connection in self._connections():
            if connection.cycle and connection.cycle.more_body and not connection.cycle.response_started:
                connection.transport.abort()  # a request that is half sent could not be drawn any more
            elif connection.scheme == "https" and connection.transport.is_closing():
                connection.transport.abort()  # uvicorn would close it again, after which asyncio cannot abort it
        closer = asyncio.create_task(self._keep_closing_idle())
        await super().shutdown(sockets)
        closer.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, which would skip stopping the local workers.
        self.force_exit = self.should_exit  # for a second signal
        self.should_exit = True
        self._service.stopping = True  # at once, since the signal may have reached the local workers too
