"""How a placement cuts a phase into parts, each one graph on one worker. Forecasts and sessions both walk them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from sdnet.planning.cost import cost_of
from sdnet.planning.layers import blocks_of, layer_part
from sdnet.planning.place import Placement
from sdnet.planning.rewrites import joined
from sdnet.planning.splits import LAYERS, TOKENS, Seats, Split, blocks_text, bounds, tokens_text
from sdnet.planning.tokens import token_share, tokens_of
from sdnet.runs import Blueprint, Phase, Run, Workload, graph_of
from sdnet_proto.ops import Shape

# Halves that take turns on a worker each redo what runs once a job, so they do only while that is this small.
MOST_JOB_WORK = 0.25


class Layers(NamedTuple):
    start: int
    stop: int
    blocks: int  # of the whole graph

    def __str__(self) -> str:
        return blocks_text(*self)


class Share(NamedTuple):
    shares: tuple[int, ...]
    number: int

    def __str__(self) -> str:
        return tokens_text(*self)


Piece = Layers | Share | None
Seat = tuple[str, int | None]  # a worker, and the guidance half that it computes or None for the whole batch


class PartKey(NamedTuple):
    """Equal for parts that do the same work."""

    runs: tuple[Run, ...]
    halved: bool = False
    piece: Piece = None


class Part(NamedTuple):
    worker: str
    half: int | None
    runs: tuple[Run, ...]  # in the phase's order
    sources: tuple[Part, ...] = ()  # the other modules' parts that feed its runs
    piece: Piece = None  # of its one run

    @property
    def feeds(self) -> str:
        """The module that its outputs go to. Empty if they are the phase's result."""
        return self.runs[0].feeds

    @property
    def key(self) -> PartKey:
        return PartKey(self.runs, self.half is not None, self.piece)

    def follows(self, other: Part) -> bool:
        """Whether it has later layers of the same run and half."""
        if not (isinstance(self.piece, Layers) and isinstance(other.piece, Layers)):
            return False
        return other.piece.stop <= self.piece.start and (other.half, other.runs) == (self.half, self.runs)


def main_run(workload: Workload, module: str) -> tuple[Phase, Run]:
    """The module's largest, whose blocks a split counts."""
    graphs = {each: graph_of(each[1].blueprint) for each in workload.runs_of(module)}
    return max(graphs, key=lambda each: (graphs[each].parameters, graphs[each].flops))


def has_tokens(phase: Phase) -> bool:
    """Whether it is one transformer."""
    return len(phase.runs) == 1 and tokens_of(graph_of(phase.runs[0].blueprint)).worth_cutting


def cut(phase: Phase, placement: Placement) -> tuple[Part, ...]:
    """A run joins the one that it feeds if they have the same seat. Each part comes after all that it waits for."""
    lead = placement[phase.runs[0].module]
    if isinstance(lead, Split) and lead.method == TOKENS and has_tokens(phase):
        sharing = tokens_of(graph_of(phase.runs[0].blueprint)).workers(lead.shares)
        return tuple(Part(lead[index], None, phase.runs, (), Share(lead.shares, index)) for index in sharing)

    # By the module that they feed, their seat, and their own module if that is cut by layers.
    groups: dict[tuple[str, Seat, str], list[Run]] = {}
    group_of: dict[tuple[str, Seat], tuple[str, Seat, str]] = {}  # by module and seat
    workers: dict[str, Seats] = {"": ()}
    depths = {"": 0}
    for run in phase.runs:
        own, fed = placement[run.module], workers[run.feeds]
        depths[run.module] = depths[run.feeds] + 1
        if isinstance(own, Split) and own.method == LAYERS:
            workers[run.module] = ()
            for half in (0, 1) if in_halves(phase, run) and not own.crowded else (None,):
                groups[run.feeds, ("", half), run.module] = [run]
            continue

        own = own[:1] if isinstance(own, Split) else own
        if len(own) == len(fed) == 2 and (own[0] == fed[1] or own[1] == fed[0]):
            own = own[::-1]  # so that a worker with both modules computes the same half of each
        workers[run.module] = own
        seats: list[Seat] = [(own[0], 0), (own[1], 1)] if phase.guided and len(own) == 2 else [(own[0], None)]
        for seat in seats:
            group = group_of[run.module, seat] = group_of.get((run.feeds, seat), (run.feeds, seat, ""))
            groups.setdefault(group, []).append(run)

    ranked: list[tuple[tuple[int, int], Part]] = []
    for (fed_module, (worker, half), layered), runs in sorted(groups.items(), key=lambda item: -depths[item[0][0]]):
        modules = {run.module for run in runs}
        sources = (each for _, each in ranked if each.feeds in modules and (half is None or each.half in (None, half)))
        part = Part(worker, half, tuple(runs), tuple(sources))
        if layered:  # the second half is one worker behind the first
            stages = enumerate(_in_layers(part, placement[layered]), half or 0)
            ranked += [((-depths[fed_module], turn), each) for turn, each in stages]
        else:
            ranked.append(((-depths[fed_module], 0), part))
    return tuple(part for _, part in sorted(ranked, key=lambda each: each[0]))


def in_halves(phase: Phase, run: Run) -> bool:
    """Whether a run that is cut by layers has its guidance halves in flight one behind the other."""
    cost = cost_of(graph_of(run.blueprint), phase.stage)
    return phase.guided and cost.job_flops <= MOST_JOB_WORK * cost.work.flops


def _in_layers(part: Part, seats: Seats) -> Iterator[Part]:
    assert isinstance(seats, Split)
    blocks = blocks_of(graph_of(part.runs[0].blueprint))
    for worker, (start, stop) in zip(seats, pairwise(bounds(blocks.count, seats.shares)), strict=True):
        if blocks.given(start, stop) or blocks.results(start, stop):
            yield part._replace(worker=worker, piece=Layers(start, stop, blocks.count))


def parts_of(workload: Workload, placements: Sequence[Placement]) -> list[tuple[Phase, Part]]:
    """Those of one picture on each placement, in the order they are needed."""
    return [(phase, part) for phase in workload.phases for each in placements for part in cut(phase, each)]


def blueprint_of(part: Part) -> Blueprint:
    whole = part.runs[0].blueprint
    if len(part.runs) > 1 or part.half is not None or part.sources:
        late: dict[str, Shape] = {}  # what the sources send, summed, so each is as large as its largest term
        for source in part.sources:
            for name, shape in graph_of(blueprint_of(source._replace(piece=None))).output_shapes.items():
                shape = shape._replace(n=1 if part.half is not None else shape.n if source.half is None else 2)
                late[name] = Shape(*map(max, shape, late.get(name, shape)))
        whole = Blueprint(joined, (part.runs, part.half is not None, tuple(late.items())))
    match part.piece:
        case Layers(start, stop):
            return Blueprint(layer_part, (whole, part.runs[0].module, start, stop))
        case Share(shares, number):
            return Blueprint(token_share, (whole, shares, number))
    return whole


def tries_of(part: Part) -> list[Blueprint]:
    """The graphs to try in turn until one fits. There are several only for a run that can be tiled."""
    run = part.runs[0]
    return [tile.blueprint for _, tile in run.tiling.tries(run.module)] if run.tiling else [blueprint_of(part)]
