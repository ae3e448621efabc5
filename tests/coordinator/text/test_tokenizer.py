import gzip
import random
import unicodedata
from importlib.resources import files

import pytest

from sdnet.text import tokenize
from sdnet.text.tokenizer import COMMA

SCRIPTS = [
    (0x00, 0x7F),
    (0x20, 0x7E),
    (0x80, 0x24F),
    (0x300, 0x3FF),
    (0x400, 0x4FF),
    (0x590, 0x6FF),
    (0x900, 0x97F),
    (0xE00, 0xE7F),
    (0x1100, 0x11FF),
    (0x1E00, 0x218F),
    (0x3000, 0x30FF),
    (0x4E00, 0x9FFF),
    (0xAC00, 0xD7A3),
    (0xFB00, 0xFFFF),
    (0x1F300, 0x1FAFF),
]
FRAGMENTS = [
    *("it's", "they'RE", "'ll", "''s", "!'s", "ΟΔΥΣΣΕΥΣ", "İstanbul", "e\u0301", "1girl", "8K", "½", "a_b", "&amp;"),
    *("<|endoftext|>", "<|startoftext|>", "👩‍👩‍👧", "aaaaaaaaaaaaa", ".....", " ", "  ", "\n", "\xa0", "\x1c", ", "),
]


@pytest.fixture(scope="module")
def merges():
    text = gzip.decompress((files("sdnet") / "data/clip/merges.txt.gz").read_bytes()).decode()
    return [tuple(line.split()) for line in text.split("\n")]


@pytest.fixture(scope="module")
def oracle(merges):
    from transformers import CLIPTokenizer

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(b) for b in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    names = [*letters, *(c + "</w>" for c in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={name: i for i, name in enumerate(names)}, merges=merges)


def generated(rng, merges):
    def piece():
        kind = rng.random()
        if kind < 0.3:
            return rng.choice(FRAGMENTS)
        if kind < 0.6:
            return rng.choice([str, str.upper])("".join(rng.choice(merges)).replace("</w>", " "))
        low, high = rng.choice(SCRIPTS)
        characters = (chr(rng.randint(low, high)) for _ in range(rng.randint(1, 12)))
        # Python and transformers may know different versions of Unicode.
        return "".join(c for c in characters if unicodedata.category(c) != "Cn")

    return "".join(piece() for _ in range(rng.randint(0, 12)))


def test_matches_transformers_on_generated_strings(oracle, merges):
    rng = random.Random(0)
    texts = [generated(rng, merges) for _ in range(6000)] + ["灯台と夕暮れの海" * 2000]
    for text, expected in zip(texts, oracle(texts, add_special_tokens=False).input_ids, strict=True):
        assert tokenize(text) == expected, ascii(text)


def test_gives_the_published_tokens():
    assert tokenize("A photo of a cat,") == [320, 1125, 539, 320, 2368, COMMA]


def test_a_lone_surrogate_is_tolerated():
    assert tokenize("cat \udcff") == tokenize("cat ?")
