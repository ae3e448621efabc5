"""Cuts a phase into parts for a placement, and builds the graph of each part.

A part is one graph on one worker. Forecasts and real sessions use the same parts. The graphs are rewrites of the
networks' own, so no network has to know that it is joined to another or cut into guidance halves (CFG parallel).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from sdnet.planning.cost import cost_of
from sdnet.planning.joining import join_runs
from sdnet.planning.patch_parallel import patched_graph, patches_of
from sdnet.planning.pipeline_parallel import block_range_graph, blocks_of
from sdnet.planning.sequence_parallel import token_share_graph, tokens_of
from sdnet.planning.splits import (
    LAYERS,
    PATCHES,
    TOKENS,
    ModuleSplit,
    Placement,
    WorkerNames,
    blocks_text,
    bounds,
    tokens_text,
)
from sdnet.runs import Blueprint, Phase, Run, Workload, graph_of
from sdnet_proto.ops import Shape

# Guidance halves that take turns on a worker each repeat the nodes that should run once for a job. So they are sent
# separately only if those nodes are at most this share of a step's work.
MOST_JOB_WORK = 0.25


class BlockRange(NamedTuple):
    """The blocks of a graph that one worker has in a split by layers or by patches."""

    start: int
    stop: int
    blocks: int  # of the whole graph
    patches: int = 0

    def __str__(self) -> str:
        return blocks_text(self.start, self.stop, self.blocks)


class TokenShare(NamedTuple):
    """The tokens that one worker has in a split by tokens. `number` is its index in `shares`."""

    shares: tuple[int, ...]
    number: int
    sends_inputs: bool = False
    chunks: int = 1

    def __str__(self) -> str:
        return tokens_text(self.shares, self.number)


GraphSlice = BlockRange | TokenShare | None  # None stands for the whole graph.


class PartKey(NamedTuple):
    """It is equal for parts that do the same work, whichever worker they are on."""

    runs: tuple[Run, ...]
    halved: bool = False
    piece: GraphSlice = None


class PhasePart(NamedTuple):
    """What one worker computes, as one graph, in each call of a phase."""

    worker: str
    half: int | None  # the guidance half, or None for both
    runs: tuple[Run, ...]  # in the phase's order
    sources: tuple[PhasePart, ...] = ()  # the other modules' parts that feed its runs
    piece: GraphSlice = None  # A part that has a slice has only one run.
    eight_bit: bool = False  # what it sends to other slices may be rounded

    @property
    def feeds(self) -> str:
        """The module that its outputs go to. It is empty if they are the phase's result."""
        return self.runs[0].feeds

    @property
    def key(self) -> PartKey:
        return PartKey(self.runs, self.half is not None, self.piece)

    def follows(self, other: PhasePart) -> bool:
        """Whether it has later layers of the same run and half."""
        if not (isinstance(self.piece, BlockRange) and isinstance(other.piece, BlockRange)):
            return False
        return other.piece.stop <= self.piece.start and (other.half, other.runs) == (self.half, self.runs)


def main_run(workload: Workload, module: str) -> tuple[Phase, Run]:
    """Return the module's largest run. The shares of a split by layers count that run's blocks."""

    def size(found: tuple[Phase, Run]) -> tuple[int, int]:
        graph = graph_of(found[1].blueprint)
        return graph.parameters, graph.flops

    return max(workload.runs_of(module), key=size)


def has_tokens(phase: Phase) -> bool:
    """Whether the phase is a single transformer, which can be split by tokens."""
    return len(phase.runs) == 1 and tokens_of(graph_of(phase.runs[0].blueprint)).worth_cutting


def has_patches(phase: Phase) -> bool:
    """Whether the phase is a single transformer, which can be drawn in patches."""
    return len(phase.runs) == 1 and patches_of(graph_of(phase.runs[0].blueprint)).worth_cutting


def in_patches(phase: Phase, patches: int) -> Phase:
    """Return the phase with so many patches, or with as many as its latent has room for."""
    return phase._replace(patches=min(patches, patches_of(graph_of(phase.runs[0].blueprint)).most_patches))


def cut(phase: Phase, placement: Placement) -> tuple[PhasePart, ...]:
    """Return the phase's parts. Each one comes after all those that it waits for."""
    lead = placement[phase.runs[0].module]
    if isinstance(lead, ModuleSplit) and lead.method == TOKENS and has_tokens(phase):
        return _in_tokens(phase, lead)
    if phase.patches:  # One worker computes the same patches as several would.
        split = lead if isinstance(lead, ModuleSplit) and lead.method == PATCHES else ModuleSplit(lead[:1])
        whole = PhasePart("", None, phase.runs, eight_bit=split.transfer.eight_bit)
        return tuple(_in_layers(whole, split, phase.patches))

    depths = {"": 0}  # by module, how many runs its outputs pass through on their way to the result
    for run in phase.runs:
        depths[run.module] = depths[run.feeds] + 1
    groups = _group_runs(phase, placement)

    ranked: list[tuple[tuple[int, int], PhasePart]] = []
    for group in sorted(groups, key=lambda group: -depths[group.feeds]):
        half = group.half
        modules = {run.module for run in groups[group]}
        sources = (each for _, each in ranked if each.feeds in modules and (half is None or each.half in (None, half)))
        part = PhasePart(group.worker, half, tuple(groups[group]), tuple(sources))
        level = -depths[group.feeds]
        if group.layered_module:
            # The second guidance half follows one worker behind the first.
            ranges = enumerate(_in_layers(part, placement[group.layered_module]), half or 0)
            ranked += [((level, order), each) for order, each in ranges]
        else:
            ranked.append(((level, 0), part))
    return tuple(part for _, part in sorted(ranked, key=lambda each: each[0]))


def _in_tokens(phase: Phase, split: ModuleSplit) -> tuple[PhasePart, ...]:
    eight_bit, sends_inputs, chunks = split.transfer
    sharing = tokens_of(graph_of(phase.runs[0].blueprint), sends_inputs).workers(split.shares, chunks)
    pieces = (TokenShare(split.shares, index, sends_inputs, chunks) for index in sharing)
    return tuple(PhasePart(split[piece.number], None, phase.runs, (), piece, eight_bit) for piece in pieces)


class _RunGroup(NamedTuple):
    """The key of runs that are joined into one graph. A module that is cut by layers has no single worker."""

    feeds: str
    worker: str
    half: int | None
    layered_module: str = ""


def _group_runs(phase: Phase, placement: Placement) -> dict[_RunGroup, list[Run]]:
    """A run joins the run that it feeds, if they have the same worker and the same guidance half."""
    groups: dict[_RunGroup, list[Run]] = {}
    group_of: dict[tuple[str, str, int | None], _RunGroup] = {}  # by module, worker and half
    workers_of: dict[str, WorkerNames] = {"": ()}
    for run in phase.runs:
        own = placement[run.module]
        if isinstance(own, ModuleSplit) and own.method == LAYERS:
            workers_of[run.module] = ()
            halves = (0, 1) if in_halves(phase, run) and not own.crowded else (None,)
            for half in halves:
                groups[_RunGroup(run.feeds, "", half, run.module)] = [run]
            continue

        if isinstance(own, ModuleSplit):
            own = own[:1]
        fed = workers_of[run.feeds]
        if len(own) == len(fed) == 2 and (own[0] == fed[1] or own[1] == fed[0]):
            own = own[::-1]  # A worker that has both modules then computes the same half of each.
        workers_of[run.module] = own
        halves = (0, 1) if phase.guided and len(own) == 2 else (None,)
        for half in halves:
            worker = own[half or 0]
            group = group_of.get((run.feeds, worker, half)) or _RunGroup(run.feeds, worker, half)
            group_of[run.module, worker, half] = group
            groups.setdefault(group, []).append(run)
    return groups


def in_halves(phase: Phase, run: Run) -> bool:
    """Whether a run that is cut by layers may send its guidance halves through the workers one after the other."""
    cost = cost_of(graph_of(run.blueprint), phase.stage)
    return phase.guided and cost.job_flops <= MOST_JOB_WORK * cost.work.flops


def _in_layers(part: PhasePart, workers: WorkerNames, patches: int = 0) -> Iterator[PhasePart]:
    assert isinstance(workers, ModuleSplit)
    blocks = blocks_of(graph_of(part.runs[0].blueprint))
    for worker, (start, stop) in zip(workers, pairwise(bounds(blocks.count, workers.shares)), strict=True):
        if blocks.given(start, stop) or blocks.results(start, stop):
            yield part._replace(worker=worker, piece=BlockRange(start, stop, blocks.count, patches))


def parts_of(workload: Workload, placements: Sequence[Placement]) -> list[tuple[Phase, PhasePart]]:
    """Return the parts of one picture on each placement, in the order in which they are needed."""
    return [(phase, part) for phase in workload.phases for each in placements for part in cut(phase, each)]


def _late_shapes(part: PhasePart) -> dict[str, Shape]:
    """Return the shapes of what a part's sources send it. Those are summed, so each is as large as its largest term."""
    shapes: dict[str, Shape] = {}
    for source in part.sources:
        for name, shape in graph_of(blueprint_of(source._replace(piece=None))).output_shapes.items():
            if part.half is not None:
                shape = shape._replace(n=1)
            elif source.half is not None:
                shape = shape._replace(n=2)
            shapes[name] = Shape(*map(max, shape, shapes.get(name, shape)))
    return shapes


def blueprint_of(part: PhasePart) -> Blueprint:
    whole = part.runs[0].blueprint
    if len(part.runs) > 1 or part.half is not None or part.sources:
        whole = Blueprint(join_runs, (part.runs, part.half is not None, tuple(_late_shapes(part).items())))
    match part.piece:
        case BlockRange(start, stop, _, patches):
            if patches > 1:  # A single patch is the whole picture, and needs no old keys.
                whole = Blueprint(patched_graph, (whole, patches))
            return Blueprint(block_range_graph, (whole, part.runs[0].module, start, stop))
        case TokenShare():
            return Blueprint(token_share_graph, (whole, *part.piece))
    return whole


def blueprints_to_try(part: PhasePart) -> list[Blueprint]:
    """Return the graphs to try in turn until one fits. There are several only for a run that can be tiled."""
    run = part.runs[0]
    return [tile.blueprint for _, tile in run.tiling.tries(run.module)] if run.tiling else [blueprint_of(part)]
