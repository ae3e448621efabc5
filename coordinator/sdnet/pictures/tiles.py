"""Covers a picture with overlapping tiles of one size, and puts what is made of them together without seams."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from sdnet.pictures.regions import Box, Size


def _axis(length: int, most: int, overlap: int, multiple: int, shrink: bool) -> tuple[int, tuple[int, ...]]:
    """A tile's side, and where each begins."""
    length, overlap = math.ceil(length / multiple), math.ceil(overlap / multiple)
    side = min(max(most // multiple, overlap + 1), length)
    gaps = math.ceil((length - side) / (side - overlap)) if side < length else 0
    if shrink:
        side = math.ceil((length + gaps * overlap) / (gaps + 1))
    return side * multiple, tuple(index * (length - side) // max(gaps, 1) * multiple for index in range(gaps + 1))


@dataclass(frozen=True)
class Tiles:
    """In reading order. They may reach beyond the right and the lower edge, by less than their multiple."""

    size: Size  # of the picture
    tile: Size
    lefts: tuple[int, ...]
    tops: tuple[int, ...]

    @classmethod
    def over(cls, size: Size, side: int, overlap: int, multiple: int, *, shrink: bool = False) -> Tiles:
        """With `shrink` they are no larger than that many need to be. Otherwise they overlap more."""
        (width, lefts), (height, tops) = (_axis(length, side, overlap, multiple, shrink) for length in size)
        return cls(size, (width, height), lefts, tops)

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

    def scaled(self, factor: int) -> Tiles:
        (width, height), (across, down) = self.size, self.tile
        lefts, tops = (tuple(start * factor for start in starts) for starts in (self.lefts, self.tops))
        return Tiles((width * factor, height * factor), (across * factor, down * factor), lefts, tops)


class Mosaic:
    """Takes the tiles in reading order, and holds only the picture and one row of them.

    Each fades in over its overlap with the one before, leaving out `margin` pixels at both ends.
    """

    def __init__(self, tiles: Tiles, margin: int = 0, channels: int = 3, depth: DTypeLike = np.uint8) -> None:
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
