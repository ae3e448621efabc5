"""Runs the steps of a split by patches (PipeFusion), in which several patches of two steps are on their way at once.

As soon as a patch has come back from the last worker, the sampler's arithmetic is done for its rows alone, and the
patch sets out on the next step.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future

import numpy as np

from sdnet.cluster.loading import PlacedGraph
from sdnet.cluster.lookahead import DenoiserCall
from sdnet.context import Context
from sdnet.planning.parts import PhasePart
from sdnet.planning.patch_parallel import in_patch, patches_of
from sdnet.planning.pipeline_parallel import is_carried
from sdnet.remote import Outputs
from sdnet.runs import Arrays, Phase, graph_of
from sdnet_proto.errors import Cancelled
from sdnet_proto.halves import widened
from sdnet_proto.state import JOB, Turn

RUNS_AT_ONCE = 3  # on one worker: one arrives, one is computed and one leaves

_turn_numbers = itertools.count(1)


class _SectionRun:
    """One run of a section, which passes through all the workers in order."""

    def __init__(self, turn: Turn, stages: int) -> None:
        self.turn = turn
        self.passed = [threading.Event() for _ in range(stages)]
        self.outputs: Future[Arrays] = Future()


class PatchPipeline:
    """It begins with an exact step, and serves the steps after that for as long as no worker loses its state.

    One thread calls it. `on_result` is called from others, with each run's graph, start time and outputs.
    """

    def __init__(
        self,
        phase: Phase,
        parts: Sequence[tuple[PhasePart, PlacedGraph]],
        job: Hashable,
        context: Context,
        on_result: Callable[[PlacedGraph, float, Outputs], None],
    ) -> None:
        self._parts = parts
        self._job = object() if job is None else job
        self._context = context.child()
        self._on_result = on_result
        self._rows = patches_of(graph_of(phase.runs[0].blueprint)).latent_rows(phase.patches)
        self._job_inputs: Arrays = {}  # with the job's values that pass from worker to worker
        self._latest: deque[_SectionRun] = deque(maxlen=RUNS_AT_ONCE)
        self._begun: list[_SectionRun] = []  # the patches of the step that is due
        self._error: BaseException | None = None

    def serves(self, parts: Sequence[tuple[PhasePart, PlacedGraph]], job: Hashable) -> bool:
        return self._parts == parts and self._job == job and not self._context.cancellation.cancelled

    def exact_step(self, inputs: Arrays, context: Context) -> Arrays:
        with context.cancellation.attached(self.close):
            values = self._outputs_of(self._start(0, inputs))
        of_job = {name for _, placed in self._parts for name, op in placed.graph.inputs.items() if op.lifetime == "job"}
        self._job_inputs = {name: values[name] for name in of_job}
        return {"y": values["y"]}

    def step(self, call: DenoiserCall, following: DenoiserCall | None, context: Context) -> Arrays:
        """Finish `call`, and begin `following` patch by patch."""
        runs = self._begun or [self._start_patch(patch, call.values_of(rows)) for patch, rows in enumerate(self._rows)]
        self._begun = []
        predictions = []
        with context.cancellation.attached(self.close):
            for patch, (rows, run) in enumerate(zip(self._rows, runs, strict=True)):
                predictions.append(widened(self._outputs_of(run)[in_patch("y", patch)]))
                if following:
                    self._begun.append(self._start_patch(patch, following.values_of(rows, call, predictions[-1])))
        return {"y": np.concatenate(predictions, 1)}

    def close(self) -> None:
        self._context.cancellation.cancel()

    def _outputs_of(self, run: _SectionRun) -> Arrays:
        try:
            return run.outputs.result()
        except BaseException as error:
            self.close()
            if isinstance(error, Cancelled) and self._error:  # the first error cancelled every other run
                raise self._error from None
            raise

    def _start_patch(self, patch: int, inputs: Arrays) -> _SectionRun:
        return self._start(patch + 1, {**self._job_inputs, **{in_patch(name, patch): inputs[name] for name in inputs}})

    def _start(self, section: int, inputs: Arrays) -> _SectionRun:
        follows = self._latest[-1].turn.number if self._latest else 0
        run = _SectionRun(Turn(section, next(_turn_numbers), follows), len(self._parts))
        earlier = self._latest[0].passed if len(self._latest) == RUNS_AT_ONCE else ()
        self._latest.append(run)
        arguments = run, dict(inputs), earlier
        threading.Thread(target=self._run_section, args=arguments, name="sdnet-patch", daemon=True).start()
        return run

    def _run_section(self, run: _SectionRun, values: dict[str, np.ndarray], earlier: Sequence[threading.Event]) -> None:
        try:
            for stage, (part, placed) in enumerate(self._parts):
                if earlier:
                    earlier[stage].wait()
                if placed.graph.outputs_of(run.turn.section):  # a worker may have only blocks of the text
                    values |= self._run_part(part, placed, run.turn, values)
                run.passed[stage].set()
        except BaseException as error:
            self._error = self._error or error
            self.close()
            run.outputs.set_exception(error)
            for event in run.passed:
                event.set()
        else:
            run.outputs.set_result(values)

    def _run_part(self, part: PhasePart, placed: PlacedGraph, turn: Turn, values: Arrays) -> Arrays:
        graph = placed.graph
        carried = [name for name in graph.outputs_of(turn.section) if is_carried(name, part.runs[0].module)]
        of_tokens = (name for name in carried if graph.output_shapes[name].h > 1)
        packed = [name for name in of_tokens if part.eight_bit and graph.sections[graph.outputs[name]] != JOB]
        inputs = {name: values[name] for name in graph.inputs_of(turn.section)}
        started = time.perf_counter()
        run = placed.remote.start(
            inputs, self._job, half=bool(carried), turn=turn, packed=packed, context=self._context
        )
        outputs = run.result()
        self._on_result(placed, started, outputs)
        return outputs
