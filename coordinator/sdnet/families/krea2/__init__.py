"""Krea 2, Turbo and Raw."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sdnet.families import wan_vae
from sdnet.families.binding import ModelPart
from sdnet.families.dit import encoder
from sdnet.families.dit.family import DenoiserSpec, DitFamily, rotary_axes
from sdnet.families.dit.model import Dit, DitModel, TokenisedPrompts, euler, padded
from sdnet.families.interface import DENOISER, TEXT_ENCODER, Canvas, ModelFiles, Prompts
from sdnet.families.krea2.network import ALIASES, TOKENS_AT_ONCE, FusionConfig, Krea2Config, fused_text, krea2_graph
from sdnet.families.naming import ParsedName
from sdnet.families.vae import WAN, Autoencoder
from sdnet.files.errors import ModelError
from sdnet.files.tensors import Tensors, renamed
from sdnet.networks.qwen3 import Qwen3
from sdnet.networks.transformer import STREAM_HEADROOM, axial_table, grid
from sdnet.runs import Arrays, Blueprint, Run, Runner, constant
from sdnet.sampling import Flow
from sdnet.text import qwen
from sdnet_proto.graph import Builder, Graph
from sdnet_proto.ops import visible_keys

NAME = "Krea 2"

STATES = tuple(range(2, 36, 3))
BEFORE_PROMPT = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
TOKENS_BEFORE_PROMPT = 34  # The encoder reads these, and the denoiser does not.
AFTER_PROMPT = "<|im_end|>\n<|im_start|>assistant\n"
TURBO_LOG_SHIFT = 1.15


def _text_graph(language: Qwen3, denoiser: Dit[Krea2Config], batch: int, tokens: int) -> Graph:
    """The fusion's weights are in the denoiser's file. It runs with the encoder, so `unet` holds less."""
    b = Builder(TEXT_ENCODER)
    found = encoder.hidden_states(b, language, batch, TOKENS_BEFORE_PROMPT + tokens)
    states = [b.rows(found[index], TOKENS_BEFORE_PROMPT, tokens) for index in STATES]
    text = fused_text(b, denoiser, states, b.input("words", (batch, 1, 1, 2)))
    return b.finish(text=b.affine(text, 1 / STREAM_HEADROOM))


@constant
def _angles(config: Krea2Config, rows: int, columns: int, tokens: int) -> np.ndarray:
    picture = grid(0, range(rows // 2), range(columns // 2))
    return axial_table(np.concatenate([picture, np.zeros((tokens, 3))]), config.axes, config.base)


@dataclass(frozen=True, eq=False)
class Krea2Model(DitModel[Krea2Config]):
    preset: str = ""  # "turbo" or "base", where that overrides what its files say

    edits = False
    aliases = ALIASES
    token_multiple = 4 * TOKENS_AT_ONCE
    presets: ClassVar = {"turbo": euler(8, 1), "base": euler(28, 5.5)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return STATES

    @property
    def is_base(self) -> bool:
        if self.preset:
            return self.preset == "base"
        has_turbo_blocks = "Turbo" in str(self.settings.get("_blocks_class_name"))  # in a modular pipeline's index
        return "_class_name" in self.settings and not self.settings.get("is_distilled", has_turbo_blocks)

    def is_named_base(self, name: ParsedName) -> bool:
        return (name.says("raw") and not self.is_named_distilled(name)) or super().is_named_base(name)

    def for_preset(self, preset: str) -> Krea2Model:
        """Turbo and Raw have the same tensors, and shift their noise levels differently."""
        changes = preset in self.presets and (preset == "base") != self.is_base
        return replace(self, preset=preset) if changes else self

    def flow(self, tokens: int, steps: int) -> Flow:
        if not self.is_base:
            return Flow(math.exp(TURBO_LOG_SHIFT))
        few, many = self.setting("base_image_seq_len", 256), self.setting("max_image_seq_len", 6400)
        low, high = self.setting("base_shift", 0.5), self.setting("max_shift", TURBO_LOG_SHIFT)
        return Flow(math.exp(low + (high - low) * (tokens // 4 - few) / max(many - few, 1)))

    def parse(self, prompts: Prompts) -> TokenisedPrompts:
        after = qwen.tokenize(AFTER_PROMPT)

        def tokens(prompt: str) -> list[int]:
            whole = qwen.tokenize(BEFORE_PROMPT + prompt)
            return whole[:TOKENS_BEFORE_PROMPT] + self._cut_to_length(whole[TOKENS_BEFORE_PROMPT:], len(after)) + after

        return TokenisedPrompts(tuple(map(tokens, self._prompts(prompts))), ())

    def text_rows(self, text: TokenisedPrompts) -> int:
        return padded(max(text.lengths) - TOKENS_BEFORE_PROMPT, self.token_multiple)

    def encoders(self, text: TokenisedPrompts) -> list[Run]:
        arguments = self.encoder, self.denoiser, text.batch, self.text_rows(text)
        return [encoder.text_run(Blueprint(_text_graph, arguments))]

    def encode(self, text: TokenisedPrompts, run: Runner) -> Arrays:
        lengths = np.array(text.lengths) - TOKENS_BEFORE_PROMPT
        inputs = self.encoder_inputs(text.tokens, TOKENS_BEFORE_PROMPT + self.text_rows(text))
        return self.encoded(text, run, {**inputs, "words": visible_keys(lengths[:, None])})

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        rows, columns = self.space.cells((canvas.width, canvas.height))
        lengths = encoded["lengths"] - TOKENS_BEFORE_PROMPT
        return {
            "text": encoded["text"],
            "one": np.ones((1, 1, 1, 1), np.float32),
            "angles": _angles(self.denoiser.config, rows, columns, encoded["text"].shape[1]),
            "visible": visible_keys(rows * columns // 4 + lengths[:, None]),
        }

    def step(self, text: TokenisedPrompts, rows: int, columns: int, controlnets: Mapping[int, Any]) -> list[Run]:
        return [Run(DENOISER, Blueprint(krea2_graph, (self.denoiser, rows, columns, text.batch, self.text_rows(text))))]


class Krea2(DitFamily):
    names = (NAME,)
    signs = ("txtfusion.projector.", "text_fusion.projector.")
    model = Krea2Model
    pipeline = "Krea2"
    vae = WAN
    vision = True
    ignored_prefixes = ("last.up.", "last.down.")  # Early files have these, and the published network does not.
    published: ClassVar = {"krea2": Krea2Config()}

    def denoiser_tensors(self, files: ModelFiles, tensors: Tensors) -> Tensors:
        """The learnt modulations are tensors of their own, and become the weights of a layer."""
        if files.pipeline.index.get("text_encoder_select_layers") not in (None, list(STATES)):
            raise ModelError(
                f"{files.label} reads other layers of its encoder than {NAME} does, which sdnet cannot follow"
            )
        return renamed(
            tensors, lambda name: re.sub(r"(\.(mod|modulation)\.lin|\.scale_shift_table)$", ".mod.weight", name)
        )

    def read_denoiser(self, part: ModelPart) -> DenoiserSpec:
        fusion = FusionConfig(
            width=part.dim("txt_in.norm.weight"),
            hidden=part.dim("refiner_blocks.0.gate.weight"),
            head=part.dim("refiner_blocks.0.q_norm.weight"),
            layerwise_blocks=part.count("layerwise_blocks."),
            refiner_blocks=part.count("refiner_blocks."),
        )
        config = Krea2Config(
            width=part.dim("img_in.weight"),
            key_width=part.dim("blocks.0.k.weight"),
            hidden=part.dim("blocks.0.gate.weight"),
            blocks=part.count("blocks."),
            channels=part.dim("img_in.weight", 1) // 4,
            axes=rotary_axes(part, "axes_dims_rope", part.dim("blocks.0.q_norm.weight"), (2, 3, 3)),
            base=part.float_setting("rope_theta", Krea2Config.base, below=1e12),
            fusion=fusion,
        )
        return DenoiserSpec(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[Krea2Config]) -> object:
        b = Builder(TEXT_ENCODER)
        state = b.input("state", (1, TOKENS_AT_ONCE, 1, net.config.fusion.width))
        fused_text(b, net, [state] * len(STATES), b.input("words", (1, 1, 1, 2)))
        return krea2_graph(net, 2, 2, 1, 1)

    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]:
        return wan_vae.read(part, wan_vae.WAN_2_1)

    def published_autoencoder(self) -> Autoencoder:
        return wan_vae.autoencoder(wan_vae.WAN_2_1)


FAMILY = Krea2()
