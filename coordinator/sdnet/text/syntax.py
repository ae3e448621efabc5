"""A1111's prompt syntax: weights, escapes, BREAK and <lora:name:weight>."""

from __future__ import annotations

import logging
import re
from typing import NamedTuple

from sdnet.values import is_number, shown
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

MAX_CHARACTERS = 20_000
MAX_NESTING = 64
MAX_WEIGHT = 1000.0
EMPHASIS = 1.1

_NETWORK_TAG = re.compile(r"<\s{0,8}(lora|lyco|hypernet)\s{0,8}:([^<>]*)>", re.IGNORECASE)
_PIECE = re.compile(
    r"""\\(?P<escaped>[()\[\]\\])
      | (?P<opening>[(\[])
      | :\s*(?P<weight>[+-]?(?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20}))\s*\)
      | (?P<closing>[)\]])
      | (?P<pause>\bBREAK\b)
      | (?P<plain>.)""",
    re.VERBOSE | re.DOTALL,
)
_SCHEDULED = re.compile(r"(?<!\\)\[[^\[\]]{0,300}(?:\|[^\[\]|]{0,300}|:\s{0,8}[0-9.]{1,8}\s{0,8})\]")


class PromptError(SdnetError):
    """A prompt is beyond a limit, or names something that cannot be found."""


class LoraTag(NamedTuple):
    name: str
    weight: float


class Span(NamedTuple):
    text: str
    weight: float


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise PromptError(f"the prompt has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}")


def extract_loras(text: str) -> tuple[str, list[LoraTag]]:
    """The prompt without its <lora:name:weight> tags, and the tags in order."""
    check_length(text)
    return _NETWORK_TAG.sub("", text), [_lora_tag(match) for match in _NETWORK_TAG.finditer(text)]


def _lora_tag(match: re.Match[str]) -> LoraTag:
    if match[1].lower() == "hypernet":
        raise PromptError(f"sdnet has no hypernetworks; take {shown(match[0])} out of the prompt")
    name, *arguments = (part.strip() for part in match[2].split(":"))
    if not name:
        raise PromptError(f"{shown(match[0])} names no LoRA; write <lora:NAME:0.8>")
    weights = [argument.removeprefix("te=").removeprefix("unet=") for argument in arguments if argument]
    if not all(map(is_number, weights)):
        raise PromptError(f"the weight in {shown(match[0])} is not a number; write <lora:NAME:0.8>")
    numbers = [float(weight.replace(",", ".")) for weight in weights[:2]] or [1.0]
    if max(map(abs, numbers)) > 100:
        raise PromptError(f"the weight in {shown(match[0])} must be from -100 to 100")
    if numbers[0] != numbers[-1]:
        log.warning("%s has two weights; the text encoder and the UNet both get %g", match[0], numbers[-1])
    return LoraTag(name, numbers[-1])


def weighted_spans(text: str) -> list[list[Span]]:
    """For each part between BREAKs, its text in runs of equal weight.

    As in A1111, a bracket left open holds to the end, one that closes nothing is text, and round and square brackets
    pair up without regard to each other.
    """
    check_length(text)
    if scheduled := _SCHEDULED.search(text):
        log.warning("sdnet does not change prompts between steps, so %s is read as text", shown(scheduled[0]))

    pieces: list[str | None] = []  # None is a BREAK
    opened: dict[str, list[int]] = {"(": [], "[": []}
    groups: list[tuple[int, int, float]] = []
    for match in _PIECE.finditer(text):
        partner = "[" if match[0] == "]" else "("
        if match["opening"]:
            opened[match[0]].append(len(pieces))
            if sum(map(len, opened.values())) > MAX_NESTING:
                raise PromptError(
                    f"the prompt nests more than {MAX_NESTING} brackets; close them, or write \\( for a plain one"
                )
        elif (match["weight"] or match["closing"]) and opened[partner]:
            factor = float(match["weight"]) if match["weight"] else _factor(partner)
            groups.append((opened[partner].pop(), len(pieces), factor))
        else:
            pieces.append(None if match["pause"] else match["escaped"] or match[0])
    groups += [(start, len(pieces), _factor(bracket)) for bracket, starts in opened.items() for start in starts]

    weights = [1.0] * len(pieces)
    for start, stop, factor in groups:
        weights[start:stop] = [weight * factor for weight in weights[start:stop]]
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise PromptError(f"a weight in the prompt comes to more than {MAX_WEIGHT:g}; useful ones lie from 0 to 2")
    return _join(pieces, weights)


def _factor(bracket: str) -> float:
    return EMPHASIS if bracket == "(" else 1 / EMPHASIS


def _join(pieces: list[str | None], weights: list[float]) -> list[list[Span]]:
    parts: list[list[Span]] = [[]]
    for piece, weight in zip(pieces, weights, strict=True):
        if piece is None:
            parts.append([])
        elif parts[-1] and parts[-1][-1].weight == weight:
            parts[-1][-1] = Span(parts[-1][-1].text + piece, weight)
        else:
            parts[-1].append(Span(piece, weight))
    return parts
