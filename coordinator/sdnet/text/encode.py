"""Runs parsed prompts through the text encoders, and applies their weights to the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sdnet.text.chunks import CHUNK_TOKENS, Prompt, Token
from sdnet.text.tokenizer import END, START

if TYPE_CHECKING:
    from sdnet.cluster.workload import EncodedText
    from sdnet.networks import Clip

POSITIONS = CHUNK_TOKENS + 2


class EncodedPrompts(NamedTuple):
    """The negative prompt's row, if there is one, comes first."""

    text: np.ndarray  # (n, chunks * 77, the channels of all encoders)
    pooled: np.ndarray | None  # (n, channels), for SDXL


def chunk_count(prompt: Prompt, negative: Prompt | None) -> int:
    """The shorter prompt is filled up with empty chunks, so that both go through the UNet in one batch."""
    return max(len(prompt.chunks), len(negative.chunks) if negative else 1)


def encode_prompts(
    prompt: Prompt,
    negative: Prompt | None,
    encoders: Sequence[Clip],
    encode: Callable[[int, np.ndarray], EncodedText],
) -> EncodedPrompts:
    """`negative` is None without guidance. `encode` is called once for each encoder, on (n * chunks, 77, channels)."""
    prompts, count = [negative, prompt] if negative else [prompt], chunk_count(prompt, negative)
    chunks = [chunk for each in prompts for chunk in each.chunks + ((),) * (count - len(each.chunks))]
    hidden, pooled = [], None
    for index, encoder in enumerate(encoders):
        encoded = encode(index, np.stack([_embed(chunk, encoder, index) for chunk in chunks]))
        hidden.append(np.stack([_weigh(rows, chunk) for rows, chunk in zip(encoded.hidden, chunks, strict=True)]))
        if encoded.pooled is not None:
            firsts = range(0, len(chunks), count)
            pooled = np.stack([encoded.pooled[first, _ids(chunks[first], END).index(END)] for first in firsts])
    text = np.concatenate(hidden, axis=-1).reshape(len(prompts), count * POSITIONS, -1)
    if pooled is not None and negative and not negative.tokens:  # SDXL was trained with zeros for "no prompt"
        text[0], pooled[0] = 0, 0
    return EncodedPrompts(text, pooled)


def _ids(chunk: Sequence[Token], padding: int) -> list[int]:
    ids = [START, *(0 if token.inversion else token.id for token in chunk), END]
    return ids + [padding] * (POSITIONS - len(ids))


def _embed(chunk: Sequence[Token], encoder: Clip, index: int) -> np.ndarray:
    vectors = {
        position: token.inversion.vectors[index][token.id] for position, token in enumerate(chunk, 1) if token.inversion
    }
    return encoder.embed(_ids(chunk, encoder.config.pad_token), vectors).reshape(POSITIONS, -1)


def _weigh(hidden: np.ndarray, chunk: Sequence[Token]) -> np.ndarray:
    """A1111's emphasis: scale each token's output, then restore the mean of the chunk."""
    if all(token.weight == 1 for token in chunk):
        return hidden
    weights = np.ones((POSITIONS, 1), np.float32)
    weights[1 : len(chunk) + 1, 0] = [token.weight for token in chunk]
    weighted = hidden * weights
    before, after = float(hidden.mean(dtype=np.float64)), float(weighted.mean(dtype=np.float64))
    # Where the mean is about zero, the ratio is noise, and restoring it would blow the text up or flip its sign.
    restorable = abs(after) > 1e-4 * float(np.abs(weighted).mean()) and 0.1 < before / after < 10
    return weighted * np.float32(before / after) if restorable else weighted
