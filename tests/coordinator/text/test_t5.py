"""T5's tokenizer, against the published one."""

import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from sdnet.text import t5

PIECES = [
    *("masterpiece,", "quality", "score_7", "1girl", "@artist", "\\(style\\)", ":3", ">_<", "unbelievably", "3.14"),
    *("  ", " ", " ", " ", "\n", "\t", "\u3000", "\u200b", "\x07", "\u2581", "~", "\uff5e", "{", "}", "<", "^"),
    *("Café", "Cafe\u0301", "straße", "灯台", "ﬁn", "Ｗｉｄｅ", "½", "…", "™", "😀", "маяк", "ș"),
]


@pytest.fixture(scope="module")
def published():
    return Tokenizer.from_file(hf_hub_download("google-t5/t5-small", "tokenizer.json"))


def test_any_prompt_has_the_published_tokens(published):
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(PIECES, k=rng.randrange(12)))
        assert [*t5.tokenize(text), t5.END] == published.encode(text).ids, text


def test_a_very_long_word_is_tokenised_whole(published):
    text = "lighthouse" * 2000
    assert [*t5.tokenize(text), t5.END] == published.encode(text).ids
