"""Maps, repairs, faces and backgrounds through the APIs and on the page, against one real server."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import webuiapi
from PIL import Image
from playwright.sync_api import expect

from sdnet.files.sources import DEMO_FOLDER
from sdnet.pictures import encode_picture
from sdnet.records.from_image import options_from_picture
from support import ip_adapters, onnx_faces, onnx_maps
from support.browser import on_a_phone
from support.hub import local_hub
from support.pixels import difference
from support.server import Server

SMALL = {"prompt": "a red house", "width": 64, "height": 64, "steps": 2, "seed": 1}
PERSON = onnx_maps.photo((96, 64))  # its subject is in the middle
FACE_BOX = (40, 24, 80, 64)
FACE = onnx_faces.with_faces((160, 96), [FACE_BOX])
FACEID = "ip-adapter-faceid_demo"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """It lacks the line art detector."""
    root = tmp_path_factory.mktemp("models")
    Path(onnx_maps.write_detectors(root / "detectors")["lineart_detector"]).rename(root.parent / "lineart.onnx")
    onnx_maps.write_background(root / "detectors/BiRefNet-general.onnx", (64, 64))
    onnx_faces.write_yunet(root / "detectors/yunet.onnx")
    onnx_faces.write_fixed_yolo(root / "adetailer/corner.onnx", [(8, 8, 24, 24)])
    ip_adapters.write_arcface(root / "detectors/w600k_r50.onnx")
    ip_adapters.write_for_demo(root / "ipadapter")
    ip_adapters.write_faceid(root / f"ipadapter/{FACEID}.safetensors", "demo")
    for name in ("openpose", "union"):
        shutil.copytree(Path(DEMO_FOLDER, "controlnet"), root / "ControlNet" / name)
    return root


@pytest.fixture(scope="module")
def server(models, worker, tmp_path_factory):
    flags = ("--models-dir", models, "--place", worker.name, "--type", "f32", "--steps", 2)
    with (
        pytest.MonkeyPatch.context() as patch,
        local_hub(patch, tmp_path_factory.mktemp("hub")),  # which the page asks about a missing detector
        Server(*flags, workers=[worker]) as running,
    ):
        yield running


@pytest.fixture(scope="module")
def api(server):
    return server.client(steps=2, sampler="Euler")


@pytest.fixture
def saved(tmp_path):
    def save(picture, name):
        picture.save(tmp_path / name)
        return tmp_path / name

    return save


def encoded(picture):
    return base64.b64encode(encode_picture(picture)).decode()


def drawn(server, route, body):
    answer = server.post(f"/sdapi/v1/{route}", body)
    assert answer.ok, answer.text
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in answer.json()["images"]]


def units(*given):
    return {"alwayson_scripts": {"controlnet": {"args": list(given)}}}


def only_changed_around(picture, original, box, margin=20):
    changed = difference(picture.convert("RGB"), original).reshape(original.height, original.width, -1).any(axis=-1)
    rows, columns = np.nonzero(changed)
    found = columns.min(), rows.min(), columns.max(), rows.max()
    return picture.size == original.size and np.abs(np.subtract(found, box)).max() <= margin


def is_cut_out(picture):
    alpha = picture.getchannel("A")
    return picture.size == PERSON.size and (alpha.getpixel((48, 32)), alpha.getpixel((5, 5))) == (255, 0)


def test_a_units_module_makes_the_map_which_is_returned_after_the_picture(api, server):
    request = SMALL | {"width": 96}
    unit = webuiapi.ControlNetUnit(PERSON, module="openpose_full", model="openpose")
    picture, pose = api.txt2img(**request, controlnet_units=[unit]).images
    assert not difference(pose, api.controlnet_detect([PERSON], "dw_openpose_full", 64).image).any()

    def same_as_that(**unit):
        return not difference(drawn(server, "txt2img", request | units({"model": "openpose"} | unit))[0], picture).any()

    assert same_as_that(image=encoded(PERSON))  # with no module, the photo is converted
    assert same_as_that(image=encoded(pose), module="none")
    assert not same_as_that(image=encoded(PERSON), module="none")
    quiet = {"model": "demo", "image": encoded(PERSON), "module": "depth_midas", "save_detected_map": False}
    assert len(drawn(server, "txt2img", SMALL | units(quiet))) == 1


def test_the_listings_of_the_extensions(api, server):
    assert {"openpose", "depth_anything_v2", "lineart_realistic", "ip-adapter_face_id"} < {
        *api.controlnet_module_list()
    }
    poses = server.get("/controlnet/control_types").json()["control_types"]["OpenPose"]
    assert poses["model_list"] == ["None", "openpose", "union"] and poses["default_option"] == "dw_openpose_full"
    assert api.has_adetailer and server.get("/adetailer/v1/version").json()["version"]
    assert sorted(server.get("/adetailer/v1/ad_model").json()["ad_model"]) == ["corner", "yunet"]


def test_adetailer_repairs_after_drawing_and_on_a_photo(api, server):
    repaired = api.txt2img(**SMALL, adetailer=[webuiapi.ADetailer("corner.pt", ad_dilate_erode=0, ad_mask_blur=0)])
    assert only_changed_around(repaired.image, api.txt2img(**SMALL).image, (8, 8, 24, 24), margin=2)

    usual = {"alwayson_scripts": {"ADetailer": {"args": [True, True, {"ad_model": "face_yolov8n.pt"}]}}}
    [photo] = drawn(server, "img2img", SMALL | usual | {"init_images": [encoded(FACE)]})
    assert only_changed_around(photo, FACE, FACE_BOX)
    assert drawn(server, "txt2img", SMALL | usual)[0].size == (64, 64)  # as SillyTavern sends it


def test_faceid_and_another_adapter_are_two_units(api):
    face = webuiapi.ControlNetUnit(FACE, module="ip-adapter_face_id", model=FACEID, weight=0.8)
    style = webuiapi.ControlNetUnit(PERSON, module="ip-adapter-auto", model="ip-adapter_demo")
    both, *alone = (api.txt2img(**SMALL, controlnet_units=each).image for each in ([face, style], [face], [style]))
    assert all(difference(both, each).any() for each in alone)


def test_backgrounds_and_outpainting(api, server):
    rembg = webuiapi.RemBGInterface(api).rembg
    assert is_cut_out(rembg(PERSON).image)
    assert not difference(rembg(PERSON, return_mask=True).image, rembg(PERSON).image.getchannel("A")).any()
    start = {"init_images": [encoded(PERSON)], "steps": 2}
    assert is_cut_out(drawn(server, "img2img", start | {"remove_background": True, "width": 64})[0])
    [behind] = drawn(server, "img2img", start | {"prompt": "a boat", "remove_background": "mask", "mask_blur": 0})
    assert not difference(behind, PERSON)[24:40, 40:56].any() and difference(behind, PERSON)[:, :16].any()

    wider = api.img2img([PERSON], script_name="Outpainting mk2", script_args=["", 32, 8, ["left"], 1, 0.05]).image
    assert wider.size == (128, 64) and not difference(wider.crop((32, 0, 128, 64)), PERSON)[:, 48:].any()
    answer = server.post("/v1/images/generations", {"prompt": "a red house", "background": "transparent", "seed": 1})
    assert Image.open(io.BytesIO(base64.b64decode(answer.json()["data"][0]["b64_json"]))).mode == "RGBA"


def test_detectors_are_named_through_the_listing_and_errors_name_no_folder(server, models):
    outside = models.parent / "lineart.onnx"
    for name in (str(outside), "../../lineart.onnx", "someone/detector"):
        for route, body in [
            ("/sdapi/v1/txt2img", {"alwayson_scripts": {"ADetailer": {"args": [{"ad_model": name}]}}}),
            ("/sdapi/v1/txt2img", {"face_encoder": name}),
            ("/sdapi/v1/txt2img", {"vary": [f"lineart-detector={name}"]}),
            ("/page/jobs", {"id": "path", "jobs": [{"ad-model-2": name}]}),
            ("/page/maps", {"of": "control", "job": {"lineart-detector": name}}),
        ]:
            answer = server.post(route, body)
            assert answer.status_code == 400 and "no detector" in answer.json()["detail"], (route, body)

    lines = {"controlnet_module": "lineart", "controlnet_input_images": [encoded(PERSON)]}
    detail = server.post("/controlnet/detect", lines).json()["detail"]
    assert "sdnet pull informative-drawings" in detail and str(models) not in detail
    assert server.post("/controlnet/detect", lines | {"controlnet_input_images": ["a"] * 17}).status_code == 422
    for route in ("/controlnet/detect", "/rembg", "/page/maps"):
        assert server.post(route, lines, headers={"Origin": "https://another.example"}).status_code == 403


def settings(picture):
    return options_from_picture(picture.filename)


def draws_again(user, picture):
    user.press(user.button("Clear the form"))
    user.act("Use settings")
    expect(user("#notes")).to_be_hidden()
    expect(user("#carried")).to_be_hidden()
    return not difference(user.draw()[0], picture).any()


def test_the_map_that_the_page_shows_is_the_one_that_is_drawn_with(user, server, saved):
    user.type("Prompt", SMALL["prompt"])
    for label, text in [("Width", "64"), ("Height", "64"), ("Seed", "1")]:
        user.type(label, text)
    user.open("control")
    user.press(user.button("Add a ControlNet"))
    user.pick("Network", "openpose")
    user.choose("Choose control pictures", saved(PERSON, "dancer.png"))
    expect(user(".map .status")).to_have_text("Pose, 64×64")
    expect(user(".union")).to_be_hidden()
    user.tab_to(".map .save")
    with user.page.expect_download() as download:
        user.page.keyboard.press("Enter")
    assert download.value.suggested_filename == "dancer-pose.png"
    [picture] = user.draw()
    ready = {"model": "openpose", "module": "none", "image": encoded(Image.open(download.value.path()))}
    assert not difference(picture, drawn(server, "txt2img", SMALL | units(ready))[0]).any()
    assert draws_again(user, picture)

    user.pick("Network", "union")
    expect(user.field("Union type")).to_be_visible()
    user.pick("The picture is", "a photo: make line art")
    expect(user(".map .status")).to_contain_text("Informative Drawings")
    user.press(user.button("Download it…"))
    expect(user("#catalogue-title")).to_have_text("Informative Drawings")


@on_a_phone
def test_a_face_from_two_adapters_is_drawn_and_repaired(user, saved):
    user.type("Width", "64")
    user.type("Height", "64")
    user.open("references")
    user.choose("Choose IP-Adapter pictures", saved(FACE, "face.png"))
    user.pick("IP-Adapter", FACEID)
    expect(user.field("Face encoder")).to_be_visible()
    user.press(user.button("Add another IP-Adapter"))
    user.pick("Further IP-Adapter", "ip-adapter_demo")
    user.press("#draw")
    expect(user("#problem")).to_have_text("This IP-Adapter needs a picture.")
    user.choose("Choose its pictures", saved(PERSON, "one.png"), saved(FACE, "two.png"))
    user.type("Its influence", "0.5")
    user.open("repair")
    user.press(user.button("Add a repair"))
    user.pick("Detector", "corner")
    user.type("Repair prompt", "a blue boat")
    user.type("Repair strength", "0,6")
    user.press(".more summary")
    user.type("Other settings", "dilate_erode=2")
    user.page.reload()
    [picture] = user.draw()
    options = settings(picture)
    assert [(len(use.images), use.strength) for use in options.ip_adapters] == [(1, 1), (2, 0.5)]
    assert options.ad_prompt == "a blue boat" and {"dilate_erode=2", "denoising_strength=0.6"} <= {
        *options.extra_ad_args.split(",")
    }
    assert user.fits() and draws_again(user, picture)

    user.act("Repair")
    expect(user.field("Detector")).to_have_value("yunet")
    user.pick("Detector", "corner")
    [again] = user.draw()
    assert only_changed_around(again, picture, (8, 8, 24, 24)) and len(settings(again).ip_adapter) == 2
    assert draws_again(user, again)


def test_a_photo_is_cut_out_repainted_behind_its_subject_and_extended(user, saved):
    user.open("start")
    user.choose("Choose start pictures", saved(PERSON, "dancer.png"))
    [cut] = user.draw(button=user.button("Cut out", "#start"))
    assert is_cut_out(cut)
    assert not any("upscaler" in worker["modules"] for worker in user.server.state()["workers"])
    expect(user("#stage-image")).to_have_class("transparent")
    assert draws_again(user, cut)

    user.type("Prompt", "a blue boat")
    user.pick("The background is", "the start picture's mask")
    expect(user("#background .status")).to_have_text("White is repainted, 96×64")
    user.pick("Repaint", "All but what is masked")
    [subject] = user.draw()
    assert only_changed_around(subject, PERSON, (28, 8, 67, 56), margin=4)
    assert draws_again(user, subject)

    user.act("Extend")
    user.pick("Extend it to", "1:1")
    user.pick("Keep it at", "top")
    [square] = user.draw()
    assert square.size == (96, 96) and not difference(square.crop((0, 0, 96, 64)), subject)[:32].any()
    assert draws_again(user, square)


def test_a_repair_that_finds_nothing_says_so(user, saved):
    user.open("start")
    user.choose("Choose start pictures", saved(onnx_maps.photo((64, 64), people=[]), "lake.png"))
    user.open("repair")
    user.press(user.button("Add a repair"))
    user.pick("The start picture is", "only repaired")
    user.draw()
    expect(user("#notes")).to_contain_text("found no face")
