"""The preview of a picture that is redrawn in parts, such as tiles or faces."""

from __future__ import annotations

from PIL import Image, ImageOps

from sdnet.pictures.regions import Box, size_of
from sdnet.pipeline.stages.upscale import PREVIEW_SIDE


class Sketch:
    """The picture in small, as far as it has come. Each box is in the pixels of the full picture."""

    def __init__(self, base: Image.Image) -> None:
        self._picture = ImageOps.contain(base, (PREVIEW_SIDE, PREVIEW_SIDE), Image.Resampling.BOX)
        self._scale = self._picture.width / base.width

    def add(self, box: Box, part: Image.Image) -> None:
        self._paste(self._picture, box, part)

    def shown(self, box: Box, preview: Image.Image) -> Image.Image:
        """A copy with the preview of a part that is still being drawn."""
        return self._paste(self._picture.copy(), box, preview)

    def _paste(self, picture: Image.Image, box: Box, part: Image.Image) -> Image.Image:
        left, top, right, bottom = (round(length * self._scale) for length in box)
        small: Box = left, top, max(right, left + 1), max(bottom, top + 1)
        picture.paste(part.resize(size_of(small)), small)
        return picture
