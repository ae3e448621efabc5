"""Settles the sizes to draw at, from the options, the input pictures and the model's own size."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

from PIL.Image import Image

from sdnet.families import Model
from sdnet.families.interface import References
from sdnet.options import MAX_PIXELS, MAX_SIDE, MIN_SIDE, OptionError, Options, check_size
from sdnet.pictures.frames import Frame
from sdnet.pictures.regions import Box, Size, region, size_of
from sdnet_proto.errors import Flag

log = logging.getLogger(__name__)

# An input with more than this many times the pixels that the model was trained on is too large to draw whole.
LARGEST_KEPT = 4
REGION_STEP = 64  # few sizes, so that the next mask finds its graphs loaded
MOST_CROPPED = 0.02  # of a side, where sdnet chooses the size
TILE_STRENGTH = 0.35  # much above it, each tile draws the whole prompt
# Where outpainting puts the picture, as shares of the room that is left across and down.
ANCHORS = {"centre": (0.5, 0.5), "left": (0, 0.5), "right": (1, 0.5), "top": (0.5, 0), "bottom": (0.5, 1)}


def scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def covering(shape: Size, width: int | None, height: int | None) -> Size:
    """The smallest size with the proportions of `shape` that reaches each side that is given."""
    matches = [scaled(shape, side / own) for side, own in zip((width, height), shape, strict=True) if side]
    return min(size for size in matches if size[0] >= (width or 0) and size[1] >= (height or 0))


def _side(length: float, multiple: int) -> int:
    return min(max(round(length / multiple) * multiple, MIN_SIDE), MAX_SIDE)


def is_taken(sides: Iterable[int], multiple: int) -> bool:
    """Whether a model draws these sides as they are. A side that follows from such ones is rounded to be one too."""
    return all(side >= MIN_SIDE and side % multiple == 0 for side in sides)


def frame_of(size: Size, model: Model, enlarge: bool = False) -> Frame:
    """A size below the model's smallest is drawn with the model's own number of pixels, which it draws best."""
    inner = size
    if enlarge or min(size) < MIN_SIDE:
        if MIN_SIDE * max(size) > MAX_SIDE * min(size):
            raise OptionError(
                f"a picture of {size[0]}x{size[1]} is too narrow to draw: one side may be at most "
                f"{MAX_SIDE // MIN_SIDE} times the other",
                field="width" if size[0] < size[1] else "height",
            )
        native = min(model.defaults.size / math.sqrt(math.prod(size)), MAX_SIDE / max(size))
        inner = scaled(size, max(native, MIN_SIDE / min(size), 1))
    width, height = (math.ceil(side / model.defaults.multiple) * model.defaults.multiple for side in inner)
    return Frame(size, inner, (width, height))


def frames_of(sizes: tuple[Size, ...], model: Model) -> tuple[Frame, ...]:
    """One for each pass. If the first is drawn enlarged, so is the second, which would otherwise lose its detail."""
    return tuple(frame_of(size, model, enlarge=min(sizes[0]) < MIN_SIDE) for size in sizes)


def completed(width: int | None, height: int | None, shape: Size, model: Model) -> Size:
    """The side that is missing follows from the other and the proportions of `shape`."""
    scale, multiple = width / shape[0] if width else height / shape[1] if height else 1, model.defaults.multiple
    if is_taken(filter(None, (width, height)), multiple):
        own = _side(shape[0] * scale, multiple), _side(shape[1] * scale, multiple)
    else:
        own = scaled(shape, scale)
    return width or own[0], height or own[1]


def is_too_large(size: Size, model: Model) -> bool:
    return size[0] * size[1] > LARGEST_KEPT * model.defaults.size**2


def _native(shape: Size, model: Model, multiple: int) -> Size:
    """With the proportions of `shape`, and as many pixels as the model was trained on."""
    excess = math.sqrt(shape[0] * shape[1] / model.defaults.size**2)
    return _side(shape[0] / excess, multiple), _side(shape[1] / excess, multiple)


def size_for(shape: Size, model: Model) -> Size:
    """The nearest that the model takes, unless the picture is too large for it."""
    if is_too_large(shape, model):
        return _native(shape, model, model.defaults.multiple)
    return completed(None, None, shape, model)


def _cropped_share(shape: Size, size: Size) -> float:
    """Of a picture of this shape that is scaled to cover `size`."""
    ratio = shape[0] * size[1] / (shape[1] * size[0])
    return 1 - min(ratio, 1 / ratio)


def uncropped(size: Size, shape: Size, multiple: int) -> Size:
    """`size`, or else one near it with the proportions of `shape`, which rounding and the limits on a side change."""
    if _cropped_share(shape, size) <= MOST_CROPPED:
        return size
    aspect = max(shape) / min(shape)
    if MIN_SIDE * aspect > MAX_SIDE:
        raise OptionError(
            f"a picture of {shape[0]}x{shape[1]} is too narrow to draw whole, since a side must have {MIN_SIDE} to "
            f"{MAX_SIDE} pixels",
            field="init_img",
            remedy="give both a width and a height to crop it",
            usage="give both --width and --height to crop it",
        )
    short = min(min(size), int(MAX_SIDE / aspect) // multiple * multiple)
    long = _side(short * aspect, multiple)
    nearest = (long, short) if shape[0] > shape[1] else (short, long)
    return nearest if _cropped_share(shape, nearest) < _cropped_share(shape, size) / 2 else size


def _with_other_side(options: Options, shape: Size, model: Model) -> Size:
    """One side was given, and the other must not crop the picture by running into its limits."""
    scale = options.width / shape[0] if options.width else (options.height or 0) / shape[1]
    exact = scaled(shape, scale)
    if max(exact) > MAX_SIDE:
        given = "width" if options.width else "height"
        raise OptionError(
            "at ",
            Flag(given),
            f" {getattr(options, given)}, the other side of a {shape[0]}x{shape[1]} picture would have {max(exact)} "
            f"pixels, and a side may have {MAX_SIDE}",
            remedy="leave the size out, or give both a width and a height to crop it",
            usage="leave the size out, or give both --width and --height to crop it",
        )
    if exact == shape or min(exact) < MIN_SIDE - model.defaults.multiple / 2:
        return exact
    return completed(options.width, options.height, shape, model)


def first_size(options: Options, picture: Image | None, model: Model, scale: float = 1) -> Size:
    if picture is None:
        return options.width or model.defaults.size, options.height or model.defaults.size
    if options.width and options.height:
        return options.width, options.height
    if options.width or options.height:
        return _with_other_side(options, picture.size, model)
    if options.tiled and not options.hires:
        return scaled(picture.size, scale)
    if not is_too_large(picture.size, model) and max(picture.size) <= MAX_SIDE:
        return picture.size
    size = uncropped(size_for(picture.size, model), picture.size, model.defaults.multiple)
    log.info("drawing at %dx%d, since %dx%d is far above this model's size; -W sets another", *size, *picture.size)
    return size


def referenced_size(options: Options, given: list[Image], references: References, model: Model) -> Size:
    """The model crops the references to sides that it takes. Beside any other side, the whole reference counts."""
    shape = references.size
    if not is_taken(filter(None, (options.width, options.height)), model.defaults.multiple):
        shape = given[[each.size for each in references.pictures].index(shape)].size
    return completed(options.width, options.height, shape, model)


def hires_size(options: Options, size: Size, model: Model) -> Size:
    if options.hires_width or options.hires_height:
        return completed(options.hires_width, options.hires_height, size, model)
    if not is_taken(size, model.defaults.multiple):
        return scaled(size, options.hires_scale)
    width, height = (
        int(side * options.hires_scale) // model.defaults.multiple * model.defaults.multiple for side in size
    )
    return width, height


def region_size(options: Options, painted: Box, whole: Size, model: Model) -> Size:
    """A long mask gets surroundings up to a shape of 2:1, since models draw narrower ones badly."""
    width, height = size_of(region(painted, options.only_masked_padding, whole, size_of(painted)))
    shape = size_of(
        region(painted, options.only_masked_padding, whole, (max(width, height // 2), max(height, width // 2)))
    )
    if options.width or options.height:
        size = completed(options.width, options.height, shape, model)
    else:
        size = _native(shape, model, max(model.defaults.multiple, min(REGION_STEP, model.defaults.size // 8)))
    check_size(*size)
    return size


def outpainted(options: Options, picture: Size) -> tuple[Size, Box]:
    """Return the result's size and the picture's place in it. A picture that does not fit is made smaller."""
    scale = min(1, (options.width or math.inf) / picture[0], (options.height or math.inf) / picture[1])
    own = scaled(picture, scale)
    size = options.width or own[0], options.height or own[1]
    check_size(*size, tiled=True)
    room = size[0] - own[0], size[1] - own[1]
    repaints_background = options.remove_background == "mask" or options.mask is not None  # which stands for it later
    if not any(room) and not repaints_background:
        raise OptionError(
            Flag("outpaint"),
            f" has nothing to add, since the picture of {picture[0]}x{picture[1]} fills {size[0]}x{size[1]}",
            remedy="give a larger width or height, or both in another shape",
        )
    if shares := ANCHORS.get(options.outpaint_anchor):
        left, top = (int(each * share) for each, share in zip(room, shares, strict=True))
    else:
        left, top = map(int, options.outpaint_anchor.split(","))
    if left > room[0] or top > room[1]:
        cause = f" {left},{top} puts a part of the picture of {own[0]}x{own[1]} outside {size[0]}x{size[1]}"
        raise OptionError(Flag("outpaint_anchor"), cause)
    return size, (left, top, left + own[0], top + own[1])


def is_tiled(options: Options, sizes: tuple[Size, ...], model: Model) -> bool:
    """Whether the last pass is. It refuses the sizes that cannot be drawn either way."""
    has_picture = not is_too_large(sizes[0], model) if options.hires else options.init_img is not None
    able = has_picture and not options.has_mask and not options.ref_image
    tiled = able and math.prod(sizes[-1]) > MAX_PIXELS if options.tiled is None else options.tiled
    whole = sizes[:-1] if tiled else sizes
    if tiled and min(sizes[-1]) < MIN_SIDE:
        raise OptionError(Flag("tiled"), f" needs {MIN_SIDE} pixels a side, not {sizes[-1][0]}x{sizes[-1][1]}")
    for number, size in enumerate(sizes):
        check_size(*size, tiled=number >= len(whole))
    return tiled


def with_first_pass(options: Options, model: Model) -> Options:
    """Tiles need a picture to redraw. With none given, it is drawn first, at the model's own size."""
    if not options.tiled or options.hires or options.init_img is not None:
        return options
    target = first_size(options, None, model)
    width, height = _native(target, model, model.defaults.multiple)
    if width * height >= math.prod(target):
        return replace(options, tiled=None)
    hires = {
        "hires_width": target[0],
        "hires_height": target[1],
        "hires_denoising_strength": options.strength or TILE_STRENGTH,
    }
    return options.updated({"width": width, "height": height, **hires})
