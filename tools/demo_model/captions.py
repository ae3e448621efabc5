"""Captions for the scenes, and a way to train CLIP's text encoder on the few words that matter."""

import random
from typing import Any

import torch
import torch.nn.functional as F
from scenes import COLOURS, PLACES, SIDES, SUBJECTS, TIMES
from torch import Tensor, nn

from sdnet.text import tokenizer

FACTS = [list(kinds) for kinds in (SUBJECTS, COLOURS, TIMES, PLACES, SIDES)]
SYNONYMS = {
    "house": ["cottage", "cabin", "home"],
    "tree": ["oak", "trees"],
    "boat": ["ship", "yacht"],
    "purple": ["violet"],
    "yellow": ["gold"],
    "day": ["noon", "daylight", "sunny", "morning", "blue sky"],
    "sunset": ["dusk", "evening", "sunrise", "dawn", "orange sky"],
    "night": ["midnight", "moonlight", "moon", "stars", "night sky"],
    "meadow": ["field", "grass", "hills", "green hills", "green meadow", "green field"],
    "sea": ["ocean", "lake", "water", "island", "blue sea"],
    "desert": ["sand", "dunes", "yellow sand"],
    "snow": ["winter", "snowy", "white snow"],
    "middle": ["centre", "center"],
}
_PHRASES = [name for kinds in FACTS for name in kinds] + [phrase for group in SYNONYMS.values() for phrase in group]
UNKNOWN, START, END = "?", "<start>", "<end>"
WORDS = [UNKNOWN, START, END, *sorted({word for phrase in _PHRASES for word in phrase.split()})]
LENGTH = 77
_INDEX = {word: index for index, word in enumerate(WORDS)}
_UNKNOWN_SPREAD = 0.1


def encode(words: list[str]) -> list[int]:
    """Indices into WORDS, padded as CLIP pads."""
    return [_INDEX.get(word, 0) for word in [START, *words[: LENGTH - 2], *[END] * LENGTH][:LENGTH]]


def caption(facts: list[int], rng: random.Random) -> tuple[list[int], list[int]]:
    """An encoded caption that states some of a scene's facts among unknown words, and the facts stated (0: none)."""
    chances = (0,) * 5 if rng.random() < 0.14 else (0.9, 0.85, 0.85, 0.7, 0.4)
    stated = [fact + 1 if rng.random() < chance else 0 for fact, chance in zip(facts, chances, strict=True)]
    if not any(stated) and rng.random() < 0.7:
        return encode([]), stated
    names = [kinds[fact - 1] if fact else "" for kinds, fact in zip(FACTS, stated, strict=True)]
    subject, colour, *rest = (rng.choice(SYNONYMS.get(name, [name])) if rng.random() < 0.5 else name for name in names)
    rng.shuffle(rest)
    phrases = [f"{colour} {subject}", *rest] if rng.random() < 0.85 else [subject, colour, *rest]
    if rng.random() < 0.3:
        rng.shuffle(phrases)
    gap, words = rng.choice((1, 2, 2, 3, 3, 4, 10)), []
    for phrase in filter(str.strip, phrases):
        words += [UNKNOWN] * rng.randint(0, gap) + phrase.split() + ["sky"] * (phrase in TIMES and rng.random() < 0.2)
    return encode(words + [UNKNOWN] * rng.choice((0, 0, 0, 1, 2, 5, rng.randint(0, 60)))), stated


class SmallVocabulary(nn.Module):
    """A CLIP text model whose token table has only the rows of WORDS while it trains.

    Every other token is the row of UNKNOWN plus a little noise, so unknown words change a picture only slightly.
    """

    def __init__(self, text_encoder: Any) -> None:
        super().__init__()
        self.tokens = clip_tokens()
        model = getattr(text_encoder, "text_model", text_encoder)
        self.full_table = model.embeddings.token_embedding.weight.data
        self.table = nn.Parameter(0.5 * torch.randn(len(WORDS), self.full_table.shape[1]))
        self.positions = model.embeddings.position_embedding
        self.layers, self.final_norm = model.encoder.layers, model.final_layer_norm
        # Reading the facts back from the encoding teaches the words long before the UNet's gradient would.
        self.reader = nn.Linear(self.full_table.shape[1], sum(len(kinds) + 1 for kinds in FACTS))

    def forward(self, words: Tensor) -> Tensor:
        chosen = (words[..., None] == torch.arange(len(WORDS))).to(self.table.dtype)
        x = chosen @ self.table + self.positions.weight
        x = x + _UNKNOWN_SPREAD * chosen[..., :1] * torch.randn_like(x)
        for layer in self.layers:
            attention, normed = layer.self_attn, layer.layer_norm1(x)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (p(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for p in projections)
            x = x + attention.out_proj(
                F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            )
            x = x + layer.mlp(layer.layer_norm2(x))
        return self.final_norm(x)

    def reading_loss(self, encoding: Tensor, stated: Tensor) -> Tensor:
        scores = self.reader(encoding.mean(1)).float().split([len(kinds) + 1 for kinds in FACTS], 1)
        losses = [F.cross_entropy(score, stated[:, index]) for index, score in enumerate(scores)]
        return torch.stack(losses).mean()

    @torch.no_grad()
    def fill_full_table(self) -> None:
        self.full_table.copy_(self.table[0] + _UNKNOWN_SPREAD * torch.randn_like(self.full_table))
        self.full_table[self.tokens] = self.table[1:].float()


def clip_tokens() -> list[int]:
    """CLIP's token for each of WORDS after UNKNOWN."""
    tokens = [tokenizer.START, tokenizer.END, *tokenizer.tokenize(" ".join(WORDS[3:]))]
    assert len(tokens) == len(WORDS) - 1, "every known word must be a single token"
    return tokens
