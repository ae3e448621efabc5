"""Reads the KL autoencoder that Stable Diffusion and FLUX share: its tensors' names and its configuration."""

from __future__ import annotations

import math

from sdnet.families.binding import MAX_LEVELS, Part, numbers_after, rename
from sdnet.files.tensors import Tensors, renamed
from sdnet.networks import VaeConfig

VAE_PREFIXES = ("first_stage_model.", "vae.")  # in a whole checkpoint
_VAE_ATTENTION = {
    **{"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"},
    **{"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"},  # diffusers before 0.17
}


def vae_tensors(tensors: Tensors) -> Tensors:
    """From the names of the original latent diffusion code (LDM) and of Black Forest Labs, to diffusers'."""
    prefixes = {"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}
    for half in ("encoder", "decoder"):
        prefixes[f"{half}.norm_out"] = f"{half}.conv_norm_out"
        for position in range(2):
            prefixes[f"{half}.mid.block_{position + 1}"] = f"{half}.mid_block.resnets.{position}"
        attention = f"{half}.mid_block.attentions.0"
        for theirs, ours in _VAE_ATTENTION.items():
            prefixes[f"{half}.mid.attn_1.{theirs}"] = prefixes[f"{attention}.{theirs}"] = f"{attention}.{ours}"
        prefixes[f"{half}.mid.attn_1"] = attention
    for half, way in (("encoder", "down"), ("decoder", "up")):
        levels = numbers_after(tensors, f"{half}.{way}.")
        # LDM numbers the decoder's levels by resolution, not in the order they run.
        for index, number in enumerate(levels if way == "down" else reversed(levels)):
            prefixes[f"{half}.{way}.{number}.block"] = f"{half}.{way}_blocks.{index}.resnets"
            prefixes[f"{half}.{way}.{number}.{way}sample"] = f"{half}.{way}_blocks.{index}.{way}samplers.0"
    return renamed(tensors, lambda name: rename(name, prefixes).replace(".nin_shortcut.", ".conv_shortcut."))


def vae_config(part: Part, latent_scale: float, like: Part) -> VaeConfig:
    """`like` is the model's own VAE. One of the same shape is taken to have its groups too."""
    if part.settings.get("latents_mean") is not None:
        raise part.lacked("Playground v2.5")
    levels = range(max(1, part.count("decoder.up_blocks.", MAX_LEVELS)))
    widths = tuple(part.side(f"decoder.up_blocks.{index}.resnets.0.conv1.weight") for index in reversed(levels))
    encoding = (f"encoder.down_blocks.{index}.resnets.0.conv1.weight" for index in levels)
    encoder_widths = tuple(part.side(name) for name in encoding if name in part)
    alike = like.settings.get("block_out_channels") == list(widths)
    groups = like.whole("norm_num_groups", 32) if alike else math.gcd(32, *widths)
    return VaeConfig(
        widths=widths,
        blocks=part.count("decoder.up_blocks.0.resnets.", MAX_LEVELS) - 1,
        latent_channels=part.side("decoder.conv_in.weight", 1),
        latent_scale=latent_scale,
        groups=part.whole("norm_num_groups", groups),
        attention=any(name.startswith("decoder.mid_block.attentions.") for name in part.tensors),
        quant_convs="post_quant_conv.weight" in part or "quant_conv.weight" in part,
        encoder_widths=encoder_widths if len(encoder_widths) == len(widths) and encoder_widths != widths else (),
    )
