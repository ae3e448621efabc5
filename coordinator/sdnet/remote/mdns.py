"""Discovers workers by their announcements over multicast DNS (mDNS, or zeroconf)."""

from __future__ import annotations

import time
from collections.abc import Callable

from sdnet.mdns_browser import ANSWER_SECONDS, open_browser
from sdnet.remote.errors import JOIN_REMEDY, JOIN_USAGE, ProtocolMismatch, WorkerUnreachable
from sdnet.remote.remote_workers import ANNOUNCED, GIVEN, MAX_TARGETS, SAVED, AddressSource, RemoteWorkers
from sdnet_proto import wire
from sdnet_proto.addresses import join_address
from sdnet_proto.discovery import Announcement
from sdnet_proto.errors import SdnetError
from sdnet_proto.key import KeyRing


class AnnouncedWorkers:
    """Has the announced workers of this cluster dialled, and notes why the others cannot be used.

    `on_refusal` is called after an announcement has been found unusable.
    """

    def __init__(self, remote: RemoteWorkers, on_refusal: Callable[[], None]) -> None:
        self._remote = remote
        self._on_refusal = on_refusal
        self._announcements: dict[str, Announcement] = {}  # by service
        self._refused: dict[str, tuple[tuple[str, ...], SdnetError]] = {}  # by service: its addresses, and the reason
        self._began = time.monotonic()
        self._browser = open_browser()
        with remote.changed:  # which keeps a later change from overtaking these
            for service, announcement in self._browser.subscribe(self._consider).items():
                self._consider(service, announcement)

    def errors(self) -> dict[tuple[str, ...], SdnetError]:
        """Why each unusable worker cannot be used, by all the addresses that it announces."""
        with self._remote.changed:
            return dict(self._refused.values())

    def reconsider(self) -> None:
        """Go through the announcements again, after a change of this machine's keys."""
        with self._remote.changed:
            for service, announcement in list(self._announcements.items()):
                self._consider(service, announcement)

    def wait_for_answers(self) -> None:
        """A browser that was started early shortens the wait, but not the time that a slow worker has to connect."""
        self._browser.wait_for_answers()
        left = self._began + ANSWER_SECONDS - time.monotonic()
        with self._remote.changed:
            self._remote.changed.wait_for(lambda: self._remote.has_tried(SAVED, ANNOUNCED, GIVEN), left)

    def close(self) -> None:
        self._browser.close()

    def _consider(self, service: str, announcement: Announcement | None) -> None:
        remote = self._remote
        source = AddressSource(ANNOUNCED, service)
        hosts = [join_address(host, announcement.port) for host in announcement.hosts] if announcement else []
        addresses = tuple(filter(remote.may_discover, hosts))
        with remote.changed:
            self._announcements.pop(service, None)
            self._refused.pop(service, None)
            if announcement is None or not addresses:
                remote.withdraw(source)
                return
            if len(self._announcements) < MAX_TARGETS:
                self._announcements[service] = announcement
            error = _reason_to_refuse(announcement, remote.ring)
            if error is None:
                remote.withdraw(source, keep=addresses)
                for address in addresses:
                    remote.add_target(address, source, announcement.instance, announcement.cluster)
                return
            remote.withdraw(source)
            if len(self._refused) < MAX_TARGETS:
                self._refused[service] = addresses, error
        self._on_refusal()


def _reason_to_refuse(announcement: Announcement, ring: KeyRing) -> SdnetError | None:
    name = announcement.name
    tags = {announcement.cluster, *announcement.other_tags}
    if tags.intersection(ring.tags):
        mismatch = wire.version_problem(name, announcement.protocol, wire.PROTOCOL)
        return ProtocolMismatch(mismatch) if mismatch else None
    if tags.intersection(ring.revoked):
        return WorkerUnreachable(
            f"the worker {name} has a key that was revoked",
            remedy="if you still trust it, give it this machine's key",
            usage="if you still trust it, run `sdnet key` here, and then `sdnet join KEY` on its machine",
        )
    return WorkerUnreachable(
        f"the worker {name} has another cluster's key",
        remedy=f"if it is yours, {JOIN_REMEDY}",
        usage=f"if it is yours, {JOIN_USAGE}",
    )
