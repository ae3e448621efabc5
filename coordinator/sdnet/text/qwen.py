"""Qwen's byte-pair tokenizer."""

from __future__ import annotations

import base64
import re
import unicodedata
from functools import cache, lru_cache

from sdnet.text.byte_pairs import merged
from sdnet.text.line_index import LineIndex

PAD = 151643
_NAMED = "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end vision_start"
_SPECIAL = {
    text: token
    for token, text in enumerate(
        [
            *(f"<|{name}|>" for name in f"{_NAMED} vision_end vision_pad image_pad video_pad".split()),
            *("<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
            *("<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>", "<think>", "</think>"),
        ],
        PAD,
    )
}
VOCABULARY = PAD + len(_SPECIAL)
_SPECIAL_PATTERN = re.compile(f"({'|'.join(map(re.escape, _SPECIAL))})")
# Python's `re` has no Unicode categories, so words are found in a copy of the text with one stand-in for each category.
_WORD = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[^\na-z0]?[a-z]+|0| ?[.']+\n*|\s*\n+|\s+(?!\S)|\s+")


def tokenize(text: str) -> list[int]:
    tokens = []
    for part in _SPECIAL_PATTERN.split(text):
        if part in _SPECIAL:
            tokens.append(_SPECIAL[part])
            continue
        part = unicodedata.normalize("NFC", part)
        for match in _WORD.finditer("".join(map(_stand_in, part))):
            tokens += _word_tokens(part[match.start() : match.end()].encode(errors="replace"))
    return tokens


def _stand_in(character: str) -> str:
    if len(folded := character.casefold()) == 1 and ("a" <= folded <= "z" or folded in "' "):
        return folded
    if character in "\t\n\v\f\r\x85":
        return "\n" if character in "\r\n" else "\t"
    return {"L": "x", "N": "0", "Z": "\t"}.get(unicodedata.category(character)[0], ".")


@cache
def _vocabulary() -> LineIndex:
    """Each line has a token's bytes in base64, and then its number. They are in order."""
    return LineIndex("qwen/vocabulary.tiktoken.gz", b" ")


@lru_cache(maxsize=1 << 14)
def _token_of(*symbols: bytes) -> int | None:
    return _vocabulary().find(base64.b64encode(b"".join(symbols)))


@lru_cache(maxsize=1024)
def _word_tokens(word: bytes) -> tuple[int, ...]:
    symbols = [bytes([byte]) for byte in word]
    tokens = [token for symbol in symbols if (token := _token_of(symbol)) is not None]  # every byte has one
    return merged(symbols, tokens, _token_of)
