"""Announcing a worker on the local network."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from zeroconf import Zeroconf

from sdnet_proto.discovery import Record, keep_multicast

# A phone may never hear a query, since Termux holds no multicast lock. It can still speak.
REPEAT_SECONDS = 2.0


def announce(record: Record, interfaces: Callable[[], Sequence[str]], stop: threading.Event) -> None:
    """Until `stop` is set. The record follows the machine's addresses as they change."""

    def repeat(zeroconf: Zeroconf, hosts: Sequence[str], carry_on: Callable[[float], bool]) -> None:
        service = replace(record, hosts=tuple(hosts)).to_service()
        assert zeroconf.loop

        async def register() -> None:
            # The service's name is random, so there is no need to spend a second asking whether it is taken.
            await zeroconf.async_register_service(service, cooperating_responders=True)

        asyncio.run_coroutine_threadsafe(register(), zeroconf.loop).result(30)
        while carry_on(REPEAT_SECONDS):
            zeroconf.send(zeroconf.generate_service_broadcast(service, None))

    keep_multicast(interfaces, repeat, stop)
