from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.families.sd.embeddings import Embedding, InversionIndex
from sdnet.families.sd.prompts import ParsedPrompts, encode_prompts, parse_prompt
from sdnet.networks.clip import POSITION_TABLE, TOKEN_TABLE, Clip, ClipConfig
from sdnet.text import PromptError, extract_loras, find_lora, tokenize
from sdnet.text.dialects import DIALECTS
from sdnet.text.syntax import weighted_spans
from sdnet.text.tokenizer import END, START
from sdnet_proto.weights import from_array

SYNTAX = st.lists(st.sampled_from([*"()[]\\:,<>| ", "cat ", "1.2", "-", ".", " BREAK ", "lora:", "猫"]), max_size=120)


def lengths(text, inversions=None):
    return [len(chunk) for chunk in parse_prompt(text, inversions).chunks]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("plain", [("plain", 1)]),
        ("a (red) [boat]", [("a ", 1), ("red", 1.1), (" ", 1), ("boat", 1 / 1.1)]),
        ("((a) b: 1.5 )", [("a", 1.65), (" b", 1.5)]),
        ("(a:-1)(b:.5)", [("a", -1), ("b", 0.5)]),
        ("(open", [("open", 1.1)]),
        ("closed) ]:2)", [("closed) ]:2)", 1)]),
        (r"\(literal\] \\ \n", [(r"(literal] \ \n", 1)]),
        ("(one)(two)", [("onetwo", 1.1)]),
        ("(ratio 16:9 wide)", [("ratio 16:9 wide", 1.1)]),
        ("(a:1.2.3)", [("a:1.2.3", 1.1)]),
        ("BREAKFAST break", [("BREAKFAST break", 1)]),
    ],
)
def test_weights_and_escapes(text, expected):
    assert weighted_spans(text) == [[(words, pytest.approx(weight)) for words, weight in expected]]


def test_break_starts_a_chunk_and_keeps_the_weight():
    prompt = parse_prompt("(cat BREAK dog:2) BREAK")
    assert [[token.weight for token in chunk] for chunk in prompt.chunks] == [[2], [2]]
    assert lengths("") == [0]
    assert lengths("BREAK cat") == [0, 1]


def test_long_prompts_are_cut_at_a_nearby_comma():
    assert lengths("cat " * 75) == [75]
    assert lengths("cat " * 160) == [75, 75, 10]
    assert lengths("cat " * 55 + ", " + "dog " * 25) == [56, 25]
    assert lengths("cat " * 54 + ", " + "dog " * 25) == [75, 5]
    assert lengths("cat " * 75 + "BREAK dog") == [75, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a" * 20_001, "20,001 characters"),
        ("(" * 65, "nests more than 64"),
        ("((a:100):100)", "more than 1000"),
        ("cat " * 2401, "32 chunks"),
        ("BREAK " * 40, "32 chunks"),
    ],
    ids=range(5),
)
def test_limits_name_themselves(text, cause):
    with pytest.raises(PromptError, match=cause):
        parse_prompt(text)


@settings(max_examples=300)
@given(SYNTAX.map("".join) | st.text())
def test_any_text_parses_or_is_refused_clearly(text):
    with suppress(PromptError):
        chunks = parse_prompt(extract_loras(text)[0]).chunks
        assert chunks and all(len(chunk) <= 75 for chunk in chunks)
        assert all(np.isfinite(token.weight) and 0 <= token.id <= END for chunk in chunks for token in chunk)


@given(SYNTAX.map(lambda parts: "".join(parts).replace("BREAK", "")))
def test_escaped_text_loses_nothing(text):
    escaped = "".join(f"\\{c}" if c in "()[]\\" else c for c in text)
    tokens = [token for chunk in parse_prompt(escaped).chunks for token in chunk]
    assert [(token.id, token.weight) for token in tokens] == [(token, 1) for token in tokenize(text)]


def test_lora_tags():
    text, tags = extract_loras("a <lora:ink v1.5:0.8>boat<LYCO:b><lora:c:-0,5> <3 <lora:d:1:0.3>")
    assert text == "a boat <3 "
    assert [tag[:3] for tag in tags] == [("ink v1.5", 0.8, None), ("b", 1, None), ("c", -0.5, None), ("d", 0.3, 1)]


@pytest.mark.parametrize("tag", ["<lora::1>", "<lora:a:strong>", "<lora:a:nan>", "<lora:a:1e9>", "<hypernet:a:1>"])
def test_bad_tags_are_quoted(tag):
    with pytest.raises(PromptError, match=tag):
        extract_loras(tag)


def test_loras_are_found_by_name_inside_the_folder_only(tmp_path):
    folder = tmp_path / "loras"
    (folder / "styles").mkdir(parents=True)
    (folder / "styles/ring").symlink_to(folder)
    for name in ("loras/styles/Ink v1.5.safetensors", "loras/styles/Ink v1.5.ckpt", "outside.safetensors"):
        (tmp_path / name).touch()
    for name in ("Ink v1.5", "ink V1.5", "styles\\Ink v1.5", "Ink v1.5.safetensors"):
        assert find_lora(name, folder) == folder / "styles/Ink v1.5.safetensors"
    for name in ("../outside", str(tmp_path / "outside.safetensors")):
        with pytest.raises(PromptError, match="has no"):
            find_lora(name, folder)
    with pytest.raises(PromptError, match="did you mean Ink"):
        find_lora("Ink v15", folder)
    with pytest.raises(PromptError, match="--lora-model-dir"):
        find_lora("ink", None)


@pytest.fixture
def inversions(tmp_path):
    sizes = {"bad-hands": 2, "bad-hands-5": 3, "Cat": 80}
    for name in (*sizes, "unreadable"):
        (tmp_path / f"{name}.pt").touch()

    def load(path):  # which fails for a file that no prompt here names
        rows = np.arange(sizes[path.stem] * 4, dtype=np.float32).reshape(-1, 4)
        return Embedding(path.stem, (rows, -rows))

    return InversionIndex([tmp_path], load)


def test_inversions_match_whole_words_and_the_longest_name(inversions):
    assert lengths("BAD-HANDS-5, bad-hands", inversions) == [3 + 1 + 2]
    assert lengths("bobcat", inversions) == [len(tokenize("bobcat"))]
    assert lengths("dog " * 73 + "bad-hands-5", inversions) == [73, 3]
    assert lengths("cat", inversions) == [75, 5]


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    return rng.normal(1, 1, (49408, 4)).astype(np.float32), rng.normal(size=(77, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def encoder(tables):
    weights = {TOKEN_TABLE: from_array(tables[0]), POSITION_TABLE: from_array(tables[1])}
    return Clip(ClipConfig(width=4, heads=1, layers=1, hidden=4), weights)


def unchanged(index, embedded):
    return {"hidden": embedded} | ({"pooled": embedded} if index == 1 else {})


def encoded(prompt, negative, encoders, encode):
    arrays = encode_prompts(ParsedPrompts(prompt, negative), encoders, encode)
    return arrays["text"], arrays.get("pooled")


def test_prompts_are_padded_to_one_length_and_weighted(encoder, tables):
    def embedded(text):
        return tables[0][([START, *tokenize(text)] + [END] * 77)[:77]] + tables[1]

    text, pooled = encoded(parse_prompt("a (cat:2) BREAK dog"), parse_prompt("fog"), [encoder], unchanged)
    weighted = embedded("a cat")
    weighted[2] *= 2
    weighted *= embedded("a cat").mean() / weighted.mean()
    assert pooled is None and text.dtype == np.float32
    np.testing.assert_array_equal(text[0], np.concatenate([embedded("fog"), embedded("")]))
    np.testing.assert_allclose(text[1], np.concatenate([weighted, embedded("dog")]), rtol=1e-5)


def test_unpadded_prompts_are_repeated_to_one_length(encoder):
    long, short = parse_prompt("a BREAK b BREAK c"), parse_prompt("d BREAK e")
    text = encode_prompts(ParsedPrompts(long, short, padded=False), [encoder], unchanged)["text"]
    np.testing.assert_array_equal(text[0], np.tile(encoded(short, None, [encoder], unchanged)[0][0], (3, 1)))
    np.testing.assert_array_equal(text[1], np.tile(encoded(long, None, [encoder], unchanged)[0][0], (2, 1)))


def test_each_way_to_apply_a_weight(encoder):
    def weighed(text="a (cat:2)", **rules):
        return encoded(parse_prompt(text, **rules), None, [encoder], unchanged)[0][0]

    plain, empty = weighed("a cat"), weighed("")
    np.testing.assert_array_equal(weighed(emphasis="ignore"), plain)
    np.testing.assert_array_equal(weighed(emphasis="none"), weighed(r"a \(cat:2\)"))
    np.testing.assert_allclose(weighed(emphasis="no-norm")[1:3], [plain[1], 2 * plain[2]])
    np.testing.assert_allclose(
        weighed(dialect=DIALECTS["comfyui"])[1:3], [plain[1], 2 * plain[2] - empty[2]], atol=1e-6
    )


def test_comfyui_names_an_inversion_with_a_prefix(inversions, caplog):
    def rows(text, syntax):
        return sum(bool(token.inversion) for token in parse_prompt(text, inversions, DIALECTS[syntax]).chunks[0])

    assert rows("(embedding:bad-hands.pt:1.2), bad-hands-5", "comfyui") == 2
    assert parse_prompt("embedding:bad-hands", inversions).tokens == 2 and not caplog.text
    assert parse_prompt("embedding:absent", inversions).tokens == 0 and "'absent'" in caplog.text


def test_two_encoders_as_in_sdxl(encoder, tables, inversions):
    second = replace(encoder, config=replace(encoder.config, pad_token=0))
    text, pooled = encoded(parse_prompt("a bad-hands", inversions), parse_prompt(""), [encoder, second], unchanged)
    assert text.shape == (2, 77, 8)
    assert not text[0].any() and not pooled[0].any()
    vectors = np.arange(8).reshape(2, 4)
    np.testing.assert_allclose(text[1, 2:4], np.hstack([tables[1][2:4] + vectors, tables[1][2:4] - vectors]), 1e-6)
    np.testing.assert_array_equal(pooled[1], tables[0][END] + tables[1][4])
    np.testing.assert_array_equal(text[1, 5], np.concatenate([tables[0][END], tables[0][0]]) + np.tile(tables[1][5], 2))


def test_a_mean_near_zero_does_not_blow_the_text_up(encoder):
    def centred(index, embedded):
        return {"hidden": embedded - embedded.mean(axis=-1, keepdims=True)}

    plain = encoded(parse_prompt("a cat"), None, [encoder], centred)[0]
    weighted = encoded(parse_prompt("a (cat:2)"), None, [encoder], centred)[0]
    plain[0, 2] *= 2
    np.testing.assert_array_equal(weighted, plain)
