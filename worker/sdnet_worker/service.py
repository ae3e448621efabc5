"""The methods of the gRPC service."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from sdnet_proto import wire
from sdnet_proto.channel import grpc
from sdnet_proto.errors import SdnetError
from sdnet_proto.key import BadKey, KeyRing, Membership
from sdnet_proto.wire import Message, messages, pack
from sdnet_worker.graph_registry import Coordinator
from sdnet_worker.pipe import usable_cores
from sdnet_worker.work_stream import WorkerResources, WorkStream

_HOUSEKEEPING = object()
log = logging.getLogger(__name__)


class WorkerService:
    """TLS, or the permissions of a Unix socket's folder, have refused every stranger before any of this runs."""

    def __init__(self, name: str, resources: WorkerResources, membership: Membership) -> None:
        self.name = name
        self.identity = ""
        self._membership = membership
        self.instance = secrets.token_hex(8)
        self._shared = resources
        self._started = time.monotonic()

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "Hello": self.hello,
            "Attend": self.attend,
            "Describe": self.describe,
            "Report": self.report,
            "Holds": self.holds,
            "Work": self.work,
            "Release": self.release,
            "ResetPeak": self.reset_peak,
            "ListCache": self.list_cache,
            "FreeCache": self.free_cache,
            "ShareKeys": self.share_keys,
        }

    def _caller_name(self, context: grpc.ServicerContext) -> str:
        headers = dict(context.invocation_metadata())
        protocol = str(headers.get(wire.PROTOCOL_HEADER, ""))
        name = str(headers.get(wire.COORDINATOR_HEADER, ""))
        if not (protocol.isascii() and protocol.isdigit() and len(protocol) < 9 and 0 < len(name) <= wire.MAX_NAME):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call does not name its protocol and coordinator")
        if problem := wire.version_problem(self.name, wire.PROTOCOL, int(protocol)):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        return name

    def _coordinator(self, context: grpc.ServicerContext) -> Coordinator:
        coordinator = self._shared.registry.coordinator(self._caller_name(context))
        if coordinator is None:
            context.abort(grpc.StatusCode.ABORTED, "it heard no heartbeat from this coordinator")
        assert coordinator
        return coordinator

    def hello(self, _: Message, context: grpc.ServicerContext) -> Message:
        return messages.Greeting(protocol=wire.PROTOCOL, release=wire.release())

    def attend(self, beats: Iterator[Message], context: grpc.ServicerContext) -> Iterator[Message]:
        try:
            coordinator = self._shared.registry.arrive(self._caller_name(context))
        except SdnetError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        log.debug("a coordinator connected from %s", context.peer())
        said_goodbye = False
        try:
            for beat in beats:
                if said_goodbye := beat.goodbye:
                    return
                yield beat
        finally:
            if self._shared.registry.leave(coordinator, said_goodbye):
                log.debug("a coordinator %s", "left" if said_goodbye else "vanished, so its memory is freed")
                self._shared.device_queue.forget_absent()

    def describe(self, _: Message, context: grpc.ServicerContext) -> Message:
        self._caller_name(context)
        tab = self._shared.tab
        return messages.Description(
            name=self.name,
            instance=self.instance,
            identity=self.identity,
            host=wire.TAB_HOST_PREFIX + tab.identity if tab else wire.host_identity(),
            device=pack(self._shared.device.info),
            duty=self._shared.settings.duty,
            cores=() if tab else usable_cores(),
            threads=self._shared.settings.threads,
        )

    def report(self, _: Message, context: grpc.ServicerContext) -> Message:
        self._coordinator(context)
        shared = self._shared
        queued = shared.device_queue.queued
        with shared.device_queue.take_if_free() as free:
            if free:
                shared.device.ask("memory")
        contents = shared.cache.contents()
        loaded = filter(None, map(shared.registry.known, list(shared.device.known)))
        return messages.Status(
            memory=pack(shared.device.memory),
            queued=queued,
            coordinators=shared.registry.coordinators,
            busy_seconds=shared.device.busy_seconds,
            uptime_seconds=time.monotonic() - self._started,
            paused=shared.thermostat.hot,
            cache_bytes=contents.nbytes,
            cache_limit_bytes=shared.cache.limit,
            models=shared.cache.labels_where(shared.tab.holds) if shared.tab else contents.labels,
            loaded=[defined.graph.key for defined in loaded],
            parts=shared.registry.parts(shared.device.known),
        )

    def holds(self, request: Message, context: grpc.ServicerContext) -> Message:
        self._coordinator(context)
        if any(len(digest) != 32 for digest in request.digests):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a weight's hash must be 32 bytes of SHA-256")
        held = self._shared.cache.contents().names
        digests = [digest for digest in request.digests if digest.hex() in held]
        if tab := self._shared.tab:  # the slow part of the way is from here to the tab
            digests = [digest for digest in digests if tab.holds(digest.hex())]
        return messages.Digests(digests=digests)

    def work(
        self, requests: Iterator[Message], context: grpc.ServicerContext, send: Callable[[Message | None], None]
    ) -> None:
        stream = WorkStream(self._shared, self._coordinator(context), requests, send, context.cancel)
        if not context.add_callback(stream.end):
            return
        try:
            stream.serve()
        except SdnetError as error:
            stream.fail(error)
        except grpc.RpcError:
            pass  # cancelled between two exchanges
        except Exception as error:
            log.exception("a call failed")
            stream.fail(SdnetError(f"internal error ({error!r})", remedy="the worker's log has more"))
        send(None)

    # gRPC then passes `send` in place of iterating over a generator, as it does for its own health service.
    work.experimental_non_blocking = True  # type: ignore[attr-defined]

    def release(self, request: Message, context: grpc.ServicerContext) -> Message:
        self._shared.registry.release(self._coordinator(context), request.handle)
        return messages.Empty()

    def reset_peak(self, _: Message, context: grpc.ServicerContext) -> Message:
        self._coordinator(context)
        self._shared.device.reset_peak()
        return messages.Empty()

    def list_cache(self, _: Message, context: grpc.ServicerContext) -> Message:
        self._coordinator(context)
        # The cache behind a tab is the inviting machine's own. A tab's storage is cleared on its page.
        sizes = {} if self._shared.tab else self._shared.cache.by_model()
        return messages.CachedModels(models=[{"model": model, "bytes": size} for model, size in sizes.items()])

    def free_cache(self, request: Message, context: grpc.ServicerContext) -> Message:
        self._coordinator(context)
        return messages.CachedModel(model=request.model, bytes=self._shared.cache.free(request.model))

    def share_keys(self, request: Message, context: grpc.ServicerContext) -> Message:
        """This answers any protocol, so that a member is told to upgrade and not that it has the wrong key."""
        try:
            ring = self._membership.learn(KeyRing.parse(request.keys, request.revoked)) or KeyRing()
        except BadKey as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return messages.Keys(keys=ring.texts, revoked=ring.revoked)

    def keep_house(self, stop: threading.Event) -> None:
        """Free the device memory of graphs that have expired or been released, and later their idle weights."""
        shared = self._shared
        trim = False
        while not stop.is_set():
            shared.registry.changed.wait(1)
            shared.registry.changed.clear()
            shared.calls.expire()
            shared.free_unused()
            trim |= shared.registry.expire()
            if trim or self._forgotten():
                with contextlib.suppress(SdnetError), shared.device_queue.take(_HOUSEKEEPING, stop.is_set):
                    for handle in self._forgotten():
                        shared.device.release(handle)
                    if trim:
                        trim = False
                        shared.device.ask("trim")

    def _forgotten(self) -> list[bytes]:
        return [handle for handle in list(self._shared.device.known) if not self._shared.registry.known(handle)]
