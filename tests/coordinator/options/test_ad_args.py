from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.options import OptionError, Options
from sdnet.options.adetailer import READERS, AdArgs, is_face_model, read_ad_args

_VALUES = st.sampled_from(["0", "1", "-1", "0.25", "64", "1e-3", "true", "area", "merge-invert", "euler", "nan", ""])
_ENTRIES = st.builds("{}={}".format, st.sampled_from(list(READERS)), _VALUES)


def test_every_setting_has_a_key():
    assert {field.name for field in fields(AdArgs)} == READERS.keys() - {"mask_mode"}


def test_sd_cpps_spellings_and_unset_values_are_read():
    text = " Confidence = 0.5,nms_threshold=0.2,,steps=0,cfg_scale=-1,sort_by=left-to-right,mask_mode=merge_invert"
    expected = AdArgs(confidence=0.5, nms=0.2, sort_by="left_to_right", merge_masks=True, invert_mask=True)
    assert AdArgs.parse(text) == expected


def test_repeats_and_mappings_give_one_text_in_which_the_last_wins():
    repeated = Options(extra_ad_args=["steps=4,confidence=.5", "steps=8"])
    assert repeated == Options(extra_ad_args={"steps": 8, "confidence": 0.5})
    assert repeated.extra_ad_args == "confidence=0.5,steps=8"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("confidense=0.5", "no key 'confidense'; did you mean confidence"),
        ("confidence=0,5", "takes KEY=VALUE.* not '5'"),
        ("confidence=30", "confidence must be a number from 0 to 1"),
        ("input_size=500", "input_size must be a multiple of 32"),
        ("mask_min_ratio=0.5,mask_max_ratio=0.1", "which no face can meet"),
    ],
)
def test_a_refusal_names_the_key(text, cause):
    with pytest.raises(OptionError, match=f"--extra-ad-args .*{cause}"):
        Options(extra_ad_args=text)


@given(st.lists(_ENTRIES | st.text(max_size=8), max_size=3).map(",".join))
def test_any_text_is_refused_or_keeps_its_meaning(text):
    try:
        usual = read_ad_args(text)
    except ValueError:
        with pytest.raises(OptionError):
            Options(extra_ad_args=text)
    else:
        assert read_ad_args(usual) == usual
        assert AdArgs.parse(usual) == AdArgs.parse(text)


def test_yunet_stands_in_only_for_plain_face_models():
    assert all(map(is_face_model, ["face_yolov8n.pt", "face_yolov9c", "face_yolov8n_v2.pt", "mediapipe_face_full"]))
    assert not any(map(is_face_model, ["hand_yolov8n.pt", "mediapipe_face_mesh_eyes_only", "yunet", "surface.onnx"]))
