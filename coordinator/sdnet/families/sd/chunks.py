"""Cuts a prompt into the chunks of 75 tokens that CLIP can read, where A1111 cuts it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sdnet.families.sd.embeddings import Embedding, Inversions
from sdnet.text.syntax import PromptError, Span, weighted_spans
from sdnet.text.tokenizer import COMMA, word_tokens, words

CHUNK_TOKENS = 75
MAX_CHUNKS = 32
# A full chunk is cut at its last comma if that is this near the end, which keeps the phrase after it whole.
COMMA_REACH = 20


class Token(NamedTuple):
    id: int
    weight: float = 1.0
    inversion: Embedding | None = None  # its vector number `id` stands here


@dataclass(frozen=True)
class Prompt:
    chunks: tuple[tuple[Token, ...], ...]  # at least one; without start, end and padding tokens

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))


def parse_prompt(text: str, inversions: Inversions | None = None) -> Prompt:
    """Take LoRA tags out first, with `extract_loras`."""
    chunks: list[list[Token]] = []
    for part in weighted_spans(text):
        chunks.append([])
        for group in _groups(part, inversions):
            _append(chunks, group)
            _check_count(len(chunks))
    if len(chunks) > 1 and not chunks[-1]:
        chunks.pop()
    _check_count(len(chunks))
    return Prompt(tuple(map(tuple, chunks)))


def _check_count(chunks: int) -> None:
    if chunks > MAX_CHUNKS:
        raise PromptError(
            f"the prompt needs more than {MAX_CHUNKS} chunks of {CHUNK_TOKENS} tokens; shorten it or use fewer BREAKs"
        )


def _groups(spans: list[Span], inversions: Inversions | None) -> Iterator[list[Token]]:
    """Tokens one by one, but an inversion's vectors together, since they should share a chunk."""
    for text, weight in spans:
        spelled, position = words(text), 0
        while position < len(spelled):
            if inversions and (found := inversions.match(spelled, position)):
                inversion, length = found
                vectors = [Token(row, weight, inversion) for row in range(inversion.tokens)]
                yield from (vectors[i : i + CHUNK_TOKENS] for i in range(0, len(vectors), CHUNK_TOKENS))
                position += length
            else:
                yield from ([Token(token, weight)] for token in word_tokens(spelled[position]))
                position += 1


def _is_comma(token: Token) -> bool:
    return token.id == COMMA and token.inversion is None


def _append(chunks: list[list[Token]], group: list[Token]) -> None:
    last = chunks[-1]
    if len(last) == CHUNK_TOKENS and not _is_comma(group[0]):
        commas = [index for index in range(CHUNK_TOKENS - COMMA_REACH, CHUNK_TOKENS) if _is_comma(last[index])]
        if commas:
            chunks[-1:] = last[: commas[-1] + 1], last[commas[-1] + 1 :]
    if len(chunks[-1]) + len(group) > CHUNK_TOKENS:
        chunks.append([])
    chunks[-1] += group
