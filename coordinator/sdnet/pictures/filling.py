"""Replaces what a mask covers, so that the sampler does not start from it. A1111 calls this the masked content."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageChops

_GREY = (135, 125, 108)  # about what a latent of zeros decodes to
_BLOCK = 8


def fill_masked(picture: Image.Image, mask: Image.Image, fill: str) -> Image.Image:
    """`fill` is "original", "colours" (those around the mask), "grey" or "noise:SEED"."""
    kind, _, seed = fill.partition(":")
    if kind == "original":
        return picture
    # Only where the mask is nearly full: under its soft edge the picture still shows in the result.
    hole = mask.point(lambda value: 255 * (value > 240))
    if kind == "colours":
        filling = spread_colours(picture, hole, range(2, max(picture.size).bit_length() + 1))
    elif kind == "noise":
        shape = (picture.height // _BLOCK, picture.width // _BLOCK, 3)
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
