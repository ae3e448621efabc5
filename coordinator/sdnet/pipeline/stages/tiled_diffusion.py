"""The stage that draws a large picture again tile by tile, which other tools call tiled diffusion or SD upscale."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from sdnet import pictures
from sdnet.pipeline.denoise import Drawing
from sdnet.pipeline.inputs import Inputs
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import DiffusionSetup
from sdnet.pipeline.sketch import Sketch
from sdnet.pipeline.stages.diffusion import draw
from sdnet.pipeline.stages.upscale import upscaled
from sdnet.pipeline.task import Stage, Task, TaskRun
from sdnet.sampling import Noise
from sdnet.scheduler.tasks import Attempt
from sdnet.tiles import Mosaic


class TiledDiffusion(Stage):
    """Neighbouring tiles start from the same noise where they overlap, so they draw much the same there."""

    order = 50

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        return task.with_stage(cls()) if task.diffusion and task.diffusion.inputs.tiles else task

    def run(self, run: TaskRun) -> None:
        diffusion = run.task.diffusion
        assert diffusion is not None
        grid = diffusion.inputs.tiles
        assert grid is not None
        options = diffusion.options
        space = diffusion.model.latent
        base = _enlarged_start(run, diffusion)
        maps = [pictures.resize_picture(each, grid.size, "crop") if each else base for each in diffusion.inputs.maps]
        noise = run.new_noise()((1, *space.cells(grid.covered), space.channels))
        strength = options.hires_denoising_strength if options.hires else options.strength
        pass_ = replace(diffusion.passes[-1], tiles=1)
        mosaic = Mosaic(grid)
        sketch = Sketch(base)

        def draw_tile(attempt: Attempt) -> Image.Image:
            index = attempt.index
            start = grid.cut(base, index)
            hints = tuple(grid.cut(each, index) for each in maps)
            tile = replace(
                diffusion,
                options=replace(options, init_img=start, strength=strength),
                inputs=Inputs((pass_.frame,), start, maps=hints, image_prompts=diffusion.inputs.image_prompts),
                passes=(pass_,),
            )
            left, top, right, bottom = (length // space.downscale for length in grid.box(index))
            tile_run = run.for_part(index, tile, attempt, partial(sketch.shown, grid.box(index)))
            tile_run.tile_noise = partial(_TileNoise, noise[:, top:bottom, left:right], options.rng)
            drawn = pictures.flattened(draw(tile_run))
            sketch.add(grid.box(index), drawn)
            return drawn

        replicas = run.shared.scheduler.tile_replicas(run.attempt)
        run.run_tiles(run.attempt.group.request, replicas, len(grid), draw_tile, mosaic.add)
        run.image = mosaic.picture


def _enlarged_start(run: TaskRun, diffusion: DiffusionSetup) -> Image.Image:
    upscaling = diffusion.between
    assert upscaling is not None
    if diffusion.options.hires:
        first_pass = replace(diffusion, passes=diffusion.passes[:1])
        picture = draw(replace(run, drawing=Drawing(first_pass, run.shared.texts, run.shared.decode_seconds)))
    else:
        assert diffusion.inputs.start is not None
        picture = pictures.resize_picture(diffusion.inputs.start, upscaling.source, "crop")
    return upscaled(run, pictures.flattened(picture), upscaling)


class _TileNoise(Noise):
    """What a sampler adds later is the tile's own. Its seed follows from the first, and so from the picture's."""

    def __init__(self, first: np.ndarray, rng: str) -> None:
        super().__init__(int(first[0, 0, 0, :1].view(np.uint32)[0]), rng)
        self._waiting = [np.ascontiguousarray(first)]

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._waiting.pop() if self._waiting else super().__call__(shape)
