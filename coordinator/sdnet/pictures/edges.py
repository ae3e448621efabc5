"""Canny's edge detector, with the conventions of OpenCV's, on whose output the Canny ControlNets were trained."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image


def canny(picture: Image.Image, low: float = 100, high: float = 200) -> Image.Image:
    """Return white edges on black, in RGB. Resize the picture first, so that the edges stay one pixel wide."""
    low, high = sorted((low, high))
    dx, dy = _gradient(np.asarray(picture.convert("RGB"), np.int16))
    strength = np.abs(dx) + np.abs(dy)
    candidates = _ridges(strength, dx, dy) & (strength > low)
    edges = _connected(candidates, candidates & (strength > high))
    return Image.fromarray(edges.astype(np.uint8) * 255).convert("RGB")


def _gradient(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Sobel gradient of whichever channel changes most at each pixel."""
    dx, dy = _sobel(pixels[..., 0])
    for channel in (1, 2):
        own_dx, own_dy = _sobel(pixels[..., channel])
        is_stronger = np.abs(own_dx) + np.abs(own_dy) > np.abs(dx) + np.abs(dy)
        dx += (own_dx - dx) * is_stronger  # which is several times as quick as np.where
        dy += (own_dy - dy) * is_stronger
    return dx, dy


def _sobel(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    padded = np.pad(plane, 1, mode="edge")
    across = padded[:, 2:] - padded[:, :-2]
    down = padded[2:] - padded[:-2]
    dx = across[:-2] + 2 * across[1:-1] + across[2:]
    dy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return dx, dy


def _ridges(strength: np.ndarray, dx: np.ndarray, dy: np.ndarray) -> np.ndarray:
    """Find the pixels that are stronger than both neighbours along their gradient. Of two equals, the first wins."""
    padded = np.pad(strength, 1)
    rows, columns = strength.shape

    def neighbour(down: int, right: int) -> np.ndarray:
        return padded[1 + down : 1 + down + rows, 1 + right : 1 + right + columns]

    slope = np.float32(math.tan(math.pi / 8))
    return np.select(
        [np.abs(dy) < slope * np.abs(dx), np.abs(dx) < slope * np.abs(dy), (dx < 0) == (dy < 0)],
        [
            (strength > neighbour(0, -1)) & (strength >= neighbour(0, 1)),
            (strength > neighbour(-1, 0)) & (strength >= neighbour(1, 0)),
            (strength > neighbour(-1, -1)) & (strength > neighbour(1, 1)),
        ],
        (strength > neighbour(-1, 1)) & (strength > neighbour(1, -1)),
    )


def _connected(candidates: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Find the candidates that a chain of candidates joins to a seed."""
    unreached = np.pad(candidates, 1).ravel()
    stride = candidates.shape[1] + 2
    around = (np.arange(-1, 2)[:, None] * stride + np.arange(-1, 2)).ravel()
    frontier = np.flatnonzero(np.pad(seeds, 1))
    while len(frontier):
        unreached[frontier] = False
        nearby = (frontier[:, None] + around).ravel()
        frontier = np.unique(nearby[unreached[nearby]])
    return candidates & ~unreached.reshape(-1, stride)[1:-1, 1:-1]
