"""ComfyUI's nodes that compute a text, a number or a switch from their inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_TEXT = 1 << 16
_CASES = {"UPPERCASE": str.upper, "lowercase": str.lower, "Capitalize": str.capitalize, "Title Case": str.title}
_TRIMS = {"Both": str.strip, "Left": str.lstrip, "Right": str.rstrip}


class Computed(NamedTuple):
    inputs: str  # their names, in the order of the function's arguments
    outputs: Callable[..., list[Any]]  # it may raise ValueError and the like for inputs that make no sense


def _replaced(text: str, old: str, new: str) -> list[str]:
    if text.count(old) * len(new) > MAX_TEXT:
        raise ValueError("too long")
    return [text.replace(old, new)]


def _resolution(aspect_ratio: str, megapixels: float, multiple: int) -> list[int]:
    """The ratio is a label such as '16:9 (Widescreen)', and a megapixel is 1024 x 1024."""
    across, down = map(int, re.findall(r"[0-9]+", aspect_ratio)[:2])
    unit = math.sqrt(float(megapixels) * 1024 * 1024 / (across * down))
    return [round(side * unit / multiple) * multiple for side in (across, down)]


COMPUTED: dict[str, Computed] = {
    **dict.fromkeys(
        ("PrimitiveInt", "PrimitiveFloat", "PrimitiveBoolean", "PrimitiveString", "PrimitiveStringMultiline"),
        Computed("value", lambda value: [value]),
    ),
    "PreviewAny": Computed("source", lambda source: [str(source)]),
    "ComfyNotNode": Computed("value", lambda value: [not value]),
    "StringConcatenate": Computed("string_a string_b delimiter", lambda a, b, delimiter: [delimiter.join((a, b))]),
    "StringReplace": Computed("string find replace", _replaced),
    "StringSubstring": Computed("string start end", lambda text, start, end: [text[start:end]]),
    "StringTrim": Computed("string mode", lambda text, mode: [_TRIMS[mode](text)]),
    "CaseConverter": Computed("string mode", lambda text, mode: [_CASES[mode](text)]),
    "ResolutionSelector": Computed("aspect_ratio megapixels multiple", _resolution),
}
