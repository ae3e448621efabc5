"""A plan bound to memory on the device, ready to be replayed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from sdnet_kernels.backend import Launch, Operands, Region, Tensor, tensor_bytes
from sdnet_kernels.engine.fetching import Spool, fetched
from sdnet_kernels.engine.memory import Shelf
from sdnet_kernels.engine.pacing import Pacer, cost
from sdnet_kernels.engine.plan import Entry, Kernel, Plan
from sdnet_kernels.engine.program import Feed, value_dtype, window
from sdnet_proto.errors import GraphError
from sdnet_proto.evaluate import HostTensor, WeightSource
from sdnet_proto.ops import Shape

OUTLIER = 8  # a first run this much slower than the others' rate was compiling
MAX_REGROUPS = 3
_NO_JOB = object()


@dataclass(eq=False)
class Step:
    kernel: Kernel
    operands: Operands
    stores: list[tuple[Entry, Region]]  # streamed weights to put in place first
    seconds: float
    pieces: int = 0  # that `launches` were bound in; none yet
    launches: Sequence[Launch] = ()


@dataclass(eq=False)
class Submission:
    run: Callable[[], object]
    stores: list[tuple[Entry, Region]]
    steps: list[Step]
    seconds: float
    overruns: int = 0


@dataclass(eq=False)
class Stage:
    """Some inputs to write, and the steps that can run before the next are needed."""

    feeds: list[tuple[Feed, Tensor]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    submissions: list[Submission] | None = None
    rehearsed: bool = False
    regroups: int = 0


class Executable:
    def __init__(self, plan: Plan, chunks: Sequence[Region], shelves: Sequence[Shelf], pacer: Pacer) -> None:
        self.plan, self.chunks, self.shelves = plan, chunks, shelves
        self.has_run = False
        self._pacer = pacer
        self._spool = Spool()
        self._job: Hashable = _NO_JOB
        self._values = []
        for position, node in enumerate(plan.program.nodes):
            dtype = value_dtype(node, plan.dtype)
            self._values.append(Tensor(self._region(position, tensor_bytes(node.shape, dtype)), node.shape, dtype))
        self._resident = {entry: region for shelf in shelves for entry, region in shelf.regions.items()}
        self._job_stages = self._stages(range(plan.first_step))
        self._step_stages = self._stages(range(plan.first_step, len(self._values)))

    def _region(self, block: int, nbytes: int) -> Region:
        chunk, offset = self.plan.arena.addresses[block]
        return Region(self.chunks[chunk].buffer, offset, nbytes)

    def _stages(self, positions: range) -> list[Stage]:
        stages: list[Stage] = []
        for position in positions:
            op = self.plan.program.nodes[position].op
            if not stages or (isinstance(op, Feed) and stages[-1].steps):
                stages.append(Stage())
            if isinstance(op, Feed):
                stages[-1].feeds.append((op, self._values[position]))
            else:
                stages[-1].steps.append(self._step(position))
        return stages

    def _step(self, position: int) -> Step:
        plan, kernel = self.plan, self.plan.kernels[position]
        weights, stores = [], []
        for entry in kernel.entries:
            stream = plan.streams.get((position, entry))
            weights.append(self._region(stream.block, entry.layout.nbytes) if stream else self._resident[entry])
            if stream and stream.stores:
                stores.append((entry, weights[-1]))
        scratch = self._region(plan.scratch[position], kernel.scratch_bytes) if kernel.scratch_bytes else None
        inputs = [self._values[source] for source in plan.program.nodes[position].inputs]
        operands = Operands(inputs, weights, self._values[position], scratch)
        return Step(kernel, operands, stores, self._pacer.estimate(kernel.task))

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        source: WeightSource,
        job: Hashable,
        watch: Callable[[Step], None] | None = None,
    ) -> None:
        """With `watch`, the steps run one by one, and it is called after each while its operands are in place."""
        if job != self._job:
            self._job = _NO_JOB
            self._run(self._job_stages, inputs, source, watch)
            self._job = job
        self._run(self._step_stages, inputs, source, watch)
        self.has_run = True

    def _run(
        self,
        stages: list[Stage],
        inputs: Mapping[str, np.ndarray],
        source: WeightSource,
        watch: Callable[[Step], None] | None,
    ) -> None:
        steps = (step for stage in stages for step in stage.steps) if self.plan.streams else ()
        with closing(fetched((entry for step in steps for entry, _ in step.stores), source, self._spool)) as weights:
            for stage in stages:
                for feed, tensor in stage.feeds:
                    values = window(input_array(inputs, feed), feed.item, feed.row, tensor.shape)
                    self._pacer.backend.write(tensor, np.ascontiguousarray(values))
                if watch or stage.submissions is None:
                    self._rehearse(stage, weights, watch)
                else:
                    self._replay(stage, stage.submissions, weights)

    def _store(self, stores: list[tuple[Entry, Region]], weights: Iterator[HostTensor]) -> None:
        for entry, region in stores:
            self._pacer.store(region, entry.layout, next(weights))

    def _rehearse(self, stage: Stage, weights: Iterator[HostTensor], watch: Callable[[Step], None] | None) -> None:
        """A launch's first run may compile or crash, so it goes alone. Its time says how to group the later runs."""
        pacer, times = self._pacer, []
        for step in stage.steps:
            variant, task = step.kernel.variant, step.kernel.task
            if not step.pieces:
                step.pieces = pacer.pieces(step.seconds) if step.launches else pacer.first_pieces(task)
                step.launches = pacer.bind(variant, task, step.operands, step.pieces)
            self._store(step.stores, weights)
            times.append(max(pacer.rehearse(variant, task, step.launches), 1e-7))
            if watch:
                watch(step)
        if stage.submissions is not None:
            return
        rates = [cost(step.kernel.task) / seconds for step, seconds in zip(stage.steps, times, strict=True)]
        slowest = 0 if stage.rehearsed or not rates else median(rates) / OUTLIER
        for step, rate in zip(stage.steps, rates, strict=True):
            step.seconds = cost(step.kernel.task) / max(rate, slowest)
            pacer.learn(step.kernel.task, step.seconds)
        if stage.rehearsed or not self._recut(stage):
            stage.submissions = list(self._grouped(stage))
        stage.rehearsed = True

    def _recut(self, stage: Stage) -> bool:
        """Unbind the steps whose pieces are far too long or too many."""
        changed = False
        for step in stage.steps:
            wanted = self._pacer.pieces(step.seconds)
            too_long = step.seconds / step.pieces > 1.5 * self._pacer.slice_seconds
            if (too_long and step.kernel.task.flops) or step.pieces > 2 * wanted:
                step.pieces, changed = 0, True
        return changed

    def _grouped(self, stage: Stage) -> Iterator[Submission]:
        group: list[tuple[Step, Launch]] = []
        seconds = 0.0
        for step in stage.steps:
            for index, launch in enumerate(step.launches):
                full = seconds + step.seconds * launch.share > self._pacer.slice_seconds
                if group and (full or (step.stores and not index)):
                    yield self._submission(group, seconds)
                    group, seconds = [], 0.0
                group.append((step, launch))
                seconds += step.seconds * launch.share
        if group:
            yield self._submission(group, seconds)

    def _submission(self, group: list[tuple[Step, Launch]], seconds: float) -> Submission:
        first, opening = group[0]
        launches = [launch for _, launch in group]
        # Streaming cuts a step into hundreds of submissions, each too short to be worth recording.
        run = (
            (lambda: [launch.run() for launch in launches])
            if self.plan.streams
            else self._pacer.backend.record(launches)
        )
        stores = first.stores if opening is first.launches[0] else []
        return Submission(run, stores, list(dict.fromkeys(step for step, _ in group)), seconds)

    def _replay(self, stage: Stage, submissions: list[Submission], weights: Iterator[HostTensor]) -> None:
        total = 0.0
        for submission in submissions:
            self._store(submission.stores, weights)
            seconds = self._pacer.submit(submission.run)
            submission.overruns = submission.overruns + 1 if seconds > 2 * self._pacer.slice_seconds else 0
            total += seconds
        if stage.regroups >= MAX_REGROUPS or not submissions:
            return
        if any(submission.overruns > 1 for submission in submissions):  # a phone slows down as it warms up
            stage.regroups += 1
            stage.submissions, stage.rehearsed = None, False
        elif not self.plan.streams and 2 * self._pacer.pieces(total) <= len(submissions):
            # On a fast card, a rehearsal mostly times the host.
            share = total / sum(submission.seconds for submission in submissions)
            for step in stage.steps:
                step.seconds *= share
            stage.regroups += 1
            stage.submissions = list(self._grouped(stage))

    def read(self, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        outputs = {}
        for name, parts in self.plan.program.outputs.items():
            for position, item, row in parts:
                values = self._pacer.backend.read(self._values[position])
                if len(parts) == 1:
                    outputs[name] = values
                    continue
                if name not in outputs:
                    outputs[name] = np.empty(shapes[name], values.dtype)
                window(outputs[name], item, row, self._values[position].shape)[...] = values
        return outputs

    def close(self) -> None:
        """Drop every view of the buffers, so that releasing them frees their memory."""
        self._job_stages, self._step_stages, self._values, self._resident = [], [], [], {}
        self._spool.close()


def input_array(inputs: Mapping[str, np.ndarray], feed: Feed) -> np.ndarray:
    try:
        values = np.asarray(inputs[feed.name])
    except KeyError:
        raise GraphError(f"the input {feed.name!r} was not given") from None
    if values.shape != feed.dims:
        raise GraphError(f"the input {feed.name!r} has the shape {values.shape}, not {feed.dims}")
    return values if values.dtype in (np.float16, np.float32) else values.astype(np.float32)
