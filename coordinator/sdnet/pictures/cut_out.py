"""Cuts a subject out of a picture, given its matte."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.pictures.raster import Raster

_COLOUR_CELLS = 48  # along the longer side. The colours near an edge are averaged over cells of that size


def cut_out(raster: Raster, matte: Image.Image) -> Raster:
    """`matte` is in L, with 255 for the subject. The depth and the colour profile stay, except that of CMYK.

    The background's pixels are erased, and not merely hidden.
    """
    if raster.mode == "CMYK":
        raster = Raster.of(raster.in_srgb())
    values = raster.values
    white = np.iinfo(values.dtype).max
    colours = values[..., :-1] if raster.has_alpha else values
    levels = np.asarray(matte)
    result = np.dstack([colours, levels.astype(values.dtype) * (white // 255)])
    edge = np.nonzero((levels > 0) & (levels < 255))
    result[..., :-1][edge] = np.rint(_subject_colours(colours, levels, edge)).clip(0, white)
    if raster.has_alpha:
        result[..., -1] = np.minimum(result[..., -1], values[..., -1])
    result[result[..., -1] == 0] = 0
    return Raster(result, raster.mode.removesuffix("A") + "A", raster.profile)


def _subject_colours(colours: np.ndarray, levels: np.ndarray, edge: tuple[np.ndarray, ...]) -> np.ndarray:
    """Take the background's colour out of the partly transparent pixels, where it would show as a halo.

    This is the blur fusion of Forte and Pitié (2021).
    """
    stride = -(-max(levels.shape) // (8 * _COLOUR_CELLS))
    few = colours[::stride, ::stride].astype(np.float32)
    share = levels[::stride, ::stride, None] / np.float32(255)
    rows, columns = (index // stride for index in edge)
    subject = _nearby_mean(few, share**4)[rows, columns]
    background = _nearby_mean(few, (1 - share) ** 4)[rows, columns]
    alpha = levels[edge][:, None] / np.float32(255)
    return subject + alpha * (colours[edge] - alpha * subject - (1 - alpha) * background)


def _nearby_mean(colours: np.ndarray, weights: np.ndarray) -> np.ndarray:
    size = colours.shape[1], colours.shape[0]
    cells = [max(1, round(_COLOUR_CELLS * side / max(size))) for side in size]

    def blurred(plane: np.ndarray) -> np.ndarray:
        coarse = Image.fromarray(plane).resize(cells, Image.Resampling.BILINEAR)
        return np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))

    weights = weights[..., 0] + np.float32(1e-6)
    return np.dstack([blurred(plane * weights) for plane in np.moveaxis(colours, 2, 0)]) / blurred(weights)[..., None]
