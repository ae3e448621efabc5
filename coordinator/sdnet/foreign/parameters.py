"""Reads the "parameters" text of A1111, Forge, stable-diffusion.cpp and sdnet, in all their versions."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from sdnet.foreign import sd_cpp
from sdnet.foreign.fields import HARMLESS, READ, UNLESS_OFF, Rule, Translation, described, unless
from sdnet.pictures.metadata import Parameters
from sdnet.sampling import SamplingError, find_sampler
from sdnet.text import dialects
from sdnet.values import shown

# These are written just as they are read, wherever they differ from sdnet's default.
PLAIN_SETTINGS = {
    "Prompt syntax": "prompt-syntax",
    "Emphasis": "emphasis",
    "Pad conds": "pad-prompts",
    "Sampler RNG": "sampler-rng",
    "ENSD": "eta-noise-seed-delta",
    "Custom Sigmas": "sigmas",
    "Discard penultimate sigma": "discard-penultimate-sigma",
    "SGM noise multiplier": "sgm-noise-multiplier",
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
    *("Postprocess upscaler", "Postprocess upscale by", "TI hashes", "TI", "Used embeddings"),
)
_HARMLESS = (
    *("Model hash", "VAE hash", "Lora hashes", "Hashes", "Init image hash", "Hypernet hash", "User", "Created Date"),
    *("Batch size", "Batch pos", "Original Size", "Civitai metadata", "Cache FP16 weight for LoRA"),
    # A cell of a plot also states its own values.
    *(f"{axis} {part}" for axis in "XYZ" for part in ("Type", "Values")),
    *(f"Fixed {axis} Values" for axis in "XYZ"),
    # For models that are given their guidance as an input, of which sdnet has none.
    *("Guidance", "Distilled CFG Scale", "Hires Distilled CFG Scale"),
    # These only adjust something that is named if it is on.
    *("Hypernet strength", "Hypernetwork strength", "Refiner switch at", "Refiner switch by sampling steps"),
    *("Hires refiner", "NGMS all steps", "Sigma tmin", "Sigma tmax", "Skip layers", "Skip layer start"),
    *("Skip layer end",),
)
# Any other key is named, unless its value says that it is off.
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


def translate(parameters: Parameters, flags: Collection[str] = ()) -> Translation:
    """`flags` are those that the user gives beside it."""
    settings, found = parameters.settings, Translation()
    found.given |= {"prompt": parameters.prompt, "negative-prompt": parameters.negative_prompt}
    found.modules += [value for key, value in settings.items() if _MODULE.fullmatch(key)]
    found.take(SETTINGS, {key: value for key, value in settings.items() if value != "" and not _MODULE.fullmatch(key)})
    found.unfollowed += map(shown, parameters.unread)
    given, version = found.given, settings.get("Version", "")
    given.setdefault("scheduler", "automatic")
    given["rng"] = settings.get("RNG", "GPU")  # A1111 leaves its default unsaid
    for flag in ("rng", "sampler-rng"):
        if flag in given:
            given[flag] = _source(given[flag], found)
    given["clip-skip"] = settings.get("Clip skip")
    given["eta"] = settings.get("Eta DDIM" if "DDIM" in settings.get("Sampler", "") else "Eta", settings.get("Eta"))
    if given["eta"] == "inf":  # stable-diffusion.cpp's word for the sampler's own
        given["eta"] = None
    if "Size" in settings:
        given["width"], given["height"] = _size(settings["Size"], 1 if version == "sdnet" else 8)
    if settings.get("VAE Decoder", "Full") != "Full" and "taesd" not in flags:
        found.unfollowed.append("its TAESD (give it as --taesd)")
    named = ", ".join(settings.get(key, "") for key in ("TI hashes", "Used embeddings"))
    found.embeddings += re.findall(r"(?:^|, )([^,:\[]{1,200}?)(?:: [0-9a-f]{8,}| \[\w{4}\])", named)
    found.embeddings += filter(None, settings.get("TI", "").split(", "))

    if settings.keys() & {"Hires upscale", "Hires resize", "First pass size"}:
        _hires(settings, found)
    elif "Denoising strength" in settings:
        _img2img(settings, found, flags)
    if "Postprocess upscaler" in settings:
        given["upscale-model"] = settings["Postprocess upscaler"]
        given["upscale-scale"] = settings.get("Postprocess upscale by")

    if version == "sdnet":
        _as_sdnet(settings, found)
    elif version.startswith("stable-diffusion.cpp") or "SDCPP" in settings:
        sd_cpp.amend(settings, found, flags)
    else:
        _as_a1111(settings, found, version)
    return found


def _source(name: str, found: Translation) -> str:
    if name.lower() not in ("cpu", "gpu", "nv", "cuda"):
        found.unfollowed.append(described("its source of noise", name))
    return "cpu" if name.lower() == "cpu" else "cuda"


def _size(text: str, multiple: int) -> list[int | str]:
    """A1111 records what was asked for, and draws whole cells. What is no number is left for `Options` to refuse."""
    sides = text.partition("x")[::2]
    return [int(side) // multiple * multiple if re.fullmatch("[0-9]{1,9}", side) else side for side in sides]


def _hires(settings: Mapping[str, str], found: Translation) -> None:
    given = found.given
    given |= {flag: settings[key] for key, flag in HIRES_SETTINGS.items() if not _is_same(settings.get(key, ""))}
    scale, upscaler = settings.get("Hires upscale"), settings.get("Hires upscaler", "Latent")
    if "Hires scale" in settings:  # stable-diffusion.cpp's, whose "Hires upscale" is the upscaler
        scale, upscaler = settings["Hires scale"], scale or upscaler
    given["hires-width"], given["hires-height"] = _size(settings.get("Hires resize", "0x0"), 8)
    if "First pass size" in settings and all(isinstance(given.get(side), int) for side in ("width", "height")):
        # Until 2023, the size was the finished picture's, and 0x0 chose a first pass of about 512x512.
        final = given["hires-width"], given["hires-height"] = given["width"], given["height"]
        shrink, first = 512 / math.sqrt(max(math.prod(final), 1)), _size(settings["First pass size"], 8)
        given["width"], given["height"] = first if all(first) else (math.ceil(n * shrink / 64) * 64 for n in final)
    given |= {"hires": True, "hires-scale": scale, "hires-upscaler": "Lanczos" if upscaler == "None" else upscaler}
    given["hires-denoising-strength"] = settings.get("Denoising strength")


def _is_same(value: str) -> bool:
    return not value or value.startswith("Use same ")


def _img2img(settings: Mapping[str, str], found: Translation, flags: Collection[str]) -> None:
    given = found.given
    given |= {"strength": settings["Denoising strength"], "mask-blur": settings.get("Mask blur")}
    if "init-img" not in flags and not UNLESS_OFF.covers(given["strength"]):  # the API records 0 for txt2img
        found.unfollowed.append("its starting picture (give it as --init-img)")
    if "mask" in flags:
        given["mask-fill"] = _FILLS.get(settings.get("Masked content", ""))
        if settings.get("Inpaint area") == "Only masked":
            padding = settings.get("Masked area padding", settings.get("Only masked padding"))
            given |= {"only-masked": True, "only-masked-padding": padding}
    elif settings.keys() & {"Mask blur", "Masked content", "Inpaint area"}:
        found.unfollowed.append("its mask (give it as --mask)")
    if settings.keys() & {"Redraw tiles", "SD upscale overlap", "SD upscale upscaler"} and "tiled" not in flags:
        found.unfollowed.append("its tiles (give --tiled)")


def _as_sdnet(settings: Mapping[str, str], found: Translation) -> None:
    given = found.given
    if dialects.meant_otherwise_at_first(given["prompt"], given["negative-prompt"]):
        given.setdefault("prompt-syntax", dialects.FIRST_RELEASE)
    with suppress(SamplingError):
        sampler = find_sampler(settings.get("Sampler", ""))[0]
        if "SDE noise" not in settings and sampler.plain is not sampler:
            given["sampling-method"] = sampler.plain.name


def _as_a1111(settings: Mapping[str, str], found: Translation, version: str) -> None:
    given = found.given
    given.setdefault("pad-prompts", False)
    if given["clip-skip"] == "1":  # its default, under which SD 2 and SDXL still take their own layer
        given["clip-skip"] = None
    found.as_a1111_samples(settings.get("Sampler", ""), given["scheduler"])
    release = tuple(map(int, match.groups())) if (match := re.match(r"v?(\d{1,3})\.(\d{1,3})", version)) else None
    if (release and release < (1, 6)) or "First pass size" in settings or "Old prompt editing timelines" in settings:
        given["prompt-syntax"] = dialects.OLD_A1111
    elif release and release < (1, 8):  # which brought comments
        given |= {flag: re.sub(r"(?<!\\)#", r"\\#", given[flag]) for flag in given if flag.endswith("prompt")}
    elif dialects.has_a1111_comment(*(given[flag] for flag in given if flag.endswith("prompt"))):
        given.setdefault("prompt-syntax", dialects.A1111)
