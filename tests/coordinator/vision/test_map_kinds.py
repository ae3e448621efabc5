"""Ready maps and photos are told apart, also after they have been saved and resized."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage
from skimage import data

from sdnet.pictures import canny
from sdnet.pictures.reading import read_picture
from sdnet.vision.map_kinds import kind_of_map
from sdnet.vision.pose import PoseEstimator
from support import onnx_maps


def rgb(pixels):
    return Image.fromarray(pixels).convert("RGB")


def saved(picture, **settings):
    file = io.BytesIO()
    picture.save(file, **settings)
    return read_picture(file.getvalue())


def kinds_of(picture):
    """The kinds of the picture, of a poor JPEG of it, and of a smaller and a larger copy."""
    copies = [saved(picture, format="JPEG", quality=70), *(ImageOps.scale(picture, scale) for scale in (0.6, 2))]
    return {kind_of_map(each) for each in (picture, *copies)}


@pytest.mark.parametrize("name", ["astronaut", "camera", "chelsea", "coffee", "rocket", "coins", "hubble_deep_field"])
def test_a_photo_is_no_map_in_colour_in_grey_or_in_the_dark(name):
    picture = rgb(getattr(data, name)())
    assert kinds_of(picture) == {None}
    assert kind_of_map(picture.convert("L").convert("RGB")) is None
    assert kind_of_map(picture.point(lambda level: level // 6)) is None


@pytest.mark.parametrize("size", [(512, 512), (832, 1216)])
def test_sdnets_own_pose_map_is_a_pose(tmp_path, size):
    files = onnx_maps.write_detectors(tmp_path)
    photo = onnx_maps.photo(size)
    assert kinds_of(PoseEstimator(files["person_detector"], files["pose_detector"]).map(photo)) == {"pose"}
    assert kind_of_map(photo) is None


def test_a_depth_map_of_16_bits_is_depth_as_it_was_measured_and_as_a_network_would_give_it():
    disparity = data.stereo_motorcycle()[2]
    is_hole = ~np.isfinite(disparity)
    levels = (np.where(is_hole, 0, disparity) / disparity[~is_hole].max() * 65535).astype(np.uint16)
    assert kind_of_map(saved(Image.fromarray(levels), format="PNG")) == "depth"
    filled = levels[tuple(ndimage.distance_transform_edt(is_hole, return_distances=False, return_indices=True))]
    without_spokes = ndimage.median_filter(filled, 7)
    assert kinds_of(saved(Image.fromarray(without_spokes), format="PNG")) == {"depth"}


@pytest.mark.parametrize("thickened", [1, 3])
def test_lines_are_lines_on_black_and_on_white(thickened):
    edges = canny(rgb(data.astronaut()), 200, 400)
    lines = edges.filter(ImageFilter.MaxFilter(thickened)) if thickened > 1 else edges
    assert kinds_of(lines) == kinds_of(ImageOps.invert(lines)) == {"lines"}


@given(st.integers(1, 900), st.integers(1, 4), st.sampled_from([0, 128, 255]), st.booleans())
def test_a_blank_picture_of_any_shape_is_left_alone(length, breadth, level, is_upright):
    size = (breadth, length) if is_upright else (length, breadth)
    assert kind_of_map(Image.new("RGB", size, (level,) * 3)) == "depth"
