"""Finds the layers of a transformer and its encoder that a LoRA changes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from sdnet.families.dit import encoder
from sdnet.families.dit.aliases import Aliases
from sdnet.families.interface import FileKind, LoraUse
from sdnet.families.kinds import expect, kind_of, lora_family
from sdnet.families.lora_files import LoraLayer, read_layers, usual_width
from sdnet.families.loras import LoraPatcher, LoraReport, open_loras, weight_name
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Source
from sdnet.networks.layers import Weights
from sdnet_proto.weights import Weight

TRANSFORMER, ENCODER = "transformer", "text_encoder"
LORA_PREFIXES = {
    ENCODER: r"(lora_)?(te1?|text_encoder|text_encoders(_\w+?)?_transformer)_(model_)?(language_model_)?(model_)?",
    TRANSFORMER: r"(lora_|lycoris_)?(unet_|transformer_(?!blocks_)|(model_)?diffusion_model_|(pipe_)?dit_)?(net_)?",
}
_MOST_UNPLACED = 0.2  # a LoRA with a larger share of layers that a denoiser lacks was made for another one
_NARROWEST_PUBLISHED = 1024


def apply_loras(
    loras: Sequence[LoraUse], denoiser: Aliases, weights: Mapping[str, dict[str, Weight]], model: str
) -> list[LoraReport]:
    """Patch `weights`, which has those of the "transformer" and of the "text_encoder". `model` is for errors."""
    aliases = {TRANSFORMER: denoiser, ENCODER: encoder.ALIASES}

    def targets(layer: LoraLayer) -> list[str]:
        return _targets(layer, aliases[layer.network], weights[layer.network])

    reports = []
    for source, use in open_loras(loras):
        if kind_of(source.file.tensors) is not FileKind.LORA:
            expect(source.shown, source.file, FileKind.LORA)
        layers = [layer for layer in read_layers(source, LORA_PREFIXES, use) if targets(layer) or not _never_run(layer)]
        patching = LoraPatcher(source, layers, targets, weights, use)
        own = [layer for layer in layers if layer.network == TRANSFORMER]
        unplaced = sum(not targets(layer) for layer in own)
        if patching.is_for_another_model or (unplaced > len(own) * _MOST_UNPLACED and not use.layers_only):
            _refuse_family(source, model, f"{unplaced + patching.mismatches} of its {len(layers)} layers do not fit")
        if not use.layers_only:
            _refuse_whole_weights(source, own)
        reports.append(patching.apply(model))
    return reports


def _pieces(layer: LoraLayer, aliases: Aliases) -> list[str]:
    """Trainers differ in whether `to_out` has its ".0", a norm its ".scale", and `blocks` a "transformer." before."""
    module = layer.module
    spellings = module, f"{module}_0", re.sub("_(scale|weight)$", "", module), module.removeprefix("transformer_")
    return next(filter(None, map(aliases.pieces, spellings)), [])


def _targets(layer: LoraLayer, aliases: Aliases, weights: Weights) -> list[str]:
    pieces = _pieces(layer, aliases)
    return pieces if all(weight_name(weights, piece) in weights for piece in pieces) else []


def _never_run(layer: LoraLayer) -> bool:
    """Trainers adapt all the encoder's layers, and sdnet loads only those whose states the denoiser reads."""
    is_in_block = any(piece.startswith("layers.") for piece in _pieces(layer, encoder.ALIASES))
    return layer.network == ENCODER and (is_in_block or layer.module in ("norm", "lm_head"))


def _refuse_family(source: Source, model: str, detail: str) -> None:
    family = lora_family(source)
    made_for = f"{family}, not for" if family and f"({family})" not in model else "another model than"
    raise ModelError(f"{source.shown} is a LoRA for {made_for} {model}: {detail}")


def _refuse_whole_weights(source: Source, layers: Sequence[LoraLayer]) -> None:
    """The LoRA's other layers were trained with these weights, so they cannot be applied alone."""
    for layer in layers:
        whole = layer.tensors.get("weight")
        if whole and layer.module == "proj_out" and len(whole.shape) == 3:
            raise ModelError(
                f"{source.shown} is a PDD distillation, with an output layer for each step, which sdnet cannot sample",
                remedy="use a distilled model or a plain few-step LoRA",
            )
        if whole:
            raise ModelError(
                f"{source.shown} is more than a LoRA: it adds or replaces whole weights, such as {quoted(layer.name)}",
                remedy="merge it into the model with its maker's code",
            )


def lora_made_for(source: Source, denoiser: Aliases, family: str, published: Iterable[tuple[str, Weights]]) -> str:
    """Name the `published` denoisers that a LoRA suits. Families share their layers' names, so shapes count too."""
    layers = _transformer_layers(source)
    needed = len(layers) * (1 - _MOST_UNPLACED)
    if sum(bool(_pieces(layer, denoiser)) for layer in layers) <= needed:
        return ""
    if usual_width(layers) < _NARROWEST_PUBLISHED:  # so only its names can tell
        return family
    suited = (name for name, weights in published if sum(_fits(each, denoiser, weights) for each in layers) > needed)
    return " or ".join(dict.fromkeys(suited))


@lru_cache(maxsize=1)  # every family asks in turn
def _transformer_layers(source: Source) -> tuple[LoraLayer, ...]:
    layers = read_layers(source, LORA_PREFIXES, LoraUse(source.shown, 1))
    return tuple(layer for layer in layers if layer.network == TRANSFORMER)


def _fits(layer: LoraLayer, aliases: Aliases, weights: Weights) -> bool:
    shapes = [weights[weight_name(weights, piece)].shape for piece in _targets(layer, aliases, weights)]
    if not shapes or len(shapes[0]) < 2:
        return bool(shapes)
    return (layer.outputs, layer.inputs) == (sum(shape[0] for shape in shapes), shapes[0][1])
