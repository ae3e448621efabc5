"""VAEs and TAESDs: a model's own, and those given beside it."""

from __future__ import annotations

import logging
import re

from sdnet.families.binding import Part, weigh
from sdnet.families.kinds import Kind, expect, kind_of
from sdnet.families.sd import configs, names
from sdnet.families.sd.layout import bind_config
from sdnet.families.sd.trials import latents_of
from sdnet.families.sd.versions import LATENT_SCALES, Version
from sdnet.families.vae import VAE_PREFIXES, vae_config, vae_tensors
from sdnet.files.errors import ModelError
from sdnet.files.sources import Name, Source, open_part, other_taesd_half
from sdnet.files.tensors import Tensors, under
from sdnet.networks import Taesd, TaesdConfig, Vae

log = logging.getLogger(__name__)

_SHARED = f"{Version.SD1} and {Version.SD2}"  # they have the same latents
_PUBLISHED_NAMES = (
    (re.compile(r"sd[-_. ]?xl|xl[-_. ]?vae|vae[-_. ]?xl"), str(Version.SDXL)),
    (re.compile(r"ft[-_](mse|ema)|kl[-_]f8|taesd_(en|de)coder|/taesd$"), _SHARED),
)


def autoencoder_part(shown: str, tensors: Tensors, settings: dict[str, object]) -> tuple[Kind, Part]:
    if kind_of(tensors) is Kind.TAESD:
        return Kind.TAESD, Part(f"the TAESD of {shown}", names.taesd_tensors(tensors), settings)
    return Kind.VAE, Part(f"the VAE of {shown}", vae_tensors(tensors), settings)


def open_autoencoder(name: Name, asked: Kind, label: str, version: Version, own: Part) -> dict[Kind, Part]:
    """Either kind is taken under either flag. A whole checkpoint lends its VAE.

    One that a trial shows to be of another family gives way to the model's `own` VAE, and the result is then empty.
    """
    source = open_part(name, asked.removeprefix("a "), "vae")
    tensors = next(filter(None, (under(source.file.tensors, prefix) for prefix in VAE_PREFIXES)), source.file.tensors)
    lender = tensors is not source.file.tensors and kind_of(source.file.tensors) is Kind.MODEL
    if not lender:
        expect(source.shown, source.file, asked, Kind.VAE, Kind.TAESD)
    kind, part = autoencoder_part(source.shown, tensors, source.settings)
    if kind is Kind.TAESD and (other := other_taesd_half(source)):
        part = Part(part.shown, names.taesd_tensors(other.file.tensors) | part.tensors)

    tried = _tried_version(kind, part, own)
    if tried:
        made_for, evidence = tried, ", by a trial run"
    else:
        made_for, evidence = _lender_version(source) if lender else _stated_version(source, part)
    if not made_for or version in made_for:
        return {kind: part}
    problem = f"{source.shown} is {kind} for {made_for}{evidence}, but {label} is {version}"
    if not (tried and own.tensors):
        raise ModelError(f"{problem}; use one for {version}")
    log.warning("%s; it would give wrong colours, so the model's own VAE is used", problem)
    return {}


def _tried_version(kind: Kind, part: Part, own: Part) -> str:
    """Empty if the trial is not sure, or cannot run."""
    try:
        config = configs.taesd_config(part) if kind is Kind.TAESD else vae_config(part, LATENT_SCALES[Version.SD1], own)
        binding = bind_config(part, config)
    except ModelError:  # loading says what is wrong with it
        return ""
    if config.latent_channels != 4 or (isinstance(config, TaesdConfig) and not config.decoder_blocks):
        return ""
    [weights] = weigh([binding])
    found = latents_of(Taesd(config, weights) if isinstance(config, TaesdConfig) else Vae(config, weights))
    return {Version.SD1: _SHARED, None: ""}.get(found, str(found))


def _lender_version(source: Source) -> tuple[str, str]:
    return str(Version.SDXL) if any(".label_emb." in name for name in source.file.tensors) else _SHARED, ""


def _stated_version(source: Source, part: Part) -> tuple[str, str]:
    """The autoencoders of SD 1.x and SDXL have the same shapes, so this goes by what is said about one."""
    first = part.tensors.get("decoder.conv_in.weight") or part.tensors.get("decoder.layers.0.weight")
    if first is not None and first.shape[1:2] in ((16,), (32,), (64,)):
        return {16: "SD3, FLUX.1 or Z-Image", 32: "FLUX.2", 64: "Qwen-Image"}[first.shape[1]], ""
    scale = source.settings.get("scaling_factor")
    if scale in LATENT_SCALES.values():
        return str(Version.SDXL) if scale == LATENT_SCALES[Version.SDXL] else _SHARED, ", by its scaling_factor"
    architecture = source.file.metadata.get("modelspec.architecture", "")
    if architecture.startswith(("stable-diffusion-xl", "stable-diffusion-v1", "stable-diffusion-v2")):
        return str(Version.SDXL) if "-xl" in architecture else _SHARED, ", by its metadata"
    for pattern, made_for in _PUBLISHED_NAMES:
        if pattern.search(source.label.lower()):
            return made_for, ", by its name"
    return "", ""
