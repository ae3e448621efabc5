"""Translates an A1111 request into `Options`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from PIL import Image

from sdnet.families.interface import Defaults
from sdnet.foreign import api
from sdnet.foreign.fields import HARMLESS, Translation, unless, warn_unfollowed
from sdnet.lookup.models_folder import HIRES_ALIASES, ModelsFolder
from sdnet.options import ADETAILER, FIELDS, MAX_PIXELS, MIN_SIDE, UPSCALE_SIDES, FieldKind, Lora, Options, check_size
from sdnet.options.expansion import random_seed, varied_options
from sdnet.options.fields import TILES, UPSCALING
from sdnet.options.values import shown
from sdnet.pictures.regions import Size
from sdnet.pipeline.sizes import is_taken, uncropped
from sdnet.server import adetailer, control_units, inputs, scripts
from sdnet.server.inputs import StartPicture
from sdnet.server.limits import check_axes
from sdnet.server.schemas import ControlUnit, DrawingRequest, Img2Img, Txt2Img
from sdnet.server.settings import Settings
from sdnet_proto.errors import SdnetError

# A request gives these under sdnet's own names.
_FINISHING_OPTIONS = [
    name
    for name, field in FIELDS.items()
    if field.group in (TILES.title, UPSCALING.title)
    and field.kind is FieldKind.VALUE
    and name in DrawingRequest.model_fields
]


def translate(request: DrawingRequest, settings: Settings, defaults_of: Callable[[Options], Defaults]) -> Options:
    _refuse_absent_features(request)
    check_axes(scripts.plot(request).vary if scripts.name_of(request) == scripts.PLOT else request.vary)
    overrides = dict(request.override_settings)
    library = settings.library
    etas = {key: overrides.pop(key, None) for key in ("eta_ddim", "eta_ancestral")}
    base = settings.overridden(overrides)
    defaults = defaults_of(base)
    base = base.updated(adetailer.repair_options(request, library))
    whole = _init_image(request) if isinstance(request, Img2Img) else None
    controls, adapters = control_units.units_of(request)
    request = request.model_copy(update=scripts.plain_fields(request, whole.size if whole else None, library))
    references = [inputs.read_picture(each, "reference picture", alpha=True) for each in request.ref_images]
    base = base.updated(_sampling(request, base) | _finishing(request, library) | {"ref_image": references})
    base = base.updated(_others(request, controls + adapters, base, etas, library))
    base = base.updated(_variation(request, base) | control_units.adapter_options(adapters, request, base, library))
    base = base.updated(_detection(request, library))
    if isinstance(request, Img2Img) and base.mode == ADETAILER:
        return _as_sent(request, base)

    width, height = request.width or base.width, request.height or base.height
    is_hires = isinstance(request, Txt2Img) and request.enable_hr
    is_exact = base.tiled and not is_hires and not references and not (isinstance(request, Img2Img) and request.mask)
    shape_giver = whole or next(iter(references), None)
    size = _size(width, height, shape_giver, defaults.size, 1 if is_exact else defaults.multiple)
    start = None
    changes: dict[str, Any] = {"width": size[0], "height": size[1]}
    if isinstance(request, Img2Img) and whole:
        start = _start(request, whole, size, bool(width or height), base, settings)
        changes |= {"init_img": start.picture, "hires": False, **start.options}
        changes |= _given({"strength": request.denoising_strength})
    elif isinstance(request, Txt2Img) and request.enable_hr:
        changes |= _hires(request, size, defaults.multiple, library)
    options = base.updated(changes)
    size = _final_size(options, size)
    check_size(*size, tiled=True)
    fitted = None if start and not start.is_fitted else size
    units = [control_units.control(unit, fitted, start, bool(options.tiled), library) for unit in controls]
    options = options.updated({"controls": units})
    return _as_sent(request, options) if isinstance(request, Img2Img) and options.only_cuts_out else options


def _as_sent(request: Img2Img, options: Options) -> Options:
    """A picture that is only repaired or cut out keeps its size, its depth and its other pixels."""
    file = inputs.decode(request.init_images[0], "init image")
    return options.updated({"init_img": file, "width": None, "height": None, "hires": False})


def _given(changes: dict[str, Any]) -> dict[str, Any]:
    """What the request leaves out stays as the server's flags set it."""
    return {name: value for name, value in changes.items() if value is not None}


def _seed(asked: int) -> int:
    return asked if asked >= 0 else random_seed()


def _sampling(request: DrawingRequest, base: Options) -> dict[str, Any]:
    sampler = request.sampler_name or request.sampler_index
    changes = {
        "prompt": request.prompt or None,
        "negative_prompt": request.negative_prompt,
        "steps": request.steps,
        "cfg_scale": request.cfg_scale,
        "eta": request.eta,
        "flow_shift": request.flow_shift,
        "sampling_method": sampler or None,
        "scheduler": request.scheduler or ("automatic" if sampler and not base.scheduler else None),
        "seed": _seed(request.seed),
        "batch_count": request.batch_size * request.n_iter,
        "vary": request.vary or None,
        "sigmas": request.sigmas or None,
        "sampler_rng": request.sampler_rng,
        "prompt_syntax": request.prompt_syntax,
    }
    return _given(changes)


def _others(
    request: DrawingRequest, units: list[ControlUnit], base: Options, etas: dict[str, Any], library: ModelsFolder
) -> dict[str, Any]:
    """Return the changes that depend on the sampler, the LoRAs, and the fields that no schema has."""
    found = Translation()
    sampler = base.sampling_method or ""
    if request.sampler_name or request.sampler_index:
        found.as_a1111_samples(sampler, base.scheduler or "")
    if (request.clip_skip or 0) > 0:  # clients send 1 for every model, and SD 2 and SDXL then take their own layer
        found.given["clip-skip"] = None if request.clip_skip == 1 else request.clip_skip
    if request.eta is None:
        found.given |= _given({"eta": etas["eta_ddim" if "ddim" in sampler.lower() else "eta_ancestral"]})
    found.given["lora"] = [
        *base.lora,
        *(Lora(library.find("LoRA", each.path), each.multiplier) for each in request.lora),
    ]
    # Clients send the fields of both routes to each, and the same blur once for each axis.
    known = {*Txt2Img.model_fields, *Img2Img.model_fields} - {"init_images", "mask", "enable_hr"}
    blurs = dict.fromkeys(("mask_blur_x", "mask_blur_y"), HARMLESS)
    if isinstance(request, Img2Img) and request.mask:
        blurs = dict.fromkeys(blurs, unless(request.mask_blur))
    found.take(api.FIELDS | blurs, {key: each for key, each in (request.model_extra or {}).items() if key not in known})
    for unit in units:
        found.take(api.UNIT_FIELDS, unit.model_extra or {})
    warn_unfollowed(found.unfollowed)
    return found.given


def _variation(request: DrawingRequest, base: Options) -> dict[str, Any]:
    strength = base.subseed_strength if request.subseed_strength is None else max(request.subseed_strength, 0)
    is_used = strength or "subseed-strength" in varied_options(base)
    return {"subseed_strength": strength, "subseed": _seed(request.subseed) if is_used else None}


def _finishing(request: DrawingRequest, library: ModelsFolder) -> dict[str, Any]:
    changes = _given({name: getattr(request, name) for name in _FINISHING_OPTIONS})
    if request.upscale_model.lower() == "none":
        return dict.fromkeys(("upscale_model", "upscale_scale", *UPSCALE_SIDES.values())) | changes
    if request.upscale_model:
        changes["upscale_model"] = library.find("upscaler", request.upscale_model)
    return changes


def _detection(request: DrawingRequest, library: ModelsFolder) -> dict[str, Any]:
    changes = {
        "remove_background": request.remove_background,
        "ref_preprocess": request.ref_preprocess or None,
        "face_encoder": library.find("detector", request.face_encoder) if request.face_encoder else None,
    }
    if isinstance(request, Img2Img):
        changes |= {"outpaint": request.outpaint, "outpaint_anchor": request.outpaint_anchor}
    return _given(changes)


def _refuse_absent_features(request: DrawingRequest) -> None:
    switched_on = {
        "restore_faces": request.restore_faces,
        "tiling": request.tiling,
        "styles": any(style not in ("", "None") for style in request.styles),
        "seed_resize_from_w": request.seed_resize_from_w > 0 and request.seed_resize_from_h > 0,
        "a high-noise LoRA": any(lora.is_high_noise for lora in request.lora),
        "s_churn": request.s_churn > 0,
        "refiner_checkpoint": request.refiner_checkpoint not in ("", "None") and request.refiner_switch_at < 1,
    }
    if isinstance(request, Img2Img):
        switched_on["initial_noise_multiplier"] = request.initial_noise_multiplier != 1
    if isinstance(request, Txt2Img) and request.enable_hr:
        switched_on["hr_checkpoint_name"] = request.hr_checkpoint_name not in ("", "Use same checkpoint")
    for name, script in request.alwayson_scripts.items():
        if name.lower() not in (control_units.SCRIPT, adetailer.SCRIPT):
            switched_on[f"the script {shown(name)}"] = _script_is_on(inputs.script_arguments(name, script))
    if absent := [name for name, on in switched_on.items() if on]:
        hint = " (for redrawing in tiles, the field is tiled)" if request.tiling else ""
        raise SdnetError(f"sdnet does not support {', '.join(absent[:10])}; switch it off or leave it out{hint}")


def _script_is_on(arguments: list[Any]) -> bool:
    """Extensions take their switch as the first flag among their arguments, or in an object of settings."""
    for argument in arguments:
        if isinstance(argument, bool):
            return argument
        if isinstance(argument, dict):
            return bool(argument.get("enable", argument.get("enabled", True)))
    return any(arguments)


def _init_image(request: Img2Img) -> Image.Image:
    if len(set(request.init_images)) != 1:
        raise SdnetError(f"init_images must hold one picture, not {len(request.init_images)}; send a request for each")
    keeps_pixels = bool(request.mask) and not request.width and not request.height
    return inputs.read_picture(request.init_images[0], "init image", alpha=keeps_pixels)


def _start(
    request: Img2Img, whole: Image.Image, size: Size, sized: bool, base: Options, settings: Settings
) -> StartPicture:
    varied = varied_options(base)
    if base.outpaint or base.remove_background == "mask":
        return inputs.unfitted_start(request, whole, size if sized else None, base)
    if request.mask:
        start = inputs.masked_start(settings.with_mask_defaults(request), whole, size, sized, base.seed, varied)
        return start._replace(options=start.options | {"tiled": request.tiled})
    if base.tiled or (base.tiled is None and size[0] * size[1] > MAX_PIXELS):
        return inputs.tiled_start(request, whole, size if sized else None)
    return inputs.plain_start(request, whole, None if {"width", "height"} & set(varied) else size)


def _size(width: int | None, height: int | None, picture: Image.Image | None, native: int, multiple: int) -> Size:
    """What is not given follows from the model's own size and the picture's shape."""
    shape = picture.width / picture.height if picture else 1.0
    is_free = not width and not height
    given = [side for side in (width, height) if side]
    across = round(native * shape**0.5) if is_free else round(height * shape) if picture and height else native
    down = round((width or across) / shape) if picture else native
    least, step = (MIN_SIDE, multiple) if is_taken(given, multiple) else (1, 1)
    size = width or max(across - across % step, least), height or max(down - down % step, least)
    if picture and is_free:
        size = uncropped(size, picture.size, multiple)
    check_size(*size, tiled=True)
    return size


def _enlarger(name: str, library: ModelsFolder) -> str:
    return HIRES_ALIASES.get(name.lower()) or library.find("upscaler", name)


def _hires(request: Txt2Img, size: Size, multiple: int, library: ModelsFolder) -> dict[str, Any]:
    changes = {
        "hires": True,
        "hires_steps": request.hr_second_pass_steps,
        "hires_denoising_strength": request.denoising_strength,
        "hires_upscaler": _enlarger(request.hr_upscaler, library) if request.hr_upscaler else None,
        "hires_cfg_scale": request.hr_cfg,
        "hires_sampling_method": _if_other(request.hr_sampler_name, request.sampler_name),
        "hires_scheduler": _if_other(request.hr_scheduler, request.scheduler, "Automatic"),
        "hires_prompt": _if_other(request.hr_prompt, request.prompt),
        "hires_negative_prompt": _if_other(request.hr_negative_prompt, request.negative_prompt),
    }
    if request.hr_resize_x <= 0 and request.hr_resize_y <= 0:
        return _given(changes) | {"hires_scale": request.hr_scale}
    width, height = max(request.hr_resize_x, 0), max(request.hr_resize_y, 0)
    step = multiple if is_taken((*size, width or height), multiple) else 1
    width = width or height * size[0] // size[1] // step * step
    height = height or width * size[1] // size[0] // step * step
    return _given(changes) | {"hires_width": width, "hires_height": height}


def _if_other(value: str, *same: str | None) -> str | None:
    return None if value in ("", "Use same sampler", "Use same scheduler", *same) else value


def _final_size(options: Options, size: Size) -> Size:
    scale = options.hires_scale if options.hires else 1
    return options.hires_width or int(size[0] * scale), options.hires_height or int(size[1] * scale)
