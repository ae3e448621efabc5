"""The public way to draw."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from sdnet.cluster import Batch, Cluster, Place, Plan, Trace
from sdnet.cluster.parallel import all_or_none
from sdnet.options import Options
from sdnet.pipeline.a1111 import parameters
from sdnet.pipeline.batching import Handout, in_order
from sdnet.pipeline.drawing import Drawing
from sdnet.pipeline.events import Cancellation, Events
from sdnet.pipeline.library import Library
from sdnet.pipeline.output import save
from sdnet.pipeline.prepare import Prepared, modules_of, prepare, read_place
from sdnet.pipeline.record import Record
from sdnet.pipeline.result import Picture, Result
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.sizes import MIB

SLOW_READ_BYTES = 256 * MIB
PICTURES_HELD = 16  # a longer batch keeps its saved pictures on disk alone


class Pipeline:
    """Keeps models and workers warm between pictures. Any number of threads may use one at once.

    The arguments are those of `Cluster`. A `cluster` that is passed in is used in
    their place, and is left open by `close`.
    """

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._owns_cluster = cluster is None
        self.cluster = cluster or Cluster(
            addresses, discover=discover, threads=threads, max_memory=max_memory, max_alloc=max_alloc
        )
        self._library = Library()
        self._closing, self._has_prepared = Cancellation(), False

    def prepare(
        self, options: Options, events: Events | None = None, *, cancellation: Cancellation | None = None
    ) -> Prepared:
        """Read the files and refuse all that can be refused, with no worker. Quick once the model is cached."""
        return prepare(options, self._library, partial(self._reading, events, cancellation))

    def _reading(self, events: Events | None, stop: Cancellation | None, task: str, done: int, total: int) -> None:
        self._closing.check()
        if stop:
            stop.check()
        if events:
            events.reading(task, done, total)

    def _prepared(self, options: Options | Prepared, events: Events | None, stop: Cancellation | None) -> Prepared:
        """Reading a large model and starting a worker take seconds each, so they are done side by side."""
        if isinstance(options, Prepared):
            return options
        starter = threading.Thread(target=self._start_workers, args=(options,), daemon=True)

        def start_if_slow(nbytes: int) -> None:
            if nbytes >= SLOW_READ_BYTES and starter.ident is None:
                starter.start()

        def progress(task: str, done: int, total: int) -> None:
            self._reading(events, stop, task, done, total)
            start_if_slow(total)

        if not self._has_prepared:  # a file whose hashes are cached reports no progress
            self._has_prepared = True
            for name in (options.model, options.diffusion_model):
                if name and os.path.isfile(name):
                    start_if_slow(os.path.getsize(name))
        return prepare(options, self._library, progress)

    def _start_workers(self, options: Options) -> None:
        modules = modules_of(len(options.controls))
        with suppress(SdnetError):  # planning meets the same problem, and reports it
            if len(self.cluster.resolver.pins(read_place(options.place, options.split), modules)) < len(modules):
                self.cluster.resolver.everyone()

    def plan(self, options: Options | Prepared, events: Events | None = None) -> Plan:
        """Where each module would run, and why."""
        prepared = self._prepared(options, events, None)
        return self.cluster.plan(prepared.workload, prepared.place, prepared.load_options, events)

    def generate(
        self,
        options: Options | Prepared,
        events: Events | None = None,
        *,
        place: Place | str | None = None,
        cancellation: Cancellation | None = None,
        trace: Trace | None = None,
    ) -> Result:
        """Draw the batch, saving each picture if there is an `output`. `place` overrides the options' own."""
        began = time.perf_counter()
        if self._closing.cancelled:
            raise Cancelled("this Pipeline is closed")
        events, cancellation = events or Events(), cancellation or Cancellation()
        with self._closing.stopping(cancellation.cancel):
            with _span(trace, "prepare"):
                prepared = self._prepared(options, events, cancellation)
            cancellation.check()
            where = read_place(place, prepared.options.split) if isinstance(place, str) else place or prepared.place
            failover = prepared.options.failover
            with _span(trace, "plan"):
                batch = self.cluster.begin(
                    prepared.workload, where, prepared.load_options, events, failover=failover, trace=trace
                )
            with batch, cancellation.stopping(batch.cancel):
                if found := prepared.model.calibrate(batch.sessions[0].run):
                    events.decision("", found)
                if prepared.model.defaults.size != prepared.native_size:
                    prepared = self.prepare(replace(prepared.asked, seed=prepared.options.seed))
                drawing = Drawing(prepared, batch.sessions[0], events, cancellation)
                pictures = _pictures(prepared, batch, drawing, events, trace)
                statistics = batch.statistics()
        steps = tuple(seconds for _, own in sorted(drawing.step_seconds.items()) for seconds in own)
        return Result(
            pictures, prepared.options, steps, sum(drawing.decode_seconds), time.perf_counter() - began, statistics
        )

    def close(self) -> None:
        """Cancel what is being drawn and stop the local workers."""
        self._closing.cancel()
        if self._owns_cluster:
            self.cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(prompt: str = "", **options: Any) -> Result:
    """Draw once, with any field of `Options`. For several pictures, keep a `Pipeline`."""
    wanted = Options.from_dict({"prompt": prompt, **options})
    with Pipeline() as pipeline:
        return pipeline.generate(wanted)


def _pictures(
    prepared: Prepared, batch: Batch, drawing: Drawing, events: Events, trace: Trace | None
) -> tuple[Picture, ...]:
    """Each is saved as soon as it is drawn, so a later failure loses none. The caller hears of them in their order."""
    options, record, drawings = prepared.options, Record(prepared.options), drawing.on(batch.sessions)
    pictures: dict[int, Picture] = {}
    handout, saving = Handout(options.batch_count, len(drawings)), threading.Lock()

    def draw(number: int) -> None:
        track = f"pictures {number + 1}" if number else "picture"
        for index in handout.indices(number):
            with _span(trace, f"picture {index + 1}", track):
                image, seed = drawings[number].draw(index), options.seed + index
            recorded = None if options.disable_image_metadata else partial(record.of, seed)
            picture = pictures[index] = Picture(image, seed, str(parameters(prepared, seed)), recorded)
            if options.output is not None:
                with saving, _span(trace, "save", track):
                    save(picture, options.output, index)
            finished(index)

    def announce(index: int) -> None:
        events.picture(pictures[index])
        if options.batch_count > PICTURES_HELD:
            pictures[index].unload()

    with in_order(announce) as finished:
        if len(drawings) == 1:
            draw(0)
        else:
            all_or_none(draw, range(len(drawings)), batch.cancel)
    return tuple(pictures[index] for index in range(options.batch_count))


def _span(trace: Trace | None, name: str, track: str = "picture") -> AbstractContextManager[None]:
    return trace.span(name, track=track) if trace else nullcontext()
