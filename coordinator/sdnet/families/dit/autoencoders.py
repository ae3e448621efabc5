"""The VAEs of FLUX.1 and FLUX.2, which are Stable Diffusion's network over more channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sdnet.families.binding import Binding, Part, bind_network
from sdnet.families.interface import AUTOENCODER, LatentSpace
from sdnet.families.vae import vae_config, vae_tensors
from sdnet.files.errors import ModelError, damaged
from sdnet.networks import Vae, VaeConfig, vae_decode, vae_encode
from sdnet.networks.arranging import packed, unpacked
from sdnet.networks.layers import Weights
from sdnet.pictures.preview import Previewer
from sdnet.runs import Blueprint
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.weights import from_array

FLUX1, FLUX2, QWEN = "FLUX.1's VAE", "FLUX.2's VAE", "Qwen-Image 2.1's VAE"
SD3_SCALE = 1.5305  # its VAE has the shapes of FLUX.1's


class Autoencoder(NamedTuple):
    """One that is checked, and not yet hashed."""

    channels: int
    build: Callable[[Weights], object]  # asks for all its weights
    space: Callable[[Weights], LatentSpace]


class Statistics(NamedTuple):
    """Of each channel of a VAE's latents. The denoiser takes them normalised."""

    means: Sequence[float]
    deviations: Sequence[float]

    def normalised(self, x: Value) -> Value:
        return _affine(x, np.reciprocal(self.deviations), -np.divide(self.means, self.deviations))

    def restored(self, x: Value) -> Value:
        return _affine(x, np.array(self.deviations), np.array(self.means))


def _affine(x: Value, factors: np.ndarray, offsets: np.ndarray) -> Value:
    return x.builder.linear(x, from_array(np.diag(factors)), from_array(offsets))


def vae_name(part: Part) -> str:
    """What to call the VAE that a file holds."""
    if any(name.endswith(".gamma") for name in part.tensors):
        return QWEN if not any(len(t.shape) == 5 and t.shape[2] > 1 for t in part.tensors.values()) else "a video VAE"
    if "bn.running_mean" in part:
        return FLUX2
    return (
        "Stable Diffusion's VAE"
        if part.side("decoder.conv_in.weight", 1) == 4 and "post_quant_conv.weight" in part
        else FLUX1
    )


def bind_autoencoder(part: Part, autoencoder: Autoencoder) -> Binding:
    optional = () if "encoder.conv_in.weight" in part else ("encoder.", "quant_conv.")  # some only decode
    return bind_network(part, autoencoder.build, lambda name: name.startswith("bn.") or ".time_conv." in name, optional)


def read_flux1(part: Part) -> tuple[Part, Autoencoder]:
    if part.settings.get("scaling_factor") == SD3_SCALE:
        raise ModelError(f"{part.shown} is SD3's by its scaling_factor, and would give wrong colours; use {FLUX1}")
    part = replace(part, tensors=vae_tensors(part.tensors))
    config = vae_config(part, part.fraction("scaling_factor", 0.3611, below=100), part)
    return part, flux_autoencoder(replace(config, latent_shift=part.fraction("shift_factor", 0.1159)), None)


def read_flux2(part: Part) -> tuple[Part, Autoencoder]:
    part = replace(part, tensors=vae_tensors(part.tensors))
    config = vae_config(part, 1.0, part)
    if any(part.side(f"bn.running_{name}") != 4 * config.latent_channels for name in ("mean", "var")):
        raise damaged(part.tensors["bn.running_mean"].path, "its latent statistics do not suit its channels")
    means, variances = (part.tensors[f"bn.running_{name}"].floats().reshape(-1) for name in ("mean", "var"))
    deviations = np.sqrt(variances + part.fraction("batch_norm_eps", 1e-4))
    return part, flux_autoencoder(config, Statistics(tuple(means.tolist()), tuple(deviations.tolist())))


def flux_autoencoder(config: VaeConfig, statistics: Statistics | None) -> Autoencoder:
    """With `statistics` it is FLUX.2's, whose latent is packed."""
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


def _encoder_graph(net: Vae, statistics: Statistics | None, rows: int, columns: int) -> Graph:
    b, side = Builder(AUTOENCODER), net.config.downscale * (2 if statistics else 1)
    y = vae_encode(b, net, b.input("x", (1, rows * side, columns * side, 3)))
    return b.finish(y=statistics.normalised(packed(y, by_channel=True)) if statistics else y)


def _decoder_graph(net: Vae, statistics: Statistics | None, rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    x = b.input("x", (1, rows, columns, net.config.latent_channels * (4 if statistics else 1)))
    return b.finish(y=vae_decode(b, net, unpacked(statistics.restored(x), by_channel=True) if statistics else x))


def published_flux2() -> Autoencoder:
    config = VaeConfig(latent_channels=32, latent_scale=1.0)
    return flux_autoencoder(config, Statistics((0.0,) * 128, (1.0,) * 128))
