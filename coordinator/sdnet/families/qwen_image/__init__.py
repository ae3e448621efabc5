"""Qwen-Image 2.1, with its vision tower."""

from __future__ import annotations

from typing import Any, ClassVar

from sdnet.families import wan_vae
from sdnet.families.binding import ModelPart
from sdnet.families.dit.family import DenoiserSpec, DitFamily, rotary_axes
from sdnet.families.dit.model import Dit
from sdnet.families.interface import ModelFiles
from sdnet.families.qwen_image.model import QwenImageModel
from sdnet.families.qwen_image.network import QwenImageConfig, qwen_image_graph
from sdnet.families.qwen_image.vision import open_vision
from sdnet.families.vae import QWEN, Autoencoder
from sdnet.files.sources import Source

NAME = "Qwen-Image 2.1"


class QwenImage(DitFamily):
    names = (NAME,)
    signs = ("txt_in.text_norm.weight",)
    model = QwenImageModel
    pipeline = "QwenImage21"
    vae = QWEN
    vision = True
    unused_options = ()
    published: ClassVar = {"qwen-image": QwenImageConfig()}

    def read_denoiser(self, part: ModelPart) -> DenoiserSpec:
        if part.settings.get("causal_condition") is False:
            raise part.bad_setting("causal_condition")
        config = QwenImageConfig(
            width=part.dim("img_in.weight"),
            hidden=part.dim("transformer_blocks.0.gate.weight"),
            blocks=part.count("transformer_blocks."),
            text_width=part.dim("txt_in.text_norm.weight"),
            channels=part.dim("img_in.weight", 1),
            axes=rotary_axes(part, "axes_dims_rope", part.dim("transformer_blocks.0.q_norm.weight"), (2, 7, 7)),
        )
        return DenoiserSpec(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[QwenImageConfig]) -> object:
        return qwen_image_graph(net, 1, 1, 1, (1,))

    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]:
        return wan_vae.read(part, wan_vae.QWEN_IMAGE_2_1)

    def published_autoencoder(self) -> Autoencoder:
        return wan_vae.autoencoder(wan_vae.QWEN_IMAGE_2_1)

    def extras(self, files: ModelFiles, denoiser: ModelPart, llm: Source, width: int) -> dict[str, Any]:
        return {"tower": open_vision(files, llm, width)}


FAMILY = QwenImage()
