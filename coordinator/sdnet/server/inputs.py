"""Turns the pictures in a request into what the pipeline takes, with A1111's inpainting and ControlNet options."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageOps

from sdnet import pictures
from sdnet.pictures import PictureError
from sdnet.server.schemas import Img2Img
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

MAX_PIXELS = 52_000_000  # a 50-megapixel camera's
PREPROCESSORS = ("none", "canny", "invert")
_GREY = (135, 125, 108)  # about what a latent of zeros decodes to
_BLOCK = 8
_NO_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())  # U+3000 is the last space

Size = tuple[int, int]
Box = tuple[int, int, int, int]


class Start(NamedTuple):
    """At the size that is drawn."""

    picture: Image.Image
    mask: Image.Image | None = None
    # For "only masked": cuts the same part from another picture, and pastes what was drawn into the whole.
    cut: Callable[[Image.Image], Image.Image] | None = None
    paste: Callable[[Image.Image], Image.Image] | None = None


def decode(text: str, what: str) -> bytes:
    digits = (text.partition(",")[2] if text.startswith("data:") else text).translate(_NO_SPACES).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise PictureError(f"the {what} must be a file's bytes in base64; addresses and paths are not read") from None


def read_picture(text: str, what: str, *, control: bool = False, alpha: bool = False) -> Image.Image:
    return pictures.read_picture(decode(text, what), what, control=control, alpha=alpha, max_pixels=MAX_PIXELS)


def read_mask(text: str, what: str) -> Image.Image:
    return pictures.read_mask(decode(text, what), what, max_pixels=MAX_PIXELS)


def preprocessor(module: str) -> str:
    name = module.strip().lower().partition(" (")[0] or "none"
    if name not in PREPROCESSORS:
        raise SdnetError(
            f"sdnet has no preprocessor {shown(module)}; send a ready map with the module 'none', or use 'canny'"
        )
    return name


def preprocess(picture: Image.Image, module: str, low: float, high: float) -> Image.Image:
    """A negative threshold asks for the default."""
    if preprocessor(module) == "canny":
        return pictures.canny(picture, low if low >= 0 else 100, high if high >= 0 else 200)
    return ImageOps.invert(picture) if preprocessor(module) == "invert" else picture


def prepare_start(request: Img2Img, whole: Image.Image, size: Size, seed: int) -> Start:
    fit = ("stretch", "crop", "fill", "stretch")[request.resize_mode]
    if not request.mask:
        return Start(pictures.resize_picture(whole, size, fit))
    mask = read_mask(request.mask, "mask").resize(whole.size, Image.Resampling.BILINEAR)
    mask = pictures.blur_mask(ImageOps.invert(mask) if request.inpainting_mask_invert else mask, request.mask_blur)
    if (painted := mask.getbbox()) is None:
        raise PictureError("the mask leaves nothing to repaint; paint in white what should change")
    if not request.inpaint_full_res:
        mask = pictures.resize_picture(mask, size, fit)
        return Start(_fill(pictures.resize_picture(whole, size, fit), mask, request.inpainting_fill, seed), mask)

    box = _region(painted, request.inpaint_full_res_padding, whole.size, size)

    def cut(picture: Image.Image) -> Image.Image:
        return pictures.resize_picture(pictures.resize_picture(picture, whole.size).crop(box), size)

    def paste(drawn: Image.Image) -> Image.Image:
        result, part = whole.copy(), mask.crop(box)
        # The pipeline has blended the soft edge already. A steep mask only keeps resampling away from the rest.
        result.paste(pictures.resize_picture(drawn, part.size), box, part.point(lambda value: min(255, value * 8)))
        return result

    return Start(_fill(cut(whole), cut(mask), request.inpainting_fill, seed), cut(mask), cut, paste)


def _region(painted: Box, padding: int, whole: Size, size: Size) -> Box:
    """The painted box with its padding, widened to the shape of `size` as far as the picture allows."""
    left, top = max(painted[0] - padding, 0), max(painted[1] - padding, 0)
    right, bottom = min(painted[2] + padding, whole[0]), min(painted[3] + padding, whole[1])
    scale = max((right - left) / size[0], (bottom - top) / size[1])
    width, height = min(round(size[0] * scale), whole[0]), min(round(size[1] * scale), whole[1])
    left = min(max((left + right - width) // 2, 0), whole[0] - width)
    top = min(max((top + bottom - height) // 2, 0), whole[1] - height)
    return left, top, left + width, top + height


def _fill(picture: Image.Image, mask: Image.Image, mode: int, seed: int) -> Image.Image:
    """Replace what is masked, so that the sampler does not start from it."""
    if mode == 1:
        return picture
    # Only where the mask is nearly full: under its soft edge the picture still shows in the result.
    hole = mask.point(lambda value: 255 * (value > 240))
    if mode == 0:
        filling = _spread(picture, hole)
    elif mode == 2:
        blocks = np.random.default_rng(seed).normal(_GREY, 60, (picture.height // _BLOCK, picture.width // _BLOCK, 3))
        filling = Image.fromarray(blocks.clip(0, 255).astype(np.uint8)).resize(picture.size)
    else:
        filling = Image.new("RGB", picture.size, _GREY)
    return Image.composite(filling, picture, hole)


def _spread(picture: Image.Image, hole: Image.Image) -> Image.Image:
    """Blur the colours around the hole into it: from coarse to fine, each level covering what it can reach."""
    known = picture.convert("RGBA")
    known.putalpha(ImageChops.invert(hole))
    result = Image.new("RGBA", picture.size, _GREY)
    for level in reversed(range(2, max(picture.size).bit_length() + 1)):
        coarse = known.reduce(1 << level).resize(picture.size, Image.Resampling.BILINEAR)
        coarse.putalpha(coarse.getchannel("A").point(lambda value: min(255, value * 4)))
        result.alpha_composite(coarse)
    return result.convert("RGB")
