"""Turns the pictures of an A1111 request into what the pipeline takes: the init image, and its mask."""

from __future__ import annotations

import base64
from collections.abc import Collection
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from sdnet import pictures
from sdnet.options import Options
from sdnet.options.values import shown
from sdnet.pictures import PictureError
from sdnet.pictures.regions import Size
from sdnet.pipeline.sizes import scaled
from sdnet.server.schemas import FILLS, DrawingRequest, Img2Img
from sdnet_proto.errors import SdnetError

MAX_PIXELS = 52_000_000  # a 50-megapixel camera's
_FITS = ("stretch", "crop", "fill", "stretch")  # by resize_mode
_NO_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())  # U+3000 is the last space


class StartPicture(NamedTuple):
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


def plain_start(request: Img2Img, whole: Image.Image, size: Size | None) -> StartPicture:
    """With no `size`, each picture of a grid has its own."""
    if size is None:
        return StartPicture(whole, {}, is_fitted=False)
    return StartPicture(pictures.resize_picture(whole, size, _FITS[request.resize_mode]), {})


def tiled_start(request: Img2Img, whole: Image.Image, size: Size | None) -> StartPicture:
    """The picture gets the shape of `size` and keeps its own scale, since enlarging it is the upscaler's part."""
    if size is None:
        return StartPicture(whole, {"tiled": True, "width": None, "height": None}, is_fitted=False)
    scale = min(whole.width / size[0], whole.height / size[1])
    shape = scaled(size, scale)
    if max(whole.width - shape[0], whole.height - shape[1]) > 8 * scale:  # less is the rounding of the size
        whole = pictures.resize_picture(whole, shape, _FITS[request.resize_mode])
    return StartPicture(whole, {"tiled": True}, is_fitted=False)


def masked_start(
    request: Img2Img, whole: Image.Image, size: Size, sized: bool, seed: int, varied: Collection[str]
) -> StartPicture:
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
        return StartPicture(whole, options | {"only_masked_padding": request.inpaint_full_res_padding}, is_fitted=False)
    if not sized:
        return StartPicture(whole, options | {"width": None, "height": None}, is_fitted=False)
    fit = _FITS[request.resize_mode]
    picture = pictures.resize_picture(pictures.flattened(whole), size, fit)
    return StartPicture(picture, options | {"mask": pictures.resize_picture(mask, size, fit)})


def unfitted_start(request: Img2Img, whole: Image.Image, size: Size | None, base: Options) -> StartPicture:
    """The pipeline makes the mask of a picture that is extended, or whose background is repainted, and sizes it too."""
    options: dict[str, Any] = {}
    if base.outpaint or not size:  # an extended picture may have any size
        options |= {"width": request.width, "height": request.height}
    if request.mask:
        options["mask"] = pictures.read_mask(decode(request.mask, "mask"), picture=whole, max_pixels=MAX_PIXELS)
    if request.mask or base.remove_background == "mask":
        options |= {"mask_invert": request.inpainting_mask_invert, "mask_blur": request.mask_blur}
    return StartPicture(whole, options, is_fitted=False)


def arguments_for(request: DrawingRequest, extension: str) -> list[Any]:
    """Return what the request gives an extension, whose name it may write in any case."""
    scripts = [(name, script) for name, script in request.alwayson_scripts.items() if name.lower() == extension]
    return [argument for script in scripts for argument in script_arguments(*script)]


def script_arguments(name: str, script: Any) -> list[Any]:
    arguments = (script.get("args") or []) if isinstance(script, dict) else None
    if not isinstance(arguments, list):
        raise SdnetError(f'alwayson_scripts[{shown(name)}] must look like {{"args": [...]}}')
    return arguments
