"""Draws poses in OpenPose's colours and shapes, which are what the pose ControlNets were trained on."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, ...]

# The body's points: nose, neck, right arm (2 to 4), left arm (5 to 7), right leg (8 to 10), left leg (11 to 13),
# right eye, left eye, right ear and left ear.
_LIMBS = (
    *((1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7)),
    *((1, 8), (8, 9), (9, 10), (1, 11), (11, 12), (12, 13)),
    *((1, 0), (0, 14), (14, 16), (0, 15), (15, 17)),
)
# A hand's points are the wrist and then four for each finger, from the thumb on.
_FINGER_BONES = tuple((0 if tip % 4 == 1 else tip - 1, tip) for tip in range(1, 21))
LIMB_BRIGHTNESS = 0.6
_KNUCKLE_COLOUR = (0, 0, 255)
_FACE_COLOUR = (255, 255, 255)

# In pixels, at SD 1.5's sizes.
_LIMB_RADIUS = 4
_KNUCKLE_RADIUS = 4
_FINGER_WIDTH = 3
_FACE_RADIUS = 3
# The side of a square with the area of SD 1.5's larger pictures, and of SDXL's smaller ones.
_SD15_SIDE = 640
_SDXL_SIDE = 990
_SDXL_THICKNESS = 3  # xinsir's ControlNets were trained on limbs that are so many times as thick


class Skeleton(NamedTuple):
    """Each array is (points, 2), with x and y in pixels. A point that is not seen is NaN."""

    body: np.ndarray
    face: np.ndarray
    hands: tuple[np.ndarray, ...]


def _hues(count: int) -> list[Colour]:
    wheel = (colorsys.hsv_to_rgb(index / count, 1, 1) for index in range(count))
    return [tuple(round(255 * value) for value in colour) for colour in wheel]


_BODY_COLOURS = _hues(18)
_FINGER_COLOURS = _hues(len(_FINGER_BONES))


def draw_skeletons(skeletons: Sequence[Skeleton], size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", size)
    pen = ImageDraw.Draw(picture)
    side = math.sqrt(size[0] * size[1])
    # Beyond SDXL's size everything grows with the picture, so that the map is right again when it is reduced.
    scale = max(1.0, side / _SDXL_SIDE)
    thickness = float(np.interp(side, (_SD15_SIDE, _SDXL_SIDE), (1, _SDXL_THICKNESS)))
    radius = round(_LIMB_RADIUS * thickness * scale)
    for limb, colour in zip(_LIMBS, _BODY_COLOURS, strict=False):
        dimmed = tuple(int(value * LIMB_BRIGHTNESS) for value in colour)
        for skeleton in skeletons:
            _draw_limb(pen, skeleton.body[list(limb)], radius, dimmed)
    for joint, colour in enumerate(_BODY_COLOURS):
        for skeleton in skeletons:
            _draw_dots(pen, skeleton.body[[joint]], radius, colour)
    for skeleton in skeletons:
        for hand in skeleton.hands:
            _draw_hand(pen, hand, scale)
    for skeleton in skeletons:
        _draw_dots(pen, skeleton.face, round(_FACE_RADIUS * scale), _FACE_COLOUR)
    return picture


def _draw_limb(pen: ImageDraw.ImageDraw, ends: np.ndarray, radius: int, colour: Colour) -> None:
    """A limb is an ellipse that reaches from one joint to the other."""
    if np.isnan(ends).any():
        return
    along = (ends[1] - ends[0]) / 2
    angle = math.atan2(along[1], along[0])
    across = radius * np.array([-math.sin(angle), math.cos(angle)])
    turn = np.linspace(0, 2 * math.pi, 72, endpoint=False)[:, None]
    outline = np.floor(ends.mean(axis=0)) + np.cos(turn) * along + np.sin(turn) * across
    pen.polygon(np.rint(outline).ravel().tolist(), fill=colour)


def _draw_hand(pen: ImageDraw.ImageDraw, points: np.ndarray, scale: float) -> None:
    for bone, colour in zip(_FINGER_BONES, _FINGER_COLOURS, strict=True):
        ends = points[list(bone)]
        if not np.isnan(ends).any():
            pen.line(np.floor(ends).ravel().tolist(), fill=colour, width=round(_FINGER_WIDTH * scale))
    _draw_dots(pen, points, round(_KNUCKLE_RADIUS * scale), _KNUCKLE_COLOUR)


def _draw_dots(pen: ImageDraw.ImageDraw, points: np.ndarray, radius: int, colour: Colour) -> None:
    for x, y in np.floor(points[~np.isnan(points).any(axis=1)]).astype(int).tolist():
        pen.bitmap((x - radius, y - radius), _disc(radius), fill=colour)


@lru_cache(maxsize=8)
def _disc(radius: int) -> Image.Image:
    """It has the pixels of OpenCV's circle. Pillow's ellipse is larger, by much at these sizes."""
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return Image.fromarray(x * x + y * y <= radius * radius)
