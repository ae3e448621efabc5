"""Which workers a place means, and which there are to choose from."""

from __future__ import annotations

import difflib
import logging
import re
import threading
from collections.abc import Collection, Sequence

from sdnet.cluster.parallel import side_by_side
from sdnet.cluster.refusals import Refusals
from sdnet.planning import Place
from sdnet.planning.pins import Pin, anyone, can_fill
from sdnet.remote import Roster, WorkerClient
from sdnet.remote.roster import OUTAGE_SECONDS
from sdnet_proto.errors import DeviceError, SdnetError
from sdnet_proto.gpus import distinct_gpus
from sdnet_proto.reports import DeviceInfo

log = logging.getLogger("sdnet.cluster")

KINDS = ("cuda", "opencl", "cpu")
GPU, GPU_KINDS = "gpu", ("cuda", "opencl")
LATE_SECONDS = 2.0  # a worker that is asked for by name may not have announced itself yet
_KIND = re.compile(r"(cpu|cuda|opencl)(?::([0-9]{1,4}))?")
_ADDRESS = re.compile(r"(\[[^\]]+\]|[^\s:]+):[0-9]{1,5}")
_NAMED = 6  # workers in a message

Seats = tuple[tuple[WorkerClient, ...], ...]


class NoWorker(SdnetError):
    """Nothing is left to run a module on."""


def _is_device(place: str, device: DeviceInfo) -> bool:
    if kind := _KIND.fullmatch(place):
        return device.kind == kind[1] and (kind[2] is None or device.index == int(kind[2]))
    return not device.is_cpu if place == GPU else place in device.name.casefold()


class PlaceResolver:
    """It starts this machine's workers where a place needs them."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.refusals = Refusals()
        self._settled = False
        self._own: list[DeviceInfo] | None = None  # this machine's best devices, once known
        self._no_device = ""
        self._names: set[str] = set()  # of every worker that a place has named
        self._lock = threading.Lock()

    def workers(self) -> list[WorkerClient]:
        if not self._settled:
            self.roster.settle()
            self._settled = True
        return self.roster.workers()

    def _named(self, place: str, workers: Sequence[WorkerClient]) -> list[WorkerClient]:
        named = [worker for worker in workers if place in (worker.name, worker.address)]
        named = named or [worker for worker in workers if place.casefold() == worker.name.casefold()]
        if named:
            self._names.add(place.casefold())
        return named

    def _means_device(self, place: str, device: DeviceInfo) -> bool:
        """The name of a worker that has left does not turn into part of a device's name."""
        return place.casefold() not in self._names and _is_device(place.casefold(), device)

    def matching(self, place: str, workers: Sequence[WorkerClient]) -> list[WorkerClient]:
        return self._named(place, workers) or [each for each in workers if self._means_device(place, each.device)]

    def seats(self, place: Place, module: str, stepping: Collection[str], workers: Sequence[WorkerClient]) -> Pin:
        """The module's pin among these workers alone. Empty if it has none, or if they cannot fill it."""
        pin = names_of(tuple(tuple(self.matching(text, workers)) for text in place.of(module)))
        if can_fill(pin):
            return pin
        return (anyone(pin),) if module not in stepping and anyone(pin) else ()  # any one of them will do

    def everyone(self) -> list[WorkerClient]:
        """All workers, with this machine's GPUs, or else its processor, started unless it already serves some."""
        if not any(worker.same_host and not worker.is_local for worker in self.workers()):
            self._start_own()
        return self.workers()

    def nobody(self) -> NoWorker:
        problems = "".join(f" {address}: {why}." for address, why in self.roster.problems().items())
        return NoWorker(f"there is no worker within reach.{problems} {self._no_device}".strip())

    def _start_own(self) -> None:
        with self._lock:
            try:
                if self._own is None:
                    self._own = [worker.device for worker in self._start("auto")]
                for device in self._own:
                    self.roster.local(device)
            except DeviceError as error:
                log.debug("no worker on this machine: %s", error)
                self._own, self._no_device = [], str(error)

    def _start(self, place: str) -> list[WorkerClient]:
        """A worker on the best local device that matches, and one on each further GPU that does."""
        first = self.roster.local(place)
        if first.device.is_cpu:
            return [first]
        kind = _KIND.fullmatch(place)
        listed = self.roster.local_devices((kind[1],) if kind else GPU_KINDS)
        started = [first]
        for device in distinct_gpus(each for each in listed if place == "auto" or _is_device(place, each)):
            try:
                started.append(self.roster.local(device))
            except DeviceError as error:
                log.warning("%s is left out: %s", device.name, error)
        return list(dict.fromkeys(started))

    def resolve(self, place: str) -> list[WorkerClient]:
        workers, wanted = self.workers(), place.casefold()
        if named := self._named(place, workers):
            return named
        kind = _KIND.fullmatch(wanted)
        if not kind and _ADDRESS.fullmatch(place):
            return [self.roster.connect(place)]

        found, absent = self.matching(place, workers), ""
        if any(worker.same_host and not worker.is_local for worker in found):
            return found
        kinds = (kind[1],) if kind else GPU_KINDS if wanted == GPU else KINDS
        # Listing devices costs a process the first time, which a bare kind that nobody else serves can do without.
        if (kind and not found) or any(
            self._means_device(place, device) for device in self.roster.local_devices(kinds)
        ):
            try:
                found = list(dict.fromkeys(found + self._start(wanted)))
            except DeviceError as error:
                absent = str(error)
        if not found and self._turns_up(place):
            found = self.matching(place, self.workers())
        if not found:
            raise self._unknown(place, absent)
        return found

    def _turns_up(self, place: str) -> bool:
        def matches(worker: WorkerClient) -> bool:
            return bool(self.matching(place, [worker]))

        if self.roster.wait_for(matches, LATE_SECONDS):
            return True
        if not self.roster.may_grow:
            return False
        log.info("no worker is %r yet; waiting %.0f s, in case its link is down", place, OUTAGE_SECONDS)
        return self.roster.wait_for(matches, OUTAGE_SECONDS) is not None

    def _unknown(self, place: str, absent: str) -> SdnetError:
        served = sorted(worker.name for worker in self.workers() if not worker.is_local)
        close = difflib.get_close_matches(place[:80], served, n=1)
        names = ", ".join(served[:_NAMED]) + (f" and {len(served) - _NAMED} more" if served[_NAMED:] else "")
        devices = ", ".join(f"{device.kind}:{device.index}" for device in self.roster.local_devices())
        if close:
            hint = f"Did you mean {close[0]!r}?"
        elif problems := list(self.roster.problems().items()):
            hint = "{} is unusable: {}".format(*problems[0])
        elif absent:  # its last sentence says what such a device needs
            hint = absent.rpartition("). ")[2] if "). " in absent else "`sdnet doctor` says why."
        else:
            hint = "`sdnet workers` says more." if served else "Run its `sdnet join` line, or give --worker HOST:PORT."
        return SdnetError(
            f"there is no place {place[:80]!r}. Workers within reach: {names or 'none'}. "
            f"This machine has: {devices or 'no device'}. {hint}"
        )

    def pins(self, place: Place, modules: Sequence[str]) -> dict[str, Seats]:
        """The workers that may take each seat of each pinned module. Local workers start side by side."""
        place.check(modules)
        wanted = {module: places for module in modules if (places := place.of(module))}
        texts = list(dict.fromkeys(text for places in wanted.values() for text in places))
        workers = self.workers()
        found = {text: named for text in texts if (named := self._named(text, workers))}
        if rest := [text for text in texts if text not in found]:
            if place.scheduled:
                raise NoWorker(f"the worker {rest[0]} was lost")
            found.update(zip(rest, side_by_side(self.resolve, rest), strict=True))

        pins: dict[str, Seats] = {}
        for module, places in wanted.items():
            seats = tuple(tuple(found[text]) for text in places)
            if not can_fill(names_of(seats)):
                names = anyone(names_of(seats))
                need = f"two workers, but both mean {names[0]}"
                need = (
                    need if len(places) == 2 else f"{len(places)} different workers, but finds only {', '.join(names)}"
                )
                raise SdnetError(
                    f"--place {module}={'+'.join(places)} needs {need}; start another with `sdnet serve-worker`"
                )
            pins[module] = seats
        return pins


def names_of(seats: Seats) -> Pin:
    return tuple(tuple(worker.name for worker in seat) for seat in seats)
