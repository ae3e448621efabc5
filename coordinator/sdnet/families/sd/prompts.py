"""Cuts a prompt into chunks of 75 tokens for CLIP, as A1111 does, encodes them, and applies the prompt's weights."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sdnet.context import warn
from sdnet.families.interface import ImagePrompt
from sdnet.families.sd.embeddings import Embedding, InversionIndex
from sdnet.networks import Clip
from sdnet.options.values import shown
from sdnet.runs import Arrays
from sdnet.text.dialects import A1111, DIALECTS, Dialect
from sdnet.text.syntax import PromptError, spans_by
from sdnet.text.tokenizer import COMMA, END, START, word_tokens, words

CHUNK_TOKENS = 75
MAX_CHUNKS = 32
# A full chunk is cut at its last comma if that is this near the end, which keeps the phrase after it whole.
COMMA_REACH = 20
COMFY_PHRASE = 8  # ComfyUI cuts anywhere, but keeps a run of one weight whole if it has fewer tokens than this
_EMBEDDING = re.compile(r"(?<!\w)embedding:([^\s,]+)")

POSITIONS = CHUNK_TOKENS + 2


class Token(NamedTuple):
    id: int
    weight: float = 1.0
    inversion: Embedding | None = None  # if set, `id` is the number of one of its vectors


@dataclass(frozen=True)
class ChunkedPrompt:
    chunks: tuple[tuple[Token, ...], ...]  # at least one; without start, end and padding tokens
    emphasis: str = "original"  # how its weights are applied: as --emphasis, or "comfyui"

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))


def parse_prompt(
    text: str, inversions: InversionIndex | None = None, dialect: Dialect = DIALECTS[A1111], emphasis: str = "original"
) -> ChunkedPrompt:
    """The text must have no LoRA tags. `extract_loras` takes them out."""
    rules = "none" if emphasis == "none" else dialect.weights
    chunks: list[list[Token]] = []
    for part in spans_by(rules, text):
        chunks.append([])
        for piece, weight in part:
            for group in _groups(piece, 1.0 if emphasis == "ignore" else weight, inversions, dialect):
                _append(chunks, group, at_commas=rules != "comfyui")
                _check_count(len(chunks))
    if len(chunks) > 1 and not chunks[-1]:
        chunks.pop()
    _check_count(len(chunks))
    return ChunkedPrompt(tuple(map(tuple, chunks)), rules if rules == "comfyui" else emphasis)


def _check_count(chunks: int) -> None:
    if chunks > MAX_CHUNKS:
        raise PromptError(
            f"the prompt needs more than {MAX_CHUNKS} chunks of {CHUNK_TOKENS} tokens",
            remedy="shorten it or use fewer BREAKs",
        )


def _groups(text: str, weight: float, inversions: InversionIndex | None, dialect: Dialect) -> Iterator[list[Token]]:
    """Yield the tokens in groups that should stay in one chunk. Most groups have a single token."""
    for number, piece in enumerate(_EMBEDDING.split(text) if dialect.embedding_prefix else [text]):
        if number % 2 and inversions and (inversion := inversions.named(piece)):
            yield from _vectors(inversion, weight)
        elif number % 2:
            warn(f"there is no textual inversion {shown(piece)}, so it is left out", usage="see --embd-dir")
        elif dialect.weights == "comfyui":
            tokens = [Token(token, weight) for word in words(piece) for token in word_tokens(word)]
            yield from ([tokens] if 0 < len(tokens) < COMFY_PHRASE else ([token] for token in tokens))
        else:
            yield from _word_groups(words(piece), weight, inversions)


def _word_groups(spelled: list[str], weight: float, inversions: InversionIndex | None) -> Iterator[list[Token]]:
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


class ParsedPrompts(NamedTuple):
    prompt: ChunkedPrompt
    negative: ChunkedPrompt | None  # None without guidance
    clip_skip: int | None = None  # 1 is the last layer; None is the model's own
    image_prompts: tuple[ImagePrompt, ...] = ()  # one for each IP-Adapter
    image_strengths: tuple[float, ...] = ()
    padded: bool = True

    @property
    def batch(self) -> int:
        return 2 if self.negative else 1

    @property
    def prompts(self) -> list[ChunkedPrompt]:
        return [self.negative, self.prompt] if self.negative else [self.prompt]

    @property
    def lengths(self) -> list[int]:
        """The length of each prompt in chunks, with the empty chunks that pad the shorter one."""
        own = [len(each.chunks) for each in self.prompts]
        return [max(own)] * len(own) if self.padded or math.lcm(*own) > MAX_CHUNKS else own

    @property
    def chunks(self) -> int:
        """The common length that both are repeated to, to share a batch. A repeat does not change attention."""
        return math.lcm(*self.lengths)

    @property
    def encoded_chunks(self) -> list[tuple[Token, ...]]:
        """The chunks of each prompt in turn. ComfyUI's weights also need an empty chunk, which comes last."""
        chunks: list[tuple[Token, ...]] = []
        for prompt, length in zip(self.prompts, self.lengths, strict=True):
            chunks += prompt.chunks
            chunks += [()] * (length - len(prompt.chunks))
        if self.prompt.emphasis == "comfyui":
            chunks.append(())
        return chunks


class PromptBatch(NamedTuple):
    """What a UNet's graph must know of several `ParsedPrompts` that it reads in one batch."""

    batch: int
    chunks: int
    image_prompts: tuple[ImagePrompt, ...]


def encode_prompts(
    parsed: ParsedPrompts, encoders: Sequence[Clip], encode: Callable[[int, np.ndarray], Arrays]
) -> Arrays:
    """Return "text" as (batch, chunks * 77, all encoders' channels) and, for SDXL, "pooled" as (batch, channels).

    `encode` is called once for each encoder, on (chunks, 77, channels). It gives "hidden" and perhaps "pooled".
    """
    negative, chunks, lengths = parsed.negative, parsed.encoded_chunks, parsed.lengths
    firsts = [0, lengths[0]][: parsed.batch]
    emphasis = parsed.prompt.emphasis
    hidden = []
    pooled = None
    for index, encoder in enumerate(encoders):
        encoded = encode(index, np.stack([_embed(chunk, encoder, index) for chunk in chunks]))
        states = encoded["hidden"]
        hidden.append(
            np.stack([_apply_emphasis(*each, emphasis, states[-1]) for each in zip(states, chunks, strict=True)])
        )
        if "pooled" in encoded:
            pooled = np.stack([encoded["pooled"][first, _ids(chunks[first], END).index(END)] for first in firsts])
    order = [first + number % n for first, n in zip(firsts, lengths, strict=True) for number in range(parsed.chunks)]
    text = np.concatenate(hidden, axis=-1)[order].reshape(parsed.batch, parsed.chunks * POSITIONS, -1)
    # SDXL was trained with zeros for "no prompt". ComfyUI encodes it all the same.
    if pooled is not None and negative and not negative.tokens and emphasis != "comfyui":
        text[0] = 0
        pooled[0] = 0
    return {"text": text} if pooled is None else {"text": text, "pooled": pooled}


def _ids(chunk: Sequence[Token], padding: int) -> list[int]:
    ids = [START, *(0 if token.inversion else token.id for token in chunk), END]
    return ids + [padding] * (POSITIONS - len(ids))


def _embed(chunk: Sequence[Token], encoder: Clip, index: int) -> np.ndarray:
    vectors = {
        position: token.inversion.vectors[index][token.id] for position, token in enumerate(chunk, 1) if token.inversion
    }
    return encoder.embed(_ids(chunk, encoder.config.pad_token), vectors).reshape(POSITIONS, -1)


def _apply_emphasis(hidden: np.ndarray, chunk: Sequence[Token], emphasis: str, empty: np.ndarray) -> np.ndarray:
    """A1111 scales each token's output, then restores the chunk's mean. ComfyUI scales its distance from `empty`."""
    if all(token.weight == 1 for token in chunk):
        return hidden
    weights = np.ones((POSITIONS, 1), np.float32)
    weights[1 : len(chunk) + 1, 0] = [token.weight for token in chunk]
    if emphasis == "comfyui":
        return empty + (hidden - empty) * weights
    weighted = hidden * weights
    before, after = float(hidden.mean(dtype=np.float64)), float(weighted.mean(dtype=np.float64))
    # Where the mean is about zero, the ratio is noise, and restoring it would blow the text up or flip its sign.
    restorable = abs(after) > 1e-4 * float(np.abs(weighted).mean()) and 0.1 < before / after < 10
    return weighted * np.float32(before / after) if restorable and emphasis != "no-norm" else weighted
