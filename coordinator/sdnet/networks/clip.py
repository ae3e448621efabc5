"""CLIP's text encoder (Radford et al. 2021)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdnet.networks.layers import Layers, Weights
from sdnet_proto.errors import SdnetError
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder, Value

TOKEN_TABLE = "embeddings.token_embedding.weight"
POSITION_TABLE = "embeddings.position_embedding.weight"
END_TOKEN = 49407


@dataclass(frozen=True)
class ClipConfig:
    width: int
    heads: int
    layers: int  # those that are ever run
    hidden: int  # the width inside the feed-forward block
    activation: str = "quick_gelu"
    vocabulary: int = 49408
    positions: int = 77
    pad_token: int = END_TOKEN  # OpenCLIP's encoders are padded with 0
    default_skip: int = 1  # the clip skip that the UNet was trained with
    final_norm: bool = True  # SDXL reads the layer's output as it is
    projection: int = 0  # the width of the pooled output, if the UNet wants it

    def layers_to_run(self, clip_skip: int | None) -> int:
        """1 is the last layer and 2 the one before, as in A1111. Less than the model's default means the default."""
        default = self.layers - (self.default_skip - 1 if self.projection else 0)
        count = default - max(0, (clip_skip or 0) - self.default_skip)
        if count < 1:
            most = default + self.default_skip - 1
            raise SdnetError(f"a clip skip of {clip_skip} leaves no layer of this text encoder; use at most {most}")
        return count


@dataclass(frozen=True, eq=False)
class Clip:
    config: ClipConfig
    weights: Weights

    def embed(self, tokens: Sequence[int] | np.ndarray, vectors: Mapping[int, np.ndarray] | None = None) -> np.ndarray:
        """One chunk as `clip` takes it, (tokens, 1, width). `vectors` puts textual inversions at some positions."""
        table = evaluate(self.weights[TOKEN_TABLE])
        ids = np.asarray(tokens)
        if ids.min() < 0 or ids.max() >= self.config.vocabulary:
            raise SdnetError(f"this text encoder knows {self.config.vocabulary} tokens, so it cannot read the prompt")
        rows = table.take(ids).floats()
        for position, vector in (vectors or {}).items():
            rows[position] = vector
        return (rows + self._positions[: len(rows)])[:, None]

    @cached_property
    def _positions(self) -> np.ndarray:
        return evaluate(self.weights[POSITION_TABLE]).floats().copy()  # a copy, so that the file is not kept open


class ClipOutput(NamedTuple):
    hidden: Value  # (chunks, tokens, 1, width)
    pooled: Value | None  # (chunks, tokens, 1, projection): the caller takes the row of the first end token


def clip(b: Builder, net: Clip, x: Value, clip_skip: int | None = None) -> ClipOutput:
    """`x` is (chunks, tokens, 1, width), from `Clip.embed`."""
    config, layers = net.config, Layers(b, net.weights)
    wanted = config.layers_to_run(clip_skip)
    states = [x]
    for index in range(config.layers if config.projection else wanted):
        b.begin_block()
        layer = layers / "encoder.layers" / index
        states.append(encoder_layer(layer, states[-1], config.heads, config.hidden, config.activation, causal=True))

    hidden = layers.layer_norm("final_layer_norm", states[wanted]) if config.final_norm else states[wanted]
    if not config.projection:
        return ClipOutput(hidden, None)
    last = layers.layer_norm("final_layer_norm", states[-1])
    return ClipOutput(hidden, layers.linear("text_projection", last, config.projection, bias=False))


def encoder_layer(layers: Layers, x: Value, heads: int, hidden: int, activation: str, causal: bool = False) -> Value:
    """The image encoder is made of the same layers."""
    b, width = layers.builder, x.shape.c
    h = layers.layer_norm("layer_norm1", x)
    q, k, v = (layers.linear(f"self_attn.{name}_proj", h, width) for name in "qkv")
    x = layers.linear("self_attn.out_proj", b.attention(q, k, v, heads, causal), width) + x

    h = layers.linear("mlp.fc1", layers.layer_norm("layer_norm2", x), hidden)
    return layers.linear("mlp.fc2", b.activation(h, activation), width) + x
