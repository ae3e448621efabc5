"""Reads what is typed in the search box, and gives the forms of a text that it is compared with."""

from __future__ import annotations

import os
import re
import unicodedata

# Each term may cost a pass over all the prompts. More than these are a pasted prompt, which is found as a phrase.
MAX_TERMS = 12
_TERM = re.compile(r'(?<!\S)["“„]([^"“”]+)["”“](?!\S)|\S+')
_ACCENTS = re.compile("[\u0300-\u036f]")
_DIGITS = re.compile("[0-9]+")


def folded(text: str) -> str:
    """Without what a person who searches would not type: case, accents, wide forms and line breaks."""
    if not text.isascii():
        apart = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", apart))
    return " ".join(text.lower().replace("\0", " ").split())


def terms(query: str) -> list[str]:
    """What a picture must all have, longest first, since those rule out the most.

    Quotes around whole words make a phrase. Every other character stands for itself.
    """
    query = folded(query)
    found = dict.fromkeys((match[1] or match[0]).strip() for match in _TERM.finditer(query))
    found.pop("", None)
    return [query] if len(found) > MAX_TERMS else sorted(found, key=len, reverse=True)


def natural_key(name: str) -> str:
    """A text that sorts as people count: A.png, A-2.png, A-10.png."""

    def counted(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"{len(number):03}{number}"

    stem, suffix = os.path.splitext(folded(name))
    return f"{_DIGITS.sub(counted, stem)}\1{suffix}"
