import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdnet.pictures import PictureError, read_mask, read_metadata, read_picture
from support.pixels import swapped_profile

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))
REGION = np.zeros((24, 32), bool)
REGION[6:14, 8:20] = True


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def two_colours(inside, outside):
    return Image.fromarray(np.where(REGION[..., None], inside, outside).astype(np.uint8))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation(format, orientation, turns):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = saved(PHOTO, format, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_picture(data), np.rot90(PHOTO, turns))
    assert read_mask(data).size == read_picture(data).size
    assert read_picture(read_picture(data)) == read_picture(data)


def test_camera_jpeg_is_turned_and_bad_exif_ignored():
    exif = Image.Exif()
    exif[0x112] = 6
    assert read_picture(saved(PHOTO, "JPEG", exif=exif)).size == (24, 32)
    assert read_picture(saved(PHOTO, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")).size == (32, 24)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG"), ("RGB", "BMP"), ("LAB", "TIFF"), ("RGBA", "TGA")],
)
def test_colour_modes(mode, format):
    picture = read_picture(saved(Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode), format))
    assert picture.mode == "RGB" and picture.getpixel((8, 8)) == pytest.approx((204, 102, 51), abs=3)


@pytest.mark.parametrize(
    ("values", "format"),
    [(np.array([[0, 32896, 65535]], np.uint16), kind) for kind in ("PNG", "TIFF", "PPM")]
    + [(np.array([[0, 0.502, 1]], np.float32), "TIFF")],
)
def test_deep_greys_keep_their_range(values, format):
    data = saved(Image.fromarray(values), format)
    assert np.asarray(read_picture(data))[0, :, 0].tolist() == np.asarray(read_mask(data))[0].tolist() == [0, 128, 255]


def test_colour_profiles_apply_to_pictures_and_not_to_control_maps(caplog):
    red, swapped = Image.new("RGB", (4, 4), "red"), swapped_profile()
    assert read_picture(saved(red, icc_profile=swapped)).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)
    assert read_picture(saved(red, icc_profile=swapped), control=True) == red
    assert read_picture(saved(red, icc_profile=b"damaged")) == red
    assert "colour profile" in caplog.text


def test_transparency():
    pose, sketch = two_colours((255, 0, 0, 255), (9, 9, 9, 0)), two_colours((0, 0, 0, 255), (0, 0, 0, 0))
    assert read_picture(saved(pose)).getpixel((0, 0)) == (255, 255, 255)
    assert read_picture(saved(pose.quantize(2))).getpixel((0, 0)) == (255, 255, 255)
    assert read_picture(saved(pose), control=True).getpixel((0, 0)) == (0, 0, 0)
    assert read_picture(saved(sketch), control=True).getpixel((0, 0)) == (255, 255, 255)


MASKS = {
    "one bit": Image.fromarray(REGION),
    "white on black": two_colours((255, 255, 255, 255), (0, 0, 0, 255)),
    "red on black": two_colours((255, 0, 0), (0, 0, 0)),
    "palette": two_colours((255, 255, 255), (0, 0, 0)).quantize(2),
    "white strokes on a layer": two_colours((255, 255, 255, 255), (255, 255, 255, 0)),
    "black strokes on a layer": two_colours((0, 0, 0, 255), (0, 0, 0, 0)),
    "faint strokes on a layer": two_colours((255, 0, 0, 100), (0, 0, 0, 0)),
    "grey with alpha": two_colours((255, 255), (0, 0)),
    "a hole in a black sheet": two_colours((0, 0, 0, 0), (0, 0, 0, 255)),
    "a hole in the photograph": two_colours((0, 0, 0, 0), np.asarray(PHOTO.convert("RGBA"))),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks_as_editors_save_them(kind):
    np.testing.assert_array_equal(read_mask(saved(MASKS[kind])), REGION * 255)
    np.testing.assert_array_equal(read_mask(saved(MASKS[kind]), picture=PHOTO), REGION * 255)


def with_subject(colours):
    """A photo of a subject on magenta, and the subject cut out of it."""
    cut_out = Image.new("RGBA", (64, 64))
    for index, colour in enumerate(colours):
        cut_out.paste(colour, (16, 16 + 8 * index, 48, 48))
    return Image.alpha_composite(Image.new("RGBA", (64, 64), "magenta"), cut_out).convert("RGB"), cut_out


@pytest.mark.parametrize("colours", [["red"], ["red", "white"], ["black", "white"], ["red", "green", "blue"]], ids=str)
@pytest.mark.parametrize("scale", [1, 4])
def test_a_cut_out_of_the_picture_keeps_its_subject_whatever_its_colours(colours, scale):
    photo, cut_out = with_subject(colours)
    mask = read_mask(saved(cut_out), picture=photo.resize((64 * scale,) * 2, Image.Resampling.NEAREST))
    assert (mask.getpixel((32, 32)), mask.getpixel((2, 2))) == (0, 255)


def test_a_layer_that_may_be_strokes_or_a_cut_out_is_refused():
    with pytest.raises(PictureError, match="unclear whether it marks what to keep"):
        read_mask(with_subject(["red", "white"])[1], picture=Image.new("RGB", (64, 64), "magenta"))


def test_white_strokes_on_a_white_wall_are_strokes():
    mask = read_mask(with_subject(["white"])[1], picture=Image.new("RGB", (64, 64), "white"))
    assert (mask.getpixel((32, 32)), mask.getpixel((2, 2))) == (255, 0)


def huge_png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    small = saved(PHOTO)
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


BAD = {
    "is empty": b"",
    "damaged or cut short; copy": b"\0\0\0\x18ftypheic" + bytes(40),
    "SVG": b'<?xml version="1.0"?><svg/>',
    "not a picture": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    "cut short": saved(PHOTO)[:900],
    "scale it down": huge_png(13_000),
    "160,000,000": huge_png(100_000),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files_are_named(tmp_path, cause):
    (tmp_path / "in.png").write_bytes(BAD[cause])
    with pytest.raises(PictureError, match=f"the init image .*in.png .*{cause}"):
        read_picture(tmp_path / "in.png", "init image")


def test_missing_files_folders_and_empty_masks(tmp_path):
    with pytest.raises(PictureError, match="does not exist"):
        read_picture(tmp_path / "none.png")
    with pytest.raises(PictureError, match="cannot be read"):
        read_picture(tmp_path)
    with pytest.raises(PictureError, match="wholly transparent"):
        read_mask(Image.new("RGBA", (8, 8)))


@settings(max_examples=200)
@given(
    st.sampled_from([saved(PHOTO, format) for format in ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP")]),
    st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=4),
    st.integers(0, 4000),
)
def test_damaged_files_are_read_or_refused_clearly(data, changes, length):
    damaged = bytes(changes.get(index, byte) for index, byte in enumerate(data[:length]))
    with suppress(PictureError):
        assert read_picture(damaged, max_pixels=10**5).mode == "RGB"
    with suppress(PictureError):
        assert read_metadata(damaged, max_pixels=10**5).record is None
