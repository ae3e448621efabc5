"""Parses the weights in a prompt (brackets, escapes and BREAK) and its tags, such as <lora:name:0.8>."""

from __future__ import annotations

import re
from typing import NamedTuple

from sdnet.context import warn
from sdnet.options.values import is_number, shown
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


NETWORK_TAG = re.compile(r"<\s{0,8}(lora|lyco|hypernet)\s{0,8}:([^<>]*)>", re.IGNORECASE)
_OTHER_TAG = re.compile(r"<[A-Za-z]\w{0,30}:[^<>]+>")
_EXTRA_ARGUMENTS = "<sd_cpp_extra_args>"
_TAG_ARGUMENTS = ("te", "unet", "dyn")  # in the order that they take without names


class PromptError(SdnetError):
    """A prompt is beyond a limit, or names something that cannot be found."""


class WeightedSpan(NamedTuple):
    text: str
    weight: float


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise PromptError(f"the prompt has {len(text):,} characters", remedy=f"shorten it to {MAX_CHARACTERS:,}")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise PromptError(
            f"the prompt nests more than {MAX_NESTING} brackets", remedy="close them, or write \\( for a plain one"
        )


def spans_by(rules: str, text: str) -> list[list[WeightedSpan]]:
    """Read the weights by the `rules` of a dialect, for each part between BREAKs."""
    if rules == "a1111":
        return weighted_spans(text)
    return [comfy_spans(text) if rules == "comfyui" else [WeightedSpan(text, 1.0)]]


def weighted_spans(text: str) -> list[list[WeightedSpan]]:
    """Return, for each part between BREAKs, its text in runs of equal weight.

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


def comfy_spans(text: str) -> list[WeightedSpan]:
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
    pieces = opened[0]
    for unclosed in opened[1:]:
        pieces += [("(", None, 0), *unclosed]
    weights = [(1.0 if stated is None else stated) * EMPHASIS**depth for _, stated, depth in pieces]
    return _join([piece for piece, _, _ in pieces], weights)[0]


def _factor(bracket: str) -> float:
    return EMPHASIS if bracket == "(" else 1 / EMPHASIS


def _join(pieces: list[str | None], weights: list[float]) -> list[list[WeightedSpan]]:
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise PromptError(f"a weight in the prompt comes to more than {MAX_WEIGHT:g}; useful ones lie from 0 to 2")
    parts: list[list[WeightedSpan]] = [[]]
    for piece, weight in zip(pieces, weights, strict=True):
        if piece is None:
            parts.append([])
        elif parts[-1] and parts[-1][-1].weight == weight:
            parts[-1][-1] = WeightedSpan(parts[-1][-1].text + piece, weight)
        else:
            parts[-1].append(WeightedSpan(piece, weight))
    return parts


class LoraTag(NamedTuple):
    name: str
    weight: float
    text_weight: float | None = None  # the weight for the text encoders, if it differs
    rank: int | None = None  # the rank to cut the LoRA down to


def extract_loras(text: str, one_weight: bool = False) -> tuple[str, list[LoraTag]]:
    """Return the prompt without its LoRA tags, and the tags. With `one_weight`, the last of two serves both."""
    check_length(text)
    if _EXTRA_ARGUMENTS in text and not one_weight:
        cause = f"sdnet does not follow {_EXTRA_ARGUMENTS}"
        raise PromptError(
            cause, remedy="give those settings as fields", usage="give those settings as flags or as fields"
        )
    return NETWORK_TAG.sub("", text), [_lora_tag(match, one_weight) for match in NETWORK_TAG.finditer(text)]


def without_other_tags(text: str) -> str:
    """Remove the tags of extensions, as A1111 does for those that it does not have."""
    if found := _OTHER_TAG.findall(text):
        warn(f"sdnet does not follow {', '.join(map(shown, found[:4]))}, so it is left out of the prompt")
    return _OTHER_TAG.sub("", text)


def _lora_tag(match: re.Match[str], one_weight: bool) -> LoraTag:
    tag = shown(match[0])
    if match[1].lower() == "hypernet":
        raise PromptError("sdnet has no hypernetworks", remedy=f"take {tag} out of the prompt")
    name, *arguments = (part.strip() for part in match[2].split(":"))
    if not name:
        raise PromptError(f"{tag} names no LoRA", remedy="write <lora:NAME:0.8>")
    if name.startswith("|high_noise|"):
        raise PromptError(f"{tag} is for the high-noise model of Wan 2.2, which sdnet lacks")
    given: dict[str, float] = {}
    places = iter(_TAG_ARGUMENTS)
    for argument in filter(None, arguments):
        key, _, value = argument.rpartition("=")
        key = key.strip() or next(places, "a fourth number")
        if key not in _TAG_ARGUMENTS:
            raise PromptError(f"sdnet does not follow {shown(key)} in {tag}", remedy="a tag takes te=, unet= and dyn=")
        if not is_number(value):
            raise PromptError(f"the weight in {tag} is not a number", remedy="write <lora:NAME:0.8>")
        given[key] = float(value.replace(",", "."))
    if any(abs(given.get(key, 0)) > 100 for key in ("te", "unet")):
        raise PromptError(f"the weight in {tag} must be from -100 to 100")
    if one_weight:
        return LoraTag(name, [1.0, *given.values()][:3][-1])
    if not (rank := given.get("dyn", 1.0)).is_integer() or rank < 1:
        raise PromptError(f"the rank in {tag} must be a whole number from 1")
    text_weight = given.get("te", 1.0)
    weight = given.get("unet", text_weight)
    return LoraTag(name, weight, None if text_weight == weight else text_weight, int(rank) if "dyn" in given else None)
