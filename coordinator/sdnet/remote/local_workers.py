"""Finds or starts workers for this machine's devices, without loading a driver or torch into the coordinator."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property

from sdnet.remote.client import WorkerClient
from sdnet.remote.connected import ConnectedWorkers
from sdnet.remote.errors import WorkerUnreachable
from sdnet.remote.local_process import LocalProcess
from sdnet_proto.device_kinds import DEVICE_KINDS, parse_device
from sdnet_proto.errors import Cancelled
from sdnet_proto.gpus import AUTO, PROCESSOR, Gpu
from sdnet_proto.home import home, make_private_folder
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import locked
from sdnet_worker.device_choice import local_gpus
from sdnet_worker.device_lists import is_slow_to_list
from sdnet_worker.local_setup import setup_hash
from sdnet_worker.warm import (
    LocalWorkerRecord,
    end_idle_workers,
    local_name,
    remove_orphaned_logs,
    warm_folder,
    warm_workers,
)

log = logging.getLogger(__name__)


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds > 60 and not seconds % 60 else f"{seconds:.0f} s"


class LocalWorkers:
    """Uses at most one worker for each of this machine's devices. `settings` and `keep_warm` are as in `Roster`."""

    def __init__(
        self, connected: ConnectedWorkers, settings: Mapping[str, object], keep_warm: float | None = None
    ) -> None:
        self._connected = connected
        self._settings = settings
        self._keep_warm = keep_warm
        self._locks: dict[str, threading.Lock] = {}
        self._by_spec: dict[str, WorkerClient] = {}  # by the text that asked for it, such as "auto" or "cuda:1"
        self._starting: set[LocalProcess] = set()
        self._has_said_warm = False

    @cached_property
    def _setup(self) -> str:
        return "" if self._keep_warm is None else setup_hash(self._settings)

    def worker_for(self, device: str | DeviceInfo | Gpu) -> WorkerClient:
        """A `Gpu` is used through the first of its drivers that works, unless one of them has a worker already."""
        if isinstance(device, list):
            spec = " or ".join(sorted(driver.spec for driver in device))
        else:
            spec = device.strip().lower() if isinstance(device, str) else device.spec
        with self._locks.setdefault(spec, threading.Lock()):
            client = self._by_spec.get(spec)
            if client is None or not client.alive:
                client = self._find_or_start(spec, device if isinstance(device, list) else None)
                self._by_spec[spec] = client
            return client

    def _find_or_start(self, spec: str, gpu: Gpu | None) -> WorkerClient:
        if self._connected.closed:  # the process may be exiting, and could then start no thread to list devices
            raise Cancelled
        named = parse_device(spec)
        if named and (client := self._running(*named)):
            return client
        if client := self._use_warm(lambda record: record.spec == spec):  # this needs no list of devices
            return client
        is_first = len(self._locks) == 1  # so no device has a worker under another name
        if spec == AUTO and is_first and not warm_workers() and is_slow_to_list():
            return self._use_warm_or_start(spec, [])  # the worker lists the devices while it opens the likely one
        gpus = [gpu] if gpu else [] if named else local_gpus(spec)
        for driver in gpus[0] if gpus else []:
            if client := self._running(driver.kind, driver.index):
                return client
        return self._use_warm_or_start(spec, gpus)

    def _running(self, kind: str, index: int | None) -> WorkerClient | None:
        if index is None and DEVICE_KINDS[kind].has_gpus:  # it means the best GPU, which need not be the first
            return None
        return self._connected.find_local(kind, index or 0)

    def _join(self, suits: Callable[[LocalWorkerRecord], bool]) -> LocalProcess | None:
        if self._keep_warm is None:
            return None
        for record in warm_workers():
            is_suitable = record.setup == self._setup and suits(record)
            if is_suitable and (process := LocalProcess.join(record, self._keep_warm)):
                return process
        return None

    def _use_warm(self, suits: Callable[[LocalWorkerRecord], bool]) -> WorkerClient | None:
        if process := self._join(suits):
            with suppress(WorkerUnreachable):
                return self._connect(process)
        return None

    def _use_warm_or_start(self, spec: str, gpus: list[Gpu]) -> WorkerClient:
        def suits(record: LocalWorkerRecord) -> bool:
            return record.spec == spec or _has_device_for(record, spec, gpus)

        if client := self._use_warm(suits):
            return client
        candidates = [driver for gpu in gpus for driver in gpu]
        # A worker with this setup may be about to be used for another module, so it stays until its memory is needed.
        end_idle_workers(candidates[0] if candidates else None, spare=lambda record: record.setup == self._setup)
        with ExitStack() as stack:
            # Of two commands that start at once, the second finds the first one's worker.
            may_stay = bool(self._keep_warm) and _lock_warm_folder(stack)
            process = self._join(suits) or self._start(spec, candidates, may_stay)
        return self._connect(process)

    def _start(self, spec: str, candidates: Sequence[DeviceInfo], may_stay: bool) -> LocalProcess:
        settings = {"device": spec, **self._settings}
        if may_stay and self._keep_warm:
            remove_orphaned_logs()
            return LocalProcess.start(settings, candidates, self._keep_warm, self._setup)
        return LocalProcess.start(settings, candidates)

    def _connect(self, process: LocalProcess) -> WorkerClient:
        self._starting.add(process)
        try:
            if self._connected.closed:
                raise Cancelled
            client = WorkerClient(process.wait_for_address(), process.key, process)
        except BaseException as error:
            if self._connected.closed:
                process.leave()
                raise Cancelled from None
            if isinstance(error, WorkerUnreachable):
                process.kill()
            else:
                process.leave()
            raise
        finally:
            self._starting.discard(process)
        client.given_name = local_name(client.device)
        if not process.is_new:
            log.debug("%s is warm from an earlier command", client.given_name)
        elif process.stays_warm and self._keep_warm and not self._has_said_warm:
            self._has_said_warm = True
            log.info(
                "The local worker stays warm for %s after each command (--keep-warm). `sdnet stop` ends it.",
                _duration(self._keep_warm),
            )
        return self._connected.admit(client)

    def stop_starting(self) -> None:
        """Leave the processes that have not yet become workers. They end, unless another command waits for them."""
        for process in list(self._starting):
            process.leave()


def _has_device_for(record: LocalWorkerRecord, spec: str, gpus: list[Gpu]) -> bool:
    """Whether a worker that was asked for in other words has the device that a new one would open."""
    device = record.device
    if device is None:
        return False
    if gpus:
        return any(driver.spec == device.spec for driver in gpus[0])
    kind, index = parse_device(PROCESSOR if spec == AUTO else spec) or ("", None)
    if kind != device.kind:
        return False
    if index is None and DEVICE_KINDS[kind].has_gpus and (of_kind := local_gpus(spec)):
        return any(driver.spec == device.spec for driver in of_kind[0])
    return device.index == (index or 0)


def _lock_warm_folder(stack: ExitStack) -> bool:
    """Returns whether a worker can stay warm, which needs a private folder for its record."""
    with suppress(OSError):
        home()
        if make_private_folder(warm_folder()) and os.access(warm_folder(), os.W_OK):
            stack.enter_context(locked(warm_folder() / "start.lock"))
            return True
    log.debug("the local worker does not stay warm, since %s cannot be a private folder", warm_folder())
    return False
