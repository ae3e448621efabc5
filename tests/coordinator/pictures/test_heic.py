"""HEIC and AVIF files, as phones and cameras save them."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sdnet.pictures import PictureError, read_mask, read_picture, read_raster
from sdnet.server.stripping import stripped
from support.phone_photos import DISPLAY_P3, PLACE, TOP, TOP_IN_SRGB, heic, iphone_photo, shows_the_photo


@pytest.fixture(scope="module")
def photo():
    return iphone_photo()


def centre(data):
    return np.array(read_picture(data).getpixel((32, 32)))


@pytest.mark.parametrize("bits", [8, 10])
def test_a_photo_is_read_upright_and_in_srgb(bits):
    data = iphone_photo(bits)
    assert b"grid" in data and b"irot" in data
    picture = read_picture(data)
    assert picture.size == (128, 192) and shows_the_photo(picture) and not picture.info
    assert read_raster(data).in_srgb() == picture
    assert read_picture(data[:8] + b"mif1" + data[12:]) == picture  # the brand that AVIF files may have too


def test_an_upload_loses_its_location(photo):
    kept = stripped(photo)
    assert PLACE in photo and PLACE not in kept and not Image.open(io.BytesIO(kept)).getexif()
    assert read_picture(kept) == read_picture(photo)


def test_colours_that_are_stated_by_code_points():
    plain = np.full((64, 64, 3), TOP)
    assert np.abs(centre(heic(plain)) - TOP).max() <= 2
    assert np.abs(centre(heic(plain, **DISPLAY_P3)) - TOP_IN_SRGB).max() <= 4


@pytest.mark.parametrize(("transfer", "grey_card", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_is_as_bright_as_an_ordinary_photo(transfer, grey_card, white):
    """The signal levels are those of ITU-R BT.2408."""

    def shown(level):
        values = np.full((64, 64, 3), round(level * 255))
        return centre(heic(values, 10, color_primaries=9, transfer_characteristics=transfer))[1]

    assert 95 < shown(grey_card) < 125 and 235 < shown(white) < shown(1) == 255


def test_a_mask_has_no_specks():
    region = np.zeros((64, 64, 3))
    region[10:31, 20:45] = 255
    assert np.array_equal(read_mask(heic(region)), region[..., 0])


def test_avif_is_read_upright_and_in_srgb(photo):
    file = Image.open(io.BytesIO(stripped(photo)))
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = file.transpose(Image.Transpose.ROTATE_90)
    on_its_side.save(avif := io.BytesIO(), "AVIF", exif=exif, icc_profile=file.info["icc_profile"], quality=95)
    assert shows_the_photo(read_picture(avif.getvalue()))


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
def test_a_photo_that_is_cut_short_is_refused(share):
    data = heic(np.random.default_rng(0).integers(0, 256, (128, 128, 3)))
    with pytest.raises(PictureError, match="damaged or cut short"):
        read_picture(data[: int(len(data) * share)])


def test_without_the_package_the_error_names_it(photo, tmp_path):
    (tmp_path / "IMG_0001.HEIC").write_bytes(photo)
    as_in_termux = "import sys; sys.modules['pillow_heif'] = None; from sdnet.cli.process import script; script()"
    command = [sys.executable, "-c", as_in_termux, "upscale", "IMG_0001.HEIC", "--upscale-model", "Lanczos"]
    ended = subprocess.run([*command, "--upscale-scale", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2 and "needs the Python package pillow-heif" in ended.stderr
