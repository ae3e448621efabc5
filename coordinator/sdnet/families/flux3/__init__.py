"""FLUX 3 klein, distilled and base."""

from __future__ import annotations

from typing import ClassVar

from sdnet.families.binding import Part
from sdnet.families.dit.autoencoders import FLUX2, Autoencoder, published_flux2, read_flux2
from sdnet.families.dit.family import DitFamily, Needs, rotary_axes
from sdnet.families.dit.model import Dit
from sdnet.families.flux3.model import Flux3Model
from sdnet.families.flux3.network import Flux3Config, flux3_graph

NAME = "FLUX 3 klein"


class Flux3(DitFamily):
    names, signs = (NAME,), ("early_stream_modulations.",)
    model, pipeline, vae, vision, needless = Flux3Model, "Flux3", FLUX2, True, ("repa_projectors.",)
    published: ClassVar = {"flux3": Flux3Config()}

    def read_denoiser(self, part: Part) -> Needs:
        config = Flux3Config(
            width=part.side("txt.in.weight"),
            hidden=part.side("single_blocks.0.gate.weight"),
            early_blocks=part.count("txt.blocks."),
            single_blocks=part.count("single_blocks."),
            text_width=part.side("txt.in.weight", 1),
            channels=part.side("image.in.weight", 1),
            axes=rotary_axes(part, "axes_dims_rope", part.side("single_blocks.0.q_norm.weight"), (1, 1, 1, 1)),
            base=part.fraction("rope_theta", Flux3Config.base, below=1e12),
            distilled="ref_time_in.in_layer.weight" in part,
        )
        return Needs(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[Flux3Config]) -> object:
        return flux3_graph(net, 1, 1, 1, 1, 1, False)

    def read_autoencoder(self, part: Part) -> tuple[Part, Autoencoder]:
        return read_flux2(part)

    def published_autoencoder(self) -> Autoencoder:
        return published_flux2()


FAMILY = Flux3()
