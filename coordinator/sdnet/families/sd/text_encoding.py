"""Runs parsed prompts through the text encoders, and applies their weights to the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from sdnet.families.sd.chunks import CHUNK_TOKENS, MAX_CHUNKS, Prompt, Token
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
    padded: bool = True

    @property
    def batch(self) -> int:
        return 2 if self.negative else 1

    @property
    def prompts(self) -> list[Prompt]:
        return [self.negative, self.prompt] if self.negative else [self.prompt]

    @property
    def lengths(self) -> list[int]:
        """Of each prompt, in chunks. Padding fills the shorter up with empty ones."""
        own = [len(each.chunks) for each in self.prompts]
        return [max(own)] * len(own) if self.padded or math.lcm(*own) > MAX_CHUNKS else own

    @property
    def chunks(self) -> int:
        """Both go through the UNet in one batch, repeated to one length. Attention gives the same for a repeat."""
        return math.lcm(*self.lengths)

    @property
    def encoded_chunks(self) -> list[tuple[Token, ...]]:
        """Each prompt's in turn. ComfyUI's weights need an empty one at the end."""
        own = (each.chunks + ((),) * (n - len(each.chunks)) for each, n in zip(self.prompts, self.lengths, strict=True))
        return [chunk for chunks in own for chunk in chunks] + [()] * (self.prompt.emphasis == "comfyui")


def encode_prompts(
    parsed: ParsedPrompts, encoders: Sequence[Clip], encode: Callable[[int, np.ndarray], Arrays]
) -> Arrays:
    """Gives "text", (batch, chunks * 77, the channels of all encoders), and for SDXL "pooled", (batch, channels).

    `encode` is called once for each encoder, on (chunks, 77, channels). It gives "hidden" and perhaps "pooled".
    """
    negative, chunks, lengths = parsed.negative, parsed.encoded_chunks, parsed.lengths
    firsts, emphasis = [0, lengths[0]][: parsed.batch], parsed.prompt.emphasis
    hidden, pooled = [], None
    for index, encoder in enumerate(encoders):
        encoded = encode(index, np.stack([_embed(chunk, encoder, index) for chunk in chunks]))
        states = encoded["hidden"]
        hidden.append(np.stack([_weigh(*each, emphasis, states[-1]) for each in zip(states, chunks, strict=True)]))
        if "pooled" in encoded:
            pooled = np.stack([encoded["pooled"][first, _ids(chunks[first], END).index(END)] for first in firsts])
    order = [first + number % n for first, n in zip(firsts, lengths, strict=True) for number in range(parsed.chunks)]
    text = np.concatenate(hidden, axis=-1)[order].reshape(parsed.batch, parsed.chunks * POSITIONS, -1)
    # SDXL was trained with zeros for "no prompt". ComfyUI encodes it all the same.
    if pooled is not None and negative and not negative.tokens and emphasis != "comfyui":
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


def _weigh(hidden: np.ndarray, chunk: Sequence[Token], emphasis: str, empty: np.ndarray) -> np.ndarray:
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
