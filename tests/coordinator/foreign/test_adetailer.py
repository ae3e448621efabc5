"""ADetailer's API fields and parameters, stable-diffusion.cpp's record of a repair, and ControlNet units."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet import Options, options_from_picture
from sdnet.foreign.adetailer import from_a1111, parameters_of
from sdnet.foreign.modules import MODULES, module_of_preprocess, preprocess_of_module
from sdnet.foreign.parameters import translate
from sdnet.options import OptionError
from sdnet.options.adetailer import AdArgs
from sdnet.pictures import Parameters, encode_picture

PLAIN = {"Steps": 20, "Sampler": "Euler", "CFG scale": 7, "Seed": 1, "Size": "512x768"}
GREY = Image.new("RGB", (64, 64), "grey")
# What a client sends that copies ADetailer's defaults.
DEFAULTS = {
    **{"ad_model": "face_yolov8n.pt", "ad_model_classes": "", "ad_tab_enable": True, "ad_prompt": "", "is_api": []},
    **{"ad_confidence": 0.3, "ad_mask_filter_method": "Area", "ad_mask_k": 0, "ad_mask_max_ratio": 1.0},
    **{"ad_dilate_erode": 4, "ad_mask_merge_invert": "None", "ad_mask_blur": 4, "ad_denoising_strength": 0.4},
    **{"ad_inpaint_only_masked": True, "ad_inpaint_only_masked_padding": 32, "ad_inpaint_width": 512},
    **{"ad_use_steps": False, "ad_steps": 28, "ad_use_cfg_scale": False, "ad_cfg_scale": 7.0, "ad_vae": None},
    **{"ad_use_checkpoint": False, "ad_checkpoint": "other", "ad_use_sampler": False, "ad_sampler": "DPM++ 2M Karras"},
    **{"ad_scheduler": "Use same scheduler", "ad_noise_multiplier": 1.2, "ad_clip_skip": 1, "ad_restore_face": False},
    **{"ad_controlnet_model": "None", "ad_controlnet_module": "inpaint_only", "ad_controlnet_weight": 0.5},
}


@pytest.mark.parametrize(
    ("fields", "args"),
    [
        ({}, ""),
        ({"ad_model": "yunet"}, "confidence=0.3,"),
        ({"ad_mask_k_largest": 2, "ad_mask_k": None}, "mask_k_largest=2,"),
        ({"ad_mask_k": 1, "ad_mask_filter_method": "Confidence"}, "mask_k_largest=1,mask_k_by=confidence,"),
        ({"ad_mask_merge_invert": "Merge and Invert"}, "mask_mode=merge_invert,"),
        ({"ad_inpaint_only_masked": False}, "inpaint_padding=65536,"),
        ({"ad_use_inpaint_width_height": True, "ad_inpaint_width": 644}, "inpaint_width=640,inpaint_height=512,"),
        (
            {"ad_use_steps": True, "ad_use_cfg_scale": True, "ad_use_clip_skip": True},
            "steps=28,cfg_scale=7,clip_skip=1,",
        ),
        ({"ad_use_sampler": True}, "sample_method=DPM++ 2M Karras,"),
        ({"ad_use_sampler": True, "ad_sampler": "Use same sampler", "ad_scheduler": "Karras"}, "scheduler=Karras,"),
        ({"ad_model": "yolov8x-worldv2.pt", "ad_model_classes": "cat,dog"}, "confidence=0.3,classes=cat+dog,"),
    ],
)
def test_only_what_is_switched_on_is_followed(fields, args):
    options = Options.from_dict(from_a1111(DEFAULTS | fields))
    assert options.ad_model == (DEFAULTS | fields)["ad_model"]
    assert AdArgs.parse(options.extra_ad_args) == AdArgs.parse(args + "denoising_strength=0.4")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ad_use_checkpoint": True}, r"lacks ad_checkpoint \(other\)"),
        ({"ad_use_noise_multiplier": True}, "lacks ad_noise_multiplier"),
        ({"ad_restore_face": True}, "lacks ad_restore_face"),
        ({"ad_controlnet_model": "Passthrough"}, "lacks ad_controlnet_model"),
        ({"ad_novelty": 3}, "lacks ad_novelty"),
        ({"ad_confidence": 30}, "ad_confidence must be a number from 0 to 1"),
    ],
)
def test_what_sdnet_lacks_is_refused_unless_the_unit_is_off(fields, cause):
    with pytest.raises(OptionError, match=cause):
        from_a1111(DEFAULTS | fields)
    assert from_a1111(DEFAULTS | fields | {"ad_tab_enable": False}) == {}
    assert from_a1111(DEFAULTS | fields | {"ad_model": "None"}) == {}


_JSON = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.lists(st.integers(), max_size=1)
)


@given(st.dictionaries(st.sampled_from(list(DEFAULTS)), _JSON, max_size=3))
def test_any_unit_gives_options_or_a_refusal(fields):
    try:
        options = Options.from_dict(from_a1111(DEFAULTS | fields))
    except OptionError as refusal:
        assert "ad_" in str(refusal) or "ad-" in str(refusal)
    else:
        assert bool(options.ad_model) == bool(options.extra_ad_args)


_ARGS = st.builds(
    AdArgs,
    **dict.fromkeys(("confidence", "denoising_strength"), st.sampled_from([0.0, 0.25, 1.0])),
    **dict.fromkeys(("inpaint_width", "inpaint_height"), st.sampled_from([64, 512])),
    **dict.fromkeys(("merge_masks", "invert_mask"), st.booleans()),
    **dict.fromkeys(("mask_k_largest", "x_offset", "dilate_erode", "mask_blur"), st.integers(0, 4)),
    **dict.fromkeys(("steps", "cfg_scale", "clip_skip"), st.none() | st.integers(1, 9)),
    mask_k_by=st.sampled_from(["area", "confidence"]),
    sort_by=st.sampled_from(["none", "area"]),
    classes=st.sampled_from(["", "hand+face"]),
    sample_method=st.sampled_from([None, "DPM++ 2M"]),
    scheduler=st.sampled_from([None, "karras"]),
)


@given(_ARGS, st.sampled_from([("", ""), (" 2nd", "-2")]))
def test_the_parameters_give_any_settings_back(args, endings):
    written = parameters_of("mine.onnx", 'a "face", [PROMPT]', "", args, endings[0])
    found = translate(Parameters.parse(str(Parameters("a cat", "", PLAIN | written))))
    assert AdArgs.parse(found.given["extra-ad-args" + endings[1]]) == args
    assert found.given["ad-prompt" + endings[1]] == 'a "face", [PROMPT]' and not found.unfollowed


def test_adetailer_draws_at_the_pictures_size_and_what_is_lacking_is_reported():
    settings = {"ADetailer model": "face_yolov8n.pt", "ADetailer confidence": "0.3", "ADetailer restore face": "True"}
    found = translate(Parameters.parse(str(Parameters("", "", PLAIN | settings | {"ADetailer version": "24.11.1"}))))
    expected = AdArgs(inpaint_width=512, inpaint_height=768, denoising_strength=0.4)
    assert AdArgs.parse(found.given["extra-ad-args"]) == expected
    assert found.unfollowed == ["ADetailer's ad_restore_face (True)"]


def test_sd_cpps_unquoted_settings_are_taken_from_its_json():
    repair = {"model": "mine.safetensors", "prompt": "a face, sharp", "extra_args": "confidence=0.5,steps=8"}
    text = (
        "a cat\nSteps: 20, Seed: 1, Size: 640x640, ADetailer model: mine.safetensors, ADetailer prompt: a face, sharp, "
        "ADetailer args: confidence=0.5,steps=8, RNG: cuda, Sampler: euler discrete, Version: stable-diffusion.cpp, "
        f"SDCPP: {json.dumps({'mode': 'img_gen', 'adetailer': repair})}"
    )
    found = translate(Parameters.parse(text))
    assert found.given["ad-prompt"] == "a face, sharp" and not found.unfollowed
    expected = AdArgs(confidence=0.5, steps=8, inpaint_width=512, inpaint_height=512)
    assert AdArgs.parse(found.given["extra-ad-args"]) == expected


def test_controlnet_units_are_followed_once_their_pictures_are_given(caplog):
    units = {
        "ControlNet 0": "Module: openpose_full, Model: ../pose [cab727d4], Weight: 0.8, Guidance End: 0.5",
        "ControlNet 1": "Module: canny, Model: edges, Threshold A: 50, Threshold B: 150, Control Mode: Balanced",
        "ControlNet 2": "Module: softedge_hed, Model: soft, Resize Mode: Just Resize",
    }
    picture = encode_picture(GREY, parameters=str(Parameters("a cat", "", PLAIN | units)))
    assert not options_from_picture(picture).controls and "give each one's picture as --control-image" in caplog.text
    pose, edges, soft = options_from_picture(picture, {"control-image": [GREY] * 3}).controls
    assert (pose.model, pose.image, pose.detector, pose.strength, pose.end) == (
        "pose [cab727d4]",
        GREY,
        "pose",
        0.8,
        0.5,
    )
    assert (edges.detector, edges.thresholds, soft.detector) == ("canny", (50, 150), "none")
    assert "ControlNet 2's Resize Mode (Just Resize), ControlNet 2's module (softedge_hed)" in caplog.text


def test_each_preprocessor_is_written_as_a_module_that_gives_it_back():
    assert all(preprocess_of_module(module_of_preprocess(kind)) == kind for kind in MODULES.values())
    assert (preprocess_of_module("Depth_Midas"), preprocess_of_module("openpose_faceonly")) == ("depth", None)
