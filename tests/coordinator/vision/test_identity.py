"""Aligning a face and reading its identity, against OpenCV and scikit-image as InsightFace uses them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.transform import SimilarityTransform

from sdnet import SdnetError
from sdnet.vision.detectors import load_detector
from sdnet.vision.identity import TEMPLATE, FaceAligner, FaceEncoder, aligned_face, face_crop, is_aligned, similarity
from sdnet.vision.network import NothingFound
from support.ip_adapters import their_crop, their_identity, write_arcface
from support.onnx_faces import RED, with_faces, write_yolo, write_yunet
from support.pixels import blotches

PHOTO = blotches(1, (300, 200))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8))


def landmarks_of(scale, angle, shift, seed=0):
    moved = SimilarityTransform(scale=scale, rotation=angle, translation=shift)
    return moved(TEMPLATE - 56 + np.random.default_rng(seed).normal(0, 3, (5, 2)))


@pytest.fixture(scope="module")
def yunet(tmp_path_factory):
    return write_yunet(tmp_path_factory.mktemp("faces") / "yunet.onnx")


@given(st.floats(0.1, 20), st.floats(-3.2, 3.2), st.floats(-500, 4000), st.booleans(), st.integers(0, 99))
def test_the_transform_is_that_of_scikit_image(scale, angle, shift, mirrored, seed):
    points = landmarks_of(scale, angle, (shift, 300), seed) * (-1 if mirrored else 1, 1)
    expected = SimilarityTransform.from_estimate(points, TEMPLATE).params[:2]
    assert np.allclose(similarity(points, TEMPLATE), expected, atol=1e-6)


@pytest.mark.parametrize("side", [112, 224, 256])
@pytest.mark.parametrize("pose", [(1, 0, (150, 100)), (0.3, 0.5, (10, 190)), (3, -2, (150, 100))])
def test_each_crop_is_that_of_opencv(side, pose):
    landmarks = landmarks_of(*pose)
    ours = np.asarray(face_crop(aligned_face(NOISE, landmarks), side), int)
    assert abs(ours - their_crop(NOISE, landmarks, side)).max() <= 1


def test_the_identity_is_the_normalised_embedding(tmp_path):
    arcface, landmarks = write_arcface(tmp_path / "arcface.onnx"), landmarks_of(1.2, 0.2, (140, 90))
    ours = FaceEncoder(arcface).identity(aligned_face(PHOTO, landmarks))
    assert np.allclose(ours, their_identity(arcface, PHOTO, landmarks), atol=1e-5)


def test_only_an_aligned_face_is_taken_for_one():
    face = aligned_face(PHOTO, landmarks_of(1, 0, (150, 100)))
    assert is_aligned(face)
    assert not any(map(is_aligned, (PHOTO.resize(face.size), face_crop(face, 256))))


def test_the_largest_face_is_used(yunet):
    photo = with_faces((320, 160), [(28, 36, 60, 68), (200, 40, 264, 104)])
    [large] = [face for face in load_detector(yunet).detect(photo) if face.box[0] > 100]
    assert FaceAligner(yunet).align(photo, "it") == aligned_face(photo, large.landmarks)


def test_a_tight_crop_is_aligned_with_black_around_it(yunet):
    crop = face_crop(FaceAligner(yunet).align(Image.new("RGB", (56, 56), RED), "it"), 112)
    left, _, right, _ = crop.getbbox()
    assert abs(left + right - 112) <= 4 and 90 <= right - left <= 110


def test_a_photo_without_a_face_and_files_of_other_kinds(yunet, tmp_path):
    with pytest.raises(NothingFound, match="no face was found in the beach"):
        FaceAligner(yunet).align(with_faces((128, 128), []), "the beach")
    with pytest.raises(SdnetError, match=r"yolo\.onnx does not find the eyes"):
        FaceAligner(write_yolo(tmp_path / "yolo.onnx")).align(with_faces((256, 256), [(40, 40, 88, 88)]), "it")
    for path, why in {
        yunet: "does not take a face of 112x112",
        write_arcface(tmp_path / "sface.onnx", width=128): "does not give one embedding of 512",
    }.items():
        with pytest.raises(SdnetError, match=f"is not an ArcFace face encoder: it {why}"):
            FaceEncoder(path)
