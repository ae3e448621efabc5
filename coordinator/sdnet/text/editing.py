"""Parses A1111's prompt editing ([a:b:0.5]), alternation ([a|b]) and composition with AND."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from sdnet.context import warn
from sdnet.options.values import shown
from sdnet.text.syntax import MAX_WEIGHT, PromptError, check_nesting

MAX_PARTS, MAX_EDITS = 16, 200

_TOKEN = re.compile(r"\\.|[\[\]():|]|[^\\\[\]():|]+|\\", re.DOTALL)
_NUMBER = re.compile(r"\s*([+-]?(?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20}))\s*")
_CLOSES = {"]": "[", ")": "("}


class Edit(NamedTuple):
    before: PromptSchedule
    after: PromptSchedule
    when: str  # as it was written, since 1 is a step and 1.0 a share


class Alternation(NamedTuple):
    choices: tuple[PromptSchedule, ...]


PromptSchedule: TypeAlias = "tuple[str | Edit | Alternation, ...]"


class PromptPart(NamedTuple):
    """One of the prompts that AND joins."""

    schedule: PromptSchedule
    weight: float = 1.0


class Timeline(NamedTuple):
    """The steps of one pass. As in A1111, each call of the denoiser counts as a step, even if a step has two."""

    steps: int
    earlier: int = 0  # the steps of the first pass, which a hires fix continues to count from
    old: bool = False  # as `Dialect.old_timeline`

    def last_before(self, when: str) -> int:
        value = float(when)
        if self.old:
            return int(value * self.steps if value < 1 else value)
        return int((value - bool(self.earlier)) * self.steps if "." in when else value - self.earlier)


@dataclass
class _Bracket:
    opening: str
    sections: list[list[str | Edit | Alternation]] = field(default_factory=lambda: [[]])
    separators: str = ""  # one between each two sections
    balanced: bool = True

    def as_text(self, closing: str = "") -> list[str | Edit | Alternation]:
        starts = (self.opening, *self.separators)
        return [
            *(node for start, nodes in zip(starts, self.sections, strict=True) for node in (start, *nodes)),
            closing,
        ]

    def closed(self, closing: str, malformed: list[str]) -> list[str | Edit | Alternation]:
        if self.opening == "(" or not self.separators:
            return self.as_text(closing)
        *leading, last = sections = list(map(_joined, self.sections))
        number = _NUMBER.fullmatch(last[0]) if len(last) == 1 and isinstance(last[0], str) else None
        if self.balanced and ":" not in self.separators:
            return [Alternation(tuple(sections))]
        if self.balanced and number and self.separators in (":", "::"):
            return [Edit(leading[0] if len(leading) == 2 else (), leading[-1], number[1])]
        if number or "|" in self.separators:
            malformed.append("".join(node for node in self.as_text(closing) if isinstance(node, str)))
        return self.as_text(closing)


def _joined(nodes: list[str | Edit | Alternation]) -> PromptSchedule:
    joined: list[str | Edit | Alternation] = []
    for node in filter(None, nodes):
        if isinstance(node, str) and joined and isinstance(joined[-1], str):
            joined[-1] += node
        else:
            joined.append(node)
    return tuple(joined)


def _parse(text: str, malformed: list[str]) -> PromptSchedule:
    opened = [_Bracket("")]
    for token in _TOKEN.findall(text):
        top = opened[-1]
        if token in ("[", "("):
            opened.append(_Bracket(token))
            check_nesting(len(opened) - 1)
        elif token in (":", "|"):
            top.separators += token
            top.sections.append([])
        elif _CLOSES.get(token) == top.opening:
            opened.pop()
            opened[-1].sections[-1] += top.closed(token, malformed)
        else:
            top.balanced &= token not in _CLOSES
            top.sections[-1].append(token[1:] if token in ("\\#", "\\:", "\\|") else token)
    return _joined([node for bracket in opened for node in bracket.as_text()])


def parse(text: str) -> PromptSchedule:
    malformed: list[str] = []
    schedule = _parse(text, malformed)
    if (count := _count(schedule)) > MAX_EDITS:
        raise PromptError(f"a prompt may hold {MAX_EDITS} edits and alternations, not {count}")
    if malformed:
        warn(f"{shown(malformed[0])} is drawn as text, since it is neither [from:to:when] nor [one|other]")
    return schedule


def _count(schedule: PromptSchedule) -> int:
    parts = (node[:2] if isinstance(node, Edit) else node.choices for node in schedule if not isinstance(node, str))
    return sum(1 + sum(map(_count, inner)) for inner in parts)


def has_edits(text: str) -> bool:
    try:
        return not all(isinstance(node, str) for node in _parse(text, []))
    except PromptError:  # such as deep JSON, which is no error where brackets are text
        return False


def parse_parts(text: str) -> tuple[PromptPart, ...]:
    """Split a prompt at each AND, and read the weight that may end each part."""
    texts = re.split(r"\bAND\b", text)
    if len(texts) > MAX_PARTS:
        raise PromptError(f"AND may join {MAX_PARTS} prompts, not {len(texts)}", remedy="write 'and' for the word")
    parts = []
    for each in texts:
        head, colon, tail = each.rpartition(":")
        weight = _NUMBER.fullmatch(tail) if colon and not head.endswith("\\") else None
        if weight and len(texts) == 1 and not head[-1:].isspace():  # as in 16:9
            warn(
                f"the prompt's last {shown(colon + tail)} is drawn as text",
                remedy="for a weight, put a space before it",
            )
            weight = None
        if weight and abs(float(weight[1])) > MAX_WEIGHT:
            raise PromptError(
                f"the weight {shown(colon + tail)} is beyond {MAX_WEIGHT:g}; useful ones lie from -2 to 2"
            )
        parts.append(PromptPart(parse(head.rstrip()), float(weight[1])) if weight else PromptPart(parse(each)))
    return tuple(parts)


def text_at(schedule: PromptSchedule, call: int, timeline: Timeline) -> str:
    """Return the text for a call of the denoiser, counted from 0. As in A1111, the first text serves two calls."""
    step = max(call, 1)
    pieces = []
    for node in schedule:
        if isinstance(node, Edit):
            node = text_at(node.before if step <= timeline.last_before(node.when) else node.after, call, timeline)
        elif isinstance(node, Alternation):
            node = text_at(node.choices[(step - 1) % len(node.choices)], call, timeline)
        pieces.append(node)
    return "".join(pieces)
