"""T5's tokenizer, which is a SentencePiece unigram model (Kudo 2018)."""

from __future__ import annotations

import math
import re
import unicodedata
from functools import cache, lru_cache
from itertools import groupby

from sdnet.text.line_index import unpacked

END, UNKNOWN = 1, 2
VOCABULARY = 32000  # without the tokens that only its training used
_WORD_START = "\u2581"
_LONGEST_PIECE = 16
_UNKNOWN_SCORE = -24.0  # ten below the rarest piece
# These rules go beyond Unicode's NFKC.
_DROPPED = re.compile("[\x01-\x08\x0b\x0e-\x1f\x7f\x8f\x9f]")
_SPACES = re.compile("[\\s\u200b-\u200f\u2581\ufeff\ufffd]+")
_KEPT = re.compile("(\uff5e)")  # the wide tilde


def tokenize(text: str) -> list[int]:
    """The tokens do not include END."""
    parts = _KEPT.split(_DROPPED.sub("", text))
    text = "".join(part if _KEPT.match(part) else unicodedata.normalize("NFKC", part) for part in parts)
    return [token for word in _SPACES.split(text) if word for token in _word_tokens(_WORD_START + word)]


@cache
def _pieces() -> dict[str, tuple[int, float]]:
    """Each line has a piece and its log probability, in the order of the tokens. The first three are special."""
    lines = unpacked("t5/vocabulary.tsv.gz").decode().splitlines()
    entries = (line.split("\t") for line in lines)
    return {piece: (token, float(score)) for token, (piece, score) in enumerate(entries) if token > UNKNOWN}


@lru_cache(maxsize=1024)
def _word_tokens(word: str) -> tuple[int, ...]:
    """Find the most probable pieces, by Viterbi's algorithm."""
    pieces = _pieces()
    best = [(0.0, 0, UNKNOWN)] + [(-math.inf, 0, UNKNOWN)] * len(word)  # for each end: a score, a start and a token
    for start, character in enumerate(word):
        ends = range(start + 1, min(start + _LONGEST_PIECE, len(word)) + 1)
        found = {end: pieces[word[start:end]] for end in ends if word[start:end] in pieces}
        if character not in pieces:
            found[start + 1] = UNKNOWN, _UNKNOWN_SCORE
        for end, (token, score) in found.items():
            if best[start][0] + score > best[end][0]:
                best[end] = best[start][0] + score, start, token
    tokens, end = [], len(word)
    while end:
        _, end, token = best[end]
        tokens.append(token)
    # Unknown characters in a row make one token.
    runs = groupby(reversed(tokens))
    return tuple(each for token, run in runs for each in ([token] if token == UNKNOWN else run))
