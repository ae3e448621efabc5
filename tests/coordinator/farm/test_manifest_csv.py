"""The user's columns and the verdicts come back in the lists, and the CSV stays text and never costs anyone's notes."""

import csv
import json
import threading
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.cluster import NoWorker
from sdnet.farm.jobfile import read_jobs
from sdnet.farm.manifest import JobFile, ManifestEntry, listed_before, update_verdicts, write_manifest
from sdnet.farm.manifest_csv import as_cell
from sdnet.library.marks import Verdict, changing_marks, content_id_of
from sdnet.options import Options
from support.painter import Painter, farm

MUG = ManifestEntry(2, "a.jpg", "a mug", 2**63 - 1, ("desk",), 1.5, columns={"SKU": "00123", "Status": "<new>"})
GRID = ManifestEntry(2, "grid.png", "a mug", None, grid=True)
FAILED = ManifestEntry(3, None, "", None, error="no photo", columns={"SKU": "B7", "#size": "XL"})


def table(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def mark(folder, name, verdict):
    with changing_marks(folder) as marks:
        marks.set_verdict(name, content_id_of(folder / name), verdict)


def test_the_lists_hold_the_columns_and_follow_the_verdicts(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"a picture")
    write_manifest(tmp_path, [MUG, GRID, FAILED], unfinished=True, job_file=JobFile(tmp_path / "jobs.csv", ";"))
    assert list(listed_before(tmp_path)) == [MUG, FAILED, GRID]
    before = {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    assert before["manifest.csv"].startswith(b"\xef\xbb\xbf") and b"Status: &lt;new&gt;" in before["index.html"]

    mark(tmp_path, "a.jpg", Verdict.REJECTED)
    update_verdicts(tmp_path)
    assert table(tmp_path / "manifest.csv", ";") == [
        ["SKU", "Status", "#size", "file", "sdnet status", "verdict", "seed", "prompt", "varied", "error", "line"],
        ["'00123", "<new>", "", "a.jpg", "drawn", "rejected", "'9223372036854775807", "a mug", "", "", "2"],
        ["B7", "", "XL", "", "failed", "", "", "", "", "no photo", "3"],
    ]
    listed = json.loads((tmp_path / "manifest.json").read_text())["pictures"][0]
    assert (listed["columns"], listed["verdict"]) == (MUG.columns, "rejected")
    assert ">rejected<" in (tmp_path / "index.html").read_text()

    mark(tmp_path, "a.jpg", None)
    update_verdicts(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


def test_the_rows_that_an_interrupted_run_did_not_reach_keep_their_columns(tmp_path):
    def rows(text):
        (tmp_path / "jobs.csv").write_text(text)
        return read_jobs(tmp_path / "jobs.csv", Options(prompt="a {item}"), "{sku}")

    farm(tmp_path, rows("sku;item\nA;mug\nB;jug\n"))
    with pytest.raises(NoWorker):
        farm(tmp_path, rows("sku;item\nA;mug\nC;pot\nB;jug\n"), Painter(stop_after=0))
    listed = [row[:3] for row in table(tmp_path / "manifest.csv", ";")]
    assert listed == [["sku", "item", "file"], ["A", "mug", "A.png"], ["B", "jug", "B.png"]]


def test_a_verdict_that_is_given_while_the_farm_writes_is_not_lost(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"a picture")
    picking = threading.Thread(target=update_verdicts, args=[tmp_path])

    def entries():
        yield MUG
        mark(tmp_path, "a.jpg", Verdict.KEPT)
        picking.start()
        picking.join(0.1)
        yield FAILED

    write_manifest(tmp_path, entries())
    picking.join()
    assert [entry.verdict for entry in listed_before(tmp_path)] == [Verdict.KEPT, None]


@pytest.mark.parametrize("whose", ["the user's", "edited", "the job file"])
def test_only_its_own_unedited_csv_is_replaced(tmp_path, caplog, whose):
    path = tmp_path / "manifest.csv"
    if whose != "the user's":
        write_manifest(tmp_path, [MUG])
    if whose != "the job file":
        with open(path, "a") as file:
            file.write("a note\n")
    mine = path.read_bytes()
    for entries in ([MUG], [MUG, FAILED]):
        write_manifest(tmp_path, entries, job_file=JobFile(path if whose == "the job file" else tmp_path / "jobs"))
        update_verdicts(tmp_path)
    assert path.read_bytes() == mine and len(table(tmp_path / "sdnet-manifest.csv")) == 3
    assert caplog.text.count("so it is kept") == 1
    path.unlink()
    update_verdicts(tmp_path)
    assert [each.name for each in tmp_path.glob("*.csv")] == ["manifest.csv"]


def test_only_what_a_spreadsheet_would_change_is_marked():
    formulas = ["=1+1", " +1", "-a", "@SUM(A1)", "\ta", "\ra", "'a", "TRUE", "#N/A"]
    numbers = ["00123", "1E5", "4006381333931", "12,50", "1.10", "50%", "€5", "5 kr", "(1)", "1 1/2"]
    dates = ["3-4", "MARCH1", "Sept2", "1. Mai", "DEZ-1", "12:30", "4 pm", "2027-01-04T10:00Z"]
    assert all(as_cell(text) == f"'{text}" for text in formulas + numbers + dates)
    plain = ["", "0", "42", "4294967295", "MUG-001", "A1", "E5", "00123.jpg", "a 3-4 view", "May", "#size", "猫"]
    assert list(map(as_cell, plain)) == plain


@settings(max_examples=30)
@given(st.lists(st.text("=+-@\t\r\n '\",;01eé") | st.text(), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_any_cell_comes_back_and_none_is_a_formula(tmp_path, cells, delimiter):
    entries = [ManifestEntry(1, None, cell, None, columns={"=x": cell}) for cell in cells]
    write_manifest(tmp_path, entries, job_file=JobFile(tmp_path / "jobs.csv", delimiter))
    rows = table(tmp_path / "manifest.csv", delimiter)
    assert [row[0].removeprefix("'") for row in rows] == ["=x", *cells]
    assert not any(cell.startswith(tuple("=+-@\t\r")) for row in rows for cell in row)
    assert list(listed_before(tmp_path)) == entries


def test_memory_does_not_grow_with_the_entries(tmp_path):
    write_manifest(tmp_path, [MUG])
    tracemalloc.start()
    try:
        write_manifest(tmp_path, (ManifestEntry(1, "a.png", "a", 1, columns={"x": "a" * 4000}) for _ in range(1000)))
        update_verdicts(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "manifest.csv").stat().st_size / 4
    finally:
        tracemalloc.stop()
