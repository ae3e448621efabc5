"""`sdnet pick`, `sdnet redo` and `sdnet farm --redo`, over the engine that paints plain colours."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from sdnet import Options
from sdnet.cli.main import main
from sdnet.farm.journal import Journal
from sdnet.farm.row_expansion import picture_key
from sdnet.library.marks import JOURNAL
from support.painter import Painter, farm, jobs, manifest, pictures

OUT = Path("out")
RELEASES = Path(__file__).parents[2] / "releases"


@pytest.fixture(autouse=True)
def painter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    painter = Painter()
    monkeypatch.setattr("sdnet.cli.farm.LocalEngine", lambda **_: painter)
    return painter


@pytest.fixture
def sdnet(painter, caplog):
    """Runs a command, and returns the prompts and seeds that it drew."""

    def run(command, code=0):
        painter.asked.clear()
        caplog.clear()
        assert main(command.split()) == code
        return list(painter.asked)

    return run


def write(*rows, head="prompt,output"):
    Path("jobs.csv").write_text("\n".join((head, *rows)))


def listed(key):
    return [entry.get(key) for entry in manifest(OUT)["pictures"]]


def changed(before):
    return {name for name, _ in before.items() ^ pictures(OUT).items()}


FARM = "farm jobs.csv -o out"


def test_only_the_rejects_are_drawn_and_as_their_rows_are_now(sdnet, caplog, capsys):
    write("a,A.jpg", "b,B", "c,", "d,D")
    sdnet(FARM)
    before = pictures(OUT)
    sdnet("pick out --reject A out/B.png 00003-c")
    assert not sdnet(FARM) and "`sdnet redo out`" in caplog.text
    write("a,A.jpg", "mended,B", "mended too,", "edited,D", "new,E")
    drawn = sdnet("redo out --json")
    assert [prompt for prompt, _ in drawn] == ["a", "mended", "mended too"] and 42 not in dict(drawn).values()
    totals = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [totals[key] for key in ("drawn", "kept", "replaced", "rejects")] == [3, 1, 3, 0]
    earlier = {"earlier/A.v1.jpg": "A.jpg", "earlier/B.v1.png": "B.png", "earlier/00003-c.v1.png": "00003-c.png"}
    assert changed(before) == {*earlier, *earlier.values()}
    assert all(pictures(OUT)[aside] == before[name] for aside, name in earlier.items())
    assert list(zip(listed("prompt"), listed("seed"), strict=True)) == [*drawn, ("d", 42), ("new", None)]
    assert not sdnet("redo out") and "no picture is marked as rejected" in caplog.text
    assert sorted(sdnet(FARM)) == [("edited", 42), ("new", 42)] and not sdnet(FARM)
    (OUT / "A.jpg").unlink()
    assert sdnet(FARM) == drawn[:1]


def test_a_reject_that_is_named_after_its_prompt_can_be_mended(sdnet):
    write("a cat,{prompt}", "a dog,{prompt}")
    sdnet(FARM)
    sdnet("pick out --reject a-cat")
    write("a red cat,{prompt}", "a dog,{prompt}")
    sdnet("redo out")
    assert sorted(pictures(OUT)) == ["a-dog.png", "a-red-cat.png", "earlier/a-cat.v1.png"] and not sdnet(FARM)


def test_a_bad_row_fails_a_redo_only_if_it_may_be_a_rejects(sdnet, caplog):
    head = "prompt,output,steps"
    write("a,A,", "Total,,none", head=head)
    sdnet(FARM, 1)
    sdnet("pick out --reject A")
    assert len(sdnet("redo out")) == 1 and listed("error")[1]
    sdnet("pick out --reject A")
    write("a,A,many", "Total,,none", head=head)
    assert not sdnet("redo out", 2) and "line 2: --steps" in caplog.text and "not redone" in caplog.text


def test_a_kept_picture_outlasts_changes_until_its_mark_is_cleared(sdnet, caplog):
    write("a,A", "b,B", "c,C")
    sdnet(FARM)
    sdnet("pick out --keep A B")
    Image.new("RGB", (9, 9)).save(OUT / "B.png")
    before = pictures(OUT)
    assert sdnet(f"{FARM} --seed 7") == [("c", 7)] and caplog.text.count("sdnet pick out --clear") == 1
    assert listed("seed") == [42, 42, 7] and changed(before) == {"C.png", "earlier/C.v1.png"}
    sdnet("pick out --clear A B")
    assert sdnet(f"{FARM} --seed 7") == [("a", 7), ("b", 7)]


def test_a_picture_that_is_kept_while_its_replacement_is_drawn_stays(sdnet):
    class Overtaken(Painter):
        def draw(self, options):
            sdnet("pick out --keep A")
            return super().draw(options)

    farm(OUT, jobs({"prompt": "one", "output": "A"}))
    before = pictures(OUT)
    farm(OUT, jobs({"prompt": "two", "output": "A"}), Overtaken())
    assert changed(before) == {"earlier/A.v1.png"} and listed("verdict") == ["kept"]
    sdnet("pick out --clear A")
    assert not farm(OUT, jobs({"prompt": "two", "output": "A"})).asked and listed("prompt") == ["two"]


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("name", ["A", "A-{seed}"])
def test_one_can_go_back_to_an_earlier_picture(sdnet, name, is_running):
    write(f"a,{name}", "black,B")
    sdnet(FARM, 1)
    [(first, data)] = pictures(OUT).items()
    seeds = {42}
    for _ in range(2):
        sdnet(f"pick out --reject {listed('file')[0]}")
        [(_, seed)] = sdnet("redo out")
        assert listed("file")[0] == name.format(seed=seed) + ".png" and seed not in seeds
        seeds.add(seed)
    command = f"pick out --keep earlier/{Path(first).stem}.v1"
    if is_running:
        with Journal(OUT):
            sdnet(command)
        sdnet(FARM, 1)
    else:
        sdnet(command)
    assert listed("seed") == [42, None] and listed("verdict") == ["kept", None] and listed("error")[1]
    sdnet(f"pick out --clear {first}")
    assert sdnet(FARM, 1) == [("black", 42)] and pictures(OUT)[first] == data and len(pictures(OUT)) == 3


def test_a_picture_of_a_series_keeps_its_identity(sdnet, caplog):
    many = "{" + "|".join(map(str, range(999))) + "}"
    Image.new("RGB", (8, 8)).save("photo.png")
    rows = [
        {"prompt": many, "seed": -1, "batch_count": 2, "output": "W"},
        {"prompt": "v", "subseed_strength": 0.2, "batch_count": 2, "output": "V"},
        {"prompt": "g", "vary": "steps=1,2", "output": "G"},
        {"mode": "upscale", "init_img": "photo.png", "upscale_model": "Lanczos", "output": "U"},
    ]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first = sdnet("farm jobs.jsonl -o out")
    before, varied = pictures(OUT), listed("varied")
    sdnet("pick out --reject W_2 V_2 G_2 U")
    wild, variation, cell = sdnet("redo out")
    assert "U.png is not redone, since no seed changes it" in caplog.text
    assert wild[0] == first[1][0] and wild[1] != first[1][1] and listed("varied")[1]["seed"] == str(wild[1])
    assert variation == ("v", 42) and listed("varied")[3]["subseed"] != varied[3]["subseed"]
    assert cell[1] != 42 and changed(before) >= {"G_2.png", "G-grid.png", "earlier/G-grid.v1.png"}
    before = pictures(OUT)
    assert not sdnet("farm jobs.jsonl -o out") and not changed(before)


def test_pick_takes_what_a_glob_gives_and_marks_nothing_after_a_mistake(sdnet, capsys):
    write("a,house.png", "b,house.jpg", "c,Ёлка")
    sdnet(FARM)
    sdnet("pick out --reject ёлка hose.png house", 2)
    said = capsys.readouterr().err
    assert "did you mean house.png?" in said and "house.jpg or house.png" in said and not any(listed("verdict"))
    sdnet("pick out --keep ёлка --reject Ёлка.png", 2)
    sdnet("pick . --keep house.png", 2)
    sdnet(f"pick out --keep {' '.join(map(str, OUT.absolute().glob('*')))}")
    capsys.readouterr()
    sdnet("pick out --clear house.jpg --reject ёлка --json")
    marks = {"house.png": "kept", "Ёлка.png": "rejected"}
    assert json.loads(capsys.readouterr().out) == {"verdicts": marks, "unmarked": 1}
    assert listed("verdict") == ["kept", None, "rejected"]


def test_redo_repeats_the_last_good_command_from_anywhere(sdnet, monkeypatch, tmp_path):
    write("a,A")
    sdnet(f"{FARM} --format webp")
    sdnet(f"{FARM} --model absent", 2)
    sdnet("pick out --reject A")
    Path("other.txt").write_text("some other boat\n")
    sdnet("farm other.txt -o out --redo", 2)
    monkeypatch.chdir(OUT)
    assert len(sdnet("redo .")) == 1 and sorted(pictures(Path())) == ["A.webp", "earlier/A.v1.webp"]
    assert not any(os.fsencode(tmp_path) in path.read_bytes() for path in Path().iterdir() if path.is_file())


def test_redo_names_the_farm_command_where_it_cannot_repeat_it(sdnet, capsys):
    write("a,A")
    sdnet(FARM)
    shutil.copytree(OUT, "copy")
    reading, writing = os.pipe()
    os.write(writing, b"a boat")
    os.close(writing)
    sdnet(f"farm /dev/fd/{reading} -o piped")
    os.close(reading)
    shutil.rmtree(OUT)
    shutil.copytree("piped", OUT)
    for folder, cause in (("copy", "moved or copied"), ("piped", "pipe"), ("out", "moved or copied")):
        sdnet(f"redo {folder}", 2)
        said = capsys.readouterr().err
        assert cause in said and f"sdnet farm JOBS -o {folder} --redo" in said
    assert not sdnet("farm jobs.csv -o copy") and not sdnet("redo copy")


def test_an_unused_column_comes_back_and_draws_nothing(sdnet):
    for note in ("first", "second"):
        write(f"a,007,{note}", head="prompt,sku,note")
        assert len(sdnet(f"{FARM} --name {{sku}}.jpg")) == (note == "first")
        assert listed("columns") == [{"sku": "007", "note": note}] and listed("file") == ["007.jpg"]


def old_folder(release, *records):
    """A release's journal that holds these (prompt, name in the key, file), one from each run."""
    OUT.mkdir()
    shutil.copy(RELEASES / release / "farm" / JOURNAL, OUT)
    with closing(sqlite3.connect(OUT / JOURNAL)) as db, db:
        db.execute("DELETE FROM pictures")
        for number, (prompt, name, file) in enumerate(records, 1):
            values = (number, picture_key(Options(prompt=prompt), name), number, file)
            db.execute(
                "INSERT INTO pictures (id, request, run, file, seed, seconds) VALUES (?, ?, ?, ?, 42, 1)", values
            )
            Image.new("RGB", (8, 8), (60 * number, 0, 0)).save(OUT / file)
    return pictures(OUT)


@pytest.mark.parametrize("release", ["e26d022", "f0e39ad"])
class TestEarlierReleases:
    RECORDS = (("old", "A", "A.png"), ("x", "x.jpg", "x.jpg.png"), ("new", "A", "A-3.png"))

    def test_their_files_get_their_proper_names_and_nothing_is_drawn(self, sdnet, release):
        before = old_folder(release, *self.RECORDS)
        write("new,A", "x,x.jpg")
        assert not sdnet(FARM) and not sdnet(FARM) and listed("file") == ["A.png", "x.jpg"]
        after = pictures(OUT)
        converted = Image.open(OUT / "x.jpg")
        assert converted.format == "JPEG" and converted.getpixel((0, 0)) == pytest.approx((120, 0, 0), abs=2)
        del after["x.jpg"]
        moved = {"A.png": "A-3.png", "earlier/A.v1.png": "A.png", "earlier/x.jpg.v1.png": "x.jpg.png"}
        assert after == {name: before[old] for name, old in moved.items()}
        write("old,A", "x,x.jpg")
        assert not sdnet(FARM) and pictures(OUT)["A.png"] == before["A.png"]

    @pytest.mark.parametrize("prompt", ["new", "mended"])
    def test_their_pictures_can_be_redone_at_once(self, sdnet, release, prompt):
        before = old_folder(release, *self.RECORDS)
        write(f"{prompt},A", "x,x.jpg")
        sdnet("pick out --reject A-3 x.jpg")
        assert [drawn for drawn, _ in sdnet(f"{FARM} --redo")] == [prompt, "x"] and not sdnet(FARM)
        after = pictures(OUT)
        assert {name for name in after if "/" not in name} == {"A.png", "x.jpg"}
        assert {data for name, data in after.items() if "/" in name} == set(before.values())
