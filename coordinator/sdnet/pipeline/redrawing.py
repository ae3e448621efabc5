"""Draws a large picture again tile by tile, on all the sessions of a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from sdnet import pictures
from sdnet.cluster import Batch
from sdnet.pictures.regions import Box, size_of
from sdnet.pictures.tiles import Mosaic, Tiles
from sdnet.pipeline.batching import hand_out
from sdnet.pipeline.drawing import Drawing, Shared
from sdnet.pipeline.inputs import Inputs
from sdnet.pipeline.prepare import Prepared
from sdnet.pipeline.steps import Steps
from sdnet.sampling import Noise

PREVIEW_SIDE = 256


def redraw(prepared: Prepared, batch: Batch, shared: Shared, noise: Callable[[], Noise], steps: Steps) -> Image.Image:
    """Neighbours start from the same noise where they overlap, so they draw much the same there."""
    options, inputs, space, tiles = prepared.options, prepared.inputs, prepared.model.latent, prepared.inputs.tiles
    assert tiles is not None
    base = _enlarged(prepared, batch, shared, noise, steps)
    maps = [pictures.resize_picture(each, tiles.size, "crop") if each else base for each in inputs.maps]
    field = noise()((1, *space.cells(tiles.covered), space.channels))
    mosaic, sketch, drawn = Mosaic(tiles), _Sketch(base, tiles), dict[int, Image.Image]()
    strength = options.hires_denoising_strength if options.hires else options.strength

    def draw(session: int, index: int) -> None:
        start, hints = tiles.cut(base, index), tuple(tiles.cut(each, index) for each in maps)
        tile = replace(
            prepared,
            options=replace(options, init_img=start, strength=strength),
            inputs=Inputs((tiles.tile,), start, maps=hints, image_prompt=inputs.image_prompt),
            passes=prepared.passes[-1:],
        )
        left, top, right, bottom = (length // space.downscale for length in tiles.box(index))
        own = partial(_TileNoise, field[:, top:bottom, left:right], options.rng)
        drawing = Drawing(tile, batch.sessions[session], shared)
        drawn[index] = pictures.flattened(drawing.draw(own, steps.framed(partial(sketch.shown, index))))
        sketch.add(index, drawn[index])

    hand_out(len(tiles), batch, draw, lambda index: mosaic.add(index, drawn.pop(index)))
    return mosaic.picture


def _enlarged(
    prepared: Prepared, batch: Batch, shared: Shared, noise: Callable[[], Noise], steps: Steps
) -> Image.Image:
    how, inputs = prepared.between, prepared.inputs
    assert how is not None
    if prepared.options.hires:
        picture = Drawing(replace(prepared, passes=prepared.passes[:1]), batch.sessions[0], shared).draw(noise, steps)
    else:
        assert inputs.start is not None
        picture = pictures.resize_picture(inputs.start, how.source, "crop")
    return shared.enlarge(pictures.flattened(picture), how)


class _TileNoise(Noise):
    """What a sampler adds later is the tile's own. Its seed follows from the first, and so from the picture's."""

    def __init__(self, first: np.ndarray, rng: str) -> None:
        super().__init__(int(first[0, 0, 0, :1].view(np.uint32)[0]), rng)
        self._waiting = [np.ascontiguousarray(first)]

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._waiting.pop() if self._waiting else super().__call__(shape)


class _Sketch:
    """The picture in small, as far as it has come."""

    def __init__(self, base: Image.Image, tiles: Tiles) -> None:
        self._picture = ImageOps.contain(base, (PREVIEW_SIDE, PREVIEW_SIDE), Image.Resampling.BOX)
        self._tiles, self._scale = tiles, self._picture.width / base.width

    def _paste(self, picture: Image.Image, index: int, tile: Image.Image) -> Image.Image:
        left, top, right, bottom = (round(length * self._scale) for length in self._tiles.box(index))
        box: Box = left, top, max(right, left + 1), max(bottom, top + 1)
        picture.paste(tile.resize(size_of(box)), box)
        return picture

    def add(self, index: int, tile: Image.Image) -> None:
        self._paste(self._picture, index, tile)

    def shown(self, index: int, preview: Image.Image) -> Image.Image:
        return self._paste(self._picture.copy(), index, preview)
