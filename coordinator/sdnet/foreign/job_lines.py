"""The lines of A1111's "Prompts from file" script: their quotes, and the names that sdnet spells otherwise."""

from __future__ import annotations

import re
from collections.abc import Mapping

from sdnet.foreign.fields import HARMLESS, UNLESS_OFF, Rule, Translation, unless
from sdnet.options import MAX_BATCH, OptionError
from sdnet.values import whole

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
_QUOTED = r"""(?<![^\s=])'((?:[^']|'(?=\S))*+)'(?!\S)|(?<![^\s=])“([^“”]*+)”(?!\S)|"((?:\\"(?=[^"]*")|[^"])*+)\""""
_WORD = re.compile(rf'(?:{_QUOTED}|[^ \t\r\n"])++')  # shlex takes quadratic time on a long word
_FIRST_WORD = re.compile(r'(?:[^ \t\r\n"]+|"[^"]*")+')


def field_name(key: object) -> str | None:
    name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
    return name if name in FIELDS else None


def words(line: str, as_at_first: bool = False) -> list[str] | None:
    """Without their quotes. None if one is never closed. The first release knew only plain double quotes."""
    if not as_at_first and not _WORD.sub("", line).strip():
        return [re.sub(_QUOTED, _unquoted, word[0]) for word in _WORD.finditer(line)]
    return None if line.count('"') % 2 else [word.replace('"', "") for word in _FIRST_WORD.findall(line)]


def _unquoted(match: re.Match[str]) -> str:
    return match[1] or match[2] or (match[3] or "").replace('\\"', '"')


def translate(row: Mapping[str, object], has_schedule: bool) -> dict[str, object]:
    """By flag, for the keys of `row` that are in `FIELDS`."""
    found, fields = Translation(), {name: value for key, value in row.items() if (name := field_name(key))}
    found.take(FIELDS, fields)
    if found.unfollowed:
        raise OptionError(f"sdnet does not support {', '.join(found.unfollowed)}; switch it off or leave it out")
    given = found.given
    if str(given.get("sampling-method")).isdecimal():
        raise OptionError("A1111's versions number their samplers differently; write --sampler_name NAME")
    if "sampling-method" in given and not has_schedule:
        given["scheduler"] = "automatic"
    if "n_iter" in given or "batch_size" in given:
        try:
            count, size = (whole(1, MAX_BATCH)(given.pop(name, 1)) for name in ("n_iter", "batch_size"))
        except ValueError as problem:
            raise OptionError(f"each of n_iter and batch_size {problem}") from None
        given["batch-count"] = count * size
    return given
