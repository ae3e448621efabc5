"""What a detector finds, and non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Detection:
    box: tuple[float, float, float, float]  # left, top, right and bottom, in the picture's pixels
    score: float
    label: str = ""  # its class, such as "face"
    landmarks: np.ndarray | None = None  # of a face, (5, 2): the eyes, the nose and the corners of the mouth
    mask: Image | None = None  # from a segmentation model: in L, to be stretched over the box

    @property
    def area(self) -> float:
        left, top, right, bottom = self.box
        return (right - left) * (bottom - top)


def suppress(boxes: np.ndarray, scores: np.ndarray, most_overlap: float) -> list[int]:
    """Return the indices of the boxes to keep, best first. `boxes` is (count, 4), laid out as `Detection.box`.

    A box is dropped if its intersection over union with a better one that is kept exceeds `most_overlap`.
    """
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    waiting = np.argsort(-scores, kind="stable")
    kept = []
    while len(waiting):
        best, rest = waiting[0], waiting[1:]
        kept.append(int(best))
        sides = np.minimum(boxes[best, 2:], boxes[rest, 2:]) - np.maximum(boxes[best, :2], boxes[rest, :2])
        shared = sides.clip(min=0).prod(axis=1)
        waiting = rest[shared <= most_overlap * (areas[best] + areas[rest] - shared)]
    return kept
