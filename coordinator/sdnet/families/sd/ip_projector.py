"""An IP-Adapter's projector, which turns CLIP's view of a picture or ArcFace's of a face into a few tokens."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdnet.families.binding import Binding, ModelPart, bind_network
from sdnet.families.interface import IMAGE_ENCODER
from sdnet.families.sd.configs import HEAD_SIZE
from sdnet.families.sd.image_encoder import EncoderOutput
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder, Graph, Value

QUERIES = "latents"  # the learnt tokens of a plus adapter
IDENTITY_LAYER = "proj.0.weight"  # only FaceID has it
FACE_RESAMPLER = "perceiver_resampler"


@dataclass(frozen=True)
class ResamplerConfig:
    width: int
    heads: int
    inner: int  # the width of all heads together
    hidden: int  # the width inside the feed-forward block
    layers: int


@dataclass(frozen=True)
class IdentityConfig:
    width: int  # of ArcFace's embedding
    hidden: int


@dataclass(frozen=True)
class ProjectorConfig:
    """Base has neither a resampler nor an identity. Plus has the first, FaceID the second, and FaceID Plus both."""

    features: int  # the width of what it takes from the image encoder, or 0 if it needs none
    tokens: int  # the number that it gives for each picture
    text_width: int
    resampler: ResamplerConfig | None = None  # it reads every token's state, and not one embedding
    identity: IdentityConfig | None = None
    shortcut: bool = False  # FaceID Plus v2 adds the identity's tokens to the resampler's

    @property
    def need(self) -> EncoderOutput | None:
        return EncoderOutput(self.resampler is not None, self.features) if self.features else None


@dataclass(frozen=True, eq=False)
class Projector:
    config: ProjectorConfig
    weights: Weights

    def learnt_inputs(self) -> dict[str, np.ndarray]:
        if QUERIES not in self.weights:
            return {}
        return {"queries": evaluate(self.weights[QUERIES]).floats()[None, :, None].copy()}


def projector_graph(net: Projector, states: int) -> Graph:
    """The tokens of one picture, as (1, tokens, 1, text_width). `states` counts the image encoder's tokens."""
    b = Builder(IMAGE_ENCODER)
    config = net.config
    layers = Layers(b, net.weights)
    all_tokens = config.tokens * config.text_width

    if config.identity:
        identity = b.input("identity", (1, 1, 1, config.identity.width))
        hidden = b.activation(layers.linear("proj.0", identity, config.identity.hidden), "gelu")
        x = _as_tokens(layers, layers.linear("proj.2", hidden, all_tokens), config.text_width)
    elif config.resampler:
        x = b.input("queries", (1, config.tokens, 1, config.resampler.width))
    else:
        embedding = b.input("features", (1, 1, 1, config.features))
        x = _as_tokens(layers, layers.linear("proj", embedding, all_tokens), config.text_width)
    if config.resampler is None:
        return b.finish(y=x)

    features = b.input("features", (1, states, 1, config.features))
    resampler = layers / FACE_RESAMPLER if config.identity else layers
    y = _resample(resampler, config.resampler, features, x, config.text_width)
    return b.finish(y=y + x if config.shortcut else y)


def _as_tokens(layers: Layers, x: Value, width: int) -> Value:
    b = layers.builder
    return layers.layer_norm("norm", b.stack(*(b.slice(x, start, width) for start in range(0, x.shape.c, width))))


def _resample(layers: Layers, config: ResamplerConfig, states: Value, queries: Value, text_width: int) -> Value:
    """In this Perceiver resampler, `queries` attend to the states and to each other."""
    b = layers.builder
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
    return layers.layer_norm("norm_out", layers.linear("proj_out", x, text_width))


def projector_config(part: ModelPart) -> ProjectorConfig:
    """No tensor tells whether it has the shortcut."""
    if QUERIES in part:
        resampler = _resampler_config(part, "")
        return ProjectorConfig(
            part.dim("proj_in.weight", 1), part.dim(QUERIES, 1), part.dim("proj_out.weight"), resampler
        )
    width = part.dim("norm.weight")
    if IDENTITY_LAYER not in part:
        return ProjectorConfig(part.dim("proj.weight", 1), _count_tokens(part, "proj.weight", width), width)

    identity = IdentityConfig(part.dim(IDENTITY_LAYER, 1), part.dim(IDENTITY_LAYER))
    tokens = _count_tokens(part, "proj.2.weight", width)
    prefix = f"{FACE_RESAMPLER}."
    if not any(name.startswith(prefix) for name in part.tensors):
        return ProjectorConfig(0, tokens, width, identity=identity)
    features = part.dim(f"{prefix}proj_in.weight", 1)
    return ProjectorConfig(features, tokens, width, _resampler_config(part, prefix), identity)


def _count_tokens(part: ModelPart, layer: str, width: int) -> int:
    return max(1, part.dim(layer) // width)


def _resampler_config(part: ModelPart, prefix: str) -> ResamplerConfig:
    inner = part.dim(f"{prefix}layers.0.0.to_q.weight")
    return ResamplerConfig(
        width=part.dim(f"{prefix}proj_in.weight"),
        heads=max(1, inner // HEAD_SIZE),
        inner=inner,
        hidden=part.dim(f"{prefix}layers.0.1.1.weight"),
        layers=part.count(f"{prefix}layers."),
    )


def bind_projector(part: ModelPart, config: ProjectorConfig) -> Binding:
    def build(weights: Weights) -> None:
        if config.resampler and not config.identity:
            Layers(Builder(""), weights).weight(QUERIES, config.tokens, config.resampler.width)
        projector_graph(Projector(config, weights), 1)

    return bind_network(part, build, lambda name: False)
