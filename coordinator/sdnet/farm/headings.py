"""Decides whether a column's heading, a JSON key or a flag names an option or is the user's own."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from functools import lru_cache

from sdnet.foreign.job_lines import field_name
from sdnet.options import FIELDS, OptionError, known_option, option_name
from sdnet.options.values import shown

# A product sheet may well have these headings, and mean something else by them.
EVERYDAY_OPTIONS = frozenset(
    {"model", "type", "mode", "width", "height", "strength", "quality", "output_format", "place", "split", "patches"}
)
# Job files from before these options existed may have a column of the user's own under such a heading.
_NEWER_OPTIONS = ("quality", "output_format")
_NOTES = ("id", "note", "notes", "comment", "comments")
_SYNONYMS = {
    "prompts": "prompt",
    "positive prompt": "prompt",
    "guidance": "cfg_scale",
    "guidance scale": "cfg_scale",
    "format": "output_format",
}
_SPELLINGS = (*FIELDS, "sampler")
_SHORT_HEADING = 5
# These resemble an option, but nobody types them by mistake.
_ORDINARY_WORDS = re.compile(
    r"weight|sample|schedule|edition|production|code|speed|tiles?|title|plate|promo|present|mark|made|vase|lore|palace"
    r"|model_\w+|front_image|background_colou?r"
)


def _plain(heading: str) -> str:
    """Turn 'negativePrompt' into 'negative prompt', and 'Width (px):' into 'width'."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|\(.*?\)|[-_*:\u200b]", " ", heading[:100])
    return " ".join(spaced.lower().split())


def is_note(heading: str) -> bool:
    """Whether the heading is the user's own in any format, even if nothing uses it."""
    return heading.lstrip().startswith("#") or _plain(heading) in _NOTES


@lru_cache(1024)
def known(heading: str) -> str | None:
    """The option that the heading names, if any."""
    plain = _plain(heading)
    return known_option(heading) or known_option(_SYNONYMS.get(plain, plain)) or field_name(plain)


def option_for(heading: str) -> str:
    """As `known`, but an unknown heading raises `OptionError` with a suggestion."""
    return known(heading) or option_name(heading)


def option_of_column(heading: str, first_cells: Sequence[str]) -> str | None:
    """The option that a table's column sets. It is None for a column of the user's own."""
    name = None if is_note(heading) else known(heading)
    if name in _NEWER_OPTIONS and first_cells and not any(_may_set(name, cell) for cell in first_cells):
        return None
    return name


def _may_set(name: str, cell: str) -> bool:
    try:
        FIELDS[name].read(cell)
    except ValueError:
        return cell.isdecimal()  # it is only out of range
    return True


def how_to_mark(heading: str) -> str:
    return f"if the column {shown(heading)} is your own, call it {shown('#' + heading)}"


def misspelt_option(heading: str) -> str | None:
    """The option that an unknown heading was probably meant to be."""
    spelt = _plain(heading).replace(" ", "_")
    if _ORDINARY_WORDS.fullmatch(spelt) or not spelt.isascii():
        return None
    for name in difflib.get_close_matches(spelt, _SPELLINGS, 3, 0.75):
        # Short words resemble each other by chance, as 'mood' does 'mode'. Older files may well have 'quantity'.
        needs_slip = len(spelt) <= _SHORT_HEADING or name in _NEWER_OPTIONS
        if not needs_slip or differ_by_one_slip(spelt, name):
            return name
    return None


def differ_by_one_slip(typed: str, name: str) -> bool:
    """Whether one letter after the first is missing, extra or wrong, or two neighbours are swapped."""
    if typed[:1] != name[:1]:
        return False
    while typed and name and typed[0] == name[0]:
        typed = typed[1:]
        name = name[1:]
    missing = typed == name[1:]
    extra = typed[1:] == name
    wrong = typed[1:] == name[1:]
    swapped = typed[:2] == name[:2][::-1] and typed[2:] == name[2:]
    return missing or extra or wrong or swapped


def check_key(key: str) -> None:
    """Refuse a JSON key or a flag that is no option, since it may be a typo."""
    try:
        option_for(key)
    except OptionError as error:
        advice = f"{error.problem.remedy or error.problem.usage + '.'} If it is your own, call it {shown('#' + key)}"
        raise OptionError(*error.problem.cause, remedy=advice) from None
