"""Finds people with YOLOX, which is the first half of DWPose."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.vision.boxes import suppress
from sdnet.vision.network import Network
from sdnet.vision.planes import input_size, planes_of

_USUAL_SIZE = (640, 640)
_PADDING = (114, 114, 114)
_STRIDES = (8, 16, 32)
_LEAST_SCORE = 0.3
_MOST_OVERLAP = 0.45
_PERSON = 0  # among COCO's classes


class PersonDetector:
    """It takes the maker's exports, which give a row for each cell, and MMDeploy's, which give finished boxes."""

    def __init__(self, path: str) -> None:
        self._network = Network(path, "a YOLOX person detector")
        self._size = input_size(self._network, _USUAL_SIZE)
        self._cells, self._strides = _grid(*self._size)

    def boxes(self, picture: Image.Image) -> np.ndarray:
        """Return (people, 4), the surest first: left, top, right and bottom, in the picture's pixels."""
        scale = min(self._size[0] / picture.width, self._size[1] / picture.height)
        inner = max(1, int(picture.width * scale)), max(1, int(picture.height * scale))
        padded = Image.new("RGB", self._size, _PADDING)
        padded.paste(picture.resize(inner, Image.Resampling.BILINEAR))
        outputs = self._network.run(planes_of(padded)[:, ::-1])  # it was trained on BGR, with values up to 255
        boxes, scores = self._decode(outputs)
        is_person = (scores > _LEAST_SCORE) & np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        boxes, scores = boxes[is_person], scores[is_person]
        return boxes[suppress(boxes, scores, _MOST_OVERLAP)] / scale

    def _decode(self, outputs: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes, and how sure it is that each holds a person."""
        first = next(iter(outputs.values()))
        match first.shape:
            case (1, count, 5):
                labels = outputs.get("labels", np.full((1, count), _PERSON))
                return first[0, :, :4], first[0, :, 4] * (labels[0] == _PERSON)
            case (1, count, columns) if count == len(self._cells) and columns > 5:
                rows = first[0]
                centres = (rows[:, :2] + self._cells) * self._strides
                with np.errstate(over="ignore"):
                    halves = np.exp(rows[:, 2:4]) * self._strides / 2
                return np.hstack([centres - halves, centres + halves]), rows[:, 4] * rows[:, 5 + _PERSON]
        raise self._network.refusal(f"it gives an array of shape {first.shape}")


def _grid(width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The column and the row of each cell, and its stride, in the order of the network's output."""
    cells = []
    strides = []
    for stride in _STRIDES:
        rows, columns = np.indices((height // stride, width // stride)).reshape(2, -1)
        cells.append(np.stack([columns, rows], axis=1))
        strides.append(np.full((len(rows), 1), stride))
    return np.concatenate(cells), np.concatenate(strides)
