"""Makes pose, depth and line maps and mattes of pictures, with the detectors that the options name."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from PIL import Image

from sdnet import pictures
from sdnet.context import active_context
from sdnet.files.errors import about_option
from sdnet.lookup.detectors import find_detector
from sdnet.options import Options
from sdnet.pipeline.model_cache import ModelCache

BACKGROUND = "background"
# For each kind, its class in the module of that name in `sdnet.vision`, and the options that name its files.
_DETECTORS = {
    "pose": ("PoseEstimator", ("person_detector", "pose_detector")),
    "depth": ("DepthEstimator", ("depth_detector",)),
    "lineart": ("LineartDetector", ("lineart_detector",)),
    BACKGROUND: ("Matting", ("background_detector",)),
}
LARGEST_SIDE = 2048  # no detector sees more, and the maps that are remembered stay small
_SURE = 8  # a matte within this many levels of opaque or of clear is made exactly so


def detector_options(kinds: Iterable[str]) -> list[str]:
    """The options that name the detectors for these kinds."""
    return [field for kind in sorted(set(kinds) & _DETECTORS.keys()) for field in _DETECTORS[kind][1]]


def detector_files(kinds: Iterable[str], options: Options, models: ModelCache) -> dict[str, str | None]:
    """Find and open the detectors for these kinds. Return the path for each option, or None if it is not used."""
    files: dict[str, str | None] = {field: None for _, fields in _DETECTORS.values() for field in fields}
    for kind in sorted(set(kinds) & _DETECTORS.keys()):
        files |= _detector(kind, options, models)[1]
    return files


def make_map(kind: str, picture: Image.Image, options: Options, models: ModelCache) -> Image.Image:
    """Return the map in RGB, at the picture's size. `kind` is one of `PREPROCESSORS`."""
    if kind == "canny":
        return pictures.canny(pictures.flattened(picture))
    return _detected(kind, picture, options, models, lambda detector, seen: detector.map(seen))


def subject_of(picture: Image.Image, options: Options, models: ModelCache) -> Image.Image:
    """Return the picture's matte, with 255 for its subject and 0 for its background."""
    matte = _detected(BACKGROUND, picture, options, models, lambda detector, seen: detector.alpha(seen))
    return matte.point(lambda level: 0 if level < _SURE else 255 if level > 255 - _SURE else level)


def _detector(kind: str, options: Options, models: ModelCache) -> tuple[Any, dict[str, str]]:
    name, fields = _DETECTORS[kind]
    files = {field: find_detector(options, field) for field in fields}
    load = getattr(import_module(f"sdnet.vision.{kind}"), name)
    with about_option(fields[-1]):
        return models.detector(load, *files.values()), files


def _detected(
    kind: str,
    picture: Image.Image,
    options: Options,
    models: ModelCache,
    detect: Callable[[Any, Image.Image], Image.Image],
) -> Image.Image:
    """The last few results are remembered, since people draw many pictures from one photo."""
    detector, _ = _detector(kind, options, models)
    seen = pictures.flattened(picture).copy()
    seen.thumbnail((LARGEST_SIDE, LARGEST_SIDE))

    def run() -> Image.Image:
        with active_context().stage("detect", "", kind):
            return detect(detector, seen)

    found = models.detected((detector, seen.size, hashlib.sha256(seen.tobytes()).digest()), run)
    return found.resize(picture.size, Image.Resampling.BILINEAR)
