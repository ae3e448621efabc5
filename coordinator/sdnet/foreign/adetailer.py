"""Translates between sdnet's face repair and the ADetailer extension: its API's fields, and its "parameters" keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from sdnet.foreign.fields import UNLESS_OFF, described, unless
from sdnet.options import OptionError
from sdnet.options.adetailer import AD_STRENGTH, MOST_PADDING, READERS, AdArgs, ad_args_text, is_face_model
from sdnet.options.values import Reader, choice, switch


class _Setting(NamedTuple):
    field: str  # in the API
    title: str  # in the parameters, after "ADetailer "
    key: str = ""  # in --extra-ad-args
    switch: str = ""  # the field without which it has no effect


_SETTINGS = (
    _Setting("ad_model", "model"),
    _Setting("ad_model_classes", "model classes"),
    _Setting("ad_prompt", "prompt"),
    _Setting("ad_negative_prompt", "negative prompt"),
    _Setting("ad_confidence", "confidence", "confidence"),
    _Setting("ad_mask_filter_method", "method to decide top k masks", "mask_k_by"),
    _Setting("ad_mask_k_largest", "mask only top k largest", "mask_k_largest"),  # the next one's name until 2024
    _Setting("ad_mask_k", "mask only top k", "mask_k_largest"),
    _Setting("ad_mask_min_ratio", "mask min ratio", "mask_min_ratio"),
    _Setting("ad_mask_max_ratio", "mask max ratio", "mask_max_ratio"),
    _Setting("ad_x_offset", "x offset", "x_offset"),
    _Setting("ad_y_offset", "y offset", "y_offset"),
    _Setting("ad_dilate_erode", "dilate erode", "dilate_erode"),
    _Setting("ad_mask_merge_invert", "mask merge invert"),
    _Setting("ad_mask_blur", "mask blur", "mask_blur"),
    _Setting("ad_denoising_strength", "denoising strength", "denoising_strength"),
    _Setting("ad_inpaint_only_masked", "inpaint only masked"),
    _Setting("ad_inpaint_only_masked_padding", "inpaint padding", "inpaint_padding"),
    _Setting("ad_use_inpaint_width_height", "use inpaint width height"),
    _Setting("ad_inpaint_width", "inpaint width", "inpaint_width", "ad_use_inpaint_width_height"),
    _Setting("ad_inpaint_height", "inpaint height", "inpaint_height", "ad_use_inpaint_width_height"),
    _Setting("ad_use_steps", "use separate steps"),
    _Setting("ad_steps", "steps", "steps", "ad_use_steps"),
    _Setting("ad_use_cfg_scale", "use separate CFG scale"),
    _Setting("ad_cfg_scale", "CFG scale", "cfg_scale", "ad_use_cfg_scale"),
    _Setting("ad_use_sampler", "use separate sampler"),
    _Setting("ad_sampler", "sampler", "sample_method", "ad_use_sampler"),
    _Setting("ad_scheduler", "scheduler", "scheduler", "ad_use_sampler"),
    _Setting("ad_use_clip_skip", "use separate CLIP skip"),
    _Setting("ad_clip_skip", "CLIP skip", "clip_skip", "ad_use_clip_skip"),
    _Setting("ad_use_checkpoint", "use separate checkpoint"),
    _Setting("ad_checkpoint", "checkpoint", switch="ad_use_checkpoint"),
    _Setting("ad_use_vae", "use separate VAE"),
    _Setting("ad_vae", "VAE", switch="ad_use_vae"),
    _Setting("ad_use_noise_multiplier", "use separate noise multiplier"),
    _Setting("ad_noise_multiplier", "noise multiplier", switch="ad_use_noise_multiplier"),
    _Setting("ad_restore_face", "restore face"),
    _Setting("ad_controlnet_model", "ControlNet model"),
    _Setting("ad_controlnet_module", "ControlNet module"),
    _Setting("ad_controlnet_weight", "ControlNet weight"),
    _Setting("ad_controlnet_guidance_start", "ControlNet guidance start"),
    _Setting("ad_controlnet_guidance_end", "ControlNet guidance end"),
)
_KNOWN = {*(setting.field for setting in _SETTINGS), "ad_tab_enable", "is_api"}
# What sdnet lacks, with the values at which each changes nothing.
_LACKING = {
    "ad_checkpoint": unless("Use same checkpoint"),
    "ad_vae": unless("Use same VAE"),
    "ad_noise_multiplier": unless(1),
    "ad_restore_face": UNLESS_OFF,
    "ad_controlnet_model": UNLESS_OFF,
}
# ADetailer's defaults for the fields that a switch turns on.
_SWITCHED_DEFAULTS = {
    "ad_inpaint_width": 512,
    "ad_inpaint_height": 512,
    "ad_steps": 28,
    "ad_cfg_scale": 7.0,
    "ad_sampler": "DPM++ 2M Karras",
}
_INHERITED = unless("Use same sampler", "Use same scheduler")
_YOLO_CONFIDENCE = 0.3
_MASK_MODES = {"None": (False, False), "Merge": (True, False), "Merge and Invert": (True, True)}
_ALWAYS_WRITTEN = ("confidence", "dilate_erode", "mask_blur", "denoising_strength", "inpaint_padding")
# How the keys of each detector end in the parameters.
ORDINALS = ("", " 2nd")
ONLY_REPAIRS = "ADetailer skip img2img"  # as its switch is labelled. ADetailer itself does not write it
ARGS_TITLE = "ADetailer args"  # stable-diffusion.cpp's key. sdnet writes there what ADetailer has no key for.


class Unit(NamedTuple):
    """One of ADetailer's detectors with its settings, in sdnet's terms."""

    options: dict[str, Any]  # by the names in `AD_OPTIONS`. It is empty if the unit is switched off
    lacking: list[str]  # what it asks for that sdnet cannot do


def from_a1111(unit: Mapping[str, Any]) -> dict[str, Any]:
    """The options for one unit of an API request, or none if it is switched off. What sdnet lacks is refused."""
    options, lacking = read_unit(unit)
    if lacking:
        raise OptionError(f"sdnet's face repair lacks {', '.join(lacking[:10])}", remedy="switch that off")
    return options


def read_unit(unit: Mapping[str, Any]) -> Unit:
    fields = {name: value for name, value in unit.items() if value is not None}
    model = fields.get("ad_model", "")
    if unless().covers(model) or not _read(fields, "ad_tab_enable", switch, True):
        return Unit({}, [])
    fields = _SWITCHED_DEFAULTS | fields
    for setting in _SETTINGS:
        if setting.switch and not _read(fields, setting.switch, switch, False):
            fields.pop(setting.field, None)
    rules = dict.fromkeys(fields.keys() - _KNOWN, UNLESS_OFF) | _LACKING
    lacking = [
        described(name, value) for name, value in fields.items() if name in rules and not rules[name].covers(value)
    ]
    options = {
        "ad_model": model,
        "ad_prompt": fields.get("ad_prompt", ""),
        "ad_negative_prompt": fields.get("ad_negative_prompt", ""),
        "extra_ad_args": ad_args_text(_args_of(fields, str(model))),
    }
    return Unit(options, lacking)


def _read(fields: Mapping[str, Any], name: str, read: Reader, default: Any = None) -> Any:
    try:
        return read(fields[name]) if name in fields else default
    except ValueError as problem:
        raise OptionError(f"ADetailer's {name} {problem}") from None


def _args_of(fields: Mapping[str, Any], model: str) -> dict[str, Any]:
    """The settings that differ from sdnet's defaults, by the keys of --extra-ad-args."""
    args: dict[str, Any] = {"denoising_strength": AD_STRENGTH}
    for setting in _SETTINGS:
        if setting.key and not _INHERITED.covers(fields.get(setting.field)):
            read = _rounded_side if setting.key in ("inpaint_width", "inpaint_height") else READERS[setting.key]
            args[setting.key] = _read(fields, setting.field, read)
    mode = _read(fields, "ad_mask_merge_invert", choice(*_MASK_MODES), "None")
    args["merge_masks"], args["invert_mask"] = _MASK_MODES[mode]
    if not _read(fields, "ad_inpaint_only_masked", switch, True):
        args["inpaint_padding"] = MOST_PADDING
    if "-world" in model and str(fields.get("ad_model_classes", "")).strip():  # ADetailer reads it for no other model
        args["classes"] = _read(
            fields, "ad_model_classes", lambda text: READERS["classes"](str(text).replace(",", "+"))
        )
    if is_face_model(model) and args.get("confidence") == _YOLO_CONFIDENCE:
        del args["confidence"]  # YuNet may stand in, and needs its own default
    defaults = asdict(AdArgs())
    return {key: value for key, value in args.items() if value != defaults[key]}


def _rounded_side(value: Any) -> int | None:
    """ADetailer's sliders move by 4, and A1111 rounds a side down to a multiple of 8."""
    side = READERS["inpaint_padding"](value)
    return READERS["inpaint_width"](side // 8 * 8)


def unit_in_parameters(settings: Mapping[str, str], ordinal: str) -> dict[str, str]:
    """The API's fields for one of `ORDINALS`, from the keys of a picture's parameters."""
    titled = ((setting.field, f"ADetailer {setting.title}{ordinal}") for setting in _SETTINGS)
    return {field: settings[title] for field, title in titled if title in settings}


def titles() -> list[str]:
    """All the keys of a picture's parameters that are about its repairs."""
    own = [*(f"ADetailer {setting.title}" for setting in _SETTINGS), ARGS_TITLE]
    return [ONLY_REPAIRS, *(title + ordinal for ordinal in ORDINALS for title in own)]


def parameters_of(model: str, prompt: str, negative_prompt: str, args: AdArgs, ordinal: str) -> dict[str, Any]:
    """The keys that ADetailer would write. As there, most are left out at their defaults."""
    defaults = asdict(AdArgs())
    stated = {key: value for key, value in asdict(args).items() if value != defaults[key] or key in _ALWAYS_WRITTEN}
    fields = {"ad_model": model, "ad_prompt": prompt or None, "ad_negative_prompt": negative_prompt or None}
    fields |= {"ad_inpaint_only_masked": "True"}
    if args.merge_masks:
        fields["ad_mask_merge_invert"] = "Merge and Invert" if stated.pop("invert_mask", False) else "Merge"
        del stated["merge_masks"]
    if args.scheduler and not args.sample_method:
        stated["sample_method"] = "Use same sampler"
    if "mask_k_by" in stated:
        stated["mask_k_by"] = args.mask_k_by.title()
    for setting in reversed(_SETTINGS):  # a key's present name comes after its old one
        if setting.key in stated:
            fields[setting.field] = stated.pop(setting.key)
            fields |= {setting.switch: "True"} if setting.switch else {}
    written = {f"ADetailer {setting.title}{ordinal}": fields.get(setting.field) for setting in _SETTINGS}
    return written | {ARGS_TITLE + ordinal: ad_args_text(stated) or None}
