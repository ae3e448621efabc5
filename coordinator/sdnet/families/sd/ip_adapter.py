"""IP-Adapter (Ye et al. 2023), which turns CLIP's view of a picture into a few tokens that the UNet attends to.

This file has its networks, runs them, and loads the base and plus variants.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from PIL.Image import Image

from sdnet.families.binding import (
    Binding,
    ModelPart,
    bind,
    bind_network,
    hashed_weights,
    numbers_after,
    warn_unexplained,
)
from sdnet.families.interface import IMAGE_ENCODER, FileKind
from sdnet.families.kinds import WHAT_RUNS, expect
from sdnet.families.sd.configs import HEAD_SIZE
from sdnet.families.sd.image_encoder import EncoderOutput, bind_encoder, encoder_config, image_graph, open_encoder
from sdnet.families.sd.unet import UNetConfig
from sdnet.families.sd.versions import TEXT_WIDTHS, SdNetworks, refuse_version
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Name, Source, open_part
from sdnet.files.tensors import Tensors, under
from sdnet.networks.clip import ClipVision
from sdnet.networks.layers import Layers, Weights
from sdnet.runs import Arrays, Blueprint, Phase, PhaseKind, Run, Runner
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.halves import widened

QUERIES = "latents"  # the resampler's learnt tokens

_PROJECTOR, _ATTENTION = "image_proj.", "ip_adapter."
_WHAT_RUNS = WHAT_RUNS[FileKind.IP_ADAPTER]
_FACE_ID = "a FaceID IP-Adapter, which needs a face recognition model"
# An unsupported variant is known by part of a tensor's name, and perhaps its last dimension. The first match counts.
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


@dataclass(frozen=True)
class ResamplerConfig:
    width: int
    heads: int
    inner: int  # the width of all heads together
    hidden: int  # the width inside the feed-forward block
    layers: int


@dataclass(frozen=True)
class ProjectorConfig:
    features: int  # the width of what it takes from the image encoder
    tokens: int  # the number that it gives for each picture
    text_width: int
    resampler: ResamplerConfig | None = None  # plus, which reads every token's state and not one embedding


@dataclass(frozen=True, eq=False)
class Projector:
    config: ProjectorConfig
    weights: Weights


@dataclass(frozen=True, eq=False)
class IpAdapter:
    encoder: ClipVision
    projector: Projector
    attention: Weights  # to_k_ip and to_v_ip, under the names of the UNet's cross-attention layers


def project(b: Builder, net: Projector, embedding: Value) -> Value:
    """Return the base adapter's tokens, joined by channel."""
    layers = Layers(b, net.weights)
    tokens = net.config.tokens
    width = net.config.text_width
    x = layers.linear("proj", embedding, tokens * width)
    return reduce(b.concat, [layers.layer_norm("norm", b.slice(x, index * width, width)) for index in range(tokens)])


def resample(b: Builder, net: Projector, states: Value, queries: Value) -> Value:
    """Return the plus adapter's tokens. In this Perceiver resampler, `queries` attend to the states and each other."""
    config = net.config.resampler
    layers = Layers(b, net.weights)
    assert config is not None
    states = layers.linear("proj_in", states, config.width)
    x = queries
    for index in range(config.layers):
        b.begin_block()
        attention, feed_forward = (layers / "layers" / index / half for half in (0, 1))
        h = attention.layer_norm("norm2", x)
        both = attention.linear(
            "to_kv", b.stack(attention.layer_norm("norm1", states), h), 2 * config.inner, bias=False
        )
        k, v = (b.slice(both, start, config.inner) for start in (0, config.inner))
        h = b.attention(attention.linear("to_q", h, config.inner, bias=False), k, v, config.heads)
        x = attention.linear("to_out", h, config.width, bias=False) + x

        h = feed_forward.linear("1", feed_forward.layer_norm("0", x), config.hidden, bias=False)
        x = feed_forward.linear("3", b.activation(h, "gelu"), config.width, bias=False) + x
    return layers.layer_norm("norm_out", layers.linear("proj_out", x, net.config.text_width))


def projector_graph(net: Projector, states: int) -> Graph:
    """`states` counts the image encoder's tokens."""
    b = Builder(IMAGE_ENCODER)
    config = net.config
    if config.resampler is None:
        return b.finish(y=project(b, net, b.input("features", (1, 1, 1, config.features))))
    features = b.input("features", (1, states, 1, config.features))
    return b.finish(y=resample(b, net, features, b.input("queries", (1, config.tokens, 1, config.resampler.width))))


def image_runs(adapter: IpAdapter, pictures: int, guided: bool) -> list[Run]:
    """List the runs of `encode_pictures`. Each takes one picture, so the same two graphs serve any number."""
    encoding, projecting = _encoder_and_projector_runs(adapter)
    blank_encoded = guided and adapter.projector.config.resampler is not None
    return [encoding] * (pictures + blank_encoded) + [projecting] * (pictures + guided)


def encode_pictures(adapter: IpAdapter, pictures: Sequence[Image], guided: bool, run: Runner) -> np.ndarray:
    """Return the image prompt as (batch, the tokens of all pictures, 1, text_width).

    The negative half is what the adapter was trained to see as no picture: an embedding of zeros for base, and the
    states of a blank picture for plus.
    """
    encoding, projecting = _encoder_and_projector_runs(adapter)
    encoder = adapter.encoder
    config = adapter.projector.config
    positions = encoder.positions()

    def result(graph: Run, inputs: Arrays) -> np.ndarray:
        return widened(run(Phase(PhaseKind.TEXT, (graph,)), inputs)["y"])

    def encoded(picture: Image | None) -> np.ndarray:
        return result(encoding, {"patches": encoder.patches(picture), "positions": positions})

    if config.resampler:
        features = [encoded(picture) for picture in pictures]
        if guided:
            features.append(encoded(None))
        learnt = {"queries": evaluate(adapter.projector.weights[QUERIES]).floats()[None, :, None].copy()}
    else:
        features = [encoded(picture)[:, :1] for picture in pictures]
        learnt = {}
        if guided:
            features.append(np.zeros_like(features[0]))
    shape = (1, config.tokens, 1, config.text_width)
    tokens = [result(projecting, {"features": each, **learnt}).reshape(shape) for each in features]
    halves = [[tokens[-1]] * len(pictures), tokens[:-1]] if guided else [tokens]
    return np.concatenate([np.concatenate(half, axis=1) for half in halves])


def _encoder_and_projector_runs(adapter: IpAdapter) -> tuple[Run, Run]:
    return (
        Run(IMAGE_ENCODER, Blueprint(image_graph, (adapter.encoder,))),
        Run(IMAGE_ENCODER, Blueprint(projector_graph, (adapter.projector, adapter.encoder.config.tokens))),
    )


def load_ip_adapter(name: Name, encoder: Name | None, model: SdNetworks) -> IpAdapter:
    """Each name is a file, a folder or a hub id. Files that do not suit `model` or each other raise ModelError."""
    source = open_part(name, "IP-Adapter", "")
    part = _part(source, f"{model.label} is {model.version}")
    config = _projector_config(part)
    if mismatch := _mismatch(part, config, model.unet.config):
        refuse_version(source.shown, FileKind.IP_ADAPTER, TEXT_WIDTHS.get(config.text_width), model, mismatch)

    # The files count the self-attention layers too, which have no weights in them.
    layout, own_names = {}, {}
    for index, (layer, channels) in enumerate(cross_attentions(model.unet.config)):
        for role in ("to_k_ip.weight", "to_v_ip.weight"):
            theirs = f"{_ATTENTION}{2 * index + 1}.{role}"
            layout[theirs] = (channels, config.text_width, 1, 1)
            own_names[theirs] = f"{layer}.{role}"
    attention = bind(part, layout, lambda name: name.startswith(_PROJECTOR))
    projector = _bind_projector(ModelPart(f"the projector of {source.shown}", under(part.tensors, _PROJECTOR)), config)
    if unknown := attention.unexplained + projector.unexplained:
        raise ModelError(
            f"{source.shown} has layers of another IP-Adapter, such as {quoted(unknown[0])}", remedy=_WHAT_RUNS
        )

    encoder_part = open_encoder(encoder, source, _need(config))
    vision = encoder_config(encoder_part, _need(config))
    binding = bind_encoder(encoder_part, vision)
    warn_unexplained(encoder_part.shown, binding.unexplained)
    seeing, projecting, attending = hashed_weights([binding, projector, attention])
    return IpAdapter(
        ClipVision(vision, seeing),
        Projector(config, projecting),
        {own_names[name]: weight for name, weight in attending.items()},
    )


def image_encoder_for(adapter: Source, offered: Sequence[Source]) -> Source | None:
    return next(filter(_need(_projector_config(_part(adapter))).is_met_by, offered), None)


def cross_attentions(unet: UNetConfig) -> Iterator[tuple[str, int]]:
    """List each layer's name and width in the order of the files, which is diffusers': down, up, middle."""
    blocks = {f"down_blocks.{index}": level for index, level in enumerate(unet.down)}
    blocks |= {f"up_blocks.{index}": level for index, level in enumerate(unet.up)}
    blocks |= {"mid_block": unet.middle} if unet.middle else {}
    for block, level in blocks.items():
        for position, depth in enumerate(level.depths):
            for index in range(depth):
                yield f"{block}.attentions.{position}.transformer_blocks.{index}.attn2", level.channels


def _part(source: Source, model: str = "") -> ModelPart:
    expect(source.shown, source.file, FileKind.IP_ADAPTER, model=model)
    if variant := _variant(source.file.tensors):
        raise ModelError(f"{source.shown} is {variant}", remedy=_WHAT_RUNS)
    return ModelPart(f"the IP-Adapter {source.shown}", source.file.tensors)


def _variant(tensors: Tensors) -> str | None:
    for variant, sign, width in _VARIANTS:
        if any(sign in name and (width is None or tensor.shape[-1:] == (width,)) for name, tensor in tensors.items()):
            return variant
    known = f"{_PROJECTOR}proj.weight" in tensors or f"{_PROJECTOR}{QUERIES}" in tensors
    return None if known else "an IP-Adapter that is neither base nor plus"


def _projector_config(part: ModelPart) -> ProjectorConfig:
    def dim(name: str, axis: int = 0) -> int:
        return part.dim(_PROJECTOR + name, axis)

    if _PROJECTOR + QUERIES not in part:
        width = dim("norm.weight")
        return ProjectorConfig(dim("proj.weight", 1), max(1, dim("proj.weight") // width), width)
    inner = dim("layers.0.0.to_q.weight")
    resampler = ResamplerConfig(
        width=dim("proj_in.weight"),
        heads=max(1, inner // HEAD_SIZE),
        inner=inner,
        hidden=dim("layers.0.1.1.weight"),
        layers=part.count(f"{_PROJECTOR}layers."),
    )
    return ProjectorConfig(dim("proj_in.weight", 1), dim(QUERIES, 1), dim("proj_out.weight"), resampler)


def _need(config: ProjectorConfig) -> EncoderOutput:
    return EncoderOutput(config.resampler is not None, config.features)


def _mismatch(part: ModelPart, config: ProjectorConfig, unet: UNetConfig) -> str | None:
    if config.text_width != unet.text_width:
        return f"its tokens are {config.text_width} wide, and the model reads {unet.text_width}"
    theirs = [part.dim(f"{_ATTENTION}{number}.to_k_ip.weight") for number in numbers_after(part.tensors, _ATTENTION)]
    ours = [channels for _, channels in cross_attentions(unet)]
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} cross-attention layers, and the model {len(ours)}"
    return None if theirs == ours else "its cross-attention layers have other widths than the model's"


def _bind_projector(part: ModelPart, config: ProjectorConfig) -> Binding:
    def build(weights: Weights) -> None:
        if config.resampler:
            Layers(Builder(""), weights).weight(QUERIES, config.tokens, config.resampler.width)
        projector_graph(Projector(config, weights), 1)

    return bind_network(part, build, lambda name: False)
