"""The building blocks of networks: layers that look their weights up by name, and changes of shape."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sdnet_proto.graph import Builder, Value
from sdnet_proto.ops import DEFAULT_ROUNDING, Rearrange, Rounding
from sdnet_proto.weights import Dims, Weight, random

Weights = Mapping[str, Weight]


class MadeUp(dict[str, Weight]):
    """A set of weights that invents each one when a network asks for it.

    Building a network over one therefore lists the names and shapes that its configuration needs.
    """

    def __init__(self, seed: str = "") -> None:
        super().__init__()
        self._seed = seed

    def invent(self, name: str, shape: Dims) -> None:
        deviation = 0.05 if name.endswith("bias") else 1 / math.sqrt(math.prod(shape[1:]))
        self[name] = random(shape, zlib.crc32(f"{self._seed}/{name}".encode()), deviation)


@dataclass(frozen=True)
class Layers:
    """The layers whose weights have one prefix. `layers / "name"` gives those under a longer prefix."""

    builder: Builder
    weights: Weights
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Layers:
        return Layers(self.builder, self.weights, f"{self.prefix}{name}.")

    def weight(self, name: str, *shape: int) -> Weight:
        if isinstance(self.weights, MadeUp):
            self.weights.invent(self.prefix + name, shape)
        return self.weights[self.prefix + name]

    def conv(
        self,
        name: str,
        x: Value,
        channels: int,
        *,
        kernel: int = 3,
        stride: int = 1,
        padding: Sequence[int] = (),
        bias: bool = True,
        rounding: Rounding = DEFAULT_ROUNDING,
    ) -> Value:
        weight = self.weight(f"{name}.weight", channels, x.shape.c, kernel, kernel)
        biases = self.weight(f"{name}.bias", channels) if bias else None
        return self.builder.conv2d(x, weight, biases, stride, padding, rounding)

    def linear(
        self, name: str, x: Value, channels: int, *, bias: bool = True, rounding: Rounding = DEFAULT_ROUNDING
    ) -> Value:
        return self.conv(name, x, channels, kernel=1, bias=bias, rounding=rounding)

    def group_norm(self, name: str, x: Value, groups: int, epsilon: float) -> Value:
        return self.builder.group_norm(x, *self._gain_and_bias(name, x), groups, epsilon)

    def layer_norm(self, name: str, x: Value, epsilon: float = 1e-5) -> Value:
        return self.builder.layer_norm(x, *self._gain_and_bias(name, x), epsilon)

    def silu(self, x: Value) -> Value:
        return self.builder.activation(x, "silu")

    def _gain_and_bias(self, name: str, x: Value) -> tuple[Weight, Weight]:
        return self.weight(f"{name}.weight", x.shape.c), self.weight(f"{name}.bias", x.shape.c)


def resnet(layers: Layers, x: Value, channels: int, groups: int, epsilon: float, time: Value | None = None) -> Value:
    """The residual block of the UNet, which reads the time, and of the VAE, which does not."""
    shift = None if time is None else layers.linear("time_emb_proj", time, channels)
    h = layers.conv("conv1", layers.silu(layers.group_norm("norm1", x, groups, epsilon)), channels)
    if shift is not None:
        h = layers.builder.shift(h, shift)
    h = layers.silu(layers.group_norm("norm2", h, groups, epsilon))
    if x.shape.c != channels:
        x = layers.linear("conv_shortcut", x, channels)
    x, h = layers.builder.same_batch(x, h)
    return layers.conv("conv2", h, channels) + x


def regrouped(x: Value, taken: int, given: int, columns: int) -> Value:
    """The same values in the same order, with each `taken` rows as `given` rows of `columns` positions."""
    size = taken * x.shape.w * x.shape.c
    op = Rearrange((taken, given), columns, size // (given * columns), (1, 1, 1, size), (0, 0, 0, 1))
    return x.builder.apply(op, x)


def as_sequence(x: Value) -> Value:
    return regrouped(x, 1, x.shape.w, 1)


def as_grid(x: Value, columns: int) -> Value:
    return regrouped(x, columns, 1, columns)


def packed(x: Value, by_channel: bool) -> Value:
    """Turns each 2x2 square into one position (pixel unshuffle).

    With `by_channel`, the four values of a channel lie together. Otherwise the four positions follow each other.
    """
    _, _, w, c = x.shape
    if by_channel:
        dims, strides = (w // 2, c, 2, 2), (2 * c, 1, w * c, c)
    else:
        dims, strides = (w // 2, 2, 2, c), (2 * c, w * c, c, 1)
    return x.builder.apply(Rearrange((2, 1), w // 2, 4 * c, dims, strides), x)


def unpacked(x: Value, by_channel: bool) -> Value:
    """Undoes `packed` (pixel shuffle)."""
    w, c = x.shape.w, x.shape.c // 4
    strides = (2, 4 * c, 1, 4) if by_channel else (2 * c, 4 * c, c, 1)
    return x.builder.apply(Rearrange((1, 2), 2 * w, c, (2, w, 2, c), strides), x)


def heads_repeated(x: Value, size: int, times: int) -> Value:
    """Repeats each head of the keys or values for the query heads that share it (grouped-query attention)."""
    _, _, w, c = x.shape
    op = Rearrange((1, 1), w, c * times, (w, c // size, times, size), (c, size, 0, 1))
    return x.builder.apply(op, x) if times > 1 else x
