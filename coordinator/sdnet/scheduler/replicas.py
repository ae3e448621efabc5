"""Forms replicas: groups of workers that each hold one copy of the model. These are pure functions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from sdnet.planning import Placement
from sdnet.planning.device import UNFIT_SECONDS, DeviceProfile
from sdnet.planning.forecast import Forecaster, resident_bytes
from sdnet.planning.place import Pins, allowed_workers, worker_combinations
from sdnet.planning.search import SplitPreferences, plan
from sdnet.planning.splits import LAYERS, MOST_WORKERS, WorkerNames, method_of, pipeline_depth, workers_of
from sdnet.remote import WorkerClient
from sdnet.runs import Workload

LARGEST_REPLICA = 3  # unless the denoiser needs more
WORTH_A_REPLICA = 1.05  # times the rate of its members apart
_MANY = 100  # pictures: enough for the first load not to matter


@dataclass(eq=False)
class Replica:
    workload: Workload
    placement: Placement
    seconds: float = 0.0  # from one task to the next, once it is warm. It is 0 where nothing was measured
    decode_share: float = 0.0  # the decode's time over the sampling's
    workers: Mapping[str, WorkerClient] = field(default_factory=dict)  # by name, at least those of the placement

    @property
    def lead(self) -> str:
        return self.placement[self.workload.denoiser][0]

    @property
    def members(self) -> tuple[str, ...]:
        return workers_of(self.placement)

    @property
    def stepping(self) -> set[str]:
        """The workers that a task keeps to itself. Those that only encode and decode may serve several replicas."""
        return self.workload.stepping_workers(self.placement)

    @property
    def layers(self) -> Hashable:
        """It is equal for replicas that run the same layers of the same model on the same workers."""
        return self.workload.label, self.placement[self.workload.denoiser]

    @cached_property
    def depth(self) -> int:
        """How many pictures sample on it at once. A layer split needs several to keep all its parts busy."""
        names = self.placement[self.workload.denoiser]
        return pipeline_depth(self.workload, names) if method_of(names) == LAYERS and self.workload.pictures == 1 else 1


def _replica(forecaster: Forecaster, placement: Placement, workload: Workload) -> Replica:
    """What other workers do for the next and the last picture overlaps this one's sampling."""
    forecast = forecaster(placement)
    decode_share = forecast.stages["decode"] / max(forecast.stages["sampling"], 1e-9) / workload.pictures
    return Replica(workload, placement, forecast.period * workload.pictures, min(decode_share, 100))


def _warm_forecaster(workload: Workload, devices: Sequence[DeviceProfile]) -> Forecaster:
    warm = [replace(device, loaded=frozenset(workload.modules), missing_bytes={}) for device in devices]
    return Forecaster(replace(workload, pictures=_MANY, steady_state=True), warm)


def _usable(replicas: list[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.seconds < UNFIT_SECONDS] or replicas


def form_replicas(
    workload: Workload, devices: Sequence[DeviceProfile], preferences: SplitPreferences | None = None
) -> list[Replica]:
    """A worker that holds the whole model draws alone. Smaller ones share a model where that draws more."""
    forecaster = _warm_forecaster(workload, devices)
    replicas: list[Replica] = []
    small: list[Replica] = []
    for name, device in forecaster.devices.items():
        placement = dict.fromkeys(workload.modules, (name,))
        fits = list(forecaster(placement).fits.values())
        alone = _replica(forecaster, placement, workload)
        if resident_bytes(fits) > device.budget_bytes or alone.seconds >= UNFIT_SECONDS:
            small.append(alone)
        else:
            replicas.append(alone)

    small.sort(key=lambda replica: replica.seconds)
    while small:
        replica = small.pop(0)
        for size in _sizes(forecaster, [replica, *reversed(small)]):
            helpers = small[len(small) - size + len(replica.members) :]  # the slowest have the least to lose
            names = dict.fromkeys([*replica.members, *(helper.lead for helper in helpers)])
            if not helpers or len(names) < size:
                continue
            members = [forecaster.devices[name] for name in names]
            larger = _replica(forecaster, plan(forecaster.workload, members, None, preferences).placement, workload)
            apart = sum(1 / each.seconds for each in (replica, *helpers))
            if 1 / larger.seconds >= WORTH_A_REPLICA * apart and set(larger.members) == set(names):
                replica, small = larger, small[: -len(helpers)]
        replicas.append(replica)
    return _usable(replicas)


def _sizes(forecaster: Forecaster, alone: Sequence[Replica]) -> list[int]:
    """The groups worth trying: small ones, and the first that together have room for the denoiser."""
    runs = forecaster.workload.runs_of(forecaster.workload.denoiser)
    weights = max((forecaster.cost(*each).weight_bytes(2) for each in runs), default=0)
    least = 1 + sum(size < weights for size in accumulate(forecaster.devices[each.lead].budget_bytes for each in alone))
    sizes = {*range(2, LARGEST_REPLICA + 1), least, *[least + 1] * (least > 1)}
    return sorted({min(size, MOST_WORKERS, len(alone)) for size in sizes} - {1})


def pinned_placements(workload: Workload, names: Sequence[str], pins: Pins) -> list[Placement]:
    """One for each group of workers that may take the denoiser. Other modules stay beside it if their pins allow."""
    placements: dict[frozenset[str], Placement] = {}
    for index, group in enumerate(worker_combinations(pins.get(workload.denoiser, (tuple(names),)))):
        placement = {}
        for module in workload.modules:
            beside = group if module in workload.stepping else group[:1]
            pin = pins.get(module, ()) if module in workload.stepping else (allowed_workers(pins.get(module, ())),)
            ways = worker_combinations(pin) if module in pins else [beside]
            placement[module] = beside if beside in ways else ways[index % len(ways)]
        placements.setdefault(frozenset(group), placement)
    return list(placements.values())


def divided(
    workload: Workload,
    devices: Sequence[DeviceProfile],
    group: WorkerNames,
    pins: Pins,
    preferences: SplitPreferences,
    bulk: bool,
) -> Placement:
    """The planner's placement for a denoiser that is pinned to these workers together, or must be divided."""
    names = {
        *group,
        *(name for module, pin in pins.items() if module != workload.denoiser for name in allowed_workers(pin)),
    }
    if len(group) > 1:
        devices = [device for device in devices if device.name in names]
        pins = {**pins, workload.denoiser: tuple((name,) for name in group)}
    if bulk:
        forecaster = _warm_forecaster(workload, devices)
        workload, devices = forecaster.workload, list(forecaster.devices.values())
    return plan(workload, devices, pins, preferences).placement


def timed_replicas(
    workload: Workload, devices: Sequence[DeviceProfile], placements: Sequence[Placement]
) -> list[Replica]:
    forecaster = _warm_forecaster(workload, devices)
    return _usable([_replica(forecaster, placement, workload) for placement in placements])
