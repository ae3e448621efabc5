"""Runs one step: the parts of a phase on their workers, with the outputs of each relayed to the parts that read them.

The same code serves a whole graph, guidance halves, a ControlNet on another worker, layers (pipeline parallel) and
shares of the tokens (sequence parallel). They differ only in when a part may start.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sdnet.cluster.kept import constants_among
from sdnet.cluster.loading import PlacedGraph
from sdnet.context import Context
from sdnet.planning.parts import PhasePart, TokenShare
from sdnet.planning.pipeline_parallel import is_carried
from sdnet.planning.sequence_parallel import tokens_of
from sdnet.remote import KeptTensor, Outputs, RemoteRun, ShareRun
from sdnet.remote.graph import Inputs
from sdnet.runs import Arrays, graph_of
from sdnet.threads import all_or_none
from sdnet_proto.chain import Chain
from sdnet_proto.wire import Message

_HALF_MAX = float(np.finfo(np.float16).max)


class PartResult(NamedTuple):
    part: PhasePart
    placed: PlacedGraph
    started: float  # by time.perf_counter
    outputs: Outputs
    run: RemoteRun | ShareRun  # a run with a chain has further results to give


def run_step(
    parts: Sequence[tuple[PhasePart, PlacedGraph]],
    inputs: Inputs,
    job: Hashable,
    chain: Chain | None,
    context: Context,
    keep: Collection[str] = (),
    on_started: Callable[[], None] = lambda: None,
) -> list[PartResult]:
    """The parts are in an order in which each comes after those that it reads from.

    The outputs named in `keep` stay on their worker. `on_started` is called before any result is awaited.
    """
    is_cut = any(part.piece for part, _ in parts)
    runs = [_PartRun(part, placed, inputs, job, chain, context, keep) for part, placed in parts]
    for run in runs:
        run.connect(runs, waits_for_all=is_cut)
    try:
        for run in runs:
            if not run.awaited:
                run.start()
        on_started()
        if is_cut:
            return all_or_none(_PartRun.finish, runs, context.cancellation.cancel)
        # Whole graphs are followed on this thread, since a fast card's step is over before another thread would wake.
        return [run.finish() for run in runs]
    finally:
        for run in runs:
            run.close()


class _PartRun:
    """One part's run, with the values that other parts send to it."""

    def __init__(
        self,
        part: PhasePart,
        placed: PlacedGraph,
        inputs: Inputs,
        job: Hashable,
        chain: Chain | None,
        context: Context,
        keep: Collection[str],
    ) -> None:
        self.part = part
        self.placed = placed
        self.awaited: set[str] = set()  # the inputs without which it may not start
        self._inputs = placed.constants.substituted(_inputs_of(part, placed, inputs))
        self._job = None if job is None else (job, part.half)
        self._chain = chain
        self._keep = [*keep, *constants_among(self._inputs)]
        self._context = context
        self._peers: Sequence[_PartRun] = ()
        self._readers: dict[str, list[_PartRun]] = {}  # by the name of an output
        self._terms: dict[str, dict[PhasePart, np.ndarray | None]] = {}  # by the name of an input, then by its source
        self._changed = threading.Condition()
        self._run: RemoteRun | ShareRun | None = None
        self._started = 0.0
        self._finished = False

    def connect(self, runs: Sequence[_PartRun], waits_for_all: bool) -> None:
        """Find the source of each input that another part computes.

        A part of the layers waits for all of them, so that until then its worker serves other halves and pictures. Any
        other part starts at once and takes them as late inputs, unless their source is on its own worker. It could then
        reach the device first, and hold it while it waits for the source.
        """
        self._peers = runs
        if isinstance(self.part.piece, TokenShare):
            return
        for source in runs:
            if source is self:
                continue
            for name in source.placed.graph.outputs.keys() & self.placed.graph.inputs.keys():
                if supplies(source.part, self.part, name):
                    source._readers.setdefault(name, []).append(self)
                    self._terms.setdefault(name, {})[source.part] = None
                    if waits_for_all or source.part.worker == self.part.worker:
                        self.awaited.add(name)

    def start(self) -> None:
        self._started = time.perf_counter()
        remote = self.placed.remote
        if isinstance(piece := self.part.piece, TokenShare):
            tokens = tokens_of(graph_of(self.part.runs[0].blueprint), piece.sends_inputs)
            packed = tokens.packable_outputs(self.placed.graph) if self.part.eight_bit else []
            self._run = ShareRun(remote, self._inputs, self._job, packed, self._context)
        else:
            half = bool(self._readers)  # values for other parts travel in f16 where they were computed in bf16
            self._run = remote.start(
                self._inputs, self._job, half=half, keep=self._keep, chain=self._chain, context=self._context
            )

    def finish(self) -> PartResult:
        if self._run is None:
            self._wait_for_inputs()
            self.start()
        assert self._run is not None
        if isinstance(self._run, ShareRun):
            outputs = self._run.result(self._pass_to_shares)
        else:
            outputs = self._run.result(self._pass_to_readers if self._readers else None)
        self._finished = True
        self.placed.constants.note(self._inputs, outputs)
        return PartResult(self.part, self.placed, self._started, outputs, self._run)

    def close(self) -> None:
        if isinstance(self._run, ShareRun):
            self._run.close()
        elif self._run and not self._finished:
            self._run.cancel()
        self._peers = ()  # which frees the tensors without waiting for the garbage collector

    def _wait_for_inputs(self) -> None:
        cancellation = self._context.cancellation
        with cancellation.attached(self._wake), self._changed:
            self._changed.wait_for(lambda: not self.awaited or cancellation.cancelled)
        cancellation.check()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _pass_to_shares(self, frame: Message) -> None:
        for peer in self._peers:
            assert isinstance(peer._run, ShareRun)
            peer._run.offer(frame)

    def _pass_to_readers(self, name: str, value: np.ndarray) -> None:
        for reader in self._readers.get(name, ()):
            reader._receive(self.part, name, value)

    def _receive(self, source: PhasePart, name: str, value: np.ndarray) -> None:
        """Several sources' values are summed here, so that the link to this worker carries only one set."""
        with self._changed:
            self._terms[name][source] = value
            terms = [(part, term) for part, term in self._terms[name].items() if term is not None]
            if len(terms) < len(self._terms[name]):
                return
            del self._terms[name]
            total = summed(self.part, self.placed.graph.inputs[name].dims, terms)
            if isinstance(self._run, RemoteRun):
                self._run.supply({name: total})
            else:
                self._inputs[name] = total
                self.awaited.discard(name)
                self._changed.notify_all()


def supplies(source: PhasePart, part: PhasePart, name: str) -> bool:
    """Whether the output of `source` with this name is an input of `part`."""
    if is_carried(name, source.runs[0].module):
        return part.follows(source)
    return source in part.sources


def _inputs_of(part: PhasePart, placed: PlacedGraph, inputs: Inputs) -> dict[str, np.ndarray | KeptTensor]:
    """The inputs that the part's graph reads. Of a batch of two, it takes the part's guidance half."""
    own = {name: inputs[name] for name in placed.graph.inputs if name in inputs}
    if part.half is None:
        return own
    halves = {name: value for name, value in own.items() if isinstance(value, np.ndarray) and len(value) == 2}
    return own | {name: value[part.half : part.half + 1] for name, value in halves.items()}


def summed(part: PhasePart, shape: tuple[int, ...], terms: Sequence[tuple[PhasePart, np.ndarray]]) -> np.ndarray:
    """Add up what several sources give for one input of `part`. Either side may hold only one guidance half."""
    placed = []
    for source, value in terms:
        rows = slice(None)
        if part.half is not None and len(value) == 2:
            value = value[part.half : part.half + 1]
        elif part.half is None and source.half is not None:
            rows = slice(source.half, source.half + 1)
        placed.append((rows, value))
    if len(placed) == 1 and placed[0][1].shape == shape:
        return placed[0][1]
    total = np.zeros(shape, np.float32)
    for rows, value in placed:
        total[rows] += value
    fits_half = all(value.dtype == np.float16 for _, value in placed) and np.abs(total).max() <= _HALF_MAX
    return total.astype(np.float16) if fits_half else total


def result_of(results: Sequence[tuple[PhasePart, Arrays]]) -> Arrays:
    """Put the outputs of a phase together from those of its parts."""
    halves: dict[int, dict[str, np.ndarray]] = {}
    for part, outputs in results:
        if not part.feeds:
            own = {name: value for name, value in outputs.items() if not is_carried(name, part.runs[0].module)}
            halves.setdefault(part.half or 0, {}).update(own)
    if len(halves) == 1:
        return halves[0]
    return {name: np.concatenate([first, halves[1][name]]) for name, first in halves[0].items()}
