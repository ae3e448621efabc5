"""What the scheduler knows of its workers. A thread for each keeps it fresh, so that reading it never waits."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

from sdnet.cluster import Cluster, NoWorker
from sdnet.cluster.survey import in_type, measured, processor_of
from sdnet.context import Context
from sdnet.families.interface import UPSCALER
from sdnet.farm.replicas import Replica, divided, form_replicas, pinned_placements, timed_replicas
from sdnet.pipeline.request import Request
from sdnet.planning.cost import Cost, cost_of
from sdnet.planning.device import Device
from sdnet.planning.pins import Pins
from sdnet.planning.place import Placement, kind_of
from sdnet.planning.search import Wishes, plan
from sdnet.remote import WorkerClient, WorkerStatus
from sdnet.runs import graph_of
from sdnet_proto.errors import SdnetError

log = logging.getLogger("sdnet.farm")

STATUS_SECONDS = 2.0
_CHOICES_KEPT = 128
GROUPS_TRIED = 128  # of those that a place such as cuda+cuda allows


@dataclass(eq=False)
class WorkerState:
    worker: WorkerClient
    device: Device | None = None  # once measured
    status: WorkerStatus | None = None
    unusable: bool = False
    model: object = None  # the one it drew with last
    pace: float | None = None  # its real time for a picture over the forecast
    placement: Placement = field(default_factory=dict)  # of its last job
    step_seconds: float | None = None
    pictures: int = 0
    wake: threading.Event = field(default_factory=threading.Event)

    def holds(self, model: str, module: str) -> bool:
        """Going by the labels in its cache, each a model's name and then its modules."""
        labels = [label.rpartition(" ") for label in (self.status.models if self.status else ())]
        kind = kind_of(module)
        return self.worker.is_local or any(name == model and kind in kinds for name, _, kinds in labels)


@dataclass(frozen=True)
class Choices:
    """The replicas for one kind of job."""

    replicas: list[Replica]
    together: Replica | None = None  # the planner's choice for a job that has the cluster to itself
    costs: Mapping[str, Cost] = field(default_factory=dict)  # of one graph of each module


class Monitor:
    """`changed` is called from other threads. The methods are for the scheduler's one dispatching thread."""

    def __init__(self, cluster: Cluster, changed: Callable[[], None], *, always_measure: bool) -> None:
        self.states: dict[str, WorkerState] = {}  # replaced, never changed, so that any thread may read it
        self.usual_pace = 1.0
        self._cluster, self._changed, self._always_measure = cluster, changed, always_measure
        self._choices: dict[tuple[object, ...], Choices] = {}
        self._chips: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._stale = self._closed = False
        cluster.roster.subscribe(self._touch)

    def _touch(self) -> None:
        self._stale = True
        self._changed()

    def refresh(self) -> list[WorkerClient]:
        """Take note of joins, losses and new measurements. Gives the workers that were lost."""
        if self.states and not self._stale:
            return []
        self._stale, old = False, self.states
        self._choices.clear()
        states = {}
        for worker in self._cluster.roster.workers():
            known = old.get(worker.name)
            states[worker.name] = known if known and known.worker is worker else WorkerState(worker)
        self.states = states
        for name, state in states.items():
            if old.get(name) is not state:
                log.debug("%s (%s) joins", name, state.worker.device.name)
                chip = self._chips[processor_of(state.worker)]
                threading.Thread(target=self._watch, args=(state, chip), name="sdnet-watch", daemon=True).start()
            elif state.device is None:
                state.wake.set()
        return [state.worker for name, state in old.items() if states.get(name) is not state]

    def _watch(self, state: WorkerState, chip: threading.Lock) -> None:
        worker = state.worker
        while worker.alive and not self._closed:
            try:
                before, state.status = state.status, worker.status()
                if before and before.paused != state.status.paused:
                    state.device = None
                if state.device is None and not state.unusable and (self._always_measure or len(self.states) > 1):
                    with chip:  # workers on one chip would slow each other's measurement
                        state.device = measured(worker, Context())
                    self._touch()
            except SdnetError as error:
                if worker.alive and not self._closed and not state.unusable:
                    log.warning("%s is left out, since it cannot be measured: %s", worker.name, error)
                    state.unusable = True
                    self._touch()
            state.wake.wait(STATUS_SECONDS)
            state.wake.clear()

    def choices(self, prepared: Request) -> Choices:
        """It has no replica while its workers are still being measured."""
        place, dtype = prepared.place, prepared.load_options.dtype
        refused = self._cluster.resolver.refusals.of(prepared.workload)
        key = (prepared.workload, refused, place.key, dtype, prepared.options.failover)
        if key not in self._choices:
            if len(self._choices) >= _CHOICES_KEPT:
                del self._choices[next(iter(self._choices))]
            self._choices[key] = self._form(prepared)
        return self._choices[key]

    def _form(self, prepared: Request) -> Choices:
        workload, states = prepared.workload, [m for m in self.states.values() if not m.unusable]
        if not states:
            return Choices([])
        usable, resolver = [state.worker for state in states], self._cluster.resolver
        willing = resolver.refusals.willing(usable, prepared.workload)
        placed = [module for module in workload.modules if prepared.place.of(module) and not prepared.options.failover]
        if not all(resolver.seats(prepared.place, module, workload.stepping, willing) for module in placed):
            willing = usable
        states, pins = [state for state in states if state.worker in willing], self._pins(prepared, willing)
        placements = pinned_placements(workload, [state.worker.name for state in states], pins)
        denoiser = workload.denoiser
        if len(placements) == 1 and len(placements[0][denoiser]) == 1:
            return Choices([Replica(workload, placements[0])])
        if denoiser == UPSCALER:  # it starts when any worker is free, and then its tiles find their own way
            names = dict.fromkeys(name for each in placements for name in each[UPSCALER])
            return Choices([Replica(workload, {UPSCALER: (name,)}) for name in names])

        dtype = prepared.load_options.dtype
        devices = [in_type(m.device, dtype, m.worker.device.kind) for m in states if m.device]
        known = {device.name for device in devices}
        firsts = {module: runs[0] for module in workload.modules if (runs := workload.runs_of(module))}
        costs = {module: cost_of(graph_of(run.blueprint), phase.stage) for module, (phase, run) in firsts.items()}
        if len(devices) > 1:  # it is not measured here, and is at least as fast as any link through it
            remote = {m.worker.name: m.device for m in states if m.device and m.worker.is_over_network}
            hub = max((device.link_bytes_per_second for device in remote.values()), default=0.0)
            devices = [replace(each, hub_bytes_per_second=hub) if each.name in remote else each for each in devices]
        method = prepared.place.method(denoiser, denoiser)
        if pins or method or not devices:
            ready = [each for each in placements if all(known.issuperset(seats) for seats in each.values())]
            if method or len(pins.get(denoiser, ())) > 1:
                methods = {module: prepared.place.method(module, denoiser) for module in workload.modules}
                wishes, bulk = Wishes({m: each for m, each in methods.items() if each}), not self._always_measure
                groups = [each[denoiser] for each in ready[: GROUPS_TRIED if len(pins.get(denoiser, ())) > 1 else 1]]
                measuring = len(devices) < len(states)
                ready = [] if measuring else [divided(workload, devices, each, pins, wishes, bulk) for each in groups]
            return Choices(timed_replicas(workload, devices, ready), None, costs)
        together = (
            timed_replicas(workload, devices, [plan(workload, devices).placement])[0] if self._always_measure else None
        )
        return Choices(form_replicas(workload, devices), together, costs)

    def _pins(self, prepared: Request, workers: list[WorkerClient]) -> Pins:
        pins = {}
        for module in prepared.workload.modules:
            if not (places := prepared.place.of(module)):
                continue
            if pin := self._cluster.resolver.seats(prepared.place, module, prepared.workload.stepping, workers):
                pins[module] = pin
            elif prepared.options.failover:
                log.warning("no worker at %s can take %s now, so it runs elsewhere", "+".join(places), module)
            else:
                raise NoWorker(f"no worker is left at {'+'.join(places)}, and --no-failover forbids moving {module}")
        return pins

    def seconds(self, replica: Replica, choices: Choices, prepared: Request) -> float:
        """What the job would take there, with loading and uploading if its model is cold."""
        model, waits = prepared.model, dict[str, float]()
        for module, cost in choices.costs.items():
            for name in replica.placement[module]:
                state = self.states[name]
                if state.model is not model and state.device:
                    wait = state.device.first_load_seconds(cost)
                    if not state.holds(prepared.workload.label, module):
                        wait += state.device.transfer_seconds(cost.weight_bytes(2))
                    waits[name] = waits.get(name, 0) + wait
        return replica.seconds * (self.states[replica.lead].pace or self.usual_pace) + max(waits.values(), default=0)

    def learn(self, replica: Replica, seconds: float) -> None:
        """Forecasts are corrected by what warm pictures really take."""
        if replica.seconds and (state := self.states.get(replica.lead)):
            pace = seconds / replica.seconds
            state.pace = pace if state.pace is None else 0.7 * state.pace + 0.3 * pace
            self.usual_pace = fmean(each.pace for each in self.states.values() if each.pace is not None)

    def close(self) -> None:
        self._closed = True
        for state in self.states.values():
            state.wake.set()
