"""Face repair, which other tools call ADetailer: what a detector finds is redrawn at the model's size and put back.

All the regions of one detector start from the same picture and are pasted in their order. So they can be drawn side by
side, and the result does not depend on the workers, even where regions overlap.
"""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageChops

from sdnet import pictures
from sdnet.cluster import PlanRequest
from sdnet.context import warn
from sdnet.lookup.files import bare_name
from sdnet.pictures import Raster
from sdnet.pictures.regions import Box, Size, region, size_of, steep
from sdnet.pipeline import sizes
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import DiffusionSetup
from sdnet.pipeline.repair_areas import Area, areas_of
from sdnet.pipeline.repairs import RepairSetup, prepare_repairs, with_repairs
from sdnet.pipeline.sketch import Sketch
from sdnet.pipeline.stages.diffusion import draw
from sdnet.pipeline.task import Stage, Task, TaskRun
from sdnet.planning.splits import PATCHES, in_flight
from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.tasks import Attempt
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

MOST_STRETCH = 1.1  # beyond it, a region is drawn in its own shape
MOST_REDUCTION = 2  # beyond it, a region comes back visibly softer than it was


class _Region(NamedTuple):
    number: int  # among all that were found, which gives its prompt and its seed
    area: Area
    box: Box  # the area with its surroundings, which is what is drawn
    drawing: DiffusionSetup


class ADetailer(Stage):
    order = 65

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        repairs = prepare_repairs(task.options, task.diffusion.native_size, models) if task.diffusion else ()
        if not repairs:
            return task
        return replace(task, repairs=repairs, options=with_repairs(task.options, repairs)).with_stage(cls())

    def run(self, run: TaskRun) -> None:
        assert run.task.diffusion is not None
        inputs = run.task.diffusion.inputs
        if run.task.only_repairs:
            assert inputs.region is not None
            run.image = inputs.original or inputs.region.whole
        allowed = _share_drawn(run.task.diffusion)
        for repair in run.task.repairs:
            _repair(run, repair, allowed)


def _share_drawn(setup: DiffusionSetup) -> Image.Image | None:
    """With a mask, how much of each pixel of the finished picture may be repainted."""
    inputs = setup.inputs
    if inputs.extension:
        return inputs.extension.mask()
    if inputs.region:
        return inputs.region.mask
    return inputs.mask and pictures.blur_mask(inputs.mask, setup.options.mask_blur)


def _repair(run: TaskRun, repair: RepairSetup, allowed: Image.Image | None) -> None:
    assert run.image is not None
    picture = run.image.in_srgb() if isinstance(run.image, Raster) else run.image
    source = pictures.flattened(picture)
    regions = _regions(run, repair, source, allowed)
    run.steps.change_total(sum(each.drawing.steps for each in regions) - repair.steps)
    if not regions:
        return
    canvas = _Canvas(picture)
    sketch = Sketch(source)

    def draw_region(attempt: Attempt) -> Image.Image:
        number, area, box, drawing = regions[attempt.index]
        size = drawing.inputs.final_size
        start = pictures.resize_picture(source.crop(box), size)
        mask = pictures.resize_picture(area.within(box).mask, size)
        drawing = replace(drawing, inputs=replace(drawing.inputs, start=start, mask=mask))
        part = run.for_part((repair.suffix, number), drawing, attempt, partial(sketch.shown, box))
        part.task = replace(part.task, seed=run.task.seed + number, subseed=run.task.subseed + number)
        drawn = pictures.flattened(draw(part))
        sketch.add(box, drawn)
        return drawn

    def take(index: int, drawn: Image.Image) -> None:
        canvas.paste(regions[index], drawn)

    request = replace(run.task.plan_request, workload=replace(regions[0].drawing.workload, pictures=len(regions)))
    run.steps.begin()
    run.run_tiles(request, _replicas(run, request), len(regions), draw_region, take)
    run.image = canvas.in_place_of(run.image)


def _regions(run: TaskRun, repair: RepairSetup, source: Image.Image, allowed: Image.Image | None) -> list[_Region]:
    args = repair.args
    run.context.cancellation.check()
    with run.context.stage("detect", "", "regions to repair"), run.context.span("detect"):
        found = repair.detector.detect(source, args.confidence, args.nms, args.input_size)
        areas = areas_of(found, args, source.size, allowed)
    regions = []
    for number, area in enumerate(areas):
        box = region(area.box, args.inpaint_padding, source.size, repair.size)
        if drawing := repair.drawing(number, _drawn_size(size_of(box), repair)):
            regions.append(_Region(number, area, box, drawing))
    _report(run, repair, len(found), regions)
    return regions


def _drawn_size(shape: Size, repair: RepairSetup) -> Size:
    """Where the picture's edges keep a region from having the usual shape, it has as many pixels in its own."""
    stretch = shape[0] * repair.size[1] / (shape[1] * repair.size[0])
    if 1 / MOST_STRETCH <= stretch <= MOST_STRETCH or not repair.drawings:
        return repair.size
    scale = math.sqrt(math.prod(repair.size) / math.prod(shape))
    return sizes.completed(None, None, sizes.scaled(shape, scale), repair.drawings[0].model)


def _report(run: TaskRun, repair: RepairSetup, found: int, regions: list[_Region]) -> None:
    task = run.task
    source = task.asked.init_img
    name = f"the picture of seed {task.seed}"
    if task.only_repairs:
        name = bare_name(source) if isinstance(source, str) else "the photo"
    detector = bare_name(repair.path)
    if regions:
        log.info("%s: repairing %d of the %d that %s found", name, len(regions), found, detector)
    elif found:
        cause = f"{name} is left as it is, since the mask or the repair's settings leave out all that {detector} found"
        warn(cause, field=f"extra_ad_args{repair.suffix}")
    else:
        what = repair.detector.labels[0] if len(repair.detector.labels) == 1 else "region to repair"
        warn(
            f"{detector} found no {what} in {name}, so that is left as it is",
            field=f"ad_model{repair.suffix}",
            remedy=f"if there is one, lower the confidence from {repair.args.confidence:g}",
        )
    if any(math.prod(size_of(each.box)) > MOST_REDUCTION**2 * math.prod(repair.size) for each in regions):
        warn(
            "a region is much larger than the {}x{} at which it is redrawn, so it loses detail".format(*repair.size),
            field=f"extra_ad_args{repair.suffix}",
            remedy="raise inpaint_width, or leave large ones out with mask_max_ratio",
        )


def _replicas(run: TaskRun, request: PlanRequest) -> list[Replica]:
    """A picture that has the workers to itself is planned for its regions. Any other keeps to its own workers."""
    scheduler = run.shared.scheduler
    workload = request.workload
    assignment = run.session.assignment
    if workload.pictures > 1 and request.place.split != PATCHES and scheduler.is_alone(run.attempt):
        with suppress(SdnetError):  # a placed worker may be lost by now, and the picture's own have taken over
            planned = scheduler.cluster.planner.assign(request, run.context)
            placements = in_flight(workload, planned.plan.placement)
            return [Replica(workload, placement, workers=planned.workers) for placement in placements]
    placement = {module: assignment.plan.placement[module] for module in workload.modules}
    return [Replica(workload, placement, workers=assignment.workers)]


class _Canvas:
    """The picture while its regions are put back. Its transparency never changes."""

    def __init__(self, picture: Image.Image) -> None:
        self._colours = picture.convert("RGB")
        self._alpha = picture.getchannel("A") if picture.mode == "RGBA" else None
        self._touched = Image.new("L", picture.size)

    def paste(self, part: _Region, drawn: Image.Image) -> None:
        mask = part.area.within(part.box).mask
        if self._alpha:  # the model saw these pixels over white
            mask = ImageChops.multiply(mask, self._alpha.crop(part.box))
        self._colours.paste(pictures.resize_picture(drawn, size_of(part.box)), part.box, mask)
        self._touched.paste(255, part.box, mask)

    def in_place_of(self, original: Image.Image | Raster) -> Image.Image | Raster:
        picture = self._colours
        if self._alpha:
            picture.putalpha(self._alpha)
        if not isinstance(original, Raster):
            return picture
        raster = original.repainted(picture, steep(self._touched))
        if original.has_alpha and raster.has_alpha and raster.is_deep == original.is_deep:
            raster.values[..., -1] = original.values[..., -1]  # all 16 bits of it
        return raster
