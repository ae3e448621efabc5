"""Runs an execution plan. Its kernels are bound to memory once, timed singly, and then replayed in submissions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np

from sdnet_kernels.backend import BufferRegion, Launch, Operands, Tensor, all_finite, tensor_bytes
from sdnet_kernels.engine.memory import WeightBuffer
from sdnet_kernels.engine.pacing import Pacer, Timing, cost
from sdnet_kernels.engine.plan import DeviceWeight, ExecutionPlan, PlannedKernel
from sdnet_kernels.engine.streaming import MergedWeightFile, Prefetcher, fetched
from sdnet_proto.errors import GraphError
from sdnet_proto.evaluate import HostTensor, WeightSource
from sdnet_proto.failures import LacksKept
from sdnet_proto.graph import sections_of
from sdnet_proto.program import Feed, value_dtype, window
from sdnet_proto.state import FIRST_SECTION, JOB, STATE, Turn

OUTLIER = 8  # A first run that is this much slower than the others is taken to have been compiling.
MAX_REGROUPS = 3
_NO_JOB = object()


class NotFinite(Exception):
    """An output has overflowed, so it is neither sent nor returned."""


@dataclass(eq=False)
class BoundKernel:
    kernel: PlannedKernel
    operands: Operands
    stores: list[tuple[DeviceWeight, BufferRegion]]  # streamed weights to put in place first
    seconds: float
    pieces: int = 0  # the number of pieces that `launches` were bound in, or 0 if they must be bound
    launches: Sequence[Launch] = ()


@dataclass(eq=False)
class Submission:
    """Some launches that are handed to the device together, with the time that they are expected to take."""

    run: Callable[[], object]
    stores: list[tuple[DeviceWeight, BufferRegion]]
    kernels: list[BoundKernel]
    seconds: float
    overruns: int = 0


@dataclass(eq=False)
class Segment:
    """Some inputs to write, the kernels that can run before the next are needed, and the outputs to send then."""

    feeds: list[tuple[Feed, Tensor]] = field(default_factory=list)
    kernels: list[BoundKernel] = field(default_factory=list)
    sends: list[str] = field(default_factory=list)
    submissions: list[Submission] | None = None
    timed: bool = False
    settled: bool = False  # its submissions took about the time that was expected, and stay as they are
    regroups: int = 0


class Executable:
    def __init__(
        self, plan: ExecutionPlan, chunks: Sequence[BufferRegion], weight_buffers: Sequence[WeightBuffer], pacer: Pacer
    ) -> None:
        self.plan = plan
        self.chunks = chunks
        self.weight_buffers = weight_buffers
        self.has_run = False
        self._pacer = pacer
        self._merged = MergedWeightFile()
        self._job: Hashable = _NO_JOB
        self._turn: int | None = None  # the number of the run that left the state
        self._values = []
        for position, node in enumerate(plan.program.nodes):
            dtype = value_dtype(node, plan.dtype)
            self._values.append(Tensor(self._region(position, tensor_bytes(node.shape, dtype)), node.shape, dtype))
        self._resident = {entry: region for buffer in weight_buffers for entry, region in buffer.regions.items()}
        self._departures = plan.program.departures()
        sections = sections_of(plan.program.nodes)
        positions = defaultdict(list)
        for position, section in enumerate(sections):
            positions[section].append(position)
        self._segments: dict[int, list[Segment]] = defaultdict(list)
        self._segments.update({section: self._segments_of(own) for section, own in positions.items()})
        self._returned: dict[int, list[str]] = defaultdict(list)  # the outputs of each section that are not sent
        for name, parts in plan.program.outputs.items():
            if name not in self._departures:
                self._returned[max(sections[parts[0].position], 0)].append(name)
        if of_job := [name for name, end in self._departures.items() if end < plan.first_step]:
            self._segments[0].insert(0, Segment(sends=of_job))  # the peers keep nothing, so every step sends them
        stores = [{bound: bound.stores for bound in segment.kernels} for segment in self._segments[0]]
        self._prefetcher = Prefetcher(pacer.backend, stores if plan.prefetches else [])

    def _region(self, block: int, nbytes: int) -> BufferRegion:
        chunk, offset = self.plan.arena.addresses[block]
        return BufferRegion(self.chunks[chunk].buffer, offset, nbytes)

    def _segments_of(self, positions: Sequence[int]) -> list[Segment]:
        segments: list[Segment] = []
        for position in positions:
            op = self.plan.program.nodes[position].op
            if isinstance(op, Feed) and op.lifetime == STATE:
                continue
            if not segments or segments[-1].sends or (isinstance(op, Feed) and segments[-1].kernels):
                segments.append(Segment())
            if isinstance(op, Feed):
                segments[-1].feeds.append((op, self._values[position]))
            else:
                segments[-1].kernels.append(self._bound(position))
            if position >= self.plan.first_step:
                segments[-1].sends += [name for name, end in self._departures.items() if end == position]
        return segments

    def _bound(self, position: int) -> BoundKernel:
        plan = self.plan
        kernel = self.plan.kernels[position]
        weights = []
        stores = []
        for entry in kernel.entries:
            stream = plan.streams.get((position, entry))
            weights.append(self._region(stream.block, entry.layout.nbytes) if stream else self._resident[entry])
            if stream and stream.stores:
                stores.append((entry, weights[-1]))
        scratch = self._region(plan.scratch[position], kernel.scratch_bytes) if kernel.scratch_bytes else None
        inputs = [self._values[source] for source in plan.program.nodes[position].inputs]
        operands = Operands(inputs, weights, self._values[position], scratch)
        return BoundKernel(kernel, operands, stores, self._pacer.estimate(kernel.task))

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        source: WeightSource,
        job: Hashable,
        watch: Callable[[BoundKernel], None] | None = None,
        pixels: Collection[str] = (),
        turn: Turn = FIRST_SECTION,
    ) -> dict[str, np.ndarray]:
        """Runs a section, and before it the job's nodes if `job` is new. Returns the outputs that were not sent.

        With `watch`, the kernels run one by one, and it is called after each while its operands are still in place.
        """
        if not turn.section:
            self._turn = None
        elif job != self._job or self._turn not in (turn.follows, turn.number):  # a run may be repeated
            raise LacksKept("the keys and values of the last step are no longer there")
        self.begin_job(inputs, source, job, watch)
        reviews = self._run(self._segments[turn.section], inputs, source, watch)
        kept = self._returned[turn.section]
        arrays = self._pacer.backend.read_results(self.tensors_of(kept), self.tensors_of(pixels))
        # The times are looked at only after the outputs are read, so a device on a link is waited for once.
        for review in reviews:
            review()
        self.has_run = True
        outputs = self.joined(kept, arrays)
        self._turn = turn.number
        return outputs

    def begin_job(
        self,
        inputs: Mapping[str, np.ndarray],
        source: WeightSource,
        job: Hashable,
        watch: Callable[[BoundKernel], None] | None = None,
    ) -> None:
        if job != self._job:
            self._job = _NO_JOB
            for review in self._run(self._segments[JOB], inputs, source, watch):
                review()
            self._job = job

    def settled_step(self) -> Segment | None:
        """The step, if it is now only a replay: it streams nothing, and has no late input and no output in parts."""
        step, *others = self._segments[0] or [Segment()]
        is_whole = all(len(parts) == 1 for parts in self.plan.program.outputs.values())
        waits = others or step.sends or any(feed.lifetime == "late" for feed, _ in step.feeds)
        is_plain = is_whole and not waits and not self.plan.streams
        return step if is_plain and step.settled and step.submissions else None

    def _run(
        self,
        segments: list[Segment],
        inputs: Mapping[str, np.ndarray],
        source: WeightSource,
        watch: Callable[[BoundKernel], None] | None,
    ) -> list[Callable[[], None]]:
        """Returns functions that wait for the work, and learn from its times."""
        reviews: list[Callable[[], None]] = []
        kernels = (bound for segment in segments for bound in segment.kernels) if self.plan.streams else ()
        streamed = (entry for bound in kernels for entry, _ in bound.stores)
        feeds_left = Counter(feed.name for segment in segments for feed, _ in segment.feeds)
        arrays: dict[str, np.ndarray] = {}  # an input may be readable only once, and come in several bands
        with closing(fetched(streamed, source, self._merged)) as weights:
            for segment in segments:
                if reviews:
                    self._pacer.flush()  # the next input may be late
                for feed, tensor in segment.feeds:
                    whole = arrays.pop(feed.name) if feed.name in arrays else input_array(inputs, feed)
                    feeds_left[feed.name] -= 1
                    if feeds_left[feed.name]:
                        arrays[feed.name] = whole
                    values = window(whole, feed.item, feed.row, tensor.shape)
                    self._pacer.backend.write(tensor, np.ascontiguousarray(values))
                if watch or segment.submissions is None:
                    timings = self._run_singly(segment, weights, watch)
                    reviews.append(partial(self._review_single_runs, segment, timings))
                else:
                    timings = self._replay(segment.submissions, weights)
                    reviews.append(partial(self._review_replay, segment, segment.submissions, timings))
                self._send(segment.sends)
        return reviews

    def _send(self, names: Sequence[str]) -> None:
        if not names:
            return
        for name, values in self.joined(names, self._pacer.read_halves(self.tensors_of(names))).items():
            if not all_finite(values):
                values = self.joined([name], self._pacer.backend.read_results(self.tensors_of([name])))[name]
            self._pacer.observer.send(name, values)

    def _store(self, stores: list[tuple[DeviceWeight, BufferRegion]], weights: Iterator[HostTensor]) -> None:
        for entry, region in stores:
            self._pacer.store(region, entry.layout, next(weights))

    def _run_singly(
        self, segment: Segment, weights: Iterator[HostTensor], watch: Callable[[BoundKernel], None] | None
    ) -> list[Timing]:
        """Runs each launch alone, because its first run may compile or crash."""
        pacer = self._pacer
        timings = []
        for bound in segment.kernels:
            variant = bound.kernel.variant
            task = bound.kernel.task
            if not bound.pieces:
                bound.pieces = pacer.pieces(bound.seconds) if bound.launches else pacer.first_pieces(task)
                bound.launches = pacer.bind(variant, task, bound.operands, bound.pieces)
            self._store(bound.stores, weights)
            self._prefetcher.keep(bound)
            timings.append(pacer.submit_singly(variant, task, bound.launches))
            if watch:
                watch(bound)
        return timings

    def _review_single_runs(self, segment: Segment, timings: list[Timing]) -> None:
        """Decides by the kernels' times how to group later runs."""
        times = [max(timing(), 1e-7) for timing in timings]
        if segment.submissions is not None:
            return
        rates = [cost(bound.kernel.task) / seconds for bound, seconds in zip(segment.kernels, times, strict=True)]
        slowest = 0 if segment.timed or not rates else median(rates) / OUTLIER
        for bound, rate in zip(segment.kernels, rates, strict=True):
            bound.seconds = cost(bound.kernel.task) / max(rate, slowest)
            self._pacer.learn(bound.kernel.task, bound.seconds)
        if segment.timed or not self._recut(segment):
            segment.submissions = list(self._grouped(segment))
        segment.timed = True

    def _recut(self, segment: Segment) -> bool:
        """Unbinds the kernels whose pieces are far too long or too many, and says whether there were any."""
        changed = False
        for bound in segment.kernels:
            wanted = self._pacer.pieces(bound.seconds)
            too_long = bound.seconds / bound.pieces > 1.5 * self._pacer.slice_seconds
            if (too_long and bound.kernel.task.flops) or bound.pieces > 2 * wanted:
                bound.pieces = 0
                changed = True
        return changed

    def _grouped(self, segment: Segment) -> Iterator[Submission]:
        """Groups the launches into submissions that each take about one time slice."""
        group: list[tuple[BoundKernel, Launch]] = []
        seconds = 0.0
        for bound in segment.kernels:
            stores = bound.stores and not self._prefetcher.serves(bound)
            for index, launch in enumerate([*self._prefetcher.launches(bound), *bound.launches]):
                full = seconds + bound.seconds * launch.share > self._pacer.slice_seconds
                if group and (full or (stores and not index)):
                    yield self._submission(group, seconds)
                    group = []
                    seconds = 0.0
                group.append((bound, launch))
                seconds += bound.seconds * launch.share
        if group:
            yield self._submission(group, seconds)

    def _submission(self, group: list[tuple[BoundKernel, Launch]], seconds: float) -> Submission:
        first, opening = group[0]
        launches = [launch for _, launch in group]
        # Streaming cuts a run into hundreds of submissions, each too short to be worth recording.
        in_pieces = self.plan.streams and not self._prefetcher.serves(first)
        run = (lambda: [launch.run() for launch in launches]) if in_pieces else self._pacer.backend.record(launches)
        stores = first.stores if in_pieces and opening is first.launches[0] else []
        return Submission(run, stores, list(dict.fromkeys(bound for bound, _ in group)), seconds)

    def _replay(self, submissions: list[Submission], weights: Iterator[HostTensor]) -> list[Timing]:
        timings = []
        for submission in submissions:
            self._store(submission.stores, weights)
            timings.append(self._pacer.submit(submission.run))
        return timings

    def _review_replay(self, segment: Segment, submissions: list[Submission], timings: list[Timing]) -> None:
        """Has the submissions grouped again if their times were far from those expected."""
        total = 0.0
        for submission, timing in zip(submissions, timings, strict=True):
            seconds = timing()
            submission.overruns = submission.overruns + 1 if seconds > 2 * self._pacer.slice_seconds else 0
            total += seconds
        segment.settled = True
        if segment.regroups >= MAX_REGROUPS or not submissions:
            return
        if any(submission.overruns > 1 for submission in submissions):  # a phone slows down as it warms up
            segment.regroups += 1
            segment.submissions = None
            segment.timed = segment.settled = False
        elif not self.plan.streams and 2 * self._pacer.pieces(total) <= len(submissions):
            # On a fast card, the times of single launches are mostly the host's.
            share = total / sum(submission.seconds for submission in submissions)
            for bound in segment.kernels:
                bound.seconds *= share
            segment.regroups += 1
            segment.submissions = list(self._grouped(segment))
            segment.settled = False

    def tensors_of(self, outputs: Collection[str]) -> list[Tensor]:
        return [self._values[part.position] for name in outputs for part in self.plan.program.outputs[name]]

    def joined(self, outputs: Collection[str], arrays: list[np.ndarray] | None) -> dict[str, np.ndarray]:
        """The outputs, from what was read of their tensors."""
        if arrays is None:
            raise NotFinite
        parts = iter(arrays)
        return {name: self._joined(name, parts) for name in outputs}

    def _joined(self, name: str, arrays: Iterator[np.ndarray]) -> np.ndarray:
        """Puts an output together from the next arrays, which are its parts."""
        parts = [(part, self._values[part.position]) for part in self.plan.program.outputs[name]]
        whole = None
        for part, tensor in parts:
            values = next(arrays)
            if len(parts) == 1:
                return values
            if whole is None:
                batch = max(each.item + other.shape.n for each, other in parts)
                rows = max(each.row + other.shape.h for each, other in parts)
                whole = np.empty(tensor.shape._replace(n=batch, h=rows), values.dtype)
            window(whole, part.item, part.row, tensor.shape)[...] = values
        assert whole is not None
        return whole

    def close(self) -> None:
        """Drops every view of the buffers, so that releasing them frees their memory."""
        self._segments.clear()
        self._values = []
        self._resident = {}
        self._merged.close()
        self._prefetcher.close()


def input_array(inputs: Mapping[str, np.ndarray], feed: Feed) -> np.ndarray:
    try:
        values = np.asarray(inputs[feed.name])
    except KeyError:
        raise GraphError(f"the input {feed.name!r} was not given") from None
    if values.shape != feed.dims:
        raise GraphError(f"the input {feed.name!r} has the shape {values.shape}, not {feed.dims}")
    return values if values.dtype in (np.float16, np.float32) else values.astype(np.float32)
