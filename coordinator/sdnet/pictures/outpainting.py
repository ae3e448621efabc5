"""Outpainting: places a picture on a larger canvas, and joins it to what was drawn around it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from sdnet.pictures.reading import flattened
from sdnet.pictures.regions import Box, Size
from sdnet.pictures.resizing import resize_picture

_FILL_SIDE = 256  # the fill is smooth, so it is worked out at no more than this
_DRIFT_REACH = 4  # in bands: how far a local difference in colour is carried into the new part


@dataclass(frozen=True, eq=False)
class Extension:
    picture: Image.Image  # in RGB, at the size that it has in the result
    size: Size  # of the result
    corner: tuple[int, int]  # the picture's top left, in the result
    band: int  # so many of the picture's pixels, along each edge that is extended, fade into what was drawn
    repainted: Image.Image | None = None  # a mask over the picture, such as its background. It takes the band's place

    @property
    def box(self) -> Box:
        left, top = self.corner
        return left, top, left + self.picture.width, top + self.picture.height

    def padded(self, values: np.ndarray) -> np.ndarray:
        """Repeat the edges of an array of the picture's size, up to the result's."""
        left, top, right, bottom = self.box
        return np.pad(values, [(top, self.size[1] - bottom), (left, self.size[0] - right), (0, 0)], mode="edge")

    def canvas(self) -> Image.Image:
        """The picture with its edges drawn outwards and blurred, so that a horizon starts out at the right height."""
        streaked = Image.fromarray(self.padded(np.asarray(self.picture)))
        small = streaked.reduce(-(-max(self.size) // _FILL_SIDE))
        blurred = small.filter(ImageFilter.GaussianBlur(max(small.size) / 128))
        canvas = blurred.resize(self.size, Image.Resampling.BILINEAR)
        canvas.paste(self.picture, self.corner)
        return canvas

    def mask(self) -> Image.Image:
        """It is white in the new part, and fades to black across the band."""
        if self.repainted:
            mask = Image.new("L", self.size, 255)
            mask.paste(self.repainted, self.corner)
            return mask
        left, top, right, bottom = self.box
        across = self._fade(left, right, self.size[0])
        down = self._fade(top, bottom, self.size[1])
        return Image.fromarray(np.maximum(across[None], down[:, None]))

    def share_drawn(self) -> Image.Image:
        """How much of each pixel is taken from what was drawn. That is a blend already, so this fades sooner."""
        return self.mask().point(lambda level: min(255, 2 * level))

    def _fade(self, start: int, end: int, length: int) -> np.ndarray:
        at = np.arange(length) + 0.5
        depth = np.minimum(at - start if start else np.inf, end - at if end < length else np.full(length, np.inf))
        return np.rint(255 * np.clip(1 - depth / self.band, 0, 1)).astype(np.uint8)

    def joined(self, drawn: Image.Image) -> Image.Image:
        """Return the result, from what was drawn for the whole canvas at any size."""
        drawn = flattened(drawn)
        # Where the picture itself was repainted, its difference from what was drawn says nothing of a shift in colour.
        matched = resize_picture(drawn if self.repainted else self._in_own_colours(drawn), self.size)
        own = matched.copy()
        own.paste(self.picture, self.corner)
        return Image.composite(matched, own, self.share_drawn())

    def _in_own_colours(self, drawn: Image.Image) -> Image.Image:
        """The VAE and inpainting models shift colours a little, which would show as a step at the picture's edge.

        The shift is measured where the picture was redrawn, and is taken out of the new part as well.
        """
        scale = np.tile(np.divide(drawn.size, self.size), 2)
        box = tuple(map(float, self.box * scale))
        grid = max(1, round(self.picture.width / self.band)), max(1, round(self.picture.height / self.band))
        own = np.asarray(self.picture.resize(grid, Image.Resampling.BOX), np.float32)
        redrawn = np.asarray(drawn.resize(grid, Image.Resampling.BOX, box), np.float32)  # type: ignore[arg-type]
        shift = own - redrawn
        usual = np.median(shift, axis=(0, 1))
        # The cells in the band were meant to change, so they take the shift of their neighbours.
        left, top, right, bottom = self.box
        rows = np.arange(grid[1]).clip(top > 0, grid[1] - 1 - (bottom < self.size[1]))
        columns = np.arange(grid[0]).clip(left > 0, grid[0] - 1 - (right < self.size[0]))
        shift = shift[np.ix_(rows, columns)]
        down = _weights(drawn.height, box[1], box[3], grid[1])
        across = _weights(drawn.width, box[0], box[2], grid[0])
        local = np.einsum("yr,rcn,xc->yxn", down, shift - usual, across, optimize=True)
        return Image.fromarray(np.rint(np.asarray(drawn) + usual + local).clip(0, 255).astype(np.uint8))


def _weights(length: int, start: float, end: float, cells: int) -> np.ndarray:
    """How much each of `length` pixels takes from each of the `cells` between `start` and `end`, fading outside."""
    at = (np.arange(length) + 0.5 - start) / (end - start) * cells - 0.5
    inside = at.clip(0, cells - 1)
    linear = (1 - np.abs(inside[:, None] - np.arange(cells))).clip(min=0)
    outside = (np.abs(at - inside) - 0.5).clip(min=0)
    return (linear * np.exp(-outside / _DRIFT_REACH)[:, None]).astype(np.float32)
