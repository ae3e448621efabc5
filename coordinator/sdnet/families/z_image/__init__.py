"""Z-Image, Turbo and base."""

from __future__ import annotations

from typing import ClassVar

from sdnet.families.binding import Part
from sdnet.families.dit.autoencoders import FLUX1, Autoencoder, flux_autoencoder, read_flux1
from sdnet.families.dit.family import DitFamily, Needs, rotary_axes
from sdnet.families.dit.model import Dit
from sdnet.families.z_image.model import ZImageModel
from sdnet.families.z_image.network import ZImageConfig, z_image_graph
from sdnet.networks import VaeConfig

NAME = "Z-Image"


class ZImage(DitFamily):
    names, signs = (NAME,), ("cap_pad_token",)
    model, pipeline, vae, needless = ZImageModel, "ZImage", FLUX1, ("norm_final.",)
    published: ClassVar = {"z-image": ZImageConfig()}

    def read_denoiser(self, part: Part) -> Needs:
        if "siglip_pad_token" in part:
            raise part.lacked("Z-Image Omni")
        config = ZImageConfig(
            width=part.side("x_embedder.weight"),
            hidden=part.side("layers.0.gate.weight"),
            blocks=part.count("layers."),
            refiners=part.count("noise_refiner."),
            text_width=part.side("cap_embedder.1.weight", 1),
            channels=part.side("x_embedder.weight", 1) // 4,
            time_widths=(part.side("t_embedder.mlp.0.weight"), part.side("t_embedder.mlp.2.weight")),
            axes=rotary_axes(part, "axes_dims", part.side("layers.0.q_norm.weight"), (2, 3, 3)),
            base=part.fraction("rope_theta", ZImageConfig.base, below=1e12),
        )
        return Needs(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[ZImageConfig]) -> object:
        return z_image_graph(net, 2, 2, 1, 1, False)

    def read_autoencoder(self, part: Part) -> tuple[Part, Autoencoder]:
        return read_flux1(part)

    def published_autoencoder(self) -> Autoencoder:
        return flux_autoencoder(VaeConfig(latent_channels=16, quant_convs=False), None)


FAMILY = ZImage()
