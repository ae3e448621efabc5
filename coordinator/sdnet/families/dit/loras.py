"""Finds the layers of a transformer and its encoder that a LoRA changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sdnet.families.dit import encoder
from sdnet.families.dit.aliases import Aliases
from sdnet.families.interface import FileKind, LoraUse
from sdnet.families.kinds import expect, kind_of
from sdnet.families.lora_files import LoraLayer, read_layers
from sdnet.families.loras import LoraPatcher, LoraReport, open_loras
from sdnet.files.sources import Source
from sdnet_proto.weights import Weight

LORA_PREFIXES = {
    "text_encoder": r"(lora_)?(te1?|text_encoder|text_encoders_\w+?_transformer)_(model_)?(language_model_)?",
    "transformer": r"((lora_|lycoris_)?(unet_|transformer_(?!blocks_))|lycoris_|(model_)?diffusion_model_)?",
}


def apply_loras(
    loras: Sequence[LoraUse], denoiser: Aliases, weights: Mapping[str, dict[str, Weight]], model: str
) -> list[LoraReport]:
    """Patch `weights`, which has those of the "transformer" and of the "text_encoder". `model` is for errors."""
    aliases = {"transformer": denoiser, "text_encoder": encoder.ALIASES}

    def targets(layer: LoraLayer) -> list[str]:
        pieces = aliases[layer.network].pieces(layer.module) or aliases[layer.network].pieces(f"{layer.module}_0")
        return pieces if all(f"{piece}.weight" in weights[layer.network] for piece in pieces) else []

    reports = []
    for source, use in open_loras(loras):
        if kind_of(source.file.tensors) is not FileKind.LORA:
            expect(source.shown, source.file, FileKind.LORA)
        patching = LoraPatcher(source, read_layers(source, LORA_PREFIXES, use), targets, weights, use)
        reports.append(patching.apply(model))
    return reports


def is_lora_for(source: Source, denoiser: Aliases) -> bool:
    """Only the LoRA's names are compared, and some families share those."""
    layers = read_layers(source, LORA_PREFIXES, LoraUse(source.shown, 1))
    own = [denoiser.pieces(each.module) for each in layers if each.network == "transformer"]
    return bool(own) and sum(map(bool, own)) > len(own) * 0.8
