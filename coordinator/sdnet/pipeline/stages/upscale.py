"""The stages of upscaling. A network's tiles are spread over the workers."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from sdnet.cluster import Plan, PlanRequest
from sdnet.families.interface import UPSCALER
from sdnet.options import OptionError
from sdnet.pictures import Raster, flattened, read_raster
from sdnet.pictures.raster import resize_values
from sdnet.pictures.writing import file_bytes
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.task import Stage, Task, TaskRun
from sdnet.pipeline.upscaling import Upscaling, UpscalingPlanner
from sdnet.planning.splits import TILES, ModuleSplit
from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.tasks import Attempt
from sdnet.tiles import Mosaic, TileGrid
from sdnet_proto.errors import Flag, SdnetError
from sdnet_proto.halves import widened

PREVIEW_SIDE = 256
BAND_ROWS = 8  # of a tile. Its result is converted in bands that stay in the processor's cache.
TILES_IN_FLIGHT = 3  # on a lone GPU, which computes one while the others travel and are converted

OnTile = Callable[[float], None]  # gets the seconds of each finished tile


class ReadInput(Stage):
    """Reads the picture that is only upscaled. That waits for its turn, since a folder of photos would fill memory."""

    order = 0

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        if task.diffusion:
            return task
        if task.options.init_img is None:
            raise OptionError(Flag("init_img"), " must name the picture to enlarge")
        raster = read_raster(task.options.init_img)  # decoded now as well, so that a damaged file is refused early
        if raster.is_deep and task.options.type == "auto":  # half precision has too few digits for 16 bits
            task = replace(task, load_options=replace(task.load_options, dtype="f32"))
        suffix = ".jpg" if raster.mode == "CMYK" else ".png"  # PNG has no CMYK
        return replace(task, size=raster.size, suffix=suffix).with_stage(cls())

    def run(self, run: TaskRun) -> None:
        options = run.task.options
        assert options.init_img is not None
        run.source_file = file_bytes(options.init_img)
        run.image = read_raster(run.source_file)
        run.record = run.shared.start_record(replace(options, init_img=run.source_file), options)


class Upscale(Stage):
    order = 70

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        if upscaling := UpscalingPlanner(task.options, models).of_finished(task.size):
            return replace(task, upscaling=upscaling, size=upscaling.final_size).with_stage(cls())
        if task.diffusion:
            return task
        if task.options.remove_background is not True:
            raise OptionError(
                Flag("upscale_model"), " must name the network's file, or Lanczos", remedy="or give a width or a height"
            )
        return replace(task, upscaling=Upscaling(task.size, task.size, "None"))

    def run(self, run: TaskRun) -> None:
        source, upscaling = run.image, run.task.upscaling
        assert source is not None and upscaling is not None
        if isinstance(source, Image.Image):
            run.image = upscaled(run, source, upscaling)
        elif run.task.diffusion:
            run.image = _upscaled_raster(run, source, upscaling, None)
        else:  # upscaling is the whole task, so its tiles count as its steps
            preview = cache(lambda: ImageOps.contain(flattened(source.in_srgb()), (PREVIEW_SIDE, PREVIEW_SIDE)))
            run.steps.begin()
            run.image = _upscaled_raster(run, source, upscaling, partial(run.note_step, preview=preview))


def upscaled(run: TaskRun, picture: Image.Image, upscaling: Upscaling) -> Image.Image:
    return _upscaled_raster(run, Raster.of(picture), upscaling, None).image()


def _upscaled_raster(run: TaskRun, raster: Raster, upscaling: Upscaling, on_tile: OnTile | None) -> Raster:
    values = raster.with_clean_edges().values
    if upscaling.network is None:
        values = resize_values(values, upscaling.size, nearest=upscaling.label == "Nearest")
    elif raster.mode == "CMYK":  # the networks know light, so each ink is inverted, and black is a grey picture
        colours = _by_network(run, ~values[..., :3], upscaling, on_tile)
        black = _by_network(run, ~values[..., 3:], upscaling, None)
        values = ~np.concatenate([colours, black], axis=-1)
    elif raster.has_alpha:  # the networks know no transparency, so that is resampled
        colours = _by_network(run, values[..., :-1], upscaling, on_tile)
        values = np.concatenate([colours, resize_values(values[..., -1:], upscaling.size)], axis=-1)
    else:
        values = _by_network(run, values, upscaling, on_tile)
    width, height = upscaling.final_size
    left, top = (upscaling.size[0] - width) // 2, (upscaling.size[1] - height) // 2
    return replace(raster, values=np.ascontiguousarray(values[top : top + height, left : left + width]))


class _UpscaledTile(NamedTuple):
    values: np.ndarray
    worker: str
    seconds: float


def _by_network(run: TaskRun, values: np.ndarray, upscaling: Upscaling, on_tile: OnTile | None) -> np.ndarray:
    """`values` has one channel or three."""
    for number, grid in enumerate(upscaling.rounds):
        values = _round(run, resize_values(values, grid.size), upscaling, number, on_tile)
    return resize_values(values, upscaling.size)


def _round(run: TaskRun, values: np.ndarray, upscaling: Upscaling, number: int, on_tile: OnTile | None) -> np.ndarray:
    assert upscaling.network is not None
    grid = upscaling.rounds[number]
    tiles_before = sum(map(len, upscaling.rounds[:number]))
    scale = upscaling.network.scale
    mosaic = Mosaic(grid.scaled(scale), upscaling.margin * scale, values.shape[2], values.dtype)

    def take(index: int, tile: _UpscaledTile) -> None:
        mosaic.add(index, tile.values)
        if on_tile:
            on_tile(tile.seconds)
        else:
            run.context.progress(tile.worker, "tiles", tiles_before + index + 1, upscaling.tiles)

    request = replace(run.task.plan_request, workload=upscaling.workload)
    replicas = _replicas(run, request)
    if on_tile:
        names = [replica.lead for replica in replicas]
        run.context.events.planned(Plan({UPSCALER: ModuleSplit(names, TILES) if len(names) > 1 else tuple(names)}))
    if len(replicas) == 1 and not replicas[0].workers[replicas[0].lead].device.is_cpu:
        replicas = [replace(replicas[0]) for _ in range(TILES_IN_FLIGHT)]
    run.run_tiles(request, replicas[: len(grid)], len(grid), partial(_tile, values, upscaling, grid), take)
    return mosaic.values


def _replicas(run: TaskRun, request: PlanRequest) -> list[Replica]:
    """One on each worker that the place allows. In a farm the others are busy, so a picture keeps to its own."""
    scheduler = run.shared.scheduler
    assignments = scheduler.cluster.planner.assign_everywhere(request)
    if scheduler.bulk and not request.place.of(UPSCALER):
        assignments = [each for each in assignments if each.workers.keys() <= run.attempt.workers] or assignments
    return [Replica(request.workload, each.plan.placement, workers=each.workers) for each in assignments]


def _tile(values: np.ndarray, upscaling: Upscaling, grid: TileGrid, attempt: Attempt) -> _UpscaledTile:
    network = upscaling.network
    assert network is not None
    began = time.perf_counter()
    tile = grid.cut_values(values, attempt.index)
    white = np.iinfo(values.dtype).max
    pixels = np.broadcast_to(tile / np.float32(white / 255), (*tile.shape[:2], 3))
    y = attempt.session.run(upscaling.phase(grid), {"x": network.input(pixels)})["y"]
    levels = np.empty((len(tile) * network.scale, tile.shape[1] * network.scale, values.shape[2]), values.dtype)
    for top in range(0, len(tile), BAND_ROWS):
        bottom = min(top + BAND_ROWS, len(tile))
        band = widened(y[:, top * y.shape[1] // len(tile) : bottom * y.shape[1] // len(tile)])
        if not np.isfinite(band).all():
            raise SdnetError(
                f"{upscaling.label} gave values that are not finite",
                remedy="check that its file is whole",
                usage="try --type f32, and check that its file is whole",
            )
        enlarged = network.output(pixels[top:bottom], band)
        if values.shape[2] == 1:
            enlarged = enlarged.mean(axis=-1, keepdims=True)
        levels[top * network.scale : bottom * network.scale] = np.rint(enlarged * (white // 255)).clip(0, white)
    return _UpscaledTile(levels, attempt.placement[UPSCALER][0], time.perf_counter() - began)
