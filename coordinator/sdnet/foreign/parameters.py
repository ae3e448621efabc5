"""Reads the "parameters" text of A1111, Forge, stable-diffusion.cpp and sdnet, in all their versions."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from sdnet.foreign import adetailer
from sdnet.foreign.control_units import UNIT_KEY, read_control_units
from sdnet.foreign.fields import HARMLESS, READ, UNLESS_OFF, Rule, Translation, described, unless
from sdnet.migrations.record import migrate_parameters
from sdnet.options import flag_of
from sdnet.options.adetailer import AD_OPTIONS, AD_SUFFIXES
from sdnet.options.values import shown
from sdnet.pictures.metadata import Parameters
from sdnet.sampling import SamplingError, find_sampler
from sdnet.text import dialects
from sdnet.text.dialects import has_a1111_comment

# sdnet writes these as it reads them, wherever they differ from its default.
PLAIN_SETTINGS = {
    "Prompt syntax": "prompt-syntax",
    "Emphasis": "emphasis",
    "Pad conds": "pad-prompts",
    "Sampler RNG": "sampler-rng",
    "ENSD": "eta-noise-seed-delta",
    "Custom Sigmas": "sigmas",
    "Discard penultimate sigma": "discard-penultimate-sigma",
    "SGM noise multiplier": "sgm-noise-multiplier",
    "Patches": "patches",
    "Exact steps": "exact-steps",
}
HIRES_SETTINGS = {
    "Hires CFG Scale": "hires-cfg-scale",
    "Hires sampler": "hires-sampling-method",
    "Hires schedule type": "hires-scheduler",
    "Hires custom sigmas": "hires-sigmas",
    "Hires prompt": "hires-prompt",
    "Hires negative prompt": "hires-negative-prompt",
    "Hires steps": "hires-steps",
}
_READ = (
    *("Size", "RNG", "Eta", "Eta DDIM", "Clip skip", "Version", "SDE noise", "Old prompt editing timelines", "SDCPP"),
    *("Denoising strength", "Mask blur", "Masked content", "Inpaint area", "Masked area padding"),
    *("Only masked padding", "Redraw tiles", "SD upscale overlap", "SD upscale upscaler", "VAE Decoder"),
    *("Hires upscale", "Hires scale", "Hires resize", "Hires upscaler", "First pass size", *HIRES_SETTINGS),
    *("Postprocess upscaler", "Postprocess upscale by", "Postprocess upscale to", "Postprocess crop to"),
    *("TI hashes", "TI", "Used embeddings"),
    *adetailer.titles(),
)
_HARMLESS = (
    *("Model hash", "VAE hash", "Lora hashes", "Hashes", "Init image hash", "Hypernet hash", "User", "Created Date"),
    *("Batch size", "Batch pos", "Original Size", "Civitai metadata", "Cache FP16 weight for LoRA"),
    # A cell of a plot also states its own values.
    *(f"{axis} {part}" for axis in "XYZ" for part in ("Type", "Values")),
    *(f"Fixed {axis} Values" for axis in "XYZ"),
    # These are for models that take their guidance as an input, which sdnet has no option for.
    *("Guidance", "Distilled CFG Scale", "Hires Distilled CFG Scale"),
    # These only adjust something that is reported if it is on.
    *("Hypernet strength", "Hypernetwork strength", "Refiner switch at", "Refiner switch by sampling steps"),
    *("Hires refiner", "NGMS all steps", "Sigma tmin", "Sigma tmax", "Skip layers", "Skip layer start"),
    *("Skip layer end", "ADetailer version"),
)
# Any other key is reported in a warning, unless its value says that it is off.
SETTINGS: dict[str, Rule] = {
    "Steps": "steps",
    "Sampler": "sampling-method",
    "Schedule type": "scheduler",
    "CFG scale": "cfg-scale",
    "Seed": "seed",
    "Model": "model",
    "Unet": "diffusion-model",
    "VAE": "vae",
    "Model VAE": "vae",
    "Flow shift": "flow-shift",
    "Variation seed": "subseed",
    "Variation seed strength": "subseed-strength",
    **PLAIN_SETTINGS,
    **dict.fromkeys(_READ, READ),
    **dict.fromkeys(_HARMLESS, HARMLESS),
    **dict.fromkeys(("Noise multiplier", "Sigma noise", "Conditional mask weight", "Mask rounding"), unless(1)),
    **dict.fromkeys(("Beta schedule alpha", "Beta schedule beta"), unless(0.6)),
    "Image CFG scale": unless(),
    "UniPC lower order final": unless(True),
    "Script": unless("X/Y/Z plot", "X/Y plot"),
    "Seed resize from": unless("-1x-1", "0x0"),
    "Mask mode": unless("Inpaint masked"),
    "VAE Encoder": unless("Full"),
    "Noise Schedule": unless("Default"),
    "FP8 weight": unless("Disable"),
    "Diffusion in Low Bits": unless("Automatic"),
    "Hires checkpoint": unless("Use same checkpoint"),
    "Hires Module 1": unless("Use same choices"),
}
_MODULE = re.compile(r"(Module|TE)( \d+)?")
_FILLS = {"fill": "colours", "latent noise": "noise", "latent nothing": "grey"}

# Newer versions of stable-diffusion.cpp add JSON under the key SDCPP. It repeats these from the text.
_SD_CPP_REPEATED = (
    *("seed", "width", "height", "prompt", "rng", "sampler_rng", "clip_skip", "loras", "hires"),
    *(f"sampling.{key}" for key in ("steps", "eta", "method", "scheduler", "extra_sample_args")),
    *(f"sampling.guidance.{key}" for key in ("txt_cfg", "distilled_guidance", "slg")),
    *(f"models.{key}" for key in ("model", "diffusion_model", "uncond_diffusion_model", "vae")),
    *(f"models.{key}" for key in ("clip_l", "clip_g", "t5xxl", "llm", "llm_vision")),
)
SD_CPP_FIELDS: dict[str, Rule] = {
    "sampling.flow_shift": "flow-shift",
    "sampling.custom_sigmas": "sigmas",
    "models.taesd": "taesd",
    "strength": READ,
    "sampling.guidance.img_cfg": READ,
    "vae_tiling": READ,
    "adetailer": READ,
    "mode": unless("img_gen", "adetailer"),
    **dict.fromkeys((*_SD_CPP_REPEATED, "schema", "generator"), HARMLESS),
    # These only adjust something that is reported if it is on.
    **dict.fromkeys(("control_strength", "ip_adapter_strength"), HARMLESS),
    **dict.fromkeys(("auto_resize_ref_image", "increase_ref_index"), HARMLESS),
}
_SD_CPP_GROUPS = ("sampling", "sampling.guidance", "models")
_SD_CPP_SCHEDULES = {"lcm": "lcm", "tcd": "lcm", "ddim_trailing": "simple"}  # its default for each sampler


def translate(parameters: Parameters, flags: Collection[str] = ()) -> Translation:
    """`flags` are those that the user gives beside the parameters."""
    settings = parameters.settings
    version = settings.get("Version", "")
    found = Translation({"prompt": parameters.prompt, "negative-prompt": parameters.negative_prompt})
    found.modules += [value for key, value in settings.items() if _MODULE.fullmatch(key)]
    found.embeddings += _embeddings(settings)
    numbered = {key for key in settings if _MODULE.fullmatch(key) or UNIT_KEY.fullmatch(key)}
    found.take(SETTINGS, {key: value for key, value in settings.items() if value != "" and key not in numbered})
    found.unfollowed += map(shown, parameters.unread)

    given = found.given
    _read_sampling(settings, found)
    if "Size" in settings:
        given["width"], given["height"] = _size(settings["Size"], _rounding(settings))
    if settings.get("VAE Decoder", "Full") != "Full" and "taesd" not in flags:
        found.ask_for("its TAESD", "taesd")
    if settings.keys() & {"Hires upscale", "Hires resize", "First pass size"}:
        _read_hires(settings, found)
    elif "Denoising strength" in settings:
        _read_img2img(settings, found, flags)
    if "Postprocess upscaler" in settings:
        given["upscale-model"] = settings["Postprocess upscaler"]
        if size := settings.get("Postprocess upscale to"):
            given["upscale-width"], given["upscale-height"] = _size(size, 1)
        else:
            given["upscale-scale"] = settings.get("Postprocess upscale by")
    _read_repairs(settings, found, flags)
    read_control_units(settings, found, flags)

    if version == "sdnet":
        given |= migrate_parameters(settings, given)
    elif version.startswith("stable-diffusion.cpp") or "SDCPP" in settings:
        _follow_sd_cpp(found)
        _read_sd_cpp_json(settings.get("SDCPP", "{}"), found, flags)
    else:
        _follow_a1111(settings, found, version)
    return found


def _embeddings(settings: Mapping[str, str]) -> list[str]:
    with_hashes = ", ".join(settings.get(key, "") for key in ("TI hashes", "Used embeddings"))
    names = re.findall(r"(?:^|, )([^,:\[]{1,200}?)(?:: [0-9a-f]{8,}| \[\w{4}\])", with_hashes)
    return names + [name for name in settings.get("TI", "").split(", ") if name]


def _read_sampling(settings: Mapping[str, str], found: Translation) -> None:
    given = found.given
    given.setdefault("scheduler", "automatic")
    given["rng"] = _noise_source(settings.get("RNG", "GPU"), found)  # A1111 does not state its default
    if "sampler-rng" in given:
        given["sampler-rng"] = _noise_source(given["sampler-rng"], found)
    given["clip-skip"] = settings.get("Clip skip")
    eta = settings.get("Eta")
    if "DDIM" in settings.get("Sampler", ""):
        eta = settings.get("Eta DDIM", eta)
    given["eta"] = None if eta == "inf" else eta  # stable-diffusion.cpp writes inf for the sampler's own


def _noise_source(name: str, found: Translation) -> str:
    if name.lower() not in ("cpu", "gpu", "nv", "cuda"):
        found.unfollowed.append(described("its source of noise", name))
    return "cpu" if name.lower() == "cpu" else "cuda"


def _rounding(settings: Mapping[str, str]) -> int:
    """A1111 records the size that was asked for, and draws it rounded down to this. So its noise has that size."""
    return 1 if settings.get("Version") == "sdnet" else 8


def _size(text: str, multiple: int) -> list[int | str]:
    """`Options` refuses a side that is no number."""
    width, _, height = text.partition("x")
    return [int(side) // multiple * multiple if re.fullmatch("[0-9]{1,9}", side) else side for side in (width, height)]


def _read_hires(settings: Mapping[str, str], found: Translation) -> None:
    given = found.given
    for key, flag in HIRES_SETTINGS.items():
        if settings.get(key) and not settings[key].startswith("Use same "):
            given[flag] = settings[key]
    upscaler = settings.get("Hires upscaler", "Latent")
    if "Hires scale" in settings:  # stable-diffusion.cpp writes this, and its "Hires upscale" is the upscaler
        given["hires-scale"] = settings["Hires scale"]
        upscaler = settings.get("Hires upscale") or upscaler
    else:
        given["hires-scale"] = settings.get("Hires upscale")
    given["hires"] = True
    given["hires-upscaler"] = "Lanczos" if upscaler == "None" else upscaler
    given["hires-denoising-strength"] = settings.get("Denoising strength")
    given["hires-width"], given["hires-height"] = _size(settings.get("Hires resize", "0x0"), _rounding(settings))
    if "First pass size" in settings and all(isinstance(given.get(side), int) for side in ("width", "height")):
        # Until 2023, A1111 stated the finished picture's size as "Size".
        final = given["width"], given["height"]
        given["hires-width"], given["hires-height"] = final
        given["width"], given["height"] = _first_pass_size(settings["First pass size"], final)


def _first_pass_size(stated: str, final: tuple[int, int]) -> list[int | str]:
    """The size 0x0 stands for about 512x512 pixels in the shape of the finished picture."""
    if all(size := _size(stated, 8)):
        return size
    shrink = 512 / math.sqrt(max(math.prod(final), 1))
    return [math.ceil(side * shrink / 64) * 64 for side in final]


def _read_img2img(settings: Mapping[str, str], found: Translation, flags: Collection[str]) -> None:
    given = found.given
    given["strength"] = settings["Denoising strength"]
    given["mask-blur"] = settings.get("Mask blur")
    if "init-img" not in flags and not UNLESS_OFF.covers(given["strength"]):  # the API records 0 for txt2img
        found.ask_for("its starting picture", "init_img")
    if "mask" in flags:
        given["mask-fill"] = _FILLS.get(settings.get("Masked content", ""))
        if settings.get("Inpaint area") == "Only masked":
            given["only-masked"] = True
            given["only-masked-padding"] = settings.get("Masked area padding", settings.get("Only masked padding"))
    elif settings.keys() & {"Mask blur", "Masked content", "Inpaint area"}:
        found.ask_for("its mask", "mask")
    if settings.keys() & {"Redraw tiles", "SD upscale overlap", "SD upscale upscaler"} and "tiled" not in flags:
        found.ask_for("its tiles", "tiled", "give")


def _read_repairs(settings: Mapping[str, str], found: Translation, flags: Collection[str]) -> None:
    given = found.given
    # Unless it states another size, ADetailer draws a region at the picture's.
    size = f"inpaint_width={given['width']},inpaint_height={given['height']}" if "width" in given else ""
    for ordinal, suffix in zip(adetailer.ORDINALS, AD_SUFFIXES, strict=True):
        options, lacking = adetailer.read_unit(adetailer.unit_in_parameters(settings, ordinal))
        found.unfollowed += (f"ADetailer's {each}" for each in lacking)
        if options:
            own_size = "" if "inpaint_width" in options["extra_ad_args"] else size
            further = settings.get(adetailer.ARGS_TITLE + ordinal, "")
            options["extra_ad_args"] = ",".join((own_size, options["extra_ad_args"], further))
            given |= {flag_of(name + suffix): value for name, value in options.items()}
    if not UNLESS_OFF.covers(settings.get(adetailer.ONLY_REPAIRS)):
        _only_repair(found, flags)


def _only_repair(found: Translation, flags: Collection[str]) -> None:
    found.given |= {"mode": "adetailer", "width": None, "height": None}
    if "init-img" not in flags:
        found.ask_for("its starting picture", "init_img")


def _follow_a1111(settings: Mapping[str, str], found: Translation, version: str) -> None:
    given = found.given
    given.setdefault("pad-prompts", False)
    if given["clip-skip"] == "1":  # this is A1111's default, under which SD 2 and SDXL still take their own layer
        given["clip-skip"] = None
    found.as_a1111_samples(settings.get("Sampler", ""), given["scheduler"])

    match = re.match(r"v?(\d{1,3})\.(\d{1,3})", version)
    release = (int(match[1]), int(match[2])) if match else None
    prompts = {flag: text for flag, text in given.items() if flag.endswith("prompt")}
    if (release and release < (1, 6)) or "First pass size" in settings or "Old prompt editing timelines" in settings:
        given["prompt-syntax"] = dialects.OLD_A1111
    elif release and release < (1, 8):  # A1111 had no comments before 1.8
        given |= {flag: re.sub(r"(?<!\\)#", r"\\#", text) for flag, text in prompts.items()}
    elif has_a1111_comment(*prompts.values()):
        given.setdefault("prompt-syntax", dialects.A1111)


def _follow_sd_cpp(found: Translation) -> None:
    """stable-diffusion.cpp writes A1111's keys, but has other defaults."""
    given = found.given
    given["prompt-syntax"] = dialects.SD_CPP
    given["pad-prompts"] = False
    if given.get("sampling-method", "NONE").startswith("NONE"):  # this stands for its default for the model
        given["sampling-method"] = "euler" if "diffusion-model" in given else "euler_a"
    with suppress(SamplingError):
        sampler, schedule = find_sampler(given["sampling-method"])
        if not schedule and "diffusion-model" not in given:
            given["scheduler"] = _SD_CPP_SCHEDULES.get(sampler.name, "discrete")
        # Its older versions wrote their default of 0 for every sampler, and only DDIM and TCD read it.
        if given["eta"] is None or (sampler.eta == 1 and UNLESS_OFF.covers(given["eta"])):
            given["eta"] = 0 if sampler.name == "tcd" else None
        if sampler.brownian:
            found.unfollowed.append("stable-diffusion.cpp's own Brownian tree")


def _read_sd_cpp_json(text: str, found: Translation, flags: Collection[str]) -> None:
    try:
        fields = dict(_flattened(json.loads(text)))
    except (ValueError, RecursionError, AttributeError):
        found.unfollowed.append("what its damaged SDCPP record holds")
        return
    found.take(SD_CPP_FIELDS, fields)
    if "init-img" in flags and "strength" in fields:  # it is recorded whether or not there was a picture
        found.given["strength"] = fields["strength"]
    if isinstance(repair := fields.get("adetailer"), dict):
        _read_sd_cpp_repair(repair, fields.get("mode") == "adetailer", found, flags)
    if fields.get("sampling.guidance.img_cfg") not in (None, 1, fields.get("sampling.guidance.txt_cfg")):
        found.unfollowed.append("its img-cfg-scale")
    if isinstance(tiling := fields.get("vae_tiling"), dict):
        found.given["vae-tiling"] = bool(tiling.get("enabled"))


def _read_sd_cpp_repair(repair: Mapping[str, Any], is_all: bool, found: Translation, flags: Collection[str]) -> None:
    """Its text has these without quotes, so a comma cuts them into pieces there."""
    values = [str(repair.get(key, "")) for key in ("model", "prompt", "negative_prompt", "extra_args")]
    pieces = {shown(piece.strip()) for value in values for piece in value.split(",")}
    found.unfollowed = [each for each in found.unfollowed if each not in pieces]
    size = (found.given.get("width", 0), found.given.get("height", 0)) if is_all else (512, 512)
    values[-1] = "inpaint_width={},inpaint_height={},".format(*size) + values[-1]
    found.given |= dict(zip(map(flag_of, AD_OPTIONS), values, strict=True))
    if is_all:
        _only_repair(found, flags)


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is set, under a key such as sampling.guidance.txt_cfg."""
    for key, value in fields.items():
        if prefix + key in _SD_CPP_GROUPS and isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
