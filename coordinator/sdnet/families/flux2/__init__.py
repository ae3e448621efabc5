"""FLUX.2 klein 4B and 9B, in their distilled, base and KV variants."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from sdnet.families.binding import ModelPart
from sdnet.families.dit.family import DenoiserSpec, DitFamily, rotary_axes
from sdnet.families.dit.model import (
    USER_TURN,
    Dit,
    DitModel,
    TokenisedPrompts,
    cropped_to_cells,
    euler,
    joined_references,
)
from sdnet.families.flux2.network import ALIASES, KleinConfig, klein_graph
from sdnet.families.interface import DENOISER, Canvas, References
from sdnet.families.naming import Guess, ParsedName
from sdnet.families.vae import FLUX2, Autoencoder, published_flux2, read_flux2
from sdnet.networks.transformer import axial_table, grid, time_waves
from sdnet.runs import Arrays, Blueprint, Run, constant
from sdnet.sampling import Flow

NAME = "FLUX.2 klein"

KV_PIPELINE = "Flux2KleinKVPipeline"


@constant
def _angles(config: KleinConfig, tokens: int, sizes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """`sizes` are the rows and columns of the picture, and then of each reference."""
    places = [grid(0, 0, 0, range(tokens))]
    places += [grid(10 * index, range(rows), range(columns), 0) for index, (rows, columns) in enumerate(sizes)]
    return axial_table(np.concatenate(places), config.axes, config.base)


@dataclass(frozen=True, eq=False)
class KleinModel(DitModel[KleinConfig]):
    kv_preset: bool = False

    aliases = ALIASES
    template = USER_TURN + "<think>\n\n</think>\n\n"
    token_multiple = 512
    embedding_cuts = (64, 128, 256)
    presets: ClassVar = {"turbo": euler(4, 1), "base": euler(50, 4), "kv": euler(4, 1)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return 9, 18, 27

    @property
    def is_base(self) -> bool:
        return "_class_name" in self.settings and not self.settings.get("is_distilled", self._has_kv_folder)

    @property
    def _has_kv_folder(self) -> bool:
        return self.settings.get("_class_name") == KV_PIPELINE

    @property
    def is_kv(self) -> bool:
        """klein KV has klein's tensors, but its references stay at time 0 and attend only to each other."""
        return self.kv_preset or (self._has_kv_folder and not self.borrows_settings)

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        """A folder's name counts too, because a folder of klein KV may name the ordinary pipeline class."""
        if self.is_kv:
            return None
        if name := next((name for name in own if {"kv", "bkv", "kvcache"} & set(name.words)), None):
            return name.guess("kv", "klein KV")
        if self._has_kv_folder and not any(name.says("klein") for name in own):
            return Guess("kv", "the model that supplies its other files is klein KV")
        return super().guess_preset(own, loras)

    def is_named_distilled(self, name: ParsedName) -> bool:
        return name.says("klein") or super().is_named_distilled(name)

    def for_preset(self, preset: str) -> KleinModel:
        return replace(self, kv_preset=True) if preset == "kv" else self

    def flow(self, tokens: int, steps: int) -> Flow:
        """Black Forest Labs fitted the shift's logarithm at 10 and at 200 steps."""
        few, many = 8.73809524e-05 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
        return Flow(math.exp(many if tokens > 4300 else many + (many - few) * (steps - 200) / 190))

    def fit_references(self, pictures: Sequence[Image]) -> References:
        fitted = tuple(cropped_to_cells(picture, self.space.downscale, 1 << 20) for picture in pictures)
        return References(fitted, fitted[0].size)

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        sizes = self.space.cells((canvas.width, canvas.height)), *(latent.shape[1:3] for latent in canvas.references)
        angles = _angles(self.denoiser.config, self.token_multiple, sizes)
        inputs = {"text": encoded["text"], "angles": angles, **joined_references(canvas.references)}
        return inputs | ({"zero": time_waves(0)} if self.is_kv else {})

    def step(self, text: TokenisedPrompts, rows: int, columns: int, controlnets: Mapping[int, Any]) -> list[Run]:
        sizes = rows, columns, text.batch, self.text_rows(text), sum(map(math.prod, self.reference_cells(text)))
        return [Run(DENOISER, Blueprint(klein_graph, (self.denoiser, *sizes, self.is_kv)))]


class Klein(DitFamily):
    names = (NAME,)
    signs = ("double_stream_modulation_img.",)
    model = KleinModel
    pipeline = "Flux2Klein"
    vae = FLUX2
    published: ClassVar = {"klein": KleinConfig(), "klein-9b": KleinConfig(4096, 12288, 8, 24, 12288)}

    def read_denoiser(self, part: ModelPart) -> DenoiserSpec:
        if any(name.startswith(("guidance_in.", "time_guidance_embed.guidance")) for name in part.tensors):
            raise part.unsupported("FLUX.2 dev")
        head = part.dim("single_blocks.0.q_norm.weight")
        config = KleinConfig(
            width=part.dim("img_in.weight"),
            hidden=part.dim("single_blocks.0.gate.weight"),
            double_blocks=part.count("double_blocks."),
            single_blocks=part.count("single_blocks."),
            text_width=part.dim("txt_in.weight", 1),
            channels=part.dim("img_in.weight", 1),
            axes=rotary_axes(part, "axes_dims_rope", head, (1, 1, 1, 1)),
            base=part.float_setting("rope_theta", KleinConfig.base, below=1e12),
        )
        return DenoiserSpec(self.name_of(config), config, config.text_width, config.channels)

    def name_of(self, config: KleinConfig) -> str:
        return NAME + {3072: " 4B", 4096: " 9B"}.get(config.width, "")

    def build(self, net: Dit[KleinConfig]) -> object:
        return klein_graph(net, 1, 1, 1, 1, 0)

    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]:
        return read_flux2(part)

    def published_autoencoder(self) -> Autoencoder:
        return published_flux2()


FAMILY = Klein()
