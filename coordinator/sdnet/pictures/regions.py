"""The part of a picture that inpainting draws, while the rest keeps its pixels."""

from __future__ import annotations

from dataclasses import dataclass

from PIL.Image import Image

from sdnet.pictures.resizing import resize_picture

Size = tuple[int, int]
Box = tuple[int, int, int, int]


def region(painted: Box, padding: int, whole: Size, size: Size) -> Box:
    """Pad the painted box, and widen it to the shape of `size` as far as the picture allows."""
    left, top = max(painted[0] - padding, 0), max(painted[1] - padding, 0)
    right, bottom = min(painted[2] + padding, whole[0]), min(painted[3] + padding, whole[1])
    scale = max((right - left) / size[0], (bottom - top) / size[1])
    width, height = min(round(size[0] * scale), whole[0]), min(round(size[1] * scale), whole[1])
    width, height = max(width, 1), max(height, 1)
    left = min(max((left + right - width) // 2, 0), whole[0] - width)
    top = min(max((top + bottom - height) // 2, 0), whole[1] - height)
    return left, top, left + width, top + height


def size_of(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


@dataclass(frozen=True)
class Region:
    whole: Image  # RGB or RGBA
    mask: Image  # of the same size, with its soft edge
    box: Box

    def cut(self, picture: Image, size: Size) -> Image:
        """Cut this region out of any picture that shows the same scene as `whole`."""
        return resize_picture(resize_picture(picture, self.whole.size).crop(self.box), size)

    def paste(self, drawn: Image) -> Image:
        result = self.whole.convert("RGBA") if drawn.mode == "RGBA" else self.whole.copy()
        result.paste(resize_picture(drawn, size_of(self.box)), self.box, steep(self.mask.crop(self.box)))
        return result


def steep(soft: Image) -> Image:
    """Harden a soft mask for pasting, because pasting with the soft one would blend its edge twice."""
    return soft.point(lambda value: min(255, value * 8))
