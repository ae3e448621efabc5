"""Covers a picture with overlapping tiles of one size, and puts what is made of them together without seams."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from sdnet.pictures.regions import Box, Size


def _axis(length: int, most: int, overlap: int, multiple: int, shrink: bool, nearest: bool) -> tuple[int, list[int]]:
    """A tile's side along one axis, and where each tile begins."""
    length = math.ceil(length / multiple)
    overlap = math.ceil(overlap / multiple)
    side = min(max(most // multiple, overlap + 1), length)
    gaps = math.ceil((length - side) / (side - overlap)) if side < length else 0
    if shrink:
        side = math.ceil((length + gaps * overlap) / (gaps + 1))
    rounded = round if nearest else math.floor
    starts = [rounded(index * (length - side) / max(gaps, 1)) for index in range(gaps + 1)]
    return side * multiple, [start * multiple for start in starts]


@dataclass(frozen=True)
class TileGrid:
    """Tiles of one size in reading order, so that one graph serves them all.

    They may reach beyond the right and the lower edge, by less than their multiple.
    """

    size: Size  # of the picture
    tile: Size
    lefts: tuple[int, ...]
    tops: tuple[int, ...]

    @classmethod
    def over(
        cls, size: Size, side: int, overlap: int, multiple: int, *, shrink: bool = False, nearest: bool = False
    ) -> TileGrid:
        """With `shrink`, the tiles are no larger than that many need to be. Otherwise they overlap more.

        They are spread evenly. Their positions are rounded down, or with `nearest` to the nearest multiple.
        """
        width, lefts = _axis(size[0], side, overlap, multiple, shrink, nearest)
        height, tops = _axis(size[1], side, overlap, multiple, shrink, nearest)
        return cls(size, (width, height), tuple(lefts), tuple(tops))

    def __len__(self) -> int:
        return len(self.lefts) * len(self.tops)

    @property
    def covered(self) -> Size:
        return self.box(len(self) - 1)[2:]

    def box(self, index: int) -> Box:
        left, top = self.lefts[index % len(self.lefts)], self.tops[index // len(self.lefts)]
        return left, top, left + self.tile[0], top + self.tile[1]

    def cut(self, picture: Image.Image, index: int) -> Image.Image:
        left, top, right, bottom = self.box(index)
        inside = picture.crop((left, top, min(right, picture.width), min(bottom, picture.height)))
        return Image.fromarray(self._padded(np.asarray(inside)))

    def cut_values(self, values: np.ndarray, index: int) -> np.ndarray:
        left, top, right, bottom = self.box(index)
        return self._padded(values[top:bottom, left:right])

    def _padded(self, inside: np.ndarray) -> np.ndarray:
        """What lies beyond the edge mirrors what lies before it."""
        lacking = [(0, self.tile[1] - inside.shape[0]), (0, self.tile[0] - inside.shape[1]), (0, 0)]
        return np.pad(inside, lacking, mode="reflect")

    def scaled(self, factor: int) -> TileGrid:
        (width, height), (across, down) = self.size, self.tile
        lefts, tops = (tuple(start * factor for start in starts) for starts in (self.lefts, self.tops))
        return TileGrid((width * factor, height * factor), (across * factor, down * factor), lefts, tops)


class Mosaic:
    """Takes the tiles in reading order, and holds only the picture and one row of them.

    Each fades in over its overlap with the one before, leaving out `margin` pixels at both ends.
    """

    def __init__(self, tiles: TileGrid, margin: int = 0, channels: int = 3, depth: DTypeLike = np.uint8) -> None:
        self.values = np.zeros((tiles.size[1], tiles.size[0], channels), depth)
        self._tiles, self._margin = tiles, margin
        self._row = np.zeros((tiles.tile[1], tiles.size[0], channels), depth)

    @property
    def picture(self) -> Image.Image:
        return Image.fromarray(self.values)

    def add(self, index: int, tile: Image.Image | np.ndarray) -> None:
        tiles = self._tiles
        row, column = divmod(index, len(tiles.lefts))
        across = self._fade(tiles.lefts, column, tiles.tile[0])
        _fade_in(self._row.swapaxes(0, 1)[tiles.lefts[column] :], np.asarray(tile).swapaxes(0, 1), across)
        if column == len(tiles.lefts) - 1:
            _fade_in(self.values[tiles.tops[row] :], self._row, self._fade(tiles.tops, row, tiles.tile[1]))

    def _fade(self, starts: Sequence[int], index: int, side: int) -> np.ndarray:
        if not index:
            return np.full(side, 255, np.uint8)
        blended = max(starts[index - 1] + side - starts[index] - 2 * self._margin, 1e-6)
        return np.rint(255 * np.clip((np.arange(side) + 0.5 - self._margin) / blended, 0, 1)).astype(np.uint8)


def _fade_in(old: np.ndarray, new: np.ndarray, fade: np.ndarray) -> None:
    """Along the first axis, as far as both reach. `fade` rises to 255, and stays there."""
    length = min(len(old), len(new))
    blended = min(int(np.searchsorted(fade, 255)), length)
    share = fade[:blended, None, None].astype(np.uint32)
    old[:blended] = (old[:blended] * (255 - share) + new[:blended] * share + 127) // 255
    old[blended:length] = new[blended:length]


def run_in_tiles(
    run: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    side: int,
    scales: tuple[int, int],
    progress: Callable[[int, int], None],
) -> np.ndarray:
    """Run a VAE over tiles of `side` latent cells that overlap by a quarter or more, and blend the results in f32.

    `scales` holds the positions to the side of a latent cell, in `x` and in the result. Tiles of bytes give bytes.
    """
    before, after = scales
    cells = TileGrid.over((x.shape[2] // before, x.shape[1] // before), side, side // 4, 1, nearest=True)
    source = cells.scaled(before)
    target = cells.scaled(after)
    total: np.ndarray | None = None
    weights = np.zeros((target.size[1], target.size[0], 1), np.float32)
    for index in range(len(cells)):
        left, top, right, bottom = source.box(index)
        y = run(x[:, top:bottom, left:right])
        if total is None:
            total = np.zeros((*weights.shape[:2], y.shape[3]), np.float32)
        row, column = divmod(index, len(cells.lefts))
        weight = np.outer(_ramp(target.tops, row, target.tile[1]), _ramp(target.lefts, column, target.tile[0]))
        left, top, right, bottom = target.box(index)
        total[top:bottom, left:right] += y[0] * weight[..., None]
        weights[top:bottom, left:right] += weight[..., None]
        progress(index + 1, len(cells))
    assert total is not None
    total /= weights
    return (np.rint(total).astype(np.uint8) if y.dtype == np.uint8 else total)[None]


def _ramp(starts: Sequence[int], index: int, side: int) -> np.ndarray:
    """A tile's weight along one axis. It fades over each overlap, where the tile's padding makes it least right."""
    centres = np.arange(side, dtype=np.float32) + 0.5
    weight = np.ones_like(centres)
    if index > 0:
        weight *= np.minimum(centres / (starts[index - 1] + side - starts[index]), 1)
    if index + 1 < len(starts):
        weight *= np.minimum(centres[::-1] / (starts[index] + side - starts[index + 1]), 1)
    return weight
