"""IP-Adapter (Ye et al. 2023): turns what CLIP sees in a picture into a few tokens that the UNet attends to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from sdnet.networks.clip_vision import ClipVision
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder, Value

QUERIES = "latents"  # the resampler's learnt tokens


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
    tokens: int  # that it gives for each picture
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
    """The base adapter's tokens, side by side in the channels so that the oldest workers can make them."""
    layers, tokens, width = Layers(b, net.weights), net.config.tokens, net.config.text_width
    x = layers.linear("proj", embedding, tokens * width)
    return reduce(b.concat, [layers.layer_norm("norm", b.slice(x, index * width, width)) for index in range(tokens)])


def resample(b: Builder, net: Projector, states: Value, queries: Value) -> Value:
    """The plus adapter's tokens, by a Perceiver resampler: `queries` attend to the states and to each other."""
    config, layers = net.config.resampler, Layers(b, net.weights)
    assert config is not None
    states, x = layers.linear("proj_in", states, config.width), queries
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
