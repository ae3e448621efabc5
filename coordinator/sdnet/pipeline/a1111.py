"""Between options and the "parameters" text that A1111 and stable-diffusion.cpp put in their pictures."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from sdnet.options import UPSCALERS
from sdnet.pictures import Parameters
from sdnet.pipeline.prepare import Prepared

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
}
# The starts of settings that change the picture, and that sdnet cannot follow or has no picture for.
_LOST = (
    *("ENSD", "Variation seed", "Seed resize", "Face restoration", "Refiner", "ADetailer", "ControlNet", "Tiling"),
    *("Token merging", "NGMS", "Hires checkpoint", "Hires sampler", "Hires prompt", "Hires negative", "Hypernet"),
)


def parameters(prepared: Prepared, seed: int) -> Parameters:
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
    if options.hires:
        settings["Denoising strength"] = options.hires_denoising_strength
        if options.hires_width or options.hires_height:
            settings["Hires resize"] = "{}x{}".format(*prepared.passes[-1].size)
        else:
            settings["Hires upscale"] = options.hires_scale
        settings |= {"Hires steps": options.hires_steps, "Hires upscaler": options.hires_upscaler}
    for index, unit in enumerate(options.controls):
        settings[f"ControlNet {index}"] = (
            f"Module: {'canny' if unit.canny else 'none'}, Model: {Path(unit.model).stem}, "
            f"Weight: {unit.strength:g}, Guidance Start: {unit.start:g}, Guidance End: {unit.end:g}"
        )
    tags = "".join(f" <lora:{Path(lora.path).stem}:{lora.weight:g}>" for lora in options.lora)
    return Parameters(options.prompt + tags, options.negative_prompt, settings | {"Version": "sdnet"})


def given_by(parameters: Parameters, has_init_image: bool) -> dict[str, Any]:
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
        if upscaler not in UPSCALERS:
            lost.append(f"the upscaler {upscaler[:40]}")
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
        if not has_init_image:
            lost.append("its starting picture (give it as --init-img)")
    if lost:
        log.warning("the picture will differ, since it is drawn without %s", ", ".join(lost[:8]))
    return given
