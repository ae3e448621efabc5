"""What a notebook's kernel gets from the methods of IPython's display protocol."""

import base64
import io
import re

from PIL import Image

from sdnet import Options, Picture, Result
from sdnet.pipeline import notebook
from support.pixels import blotches


def result_of(images, grid=None):
    pictures = tuple(Picture(image, seed, "", None) for seed, image in enumerate(images))
    return Result(pictures, Options(init_img=bytes(100_000)), (), 0.0, 1.0, {}, grid and Picture(grid, 0, "", None))


def test_a_lone_picture_or_a_grid_is_shown_itself():
    one, grid = blotches(1), blotches(2)
    for result, shown in ((result_of([one]), one), (result_of([one, one], grid), grid)):
        assert Image.open(io.BytesIO(result._repr_mimebundle_()["image/png"])).tobytes() == shown.tobytes()
        assert len(repr(result)) < 100


def test_a_print_is_shown_smaller():
    [picture] = result_of([Image.new("RGBA", (4096, 64))]).pictures
    shown = Image.open(io.BytesIO(picture._repr_png_()))
    assert (shown.size, shown.mode, picture.image.size) == ((2048, 32), "RGBA", (4096, 64))


def test_a_batch_is_shown_as_thumbnails_whose_captions_stay_text():
    result = result_of([Image.new("RGB", (512, 16))] * (notebook.MOST_THUMBNAILS + 1))
    result.pictures[0].prompt = '"><script>'
    result.pictures[0].varied = {"prompt": "<b>"}
    html = result._repr_mimebundle_()["text/html"]
    sizes = [Image.open(io.BytesIO(base64.b64decode(data))).size for data in re.findall(r'base64,([^"]*)', html)]
    assert sizes == [(256, 8)] * 100 and "first 100 of 101" in html
    assert "<script" not in html and "<b>" not in html and "seed 99" in html
