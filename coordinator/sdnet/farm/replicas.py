"""Forms replicas: groups of workers that each hold one copy of the model. These are pure functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sdnet.planning import Placement
from sdnet.planning.device import UNFIT_SECONDS, Device
from sdnet.planning.forecast import Forecaster, resident_bytes
from sdnet.planning.search import Pins, plan, seatings
from sdnet.runs import Stage, Workload

LARGEST_REPLICA = 3
WORTH_A_REPLICA = 1.05  # times the rate of its members apart
_MANY = 100  # pictures: enough for the first load not to matter


@dataclass(frozen=True, eq=False)
class Replica:
    workload: Workload
    placement: Placement
    seconds: float = 0.0  # from one picture to the next, once warm; 0 where nothing was measured
    decode_share: float = 0.0  # the decode's time over the sampling's

    @property
    def lead(self) -> str:
        return self.placement[self.workload.denoiser][0]

    @cached_property
    def stepping(self) -> set[str]:
        """The workers that a job keeps to itself. Those that only encode and decode may serve several."""
        return self.workload.stepping_workers(self.placement)


def _replica(forecaster: Forecaster, placement: Placement, workload: Workload) -> Replica:
    """What other workers do for the next and the last picture overlaps this one's sampling."""
    stages, seats, pictures = forecaster(placement).stages, placement[workload.denoiser], workload.pictures
    busy = {seats[0]: stages["sampling"] + stages["waiting"]}
    for stage, module in {phase.stage: phase.runs[0].module for phase in workload.phases}.items():
        if stage != Stage.SAMPLING:
            name = seats[0] if placement[module][0] in seats else placement[module][0]
            busy[name] = busy.get(name, 0) + stages[stage.name.lower()]
    decode_share = stages["decode"] / max(stages["sampling"], 1e-9) / pictures
    return Replica(workload, placement, max(busy.values()) / _MANY * pictures, min(decode_share, 100))


def _warm_forecaster(workload: Workload, devices: Sequence[Device]) -> Forecaster:
    warm = [replace(device, loaded=frozenset(workload.modules)) for device in devices]
    return Forecaster(replace(workload, pictures=_MANY), warm)


def _usable(replicas: list[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.seconds < UNFIT_SECONDS] or replicas


def form_replicas(workload: Workload, devices: Sequence[Device]) -> list[Replica]:
    """A worker that holds the whole model draws alone. Smaller ones share a model where that draws more."""
    forecaster = _warm_forecaster(workload, devices)
    replicas: list[Replica] = []
    small: list[Replica] = []
    for name, device in forecaster.devices.items():
        placement = dict.fromkeys(workload.modules, (name,))
        fits = list(forecaster(placement).fits.values())
        alone = _replica(forecaster, placement, workload)
        (small if resident_bytes(fits) > device.budget_bytes or alone.seconds >= UNFIT_SECONDS else replicas).append(
            alone
        )

    small.sort(key=lambda replica: replica.seconds)
    while small:
        replica = small.pop(0)
        members = [replica.lead]
        while small and len(members) < LARGEST_REPLICA:
            helper = small[-1]  # the slowest has the least to lose
            group = [forecaster.devices[name] for name in (*members, helper.lead)]
            larger = _replica(forecaster, plan(forecaster.workload, group).placement, workload)
            if 1 / larger.seconds < WORTH_A_REPLICA * (1 / replica.seconds + 1 / helper.seconds):
                break
            replica = larger
            members.append(small.pop().lead)
        replicas.append(replica)
    return _usable(replicas)


def pinned_placements(workload: Workload, names: Sequence[str], pins: Pins) -> list[Placement]:
    """One for each way to seat the denoiser. The other modules stay beside it where their pins allow."""
    placements: dict[frozenset[str], Placement] = {}
    for index, seats in enumerate(seatings(pins.get(workload.denoiser, (tuple(names),)))):
        placement = {}
        for module in workload.modules:
            beside = seats if module in workload.stepping else seats[:1]
            ways = seatings(pins[module]) if module in pins else [beside]
            placement[module] = beside if beside in ways else ways[index % len(ways)]
        placements.setdefault(frozenset(seats), placement)
    return list(placements.values())


def timed_replicas(workload: Workload, devices: Sequence[Device], placements: Sequence[Placement]) -> list[Replica]:
    forecaster = _warm_forecaster(workload, devices)
    return _usable([_replica(forecaster, placement, workload) for placement in placements])
