"""The graphs that a picture needs. Each recipe is hashable, so it is also the key under which its graph is kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

from sdnet import networks
from sdnet.cluster.layout import Layout
from sdnet.models import Model
from sdnet.networks import Clip, ControlNet, Taesd, UNet, Vae
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import Shape

T = TypeVar("T")

GRAPHS_KEPT = 48

# A ControlNet with its position among the picture's, which names its inputs.
Numbered = tuple[int, ControlNet]


class Stage(IntEnum):
    """In the order that a picture goes through them."""

    TEXT, ENCODE, SAMPLING, DECODE = range(4)


@dataclass(frozen=True)
class Text:
    net: Clip
    chunks: int
    clip_skip: int | None
    stage = Stage.TEXT

    def build(self) -> Graph:
        b, config = Builder("clip"), self.net.config
        tokens = b.input("tokens", (self.chunks, config.positions, 1, config.width))
        hidden, pooled = networks.clip(b, self.net, tokens, self.clip_skip)
        return b.finish(hidden=hidden) if pooled is None else b.finish(hidden=hidden, pooled=pooled)


@dataclass(frozen=True)
class Autoencoder:
    """One direction of the VAE, over a latent of `rows` by `columns`. Models that differ by a LoRA share it."""

    model: Model = field(compare=False)
    nets: tuple[Vae | None, Taesd | None]
    decoding: bool
    rows: int
    columns: int

    @classmethod
    def of(cls, model: Model, decoding: bool, rows: int, columns: int) -> Autoencoder:
        return cls(model, (model.vae, model.taesd), decoding, rows, columns)

    @property
    def stage(self) -> Stage:
        return Stage.DECODE if self.decoding else Stage.ENCODE

    def build(self) -> Graph:
        b, model = Builder("vae"), self.model
        if self.decoding:
            return b.finish(y=model.decode(b, b.input("x", (1, self.rows, self.columns, model.latent_channels))))
        size = (1, self.rows * model.downscale, self.columns * model.downscale, 3)
        return b.finish(y=model.encode(b, b.input("x", size)))


@dataclass(frozen=True)
class Step:
    """The UNet with the ControlNets beside it, or without `predicts` some ControlNets alone, summed."""

    unet: UNet
    rows: int
    columns: int
    batch: int
    tokens: int
    controlnets: tuple[Numbered, ...] = ()
    predicts: bool = True
    late: tuple[Shape, ...] = ()  # of the residuals that come from other workers
    stage = Stage.SAMPLING

    def build(self) -> Graph:
        b, config = Builder("unet" if self.predicts else "controlnet"), self.unet.config
        latent = b.input("latent", (1, self.rows, self.columns, config.in_channels))
        time = b.input("time", (1, 1, 1, config.time_width))
        text = b.input("text", (self.batch, self.tokens, 1, config.text_width), "job")
        added = b.input("added", (self.batch, 1, 1, config.added_width), "job") if config.added_width else None

        def residuals() -> Sequence[Value]:
            each = []
            with b.module("controlnet"):
                for index, net in self.controlnets:
                    scale, channels = net.config.downscale, net.config.hint_channels
                    hint = b.input(f"hint{index}", (1, self.rows * scale, self.columns * scale, channels), "job")
                    strength = b.input(f"strength{index}", (1, 1, 1, 1))
                    each.append(networks.controlnet(b, net, latent, time, text, hint, strength, added))
            return networks.sum_residuals(each)

        if self.predicts:
            late = [b.input(name, shape, "late") for name, shape in _named(self.late).items()]
            return b.finish(y=networks.unet(b, self.unet, latent, time, text, added, residuals, late))
        return b.finish(**_named(residuals()))


Recipe = Text | Autoencoder | Step


def _named(residuals: Sequence[T]) -> dict[str, T]:
    """Outputs travel in the order of their names, and the up path needs the last residual first."""
    return {f"residual{len(residuals) - index:03d}": residual for index, residual in enumerate(residuals)}


@lru_cache(GRAPHS_KEPT)
def graph_of(recipe: Recipe) -> Graph:
    return recipe.build()


@lru_cache(GRAPHS_KEPT)
def step_recipes(bare: Step, layout: Layout, controlnets: tuple[ControlNet, ...]) -> tuple[Step, ...]:
    """One for each part of the layout: the ControlNets that run apart, then the UNets. `bare` is the UNet alone."""

    def recipe(half: int | None, indices: Sequence[int]) -> Step:
        numbered = tuple((index, controlnets[index]) for index in indices)
        return replace(bare, batch=bare.batch if half is None else 1, controlnets=numbered)

    controls = [replace(recipe(part.half, part.controlnets), predicts=False) for part in layout.controls]
    unets = []
    for part in layout.unets:
        own, given = recipe(part.half, part.controlnets), []
        for source, control in zip(layout.controls, controls, strict=True):
            if source.feeds(part):
                shapes = graph_of(control).output_shapes.values()
                given.append([s._replace(n=min(s.n, own.batch) if source.half is None else own.batch) for s in shapes])
        late = tuple(Shape(*map(max, zip(*shapes, strict=True))) for shapes in zip(*given, strict=True))
        unets.append(replace(own, late=late))
    return (*controls, *unets)
