"""Reads the pictures of the IP-Adapters, and fits them to what each adapter sees. For FaceID that is a face."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from sdnet import pictures
from sdnet.context import warn
from sdnet.families import Model
from sdnet.families.interface import ImagePrompt
from sdnet.files.errors import about_option
from sdnet.lookup.detectors import find_detector
from sdnet.options import Options, PictureSource
from sdnet.pipeline.model_cache import ModelCache

_WHAT = "IP-Adapter image"
# These are InsightFace's other face encoders. They have the same inputs and outputs, and embeddings of their own.
_OTHER_ENCODERS = ("glintr100", "w600k_mbf")


class ImagePrompts(NamedTuple):
    prompts: tuple[ImagePrompt, ...]  # one for each adapter
    settled: Mapping[str, Any]  # the options that give the same prompts again, for the picture's record


@about_option("ip_adapter_image")
def read_image_prompts(options: Options, model: Model, models: ModelCache) -> ImagePrompts:
    """Of a photo for FaceID, only the aligned face is settled. It needs no face detector when it is read again."""
    uses = options.ip_adapters
    sides = [model.face_side(index) for index in range(len(uses))]
    encoder = _find_face_encoder(options) if any(sides) else None
    prompts = []
    kept: list[Image] = []
    for index, (use, side) in enumerate(zip(uses, sides, strict=True)):
        if side and encoder:
            from sdnet.vision.identity import FaceEncoder, face_crop  # late, since few pictures use a detector

            faces = [_read_face(each, number, options, models) for number, each in enumerate(use.images, len(kept) + 1)]
            with about_option("face_encoder"):
                identities = tuple(map(models.detector(FaceEncoder, encoder).identity, faces))
            fitted = tuple(model.fit_image_prompt(index, face_crop(face, side)) for face in faces)
            prompts.append(ImagePrompt(fitted, identities))
            kept += faces
        else:
            fitted = tuple(model.fit_image_prompt(index, pictures.read_picture(each, _WHAT)) for each in use.images)
            prompts.append(ImagePrompt(fitted))
            kept += fitted
    is_plain = len(uses) in (1, len(kept))  # one adapter has them all, or each has one
    counts = () if is_plain else tuple(len(use.images) for use in uses)
    settled = {"ip_adapter_image": tuple(kept), "ip_adapter_counts": counts, "face_encoder": encoder}
    return ImagePrompts(tuple(prompts), settled)


@about_option("face_encoder")
def _find_face_encoder(options: Options) -> str:
    path = find_detector(options, "face_encoder")
    if Path(path).stem in _OTHER_ENCODERS:
        warn(
            f"FaceID was not trained with {Path(path).name}, so it will draw another face",
            field="face_encoder",
            remedy="use w600k_r50.onnx from InsightFace's buffalo_l",
        )
    return path


def _read_face(source: PictureSource, number: int, options: Options, models: ModelCache) -> Image:
    from sdnet.vision.identity import FaceAligner, is_aligned

    photo = pictures.read_picture(source, _WHAT)
    if is_aligned(photo):
        return photo
    with about_option("face_detector"):
        aligner = models.detector(FaceAligner, find_detector(options, "face_detector"))
    name = f"{_WHAT} {number}" if isinstance(source, bytes | Image) else f"the {_WHAT} {os.fspath(source)}"
    return aligner.align(photo, name)
