"""YuNet against OpenCV's FaceDetectorYN, and each of Ultralytics' layouts.

SDNET_TEST_YUNET names YuNet's published file. SDNET_TEST_PHOTOS may name a folder of further photos to compare on.
"""

import io
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image, ImageDraw

from sdnet.files.errors import ModelError
from sdnet.pictures import read_picture
from sdnet.vision import yunet
from sdnet.vision.detectors import load_detector
from support.onnx_faces import LANDMARKS, RED, with_faces, write_fixed_yolo, write_yolo, write_yunet
from support.onnx_maps import write_detectors

FACES = [(32, 40, 72, 80), (150, 91, 206, 147)]


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    return write_yunet(tmp_path_factory.mktemp("yunet") / "yunet.onnx")


@pytest.fixture(scope="module")
def published():
    if not (path := os.environ.get("SDNET_TEST_YUNET")):
        pytest.skip("SDNET_TEST_YUNET does not name YuNet's file")
    return path


def boxes_of(found):
    return np.array(sorted(each.box for each in found)).reshape(-1, 4)


def compare_with_opencv(path, file):
    """Each reads the file in its own way. Returns the number of faces."""
    bgr = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
    detector = load_detector(path)
    rows = cv2.FaceDetectorYN.create(path, "", bgr.shape[1::-1], detector.confidence).detect(bgr)[1]
    rows = [] if rows is None else rows
    found = detector.detect(read_picture(file))
    assert len(found) == len(rows)
    for row in rows:
        face = min(found, key=lambda face: np.abs(face.box[:2] - row[:2]).sum())
        assert np.abs(np.subtract(face.box, [*row[:2], *(row[:2] + row[2:4])])).max() <= 2
        assert np.abs(face.landmarks.ravel() - row[4:14]).max() <= 2
        assert face.score == pytest.approx(row[14], abs=0.01)
    return len(found)


def stored(picture, orientation=1):
    """A JPEG that shows `picture` once it is turned as its EXIF data says."""
    undo = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    (picture.transpose(undo[orientation]) if orientation > 1 else picture).save(file, "JPEG", quality=95, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("fixed_side", [None, 64])
@pytest.mark.parametrize(("faces", "orientation"), [(FACES, 1), (FACES, 6), (FACES[:1], 8), ([], 1)])
def test_a_made_up_yunet_matches_opencv(tmp_path, fixed_side, faces, orientation):
    path = write_yunet(tmp_path / "yunet.onnx", fixed_side)
    assert compare_with_opencv(path, stored(with_faces((250, 190), faces), orientation)) == len(faces)


def test_windows_find_what_the_whole_picture_does(made_up, monkeypatch):
    faces = [(x, y, x + 40, y + 40) for x in range(10, 600, 117) for y in range(5, 400, 109)]
    picture = with_faces((650, 420), faces)
    monkeypatch.setattr(yunet, "LARGEST_FACE", 1000)
    whole = boxes_of(load_detector(made_up).detect(picture))
    monkeypatch.setattr(yunet, "WINDOW", 256)
    monkeypatch.setattr(yunet, "MARGIN", 64)
    assert len(whole) == len(faces)
    np.testing.assert_allclose(boxes_of(load_detector(made_up).detect(picture)), whole, atol=1e-3)


def test_a_face_beyond_the_networks_range_replaces_its_pieces(made_up, monkeypatch):
    monkeypatch.setattr(yunet, "LARGEST_FACE", 80)
    faces = [(24, 24, 56, 56), (216, 120, 384, 288)]
    found = load_detector(made_up).detect(with_faces((480, 360), faces))
    np.testing.assert_allclose(boxes_of(found), faces, atol=3)


def astronauts(columns, rows, side=512):
    one = Image.fromarray(skimage.data.astronaut()).resize((side, side))
    return Image.fromarray(np.tile(one, (rows, columns, 1)))


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_the_published_yunet_matches_opencv(published, orientation):
    photos = [(astronauts(1, 1), 1), (astronauts(4, 2, 450), 8), (Image.fromarray(skimage.data.camera()), 1)]
    photos += [(Image.fromarray(skimage.data.rocket()), 0), (Image.fromarray(skimage.data.coffee()), 0)]
    for picture, faces in photos:
        assert compare_with_opencv(published, stored(picture, orientation)) == faces
    folder = os.environ.get("SDNET_TEST_PHOTOS")
    for path in Path(folder).iterdir() if folder else ():
        compare_with_opencv(published, stored(read_picture(path), orientation))


@pytest.mark.parametrize("scale", [1, 4, 9, 20])
def test_the_published_yunet_finds_a_face_that_fills_the_frame(published, scale):
    head = astronauts(1, 1).crop((165, 50, 285, 190))
    [face] = load_detector(published).detect(head.resize((120 * scale, 140 * scale), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(np.divide(face.box, scale), (14, 14, 104, 125), atol=14)


@pytest.mark.parametrize("layout", ["v8", "v5", "end-to-end"])
@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
@pytest.mark.parametrize(("side", "named"), [(256, True), (None, True), (256, False)])
def test_each_layout_of_yolo_gives_boxes_in_the_picture(tmp_path, layout, task, side, named):
    face, hand = (62, 82, 158, 178), (322, 150, 402, 230)
    detector = load_detector(write_yolo(tmp_path / "yolo.onnx", layout, task, side, named))
    found = sorted(detector.detect(with_faces((512, 300), [face], [hand])), key=lambda each: each.box)
    assert [each.label for each in found] == (["face", "hand"] if named else ["0", "1"])
    np.testing.assert_allclose(boxes_of(found), [face, hand], atol=2)
    assert (found[0].mask is not None) == (task == "segment")
    if task == "pose":
        np.testing.assert_allclose(found[0].landmarks, LANDMARKS * 96 + (110, 130), atol=2)
    assert detector.detect(with_faces((300, 512), [])) == []


def test_a_segmentation_mask_has_the_objects_shape(tmp_path):
    picture = with_faces((256, 160), [])
    ImageDraw.Draw(picture).ellipse((100, 40, 170, 110), RED)
    [found] = load_detector(write_yolo(tmp_path / "yolo.onnx", task="segment")).detect(picture)
    shape = np.asarray(picture.crop(found.box).resize(found.mask.size))[..., 0] > 180
    assert 0.7 < shape.mean() < 0.95
    assert ((np.asarray(found.mask) > 0) == shape).mean() > 0.93


def test_confidence_and_input_size_are_followed(tmp_path):
    fixed = load_detector(write_fixed_yolo(tmp_path / "fixed.onnx", [(0, 0, 9, 9), (20, 20, 70, 40)]))
    picture = with_faces((128, 128), [])
    assert [each.box for each in fixed.detect(picture)] == [(0, 0, 18, 18), (40, 40, 128, 80)]
    assert len(fixed.detect(picture, confidence=0.895)) == 1
    free = load_detector(write_yolo(tmp_path / "free.onnx", side=None))
    group = with_faces((1024, 256), [(500, 100, 524, 124)])
    assert (len(free.detect(group, 0.8)), len(free.detect(group, 0.8, input_size=1024))) == (0, 1)


def test_other_networks_are_refused(tmp_path):
    for path in write_detectors(tmp_path).values():
        with pytest.raises(ModelError, match="is not a YuNet or YOLO detector"):
            load_detector(path)
