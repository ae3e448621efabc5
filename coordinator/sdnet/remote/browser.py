"""Listening for workers' announcements."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence

from zeroconf import BadTypeInNameException, DNSOutgoing, DNSQuestion, ServiceStateChange, Zeroconf, const
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo

from sdnet_proto.addresses import confined_interface, own_addresses
from sdnet_proto.discovery import SERVICE_TYPE, Record, keep_multicast

_ANSWER_SECONDS = 0.5


class Browser:
    """`on_record` gets a service's name and its record, or None once it is withdrawn. It must return quickly."""

    def __init__(self, on_record: Callable[[str, Record | None], None]) -> None:
        self._on_record = on_record
        self._confined = confined_interface()
        self._stop = threading.Event()
        self._asked = threading.Event()
        self._asked_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        arguments = (self._interfaces, self._browse, self._stop)
        threading.Thread(target=keep_multicast, args=arguments, name="browser", daemon=True).start()

    def _interfaces(self) -> list[str]:
        return [self._confined] if self._confined and self._confined not in ("0.0.0.0", "::") else own_addresses()

    def _browse(self, zeroconf: Zeroconf, _: Sequence[str], carry_on: Callable[[float], bool]) -> None:
        async def start() -> AsyncServiceBrowser:
            return AsyncServiceBrowser(zeroconf, SERVICE_TYPE, handlers=[self._changed])

        assert zeroconf.loop
        browser = asyncio.run_coroutine_threadsafe(start(), zeroconf.loop).result(30)
        # The library waits before its first query, and asks for answers by unicast, which reach only one of the
        # programs that share port 5353 on this machine.
        query = DNSOutgoing(const._FLAGS_QR_QUERY)
        query.add_question(DNSQuestion(SERVICE_TYPE, const._TYPE_PTR, const._CLASS_IN))
        zeroconf.send(query)
        self._asked_at = self._asked_at or time.monotonic()
        self._asked.set()
        while carry_on(2):
            pass
        asyncio.run_coroutine_threadsafe(browser.async_cancel(), zeroconf.loop).result(30)

    def _changed(self, zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange) -> None:
        if state_change is ServiceStateChange.Removed:
            self._on_record(name, None)
            return
        task = asyncio.ensure_future(self._read(zeroconf, name))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read(self, zeroconf: Zeroconf, name: str) -> None:
        try:
            service = AsyncServiceInfo(SERVICE_TYPE, name)
        except BadTypeInNameException:
            return
        if await service.async_request(zeroconf, 5000) and (record := Record.from_service(service)):
            self._on_record(name, record)

    def wait_for_answers(self) -> None:
        if self._asked.wait(2):
            time.sleep(max(self._asked_at + _ANSWER_SECONDS - time.monotonic(), 0))

    def close(self) -> None:
        self._stop.set()
