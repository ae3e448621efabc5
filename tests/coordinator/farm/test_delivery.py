"""File types, names, and edited rows, over the engine that paints plain colours."""

import io
import os
import random
import shutil
from contextlib import suppress
from datetime import datetime

import pytest
from PIL import Image

from sdnet import Control, Options
from sdnet.cluster import NoWorker
from sdnet.farm import picture_names
from sdnet.farm.jobfile import read_jobs
from sdnet.farm.journal import Journal
from sdnet.farm.ownership import is_whole
from sdnet.library.marks import Verdict, changing_marks, content_id_of
from support.painter import Painter, farm, jobs, manifest, pictures


def named(name, prompt, **more):
    return {"output": name, "prompt": prompt, **more}


def files(folder):
    return [entry["file"] for entry in manifest(folder)["pictures"]]


def test_the_ending_or_the_format_decides_the_type_of_pictures_and_grids(tmp_path):
    rows = [named("a.JPG", "a"), named("b.jpeg", "b"), named("c.png", "c"), named("d.1", "d", vary="steps=1,2"), "e"]
    assert farm(tmp_path, jobs(*rows, output_format="webp")).tally.drawn == 6
    types = {name: Image.open(io.BytesIO(data)).format for name, data in pictures(tmp_path).items()}
    webp = dict.fromkeys(("d.1.webp", "d.1_2.webp", "d.1-grid.webp", "00007-e.webp"), "WEBP")
    assert types == {"a.JPG": "JPEG", "b.jpeg": "JPEG", "c.png": "PNG", **webp}
    assert not farm(tmp_path, jobs(*rows, output_format="webp")).asked


def test_another_quality_draws_only_lossy_files_again_and_with_their_seeds(tmp_path):
    rows = [named("a.jpg", "a"), named("b.png", "b")]
    first = farm(tmp_path, jobs(*rows, seed=-1))
    before = pictures(tmp_path)
    assert not farm(tmp_path, jobs(*rows, seed=-1, quality=95)).asked
    assert farm(tmp_path, jobs(*rows, seed=-1, quality=20)).asked == first.asked[:1]
    assert pictures(tmp_path)["earlier/a.v1.jpg"] == before["a.jpg"] != pictures(tmp_path)["a.jpg"]
    assert not farm(tmp_path, jobs(*rows, seed=-1)).asked and pictures(tmp_path).items() > before.items()


def test_another_type_is_converted_from_the_png(tmp_path):
    farm(tmp_path, jobs(named("a", "a"), "b"))
    before = pictures(tmp_path)
    for kind, suffix in (("jpeg", "jpg"), ("webp", "webp"), ("png", "png")):
        assert not farm(tmp_path, jobs(named("a", "a"), "b", output_format=kind)).asked
        delivered = [name for name in pictures(tmp_path) if "/" not in name]
        assert files(tmp_path) == [f"a.{suffix}", f"00002-b.{suffix}"] == sorted(delivered, reverse=True)
        assert Image.open(tmp_path / f"a.{suffix}").format == kind.upper()
    assert pictures(tmp_path).items() > before.items()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_file_is_whole_with_more_at_its_end_but_not_with_less(tmp_path, kind):
    Image.effect_noise((16, 16), 50).save(path := tmp_path / "picture", kind)
    data = path.read_bytes()
    for size in (*range(0, len(data), 7), len(data) - 1, len(data), len(data) + 7):
        path.write_bytes((data + b"trailer")[:size])
        assert is_whole(path) == (size >= len(data))


def test_the_date_and_a_random_seed_in_a_name_draw_nothing_again(tmp_path, monkeypatch):
    rows = [named("a-{date}", "a"), named("{seed}.jpg", "b", batch_count=2), named("{prompt}-{number:02}", "C c")]
    first = farm(tmp_path, jobs(*rows, seed=-1))
    before = files(tmp_path)
    assert before[1:] == [*(f"{seed}.jpg" for _, seed in first.asked[1:3]), "c-c-01.png"]

    class Later(datetime):
        now = classmethod(lambda cls: cls(2099, 1, 2))

    monkeypatch.setattr("sdnet.options.name_templates.datetime", Later)
    monkeypatch.setattr(picture_names, "datetime", Later)
    assert not farm(tmp_path, jobs(*rows, seed=-1)).asked and files(tmp_path) == before
    farm(tmp_path, jobs(named("a-{date}", "edited"), *rows[1:], seed=-1))
    assert files(tmp_path)[0] == "a-2099-01-02.png" and not (tmp_path / before[0]).exists()
    assert not farm(tmp_path, jobs(*rows, seed=-1)).asked and files(tmp_path) == before


def test_pictures_from_a_control_folder_are_named_after_their_inputs(tmp_path):
    (maps := tmp_path / "maps").mkdir()
    for name in ("sit.png", "run.jpg"):
        (maps / name).write_text(name)
    farm(tmp_path / "out", jobs("x", named("A", "y"), named("{input}.webp", "z"), controls=[Control("demo", maps)]))
    expected = ["00001-x-run.png", "00002-x-sit.png", "A-run.png", "A-sit.png", "run.webp", "sit.webp"]
    assert files(tmp_path / "out") == expected


def test_an_edit_takes_the_name_and_undoing_it_draws_nothing(tmp_path):
    seen = {}
    for prompt in ("one", "two", "three"):
        assert farm(tmp_path, jobs(named("A", prompt))).asked == [(prompt, 42)]
        seen[prompt] = pictures(tmp_path)["A.png"]
    assert not farm(tmp_path, jobs(named("A", "one"))).asked
    expected = {"A.png": seen["one"], "earlier/A.v2.png": seen["two"], "earlier/A.v3.png": seen["three"]}
    assert pictures(tmp_path) == expected and manifest(tmp_path)["pictures"][0]["prompt"] == "one"


def test_a_replacement_that_fails_leaves_the_picture_and_says_so(tmp_path):
    farm(tmp_path, jobs(named("A", "one", seed=7)))
    before = pictures(tmp_path)
    assert farm(tmp_path, jobs(named("A", "black"))).tally.failed == 1 and pictures(tmp_path) == before
    [entry] = manifest(tmp_path)["pictures"]
    assert (entry["file"], entry["prompt"], entry["seed"]) == ("A.png", "one", 7)
    assert "stays" in entry["error"] and "not finite" in entry["error"]


@pytest.mark.parametrize("content", ["retouched", "notes"])
def test_what_the_user_put_under_the_name_is_set_aside(tmp_path, content):
    farm(tmp_path, jobs(named("A", "one")))
    path = tmp_path / "A.png"
    path.write_text("notes") if content == "notes" else Image.new("RGB", (9, 9)).save(path)
    mine = path.read_bytes()
    assert farm(tmp_path, jobs(named("A", "one"))).tally.drawn == (content == "notes")
    farm(tmp_path, jobs(named("A", "two")))
    assert pictures(tmp_path)["earlier/A.v1.png"] == mine != path.read_bytes()


def test_rows_that_come_to_one_name_never_displace_each_other(tmp_path):
    old, new = named("{model}", "old", model="m"), named("{model}", "new", model="m")
    farm(tmp_path, jobs(old))
    first = pictures(tmp_path)
    farm(tmp_path, jobs(new, old))
    assert files(tmp_path) == ["m-2.png", "m.png"] and pictures(tmp_path).items() > first.items()
    assert not farm(tmp_path, jobs(new)).asked and pictures(tmp_path).items() > first.items()
    assert farm(tmp_path, jobs(new, old, steps=3)).tally.replaced == 2 and files(tmp_path) == ["m-2.png", "m.png"]


def test_a_row_that_is_put_before_its_namesake_takes_nothing_from_it(tmp_path):
    def run(*rows):
        (tmp_path / "jobs.csv").write_text("\n".join(("prompt,output", *rows)))
        return farm(tmp_path / "out", read_jobs(tmp_path / "jobs.csv", Options())).tally

    run("old,A.png")
    before = pictures(tmp_path / "out")
    assert run("new,A.png", "old,A.png").failed == 2 and pictures(tmp_path / "out") == before
    assert run("old,A.jpg", "old,A.png").drawn == 1 and pictures(tmp_path / "out").items() > before.items()


@pytest.mark.parametrize("links", [True, False], ids=["hard links", "FAT"])
@pytest.mark.parametrize("change", ["edit", "undo", "convert", "redo"])
def test_a_crash_at_any_step_of_a_replacement_loses_nothing(tmp_path, monkeypatch, change, links):
    """A copy of the folder is made before each step, which is what a kill there would leave."""

    def run(folder):
        row = named("A.jpg" if change == "convert" else "A.png", {"edit": "three", "undo": "one"}.get(change, "two"))
        return farm(folder, jobs(row), redo=change == "redo")

    def watched(step):
        def copy_first(*args, **more):
            crashes.append(shutil.copytree(out, tmp_path / str(len(crashes))))
            return step(*args, **more)

        return copy_first

    def no_link(*_):
        raise PermissionError

    out, crashes = tmp_path / "out", []
    for prompt in ("one", "two"):
        farm(out, jobs(named("A.png", prompt)))
    with changing_marks(out) as marks:
        marks.set_verdict("A.png", content_id_of(out / "A.png"), Verdict.REJECTED)
    before = set(pictures(out).values())
    monkeypatch.setattr("sdnet.farm.folder.write_contact_sheets", lambda *_: None)  # They take most of the time.
    if not links:
        monkeypatch.setattr(os, "link", no_link)
    with monkeypatch.context() as patch:
        for owner, step in ((os, "link"), (os, "replace"), (os, "unlink"), (Journal, "commit")):
            patch.setattr(owner, step, watched(getattr(owner, step)))
        run(out)
    assert len(crashes) > 8
    for crash in crashes:
        left = pictures(crash)
        assert before <= set(left.values()) and any(map(is_whole, crash.glob("A.*")))
        was_delivered = not before.issuperset(data for data in left.values() if data)
        assert len(run(crash).asked) == (change in ("edit", "redo") and not was_delivered)
        after = pictures(crash)
        assert after.keys() == pictures(out).keys() and before <= set(after.values())
        assert len(set(after.values())) == len(after) and not list(crash.rglob("*.partial"))


@pytest.mark.parametrize("seed", range(4))
def test_through_any_edits_marks_and_stops_no_picture_is_lost_and_no_kept_one_moves(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("sdnet.farm.folder.write_contact_sheets", lambda *_: None)
    chance = random.Random(seed)
    names = (None, "A", "A.jpg", "A_2", "B-{seed}", "{prompt}")
    more = ({}, {}, {"batch_count": 2}, {"seed": -1}, {"quality": 50}, {"vary": "steps=1,2"}, {"output_format": "webp"})
    rows, seen, kept = {}, set(), {}
    for _ in range(12):
        rows[chance.choice(names)] = {"prompt": chance.choice("abc"), **chance.choice(more)}
        if chance.random() < 0.3:
            rows.pop(chance.choice(names), None)
        asked = [row | {"output": name} for name, row in chance.sample(list(rows.items()), len(rows))]
        with suppress(NoWorker):
            farm(tmp_path, jobs(*asked), Painter(chance.choice((None, None, 1))), redo=chance.random() < 0.4)
        now = pictures(tmp_path)
        assert seen <= set(now.values()) and kept.items() <= now.items()
        seen = set(now.values())
        if unmarked := sorted(name for name in now.keys() - kept.keys() if "/" not in name):
            name, verdict = chance.choice(unmarked), chance.choice((Verdict.KEPT, *[Verdict.REJECTED] * 3))
            kept |= {name: now[name]} if verdict is Verdict.KEPT else {}
            with changing_marks(tmp_path) as marks:
                marks.set_verdict(name, content_id_of(tmp_path / name), verdict)
    assert not farm(tmp_path, jobs(*asked)).failures
    settled = pictures(tmp_path)
    assert not farm(tmp_path, jobs(*asked)).asked and pictures(tmp_path) == settled
    assert len(set(files(tmp_path))) == len(files(tmp_path)) and settled.keys() >= set(files(tmp_path))
