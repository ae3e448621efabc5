"""Turns the pictures in a request into what the pipeline takes, with A1111's inpainting and ControlNet options."""

from __future__ import annotations

import base64
from collections.abc import Collection
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from sdnet import pictures
from sdnet.pictures import PictureError
from sdnet.pictures.regions import Size
from sdnet.server.schemas import FILLS, Img2Img
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

MAX_PIXELS = 52_000_000  # a 50-megapixel camera's
PREPROCESSORS = ("none", "canny", "invert", "tile_resample")
CANNY_LEVELS = (100, 200)
_RATES = (1.1, 8)  # at which tile_resample shrinks a picture; the extension takes any other for 1
_FITS = ("stretch", "crop", "fill", "stretch")  # by resize_mode
_NO_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())  # U+3000 is the last space


class Start(NamedTuple):
    picture: Image.Image
    options: dict[str, Any]  # that go with it
    is_fitted: bool = True  # to the size that is drawn; otherwise the pipeline cuts it into a region or tiles


def decode(text: str, what: str) -> bytes:
    digits = (text.partition(",")[2] if text.startswith("data:") else text).translate(_NO_SPACES).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise PictureError(f"the {what} must be a file's bytes in base64; addresses and paths are not read") from None


def read_picture(text: str, what: str, *, control: bool = False, alpha: bool = False) -> Image.Image:
    return pictures.read_picture(decode(text, what), what, control=control, alpha=alpha, max_pixels=MAX_PIXELS)


def preprocessor(module: str) -> str:
    name = module.strip().lower().partition(" (")[0] or "none"
    if name not in PREPROCESSORS:
        raise SdnetError(
            f"sdnet has no preprocessor {shown(module)}; send a ready map with the module 'none', or use 'canny'"
        )
    return name


def canny_levels(low: float, high: float) -> tuple[float, float]:
    """A negative threshold asks for the default."""
    return low if low >= 0 else CANNY_LEVELS[0], high if high >= 0 else CANNY_LEVELS[1]


def changes_nothing(module: str, first: float) -> bool:
    return module == "none" or (module == "tile_resample" and not _RATES[0] <= first <= _RATES[1])


def preprocess(picture: Image.Image, module: str, first: float, second: float) -> Image.Image:
    """With a unit's two thresholds."""
    name = preprocessor(module)
    if changes_nothing(name, first):
        return picture
    if name == "canny":
        return pictures.canny(picture, *canny_levels(first, second))
    if name == "tile_resample":
        size = max(int(picture.width / first), 1), max(int(picture.height / first), 1)
        return picture.resize(size, Image.Resampling.BOX)
    return ImageOps.invert(picture)


def plain_start(request: Img2Img, whole: Image.Image, size: Size | None) -> Start:
    """With no `size`, each picture of a grid has its own."""
    if size is None:
        return Start(whole, {}, is_fitted=False)
    return Start(pictures.resize_picture(whole, size, _FITS[request.resize_mode]), {})


def tiled_start(request: Img2Img, whole: Image.Image, size: Size | None) -> Start:
    """It gets the shape of `size` and keeps its own scale, since enlarging it is the upscaler's part."""
    if size is None:
        return Start(whole, {"tiled": True, "width": None, "height": None}, is_fitted=False)
    scale = min(whole.width / size[0], whole.height / size[1])
    shape = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
    if max(whole.width - shape[0], whole.height - shape[1]) > 8 * scale:  # less is the rounding of the size
        whole = pictures.resize_picture(whole, shape, _FITS[request.resize_mode])
    return Start(whole, {"tiled": True}, is_fitted=False)


def masked_start(
    request: Img2Img, whole: Image.Image, size: Size, sized: bool, seed: int, varied: Collection[str]
) -> Start:
    """Unless the request is `sized` and draws the whole picture, the pipeline keeps the size and pixels of `whole`."""
    mask = pictures.read_mask(decode(request.mask, "mask"), picture=whole, max_pixels=MAX_PIXELS)
    mask = mask.resize(whole.size, Image.Resampling.BILINEAR)
    mask = ImageOps.invert(mask) if request.inpainting_mask_invert else mask
    mask = pictures.blur_mask(mask, 0 if "mask-blur" in varied else request.mask_blur)
    if mask.getbbox() is None:
        raise PictureError("the mask leaves nothing to repaint; paint in white what should change")
    fill = FILLS[request.inpainting_fill].replace("noise", f"noise:{seed}")
    options = {"mask": mask, "mask_blur": 0, "mask_fill": fill, "only_masked": request.inpaint_full_res}
    if request.inpaint_full_res:
        return Start(whole, options | {"only_masked_padding": request.inpaint_full_res_padding}, is_fitted=False)
    if not sized:
        return Start(whole, options | {"width": None, "height": None}, is_fitted=False)
    fit = _FITS[request.resize_mode]
    picture = pictures.resize_picture(pictures.flattened(whole), size, fit)
    return Start(picture, options | {"mask": pictures.resize_picture(mask, size, fit)})
