"""The layers that the diffusion transformers and their language model share.

A block's layers are q, k, v and out, with q_norm and k_norm; and gate, up and down.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sdnet.files.tensors import StoredTensor
from sdnet.networks.layers import Layers, regrouped
from sdnet_proto.graph import Value
from sdnet_proto.ops import DEFAULT_ROUNDING, Rearrange, Rounding
from sdnet_proto.weights import Weight

TIME_WIDTH = 256
STREAM_HEADROOM = 16  # diffusers clamps the denoisers' residual streams in f16
_WEIGHTS_WIDTH = 64  # a usual size of a head, which every rotary kernel is quick at

# These marks say how much rounding each kind of layer allows.
# The wide layers that every token goes through are nearly all of the work. They are many, so their errors add up.
TOKEN_LAYER = Rounding(eight_bit="native", half_sums="short")
# A modulation would pass its error to every token, so its input is never rounded to 8 bits.
MODULATION_LAYER = Rounding(half_sums="short")
# The layers that read and write the latent are little work, and their error goes straight into the picture.
LATENT_LAYER = Rounding(half_sums="none")


def embedded(table: StoredTensor, tokens: ArrayLike) -> np.ndarray:
    """Looks up the tokens' embeddings, which stay in their file."""
    distinct, order = np.unique(tokens, return_inverse=True)
    return table.floats_of_rows(distinct.tolist())[order, None]


def weighted(x: Value, name: str) -> Value:
    """Multiplies each token by a number of its own. The input `name` comes from `token_weights`."""
    b = x.builder
    table = b.input(name, (*x.shape[:3], math.gcd(x.shape.c, _WEIGHTS_WIDTH)))
    return b.rotary(x, table, None, 1e-6, halves=True)


def token_weights(weights: np.ndarray, channels: int) -> np.ndarray:
    """A rotary table that scales tokens of so many channels and does not turn them. `weights` is (batch, tokens)."""
    cosines_and_sines = np.stack([weights, np.zeros_like(weights)], -1, dtype=np.float32)
    return cosines_and_sines[:, :, None].repeat(math.gcd(channels, _WEIGHTS_WIDTH) // 2, -1)


def linear(layers: Layers, name: str, x: Value, channels: int, rounding: Rounding = TOKEN_LAYER) -> Value:
    return layers.linear(name, x, channels, bias=False, rounding=rounding)


def rms_norm(layers: Layers, name: str, x: Value, epsilon: float, *scale: Value) -> Value:
    return layers.builder.ada_norm(x, epsilon, *scale, gain=layers.weight(f"{name}.weight", x.shape.c))


def rotated(layers: Layers, name: str, x: Value, angles: Value, epsilon: float, halves: bool = False) -> Value:
    """Norms each head of the queries or keys, and applies the rotary position embedding."""
    return layers.builder.rotary(x, angles, layers.weight(f"{name}_norm.weight", angles.shape.c), epsilon, halves)


def heads_normed(x: Value, gain: Weight, epsilon: float) -> Value:
    """Norms each head of queries or keys that have no positions."""
    apart = regrouped(x, 1, 1, x.shape.w * x.shape.c // gain.size)
    return regrouped(x.builder.ada_norm(apart, epsilon, gain=gain), 1, 1, x.shape.w)


def grouped_attention(q: Value, k: Value, v: Value, head: int, visible: Value) -> Value:
    """Grouped-query attention over a sequence, where all queries of a batch item see the same keys.

    The query heads that share a key become columns, so the keys and values are never repeated, and travel between the
    workers of a split as they are.
    """
    b = q.builder
    heads, group = k.shape.c // head, q.shape.c // k.shape.c
    as_columns = Rearrange((1, 1), group, k.shape.c, (1, group, heads, head), (0, head, group * head, 1))
    as_heads = Rearrange((1, 1), 1, q.shape.c, (1, heads, group, head), (0, head, k.shape.c, 1))
    return b.apply(as_heads, b.attention(b.apply(as_columns, q), k, v, heads, visible=visible))


def query_key_value(layers: Layers, x: Value, angles: Value, epsilon: float) -> tuple[Value, Value, Value]:
    q, k = (rotated(layers, name, linear(layers, name, x, x.shape.c), angles, epsilon) for name in "qk")
    return q, k, linear(layers, "v", x, x.shape.c)


def projected(layers: Layers, name: str, x: Value, channels: int, headroom: float = 1) -> Value:
    """The last layer of attention or of a feed-forward network, which is where f16 overflows."""
    return linear(layers, name, layers.builder.headroom(x, headroom), channels)


def swiglu(layers: Layers, x: Value, hidden: int) -> Value:
    return layers.builder.swiglu(linear(layers, "gate", x, hidden), linear(layers, "up", x, hidden))


def feed_forward(layers: Layers, x: Value, hidden: int, headroom: float = 1) -> Value:
    return projected(layers, "down", swiglu(layers, x, hidden), x.shape.c, headroom)


class Modulation(NamedTuple):
    """FLUX's modulation, with which the time shifts and scales a block's input and gates its output."""

    shift: Value
    scale: Value
    gate: Value

    def normed(self, x: Value) -> Value:
        return x.builder.ada_norm(x, 1e-6, self.scale, self.shift, centred=True)


def modulation(layers: Layers, time: Value) -> Modulation:
    return Modulation(*(linear(layers, name, time, time.shape.c, MODULATION_LAYER) for name in Modulation._fields))


def final_layer(layers: Layers, x: Value, time: Value, channels: int) -> Value:
    scale, shift = (linear(layers, name, time, x.shape.c, MODULATION_LAYER) for name in ("scale", "shift"))
    normed = layers.builder.ada_norm(x, 1e-6, scale, shift, centred=True)
    return linear(layers, "linear", normed, channels, LATENT_LAYER)


def time_embedding(layers: Layers, waves: Value, width: int) -> Value:
    hidden = layers.silu(linear(layers, "in_layer", waves, width, DEFAULT_ROUNDING))
    return linear(layers, "out_layer", hidden, width, MODULATION_LAYER)


def time_waves(time: float) -> np.ndarray:
    """The input of `time_embedding`, for a time from 0 to 1."""
    return angle_table(1000 * time * frequencies(TIME_WIDTH, 10000)[None])


def frequencies(channels: int, base: float) -> np.ndarray:
    return base ** -(np.arange(0, channels, 2) / channels)


def angle_table(angles: np.ndarray) -> np.ndarray:
    """Turns angles of shape (tokens, pairs) into the table that `Builder.rotary` reads."""
    return np.concatenate([np.cos(angles), np.sin(angles)], -1, dtype=np.float32)[None, :, None]


def axial_table(places: np.ndarray, axes: Sequence[int], base: float) -> np.ndarray:
    """The rotary table for `places`, which is (tokens, axes).

    `axes` gives each axis its number of a head's channels.
    """
    table = np.empty((len(places), 2, sum(axes) // 2), np.float32)
    start = 0
    for along, channels in zip(places.T, axes, strict=False):
        distinct, order = np.unique(along, return_inverse=True)  # a picture has far fewer rows than tokens
        own = angle_table(np.outer(distinct, frequencies(channels, base))).reshape(len(distinct), 2, -1)
        table[..., start : start + channels // 2] = own[order]
        start += channels // 2
    return table.reshape(1, len(places), 1, -1)


def grid(*axes: ArrayLike) -> np.ndarray:
    """Every combination of places on the axes, the last changing fastest."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
