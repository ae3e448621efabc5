"""A YOLO as Ultralytics exports it to ONNX: for detection, segmentation or pose, from YOLOv5 to the end-to-end ones."""

from __future__ import annotations

import ast
import math
from contextlib import suppress as suppressing
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sdnet.vision.boxes import Detection, suppress
from sdnet.vision.network import Network
from sdnet.vision.planes import planes_of

DEFAULT_SIDE = 640
NMS = 0.45  # stable-diffusion.cpp's
MOST_CANDIDATES = 5000
MOST_DETECTIONS = 300  # Ultralytics'
_PADDING_GREY = (114, 114, 114)
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))  # the usual heads, and those of P6, P2 and tiny
_V5_ANCHORS = 3  # in each cell
_FACE_POINTS = 5


class _Layout(Enum):
    """What a row of the output starts with. The weights of the masks, or the key points, follow."""

    V8 = "the centre and size, and a score for each class; the rows are stored as columns"
    V5 = "the centre and size, the objectness, and a score for each class"
    END_TO_END = "the corners, the score and the class; overlapping boxes are gone already"


class _Candidates(NamedTuple):
    boxes: np.ndarray  # (count, 4), in the network's input
    scores: np.ndarray
    classes: np.ndarray
    extras: np.ndarray  # the rest of each row


class _Letterbox(NamedTuple):
    """The picture, scaled to fit the network's input and centred on grey."""

    image: Image.Image
    scale: float
    corner: tuple[int, int]  # of the picture within it

    def in_picture(self, points: np.ndarray) -> np.ndarray:
        return (points - self.corner) / self.scale


class Yolo:
    confidence = 0.3  # ADetailer's

    def __init__(self, network: Network) -> None:
        """It runs the network once, since only the outputs for a known size tell the layouts apart."""
        self._network = network
        task = network.metadata.get("task", "detect")
        if task not in ("detect", "segment", "pose") or network.metadata.get("head") == "RTDETRDecoder":
            raise network.refusal("sdnet takes the YOLO models that detect, segment or find key points")
        if network.input_shape[1] not in (None, 3):
            raise network.refusal("it does not take a picture in colour, with the channels first")
        blank = self._letterbox(Image.new("RGB", (DEFAULT_SIDE, DEFAULT_SIDE), _PADDING_GREY), None).image
        table, prototypes = self._run(blank)
        self._layout = self._layout_of(table.shape, blank.size)
        self._mask_weights = 0 if prototypes is None else len(prototypes)
        self.labels = self._class_names()
        if self._layout is not _Layout.END_TO_END:
            count = self._class_count(table)
            self.labels = self.labels or tuple(map(str, range(count)))

    def detect(
        self,
        picture: Image.Image,
        confidence: float | None = None,
        nms: float | None = None,
        input_size: int | None = None,
    ) -> list[Detection]:
        letterbox = self._letterbox(picture, input_size)
        table, prototypes = self._run(letterbox.image)
        boxes, scores, classes, extras = self._candidates(table)
        is_sure = scores > (self.confidence if confidence is None else confidence)
        is_sound = np.isfinite(boxes).all(axis=1) & np.isfinite(classes)
        best = np.flatnonzero(is_sure & is_sound)
        best = best[np.argsort(-scores[best], kind="stable")][:MOST_CANDIDATES]
        if self._layout is not _Layout.END_TO_END:
            apart = boxes[best] + classes[best, None] * 4.0 * max(letterbox.image.size)  # so that no classes overlap
            best = best[suppress(apart, scores[best], NMS if nms is None else nms)]

        found = []
        for index in best[:MOST_DETECTIONS]:
            corners = letterbox.in_picture(boxes[index].reshape(2, 2)).clip(0, picture.size)
            if (corners[1] <= corners[0]).any():  # it lies in the padding
                continue
            mask = landmarks = None
            if prototypes is not None:
                mask = _mask(extras[index, -self._mask_weights :], prototypes, corners, letterbox)
            elif extras.shape[1] in (2 * _FACE_POINTS, 3 * _FACE_POINTS):
                landmarks = letterbox.in_picture(extras[index].reshape(_FACE_POINTS, -1)[:, :2])
            label = self._label(int(classes[index]))
            found.append(Detection(tuple(corners.ravel().tolist()), float(scores[index]), label, landmarks, mask))
        return found

    def _label(self, number: int) -> str:
        return self.labels[number] if 0 <= number < len(self.labels) else str(number)

    def _stated(self, key: str) -> Any:
        """Ultralytics writes each value of the metadata as Python prints it."""
        with suppressing(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(self._network.metadata.get(key, ""))
        return None

    def _class_names(self) -> tuple[str, ...]:
        names = self._stated("names")
        if isinstance(names, dict):
            names = [names.get(number, number) for number in range(len(names))]
        return tuple(map(str, names)) if isinstance(names, list) else ()

    def _letterbox(self, picture: Image.Image, side: int | None) -> _Letterbox:
        """Where the file leaves the size free, the padding only reaches the next multiple of its stride."""
        _, _, fixed_height, fixed_width = self._network.input_shape
        side = side or self._trained_side()
        scale = min((fixed_width or side) / picture.width, (fixed_height or side) / picture.height)
        inner = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
        stride = 64 if self._stated("stride") == 64 else 32
        width = fixed_width or math.ceil(inner[0] / stride) * stride
        height = fixed_height or math.ceil(inner[1] / stride) * stride
        corner = (width - inner[0]) // 2, (height - inner[1]) // 2
        image = Image.new("RGB", (width, height), _PADDING_GREY)
        image.paste(picture.resize(inner, Image.Resampling.BILINEAR, reducing_gap=2), corner)
        return _Letterbox(image, scale, corner)

    def _trained_side(self) -> int:
        match self._stated("imgsz"):
            case [int(height), int(width)] if 32 <= max(height, width) <= 4096:
                return max(height, width)
        return DEFAULT_SIDE

    def _run(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the table of boxes, and a segmentation model's prototypes of masks."""
        x = planes_of(image) / 255
        batch = self._network.input_shape[0] or 1
        table, *others = self._network.run(np.broadcast_to(x, (batch, *x.shape[1:]))).values()
        if table.ndim != 3:
            raise self._network.refusal("its first output is not a table of boxes")
        return table[0], others[0][0] if len(others) == 1 and others[0].ndim == 4 else None

    def _layout_of(self, shape: tuple[int, ...], size: tuple[int, int]) -> _Layout:
        cells = [sum((size[0] // stride) * (size[1] // stride) for stride in strides) for strides in _STRIDES]
        rows, columns = shape
        if columns in cells:
            return _Layout.V8
        if rows / _V5_ANCHORS in cells:
            return _Layout.V5
        if rows in cells or not 6 <= columns <= 256:
            raise self._network.refusal(f"its table of {rows}x{columns} has none of Ultralytics' layouts")
        return _Layout.END_TO_END

    def _class_count(self, table: np.ndarray) -> int:
        """Without names, the classes are the columns after the box that hold scores. Key points are in pixels."""
        columns = table[4:] if self._layout is _Layout.V8 else table.T[5:]
        columns = columns[: len(columns) - self._mask_weights]
        are_scores = ((columns >= 0) & (columns <= 1)).all(axis=1)
        count = int(np.cumprod(are_scores).sum())
        if count < max(len(self.labels), 1):
            raise self._network.refusal("its table does not have a score for each class")
        return count

    def _candidates(self, table: np.ndarray) -> _Candidates:
        if self._layout is _Layout.END_TO_END:
            return _Candidates(table[:, :4], table[:, 4], table[:, 5], table[:, 6:])
        rows = table.T if self._layout is _Layout.V8 else table
        first = 4 if self._layout is _Layout.V8 else 5
        last = first + len(self.labels)
        scores = rows[:, first:last]
        if self._layout is _Layout.V5:
            scores = scores * rows[:, 4:5]
        centres, halves = rows[:, :2], rows[:, 2:4] / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=1)
        return _Candidates(boxes, scores.max(axis=1), scores.argmax(axis=1), rows[:, last:])


def _mask(weights: np.ndarray, prototypes: np.ndarray, corners: np.ndarray, letterbox: _Letterbox) -> Image.Image:
    """The object's shape within its box, at the scale of the network's input."""
    logits = Image.fromarray(np.tensordot(weights, prototypes, 1))
    inner = (corners * letterbox.scale + letterbox.corner).clip(0, letterbox.image.size)
    size = tuple(np.ceil(inner[1] - inner[0]).astype(int).clip(min=1).tolist())
    box = tuple((inner * logits.size / letterbox.image.size).ravel().tolist())
    enlarged = np.asarray(logits.resize(size, Image.Resampling.BILINEAR, box))
    return Image.fromarray(enlarged > 0).convert("L")
