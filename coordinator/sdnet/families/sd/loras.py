"""Finds the layers of Stable Diffusion that a LoRA is for, and refuses one for another version."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TypeVar

from sdnet.families.binding import rename
from sdnet.families.interface import FileKind, LoraUse
from sdnet.families.kinds import expect, kind_of, lora_family
from sdnet.families.lora_files import BUNDLED, LoraLayer, read_layers
from sdnet.families.loras import LoraPatcher, LoraReport
from sdnet.families.sd import names
from sdnet.families.sd.unet import UNet, input_channels, joined_inputs
from sdnet.families.sd.versions import TEXT_WIDTHS, SdNetworks, Version, refuse_version
from sdnet.files.errors import ModelError
from sdnet.files.sources import Source
from sdnet.networks import Clip
from sdnet.networks.layers import Weights
from sdnet_proto.weights import Weight

UNET, FIRST_ENCODER, SECOND_ENCODER = "unet", "text_encoder", "text_encoder_2"
_FIRST_WEIGHT = "conv_in.weight"
_NETWORKS = {
    SECOND_ENCODER: r"(lora_)?(te2|text_encoder_2|text_encoders_clip_g_transformer)_(text_model_)?",
    FIRST_ENCODER: r"(lora_)?(te1?|text_encoder|text_encoders_clip_l_transformer)_(text_model_)?"
    r"|text_model_|(?=encoder_layers_)",
    UNET: r"((lora_|lycoris_)?unet_|lycoris_|(model_)?diffusion_model_)?",
}

Network = TypeVar("Network", UNet, Clip)
AnyModel = TypeVar("AnyModel", bound=SdNetworks)

_STATED_VERSIONS = (
    (("sdxl", "stable-diffusion-xl"), Version.SDXL),
    (("sd_v2", "stable-diffusion-v2"), Version.SD2),
    (("sd_v1", "stable-diffusion-v1"), Version.SD1),
)
_OF_SD = re.compile(r"^((down|up|input|output)_blocks|mid(dle)?_block|encoder_layers)_")
_ONLY_SDXL = re.compile(r"transformer_blocks_[1-9]|^label_emb_|^add_embedding_")
_NEVER_SDXL = re.compile(r"^(down_blocks_0_attentions|up_blocks_3|input_blocks_[12]_1|output_blocks_(9|10|11))_")


def apply_lora(model: AnyModel, source: Source, use: LoraUse) -> tuple[AnyModel, LoraReport]:
    """Return a copy of `model` with one LoRA applied. A LoRA for another version raises ModelError."""
    ours = f"{model.label} is {model.version}"
    is_lora = kind_of(source.file.tensors) is FileKind.LORA
    if is_lora and not use.layers_only and not possible_versions(source) and (family := lora_family(source)):
        raise ModelError(f"{source.shown} is a LoRA for {family}, but {ours}")
    expect(source.shown, source.file, FileKind.LORA, model=ours)
    layers = [replace(layer, module=_usual_name(layer)) for layer in read_layers(source, _NETWORKS, use)]
    layers = [layer for layer in layers if use.layers_only or not layer.name.startswith(BUNDLED)]
    encoders = dict(zip((FIRST_ENCODER, SECOND_ENCODER), model.text_encoders, strict=False))
    weights = {UNET: dict(model.unet.weights)} | {key: dict(encoder.weights) for key, encoder in encoders.items()}
    targets = _targets(model, weights)
    versions = _versions(source, layers, [layer for layer in layers if (layer.network, layer.module) not in targets])
    made_for = " or ".join(sorted(versions))
    if model.version not in versions:
        refuse_version(source.shown, FileKind.LORA, made_for, model, "")

    def modules(layer: LoraLayer) -> list[str]:
        return [targets[key]] if (key := (layer.network, layer.module)) in targets else []

    layers = [layer for layer in layers if modules(layer) or not _has_no_effect(layer, encoders.get(layer.network))]
    # An inpainting UNet has further inputs. A LoRA for the ordinary UNet changes how it reads the latent alone.
    channels = model.unet.config.out_channels
    first = weights[UNET][_FIRST_WEIGHT]
    for_latent = any(modules(layer) == ["conv_in"] and layer.inputs == 9 * channels for layer in layers)
    if narrowed := model.inpainting and for_latent:
        weights[UNET][_FIRST_WEIGHT] = input_channels(first, 0, channels)
    patching = LoraPatcher(source, layers, modules, weights, use)
    if patching.is_for_another_model:
        detail = f"{patching.mismatches} of its layers have other shapes"
        refuse_version(source.shown, FileKind.LORA, made_for if len(versions) == 1 else None, model, detail)
    report = patching.apply(f"{model.label} ({model.version})")
    if narrowed:
        rest = input_channels(first, channels, first.shape[1])
        weights[UNET][_FIRST_WEIGHT] = joined_inputs(weights[UNET][_FIRST_WEIGHT], rest)
    text_encoders = tuple(_updated(encoder, weights[key]) for key, encoder in encoders.items())
    return replace(model, unet=_updated(model.unet, weights[UNET]), text_encoders=text_encoders), report


def unet_layers(source: Source) -> dict[str, LoraLayer]:
    """Return a LoRA's layers for the UNet, by their modules."""
    layers = read_layers(source, _NETWORKS, LoraUse(source.shown, 1, layers_only=True))
    return {_usual_name(layer): layer for layer in layers if layer.network == UNET}


def _updated(network: Network, weights: Weights) -> Network:
    """A network that the LoRA does not change stays the same object, so that it stays loaded on the workers."""
    same = all(weight is network.weights[name] for name, weight in weights.items())
    return network if same else replace(network, weights=weights)


def _usual_name(layer: LoraLayer) -> str:
    """Turn the module names of older versions of diffusers into today's."""
    if layer.network == UNET:
        return layer.module + "_0" if layer.module.endswith("_to_out") else layer.module
    return re.sub(r"_to_(q|k|v|out)$", r"_\1_proj", layer.module)


def _targets(model: SdNetworks, weights: dict[str, dict[str, Weight]]) -> dict[tuple[str, str], str]:
    """Index each module by every name that a trainer might give it, since kohya's underscores are ambiguous."""
    targets = {}
    ldm = names.ldm_prefixes(model.unet.config)
    for network, own in weights.items():
        for module in (name.removesuffix(".weight") for name in own if name.endswith(".weight")):
            for alias in (module, rename(module, ldm)) if network == UNET else (module,):
                targets[network, alias.replace(".", "_")] = module
    return targets


def _has_no_effect(layer: LoraLayer, encoder: Clip | None) -> bool:
    """Trainers also adapt the end of a text encoder, which SD 2 and SDXL never read."""
    if encoder is None or encoder.config.default_skip == 1:
        return False
    return layer.module.startswith((f"encoder_layers_{encoder.config.layers}_", "final_layer_norm", "text_projection"))


def possible_versions(source: Source) -> set[Version]:
    """Return the versions that a LoRA could be for, without a model to try. Another family's LoRA has none."""
    layers = read_layers(source, _NETWORKS, LoraUse(source.shown, 1))
    # FLUX.1 and SD3 have CLIP too, so its layers only count in a LoRA that changes nothing else.
    telling = [layer for layer in layers if layer.network == UNET and not layer.name.startswith(BUNDLED)] or layers
    is_ours = any(_OF_SD.search(layer.module) for layer in telling)
    return _versions(source, layers, layers) if is_ours else set()


def _versions(source: Source, layers: list[LoraLayer], unplaced: list[LoraLayer]) -> set[Version]:
    """Return the versions that a LoRA could be for. `unplaced` are its layers that the model does not have."""
    for layer in layers:
        if layer.module.endswith(("attn2_to_k", "attn2_to_v")) and (version := TEXT_WIDTHS.get(layer.inputs)):
            return {version}
    if any(layer.network == SECOND_ENCODER for layer in layers) or any(_ONLY_SDXL.search(x.module) for x in unplaced):
        return {Version.SDXL}
    widths = {layer.inputs for layer in layers if layer.module.endswith(("_q_proj", "_fc1"))}
    if 1024 in widths:
        return {Version.SD2}
    versions = set(Version) - ({Version.SD2} if 768 in widths else set())
    # kohya numbers SDXL's text encoders, and leaves the others' unnumbered.
    if any(_NEVER_SDXL.search(x.module) for x in unplaced) or all(x.name.startswith("lora_te_") for x in layers):
        versions.remove(Version.SDXL)
    stated = _stated_version(source)
    return {stated} if stated and stated in versions else versions


def _stated_version(source: Source) -> Version | None:
    """Metadata is often copied from another file, so it only settles what the layers leave open."""
    metadata = source.file.metadata
    stated = metadata.get("ss_base_model_version") or metadata.get("modelspec.architecture", "")
    return next((version for starts, version in _STATED_VERSIONS if stated.startswith(starts)), None)
