"""YuNet, the face detector of OpenCV's FaceDetectorYN.

It was trained on faces of 10 to 300 pixels, and takes the eyes or the nose of a much larger one for faces. So the
picture is searched at its own size, as OpenCV does, and then in ever smaller copies for the larger faces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from sdnet.vision.boxes import Detection, suppress
from sdnet.vision.network import Network

STRIDES = (8, 16, 32)
OUTPUTS = frozenset(f"{head}_{stride}" for head in ("cls", "obj", "bbox", "kps") for stride in STRIDES)
NMS = 0.3  # OpenCV's
MOST_CANDIDATES = 5000  # the same

# A large picture is searched in overlapping windows, which bounds the memory. Both are multiples of the last stride.
WINDOW = 1536
MARGIN = 192  # of a window, which only shows the surroundings of the faces in its middle

LARGEST_FACE = 300
REDUCTION = 3  # from one copy of the picture to the next
SAME_FACE = 0.7  # the intersection over union at which two copies agree on a face
CLEARLY_SURER = 0.1  # as a difference of scores


class _Candidates(NamedTuple):
    boxes: np.ndarray  # (count, 4)
    scores: np.ndarray
    landmarks: np.ndarray  # (count, 5, 2)


class _Span(NamedTuple):
    """A window along one side of the picture. It reports the faces between `first` and `last`."""

    start: int
    end: int
    first: int
    last: int


class YuNet:
    labels: tuple[str, ...] = ("face",)
    confidence = 0.7  # what is no face often scores from 0.3 to 0.6, and most faces score above 0.85

    def __init__(self, network: Network) -> None:
        """`network` must take a picture of any size."""
        self._network = network

    def detect(
        self, picture: Image, confidence: float | None = None, nms: float | None = None, input_size: int | None = None
    ) -> list[Detection]:
        confidence = self.confidence if confidence is None else confidence
        nms = NMS if nms is None else nms
        faces = self._search(picture, 1, confidence, nms)
        scale = 1
        while max(picture.size) > LARGEST_FACE and min(picture.size) > LARGEST_FACE // 2:
            picture = picture.reduce(REDUCTION)
            scale *= REDUCTION
            for face in self._search(picture, scale, confidence, nms):
                if _side(face) > LARGEST_FACE * scale / REDUCTION:
                    faces = _with_large_face(faces, face)
        return sorted(faces, key=lambda face: -face.score)

    def _search(self, picture: Image, scale: int, confidence: float, nms: float) -> list[Detection]:
        """Find the faces in a copy that is `scale` times smaller than the picture, and give them at full size."""
        found: list[_Candidates] = []
        for columns, rows in product(_spans(picture.width), _spans(picture.height)):
            found += self._search_window(picture, columns, rows, confidence)
        boxes, scores, landmarks = map(np.concatenate, zip(*found, strict=True))
        best = np.argsort(-scores, kind="stable")[:MOST_CANDIDATES]
        return [
            Detection(tuple((boxes[index] * scale).tolist()), float(scores[index]), "face", landmarks[index] * scale)
            for index in best[suppress(boxes[best], scores[best], nms)]
        ]

    def _search_window(self, picture: Image, columns: _Span, rows: _Span, confidence: float) -> Iterator[_Candidates]:
        window = picture.crop((columns.start, rows.start, columns.end, rows.end))  # it is black beyond the picture
        bgr = np.asarray(window).transpose(2, 0, 1)[::-1]
        outputs = self._network.run(bgr[None])
        for stride in STRIDES:
            cls, obj, bbox, kps = (outputs[f"{head}_{stride}"][0] for head in ("cls", "obj", "bbox", "kps"))
            scores = np.sqrt(cls.clip(0, 1) * obj.clip(0, 1))[:, 0]
            cells = np.flatnonzero(scores >= confidence)
            row, column = np.divmod(cells, window.width // stride)
            corners = np.stack([column * stride + columns.start, row * stride + rows.start], axis=1)
            is_own = ((corners >= (columns.first, rows.first)) & (corners < (columns.last, rows.last))).all(axis=1)
            cells, corners = cells[is_own], corners[is_own]
            centres = corners + bbox[cells, :2] * stride
            halves = np.exp(bbox[cells, 2:]) * stride / 2
            landmarks = corners[:, None] + kps[cells].reshape(-1, 5, 2) * stride
            yield _Candidates(np.concatenate([centres - halves, centres + halves], axis=1), scores[cells], landmarks)


def _spans(length: int) -> list[_Span]:
    """The fewest windows that cover a side, which is first padded to a multiple of the last stride."""
    unit = STRIDES[-1]
    padded = math.ceil(length / unit) * unit
    count = max(math.ceil((padded - 2 * MARGIN) / (WINDOW - 2 * MARGIN)), 1)
    step = math.ceil((padded - 2 * MARGIN) / count / unit) * unit
    borders = [0, *(MARGIN + step * number for number in range(1, count)), padded]
    return [_Span(max(first - MARGIN, 0), min(last + MARGIN, padded), first, last) for first, last in pairwise(borders)]


def _side(face: Detection) -> float:
    left, top, right, bottom = face.box
    return max(right - left, bottom - top)


def _shared_area(a: Detection, b: Detection) -> float:
    width = min(a.box[2], b.box[2]) - max(a.box[0], b.box[0])
    height = min(a.box[3], b.box[3]) - max(a.box[1], b.box[1])
    return max(width, 0) * max(height, 0)


def _overlap(a: Detection, b: Detection) -> float:
    """Their intersection over their union."""
    shared = _shared_area(a, b)
    return shared / (a.area + b.area - shared)


def _with_large_face(faces: list[Detection], large: Detection) -> list[Detection]:
    """Add a face from a smaller copy, in place of the pieces of it that the larger copies took for faces."""
    inside = [face for face in faces if _shared_area(face, large) > min(face.area, large.area) / 2]
    was_seen_whole = any(_overlap(face, large) >= SAME_FACE for face in inside)
    if was_seen_whole or any(face.score > large.score + CLEARLY_SURER for face in inside):
        return faces
    return [*(face for face in faces if face not in inside), large]
