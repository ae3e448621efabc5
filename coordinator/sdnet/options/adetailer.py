"""Reads `--extra-ad-args`, the settings of a face repair, which are written as KEY=VALUE,KEY=VALUE.

The keys are stable-diffusion.cpp's, and three more for settings that only ADetailer has.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sdnet.options import values
from sdnet.options.parts import MAX_SIDE, MAX_STEPS, MIN_SIDE
from sdnet.options.values import Reader, choice, number, or_unset, shown, switch, whole

# The options of each detector end in one of these.
AD_SUFFIXES = ("", "_2")
AD_OPTIONS = ("ad_model", "ad_prompt", "ad_negative_prompt", "extra_ad_args")
AD_STRENGTH = 0.4
MOST_PADDING = 1 << 16  # which takes in the whole of any picture
_FACE_MODEL = re.compile(r"mediapipe_face_(full|short|mesh)|face_yolov?\d+[a-z](_v\d+)?|yolov?\d+[a-z][-_]face")


@dataclass(frozen=True)
class AdArgs:
    """None leaves a value to the detector, or takes it from the picture's own options."""

    input_size: int | None = None
    confidence: float | None = None
    nms: float | None = None
    max_detections: int = 100
    classes: str = ""  # joined by +
    mask_k_largest: int = 0
    mask_k_by: str = "area"
    mask_min_ratio: float = 0.0
    mask_max_ratio: float = 1.0
    sort_by: str = "none"
    x_offset: int = 0
    y_offset: int = 0  # upwards
    dilate_erode: int = 4
    merge_masks: bool = False
    invert_mask: bool = False
    mask_blur: int = 4
    inpaint_padding: int = 32
    inpaint_width: int | None = None
    inpaint_height: int | None = None
    denoising_strength: float | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    sample_method: str | None = None
    scheduler: str | None = None
    clip_skip: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**_stated(text))

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, self.classes.split("+"))))


def _multiple(of: int, low: int, high: int) -> Reader:
    def read(value: Any) -> int:
        result = values.read_whole(low, high, value)
        if result % of:
            raise ValueError(f"must be a multiple of {of}, not {result}")
        return result

    return read


def _guidance(value: Any) -> float | None:
    """A negative one is stable-diffusion.cpp's way to say that it is the picture's."""
    scale = values.read_number(-100, 100, value)
    return None if scale < 0 else scale


def _name(value: Any) -> str:
    name = values.read_text(200, value).strip()
    if not name or "," in name:
        raise ValueError(f"must be a name, not {shown(value)}")
    return name


def _with_hyphens(*names: str) -> Reader:
    return choice(*names, **{name.replace("_", "-"): name for name in names})


_share = number(0, 1)
_offset = whole(-MOST_PADDING, MOST_PADDING)
_side = or_unset(whole(MIN_SIDE, MAX_SIDE))
READERS: Mapping[str, Reader] = {
    "input_size": _multiple(32, 32, 4096),
    "confidence": _share,
    "nms": _share,
    "max_detections": whole(1, 1000),
    "classes": _name,
    "mask_k_largest": whole(0, 1000),
    "mask_k_by": choice("area", "confidence"),
    "mask_min_ratio": _share,
    "mask_max_ratio": _share,
    "sort_by": _with_hyphens("none", "left_to_right", "center_to_edge", "area"),
    "x_offset": _offset,
    "y_offset": _offset,
    "dilate_erode": whole(-1024, 1024),
    "mask_mode": _with_hyphens("none", "merge", "merge_invert"),
    "merge_masks": switch,
    "invert_mask": switch,
    "mask_blur": whole(0, 256),
    "inpaint_padding": whole(0, MOST_PADDING),
    "inpaint_width": _side,
    "inpaint_height": _side,
    "denoising_strength": _share,
    "steps": or_unset(whole(1, MAX_STEPS)),
    "cfg_scale": _guidance,
    "sample_method": _name,
    "scheduler": _name,
    "clip_skip": or_unset(whole(1, 32)),
}
_ALIASES = {"nms_threshold": "nms", "strength": "denoising_strength", "sampling_method": "sample_method"}


def _stated(text: str) -> dict[str, Any]:
    """The values by the attributes of `AdArgs`. Where a key comes twice, the last wins."""
    stated: dict[str, Any] = {}
    for entry in filter(str.strip, text.split(",")):
        written, equals, value = entry.partition("=")
        if not equals:
            raise ValueError(f"takes KEY=VALUE,KEY=VALUE, as in 'confidence=0.5,steps=8', not {shown(entry.strip())}")
        key = _key(written)
        try:
            read = READERS[key](value.strip())
        except ValueError as problem:
            raise ValueError(f"{key} {problem}") from None
        if key == "mask_mode":
            stated |= {"merge_masks": read != "none", "invert_mask": read == "merge_invert"}
        else:
            stated[key] = read
    if stated.get("mask_min_ratio", 0) > stated.get("mask_max_ratio", 1):
        raise ValueError("has a mask_min_ratio above its mask_max_ratio, which no face can meet")
    return stated


def _key(written: str) -> str:
    key = written.strip().lower().replace("-", "_")
    if (key := _ALIASES.get(key, key)) in READERS:
        return key
    close = difflib.get_close_matches(key[:100], READERS, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(READERS)}"
    raise ValueError(f"has no key {shown(written.strip())}; {hint}")


def ad_args_text(settings: Mapping[str, Any]) -> str:
    """Write settings in the order of `READERS`, without those that are None."""
    stated = ((key, settings.get(key)) for key in READERS)
    return ",".join(f"{key}={_written(value)}" for key, value in stated if value is not None)


def _written(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_ad_args(value: Any) -> str:
    """Check the text, the repeats of the flag or a mapping, and give the same text for the same settings."""
    return ad_args_text(_stated(values.joined(value)))


def is_face_model(name: str) -> bool:
    """Whether this is the name of one of ADetailer's usual face models, for which YuNet can stand in."""
    stem = re.sub(r"\.(pt|onnx|safetensors)$", "", re.split(r"[/\\]", name.strip().lower())[-1])
    return bool(_FACE_MODEL.fullmatch(stem))
