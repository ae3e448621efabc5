"""Labelled grids, and the lettering that they share with contact sheets."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, features

from sdnet.pictures import grid, lettering
from sdnet.pictures.grid import labelled_grid
from sdnet.pictures.lettering import Lettering, drawable

FONT = Lettering(16)


def headings(*counts):
    return [[f"axis {axis}: {value}" for value in range(count)] for axis, count in enumerate(counts)]


def plain(count, size=(128, 64)):
    return [Image.new("RGB", size, (255, 0, index)) for index in range(count)]


def box_of(picture, index):
    """Left, top, right and bottom of one of the plain pictures."""
    rows, columns = np.nonzero((np.asarray(picture) == (255, 0, index)).all(axis=-1))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def ink(line):
    picture = Image.new("L", (300, 30))
    FONT.draw(ImageDraw.Draw(picture), 2, 2, line, "white")
    return np.asarray(picture)


@settings(max_examples=12)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3) | st.tuples(st.integers(4, 9)))
def test_every_picture_is_there_whole_and_in_reading_order(counts):
    picture = labelled_grid(iter(plain(math.prod(counts))), headings(*counts))
    boxes = [box_of(picture, index) for index in range(math.prod(counts))]
    assert {(right - left, bottom - top) for left, top, right, bottom in boxes} == {(128, 64)}
    panel = boxes[: math.prod(counts[:2])]
    assert panel == sorted(panel, key=lambda box: (box[1], box[0]))
    assert len(counts) == 1 or len({box[0] for box in panel}) == counts[0]


def test_a_label_stands_by_its_own_column_or_row():
    def changed_by(axis):
        other = headings(3, 2)
        other[axis][1] = other[axis][1].replace("1", "7")
        return np.nonzero((np.asarray(labelled_grid(plain(6), other)) != np.asarray(picture)).any(axis=-1))

    picture = labelled_grid(plain(6), headings(3, 2))
    first, (left, top, right, bottom) = box_of(picture, 0), box_of(picture, 4)
    rows, columns = changed_by(0)
    assert rows.max() < first[1] and left < columns.min() < columns.max() < right
    rows, columns = changed_by(1)
    assert columns.max() < first[0] and top < rows.min() < rows.max() < bottom


def test_a_large_grid_is_scaled_to_the_limit_with_its_sizes_in_proportion(monkeypatch):
    monkeypatch.setattr(grid, "MAX_PIXELS", 400 * 400)
    picture = labelled_grid([plain(1, (800, 800))[0], plain(2, (400, 400))[1]], headings(2))
    large, small = (box[2] - box[0] for box in (box_of(picture, 0), box_of(picture, 1)))
    assert 0.8 < picture.width * picture.height / 400**2 <= 1 and large == pytest.approx(2 * small, abs=1)


def test_the_shipped_font_has_a_shape_for_each_letter_of_these_scripts():
    letters = "eéñßøłğệΩжёїשعა"
    assert {lettering.font_for(letter) for letter in letters} == {lettering.SHIPPED}
    assert len({ink(letter).tobytes() for letter in (*letters, "\U0010ffff")}) == len(letters) + 1


def test_what_no_font_can_draw_is_given_by_number():
    assert drawable("cafe\u0301\n\x1b\udce9\u202e\U0010fffd") == "café [U+001B][U+DCE9][U+10FFFD]"


def test_a_font_on_the_machine_fills_in_and_a_damaged_one_is_ignored(tmp_path):
    """Pillow's own font, which has no Cyrillic, stands in for the shipped one."""
    (tmp_path / "latin.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    (tmp_path / "fonts").mkdir()
    (tmp_path / "fonts/a.ttf").write_text("damaged")
    (tmp_path / "fonts/b.ttf").symlink_to(lettering.SHIPPED)
    script = "from sdnet.pictures import lettering; lettering.SHIPPED = 'latin.ttf'\n"
    script += "lettering._FOLDERS = lettering._FOLDERS[:1]\n"
    command = [sys.executable, "-c", script + r"print(lettering.font_for('\u0436'))"]
    found = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"XDG_DATA_HOME": str(tmp_path)}, text=True)
    assert found.strip() == str(tmp_path / "fonts/b.ttf")


@pytest.mark.skipif(not features.check("raqm"), reason="Pillow finds no FriBiDi library")
def test_hebrew_reads_from_the_right_and_arabic_is_joined():
    for word, leftmost in (("שלום", "ם"), ("a שלום 12", "a 12 ם")):
        part = slice(0, int(FONT.width(leftmost)))
        assert np.array_equal(ink(word)[:, part], ink(leftmost)[:, part])
    columns = np.nonzero(ink("ببب").any(axis=0))[0]
    assert (np.diff(columns) == 1).all() and FONT.width("ببب") < 2.5 * FONT.width("ب")


@pytest.mark.skipif(not features.check("raqm"), reason="Pillow finds no FriBiDi library")
def test_a_hebrew_line_starts_on_the_right_even_if_it_needs_two_fonts(monkeypatch, tmp_path):
    (tmp_path / "other.ttf").symlink_to(lettering.SHIPPED)
    monkeypatch.setattr(lettering, "font_for", lambda c: str(tmp_path / "other.ttf") if c == "ж" else lettering.SHIPPED)
    part = slice(0, int(FONT.width("ж")))
    assert np.array_equal(ink("שלום ж")[:, part], ink("ж")[:, part])


def test_without_raqm_labels_are_still_drawn_and_one_warning_says_what_to_install(monkeypatch, caplog):
    basic = ImageFont.truetype(lettering.SHIPPED, FONT.size, layout_engine=ImageFont.Layout.BASIC)
    monkeypatch.setattr(lettering, "font", lambda path, size: basic)
    lettering._warn_of_basic_layout.cache_clear()
    assert ink("café").any() and not caplog.messages
    assert ink("שלום").any() and ink("ببب").any()
    [message] = caplog.messages
    assert "install FriBiDi" in message


@settings(max_examples=30)
@given(st.text("aW é\u0301ж-שب1(\n", max_size=40), st.integers(40, 200), st.integers(1, 4))
def test_wrapped_lines_fit_and_lose_nothing_unless_they_say_so(text, width, most):
    lines = FONT.wrap(text, width, most)
    assert len(lines) <= most and all(FONT.width(line) <= width for line in lines)
    shown, whole = ("".join(each).replace(" ", "") for each in (lines, drawable(text)))
    assert whole.startswith(shown[:-1]) if shown.endswith("…") else shown == whole


def test_a_long_name_keeps_both_its_ends():
    line = FONT.shortened("00017-" + "a-red-house-" * 9 + "steps-20.png", 250)
    assert line.startswith("00017-a-red") and line.endswith("20.png") and "…" in line and FONT.width(line) <= 250
