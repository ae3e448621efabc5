"""The user's own columns reach prompts, paths and names as text, and a mistake in using one is explained."""

import csv
import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sdnet.farm.jobfile import BadRow, read_jobs
from sdnet.options import Options
from sdnet.options.expansion import expand
from sdnet.options.name_templates import filled
from sdnet.pipeline.prompting import Prompting, with_cells_escaped
from sdnet.text import dialects, editing
from sdnet.text.syntax import spans_by
from sdnet.text.wildcards import literal
from sdnet_proto.errors import SdnetError

SHEET = 'SKU;Product name;Colour;notes\r\n00123;"Mug; large";red;\r\nB-7;Crème jug;;new\r\n'


def read(folder, content, file="jobs.csv", name=None, **defaults):
    (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_jobs(folder / file, Options(**defaults), name))


def one_cell(folder, cell, **more):
    with open(folder / "jobs.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["seed", "x"], [1, cell]])
    [row] = read_jobs(folder / "jobs.csv", Options(**more.get("defaults", {})), more.get("name"))
    return row


def prompts(rows):
    return [row.message if isinstance(row, BadRow) else literal(row.options.prompt) for row in rows]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("excel.csv", SHEET.encode("cp1252")),
        ("numbers.csv", "Table 1\r\n" + SHEET),
        ("title.csv", "SKU;;;\r\n" + SHEET),
        ("unicode.txt", SHEET.replace(";", "\t").replace("\t large", "; large").encode("utf-16")),
        ("no-suffix", SHEET),
        ("wrapped.csv", SHEET.replace("Product name", '"Product\nname"')),
    ],
)
def test_a_sheet_with_no_option_fills_the_command_lines_fields(tmp_path, file, content):
    rows = read(tmp_path, content, file, "{sku}.jpg", prompt="a { COLOUR } {productName}", init_img="in/{Sku}.jpg")
    assert prompts(rows) == ["a red Mug; large", "a  Crème jug"]
    assert [(row.output, row.options.init_img) for row in rows] == [
        ("00123.jpg", "in/00123.jpg"),
        ("B-7.jpg", "in/B-7.jpg"),
    ]
    assert [*rows[0].columns.items()] == [
        ("SKU", "00123"),
        ("Product name", "Mug; large"),
        ("Colour", "red"),
        ("notes", ""),
    ]


def test_a_rows_own_options_take_fields_and_its_paths_stay_relative_to_the_file(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/7.png").touch()
    text = "#sku,prompt,negative,ad-prompt,init-img,output\n"
    text += "7,a {sku},no {#sku},{sku}!,in\\{sku}.png,{sku:03}-{line}-{seed}\n"
    [row] = read(tmp_path, text, name="unused.png")
    options = row.options
    assert (options.prompt, options.negative_prompt, options.ad_prompt) == ("a 7", "no 7", "7!")
    assert (options.init_img, row.output) == (str(tmp_path / "in/7.png"), "007-2-{seed}")


@pytest.mark.parametrize(
    ("prompt", "drawn"),
    [
        ("{{x}} \\{x\\} \\{x} {x}", {'{x} {x} {x} 9" A|B'}),
        ("{{x}|blue}", {'9" A|B', "blue"}),
        ("{red|{x}} {{masterpiece}}", {"red {{masterpiece}}", '9" A|B {{masterpiece}}'}),
        ('{"item": "{x}", "on": "{oak|oak}"}', {json.dumps({"item": '9" A|B', "on": "oak"})}),
    ],
)
def test_wildcards_json_and_escapes_keep_working(tmp_path, prompt, drawn):
    row = one_cell(tmp_path, '9" A|B', defaults={"prompt": prompt, "batch_count": 12})
    assert {literal(cell.options.prompt) for cell in expand(row.options).cells} == drawn


def test_rows_that_name_no_column_mean_what_they_did(tmp_path):
    text = (
        "id,Quality,Format,Quantity,prompt,output\n1,best,A4,3,{masterpiece} {{hd}} \\{a|b\\} {prompt},logo{v2}}}.png\n"
    )
    [row] = read(tmp_path, text)
    assert row.options == Options(prompt="{masterpiece} {{hd}} \\{a|b\\} {prompt}")
    assert filled(row.output, row.options, number=1) == "logo{v2}}}.png"


@pytest.mark.parametrize(
    ("content", "more", "cause"),
    [
        (SHEET, {"prompt": "a {color} {product name}"}, "--prompt .* no column for {color}; did you mean {Colour}"),
        (SHEET, {"prompt": "a {product}"}, "did you mean {Product name}"),
        (SHEET, {"prompt": "a {thing}", "name": "{sku}"}, "no column for {thing}; your columns are 'SKU', "),
        (SHEET, {"prompt": "a {colour}", "name": "{sk}"}, "--name .* did you mean {SKU}"),
        (SHEET, {"prompt": "a {colour}", "name": "{sead}"}, "did you mean {seed}"),
        (SHEET, {"prompt": "a {colour}", "name": "all/{sku}"}, "no folder"),
        (SHEET, {"prompt": "a {colour}", "init_img": "{skus}.png"}, "--init-img .* did you mean {SKU}"),
        (SHEET, {"prompt": "a mug"}, "no header that names an option"),
        ("Product\nMug\n", {"prompt": "a {prodcut}"}, "did you mean {Product}"),
        ("item,seed\nMug,1\n", {"prompt": "{item} {seed}"}, "'seed', which sets --seed; .* call it '#seed'"),
        ("item,widht\nMug,64\n", {"prompt": "{item}"}, "did you mean 'width'.* call it '#widht'"),
        ("item,qualty\nMug,64\n", {"prompt": "{item}"}, "did you mean 'quality'"),
    ],
)
def test_a_mistake_that_would_spoil_every_row_stops_the_run(tmp_path, content, more, cause):
    with pytest.raises(SdnetError, match=cause):
        read(tmp_path, content, **more)


def test_a_mistake_in_one_row_fails_that_row_and_keeps_its_columns(tmp_path):
    text = "sku,Type,prompt\nA,,a {skus}\n,,a mug\nC,Mug,a mug\nd/1,,a mug\nD-1,,a jug\n"
    rows = read(tmp_path, text, name="{sku}.jpg")
    causes = ["did you mean {sku}", "'sku' is empty", "call it '#Type'", "a mug", "line 5 already writes D-1.jpg"]
    for told, cause in zip(prompts(rows), causes, strict=True):
        assert cause in told
    assert [row.columns["sku"] for row in rows] == ["A", "", "C", "d/1", "D-1"]
    assert prompts(read(tmp_path, "sku,seed\nA,1\nA,2\n", name="{sku}-{seed}", prompt="a")) == ["a", "a"]


def test_an_everyday_heading_is_the_users_if_it_is_marked_or_a_prompt_names_it(tmp_path, caplog):
    text = "Brand,Model,Mode,#Height,Width (cm),Weight,Style,Typ\nAcme,XR-2,eco,30,64,350,plain,B\n"
    [row] = read(tmp_path, text, name="{model}", prompt="{brand} {model} {mode} {height} {typ}")
    assert row.options == Options(prompt="Acme XR-2 eco 30 B", width=64) and row.output == "XR-2"
    assert list(row.columns) == ["Brand", "Model", "Mode", "#Height", "Weight", "Style", "Typ"]
    [warning] = caplog.messages
    assert "'Width (cm)' sets --width" in warning and "'#Width (cm)'" in warning


def test_a_row_whose_cells_are_names_of_options_is_no_header(tmp_path):
    assert prompts(read(tmp_path, "item,kind,use\nrose,Seed,Mask\nPrompt,a,b\n", prompt="{item}")) == ["rose", "Prompt"]


def test_a_heading_that_resembles_an_option_may_be_used_far_down(tmp_path):
    assert prompts(read(tmp_path, "prompt,Modell\n" + "a,\n" * 30 + "a {modell},B\n"))[-1] == "a B"


def test_json_keys_and_flags_are_the_users_if_they_are_marked_or_used(tmp_path):
    items = [{"item": "mug", "sku": 7, "#size": None, "id": [1]}, {"item": "jug", "sku": 8, "widht": 64}, {"sku": 9}]
    rows = read(tmp_path, "\n".join(map(json.dumps, items)), "jobs.jsonl", "{sku}", prompt="a {item}")
    assert rows[0].columns == {"item": "mug", "sku": "7", "#size": "", "id": "[1]"} and rows[0].output == "7"
    assert "did you mean 'width'? If it is your own, call it '#widht'" in rows[1].message
    assert "no column for {item}" in rows[2].message
    rows = read(tmp_path, '--#sku 007 --item "tea pot" --prompt "a {item}"\n--prompt a --item pot\n', "jobs.txt")
    assert rows[0].columns == {"#sku": "007", "item": "tea pot"} and rows[0].options.prompt == "a tea pot"
    assert "'item' is not an option" in rows[1].message


SYNTAX = ["AND", "BREAK", "<lora:x:1>", "<a:b>", "__x__", "{x|y}", "[a:b:0.5]", "embedding:x", ":1.2", "//", "/*", "*/"]
pieces = st.sampled_from([*SYNTAX, "2::", "$$", " # ", *"\\()[]{}<>|:#_\"' a1é猫"])
cells = st.lists(pieces, min_size=1, max_size=6).map("".join).map(str.strip).filter(bool)


def seen_by_the_model(options, usual_syntax):
    """The text and the weights that reach the tokenizer. It fails if a cell gave a LoRA, an edit or a second prompt."""
    defaults = SimpleNamespace(prompt_syntax=usual_syntax, embeds_guidance=False)
    model = SimpleNamespace(label="a model", defaults=defaults)
    [cell] = expand(options).cells
    options = with_cells_escaped(cell.options, model)
    prompting = Prompting(options, model)
    assert not prompting.tagged_loras()
    text = prompting.words(options.prompt)
    if prompting.dialect.schedules:
        [((text,), weight)] = editing.parse_parts(text)
        assert weight == 1
    reads_brackets = usual_syntax == "sdnet" and options.emphasis != "none"
    [spans] = spans_by(prompting.dialect.weights if reads_brackets else "none", text)
    assert not (reads_brackets and prompting.dialect.embedding_prefix and re.search(r"\bembedding:", text))
    return spans


def with_usual_forms(text):
    """Undo what stands in for an escape where a syntax has none."""
    return text.translate(str.maketrans("＜：／＼", "<:/\\")).replace("and", "AND").replace("break", "BREAK")


@pytest.mark.parametrize("usual_syntax", ["sdnet", "plain"])
@settings(max_examples=40)
@given(cells, st.sampled_from(["a {x} b", "a {{x}|{x}} b"]), st.sampled_from(["original", "none"]))
@example("SALT AND PEPPER BREAK (large) #4 # A|B \\", "a {x} b", "original")
def test_any_cell_reaches_the_model_as_text(tmp_path, usual_syntax, cell, prompt, emphasis):
    row = one_cell(tmp_path, cell, defaults={"prompt": prompt, "emphasis": emphasis})
    for syntax in dialects.DIALECTS:
        [(text, weight)] = seen_by_the_model(row.options.updated({"prompt_syntax": syntax}), usual_syntax)
        assert (with_usual_forms(text), weight) == (f"a {cell} b", 1), syntax


@pytest.mark.parametrize("syntax", ["sdnet", "sd.cpp", "comfyui"])
@pytest.mark.parametrize("cell", ["Scale 1:18", "Mug (large)", "a\\", "b)"])
def test_a_cell_takes_the_weight_of_the_brackets_around_it(tmp_path, syntax, cell):
    row = one_cell(tmp_path, cell, defaults={"prompt": "({x})", "prompt_syntax": syntax})
    [(text, weight)] = seen_by_the_model(row.options, "sdnet")
    assert (with_usual_forms(text), weight) == (cell, 1.1)


@pytest.mark.parametrize("usual_syntax", ["sdnet", "plain"])
def test_the_usual_syntaxes_change_no_sign_of_an_ordinary_cell(tmp_path, usual_syntax):
    cell = "00123 Mug (large) [a:b:0.5] #4 # A|B {x|y} __x__ C:\\x http://y"
    assert seen_by_the_model(one_cell(tmp_path, cell, defaults={"prompt": "{x}"}).options, usual_syntax) == [(cell, 1)]


@settings(max_examples=60)
@given(
    st.text(min_size=1, max_size=300) | cells | st.sampled_from(["..", "CON", "nul.x", "../a", "{seed}", "a. "]),
    st.sampled_from(["{x}", "{x}.jpg"]),
)
def test_any_cell_gives_a_safe_name(tmp_path, cell, name):
    row = one_cell(tmp_path, cell.replace("\0", " "), name=name, defaults={"prompt": "a"})
    if isinstance(row, BadRow):
        assert "is empty" in row.message or "200 bytes" in row.message
        return
    file = filled(row.output, row.options, number=1)
    assert file.isprintable() and len(file.encode()) <= 200
    assert not re.search(r'[<>:"/\\|?*]|^\.|[. ]$|^(con|nul)(\.|$)', file, re.IGNORECASE)
    if re.fullmatch(r"[\w{}]{4,30}", cell):
        assert file == name.replace("{x}", cell)
