"""CLIP's byte-pair tokenizer. Its whole vocabulary follows from the merge list."""

from __future__ import annotations

import re
import unicodedata
from functools import cache, lru_cache

from sdnet.text.byte_pairs import merged
from sdnet.text.line_index import LineIndex

START, END = 49406, 49407
COMMA = 267

_SPECIAL = {"<|startoftext|>": START, "<|endoftext|>": END}
_SPECIAL_PATTERN = re.compile(r"(<\|(?:start|end)oftext\|>)")
# Python's `re` has no Unicode categories, so words are found in a copy of the text with one stand-in for each category.
_WORD = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[a-z]+|0|[.']+")

# The merge list spells each byte as a printable character. A byte's token is its place in this order.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_SPELLING = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + i) for i, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = {byte: token for token, byte in enumerate(_SPELLING)}
_FIRST_WORD_END, _FIRST_MERGE = 256, 512


def tokenize(text: str) -> list[int]:
    """Return the tokens of `text`, with no start or end token added."""
    return [token for word in words(text) for token in word_tokens(word)]


def words(text: str) -> list[str]:
    """Split into runs of letters, single digits and runs of other signs, in lower case. No token spans two of them."""
    # CLIP lowers letter by letter, whereas str.lower() gives a word's last sigma its final form.
    text = unicodedata.normalize("NFC", text).replace("Σ", "σ").lower()
    found = []
    for part in _SPECIAL_PATTERN.split(text):
        if part in _SPECIAL:
            found.append(part)
        else:
            found += [part[match.start() : match.end()] for match in _WORD.finditer("".join(map(_stand_in, part)))]
    return found


def _stand_in(character: str) -> str:
    if "a" <= character <= "z" or character == "'":
        return character
    if character in "\t\n\v\f\r\x85":
        return " "
    return {"L": "x", "N": "0", "Z": " "}.get(unicodedata.category(character)[0], ".")


@cache
def _merges() -> LineIndex:
    return LineIndex("clip/merges.txt.gz", b"\n")


@lru_cache(maxsize=1 << 14)
def _merged_token(first: str, second: str) -> int | None:
    line = _merges().find(f"{first} {second}".encode())
    return None if line is None else _FIRST_MERGE + line


@lru_cache(maxsize=1024)
def word_tokens(word: str) -> tuple[int, ...]:
    if word in _SPECIAL:
        return (_SPECIAL[word],)
    data = word.encode(errors="replace")
    symbols, tokens = [_SPELLING[byte] for byte in data], [_BYTE_TOKEN[byte] for byte in data]
    symbols[-1] += "</w>"
    tokens[-1] += _FIRST_WORD_END
    return merged(symbols, tokens, _merged_token)
