"""Puts text, such as a spreadsheet's cell, into a prompt so that none of it is read as syntax.

How to escape it depends on the model, which is not known when a job file is read. So `masked` replaces each character
that might be syntax by a stand-in. Stand-ins pass through wildcards untouched, and `escaped_for` replaces them later.
"""

from __future__ import annotations

import re

from sdnet.text.dialects import COMFYUI, DIALECTS, Dialect
from sdnet.text.syntax import NETWORK_TAG

_SIGNS = "\\()[]{}<>|:#_\"'/*$~@!"
_KEYWORDS = ("AND", "BREAK")
# Unicode sets aside the 32 noncharacters from U+FDD0 for a program's own use.
_STAND_INS = {each: chr(0xFDD0 + index) for index, each in enumerate([*_SIGNS, *(word[0] for word in _KEYWORDS)])}
_UNMASKING = str.maketrans({stand_in: each for each, stand_in in _STAND_INS.items()})
_STAND_IN = re.compile(f"[{''.join(_STAND_INS.values())}]")
_MAY_BE_SYNTAX = re.compile(rf"[{re.escape(_SIGNS)}]|\b(?=(?:{'|'.join(_KEYWORDS)})\b).")
_TO_FULL_WIDTH = 0xFEE0
_CLOSING_WEIGHT = re.compile(r":[\s0-9.eE+-]{1,60}\)")
_SPECIAL_TOKEN = re.compile(r"<(?:\|\w{1,30}\||sd_cpp_extra_args)>")


def masked(text: str) -> str:
    return _MAY_BE_SYNTAX.sub(lambda found: _STAND_INS[found[0]], _STAND_IN.sub("\ufffd", text))


def unmasked(text: str) -> str:
    return text if text.isascii() else text.translate(_UNMASKING)


def is_masked(text: str) -> bool:
    return bool(_STAND_IN.search(text))


def escaped_for(prompt: str, dialect: Dialect, *, reads_brackets: bool) -> str:
    """Write each stand-in so that `dialect` reads it as text. Some models take every bracket for text already.

    Where the dialect has no escape, a keyword is put in lower case, and a sign is replaced by its full-width form.
    """
    weights = dialect.weights if reads_brackets else "none"
    escapable = {"a1111": "\\()[]", "comfyui": "()", "none": ""}[weights] + ("#:|" if dialect.schedules else "")
    # The prompt's own tag may take a LoRA's name from a cell.
    prompt = NETWORK_TAG.sub(lambda tag: tag[0].translate(_UNMASKING | {ord(_STAND_INS[">"]): None}), prompt)
    for keyword, is_read in zip(_KEYWORDS, (dialect.schedules, weights == "a1111"), strict=True):
        if is_read:
            prompt = prompt.replace(masked(keyword), keyword.lower())
    text = unmasked(prompt)

    def has_no_escape(at: int) -> bool:
        sign = text[at]
        if sign == "<":
            return bool(_SPECIAL_TOKEN.match(text, at) or (":" not in escapable and NETWORK_TAG.match(text, at)))
        if sign == ":":  # Its escape is gone by the time that weights and inversions are read.
            weight = _CLOSING_WEIGHT.match(text, at)
            is_weight = weights != "none" and weight is not None and prompt[weight.end() - 1] == ")"
            return is_weight or (dialect.embedding_prefix and reads_brackets and text.endswith("embedding", 0, at))
        if sign == "\\" and sign not in escapable:  # It would escape what follows it.
            is_before_bracket = bool(escapable) and prompt.startswith(tuple("()[]"), at + 1)
            return is_before_bracket or (dialect.schedules and text.startswith(tuple("#:|"), at + 1))
        return sign == "/" and dialect is DIALECTS[COMFYUI] and text.startswith(("//", "/*"), at)

    def written(stand_in: re.Match[str]) -> str:
        sign = text[stand_in.start()]
        if has_no_escape(stand_in.start()):
            return chr(ord(sign) + _TO_FULL_WIDTH)
        return f"\\{sign}" if sign in escapable else sign

    return _STAND_IN.sub(written, prompt)
