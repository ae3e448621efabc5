"""One picture, or one batch of them, on the cluster."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from sdnet.cluster.failover import Failover
from sdnet.cluster.lookahead import RunAhead, Upcoming, chain_of
from sdnet.cluster.relay import Relay, Turn
from sdnet.cluster.survey import compete
from sdnet.cluster.tiling import tiled
from sdnet.cluster.timings import Timings
from sdnet.cluster.warm import Caller, WarmGraph
from sdnet.planning import Plan
from sdnet.planning.cost import cost_of
from sdnet.planning.cuts import Part, blueprint_of, cut
from sdnet.planning.device import chain_length
from sdnet.planning.place import by_public_name
from sdnet.remote import Outputs, WorkerClient
from sdnet.runs import Arrays, Blueprint, Phase, Stage, Tiling
from sdnet_proto.errors import DoesNotFit
from sdnet_proto.halves import widened


class Session:
    """A lost worker is replaced inside whichever call meets the loss."""

    def __init__(self, failover: Failover, timings: Timings) -> None:
        self._failover, self._timings = failover, timings
        self._ahead = RunAhead()
        self._cuts: dict[Hashable, list[tuple[Part, Blueprint]]] = {}
        self._ran: dict[str, tuple[str, ...]] = {}  # where each module last ran
        self._used: dict[WarmGraph, None] = {}
        self._fastest: dict[WarmGraph, float] = {}
        self._tilings: dict[tuple[WorkerClient, str], None] = {}

    @property
    def plan(self) -> Plan:
        return self._failover.assignment.plan

    def run(self, phase: Phase, inputs: Arrays, job: Hashable = None, upcoming: Upcoming | None = None) -> Arrays:
        """Make the phase's runs once, and give the first one's outputs, in f32 or f16.

        Calls with the same `job` must have the same job inputs, which then travel and are prepared once. With
        `upcoming`, a fast card works ahead, and the next calls that pass the same function must be those that it gave.
        """
        tiling = phase.runs[0].tiling
        action = (
            partial(self._run_fitting, phase, tiling, inputs)
            if tiling
            else partial(self._run_parts, phase, inputs, job, upcoming)
        )
        outputs = self._failover.attempt(phase.stage, [run.module for run in phase.runs], action)
        self._failover.calls_done += phase.stage == Stage.SAMPLING
        return outputs

    def _cut(self, phase: Phase) -> list[tuple[Part, WarmGraph]]:
        placement = self._failover.placement
        key = (phase, *(placement[run.module] for run in phase.runs))
        if (parts := self._cuts.get(key)) is None:
            parts = self._cuts[key] = [(part, blueprint_of(part)) for part in cut(phase, placement)]
        return [(part, self._failover.graph(part.worker, blueprint, phase.stage)) for part, blueprint in parts]

    def _run_parts(
        self, phase: Phase, inputs: Arrays, job: Hashable, upcoming: Upcoming | None, caller: Caller
    ) -> Arrays:
        parts = self._cut(phase)
        graphs = [warm for _, warm in parts]
        self._failover.ready(graphs, caller)
        self._used.update(dict.fromkeys(graphs))
        self._ran.update({run.module: self._failover.placement[run.module][: 1 + phase.guided] for run in phase.runs})
        sent, first = time.perf_counter(), graphs[0]
        if outputs := self._ahead.take(first, upcoming, caller.cancel):
            self._record(caller, first, graphs, sent, outputs)
            return outputs

        chain = None
        if upcoming and len(parts) == 1 and not first.worker.device.is_cpu:
            chain = chain_of(upcoming(chain_length(first.latest_seconds)))
        turns: list[Turn] = []
        results: list[Outputs] = []
        try:
            for part, warm in parts:
                given, key = _inputs_of(part, warm, inputs), None if job is None else (job, part.half)
                start = partial(warm.remote.start, given, key, half=bool(part.feeds), chain=chain, **caller.keywords)
                turns.append(Turn(part, warm, start))
            relay = Relay(turns)
            for turn in turns:
                results.append(turn.started().result(partial(relay.add, turn.part) if turn.part.feeds else None))
                self._ahead.keep(turn.started(), turn.warm, upcoming)
                self._record(caller, turn.warm, graphs, sent, results[-1])
        finally:
            for unread in turns[len(results) :]:
                unread.cancel()
        halves = [result for (part, _), result in zip(parts, results, strict=True) if not part.feeds]
        return (
            halves[0] if len(halves) == 1 else {name: np.concatenate([h[name] for h in halves]) for name in halves[0]}
        )

    def _record(
        self, caller: Caller, warm: WarmGraph, beside: Sequence[WarmGraph], sent: float, outputs: Outputs
    ) -> None:
        """Only a run that waited for nothing and had its device to itself says how fast that is."""
        first, warm.has_run, warm.latest_seconds = not warm.has_run, True, outputs.seconds
        waited = (first and warm.stage == Stage.SAMPLING) or any(
            op.lifetime == "late" for op in warm.graph.inputs.values()
        )
        if not waited and not any(compete(warm.worker, other.worker) for other in beside):
            self._fastest[warm] = min(outputs.seconds, self._fastest.get(warm, outputs.seconds))
        if caller.trace:
            now = time.perf_counter()
            start = min(sent + outputs.queued_seconds, now)
            caller.trace.add(warm.worker.name, "device", warm.name, start, min(start + outputs.seconds, now))

    def _run_fitting(self, phase: Phase, tiling: Tiling, inputs: Arrays, caller: Caller) -> Arrays:
        """Whole if that fits and tiles were not asked for, and otherwise in the largest tiles that fit."""
        refusals: list[DoesNotFit] = []
        for side, run in tiling.tries(phase.runs[0].module):
            try:
                if side is None:
                    return self._run_parts(Phase(phase.stage, (run,)), inputs, None, None, caller)
                outputs = self._run_tiles(Phase(phase.stage, (run,)), side, tiling.scales, inputs, caller)
            except DoesNotFit as refusal:
                refusals.append(refusal)
                continue
            worker = self._failover.assignment.workers[self._failover.placement[run.module][0]]
            measure = f"{tiling.action} in blended tiles of {side * max(tiling.scales)} pixels"
            if (worker, measure) not in self._tilings:
                self._tilings[worker, measure] = None
                why = f"since {refusals[0]}" if refusals else "as asked"
                caller.events.decision(worker.name, f"{measure}, {why}", bool(refusals))
            return outputs
        raise refusals[-1]

    def _run_tiles(self, phase: Phase, side: int, scales: tuple[int, int], inputs: Arrays, caller: Caller) -> Arrays:
        [(input_name, x)], [(_, warm)] = inputs.items(), self._cut(phase)
        [output_name] = warm.graph.outputs

        def run(area: np.ndarray) -> np.ndarray:
            return widened(self._run_parts(phase, {input_name: area}, None, None, caller)[output_name])

        return {output_name: tiled(run, x, side, scales, partial(caller.events.progress, warm.worker.name, "tiles"))}

    def cancel(self) -> None:
        """Stop the workers' work, from any thread. The waiting call and all later ones raise `Cancelled`."""
        self._failover.cancel()
        self._ahead.cancel()

    def placement(self) -> dict[str, list[str]]:
        """Where each module last ran."""
        return by_public_name({**self._failover.placement, **self._ran})

    def statistics(self) -> dict[str, Any]:
        """The keys plan, bytes_sent, bytes_received, weight_bytes_sent, failovers and workers of the JSON report."""
        failover = self._failover
        workers = {worker.name: self._describe(worker) for worker in dict.fromkeys(g.worker for g in self._used)}
        return {
            "plan": self.placement(),
            "bytes_sent": failover.traffic.sent,
            "bytes_received": failover.traffic.received,
            "weight_bytes_sent": failover.traffic.weights_sent,
            "failovers": list(failover.failovers),
            "workers": workers,
        }

    def _describe(self, worker: WorkerClient) -> dict[str, Any]:
        reports = [(graph.name, graph.report) for graph in self._used if graph.worker is worker and graph.report]
        measures = [f"{name}: {measure}" for name, report in reports for measure in report.measures]
        measures += [measure for owner, measure in self._tilings if owner is worker]
        figures = ("peak_bytes", "predicted_peak_bytes", "largest_buffer_bytes", "budget_bytes")
        memory = {figure: getattr(worker.memory, figure, 0) for figure in figures}  # as of its latest reply
        return {
            "kind": worker.device.kind,
            "device": worker.device.name,
            "types": {name: report.dtype for name, report in reports},
            **memory,
            "measures": list(dict.fromkeys(measures)),
            "lost": not worker.alive,
        }

    def close(self) -> None:
        """Cancel what still runs. Graphs stay warm in the cluster."""
        self._ahead.cancel()
        self._failover.cancel()
        while self._fastest:
            warm, seconds = self._fastest.popitem()
            if warm.report and not warm.report.streamed_bytes:
                cost = cost_of(warm.graph, warm.stage)
                self._timings.note(warm.worker, self._failover.request.options.dtype, cost, seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _inputs_of(part: Part, warm: WarmGraph, inputs: Arrays) -> dict[str, np.ndarray]:
    """Those that the part's graph reads, and of a batch of two the part's half."""
    own = {name: inputs[name] for name in warm.graph.inputs if name in inputs}
    if part.half is None:
        return own
    return {name: value[part.half : part.half + 1] if len(value) == 2 else value for name, value in own.items()}
