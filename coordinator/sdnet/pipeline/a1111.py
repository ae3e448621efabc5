"""Between options and the "parameters" text that A1111 and stable-diffusion.cpp put in their pictures."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.options import UPSCALERS, Options
from sdnet.pictures.metadata import MAX_PARAMETERS, Parameters, read_metadata
from sdnet.pipeline.enlargement import Enlargement, find_upscaler
from sdnet.pipeline.prepare import Prepared
from sdnet.text import wildcards

log = logging.getLogger(__name__)

_OPTIONS = {
    "Steps": "steps",
    "Sampler": "sampling-method",
    "Schedule type": "scheduler",
    "CFG scale": "cfg-scale",
    "Seed": "seed",
    "Clip skip": "clip-skip",
    "Eta": "eta",
    "Flow shift": "flow-shift",
    "Eta DDIM": "eta",
    "Variation seed": "subseed",
    "Variation seed strength": "subseed-strength",
}
# The starts of settings that change the picture, and that sdnet cannot follow or has no picture for.
_LOST = (
    *("ENSD", "Seed resize", "Face restoration", "Refiner", "ADetailer", "ControlNet", "Tiling"),
    *("Token merging", "NGMS", "Hires checkpoint", "Hires sampler", "Hires prompt", "Hires negative", "Hypernet"),
    *("IP-Adapter",),
)


def parameters(prepared: Prepared, seed: int, subseed: int = 0) -> Parameters:
    options, recipe = prepared.options, prepared.recipe
    settings: dict[str, Any] = {
        "Steps": recipe.steps,
        "Sampler": recipe.sampler.label,
        "Schedule type": recipe.schedule.label,
        "CFG scale": recipe.cfg_scale,
        "Seed": seed,
        "Size": f"{options.width}x{options.height}",
        "Model": prepared.model.label,
        "VAE": options.vae and Path(options.vae).name,
        "VAE Decoder": options.taesd and "TAESD",
        "Denoising strength": options.strength,
        "Clip skip": options.clip_skip,
        "RNG": "CPU" if options.rng == "cpu" else "NV",
        "Eta": options.eta,
        "Flow shift": options.flow_shift,
        "Mask blur": options.mask_blur if options.mask is not None else None,
    }
    if options.subseed_strength:
        settings |= {"Variation seed": subseed, "Variation seed strength": options.subseed_strength}
    if options.only_masked:
        settings |= {"Inpaint area": "Only masked", "Masked area padding": options.only_masked_padding}
    if options.ip_adapter:
        settings["IP-Adapter"] = f"Model: {Path(options.ip_adapter).stem}, Weight: {options.ip_adapter_strength:g}"
    if (tiles := prepared.inputs.tiles) and prepared.between:
        settings |= {"Redraw tiles": "{}x{}".format(*tiles.tile), "SD upscale upscaler": prepared.between.label}
    if options.hires:
        settings["Denoising strength"] = options.hires_denoising_strength
        if options.hires_width or options.hires_height:
            settings["Hires resize"] = "{}x{}".format(*prepared.inputs.sizes[-1])
        else:
            settings["Hires upscale"] = options.hires_scale
        upscaler = prepared.between.label if prepared.between else options.hires_upscaler
        settings |= {"Hires steps": options.hires_steps, "Hires upscaler": upscaler}
    for index, unit in enumerate(options.controls):
        settings[f"ControlNet {index}"] = (
            f"Module: {'canny' if unit.canny else 'none'}, Model: {Path(unit.model).stem}, "
            f"Weight: {unit.strength:g}, Guidance Start: {unit.start:g}, Guidance End: {unit.end:g}"
        )
    tags = "".join(f" <lora:{Path(lora.path).stem}:{lora.weight:g}>" for lora in options.lora)
    settings |= (_postprocessing(prepared.after) if prepared.after else {}) | {"Version": "sdnet"}
    return Parameters(wildcards.literal(options.prompt) + tags, wildcards.literal(options.negative_prompt), settings)


def _postprocessing(how: Enlargement) -> dict[str, Any]:
    return {"Postprocess upscale by": round(how.size[0] / how.source[0], 3), "Postprocess upscaler": how.label}


def upscaled(options: Options, how: Enlargement) -> Parameters:
    """An enlarged picture still says how it was drawn."""
    assert options.init_img is not None
    own = Parameters.parse((read_metadata(options.init_img).parameters or "")[:MAX_PARAMETERS])
    return replace(
        own, settings={**own.settings, **_postprocessing(how), "Version": own.settings.get("Version", "sdnet")}
    )


def given_by(parameters: Parameters, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Options by flag. The model and the VAE are bare names, for the caller to find."""
    settings = parameters.settings
    given: dict[str, Any] = {"prompt": parameters.prompt, "negative-prompt": parameters.negative_prompt}
    given["scheduler"] = "automatic"
    given |= {flag: settings[key] for key, flag in _OPTIONS.items() if key in settings}
    given |= {flag: settings[key] for key, flag in (("Model", "model"), ("VAE", "vae")) if settings.get(key)}
    given["rng"] = "cpu" if settings.get("RNG", "").lower() == "cpu" else "cuda"  # A1111 leaves its default unsaid
    if "Size" in settings:
        given["width"], _, given["height"] = settings["Size"].partition("x")

    lost = [key for key in settings if key.startswith(_LOST)]
    strength = settings.get("Denoising strength")
    if "Hires upscale" in settings or "Hires resize" in settings:
        width, _, height = settings.get("Hires resize", "0x0").partition("x")
        upscaler = settings.get("Hires upscaler", "Latent")
        if found := _upscaler_here(upscaler, changes):
            upscaler = found
        else:
            lost += [f"the upscaler {upscaler[:40]}"] * ("hires-upscaler" not in changes)
            upscaler = "Latent" if upscaler.startswith("Latent") else "Lanczos"
        given |= {
            "hires": True,
            "hires-scale": settings.get("Hires upscale"),
            "hires-steps": settings.get("Hires steps"),
        }
        given |= {"hires-width": width, "hires-height": height, "hires-upscaler": upscaler}
        given["hires-denoising-strength"] = strength
    elif strength is not None:
        given |= {"strength": strength, "mask-blur": settings.get("Mask blur")}
        if "init-img" not in changes:
            lost.append("its starting picture (give it as --init-img)")
        if settings.get("Inpaint area") == "Only masked" and "mask" in changes:
            given |= {"only-masked": True, "only-masked-padding": settings.get("Masked area padding")}
        if "Redraw tiles" in settings or "SD upscale overlap" in settings:
            lost += ["its tiles (give --tiled)"] * ("tiled" not in changes)
    if (upscaler := settings.get("Postprocess upscaler")) and "upscale-model" not in changes:
        if found := _upscaler_here(upscaler, changes):
            given |= {"upscale-model": found, "upscale-scale": settings.get("Postprocess upscale by")}
        else:
            lost.append(f"the upscaler {upscaler[:40]}")
    if lost:
        log.warning("the picture will differ, since it is drawn without %s", ", ".join(lost[:8]))
    return given


def _upscaler_here(name: str, changes: Mapping[str, Any]) -> str | None:
    """A picture from elsewhere may name a file in --upscalers-dir, and no other."""
    found = os.fspath(find_upscaler(Path(name).name, changes.get("upscalers-dir")))
    return found if found in UPSCALERS or found != Path(name).name else None
