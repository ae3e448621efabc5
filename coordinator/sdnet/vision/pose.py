"""DWPose: YOLOX finds each person, and RTMPose then finds the points of their body, face and hands."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.vision.network import Network, NothingFound
from sdnet.vision.people import PersonDetector
from sdnet.vision.planes import imagenet_planes, input_size
from sdnet.vision.skeleton import Skeleton, draw_skeletons

_USUAL_SIZE = (288, 384)
_MARGIN = 1.25  # around a person's box
_LEAST_SCORE = 0.3
# With no box, a few stray points are no proof of a person. A face alone has 68, and a hand has 21.
_LEAST_POINTS_WITHOUT_BOX = 12

# COCO-WholeBody has the body, the feet, the face and the hands. COCO has the body alone.
_WHOLE_BODY_POINTS = 133
_BODY_POINTS = 17
_FACE = slice(23, 91)
_HANDS = (slice(91, 112), slice(112, 133))
# Each point of OpenPose's body lies halfway between these two of COCO's. They differ only for the neck.
_OPENPOSE_BODY = (
    [0, 5, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3],
    [0, 6, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3],
)


class PoseEstimator:
    def __init__(self, person_path: str, pose_path: str) -> None:
        self._people = PersonDetector(person_path)
        self._network = Network(pose_path, "a DWPose or RTMPose model")
        self._size = input_size(self._network, _USUAL_SIZE)

    def map(self, picture: Image.Image) -> Image.Image:
        """Draw everybody's pose as the OpenPose ControlNets expect it. It raises `NothingFound` if there is nobody."""
        skeletons = self.skeletons(picture)
        if not skeletons:
            raise NothingFound("no person was found in the picture")
        return draw_skeletons(skeletons, picture.size)

    def skeletons(self, picture: Image.Image) -> list[Skeleton]:
        boxes = self._people.boxes(picture)
        least_points = 1
        if len(boxes) == 0:  # YOLOX often misses the person in a tight portrait
            boxes = np.array([[0, 0, picture.width, picture.height]])
            least_points = _LEAST_POINTS_WITHOUT_BOX
        people = (self._points(picture, box) for box in boxes)
        return [_skeleton(points) for points in people if np.isfinite(points[:, 0]).sum() >= least_points]

    def _points(self, picture: Image.Image, box: np.ndarray) -> np.ndarray:
        """Return one person's points in COCO's order, with NaN for those that are not seen."""
        size = np.array(self._size)
        step = float(((box[2:] - box[:2]) * _MARGIN / size).max())  # the picture's pixels for one of the network's
        corner = (box[:2] + box[2:] - size * step) / 2
        # It was trained on RGB, which ControlNet's annotators give it. rtmlib gives it BGR.
        outputs = list(self._network.run(imagenet_planes(_crop(picture, corner, step, self._size))).values())
        shapes = [output.shape[:-1] for output in outputs]
        if shapes not in ([(1, _WHOLE_BODY_POINTS)] * 2, [(1, _BODY_POINTS)] * 2):
            raise self._network.refusal("it does not give the 133 points of a whole body, or COCO's 17")
        # Each point has a score for every column, and one for every row, in steps of half a pixel.
        places = np.stack([axis[0].argmax(axis=1) / axis.shape[2] for axis in outputs], axis=1)
        scores = np.minimum(*(axis[0].max(axis=1) for axis in outputs))
        return np.where(scores[:, None] > _LEAST_SCORE, corner + places * size * step, np.nan)


def _crop(picture: Image.Image, corner: np.ndarray, step: float, size: tuple[int, int]) -> Image.Image:
    """Pixel (x, y) of the result is the picture's pixel `corner + step * (x, y)`, or black outside the picture."""
    factor = max(1, int(step))  # sampling alone would skip most pixels of a large photo
    reduced = picture.reduce(factor) if factor > 1 else picture
    left, top = (corner + (1 - step) / 2) / factor  # Pillow puts a pixel's centre at a half
    matrix = (step / factor, 0, left, 0, step / factor, top)
    return reduced.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def _skeleton(points: np.ndarray) -> Skeleton:
    first, second = _OPENPOSE_BODY
    body = (points[first] + points[second]) / 2
    hands = tuple(points[hand] for hand in _HANDS if len(points) == _WHOLE_BODY_POINTS)
    return Skeleton(body, points[_FACE], hands)
