"""Tells a ready control map from a photo by its look, so that only photos are given to a detector."""

from __future__ import annotations

from typing import Literal

import numpy as np
from PIL import Image

MapKind = Literal["pose", "depth", "lines"]

_SIDE = 384  # a picture is judged with its longer side at most this long
_SMALLEST_SIDE = 16


def kind_of_map(picture: Image.Image) -> MapKind | None:
    """The result is None for a photo, a painting or anything else that is not a map."""
    pixels = _reduced(picture)
    if min(pixels.shape[:2]) < _SMALLEST_SIDE:
        return None
    brightest = pixels.max(axis=2)
    colour = brightest - pixels.min(axis=2)
    is_grey = np.mean(colour > 24) < 0.0005
    if np.mean(brightest < 16) > 0.6 and not is_grey:
        lit = brightest > 60
        return "pose" if lit.any() and np.mean(colour[lit] > 0.7 * brightest[lit]) > 0.4 else None
    if not is_grey:
        return None
    bend = np.abs(np.diff(brightest, 2, axis=1))
    if np.mean(brightest < 16) + np.mean(brightest > 240) > 0.6 and bend.mean() > 3:
        return "lines"
    return "depth" if bend.mean() < 2 else None


def _reduced(picture: Image.Image) -> np.ndarray:
    factor = max(1, max(picture.size) // _SIDE)
    return np.asarray(picture.reduce(factor), np.int16)
