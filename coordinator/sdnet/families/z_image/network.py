"""Z-Image's transformer: picture and text are refined apart, and then share every block."""

from __future__ import annotations

from dataclasses import dataclass

from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.encoder import STATE_SCALE
from sdnet.families.dit.model import Dit
from sdnet.families.interface import DENOISER
from sdnet.networks.layers import Layers, as_grid, as_sequence, packed, unpacked
from sdnet.networks.transformer import (
    LATENT_LAYER,
    TIME_WIDTH,
    TOKEN_LAYER,
    feed_forward,
    projected,
    query_key_value,
    rms_norm,
)
from sdnet_proto.graph import Builder, Graph, Value

EPSILON = 1e-5
MULTIPLE = 32  # learnt tokens pad both sequences to it
# Both outputs overflow f16 in the published model. A norm follows each, so scaling costs nothing.
ATTENTION_HEADROOM, FEED_FORWARD_HEADROOM = 16, 128

_BLOCK = {
    "attention.qkv attention.to_qkv": "q k v",
    **{f"attention.to_{name}": name for name in "qkv"},
    "attention.q_norm attention.norm_q": "q_norm",
    "attention.k_norm attention.norm_k": "k_norm",
    "attention.out attention.to_out.0": "out",
    "feed_forward.w1": "gate",
    "feed_forward.w3": "up",
    "feed_forward.w2": "down",
    "adaLN_modulation.0": "attention_scale attention_gate ffn_scale ffn_gate",
    **{name: name for name in ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")},
}
# The single file's names, and diffusers'.
ALIASES = Aliases(
    {
        **{name: name for name in ("cap_embedder.0", "cap_embedder.1", "t_embedder.mlp.0", "t_embedder.mlp.2")},
        **{name: name for name in ("cap_pad_token", "x_pad_token")},
        "x_embedder all_x_embedder.2-1": "x_embedder",
        **within("final_layer all_final_layer.2-1", "final_layer", {"linear": "linear", "adaLN_modulation.1": "scale"}),
        **within("layers.#", "layers.#", _BLOCK),
        **within("noise_refiner.#", "noise_refiner.#", _BLOCK),
        **within("context_refiner.#", "context_refiner.#", _BLOCK),
    }
)


@dataclass(frozen=True)
class ZImageConfig:
    width: int = 3840
    hidden: int = 10240
    blocks: int = 30
    refiners: int = 2
    text_width: int = 2560
    channels: int = 16
    time_widths: tuple[int, int] = (1024, 256)
    axes: tuple[int, ...] = (32, 48, 48)
    base: float = 256.0

    @property
    def heads(self) -> int:
        return self.width // sum(self.axes)


def z_image_graph(net: Dit[ZImageConfig], rows: int, columns: int, batch: int, tokens: int, uneven: bool) -> Graph:
    """The sequence is the picture and then the text. With `uneven` prompts, the shorter one's end is hidden."""
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    width = config.width
    patches = rows * columns // 4
    time = layers.silu(layers.linear("t_embedder.mlp.0", b.input("time", (1, 1, 1, TIME_WIDTH)), config.time_widths[0]))
    time = layers.linear("t_embedder.mlp.2", time, config.time_widths[1])

    latent = b.input("latent", (1, rows, columns, config.channels))
    image = layers.linear("x_embedder", as_sequence(packed(latent, by_channel=False)), width, rounding=LATENT_LAYER)
    if extra := -patches % MULTIPLE:
        ones = b.input("ones", (1, extra, 1, 1), "job")
        image = b.stack(image, b.linear(ones, layers.weight("x_pad_token", width, 1), rounding=LATENT_LAYER))
    text = b.affine(b.input("text", (batch, tokens, 1, config.text_width), "job"), STATE_SCALE)
    text = layers.linear(
        "cap_embedder.1", rms_norm(layers, "cap_embedder.0", text, EPSILON), width, rounding=TOKEN_LAYER
    )
    # A padding token comes in as zeros, which the embedder turns into its bias. This swaps that for the learnt token.
    pad_token = layers.weight("cap_pad_token", width, 1)
    to_pad = pad_token + layers.weight("cap_embedder.1.bias", width).reshape(width, 1).scale(-1)
    text = b.linear(b.input("padding", (batch, tokens, 1, 1), "job"), to_pad, rounding=LATENT_LAYER) + text

    angles = b.input("angles", (batch if uneven else 1, image.shape.h + tokens, 1, sum(config.axes)), "job")
    image_angles = b.rows(angles, 0, image.shape.h)
    text_angles = b.rows(angles, image.shape.h, tokens)
    words, both = (b.input(name, (batch, 1, 1, 2), "job") if uneven else None for name in ("visible_text", "visible"))
    for index in range(config.refiners):
        b.begin_block()
        image = _block(layers / "noise_refiner" / index, config, image, image_angles, time, None)
        b.begin_block()
        text = _block(layers / "context_refiner" / index, config, text, text_angles, None, words)
    x = b.stack(image, text)
    for index in range(config.blocks):
        b.begin_block()
        x = _block(layers / "layers" / index, config, x, angles, time, both)
    scale = layers.linear("final_layer.scale", layers.silu(time), width)
    normed = b.ada_norm(b.rows(x, 0, patches), 1e-6, scale, centred=True)
    y = layers.linear("final_layer.linear", normed, 4 * config.channels, rounding=LATENT_LAYER)
    return b.finish(y=b.affine(unpacked(as_grid(y, columns // 2), by_channel=False), -1))


def _block(
    layers: Layers, config: ZImageConfig, x: Value, angles: Value, time: Value | None, visible: Value | None
) -> Value:
    b = layers.builder

    def before(name: str, x: Value) -> Value:
        scale = [layers.linear(f"{name}_scale", time, config.width)] if time else []
        return rms_norm(layers, f"{name}_norm1", x, EPSILON, *scale)

    def added(name: str, x: Value, y: Value) -> Value:
        y = rms_norm(layers, f"{name}_norm2", y, EPSILON)
        if time is None:
            return x + y
        gate = b.activation(layers.linear(f"{name}_gate", time, config.width), "tanh")
        return b.gated_add(x, y, gate)

    q, k, v = query_key_value(layers, before("attention", x), angles, EPSILON)
    attended = b.attention(q, k, v, config.heads, visible=visible)
    x = added("attention", x, projected(layers, "out", attended, config.width, ATTENTION_HEADROOM))
    return added("ffn", x, feed_forward(layers, before("ffn", x), config.hidden, FEED_FORWARD_HEADROOM))
