"""Opens a GPU through its quickest driver that works, and remembers what was learnt of each driver."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sdnet_proto.device_kinds import gpu_kinds, parse_device
from sdnet_proto.errors import DeviceError
from sdnet_proto.gpus import AUTO, PROCESSOR, Gpu, offered_gpus, why_preferred
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo, LoadOptions
from sdnet_proto.storage import write_atomically
from sdnet_worker.device_lists import forget_device_lists, is_slow_to_list, likely_gpu, local_devices
from sdnet_worker.settings import WorkerSettings
from sdnet_worker.supervisor import DefinedGraph, DeviceCaller, Supervisor

_VERSION = 1
# How long a driver that has failed is tried last. The first time, a game may just have filled the card's memory.
FIRST_FAILURE_SECONDS = 600
REPEATED_FAILURE_SECONDS = 24 * 3600
CLEAR_LEAD = 1.25  # a measurement is brief, so only a driver that is this much quicker overturns the usual order
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DriverRecord:
    """What is known of one version of a driver on one GPU."""

    works: bool = False
    flops: float = 0.0  # as `sdnet doctor` measured it, or 0
    failure: str = ""  # the last, if it has not worked since
    avoid_until: float = 0.0

    @staticmethod
    def _path(device: DeviceInfo) -> Path:
        digest = hashlib.sha256(repr((device.index, device.name, device.driver)).encode()).hexdigest()[:16]
        return home() / "devices" / f"drivers.v{_VERSION}" / f"{device.kind}-{digest}.json"

    @classmethod
    def of(cls, device: DeviceInfo) -> DriverRecord:
        try:
            stored = json.loads(cls._path(device).read_bytes())
            return cls(stored["works"], float(stored["flops"]), stored["failure"], float(stored["avoid_until"]))
        except (OSError, ValueError, KeyError, TypeError):
            return cls()  # everything here can be found out again

    def save(self, device: DeviceInfo) -> None:
        with contextlib.suppress(OSError):
            write_atomically(self._path(device), json.dumps(dataclasses.asdict(self)).encode())

    def after_failure(self, error: DeviceError) -> DriverRecord:
        seconds = REPEATED_FAILURE_SECONDS if self.failure else FIRST_FAILURE_SECONDS
        cause = "".join(map(str, error.problem.cause))
        return DriverRecord(failure=cause, avoid_until=time.time() + seconds)

    @property
    def is_avoided(self) -> bool:
        return time.time() < self.avoid_until


def in_order_of_use(gpu: Gpu) -> Gpu:
    """The GPU's drivers in their usual order, as far as this machine's failures and measurements bear that out."""
    records = {device: DriverRecord.of(device) for device in gpu}
    ordered = sorted(gpu, key=lambda device: records[device].is_avoided)
    quickest = max(ordered, key=lambda device: records[device].flops)
    if 0 < CLEAR_LEAD * records[ordered[0]].flops < records[quickest].flops:
        ordered.remove(quickest)
        ordered.insert(0, quickest)
    return ordered


def why_not(other: DeviceInfo, used: DeviceInfo) -> str:
    """Why a GPU is used through one driver and not through another."""
    record = DriverRecord.of(other)
    used_flops = DriverRecord.of(used).flops
    if record.is_avoided:
        return record.failure
    if record.flops and used_flops:
        rates = f"it reached {record.flops / 1e9:,.0f} GFLOP/s, against {used_flops / 1e9:,.0f}"
        return rates if record.flops < used_flops else f"{rates}, which is too close to change the usual order"
    return why_preferred(used, other)


def local_gpus(text: str) -> list[Gpu]:
    """This machine's GPUs that a device or place in lower case stands for, with the most promising first."""
    named = parse_device(text)
    listed = local_devices([named[0]] if named else gpu_kinds())
    return [in_order_of_use(gpu) for gpu in offered_gpus(text, listed)]


def gpus_to_try(text: str) -> list[DeviceInfo]:
    """Every driver of every GPU that the text stands for. Whoever names a kind of device has chosen the driver."""
    text = text.strip().lower()
    return [] if parse_device(text) else [device for gpu in local_gpus(text) for device in gpu]


class DeviceOpener:
    """Starts the first candidate's device process at once, so that it loads its driver while the caller goes on.

    With no candidates it opens the device that the settings name. With `auto`, the processor is the last candidate.
    `auto` needs no candidates on a machine with a likely GPU, which is then opened while the devices are listed.
    """

    def __init__(self, settings: WorkerSettings, candidates: Sequence[DeviceInfo]) -> None:
        self._settings = settings
        self._candidates = list(candidates)
        self._is_auto = settings.device.strip().lower() == AUTO
        self._must_list = self._is_auto and not candidates and likely_gpu() is not None
        guess = likely_gpu() if self._must_list and is_slow_to_list() else None
        if self._must_list and not guess:
            self._list()
        self._start(guess or self._next_spec())

    def _list(self) -> None:
        self._candidates = gpus_to_try(AUTO)
        self._must_list = False

    def _next_spec(self) -> str:
        if self._candidates:
            return self._candidates[0].spec
        return PROCESSOR if self._is_auto else self._settings.device

    def _start(self, spec: str) -> None:
        self._spec = spec
        self._device = Supervisor(dataclasses.replace(self._settings, device=spec))

    def _check_guess(self) -> None:
        try:
            self._list()
        except BaseException:
            self._device.close()
            raise
        if self._next_spec() != self._spec:
            self._device.close()
            self._start(self._next_spec())

    def wait(self) -> Supervisor:
        """The first device that works. If none does, the last one's error is raised."""
        if self._must_list:
            self._check_guess()
        while self._candidates:
            candidate = self._candidates.pop(0)
            has_successor = bool(self._candidates) or self._is_auto
            try:
                self._open(candidate, try_out=has_successor)
            except DeviceError as error:
                self._device.close()
                _note_failure(candidate, error)
                if not has_successor:
                    raise
                log.warning("%s does not work through %s: %s", candidate.name, candidate.kind, error)
                self._start(self._next_spec())
            except BaseException:
                self._device.close()
                raise
            else:
                break
        return self._device

    def _open(self, candidate: DeviceInfo, try_out: bool) -> None:
        self._device.wait_until_open()
        if self._device.info.name != candidate.name:
            raise DeviceError("the driver no longer lists it")
        if try_out and not DriverRecord.of(candidate).works:
            _compute_something(self._device)
            DriverRecord(works=True).save(candidate)


def _note_failure(device: DeviceInfo, error: DeviceError) -> None:
    record = DriverRecord.of(device)
    if not record.failure:
        forget_device_lists()  # it may have been unplugged
    record.after_failure(error).save(device)


def _compute_something(device: Supervisor) -> None:
    """The engine checks each kernel against numpy before it uses it, and raises if no variant is right."""
    # They are imported late, so that the device process starts early.
    import numpy as np

    from sdnet_proto.graph import Builder

    shape = (1, 64, 1, 64)
    builder = Builder("trial")
    x = builder.input("x", shape)
    trial = DefinedGraph(b"trial", builder.finish(y=x + builder.attention(x, x, x, 1)), LoadOptions("f32"))
    device.call("run", DeviceCaller(), trial, {"x": np.ones(shape, np.float32)})
    device.release(trial.handle)
    device.reset_peak()
