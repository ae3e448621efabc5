import base64
import gzip
import random
import unicodedata
from importlib.resources import files

import tiktoken

from sdnet.text import qwen
from support.small_transformers import WORDS

_WORDS = "a lighthouse Dusk it's I'LL we'Re 8k 2026 3.14 ½ ² ٣ é e\u0301 ß ſ İ \u212a 灯台 夕暮れ маяк منارة दीपस्तंभ"
_MARKS = "🙂 👩\u200d👧 ( ) [ ] { } # \" ' ’ : , . ... -- \\ / _ <lora> <|im_end|> <think> <|im"
PIECES = [*_WORDS.split(), *_MARKS.split(), *"   \n\t\xa0\u3000\x1c\x85\u2028\u200b\x00", "  ", "\r\n", "\n\n"]


def test_thousands_of_strings_match_tiktoken():
    lines = gzip.decompress((files("sdnet") / "data/qwen/vocabulary.tiktoken.gz").read_bytes()).splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    special = {"<|im_end|>": 151645, "<think>": 151667}
    reference, chance = (
        tiktoken.Encoding("qwen", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=special),
        random.Random(0),
    )
    assigned = [character for character in map(chr, range(0x3400)) if unicodedata.category(character) != "Cn"]
    for _ in range(4000):
        text = "".join(chance.choice(chance.choice([PIECES] * 5 + [assigned])) for _ in range(chance.randrange(20)))
        assert qwen.tokenize(text) == reference.encode(unicodedata.normalize("NFC", text), allowed_special="all"), text


def test_known_tokens():
    assert qwen.tokenize("<|im_start|>user\nHello world<|im_end|>\n") == [151644, 872, 198, 9707, 1879, 151645, 198]
