"""FLUX.2 klein, 4B and 9B, distilled, base and KV."""

from __future__ import annotations

from typing import ClassVar

from sdnet.families.binding import Part
from sdnet.families.dit.autoencoders import FLUX2, Autoencoder, published_flux2, read_flux2
from sdnet.families.dit.family import DitFamily, Needs, rotary_axes
from sdnet.families.dit.model import Dit
from sdnet.families.flux2.model import KleinModel
from sdnet.families.flux2.network import KleinConfig, klein_graph

NAME = "FLUX.2 klein"


class Klein(DitFamily):
    names, signs = (NAME,), ("double_stream_modulation_img.",)
    model, pipeline, vae = KleinModel, "Flux2Klein", FLUX2
    published: ClassVar = {"klein": KleinConfig(), "klein-9b": KleinConfig(4096, 12288, 8, 24, 12288)}

    def read_denoiser(self, part: Part) -> Needs:
        if any(name.startswith(("guidance_in.", "time_guidance_embed.guidance")) for name in part.tensors):
            raise part.lacked("FLUX.2 dev")
        head = part.side("single_blocks.0.q_norm.weight")
        config = KleinConfig(
            width=part.side("img_in.weight"),
            hidden=part.side("single_blocks.0.gate.weight"),
            double_blocks=part.count("double_blocks."),
            single_blocks=part.count("single_blocks."),
            text_width=part.side("txt_in.weight", 1),
            channels=part.side("img_in.weight", 1),
            axes=rotary_axes(part, "axes_dims_rope", head, (1, 1, 1, 1)),
            base=part.fraction("rope_theta", KleinConfig.base, below=1e12),
        )
        size = {3072: " 4B", 4096: " 9B"}.get(config.width, "")
        return Needs(NAME + size, config, config.text_width, config.channels)

    def build(self, net: Dit[KleinConfig]) -> object:
        return klein_graph(net, 1, 1, 1, 1, 0)

    def read_autoencoder(self, part: Part) -> tuple[Part, Autoencoder]:
        return read_flux2(part)

    def published_autoencoder(self) -> Autoencoder:
        return published_flux2()


FAMILY = Klein()
