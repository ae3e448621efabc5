"""Runs the phases of one picture, or of one tile, on the workers of one placement."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import NamedTuple, Self, cast

import numpy as np

from sdnet.cluster.failover import Failover
from sdnet.cluster.kept import KeptOutput, OutputLost, constants_among
from sdnet.cluster.loading import PlacedGraph
from sdnet.cluster.lookahead import RunAhead, Upcoming, chain_of
from sdnet.cluster.patch_pipeline import PatchPipeline
from sdnet.cluster.planner import Assignment
from sdnet.cluster.step import PartResult, result_of, run_step
from sdnet.cluster.survey import compete
from sdnet.cluster.timings import Timings
from sdnet.context import Context
from sdnet.planning import Placement
from sdnet.planning.balancing import TokenBalancer
from sdnet.planning.device import chain_length
from sdnet.planning.parts import PhasePart, TokenShare, blueprint_of, cut
from sdnet.planning.splits import ModuleSplit, WorkerNames
from sdnet.remote import KeptTensor, LacksKept, Outputs, RemoteRun, WorkerClient
from sdnet.remote.graph import Inputs
from sdnet.runs import Arrays, Blueprint, Phase, PhaseKind, Tiling
from sdnet.tiles import run_in_tiles
from sdnet_proto.errors import DoesNotFit

# The caller does not wait for a text encoder that has been this quick, and meanwhile prepares the first step.
QUICK_SECONDS = 0.1


class _UnfinishedText(NamedTuple):
    output: KeptOutput
    placed: PlacedGraph
    run: RemoteRun
    started: float  # by time.perf_counter
    kept: KeptTensor | None  # where the output will be, if it stays on the worker


def _kept_outputs(inputs: Mapping[str, object]) -> dict[str, KeptOutput]:
    return {name: value for name, value in inputs.items() if isinstance(value, KeptOutput)}


def _stage(context: Context, title: str, placed: PlacedGraph) -> AbstractContextManager[None]:
    return context.stage(title or placed.stage.name.lower(), placed.worker.name, placed.name)


def _trace(context: Context, placed: PlacedGraph, started: float, outputs: Outputs) -> None:
    if context.trace:
        now = time.perf_counter()
        start = min(started + outputs.queued_seconds, now)
        end = min(start + outputs.seconds, now)
        waits = {"waited_seconds": round(outputs.waited_seconds, 6)} if placed.graph.received else {}
        context.trace.add(placed.worker.name, "device", placed.title, start, end, **waits)


@contextmanager
def _forgetting_lost(graphs: Sequence[PlacedGraph], outputs: Iterable[KeptOutput]) -> Iterator[None]:
    """A worker does not say which tensor it lacks, so the next attempt relies on none of them."""
    try:
        yield
    except LacksKept:
        for placed in graphs:
            placed.constants.forget()
        for output in outputs:
            output.forget_kept()
        raise


class Session:
    """A lost worker is replaced inside whichever call meets the loss."""

    def __init__(self, failover: Failover, timings: Timings) -> None:
        self._failover = failover
        self._timings = timings
        self.ran: dict[str, WorkerNames] = {}  # where each module last ran
        self.used: dict[PlacedGraph, None] = {}
        self.tilings: dict[tuple[WorkerClient, str], None] = {}
        self.loading_seconds = 0.0  # the time that its runs have waited for uploads and loads, and for the text
        self.lost_old_keys = False  # the latest step was to be drawn in patches, and had to be exact
        self._patches: PatchPipeline | None = None
        self._ahead = RunAhead()
        self._balancer = TokenBalancer()
        self._cuts: dict[Hashable, list[tuple[PhasePart, Blueprint]]] = {}
        self._fastest: dict[PlacedGraph, float] = {}
        self._unfinished: _UnfinishedText | None = None
        failover.context.cancellation.attach(self._ahead.cancel)

    @property
    def assignment(self) -> Assignment:
        """Its workers now, after any failover."""
        return self._failover.assignment

    @property
    def placement(self) -> Placement:
        return self._failover.placement

    def run(self, phase: Phase, inputs: Arrays, job: Hashable = None, upcoming: Upcoming | None = None) -> Arrays:
        """Make the phase's runs once, and give the first one's outputs, in f32 or f16.

        Calls with the same `job` must have the same job inputs, which then travel and are prepared once. With
        `upcoming`, a fast card works ahead, and the next calls that pass the same function must be those that it gave.

        The output of an opaque run may be a handle, which any session takes as an input.
        """
        if tiling := phase.runs[0].tiling:
            action = partial(self._run_fitting, phase, tiling, inputs)
        elif phase.runs[0].is_opaque:
            action = partial(self._run_opaque, phase, inputs)
        elif phase.patches:
            action = partial(self._run_patches, phase, inputs, job, upcoming)
        else:
            action = partial(self._run_parts, phase, inputs, job, upcoming)
        while True:
            try:
                outputs = self._attempt(phase, action)
            except OutputLost as lost:  # which happens only once to each
                with self._waiting():
                    lost.output.make_again(self._run_here, self._failover.context.cancellation)
                continue
            self._failover.log.calls += phase.stage == PhaseKind.SAMPLING
            return outputs

    def _attempt(self, phase: Phase, action: Callable[[Context], Arrays]) -> Arrays:
        return self._failover.attempt(phase.stage, [run.module for run in phase.runs], action)

    def _run_here(self, phase: Phase, inputs: Arrays) -> Arrays:
        """Give arrays, even for an opaque run."""
        return self._attempt(phase, partial(self._run_parts, phase, inputs, None, None))

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """The time inside is no part of a step's."""
        before = self.loading_seconds
        began = time.perf_counter()
        yield
        self.loading_seconds = before + time.perf_counter() - began

    def _run_opaque(self, phase: Phase, inputs: Arrays, context: Context) -> Arrays:
        parts = self._cut(phase)
        if len(parts) > 1 or parts[0][0].piece:
            return self._run_parts(phase, inputs, None, None, context)
        [(part, placed)] = parts
        [(name, shape)] = placed.graph.output_shapes.items()
        keep = [name] if self._reads_alone(part.worker) else []
        output = KeptOutput(phase, inputs, name, shape)
        self.finish_text()
        self._make_ready(phase, [placed], context)
        if placed.latest_seconds < QUICK_SECONDS:
            started = time.perf_counter()
            given = placed.constants.substituted(inputs)
            run = placed.remote.start(given, keep=[*keep, *constants_among(given)], context=context)
            output.expect(run)
            self._unfinished = _UnfinishedText(output, placed, run, started, run.kept.get(name))
        else:
            with _forgetting_lost([placed], ()), _stage(context, phase.title, placed):
                [result] = run_step(parts, inputs, None, None, context, keep)
            self._record(context, placed, result.started, result.outputs, [placed])
            output.take(result.outputs)
        return {name: cast(np.ndarray, output)}

    def _reads_alone(self, worker: str) -> bool:
        """Whether only this worker will read the text. Fetching it for another would have to wait for a step's end."""
        request = self._failover.request
        denoiser = request.workload.denoiser
        has_other_replicas = request.workload.pictures > 1 and len(self.assignment.workers) > 1
        could_outlive_encoder = not request.may_move and not request.place.of(denoiser)
        return tuple(self.placement[denoiser]) == (worker,) and not has_other_replicas and not could_outlive_encoder

    def finish_text(self) -> None:
        """Wait for a quick text encoder that `run` left running."""
        if self._unfinished is None:
            return
        output, placed, _, started, _ = self._unfinished
        self._unfinished = None
        context = self._failover.context
        with self._waiting(), _stage(context, "", placed):
            outputs = output.wait(context.cancellation)
        if outputs is None:
            placed.constants.forget()
        else:
            placed.constants.note(output.inputs, outputs)
            self._record(context, placed, started, outputs, [placed])

    def _cut(self, phase: Phase) -> list[tuple[PhasePart, PlacedGraph]]:
        placement = self._failover.placement
        key = (phase, *(placement[run.module] for run in phase.runs))
        if (parts := self._cuts.get(key)) is None:
            parts = self._cuts[key] = [(part, blueprint_of(part)) for part in cut(phase, placement)]
        return [(part, self._failover.graph(part, blueprint, phase.stage)) for part, blueprint in parts]

    def _run_parts(
        self, phase: Phase, inputs: Arrays, job: Hashable, upcoming: Upcoming | None, context: Context
    ) -> Arrays:
        parts = self._cut(phase)
        graphs = [placed for _, placed in parts]
        has_run_before = all(placed.has_run for placed in graphs)
        if has_run_before and (early := self._inputs_behind_text(graphs, inputs)):
            results = self._step_behind_text(phase, parts, early, job, upcoming, context)
        else:
            self.finish_text()  # a load that overtook the encoder might evict its weights
            self._make_ready(phase, graphs, context)
            kept = _kept_outputs(inputs)
            reader = graphs[0].worker if len(graphs) == 1 else None
            given = {**inputs, **{name: output.value_for(reader, context) for name, output in kept.items()}}
            with _forgetting_lost(graphs, kept.values()), _stage(context, phase.title, graphs[0]):
                results = self._step(parts, given, job, upcoming, context)
        for result in results:
            self._record(context, result.placed, result.started, result.outputs, graphs)
        if isinstance(parts[0][0].piece, TokenShare) and has_run_before:
            self._balance(phase.runs[0].module, results)
        return result_of([(result.part, result.outputs) for result in results])

    def _run_patches(
        self, phase: Phase, inputs: Arrays, job: Hashable, upcoming: Upcoming | None, context: Context
    ) -> Arrays:
        """A step is exact if it is meant to be, or if any worker lacks the keys and values of the step before."""
        parts = self._cut(phase)
        graphs = [placed for _, placed in parts]
        self.finish_text()
        self._make_ready(phase, graphs, context)
        calls = list(takewhile(lambda call: call.is_stale, upcoming(2) if upcoming else ()))
        pipeline = self._patches
        with _stage(context, phase.title, graphs[0]):
            if calls and pipeline and pipeline.serves(parts, job):
                self.lost_old_keys = False
                return pipeline.step(calls[0], calls[1] if calls[1:] else None, context)
            self.lost_old_keys = bool(calls)
            if pipeline:
                pipeline.close()
            fetched = {name: output.value_for(None, context) for name, output in _kept_outputs(inputs).items()}
            lasting = self._failover.context  # since the pipeline outlasts this attempt
            self._patches = PatchPipeline(phase, parts, job, lasting, partial(_trace, lasting))
            return self._patches.exact_step(cast(Arrays, {**inputs, **fetched}), context)

    def _inputs_behind_text(self, graphs: Sequence[PlacedGraph], inputs: Arrays) -> Inputs | None:
        """The inputs of a run that reads the unfinished text where it will be kept. Any other run gets None."""
        text = self._unfinished
        if text is None or text.kept is None or [placed.worker for placed in graphs] != [text.placed.worker]:
            return None
        opaque = _kept_outputs(inputs)
        if set(opaque.values()) != {text.output}:
            return None
        return {**inputs, **dict.fromkeys(opaque, text.kept)}

    def _step_behind_text(
        self,
        phase: Phase,
        parts: Sequence[tuple[PhasePart, PlacedGraph]],
        inputs: Inputs,
        job: Hashable,
        upcoming: Upcoming | None,
        context: Context,
    ) -> list[PartResult]:
        """Queue the step while the encoder computes, so that the device does not wait for a round trip between them.

        If the step overtakes the encoder or the encoder fails, the step raises LacksKept and is attempted again.
        """
        [(_, placed)] = parts
        self._make_ready(phase, [placed], context)
        with ExitStack() as stack:

            def on_started() -> None:
                self.finish_text()
                stack.enter_context(_stage(context, phase.title, placed))

            return self._step(parts, inputs, job, upcoming, context, on_started)

    def _make_ready(self, phase: Phase, graphs: Sequence[PlacedGraph], context: Context) -> None:
        with self._waiting():
            self._failover.ready(graphs, context)
        self.used.update(dict.fromkeys(graphs))
        for run in phase.runs:
            workers = self.placement[run.module]
            is_all_used = isinstance(workers, ModuleSplit) or phase.guided  # a second worker only takes a guidance half
            self.ran[run.module] = workers if is_all_used else workers[:1]

    def _step(
        self,
        parts: Sequence[tuple[PhasePart, PlacedGraph]],
        inputs: Inputs,
        job: Hashable,
        upcoming: Upcoming | None,
        context: Context,
        on_started: Callable[[], None] = lambda: None,
    ) -> list[PartResult]:
        """A GPU that has the whole step is given a chain of steps, whose later results the next calls only read."""
        part, placed = parts[0]
        started = time.perf_counter()
        if ahead := self._ahead.take(placed, upcoming, context.cancellation):
            return [PartResult(part, placed, started, *ahead)]
        chain = None
        if upcoming and len(parts) == 1 and not part.piece and not placed.worker.device.is_cpu:
            chain = chain_of(upcoming(chain_length(placed.latest_seconds)))
        results = run_step(parts, inputs, job, chain, context, on_started=on_started)
        if chain and isinstance(run := results[0].run, RemoteRun):
            self._ahead.keep(run, placed, upcoming)
        return results

    def _record(
        self, context: Context, placed: PlacedGraph, started: float, outputs: Outputs, beside: Sequence[PlacedGraph]
    ) -> None:
        """Note the run's time. It only says how fast the device is if the run had the device to itself."""
        was_warming_up = not placed.has_run and placed.stage == PhaseKind.SAMPLING
        has_late_inputs = any(op.lifetime == "late" for op in placed.graph.inputs.values())
        may_have_waited = has_late_inputs and not placed.graph.received  # a share of the tokens reports its waits
        was_crowded = any(compete(placed.worker, other.worker) for other in beside)
        placed.has_run = True
        placed.latest_seconds = outputs.seconds
        if not (was_warming_up or may_have_waited or was_crowded):
            seconds = outputs.seconds - outputs.waited_seconds
            self._fastest[placed] = min(seconds, self._fastest.get(placed, seconds))
        _trace(context, placed, started, outputs)

    def _balance(self, module: str, results: Sequence[PartResult]) -> None:
        failover = self._failover
        split = self.placement[module]
        assert isinstance(split, ModuleSplit)
        if len(results) < len(split):  # a sequence too short to give everybody a token
            return
        busy = [each.outputs.seconds - each.outputs.waited_seconds for each in results]
        seconds = time.perf_counter() - results[0].started - max(each.outputs.queued_seconds for each in results)
        workload = failover.request.workload
        calls = max(workload.calls * workload.pictures - failover.log.calls, workload.calls)  # or the next picture's
        if names := self._balancer.better(split, busy, seconds, calls, may_end=not failover.is_asked_for(module)):
            why = (
                "the workers' speeds differ" if len(names) > 1 else "the links cost more than sharing the tokens saves"
            )
            failover.reshare(module, names, why)

    def _run_fitting(self, phase: Phase, tiling: Tiling, inputs: Arrays, context: Context) -> Arrays:
        """Run the VAE whole if that fits and tiles were not asked for, or else in the largest tiles that fit."""
        refusals: list[DoesNotFit] = []
        for side, run in tiling.tries(phase.runs[0].module):
            try:
                if side is None:
                    return self._run_parts(Phase(phase.stage, (run,)), inputs, None, None, context)
                outputs = self._run_tiles(Phase(phase.stage, (run,)), side, tiling.scales, inputs, context)
            except DoesNotFit as refusal:
                refusals.append(refusal)
                continue
            worker = self._failover.assignment.workers[self._failover.placement[run.module][0]]
            measure = f"{tiling.action} in blended tiles of {side * max(tiling.scales)} pixels"
            if (worker, measure) not in self.tilings:
                self.tilings[worker, measure] = None
                why = f"since {refusals[0]}" if refusals else "as asked"
                context.events.decision(worker.name, f"{measure}, {why}", bool(refusals))
            return outputs
        raise refusals[-1]

    def _run_tiles(self, phase: Phase, side: int, scales: tuple[int, int], inputs: Arrays, context: Context) -> Arrays:
        [(input_name, x)] = inputs.items()
        [(_, placed)] = self._cut(phase)
        [output_name] = placed.graph.outputs

        def run(area: np.ndarray) -> np.ndarray:
            return self._run_parts(phase, {input_name: area}, None, None, context)[output_name]

        return {output_name: run_in_tiles(run, x, side, scales, partial(context.progress, placed.worker.name, "tiles"))}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what still runs, and note how long the graphs took. They stay loaded on the workers."""
        self._failover.cancel()
        if self._unfinished:
            self._unfinished.run.cancel()
        while self._fastest:
            placed, seconds = self._fastest.popitem()
            if placed.report and not placed.report.streamed_bytes:
                dtype = self._failover.request.options.dtype
                self._timings.note_run(placed.worker, dtype, placed.graph, placed.stage, seconds)
