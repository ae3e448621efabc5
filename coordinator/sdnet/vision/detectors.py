"""Opens a detector of faces or of other objects, whichever kind the file holds."""

from __future__ import annotations

import os
from typing import Protocol

from PIL.Image import Image

from sdnet.vision import yunet
from sdnet.vision.boxes import Detection
from sdnet.vision.network import Network
from sdnet.vision.yolo import Yolo

_WHAT = "a YuNet or YOLO detector"


class Detector(Protocol):
    labels: tuple[str, ...]  # the classes that it finds
    confidence: float  # the least score that it reports, unless it is given another

    def detect(
        self, picture: Image, confidence: float | None = None, nms: float | None = None, input_size: int | None = None
    ) -> list[Detection]:
        """What the picture shows, best first. A box may reach beyond the picture.

        Of two boxes whose intersection over union exceeds `nms`, the better is kept. `input_size` is the longer side
        at which a YOLO sees the picture, if its file leaves that free.
        """


def load_detector(path: str | os.PathLike[str]) -> Detector:
    network = Network(path, _WHAT)
    if not network.output_shapes.keys() >= yunet.OUTPUTS:
        return Yolo(network)
    # OpenCV Zoo's file declares one size, though its layers take any. OpenCV runs it at the picture's size too.
    has_fixed_size = any(network.input_shape[2:])
    return yunet.YuNet(Network(path, _WHAT, any_size=True) if has_fixed_size else network)
