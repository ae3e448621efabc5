"""The edges of a cut-out and of an outpainted picture."""

import numpy as np
from PIL import Image

from sdnet.pictures import Raster
from sdnet.pictures.cut_out import cut_out
from sdnet.pictures.outpainting import Extension


def test_a_soft_edge_loses_the_backgrounds_colour():
    alpha = np.clip((np.arange(960) - 476) / 8, 0, 1)[None, :, None].repeat(200, axis=0)
    subject, background = np.array([200, 30, 30]), np.array([20, 240, 20])
    blend = Raster(np.rint(alpha * subject + (1 - alpha) * background).astype(np.uint8), "RGB")
    values = cut_out(blend, Image.fromarray(np.rint(alpha[..., 0] * 255).astype(np.uint8))).values
    assert np.abs(blend.values[100, 480] - subject).max() > 100
    assert np.abs(values[:, 478:, :3] - subject).max() < 15


def test_transparency_that_was_there_stays():
    grey = Raster(np.array([[[9, 0], [9, 100], [9, 255]]], np.uint8), "LA")
    assert cut_out(grey, Image.new("L", (3, 1), 255)).values.tolist() == [[[0, 0], [9, 100], [9, 255]]]


def test_a_shift_in_the_drawn_colours_leaves_no_step():
    scene = np.linspace((40, 80, 200), (160, 120, 60), 240)[:, None].repeat(480, axis=1)
    extension = Extension(Image.fromarray(np.rint(scene[:, :240]).astype(np.uint8)), (480, 240), (120, 0), 16)
    shift = np.linspace(6, 18, 240)[:, None, None]
    drawn = Image.fromarray(np.rint(scene + shift).astype(np.uint8)).reduce(2)
    error = np.asarray(extension.joined(drawn)) - scene
    assert np.abs(np.diff(error, axis=1)).max() <= 2
    assert np.abs(error[:, 110:370]).max() <= 3 and np.abs(error).max() < shift.max() / 2
