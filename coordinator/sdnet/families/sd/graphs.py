"""The graph of each of a model's networks, with the names of its inputs and outputs."""

from __future__ import annotations

from sdnet import networks
from sdnet.families.interface import AUTOENCODER, DENOISER, IMAGE_ENCODER, TEXT_ENCODER
from sdnet.families.sd.controlnet import ControlNet, controlnet
from sdnet.families.sd.ip_adapter import IpAdapter, Projector, project, resample
from sdnet.families.sd.unet import ImagePrompt, UNet, UNetConfig, unet, with_guidance
from sdnet.networks import Clip, Taesd, Vae
from sdnet.networks.clip_vision import ClipVision, clip_vision
from sdnet_proto.graph import Builder, Graph, Value


def text_graph(net: Clip, chunks: int, clip_skip: int | None) -> Graph:
    b, config = Builder(TEXT_ENCODER), net.config
    hidden, pooled = networks.clip(b, net, b.input("tokens", (chunks, config.positions, 1, config.width)), clip_skip)
    return b.finish(hidden=hidden) if pooled is None else b.finish(hidden=hidden, pooled=pooled)


def image_graph(net: ClipVision) -> Graph:
    b, config = Builder(IMAGE_ENCODER), net.config
    patches = b.input("patches", (1, config.tokens, 1, 3 * config.patch**2))
    return b.finish(y=clip_vision(b, net, patches, b.input("positions", (1, config.tokens, 1, config.width))))


def projector_graph(net: Projector, states: int) -> Graph:
    """`states` counts the image encoder's tokens."""
    b, config = Builder(IMAGE_ENCODER), net.config
    if config.resampler is None:
        return b.finish(y=project(b, net, b.input("features", (1, 1, 1, config.features))))
    features = b.input("features", (1, states, 1, config.features))
    return b.finish(y=resample(b, net, features, b.input("queries", (1, config.tokens, 1, config.resampler.width))))


def encoder_graph(net: Vae | Taesd, rows: int, columns: int) -> Graph:
    b, side = Builder(AUTOENCODER), net.config.downscale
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
    adapter: IpAdapter | None = None,
    pictures: int = 0,
) -> Graph:
    b = Builder(DENOISER)

    def residual(index: int, like: Value) -> Value:
        return b.input(_residual_name(index), like.shape, "late")

    latent, time, text, added = _step_inputs(b, net.config, rows, columns, batch, tokens)
    image = None
    if adapter:
        shape = (batch, pictures * adapter.projector.config.tokens, 1, net.config.text_width)
        strength = b.input("image_strength", (1, 1, 1, 1), "job")
        image = ImagePrompt(adapter.attention, b.input("image", shape, "job"), strength)
    time = with_guidance(b, net, time)
    return b.finish(y=unet(b, net, latent, time, text, added, residual if controlled else None, image))


def trial_graph(net: UNet, side: int, batch: int, tokens: int) -> Graph:
    """Each item of the batch has a latent and a time of its own."""
    b, config = Builder(DENOISER), net.config
    latent = b.input("latent", (batch, side, side, config.in_channels))
    time = b.input("time", (batch, 1, 1, config.time_width))
    text = b.input("text", (batch, tokens, 1, config.text_width))
    added = b.input("added", (batch, 1, 1, config.added_width)) if config.added_width else None
    return b.finish(y=unet(b, net, latent, time, text, added))


def controlnet_graph(net: ControlNet, number: int, rows: int, columns: int, batch: int, tokens: int) -> Graph:
    """`number` keeps its own inputs apart from those of the picture's other ControlNets."""
    b, config = Builder("controlnet"), net.config
    latent, time, text, added = _step_inputs(b, config.unet, rows, columns, batch, tokens)
    hint = b.input(
        f"hint{number}", (1, rows * config.downscale, columns * config.downscale, config.hint_channels), "job"
    )
    residuals = controlnet(b, net, latent, time, text, hint, b.input(f"strength{number}", (1, 1, 1, 1)), added)
    return b.finish(**{_residual_name(index): value for index, value in enumerate(reversed(residuals))})


def _residual_name(index: int) -> str:
    """They are numbered in the order that the up path needs them, since outputs travel in the order of their names."""
    return f"residual{index + 1:03d}"


def _step_inputs(
    b: Builder, config: UNetConfig, rows: int, columns: int, batch: int, tokens: int
) -> tuple[Value, Value, Value, Value | None]:
    latent = b.input("latent", (1, rows, columns, config.out_channels))
    if extra := config.in_channels - config.out_channels:
        latent = b.concat(latent, b.input("inpaint", (1, rows, columns, extra), "job"))
    time = b.input("time", (1, 1, 1, config.time_width))
    text = b.input("text", (batch, tokens, 1, config.text_width), "job")
    added = b.input("added", (batch, 1, 1, config.added_width), "job") if config.added_width else None
    return latent, time, text, added
