"""Loads IP-Adapters (Ye et al. 2023): base, plus and FaceID. Each gives the UNet a few more tokens to attend to."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sdnet.families.binding import Binding, ModelPart, bind, hashed_weights, numbers_after
from sdnet.families.interface import FileKind
from sdnet.families.kinds import WHAT_RUNS, expect
from sdnet.families.sd.faceid_lora import LORA_TENSOR, inner_lora
from sdnet.families.sd.image_encoder import EncoderRequest, load_encoders
from sdnet.families.sd.ip_projector import (
    FACE_RESAMPLER,
    IDENTITY_LAYER,
    QUERIES,
    Projector,
    ProjectorConfig,
    bind_projector,
    projector_config,
)
from sdnet.families.sd.unet import UNetConfig
from sdnet.families.sd.versions import TEXT_WIDTHS, SdNetworks, Version, refuse_version
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Name, Source, open_part, telling_names
from sdnet.files.tensors import Tensors, under
from sdnet.networks.clip import ClipVision
from sdnet.networks.layers import Weights

log = logging.getLogger(__name__)

IDENTITY_WIDTH = 512  # of every embedding that the pipeline gives
_PROJECTOR, _ATTENTION = "image_proj.", "ip_adapter."
_WHAT_RUNS = WHAT_RUNS[FileKind.IP_ADAPTER]
# An unsupported variant is known by part of a tensor's name, and perhaps its last dimension. The first match counts.
_VARIANTS = (
    ("an IP-Adapter for FLUX", "double_blocks.", None),
    ("an IP-Adapter for FLUX", "to_k_ip.", 4096),
    ("an IP-Adapter for SD3", ".norm_ip.", None),
    ("an IP-Adapter for Kolors", f"{FACE_RESAMPLER}.norm_out.weight", 4096),
    ("a full-face IP-Adapter", "image_proj.proj.3.", None),
    ("InstantID or the unnormalised FaceID Portrait", "image_proj.proj_in.weight", 512),
    ("an IP-Adapter for Kolors", "image_proj.latents", 2048),
)


@dataclass(frozen=True, eq=False)
class IpAdapter:
    encoder: ClipVision | None  # Adapters that read one file share the object. FaceID has none unless it is Plus.
    projector: Projector
    attention: Weights  # to_k_ip and to_v_ip, under the names of the UNet's cross-attention layers
    lora: Source | None = None  # of FaceID, for the UNet's own attention layers


class _CheckedFile(NamedTuple):
    """An adapter that suits the model, and has not been hashed."""

    source: Source
    config: ProjectorConfig
    projector: Binding
    attention: Binding
    lora: Source | None


def load_ip_adapters(names: Sequence[Name], offered: Sequence[Name], model: SdNetworks) -> tuple[IpAdapter, ...]:
    """`offered` are image encoders. Files that do not suit `model` or each other raise ModelError."""
    checked = [_check(name, model) for name in names]
    requests = {i: EncoderRequest(each.source, need) for i, each in enumerate(checked) if (need := each.config.need)}
    encoders = dict(zip(requests, load_encoders(list(requests.values()), offered), strict=True))
    own_names = _attention_names(model.unet.config)
    adapters = []
    for index, each in enumerate(checked):
        projecting, attending = hashed_weights([each.projector, each.attention])
        attention = {own_names[name][0]: weight for name, weight in attending.items()}
        adapters.append(IpAdapter(encoders.get(index), Projector(each.config, projecting), attention, each.lora))
    return tuple(adapters)


def image_encoder_for(adapter: Source, offered: Sequence[Source]) -> Source | None:
    need = projector_config(_projector_part(adapter)).need
    return next(filter(need.is_met_by, offered), None) if need else None


def transformer_blocks(unet: UNetConfig) -> Iterator[tuple[str, int]]:
    """List each block's name and width in the order of the files, which is diffusers': down, up, middle."""
    blocks = {f"down_blocks.{index}": level for index, level in enumerate(unet.down)}
    blocks |= {f"up_blocks.{index}": level for index, level in enumerate(unet.up)}
    blocks |= {"mid_block": unet.middle} if unet.middle else {}
    for block, level in blocks.items():
        for position, depth in enumerate(level.depths):
            for index in range(depth):
                yield f"{block}.attentions.{position}.transformer_blocks.{index}", level.channels


def _attention_names(unet: UNetConfig) -> dict[str, tuple[str, int]]:
    """Give sdnet's name and the width for each of a file's names, which count the self-attention layers too."""
    return {
        f"{_ATTENTION}{2 * index + 1}.{role}": (f"{block}.attn2.{role}", channels)
        for index, (block, channels) in enumerate(transformer_blocks(unet))
        for role in ("to_k_ip.weight", "to_v_ip.weight")
    }


def _check(name: Name, model: SdNetworks) -> _CheckedFile:
    source = open_part(name, "IP-Adapter", "")
    unet = model.unet.config
    projector_part = _projector_part(source, f"{model.label} is {model.version}")
    part = ModelPart(f"the IP-Adapter {source.shown}", source.file.tensors)
    config = projector_config(projector_part)
    if mismatch := _mismatch(part, config, unet):
        refuse_version(source.shown, FileKind.IP_ADAPTER, TEXT_WIDTHS.get(config.text_width), model, mismatch)
    if config.identity and config.identity.width != IDENTITY_WIDTH:
        raise ModelError(f"{source.shown} does not read the {IDENTITY_WIDTH} numbers of ArcFace", remedy=_WHAT_RUNS)
    if config.identity and config.resampler:
        config = replace(config, shortcut=_is_second_plus(name, model.version))

    layout = {theirs: (width, config.text_width, 1, 1) for theirs, (_, width) in _attention_names(unet).items()}
    attention = bind(part, layout, lambda name: name.startswith(_PROJECTOR) or LORA_TENSOR.fullmatch(name))
    projector = bind_projector(projector_part, config)
    if unknown := attention.unexplained + projector.unexplained:
        raise ModelError(
            f"{source.shown} has layers of another IP-Adapter, such as {quoted(unknown[0])}", remedy=_WHAT_RUNS
        )
    lora = inner_lora(source, [block for block, _ in transformer_blocks(unet)])
    return _CheckedFile(source, config, projector, attention, lora)


def _is_second_plus(name: Name, version: Version) -> bool:
    """The two versions of FaceID Plus have the same tensors, so every tool goes by the file's name.

    The first was published only for SD 1.5, as ip-adapter-faceid-plus_sd15.bin.
    """
    stem = telling_names(name)[0]
    if version is Version.SDXL or "plus" not in stem.lower() or "v2" in stem.lower():
        return True
    log.info("%s is taken to be the first FaceID Plus, since its name does not say v2", stem)
    return False


def _projector_part(source: Source, model: str = "") -> ModelPart:
    expect(source.shown, source.file, FileKind.IP_ADAPTER, model=model)
    if variant := _variant(source.file.tensors):
        raise ModelError(f"{source.shown} is {variant}", remedy=_WHAT_RUNS)
    return ModelPart(f"the projector of {source.shown}", under(source.file.tensors, _PROJECTOR))


def _variant(tensors: Tensors) -> str | None:
    for variant, sign, width in _VARIANTS:
        if any(sign in name and (width is None or tensor.shape[-1:] == (width,)) for name, tensor in tensors.items()):
            return variant
    known = any(_PROJECTOR + name in tensors for name in ("proj.weight", QUERIES, IDENTITY_LAYER))
    return None if known else "an IP-Adapter that is not base, plus or FaceID"


def _mismatch(part: ModelPart, config: ProjectorConfig, unet: UNetConfig) -> str | None:
    if config.text_width != unet.text_width:
        return f"its tokens are {config.text_width} wide, and the model reads {unet.text_width}"
    numbers = numbers_after((name for name in part.tensors if "_ip." in name), _ATTENTION)
    theirs = [part.dim(f"{_ATTENTION}{number}.to_k_ip.weight") for number in numbers]
    ours = [channels for _, channels in transformer_blocks(unet)]
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} cross-attention layers, and the model {len(ours)}"
    return None if theirs == ours else "its cross-attention layers have other widths than the model's"
