"""What stable-diffusion.cpp's pictures mean by A1111's words, and the JSON that its newer versions add to them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from sdnet.foreign.fields import HARMLESS, READ, UNLESS_OFF, Rule, Translation, unless
from sdnet.sampling import SamplingError, find_sampler
from sdnet.text import dialects

_REPEATED = (  # in the text, from which they are read
    *("seed", "width", "height", "prompt", "rng", "sampler_rng", "clip_skip", "loras", "adetailer", "hires"),
    *(f"sampling.{key}" for key in ("steps", "eta", "method", "scheduler", "extra_sample_args")),
    *(f"sampling.guidance.{key}" for key in ("txt_cfg", "distilled_guidance", "slg")),
    *(f"models.{key}" for key in ("model", "diffusion_model", "uncond_diffusion_model", "vae")),
    *(f"models.{key}" for key in ("clip_l", "clip_g", "t5xxl", "llm", "llm_vision")),
)
_OF_WHAT_IS_NAMED = ("control_strength", "ip_adapter_strength", "auto_resize_ref_image", "increase_ref_index")
FIELDS: dict[str, Rule] = {
    "sampling.flow_shift": "flow-shift",
    "sampling.custom_sigmas": "sigmas",
    "models.taesd": "taesd",
    "strength": READ,
    "sampling.guidance.img_cfg": READ,
    "vae_tiling": READ,
    "mode": unless("img_gen"),
    **dict.fromkeys((*_REPEATED, *_OF_WHAT_IS_NAMED, "schema", "generator"), HARMLESS),
}
_GROUPS = ("sampling", "sampling.guidance", "models")
_OWN_SCHEDULES = {"lcm": "lcm", "tcd": "lcm", "ddim_trailing": "simple"}


def _flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if prefix + key in _GROUPS and isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def amend(settings: Mapping[str, str], found: Translation, flags: Collection[str]) -> None:
    given = found.given
    given |= {"prompt-syntax": dialects.SD_CPP, "pad-prompts": False}
    if given.get("sampling-method", "NONE").startswith("NONE"):  # its default for the model
        given["sampling-method"] = "euler" if "diffusion-model" in given else "euler_a"
    with suppress(SamplingError):
        sampler, schedule = find_sampler(given["sampling-method"])
        if not schedule and "diffusion-model" not in given:
            given["scheduler"] = _OWN_SCHEDULES.get(sampler.name, "discrete")
        # Older versions wrote their default of 0 for every sampler, and only DDIM and TCD read it.
        if given["eta"] is None or (sampler.eta == 1 and UNLESS_OFF.covers(given["eta"])):
            given["eta"] = 0 if sampler.name == "tcd" else None
        if sampler.brownian:
            found.unfollowed.append("stable-diffusion.cpp's own Brownian tree")

    try:
        fields = dict(_flat(json.loads(settings.get("SDCPP", "{}"))))
    except (ValueError, RecursionError, AttributeError):
        found.unfollowed.append("what its damaged SDCPP record holds")
        return
    found.take(FIELDS, fields)
    if "init-img" in flags and "strength" in fields:  # it is recorded whether or not there was a picture
        given["strength"] = fields["strength"]
    if fields.get("sampling.guidance.img_cfg") not in (None, 1, fields.get("sampling.guidance.txt_cfg")):
        found.unfollowed.append("its --img-cfg-scale")
    if isinstance(tiling := fields.get("vae_tiling"), dict):
        given["vae-tiling"] = bool(tiling.get("enabled"))
