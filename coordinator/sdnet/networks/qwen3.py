"""The Qwen3 language model (Yang et al. 2025), as far as a text encoder needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sdnet.files.tensors import StoredTensor
from sdnet.networks.layers import Layers, Weights, heads_repeated
from sdnet.networks.transformer import (
    TOKEN_LAYER,
    angle_table,
    embedded,
    feed_forward,
    frequencies,
    linear,
    projected,
    rms_norm,
    rotated,
)
from sdnet_proto.graph import Builder, Value
from sdnet_proto.ops import DEFAULT_ROUNDING, Rounding


@dataclass(frozen=True)
class Qwen3Config:
    width: int
    layers: int  # those that are ever run
    hidden: int
    heads: int = 32
    key_heads: int = 8
    head: int = 128
    base: float = 1e6
    epsilon: float = 1e-6
    head_norms: bool = True  # without them it is Llama
    final_norm: bool = False  # the last state is the model's output, which is normed
    sections: tuple[int, ...] = (24, 20, 20)  # Qwen3-VL: the pairs that turn with a picture's frame, row and column


@dataclass(frozen=True, eq=False)
class Qwen3:
    config: Qwen3Config
    weights: Weights
    table: StoredTensor | None = None  # the token embeddings, which stay in their file

    def embed(self, tokens: ArrayLike) -> np.ndarray:
        assert self.table is not None
        return embedded(self.table, tokens)

    def angles(self, places: np.ndarray) -> np.ndarray:
        """The rotary table for `places`, which is (tokens, 3). A word has the same place on all three axes."""
        pairs = np.arange(self.config.head // 2)
        axes = np.where(pairs // 3 < np.take(self.config.sections, pairs % 3), pairs % 3, 0)
        return angle_table(places[:, axes] * frequencies(self.config.head, self.config.base))


def qwen3(
    b: Builder, net: Qwen3, x: Value, angles: Value, visible: Value, additions: Sequence[Value] = ()
) -> list[Value]:
    """The input and each layer's output. `additions` are a vision tower's features, for the first layers' outputs."""
    states = [x]
    for index in range(net.config.layers):
        b.begin_block()
        x = _layer(Layers(b, net.weights) / "layers" / index, net.config, x, angles, visible)
        x = x + additions[index] if index < len(additions) else x
        states.append(x)
    if net.config.final_norm:
        states[-1] = rms_norm(Layers(b, net.weights), "norm", x, net.config.epsilon)
    return states


def _layer(layers: Layers, config: Qwen3Config, x: Value, angles: Value, visible: Value) -> Value:
    b = layers.builder
    h = rms_norm(layers, "input_norm", x, config.epsilon)

    def with_positions(name: str, heads: int, rounding: Rounding) -> Value:
        y = linear(layers, name, h, heads * config.head, rounding)
        if config.head_norms:
            return rotated(layers, name, y, angles, config.epsilon, halves=True)
        return b.rotary(y, angles, None, config.epsilon, halves=True)

    # Several query heads share each key and value, so these two layers are little work and are not rounded to 8 bits.
    q = with_positions("q", config.heads, TOKEN_LAYER)
    k = with_positions("k", config.key_heads, DEFAULT_ROUNDING)
    v = linear(layers, "v", h, config.key_heads * config.head, DEFAULT_ROUNDING)
    k, v = (heads_repeated(each, config.head, config.heads // config.key_heads) for each in (k, v))
    x = projected(layers, "out", b.attention(q, k, v, config.heads, visible=visible), config.width) + x
    return feed_forward(layers, rms_norm(layers, "post_norm", x, config.epsilon), config.hidden) + x
