"""Upscaling keeps a picture's depth, colour mode and profile, and leaves its transparent edges clean."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sdnet import Options, options_from_picture
from sdnet.pictures import Raster, encode_picture, read_metadata, read_raster
from sdnet.server.stripping import stripped
from support.pixels import blotches, swapped_profile
from support.upscalers import write_upscaler

COLOUR_TYPES = {"L": 0, "RGB": 2, "LA": 4, "RGBA": 6}


@pytest.fixture(scope="module", params=["Lanczos", "network"])
def enlarge(request, pipeline, tmp_path_factory):
    model = request.param
    if model == "network":
        model = write_upscaler(tmp_path_factory.mktemp("kinds") / "x2.safetensors", "compact", 2)
    options = Options(mode="upscale", upscale_model=model, upscale_tile_size=32, place="desk")
    return lambda source, **more: pipeline.generate(options.updated({"init_img": source, **more})).pictures[0]


def saved(picture, format="PNG", **settings):
    picture.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def deep_png(values, mode):
    """Written here, so that sdnet's reader and writer are not only checked against each other."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, COLOUR_TYPES[mode], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_tiff(values, order, compressed):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: values.shape[1], 257: values.shape[0], 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 256}
    tags |= {274: 6, 277: 3, 278: values.shape[0], 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags)) + entries
    return head.ljust(256, b"\0") + data


@pytest.mark.parametrize("mode", COLOUR_TYPES)
def test_sixteen_bits_are_read_and_written_exactly(mode):
    values = np.random.default_rng(0).integers(0, 65536, (9, 13, len(mode)), np.uint16)
    raster = read_raster(deep_png(values, mode))
    assert raster.mode == mode and np.array_equal(raster.values, values)
    png = encode_picture(raster, parameters="灯台", record={})
    assert np.array_equal(read_raster(png).values, values) and read_metadata(png) == ("灯台", {"version": 2})


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compressed", [False, True])
def test_a_scanners_tiff_is_read_upright_with_all_its_bits(order, compressed):
    values = np.random.default_rng(0).integers(0, 65536, (9, 13, 3), np.uint16)
    assert np.array_equal(read_raster(deep_tiff(values, order, compressed)).values, np.rot90(values, -1))


def test_a_tiff_that_is_given_to_the_page_keeps_all_its_bits():
    values = np.random.default_rng(0).integers(0, 65536, (9, 13, 3), np.uint16)
    assert np.array_equal(read_raster(stripped(deep_tiff(values, "<", True))).values, np.rot90(values, -1))


@pytest.mark.parametrize("mode", COLOUR_TYPES)
def test_a_fine_ramp_keeps_its_levels(enlarge, pipeline, mode):
    ramp = np.linspace(30000, 32000, 64).astype(np.uint16)[None, :, None]
    picture = enlarge(deep_png(np.tile(ramp, (24, 1, len(mode))), mode))
    raster = read_raster(picture.png())
    assert (raster.mode, raster.size, raster.is_deep) == (mode, (128, 48), True)
    assert all(len(np.unique(raster.values[24, :, channel])) >= 60 for channel in range(len(mode)))
    assert picture.image.mode == ("RGBA" if "A" in mode else "RGB")
    assert pipeline.generate(options_from_picture(picture.png()), place="desk").pictures[0].png() == picture.png()


@pytest.mark.parametrize(("mode", "result"), [("L", "L"), ("LA", "LA"), ("1", "L"), ("P", "RGB"), ("RGBA", "RGBA")])
def test_the_colour_mode_stays(enlarge, mode, result):
    picture = blotches(1, (40, 24)).convert(mode)
    if "A" in mode:
        picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    assert Image.open(io.BytesIO(enlarge(saved(picture)).png())).mode == result


def test_inks_stay_inks(enlarge, tmp_path, caplog):
    inks = Image.merge("CMYK", [*blotches(1, (40, 24)).split(), Image.linear_gradient("L").resize((40, 24))])
    inks.save(tmp_path / "print.tif")
    picture = enlarge(tmp_path / "print.tif", output=f"{tmp_path}/out/")
    with Image.open(tmp_path / "out/print.jpg") as result:
        assert result.mode == "CMYK" and not caplog.text
        assert all(
            np.corrcoef(np.ravel(a.reduce(2)), np.ravel(b))[0, 1] > 0.9
            for a, b in zip(result.split(), inks.split(), strict=True)
        )
    assert Image.open(io.BytesIO(picture.png())).mode == "RGB" and "PNG has no CMYK" in caplog.text


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_a_colour_profile_stays(enlarge, tmp_path, suffix):
    swapped = swapped_profile()
    picture = enlarge(saved(Image.new("RGB", (40, 24), (200, 30, 30)), icc_profile=swapped))
    with Image.open(picture.save(tmp_path / f"out.{suffix}")) as file:
        assert file.info["icc_profile"] == swapped and np.argmax(file.getpixel((40, 24))) == 0
    assert np.argmax(picture.image.getpixel((40, 24))) == 2


def test_what_hides_under_transparent_pixels_does_not_reach_the_edge(enlarge):
    inside = np.hypot(*(np.mgrid[:40, :40] - 19.5)) < 14
    colours = np.where(np.arange(40)[None, :, None] < 20, (240, 230, 200), (200, 220, 250)) * np.ones((40, 1, 1))

    def on_white(hidden):
        values = np.dstack([np.where(inside[..., None], colours, hidden), 255 * inside]).astype(np.uint8)
        large = enlarge(encode_picture(Raster(values, "RGBA"))).image
        return large, np.asarray(Image.alpha_composite(Image.new("RGBA", large.size, "white"), large), int)

    # Over a picture with no transparency, the same colours simply go on.
    large, shown = on_white(0)
    whole = enlarge(Image.fromarray(colours.astype(np.uint8))).image
    whole.putalpha(large.getchannel("A"))
    expected = np.asarray(Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole), int)
    assert np.abs(shown - expected).max() <= 8 and np.array_equal(shown, on_white(255)[1])
