"""A worker's announcement over multicast DNS (mDNS, or zeroconf).

Anyone on the network can read or forge an announcement. It only tells a coordinator where to try its key.
"""

from __future__ import annotations

import asyncio
import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from zeroconf import IPVersion, ServiceInfo, Zeroconf

from sdnet_proto.wire import MAX_NAME, PROTOCOL, printable

SERVICE_TYPE = "_sdnet._tcp.local."
MAX_HOSTS = 16
# A phone may never hear a query, since Termux holds no multicast lock. It can still send, so it repeats itself.
REPEAT_SECONDS = 2.0
_TAG_PREFIX = "tag-"
log = logging.getLogger(__name__)
# zeroconf warns, with a traceback, of every interface that carries no multicast.
logging.getLogger("zeroconf").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Announcement:
    name: str
    instance: str
    cluster: str  # the public tag of its main key
    hosts: tuple[str, ...]
    port: int
    protocol: int = PROTOCOL
    other_tags: tuple[str, ...] = ()  # of the other keys that it holds

    def to_service(self) -> ServiceInfo:
        # Two devices may share a name, so the label is a hash. Any change makes a new service that no cache has seen.
        label = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return ServiceInfo(
            SERVICE_TYPE,
            f"{label}.{SERVICE_TYPE}",
            port=self.port,
            properties={
                "protocol": str(self.protocol),
                "name": self.name.encode()[:240],
                "instance": self.instance,
                "cluster": self.cluster,
                **{_TAG_PREFIX + tag: "" for tag in self.other_tags},  # an entry holds only 255 bytes
            },
            server=f"sdnet-{label}.local.",
            parsed_addresses=list(self.hosts[:MAX_HOSTS]),
            other_ttl=120,  # a worker that was killed says no goodbye
        )

    @classmethod
    def from_service(cls, service: ServiceInfo) -> Announcement | None:
        def text(field: bytes) -> str:
            return printable((service.properties.get(field) or b"").decode(errors="replace"), MAX_NAME)

        protocol = text(b"protocol")
        hosts = tuple(service.parsed_addresses()[:MAX_HOSTS])
        if not (protocol.isascii() and protocol.isdigit() and hosts and service.port and text(b"instance")):
            return None
        fields = (field.decode(errors="replace") for field in service.properties)
        tags = tuple(field.removeprefix(_TAG_PREFIX) for field in fields if field.startswith(_TAG_PREFIX))
        return cls(text(b"name"), text(b"instance"), text(b"cluster"), hosts, service.port, int(protocol), tags)


def ip_version(interfaces: Sequence[str]) -> IPVersion:
    return IPVersion.V6Only if all(":" in address for address in interfaces) else IPVersion.V4Only


def keep_multicast(
    interfaces: Callable[[], Sequence[str]],
    use: Callable[[Zeroconf, Sequence[str], Callable[[float], bool]], None],
    stop: threading.Event,
) -> None:
    """Call `use` with a responder on the current interfaces, and again whenever they change, until `stop` is set.

    `use` gets a function that sleeps for some seconds and tells whether it should go on.
    """
    warned = False
    while not stop.is_set():
        current = list(interfaces())

        def carry_on(seconds: float, current: list[str] = current) -> bool:
            return not stop.wait(seconds) and list(interfaces()) == current

        try:
            with Zeroconf(interfaces=current, ip_version=ip_version(current)) as zeroconf:
                use(zeroconf, current, carry_on)
        except Exception as error:  # whatever the network does, addresses that were given or saved still work
            level = logging.DEBUG if warned else logging.WARNING
            log.log(level, "discovery does not work on %s (%r); use --worker HOST:PORT", ", ".join(current), error)
            warned = True
            stop.wait(5)


def announce(announcement: Announcement, interfaces: Callable[[], Sequence[str]], stop: threading.Event) -> None:
    """Announce a worker until `stop` is set. The announcement follows the machine's addresses as they change."""

    def repeat(zeroconf: Zeroconf, hosts: Sequence[str], carry_on: Callable[[float], bool]) -> None:
        service = replace(announcement, hosts=tuple(hosts)).to_service()
        assert zeroconf.loop

        async def register() -> None:
            # The service's name is random, so there is no need to spend a second asking whether it is taken.
            await zeroconf.async_register_service(service, cooperating_responders=True)

        asyncio.run_coroutine_threadsafe(register(), zeroconf.loop).result(30)
        while carry_on(REPEAT_SECONDS):
            zeroconf.send(zeroconf.generate_service_broadcast(service, None))

    keep_multicast(interfaces, repeat, stop)
