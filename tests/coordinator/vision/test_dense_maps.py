"""Depth against transformers, and line art and mattes against their makers' recipes, on the same ONNX files."""

from types import SimpleNamespace

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from skimage import data
from transformers.models.dpt.image_processing_pil_dpt import DPTImageProcessorPil

from sdnet.files.errors import ModelError
from sdnet.vision.background import Matting
from sdnet.vision.depth import DepthEstimator
from sdnet.vision.lineart import LineartDetector
from sdnet.vision.pose import PoseEstimator
from support import onnx_maps
from support.onnx_maps import photo, write_constant

MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return onnx_maps.write_detectors(tmp_path_factory.mktemp("detectors"))


def run(path, planes):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: np.asarray(planes, np.float32)})[0]


def coffee(size):
    return Image.fromarray(data.coffee()).resize(size)


def difference(picture, expected):
    return np.abs(np.asarray(picture.convert("L"), float) - expected)


@pytest.mark.parametrize("size", [(600, 400), (300, 200), (700, 1100)])
def test_depth_is_what_transformers_makes_of_the_same_network(files, size):
    """The settings are those of Depth Anything V2's preprocessor_config.json."""
    processor = DPTImageProcessorPil(
        size={"height": 518, "width": 518},
        keep_aspect_ratio=True,
        ensure_multiple_of=14,
        image_mean=MEAN,
        image_std=DEVIATION,
    )
    picture = coffee(size)
    predicted = torch.from_numpy(run(files["depth_detector"], processor(picture, return_tensors="np").pixel_values))
    [result] = processor.post_process_depth_estimation(SimpleNamespace(predicted_depth=predicted), [size[::-1]])
    depth = result["predicted_depth"].numpy()
    expected = (depth - depth.min()) / np.ptp(depth) * 255
    levels = difference(DepthEstimator(files["depth_detector"]).map(picture), expected)
    assert levels.mean() < 0.4 and levels.max() < 2  # Pillow's cubic is a little softer than torch's


def test_a_depth_model_of_a_fixed_size_gives_nearly_the_same_map(files, tmp_path):
    picture = photo((600, 400))
    fixed = DepthEstimator(onnx_maps.write_depth(tmp_path / "fixed.onnx", (518, 518))).map(picture)
    free = DepthEstimator(files["depth_detector"]).map(picture)
    assert difference(fixed, np.asarray(free.convert("L"))).mean() < 3


@pytest.mark.parametrize(("size", "seen"), [((768, 512), (768, 512)), ((500, 300), (832, 512))])
def test_line_art_is_controlnets_with_white_lines(files, size, seen):
    picture = photo(size)
    pixels = cv2.resize(np.asarray(picture), seen, interpolation=cv2.INTER_LANCZOS4)
    paper = run(files["lineart_detector"], pixels.transpose(2, 0, 1)[None] / 255)[0, 0] * 255
    expected = 255 - cv2.resize(paper, size, interpolation=cv2.INTER_AREA)
    lines = LineartDetector(files["lineart_detector"]).map(picture)
    assert difference(lines, expected).mean() < 1
    assert size != seen or difference(lines, expected).max() <= 1
    assert lines.getpixel((size[0] * 3 // 10, size[1] // 2))[0] > 150 and np.median(lines) < 5


@pytest.mark.parametrize(
    "export", [{}, {"ends_in": "Sigmoid"}, {"size": ("height", "width")}, {"dtype": "float16", "ends_in": "Sigmoid"}]
)
def test_every_export_of_birefnet_gives_the_matte_of_its_makers_recipe(files, tmp_path, export):
    picture = coffee((600, 400))
    pixels = (np.asarray(picture.resize((1024, 1024), Image.Resampling.BILINEAR)) / 255 - MEAN) / DEVIATION
    logits = torch.from_numpy(run(files["background_detector"], pixels.transpose(2, 0, 1)[None]))
    expected = np.asarray(Image.fromarray(logits.sigmoid()[0, 0].mul(255).byte().numpy()).resize(picture.size))
    alpha = Matting(onnx_maps.write_background(tmp_path / "export.onnx", **export)).alpha(picture)
    assert alpha.mode == "L" and alpha.getextrema() == (0, 255)
    assert difference(alpha, expected).max() <= 2


def test_an_export_with_a_fixed_output_serves_an_upright_picture(tmp_path):
    """Tracing transformers' model fixes the size of its output, although its input is free."""
    nearness = np.linspace(0, 5, 518)[None, :, None].repeat(784, axis=2)
    path = write_constant(tmp_path / "traced.onnx", (1, 3, 756, 518), predicted_depth=nearness)
    depth = DepthEstimator(path).map(photo((208, 304)))
    assert (depth.getpixel((100, 0)), depth.getpixel((100, 303))) == ((0, 0, 0), (255, 255, 255))


def test_the_finest_of_several_outputs_is_the_matte(tmp_path):
    outputs = {"coarse": np.full((1, 1, 8, 8), -9.0), "fine": np.full((1, 1, 64, 64), 900.0)}
    path = write_constant(tmp_path / "all.onnx", (1, 3, 64, 64), **outputs)
    assert Matting(path).alpha(photo()).getextrema() == (255, 255)


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (5, 900)])
def test_a_picture_of_any_shape_gets_a_map_of_that_shape(files, size):
    picture = Image.new("RGB", size, "red")
    maps = [DepthEstimator(files["depth_detector"]).map, LineartDetector(files["lineart_detector"]).map]
    maps += [Matting(files["background_detector"]).alpha]
    assert {each(picture).size for each in maps} == {size}
    assert len(PoseEstimator(files["person_detector"], files["pose_detector"]).skeletons(picture)) <= 1


def test_a_network_of_another_kind_or_with_broken_values_is_refused(files, tmp_path):
    for other in ("person_detector", "pose_detector"):
        with pytest.raises(ModelError, match="is not a depth model: it gives an array of shape"):
            DepthEstimator(files[other]).map(photo())
    broken = write_constant(tmp_path / "broken.onnx", (1, 3, 8, 8), output=np.full((1, 1, 8, 8), np.nan))
    with pytest.raises(ModelError, match="not numbers"):
        Matting(broken).alpha(photo())
