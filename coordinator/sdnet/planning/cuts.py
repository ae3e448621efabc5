"""How a placement cuts a phase into parts, each one graph on one worker. Forecasts and sessions both walk them."""

from __future__ import annotations

from typing import NamedTuple

from sdnet.planning.place import Placement
from sdnet.planning.rewrites import joined
from sdnet.runs import Blueprint, Phase, Run, Workload, graph_of
from sdnet_proto.ops import Shape

Seat = tuple[str, int | None]  # a worker, and the guidance half that it computes or None for the whole batch
PartKey = tuple[tuple[Run, ...], bool]  # equal for parts that do the same work: the runs, and whether they are halved


class Part(NamedTuple):
    worker: str
    half: int | None
    runs: tuple[Run, ...]  # in the phase's order
    sources: tuple[Part, ...] = ()  # the other parts that feed its runs

    @property
    def feeds(self) -> str:
        """The module that its outputs go to. Empty if they are the phase's result."""
        return self.runs[0].feeds

    @property
    def key(self) -> PartKey:
        return self.runs, self.half is not None


def cut(phase: Phase, placement: Placement) -> tuple[Part, ...]:
    """A run joins the one that it feeds if they have the same seat. Each part comes after its sources."""
    groups: dict[tuple[str, Seat], list[Run]] = {}  # by the module that they feed, and their seat
    group_of: dict[tuple[str, Seat], tuple[str, Seat]] = {}  # by module and seat
    workers: dict[str, tuple[str, ...]] = {"": ()}
    depths = {"": 0}
    for run in phase.runs:
        own, fed = placement[run.module], workers[run.feeds]
        if len(own) == len(fed) == 2 and (own[0] == fed[1] or own[1] == fed[0]):
            own = own[::-1]  # so that a worker with both modules computes the same half of each
        workers[run.module], depths[run.module] = own, depths[run.feeds] + 1
        seats: list[Seat] = [(own[0], 0), (own[1], 1)] if phase.guided and len(own) == 2 else [(own[0], None)]
        for seat in seats:
            group = group_of[run.module, seat] = group_of.get((run.feeds, seat), (run.feeds, seat))
            groups.setdefault(group, []).append(run)

    parts: list[Part] = []
    for (_, (worker, half)), runs in sorted(groups.items(), key=lambda item: -depths[item[0][0]]):
        modules = {run.module for run in runs}
        sources = (each for each in parts if each.feeds in modules and (half is None or each.half in (None, half)))
        parts.append(Part(worker, half, tuple(runs), tuple(sources)))
    return tuple(parts)


def parts_of(workload: Workload, placement: Placement) -> list[tuple[Phase, Part]]:
    """Those of one picture, in the order they are needed."""
    return [(phase, part) for phase in workload.phases for part in cut(phase, placement)]


def blueprint_of(part: Part) -> Blueprint:
    if len(part.runs) == 1 and part.half is None and not part.sources:
        return part.runs[0].blueprint
    late: dict[str, Shape] = {}  # what the sources send, summed, so each is as large as its largest term
    for source in part.sources:
        for name, shape in graph_of(blueprint_of(source)).output_shapes.items():
            shape = shape._replace(n=1 if part.half is not None else shape.n if source.half is None else 2)
            late[name] = Shape(*map(max, shape, late.get(name, shape)))
    return Blueprint(joined, (*part.key, tuple(late.items())))


def tries_of(part: Part) -> list[Blueprint]:
    """The graphs to try in turn until one fits. There are several only for a run that can be tiled."""
    run = part.runs[0]
    return [tile.blueprint for _, tile in run.tiling.tries(run.module)] if run.tiling else [blueprint_of(part)]
