"""Reads the lines of A1111's "Prompts from file" script: their quotes, and the keys that sdnet spells differently."""

from __future__ import annotations

import re
from collections.abc import Mapping

from sdnet.foreign.fields import HARMLESS, UNLESS_OFF, Rule, Translation, unless
from sdnet.options import MAX_BATCH, OptionError
from sdnet.options.values import whole

FIELDS: dict[str, Rule] = {
    "sd_model": "model",
    "sampler_name": "sampling-method",
    "sampler_index": "sampling-method",
    "n_iter": "n_iter",
    "batch_size": "batch_size",
    **dict.fromkeys(("outpath_samples", "outpath_grids", "prompt_for_display"), HARMLESS),
    **dict.fromkeys(("do_not_save_samples", "do_not_save_grid"), HARMLESS),
    **dict.fromkeys(("restore_faces", "tiling", "styles"), UNLESS_OFF),
    **dict.fromkeys(("seed_resize_from_w", "seed_resize_from_h"), unless(0, -1)),
}
# An apostrophe opens a quote only at the start of a value, and closes one only at the end of a word.
# Debian 12's Python 3.11.2 goes wrong on a possessive repeat of a group, so the groups are atomic instead.
_QUOTED = "|".join(
    [
        r"(?<![^\s=])'((?>(?:[^']+|'(?=\S))*))'(?!\S)",
        r"(?<![^\s=])“([^“”]*+)”(?!\S)",
        r'"((?>(?:\\"(?=[^"]*")|[^"])*))"',
    ]
)
_WORD = re.compile(rf'(?>(?:{_QUOTED}|[^ \t\r\n"])+)')  # shlex takes quadratic time on a long word
_PLAIN_WORD = re.compile(r'(?:[^ \t\r\n"]+|"[^"]*")+')


def field_name(key: object) -> str | None:
    """The key in `FIELDS` that this spells, if any."""
    name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
    return name if name in FIELDS else None


def words(line: str) -> list[str] | None:
    """Split a line into words without their quotes. The result is None if a quote is never closed."""
    if not any(mark in line for mark in "\"'“"):  # Most lines have no quote, and this is several times as quick.
        return _PLAIN_WORD.findall(line)
    if not _WORD.sub("", line).strip():
        return [re.sub(_QUOTED, _unquoted, word[0]) for word in _WORD.finditer(line)]
    # The quotes do not pair up in that reading, so only straight double quotes count, and no backslash escapes one.
    if line.count('"') % 2:
        return None
    return [word.replace('"', "") for word in _PLAIN_WORD.findall(line)]


def _unquoted(match: re.Match[str]) -> str:
    return match[1] or match[2] or (match[3] or "").replace('\\"', '"')


def translate(row: Mapping[str, object], has_schedule: bool) -> dict[str, object]:
    """Translate the keys of `row` that are in `FIELDS` into options by flag."""
    found = Translation()
    found.take(FIELDS, {name: value for key, value in row.items() if (name := field_name(key))})
    if found.unfollowed:
        unsupported = ", ".join(map(str, found.unfollowed))
        raise OptionError(f"sdnet does not support {unsupported}", remedy="switch it off or leave it out")
    given = found.given
    if str(given.get("sampling-method")).isdecimal():
        raise OptionError(
            "A1111's versions number their samplers differently",
            field="sampling_method",
            usage="write --sampler_name NAME",
        )
    if "sampling-method" in given and not has_schedule:
        given["scheduler"] = "automatic"
    if "n_iter" in given or "batch_size" in given:
        read_count = whole(1, MAX_BATCH)
        try:
            given["batch-count"] = read_count(given.pop("n_iter", 1)) * read_count(given.pop("batch_size", 1))
        except ValueError as problem:
            raise OptionError(f"each of n_iter and batch_size {problem}", field="batch_count") from None
    return given
