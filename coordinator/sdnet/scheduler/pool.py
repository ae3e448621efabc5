"""The workers that queued jobs share, and the replicas that they form for each workload.

Whatever waits for a worker happens on other threads, so that the scheduler never does.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sdnet.cluster import Cluster, NoWorker, PlanRequest
from sdnet.context import Context
from sdnet.planning.cost import cost_of
from sdnet.planning.device import DeviceProfile
from sdnet.planning.place import Pins, Placement
from sdnet.planning.search import plan
from sdnet.planning.splits import AUTO, BY_BLOCKS, method_of, parts_in_words, workers_of
from sdnet.remote import WorkerClient, WorkerStatus
from sdnet.runs import graph_of
from sdnet.scheduler.replicas import Replica, divided, form_replicas, pinned_placements, timed_replicas
from sdnet.scheduler.tasks import Attempt
from sdnet_proto.errors import Flag, SdnetError
from sdnet_proto.reports import DeviceInfo

log = logging.getLogger("sdnet.scheduler")

STATUS_SECONDS = 2.0
GROUPS_TRIED = 128  # of the groups of workers that a place such as cuda+cuda allows


@dataclass(frozen=True)
class WorkerView:
    """A worker at one moment, for progress lines and the web page."""

    name: str
    kind: str
    device: str
    online: bool
    memory_bytes: int
    budget_bytes: int
    flops: float | None  # a second, once it is measured
    step_seconds: float | None  # of its latest step
    modules: tuple[str, ...]  # of the jobs that it has now, or else of its last one
    parts: Mapping[str, str]  # in words, of those modules that it has only a part of
    job: int | None
    pictures: int  # that were finished with the denoiser here


@dataclass(eq=False)
class WorkerState:
    worker: WorkerClient
    device: DeviceProfile | None = None  # once it is measured
    status: WorkerStatus | None = None
    unusable: bool = False
    model: object = None  # the one that it drew with last
    placement: Placement = field(default_factory=dict)  # of its last picture
    step_seconds: float | None = None
    pictures: int = 0
    wake: threading.Event = field(default_factory=threading.Event)

    def view(self, attempts: Sequence[Attempt]) -> WorkerView:
        name = self.worker.name
        here = [each for each in attempts if self.worker.alive and name in each.workers]
        placements = [attempt.placement for attempt in here if attempt.uses_workers] or [self.placement]
        held = {module: names for each in placements for module, names in each.items() if name in names}
        steps = (attempt.step_seconds for attempt in here if attempt.step_seconds and name in attempt.stepping)
        return WorkerView(
            name=name,
            kind=self.worker.device.kind,
            device=self.worker.device.name,
            online=self.worker.alive,
            memory_bytes=self.status.memory.held_bytes if self.status else 0,
            budget_bytes=self.status.memory.budget_bytes if self.status else 0,
            flops=self.device.speed.conv_flops if self.device else None,
            step_seconds=next(steps, self.step_seconds),
            modules=tuple(held),
            parts={module: parts_in_words(names)[name] for module, names in held.items() if len(names) > 1},
            job=here[0].entry.job_id if here else None,
            pictures=self.pictures,
        )


@dataclass(frozen=True)
class ReplicaChoices:
    """The replicas for one workload."""

    replicas: list[Replica]
    together: Replica | None = None  # the planner's choice for a picture that has the cluster to itself
    # By replica and then by worker, the seconds of uploading and loading if the worker has another model loaded.
    cold_seconds: Mapping[Replica, Mapping[str, float]] = field(default_factory=dict)


class WorkerPool:
    """`changed` is called from other threads. `refresh` and `choices` are for the scheduler's dispatching thread."""

    def __init__(self, cluster: Cluster, changed: Callable[[], None], *, bulk: bool) -> None:
        self.states: dict[str, WorkerState] = {}  # it is replaced and never changed, so that any thread may read it
        self.wants_everyone = False  # whether any job has left a module to the planner
        self._cluster = cluster
        self._changed = changed
        self._bulk = bulk
        self._context = Context()
        self._forming: set[Hashable] = set()
        self._is_stale = False
        self._is_recruiting = False

    @property
    def has_usable_worker(self) -> bool:
        return any(not state.unusable for state in self.states.values())

    def watch(self) -> None:
        self._cluster.roster.subscribe(self._touch)
        self._touch()

    def close(self) -> None:
        self._context.cancellation.cancel()
        for state in self.states.values():
            state.wake.set()

    def _touch(self) -> None:
        self._is_stale = True
        self._changed()

    def refresh(self) -> None:
        """Take note of joins, losses and new measurements."""
        if not self._is_stale:
            return
        self._is_stale = False
        old = self.states
        states = {}
        for worker in self._cluster.roster.workers():
            known = old.get(worker.name)
            states[worker.name] = known if known and known.worker is worker else WorkerState(worker)
        self.states = states
        self._cluster.planner.cache.clear()
        for name, state in states.items():
            if old.get(name) is not state:
                log.debug("%s (%s) joins", name, state.worker.device.name)
                threading.Thread(target=self._follow, args=(state,), name="sdnet-watch", daemon=True).start()
            elif state.device is None:
                state.wake.set()
        if lost := [state.worker for name, state in old.items() if states.get(name) is not state]:
            self.recruit([worker.device for worker in lost if worker.is_local])

    def recruit(self, lost: Sequence[DeviceInfo] = ()) -> None:
        """Start this machine's workers, or start the `lost` ones again, without holding up the others."""

        def start() -> None:
            with suppress(SdnetError):  # a job that finds no worker says why
                for device in lost:
                    self._cluster.roster.local(device)
                if self.wants_everyone or not self._cluster.roster.workers():
                    self._cluster.resolver.everyone()
            self._is_recruiting = False

        if (lost or not self._is_recruiting) and not self._context.cancellation.cancelled:
            self._is_recruiting = True
            threading.Thread(target=start, name="sdnet-recruit", daemon=True).start()

    def _follow(self, state: WorkerState) -> None:
        """Keep the worker's status fresh, and have it measured. A bulk run with one worker has no need of that."""
        worker = state.worker
        closing = self._context.cancellation
        while worker.alive and not closing.cancelled:
            try:
                before, state.status = state.status, worker.status()
                if before and before.paused != state.status.paused:
                    state.device = None
                if state.device is None and not state.unusable and (not self._bulk or len(self.states) > 1):
                    state.device = self._cluster.survey.measure(worker, self._context)
                    self._touch()
            except SdnetError as error:
                if worker.alive and not closing.cancelled and not state.unusable:
                    log.warning("%s is left out, since it cannot be measured: %s", worker.name, error)
                    state.unusable = True
                    self._touch()
            state.wake.wait(STATUS_SECONDS)
            state.wake.clear()

    def note_start(self, placement: Placement, model: object) -> None:
        for name in self.states.keys() & workers_of(placement):
            self.states[name].placement = placement
            if model is not None:  # an upscaler is too small to push a model out
                self.states[name].model = model

    def note_picture(self, attempt: Attempt) -> None:
        if attempt.uses_workers:
            self.note_start(attempt.placement, None)  # a failover may have changed the placement
        if state := self.states.get(attempt.placement[attempt.replica.workload.denoiser][0]):
            state.pictures += 1
            state.step_seconds = attempt.step_seconds

    def estimate(self, choices: ReplicaChoices, model: object, replica: Replica) -> float:
        """What a picture would take on the replica, with uploading and loading where its model is cold."""
        waits = choices.cold_seconds.get(replica, {}).items()
        cold = (seconds for name, seconds in waits if self.states[name].model is not model)
        return replica.seconds + max(cold, default=0)

    def unmeasured(self, request: PlanRequest) -> ReplicaChoices | None:
        """The worker with the most memory, so that a long run's first picture need not wait for the measurements."""
        workload = request.workload
        if any(map(request.place.of, workload.modules)) or request.place.split != AUTO:
            return None
        largest = max((state.worker for state in self.states.values()), key=lambda worker: worker.device.memory_bytes)
        [placement] = pinned_placements(workload, [largest.name], {})
        return ReplicaChoices([Replica(workload, placement, workers={largest.name: largest})])

    def choices(self, request: PlanRequest) -> ReplicaChoices | None:
        """None while they are being formed, which takes a moment. There are none while the workers are measured."""
        planner = self._cluster.planner
        key = ("replicas", self._bulk, *planner.cache_key(request))
        if key in self._forming:
            return None
        if (known := planner.cache.get(key)) is not None:
            if isinstance(known, Exception):
                raise known.with_traceback(None)
            return known

        version = planner.cache.version
        workers = self._willing(request)
        pins = self._pins(request, workers)
        placements = pinned_placements(request.workload, [worker.name for worker in workers], pins)
        if (choices := self._without_survey(request, workers, placements)) is not None:
            planner.cache.put(key, choices, version)
            return choices

        def form() -> None:
            try:
                planner.cache.put(key, self._form(request, workers, pins, placements), version)
            except Exception as error:
                planner.cache.put(key, error, version)
            self._forming.discard(key)
            self._changed()

        self._forming.add(key)
        threading.Thread(target=form, name="sdnet-replicas", daemon=True).start()
        return None

    def _willing(self, request: PlanRequest) -> list[WorkerClient]:
        """The usable workers that have not refused the workload, unless a place that must be kept needs those too."""
        workload = request.workload
        resolver = self._cluster.resolver
        usable = [state.worker for state in self.states.values() if not state.unusable]
        willing = resolver.refusals.willing(usable, workload)
        fixed = [module for module in workload.modules if request.place.of(module) and not request.may_move]
        can_fill = all(resolver.pin_among(request.place, module, workload.stepping, willing) for module in fixed)
        return willing if can_fill else usable

    def _pins(self, request: PlanRequest, workers: list[WorkerClient]) -> Pins:
        pins = {}
        for module in request.workload.modules:
            if not (places := "+".join(request.place.of(module))):
                continue
            if pin := self._cluster.resolver.pin_among(request.place, module, request.workload.stepping, workers):
                pins[module] = pin
            elif request.may_move:
                log.warning("no worker at %s can take %s now, so it runs elsewhere", places, module)
            else:
                raise NoWorker(f"no worker is left at {places}, and ", Flag("no_failover"), f" forbids moving {module}")
        return pins

    def _without_survey(
        self, request: PlanRequest, workers: list[WorkerClient], placements: list[Placement]
    ) -> ReplicaChoices | None:
        """The choices, where they do not depend on how fast the workers are."""
        workload = request.workload
        by_name = {worker.name: worker for worker in workers}
        if len(workload.modules) == 1:  # it only hands out tiles, so it may start when any of its workers is free
            names = dict.fromkeys(name for placement in placements for name in placement[workload.denoiser])
            return ReplicaChoices([Replica(workload, {workload.denoiser: (name,)}, workers=by_name) for name in names])
        if len(placements) == 1 and len(placements[0][workload.denoiser]) == 1:
            return ReplicaChoices([Replica(workload, placements[0], workers=by_name)])
        if not any(self.states[name].device for name in by_name):
            return ReplicaChoices([])
        return None

    def _form(
        self, request: PlanRequest, workers: list[WorkerClient], pins: Pins, placements: list[Placement]
    ) -> ReplicaChoices:
        planner = self._cluster.planner
        workload = request.workload
        measured = [worker for worker in workers if (state := self.states.get(worker.name)) and state.device]
        devices = planner.survey(request, measured, self._context)
        if not devices:
            return ReplicaChoices([])
        preferences = planner.preferences(request)
        known = {device.name for device in devices}
        ready = [each for each in placements if all(known.issuperset(names) for names in each.values())]
        is_pinned_to_several = len(pins.get(workload.denoiser, ())) > 1
        together = None
        if workload.denoiser in request.methods or is_pinned_to_several:
            if len(measured) < len(workers):
                return ReplicaChoices([])
            groups = [each[workload.denoiser] for each in ready[: GROUPS_TRIED if is_pinned_to_several else 1]]
            ready = [divided(workload, devices, group, pins, preferences, self._bulk) for group in groups]
            replicas = timed_replicas(workload, devices, ready)
        elif pins:
            replicas = timed_replicas(workload, devices, ready)
        else:
            replicas = form_replicas(workload, devices, preferences)
            if not self._bulk and workload.pictures == 1:
                [together] = timed_replicas(workload, devices, [plan(workload, devices, None, preferences).placement])

        def completed(replica: Replica) -> Replica:
            placement = replica.placement
            if any(method_of(names) in BY_BLOCKS for names in placement.values()):
                placement = planner.share_layers(request, placement, measured, devices)
            return replace(replica, placement=placement, workers={worker.name: worker for worker in measured})

        replicas = [completed(replica) for replica in replicas]
        together = together and completed(together)
        by_name = {device.name: device for device in devices}
        cold = {replica: _cold_seconds(replica, by_name) for replica in filter(None, [*replicas, together])}
        return ReplicaChoices(replicas, together, cold)


def _cold_seconds(replica: Replica, devices: Mapping[str, DeviceProfile]) -> dict[str, float]:
    waits = dict.fromkeys(replica.members, 0.0)
    for module, names in replica.placement.items():
        for phase, run in replica.workload.runs_of(module)[:1]:
            cost = cost_of(graph_of(run.blueprint), phase.stage)
            for device in map(devices.__getitem__, names):
                upload = device.transfer_seconds(device.missing_bytes.get(module, 0))
                waits[device.name] += upload + device.first_load_seconds(cost)
    return waits
