"""Turns the pictures of an A1111 request into what the pipeline takes.

That covers the init image, inpainting, and the ControlNet extension's units, which may be ControlNets or IP-Adapters.
"""

from __future__ import annotations

import base64
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from sdnet import pictures
from sdnet.foreign.fields import described, unless, warn_unfollowed
from sdnet.lookup.models_folder import ModelsFolder, is_adapter
from sdnet.options import MAX_CONTROLS, Control
from sdnet.options.values import shown
from sdnet.pictures import PictureError
from sdnet.pictures.regions import Size
from sdnet.pipeline.sizes import scaled
from sdnet.server.schemas import FILLS, ControlUnit, DrawingRequest, Img2Img, Txt2Img
from sdnet_proto.errors import SdnetError

MAX_PIXELS = 52_000_000  # a 50-megapixel camera's
PREPROCESSORS = ("none", "canny", "invert", "tile_resample")
CANNY_LEVELS = (100, 200)
_RATES = (1.1, 8)  # at which tile_resample shrinks a picture; the extension takes any other for 1
_FITS = ("stretch", "crop", "fill", "stretch")  # by resize_mode
_NO_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())  # U+3000 is the last space
# The extension's names and Forge's. Which encoder suits an adapter is found from their weights.
ADAPTER_MODULES = ("ip-adapter-auto", "ip-adapter_clip_sd15", "ip-adapter_clip_sdxl", "ip-adapter_clip_sdxl_plus_vith")
_ADAPTER_ALIASES = ("ip-adapter_clip_h", "ip-adapter_clip_g", "clip-vit-h (ipadapter)", "clip-vit-bigg (ipadapter)")
_UNIT_FITS = {"0": "stretch", "just resize": "stretch", "1": "crop", "2": "fill", "resize and fill": "fill"}
_UNIT_FITS["envelope (outer fit)"] = "fill"  # its name in older versions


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
    """`first` and `second` are a unit's two thresholds."""
    name = preprocessor(module)
    if changes_nothing(name, first):
        return picture
    if name == "canny":
        return pictures.canny(picture, *canny_levels(first, second))
    if name == "tile_resample":
        size = max(int(picture.width / first), 1), max(int(picture.height / first), 1)
        return picture.resize(size, Image.Resampling.BOX)
    return ImageOps.invert(picture)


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


def script_arguments(name: str, script: Any) -> list[Any]:
    arguments = (script.get("args") or []) if isinstance(script, dict) else None
    if not isinstance(arguments, list):
        raise SdnetError(f'alwayson_scripts[{shown(name)}] must look like {{"args": [...]}}')
    return arguments


def units_of(request: DrawingRequest) -> tuple[list[ControlUnit], list[ControlUnit]]:
    """The ControlNets that are switched on, and the IP-Adapters."""
    scripts = [(name, script) for name, script in request.alwayson_scripts.items() if name.lower() == "controlnet"]
    given = [unit for script in scripts for unit in script_arguments(*script) if unit]
    if len(given) > 4 * MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    units = [unit for unit in map(ControlUnit.model_validate, given) if unit.enabled]
    for unit in units:
        if not _has_adapter_module(unit):
            preprocessor(unit.module)  # some, such as reference_only, are switched on with no model
    units = [unit for unit in units if unit.model.lower() not in ("", "none") or _has_adapter_module(unit)]
    if len(units) > MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    for unit in units:
        if str(unit.control_mode).lower() not in ("0", "balanced"):
            raise SdnetError("sdnet has only the control_mode 'Balanced'; change the unit's weight instead")
        if isinstance(request, Txt2Img) and request.enable_hr and str(unit.hr_option).lower() not in ("0", "both"):
            raise SdnetError("a ControlNet acts on both passes of hires fix; set its hr_option to 'Both'")
        if unit.mask and read_picture(unit.mask, "ControlNet mask", control=True).getbbox():
            raise SdnetError("sdnet does not support a mask on a ControlNet unit; leave it out")
    adapters = [unit for unit in units if _has_adapter_module(unit) or is_adapter(unit.model)]
    return [unit for unit in units if unit not in adapters], adapters


def _has_adapter_module(unit: ControlUnit) -> bool:
    return unit.module.strip().lower() in (*ADAPTER_MODULES, *_ADAPTER_ALIASES)


def _pictures_of(unit: ControlUnit) -> list[str]:
    """A unit has one picture, a list of objects that hold one each, or a picture and its mask."""
    given = unit.image if isinstance(unit.image, list) else [unit.image]
    given = given if given and isinstance(given[0], dict) else given[:1]
    images = [each.get("image") if isinstance(each, dict) else each for each in given]
    return [str(image) for image in images if image]


def control(
    unit: ControlUnit, size: Size | None, start: StartPicture | None, tiled: bool, library: ModelsFolder
) -> Control:
    """With no `size` the pipeline cuts the map itself, to a region or into tiles."""
    model = library.find("ControlNet", unit.model)
    module = preprocessor(unit.module)
    if len(encoded := _pictures_of(unit)) > 1:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} may have one image, not {len(encoded)}")
    thresholds = unit.threshold_a, unit.threshold_b
    # Where it can, the pipeline finds the edges, which it does afresh for each pass, region or tile.
    canny: bool | str = False
    if module == "canny" and (levels := canny_levels(*thresholds)) == CANNY_LEVELS:
        canny = True
    elif module == "canny" and not size:
        canny = f"{levels[0]:g}:{levels[1]:g}"
    asks_for_own_size = module == "canny" and not unit.pixel_perfect
    if asks_for_own_size and size and not unless(-1, 0, min(size)).covers(unit.processor_res):
        warn_unfollowed([described("processor_res", unit.processor_res)])
    with_map = partial(
        Control, model, strength=unit.weight, start=unit.guidance_start, end=unit.guidance_end, canny=canny
    )
    if tiled and not encoded and (canny or changes_nothing(module, unit.threshold_a)):
        return with_map(None)  # each tile then sees its own part of the enlarged picture
    if encoded:
        picture = read_picture(encoded[0], "control image", control=module == "none")
    elif start:
        picture = pictures.flattened(start.picture)
    else:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} has no image")
    if size:
        picture = pictures.resize_picture(picture, size, _UNIT_FITS.get(str(unit.resize_mode).lower(), "crop"))
    return with_map(picture if canny else preprocess(picture, module, *thresholds))


def adapter_fields(units: list[ControlUnit], request: DrawingRequest, init_image: str | None) -> dict[str, Any]:
    """Return IP-Adapter units as the request's own fields. Several units pool their pictures."""
    if not units:
        return {}
    if request.ip_adapter_images or len({(unit.model, unit.weight) for unit in units}) > 1:
        raise SdnetError("a request may use one IP-Adapter at one weight; give all its pictures to one unit")
    if any((unit.guidance_start, unit.guidance_end) != (0, 1) for unit in units):
        raise SdnetError("an IP-Adapter acts on every step; set its guidance_start to 0 and its guidance_end to 1")
    encoded = [each for unit in units for each in _pictures_of(unit) or [init_image or ""] if each]
    if not encoded:
        raise SdnetError(f"the IP-Adapter unit {shown(units[0].model)} has no image")
    name = "" if units[0].model.lower() == "none" else units[0].model
    return {"ip_adapter": name, "ip_adapter_images": encoded, "ip_adapter_strength": units[0].weight}
