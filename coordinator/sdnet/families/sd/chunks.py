"""Cuts a prompt into the chunks of 75 tokens that CLIP can read, where A1111 cuts it."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sdnet.families.sd.embeddings import Embedding, Inversions
from sdnet.text.dialects import A1111, DIALECTS, Dialect
from sdnet.text.syntax import PromptError, Span, comfy_spans, weighted_spans
from sdnet.text.tokenizer import COMMA, word_tokens, words
from sdnet.values import shown

log = logging.getLogger(__name__)

CHUNK_TOKENS = 75
MAX_CHUNKS = 32
# A full chunk is cut at its last comma if that is this near the end, which keeps the phrase after it whole.
COMMA_REACH = 20
COMFY_PHRASE = 8  # ComfyUI cuts anywhere, but keeps a run of one weight whole if it has fewer tokens than this
_EMBEDDING = re.compile(r"(?<!\w)embedding:([^\s,]+)")


class Token(NamedTuple):
    id: int
    weight: float = 1.0
    inversion: Embedding | None = None  # its vector number `id` stands here


@dataclass(frozen=True)
class Prompt:
    chunks: tuple[tuple[Token, ...], ...]  # at least one; without start, end and padding tokens
    emphasis: str = "original"  # how its weights are applied: as --emphasis, or "comfyui"

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))


def parse_prompt(
    text: str, inversions: Inversions | None = None, dialect: Dialect = DIALECTS[A1111], emphasis: str = "original"
) -> Prompt:
    """Take LoRA tags out first, with `extract_loras`."""
    rules = "none" if emphasis == "none" else dialect.weights
    if rules == "a1111":
        parts = weighted_spans(text)
    else:
        parts = [comfy_spans(text) if rules == "comfyui" else [Span(text, 1.0)]]
    chunks: list[list[Token]] = []
    for part in parts:
        chunks.append([])
        for piece, weight in part:
            for group in _groups(piece, 1.0 if emphasis == "ignore" else weight, inversions, dialect):
                _append(chunks, group, at_commas=rules != "comfyui")
                _check_count(len(chunks))
    if len(chunks) > 1 and not chunks[-1]:
        chunks.pop()
    _check_count(len(chunks))
    return Prompt(tuple(map(tuple, chunks)), rules if rules == "comfyui" else emphasis)


def _check_count(chunks: int) -> None:
    if chunks > MAX_CHUNKS:
        raise PromptError(
            f"the prompt needs more than {MAX_CHUNKS} chunks of {CHUNK_TOKENS} tokens; shorten it or use fewer BREAKs"
        )


def _groups(text: str, weight: float, inversions: Inversions | None, dialect: Dialect) -> Iterator[list[Token]]:
    """Tokens one by one, but together those that should share a chunk."""
    for number, piece in enumerate([text] if dialect.first_release else _EMBEDDING.split(text)):
        if number % 2 and inversions and (inversion := inversions.named(piece)):
            yield from _vectors(inversion, weight)
        elif number % 2:
            log.warning("there is no textual inversion %s, so it is left out; see --embd-dir", shown(piece))
        elif dialect.weights == "comfyui":
            tokens = [Token(token, weight) for word in words(piece) for token in word_tokens(word)]
            yield from ([tokens] if 0 < len(tokens) < COMFY_PHRASE else ([token] for token in tokens))
        else:
            yield from _word_groups(words(piece), weight, inversions)


def _word_groups(spelled: list[str], weight: float, inversions: Inversions | None) -> Iterator[list[Token]]:
    position = 0
    while position < len(spelled):
        if inversions and (found := inversions.match(spelled, position)):
            yield from _vectors(found[0], weight)
            position += found[1]
        else:
            yield from ([Token(token, weight)] for token in word_tokens(spelled[position]))
            position += 1


def _vectors(inversion: Embedding, weight: float) -> Iterator[list[Token]]:
    vectors = [Token(row, weight, inversion) for row in range(inversion.tokens)]
    return (vectors[i : i + CHUNK_TOKENS] for i in range(0, len(vectors), CHUNK_TOKENS))


def _is_comma(token: Token) -> bool:
    return token.id == COMMA and token.inversion is None


def _append(chunks: list[list[Token]], group: list[Token], at_commas: bool) -> None:
    last = chunks[-1]
    if at_commas and len(last) == CHUNK_TOKENS and not _is_comma(group[0]):
        commas = [index for index in range(CHUNK_TOKENS - COMMA_REACH, CHUNK_TOKENS) if _is_comma(last[index])]
        if commas:
            chunks[-1:] = last[: commas[-1] + 1], last[commas[-1] + 1 :]
    if len(chunks[-1]) + len(group) > CHUNK_TOKENS:
        chunks.append([])
    chunks[-1] += group
