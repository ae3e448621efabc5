"""The stages that run detectors: maps and masks before a picture is drawn, and the cut-out afterwards."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from PIL import ImageChops
from PIL.Image import Image

from sdnet import pictures
from sdnet.context import warn
from sdnet.lookup.files import picture_name
from sdnet.options import Control, Options, PictureSource
from sdnet.pictures import Raster
from sdnet.pictures.cut_out import cut_out
from sdnet.pipeline.inputs import Inputs
from sdnet.pipeline.maps import BACKGROUND, detector_files, make_map, subject_of
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import DiffusionSetup, wanted_detectors
from sdnet.pipeline.reading import read_inputs
from sdnet.pipeline.task import Stage, Task, TaskRun
from sdnet.vision.network import NothingFound
from sdnet_proto.errors import error_from


@dataclass(frozen=True)
class Preprocess(Stage):
    """Puts the maps in place of their photos, and the background in place of a mask of everything.

    It waits for the picture's turn, since a detector takes seconds and a folder may hold a thousand photos.
    """

    order = 5
    models: ModelCache

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        return task.with_stage(cls(models)) if task.diffusion and wanted_detectors(task.options) else task

    def run(self, run: TaskRun) -> None:
        setup = run.task.diffusion
        assert setup is not None
        once = run.shared.values.get
        inputs = once(("detected inputs", setup.inputs), partial(self.inputs, setup))
        run.task = replace(run.task, diffusion=once(("detected", setup), partial(setup.with_inputs, inputs)))

    def inputs(self, setup: DiffusionSetup) -> Inputs:
        """The settled options are read once more, so that maps and masks are fitted as those from files are."""
        options, asked = setup.options, setup.asked
        units = zip(options.controls, asked.controls, strict=True)
        kinds = options.ref_preprocess or ("none",) * len(asked.ref_image)
        references = zip(kinds, setup.inputs.references, asked.ref_image, strict=True)
        ready = replace(
            options,
            controls=tuple(self._with_map(setup, unit, given.image or asked.init_img) for unit, given in units),
            ref_image=tuple(self._map(options, *each) for each in references),
            ref_preprocess=(),
            ip_adapter=(),
            ip_adapter_image=(),
        )
        if options.remove_background == "mask":
            background = self._background(options, asked.init_img)
            ready = replace(ready, mask=background, remove_background=False)
        inputs = read_inputs(ready, setup.model, self.models, 1)
        return replace(inputs, image_prompts=setup.inputs.image_prompts)

    def _with_map(self, setup: DiffusionSetup, unit: Control, given: PictureSource | None) -> Control:
        if unit.detector in ("none", "canny"):  # edges are found at the size of each pass
            return unit
        extension = setup.inputs.extension
        photo = unit.image or (extension.canvas() if extension else setup.options.init_img)
        assert photo is not None
        made = self._map(setup.options, unit.detector, pictures.read_picture(photo), given)
        return replace(unit, image=made, preprocess="none")

    def _map(self, options: Options, kind: str, photo: Image, given: PictureSource | None) -> Image:
        try:
            return photo if kind == "none" else make_map(kind, photo, options, self.models)
        except NothingFound as error:
            raise error_from(NothingFound, error.problem, f"{_name_of(given)}: ", field="preprocess") from None

    def _background(self, options: Options, given: PictureSource | None) -> Image:
        assert options.init_img is not None
        subject = subject_of(pictures.read_picture(options.init_img), options, self.models)
        darkest, brightest = subject.getextrema()
        if brightest < 128 or darkest >= 128:  # type: ignore[operator]
            cause = f"no subject was found in {_name_of(given)} that stands out from a background"
            raise NothingFound(cause, field="remove_background", remedy="give a mask of your own")
        return ImageChops.invert(subject)


def _name_of(source: PictureSource | None) -> str:
    return picture_name(source) or "the photo"


@dataclass(frozen=True)
class RemoveBackground(Stage):
    """It follows the upscaler, so that the edge is found in the finished pixels."""

    order = 80
    models: ModelCache

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        if task.options.remove_background is not True:
            return task
        if task.diffusion is None:
            files = detector_files([BACKGROUND], task.options, models)
            task = replace(task, options=task.options.updated(files), suffix=".png")
        return task.with_stage(cls(models))

    def run(self, run: TaskRun) -> None:
        assert run.image is not None
        raster = run.image if isinstance(run.image, Raster) else Raster.of(run.image)
        subject = subject_of(raster.in_srgb(), run.task.options, self.models)
        if subject.getbbox():
            run.image = cut_out(raster, subject)
        else:
            warn("no subject was found in a picture, so it keeps its background", field="remove_background")
