"""Anima's transformer, which is Cosmos-Predict2's, and the adapter that makes Qwen3's states look like T5's to it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.model import Dit
from sdnet.families.interface import DENOISER
from sdnet.networks.layers import Layers, as_grid, as_sequence, packed, unpacked
from sdnet.networks.transformer import (
    LATENT_LAYER,
    MODULATION_LAYER,
    STREAM_HEADROOM,
    TOKEN_LAYER,
    Modulation,
    heads_normed,
    linear,
    projected,
    rms_norm,
    rotated,
)
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import DEFAULT_ROUNDING
from sdnet_proto.weights import from_array

EPSILON = 1e-6
TEXT_TOKENS = 512  # The denoiser attends to this many, of which those after the prompt are zeros.
TABLE = "adapter.embed.weight"

_ATTENTION = {
    **{f"{name}_proj to_{name}": name for name in "qkv"},
    **{f"{name}_norm norm_{name}": f"{name}_norm" for name in "qk"},
    "output_proj o_proj to_out.0": "out",
}
_BLOCK = {
    **within("self_attn attn1", "self", _ATTENTION),
    **within("cross_attn attn2", "cross", _ATTENTION),
    "mlp.layer1 ff.net.0.proj": "mlp.up",
    "mlp.layer2 ff.net.2": "mlp.down",
}
for _number, (_theirs, _ours) in enumerate({"self_attn": "self", "cross_attn": "cross", "mlp": "mlp"}.items(), 1):
    _BLOCK[f"adaln_modulation_{_theirs}.1 norm{_number}.linear_1"] = f"{_ours}.time"
    _BLOCK[f"adaln_modulation_{_theirs}.2 norm{_number}.linear_2"] = f"{_ours}.shift {_ours}.scale {_ours}.gate"
_ADAPTER_BLOCK = {
    **within("self_attn", "self", _ATTENTION),
    **within("cross_attn", "cross", _ATTENTION),
    **{"norm_self_attn": "self.norm", "norm_cross_attn": "cross.norm", "norm_mlp": "mlp.norm"},
    **{"mlp.0": "mlp.up", "mlp.2": "mlp.down"},
}
_ADAPTER = {**{name: name for name in ("embed", "out_proj", "norm")}, **within("blocks.#", "blocks.#", _ADAPTER_BLOCK)}
# The single file's names, and diffusers'.
ALIASES = Aliases(
    {
        "x_embedder.proj.1 patch_embed.proj": "img_in",
        "t_embedder.1.linear_1 time_embed.t_embedder.linear_1": "time.in_layer",
        "t_embedder.1.linear_2 time_embed.t_embedder.linear_2": "time.shift time.scale time.gate",
        "t_embedding_norm time_embed.norm": "time.norm",
        **within("blocks.# transformer_blocks.#", "blocks.#", _BLOCK),
        "final_layer.adaln_modulation.1 norm_out.linear_1": "last.time",
        "final_layer.adaln_modulation.2 norm_out.linear_2": "last.shift last.scale",
        "final_layer.linear proj_out": "last.linear",
        **within("llm_adapter text_conditioner", "adapter", _ADAPTER),
    }
)


@dataclass(frozen=True)
class AdapterConfig:
    width: int = 1024
    hidden: int = 4096
    blocks: int = 6
    head: int = 64


@dataclass(frozen=True)
class AnimaConfig:
    width: int = 2048
    hidden: int = 8192
    blocks: int = 28
    head: int = 128
    rank: int = 256  # of the modulations
    text_width: int = 1024  # the encoder's
    channels: int = 16
    extrapolation: tuple[float, ...] = (1.0, 4.0, 4.0)  # It stretches the rotary base of frames, rows and columns.
    adapter: AdapterConfig = AdapterConfig()


def adapted_text(b: Builder, net: Dit[AnimaConfig], states: Value) -> Value:
    """T5's tokens of the prompt attend to each other, and to the encoder's `states`. Both are padded alike."""
    config = net.config.adapter
    layers = Layers(b, net.weights) / "adapter"
    batch, tokens = states.shape[:2]
    x = b.headroom(b.input("t5_embeddings", (batch, tokens, 1, config.width)), 1)
    angles = b.input("adapter_angles", (1, tokens, 1, config.head))
    words, states_seen = (b.input(name, (batch, 1, 1, 2)) for name in ("t5_words", "words"))

    def attended(own: Layers, x: Value, source: Value, visible: Value) -> Value:
        q, k = (
            rotated(own, name, linear(own, name, y, config.width), angles, EPSILON, halves=True)
            for name, y in (("q", x), ("k", source))
        )
        v = linear(own, "v", source, config.width)
        return projected(own, "out", b.attention(q, k, v, config.width // config.head, visible=visible), config.width)

    for index in range(config.blocks):
        b.begin_block()
        block = layers / "blocks" / index
        h = rms_norm(block, "self.norm", x, EPSILON)
        x = attended(block / "self", h, h, words) + x
        x = attended(block / "cross", rms_norm(block, "cross.norm", x, EPSILON), states, states_seen) + x
        h = block.linear("mlp.up", rms_norm(block, "mlp.norm", x, EPSILON), config.hidden, rounding=TOKEN_LAYER)
        x = block.linear("mlp.down", b.headroom(b.activation(h, "gelu"), 1), config.width, rounding=TOKEN_LAYER) + x
    return rms_norm(layers, "norm", layers.linear("out_proj", x, config.width), EPSILON)


def anima_graph(net: Dit[AnimaConfig], rows: int, columns: int, batch: int) -> Graph:
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    width = config.width
    waves = b.input("time", (1, 1, 1, width))
    time = layers.silu(rms_norm(layers, "time.norm", waves, EPSILON))
    hidden = layers.silu(linear(layers, "time.in_layer", waves, width, DEFAULT_ROUNDING))
    shared = {name: linear(layers, f"time.{name}", hidden, width, MODULATION_LAYER) for name in Modulation._fields}

    def modulated(own: Layers, *names: str) -> list[Value]:
        """All blocks share one modulation, and each of their parts adds one of low rank to it."""
        low = linear(own, "time", time, config.rank, MODULATION_LAYER)
        return [linear(own, name, low, width, MODULATION_LAYER) + shared[name] for name in names]

    # The file's layer also reads a mask of padding after the latent's channels, which is all zeros for a picture.
    latent = as_sequence(packed(b.input("latent", (1, rows, columns, config.channels)), by_channel=True))
    embedder = layers.weight("img_in.weight", width, latent.shape.c + 4).transpose().rows(0, latent.shape.c).transpose()
    x = b.headroom(b.linear(latent, embedder, rounding=LATENT_LAYER), STREAM_HEADROOM)
    text = b.input("text", (batch, TEXT_TOKENS, 1, config.adapter.width), "job")
    angles = b.input("angles", (1, x.shape.h, 1, config.head), "job")
    # Rotating by these angles of zero norms each head of the queries, without the copies of `heads_normed`.
    no_turn = np.repeat([1.0, 0.0], config.head // 2)
    unturned = b.linear(angles, from_array(np.zeros((config.head, config.head))), from_array(no_turn), LATENT_LAYER)
    heads = width // config.head

    def self_attention(own: Layers, h: Value) -> Value:
        q, k = (rotated(own, name, linear(own, name, h, width), angles, EPSILON, halves=True) for name in "qk")
        return projected(own, "out", b.attention(q, k, linear(own, "v", h, width), heads), width)

    def cross_attention(own: Layers, h: Value) -> Value:
        q = rotated(own, "q", linear(own, "q", h, width), unturned, EPSILON, halves=True)
        k, v = (linear(own, name, text, width, DEFAULT_ROUNDING) for name in "kv")
        k = heads_normed(k, own.weight("k_norm.weight", config.head), EPSILON)
        return projected(own, "out", b.attention(q, k, v, heads), width)

    def mlp(own: Layers, h: Value) -> Value:
        return projected(own, "down", b.activation(linear(own, "up", h, config.hidden), "gelu"), width)

    for index in range(config.blocks):
        b.begin_block()
        for name, layer in {"self": self_attention, "cross": cross_attention, "mlp": mlp}.items():
            own = layers / "blocks" / index / name
            modulation = Modulation(*modulated(own, *Modulation._fields))
            x = b.gated_add(x, layer(own, modulation.normed(x)), modulation.gate)
    normed = b.ada_norm(x, EPSILON, *modulated(layers / "last", "scale", "shift"), centred=True)
    y = linear(layers, "last.linear", normed, 4 * config.channels, LATENT_LAYER)
    return b.finish(y=unpacked(as_grid(y, columns // 2), by_channel=False))
