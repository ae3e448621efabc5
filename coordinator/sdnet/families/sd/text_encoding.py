"""Runs parsed prompts through the text encoders, and applies their weights to the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from sdnet.families.sd.chunks import CHUNK_TOKENS, Prompt, Token
from sdnet.networks import Clip
from sdnet.runs import Arrays
from sdnet.text.tokenizer import END, START

POSITIONS = CHUNK_TOKENS + 2


class ParsedPrompts(NamedTuple):
    prompt: Prompt
    negative: Prompt | None  # None without guidance
    clip_skip: int | None = None  # 1 is the last layer; None is the model's own
    pictures: tuple[Image, ...] = ()  # for the IP-Adapter
    image_strength: float = 1.0

    @property
    def batch(self) -> int:
        return 2 if self.negative else 1

    @property
    def chunks(self) -> int:
        """The shorter prompt is filled up with empty chunks, so that both go through the UNet in one batch."""
        return max(len(self.prompt.chunks), len(self.negative.chunks) if self.negative else 1)


def encode_prompts(
    parsed: ParsedPrompts, encoders: Sequence[Clip], encode: Callable[[int, np.ndarray], Arrays]
) -> Arrays:
    """Gives "text", (batch, chunks * 77, the channels of all encoders), and for SDXL "pooled", (batch, channels).

    `encode` is called once for each encoder, on (batch * chunks, 77, channels). It gives "hidden" and perhaps "pooled".
    """
    prompt, negative = parsed.prompt, parsed.negative
    prompts, count = [negative, prompt] if negative else [prompt], parsed.chunks
    chunks = [chunk for each in prompts for chunk in each.chunks + ((),) * (count - len(each.chunks))]
    hidden, pooled = [], None
    for index, encoder in enumerate(encoders):
        encoded = encode(index, np.stack([_embed(chunk, encoder, index) for chunk in chunks]))
        hidden.append(np.stack([_weigh(rows, chunk) for rows, chunk in zip(encoded["hidden"], chunks, strict=True)]))
        if "pooled" in encoded:
            firsts = range(0, len(chunks), count)
            pooled = np.stack([encoded["pooled"][first, _ids(chunks[first], END).index(END)] for first in firsts])
    text = np.concatenate(hidden, axis=-1).reshape(len(prompts), count * POSITIONS, -1)
    if pooled is not None and negative and not negative.tokens:  # SDXL was trained with zeros for "no prompt"
        text[0], pooled[0] = 0, 0
    return {"text": text} if pooled is None else {"text": text, "pooled": pooled}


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
