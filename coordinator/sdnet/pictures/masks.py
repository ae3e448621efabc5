"""Reads a mask, whichever way an editor saved it, and fills the part of a picture that it covers."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
from PIL import Image, ImageChops

from sdnet.pictures.reading import MAX_INPUT_PIXELS, PictureError, PictureSource, as_rgba, flattened, opened

_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")
_SPECK = 32  # levels by which a lossy file's black and white stray
_SAME_COLOUR = 16  # levels
_COMPARED_SIDE = 256

_GREY = (135, 125, 108)  # about what a latent of zeros decodes to
_NOISE_BLOCK = 8


def read_mask(
    source: PictureSource, what: str = "mask", *, picture: Image.Image | None = None, max_pixels: int = MAX_INPUT_PIXELS
) -> Image.Image:
    """Return 255 where to repaint and 0 where to keep. `picture` is the one to repaint.

    An opaque mask repaints its white. In a cut-out of the picture, or a sheet with holes, what is transparent is
    repainted. On an empty layer, the strokes are.
    """
    with opened(source, what, max_pixels) as file:
        mask = as_rgba(file, colour_managed=False)
        is_transparent = np.asarray(mask.getchannel("A")).min() < 250
        is_cut_out = is_transparent and picture is not None and _shows(as_rgba(file, colour_managed=True), picture)
        if file.format in _LOSSY_FORMATS:
            mask = mask.point(_without_specks)
    alpha = np.asarray(mask.getchannel("A"))
    colours = np.asarray(mask)[..., :3]
    if not is_transparent:
        # The brightest channel, so that a red brush counts in full.
        return Image.fromarray(reduce(np.maximum, colours.transpose(2, 0, 1)))
    visible = colours[alpha > alpha.max() // 2]
    if not len(visible):
        raise _unclear_mask(f"the {what} is wholly transparent")
    holes = Image.fromarray(255 - alpha)
    visible = visible[:: len(visible) // 100_000 + 1].astype(np.int16)
    is_sheet = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]]).mean() > 127
    # Strokes of pure white over a white wall have the picture's pixels too.
    is_paint = not is_sheet and (visible.min() == 255 or visible.max() == 0)
    if is_cut_out and not is_paint:
        return holes

    black = visible.max(axis=-1) < _SAME_COLOUR
    white = visible.min(axis=-1) > 255 - _SAME_COLOUR
    if black.any() and white.any() and (black | white).mean() > 0.9:
        return flattened(mask, "black").convert("L")
    has_one_colour = (np.abs(visible - np.median(visible, axis=0)).max(axis=-1) < _SAME_COLOUR).mean() > 0.98
    if has_one_colour and not (is_sheet and black.mean() > 0.5):
        # Brushes are often half transparent, so that the picture shows through while one paints.
        return Image.fromarray((alpha.astype(np.uint16) * 255 // alpha.max()).astype(np.uint8))
    if not is_sheet and picture is not None:
        raise _unclear_mask(
            f"the {what} has several colours on a transparent layer, and is not cut out of the picture to repaint, so "
            "it is unclear whether it marks what to keep or what to repaint"
        )
    return holes


def _without_specks(value: int) -> int:
    if value < _SPECK:
        return 0
    return 255 if value > 255 - _SPECK else value


def _unclear_mask(cause: str) -> PictureError:
    usage = "paint in white what should be repainted"
    return PictureError(cause, field="mask", remedy="paint over what should change", usage=usage)


def _shows(mask: Image.Image, picture: Image.Image) -> bool:
    """Whether the opaque part of the mask has the picture's own pixels. It may be a smaller or a lossy copy."""
    if abs(math.log(mask.width * picture.height / (mask.height * picture.width))) > 0.02:
        return False
    size = min(mask.width, _COMPARED_SIDE), min(mask.height, _COMPARED_SIDE)
    own = np.asarray(mask.resize(size, Image.Resampling.BOX), np.int16)
    theirs = np.asarray(flattened(picture).resize(size, Image.Resampling.BOX), np.int16)
    differences = np.abs(own[..., :3] - theirs).max(axis=-1)[own[..., 3] >= 250]
    return bool(len(differences) and (differences < _SAME_COLOUR).mean() > 0.98)


def fill_masked(picture: Image.Image, mask: Image.Image, fill: str) -> Image.Image:
    """Replace what the mask covers, so that the sampler does not start from it. A1111 calls this masked content.

    `fill` is "original", "colours" (those around the mask), "grey" or "noise:SEED".
    """
    kind, _, seed = fill.partition(":")
    if kind == "original":
        return picture
    # The hole is only where the mask is nearly full, because the picture still shows under its soft edge.
    hole = mask.point(lambda value: 255 * (value > 240))
    if kind == "colours":
        filling = spread_colours(picture, hole, range(2, max(picture.size).bit_length() + 1))
    elif kind == "noise":
        shape = (picture.height // _NOISE_BLOCK, picture.width // _NOISE_BLOCK, 3)
        blocks = np.random.default_rng(int(seed or 0)).normal(_GREY, 60, shape)
        filling = Image.fromarray(blocks.clip(0, 255).astype(np.uint8)).resize(picture.size)
    else:
        filling = Image.new("RGB", picture.size, _GREY)
    return Image.composite(filling, picture, hole)


def spread_colours(picture: Image.Image, hole: Image.Image, levels: range) -> Image.Image:
    """Blur the colours around the hole into it, from coarse to fine. Level n reaches about 2**n pixels."""
    known = picture.convert("RGBA")
    known.putalpha(ImageChops.invert(hole))
    result = Image.new("RGBA", picture.size, _GREY)
    for level in reversed(levels):
        coarse = known.reduce(1 << level).resize(picture.size, Image.Resampling.BILINEAR)
        coarse.putalpha(coarse.getchannel("A").point(lambda value: min(255, value * 4)))
        result.alpha_composite(coarse)
    return result.convert("RGB")
