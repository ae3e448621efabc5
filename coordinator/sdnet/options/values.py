"""Reads one option's value, whether it was typed, taken from a spreadsheet cell or passed from Python.

A reader raises ValueError with the end of a sentence that begins with the option's name. A reader with
limits is a `partial`, so that its limits can be looked up.
"""

from __future__ import annotations

import csv
import io
import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

Reader = Callable[[Any], Any]

MODULES = {
    "clip": "clip",
    "te": "clip",
    "unet": "unet",
    "diffusion": "unet",
    "vae": "vae",
    "controlnet": "controlnet",
    "control": "controlnet",
}
MOST_PATCHES = 16
MAX_PATH = 4096
_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,30}(?:[.,][0-9]{0,30})?|[.,][0-9]{1,30})(?:[eE][+-]?[0-9]{1,3})?")
_WHOLE = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]0{1,2})?")
_TRUE = ("true", "yes", "y", "on", "1", "x")
_FALSE = ("false", "no", "n", "off", "0", "")


def shown(value: object) -> str:
    """The value as a message quotes it, which is short however long the value is."""
    text = "a huge number" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def whole(low: int, high: int) -> Reader:
    return partial(read_whole, low, high)


def read_whole(low: int, high: int, value: Any) -> int:
    result = None
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip())):
        result = int(match[1])
    elif isinstance(value, float):
        result = int(value) if value.is_integer() else None
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        result = int(value)
    if result is None or not low <= result <= high:
        raise ValueError(f"must be a whole number from {low} to {high}, not {shown(value)}")
    return result


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip()))


def number(low: float, high: float) -> Reader:
    return partial(read_number, low, high)


def read_number(low: float, high: float, value: Any) -> float:
    result: Any = math.nan
    if isinstance(value, str) and is_number(value):
        result = float(value.replace(",", "."))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = value
    if not low <= result <= high:
        raise ValueError(f"must be a number from {low:g} to {high:g}, not {shown(value)}")
    return float(result)


def or_unset(read: Reader) -> Reader:
    """As `read`, but it also takes the 0 or -1 that stable-diffusion.cpp writes for "not given"."""
    return partial(read_or_unset, read)


def read_or_unset(read: Reader, value: Any) -> Any:
    is_unset = isinstance(value, int | str) and value in (0, -1, "0", "-1")
    return None if is_unset else read(value)


def switch(value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, str) or value in (True, False) else None
    if word not in _TRUE + _FALSE:
        raise ValueError(f"must be true or false, not {shown(value)}")
    return word in _TRUE


def text(limit: int) -> Reader:
    return partial(read_text, limit)


def read_text(limit: int, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"must be text, not {shown(value)}")
    if len(str(value)) > limit:
        raise ValueError(f"may have {limit:,} characters, not {len(str(value)):,}")
    # A terminal in another encoding hands Python lone surrogates, which nothing can encode later.
    return re.sub("[\ud800-\udfff]", "\ufffd", str(value))


def path(value: Any) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip() or "\0" in name or len(name) > MAX_PATH:
        raise ValueError(f"must be a file's name, not {shown(value)}")
    try:
        os.fsencode(name)
    except UnicodeError:
        raise ValueError(
            f"must be a file's name in this system's encoding, {sys.getfilesystemencoding()}, not {shown(value)}"
        ) from None
    return os.path.expanduser(name)


def picture(value: Any) -> Any:
    """A file's name, a file's bytes or a Pillow image. Reading it waits until the picture is prepared."""
    if isinstance(value, bytes) or hasattr(value, "getbands"):
        return value
    return path(value)


def choice(*names: str, **aliases: str) -> Reader:
    return partial(read_choice, names, {name.lower(): name for name in names} | aliases)


def read_choice(names: tuple[str, ...], spellings: Mapping[str, str], value: Any) -> str:
    if not isinstance(value, str) or value.strip().lower() not in spellings:
        raise ValueError(f"must be one of {', '.join(names)}, not {shown(value)}")
    return spellings[value.strip().lower()]


def listed(value: Any, limit: int | None = None) -> list[Any]:
    """Several values come as a list, or in one cell with | between them."""
    if isinstance(value, str):
        entries = [part.strip() for part in value.split("|")] if value.strip() else []
    else:
        entries = list(value) if isinstance(value, list | tuple) else [value]
    if limit is not None and len(entries) > limit:
        raise ValueError(f"may be given {limit} times, not {len(entries)}")
    return entries


def several(read: Reader, limit: int, blank: Any = None) -> Reader:
    """A tuple of what `read` takes. `blank` stands in for an entry that is left empty, where one may be."""
    return partial(read_several, read, limit, blank)


def read_several(read: Reader, limit: int, blank: Any, value: Any) -> tuple[Any, ...]:
    entries = listed(value, limit)
    return tuple(blank if blank is not None and each in (None, "") else read(each) for each in entries)


def per_module(value: Any) -> dict[str, str]:
    """'auto,vae=off' as {"": "auto", "vae": "off"}. Where a module is named twice, the last wins."""
    if isinstance(value, bool):
        return {"": "on" if value else "off"}
    if isinstance(value, Mapping):
        value = [f"{module}={mode}" if module else mode for module, mode in value.items()]
    modes = {}
    for entry in filter(str.strip, joined(value).lower().split(",")):
        module, _, mode = (part.strip() for part in entry.rpartition("="))
        if module in ("all", "default", "*"):
            module = ""
        if module and module not in MODULES:
            raise ValueError(f"names the module {shown(module)}; the modules are clip, unet, vae and controlnet")
        if not mode or mode not in ("auto", *_TRUE, *_FALSE):
            raise ValueError(f"takes on, off or auto, as in 'auto,vae=off', not {shown(entry)}")
        if mode != "auto":
            mode = "on" if mode in _TRUE else "off"
        modes[MODULES.get(module, "")] = mode
    return modes


def kernel_modes(value: Any) -> str:
    """What `per_module` reads, as text in one fixed order."""
    modes = per_module(value)
    return ",".join(f"{module}={mode}" if module else mode for module, mode in sorted(modes.items()))


def commas(value: Any) -> str:
    """A list as one row of CSV, so that an entry may hold a comma."""
    if not isinstance(value, list | tuple | range):
        return str(value)
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(value[:10_000])
    return row.getvalue()


def joined(value: Any) -> str:
    """A comma-separated list, from one text or from the repeats of a flag."""
    if isinstance(value, Mapping):
        value = [f"{key}={entry}" if key else entry for key, entry in value.items()]
    parts = value if isinstance(value, list | tuple) else [value]
    return read_text(MAX_PATH, ",".join(read_text(MAX_PATH, part) for part in parts))
