"""Where a model family and the cluster meet. A family describes a picture in these types, and the cluster runs them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial, wraps
from typing import NamedTuple, ParamSpec

import numpy as np
from cachetools import LRUCache, cached
from cachetools.keys import hashkey

from sdnet_proto.graph import Graph
from sdnet_proto.graph_cache import GraphCache
from sdnet_proto.sizes import MIB

P = ParamSpec("P")

Arrays = Mapping[str, np.ndarray]  # by the names of a graph's inputs or outputs

LARGEST_TILE, SMALLEST_TILE = 64, 8  # latent cells to a side
CONSTANT_BYTES_KEPT = 64 * MIB


class OpaqueOutput:
    """Stands in `Arrays` for an output that the family only passes on to the denoiser. Its values may be elsewhere."""

    shape: tuple[int, ...]


class ConstantInput(np.ndarray):
    """A read-only input that many pictures share, so that a worker may keep it."""


_constants: LRUCache[Hashable, np.ndarray] = LRUCache(CONSTANT_BYTES_KEPT, getsizeof=lambda array: array.nbytes)
_constants_lock = threading.Lock()


def constant(compute: Callable[P, np.ndarray]) -> Callable[P, np.ndarray]:
    """Decorates a function of hashable arguments, so that it gives the same `ConstantInput` for the same arguments."""

    @cached(_constants, partial(hashkey, compute), _constants_lock)
    @wraps(compute)
    def computed_once(*arguments: P.args, **keywords: P.kwargs) -> np.ndarray:
        array = np.ascontiguousarray(compute(*arguments, **keywords)).view(ConstantInput)
        array.flags.writeable = False
        return array

    return computed_once


class Blueprint(NamedTuple):
    """A graph that is not built yet. Equal blueprints give equal graphs, so graphs are cached under them."""

    build: Callable[..., Graph]
    arguments: tuple[Hashable, ...] = ()

    def given(self, *more: Hashable) -> Blueprint:
        return Blueprint(self.build, (*self.arguments, *more))


_graphs: GraphCache[Blueprint, Graph] = GraphCache()
_graphs_lock = threading.Lock()


def graph_of(blueprint: Blueprint) -> Graph:
    with _graphs_lock:
        graph = _graphs.use(blueprint)
    if graph is None:
        graph = blueprint.build(*blueprint.arguments)  # slow, and it may need other graphs, so outside the lock
        with _graphs_lock:
            _graphs.put(blueprint, graph, graph)
    return graph


class Tiling(NamedTuple):
    """Of a graph from one input to one output over the same area, which can therefore run in overlapping tiles."""

    blueprint: Blueprint  # it still needs the rows and columns, in latent cells
    rows: int
    columns: int
    scales: tuple[int, int]  # positions to the side of a cell, in the input and in the output
    action: str  # for messages, such as "the VAE decodes"
    asked: bool = False  # otherwise tiles are used only where the whole does not fit

    def run(self, module: str) -> Run:
        return Run(module, self.blueprint.given(self.rows, self.columns), tiling=self)

    def tries(self, module: str) -> Iterator[tuple[int | None, Run]]:
        """Ever smaller tiles, each with its side. None is the whole area."""
        side = LARGEST_TILE
        while side >= max(self.rows, self.columns):
            side //= 2
        if not self.asked or side < SMALLEST_TILE:
            yield None, Run(module, self.blueprint.given(self.rows, self.columns))
        while side >= SMALLEST_TILE:
            yield side, Run(module, self.blueprint.given(min(self.rows, side), min(self.columns, side)))
            side //= 2


class Run(NamedTuple):
    """One module's graph within a phase. Runs that name the same input share it.

    A run that `feeds` another module gives that module's late inputs, name for name. Several runs' values are summed.
    """

    module: str
    blueprint: Blueprint
    feeds: str = ""
    tiling: Tiling | None = None  # only for a run that is alone in its phase
    is_opaque: bool = False  # its one output goes to the denoiser unread, so a runner may give an `OpaqueOutput`


class PhaseKind(IntEnum):
    """In the order that a picture goes through them. The numbers are stored with timings."""

    TEXT, ENCODE, SAMPLING, DECODE = range(4)


class Phase(NamedTuple):
    """Runs that are made together, such as those of one sampling step, and how often a picture makes them."""

    stage: PhaseKind
    runs: tuple[Run, ...]  # the first gives the result, and each other feeds one before it
    calls: int = 1
    guided: bool = False  # a batch of two is the guidance halves, which two workers may share
    title: str = ""  # for events and reports, where the name of its stage would mislead
    patches: int = 0  # It is drawn in so many patches, which attend to each other's keys and values of the last call.
    stale_calls: int = 0  # those of the calls that would do so; the others are exact


# Makes a phase's runs once. Its outputs are f32, or f16 where the device computed in that.
Runner = Callable[[Phase, Arrays], Arrays]


@dataclass(frozen=True)
class Workload:
    """What a batch of pictures will run, to plan and to load ahead. A phase that is not listed loads on demand."""

    label: str  # the model's
    modules: tuple[str, ...]  # all that get a worker, in the order of reports
    stepping: tuple[str, ...]  # those that take part in sampling steps, the denoiser first
    phases: tuple[Phase, ...]  # of one picture, in order
    pictures: int = 1  # more of them justify a longer upload, and may be drawn side by side
    steady_state: bool = False  # forecast a long run of pictures, each with its own prompt, on one replica
    avoids_streaming: bool = False  # the model's type was chosen for what the devices hold, alone or together
    may_round: bool = True  # no type is forced, so products on coarse weights round their inputs to 8 bits

    @property
    def denoiser(self) -> str:
        return self.stepping[0]

    @property
    def guided(self) -> bool:
        return any(phase.guided for phase in self.phases)

    @property
    def in_patches(self) -> bool:
        return any(phase.patches for phase in self.phases)

    def runs_of(self, module: str) -> list[tuple[Phase, Run]]:
        return [(phase, run) for phase in self.phases for run in phase.runs if run.module == module]

    @property
    def calls(self) -> int:
        """Of the denoiser, in one picture."""
        return sum(phase.calls for phase in self.phases if phase.stage == PhaseKind.SAMPLING)

    def stepping_workers(self, placement: Mapping[str, tuple[str, ...]]) -> set[str]:
        return {name for module in self.stepping for name in placement[module]}

    def after(self, calls: int) -> Workload:
        """Roughly what is left once the denoiser has been called so many times."""
        each = self.calls
        if not calls or self.pictures - calls // max(each, 1) > 1:
            return replace(self, pictures=self.pictures - calls // max(each, 1))
        calls, left = calls - each * (self.pictures - 1), []
        for phase in self.phases:
            if phase.stage == PhaseKind.DECODE:
                left.append(phase)
            elif phase.stage == PhaseKind.SAMPLING:
                if calls < phase.calls:
                    left.append(phase._replace(calls=phase.calls - max(calls, 0)))
                calls -= phase.calls
        return replace(self, phases=tuple(left), pictures=1)
