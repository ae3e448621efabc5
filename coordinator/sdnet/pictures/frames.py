"""A picture of any size, within the slightly larger one that a model can draw."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from sdnet.pictures.regions import Box, Size
from sdnet.pictures.resizing import Span, resize_picture


@dataclass(frozen=True)
class Frame:
    """The picture lies in the middle of what is drawn, and the spare pixels around it are cropped."""

    size: Size  # as it was asked for
    inner: Size  # while it is drawn. It is `size`, unless that is too small for the model
    drawn: Size  # with the spare pixels

    @classmethod
    def exact(cls, size: Size) -> Frame:
        return cls(size, size, size)

    @property
    def box(self) -> Box:
        """Where the picture is in what is drawn."""
        left, top = ((drawn - inner) // 2 for drawn, inner in zip(self.drawn, self.inner, strict=True))
        return left, top, left + self.inner[0], top + self.inner[1]

    def padded(self, picture: Image.Image) -> Image.Image:
        """An input as the model gets it. The spare pixels mirror its edges, so that the model sees no border."""
        if picture.size == self.inner == self.drawn:
            return picture
        values = np.asarray(resize_picture(picture, self.inner))
        left, top, right, bottom = self.box
        margins = [(top, self.drawn[1] - bottom), (left, self.drawn[0] - right), (0, 0)]
        return Image.fromarray(np.pad(values, margins[: values.ndim], mode="reflect"))

    def cropped(self, drawn: Image.Image) -> Image.Image:
        """The picture that was asked for, from what was drawn."""
        return drawn if self.size == self.drawn else resize_picture(drawn.crop(self.box), self.size)

    def spans_in(self, other: Frame) -> tuple[Span, Span]:
        """Where all that is drawn here lies in what `other` draws, across and down, if their pictures coincide."""

        def span(axis: int) -> Span:
            start = other.box[axis] - self.box[axis] * other.inner[axis] / self.inner[axis]
            length = self.drawn[axis] * other.inner[axis] / self.inner[axis]
            return Span(start / other.drawn[axis], length / other.drawn[axis])

        return span(0), span(1)
