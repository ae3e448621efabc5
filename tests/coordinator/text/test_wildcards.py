"""{red|blue} and __file__: what a seed draws, what stays text, and what is refused whatever the seed."""

import json
import os
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sdnet import SdnetError
from sdnet.text import PromptError
from sdnet.text.wildcards import MAX_BYTES, WildcardFolder, Wildcards, escaped, has_wildcards, literal

PIECES = [*"{{}}||\\\"' :\n$@_a", "__", "__colour__", "2$$", "2::", '{"k":', "{a|b}", "${x=", "猫"]
SYNTAX = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
SEEDS = st.integers(0, 2**63 - 1)
# A prompt with every text that it can give.
CHOICES = st.recursive(
    st.text("abcé猫", min_size=1, max_size=3).map(lambda word: (word, {word})),
    lambda inner: (
        st.lists(inner, min_size=2, max_size=3).map(
            lambda options: ("{" + "|".join(text for text, _ in options) + "}", {t for _, own in options for t in own})
        )
        | st.tuples(inner, inner).map(
            lambda pair: (f"{pair[0][0]} {pair[1][0]}", {f"{a} {b}" for a in pair[0][1] for b in pair[1][1]})
        )
    ),
    max_leaves=8,
)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {"colour.txt": "red\nblue\n", "things/Boat.txt": "__colour__ boat", "things/tree.txt": "{oak|elm}"}
    return write(tmp_path_factory.mktemp("wildcards"), files)


def drawn(prompt, folder, seeds=100):
    wildcards = Wildcards(folder)
    return Counter(wildcards.draw(prompt, seed).text for seed in range(seeds))


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("a {red | blue} house", {"a red house", "a blue house"}),
        ("a {|big} house", {"a house", "a big house"}),
        ("{(a:1.2)|<lora:b:1>}", {"(a:1.2)", "<lora:b:1>"}),
        ("{a\n|b\n}", {"a", "b"}),
        (r"{a\|b|c}", {"a|b", "c"}),
        ("{2$$a|b}", {"a, b", "b, a"}),
        ("{1-2$$ and $$a|b}", {"a", "b", "a and b", "b and a"}),
        ("{0::a|b}", {"b"}),
        ("__COLOUR__", {"red", "blue"}),
        ("__boat__", {"red boat", "blue boat"}),
        (r"__things\tree.txt__", {"oak", "elm"}),
        ("__things/*__", {"red boat", "blue boat", "oak", "elm"}),
        ("{2$$__colour__}", {"red, blue", "blue, red"}),
        (r"\{a|b} \__colour__", {"{a|b} __colour__"}),
        (
            '{"hull": "__colour__", "sign": "{a|b}"}',
            {f'{{"hull": "{c}", "sign": "{s}"}}' for c in ("red", "blue") for s in "ab"},
        ),
    ],
)
def test_the_seeds_draw_every_option_and_nothing_else(folder, prompt, texts):
    assert set(drawn(prompt, folder)) == texts


def test_a_seed_draws_what_it_always_did(folder):
    """Farms know a picture by its drawn prompt, so other picks would have them draw finished rows again."""
    texts = [Wildcards(folder).draw("{a|b|c|d} __colour__ {2$$w|x|y|z}", seed).text for seed in (1, 2, 3)]
    assert texts == ["b blue y, x", "a red y, z", "a red y, z"]


def test_options_are_as_likely_as_their_weights(folder):
    counts = drawn("{a|3::b|0.5::c} {a|b}", folder, 4500)
    for first, share in (("a", 500), ("b", 1500), ("c", 250)):
        assert [counts[f"{first} {second}"] for second in "ab"] == pytest.approx([share, share], rel=0.15)


@given(CHOICES, SEEDS)
def test_any_nesting_gives_one_of_its_texts_whatever_stands_around_it(folder, choices, seed):
    prompt, texts = choices
    alone = Wildcards(folder).draw(prompt, seed).text
    assert alone in texts
    assert Wildcards(folder).draw(f"__colour__, {prompt}, {{x|y}}", seed).text.split(", ")[1] == alone


@settings(max_examples=400)
@given(SYNTAX, SEEDS)
def test_any_text_can_be_escaped_so_that_every_seed_draws_it_as_it_is(folder, text, seed):
    assert not has_wildcards(escaped(text)) and literal(escaped(text)) == text
    assert Wildcards(folder).draw(escaped(text), seed) == (text, ())


@settings(max_examples=200)
@given(SYNTAX)
def test_a_prompt_is_refused_for_every_seed_or_for_none(folder, text):
    def refused(seed):
        try:
            Wildcards(folder).draw(text, seed)
        except PromptError:
            return True
        return False

    assert len({refused(seed) for seed in range(4)}) == 1


@pytest.mark.parametrize(
    "prompt",
    ["{{masterpiece}}", "{red|blue", "a | b}", "[cat|dog]", "<lora:ink__v2__final:1>", "name: ____", "{'a': 'b|c'}"],
)
def test_other_uses_of_the_signs_stay_text(folder, prompt):
    assert not has_wildcards(prompt) and set(drawn(prompt, folder, 3)) == {prompt}


# No string has both braces, which would make a wildcard within it.
STRINGS = st.text('a |{"\\:$é', max_size=6) | st.text('a |}"\\:$é', max_size=6)
VALUES = st.recursive(
    STRINGS | st.integers(), lambda v: st.lists(v, max_size=3) | st.dictionaries(STRINGS, v, max_size=3)
)


@settings(max_examples=150)
@given(st.dictionaries(STRINGS, VALUES, max_size=3), st.sampled_from([None, 2]))
@example({"sign": "a { b", "size": "c|d"}, None)
@example({'a "quoted" key': "b|c"}, None)
def test_a_json_prompt_stays_as_it_is(folder, value, indent):
    prompt = json.dumps(value, indent=indent, ensure_ascii=False)
    assert escaped(prompt) == prompt and Wildcards(folder).draw(prompt, 1) == (prompt, ())


LIST = "# colours\ncafé # with milk\n\n  ёлка  \n0::never\n"


@pytest.mark.parametrize(
    "content",
    [
        LIST,
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.replace("\n", "\r"),
        LIST.encode("utf-16"),
        LIST + "\x1a",
    ],
)
def test_a_list_as_editors_save_it(tmp_path, content, caplog):
    assert set(drawn("__a__", write(tmp_path, {"a.txt": content}))) == {"café", "ёлка"} and not caplog.text


def test_a_list_in_a_code_page_is_shown_as_it_was_read(tmp_path, caplog):
    assert set(drawn("__a__", write(tmp_path, {"a.txt": "café crème".encode("cp1252")}))) == {"café crème"}
    assert "a.txt is not UTF-8 and is read as 'café crème'" in caplog.text


def test_an_edited_list_is_read_again(tmp_path):
    assert [set(drawn("__a__", write(tmp_path, {"a.txt": text}), 1)) for text in ("one", "other")] == [
        {"one"},
        {"other"},
    ]


def test_the_names_of_a_folders_lists(folder):
    assert WildcardFolder(folder).names() == ["colour", "things/Boat", "things/tree"]


def test_with_no_folder_a_name_is_text_and_a_named_folder_must_exist(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    assert Wildcards().draw("__init__ {a|a}", 1) == ("__init__ a", ("a",)) and "no wildcard folder" in caplog.text
    with pytest.raises(SdnetError, match="--wildcards-dir"):
        Wildcards(tmp_path / "absent").draw("__init__", 1)


DOUBLING = {f"{n}.txt": f"__{n + 1}__ __{n + 1}__" for n in range(30)} | {"30.txt": "a"}
CHAIN = {f"{n}.txt": f"__{n + 1}__" for n in range(1500)} | {"1500.txt": "a"}


@pytest.mark.parametrize(
    ("prompt", "files", "cause"),
    [
        ("__a__", {"a.txt": "999999::fine\n__b__", "b.txt": "{x|__A__}"}, r"circle: a\.txt > b\.txt > a\.txt"),
        ("__*__", {"a.txt": "__*__"}, "circle"),
        ("__0__", DOUBLING, "more than 1,000 choices"),
        ("__0__", CHAIN, "32 deep"),
        ("{a|" * 4000 + "}" * 4000, {}, "32 deep"),
        ("__a__ " * 3, {"a.txt": "x" * 9000}, "20,000 characters"),
        ("__a__", {"a.txt": "x" * 20_001}, "a.txt: line 1: a line may have"),
        ("__a__", {"a.txt": "x\n" * 500_001}, "500,000 lines"),
        ("__a__", {"a.txt": "{a|b}\n" * 50_001}, "100,000 of"),
        ("{101$$a|b}", {}, "100 at most"),
        ("__colur__", {"colour.txt": "a"}, "did you mean __colour__"),
        ("__a__", {"a.txt": "__gone__"}, r"no 'gone\.txt'.*named in a\.txt"),
        ("__a__", {"x/a.txt": "a", "y/a.txt": "a"}, "write __x/a__ or __y/a__"),
        ("__x__", {"x/a.txt": "a"}, r"write __x/\*__"),
        ("__a__", {"all.yaml": "a: [b]"}, "not YAML"),
        ("__a__", {"a.txt": "# none\n"}, "nothing to choose"),
        ("{0::a|0::b}", {}, "weight 0"),
        ("${size=big}", {}, "no wildcard variables"),
        ("{@a|b}", {}, "no cyclical"),
        ("__a(size=big)__", {}, "no wildcard parameters"),
        ("__{a|b}__", {}, "part of a file's name"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(tmp_path, prompt, files, cause):
    with pytest.raises(PromptError, match=cause):
        Wildcards(write(tmp_path, files)).draw(prompt, 1)


def test_a_file_past_the_size_limit_is_not_opened(tmp_path, monkeypatch):
    os.truncate(write(tmp_path, {"a.txt": ""}) / "a.txt", MAX_BYTES + 1)
    monkeypatch.delattr("sdnet.text.wildcards._read_list")
    with pytest.raises(PromptError, match="16,777,216 bytes"):
        Wildcards(tmp_path).draw("__a__", 1)


@pytest.mark.parametrize(
    "name", ["../mine", r"..\mine", "{root}/mine", "C:/mine", "link", "LINK", "li*", "up/mine", "via"]
)
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    write(tmp_path, {"mine.txt": "private", "lists/via.txt": "__../mine__"})
    (tmp_path / "lists/link.txt").symlink_to(tmp_path / "mine.txt")
    (tmp_path / "lists/up").symlink_to(tmp_path)
    with pytest.raises(PromptError, match="leads outside the wildcard folder"):
        Wildcards(tmp_path / "lists").draw(f"__{name.format(root='/' + tmp_path.parts[1])}__", 1)


def test_a_colour_in_a_list_is_no_comment(tmp_path):
    (tmp_path / "paint.txt").write_text("#reds\n#ff0000 # pure\n")
    assert Wildcards(tmp_path).draw("__paint__", 1, "prompt").text == "#ff0000"
