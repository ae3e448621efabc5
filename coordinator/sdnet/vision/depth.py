"""Depth maps from Depth Anything V2, with the picture prepared as transformers' `DPTImageProcessor` prepares it."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.vision.network import Network
from sdnet.vision.planes import grey_picture, imagenet_planes, input_size, output_plane

_SIDE = 518
_PATCH = 14
_LONGEST_SIDE = 3 * _SIDE  # for panoramas, since attention grows with the square of the area


class DepthEstimator:
    def __init__(self, path: str) -> None:
        self._network = Network(path, "a depth model")

    def map(self, picture: Image.Image) -> Image.Image:
        """The nearest point is white and the farthest is black, as the depth ControlNets expect."""
        size = input_size(self._network, _usual_size(*picture.size))
        nearness = output_plane(self._network, imagenet_planes(picture.resize(size, Image.Resampling.BICUBIC)))
        nearness = np.array(Image.fromarray(nearness).resize(picture.size, Image.Resampling.BICUBIC))
        nearness -= nearness.min()
        nearness /= nearness.max() or 1
        return grey_picture(nearness).convert("RGB")


def _usual_size(width: int, height: int) -> tuple[int, int]:
    """One side becomes `_SIDE`, whichever changes the picture less, and both are whole numbers of patches."""
    scale = min(_SIDE / height, _SIDE / width, key=lambda scale: abs(1 - scale))
    scale = min(scale, _LONGEST_SIDE / max(width, height))
    columns, rows = (max(1, round(side * scale / _PATCH)) for side in (width, height))
    return columns * _PATCH, rows * _PATCH
