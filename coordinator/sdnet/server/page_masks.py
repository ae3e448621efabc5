"""Draws the strokes of the page's brush, at the picture's full size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from sdnet.options import OptionError

MAX_PAINTED_PIXELS = 20_000_000_000  # counting each as often as it is painted over: some seconds of work
_Coordinate = Annotated[float, Field(ge=-1e7, le=1e7)]  # a stroke may leave the picture


class Stroke(BaseModel):
    """In the pixels of the upright picture, with (0, 0) at its corner."""

    erase: bool = False
    width: float = Field(gt=0, le=1e5)
    points: list[tuple[_Coordinate, _Coordinate]] = Field(min_length=1)

    @property
    def area(self) -> float:
        length = sum(math.dist(*ends) for ends in pairwise(self.points))
        return (length + len(self.points) * self.width) * max(self.width, 16)


def check_area(strokes: Sequence[Stroke]) -> None:
    if sum(stroke.area for stroke in strokes) > MAX_PAINTED_PIXELS:
        raise OptionError("--mask: the mask has too many strokes; clear it, and paint it with fewer")


def paint(mask: Image.Image, strokes: Sequence[Stroke]) -> None:
    draw = ImageDraw.Draw(mask)
    for stroke in strokes:
        ink, radius = 0 if stroke.erase else 255, max(stroke.width - 1, 0) / 2
        points = [(round(x - 0.5), round(y - 0.5)) for x, y in stroke.points]  # Pillow counts from a pixel's centre
        draw.line(points, ink, max(round(stroke.width), 1))
        for x, y in points:
            draw.ellipse((round(x - radius), round(y - radius), round(x + radius), round(y + radius)), ink)
            draw.point((x, y), ink)
