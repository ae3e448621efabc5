"""Aligns a photo's face as InsightFace does, and gives its identity by ArcFace (Deng et al. 2019).

InsightFace's crops of 112 and 224 pixels sample a subset of the points that its crop of 256 does. So that one is the
*aligned face*, and the others are cut from it. A last row of fixed bytes marks it. When a picture's record gives it
back, it is therefore not aligned a second time, which would move it a little.
"""

from __future__ import annotations

import hashlib
import logging
import os
import threading
from collections.abc import Hashable

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from sdnet.files.errors import ModelError
from sdnet.vision.boxes import Detection
from sdnet.vision.detectors import load_detector
from sdnet.vision.network import Network, NothingFound
from sdnet.vision.planes import planes_of

log = logging.getLogger(__name__)

ARCFACE_SIDE, ALIGNED_SIDE = 112, 256
IDENTITY_WIDTH = 512
FACES_KEPT = 64
# Where ArcFace expects the eyes, the nose and the corners of the mouth, as (x, y) in its 112 pixels.
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
_MARGIN = ALIGNED_SIDE // 2 - ARCFACE_SIDE  # on the left and on the right of the doubled template
_MARK = np.resize(np.frombuffer(b"sdnet aligned face", np.uint8), (1, ALIGNED_SIDE, 3))


def similarity(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The rotation, scale and shift that best take `points` to `targets` by least squares, as a 2x3 matrix."""
    # As complex numbers, a rotation with a scale is one multiplication.
    source, target = (each @ np.array([1, 1j]) for each in (points, targets))
    centred = source - source.mean()
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    shift = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def warp(pixels: np.ndarray, matrix: np.ndarray, side: int) -> np.ndarray:
    """Move the pixels by `matrix` into a square, with bilinear interpolation and black beyond the picture."""
    rows, columns = np.mgrid[:side, :side]
    offsets = np.stack([columns, rows], axis=-1) - matrix[:, 2]
    places = offsets @ np.linalg.inv(matrix[:, :2]).T
    corners = np.floor(places).astype(np.int64)
    last = np.array([pixels.shape[1], pixels.shape[0]]) - 1
    total = np.zeros((side, side, 3))
    for step in ((0, 0), (0, 1), (1, 0), (1, 1)):
        neighbours = corners + step
        inside = neighbours.clip(0, last)
        weights = (1 - abs(places - neighbours)).prod(axis=-1) * (inside == neighbours).all(axis=-1)
        total += weights[..., None] * pixels[inside[..., 1], inside[..., 0]]
    return total.round().astype(np.uint8)


def aligned_face(photo: Image.Image, landmarks: np.ndarray) -> Image.Image:
    matrix = similarity(landmarks, 2 * TEMPLATE + np.array([_MARGIN, 0]))
    return Image.fromarray(np.concatenate([warp(np.asarray(photo), matrix, ALIGNED_SIDE), _MARK]))


def is_aligned(picture: Image.Image) -> bool:
    return picture.size == (ALIGNED_SIDE, ALIGNED_SIDE + 1) and np.array_equal(np.asarray(picture)[-1:], _MARK)


def face_crop(face: Image.Image, side: int) -> Image.Image:
    """InsightFace's `norm_crop` of an aligned face, for a side of 112, 224 or 256."""
    pixels = np.asarray(face)[:ALIGNED_SIDE]
    if side == ALIGNED_SIDE:
        return Image.fromarray(pixels)
    doubled = 2 * ARCFACE_SIDE
    step = doubled // side
    return Image.fromarray(pixels[:doubled:step, _MARGIN : _MARGIN + doubled : step])


def _by_pixels(picture: Image.Image, *_: object) -> Hashable:
    return picture.size, hashlib.sha256(picture.tobytes()).digest()


class FaceAligner:
    """It remembers the latest photos, since every picture of a folder or a job file reads them again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.path.basename(path)
        self._detector = load_detector(path)
        self.align = cached(LRUCache(FACES_KEPT), _by_pixels, threading.Lock())(self._align)

    def _align(self, photo: Image.Image, name: str) -> Image.Image:
        """Return the largest face of the photo, which messages call `name`."""
        found = self._find(photo)
        if not found:
            raise NothingFound(
                f"no face was found in {name}",
                remedy="give FaceID a photo in which the face is upright and shows both eyes",
            )
        if len(found) > 1:
            log.info("%s shows %d faces, and the largest is used", name, len(found))
        return aligned_face(photo, found[0])

    def _find(self, photo: Image.Image) -> list[np.ndarray]:
        """The landmarks of each face, with the largest first."""
        faces = sorted(self._detector.detect(photo), key=lambda face: -face.area)
        return [landmarks for landmarks in map(self._landmarks, faces) if np.ptp(landmarks, axis=0).max() >= 1]

    def _landmarks(self, face: Detection) -> np.ndarray:
        if face.landmarks is None:
            raise ModelError(
                f"{self._name} does not find the eyes, the nose and the mouth, which FaceID needs",
                field="face_detector",
                remedy="use YuNet",
            )
        return face.landmarks


class FaceEncoder:
    """It remembers the latest faces too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._network = Network(path, "an ArcFace face encoder")
        shapes = list(self._network.output_shapes.values())
        if self._network.input_shape[1:] != (3, ARCFACE_SIDE, ARCFACE_SIDE):
            raise self._network.refusal(f"it does not take a face of {ARCFACE_SIDE}x{ARCFACE_SIDE} pixels")
        if len(shapes) != 1 or shapes[0][1:] != (IDENTITY_WIDTH,):
            raise self._network.refusal(f"it does not give one embedding of {IDENTITY_WIDTH} numbers")
        self.identity = cached(LRUCache(FACES_KEPT), _by_pixels, threading.Lock())(self._identity)

    def _identity(self, face: Image.Image) -> np.ndarray:
        """Return the embedding of an aligned face, at a length of 1."""
        pixels = planes_of(face_crop(face, ARCFACE_SIDE))
        [embedding] = self._network.run(pixels / 127.5 - 1).values()
        length = np.linalg.norm(embedding)
        if not 0 < length < np.inf:
            raise self._network.refusal("its embedding is zero or not finite")
        return (embedding[0] / length).astype(np.float32)
