"""Reads the ControlNet units in a picture's "parameters" text, as A1111's extension, Forge and sdnet write them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath

from sdnet.foreign.fields import HARMLESS, READ, Rule, Translation, described, unless
from sdnet.foreign.modules import preprocess_of_module

UNIT_KEY = re.compile(r"ControlNet \d+")
_COLUMNS = {"Weight": "control-strength", "Guidance Start": "control-start", "Guidance End": "control-end"}
# Any other key is reported in a warning, unless its value says that it is off.
_KEYS: dict[str, Rule] = {
    **dict.fromkeys(("Module", "Model", "Threshold A", "Threshold B", *_COLUMNS), READ),
    **dict.fromkeys(("Low Vram", "Pixel Perfect", "Processor Res", "Save Detected Map"), HARMLESS),
    "Resize Mode": unless("Crop and Resize", "ResizeMode.INNER_FIT", 1),
    "Control Mode": unless("Balanced", "ControlMode.BALANCED", 0),
    "Hr Option": unless("Both", "HiResFixOption.BOTH"),
    "Union Control Type": unless("Unknown"),
}


def read_control_units(settings: Mapping[str, str], found: Translation, flags: Collection[str]) -> None:
    """The parameters lack the units' pictures, so the units are followed only if the user gives those."""
    units = {}
    for key in filter(UNIT_KEY.fullmatch, settings):
        unit = _fields_of(settings[key])
        if (
            "Model" in unit
            and not re.search(r"ip[-_]?adapter", unit["Model"], re.IGNORECASE)
            and unit["Model"] != "None"
        ):
            units[key] = unit
        else:
            found.unfollowed.append(described(key, settings[key]))
    if not units:
        return
    if "control-image" not in flags:
        found.ask_for(", ".join(units), "control_image", "give each one's picture as")
        return
    columns: dict[str, list[object]] = {}
    for key, unit in units.items():
        for flag, value in _columns_of(key, unit, found).items():
            columns.setdefault(flag, []).append(value)
    found.given |= columns


def _fields_of(text: str) -> dict[str, str]:
    pairs = (entry.partition(":") for entry in text.split(","))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _columns_of(key: str, unit: Mapping[str, str], found: Translation) -> dict[str, object]:
    own = Translation()
    own.take(_KEYS, unit)
    module = unit.get("Module", "none")
    preprocess = preprocess_of_module(module)
    if preprocess is None:
        own.unfollowed.append(f"{described('module', module)}, so its picture must be a ready map")
    found.unfollowed += (f"{key}'s {each}" for each in own.unfollowed)
    thresholds = [unit.get(name, "-1") for name in ("Threshold A", "Threshold B")]
    has_thresholds = preprocess == "canny" and not any(level.startswith("-") for level in thresholds)
    return {
        # Only the bare name is kept, so that a picture from elsewhere cannot point at a file or a download.
        "control-net": PureWindowsPath(unit["Model"]).name or "?",
        "control-image": "?",  # the user's pictures replace these
        "preprocess": preprocess or "none",
        "canny": ":".join(thresholds) if has_thresholds else False,
        **{flag: unit.get(name) for name, flag in _COLUMNS.items()},
    }
