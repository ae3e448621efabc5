"""From an A1111 request to `Options`."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from sdnet import pictures
from sdnet.families.interface import Defaults
from sdnet.options import MAX_CONTROLS, MIN_SIDE, UPSCALERS, Control, Options, check_size
from sdnet.server import inputs
from sdnet.server.inputs import Size, Start
from sdnet.server.library import Library
from sdnet.server.schemas import ControlUnit, Drawing, Img2Img, Txt2Img
from sdnet.server.settings import Settings
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

# A request's pictures are held in memory until all of them are drawn.
MAX_PICTURES = 64
MAX_BATCH_PIXELS = 64 * 1024 * 1024

_UPSCALER_ALIASES = {"none": "Lanczos", "latent (antialiased)": "Latent", "latent (bicubic antialiased)": UPSCALERS[3]}
_FITS = {"0": "stretch", "just resize": "stretch", "1": "crop", "2": "fill", "resize and fill": "fill"}
_FITS["envelope (outer fit)"] = "fill"  # its name in older versions


@dataclass(frozen=True)
class Order:
    options: Options
    paste: Callable[[Image.Image], Image.Image] | None = None  # puts each drawn picture back into a larger one


def translate(request: Drawing, settings: Settings, defaults_of: Callable[[Options], Defaults]) -> Order:
    _refuse_absent_features(request)
    base = settings.overridden(request.override_settings)
    sampler = request.sampler_name or request.sampler_index
    changes: dict[str, Any] = {
        "prompt": request.prompt or None,
        "negative_prompt": request.negative_prompt,
        "steps": request.steps,
        "cfg_scale": request.cfg_scale,
        "eta": request.eta,
        "flow_shift": request.flow_shift,
        "sampling_method": sampler or None,
        "scheduler": request.scheduler or ("automatic" if sampler and not base.scheduler else None),
        # Below 2^32 as in A1111, so that JavaScript reads it exactly.
        "seed": request.seed if request.seed >= 0 else secrets.randbelow(2**32 - MAX_PICTURES),
        "batch_count": request.batch_size * request.n_iter,
    }
    whole = _init_image(request) if isinstance(request, Img2Img) else None
    references = [inputs.read_picture(each, "reference picture", alpha=True) for each in request.ref_images]
    defaults, changes["ref_image"] = defaults_of(base), references
    shaped = whole or next(iter(references), None)
    size = _size(request.width or base.width, request.height or base.height, shaped, defaults)
    changes["width"], changes["height"] = size

    start = None
    if isinstance(request, Img2Img) and whole:
        start = inputs.prepare_start(request, whole, size, changes["seed"])
        changes |= {"init_img": start.picture, "mask": start.mask, "strength": request.denoising_strength}
        changes |= {"mask_blur": 0, "hires": False}
    elif isinstance(request, Txt2Img) and request.enable_hr:
        changes |= _hires(request, size, defaults.multiple)
    options = base.updated({name: value for name, value in changes.items() if value is not None})
    size = _final_size(options, size)
    check_size(*size)
    _check_batch(options.batch_count, whole.size if whole and start and start.paste else size)

    controls = [_control(unit, size, whole, start, settings.library) for unit in _control_units(request)]
    return Order(options.updated({"controls": controls}), start.paste if start else None)


def _refuse_absent_features(request: Drawing) -> None:
    switched_on = {
        "restore_faces": request.restore_faces,
        "tiling": request.tiling,
        "styles": any(style not in ("", "None") for style in request.styles),
        "script_name": request.script_name not in ("", "None"),
        "subseed_strength": request.subseed_strength > 0,
        "seed_resize_from_w": request.seed_resize_from_w > 0 and request.seed_resize_from_h > 0,
        "s_churn": request.s_churn > 0,
        "refiner_checkpoint": request.refiner_checkpoint not in ("", "None") and request.refiner_switch_at < 1,
    }
    if isinstance(request, Img2Img):
        switched_on["initial_noise_multiplier"] = request.initial_noise_multiplier != 1
    if isinstance(request, Txt2Img) and request.enable_hr:
        switched_on |= {
            "hr_checkpoint_name": request.hr_checkpoint_name not in ("", "Use same checkpoint"),
            "hr_sampler_name": request.hr_sampler_name not in ("", "Use same sampler", request.sampler_name),
            "hr_scheduler": request.hr_scheduler not in ("", "Use same scheduler", "Automatic", request.scheduler),
            "hr_prompt": request.hr_prompt not in ("", request.prompt),
            "hr_negative_prompt": request.hr_negative_prompt not in ("", request.negative_prompt),
        }
    for name, script in request.alwayson_scripts.items():
        if name.lower() != "controlnet":
            switched_on[f"the script {shown(name)}"] = _script_is_on(_arguments(name, script))
    if absent := [name for name, on in switched_on.items() if on]:
        raise SdnetError(f"sdnet does not support {', '.join(absent[:10])}; switch it off or leave it out")


def _arguments(name: str, script: Any) -> list[Any]:
    arguments = (script.get("args") or []) if isinstance(script, dict) else None
    if not isinstance(arguments, list):
        raise SdnetError(f'alwayson_scripts[{shown(name)}] must look like {{"args": [...]}}')
    return arguments


def _script_is_on(arguments: list[Any]) -> bool:
    """Extensions take their switch as the first flag among their arguments, or in an object of settings."""
    for argument in arguments:
        if isinstance(argument, bool):
            return argument
        if isinstance(argument, dict):
            return bool(argument.get("enable", argument.get("enabled", argument.get("ad_model") != "None")))
    return any(arguments)


def _init_image(request: Img2Img) -> Image.Image:
    if len(set(request.init_images)) != 1:
        raise SdnetError(f"init_images must hold one picture, not {len(request.init_images)}; send a request for each")
    return inputs.read_picture(request.init_images[0], "init image")


def _size(width: int | None, height: int | None, picture: Image.Image | None, defaults: Defaults) -> Size:
    """What is not given follows from the model's own size and the picture's shape."""
    shape = picture.width / picture.height if picture else 1.0
    if not width and not height:
        width = round(defaults.size * shape**0.5)
    if not width:
        width = round(height * shape) if picture and height else defaults.size
    if not height:
        height = round(width / shape) if picture else defaults.size
    size = max(width - width % defaults.multiple, MIN_SIDE), max(height - height % defaults.multiple, MIN_SIDE)
    check_size(*size)
    return size


def _hires(request: Txt2Img, size: Size, multiple: int) -> dict[str, Any]:
    changes = {
        "hires": True,
        "hires_steps": request.hr_second_pass_steps,
        "hires_denoising_strength": request.denoising_strength,
        "hires_upscaler": _UPSCALER_ALIASES.get(request.hr_upscaler.lower(), request.hr_upscaler or None),
    }
    if request.hr_resize_x <= 0 and request.hr_resize_y <= 0:
        return changes | {"hires_scale": request.hr_scale}
    width = request.hr_resize_x if request.hr_resize_x > 0 else request.hr_resize_y * size[0] // size[1]
    height = request.hr_resize_y if request.hr_resize_y > 0 else width * size[1] // size[0]
    return changes | {"hires_width": width - width % multiple, "hires_height": height - height % multiple}


def _final_size(options: Options, size: Size) -> Size:
    scale = options.hires_scale if options.hires else 1
    return options.hires_width or int(size[0] * scale), options.hires_height or int(size[1] * scale)


def _check_batch(count: int, size: Size) -> None:
    most = max(1, min(MAX_PICTURES, MAX_BATCH_PIXELS // (size[0] * size[1])))
    if count > most:
        raise SdnetError(f"a request may ask for {most} pictures of this size, not {count}; 'sdnet farm' draws more")


def _control_units(request: Drawing) -> list[ControlUnit]:
    scripts = [(name, script) for name, script in request.alwayson_scripts.items() if name.lower() == "controlnet"]
    given = [unit for script in scripts for unit in _arguments(*script) if unit]
    if len(given) > 4 * MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    units = [unit for unit in map(ControlUnit.model_validate, given) if unit.enabled]
    for unit in units:
        inputs.preprocessor(unit.module)  # some, such as reference_only, are switched on with no model
    units = [unit for unit in units if unit.model.lower() not in ("", "none")]
    if len(units) > MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    for unit in units:
        if str(unit.control_mode).lower() not in ("0", "balanced"):
            raise SdnetError("sdnet has only the control_mode 'Balanced'; change the unit's weight instead")
        if isinstance(request, Txt2Img) and request.enable_hr and str(unit.hr_option).lower() not in ("0", "both"):
            raise SdnetError("a ControlNet acts on both passes of hires fix; set its hr_option to 'Both'")
    return units


def _control(
    unit: ControlUnit, size: Size, whole: Image.Image | None, start: Start | None, library: Library
) -> Control:
    model = library.find("ControlNet", unit.model)
    encoded = str(unit.image.get("image") or "") if isinstance(unit.image, dict) else unit.image
    if unit.mask and inputs.read_picture(unit.mask, "ControlNet mask", control=True).getbbox():
        raise SdnetError("sdnet does not support a mask on a ControlNet unit; leave it out")
    ready = inputs.preprocessor(unit.module) == "none"
    picture = inputs.read_picture(encoded, "control image", control=ready) if encoded else whole
    if picture is None:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} has no image")
    if start and start.cut:
        picture = start.cut(picture)
    elif start and not encoded:
        picture = start.picture
    picture = pictures.resize_picture(picture, size, _FITS.get(str(unit.resize_mode).lower(), "crop"))
    # At the usual thresholds the pipeline finds the edges, which it does afresh for each pass of hires fix.
    usual = all(given < 0 or given == own for given, own in ((unit.threshold_a, 100), (unit.threshold_b, 200)))
    canny = usual and inputs.preprocessor(unit.module) == "canny"
    hint = picture if canny else inputs.preprocess(picture, unit.module, unit.threshold_a, unit.threshold_b)
    return Control(model, hint, unit.weight, unit.guidance_start, unit.guidance_end, canny)
