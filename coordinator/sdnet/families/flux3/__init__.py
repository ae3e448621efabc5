"""FLUX 3 klein, distilled and base."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from sdnet.families.binding import ModelPart
from sdnet.families.dit.family import DenoiserSpec, DitFamily, rotary_axes
from sdnet.families.dit.model import Dit, DitModel, TokenisedPrompts, cropped_to_cells, euler, joined_references, padded
from sdnet.families.flux3.network import ALIASES, Flux3Config, flux3_graph
from sdnet.families.interface import DENOISER, Canvas, Moment, References
from sdnet.families.naming import ParsedName
from sdnet.families.vae import FLUX2, Autoencoder, published_flux2, read_flux2
from sdnet.networks.transformer import axial_table, grid, time_waves
from sdnet.runs import Arrays, Blueprint, Run, constant
from sdnet.sampling import Flow
from sdnet_proto.ops import visible_keys

NAME = "FLUX 3 klein"


@constant
def _angles(config: Flux3Config, tokens: int, sizes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """`sizes` are the rows and columns of the picture, and then of each reference."""
    places = [
        grid(0, np.arange(rows) / 2, np.arange(columns) / 2, -index) for index, (rows, columns) in enumerate(sizes)
    ]
    return axial_table(np.concatenate([*places, grid(0, 0, 0, range(tokens))]), config.axes, config.base)


class Flux3Model(DitModel[Flux3Config]):
    aliases = ALIASES
    token_multiple = 80
    most_tokens = 8160
    presets: ClassVar = {"turbo": euler(16, 1), "base": euler(50, 3.5)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return tuple(range(4, 33, 4))

    @property
    def is_base(self) -> bool:
        return not self.denoiser.config.distilled

    def guess_variant(self, own: Sequence[ParsedName]) -> None:
        """Nothing is guessed, because the weights say whether the model is distilled."""

    def flow(self, tokens: int, steps: int) -> Flow:
        return Flow(self.setting("shift", 6.93))

    def pad_places(self, places: np.ndarray) -> int:
        return 1

    def fit_references(self, pictures: Sequence[Image]) -> References:
        most_pixels = 4 << 20 if len(pictures) == 1 else 1 << 20
        fitted = tuple(cropped_to_cells(picture, self.space.downscale, most_pixels) for picture in pictures)
        return References(fitted, fitted[0].size)

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        sizes = self.space.cells((canvas.width, canvas.height)), *(latent.shape[1:3] for latent in canvas.references)
        ends = np.array([[padded(length, self.token_multiple)] for length in encoded["lengths"]])
        return {
            "text": encoded["text"],
            "zero": time_waves(0),
            "angles": _angles(self.denoiser.config, encoded["text"].shape[1], sizes),
            "visible_text": visible_keys(ends),
            "visible": visible_keys(ends + sum(map(math.prod, sizes))),
            **joined_references(canvas.references),
        }

    def step(self, text: TokenisedPrompts, rows: int, columns: int, controlnets: Mapping[int, Any]) -> list[Run]:
        references = sum(map(math.prod, self.reference_cells(text)))
        sizes = rows, columns, text.batch, self.text_rows(text), references, self.is_uneven(text)
        return [Run(DENOISER, Blueprint(flux3_graph, (self.denoiser, *sizes)))]

    def step_inputs(self, x: Any, moment: Moment) -> dict[str, Any]:
        target = {"target": time_waves(moment.target)} if self.denoiser.config.distilled else {}
        return super().step_inputs(x, moment) | target


class Flux3(DitFamily):
    names = (NAME,)
    signs = ("early_stream_modulations.",)
    model = Flux3Model
    pipeline = "Flux3"
    vae = FLUX2
    vision = True
    ignored_prefixes = ("repa_projectors.",)
    published: ClassVar = {"flux3": Flux3Config()}

    def read_denoiser(self, part: ModelPart) -> DenoiserSpec:
        config = Flux3Config(
            width=part.dim("txt.in.weight"),
            hidden=part.dim("single_blocks.0.gate.weight"),
            early_blocks=part.count("txt.blocks."),
            single_blocks=part.count("single_blocks."),
            text_width=part.dim("txt.in.weight", 1),
            channels=part.dim("image.in.weight", 1),
            axes=rotary_axes(part, "axes_dims_rope", part.dim("single_blocks.0.q_norm.weight"), (1, 1, 1, 1)),
            base=part.float_setting("rope_theta", Flux3Config.base, below=1e12),
            distilled="ref_time_in.in_layer.weight" in part,
        )
        return DenoiserSpec(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[Flux3Config]) -> object:
        return flux3_graph(net, 1, 1, 1, 1, 1, False)

    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]:
        return read_flux2(part)

    def published_autoencoder(self) -> Autoencoder:
        return published_flux2()


FAMILY = Flux3()
