"""One call of `Pipeline.generate`: has a request's pictures drawn, enlarged and saved, and reports on them."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from PIL import Image, ImageOps

from sdnet.cluster import Batch, Cluster, Place
from sdnet.cluster.batch import merged
from sdnet.context import Context
from sdnet.families.interface import UPSCALER
from sdnet.options import FileName, Options
from sdnet.pictures import Raster, flattened, read_raster
from sdnet.pictures.writing import file_bytes
from sdnet.pipeline import a1111
from sdnet.pipeline.batching import hand_out
from sdnet.pipeline.drawing import Drawing, Shared
from sdnet.pipeline.enlarging import Enlarger
from sdnet.pipeline.output import DEFAULT_NAME, InputFiles, Output
from sdnet.pipeline.prepare import Prepared
from sdnet.pipeline.record import Record
from sdnet.pipeline.redrawing import PREVIEW_SIDE, redraw
from sdnet.pipeline.request import PICTURES_HELD, Part, PreparedSeries, Request, Upscaling, groups, workload_of
from sdnet.pipeline.result import Picture, Result
from sdnet.pipeline.steps import Steps
from sdnet.runs import Workload
from sdnet.sampling import Noise
from sdnet.text import wildcards

log = logging.getLogger(__name__)

PIXELS_HELD = 64_000_000  # beyond these too, a run keeps its saved pictures on disk alone


class Call:
    """Each picture is saved as soon as it is drawn, so a later failure loses none. The caller hears of them in order.

    `place` overrides the request's own. `prepare` reads options again, once a model has shown its true size.
    No output replaces one of the request's files, or of `also_read`.
    """

    def __init__(
        self,
        request: Request,
        workers: Cluster,
        prepare: Callable[[Options], Request],
        place: Place | None,
        context: Context,
        also_read: Sequence[FileName],
    ) -> None:
        self._request, self._cluster, self._prepare, self._place = request, workers, prepare, place
        self._context = context
        self._events, self._cancellation = context.events, context.cancellation
        self._series = request.series if isinstance(request, PreparedSeries) else None
        self._parts = request.parts if isinstance(request, PreparedSeries) else (request,)
        names = [self._name_in_folder(part) for part in self._parts for _ in range(part.pictures)]
        asked = request.asked if isinstance(request, Prepared) else request.options  # whose inputs still have names
        self._output = Output(asked, names, InputFiles(asked, also_read))
        pixels = sum(map(math.prod, request.sizes))
        self._unloads = request.pictures > PICTURES_HELD or (request.pictures > 1 and pixels > PIXELS_HELD)
        self._options = request.options
        self._pictures: dict[int, Picture] = {}
        self._steps: dict[int, Steps] = {}
        self._statistics: list[dict[str, Any]] = []
        self._decode_seconds: list[float] = []

    def run(self, began: float) -> Result:
        first = 0
        for group in groups(self._parts):
            self._cancellation.check()
            enlarger = Enlarger(partial(self._begin_tiles, group[0]), self._context)
            if isinstance(group[0], Upscaling):
                self._upscale(group[0], first, enlarger)
            else:
                self._draw(cast(list[Prepared], group), first, Shared(enlarger, self._decode_seconds))
            self._statistics += enlarger.statistics
            first += sum(part.pictures for part in group)
        pictures = tuple(self._pictures[index] for index in range(first))
        steps = tuple(seconds for index in range(first) for seconds in self._steps[index].seconds)
        grid, statistics = (
            self._grid(pictures),
            merged(
                (
                    self._statistics[:-1]
                    and [
                        {**each, "bytes_sent": 0, "bytes_received": 0, "weight_bytes_sent": 0}
                        for each in self._statistics[:-1]
                    ]
                    + self._statistics[-1:]
                )
                or self._statistics
            ),
        )
        times = steps, sum(self._decode_seconds), time.perf_counter() - began
        return Result(pictures, self._options, *times, statistics, grid, self._context.clock.seconds())

    def _name_in_folder(self, part: Part) -> str:
        """A picture from an input folder, or one that is only enlarged, is named after its input."""
        source = part.options.init_img if isinstance(part, Upscaling) else part.asked.init_img
        is_named = isinstance(part, Upscaling) or (self._series and source != self._request.options.init_img)
        stem = Path(source).stem if is_named and isinstance(source, str) else Path(DEFAULT_NAME).stem
        return stem + (".jpg" if isinstance(part, Upscaling) and part.mode == "CMYK" else ".png")  # PNG has no CMYK

    def _record(self, options: Options, asked: Options) -> Record | None:
        """Its files are hashed and its inputs stored while the picture is drawn."""
        if options.disable_image_metadata:
            return None
        record = Record(options, asked)
        work = record.work_out if self._request.options.output is None else record.keep_inputs
        threading.Thread(target=work, name="sdnet-record", daemon=True).start()
        return record

    def _where(self, part: Part) -> Place:
        """A scheduler chose its workers for the first model of a series."""
        other = self._place and self._place.scheduled and part.workload.label != self._request.workload.label
        return part.place if other else self._place or part.place

    def _where_tiles(self, part: Part) -> Place:
        """A scheduler has its say only where the user has none, and only among the workers that are left."""
        where = self._where(part)
        if not where.scheduled or part.place.of(UPSCALER):
            return part.place if where.scheduled else where
        present = {worker.name for worker in self._cluster.roster.workers()}
        return Place(modules={UPSCALER: tuple(filter(present.__contains__, where.of(UPSCALER)))}, scheduled=True)

    def _begin_tiles(self, part: Part, workload: Workload, context: Context) -> Batch:
        where, failover = self._where_tiles(part), part.options.failover
        failover = failover or where.scheduled
        return self._cluster.begin_everywhere(workload, where, part.load_options, context, failover=failover)

    def _counter(self, index: int, total: int) -> Steps:
        steps = self._steps[index] = Steps(index, self._request.pictures, total, self._events, self._cancellation)
        return steps

    def _upscale(self, part: Upscaling, index: int, enlarger: Enlarger) -> None:
        assert part.options.init_img is not None
        file = file_bytes(part.options.init_img)
        source, steps = read_raster(file), self._counter(index, part.total_steps)
        record = self._record(replace(part.options, init_img=file), part.options)
        preview = cache(lambda: ImageOps.contain(flattened(source.in_srgb()), (PREVIEW_SIDE, PREVIEW_SIDE)))
        steps.begin()
        with self._context.span(f"picture {index + 1}"):
            image = enlarger.enlarge(source, part.how, lambda seconds: steps.add(seconds, preview))
        self._keep(index, image, part.options, 0, str(a1111.upscaled(file, part.how)), record)
        self._announce(index)

    def _draw(self, group: list[Prepared], first: int, shared: Shared) -> None:
        lead = group[0]
        if any(how and how.network for part in group for how in (part.between, part.after)):
            self._cluster.resolver.pins(self._where_tiles(lead), [UPSCALER])  # a wrong place is refused before drawing
        with self._context.span("plan"), self._context.stage("plan"):
            batch = self._cluster.begin(
                workload_of(group),
                self._where(lead),
                lead.load_options,
                self._context,
                failover=lead.options.failover,
            )
        with batch, self._cancellation.attached(batch.cancel):
            if found := lead.model.calibrate(batch.sessions[0].run):
                self._events.decision("", found)
            if lead.model.defaults.size != lead.native_size:
                group = [self._prepared_again(part) if part.has_pixels else part for part in group]
                self._options = self._options if self._series else group[0].options
            self._draw_on(batch, group, first, shared)
            self._statistics.append(batch.statistics())

    def _prepared_again(self, part: Prepared) -> Prepared:
        return cast(Prepared, self._prepare(part.asked))

    def _draw_on(self, batch: Batch, group: Sequence[Prepared], first: int, shared: Shared) -> None:
        jobs = [(part, number) for part in group for number in range(part.pictures)]
        in_tiles = group[0].inputs.tiles is not None
        is_batch = len(group) == 1 and group[0].has_pixels  # its pictures share their text, start and record
        drawings = Drawing(group[0], batch.sessions[0], shared).on(batch.sessions) if is_batch and not in_tiles else []
        shared_record = self._record(group[0].options, group[0].asked) if is_batch else None

        def draw(session: int, job: int) -> None:
            (part, number), index = jobs[job], first + job
            if not part.has_pixels:
                part = self._prepared_again(part)
            record = shared_record or self._record(part.options, part.asked)
            (seed, subseed), steps = part.options.seeds(number), self._counter(index, part.steps)
            later = part.options.sampler_rng, part.options.eta_noise_seed_delta
            noise = partial(Noise, seed, part.options.rng, subseed, part.options.subseed_strength, *later)
            with self._context.span(f"picture {index + 1}", f"pictures {session + 1}" if session else "picture"):
                if in_tiles:
                    image = redraw(part, batch, shared, noise, steps)
                else:
                    drawing = drawings[session] if drawings else Drawing(part, batch.sessions[session], shared)
                    image = drawing.draw(noise, steps)
            parameters = str(a1111.parameters(part, seed, subseed))
            keep = partial(self._keep, index, options=part.options, number=number, parameters=parameters, record=record)
            whole = part.inputs.with_unmasked_pixels(image, part.options.mask_blur)
            try:
                whole = shared.enlarge(whole, part.after) if part.after else whole
            except BaseException:
                if (kept := keep(whole)).path:
                    log.warning("%s is saved as it was drawn; `sdnet upscale` can enlarge it", kept.path)
                raise
            keep(whole)

        if in_tiles:  # each picture has all the sessions
            for job in range(len(jobs)):
                draw(0, job)
                self._announce(first + job)
        else:
            hand_out(len(jobs), batch, draw, lambda job: self._announce(first + job))

    def _keep(
        self,
        index: int,
        image: Image.Image | Raster,
        options: Options,
        number: int,
        parameters: str,
        record: Record | None,
    ) -> Picture:
        """`number` is its place in the batch that `options` describe."""
        seed, subseed = options.seeds(number)
        picture = self._pictures[index] = Picture(image, seed, parameters, record)
        picture.index, picture.subseed = index, subseed
        picture.prompt, picture.negative_prompt = map(wildcards.literal, (options.prompt, options.negative_prompt))
        picture.varied = self._series.cells[index].varied if self._series else {}
        with self._context.span("save"):
            self._output.save(picture, index)
        return picture

    def _announce(self, index: int) -> None:
        self._events.picture(self._pictures[index])
        if self._unloads:
            self._pictures[index].unload()

    def _grid(self, pictures: Sequence[Picture]) -> Picture | None:
        if self._series is None or (image := self._series.grid(each.image for each in pictures)) is None:
            return None
        grid = Picture(image, pictures[0].seed, pictures[0].parameters, None)
        self._output.save_grid(grid)
        return grid
