"""Tells a ready control map from a photo by its look, so that only photos are given to a detector.

A pose is thin strokes in pure colours on black. Lines are thin grey strokes on black or on white. A depth map is
grey and has edges, but none of a photograph's texture.
"""

from __future__ import annotations

from typing import Literal

import numpy as np
from PIL import Image

MapKind = Literal["pose", "depth", "lines"]

_SIDE = 384  # a picture is judged with its longer side at most this long
_NOISE = 12  # the levels by which JPEG and resizing disturb a flat area
_PAPER_LEVEL = 2  # JPEG leaves a wide black or white area so many levels off
_MOST_COLOURED = 0.06  # the share of a grey picture's pixels, apart from black and white ones
_LEAST_PAPER = 0.4  # the share of a drawing that is plain black or white
_STROKE_WIDTH = 15  # few parts of a pose or a line drawing are this thick
# The share of a drawing's ink that is in such parts. Soft edges are bold and spread, but so do faint lights at night.
_MOST_THICK_IF_BOLD = 0.42
_MOST_THICK_IF_FAINT = 0.07
_BOLD_LEVEL = 96
_LEAST_BOLD = 0.66  # the share of a bold drawing's ink that is above that level
_MOST_TINT = 0.15  # of a line drawing's ink
_LEAST_PURE = 0.5  # the share of a pose's strokes that have a pure colour, since its face is white
_LEAST_HUES = 4  # of twelve
_TEXTURE_WIDTH = 7
_RINGING = 0.04  # the share of an edge's height by which JPEG disturbs the pixels beside it
_MOST_TEXTURE = 0.125


def kind_of_map(picture: Image.Image) -> MapKind | None:
    """The result is None for a photo, a painting or anything else that is not a map."""
    scale = min(1, _SIDE / max(picture.size))
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    # Single pixels keep a photograph's grain and a drawing's clean paper, and only averages keep every thin line.
    sampled = picture.resize(size, Image.Resampling.NEAREST)
    darkest, brightest = _extremes(sampled)
    is_black = brightest <= _NOISE
    is_white = darkest >= 255 - _NOISE
    is_grey = np.sum(brightest - darkest > _NOISE) <= _MOST_COLOURED * np.sum(~is_black & ~is_white)
    if max(is_black.mean(), is_white.mean()) >= _LEAST_PAPER:
        is_on_black = is_black.mean() > is_white.mean()
        ink = brightest if is_on_black else 255 - darkest
        is_bold = ink[ink > _BOLD_LEVEL].sum() > _LEAST_BOLD * ink[ink > _PAPER_LEVEL].sum()
        averaged = picture.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
        if kind := _kind_of_drawing(averaged, is_on_black, is_bold):
            return kind
    return "depth" if is_grey and _texture(np.asarray(sampled.convert("L"), np.int16)) <= _MOST_TEXTURE else None


def _extremes(picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest channel of each pixel."""
    channels = [np.asarray(channel, np.int16) for channel in picture.split()]
    return np.minimum.reduce(channels), np.maximum.reduce(channels)


def _kind_of_drawing(picture: Image.Image, is_on_black: bool, is_bold: bool) -> MapKind | None:
    darkest, brightest = _extremes(picture)
    ink = ((brightest if is_on_black else 255 - darkest) - _PAPER_LEVEL).clip(min=0)
    if not ink.any():
        return None
    thick = _without_peaks(ink, _STROKE_WIDTH).sum() / ink.sum()
    if is_on_black and thick < _MOST_THICK_IF_BOLD and _has_pose_colours(picture):
        return "pose"
    is_grey = np.sum(brightest - darkest) < _MOST_TINT * ink.sum()
    return "lines" if is_grey and thick < (_MOST_THICK_IF_BOLD if is_bold else _MOST_THICK_IF_FAINT) else None


def _has_pose_colours(picture: Image.Image) -> bool:
    """Lights at night have few hues, and OpenPose's limbs and fingers go round the colour wheel."""
    hue, saturation, value = np.moveaxis(np.asarray(picture.convert("HSV"), np.int16), 2, 0)
    is_lit = value > max(2 * _NOISE, value.max() // 3)
    hues = hue[is_lit & (saturation > 150)]
    counts = np.bincount(hues * 12 // 256)
    return bool(len(hues) > _LEAST_PURE * is_lit.sum() and np.sum(counts > 0.02 * len(hues)) >= _LEAST_HUES)


def _texture(grey: np.ndarray) -> float:
    """How much of the change between nearby pixels turns back, from 0 for slopes and steps to about 0.5 for noise.

    Texture has both peaks and pits, while a thin object in a depth map gives only one of them.
    """
    least = _least_nearby(grey, _TEXTURE_WIDTH)
    most = -_least_nearby(-grey, _TEXTURE_WIDTH)
    # A depth map's empty background and its holes are black, and their outlines would count as texture.
    is_counted = (least > _PAPER_LEVEL) & (most < 255 - _PAPER_LEVEL)
    low, high = np.percentile(grey, (0.5, 99.5))
    tolerance = max(1, (high - low) / 128) + _RINGING * (most - least)

    def amount(heights: np.ndarray) -> float:
        return float(np.sum((heights - tolerance)[is_counted].clip(min=0) ** 0.25))  # the root favours faint detail

    peaks, pits = (amount(plane - _without_peaks(plane, _TEXTURE_WIDTH)) for plane in (grey, -grey))
    return min(peaks, pits) / max(1, amount(most - least))


def _without_peaks(plane: np.ndarray, width: int) -> np.ndarray:
    """Morphological opening, which removes whatever is bright and narrower than `width`."""
    return -_least_nearby(-_least_nearby(plane, width), width)


def _least_nearby(plane: np.ndarray, width: int) -> np.ndarray:
    for _ in range(2):  # down the columns, and then along the rows
        padded = np.pad(plane, ((width // 2, width // 2), (0, 0)), mode="edge")
        plane = np.minimum.reduce([padded[start : start + len(plane)] for start in range(width)]).T
    return plane
