"""Rows that stand for several pictures, and the lists of a stopped run, over the engine that paints plain colours."""

import csv
import io
import json

import pytest
from PIL import Image

from sdnet import Control, Options
from sdnet.cluster import NoWorker
from sdnet.farm.delivery import Delivery
from sdnet.farm.jobfile import read_jobs
from sdnet.options import OptionError
from support.painter import Painter, farm, jobs, manifest

MANY = "{" + "|".join(map(str, range(1000))) + "}"
FILES = ("photo.png", "mask.png", "edges.png", "x4.pth", "adapter.bin", "encoder.bin", "lists")
ROWS = [
    {"mode": "upscale", "init-img": "photo.png", "upscale-model": "x4.pth", "upscale-scale": 1.5, "upscale-repeats": 2},
    {
        "init-img": "photo.png",
        "tiled": True,
        "tile-size": 96,
        "control-net": ["demo", "demo"],
        "control-image": [None, "edges.png"],
    },
    {"init-img": "photo.png", "mask": "mask.png", "only-masked": False, "only-masked-padding": 8},
    {"ip-adapter": "adapter.bin", "clip-vision": "encoder.bin", "ip-adapter-image": ["photo.png", "mask.png"]},
    {"prompt": "a {red|blue} __thing__", "wildcards-dir": "lists", "subseed": 7, "subseed-strength": 0.25},
    {"prompt": "a boat", "vary": ["cfg-scale=3,5", "upscale-model=none,x4.pth"], "hires-upscaler": "x4.pth"},
]
FLAGS = """
--mode upscale --init-img photo.png --upscale-model x4.pth --upscale-scale 1.5 --upscale-repeats 2
--init-img photo.png --tiled --tile-size 96 --control-net demo --control-net demo --control-image |edges.png
--init-img photo.png --mask mask.png --no-only-masked --only-masked-padding 8
--ip-adapter adapter.bin --clip_vision encoder.bin --ip-adapter-image photo.png --ip-adapter-image mask.png
--prompt "a {red|blue} __thing__" --wildcards-dir lists --variation-seed 7 --variation-strength 0.25
--prompt a boat --vary cfg-scale=3,5 --vary upscale-model=none,x4.pth --hires-upscaler x4.pth
"""


def as_table(delimiter):
    def cell(value):
        return "|".join(each or "" for each in value) if isinstance(value, list) else value

    headings, file = list(dict.fromkeys(flag for row in ROWS for flag in row)), io.StringIO()
    rows = [[cell(row.get(flag)) for flag in headings] for row in ROWS]
    csv.writer(file, delimiter=delimiter).writerows([[flag.replace("-", " ").title() for flag in headings], *rows])
    return file.getvalue()


FORMATS = {
    "jobs.jsonl": "\n".join(map(json.dumps, ROWS)),
    "jobs.json": json.dumps(ROWS, indent=1),
    "jobs.csv": as_table(","),
    "european.csv": as_table(";").replace("0.25", "0,25"),
    "jobs.tsv": as_table("\t"),
    "jobs.txt": FLAGS,
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_options_for_finishing_in_each_format_with_paths_from_the_job_file(tmp_path, name):
    for file in FILES:
        (tmp_path / file).touch()
    photo, mask, edges, upscaler, adapter, encoder, lists = (tmp_path / file for file in FILES)
    (tmp_path / name).write_text(FORMATS[name], newline="")
    assert [row.options for row in read_jobs(tmp_path / name, Options())] == [
        Options(mode="upscale", init_img=photo, upscale_model=upscaler, upscale_scale=1.5, upscale_repeats=2),
        Options(init_img=photo, tiled=True, tile_size=96, controls=[Control("demo"), Control("demo", edges)]),
        Options(init_img=photo, mask=mask, only_masked=False, only_masked_padding=8),
        Options(ip_adapter=adapter, clip_vision=encoder, ip_adapter_image=[photo, mask]),
        Options(prompt="a {red|blue} __thing__", wildcards_dir=lists, subseed=7, subseed_strength=0.25),
        Options(prompt="a boat", vary={"cfg-scale": [3, 5], "upscale-model": ["none", upscaler]}).updated(
            {"hires-upscaler": upscaler}
        ),
    ]


def test_a_short_heading_that_only_resembles_an_option_does_not_stop_the_run(tmp_path, caplog):
    (tmp_path / "jobs.csv").write_text("title,mood,code,prompt\nPoster,calm,A7,a boat\n")
    assert [row.options for row in read_jobs(tmp_path / "jobs.csv", Options())] == [Options(prompt="a boat")]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("sead", "seed"), ("step", "steps"), ("widht", "width"), ("maask", "mask"), ("subseed strenght", "subseed-str")],
)
def test_any_misspelt_option_stops_the_run(tmp_path, typed, meant):
    (tmp_path / "jobs.csv").write_text(f"prompt,{typed}\na boat,1\n")
    with pytest.raises(OptionError, match=f"did you mean '{meant}"):
        next(read_jobs(tmp_path / "jobs.csv", Options()))


def test_lists_beside_the_job_file_are_drawn_from_and_a_circle_fails_its_row_alone(tmp_path):
    (tmp_path / "wildcards").mkdir()
    (tmp_path / "wildcards/thing.txt").write_text("ёлка", encoding="utf-8")
    (tmp_path / "wildcards/loop.txt").write_text("__loop__")
    (tmp_path / "jobs.txt").write_text("__loop__\n--prompt a --vary seed=1-1001\na __thing__ \\{a|b}\n")
    run = farm(tmp_path / "out", read_jobs(tmp_path / "jobs.txt", Options()))
    assert "circle" in dict(run.failures)[1] and "1,000 pictures" in dict(run.failures)[2]
    last = manifest(tmp_path / "out")["pictures"][-1]
    assert (last["file"], last["prompt"]) == ("00001-a-ёлка-a-b.png", "a ёлка {a|b}")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": MANY, "batch_count": 4},
        {"prompt": MANY, "vary": "steps=1-4"},
        {"subseed": -1, "subseed_strength": 0.1, "batch_count": 4},
        {"seed": 1, "subseed": -1, "vary": "subseed-strength=0.1-0.4 [4]"},
    ],
)
def test_random_seeds_that_pictures_share_outlast_a_stop(tmp_path, row):
    first = Painter(stop_after=2)
    with pytest.raises(NoWorker):
        farm(tmp_path, jobs(row, seed=-1), first)
    second = farm(tmp_path, jobs(row, seed=-1))
    assert second.asked[0] == (first.interrupted.prompt, first.interrupted.seed) and first.interrupted.subseed >= 0
    assert (second.tally.kept, second.tally.drawn) == (2, 2) and not farm(tmp_path, jobs(row, seed=-1)).asked
    seeds = [entry["seed"] for entry in manifest(tmp_path)["pictures"]]
    assert seeds == [seeds[0] + index * (row.keys() == {"prompt", "batch_count"}) for index in range(4)]


def test_a_grid_waits_for_all_its_pictures_and_a_new_value_draws_only_its_own(tmp_path, caplog):
    farm(tmp_path, jobs({"prompt": "red", "vary": "prompt=red,black", "output": "cover"}))
    assert "gets its grid once" in caplog.text and "grids" not in manifest(tmp_path)
    assert farm(tmp_path, jobs({"prompt": "red", "vary": "prompt=tan,red", "output": "cover"})).asked == [("tan", 42)]
    listed = manifest(tmp_path)
    assert listed["grids"] == [{"line": 1, "file": "cover-grid.png", "prompt": "red"}]
    with Image.open(tmp_path / "cover-grid.png") as grid:
        colours = [grid.getpixel((x, y)) for x in range(grid.width) for y in range(grid.height)]
    places = [colours.index(Image.open(tmp_path / entry["file"]).getpixel((0, 0))) for entry in listed["pictures"]]
    assert places[0] < places[1] and [entry["varied"] for entry in listed["pictures"]] == [
        {"prompt": "tan"},
        {"prompt": "red"},
    ]


def test_a_picture_added_to_an_input_folder_is_the_only_one_drawn(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in ("b.png", "café.png", "a.png"):
        (folder / name).write_text(name)
        assert farm(tmp_path / "out", jobs("x", init_img=folder, controls=[Control("demo")])).tally.drawn == 1
    assert [(entry["file"], entry["varied"]) for entry in manifest(tmp_path / "out")["pictures"]] == [
        ("00003-x-a.png", {"init-img": "a.png"}),
        ("00001-x-b.png", {"init-img": "b.png"}),
        ("00002-x-café.png", {"init-img": "café.png"}),
    ]
    assert "is the output folder" in farm(folder, jobs("x", init_img=folder)).failures[0][1]


def test_the_flags_for_other_rows_neither_repeat_an_upscaling_row_nor_redo_it(tmp_path):
    row = {"mode": "upscale", "init_img": "photo.png", "upscale_model": "x4.pth"}
    assert farm(tmp_path, jobs(row, batch_count=3, prompt=MANY, seed=-1)).tally.drawn == 1
    assert farm(tmp_path, jobs(row, steps=5, seed=3)).tally.kept == 1
    assert [(entry["file"], entry["seed"]) for entry in manifest(tmp_path)["pictures"]] == [("00001-photo.png", None)]


def test_the_lists_show_what_differs_between_rows_and_not_what_they_share(tmp_path):
    def sheet(steps):
        farm(tmp_path / str(steps), jobs({"steps": 1}, {"steps": steps, "eta": 0.5}, prompt="a", cfg_scale=3))
        return (tmp_path / str(steps) / "contact-sheet.jpg").read_bytes()

    assert sheet(2) != sheet(3)
    listed = manifest(tmp_path / "2")["pictures"]
    assert [entry["varied"] for entry in listed] == [{"steps": "1"}, {"steps": "2", "eta": "0.5"}]
    assert "<b>eta: 0.5</b>" in (tmp_path / "2/index.html").read_text()


def test_a_stopped_run_also_lists_the_earlier_pictures_that_it_had_not_come_to(tmp_path):
    farm(tmp_path, jobs("a", {"prompt": "b", "vary": "steps=1,2"}))
    with pytest.raises(NoWorker):
        farm(tmp_path, jobs("a", "new", {"prompt": "b", "vary": "steps=1,2"}), Painter(stop_after=0))
    listed = manifest(tmp_path)
    assert listed["unfinished"] and len(listed["grids"]) == 1
    assert [entry.get("varied") for entry in listed["pictures"]] == [None, {"steps": "1"}, {"steps": "2"}]
    assert "stopped before its end" in (tmp_path / "index.html").read_text()
    farm(tmp_path, jobs("a"))
    assert "unfinished" not in manifest(tmp_path)


def test_a_picture_is_listed_though_ctrl_c_came_as_it_was_being_recorded(tmp_path, monkeypatch):
    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Delivery, "_record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        farm(tmp_path, jobs("a", "b"))
    assert [entry["file"] for entry in manifest(tmp_path)["pictures"]] == ["00001-a.png"]
