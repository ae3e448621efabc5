"""DWPose against rtmlib on the same ONNX files, and its drawing against OpenCV's."""

import colorsys
import math

import cv2
import numpy as np
import pytest
from PIL import Image
from rtmlib import YOLOX, RTMPose
from rtmlib.tools.pose_estimation.post_processings import convert_coco_to_openpose
from rtmlib.visualization.skeleton import openpose18
from skimage import data

from sdnet.files.errors import ModelError
from sdnet.vision.network import Network, NothingFound
from sdnet.vision.people import PersonDetector
from sdnet.vision.pose import PoseEstimator
from sdnet.vision.skeleton import Skeleton, draw_skeletons
from support import onnx_maps
from support.onnx_maps import photo, write_constant

TWO_PEOPLE = [(40, 50, 170, 330), (330, 90, 450, 350)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return onnx_maps.write_detectors(tmp_path_factory.mktemp("detectors"))


@pytest.fixture
def fed(monkeypatch):
    """The arrays that the networks have been given."""
    arrays = []
    run = Network.run
    monkeypatch.setattr(Network, "run", lambda network, x: arrays.append(x) or run(network, x))
    return arrays


def bgr(picture):
    return np.ascontiguousarray(np.asarray(picture)[..., ::-1])


def in_order(boxes):
    return boxes[np.lexsort(boxes.T)]


def points_of(skeleton):
    return np.concatenate([skeleton.body, skeleton.face, *skeleton.hands])


def without_feet(points):
    return np.delete(points, range(18, 24), axis=-2)


def peaks(places, scores):
    """The outputs of RTMPose for points at these shares of its crop."""
    outputs = {}
    for axis, name in enumerate(("simcc_x", "simcc_y")):
        bins = onnx_maps.BINS[axis]
        outputs[name] = np.zeros((1, len(places), bins), np.float32)
        outputs[name][0, range(len(places)), (places[:, axis] * bins).astype(int)] = scores
    return outputs


def test_yolox_and_rtmpose_get_the_pixels_that_rtmlib_gives_them(files, fed):
    """rtmlib gives BGR to both networks, and ControlNet's annotators RGB. sdnet gives each what it was trained on."""
    picture = Image.fromarray(data.astronaut()[20:420, 40:340])
    box = [60, 40, 220, 330]
    person = write_constant(
        files["person_detector"] + "2", (1, 3, 640, 640), dets=np.array([[[*box, 0.9 / 1.6]]]) * 1.6
    )
    PoseEstimator(person, files["pose_detector"]).skeletons(picture)
    padded, _ = YOLOX(files["person_detector"]).preprocess(bgr(picture))
    assert np.abs(fed[0][0].transpose(1, 2, 0) - padded).max() <= 1
    crop, _, _ = RTMPose(files["pose_detector"], (288, 384)).preprocess(np.asarray(picture), box)
    levels = np.abs(fed[1][0].transpose(1, 2, 0) - crop) * 58
    assert levels.mean() < 0.6 and levels.max() < 5  # OpenCV rounds places to a 32nd of a pixel


@pytest.mark.parametrize("seed", range(3))
def test_the_rows_of_yolox_become_rtmlibs_boxes(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = np.zeros((1, 8400, 85), np.float32)
    chosen = np.concatenate([random.integers(start, start + 400, 20) for start in (3000, 7000, 8000)])
    rows[0, chosen, :4] = random.uniform((0, 0, 1.5, 1.5), (1, 1, 2.5, 2.5), (60, 4))
    rows[0, chosen, 4:7] = random.uniform(0.3, 1, (60, 3))
    path = write_constant(tmp_path / "yolox.onnx", (1, 3, 640, 640), output=rows)
    picture = photo((900, 500))
    boxes, classes = YOLOX(path, det_mode="multiclass", score_thr=0.3)(bgr(picture))
    assert 10 < sum(classes == 0) < len(classes)
    np.testing.assert_allclose(in_order(PersonDetector(path).boxes(picture)), in_order(boxes[classes == 0]), atol=0.01)


def test_an_export_with_its_own_suppression_gives_rtmlibs_boxes(tmp_path):
    dets = np.array([[[10, 20, 110, 300, 0.9], [200, 30, 300, 280, 0.5], [0, 0, 50, 50, 0.2], [0, 0, 0, 0, 0]]])
    picture = photo((832, 500))
    path = write_constant(tmp_path / "people.onnx", (1, 3, 416, 416), dets=dets, labels=np.zeros((1, 4), int))
    np.testing.assert_allclose(PersonDetector(path).boxes(picture), YOLOX(path, (416, 416))(bgr(picture)))
    path = write_constant(tmp_path / "coco.onnx", (1, 3, 416, 416), dets=dets, labels=np.array([[16, 0, 0, 0]]))
    assert PersonDetector(path).boxes(picture).tolist() == [[400, 60, 600, 560]]


@pytest.mark.parametrize("enlarged", [1, 4])
def test_several_people_have_rtmlibs_points_in_openposes_order(files, enlarged):
    small = photo((500, 380), TWO_PEOPLE)
    picture = small.resize((500 * enlarged, 380 * enlarged), Image.Resampling.NEAREST)
    boxes = YOLOX(files["person_detector"])(bgr(picture))
    points, scores = RTMPose(files["pose_detector"], (288, 384), to_openpose=True)(np.asarray(picture), boxes)
    skeletons = PoseEstimator(files["person_detector"], files["pose_detector"]).skeletons(picture)
    assert len(skeletons) == len(points) == 2 and scores.min() > 0.3
    ours = sorted(map(points_of, skeletons), key=lambda each: each[0, 0])
    theirs = sorted(without_feet(points), key=lambda each: each[0, 0])
    np.testing.assert_allclose(ours, theirs, atol=enlarged)
    assert abs(ours[0][0, 0] - 105 * enlarged) < 2 * enlarged  # the nose is in the middle of the red box


def test_the_same_outputs_give_the_same_points_and_unsure_ones_are_left_out(files, tmp_path):
    random = np.random.default_rng(0)
    pose = write_constant(
        tmp_path / "pose.onnx", (1, 3, 384, 288), **peaks(random.uniform(size=(133, 2)), random.uniform(size=133))
    )
    picture = photo((300, 200), people=[])  # so both take the whole picture for the box
    points, scores = convert_coco_to_openpose(*RTMPose(pose, (288, 384))(np.asarray(picture)))
    expected = without_feet(np.where(scores[0, :, None] > 0.3, points[0], np.nan))
    [skeleton] = PoseEstimator(files["person_detector"], pose).skeletons(picture)
    assert 20 < np.isnan(expected[:, 0]).sum() < 60
    np.testing.assert_allclose(points_of(skeleton), expected, atol=0.001)


def test_nobody_is_found_in_an_empty_scene_or_in_a_few_stray_points(files, tmp_path):
    stray = write_constant(tmp_path / "x.onnx", (1, 3, 384, 288), **peaks(np.full((133, 2), 0.5), np.arange(133) < 5))
    for pose in (files["pose_detector"], stray):
        with pytest.raises(NothingFound, match="no person"):
            PoseEstimator(files["person_detector"], pose).map(photo(people=[]))


def test_a_model_of_the_body_alone_draws_no_face_and_no_hands(files, tmp_path):
    estimator = PoseEstimator(files["person_detector"], onnx_maps.write_pose(tmp_path / "body.onnx", 17))
    colours = {colour for _, colour in estimator.map(photo()).getcolors()}
    assert (153, 0, 0) in colours and (255, 255, 255) not in colours and (255, 76, 0) not in colours


def test_files_in_each_others_places_are_refused(files):
    with pytest.raises(ModelError, match=r"dw-ll_ucoco_384\.onnx is not a YOLOX person detector"):
        PoseEstimator(files["pose_detector"], files["pose_detector"]).map(photo())
    with pytest.raises(ModelError, match=r"yolox_l\.onnx is not a DWPose or RTMPose model"):
        PoseEstimator(files["person_detector"], files["person_detector"]).map(photo())


def drawn_with_opencv(skeleton, size, radius):
    """The OpenCV calls that ControlNet's annotator makes, with rtmlib's table of OpenPose's limbs and colours."""
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    joints = {joint["name"]: joint for joint in openpose18["keypoint_info"].values()}
    for number, limb in openpose18["skeleton_info"].items():
        start, end = (skeleton.body[joints[name]["id"]] for name in limb["link"])
        x, y = start - end
        centre = ((start + end) / 2).astype(int).tolist()
        axes = int(math.hypot(x, y) / 2), radius
        outline = cv2.ellipse2Poly(centre, axes, int(math.degrees(math.atan2(y, x))), 0, 360, 1)
        cv2.fillConvexPoly(canvas, outline, openpose18["keypoint_info"][number]["color"])  # limb N has joint N's
    canvas = (canvas * 0.6).astype(np.uint8)
    for joint in joints.values():
        cv2.circle(canvas, skeleton.body[joint["id"]].astype(int), radius, joint["color"], -1)
    for hand in skeleton.hands:
        fingers = [hand[[0, *range(first, first + 4)]].astype(int) for first in (1, 5, 9, 13, 17)]
        bones = [finger[joint : joint + 2] for finger in fingers for joint in range(4)]
        for number, bone in enumerate(bones):
            cv2.line(canvas, *bone, [255 * value for value in colorsys.hsv_to_rgb(number / 20, 1, 1)], 2)
        for point in hand.astype(int):
            cv2.circle(canvas, point, 4, (0, 0, 255), -1)
    for point in skeleton.face.astype(int):
        cv2.circle(canvas, point, 3, (255, 255, 255), -1)
    return canvas


@pytest.mark.parametrize(("size", "radius"), [((512, 768), 4), ((832, 1216), 12)])
def test_the_drawing_has_opencvs_shapes_and_colours(size, radius):
    """xinsir's ControlNets for SDXL were trained on limbs of three times the width."""
    coco = onnx_maps.standing_pose() * size * 0.9 + 20
    [points], _ = convert_coco_to_openpose(coco[None], np.ones((1, 133)))
    hands = tuple(hand[0] + (hand - hand[0]) * 1.5 for hand in (points[92:113], points[113:]))
    skeleton = Skeleton(points[:18], points[24:92], hands)
    ours = np.asarray(draw_skeletons([skeleton], size), int)
    theirs = drawn_with_opencv(skeleton, size, radius)
    both = ours.any(axis=2) & theirs.any(axis=2)
    assert both.sum() / (ours.any(axis=2) | theirs.any(axis=2)).sum() > 0.88
    assert np.mean(np.abs(ours - theirs)[both].max(axis=1) <= 1) > 0.98
    our_colours, their_colours = (np.unique(each[both], axis=0) for each in (ours, theirs))
    assert len(their_colours) > 50
    assert np.abs(our_colours[None] - their_colours[:, None]).max(axis=2).min(axis=1).max() <= 1


def test_a_large_map_is_a_small_one_enlarged(files):
    estimator = PoseEstimator(files["person_detector"], files["pose_detector"])
    picture = photo((1024, 1024))
    large = estimator.map(picture.resize((2048, 2048), Image.Resampling.NEAREST))
    assert np.asarray(large).mean() == pytest.approx(np.asarray(estimator.map(picture)).mean(), rel=0.08)
