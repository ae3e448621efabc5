"""The public way to draw."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

from sdnet.cluster import Cluster, Place, Plan
from sdnet.context import Cancellation, Context, Events, active_context
from sdnet.files.stand_ins import headers_only, not_downloaded, remote_behind
from sdnet.lookup.files import files_in
from sdnet.options import UPSCALE, UPSCALE_SIDES, FileName, Options, PictureSource
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import modules_of, read_place
from sdnet.pipeline.request import Request, read_request
from sdnet.pipeline.result import Result
from sdnet.pipeline.run import RequestRun
from sdnet.remote import Roster
from sdnet.scheduler.scheduler import Scheduler
from sdnet.trace import Trace
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.sizes import MIB

SLOW_READ_BYTES = 256 * MIB
SLOW_READ_SECONDS = 1.0  # a read that has taken this long, such as a download, is a slow one too


class Pipeline:
    """Keeps models and workers warm between pictures. Any number of threads may use one at once.

    The arguments are those of `Roster`. A `cluster` that is passed in is used in their place, and is left open by
    `close`.
    """

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
        keep_warm: float | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._owns_cluster = cluster is None
        if cluster is None:
            roster = Roster(
                addresses,
                discover=discover,
                threads=threads,
                max_memory=max_memory,
                max_alloc=max_alloc,
                keep_warm=keep_warm,
            )
            cluster = Cluster(roster=roster)
        self.cluster = cluster
        self.models = ModelCache()
        self._scheduler = Scheduler(self.cluster)
        self._closing = Cancellation()
        self._has_prepared = False

    def prepare(
        self, options: Options, events: Events | None = None, *, cancellation: Cancellation | None = None
    ) -> Request:
        """Read the files and refuse all that can be refused, with no worker. It is quick once the model is cached."""
        with self._context(events, cancellation):
            return read_request(options, self.models)

    def plan(self, options: Options | Request, events: Events | None = None) -> Plan:
        """Where each module would run, and why. Of a hub id that has not been downloaded, only headers are read."""
        with self._context(events, None) as context:
            with headers_only():
                request = self._request(options)
            wanted = request.plan_request(request.batches()[0])
            if wanted.workload.phases:
                plan = self.cluster.planner.forecast(wanted, context)
            else:
                plan = Plan({}, ("This machine does all of it, and no worker runs anything.",), 0.0)
        return replace(plan, reasons=(*plan.reasons, *request.left_out_of_plan()))

    def generate(
        self,
        options: Options | Request,
        events: Events | None = None,
        *,
        place: Place | str | None = None,
        cancellation: Cancellation | None = None,
        trace: Trace | None = None,
        also_read: Sequence[FileName] = (),
    ) -> Result:
        """Draw the batch, saving each picture if there is an `output`. `place` overrides the options' own.

        No output replaces an input, nor one of `also_read`, such as the picture that the options came from.
        """
        began = time.perf_counter()
        if self._closing.cancelled:
            raise Cancelled("this Pipeline is closed")
        with self._context(events, cancellation, trace) as context:
            with context.span("prepare"), context.stage("read"):
                request = self._request(options)
            _refuse_stand_ins(request)
            if place is not None:
                where = read_place(place, request.options.split) if isinstance(place, str) else place
                request = replace(request, tasks=tuple(replace(task, place=where) for task in request.tasks))
            run = RequestRun(request, self.models, self._scheduler, context, also_read=also_read)
            run.began = began
            return run.run_on_own_plan()

    def close(self) -> None:
        """Cancel what is being drawn and stop the local workers, unless they are kept warm."""
        self._closing.cancel()
        if self._owns_cluster:
            self.cluster.close()
        self._scheduler.close()

    @contextmanager
    def _context(
        self, events: Events | None, cancellation: Cancellation | None, trace: Trace | None = None
    ) -> Iterator[Context]:
        """A context for one call. Its warnings also reach the context that the caller has made active."""
        outer = active_context()
        stop = (cancellation or outer.cancellation).child()
        context = Context(events or outer.events, stop, trace, warnings=outer.warnings)
        with self._closing.attached(stop.cancel), context.active():
            yield context

    def _request(self, options: Options | Request) -> Request:
        """Reading a large model and starting a worker take seconds each, so the first time they run side by side."""
        if isinstance(options, Request):
            return options
        if self._has_prepared:
            return read_request(options, self.models)
        self._has_prepared = True
        files = [name for name in (options.model, options.diffusion_model) if name and os.path.isfile(name)]
        is_large = any(os.path.getsize(name) >= SLOW_READ_BYTES for name in files)
        starter = threading.Timer(0 if is_large else SLOW_READ_SECONDS, self._start_workers, [options])
        starter.daemon = True
        starter.start()
        try:
            return read_request(options, self.models)
        finally:
            starter.cancel()

    def _start_workers(self, options: Options) -> None:
        modules = modules_of(len(options.controls))
        with suppress(SdnetError):  # planning meets the same problem, and reports it
            if len(self.cluster.resolver.pins(read_place(options.place, options.split), modules)) < len(modules):
                self.cluster.resolver.everyone()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refuse_stand_ins(request: Request) -> None:
    for options in {id(task.asked): task.asked for task in request.tasks}.values():
        for _, name in files_in(options):
            if remote_behind(name):
                raise not_downloaded(name)


def generate(prompt: str = "", **options: Any) -> Result:
    """Draw once, with any field of `Options`. For several pictures, keep a `Pipeline`."""
    wanted = Options.from_dict({"prompt": prompt, **options}).sized_by(options)
    with Pipeline() as pipeline:
        return pipeline.generate(wanted)


def upscale(picture: PictureSource, upscale_model: FileName | None = None, **options: Any) -> Result:
    """Enlarge one picture, or a folder of them. `width` and `height` are the result's.

    With a `Pipeline`, give `generate` the mode "upscale", and `upscale_width` and `upscale_height`.
    """
    named = {UPSCALE_SIDES.get(name, name): value for name, value in options.items()}
    return generate(mode=UPSCALE, init_img=picture, upscale_model=upscale_model, **named)
