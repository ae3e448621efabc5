"""Line art from Informative Drawings, the network that made the training data of ControlNet 1.1 Lineart."""

from __future__ import annotations

from PIL import Image

from sdnet.vision.network import Network
from sdnet.vision.planes import grey_picture, input_size, output_plane, planes_of

# ControlNet's annotator works at this size whatever is drawn, and the width of the lines follows from it.
_SHORTER_SIDE = 512
_MULTIPLE = 64
_LONGEST_SIDE = 3 * _SHORTER_SIDE  # which bounds the memory for a panorama


class LineartDetector:
    def __init__(self, path: str) -> None:
        self._network = Network(path, "a line art model")

    def map(self, picture: Image.Image) -> Image.Image:
        """The network draws in black on white, and the ControlNets take white lines on black."""
        size = input_size(self._network, _usual_size(*picture.size))
        paper = output_plane(self._network, planes_of(picture.resize(size, Image.Resampling.LANCZOS)) / 255)
        return grey_picture(1 - paper).resize(picture.size, Image.Resampling.BILINEAR).convert("RGB")


def _usual_size(width: int, height: int) -> tuple[int, int]:
    scale = min(_SHORTER_SIDE / min(width, height), _LONGEST_SIDE / max(width, height))
    columns, rows = (max(1, round(side * scale / _MULTIPLE)) for side in (width, height))
    return columns * _MULTIPLE, rows * _MULTIPLE
