"""Properties of tiles and of the region that inpainting draws."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet.pictures.regions import region
from sdnet.tiles import Mosaic, TileGrid

SIZES = st.tuples(st.integers(1, 300), st.integers(1, 300))


@given(SIZES, st.integers(32, 128), st.integers(0, 8), st.sampled_from([1, 2, 4, 16]), st.booleans())
def test_tiles_give_the_picture_back_and_nothing_of_their_inner_margins(size, side, margin, multiple, shrink):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
    tiles = TileGrid.over(size, side, 2 * margin, multiple, shrink=shrink)
    mosaic = Mosaic(tiles, margin)
    for index in range(len(tiles)):
        box, tile = tiles.box(index), np.array(tiles.cut(picture, index))
        assert not any(length % multiple for length in box) and tile.shape[1::-1] == tiles.tile
        tile[:, : margin * (box[0] > 0)] = tile[: margin * (box[1] > 0)] = 0
        tile[:, tiles.tile[0] - margin * (box[2] < size[0]) :] = tile[tiles.tile[1] - margin * (box[3] < size[1]) :] = 0
        mosaic.add(index, Image.fromarray(tile))
    assert max(tiles.tile) <= side and mosaic.picture.tobytes() == picture.tobytes()


def test_tiles_that_differ_fade_into_each_other():
    tiles = TileGrid.over((160, 160), 96, 32, 8)
    mosaic = Mosaic(tiles)
    for index, grey in enumerate((0, 128, 128, 0)):
        mosaic.add(index, Image.new("RGB", tiles.tile, (grey,) * 3))
    values = np.asarray(mosaic.picture, int)
    assert values.max() == 128 and max(np.abs(np.diff(values, axis=axis)).max() for axis in (0, 1)) <= 5


@given(SIZES, SIZES, st.integers(0, 400), st.data())
def test_a_region_holds_the_mask_and_lies_within_the_picture(whole, size, padding, data):
    (left, right), (top, bottom) = (
        sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in whole
    )
    box = region((left, top, right, bottom), padding, whole, size)
    assert 0 <= box[0] <= left and 0 <= box[1] <= top and right <= box[2] <= whole[0] and bottom <= box[3] <= whole[1]
