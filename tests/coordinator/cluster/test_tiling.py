import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sdnet.runs import Blueprint, Tiling
from sdnet.tiles import TileGrid, run_in_tiles

sides, tiles = st.integers(1, 70), st.sampled_from([8, 16, 32])


def enlarge(x):
    return x.repeat(2, 1).repeat(2, 2)


@given(sides, sides, tiles)
def test_a_local_function_is_unchanged_by_tiles(rows, columns, tile):
    x, shapes, told = np.random.default_rng(0).standard_normal((1, rows, columns, 3), np.float32), set(), []

    def run(area):
        shapes.add(area.shape)
        return enlarge(area)

    np.testing.assert_allclose(run_in_tiles(run, x, tile, (1, 2), lambda *at: told.append(at)), enlarge(x), atol=1e-5)
    assert shapes == {(1, min(rows, tile), min(columns, tile), 3)}
    assert told[-1][0] == told[-1][1] == len(told)
    shrunk = run_in_tiles(lambda area: area[:, ::2, ::2], enlarge(x), tile, (2, 1), lambda *_: None)
    np.testing.assert_allclose(shrunk, x, atol=1e-5)


@given(sides, tiles)
def test_tiles_overlap_by_a_quarter(length, tile):
    begins = TileGrid.over((length, length), tile, tile // 4, 1, nearest=True).lefts
    assert begins[0] == 0 and begins[-1] == max(length - tile, 0)
    assert all(0 < gap <= tile * 3 // 4 for gap in np.diff(begins))


def test_tiles_that_disagree_leave_no_seam():
    levels = iter([0.0, 1.0])
    y = run_in_tiles(lambda area: enlarge(area) + next(levels), np.zeros((1, 16, 28, 1)), 16, (1, 2), lambda *_: None)
    assert (y[0, 0, 0], y[0, 0, -1]) == (0, 1)
    assert np.abs(np.diff(y[0, 0, :, 0])).max() < 0.13


def test_tiles_shrink_until_they_are_too_small():
    def sides(rows, asked):
        return [side for side, _ in Tiling(Blueprint(print), rows, 8, (1, 8), "", asked).tries("vae")]

    assert [sides(rows, True)[0] for rows in (256, 64, 33, 16, 8)] == [64, 32, 32, 8, None]
    assert sides(64, False) == [None, 32, 16, 8]
