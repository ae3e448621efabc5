"""Z-Image's transformer: picture and text are refined apart, and then share every block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.encoder import STATE_SCALE
from sdnet.families.dit.model import Dit
from sdnet.families.interface import DENOISER
from sdnet.networks.layers import Layers, as_grid, as_sequence, packed, unpacked
from sdnet.networks.transformer import (
    LATENT_LAYER,
    STREAM_HEADROOM,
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

BLOCK_NAMES = {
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
        **within("layers.#", "layers.#", BLOCK_NAMES),
        **within("noise_refiner.#", "noise_refiner.#", BLOCK_NAMES),
        **within("context_refiner.#", "context_refiner.#", BLOCK_NAMES),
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


class StepSizes(NamedTuple):
    rows: int  # of the latent
    columns: int
    batch: int
    tokens: int  # of the text
    uneven: bool  # the prompts differ in length, so the shorter one's end is hidden


class View(NamedTuple):
    """What a block reads besides its sequence."""

    angles: Value
    time: Value | None  # The text's refiner reads none.
    visible: Value | None


class Embedded(NamedTuple):
    """The inputs of a step, as the blocks read them. The joint sequence is the picture and then the text."""

    time: Value
    image: Value
    padding: tuple[Value, ...]  # the learnt tokens at the end of `image`, if it needs any
    text: Value
    image_view: View
    text_view: View
    joint_view: View


def z_image_graph(net: Dit[ZImageConfig], sizes: StepSizes, controlled: tuple[int, ...] = ()) -> Graph:
    """ControlNets add a residual after each of the `controlled` blocks."""
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    inputs = embed(layers, config, sizes)
    x = b.stack(*refine(layers, config, inputs))
    for index in range(config.blocks):
        b.begin_block()
        x = block(layers / "layers" / index, config, x, inputs.joint_view)
        if index in controlled:
            x = with_residual(x, b.input(residual_name(index), x.shape, "late"))
    scale = layers.linear("final_layer.scale", layers.silu(inputs.time), config.width)
    normed = b.ada_norm(b.rows(x, 0, sizes.rows * sizes.columns // 4), 1e-6, scale, centred=True)
    y = layers.linear("final_layer.linear", normed, 4 * config.channels, rounding=LATENT_LAYER)
    return b.finish(y=b.affine(unpacked(as_grid(y, sizes.columns // 2), by_channel=False), -1))


def residual_name(block: int) -> str:
    """The names sort in the order of need, because outputs are sent in name order."""
    return f"residual{block:03d}"


def with_residual(x: Value, residual: Value) -> Value:
    """A residual is held divided by STREAM_HEADROOM, so that it fits in f16 on a link too."""
    b = x.builder
    return x + b.headroom(b.affine(residual, STREAM_HEADROOM), STREAM_HEADROOM)


def embed_patches(layers: Layers, name: str, latent: Value, width: int) -> Value:
    return layers.linear(name, as_sequence(packed(latent, by_channel=False)), width, rounding=LATENT_LAYER)


def embed(layers: Layers, config: ZImageConfig, sizes: StepSizes) -> Embedded:
    b = layers.builder
    rows, columns, batch, tokens, uneven = sizes
    width = config.width
    time = layers.silu(layers.linear("t_embedder.mlp.0", b.input("time", (1, 1, 1, TIME_WIDTH)), config.time_widths[0]))
    time = layers.linear("t_embedder.mlp.2", time, config.time_widths[1])

    image = embed_patches(layers, "x_embedder", b.input("latent", (1, rows, columns, config.channels)), width)
    padding: tuple[Value, ...] = ()
    if extra := -image.shape.h % MULTIPLE:
        ones = b.input("ones", (1, extra, 1, 1), "job")
        padding = (b.linear(ones, layers.weight("x_pad_token", width, 1), rounding=LATENT_LAYER),)
    image = b.stack(image, *padding)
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
    views = View(image_angles, time, None), View(text_angles, None, words), View(angles, time, both)
    return Embedded(time, image, padding, text, *views)


def refine(
    layers: Layers, config: ZImageConfig, inputs: Embedded, residuals: Sequence[Value] = ()
) -> tuple[Value, Value]:
    """Return the picture and the text after their own blocks. `residuals` are added after those of the picture."""
    image, text = inputs.image, inputs.text
    for index in range(config.refiners):
        layers.builder.begin_block()
        image = block(layers / "noise_refiner" / index, config, image, inputs.image_view)
        if residuals:
            image = with_residual(image, residuals[index])
        layers.builder.begin_block()
        text = block(layers / "context_refiner" / index, config, text, inputs.text_view)
    return image, text


def block(layers: Layers, config: ZImageConfig, x: Value, view: View) -> Value:
    b = layers.builder
    angles, time, visible = view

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
