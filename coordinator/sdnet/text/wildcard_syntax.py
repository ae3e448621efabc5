"""Finds {red|blue} and __file__ in a text, as the Dynamic Prompts extension writes them.

What counts as a wildcard does not depend on the backslashes before one. So `escaped` and `literal` find the same ones,
and each undoes the other.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple, TypeAlias

from sdnet.options.values import shown
from sdnet.text.syntax import PromptError
from sdnet.text.verbatim import unmasked

MAX_DEPTH = 32
MAX_COUNT = 100
UNIT_WEIGHT = 10**9  # weights are whole numbers, so that no rounding can differ between machines

_NAME = r"__(?![\s_])(?:(?!__)[^{}|<>,\"^$\n]){1,255}(?<=[\w*)\]])(?<!_)__"
# Between letters, as in <lora:ink__v2__final>, the underscores are part of a name.
_MARK = re.compile(rf'[{{}}]|(?<!\\)(?:\||(?:\\\\)*")|(?<![A-Za-z0-9]){_NAME}|{_NAME}(?![A-Za-z0-9])')
_JSON_KEY = re.compile(r"""\s*(?:"(?:[^"\\]|\\.)*+"|'[^']*')\s*:""", re.DOTALL)
_COUNT = re.compile(r"\s*~?(?=-?[0-9])([0-9]{0,9})(-?)([0-9]{0,9})\$\$(?:((?:(?!__)[^${}|])*)\$\$)?")
_WEIGHT = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s?::")
_ASSIGNMENT = re.compile(r"(?<!\$)\$\\*\{(?=[A-Za-z](?:_?[A-Za-z0-9])*\??=)")
_CHOSEN_NAME = re.compile(
    r"(?<!\w)__(?!_)(?:(?!__)[\w/*-]){0,255}\{[\w/* -]*\|[\w/*| -]*\}(?:_?[^\W_]|[/*-]){0,255}__(?!\w)"
)


class WildcardFile(NamedTuple):
    name: str
    source: str  # as it was written


@dataclass(frozen=True, eq=False)
class Choice:
    """The options between braces, or the lines of a file."""

    options: tuple[Template, ...]
    weights: tuple[int, ...]
    least: int = 1
    most: int = 1
    separator: str = ", "
    source: str = ""

    @cached_property
    def ends(self) -> list[int]:
        """Where each option's share ends, when the weights are laid end to end."""
        return list(itertools.accumulate(self.weights))

    @cached_property
    def nested(self) -> list[Template]:
        return [option for option in self.options if not isinstance(option, str)]

    @cached_property
    def longest_text(self) -> int:
        return max((len(option) for option in self.options if isinstance(option, str)), default=0)


Template: TypeAlias = "str | tuple[str | WildcardFile | Choice, ...]"


class _WildcardSite(NamedTuple):
    start: int
    stop: int
    bars: list[int] | None  # None for a file


def _sites(text: str) -> list[_WildcardSite]:
    """Find every wildcard, escaped or not, in the order of their starts.

    A JSON object is not a wildcard, and a wildcard that begins in one of its strings must end there.
    """
    sites: list[_WildcardSite] = []
    opened: list[tuple[int, list[int], bool]] = []  # with the bars so far, and whether it is a JSON object
    outside = 0  # in a JSON string, how many of them were opened before it
    assignments = {match.end() - 1 for match in _ASSIGNMENT.finditer(text)}
    for mark in _MARK.finditer(text):
        if mark[0] == "{":
            opened.append((mark.start(), [], bool(_JSON_KEY.match(text, mark.end()))))
        elif mark[0].startswith("_"):
            sites.append(_WildcardSite(*mark.span(), None))
        elif mark[0].endswith('"'):
            if outside:
                del opened[outside:]
            outside = len(opened) if not outside and opened and opened[-1][2] else 0
        elif len(opened) > outside and mark[0] == "|":
            opened[-1][1].append(mark.start())
        elif len(opened) > outside:
            start, bars, is_object = opened.pop()
            chooses = bars or start in assignments or _COUNT.match(text, start + 1) or _WEIGHT.match(text, start + 1)
            if chooses and not is_object:
                sites.append(_WildcardSite(start, mark.end(), bars))
    return sorted(sites, key=lambda site: site.start)


def _edges(site: _WildcardSite) -> tuple[int, ...]:
    """Return the positions of the characters that a backslash escapes."""
    return (site.start,) if site.bars is None else (site.start, site.stop - 1)


def _is_escaped(text: str, position: int) -> bool:
    return text[position - 1 : position] == "\\"


def _escapes(text: str, sites: Iterable[_WildcardSite]) -> set[int]:
    edges = (edge for site in sites if _is_escaped(text, site.start) for edge in _edges(site))
    return {edge - 1 for edge in edges if _is_escaped(text, edge)}


def _without(text: str, dropped: set[int], start: int, stop: int) -> str:
    return "".join(text[at] for at in range(start, stop) if at not in dropped) if dropped else text[start:stop]


def unescaped(text: str) -> str:
    """Remove the backslashes that turn wildcards into text."""
    return _without(text, _escapes(text, _sites(text)), 0, len(text))


def literal(text: str) -> str:
    """The prompt as a person reads it, with no escapes of wildcards and none of `verbatim`'s stand-ins."""
    return unmasked(unescaped(text))


def escaped(text: str) -> str:
    """Escape every wildcard, so that `literal` of the result is `text`."""
    cuts = sorted(edge for site in _sites(text) for edge in _edges(site))
    return "\\".join(text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)]))


def has_wildcards(text: str) -> bool:
    return any(not _is_escaped(text, site.start) for site in _sites(text))


def weight_at(text: str, start: int = 0) -> tuple[int, int]:
    """Return the weight, such as 2::, that an option may begin with, and where its text starts."""
    match = _WEIGHT.match(text, start)
    return (int(Decimal(match[1]) * UNIT_WEIGHT), match.end()) if match else (UNIT_WEIGHT, start)


def parse(text: str) -> Template:
    """Parse a prompt into a template. A text with no wildcard gives its `unescaped`."""
    parser = _WildcardParser(text)
    if parser.waiting and (match := _CHOSEN_NAME.search(text)):
        raise PromptError(
            f"a choice cannot be part of a file's name, as in {shown(match[0])}", remedy="write {__a__|__b__}"
        )
    return parser.sequence(0, len(text), 0)


class _WildcardParser:
    def __init__(self, text: str) -> None:
        sites = _sites(text)
        self.waiting = deque(site for site in sites if not _is_escaped(text, site.start))
        self._text = text
        self._dropped = _escapes(text, sites)

    def sequence(self, start: int, stop: int, depth: int) -> Template:
        if depth > MAX_DEPTH:
            raise PromptError(f"wildcards may be nested {MAX_DEPTH} deep, and these go deeper")
        parts: list[str | WildcardFile | Choice] = []
        while self.waiting and self.waiting[0].start < stop:
            site = self.waiting.popleft()
            parts.append(self._plain(start, site.start, depth))
            parts.append(self._file(site) if site.bars is None else self._choice(site, site.bars, depth + 1))
            start = site.stop
        rest = self._plain(start, stop, depth)
        return tuple(part for part in (*parts, rest) if part) if parts else rest

    def _plain(self, start: int, stop: int, depth: int) -> str:
        text = _without(self._text, self._dropped, start, stop)
        if depth and "\n" in text:  # a long choice is laid out over several lines
            text = " ".join(["", *text.split(), ""])
        return text.replace("\\|", "|") if depth else text

    def _file(self, site: _WildcardSite) -> WildcardFile:
        source = self._text[site.start : site.stop]
        if re.search(r"\(\w+=", source):
            raise PromptError(f"sdnet has no wildcard parameters, as in {shown(source)}")
        if source[2] in "@!":
            raise _no_sampler(source)
        return WildcardFile(unmasked(source[2:-2]).removeprefix("~").replace("\\", "/"), source)

    def _choice(self, site: _WildcardSite, bars: list[int], depth: int) -> Choice:
        text = self._text
        source = self._text[site.start : site.stop]
        first = site.start + 1
        if _ASSIGNMENT.match(text, max(site.start - 1, 0)):
            raise PromptError(f"sdnet has no wildcard variables, as in {shown('$' + source)}")
        # A sign before every option, as in {@ann|@bob}, is text.
        sign = text[first] if not all(text[bar + 1] == text[first] for bar in bars) else ""
        if sign in ("@", "!") and text[first + 1] != "|":
            raise _no_sampler(source)
        least = 1
        most = 1
        separator = ", "
        if count := _COUNT.match(text, first):
            least, most = _bounds(count, source)
            first = count.end()
            separator = separator if count[4] is None else count[4]
        elif sign == "~":
            first += 1
        options = []
        for start, stop in zip([first, *(bar + 1 for bar in bars)], [*bars, site.stop - 1], strict=True):
            weight, start = weight_at(text, start)
            options.append((self.sequence(start, stop, depth), weight))
        if not (options := [option for option in options if option[1]]):
            raise PromptError(f"every option of {shown(source)} has the weight 0")
        templates, weights = zip(*options, strict=True)
        return Choice(templates, weights, least, most, separator, source)


def _bounds(count: re.Match[str], source: str) -> tuple[int, int]:
    least = int(count[1] or 1)
    most = int(count[3] or MAX_COUNT) if count[2] else least
    if not least <= most <= MAX_COUNT:
        raise PromptError(f"the count in {shown(source)} must run upwards, as in 1-3$$, and to {MAX_COUNT} at most")
    return least, most


def _no_sampler(source: str) -> PromptError:
    return PromptError(
        f"sdnet has no cyclical (@) or combinatorial (!) wildcards, as in {shown(source)}",
        remedy="take the sign out, or draw every option with a grid that compares prompts",
        usage="take the sign out, or draw every option with --vary prompt=A,B",
    )
