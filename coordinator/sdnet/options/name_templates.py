"""Fills in the fields of a file's name, such as those of {seed}-{prompt}.jpg."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path, PureWindowsPath

from sdnet.options.fields import FieldKind, OptionError
from sdnet.options.options import FIELDS, Options, known_option
from sdnet.text.wildcards import literal

MAX_NAME_BYTES = 200
UNSAFE_SIGN = re.compile(r'[<>:"/\\|?*]')  # Some system refuses each of these in a file's name.
_SLUG_BYTES = 60
_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}|:]{1,100})(?::0?([1-9])d?)?\}")
_OWN_FIELDS = ("number", "input", "date", "time")
# The options that have one value for each picture.
_OPTION_FIELDS = {
    name: field
    for name, field in FIELDS.items()
    if field.can_vary
    and field.kind in (FieldKind.VALUE, FieldKind.PROMPT, FieldKind.MODEL_FILE)
    and not field.is_control_column
    and not field.annotation.startswith("tuple")
}


def field_key(heading: str) -> str:
    """Case and spacing do not matter, in a field or in the heading of the column that it means."""
    return re.sub(r"[\s_-]+", "-", unicodedata.normalize("NFC", heading).strip().casefold())


def is_template(name: str) -> bool:
    return bool(_TOKEN.search(name))


def fields_in(template: str) -> list[str]:
    return [field_key(token[1]) for token in _TOKEN.finditer(template) if token[1]]


def escaped(text: str) -> str:
    """The template that stands for this text."""
    return text.replace("{", "{{").replace("}", "}}")


def partly_filled(template: str, given: Mapping[str, str]) -> str:
    """The result is a template again, with the fields that are not `given`. The keys are those of `field_key`."""

    def fill(token: re.Match[str]) -> str:
        if not token[1] or field_key(token[1]) not in given:
            return token[0]
        return escaped(_as_part(given[field_key(token[1])], token[2]))

    return _TOKEN.sub(fill, template)


def is_field(key: str) -> bool:
    """Whether `filled` knows it."""
    return key in _OWN_FIELDS or known_option(key) in _OPTION_FIELDS


def similar_field(key: str) -> str | None:
    names = [*_OWN_FIELDS, *(field.flag for field in _OPTION_FIELDS.values())]
    return next(iter(difflib.get_close_matches(key, names, n=1)), None)


def check_fields(template: str) -> None:
    for key in fields_in(template):
        if not is_field(key):
            meant = similar_field(key)
            remedy = f"did you mean {{{meant}}}?" if meant else "write {{ and }} for the braces themselves"
            raise OptionError(f"a file's name cannot use {{{key}}}", field="output", remedy=remedy)


def filled(template: str, options: Options, *, number: int, source: str = "", when: datetime | None = None) -> str:
    """The name of one picture. `number` counts from 1, and `source` is the input picture that it is drawn from."""
    check_fields(template)
    when = when or datetime.now()
    own = {"number": str(number), "input": Path(source).stem, "date": f"{when:%Y-%m-%d}", "time": f"{when:%H%M%S}"}

    def fill(token: re.Match[str]) -> str:
        if not token[1]:
            return token[0][0]
        key = field_key(token[1])
        value = own[key] if key in own else _option_value(options, key)
        if not value and key not in ("prompt", "negative-prompt"):
            cause = "is drawn from no picture's file" if key == "input" else f"has no {key}"
            raise OptionError(f"the name uses {{{key}}}, but this picture {cause}", field="output")
        return _as_part(value or "untitled", token[2])

    name = _TOKEN.sub(fill, template)
    return "_" + name[1:] if name.startswith(".") and not template.startswith(".") else name  # or it would be hidden


def slug(text: str) -> str:
    """The text as part of a file name. Combining marks are kept, since many scripts write their vowels with them."""
    kept = (each if each.isalnum() or unicodedata.category(each)[0] == "M" else " " for each in text[:200].lower())
    words = "-".join("".join(kept).split())
    return words.encode()[:_SLUG_BYTES].decode(errors="ignore").rstrip("-")


def _option_value(options: Options, key: str) -> str:
    field = FIELDS[known_option(key) or ""]
    value = options.main_file if field.name == "model" else getattr(options, field.name)
    if value is None:
        return ""
    if field.kind is FieldKind.PROMPT:
        return slug(literal(value))
    if field.kind is FieldKind.MODEL_FILE:
        return re.sub(r"\.[a-z]+$", "", PureWindowsPath(value).name)  # a hub id such as sd-1.5 keeps its dot
    return f"{value:g}" if isinstance(value, float) else str(value)


def _as_part(value: str, digits: str | None) -> str:
    """No value can lead out of the folder, or make a name that Windows refuses."""
    part = "".join(each if each.isprintable() else " " for each in UNSAFE_SIGN.sub("-", value)).strip()
    return part.zfill(int(digits)) if digits and part.isdigit() else part
