"""ControlNet (Zhang et al. 2023) and its loading.

A ControlNet is a copy of the UNet's first half that also reads a picture, with a 1x1 convolution on each output.
"""

from __future__ import annotations

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

from sdnet.families.binding import (
    MAX_LEVELS,
    ModelPart,
    bind_network,
    hashed_weights,
    synthetic_weights,
    warn_unexplained,
)
from sdnet.families.controlnets import refuse_controlnet
from sdnet.families.interface import FileKind
from sdnet.families.kinds import expect
from sdnet.families.naming import ParsedName
from sdnet.families.sd import names
from sdnet.families.sd.configs import IGNORED_TENSORS, unet_config, unet_version, yaml_parameters
from sdnet.families.sd.graphs import residual_name, step_inputs
from sdnet.families.sd.unet import (
    Conditioning,
    UNetConfig,
    down_path,
    embed_time,
    input_channels,
    middle_block,
)
from sdnet.families.sd.union import SLOTS, UnionConfig, embed_type, hint_shift, union_config
from sdnet.families.sd.versions import SdNetworks, Version, refuse_version
from sdnet.files.errors import ModelError, unreadable
from sdnet.files.sources import Name, Source, open_part
from sdnet.files.tensors import under_first
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import Rearrange
from sdnet_proto.sizes import KIB, MIB

log = logging.getLogger(__name__)

CONTROLNET_PREFIXES = ("control_model.", "controlnet.")
_SHUFFLE_HASHES = ("526bfdae", "04a71f87")  # control_v11e_sd15_shuffle.pth, and its copy in fp16 safetensors


@dataclass(frozen=True)
class ControlNetConfig:
    unet: UNetConfig
    hint_widths: tuple[int, ...] = (16, 32, 96, 256)  # each after the first halves the picture
    hint_channels: int = 3
    pooled: bool = False  # Shuffle: each residual is averaged over the picture
    union: UnionConfig | None = None

    @property
    def downscale(self) -> int:
        return 1 << (len(self.hint_widths) - 1)


@dataclass(frozen=True, eq=False)
class ControlNet:
    config: ControlNetConfig
    weights: Weights
    label: str = ""
    slot: int = 0  # of a Union: which of its types it is told that the hint has

    @property
    def types(self) -> tuple[str, ...]:
        return self.config.union.types if self.config.union else ()

    def with_type(self, name: str) -> ControlNet:
        """Return the same object for the same type, so that its cached graphs are found again."""
        return self._by_type[name]

    @cached_property
    def _by_type(self) -> dict[str, ControlNet]:
        by_slot = {slot: replace(self, slot=slot) for slot in SLOTS.values()}
        return {name: by_slot[SLOTS[name]] for name in self.types}


def controlnet(
    b: Builder,
    net: ControlNet,
    latent: Value,
    time: Value,
    text: Value,
    hint: Value,
    strength: Value,
    added: Value | None = None,
) -> list[Value]:
    """Return a residual for each skip connection, and then one for the middle block.

    `hint` is the control picture from 0 to 1, and `strength` is (1, 1, 1, 1). The other inputs are the UNet's.
    Residuals that do not depend on the text keep a batch of one.
    """
    config = net.config.unet
    layers = Layers(b, net.weights)
    guide = _embed_hint(layers / "controlnet_cond_embedding", net.config, hint)
    control_type = None
    if union := net.config.union:
        corner = _first_position(guide)
        one = b.affine(b.slice(corner, 0, 1), 0, 1)
        control_type = embed_type(layers, union, config, net.slot, one)
        guide = b.shift(guide, hint_shift(layers, union, net.slot, _mean(guide, corner), one))
    conditioning = Conditioning(embed_time(layers, config, time, added, control_type), text)

    skips = down_path(layers, config, layers.conv("conv_in", latent, config.down[0].channels) + guide, conditioning)
    outputs = {f"controlnet_down_blocks.{index}": skip for index, skip in enumerate(skips)}
    outputs["controlnet_mid_block"] = middle_block(layers, config, skips[-1], conditioning)
    if net.config.pooled:
        outputs = {name: _mean(x, conditioning.time) for name, x in outputs.items()}
    return [b.scale(layers.linear(name, x, x.shape.c), strength) for name, x in outputs.items()]


def _embed_hint(layers: Layers, config: ControlNetConfig, hint: Value) -> Value:
    x = layers.silu(layers.conv("conv_in", hint, config.hint_widths[0]))
    for index, width in enumerate(config.hint_widths[1:]):
        x = layers.silu(layers.conv(f"blocks.{2 * index}", x, x.shape.c))
        x = layers.silu(layers.conv(f"blocks.{2 * index + 1}", x, width, stride=2))
    return layers.conv("conv_out", x, config.unet.down[0].channels)


def _first_position(x: Value) -> Value:
    channels = x.shape.c
    return x.builder.apply(Rearrange((1, 1), 1, channels, (1, 1, 1, channels), (0, 0, 0, 1)), x.builder.rows(x, 0, 1))


def _mean(x: Value, vector: Value) -> Value:
    """A query of zeros attends to all positions alike, so workers need no operation of their own for this."""
    b = x.builder
    channels = x.shape.c
    zeros = b.affine(b.slice(vector, 0, channels), 0)
    return b.attention(zeros, x, x, heads=channels // 64 if channels % 64 == 0 else 1)


def load_controlnet(name: Name, model: SdNetworks, downscale: int) -> ControlNet:
    """`name` is a file, a folder, a hub id or "demo". One that does not suit `model` raises ModelError."""
    source = open_part(name, "ControlNet", "controlnet")
    tensors = under_first(source.file.tensors, CONTROLNET_PREFIXES)
    # The first ControlNets were published inside whole checkpoints.
    if "model.diffusion_model.input_blocks.0.0.weight" not in source.file.tensors or tensors is source.file.tensors:
        expect(source.shown, source.file, FileKind.CONTROLNET, model=f"{model.label} is {model.version}")

    part = _part(source)
    if not _is_for_unet(part):
        refuse_controlnet(source, model.label, model.version, f"use one for {model.version}")
    version = unet_version(part)
    if version is not model.version:
        refuse_version(source.shown, FileKind.CONTROLNET, version, model, "")
    config = controlnet_config(part, version, model.unet.config, _pools(source))
    if mismatch := _mismatch(config, model.unet.config, downscale):
        refuse_version(source.shown, FileKind.CONTROLNET, version, model, mismatch)
    if config.hint_channels != 3:
        raise ModelError(f"{source.shown} takes a control picture of {config.hint_channels} channels; sdnet gives it 3")

    binding = bind_network(part, partial(_build_network, config), IGNORED_TENSORS.match)
    warn_unexplained(source.shown, binding.unexplained)
    (weights,) = hashed_weights([binding])
    if "difference" in source.file.tensors or "difference" in source.file.metadata:
        weights = _plus_base(weights, model.unet.weights)
    return ControlNet(config, weights, source.label)


def controlnet_made_for(source: Source) -> str | None:
    """Name the version that a ControlNet is for, and say if it is a Union. Another family's gets None."""
    part = _part(source)
    if not _is_for_unet(part):
        return None
    union = union_config(part)
    return f"{unet_version(part)} ({union.name})" if union else str(unet_version(part))


def _part(source: Source) -> ModelPart:
    tensors = names.unet_tensors(under_first(source.file.tensors, CONTROLNET_PREFIXES))
    return ModelPart(f"the ControlNet {source.shown}", tensors, source.settings)


def _is_for_unet(part: ModelPart) -> bool:
    return any("controlnet_cond_embedding." in name or "input_hint_block." in name for name in part.tensors)


def _pools(source: Source) -> bool:
    """Whether this is ControlNet Shuffle. Its weights do not show that, so its published files are known by hash."""
    if "global_pool_conditions" in source.settings:
        return source.settings["global_pool_conditions"] is True
    stated = yaml_parameters(source.file.path).get("global_average_pooling")
    if isinstance(stated, str):
        return stated.lower() == "true"
    if _short_hash(source.file.path) in _SHUFFLE_HASHES:
        return True
    is_named = ParsedName(source.label).says("shuffle")
    if is_named:
        log.info(
            "%s is named like ControlNet Shuffle, so sdnet averages its output; "
            "global_average_pooling in a YAML file beside it overrides this",
            source.shown,
        )
    return is_named


def _short_hash(path: Path) -> str:
    """Return the hash that A1111 shows after a ControlNet's name. It covers 64 KiB, from 1 MiB on."""
    try:
        with open(path, "rb") as file:
            file.seek(MIB)
            return hashlib.sha256(file.read(64 * KIB)).hexdigest()[:8]
    except OSError as problem:
        raise unreadable(path, problem) from None


def _mismatch(config: ControlNetConfig, ours: UNetConfig, downscale: int) -> str | None:
    def residuals(unet: UNetConfig) -> list[tuple[int, int]]:
        return [(level.channels, len(level.depths)) for level in unet.down]

    theirs = config.unet
    if residuals(ours) != residuals(theirs):
        return f"its levels have (channels, blocks) {residuals(theirs)}, and the model's {residuals(ours)}"
    if (theirs.text_width, theirs.added_width) != (ours.text_width, ours.added_width):
        return f"it reads text {theirs.text_width} wide, and the model {ours.text_width}"
    if theirs.in_channels > ours.in_channels:
        return "it needs an inpainting checkpoint"
    if config.downscale != downscale:
        return f"it shrinks its picture {config.downscale} times, and the VAE {downscale} times"
    return None


def _plus_base(difference: Weights, base: Weights) -> Weights:
    """A difference file holds only what training added to the UNet's weights, so it suits other checkpoints too."""
    weights = dict(difference)
    for name in weights.keys() & base.keys():
        own, inherited = weights[name], base[name]
        if name == "conv_in.weight" and inherited.shape[1] > own.shape[1]:  # an inpainting UNet: the latent's part
            inherited = input_channels(inherited, 0, own.shape[1])
        weights[name] = inherited + own
    return weights


def controlnet_graph(net: ControlNet, number: int, rows: int, columns: int, batch: int, tokens: int) -> Graph:
    """`number` keeps its own inputs apart from those of the picture's other ControlNets."""
    b = Builder("controlnet")
    config = net.config
    latent, time, text, added = step_inputs(b, config.unet, rows, columns, batch, tokens)
    hint = b.input(
        f"hint{number}", (1, rows * config.downscale, columns * config.downscale, config.hint_channels), "job"
    )
    residuals = controlnet(b, net, latent, time, text, hint, b.input(f"strength{number}", (1, 1, 1, 1)), added)
    return b.finish(**{residual_name(index): value for index, value in enumerate(reversed(residuals))})


def controlnet_config(part: ModelPart, version: Version, like: UNetConfig, pooled: bool) -> ControlNetConfig:
    hint = "controlnet_cond_embedding"
    halvings = part.count(f"{hint}.blocks.", 2 * MAX_LEVELS) // 2
    widths = [part.dim(f"{hint}.blocks.{2 * index + 1}.weight") for index in range(halvings)]
    first = f"{hint}.conv_in.weight"
    unet = unet_config(part, version, like)
    return ControlNetConfig(unet, (part.dim(first), *widths), part.dim(first, 1), pooled, union_config(part))


def _build_network(config: ControlNetConfig, weights: Weights) -> None:
    """Build the smallest graph that reads every weight."""
    b = Builder("")
    unet = config.unet

    def blank(channels: int, side: int = 1) -> Value:
        return b.input("", (1, side, side, channels))

    latent, time, text = blank(unet.in_channels), blank(unet.time_width), blank(unet.text_width)
    hint = blank(config.hint_channels, config.downscale)
    controlnet(b, ControlNet(config, weights), latent, time, text, hint, blank(1), blank(unet.added_width or 1))


@lru_cache(maxsize=16)
def synthetic_controlnet_weights(config: ControlNetConfig, seed: str = "") -> Weights:
    return synthetic_weights(partial(_build_network, config), seed)
