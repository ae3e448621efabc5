"""Reads each ControlNet's picture, and decides which map is made of it and which type a Union ControlNet is told."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import NamedTuple

from PIL.Image import Image

from sdnet import pictures
from sdnet.context import warn
from sdnet.families import Model
from sdnet.files.sources import telling_names
from sdnet.lookup.files import bare_name
from sdnet.lookup.pulls import published_name
from sdnet.options import PREPROCESSORS, Control, OptionError, Options
from sdnet.pipeline.model_cache import ModelCache
from sdnet.vision.map_kinds import kind_of_map
from sdnet_proto.errors import Flag

log = logging.getLogger(__name__)

# ControlNets of every kind have the same tensors, so only the name says what one follows. The first match counts.
_NAMED_KINDS = (
    ("", r"dense.?pose|animal|depth.?hand|hand.?refine|tile|inpaint"),  # sdnet has no detector for these
    ("union", r"union|promax"),
    ("pose", r"(?<!com)(?<!pur)(?<!ex)pose"),
    ("depth", r"depth|midas|zoe"),
    ("lineart", r"line.?art"),
    ("canny", r"canny"),
)
_TYPE_OF_MAP = {"pose": "pose", "depth": "depth", "lines": "canny"}


class ControlInput(NamedTuple):
    unit: Control  # with `preprocess` decided, and for a Union ControlNet its `type`
    picture: Image | None  # None if it sees what is redrawn


def read_control(
    unit: Control, options: Options, model: Model, models: ModelCache, start: Image | None
) -> ControlInput:
    picture = None
    if unit.image is not None:
        is_photo = unit.detector not in ("auto", "none", "pose")  # the others may be given a ready map
        picture = pictures.read_picture(unit.image, "control image", control=not is_photo)
    seen = picture or start
    decided = replace(unit, preprocess=preprocess_for(unit, seen))
    if seen is None and decided.preprocess not in ("none", "canny"):
        cause = f"{_name(unit)} needs a picture of its own to find the {decided.preprocess} in"
        raise OptionError(cause, field="control_image", usage="give it a --control-image FILE")
    types = model.control_types(models.controlnet(unit.model, model))
    if types:
        return ControlInput(replace(decided, type=_union_type(decided, types, options, seen)), picture)
    if unit.type not in ("auto", *PREPROCESSORS):
        warn(Flag("control_type"), f" {unit.type} has no effect on {_name(unit)}, which is not told a type")
    if unit.detector == "auto" and decided.preprocess == "none" and _named_kind(unit) and _is_photo(seen):
        cause = f"{_name(unit)} is named like a ControlNet for maps, and its picture looks like a photo"
        warn(cause, field="preprocess", remedy="choose a preprocessor, or none if it is a ready map")
    return ControlInput(replace(decided, type="auto"), picture)


def preprocess_for(unit: Control, picture: Image | None) -> str:
    """Return the kind of map that is made of the picture, or "none" if the ControlNet takes it as it is."""
    if unit.detector == "pose" and picture and kind_of_map(picture) == "pose":
        return "none"  # a detector would find nobody in it
    if unit.detector != "auto":
        return unit.detector
    if unit.type == "auto":
        kind = _named_kind(unit)
        converts = kind in ("pose", "depth")
    else:
        kind = unit.type
        converts = kind in PREPROCESSORS
    if not converts or (picture and not _is_photo(picture)):
        return "none"
    log.debug("making a %s map of the photo for %s; --preprocess none overrides this", kind, _name(unit))
    return kind


def _is_photo(picture: Image | None) -> bool:
    return picture is not None and kind_of_map(pictures.flattened(picture)) is None


def _name(unit: Control) -> str:
    return bare_name(str(unit.model))


def _named_kind(unit: Control) -> str:
    for name in telling_names(published_name(unit.model)):
        for kind, pattern in _NAMED_KINDS:
            if re.search(pattern, name, re.IGNORECASE):
                return kind
    return ""


def _union_type(unit: Control, types: tuple[str, ...], options: Options, picture: Image | None) -> str:
    kind = unit.type
    if kind == "auto" and unit.preprocess != "none":
        kind = unit.preprocess
    elif kind == "auto" and unit.image is None:
        kind = "repaint" if options.has_mask else "tile"
    elif kind == "auto":
        assert picture is not None
        kind = _TYPE_OF_MAP.get(kind_of_map(picture) or "", "")
    if not kind:
        raise OptionError(
            f"{_name(unit)} is a Union ControlNet, and its picture does not look like a pose, depth or line map",
            field="preprocess",
            remedy="choose a preprocessor for a photo, or the control type of a ready map",
            usage=f"add --preprocess {'|'.join(PREPROCESSORS)} for a photo, or --control-type {'|'.join(types)}",
        )
    if kind not in types:
        cause = f"{_name(unit)} has no type {kind}; it has {', '.join(types)}"
        raise OptionError(cause, field="control_type", remedy="tile and repaint need the ProMax version")
    if kind == "repaint" and not options.has_mask:
        raise OptionError(Flag("control_type"), " repaint needs a ", Flag("mask"), field="mask")
    return kind
