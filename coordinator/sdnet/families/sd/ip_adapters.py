"""Loads an IP-Adapter for a model, and refuses the kinds that sdnet does not run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sdnet.families.binding import Binding, Part, bind, bind_network, numbers_after, warn_unexplained, weigh
from sdnet.families.kinds import WHAT_RUNS, Kind, expect
from sdnet.families.sd import graphs
from sdnet.families.sd.configs import HEAD_SIZE
from sdnet.families.sd.image_encoders import Need, bind_encoder, encoder_config, open_encoder
from sdnet.families.sd.ip_adapter import QUERIES, IpAdapter, Projector, ProjectorConfig, ResamplerConfig
from sdnet.families.sd.unet import UNetConfig
from sdnet.families.sd.versions import TEXT_WIDTHS, refuse_version
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Name, Source, open_part
from sdnet.files.tensors import Tensors, under
from sdnet.networks.clip_vision import ClipVision
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder

if TYPE_CHECKING:
    from sdnet.families.sd.model import SdModel

_PROJECTOR, _ATTENTION = "image_proj.", "ip_adapter."
_WHAT_RUNS = WHAT_RUNS[Kind.IP_ADAPTER]
_FACE_ID = "a FaceID IP-Adapter, which needs a face recognition model"
# Each is known by a part of a tensor's name, and the tensor's last dimension if that matters. The first match counts.
_VARIANTS = (
    ("an IP-Adapter for FLUX", "double_blocks.", None),
    ("an IP-Adapter for FLUX", "to_k_ip.", 4096),
    ("an IP-Adapter for SD3", ".norm_ip.", None),
    (_FACE_ID, "perceiver_resampler.", None),
    (_FACE_ID, "_lora.down.", None),
    ("a full-face IP-Adapter", "image_proj.proj.3.", None),
    (_FACE_ID, "image_proj.proj.0.weight", 512),
    ("InstantID, which needs a face recognition model", "image_proj.proj_in.weight", 512),
    ("an IP-Adapter for Kolors", "image_proj.latents", 2048),
)


def load_ip_adapter(name: Name, encoder: Name | None, model: SdModel) -> IpAdapter:
    """Each name is a file, a folder or a hub id. Files that do not suit `model` or each other raise ModelError."""
    source = open_part(name, "IP-Adapter", "")
    part = _part(source, f"{model.label} is {model.version}")
    config = _projector_config(part)
    if misfit := _misfit(part, config, model.unet.config):
        refuse_version(source.shown, Kind.IP_ADAPTER, TEXT_WIDTHS.get(config.text_width), model, misfit)

    # The files count the self-attention layers too, which have no weights in them.
    layout, own_names = {}, {}
    for index, (layer, channels) in enumerate(cross_attentions(model.unet.config)):
        for role in ("to_k_ip.weight", "to_v_ip.weight"):
            theirs = f"{_ATTENTION}{2 * index + 1}.{role}"
            layout[theirs], own_names[theirs] = (channels, config.text_width, 1, 1), f"{layer}.{role}"
    attention = bind(part, layout, lambda name: name.startswith(_PROJECTOR))
    projector = _bind_projector(Part(f"the projector of {source.shown}", under(part.tensors, _PROJECTOR)), config)
    if unknown := attention.unexplained + projector.unexplained:
        raise ModelError(f"{source.shown} has layers of another IP-Adapter, such as {quoted(unknown[0])}; {_WHAT_RUNS}")

    encoder_part = open_encoder(encoder, source, _need(config))
    vision = encoder_config(encoder_part, _need(config))
    binding = bind_encoder(encoder_part, vision)
    warn_unexplained(encoder_part.shown, binding.unexplained)
    seeing, projecting, attending = weigh([binding, projector, attention])
    return IpAdapter(
        ClipVision(vision, seeing),
        Projector(config, projecting),
        {own_names[name]: weight for name, weight in attending.items()},
    )


def image_encoder_for(adapter: Source, offered: Sequence[Source]) -> Source | None:
    return next(filter(_need(_projector_config(_part(adapter))).is_met_by, offered), None)


def cross_attentions(unet: UNetConfig) -> Iterator[tuple[str, int]]:
    """Each layer's name and width in the order of the files, which is that of diffusers' modules: down, up, middle."""
    blocks = {f"down_blocks.{index}": level for index, level in enumerate(unet.down)}
    blocks |= {f"up_blocks.{index}": level for index, level in enumerate(unet.up)}
    blocks |= {"mid_block": unet.middle} if unet.middle else {}
    for block, level in blocks.items():
        for position, depth in enumerate(level.depths):
            for index in range(depth):
                yield f"{block}.attentions.{position}.transformer_blocks.{index}.attn2", level.channels


def _part(source: Source, model: str = "") -> Part:
    expect(source.shown, source.file, Kind.IP_ADAPTER, model=model)
    if variant := _variant(source.file.tensors):
        raise ModelError(f"{source.shown} is {variant}; {_WHAT_RUNS}")
    return Part(f"the IP-Adapter {source.shown}", source.file.tensors)


def _variant(tensors: Tensors) -> str | None:
    for variant, sign, width in _VARIANTS:
        if any(sign in name and (width is None or tensor.shape[-1:] == (width,)) for name, tensor in tensors.items()):
            return variant
    known = f"{_PROJECTOR}proj.weight" in tensors or f"{_PROJECTOR}{QUERIES}" in tensors
    return None if known else "an IP-Adapter that is neither base nor plus"


def _projector_config(part: Part) -> ProjectorConfig:
    def side(name: str, axis: int = 0) -> int:
        return part.side(_PROJECTOR + name, axis)

    if _PROJECTOR + QUERIES not in part:
        width = side("norm.weight")
        return ProjectorConfig(side("proj.weight", 1), max(1, side("proj.weight") // width), width)
    inner = side("layers.0.0.to_q.weight")
    resampler = ResamplerConfig(
        width=side("proj_in.weight"),
        heads=max(1, inner // HEAD_SIZE),
        inner=inner,
        hidden=side("layers.0.1.1.weight"),
        layers=part.count(f"{_PROJECTOR}layers."),
    )
    return ProjectorConfig(side("proj_in.weight", 1), side(QUERIES, 1), side("proj_out.weight"), resampler)


def _need(config: ProjectorConfig) -> Need:
    return Need(config.resampler is not None, config.features)


def _misfit(part: Part, config: ProjectorConfig, unet: UNetConfig) -> str | None:
    if config.text_width != unet.text_width:
        return f"its tokens are {config.text_width} wide, and the UNet reads {unet.text_width}"
    theirs = [part.side(f"{_ATTENTION}{number}.to_k_ip.weight") for number in numbers_after(part.tensors, _ATTENTION)]
    ours = [channels for _, channels in cross_attentions(unet)]
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} cross-attention layers, and the UNet {len(ours)}"
    return None if theirs == ours else "its cross-attention layers have other widths than the UNet's"


def _bind_projector(part: Part, config: ProjectorConfig) -> Binding:
    def build(weights: Weights) -> None:
        if config.resampler:
            Layers(Builder(""), weights).weight(QUERIES, config.tokens, config.resampler.width)
        graphs.projector_graph(Projector(config, weights), 1)

    return bind_network(part, build, lambda name: False)
