"""Reads the KL autoencoder that Stable Diffusion and FLUX share. FLUX.1's and FLUX.2's have more channels."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sdnet.families.binding import MAX_LEVELS, Binding, ModelPart, bind_network, numbers_after, rename
from sdnet.families.interface import AUTOENCODER, LatentSpace
from sdnet.files.errors import ModelError, damaged
from sdnet.files.tensors import Tensors, renamed
from sdnet.networks import Vae, VaeConfig, vae_decode, vae_encode
from sdnet.networks.layers import Weights, packed, unpacked
from sdnet.pictures.preview import Previewer
from sdnet.runs import Blueprint
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.weights import from_array

VAE_PREFIXES = ("first_stage_model.", "vae.")  # in a whole checkpoint
_VAE_ATTENTION = {
    **{"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"},
    **{"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"},  # diffusers before 0.17
}

FLUX1, FLUX2, QWEN, WAN = "FLUX.1's VAE", "FLUX.2's VAE", "Qwen-Image 2.1's VAE", "Wan 2.1's VAE"
SD3_SCALE = 1.5305  # its VAE has the shapes of FLUX.1's


def vae_tensors(tensors: Tensors) -> Tensors:
    """Rename the tensors of the original latent diffusion code (LDM) and of Black Forest Labs as diffusers does."""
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


def vae_config(part: ModelPart, latent_scale: float, like: ModelPart) -> VaeConfig:
    """`like` is the model's own VAE. A VAE with the same widths is assumed to have the same norm groups."""
    if part.settings.get("latents_mean") is not None:
        raise part.unsupported("Playground v2.5")
    levels = range(max(1, part.count("decoder.up_blocks.", MAX_LEVELS)))
    widths = tuple(part.dim(f"decoder.up_blocks.{index}.resnets.0.conv1.weight") for index in reversed(levels))
    encoding = (f"encoder.down_blocks.{index}.resnets.0.conv1.weight" for index in levels)
    encoder_widths = tuple(part.dim(name) for name in encoding if name in part)
    alike = like.settings.get("block_out_channels") == list(widths)
    groups = like.int_setting("norm_num_groups", 32) if alike else math.gcd(32, *widths)
    return VaeConfig(
        widths=widths,
        blocks=part.count("decoder.up_blocks.0.resnets.", MAX_LEVELS) - 1,
        latent_channels=part.dim("decoder.conv_in.weight", 1),
        latent_scale=latent_scale,
        groups=part.int_setting("norm_num_groups", groups),
        attention=any(name.startswith("decoder.mid_block.attentions.") for name in part.tensors),
        quant_convs="post_quant_conv.weight" in part or "quant_conv.weight" in part,
        encoder_widths=encoder_widths if len(encoder_widths) == len(widths) and encoder_widths != widths else (),
    )


class Autoencoder(NamedTuple):
    """A transformer's VAE whose configuration has been read, and whose weights are not hashed yet."""

    channels: int
    build: Callable[[Weights], object]  # it builds graphs that read every weight
    space: Callable[[Weights], LatentSpace]


class LatentStatistics(NamedTuple):
    """The mean and deviation of each channel of a VAE's latents. The denoiser takes them normalised."""

    means: Sequence[float]
    deviations: Sequence[float]

    def normalised(self, x: Value) -> Value:
        return _affine(x, np.reciprocal(self.deviations), -np.divide(self.means, self.deviations))

    def restored(self, x: Value) -> Value:
        return _affine(x, np.array(self.deviations), np.array(self.means))


def _affine(x: Value, factors: np.ndarray, offsets: np.ndarray) -> Value:
    return x.builder.linear(x, from_array(np.diag(factors)), from_array(offsets))


def vae_name(part: ModelPart) -> str:
    """Return what messages call the VAE that a file holds."""
    if any(name.endswith(".gamma") for name in part.tensors):
        has_frames = any(len(tensor.shape) == 5 and tensor.shape[2] > 1 for tensor in part.tensors.values())
        if not has_frames:
            return QWEN
        if not any(".time_conv." in name for name in part.tensors):
            return "a video VAE"
        has_levels = any(re.search(r"upsamples\.[0-9]+\.upsamples\.|\.upsampler\.", name) for name in part.tensors)
        return "Wan 2.2's VAE" if has_levels else WAN
    if "bn.running_mean" in part:
        return FLUX2
    if part.dim("decoder.conv_in.weight", 1) == 4 and "post_quant_conv.weight" in part:
        return "Stable Diffusion's VAE"
    return FLUX1


def bind_autoencoder(part: ModelPart, autoencoder: Autoencoder) -> Binding:
    optional = () if "encoder.conv_in.weight" in part else ("encoder.", "quant_conv.")  # some only decode
    return bind_network(part, autoencoder.build, lambda name: name.startswith("bn.") or ".time_conv." in name, optional)


def read_flux1(part: ModelPart) -> tuple[ModelPart, Autoencoder]:
    if part.settings.get("scaling_factor") == SD3_SCALE:
        raise ModelError(
            f"{part.shown} is SD3's by its scaling_factor, and would give wrong colours", remedy=f"use {FLUX1}"
        )
    part = replace(part, tensors=vae_tensors(part.tensors))
    config = vae_config(part, part.float_setting("scaling_factor", 0.3611, below=100), part)
    return part, flux_autoencoder(replace(config, latent_shift=part.float_setting("shift_factor", 0.1159)), None)


def read_flux2(part: ModelPart) -> tuple[ModelPart, Autoencoder]:
    part = replace(part, tensors=vae_tensors(part.tensors))
    config = vae_config(part, 1.0, part)
    if any(part.dim(f"bn.running_{name}") != 4 * config.latent_channels for name in ("mean", "var")):
        raise damaged(part.tensors["bn.running_mean"].path, "its latent statistics do not suit its channels")
    means, variances = (part.tensors[f"bn.running_{name}"].floats().reshape(-1) for name in ("mean", "var"))
    deviations = np.sqrt(variances + part.float_setting("batch_norm_eps", 1e-4))
    return part, flux_autoencoder(config, LatentStatistics(tuple(means.tolist()), tuple(deviations.tolist())))


def flux_autoencoder(config: VaeConfig, statistics: LatentStatistics | None) -> Autoencoder:
    """Return FLUX.1's VAE or, with `statistics`, FLUX.2's, whose latent is packed in squares of 2 x 2."""
    packing = 2 if statistics else 1
    channels = config.latent_channels * packing**2

    def space(weights: Weights) -> LatentSpace:
        arguments = Vae(config, weights), statistics
        encoder = Blueprint(_encoder_graph, arguments) if "encoder.conv_in.weight" in weights else None
        decoder = Blueprint(_decoder_graph, arguments)
        return LatentSpace(channels, config.downscale * packing, decoder, encoder, Previewer(channels), packing)

    def build(weights: Weights) -> object:
        return [graph(Vae(config, weights), statistics, 1, 1) for graph in (_encoder_graph, _decoder_graph)]

    return Autoencoder(channels, build, space)


def _encoder_graph(net: Vae, statistics: LatentStatistics | None, rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    side = net.config.downscale * (2 if statistics else 1)
    y = vae_encode(b, net, b.input("x", (1, rows * side, columns * side, 3)))
    return b.finish(y=statistics.normalised(packed(y, by_channel=True)) if statistics else y)


def _decoder_graph(net: Vae, statistics: LatentStatistics | None, rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    x = b.input("x", (1, rows, columns, net.config.latent_channels * (4 if statistics else 1)))
    return b.finish(y=vae_decode(b, net, unpacked(statistics.restored(x), by_channel=True) if statistics else x))


def published_flux2() -> Autoencoder:
    config = VaeConfig(latent_channels=32, latent_scale=1.0)
    return flux_autoencoder(config, LatentStatistics((0.0,) * 128, (1.0,) * 128))
