"""Builds the graphs of the text encoders, the autoencoders and the UNet, and names their inputs and outputs."""

from __future__ import annotations

from sdnet import networks
from sdnet.families.interface import AUTOENCODER, DENOISER, TEXT_ENCODER
from sdnet.families.sd.ip_adapter import IpAdapter
from sdnet.families.sd.unet import ImageAttention, UNet, UNetConfig, unet, with_guidance
from sdnet.networks import Clip, Taesd, Vae
from sdnet_proto.graph import Builder, Graph, Value


def text_graph(net: Clip, chunks: int, clip_skip: int | None) -> Graph:
    b = Builder(TEXT_ENCODER)
    config = net.config
    hidden, pooled = networks.clip(b, net, b.input("tokens", (chunks, config.positions, 1, config.width)), clip_skip)
    return b.finish(hidden=hidden) if pooled is None else b.finish(hidden=hidden, pooled=pooled)


def encoder_graph(net: Vae | Taesd, rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    side = net.config.downscale
    x = b.input("x", (1, rows * side, columns * side, 3))
    return b.finish(y=networks.vae_encode(b, net, x) if isinstance(net, Vae) else networks.taesd_encode(b, net, x))


def decoder_graph(net: Vae | Taesd, rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    x = b.input("x", (1, rows, columns, net.config.latent_channels))
    return b.finish(y=networks.vae_decode(b, net, x) if isinstance(net, Vae) else networks.taesd_decode(b, net, x))


def unet_graph(
    net: UNet,
    rows: int,
    columns: int,
    batch: int,
    tokens: int,
    controlled: bool,
    adapters: tuple[tuple[IpAdapter, int], ...] = (),
) -> Graph:
    """`adapters` has each IP-Adapter with the number of its pictures."""
    b = Builder(DENOISER)

    def residual(index: int, like: Value) -> Value:
        return b.input(residual_name(index), like.shape, "late")

    latent, time, text, added = step_inputs(b, net.config, rows, columns, batch, tokens)
    images = []
    for index, (adapter, pictures) in enumerate(adapters):
        shape = (batch, pictures * adapter.projector.config.tokens, 1, net.config.text_width)
        strength = b.input(f"image_strength{index}", (1, 1, 1, 1), "job")
        images.append(ImageAttention(adapter.attention, b.input(f"image{index}", shape, "job"), strength))
    time = with_guidance(b, net, time)
    return b.finish(y=unet(b, net, latent, time, text, added, residual if controlled else None, images))


def trial_graph(net: UNet, side: int, batch: int, tokens: int) -> Graph:
    """Each item of the batch has a latent and a time of its own."""
    b = Builder(DENOISER)
    config = net.config
    latent = b.input("latent", (batch, side, side, config.in_channels))
    time = b.input("time", (batch, 1, 1, config.time_width))
    text = b.input("text", (batch, tokens, 1, config.text_width))
    added = b.input("added", (batch, 1, 1, config.added_width)) if config.added_width else None
    return b.finish(y=unet(b, net, latent, time, text, added))


def residual_name(index: int) -> str:
    """Residuals are numbered in the order that the up path needs them, because outputs are sent in name order."""
    return f"residual{index + 1:03d}"


def step_inputs(
    b: Builder, config: UNetConfig, rows: int, columns: int, batch: int, tokens: int
) -> tuple[Value, Value, Value, Value | None]:
    latent = b.input("latent", (1, rows, columns, config.out_channels))
    if extra := config.in_channels - config.out_channels:
        latent = b.concat(latent, b.input("inpaint", (1, rows, columns, extra), "job"))
    time = b.input("time", (1, 1, 1, config.time_width))
    text = b.input("text", (batch, tokens, 1, config.text_width), "job")
    added = b.input("added", (batch, 1, 1, config.added_width), "job") if config.added_width else None
    return latent, time, text, added
