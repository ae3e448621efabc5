"""The batch and its journal, over an engine that paints each picture one colour from its prompt and seed."""

import errno
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet import SdnetError
from sdnet.cluster import NoWorker
from sdnet.farm import delivery
from sdnet.farm.batch import run_batch
from sdnet.farm.jobfile import BadRow
from sdnet.farm.journal import VERSION, Journal
from sdnet.library.marks import JOURNAL
from support.painter import Painter, farm, jobs, pictures


def test_a_finished_run_opens_no_engine(tmp_path):
    farm(tmp_path, jobs("A red house!", "../ёлка", "", "A red house!"))
    before = pictures(tmp_path)
    assert sorted(before) == ["00001-a-red-house.png", "00002-ёлка.png", "00003.png", "00004-a-red-house.png"]
    tally = run_batch(jobs("A red house!", "../ёлка", "", "A red house!", place="elsewhere"), tmp_path, None)
    assert (tally.drawn, tally.kept) == (0, 4) and pictures(tmp_path) == before


def test_an_edited_file_draws_only_what_changed(tmp_path):
    farm(tmp_path, jobs("a", "b", {"prompt": "c", "batch_count": 2}))
    before = pictures(tmp_path)
    edited = farm(tmp_path, jobs("new", {"prompt": "c", "batch_count": 3}, {"prompt": "b", "steps": 5}, "a"))
    assert edited.asked == [("new", 42), ("c", 44), ("b", 42)]
    assert pictures(tmp_path).items() > before.items()
    manifest = (tmp_path / "manifest.json").read_text()
    assert "00001-a.png" in manifest and "00002-b.png" not in manifest


def test_a_setting_of_the_machine_draws_nothing_again_but_another_folder_of_loras_does(tmp_path):
    """Stored journals were keyed in this way, so it must not change."""
    in_no_key = {"place": "desk", "split": "layers", "failover": False, "conv_direct": "on", "flash_attn": "off"}
    in_no_key |= {"wildcards_dir": "w", "models_dir": "m", "embed_inputs": True}
    in_keys = {"lora_model_dir": "l", "embd_dir": "e", "upscalers_dir": "u", "disable_image_metadata": True}
    farm(tmp_path, jobs("a"))
    assert not farm(tmp_path, jobs("a", **in_no_key)).asked
    for name, value in in_keys.items():
        assert farm(tmp_path, jobs("a", **{name: value})).asked, name


def test_all_negative_seeds_mean_the_same(tmp_path):
    farm(tmp_path, jobs("a", seed=-1))
    assert not farm(tmp_path, jobs("a", seed=-7)).asked


def test_an_input_picture_counts_by_its_content(tmp_path):
    def run(name, content):
        (tmp_path / name).write_bytes(content)
        return farm(tmp_path / "out", jobs("a", init_img=tmp_path / name)).tally.drawn

    assert [run("a.png", b"one"), run("moved.png", b"one"), run("a.png", b"other")] == [1, 0, 1]


def test_random_seeds_are_drawn_once(tmp_path):
    first = Painter(stop_after=2)
    with pytest.raises(NoWorker):
        farm(tmp_path, jobs(*"aaaa", seed=-1), first)
    second = farm(tmp_path, jobs(*"aaaa", seed=-1))
    assert second.asked[0] == ("a", first.interrupted.seed)
    assert len(set(first.asked + second.asked)) == len(pictures(tmp_path)) == 4


def test_missing_and_cut_files_are_drawn_again_and_leftovers_go(tmp_path):
    farm(tmp_path, jobs(*"abc", seed=-1))
    before = pictures(tmp_path)
    (tmp_path / "00001-a.png").unlink()
    (tmp_path / "00003-c.png").write_bytes(before["00003-c.png"][:40])
    (leftover := tmp_path / ".0123456789abcdef.partial").touch()
    assert [prompt for prompt, _ in farm(tmp_path, jobs(*"abc", seed=-1)).asked] == ["a", "c"]
    assert pictures(tmp_path) == before and not leftover.exists()


def test_no_file_is_overwritten(tmp_path):
    (tmp_path / "mine.png").write_bytes(b"precious")
    rows = [{"output": "mine.png"}, {"output": "two", "batch_count": 2}, {"output": "TWO_2"}]
    farm(tmp_path, jobs(*rows))
    assert sorted(pictures(tmp_path)) == ["TWO_2-4.png", "mine-1.png", "mine.png", "two.png", "two_2.png"]
    assert (tmp_path / "mine.png").read_bytes() == b"precious"


def test_bad_rows_are_told_by_line_and_tried_again(tmp_path):
    def rows():
        return [*jobs("a", "black", {"model": "absent"}, {"model": "absent", "seed": 1}, "b"), BadRow(9, "no such")]

    first = farm(tmp_path, rows())
    assert sorted(line for line, _ in first.failures) == [2, 3, 4, 9]
    assert (first.tally.drawn, len(first.asked)) == (2, 4)  # the absent model was looked for once
    assert "not finite" in json.dumps(json.loads((tmp_path / "manifest.json").read_text()))
    assert [prompt for prompt, _ in farm(tmp_path, rows()).asked] == ["black", ""]


def test_names_of_pictures_that_were_never_drawn_are_used_again(tmp_path):
    farm(tmp_path, jobs("a", "b", model="absent"))
    farm(tmp_path, jobs("a"))
    with pytest.raises(NoWorker):
        farm(tmp_path, jobs({"prompt": "old", "output": "cover"}), Painter(stop_after=0))
    farm(tmp_path, jobs({"prompt": "new", "output": "cover"}))
    assert sorted(pictures(tmp_path)) == ["00001-a.png", "cover.png"]


def test_a_run_that_draws_nothing_keeps_the_manifest(tmp_path):
    before = farm(tmp_path, jobs("a")).tally.manifest.read_bytes()
    assert farm(tmp_path, jobs("a", model="absent")).tally.manifest is None
    assert (tmp_path / "manifest.json").read_bytes() == before


def test_a_full_disk_stops_the_run(tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SdnetError, match=r"00001-a\.png: No space left"):
        patch.setattr(delivery, "write_atomically", full)
        farm(tmp_path, jobs(*"abcdefgh"))
    assert farm(tmp_path, jobs(*"abcdefgh")).tally.drawn == len(pictures(tmp_path)) == 8


def test_a_second_run_on_one_folder_is_refused(tmp_path):
    with Journal(tmp_path), pytest.raises(SdnetError, match="another `sdnet farm` is using"):
        farm(tmp_path, jobs("a"))


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(SdnetError, match="takes a folder"):
        farm(tmp_path / "out", jobs("a"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (f"PRAGMA user_version = {VERSION + 1}", "upgrade sdnet"),
        ("PRAGMA application_id = 7", "another"),
        (None, "read"),
    ],
)
def test_a_journal_that_is_not_ours_is_left_alone(tmp_path, damage, cause):
    farm(tmp_path, jobs("a"))
    if damage:
        with closing(sqlite3.connect(tmp_path / JOURNAL)) as db:
            db.execute(damage)
    else:
        (tmp_path / JOURNAL).write_bytes(b"not a database" * 100)
    before = (tmp_path / JOURNAL).read_bytes()
    with pytest.raises(SdnetError, match=cause):
        farm(tmp_path, jobs("a", "b"))
    assert (tmp_path / JOURNAL).read_bytes() == before


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.text("abc", max_size=5), st.none() | st.integers(0, 4)), max_size=4),
    st.text("abc", max_size=6),
)
def test_through_any_edits_and_stops_no_picture_is_drawn_twice(tmp_path_factory, earlier, final):
    folder, asked = tmp_path_factory.mktemp("farm"), []
    for prompts, stop_after in [*earlier, (final, None)]:
        painter = Painter(stop_after)
        try:
            farm(folder, jobs(*prompts, seed=-1), painter)
        except NoWorker:
            assert stop_after is not None
        asked += painter.asked
    assert painter.tally.drawn + painter.tally.kept == len(final)
    assert len(asked) == len(set(asked)) == len(pictures(folder))
    for letter in "abc":
        most = max(prompts.count(letter) for prompts, _ in [*earlier, (final, None)])
        assert final.count(letter) <= sum(prompt == letter for prompt, _ in asked) <= most
