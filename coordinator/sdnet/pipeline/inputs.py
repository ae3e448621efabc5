"""The input pictures, fitted to the size that is drawn: cropped, cut to a region, extended or left for tiles."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image as Pillow
from PIL.Image import Image

from sdnet import pictures
from sdnet.families import Model
from sdnet.families.interface import ImagePrompt
from sdnet.options import MIN_SIDE, Control, OptionError, Options
from sdnet.pictures import Raster
from sdnet.pictures.frames import Frame
from sdnet.pictures.outpainting import Extension
from sdnet.pictures.regions import Region, Size, region, size_of, steep
from sdnet.pipeline import sizes
from sdnet.tiles import TileGrid
from sdnet_proto.errors import Flag

log = logging.getLogger(__name__)

WHOLE_PICTURE = 1 << 16  # as a padding
# Outpainting blends the picture's edge over a share of the model's size, and over no fewer than so many pixels.
BAND_SHARE, LEAST_BAND = 1 / 16, 16


@dataclass(frozen=True, eq=False)
class Inputs:
    """Fitting what is `settled` gives these again, which is what lets a saved picture hold it and be drawn again."""

    frames: tuple[Frame, ...]  # of each pass
    start: Image | None  # fills the first frame, unless tiles redraw it. With a mask, it has that frame's `size`
    mask: Image | None = None  # the same
    maps: tuple[Image | None, ...] = ()  # before Canny. With tiles, None stands for the picture that they redraw
    references: tuple[Image, ...] = ()
    image_prompts: tuple[ImagePrompt, ...] = ()
    region: Region | None = None  # that `start` and `mask` were cut from
    extension: Extension | None = None  # in outpainting, what `start` and `mask` were made from
    original: Raster | None = None  # the picture to repair, if it has more than 8-bit sRGB can hold
    tiles: TileGrid | None = None  # of the last pass
    settled: Mapping[str, Any] | None = None  # as options, with "controls" for their pictures alone
    units: tuple[Control, ...] = ()  # the ControlNets, with their preprocessors and types decided

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(frame.size for frame in self.frames)

    @property
    def final_size(self) -> Size:
        if self.extension:
            return self.extension.size
        return self.region.whole.size if self.region else self.sizes[-1]

    def hints(self, options: Options, frame: Frame) -> list[Image]:
        """What each ControlNet sees of all that is drawn."""
        return [self._hint(unit, each, frame) for unit, each in zip(options.controls, self.maps, strict=True)]

    def _hint(self, unit: Control, given: Image | None, frame: Frame) -> Image:
        """Edges are found after resizing, so that they are one pixel wide at every size."""
        fit = "crop" if self.tiles else "stretch"
        picture = pictures.resize_picture(given, frame.inner, fit) if given else Pillow.new("RGB", frame.inner)
        picture = frame.padded(picture)
        if unit.detector == "canny":
            return pictures.canny(picture, *unit.thresholds)
        if unit.type == "repaint":  # a Union ControlNet draws what is black
            picture.paste(0, mask=Pillow.fromarray(self.repainted_pixels))
        return picture

    @cached_property
    def padded_start(self) -> Image | None:
        return self.start and self.frames[0].padded(self.start)

    @cached_property
    def padded_mask(self) -> Image | None:
        return self.mask and self.frames[0].padded(self.mask)

    @cached_property
    def repainted_pixels(self) -> np.ndarray:
        """(height, width) of what is drawn, true where the mask has at least half of its brightest value."""
        mask = np.asarray(self.padded_mask)
        return mask > mask.max() // 2

    def with_unmasked_pixels(self, drawn: Image, mask_blur: float) -> Image | Raster:
        """The VAE alters every pixel a little, so what the mask keeps is taken from the init image."""
        if self.start is None or self.mask is None:
            return drawn
        if self.extension:
            picture = self.extension.joined(drawn)
            return self.original.repainted(picture, self.extension.share_drawn()) if self.original else picture
        soft = self.mask if self.region else pictures.blur_mask(self.mask, mask_blur)
        picture = Pillow.composite(drawn, self.start.convert(drawn.mode), soft)
        if self.region:
            picture, soft = self.region.paste(picture), self.region.mask
        return self.original.repainted(picture, steep(soft)) if self.original else picture

    def within(self, options: Options) -> Options:
        given = dict(self.settled or {})
        units = zip(options.controls, self.units, given["controls"], strict=True)
        given["controls"] = tuple(
            replace(unit, image=picture, preprocess=decided.preprocess, type=decided.type)
            for unit, decided, picture in units
        )
        return replace(options, **given)


def cropped_inputs(
    model: Model, both: tuple[Size, ...], start: Image | None, mask: Image | None, maps: list[Image | None]
) -> Inputs:
    """Everything is cropped to the size that was asked for."""
    frames = sizes.frames_of(both, model)
    if start and mask:
        _check_shape(mask, start.size, both[0])
        mask = _painted(pictures.resize_picture(mask, both[0], "crop"))
    hints, recorded = _cropped_maps(maps, start, frames[-1].inner)
    start = start and pictures.resize_picture(start, both[0] if mask else frames[0].inner, "crop")
    settled = {"width": both[0][0], "height": both[0][1], "init_img": start, "mask": mask, "controls": recorded}
    return Inputs(frames, start, mask, hints, settled=settled | {"only_masked": None, "tiled": None})


def inpainting_inputs(options: Options, model: Model, whole: Image, mask: Image, maps: list[Image | None]) -> Inputs:
    """The result has the size of `whole`, and its pixels outside the mask."""
    _check_shape(mask, whole.size, whole.size)
    mask = _painted(pictures.resize_picture(mask, whole.size))
    soft = pictures.blur_mask(mask, options.mask_blur)
    padding = options.only_masked_padding
    painted = _painted(soft).getbbox() or (0, 0, *whole.size)
    if options.only_masked or (options.only_masked is None and sizes.is_too_large(whole.size, model)):
        size = sizes.region_size(options, painted, whole.size, model)
        if options.only_masked is None:
            log.info(
                "drawing only the masked region, at %dx%d, since %dx%d is large for this model", *size, *whole.size
            )
    else:
        size, padding = sizes.size_for(whole.size, model), WHOLE_PICTURE  # it is stretched to that, and back
        if size == whole.size and whole.mode == "RGB":
            return cropped_inputs(model, (size,), whole, mask, maps)
    part = Region(whole, soft, region(painted, padding, whole.size, size))
    start = pictures.flattened(whole)
    hints = tuple(part.cut(each, size) for each in _or_start(maps, start))
    settled = {"width": size[0], "height": size[1], "init_img": whole, "mask": mask, "controls": maps}
    settled |= {"only_masked": True, "only_masked_padding": padding}
    frames = sizes.frames_of((size,), model)
    return Inputs(frames, part.cut(start, size), part.cut(soft, size), hints, region=part, settled=settled)


def outpainting_inputs(
    options: Options, model: Model, picture: Image, background: Image | None, maps: list[Image | None]
) -> Inputs:
    """The whole canvas is drawn, at the nearest size that the model takes, so that it sees all of the picture."""
    whole, box = sizes.outpainted(options, picture.size)
    size = whole if min(whole) < MIN_SIDE else sizes.size_for(whole, model)
    picture = pictures.resize_picture(picture, size_of(box))
    frame = sizes.frame_of(size, model)
    usual_band = max(model.defaults.size * BAND_SHARE, LEAST_BAND) * whole[0] / frame.inner[0]
    band = options.mask_blur or min(usual_band, min(picture.size) / 4)
    repainted = background and pictures.blur_mask(pictures.resize_picture(background, picture.size), options.mask_blur)
    extension = Extension(picture, whole, box[:2], max(1, round(band)), repainted)
    start = pictures.resize_picture(extension.canvas(), size)
    mask = extension.mask().resize(size, Pillow.Resampling.BILINEAR)
    hints, recorded = _cropped_maps(maps, start, frame.inner)
    settled = {"width": whole[0], "height": whole[1], "init_img": picture, "mask": background, "controls": recorded}
    settled["only_masked"] = None
    return Inputs((frame,), start, mask, hints, extension=extension, settled=settled)


def tiled_inputs(
    options: Options, model: Model, both: tuple[Size, ...], start: Image | None, maps: list[Image | None]
) -> Inputs:
    """The pictures stay at their own size, which is most often far below the result's."""
    side = options.tile_size or model.defaults.size
    overlap = side // 8 if options.tile_overlap is None else options.tile_overlap
    if overlap > side // 2:
        raise OptionError(Flag("tile_overlap"), f" may be half of a tile, which is {side // 2} here, not {overlap}")
    if start and options.hires:
        start = pictures.resize_picture(start, both[0], "crop")
    settled = {"width": both[0][0], "height": both[0][1], "init_img": start, "controls": maps, "tiled": True}
    tiles = TileGrid.over(both[-1], side, overlap, model.defaults.multiple)
    frames = (*sizes.frames_of(both[:-1], model), Frame.exact(both[-1]))
    return Inputs(frames, start, maps=tuple(maps), tiles=tiles, settled=settled)


def _cropped_maps(
    maps: list[Image | None], start: Image | None, size: Size
) -> tuple[tuple[Image, ...], list[Image | None]]:
    """Return what each ControlNet sees, and the same for the record, with None where that is the start picture."""
    hints = tuple(pictures.resize_picture(each, size, "crop") for each in _or_start(maps, start))
    return hints, [each and hint for each, hint in zip(maps, hints, strict=True)]


def _or_start(maps: list[Image | None], start: Image | None) -> list[Image]:
    found = [each or start for each in maps]
    if not all(found):
        raise OptionError(
            "each ControlNet needs a control picture",
            field="control_image",
            usage="give each --control-net FILE a --control-image FILE",
        )
    return list(filter(None, found))


def _check_shape(mask: Image, start: Size, size: Size) -> None:
    """A mask must have the proportions of the init image, or exactly the `size` that is drawn."""
    if mask.size != size and abs(math.log(mask.width * start[1] / (mask.height * start[0]))) > 0.02:
        raise OptionError(
            f"the mask is {mask.width}x{mask.height} but the init image is {start[0]}x{start[1]}, so it would repaint "
            "the wrong part",
            field="mask",
            remedy="paint the mask over this picture, or over a copy of the same shape",
        )


def _painted(mask: Image) -> Image:
    if not mask.getbbox():
        raise OptionError(
            "the mask is black all over the picture",
            field="mask",
            remedy="paint over what should change",
            usage="paint in white what should be repainted",
        )
    return mask
