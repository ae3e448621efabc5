"""The store of the page's uploads, and the brush's strokes."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet import pictures
from sdnet.server.gallery import NotFound
from sdnet.server.page_masks import Stroke, paint
from sdnet.server.uploads import Uploads

FILES = [pictures.encode_picture(Image.new("L", (1, 1), shade)) for shade in range(4)]


@pytest.mark.parametrize("bound", [{"max_files": 3}, {"max_bytes": 3 * len(FILES[0])}])
def test_uploads_that_were_used_longest_ago_make_room(tmp_path, bound):
    (tmp_path / "notes.txt").write_text("not an upload")
    uploads = Uploads(tmp_path, **bound)
    ids = [uploads.add(file, "a.png")["id"] for file in FILES[:3]]
    for age, id in enumerate(ids):
        os.utime(tmp_path / id, (age, age))
    assert uploads.path(ids[0]).read_bytes() == FILES[0]
    newest = uploads.add(FILES[3], "b.png")["id"]
    assert set(os.listdir(tmp_path)) == {ids[0], ids[2], newest, "notes.txt"}
    for name in (ids[1], "notes.txt"):
        with pytest.raises(NotFound, match="no longer has “a"):
            uploads.path(name, "a.png")


def test_what_is_no_picture_is_not_kept(tmp_path):
    with pytest.raises(pictures.PictureError, match="“cut” is damaged"):
        Uploads(tmp_path).add(FILES[0][:43], "cut")
    assert not os.listdir(tmp_path)


@given(st.lists(st.tuples(st.floats(-20, 80), st.floats(-20, 80)), min_size=1, max_size=4), st.floats(1, 40))
def test_a_stroke_covers_what_lies_within_half_its_width(points, width):
    mask = Image.new("L", (60, 60))
    paint(mask, [Stroke(width=width, points=points)])
    path = np.concatenate([np.linspace(a, b, 200) for a, b in zip(points, [*points[1:], points[-1]], strict=True)])
    rows, columns = np.mgrid[:60, :60] + 0.5
    distance = np.hypot(columns[..., None] - path[:, 0], rows[..., None] - path[:, 1]).min(axis=-1)
    painted = np.asarray(mask) == 255
    assert painted[distance < width / 2 - 2].all() and not painted[distance > width / 2 + 2].any()
    paint(mask, [Stroke(width=width, points=points, erase=True)])
    assert not mask.getbbox()
