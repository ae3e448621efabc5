"""Applies LoRAs to a model. The base weights stay as they are, inside expressions, so workers keep what they hold."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sdnet.families import lora_math
from sdnet.families.kinds import Kind, expect
from sdnet.families.lora_math import Layer
from sdnet.families.sd import names
from sdnet.families.sd.lora_layers import FIRST_ENCODER, SECOND_ENCODER, UNET, read_layers
from sdnet.families.sd.unet import UNet
from sdnet.families.sd.versions import TEXT_WIDTHS, Version, refuse_version
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.progress import Progress, silent
from sdnet.files.sources import Name, Source, open_part
from sdnet.networks import Clip
from sdnet.networks.layers import Weights
from sdnet_proto.errors import GraphError
from sdnet_proto.weights import Weight, random

if TYPE_CHECKING:
    from sdnet.families.sd.model import SdModel

log = logging.getLogger(__name__)

Network = TypeVar("Network", UNet, Clip)

_STATED_VERSIONS = (
    (("sdxl", "stable-diffusion-xl"), Version.SDXL),
    (("sd_v2", "stable-diffusion-v2"), Version.SD2),
    (("sd_v1", "stable-diffusion-v1"), Version.SD1),
)
_ONLY_SDXL = re.compile(r"transformer_blocks_[1-9]|^label_emb_|^add_embedding_")
_NEVER_SDXL = re.compile(r"^(down_blocks_0_attentions|up_blocks_3|input_blocks_[12]_1|output_blocks_(9|10|11))_")


@dataclass(frozen=True)
class LoraReport:
    path: Path
    strength: float
    applied: int  # weights changed
    skipped: tuple[str, ...]  # layers of the LoRA that found no target, each with the reason


def with_loras(model: SdModel, loras: Iterable[tuple[Name, float]], *, progress: Progress = silent) -> SdModel:
    """A new model; `model` is unchanged. Layers that did not apply are logged, and listed in `SdModel.loras`.

    A LoRA for another version, or one of which nothing applies, raises ModelError.
    """
    for name, strength in loras:
        if not math.isfinite(strength):
            raise ModelError(f"a LoRA's strength must be a number, not {strength}")
        model = _with_lora(model, open_part(name, "LoRA", "", progress), strength, progress)
    return model


def _with_lora(model: SdModel, source: Source, strength: float, progress: Progress) -> SdModel:
    expect(source.shown, source.file, Kind.LORA, model=f"{model.label} is {model.version}")
    layers = read_layers(source)
    encoders = dict(zip((FIRST_ENCODER, SECOND_ENCODER), model.text_encoders, strict=False))
    weights = {UNET: dict(model.unet.weights)} | {key: dict(encoder.weights) for key, encoder in encoders.items()}
    targets = _targets(model, weights)
    versions = _versions(source, layers, [layer for layer in layers if (layer.network, layer.module) not in targets])
    made_for = " or ".join(sorted(versions))
    if model.version not in versions:
        refuse_version(source.shown, Kind.LORA, made_for, model, "")

    usable: list[tuple[Layer, str]] = []
    skipped, misfits = [], 0
    for layer in layers:
        if (module := targets.get((layer.network, layer.module))) is None:
            if not _has_no_effect(layer, encoders.get(layer.network)):
                skipped.append(f"{quoted(layer.name)}: the model has no such layer")
            continue
        try:  # on made-up tensors, so that nothing is hashed for a LoRA that is then refused
            lora_math.check_roles(layer)
            _patch(layer, _stand_ins(layer), weights[layer.network], module, strength)
            usable.append((layer, module))
        except lora_math.Unusable as reason:
            misfits += isinstance(reason, lora_math.Misfit)
            skipped.append(f"{quoted(layer.name)}: {reason}")
        except GraphError as problem:
            raise ModelError(f"{source.shown} cannot be added: {problem}") from None

    if misfits and misfits >= len(usable) / 8:
        detail = f"{misfits} of its layers have other shapes"
        refuse_version(source.shown, Kind.LORA, made_for if len(versions) == 1 else None, model, detail)
    if not usable:
        why = skipped[0] if skipped else "it changes only layers that are never run"
        raise ModelError(f"nothing in {source.shown} applies to {model.label} ({model.version}): {why}")
    if skipped:
        log.warning(
            "%d of %d layers of %s did not apply, such as %s", len(skipped), len(layers), source.shown, skipped[0]
        )

    report = LoraReport(source.file.path, strength, len(usable), tuple(skipped))
    if strength == 0:
        return replace(model, loras=(*model.loras, report))
    tensors = {
        (i, role): t for i, (layer, _) in enumerate(usable) for role, t in layer.tensors.items() if role != "alpha"
    }
    stored = to_weights(tensors, progress)
    for index, (layer, module) in enumerate(usable):
        parts = {role: stored[index, role] for role in layer.tensors if role != "alpha"}
        weights[layer.network] |= _patch(layer, parts, weights[layer.network], module, strength)
    return replace(
        model,
        unet=_updated(model.unet, weights[UNET]),
        text_encoders=tuple(_updated(encoder, weights[key]) for key, encoder in encoders.items()),
        loras=(*model.loras, report),
    )


def _updated(network: Network, weights: Weights) -> Network:
    """A network that the LoRA leaves alone stays the same object, and so stays warm."""
    same = all(weight is network.weights[name] for name, weight in weights.items())
    return network if same else replace(network, weights=weights)


def _stand_ins(layer: Layer) -> dict[str, Weight]:
    try:
        return {role: random(tensor.shape, 0, 1) for role, tensor in layer.tensors.items() if role != "alpha"}
    except GraphError:
        raise lora_math.Unusable("one of its tensors is empty or too large") from None


def _patch(layer: Layer, parts: lora_math.Parts, weights: Weights, module: str, strength: float) -> dict[str, Weight]:
    changed = lora_math.patched(layer, parts, weights[f"{module}.weight"], weights.get(f"{module}.bias"), strength)
    return {f"{module}.{name}": weight for name, weight in changed.items()}


def _targets(model: SdModel, weights: dict[str, dict[str, Weight]]) -> dict[tuple[str, str], str]:
    """Each module by every name that a trainer might give it. kohya's underscores cannot be turned back into dots."""
    targets = {}
    ldm = names.ldm_prefixes(model.unet.config)
    for network, own in weights.items():
        for module in (name.removesuffix(".weight") for name in own if name.endswith(".weight")):
            for alias in (module, names.rename(module, ldm)) if network == UNET else (module,):
                targets[network, alias.replace(".", "_")] = module
    return targets


def _has_no_effect(layer: Layer, encoder: Clip | None) -> bool:
    """Trainers also adapt the end of a text encoder, which SD 2 and SDXL never read."""
    if encoder is None or encoder.config.default_skip == 1:
        return False
    return layer.module.startswith((f"encoder_layers_{encoder.config.layers}_", "final_layer_norm", "text_projection"))


def _versions(source: Source, layers: list[Layer], unplaced: list[Layer]) -> set[Version]:
    """Those that it could be for. `unplaced` are the layers that the model has no place for."""
    for layer in layers:
        if layer.module.endswith(("attn2_to_k", "attn2_to_v")) and (version := TEXT_WIDTHS.get(_inputs(layer))):
            return {version}
    if any(layer.network == SECOND_ENCODER for layer in layers) or any(_ONLY_SDXL.search(x.module) for x in unplaced):
        return {Version.SDXL}
    widths = {_inputs(layer) for layer in layers if layer.module.endswith(("_q_proj", "_fc1"))}
    if 1024 in widths:
        return {Version.SD2}
    versions = set(Version) - ({Version.SD2} if 768 in widths else set())
    # kohya numbers SDXL's text encoders, and leaves the others' unnumbered.
    if any(_NEVER_SDXL.search(x.module) for x in unplaced) or all(x.name.startswith("lora_te_") for x in layers):
        versions.remove(Version.SDXL)
    stated = _stated_version(source)
    return {stated} if stated and stated in versions else versions


def _inputs(layer: Layer) -> int:
    def columns(*roles: str) -> int:
        shapes = (layer.tensors[role].shape for role in roles if role in layer.tensors)
        return next((math.prod(shape[1:]) for shape in shapes), 0)

    kronecker = columns("lokr_w1", "lokr_w1_b") * columns("lokr_w2", "lokr_w2_b")
    return columns("down", "hada_w1_b", "difference") or kronecker


def _stated_version(source: Source) -> Version | None:
    """Metadata is often copied from another file, so it only settles what the layers leave open."""
    metadata = source.file.metadata
    stated = metadata.get("ss_base_model_version") or metadata.get("modelspec.architecture", "")
    return next((version for starts, version in _STATED_VERSIONS if stated.startswith(starts)), None)
