"""Reads the input pictures, settles the size to draw, and fits them to it."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace

from PIL.Image import Image

from sdnet import pictures
from sdnet.families import Model
from sdnet.files.progress import Progress
from sdnet.options import MAX_SIDE, MIN_SIDE, Control, OptionError, Options, check_size

log = logging.getLogger(__name__)

Size = tuple[int, int]
# An input with more than this many times the pixels that the model was trained on is a camera's, and is scaled down.
LARGEST_KEPT = 4
MAX_ASPECT = 32  # of a reference


@dataclass(frozen=True)
class Inputs:
    """Fitting these again changes nothing, which is what lets a saved picture hold them and be drawn again."""

    sizes: tuple[Size, ...]  # of each pass
    start: Image | None  # at the first size
    mask: Image | None  # the same
    maps: tuple[Image, ...]  # at the last size, before Canny
    references: tuple[Image, ...] = ()

    def hints(self, controls: tuple[Control, ...], size: Size) -> list[Image]:
        """Edges are found after resizing, so that they are one pixel wide at every size."""
        fitted = [pictures.resize_picture(picture, size) for picture in self.maps]
        return [pictures.canny(each) if unit.canny else each for unit, each in zip(controls, fitted, strict=True)]

    def within(self, options: Options) -> Options:
        controls = tuple(replace(unit, image=each) for unit, each in zip(options.controls, self.maps, strict=True))
        width, height = self.sizes[0]
        given = {"init_img": self.start, "mask": self.mask, "controls": controls, "ref_image": self.references}
        return replace(options, width=width, height=height, **given)  # type: ignore[arg-type]


def read_inputs(options: Options, model: Model, progress: Progress) -> Inputs:
    native, multiple = model.defaults.size, model.defaults.multiple
    for name in ("width", "height", "hires_width", "hires_height"):
        if (side := getattr(options, name)) and side % multiple:
            lower = side // multiple * multiple
            raise OptionError(
                f"--{name.replace('_', '-')} must be a multiple of {multiple} for {model.label}, "
                f"such as {lower} or {lower + multiple}, not {side}"
            )
    if options.mask is not None and options.init_img is None:
        raise OptionError("--mask needs the picture to repaint; give it as --init-img FILE")
    if options.mask is not None and options.hires:
        raise OptionError("--hires would repaint what --mask keeps; inpaint at the size you want, with -W and -H")
    start = None if options.init_img is None else pictures.read_picture(options.init_img, "init image")
    maps = [pictures.read_picture(unit.image, "control image", control=not unit.canny) for unit in options.controls]
    references = model.fit_references(_read_references(options, model), progress) if options.ref_image else None
    if references and start is None:
        size = _completed(options.width, options.height, references.size, multiple)
    else:
        size = _size(options, start or next(iter(maps), None), native, multiple)
    sizes = (size, _hires_size(options, size, multiple)) if options.hires else (size,)
    mask = None
    if start is not None and options.mask is not None:
        mask = _fit_mask(pictures.read_mask(options.mask), start.size, size)
    return Inputs(
        sizes,
        start and pictures.resize_picture(start, size, "crop"),
        mask,
        tuple(pictures.resize_picture(picture, sizes[-1], "crop") for picture in maps),
        references.pictures if references else (),
    )


def _read_references(options: Options, model: Model) -> list[Image]:
    found = [pictures.read_picture(each, "reference picture", alpha=model.latent.alpha) for each in options.ref_image]
    for number, picture in enumerate(found, 1):
        if min(picture.size) < model.defaults.multiple or max(picture.size) > MAX_ASPECT * min(picture.size):
            raise OptionError(
                f"reference picture {number} is {picture.width}x{picture.height}; a side must have "
                f"{model.defaults.multiple} pixels, and be at most {MAX_ASPECT} times the other"
            )
    return found


def _side(length: float, multiple: int) -> int:
    return min(max(round(length / multiple) * multiple, MIN_SIDE), MAX_SIDE)


def _completed(width: int | None, height: int | None, shape: Size, multiple: int) -> Size:
    """The side that is missing follows from the other and the proportions of `shape`."""
    scale = width / shape[0] if width else height / shape[1] if height else 1
    size = width or _side(shape[0] * scale, multiple), height or _side(shape[1] * scale, multiple)
    check_size(*size)
    return size


def _size(options: Options, picture: Image | None, native: int, multiple: int) -> Size:
    if picture is None:
        size = options.width or native, options.height or native
        check_size(*size)
        return size
    share = picture.width * picture.height / native**2
    if options.width or options.height or share <= LARGEST_KEPT:
        return _completed(options.width, options.height, picture.size, multiple)
    size = _side(picture.width / math.sqrt(share), multiple), _side(picture.height / math.sqrt(share), multiple)
    log.info("drawing at %dx%d, since %dx%d is far above this model's size; -W sets another", *size, *picture.size)
    return size


def _hires_size(options: Options, size: Size, multiple: int) -> Size:
    if options.hires_width or options.hires_height:
        return _completed(options.hires_width, options.hires_height, size, multiple)
    width, height = (int(side * options.hires_scale) // multiple * multiple for side in size)
    check_size(width, height)
    return width, height


def _fit_mask(mask: Image, start: Size, size: Size) -> Image:
    if mask.size != size and abs(math.log(mask.width * start[1] / (mask.height * start[0]))) > 0.02:
        log.warning("the mask is %dx%d but the init image is %dx%d, so the mask is stretched", *mask.size, *start)
        mask = pictures.resize_picture(mask, start)
    mask = pictures.resize_picture(mask, size, "crop")
    if not mask.getbbox():
        raise OptionError("the mask is black all over the picture; paint in white what should be repainted")
    return mask
