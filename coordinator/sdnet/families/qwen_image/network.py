"""Qwen-Image 2.1's transformer. Text and references never see the picture, so they are computed once for all steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.encoder import STATE_SCALE
from sdnet.families.dit.model import Dit
from sdnet.families.interface import DENOISER
from sdnet.networks.layers import Layers, as_grid, as_sequence
from sdnet.networks.transformer import (
    LATENT_LAYER,
    MODULATION_LAYER,
    STREAM_HEADROOM,
    TIME_WIDTH,
    feed_forward,
    linear,
    projected,
    query_key_value,
    time_embedding,
)
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.weights import from_array

EPSILON = 1e-6
BASE = 10000.0

ALIASES = Aliases(
    {
        **{name: name for name in ("img_in", "proj_out", "norm_out.linear")},
        **within("txt_in", "txt_in", {name: name for name in ("text_norm", "in_layer", "out_layer")}),
        **within("time_text_embed.timestep_embedder", "time_in", {"linear_1": "in_layer", "linear_2": "out_layer"}),
        **within("modulation", "modulation", {"1": "attention_scale attention_gate mlp_scale mlp_gate"}),
        **within(
            "transformer_blocks.#",
            "transformer_blocks.#",
            {
                **{f"attn.to_{name}": name for name in "qkv"},
                **{f"attn.norm_{name}": f"{name}_norm" for name in "qk"},
                "attn.to_qkv": "q k v",
                "attn.to_out.0": "out",
                "img_mlp.gate_up": "gate up",
                "img_mlp.gate_layer": "gate",
                "img_mlp.proj": "up",
                "img_mlp.out": "down",
            },
        ),
    }
)


@dataclass(frozen=True)
class QwenImageConfig:
    width: int = 4096
    hidden: int = 12288
    blocks: int = 32
    text_width: int = 4096
    channels: int = 64
    axes: tuple[int, ...] = (16, 56, 56)

    @property
    def heads(self) -> int:
        return self.width // sum(self.axes)


class _QwenStream:
    """Some tokens that are all at one time of the schedule. All blocks share their modulation."""

    def __init__(self, layers: Layers, config: QwenImageConfig, x: Value, angles: Value, waves: Value) -> None:
        b = layers.builder
        self._config = config
        self._angles = angles
        self.x = b.headroom(x, STREAM_HEADROOM)
        self.time = layers.silu(time_embedding(layers / "time_in", waves, config.width))

        def modulation(name: str) -> Value:
            return linear(layers / "modulation", name, self.time, config.width, MODULATION_LAYER)

        self._scales = [modulation("attention_scale"), modulation("mlp_scale")]
        gates = [modulation("attention_gate"), modulation("mlp_gate")]
        self._gates = [b.activation(gate, "tanh") for gate in gates]

    def _normed(self, half: int) -> Value:
        return self.x.builder.ada_norm(self.x, EPSILON, self._scales[half], centred=True)

    def query_key_value(self, block: Layers) -> tuple[Value, Value, Value]:
        return query_key_value(block, self._normed(0), self._angles, EPSILON)

    def advance(self, block: Layers, q: Value, k: Value, v: Value, visible: Value) -> None:
        b = block.builder
        config = self._config
        attended = b.attention(q, k, v, config.heads, visible=visible)
        self.x = b.gated_add(self.x, projected(block, "out", attended, config.width), self._gates[0])
        self.x = b.gated_add(self.x, feed_forward(block, self._normed(1), config.hidden), self._gates[1])


def qwen_image_graph(net: Dit[QwenImageConfig], rows: int, columns: int, batch: int, segments: Sequence[int]) -> Graph:
    """`segments` are the lengths of the prefix's parts: text and a reference in turn, and last the padded text."""
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    length = sum(segments)

    def stream(name: str, x: Value, waves: Value) -> _QwenStream:
        return _QwenStream(layers, config, x, b.input(name, (batch, x.shape.h, 1, sum(config.axes)), "job"), waves)

    latent = as_sequence(b.input("latent", (1, rows, columns, config.channels)))
    embedded = linear(layers, "img_in", latent, config.width, LATENT_LAYER)
    image = stream("angles", embedded, b.input("time", (1, 1, 1, TIME_WIDTH)))
    prefix = stream(
        "prefix_angles", _prefix(layers, config, batch, segments), b.input("zero", (1, 1, 1, TIME_WIDTH), "job")
    )
    causal = b.input("visible_prefix", (batch, length, 1, 2), "job")
    visible = b.input("visible", (batch, 1, 1, 2), "job")
    for index in range(config.blocks):
        b.begin_block()
        block = layers / "transformer_blocks" / index
        q, k, v = image.query_key_value(block)
        their_q, their_k, their_v = prefix.query_key_value(block)
        prefix.advance(block, their_q, their_k, their_v, causal)
        image.advance(block, q, b.stack(k, their_k), b.stack(v, their_v), visible)
    scale = linear(layers, "norm_out.linear", image.time, config.width, MODULATION_LAYER)
    y = linear(layers, "proj_out", b.ada_norm(image.x, EPSILON, scale, centred=True), config.channels, LATENT_LAYER)
    return b.finish(y=as_grid(y, columns))


def _prefix(layers: Layers, config: QwenImageConfig, batch: int, segments: Sequence[int]) -> Value:
    """The embedded text and references, interleaved as `segments` says."""
    b = layers.builder
    own = layers / "txt_in"
    text = b.affine(b.input("text", (batch, sum(segments[::2]), 1, config.text_width), "job"), STATE_SCALE)
    # The file stores this gain as an offset from 1.
    gain = own.weight("text_norm.weight", config.text_width) + from_array(np.ones(1))
    text = b.activation(linear(own, "in_layer", b.ada_norm(text, EPSILON, gain=gain), config.width), "gelu_tanh")
    sources = [projected(own, "out_layer", text, config.width)]
    if count := sum(segments[1::2]):
        references = b.input("references", (1, count, 1, config.channels), "job")
        sources.append(linear(layers, "img_in", references, config.width, LATENT_LAYER))
    parts = []
    taken = [0, 0]  # the tokens that have been used of the text, and of the references
    for index, length in enumerate(segments):
        parts.append(b.rows(sources[index % 2], taken[index % 2], length))
        taken[index % 2] += length
    return b.stack(*parts)
