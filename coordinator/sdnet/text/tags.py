"""Tags in angle brackets, such as <lora:name:0.8>."""

from __future__ import annotations

import logging
import re
from typing import NamedTuple

from sdnet.text.syntax import PromptError, check_length
from sdnet.values import is_number, shown

log = logging.getLogger(__name__)

_NETWORK_TAG = re.compile(r"<\s{0,8}(lora|lyco|hypernet)\s{0,8}:([^<>]*)>", re.IGNORECASE)
_OTHER_TAG = re.compile(r"<[A-Za-z]\w{0,30}:[^<>]+>")
_EXTRA_ARGUMENTS = "<sd_cpp_extra_args>"
_ARGUMENTS = ("te", "unet", "dyn")  # in the order that they take without names


class LoraTag(NamedTuple):
    name: str
    weight: float
    text_weight: float | None = None  # the text encoders', where it is another
    rank: int | None = None  # that it is cut down to


def extract_loras(text: str, one_weight: bool = False) -> tuple[str, list[LoraTag]]:
    """The prompt without its LoRA tags, and the tags in order. With `one_weight`, the last of two serves both."""
    check_length(text)
    if _EXTRA_ARGUMENTS in text and not one_weight:
        raise PromptError(f"sdnet does not follow {_EXTRA_ARGUMENTS}; give those settings as flags or as fields")
    return _NETWORK_TAG.sub("", text), [_lora_tag(match, one_weight) for match in _NETWORK_TAG.finditer(text)]


def without_other_tags(text: str) -> str:
    """A1111 takes out the tags of extensions that it does not have."""
    if found := _OTHER_TAG.findall(text):
        log.warning("sdnet does not follow %s, so it is left out of the prompt", ", ".join(map(shown, found[:4])))
    return _OTHER_TAG.sub("", text)


def _lora_tag(match: re.Match[str], one_weight: bool) -> LoraTag:
    tag = shown(match[0])
    if match[1].lower() == "hypernet":
        raise PromptError(f"sdnet has no hypernetworks; take {tag} out of the prompt")
    name, *arguments = (part.strip() for part in match[2].split(":"))
    if not name:
        raise PromptError(f"{tag} names no LoRA; write <lora:NAME:0.8>")
    if name.startswith("|high_noise|"):
        raise PromptError(f"{tag} is for the high-noise model of Wan 2.2, which sdnet lacks")
    given: dict[str, float] = {}
    places = iter(_ARGUMENTS)
    for argument in filter(None, arguments):
        key, _, value = argument.rpartition("=")
        key = key.strip() or next(places, "a fourth number")
        if key not in _ARGUMENTS:
            raise PromptError(f"sdnet does not follow {shown(key)} in {tag}; a tag takes te=, unet= and dyn=")
        if not is_number(value):
            raise PromptError(f"the weight in {tag} is not a number; write <lora:NAME:0.8>")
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
