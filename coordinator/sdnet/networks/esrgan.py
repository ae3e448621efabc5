"""ESRGAN (Wang et al. 2018) and Real-ESRGAN's compact network."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder, Value
from sdnet_proto.weights import from_array

SLOPE = 0.2  # of the leaky ReLU
RESIDUAL = 0.2  # the share of a block's result that is added to its input


@dataclass(frozen=True)
class EsrganConfig:
    width: int = 64
    growth: int = 32
    blocks: int = 23
    doublings: int = 2
    unshuffle: int = 1  # Real-ESRGAN's x2 and x1 networks read squares of so many pixels to a side as one
    plus: bool = False  # ESRGAN+ (Rakotonirina and Rasoanaivo 2020)


@dataclass(frozen=True)
class CompactConfig:
    width: int = 64
    layers: int = 17  # convolutions with an activation
    scale: int = 4


def esrgan(b: Builder, config: EsrganConfig, weights: Weights, x: Value) -> Value:
    layers = Layers(b, weights)
    h = first = layers.conv("conv_first", x, config.width)
    for block in range(config.blocks):
        inner = h
        for number in (1, 2, 3):
            inner = _dense_block(layers / "body" / block / f"rdb{number}", config, inner)
        h = b.affine(inner, RESIDUAL) + h
    h = layers.conv("conv_body", h, config.width) + first
    for number in range(config.doublings):
        h = _leaky_relu(b, layers.conv(f"conv_up{number + 1}", b.upsample(h), config.width))
    return layers.conv("conv_last", _leaky_relu(b, layers.conv("conv_hr", h, config.width)), 3)


def _dense_block(layers: Layers, config: EsrganConfig, x: Value) -> Value:
    b = layers.builder
    seen = x  # the input and every result so far, side by side
    shortcut = None
    for number in (1, 2, 3, 4):
        h = _leaky_relu(b, layers.conv(f"conv{number}", seen, config.growth))
        if config.plus and number % 2 == 0:
            h = shortcut = h + (shortcut or layers.linear("conv1x1", x, config.growth, bias=False))
        seen = b.concat(seen, h)
    weight = layers.weight("conv5.weight", x.shape.c, seen.shape.c, 3, 3)
    bias = layers.weight("conv5.bias", x.shape.c)
    return b.conv2d(seen, weight.scale(RESIDUAL), bias.scale(RESIDUAL)) + x


def _leaky_relu(b: Builder, x: Value) -> Value:
    return x + b.activation(b.affine(x, SLOPE - 1), "relu")


def compact(b: Builder, config: CompactConfig, weights: Weights, x: Value) -> Value:
    """The residual to add to each pixel at each place that it is enlarged to.

    The channels are (colour, row, column).
    """
    layers = Layers(b, weights) / "body"
    identity = from_array(np.eye(config.width))
    for layer in range(config.layers):
        x = layers.conv(str(2 * layer), x, config.width)
        # PReLU is x + (1 - slope) * relu(-x), and a diagonal matrix gives each channel its own slope.
        slopes = layers.weight(f"{2 * layer + 1}.weight", config.width).reshape(config.width, 1)
        x = b.linear(b.activation(b.affine(x, -1), "relu"), identity + (identity * slopes).scale(-1)) + x
    return layers.conv(str(2 * config.layers), x, 3 * config.scale**2)
