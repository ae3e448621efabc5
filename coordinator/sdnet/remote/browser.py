"""Listening for workers' announcements."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from zeroconf import BadTypeInNameException, DNSQuestionType, NotRunningException, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from sdnet_proto.addresses import confined_interface, own_addresses
from sdnet_proto.discovery import SERVICE_TYPE, Record, ip_version, keep_multicast

_ANSWER_SECONDS = 0.5
_DIRECT_SECONDS = 3.0


class Browser:
    """`on_record` gets a service's name and its record, or None once it is withdrawn. It must return quickly."""

    def __init__(self, on_record: Callable[[str, Record | None], None]) -> None:
        self._on_record = on_record
        self._confined = confined_interface()
        self._stop = threading.Event()
        self._asked = threading.Event()
        self._asked_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        arguments = (self._interfaces, self._keep_browsing, self._stop)
        threading.Thread(target=keep_multicast, args=arguments, name="browser", daemon=True).start()

    def _interfaces(self) -> list[str]:
        if self._confined and self._confined not in ("0.0.0.0", "::"):
            return [self._confined]
        return sorted({*own_addresses(), "127.0.0.1"})

    def _keep_browsing(self, zeroconf: Zeroconf, interfaces: Sequence[str], carry_on: Callable[[float], bool]) -> None:
        assert zeroconf.loop
        done = asyncio.Event()
        browsing = asyncio.run_coroutine_threadsafe(self._browse(zeroconf, interfaces, done), zeroconf.loop)
        while not browsing.done() and carry_on(2):
            pass
        zeroconf.loop.call_soon_threadsafe(done.set)
        browsing.result(30)

    async def _browse(self, zeroconf: Zeroconf, interfaces: Sequence[str], done: asyncio.Event) -> None:
        handlers = [self._changed]
        async with AsyncServiceBrowser(zeroconf, SERVICE_TYPE, handlers=handlers, question_type=DNSQuestionType.QM):
            # A worker that has just announced itself holds a multicast answer back for a second, which is longer than
            # a picture should wait. A query from a port of our own is answered at once.
            direct = AsyncZeroconf(interfaces=list(interfaces), unicast=True, ip_version=ip_version(interfaces))
            async with direct, AsyncServiceBrowser(direct.zeroconf, SERVICE_TYPE, handlers=handlers):
                self._asked_at = self._asked_at or time.monotonic()
                self._asked.set()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(done.wait(), _DIRECT_SECONDS)
            await done.wait()
        for task in list(self._tasks):
            task.cancel()

    def _changed(self, zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange) -> None:
        if state_change is ServiceStateChange.Removed:
            self._on_record(name, None)
            return
        task = asyncio.ensure_future(self._read(zeroconf, name))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read(self, zeroconf: Zeroconf, name: str) -> None:
        with contextlib.suppress(BadTypeInNameException, NotRunningException):
            service = AsyncServiceInfo(SERVICE_TYPE, name)
            if await service.async_request(zeroconf, 5000) and (record := Record.from_service(service)):
                self._on_record(name, record)

    def wait_for_answers(self) -> None:
        if self._asked.wait(2):
            time.sleep(max(self._asked_at + _ANSWER_SECONDS - time.monotonic(), 0))

    def close(self) -> None:
        self._stop.set()
