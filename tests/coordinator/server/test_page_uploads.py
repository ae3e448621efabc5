"""The store of the page's uploads, and the brush's strokes."""

import io
import os
import shutil
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from sdnet import pictures
from sdnet.server.gallery import NotFound
from sdnet.server.page_jobs import Stroke, paint
from sdnet.server.stripping import stripped
from sdnet.server.uploads import Uploads
from support.pixels import swapped_profile

FILES = [pictures.encode_picture(Image.new("L", (1, 1), shade)) for shade in range(4)]


@pytest.mark.parametrize("bound", [{"max_files": 3}, {"max_bytes": 3 * len(FILES[0])}])
def test_uploads_that_were_used_longest_ago_make_room(tmp_path, bound):
    uploads = Uploads(tmp_path, **bound)
    uploads.folder.mkdir()
    (uploads.folder / "notes.txt").write_text("not an upload")
    ids = [uploads.add(file, "a.png")["id"] for file in FILES[:3]]
    for age, id in enumerate(ids):
        os.utime(uploads.folder / id, (age, age))
    assert uploads.path(ids[0]).read_bytes() == FILES[0]
    newest = uploads.add(FILES[3], "b.png")["id"]
    assert set(os.listdir(uploads.folder)) == {ids[0], ids[2], newest, "notes.txt"}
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


def test_an_upload_is_not_the_first_to_go_after_the_clock_goes_back(tmp_path):
    ahead = [Uploads(tmp_path).add(file, "a.png")["id"] for file in FILES[:2]]
    for hours, id in enumerate(ahead, 1):
        os.utime(tmp_path / "v2" / id, (time.time() + 3600 * hours,) * 2)
    uploads = Uploads(tmp_path, max_files=2)
    newer = [uploads.add(file, "b.png")["id"] for file in FILES[2:]]
    assert set(os.listdir(uploads.folder)) == set(newer)


def test_the_uploads_that_f0e39ad_stored_become_private_and_lose_their_location(tmp_path):
    released = Path(__file__).parents[2] / "releases/f0e39ad-page/uploads"
    root = shutil.copytree(released, tmp_path / "uploads")
    root.chmod(0o755)
    Uploads(root).migrate(threading.Event())
    assert not os.listdir(root / "v1") and stat.S_IMODE(root.stat().st_mode) == 0o700
    assert any(ExifTags.IFD.GPSInfo in Image.open(old).getexif() for old in (released / "v1").iterdir())
    for old in (released / "v1").iterdir():
        new = root / "v2" / old.name
        assert stat.S_IMODE(new.stat().st_mode) == 0o600 and ExifTags.IFD.GPSInfo not in Image.open(new).getexif()
        assert pictures.read_picture(new) == pictures.read_picture(old)


SECRET = "12 Elm Street"
KINDS = [
    *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
    *(("PNG", mode) for mode in ("RGB", "RGBA", "P", "LA", "I;16")),
    *(("TIFF", mode) for mode in ("RGB", "RGBA", "CMYK", "I;16", "F")),
    *(("MPO", "RGB"), ("WEBP", "RGB"), ("WEBP", "RGBA"), ("AVIF", "RGB"), ("GIF", "RGBA"), ("JPEG2000", "RGB")),
]


@pytest.mark.parametrize(("format", "mode"), KINDS)
@settings(max_examples=6)
@given(orientation=st.integers(0, 9), progressive=st.booleans(), seed=st.integers(0, 99))
def test_an_upload_keeps_how_it_looks_and_nothing_else(format, mode, orientation, progressive, seed):
    picture = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 24, 4), np.uint8))
    picture = picture.convert("L").convert(mode) if mode in ("I;16", "F") else picture.convert(mode)
    exif, texts = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Artist: SECRET})
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: SECRET.encode()}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: b"ASCII\0\0\0" + SECRET.encode()}
    texts.add_text("Comment", SECRET)
    profile = swapped_profile()
    options = {"exif": exif.tobytes(), "xmp": SECRET.encode(), "comment": SECRET, "pnginfo": texts}
    options |= {"progressive": progressive, "icc_profile": profile if mode.startswith("RGB") else None}
    options |= {"save_all": True, "append_images": [picture.copy()]} if format == "MPO" else {}
    picture.save(file := io.BytesIO(), format, **options)
    data = file.getvalue() + SECRET.encode() * (format == "JPEG")  # where phones put a video

    kept = stripped(data)
    assert SECRET.encode() in data and SECRET.encode() not in kept
    assert set(Image.open(io.BytesIO(kept)).getexif()).isdisjoint([ExifTags.IFD.GPSInfo, ExifTags.Base.Artist])
    for how in ({"alpha": True}, {"control": True}):
        assert pictures.read_picture(kept, **how) == pictures.read_picture(data, **how)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_an_upload_keeps_the_parameters_that_its_upscaled_copy_repeats(format):
    text = "a red house é\nSteps: 20, Sampler: Euler, Seed: 1"
    data = pictures.encode_picture(Image.new("RGB", (8, 8)), format, parameters=text, record={"inputs": SECRET})
    assert pictures.read_metadata(stripped(data)) == (text, None)
