"""How a placement turns into the runs of one step. The planner predicts these runs and the session makes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sdnet.cluster.place import controlnet_name

Placement = Mapping[str, tuple[str, ...]]  # worker names by module: clip, unet, vae, controlnet1, ...


class Part(NamedTuple):
    """One run on one worker."""

    worker: str
    half: int | None  # the guidance half that it computes, or None for the whole batch
    controlnets: tuple[int, ...]

    def feeds(self, other: Part) -> bool:
        return self.half is None or other.half is None or self.half == other.half


class Layout(NamedTuple):
    unets: tuple[Part, ...]  # each with the ControlNets that are built into its graph
    controls: tuple[Part, ...]  # ControlNets elsewhere, summed by worker


def lay_out(placement: Placement, active: Iterable[int], guided: bool) -> Layout:
    """`active` holds the ControlNets that act in this step."""

    def seats(workers: tuple[str, ...]) -> list[tuple[str, int | None]]:
        return [(workers[0], 0), (workers[1], 1)] if guided and len(workers) == 2 else [(workers[0], None)]

    unet = placement["unet"]
    groups: dict[tuple[str, int | None], list[int]] = {seat: [] for seat in seats(unet)}
    count = len(groups)
    for index in active:
        workers = placement[controlnet_name(index)]
        if len(workers) == len(unet) == 2 and (workers[0] == unet[1] or workers[1] == unet[0]):
            workers = workers[::-1]  # so that a worker with both computes the same half of each
        for seat in seats(workers):
            groups.setdefault(seat, []).append(index)
    parts = tuple(Part(*seat, tuple(indices)) for seat, indices in groups.items())
    return Layout(parts[:count], parts[count:])


def stepping(placement: Placement) -> set[str]:
    """The workers that take part in a step."""
    return {name for module, seats in placement.items() if module not in ("clip", "vae") for name in seats}


def by_public_name(placement: Placement) -> dict[str, list[str]]:
    """For JSON reports: `controlnet` has the workers of all ControlNets. Several are numbered as well."""
    named = {module: list(seats) for module, seats in placement.items()}
    controls = [module for module in named if module.startswith("controlnet")]
    if controls:
        named["controlnet"] = list(dict.fromkeys(name for module in controls for name in named[module]))
    if len(controls) == 1:
        del named[controls[0]]
    return named
