"""What the scheduler knows of its workers. A thread for each keeps it fresh, so that reading it never waits."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from sdnet.cluster import Cluster, Events, NoWorker
from sdnet.cluster.cost import Cost, Device
from sdnet.cluster.demand import demand_of
from sdnet.cluster.planner import Pins, plan
from sdnet.cluster.survey import in_type, measured, processor_of
from sdnet.farm.teams import Team, form_teams, pinned_placements, timed_teams
from sdnet.pipeline.prepare import Prepared
from sdnet.remote import WorkerClient, WorkerStatus
from sdnet_proto.errors import SdnetError

log = logging.getLogger("sdnet.farm")

STATUS_SECONDS = 2.0
_FORMATIONS_KEPT = 128


@dataclass(eq=False)
class Member:
    worker: WorkerClient
    device: Device | None = None  # once measured
    status: WorkerStatus | None = None
    unusable: bool = False
    model: object = None  # the one it drew with last
    pace: float | None = None  # its real time for a picture over the forecast
    modules: tuple[str, ...] = ()
    step_seconds: float | None = None
    pictures: int = 0
    wake: threading.Event = field(default_factory=threading.Event)

    def holds(self, model: str, module: str) -> bool:
        """Going by the labels in its cache, such as "sd15 unet+controlnet"."""
        labels = [label.rpartition(" ") for label in (self.status.models if self.status else ())]
        kind = module.rstrip("0123456789")
        return self.worker.is_local or any(name == model and kind in kinds for name, _, kinds in labels)


@dataclass(frozen=True)
class Formation:
    """The teams for one kind of job."""

    teams: list[Team]
    together: Team | None = None  # the planner's choice for a job that has the cluster to itself
    costs: Mapping[str, Cost] = field(default_factory=dict)  # of one graph of each module


class Pool:
    """`changed` is called from other threads. The methods are for the scheduler's one dispatching thread."""

    def __init__(self, cluster: Cluster, changed: Callable[[], None], *, always_measure: bool) -> None:
        self.members: dict[str, Member] = {}  # replaced, never changed, so that any thread may read it
        self.usual_pace = 1.0
        self._cluster, self._changed, self._always_measure = cluster, changed, always_measure
        self._formations: dict[tuple[object, ...], Formation] = {}
        self._chips: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._stale = self._closed = False
        cluster.roster.subscribe(self._touch)

    def _touch(self) -> None:
        self._stale = True
        self._changed()

    def refresh(self) -> list[WorkerClient]:
        """Take note of joins, losses and new measurements. Gives the workers that were lost."""
        if self.members and not self._stale:
            return []
        self._stale, old = False, self.members
        self._formations.clear()
        members = {}
        for worker in self._cluster.roster.workers():
            known = old.get(worker.name)
            members[worker.name] = known if known and known.worker is worker else Member(worker)
        self.members = members
        for name, member in members.items():
            if old.get(name) is not member:
                log.debug("%s (%s) joins", name, member.worker.device.name)
                chip = self._chips[processor_of(member.worker)]
                threading.Thread(target=self._watch, args=(member, chip), name="sdnet-watch", daemon=True).start()
            elif member.device is None:
                member.wake.set()
        return [member.worker for name, member in old.items() if members.get(name) is not member]

    def _watch(self, member: Member, chip: threading.Lock) -> None:
        worker = member.worker
        while worker.alive and not self._closed:
            try:
                before, member.status = member.status, worker.status()
                if before and before.paused != member.status.paused:
                    member.device = None
                if member.device is None and not member.unusable and (self._always_measure or len(self.members) > 1):
                    with chip:  # workers on one chip would slow each other's measurement
                        member.device = measured(worker, Events())
                    self._touch()
            except SdnetError as error:
                if worker.alive and not self._closed and not member.unusable:
                    log.warning("%s is left out, since it cannot be measured: %s", worker.name, error)
                    member.unusable = True
                    self._touch()
            member.wake.wait(STATUS_SECONDS)
            member.wake.clear()

    def formation(self, prepared: Prepared) -> Formation:
        """It has no team while its workers are still being measured."""
        place, dtype = prepared.place, prepared.load_options.dtype
        refused = self._cluster.directory.refusals.of(prepared.workload)
        key = (prepared.workload.key, refused, place.default, *place.modules.items(), dtype, prepared.options.failover)
        if key not in self._formations:
            if len(self._formations) >= _FORMATIONS_KEPT:
                del self._formations[next(iter(self._formations))]
            self._formations[key] = self._form(prepared)
        return self._formations[key]

    def _form(self, prepared: Prepared) -> Formation:
        modules, members = prepared.workload.modules, [m for m in self.members.values() if not m.unusable]
        if not members:
            return Formation([])
        usable, directory = [member.worker for member in members], self._cluster.directory
        willing = directory.refusals.willing(usable, prepared.workload)
        placed = [module for module in modules if prepared.place.of(module) and not prepared.options.failover]
        if not all(directory.seats(prepared.place, module, willing) for module in placed):
            willing = usable
        members, pins = [member for member in members if member.worker in willing], self._pins(prepared, willing)
        placements = pinned_placements(modules, [member.worker.name for member in members], pins)
        if len(placements) == 1:
            return Formation([Team(placements[0])])

        dtype = prepared.load_options.dtype
        devices = [in_type(m.device, dtype, m.worker.device.kind) for m in members if m.device]
        known, demand = {device.name for device in devices}, demand_of(prepared.workload)
        costs = {module: runs[0][1] for module in modules if (runs := demand.runs(module))}
        if pins or not devices:
            ready = [each for each in placements if all(known.issuperset(seats) for seats in each.values())]
            return Formation(timed_teams(demand, devices, ready), None, costs)
        together = timed_teams(demand, devices, [plan(demand, devices).placement])[0] if self._always_measure else None
        return Formation(form_teams(demand, devices), together, costs)

    def _pins(self, prepared: Prepared, workers: list[WorkerClient]) -> Pins:
        pins = {}
        for module in prepared.workload.modules:
            if not (places := prepared.place.of(module)):
                continue
            if pin := self._cluster.directory.seats(prepared.place, module, workers):
                pins[module] = pin
            elif prepared.options.failover:
                log.warning("no worker at %s can take %s now, so it runs elsewhere", "+".join(places), module)
            else:
                raise NoWorker(f"no worker is left at {'+'.join(places)}, and --no-failover forbids moving {module}")
        return pins

    def seconds(self, team: Team, formation: Formation, prepared: Prepared) -> float:
        """What the job would take there, with loading and uploading if its model is cold."""
        model, waits = prepared.workload.model, dict[str, float]()
        for module, cost in formation.costs.items():
            for name in team.placement[module]:
                member = self.members[name]
                if member.model is not model and member.device:
                    wait = member.device.first_load_seconds(cost)
                    if not member.holds(model.label, module):
                        wait += member.device.transfer_seconds(2 * cost.parameters)
                    waits[name] = waits.get(name, 0) + wait
        return team.seconds * (self.members[team.lead].pace or self.usual_pace) + max(waits.values(), default=0)

    def learn(self, team: Team, seconds: float) -> None:
        """Forecasts are corrected by what warm pictures really take."""
        if team.seconds and (member := self.members.get(team.lead)):
            pace = seconds / team.seconds
            member.pace = pace if member.pace is None else 0.7 * member.pace + 0.3 * pace
            self.usual_pace = fmean(each.pace for each in self.members.values() if each.pace is not None)

    def close(self) -> None:
        self._closed = True
        for member in self.members.values():
            member.wake.set()
