"""Listens for the announcements of workers over multicast DNS (mDNS, or zeroconf).

It lies outside `sdnet.remote`, so that a command can ask first, and load gRPC and numpy while the answers come.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from zeroconf import BadTypeInNameException, DNSQuestionType, NotRunningException, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from sdnet_proto.addresses import EVERYWHERE, confined_interface, own_addresses
from sdnet_proto.discovery import SERVICE_TYPE, Announcement, ip_version, keep_multicast

ANSWER_SECONDS = 0.5
_DIRECT_SECONDS = 3.0
_MAX_HELD = 512  # anyone on the network can forge announcements

_started_early: list[MdnsBrowser] = []


def start_early() -> None:
    """Ask now. The next roster that this process makes takes over the browser, with all that it has heard."""
    if not _started_early:
        _started_early.append(MdnsBrowser())


def open_browser() -> MdnsBrowser:
    try:
        return _started_early.pop()
    except IndexError:
        return MdnsBrowser()


class MdnsBrowser:
    """It holds what it hears until somebody subscribes."""

    def __init__(self) -> None:
        self._on_change: Callable[[str, Announcement | None], None] | None = None
        self._held: dict[str, Announcement] = {}
        self._lock = threading.Lock()
        self._confined = confined_interface()
        self._stop = threading.Event()
        self._asked = threading.Event()
        self._asked_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        arguments = (self._interfaces, self._keep_browsing, self._stop)
        threading.Thread(target=keep_multicast, args=arguments, name="browser", daemon=True).start()

    def subscribe(self, on_change: Callable[[str, Announcement | None], None]) -> dict[str, Announcement]:
        """Return the announcements so far, by service.

        `on_change` then gets a service's name and its announcement, or None once that is withdrawn. It must be quick.
        """
        with self._lock:
            self._on_change = on_change
            return self._held

    def _report(self, name: str, announcement: Announcement | None) -> None:
        with self._lock:
            if self._on_change is None:
                self._held.pop(name, None)
                if announcement and len(self._held) < _MAX_HELD:
                    self._held[name] = announcement
                return
        self._on_change(name, announcement)

    def _interfaces(self) -> list[str]:
        if self._confined and self._confined not in EVERYWHERE:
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
            self._report(name, None)
            return
        task = asyncio.ensure_future(self._read(zeroconf, name))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read(self, zeroconf: Zeroconf, name: str) -> None:
        with contextlib.suppress(BadTypeInNameException, NotRunningException):
            service = AsyncServiceInfo(SERVICE_TYPE, name)
            if await service.async_request(zeroconf, 5000) and (announcement := Announcement.from_service(service)):
                self._report(name, announcement)

    def wait_for_answers(self) -> None:
        if self._asked.wait(2):
            time.sleep(max(self._asked_at + ANSWER_SECONDS - time.monotonic(), 0))

    def close(self) -> None:
        self._stop.set()
