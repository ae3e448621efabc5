"""The stages that draw a picture with a diffusion model: text, encode, denoise, decode and repair."""

from __future__ import annotations

from functools import partial

import numpy as np
from PIL.Image import Image

from sdnet import pictures
from sdnet.pipeline.denoise import Drawing
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.passes import Pass
from sdnet.pipeline.stages.upscale import upscaled
from sdnet.pipeline.task import Stage, Task, TaskRun
from sdnet.pipeline.upscaling import LATENT_UPSCALERS


class _WholePictureStage(Stage):
    """It is left out where the picture is drawn in tiles, each of which goes through these stages by itself."""

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        return task if task.is_all_tiles else task.with_stage(cls())


def _drawing(run: TaskRun) -> Drawing:
    """The pictures of a batch share one, so that their text, start picture and hints are worked out once."""
    if run.drawing is None:
        diffusion = run.task.diffusion
        assert diffusion is not None
        make = partial(Drawing, diffusion, run.shared.texts, run.shared.decode_seconds)
        run.drawing = run.shared.values.get(("drawing", diffusion), make)
    return run.drawing


class EncodeText(_WholePictureStage):
    order = 10

    def run(self, run: TaskRun) -> None:
        _drawing(run).conditioning(0, run.session)


class EncodeStartPicture(_WholePictureStage):
    order = 20

    def run(self, run: TaskRun) -> None:
        run.latent = _drawing(run).start_latent(run.session)


class Denoise(_WholePictureStage):
    """Runs the sampler once, or twice for hires fix, with an enlargement between the passes."""

    order = 30

    def run(self, run: TaskRun) -> None:
        drawing = _drawing(run)
        previewer = drawing.diffusion.model.latent.previewer
        run.steps.begin()
        for number, pass_ in enumerate(drawing.diffusion.passes):
            if number:
                run.latent = self._enlarged(run, pass_)
            for latent, denoised, seconds in drawing.sample(number, run.latent, run.new_noise(), run.session):
                run.latent = latent
                run.note_step(seconds, partial(previewer, denoised))
                if run.session.lost_old_keys:
                    run.exact_at.append(run.steps_made)
                    text = f"step {run.steps_made} was exact, since the keys and values of the last step were lost"
                    run.context.events.decision("", text, len(run.exact_at) == 1)
                has_steps_left = len(run.steps.seconds) < run.steps.total
                if previewer.used and not previewer.has_colours and has_steps_left:
                    drawing.learn_preview_colours(run.session)

    def _enlarged(self, run: TaskRun, pass_: Pass) -> np.ndarray:
        assert run.latent is not None
        drawing = _drawing(run)
        diffusion = drawing.diffusion
        first = diffusion.passes[0].frame
        if diffusion.between is None:
            space = diffusion.model.latent
            method = LATENT_UPSCALERS[diffusion.options.hires_upscaler]
            spans = pass_.frame.spans_in(first)
            return pictures.resize_latent(run.latent, *space.cells(pass_.size), method, space.packing, spans)
        larger = upscaled(run, first.cropped(drawing.decode(run.latent, run.session)), diffusion.between)
        return drawing.encode(pictures.to_array(pass_.frame.padded(larger)), run.session)


class Decode(_WholePictureStage):
    order = 40

    def run(self, run: TaskRun) -> None:
        assert run.latent is not None
        drawing = _drawing(run)
        run.image = drawing.diffusion.passes[-1].frame.cropped(drawing.decode(run.latent, run.session))


def draw(run: TaskRun) -> Image:
    """Take a tile, or the first pass of a tiled picture, through the stages above."""
    for stage in (EncodeText(), EncodeStartPicture(), Denoise(), Decode()):
        stage.run(run)
    assert isinstance(run.image, Image)
    return run.image


class Repair(Stage):
    """Puts the pixels that an inpainting mask keeps back into the picture."""

    order = 60

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        return task.with_stage(cls()) if task.diffusion and task.diffusion.inputs.mask else task

    def run(self, run: TaskRun) -> None:
        assert run.task.diffusion is not None and isinstance(run.image, Image)
        run.image = run.task.diffusion.inputs.with_unmasked_pixels(run.image, run.task.options.mask_blur)
