"""The farm in a folder that holds the user's files, and on a disk or journal that fails.

release1/ is the folder that release e26d022 left for the rows a, b and black.
"""

import errno
import json
import os
import shutil
import sqlite3
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from sdnet import SdnetError
from sdnet.cluster import NoWorker
from sdnet.farm import contact_sheets, delivery
from sdnet.library.marks import JOURNAL
from support.painter import Painter, farm, jobs

RELEASE_1 = Path(__file__).with_name("release1")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def test_the_users_files_outlast_any_number_of_runs(tmp_path, caplog):
    (tmp_path / "index.html").write_text("<!doctype html><title>my site</title>")
    (tmp_path / "manifest.json").write_text('{"version": 1, "pictures": ["holiday.jpg"]}')
    (tmp_path / ".manifest.json.partial").write_text("mine")
    for name in ("contact-sheet.jpg", "contact-sheet-2019.jpg", "sdnet-contact-sheet.jpg", "contact-sheet-2.jpg"):
        Image.new("RGB", (208, 240), "#1b1b1f").save(tmp_path / name)
    mine = contents(tmp_path)
    for rows in ("a", "ab", "a"):
        tally = farm(tmp_path, jobs(*rows)).tally
    assert contents(tmp_path).items() > mine.items() and (tmp_path / ".manifest.json.partial").read_text() == "mine"
    made = {"00001-a.png", "00002-b.png", "sdnet-index.html", "sdnet-manifest.json", "sdnet-2-contact-sheet.jpg"}
    made.add("manifest.csv")
    assert contents(tmp_path).keys() - mine.keys() == made
    assert len(json.loads(tally.manifest.read_text())["pictures"]) == 1
    assert caplog.text.count("index.html was not made by sdnet") == 1


def test_folders_and_links_under_the_farms_names_are_left_alone(tmp_path):
    (tmp_path / "manifest.json").mkdir()
    (tmp_path / ".0123456789abcdef.partial").mkdir()
    os.mkfifo(tmp_path / "contact-sheet.jpg")
    for name in ("index.html", "00001-a.png"):
        (tmp_path / name).symlink_to("elsewhere")
    assert farm(tmp_path, jobs("a")).tally.manifest.name == "sdnet-manifest.json"
    assert all((tmp_path / name).is_symlink() for name in ("index.html", "00001-a.png"))
    assert (tmp_path / "contact-sheet.jpg").is_fifo() and not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize("begun_by", ["release 1", "this release"])
def test_its_own_folder_is_resumed_in_place_and_a_kept_copy_stays(tmp_path, begun_by):
    if begun_by == "release 1":
        shutil.copytree(RELEASE_1, tmp_path, dirs_exist_ok=True)
    else:
        farm(tmp_path, jobs("a", "b", "black"))
    for name in ("contact-sheet-2.jpg", "contact-sheet-2019.jpg"):
        shutil.copy(tmp_path / "contact-sheet.jpg", tmp_path / name)
    before = contents(tmp_path)
    assert farm(tmp_path, jobs(*"abc")).asked == [("c", 42)]
    changed = {name for name, _ in contents(tmp_path).items() ^ before.items()}
    assert changed == {"00003-c.png", "manifest.json", "manifest.csv", "index.html", "contact-sheet.jpg"}


@pytest.mark.parametrize("kind", ["text", "PNG"])
def test_a_file_that_takes_a_reserved_name_is_neither_replaced_nor_counted(tmp_path, kind):
    with pytest.raises(NoWorker):
        farm(tmp_path, jobs({"prompt": "a", "output": "cover"}), Painter(stop_after=0))
    cover = tmp_path / "cover.png"
    cover.write_text("notes") if kind == "text" else Image.new("RGB", (8, 8), "red").save(cover)
    mine = cover.read_bytes()
    tallies = [farm(tmp_path, jobs({"prompt": "a", "output": "cover"})).tally for _ in range(2)]
    assert [(tally.drawn, tally.kept) for tally in tallies] == [(1, 0), (0, 1)] and cover.read_bytes() == mine
    assert json.loads(tallies[1].manifest.read_text())["pictures"][0]["file"] == "cover-1.png"


def test_a_row_that_meets_a_bug_or_a_name_that_the_disk_refuses_fails_alone(tmp_path, monkeypatch):
    class Buggy(Painter):
        def draw(self, options):
            if options.prompt == "raises":
                raise KeyError("bug")
            if options.prompt == "later":
                (future := Future()).set_exception(MemoryError())
                return future
            return super().draw(options)

    def picky(source, path, write=delivery._duplicate):
        if "ёлка" in path.name:
            raise OSError(errno.EILSEQ, "Invalid or incomplete multibyte or wide character")
        return write(source, path)

    monkeypatch.setattr(delivery, "_duplicate", picky)
    run = farm(tmp_path, jobs("a", "raises", "later", "ёлка", "b"), Buggy())
    causes = dict(run.failures)
    assert run.tally.drawn == 2 and "KeyError" in causes[2] and "memory" in causes[3] and "multibyte" in causes[4]


def test_the_rows_before_an_unreadable_part_are_finished(tmp_path):
    class Slow(Painter):
        def __init__(self):
            super().__init__()
            self._waiting = []

        def draw(self, options):
            self._waiting.append((Future(), super().draw(options)))
            return self._waiting[-1][0]

        def drain(self):
            for future, drawn in self._waiting:
                future.set_result(drawn.result())

    def rows():
        yield from jobs("a", "b")
        raise SdnetError("line 3 is not JSON")

    with pytest.raises(SdnetError, match="line 3"):
        farm(tmp_path, rows(), Slow())
    assert contents(tmp_path).keys() == {
        "00001-a.png",
        "00002-b.png",
        "manifest.json",
        "manifest.csv",
        "index.html",
        "contact-sheet.jpg",
    }


def test_a_disk_that_fills_at_the_end_is_named_and_the_next_run_finishes(tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SdnetError, match=r"the pictures are in .*No space left"):
        patch.setattr(contact_sheets, "write_atomically", full)
        farm(tmp_path, jobs("a"))
    assert farm(tmp_path, jobs("a")).tally.manifest.exists()


@pytest.mark.parametrize(
    "damage",
    ["workers = 'nonsense'", "workers = '7'", "seed = 'x'", "seconds = 'x'", "file = '../a.png'", "file = x'ff'"],
)
def test_a_journal_with_a_damaged_value_is_named(tmp_path, damage):
    farm(tmp_path / "out", jobs("a"))
    with closing(sqlite3.connect(tmp_path / "out" / JOURNAL)) as db, db:
        db.execute(f"UPDATE pictures SET {damage}")
    with pytest.raises(SdnetError, match=r"cannot read .*journal"):
        farm(tmp_path / "out", jobs("a"))
    assert not (tmp_path / "a.png").exists()
