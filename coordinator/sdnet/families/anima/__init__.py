"""Anima."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

from sdnet.families import wan_vae
from sdnet.families.anima.model import AnimaModel
from sdnet.families.anima.network import TABLE, AdapterConfig, AnimaConfig, adapted_text, anima_graph
from sdnet.families.binding import ModelPart
from sdnet.families.dit.family import DenoiserSpec, DitFamily
from sdnet.families.dit.model import Dit
from sdnet.families.interface import TEXT_ENCODER, FileKind, ModelFiles
from sdnet.families.kinds import pipeline_class
from sdnet.families.registry import what_runs
from sdnet.families.vae import WAN, Autoencoder
from sdnet.files.errors import ModelError
from sdnet.files.sources import Folder, Settings, Source
from sdnet.files.tensors import Tensors, under
from sdnet.text import t5
from sdnet_proto.graph import Builder

NAME = "Anima"

_ADAPTER_FOLDER = "text_conditioner"


class Anima(DitFamily):
    names = (NAME,)
    signs = ("llm_adapter.out_proj.", "time_embed.t_embedder.linear_1.")
    model = AnimaModel
    pipeline = "Anima"
    vae = WAN
    final_norm = True
    ignored_prefixes = (TABLE, "pos_embedder.", "accum_")
    published: ClassVar = {"anima": AnimaConfig()}

    def folder_parts(self, folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
        parts = super().folder_parts(folders, index)
        return {**parts, _ADAPTER_FOLDER: True} if parts and (index or _ADAPTER_FOLDER in folders) else {}

    def made_for(self, source: Source, kind: FileKind) -> str | None:
        """In a diffusers folder the denoiser alone is Cosmos, and only the index tells them apart."""
        is_in_own_folder = kind is FileKind.DENOISER and pipeline_class(source.index).startswith(self.pipeline)
        return NAME if is_in_own_folder else super().made_for(source, kind)

    def denoiser_tensors(self, files: ModelFiles, tensors: Tensors) -> Tensors:
        """A diffusers folder keeps the adapter apart from the denoiser."""
        source = files.denoiser("transformer")
        assert source is not None
        if under(tensors, "anima_v2_connector.") or "qwen35_joint_dit_blocks" in source.file.metadata:
            raise ModelError(
                f"{source.shown} is Anima-3.8B, which reads Qwen3.5, an architecture that sdnet lacks",
                remedy=what_runs(),
            )
        tensors = {name: each for name, each in tensors.items() if not name.endswith("._extra_state")}
        if under(tensors, "llm_adapter."):
            return tensors
        adapter = files.source.parts.get(_ADAPTER_FOLDER) if isinstance(files.source, Folder) else None
        if adapter is None:
            raise ModelError(
                f"{source.shown} is Cosmos, which sdnet lacks, or the denoiser of {NAME} without its {_ADAPTER_FOLDER}",
                remedy=f"use {NAME}'s single file, or its whole diffusers folder",
            )
        return tensors | {f"llm_adapter.{name}": each for name, each in adapter.file.tensors.items()}

    def lora_configs(self) -> Iterable[AnimaConfig]:
        return (AnimaConfig(blocks=40),)  # the community's Anima 2.9B has more blocks of the same kind

    def read_denoiser(self, part: ModelPart) -> DenoiserSpec:
        adapter = AdapterConfig(
            width=part.dim(TABLE, 1),
            hidden=part.dim("adapter.blocks.0.mlp.up.weight"),
            blocks=part.count("adapter.blocks."),
            head=part.dim("adapter.blocks.0.self.q_norm.weight"),
        )
        if part.dim(TABLE) < t5.VOCABULARY:
            raise ModelError(
                f"{part.shown} has embeddings for {part.dim(TABLE):,} tokens, and T5 has {t5.VOCABULARY:,}"
            )
        config = AnimaConfig(
            width=part.dim("img_in.weight"),
            hidden=part.dim("blocks.0.mlp.up.weight"),
            blocks=part.count("blocks."),
            head=part.dim("blocks.0.self.q_norm.weight"),
            rank=part.dim("last.time.weight"),
            text_width=part.dim("adapter.blocks.0.cross.k.weight", 1),
            channels=part.dim("last.linear.weight") // 4,
            extrapolation=part.float_list("rope_scale", AnimaConfig.extrapolation),
            adapter=adapter,
        )
        if min(config.extrapolation) <= 0:
            raise part.bad_setting("rope_scale")
        return DenoiserSpec(NAME, config, config.text_width, config.channels)

    def build(self, net: Dit[AnimaConfig]) -> object:
        b = Builder(TEXT_ENCODER)
        adapted_text(b, net, b.input("states", (1, 1, 1, net.config.text_width)))
        return anima_graph(net, 2, 2, 1)

    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]:
        return wan_vae.read(part, wan_vae.WAN_2_1)

    def published_autoencoder(self) -> Autoencoder:
        return wan_vae.autoencoder(wan_vae.WAN_2_1)

    def extras(self, files: ModelFiles, denoiser: ModelPart, llm: Source, width: int) -> dict[str, Any]:
        return {"table": denoiser.tensors[TABLE]}


FAMILY = Anima()
