"""How requests become options, with no server."""

import base64
import io
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError

from sdnet import Options, Pipeline, SdnetError
from sdnet.families.interface import Defaults
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.pictures import encode_picture
from sdnet.server.inputs import decode
from sdnet.server.schemas import ControlUnit, Img2Img, Txt2Img
from sdnet.server.settings import Settings
from sdnet.server.translate import translate


def encoded(picture):
    return base64.b64encode(encode_picture(picture)).decode()


PHOTO = Image.new("RGB", (300, 200), "blue")
PHOTO.paste("red", (260, 20, 290, 40))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (260, 20, 290, 40))
INPAINT = {"init_images": [encoded(PHOTO)], "mask": encoded(MASK), "mask_blur": 0, "width": 64, "height": 64}


def order(kind, body, **defaults):
    base = Options(model="demo", **defaults)
    return translate(kind.model_validate(body), Settings(base, ModelsFolder(None)), lambda _: Defaults(128, None))


def prepared(body):
    with Pipeline(discover=False) as pipeline:
        return pipeline.prepare(order(Img2Img, body)).tasks[0].diffusion.inputs


def test_any_space_may_stand_in_base64():
    spaces = "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
    assert decode(f"c2Ru{spaces}ZXQ={spaces}", "mask") == b"sdnet"


def test_a_narrow_picture_with_no_size_keeps_its_shape():
    options = order(Img2Img, {"init_images": [encoded(Image.new("RGB", (2000, 250)))], "resize_mode": 1})
    assert (options.width, options.height) == (512, 64)


def test_a_size_that_is_given_is_not_rounded():
    options = order(Txt2Img, {"width": 300, "height": 150, "enable_hr": True, "hr_resize_x": 450})
    assert (options.width, options.height, options.hires_width, options.hires_height) == (300, 150, 450, 225)
    options = order(Img2Img, {"init_images": [encoded(PHOTO)], "width": 150})
    assert (options.width, options.height) == options.init_img.size == (150, 100)


def test_a_cut_out_of_one_colour_keeps_its_subject():
    cut_out = PHOTO.copy()
    cut_out.putalpha(MASK)
    mask = order(Img2Img, {"init_images": [encoded(PHOTO)], "mask": encoded(cut_out), "mask_blur": 0}).mask
    assert (mask.getpixel((270, 30)), mask.getpixel((10, 10))) == (0, 255)


def test_the_server_flags_are_defaults():
    options = order(Txt2Img, {"steps": 3}, steps=9, cfg_scale=2, negative_prompt="fog", width=256)
    assert (options.steps, options.cfg_scale, options.negative_prompt) == (3, 2, "fog")
    assert (options.width, options.height) == (256, 128)


def test_sampler_name_wins_over_sampler_index():
    assert order(Txt2Img, {"sampler_name": "Heun", "sampler_index": "LMS"}).sampling_method == "Heun"
    assert order(Txt2Img, {"sampler_index": "LMS"}).sampling_method == "LMS"


def test_a_camera_picture_is_drawn_upright_in_its_shape():
    exif = Image.Exif()
    exif[0x112] = 6
    file = io.BytesIO()
    PHOTO.save(file, "JPEG", exif=exif)
    options = order(
        Img2Img, {"init_images": ["data:image/jpeg;base64," + base64.encodebytes(file.getvalue()).decode()]}
    )
    assert (options.width, options.height) == (104, 152)


def test_only_masked_draws_a_square_around_the_mask_and_pastes_it_back():
    drawing = prepared(INPAINT | {"inpainting_fill": 1, "inpaint_full_res_padding": 17})
    red = np.asarray(drawing.start)[..., 0] > 127
    np.testing.assert_array_equal(red, np.asarray(drawing.mask) > 127)
    assert red.mean() == pytest.approx(30 * 20 / 57**2, abs=0.02)
    expected = PHOTO.copy()
    expected.paste("lime", (260, 20, 290, 40))
    assert drawing.region.paste(Image.new("RGB", (64, 64), "lime")) == expected


def test_fill_hides_what_was_masked():
    whole = {"inpaint_full_res": False, "width": 296, "height": 200}
    centres = [prepared(INPAINT | whole | {"inpainting_fill": fill}).start for fill in range(4)]
    spread, original, noise, grey = (picture.getpixel((271, 30)) for picture in centres)
    assert spread[2] > 200 and original == (255, 0, 0) and len({original, noise, grey}) == 3
    assert {picture.getpixel((10, 10)) for picture in centres} == {(0, 0, 255)}


def test_an_inverted_mask():
    mask = order(Img2Img, INPAINT | {"inpainting_mask_invert": 1, "inpaint_full_res": False}).mask
    assert mask.getpixel((0, 0)) == 255 and mask.getpixel((58, 9)) < 10


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"hr_checkpoint_name": "other"}, {"hr_checkpoint_name": "other", "enable_hr": True}),
        ({"hr_upscaler": "ESRGAN_4x"}, {"hr_upscaler": "ESRGAN_4x", "enable_hr": True}),
        ({"subseed": 5}, {"seed_resize_from_w": 64, "seed_resize_from_h": 64}),
        ({"script_args": [None] * 200}, {"script_name": "Prompt matrix"}),
        ({"script_name": "None", "script_args": {}}, {"script_name": "SD upscale"}),
        ({"styles": []}, {"styles": ["anime"]}),
        *(
            ({"alwayson_scripts": {name: {"args": off}}}, {"alwayson_scripts": {name: {"args": on}}})
            for name, off, on in [
                ("AnimateDiff", [{"enable": False}], [{"enable": True}]),
                ("ADetailer", [False, {"ad_model": "absent"}], [True, {"ad_model": "absent"}]),
                ("ADetailer", [{"ad_model": "None"}], [{"ad_model": "absent"}]),
                ("ControlNet", [{"module": "mlsd", "enabled": False}], [{"module": "mlsd", "model": "demo"}]),
                ("ControlNet", [{"model": "None"}], [{"module": "reference_only"}]),
            ]
        ),
    ],
)
def test_an_absent_feature_is_refused_only_when_switched_on(off, on):
    assert order(Txt2Img, off | {"seed": 1}) == order(Txt2Img, {"seed": 1})
    with pytest.raises(SdnetError):
        order(Txt2Img, on)


def with_units(*units, script="controlnet"):
    return {"alwayson_scripts": {script: {"args": list(units)}}}


@pytest.mark.parametrize(
    ("unit", "preprocess", "type"),
    [
        ({}, "auto", "auto"),
        ({"module": "None", "union_control_type": "Soft Edge"}, "none", "softedge"),
        ({"module": "depth_midas", "union_control_type": "Unknown"}, "depth", "auto"),
        ({"module": "lineart_realistic", "union_control_type": "Hard Edge"}, "lineart", "canny"),
        ({"module": "invert (from white bg & black line)"}, "none", "auto"),
    ],
)
def test_a_units_module_and_union_type(unit, preprocess, type):
    [control] = order(Txt2Img, with_units({"model": "demo", "image": encoded(PHOTO)} | unit)).controls
    assert (control.preprocess, control.type) == (preprocess, type)


@pytest.mark.parametrize(
    ("script", "arguments", "size", "anchor"),
    [
        ("Outpainting mk2", [], (576, 512), "138,156"),
        ("outpainting mk2", [None, 64, 16, "up,down", 1, 0.05], (300, 384), "0,92"),
        ("Poor man's outpainting", [32, 4, 0, ["left", "down"]], (384, 256), "84,0"),
    ],
)
def test_the_outpainting_scripts_give_a1111s_size(script, arguments, size, anchor):
    body = {"init_images": [encoded(PHOTO)], "width": 512, "height": 512}
    options = order(Img2Img, body | {"script_name": script, "script_args": arguments})
    assert options.outpaint and (options.width, options.height, options.outpaint_anchor) == (*size, anchor)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (with_units({"model": "demo", "union_control_type": "Blur"}), "union_control_type must be one of"),
        (with_units(*[{"ad_model": "yunet"}] * 3, script="ADetailer"), "2 ADetailer units"),
        (with_units({"ad_model": "yunet", "ad_restore_face": True}, script="ADetailer"), "ad_restore_face"),
        (with_units(*({"model": "ip-adapter", "weight": each} for each in range(5))), "4 IP-Adapters"),
        ({"script_name": "Outpainting mk2", "script_args": ["", 8, 8, []]}, "direction must hold"),
    ],
)
def test_what_an_extension_cannot_have_is_named(body, cause):
    with pytest.raises(SdnetError, match=cause):
        order(Img2Img, {"init_images": [encoded(PHOTO)]} | body)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 200)
    | st.floats()
    | st.sampled_from(["", "demo", "canny", "\0", 10**30]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["args", "image", "sd_vae"]), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.sampled_from([Txt2Img, Img2Img]), st.data())
def test_any_body_is_understood_or_refused_clearly(kind, data):
    def some_of(model):
        return data.draw(st.dictionaries(st.sampled_from(sorted(model.model_fields)), VALUES, max_size=2))

    unit = {"model": "demo", "image": INPAINT["mask"]} | some_of(ControlUnit)
    repairs = data.draw(st.lists(VALUES | st.fixed_dictionaries({"ad_model": VALUES, "ad_prompt": VALUES}), max_size=1))
    extensions = {"controlnet": {"args": [unit]}, "ADetailer": {"args": repairs}}
    body = INPAINT | {"enable_hr": True, "alwayson_scripts": extensions} | some_of(kind)
    with suppress(SdnetError, ValidationError):
        assert order(kind, body).model == "demo"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a1111_and_flat_model_folders(tmp_path):
    touch(tmp_path / "a1111", "Stable-diffusion/real/v1.5.ckpt", "VAE/ft.pt", "ESRGAN/4x.pth", "ControlNet/pose.pth")
    touch(
        tmp_path / "flat", "b.gguf", "sub/a.safetensors", "loras/ink.safetensors", "d/model_index.json", "d/unet/w.bin"
    )
    a1111, flat = ModelsFolder(tmp_path / "a1111"), ModelsFolder(tmp_path / "flat", "/elsewhere/b.safetensors")
    assert list(a1111.listing("model")) == ["real/v1.5", "demo"]
    assert list(a1111.listing("VAE")) == ["ft"] and list(a1111.listing("ControlNet")) == ["pose", "demo"]
    for title in ("real/v1.5", "real\\v1.5.ckpt [cc6cb27103]", "V1.5"):
        assert a1111.find("model", title) == str(tmp_path / "a1111/Stable-diffusion/real/v1.5.ckpt")
    assert list(flat.listing("model")) == ["b (default)", "b", "d", "sub/a", "demo"]
    assert flat.folder("LoRA") == tmp_path / "flat/loras"
