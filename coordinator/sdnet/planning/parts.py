"""Cuts a phase into parts for a placement, and builds the graph of each part.

A part is one graph on one worker. Forecasts and real sessions use the same parts. The graphs are rewrites of the
networks' own, so no network has to know that it is joined to another or cut into guidance halves (CFG parallel).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from sdnet.planning.cost import cost_of
from sdnet.planning.patch_parallel import patched_graph, patches_of
from sdnet.planning.pipeline_parallel import block_range_graph, blocks_of, late_input_name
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
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Node, Value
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


def join_runs(runs: Sequence[Run], halved: bool, late: Iterable[tuple[str, Shape]] = ()) -> Graph:
    """Build one graph from several runs, or with `halved` from one guidance half of them.

    Runs that feed each other are connected, and the outputs of the rest are summed. `late` has the shapes of what other
    workers feed these runs.
    """
    joiner = _RunJoiner(runs, halved, dict(late))
    return joiner.builder.finish(**joiner.outputs_for(runs[0].feeds))


def _add(x: Value, term: Value) -> Value:
    """A term that is one vector is added at every position."""
    return x + term if term.shape[1:] == x.shape[1:] else x.builder.shift(x, term)


def _total(terms: Iterable[Value]) -> Value:
    return reduce(_add, sorted(terms, key=lambda term: -term.shape.pixels))


class _RunJoiner:
    def __init__(self, runs: Sequence[Run], halved: bool, late: dict[str, Shape]) -> None:
        self.builder = Builder("")
        self._runs = runs
        self._halved = halved
        self._late = late
        self._inputs: dict[str, Value] = {}

    def outputs_for(self, module: str) -> dict[str, Value]:
        """Copy the runs that feed `module`, and sum their outputs by name."""
        terms: dict[str, list[Value]] = {}
        for run in self._runs:
            if run.feeds == module:
                for name, value in self._copy_run(run).items():
                    terms.setdefault(name, []).append(value)
        return {name: _total(each) for name, each in terms.items()}

    def _copy_run(self, run: Run) -> dict[str, Value]:
        graph = graph_of(run.blueprint)
        nodes = graph.nodes
        values: dict[int, Value] = {}
        # For each node that adds a late input to a value, this has the position of that value, and the input.
        additions = {
            position: (node.inputs[0], nodes[node.inputs[1]])
            for position, node in enumerate(nodes)
            if isinstance(node.op, ops.Add)
            and late_input_name(nodes[node.inputs[1]])
            and not late_input_name(nodes[node.inputs[0]])
        }
        local: dict[str, Value] | None = None
        added_early: dict[int, Value] = {}
        for position, node in enumerate(nodes):
            for _ in range(graph.blocks.count(position)):
                self.builder.begin_block()
            if late_input_name(node):
                continue
            if local is None and any(late_input_name(nodes[source]) for source in node.inputs):
                # To save memory, the feeding runs come as late as they can, and their outputs are added at once.
                local = self.outputs_for(run.module)
                for at, (target, fed) in additions.items():
                    if target in values and (term := local.get(late_input_name(fed))):
                        added_early[at] = _add(values[target], term)
            self.builder.module = node.module
            if position in additions:
                target, fed = additions[position]
                terms = self._terms(fed, local or {})
                if position in added_early:
                    values[position] = reduce(_add, terms[1:], added_early[position])
                else:
                    values[position] = reduce(_add, terms, values[target])
            else:
                inputs = [values.get(i) or _total(self._terms(nodes[i], local or {})) for i in node.inputs]
                values[position] = self._copy_node(node, inputs)
        return {name: values[position] for name, position in graph.outputs.items()}

    def _terms(self, fed: Node, local: dict[str, Value]) -> list[Value]:
        """Return the terms of a late input: the value from this graph's runs, and then the one from other workers."""
        name = late_input_name(fed)
        terms = [local[name]] if name in local else []
        if name in self._late:
            terms.append(self._input(name, self._late[name], "late"))
        return terms or [self._copy_node(fed, [])]

    def _input(self, name: str, shape: Shape, lifetime: str) -> Value:
        if name not in self._inputs:
            self._inputs[name] = self.builder.input(name, shape, lifetime)
        return self._inputs[name]

    def _copy_node(self, node: Node, inputs: list[Value]) -> Value:
        b = self.builder
        op = node.op
        if isinstance(op, ops.Input):
            return self._input(op.name, node.shape._replace(n=1) if self._halved else node.shape, op.lifetime)
        if isinstance(op, ops.Repeat):
            return inputs[0] if self._halved else b.repeat(inputs[0], op.times)
        if len(inputs) > 1 and not op.rule([x.shape for x in inputs], [weight.shape for weight in node.weights]):
            inputs = b.same_batch(*inputs)  # Two guidance halves have fed a batch of two where the run expects one.
        return b.apply(op, *inputs, weights=node.weights)
