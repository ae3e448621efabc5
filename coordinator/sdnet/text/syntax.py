"""The weights in a prompt: brackets, escapes and BREAK."""

from __future__ import annotations

import re
from typing import NamedTuple

from sdnet.values import is_number
from sdnet_proto.errors import SdnetError

MAX_CHARACTERS = 20_000
MAX_NESTING = 64
MAX_WEIGHT = 1000.0
EMPHASIS = 1.1

_PIECE = re.compile(
    r"""\\(?P<escaped>[()\[\]\\])
      | (?P<opening>[(\[])
      | :\s*(?P<weight>[+-]?(?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20}))\s*\)
      | (?P<closing>[)\]])
      | (?P<pause>\bBREAK\b)
      | (?P<plain>.)""",
    re.VERBOSE | re.DOTALL,
)
_COMFY_PIECE = re.compile(r"\\([()])|.", re.DOTALL)


class PromptError(SdnetError):
    """A prompt is beyond a limit, or names something that cannot be found."""


class Span(NamedTuple):
    text: str
    weight: float


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise PromptError(f"the prompt has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise PromptError(
            f"the prompt nests more than {MAX_NESTING} brackets; close them, or write \\( for a plain one"
        )


def weighted_spans(text: str) -> list[list[Span]]:
    """For each part between BREAKs, its text in runs of equal weight.

    As in A1111, a bracket left open holds to the end, one that closes nothing is text, and round and square brackets
    pair up without regard to each other.
    """
    check_length(text)
    pieces: list[str | None] = []  # None is a BREAK
    opened: dict[str, list[int]] = {"(": [], "[": []}
    groups: list[tuple[int, int, float]] = []
    for match in _PIECE.finditer(text):
        partner = "[" if match[0] == "]" else "("
        if match["opening"]:
            opened[match[0]].append(len(pieces))
            check_nesting(sum(map(len, opened.values())))
        elif (match["weight"] or match["closing"]) and opened[partner]:
            factor = float(match["weight"]) if match["weight"] else _factor(partner)
            groups.append((opened[partner].pop(), len(pieces), factor))
        else:
            pieces.append(None if match["pause"] else match["escaped"] or match[0])
    groups += [(start, len(pieces), _factor(bracket)) for bracket, starts in opened.items() for start in starts]

    weights = [1.0] * len(pieces)
    for start, stop, factor in groups:
        weights[start:stop] = [weight * factor for weight in weights[start:stop]]
    return _join(pieces, weights)


def comfy_spans(text: str) -> list[Span]:
    """In ComfyUI only round brackets weigh, a stated weight replaces those around it, and one left open is text."""
    check_length(text)
    opened: list[list[tuple[str, float | None, int]]] = [[]]  # each character, its stated weight and its plain brackets
    for match in _COMFY_PIECE.finditer(text):
        if match[0] == "(":
            opened.append([])
            check_nesting(len(opened) - 1)
        elif match[0] == ")" and len(opened) > 1:
            inner = opened.pop()
            head, _, tail = "".join(piece for piece, _, _ in inner).rpartition(":")
            stated = float(tail) if head and "," not in tail and is_number(tail) else None
            opened[-1] += [
                (piece, own, depth) if own is not None else (piece, stated, depth + (stated is None))
                for piece, own, depth in (inner if stated is None else inner[: len(head)])
            ]
        else:
            opened[-1].append((match[1] or match[0], None, 0))
    pieces = [each for number, level in enumerate(opened) for each in [("(", None, 0)] * bool(number) + level]
    weights = [(1.0 if stated is None else stated) * EMPHASIS**depth for _, stated, depth in pieces]
    return _join([piece for piece, _, _ in pieces], weights)[0]


def _factor(bracket: str) -> float:
    return EMPHASIS if bracket == "(" else 1 / EMPHASIS


def _join(pieces: list[str | None], weights: list[float]) -> list[list[Span]]:
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise PromptError(f"a weight in the prompt comes to more than {MAX_WEIGHT:g}; useful ones lie from 0 to 2")
    parts: list[list[Span]] = [[]]
    for piece, weight in zip(pieces, weights, strict=True):
        if piece is None:
            parts.append([])
        elif parts[-1] and parts[-1][-1].weight == weight:
            parts[-1][-1] = Span(parts[-1][-1].text + piece, weight)
        else:
            parts[-1].append(Span(piece, weight))
    return parts
