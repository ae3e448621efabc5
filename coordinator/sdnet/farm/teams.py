"""Which workers draw a picture together, as pure functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sdnet.cluster.cost import UNFIT_SECONDS, Device
from sdnet.cluster.forecast import Demand, Forecaster, resident_bytes
from sdnet.cluster.layout import Placement, stepping
from sdnet.cluster.planner import Pins, plan, seatings

LARGEST_TEAM = 3
WORTH_A_TEAM = 1.05  # times the rate of its members apart
_MANY = 100  # pictures: enough for the first load not to matter


@dataclass(frozen=True, eq=False)
class Team:
    placement: Placement
    seconds: float = 0.0  # from one picture to the next, once warm; 0 where nothing was measured
    decode_share: float = 0.0  # the decode's time over the sampling's

    @property
    def lead(self) -> str:
        return self.placement["unet"][0]

    @cached_property
    def stepping(self) -> set[str]:
        """The workers that a job keeps to itself. Those that only encode and decode may serve several."""
        return stepping(self.placement)


def _team(forecaster: Forecaster, placement: Placement, pictures: int) -> Team:
    """What other workers do for the next and the last picture overlaps this one's sampling."""
    stages = forecaster(placement).stages
    busy = {placement["unet"][0]: stages["sampling"] + stages["waiting"]}
    for module, seconds in (("clip", stages["text"]), ("vae", stages["encode"] + stages["decode"])):
        name = placement[module][0]
        name = placement["unet"][0] if name in placement["unet"] else name
        busy[name] = busy.get(name, 0) + seconds
    decode_share = stages["decode"] / max(stages["sampling"], 1e-9) / pictures
    return Team(placement, max(busy.values()) / _MANY * pictures, min(decode_share, 100))


def _warm_forecaster(demand: Demand, devices: Sequence[Device]) -> Forecaster:
    warm = [replace(device, loaded=frozenset(demand.modules)) for device in devices]
    return Forecaster(replace(demand, pictures=_MANY), warm)


def _usable(teams: list[Team]) -> list[Team]:
    return [team for team in teams if team.seconds < UNFIT_SECONDS] or teams


def form_teams(demand: Demand, devices: Sequence[Device]) -> list[Team]:
    """A worker that holds the whole model draws alone. Smaller ones share a model where that draws more."""
    forecaster = _warm_forecaster(demand, devices)
    teams: list[Team] = []
    small: list[Team] = []
    for name, device in forecaster.devices.items():
        placement = dict.fromkeys(demand.modules, (name,))
        fits = list(forecaster(placement).fits.values())
        alone = _team(forecaster, placement, demand.pictures)
        (small if resident_bytes(fits) > device.budget_bytes or alone.seconds >= UNFIT_SECONDS else teams).append(alone)

    small.sort(key=lambda team: team.seconds)
    while small:
        team = small.pop(0)
        members = [team.lead]
        while small and len(members) < LARGEST_TEAM:
            helper = small[-1]  # the slowest has the least to lose
            group = [forecaster.devices[name] for name in (*members, helper.lead)]
            larger = _team(forecaster, plan(forecaster.demand, group).placement, demand.pictures)
            if 1 / larger.seconds < WORTH_A_TEAM * (1 / team.seconds + 1 / helper.seconds):
                break
            team = larger
            members.append(small.pop().lead)
        teams.append(team)
    return _usable(teams)


def pinned_placements(modules: Sequence[str], names: Sequence[str], pins: Pins) -> list[Placement]:
    """One for each way to seat the UNet. The other modules stay beside it where their pins allow."""
    placements: dict[frozenset[str], Placement] = {}
    for index, unet in enumerate(seatings(pins.get("unet", (tuple(names),)))):
        placement = {}
        for module in modules:
            beside = unet[:1] if module in ("clip", "vae") else unet
            ways = seatings(pins[module]) if module in pins else [beside]
            placement[module] = beside if beside in ways else ways[index % len(ways)]
        placements.setdefault(frozenset(unet), placement)
    return list(placements.values())


def timed_teams(demand: Demand, devices: Sequence[Device], placements: Sequence[Placement]) -> list[Team]:
    forecaster = _warm_forecaster(demand, devices)
    return _usable([_team(forecaster, placement, demand.pictures) for placement in placements])
