"""Separates a picture's subject from its background with BiRefNet."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.vision.network import Network
from sdnet.vision.planes import grey_picture, imagenet_planes, input_size, output_plane

_USUAL_SIZE = (1024, 1024)  # it was trained on pictures that were stretched to a square
_ROUNDING = 0.01  # by which a probability may leave its range


class Matting:
    def __init__(self, path: str) -> None:
        self._network = Network(path, "a background removal model")

    def alpha(self, picture: Image.Image) -> Image.Image:
        """Return a mask in L, in which the subject is 255."""
        stretched = picture.resize(input_size(self._network, _USUAL_SIZE), Image.Resampling.BILINEAR)
        subject = output_plane(self._network, imagenet_planes(stretched))
        # The maker's exports give logits, and some others end in the sigmoid.
        if subject.min() < -_ROUNDING or subject.max() > 1 + _ROUNDING:
            subject = (1 + np.tanh(subject / 2)) / 2  # this form of the sigmoid cannot overflow
        return grey_picture(subject).resize(picture.size, Image.Resampling.BICUBIC)
