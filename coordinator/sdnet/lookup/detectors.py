"""Finds the ONNX file for each option that takes a detector."""

from __future__ import annotations

import os
import re
from pathlib import Path

from sdnet.files.errors import ModelError, about_option
from sdnet.files.onnx_files import onnx_path
from sdnet.lookup.catalogue import entries, entry_of_detector, not_pulled
from sdnet.lookup.files import find_file, folder_of
from sdnet.lookup.models_folder import DETECTOR, ModelsFolder
from sdnet.options import Options

# FaceID was trained on the embeddings of InsightFace's buffalo_l, and other ArcFace files give other ones.
_ARCFACE = re.compile("w600k_r50", re.IGNORECASE)
# What lies in these folders serves other programs, unless its name is known.
_OTHERS_FOLDERS = {
    "insightface",
    "annotator",
    "annotators",
    "controlnetpreprocessor",
    "comfyui_controlnet_aux",
    "rembg",
}


def find_detector(options: Options, field: str) -> str:
    """Return the path for an option such as `pose_detector` or `ad_model`, or raise an error that says what to do.

    If the option is not given, the file is one that was pulled, or else one of the user's with a known name.
    """
    with about_option(field):
        given = getattr(options, field)
        name = find_file(options, field, os.fspath(given)) if given else _usual(folder_of(options), field)
        return onnx_path(name)


def option_for(path: str) -> str:
    """The option that takes this detector, going by its name. It is empty for a file that sdnet has no use for."""
    if entry := entry_of_detector(path):
        return entry.option
    if _ARCFACE.search(os.path.basename(path)):
        return "face_encoder"
    return "ad_model" if _OTHERS_FOLDERS.isdisjoint(map(str.lower, Path(path).parts)) else ""


def repair_detectors(folder: ModelsFolder) -> dict[str, str]:
    """The part of the detectors' listing that `ad_model` takes, which is YuNet and whatever may be a YOLO."""
    listing = folder.listing(DETECTOR)
    return {name: path for name, path in listing.items() if option_for(path) in ("face_detector", "ad_model")}


def _usual(folder: ModelsFolder, field: str) -> str:
    if field == "face_encoder":
        return _arcface(folder)
    own = [entry for entry in entries() if entry.option == field]
    if found := next(filter(None, map(folder.detector_of, own)), None):
        return found
    bringing = [entry for entry in entries() if field in entry.needs]  # one pull then fetches all that is needed
    raise not_pulled([*bringing, *own][0], field)


def _arcface(folder: ModelsFolder) -> str:
    for path in folder.listing(DETECTOR).values():
        if option_for(path) == "face_encoder":
            return path
    place = folder.destination(DETECTOR)
    raise ModelError(
        "FaceID needs the face encoder w600k_r50.onnx from InsightFace's buffalo_l, which sdnet does not download "
        "because it is for non-commercial research only",
        remedy=f"put the file in the models folder, under {place.name}",
        usage=f"give the file with --face-encoder, or put it in {place}",
    )
