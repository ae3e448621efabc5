"""Reads an upscaler's file, in any of the layouts that ESRGAN and Real-ESRGAN are published in."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from sdnet.families.binding import ModelPart, bind_network, hashed_weights, numbers_after, warn_unexplained
from sdnet.families.interface import UPSCALER, FileKind
from sdnet.families.kinds import expect
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Name, open_part
from sdnet.files.tensors import Tensors, renamed, under
from sdnet.networks.esrgan import CompactConfig, EsrganConfig, compact, esrgan
from sdnet.networks.layers import Weights
from sdnet.runs import Blueprint, Run
from sdnet_proto.graph import Builder, Graph

Config = EsrganConfig | CompactConfig

_FIRST_LAYERS = ("conv_first.weight", "model.0.weight", "body.0.weight")
_NEW_NAMES = {"RRDB_trunk": "body", "trunk_conv": "conv_body", "upconv": "conv_up", "HRconv": "conv_hr", "RDB": "rdb"}


@dataclass(frozen=True, eq=False)
class Upscaler:
    label: str
    config: Config
    weights: Weights

    @property
    def multiple(self) -> int:
        """A tile's sides and corners must be multiples of this."""
        return self.config.unshuffle if isinstance(self.config, EsrganConfig) else 1

    @property
    def scale(self) -> int:
        config = self.config
        return (1 << config.doublings) // config.unshuffle if isinstance(config, EsrganConfig) else config.scale

    @property
    def margin(self) -> int:
        """The pixels of context around a tile, which are cropped from the result. Those beyond have little effect."""
        return 32 if isinstance(self.config, EsrganConfig) else min(self.config.layers + 1, 16)

    def run(self, width: int, height: int) -> Run:
        return Run(UPSCALER, Blueprint(_blueprint, (self, height // self.multiple, width // self.multiple)))

    def input(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (height, width, 3) bytes to the graph's input `x`."""
        (height, width, _), side = pixels.shape, self.multiple
        squares = pixels.reshape(height // side, side, width // side, side, 3).transpose(0, 2, 4, 1, 3)
        return squares.reshape(1, height // side, width // side, -1).astype(np.float32) / 255

    def output(self, pixels: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Convert the graph's output `y` to enlarged pixels, from 0 to 255 and not rounded."""
        if isinstance(self.config, EsrganConfig):
            return y[0] * 255
        (height, width, _), side = pixels.shape, self.scale
        squares = y.reshape(height, width, 3, side, side) * 255 + pixels[..., None, None]  # here, since bf16 would band
        return squares.transpose(0, 3, 1, 4, 2).reshape(height * side, width * side, 3)


def _graph(config: Config, weights: Weights, rows: int, columns: int) -> Graph:
    b = Builder(UPSCALER)
    if isinstance(config, EsrganConfig):
        return b.finish(y=esrgan(b, config, weights, b.input("x", (1, rows, columns, 3 * config.unshuffle**2))))
    return b.finish(y=compact(b, config, weights, b.input("x", (1, rows, columns, 3))))


def _blueprint(upscaler: Upscaler, rows: int, columns: int) -> Graph:
    return _graph(upscaler.config, upscaler.weights, rows, columns)


@about_option("upscale_model")
def load_upscaler(name: Name) -> Upscaler:
    source = open_part(name, "upscaler", "")
    expect(source.shown, source.file, FileKind.UPSCALER)
    tensors = _unwrapped(source.file.tensors)
    part = ModelPart(
        source.shown, _from_old_layout(tensors) if "model.0.weight" in tensors else _from_new_layout(tensors)
    )
    config = _compact_config(part) if "body.0.weight" in part else _esrgan_config(part)
    binding = bind_network(part, lambda weights: _graph(config, weights, 8, 8), lambda _: False)
    warn_unexplained(part.shown, binding.unexplained)
    return Upscaler(source.label, config, hashed_weights([binding])[0])


def _unwrapped(tensors: Tensors) -> Tensors:
    """Remove the key that a trainer nests the network under. Its moving average (EMA) is preferred."""
    prefixes = {name.removesuffix(first) for name in tensors for first in _FIRST_LAYERS if name.endswith(first)}
    return under(tensors, min(prefixes, key=lambda prefix: ("ema" not in prefix, len(prefix), prefix), default=""))


def _from_new_layout(tensors: Tensors) -> Tensors:
    pattern = re.compile("|".join(_NEW_NAMES))
    return renamed(tensors, lambda name: pattern.sub(lambda found: _NEW_NAMES[found[0]], name))


def _from_old_layout(tensors: Tensors) -> Tensors:
    """The original ESRGAN numbers its layers in one sequence, and counts those without weights too."""
    tail = numbers_after(tensors, "model.")[2:]
    blocks = numbers_after(tensors, "model.1.sub.")
    titles = [*(f"conv_up{number + 1}" for number in range(len(tail) - 2)), "conv_hr", "conv_last"]
    layers = {"model.0": "conv_first", f"model.1.sub.{max(blocks, default=0)}": "conv_body"}
    layers |= {f"model.{number}": title for number, title in zip(tail, titles, strict=False)}

    def new_name(name: str) -> str:
        layer, _, kind = name.rpartition(".")
        layer = layers.get(layer) or re.sub(r"model\.1\.sub\.(\d+)\.RDB(\d\.\w+)(\.0)?", r"body.\1.rdb\2", layer)
        return f"{layer}.{kind}"

    return renamed(tensors, new_name)


def _esrgan_config(part: ModelPart) -> EsrganConfig:
    doublings = sum(bool(re.fullmatch(r"conv_up\d\.weight", name)) for name in part.tensors)
    channels = part.dim("conv_first.weight", 1), part.dim("conv_last.weight")
    if channels not in ((3, 3), (12, 3), (48, 3)) or channels[0] > 3 << 2 * doublings:
        raise _not_rgb(part, *channels)
    return EsrganConfig(
        width=part.dim("conv_first.weight"),
        growth=part.dim("body.0.rdb1.conv1.weight"),
        blocks=part.count("body."),
        doublings=doublings,
        unshuffle=math.isqrt(channels[0] // 3),
        plus="body.0.rdb1.conv1x1.weight" in part,
    )


def _compact_config(part: ModelPart) -> CompactConfig:
    layers = part.count("body.") // 2
    taken = part.dim("body.0.weight", 1)
    given = part.dim(f"body.{2 * layers}.weight")
    scale = math.isqrt(given // 3)
    if (taken, given) != (3, 3 * scale**2):
        raise _not_rgb(part, taken, given)
    return CompactConfig(part.dim("body.0.weight"), layers, scale)


def _not_rgb(part: ModelPart, taken: int, given: int) -> ModelError:
    return ModelError(
        f"{part.shown} turns {taken} channels into {given}", remedy="sdnet runs upscalers from RGB to RGB"
    )
