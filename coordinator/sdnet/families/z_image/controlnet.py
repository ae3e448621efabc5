"""alibaba-pai's Fun ControlNets for Z-Image, which are the Union and its Tile sibling, and their loading.

A second stream starts from the latent of the map, and runs through blocks of its own. Each of them gives a residual for
one of the denoiser's blocks. The stream also reads the denoiser's refined picture and text, so the graph repeats the
denoiser's first blocks. On one worker they are computed only once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from sdnet.families.binding import ModelPart, bind_network, hashed_weights, warn_unexplained
from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.model import Dit
from sdnet.families.z_image.network import (
    BLOCK_NAMES,
    StepSizes,
    View,
    ZImageConfig,
    block,
    embed,
    embed_patches,
    refine,
    residual_name,
)
from sdnet.files.errors import ModelError
from sdnet.files.sources import Source
from sdnet.files.stand_ins import remote_behind
from sdnet.networks.layers import Layers, Weights
from sdnet.networks.transformer import STREAM_HEADROOM
from sdnet_proto.graph import Builder, Graph, Value

_EMBEDDER, _BLOCKS, _REFINER = "control_all_x_embedder.2-1", "control_layers", "control_noise_refiner"
_CONTROL_BLOCK = BLOCK_NAMES | {name: name for name in ("before_proj", "after_proj")}
_ALIASES = Aliases(
    within(f"{_BLOCKS}.#", f"{_BLOCKS}.#", _CONTROL_BLOCK) | within(f"{_REFINER}.#", f"{_REFINER}.#", _CONTROL_BLOCK)
)
_LITE_BLOCKS = 3


class Version(StrEnum):
    """The versions differ in how the map is refined before it meets the text."""

    FIRST = "1"  # by plain blocks of its own
    SECOND = "2.0"  # by the main blocks, which also steer the picture's refiner; its own refiner was never trained
    MENDED = "2.1"  # by blocks of its own, which also steer the picture's refiner


@dataclass(frozen=True)
class FunConfig:
    version: Version
    places: tuple[int, ...]  # for each of its blocks, the denoiser's block that gets its residual
    inpaints: bool  # it also reads a mask, and the latent of the masked picture


def controlnet_graph(denoiser: Dit[ZImageConfig], net: Dit[FunConfig], number: int, sizes: StepSizes) -> Graph:
    """`number` keeps its own inputs apart from those of the picture's other ControlNets."""
    b = Builder("controlnet")
    config = denoiser.config
    base, own = Layers(b, denoiser.weights), Layers(b, net.weights)
    inputs = embed(base, config, sizes)
    strength = b.input(f"strength{number}", (1, 1, 1, 1))
    hint = b.input(f"hint{number}", (1, sizes.rows, sizes.columns, config.channels), "job")
    if net.config.inpaints:
        hint = b.concat(hint, b.input("inpaint", hint.shape._replace(c=1 + config.channels), "job"))
    control = b.stack(embed_patches(own, _EMBEDDER, hint, config.width), *inputs.padding)

    def stream(name: str, count: int, control: Value, x: Value, view: View) -> Iterator[tuple[Layers, Value]]:
        """Start from the sum of both streams, and yield each block's layers and its output."""
        control = _projected(own / name / 0, "before_proj", control) + x
        for index in range(count):
            b.begin_block()
            control = block(own / name / index, config, control, view)
            yield own / name / index, control

    def residual(layers: Layers, x: Value) -> Value:
        return b.scale(b.affine(_projected(layers, "after_proj", x), 1 / STREAM_HEADROOM), strength)

    count = len(net.config.places)
    steering: list[Value] = []
    if net.config.version is Version.FIRST:
        for index in range(config.refiners):
            b.begin_block()
            control = block(own / _REFINER / index, config, control, inputs.image_view)
    else:
        refiner = (_BLOCKS, count) if net.config.version is Version.SECOND else (_REFINER, config.refiners)
        for layers, refined in stream(*refiner, control, inputs.image, inputs.image_view):
            control = refined
            if len(steering) < config.refiners:
                steering.append(residual(layers, refined))
    image, text = refine(base, config, inputs, steering)
    outputs = stream(_BLOCKS, count, b.stack(control, text), b.stack(image, text), inputs.joint_view)
    places = net.config.places
    return b.finish(**{residual_name(place): residual(*each) for place, each in zip(places, outputs, strict=True)})


def _projected(layers: Layers, name: str, x: Value) -> Value:
    """No norm comes before these layers, so they are not marked to round their inputs to 8 bits."""
    return layers.linear(name, layers.builder.headroom(x, STREAM_HEADROOM), x.shape.c)


def is_fun_controlnet(source: Source) -> bool:
    return f"{_EMBEDDER}.weight" in source.file.tensors


def variant_of(source: Source) -> str:
    """Name it by its shapes, which tell neither 2.0 from 2.1 nor a Tile file from the Union."""
    part = _part(source)
    if not _reads_mask(part):
        return "Fun Union"
    return "Fun Union 2.x lite" if part.count(f"{_BLOCKS}.") == _LITE_BLOCKS else "Fun Union 2.x"


def load_controlnet(source: Source, denoiser: Dit[ZImageConfig], label: str, quantise: str) -> Dit[FunConfig]:
    """`label` is the model's. A ControlNet that does not suit it raises ModelError."""
    part = _part(source)
    base = denoiser.config
    width, channels = part.dim(f"{_EMBEDDER}.weight"), part.dim(f"{_EMBEDDER}.weight", 1) // 4
    if width != base.width or channels not in (base.channels, 2 * base.channels + 1):
        raise ModelError(
            f"{source.shown} is a ControlNet for a Z-Image of another shape, not for {label}: it is {width} wide and "
            f"reads {channels} channels, and the model is {base.width} wide with latents of {base.channels}"
        )
    config = FunConfig(_version(part), _places(part, base.blocks), _reads_mask(part))

    def build(weights: Weights) -> Graph:
        return controlnet_graph(denoiser, Dit(config, weights), 0, StepSizes(2, 2, 1, 1, False))

    binding = bind_network(part, build, lambda name: config.version is Version.SECOND and name.startswith(_REFINER))
    warn_unexplained(source.shown, binding.unexplained)
    (weights,) = hashed_weights([binding.quantised(quantise)])
    return Dit(config, weights)


def _part(source: Source) -> ModelPart:
    return ModelPart(f"the ControlNet {source.shown}", _ALIASES.renamed(source.file.tensors), source.settings)


def _reads_mask(part: ModelPart) -> bool:
    """Two latents and a mask make an odd number of channels."""
    return part.dim(f"{_EMBEDDER}.weight", 1) // 4 % 2 == 1


def _version(part: ModelPart) -> Version:
    """The published 2.0 and 2.1 have the same shapes, but the first layer of 2.0's refiner still holds only zeros."""
    entry = part.tensors.get(f"{_REFINER}.0.before_proj.weight")
    if entry is None:
        return Version.SECOND if _reads_mask(part) else Version.FIRST
    if len(entry.shape) != 2 or not entry.size or remote_behind(entry.path):  # of a stand-in, only the header is here
        return Version.MENDED
    return Version.MENDED if entry.floats_of_rows([0]).any() else Version.SECOND


def _places(part: ModelPart, blocks: int) -> tuple[int, ...]:
    """Every published file spreads its blocks evenly over the denoiser's. A diffusers folder may say otherwise."""
    key = "control_layers_places"
    count = part.count(f"{_BLOCKS}.")
    if not count or (blocks % count and not part.settings.get(key)):
        raise ModelError(
            f"{part.shown} has {count} blocks, and sdnet cannot tell which of the denoiser's {blocks} they steer",
            remedy="check that the file is whole",
            usage=f"check that the file is whole, or give it as a diffusers folder whose config.json has {key}",
        )
    places = part.int_list(key, tuple(index * (blocks // count) for index in range(count)))
    if places[0] or any(first >= second for first, second in pairwise([*places, blocks])):
        raise part.bad_setting(key)
    return places
