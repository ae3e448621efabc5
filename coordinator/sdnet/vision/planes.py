"""Converts between pictures and the planes of floats that detectors take and give."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.vision.network import Network

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def planes_of(picture: Image.Image) -> np.ndarray:
    """Return (1, 3, height, width), with values from 0 to 255."""
    return np.asarray(picture, np.float32).transpose(2, 0, 1)[None]


def imagenet_planes(picture: Image.Image) -> np.ndarray:
    """Return (1, 3, height, width), normalised as for a network that was first trained on ImageNet."""
    return (planes_of(picture) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION


def input_size(network: Network, usual: tuple[int, int]) -> tuple[int, int]:
    """The width and the height to give the network: those that its file fixes, or else the usual ones."""
    _, _, height, width = network.input_shape
    return width or usual[0], height or usual[1]


def output_plane(network: Network, planes: np.ndarray) -> np.ndarray:
    """Run a network that gives one value for each pixel, and return (height, width).

    Some exports keep the coarser results that training needs, so the largest output is taken.
    """
    output = max(network.run(planes).values(), key=np.size)
    if output.ndim < 2 or output.shape[:-2] not in ((), (1,), (1, 1)) or not _is_like(output, planes):
        raise network.refusal(f"it gives an array of shape {output.shape}, and not one value for each pixel")
    if not np.isfinite(output).all():
        raise network.refusal("it gives values that are not numbers")
    return output.reshape(output.shape[-2:]).astype(np.float32)


def _is_like(output: np.ndarray, planes: np.ndarray) -> bool:
    """A table of boxes or points has nothing like the input's proportions. A traced export may fix its output's."""
    height, width = output.shape[-2:]
    return width > 0 and 1 / 4 < (height * planes.shape[3]) / (width * planes.shape[2]) < 4


def grey_picture(plane: np.ndarray) -> Image.Image:
    """Convert values from 0 to 1."""
    return Image.fromarray(np.rint(plane.clip(0, 1) * 255).astype(np.uint8))
