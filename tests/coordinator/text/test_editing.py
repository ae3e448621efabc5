"""The prompt forms of other tools: comments, edits, alternation, AND, tags and ComfyUI's weights."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.migrations.prompts import needs_version_1_syntax
from sdnet.options import PROMPT_SYNTAXES
from sdnet.text import PromptError, dialects, editing, extract_loras
from sdnet.text.editing import Timeline
from sdnet.text.syntax import comfy_spans, without_other_tags

TEN = Timeline(10)


def texts(prompt, timeline=TEN):
    """By A1111's steps, which count from 1."""
    schedule = editing.parse(prompt)
    return [editing.text_at(schedule, step, timeline) for step in range(1, timeline.steps + 1)]


@pytest.mark.parametrize(
    ("prompt", "runs"),
    [
        ("a [red:blue:0.5] hat", [("a red hat", 5), ("a blue hat", 5)]),
        ("[red:blue: 3 ]", [("red", 3), ("blue", 7)]),
        ("a[ hat:.2]", [("a", 2), ("a hat", 8)]),
        ("a[ hat::0.2]", [("a hat", 2), ("a", 8)]),
        ("[red:blue:1]", [("red", 1), ("blue", 9)]),
        ("[red:blue:1.0]", [("red", 10)]),
        ("[(red:1.3):[blue]:4]", [("(red:1.3)", 4), ("[blue]", 6)]),
        ("[red:[green:blue:6]:2]", [("red", 2), ("green", 4), ("blue", 4)]),
        ("(([a][:b:c [hat:3]", [("(([a][:b:c ", 3), ("(([a][:b:c hat", 7)]),
        ("[cat|dog]", [("cat", 1), ("dog", 1)] * 5),
        ("[wo||||]man", [("woman", 1), ("man", 4)] * 2),
        (r"\[red:blue:0.5\] \# [a\|b]", [(r"\[red:blue:0.5\] # [a|b]", 10)]),
        ("[red] (blue:0.5) a|b", [("[red] (blue:0.5) a|b", 10)]),
    ],
)
def test_edits_and_alternation(prompt, runs, caplog):
    assert texts(prompt) == [text for text, count in runs for _ in range(count)]
    assert not caplog.text


def test_the_first_text_serves_two_calls_as_in_a1111():
    assert [editing.text_at(editing.parse("[a|b]"), call, TEN) for call in range(4)] == list("aaba")


@pytest.mark.parametrize(
    ("when", "timeline", "before"),
    [
        ("0.5", Timeline(10, earlier=20), 0),
        ("1.5", Timeline(10, earlier=20), 5),
        ("24", Timeline(10, earlier=20), 4),
        ("0.5", Timeline(10, earlier=20, old=True), 5),
        ("3.0", Timeline(10, old=True), 3),
    ],
)
def test_hires_fix_counts_on_from_the_first_pass_but_not_in_old_versions(when, timeline, before):
    assert texts(f"[a:b:{when}]", timeline).count("a") == before


@pytest.mark.parametrize("prompt", ["[a:b:c:0.5]", "[a|b:0.5]", "[smile :):frown:0.5]"])
def test_a_near_miss_is_named(prompt, caplog):
    assert set(texts(prompt)) == {prompt} and "is drawn as text" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "parts"),
    [
        ("a :1.2 AND b :0.3", [("a", 1.2), (" b", 0.3)]),
        ("a AND b:-1 AND (c:2)", [("a ", 1), (" b", -1), (" (c:2)", 1)]),
        ("a and SAND :2", [("a and SAND", 2)]),
        ("a photo, 16:9", [("a photo, 16:9", 1)]),
    ],
)
def test_and(prompt, parts, caplog):
    assert [("".join(part.schedule), part.weight) for part in editing.parse_parts(prompt)] == parts
    assert bool(caplog.text) == prompt.endswith("16:9")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (" AND ".join("a" * 17), "16 prompts"),
        ("a :5000", "beyond"),
        ("[" * 65, "64 brackets"),
        ("[a|[b:1]]" * 101, "200 edits"),
    ],
)
def test_limits(prompt, cause):
    with pytest.raises(PromptError, match=cause):
        editing.parse_parts(prompt)


@pytest.mark.parametrize(
    ("syntax", "prompt", "kept", "warns"),
    [
        ("sdnet", "# a note\na cat # another\n## a heading\na dog #", "\na cat \n\na dog ", False),
        ("sdnet", "a cat,# a note", "a cat,", True),
        (
            "sdnet",
            r"#ff0000 walls, #1 fan, C# book, (#0f0:1.2), \# 5",
            r"#ff0000 walls, #1 fan, C# book, (#0f0:1.2), \# 5",
            False,
        ),
        ("sdnet", "a #ff0000 car # a note", "a #ff0000 car ", False),
        ("a1111", "# a note\na cat # another <lora:x:1>\na dog", "\na cat \na dog", False),
        ("a1111", r"room \#5 <lora:no#1:1>", r"room \#5 <lora:no#1:1>", False),
        ("a1111", "a #ff0000 car", "a ", True),
        ("comfyui", "a /* red\n */cat #1 // note\nb", "a cat #1 \nb", False),
        ("sd.cpp", "a # b", "a # b", False),
        ("plain", "a # b", "a # b", False),
    ],
)
def test_comments(syntax, prompt, kept, warns, caplog):
    assert dialects.without_comments(prompt, dialects.DIALECTS[syntax]) == kept
    assert bool(caplog.text) == warns


def test_every_syntax_has_its_rules():
    assert set(PROMPT_SYNTAXES) == set(dialects.DIALECTS)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("<lora:x:te=0>", (0, None, None)),  # as in A1111, the UNet's weight defaults to the text encoder's
        ("<lora:x:unet=1:te=0>", (1, 0, None)),
        ("<lora:x:unet=0.5>", (0.5, 1, None)),
        ("<lora:x:0.2:0.7:4>", (0.7, 0.2, 4)),
        ("<lora:x:0.8:dyn=2>", (0.8, None, 2)),
    ],
)
def test_a_loras_weights(tag, expected):
    assert extract_loras(tag)[1][0][1:] == expected


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("<lora:x:1:lbw=MIDD>", "lbw"),
        ("<lora:x:1:1:0.5>", "rank"),
        ("<lora:|high_noise|x:1>", "Wan 2.2"),
        ('<sd_cpp_extra_args>{"seed": 1}</sd_cpp_extra_args>', "sd_cpp_extra_args"),
    ],
)
def test_a_tag_that_cannot_be_followed_is_refused(form, name):
    with pytest.raises(PromptError, match=name):
        extract_loras(form)


@pytest.mark.parametrize(
    "form", ["a ADDCOL b", "a AND_PERP b", "(a cat)1.3", "a red++, b", '("a", "b").blend(1, 1)', "{{best}}", "1.5::a::"]
)
def test_an_extensions_form_is_named(form, caplog):
    dialects.warn_of_unsupported_syntax("a (red:1.2) house, C++ code, (b)-shaped", "a1111", "demo")
    assert not caplog.text
    dialects.warn_of_unsupported_syntax(form, "a1111", "demo")
    assert "is drawn as text" in caplog.text


def test_another_tag_is_left_out_and_named(caplog):
    assert without_other_tags("a <segment:face> cat <3") == "a  cat <3" and "<segment:face>" in caplog.text


def test_comfyuis_weights():
    spans = comfy_spans(r"[a] (b (c:2) (d):0.5) \(e:3\) (f")
    assert [span.text for span in spans] == ["[a] ", "b ", "c", " ", "d", " (e:3) (f"]
    assert [span.weight for span in spans] == pytest.approx([1, 0.5, 2, 0.5, 0.55, 1])


WORDS = st.text("abc ,", max_size=4)
# Each prompt comes with what it means at each step of ten.
PROMPTS = st.recursive(
    WORDS.map(lambda word: (word, [word] * 10)),
    lambda inner: (
        st.tuples(inner, inner).map(lambda x: (x[0][0] + x[1][0], list(map(str.__add__, x[0][1], x[1][1]))))
        | inner.map(lambda x: (f"({x[0]}:1.2)", [f"({text}:1.2)" for text in x[1]]))
        | st.tuples(inner, inner, st.integers(0, 10)).map(
            lambda x: (f"[{x[0][0]}:{x[1][0]}:{x[2]}]", x[0][1][: x[2]] + x[1][1][x[2] :])
        )
        | st.lists(inner, min_size=2, max_size=3).map(
            lambda x: (f"[{'|'.join(text for text, _ in x)}]", [x[step % len(x)][1][step] for step in range(10)])
        )
    ),
    max_leaves=8,
)
SOUP = st.lists(st.sampled_from([*"[]():|\\#<> a1.-\n", "AND", "0.5", "/*", "*/", "<lora:", "te="]), max_size=40)


@settings(max_examples=300)
@given(PROMPTS)
def test_any_nesting_means_what_it_was_built_to(case):
    assert texts(case[0]) == case[1]


@settings(max_examples=500)
@given(SOUP.map("".join) | st.text(), st.sampled_from(PROMPT_SYNTAXES))
def test_any_text_is_read_or_refused_clearly(text, syntax):
    with suppress(PromptError):
        text = extract_loras(dialects.without_comments(text, dialects.DIALECTS[syntax]))[0]
        comfy_spans(text)
        for part in editing.parse_parts(text):
            assert len(editing.text_at(part.schedule, 3, TEN)) <= len(text)


@settings(max_examples=500)
@given(SOUP.map("".join))
def test_a_prompt_that_does_not_need_the_sdnet_1_syntax_has_no_comments_or_edits(text):
    if not needs_version_1_syntax(text):
        assert dialects.without_comments(text, dialects.DIALECTS["a1111"]) == text
        assert editing.parse_parts(text) == (editing.PromptPart((text,) * bool(text)),)
