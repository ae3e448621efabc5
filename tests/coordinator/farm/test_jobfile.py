"""Job files as editors and spreadsheets save them give the jobs of a clean one, or a message that names the cause."""

import csv
import io
import json
import os
import shlex
import threading
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.farm.jobfile import BadRow, JobRow, read_jobs
from sdnet.migrations.journal import version_1_words
from sdnet.options import Options
from sdnet_proto.errors import SdnetError

DEFAULTS = Options(model="demo", steps=4)
CLEAN = 'prompt,seed,cfg-scale\n"a café, red",1,7.5\na tree,2,\n'
EXPECTED = [
    DEFAULTS.updated({"prompt": "a café, red", "seed": 1, "cfg-scale": 7.5}),
    DEFAULTS.updated({"prompt": "a tree", "seed": 2}),
]
OBJECTS = [{"prompt": "a café, red", "seed": 1, "cfg_scale": 7.5}, {"Prompt": "a tree", "seed": "2", "steps": None}]
JSON_LINES = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)


def read(folder, content, name="jobs.csv", defaults=DEFAULTS):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_jobs(folder / name, defaults))


def outline(rows):
    return [(row.line, row.options.prompt if isinstance(row, JobRow) else None) for row in rows]


SPELLINGS = {
    "clean.csv": CLEAN,
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "ansi.csv": CLEAN.encode("cp1252"),
    "utf-16.csv": CLEAN.encode("utf-16"),
    "unmarked-le.csv": CLEAN.encode("utf-16-le"),
    "unmarked-be.csv": CLEAN.encode("utf-16-be"),
    "utf-32.csv": CLEAN.encode("utf-32"),
    "european.csv": "Prompt;Seed;CFG Scale\na café, red;1;7,5\na tree;2,0;\n",
    "unicode-text.txt": 'PROMPT\tSEED\tcfgScale\r\n"a café, red"\t1\t7.5\r\na tree\t2\t\r\n'.encode("utf-16"),
    "sep.csv": "sep=|\nprompt|seed|cfg\na café, red|1|7.5\na tree|2\n",
    "title.csv": "Posters, spring,,\nModel,see below,\n,,\n" + CLEAN,
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "empty-columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "padded.csv": 'prompt , seed* , Guidance (cfg):\n "a café, red" , 1 , 7.5\na tree\u00a0, 2,',
    "notes.csv": 'id,prompt,seed,cfg,#size,client\n7,"a café, red",1,7.5,big,x\n8,a tree,2,,,y\n',
    "joined.csv": CLEAN.replace("a tree", "\ufeffprompt,seed,cfg-scale\na tree") + "\x1a",
    "no-suffix": CLEAN,
    "jobs.jsonl": JSON_LINES,
    "powershell.jsonl": ("# spring\n\n" + JSON_LINES).encode("utf-16"),
    "pasted.csv": f"```csv\n{CLEAN}```\n",
    "lines.txt": JSON_LINES,
    "array.json": json.dumps(OBJECTS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(item, indent=1) for item in OBJECTS),
    "flags.txt": '--prompt "a café, red" --seed 1 --cfg_scale=7.5\n--prompt a tree --seed 2\n',
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_jobs(tmp_path, name):
    assert [row.options for row in read(tmp_path, SPELLINGS[name], name)] == EXPECTED


def test_a_text_file_is_one_prompt_a_line_whatever_it_holds(tmp_path):
    text = '# spring\n[a] castle, hires\n\n  "quoted"; a, b  \n{red|blue} boat\nmask\nmodel, mask, steps\n'
    assert outline(read(tmp_path, text, "jobs.txt")) == [
        (2, "[a] castle, hires"),
        (4, '"quoted"; a, b'),
        (5, "{red|blue} boat"),
        (6, "mask"),
        (7, "model, mask, steps"),
    ]


@pytest.mark.parametrize("header", ["", "Prompts\n"])
def test_one_column_keeps_its_commas(tmp_path, header):
    rows = read(tmp_path, header + 'a house, red\n"a boat, ""blue"""\na tree\n')
    assert [row.options.prompt for row in rows] == ["a house, red", 'a boat, "blue"', "a tree"]


def test_bad_rows_are_reported_by_line_and_the_rest_go_on(tmp_path):
    text = 'prompt,steps\n"two\nlines",3\nbad,many\na house, red,3\n"open,3\ngood,5\n,6\n"b, c",7\nTotal,24\n'
    rows = read(tmp_path, text)
    assert outline(rows) == [
        (2, "two\nlines"),
        (4, None),
        (5, None),
        (6, None),
        (7, "good"),
        (8, None),
        (9, "b, c"),
        (10, None),
    ]
    messages = [row.message for row in rows if isinstance(row, BadRow)]
    for message, cause in zip(messages, ["'many'", "put quotes", "never closed", "no prompt", "totals"], strict=True):
        assert cause in message


def test_bad_json_lines_are_reported_by_line(tmp_path):
    text = '{"prompt": "a"}\n{"prompt": \n7\n{"prompt": "b", "stepz": 1}\n' + "[" * 100_000 + '\n"c"\n'
    rows = read(tmp_path, text, "jobs.jsonl")
    assert outline(rows) == [(1, "a"), (2, None), (3, None), (4, None), (5, None), (6, "c")]
    assert "did you mean 'steps'" in rows[3].message


@pytest.mark.parametrize("seed", ["1.234", '"1,234"', "1.23457E+11"])
def test_a_seed_that_a_spreadsheet_reformatted_is_not_guessed(tmp_path, seed):
    [row] = read(tmp_path, f"prompt,seed\na,{seed}\n")
    assert "--seed must be a whole number" in row.message


def workbook():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("jobs.xlsx", workbook(), r"Excel workbook \(.xlsx\).*save it as CSV"),
        ("renamed.csv", workbook(), "Excel workbook"),
        ("jobs.txt", "{\\rtf1 a house}", "rich text"),
        ("jobs.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x80" + bytes(range(256)), "not text"),
        ("jobs.txt", "\n# nothing\n", "holds no jobs"),
        ("jobs.csv", "", "holds no jobs"),
        ("jobs.csv", "prompt,seed\n", "holds no jobs"),
        ("jobs.csv", "a house,1\na tree,2\n", "no header"),
        ("jobs.csv", "prompt,stepz\na,1\n", "line 1.*did you mean 'steps'"),
        ("jobs.csv", "promt,seed\na,1\n", "did you mean 'prompt'"),
        ("jobs.csv", "prompt,cfg,CFG scale\na,1,2\n", "two columns"),
        ("jobs.json", '[{"prompt": "a"},\n{"prompt" "b"}]', "line 2 is not JSON"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_an_unusable_file_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(SdnetError, match=cause):
        read(tmp_path, content, name)


@pytest.mark.parametrize("kind", ["text", "csv", "jsonl"])
def test_the_manuals_examples_are_read(tmp_path, kind):
    manual = (Path(__file__).parents[3] / "docs/job-files.md").read_text()
    example = manual.partition(f"```{kind}\n")[2].partition("```")[0]
    assert [type(row) for row in read(tmp_path, example, f"jobs.{kind}")] == [JobRow, JobRow]


def test_a_line_that_is_too_long_costs_only_itself(tmp_path):
    long = "a" * (1 << 21)
    rows = read(tmp_path, f"{long}\na tree\n{long}\na boat\n{long}", "jobs.txt")
    assert outline(rows) == [(1, None), (2, "a tree"), (3, None), (4, "a boat"), (5, None)]
    assert "over 1,048,576 characters" in rows[0].message


@pytest.mark.timeout(60)  # work that is quadratic in a line's length would take minutes
@pytest.mark.parametrize("filling", ["a", '"a b"', "a ", "--hires ", ","])
def test_long_flag_lines_are_refused(tmp_path, filling):
    rows = read(tmp_path, f"--steps {filling * (1_000_000 // len(filling))}\n" * 8, "jobs.txt")
    assert [type(row) for row in rows] == [BadRow] * 8


@given(st.text('ab-= \t"', max_size=30))
def test_version_1_splits_a_flag_line_as_a_shell_splits_it(text):
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape, lexer.quotes = True, "", "", '"'
    if text.count('"') % 2 == 0:
        assert version_1_words(text) == list(lexer)


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(SdnetError, match="cannot read the job file"):
            next(read_jobs(path, DEFAULTS))


def test_guesses_are_announced(tmp_path, caplog):
    read(tmp_path, "prompt,client\ncafé,x\nthé,y\n".encode("cp1252"))
    assert len(caplog.messages) == 1
    assert "line 2 is not UTF-8" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("before", [32765, 32766, 32767, 100_000])
def test_the_only_accent_may_come_late_in_a_long_file(tmp_path, encoding, before):
    text = "# notes\n" * (before // 8) + "a" * (before % 8) + "é\n"
    assert [row.options.prompt for row in read(tmp_path, text.encode(encoding), "a.txt")] == [text.split()[-1]]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "maps").mkdir()
    for name in ("maps/a.png", "style.safetensors", "demo", "default.png"):
        (tmp_path / name).touch()
    text = "prompt,model,lora,control-net,control-image\na,owner/name,style.safetensors:0.5,demo,maps\\a.png\n"
    [job] = read(tmp_path, text, defaults=DEFAULTS.updated({"init-img": "default.png"}))
    [lora], [control] = job.options.lora, job.options.controls
    assert (lora.path, lora.weight) == (str(tmp_path / "style.safetensors"), 0.5)
    assert (control.model, control.image) == ("demo", str(tmp_path / "maps/a.png"))
    assert (job.options.model, job.options.init_img) == ("owner/name", "default.png")


def test_outputs_are_plain_and_distinct_names(tmp_path):
    rows = read(tmp_path, "prompt,output\na,house\nb,HOUSE.png\nc,../up.png\nd,C:\\x.png\ne,nul\nf,\n")
    assert [row.line for row in rows if isinstance(row, BadRow)] == [3, 4, 5, 6]
    assert (rows[0].output, rows[0].options.output, rows[-1].output) == ("house", None, None)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_the_first_job_comes_before_the_file_ends(tmp_path):
    os.mkfifo(pipe := tmp_path / "jobs.csv")
    first_read = threading.Event()

    def write():
        with open(pipe, "w") as file:
            print("prompt,seed", *(f"a,{seed}" for seed in range(50)), sep="\n", file=file, flush=True)
            print("waited,0" if first_read.wait(20) else "gave up,0", file=file)

    threading.Thread(target=write).start()
    jobs = read_jobs(pipe, DEFAULTS)
    next(jobs)
    first_read.set()
    assert list(jobs)[-1].options.prompt == "waited"


def test_memory_does_not_grow_with_the_rows(tmp_path):
    (path := tmp_path / "jobs.csv").write_text("prompt,seed\n" + f"{'a house ' * 500},1\n" * 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_jobs(path, DEFAULTS)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


prompts = st.text('ab ,;\t|"\n#é猫{[', max_size=12).map(lambda middle: f"x{middle}y")
records = st.lists(st.tuples(prompts, st.integers(0, 2**63 - 1), st.integers(0, 200)), min_size=1, max_size=5)


@given(
    records,
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [["My pictures"], []]]),
)
def test_whatever_a_csv_writer_saves_is_read_back(tmp_path, rows, delimiter, encoding, quoting, title):
    text = io.StringIO()
    cells = [(seed, prompt, str(tenths / 10).replace(".", ",")) for prompt, seed, tenths in rows]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([*title, ("Seed", "Prompt", "CFG"), *cells])
    jobs = read(tmp_path, text.getvalue().encode(encoding))
    assert [(job.options.prompt, job.options.seed, round(job.options.cfg_scale * 10)) for job in jobs] == rows
    line = len(title) + 2
    for job in jobs:
        assert job.line == line
        line += 1 + job.options.prompt.count("\n")


PIECES = [
    b"prompt",
    b"seed",
    b"lora",
    b"output",
    b"sep=",
    b"--",
    b"\xff\xfe",
    b"null",
    *(bytes([c]) for c in b',;"\n\r\0{}[]:1\xe9 '),
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join), st.sampled_from(["a.csv", "a.txt", "a.json"]))
def test_any_bytes_give_rows_in_order_or_a_clear_error(tmp_path, content, name):
    try:
        lines = [row.line for row in read(tmp_path, content, name)]
    except SdnetError as error:
        assert name in str(error)
    else:
        assert lines and lines == sorted(lines)
