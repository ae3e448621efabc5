"""Z-Image, Turbo and base, with its Fun ControlNets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from sdnet.families.binding import ModelPart
from sdnet.families.controlnets import refuse_controlnet, strength_inputs
from sdnet.families.dit import encoder
from sdnet.families.dit.family import DenoiserSpec, DitFamily, rotary_axes
from sdnet.families.dit.model import Dit, DitModel, TokenisedPrompts, euler, padded
from sdnet.families.interface import DENOISER, TEXT_ENCODER, Canvas, Defaults, FileKind, Moment, controlnet_module
from sdnet.families.kinds import expect
from sdnet.families.naming import ParsedName
from sdnet.families.vae import FLUX1, Autoencoder, flux_autoencoder, read_flux1
from sdnet.families.z_image.controlnet import (
    FunConfig,
    controlnet_graph,
    is_fun_controlnet,
    load_controlnet,
    variant_of,
)
from sdnet.families.z_image.network import ALIASES, MULTIPLE, StepSizes, ZImageConfig, z_image_graph
from sdnet.files.errors import about_option
from sdnet.files.sources import Name, Source, open_part
from sdnet.networks import VaeConfig
from sdnet.networks.qwen3 import Qwen3
from sdnet.networks.transformer import axial_table, grid, time_waves, token_weights, weighted
from sdnet.runs import Arrays, Blueprint, Run, constant
from sdnet.sampling import Flow
from sdnet_proto.graph import Builder, Graph
from sdnet_proto.ops import visible_keys

NAME = "Z-Image"

TURBO_SHIFT = 3.0


def _short_names(name: ParsedName) -> set[str]:
    """Return the words and each pair of them joined, because letter case splits ZiB and ZiT in two."""
    return {*name.words, *(first + second for first, second in pairwise(name.words))}


def _text_graph(language: Qwen3, batch: int, tokens: int) -> Graph:
    """The padding's states become zeros, which the denoiser replaces with its learnt token."""
    b = Builder(TEXT_ENCODER)
    found = encoder.hidden_states(b, language, batch, tokens)
    return b.finish(text=weighted(encoder.joined_states(found, (language.config.layers,)), "is_word"))


@constant
def _angles(config: ZImageConfig, rows: int, columns: int, tokens: int, ends: tuple[int, ...]) -> np.ndarray:
    """A table for each of the prompts' padded lengths, since the picture's place follows the prompt's end."""
    extra = np.zeros((-(rows * columns // 4) % MULTIPLE, 3))
    words = grid(range(1, tokens + 1), 0, 0)
    tables = []
    for end in ends:
        picture = grid(end + 1, range(rows // 2), range(columns // 2))
        tables.append(axial_table(np.concatenate([picture, extra, words]), config.axes, config.base))
    return np.concatenate(tables)


def _hint_inputs(canvas: Canvas) -> dict[str, np.ndarray]:
    """A ControlNet's mask is 1 where the picture is kept. With no start picture, it and the latent are zeros."""
    if not canvas.hints:
        return {}
    if canvas.inpaint is None:
        *cells, channels = canvas.hints[0].shape
        inpaint = np.zeros((*cells, 1 + channels), np.float32)
    else:
        inpaint = np.concatenate([1 - canvas.inpaint[..., :1], canvas.inpaint[..., 1:]], -1)
    return {"inpaint": inpaint, **{f"hint{index}": hint for index, hint in enumerate(canvas.hints)}}


class ZImageModel(DitModel[ZImageConfig]):
    edits = False
    aliases = ALIASES
    token_multiple = MULTIPLE
    presets: ClassVar = {"turbo": euler(8, 1), "base": euler(50, 5)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return (layers - 1,)

    @property
    def is_base(self) -> bool:
        return self.setting("shift", TURBO_SHIFT) > TURBO_SHIFT

    @property
    def defaults(self) -> Defaults:
        return super().defaults._replace(encodes_hints=True)

    def is_named_base(self, name: ParsedName) -> bool:
        """The base is published as z_image, mostly with a precision, as in z-image-Q4_K_M. Fine-tunes call it ZiB."""
        has_only_precision = name.words[:2] == ["z", "image"] and name.words[2:] and name.descriptive_words == ["image"]
        is_published = name.text == "z_image" or bool(has_only_precision)
        return is_published or "zib" in _short_names(name) or super().is_named_base(name)

    def is_named_distilled(self, name: ParsedName) -> bool:
        return "zit" in _short_names(name) or super().is_named_distilled(name)

    def for_preset(self, preset: str) -> ZImageModel:
        """Turbo keeps its own shift when the base model's folder supplies its other files."""
        return replace(self, settings={}) if preset == "turbo" and self.borrows_settings and self.is_base else self

    def flow(self, tokens: int, steps: int) -> Flow:
        return Flow(self.setting("shift", TURBO_SHIFT))

    def encoders(self, text: TokenisedPrompts) -> list[Run]:
        return [encoder.text_run(Blueprint(_text_graph, (self.encoder, text.batch, self.text_rows(text))))]

    def encoder_inputs(self, tokens: Sequence[Sequence[int]], rows: int) -> Arrays:
        is_word = np.arange(rows) < np.array([[len(each)] for each in tokens])
        return {**super().encoder_inputs(tokens, rows), "is_word": token_weights(is_word, self.encoder.config.width)}

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        rows, columns = self.space.cells((canvas.width, canvas.height))
        tokens = encoded["text"].shape[1]
        lengths = encoded["lengths"]
        patches = rows * columns // 4
        ends = [padded(length, MULTIPLE) for length in lengths]
        padding = (np.arange(tokens) >= lengths[:, None])[..., None, None]
        return {
            "text": encoded["text"],
            "padding": padding.astype(np.float32),
            "ones": np.ones((1, -patches % MULTIPLE, 1, 1), np.float32),
            "angles": _angles(self.denoiser.config, rows, columns, tokens, tuple(dict.fromkeys(ends))),
            "visible_text": visible_keys(np.array(ends)[:, None]),
            "visible": visible_keys(np.array(ends)[:, None] + padded(patches, MULTIPLE)),
            **_hint_inputs(canvas),
        }

    def step(
        self, text: TokenisedPrompts, rows: int, columns: int, controlnets: Mapping[int, Dit[FunConfig]]
    ) -> list[Run]:
        sizes = StepSizes(rows, columns, text.batch, self.text_rows(text), self.is_uneven(text))
        feeding = [
            Run(controlnet_module(index), Blueprint(controlnet_graph, (self.denoiser, net, index, sizes)), DENOISER)
            for index, net in controlnets.items()
        ]
        controlled = tuple(sorted({place for net in controlnets.values() for place in net.config.places}))
        return [Run(DENOISER, Blueprint(z_image_graph, (self.denoiser, sizes, controlled))), *feeding]

    def step_inputs(self, x: Any, moment: Moment) -> dict[str, Any]:
        return {"latent": x, "time": time_waves(1 - moment.sigma), **strength_inputs(moment)}

    @about_option("control_net")
    def load_controlnet(self, name: Name) -> Dit[FunConfig]:
        source = open_part(name, "ControlNet", "controlnet")
        expect(source.shown, source.file, FileKind.CONTROLNET, model=f"{self.label} is {NAME}")
        if not is_fun_controlnet(source):
            refuse_controlnet(source, self.label, NAME, "use alibaba-pai's Fun Union")
        return load_controlnet(source, self.denoiser, self.label, self.quantise)


class ZImage(DitFamily):
    names = (NAME,)
    signs = ("cap_pad_token",)
    model = ZImageModel
    pipeline = "ZImage"
    vae = FLUX1
    ignored_prefixes = ("norm_final.",)
    published: ClassVar = {"z-image": ZImageConfig()}

    def read_denoiser(self, part: ModelPart) -> DenoiserSpec:
        if "siglip_pad_token" in part:
            raise part.unsupported("Z-Image Omni")
        config = ZImageConfig(
            width=part.dim("x_embedder.weight"),
            hidden=part.dim("layers.0.gate.weight"),
            blocks=part.count("layers."),
            refiners=part.count("noise_refiner."),
            text_width=part.dim("cap_embedder.1.weight", 1),
            channels=part.dim("x_embedder.weight", 1) // 4,
            time_widths=(part.dim("t_embedder.mlp.0.weight"), part.dim("t_embedder.mlp.2.weight")),
            axes=rotary_axes(part, "axes_dims", part.dim("layers.0.q_norm.weight"), (2, 3, 3)),
            base=part.float_setting("rope_theta", ZImageConfig.base, below=1e12),
        )
        return DenoiserSpec(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[ZImageConfig]) -> object:
        return z_image_graph(net, StepSizes(2, 2, 1, 1, False))

    def made_for(self, source: Source, kind: FileKind) -> str | None:
        if kind is FileKind.CONTROLNET:
            return f"{NAME} ({variant_of(source)})" if is_fun_controlnet(source) else None
        return super().made_for(source, kind)

    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]:
        return read_flux1(part)

    def published_autoencoder(self) -> Autoencoder:
        return flux_autoencoder(VaeConfig(latent_channels=16, quant_convs=False), None)


FAMILY = ZImage()
