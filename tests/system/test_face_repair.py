"""Face repair after drawing and on a photo, with real workers. To the detectors here, a red square is a face."""

import os
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
from PIL import Image

import sdnet
from sdnet import Cancellation, Control, Events, Options, SdnetError
from sdnet.jobs import JobQueue
from sdnet.options import ADETAILER
from sdnet.pictures import Parameters, Raster, encode_picture, read_metadata, read_raster
from sdnet.vision.detectors import load_detector
from sdnet_proto.errors import Cancelled
from support import ip_adapters, small_models, small_transformers
from support.onnx_faces import with_faces, write_fixed_yolo, write_yolo, write_yunet
from support.pixels import psnr, swapped_profile

FACES = [(24, 32, 64, 72), (160, 96, 216, 152)]
PHOTO = with_faces((301, 190), FACES)
SMALL = "inpaint_width=64"
REACH = 16  # of the default dilation and blur, beyond a box


class Heard(Events):
    def __init__(self, on_step=lambda step: None):
        self.steps, self._on_step = [], on_step

    def step(self, step):
        self.steps.append(step)
        self._on_step(step)


def changed(a, b):
    return (np.asarray(a) != np.asarray(b)).any(axis=-1)


def covering(size, boxes, margin=0):
    mask = Image.new("1", size)
    for box in boxes:
        mask.paste(1, tuple(round(edge + side * margin) for edge, side in zip(box, (-1, -1, 1, 1), strict=True)))
    return np.asarray(mask)


def assert_only_changed(before, after, boxes):
    differs, size = changed(before, after), np.shape(before)[1::-1]
    assert not differs[~covering(size, boxes, REACH)].any()
    assert all(differs[covering(size, [box])].mean() > 0.8 for box in boxes)


def again(pipeline, picture, **changes):
    return pipeline.generate(sdnet.options_from_picture(picture.png(), {"place": "desk", **changes})).pictures[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("repair")


@pytest.fixture(scope="module")
def yunet(folder):
    return write_yunet(folder / "yunet.onnx")


@pytest.fixture(scope="module")
def corner(folder):
    """It finds the top left quarter of any square picture."""
    return write_fixed_yolo(folder / "corner.onnx", [(0, 0, 32, 32)])


@pytest.fixture(scope="module")
def repair(draw, yunet):
    def repair(events=None, args="", **changes):
        own = {"mode": ADETAILER, "init_img": PHOTO, "ad_model": yunet, "extra_ad_args": f"{SMALL},{args}"}
        return draw(events, **own | changes)

    return repair


def test_a_region_may_be_drawn_at_any_size(repair):
    assert_only_changed(PHOTO, repair(args="inpaint_width=67", steps=2).image, FACES)


def test_a_photo_changes_only_at_its_faces_and_is_drawn_again_exactly(repair, pipeline):
    heard = Heard()
    result = repair(heard)
    assert_only_changed(PHOTO, result.image, FACES)
    assert [(step.done, step.total) for step in heard.steps] == [(done, 4) for done in (1, 2, 3, 4)]
    assert heard.steps[-1].preview().size == (256, 162)
    assert again(pipeline, result.pictures[0]).png() == result.pictures[0].png()


def test_the_published_yunet_repairs_a_real_face_and_nothing_else(repair):
    if not (path := os.environ.get("SDNET_TEST_YUNET")):
        pytest.skip("SDNET_TEST_YUNET does not name YuNet's file")
    photo = Image.fromarray(skimage.data.astronaut())
    [face] = load_detector(path).detect(photo)
    assert_only_changed(photo, repair(init_img=photo, ad_model=path).image, [face.box])


def test_a_region_is_what_inpainting_its_surroundings_gives(repair, draw):
    result = repair(args="mask_k_largest=1,mask_blur=0,dilate_erode=0,inpaint_padding=4")
    differs = changed(PHOTO, result.image)
    left, top, right, bottom = Image.fromarray(differs).getbbox()
    mask = Image.fromarray(covering(PHOTO.size, [(left, top, right, bottom)])).convert("L")
    inpainted = draw(
        init_img=PHOTO, mask=mask, only_masked=True, only_masked_padding=4, width=64, height=64, strength=0.4
    )
    inner = (left + 3, top + 3, right - 3, bottom - 3)
    assert psnr(result.image.crop(inner), inpainted.image.crop(inner)) > 45


@pytest.mark.parametrize("kind", ["deep", "profile", "alpha"])
def test_a_photo_keeps_its_depth_profile_and_transparency(repair, pipeline, kind):
    values = np.asarray(PHOTO)
    if kind == "profile":
        raster = Raster(values[..., ::-1].copy(), "RGB", swapped_profile())
    else:
        values = np.dstack([values, np.broadcast_to(np.linspace(230, 254, 301).astype(np.uint8), values.shape[:2])])
        raster = Raster(values.astype(np.uint16) * 256 + 77 if kind == "deep" else values, "RGBA")
    picture = repair(init_img=encode_picture(raster), steps=2).pictures[0]
    saved = read_raster(picture.png())
    assert (saved.mode, saved.profile, saved.values.dtype) == (raster.mode, raster.profile, raster.values.dtype)
    assert_only_changed(raster.values, saved.values, FACES)
    assert np.array_equal(saved.values[..., 3:], raster.values[..., 3:])
    assert again(pipeline, picture).png() == picture.png()


def test_no_face_is_a_notice_and_the_same_picture(repair, caplog):
    empty = with_faces((90, 70), [])
    result = repair(init_img=empty)
    assert not changed(result.image, empty).any() and not result.step_seconds
    assert "yunet.onnx found no face in" in caplog.text


def test_each_region_has_its_prompt_and_its_seed_and_may_be_skipped(repair):
    settings = {"args": "sort_by=left_to_right", "steps": 2, "prompt": "a house"}
    plain = repair(**settings).image
    second = repair(ad_prompt="[SKIP] [SEP] [PROMPT]", **settings).image
    assert_only_changed(PHOTO, second, FACES[1:])
    assert_only_changed(second, plain, FACES[:1])
    assert_only_changed(plain, repair(ad_prompt="[SEP] a blue tree at night", **settings).image, FACES[1:])
    assert not changed(repair(args="mask_min_ratio=0.04", steps=2, prompt="a house", seed=43).image, second).any()


def test_overlapping_regions_are_spread_over_workers_with_the_same_result(repair, folder):
    boxes = [(4 + 9 * number, 20, 22 + 9 * number, 40) for number in range(4)]
    settings = {"ad_model": write_fixed_yolo(folder / "row.onnx", boxes), "steps": 2}
    alone, shared = repair(**settings), repair(**settings, place="desk+phone", split="layers")
    assert sorted(shared.report()["plan"]["unet"]) == ["desk", "phone"]
    assert psnr(alone.image, shared.image) > 55 > psnr(alone.image, PHOTO)


@pytest.mark.parametrize(
    "changes",
    [
        {"batch_count": 2, "ad_prompt": "{a tree|a boat}, [PROMPT]"},
        {"hires": True, "hires_steps": 1, "hires_scale": 2},
        {"init_img": PHOTO, "tiled": True, "tile_size": 64, "width": 96, "height": 96, "strength": 0.3},
        {"controls": [Control("demo", PHOTO, canny=True)]},
    ],
)
def test_after_drawing_it_is_the_repair_of_the_drawn_picture(draw, repair, pipeline, corner, changes):
    settings = {"steps": 2, "width": 64, "height": 64} | changes
    plain = draw(**settings | {"ad_prompt": ""}).pictures[-1]
    heard = Heard()
    result = draw(heard, **settings, ad_model=corner, extra_ad_args=SMALL)
    picture = result.pictures[-1]
    side = plain.image.width // 2
    assert_only_changed(plain.image, picture.image, [(0, 0, side, side)])
    assert heard.steps[-1].done == heard.steps[-1].total
    drawn_prompt = read_metadata(picture.png()).record["options"].get("ad-prompt", "")
    assert "{" not in drawn_prompt
    of_photo = repair(init_img=plain.image, ad_model=corner, ad_prompt=drawn_prompt, steps=2, seed=plain.seed)
    assert not changed(of_photo.image, picture.image).any()
    assert not changed(again(pipeline, picture).image, picture.image).any()


def test_a_second_detector_follows_and_the_upscaler_comes_last(repair, folder):
    hand = (240, 16, 288, 64)
    photo = with_faces(PHOTO.size, FACES[:1], [hand])
    second = {"ad_model_2": write_yolo(folder / "hands.onnx"), "extra_ad_args_2": f"{SMALL},classes=Hand"}
    both = repair(init_img=photo, steps=2, **second).image
    assert_only_changed(repair(init_img=photo, steps=2).image, both, [hand])
    larger = repair(init_img=photo, steps=2, upscale_model="Nearest", upscale_scale=2, **second).image
    assert not changed(larger, both.resize(larger.size, Image.Resampling.NEAREST)).any()


@pytest.mark.parametrize(
    "changes", [{}, {"mask_invert": True}, {"mode": "img_gen", "strength": 0, "only_masked": True}]
)
def test_what_a_mask_keeps_stays(repair, pipeline, changes):
    painted = covering(PHOTO.size, [(0, 0, 44, 190)])
    mask = Image.fromarray(painted ^ changes.get("mask_invert", False)).convert("L")
    settings = {"mask": mask, "steps": 2, "width": 64, "height": 64} | changes
    result = repair(**settings)
    before = repair(**settings, ad_model=None).image if "mode" in changes else PHOTO
    assert_only_changed(before, result.image, [(24, 32, 44, 72)])
    assert not changed(result.image, PHOTO)[~painted].any()
    assert not changed(again(pipeline, result.pictures[0]).image, result.image).any()


def test_outpainting_keeps_the_faces_of_its_picture(draw, folder):
    everything = write_fixed_yolo(folder / "all.onnx", [(0, 0, 64, 64)])
    settings = {
        "init_img": PHOTO.resize((96, 96)),
        "outpaint": True,
        "outpaint_anchor": "left",
        "width": 160,
        "steps": 2,
    }
    differs = changed(draw(**settings).image, draw(**settings, ad_model=everything, extra_ad_args=SMALL).image)
    assert differs[:, 96:].mean() > 0.8 and not differs[:, :64].any()


def test_loras_of_both_prompts_act_and_are_recorded(draw, pipeline, corner, folder):
    model = small_models.write_checkpoint(folder / "sd.safetensors", inpainting=True)
    loaded = pipeline.models.model(Options(model=model))
    for seed, name in enumerate(("style", "face")):
        small_models.write_lora(folder / f"{name}.safetensors", loaded, seed=seed)
    options = Options(model=model, lora_model_dir=folder, prompt="a cat <lora:style:0.5> # note", ad_model=corner)
    options = options.updated({"width": 64, "height": 64, "steps": 2, "extra_ad_args": SMALL, "place": "desk"})

    def region(ad_prompt):
        [task] = pipeline.prepare(replace(options, ad_prompt=ad_prompt)).tasks
        [drawing] = task.repairs[0].drawings
        return drawing.model is task.model, [reading.prompt for reading in drawing.texts]

    assert region("eyes") == (True, ["eyes"])
    assert region("[PROMPT], eyes<lora:style:0.5>") == (True, ["a cat  , eyes"])
    assert region("eyes<lora:style:1>") == (False, ["eyes"])
    assert region("eyes<lora:face:1>") == (False, ["eyes"])
    tagged = pipeline.generate(replace(options, ad_prompt="eyes<lora:face:1>")).pictures[0]
    assert [file["called"] for file in read_metadata(tagged.png()).record["files"]["lora-tag"]] == ["style", "face"]
    assert not changed(again(pipeline, tagged).image, tagged.image).any()


def test_an_ip_adapter_acts_in_the_repair(pipeline, corner, folder):
    adapter, _ = ip_adapters.write_for_demo(folder / "adapter")
    [task] = pipeline.prepare(
        Options(model="demo", ip_adapter=adapter, ip_adapter_image=[PHOTO], ad_model=corner)
    ).tasks
    [drawing] = task.repairs[0].drawings
    assert drawing.model is task.model and drawing.inputs.image_prompts == task.diffusion.inputs.image_prompts != ()


def test_a_queued_job_counts_the_steps_of_the_faces_that_it_finds(repair, pipeline):
    direct = repair(steps=2)
    with JobQueue(pipeline) as queue:
        job = queue.submit(direct.options)
        assert not changed(job.result().image, direct.image).any() and job.step == job.steps == 2


def test_yunet_stands_in_for_adetailers_face_model_until_that_is_exported(pipeline, tmp_path, caplog):
    write_yunet(tmp_path / "face_detection_yunet_2023mar.onnx")
    options = Options(model="demo", models_dir=tmp_path, ad_model="face_yolov8n.pt")
    assert pipeline.prepare(options).tasks[0].repairs[0].args.confidence == 0.7 and "YuNet finds" in caplog.text
    exported = write_fixed_yolo(tmp_path / "adetailer" / "face_yolov8n.onnx", [])
    assert pipeline.prepare(options).tasks[0].options.ad_model == exported


@pytest.mark.full_size
@pytest.mark.parametrize("family", small_transformers.FAMILIES)
def test_every_transformer_repairs_and_leaves_its_reference_out(draw, corner, folder, family):
    files = small_transformers.write_files(folder / family, family)
    settings = {"model": None, **files, "width": 64, "height": 64, "steps": 2}
    settings["ref_image"] = [PHOTO] if family == "klein" else None
    plain = draw(**settings).image
    repaired = draw(**settings, ad_model=corner, extra_ad_args=SMALL).image
    assert_only_changed(plain, repaired, [(0, 0, 32, 32)])
    settings |= {"ref_image": None, "mode": ADETAILER, "init_img": plain}
    assert not changed(draw(**settings, ad_model=corner).image, repaired).any()


@pytest.mark.parametrize(("steps", "made"), [(1, 1), (2, 1), (3, 2), (4, 2), (20, 9)])
def test_few_steps_still_start_from_about_the_strength(pipeline, corner, steps, made):
    options = Options(model="demo", steps=steps, scheduler="trailing", ad_model=corner)
    [drawing] = pipeline.prepare(options).tasks[0].repairs[0].drawings
    assert drawing.steps == made
    assert 400 <= drawing.model.noise.timestep(drawing.passes[0].sigmas[0]) <= 500


def test_the_parameters_text_gives_the_repair_back(repair, pipeline, folder):
    args = "mask_mode=merge,x_offset=3,steps=3,cfg_scale=2,scheduler=karras,sort_by=area,denoising_strength=0.3"
    picture = repair(args=args, ad_prompt='a "tree", [PROMPT]').pictures[0]
    settings = Parameters.parse(picture.parameters).settings
    assert (settings["ADetailer mask merge invert"], settings["ADetailer args"]) == ("Merge", "sort_by=area")
    text_only = encode_picture(picture.image, parameters=picture.parameters)
    changes = {"init-img": PHOTO, "models-dir": folder, "place": "desk", "type": "f32"}
    redrawn = pipeline.generate(sdnet.options_from_picture(text_only, changes)).pictures[0]
    assert not changed(redrawn.image, picture.image).any() and redrawn.parameters == picture.parameters


def test_cancelling_a_repair_keeps_the_drawn_picture(pipeline, corner, tmp_path):
    cancellation = Cancellation()
    heard = Heard(lambda step: step.done > 2 and cancellation.cancel())
    options = Options(model="demo", steps=2, width=64, height=64, place="desk", type="f32")
    repairing = replace(options, ad_model=corner, extra_ad_args=f"{SMALL},steps=9", output=tmp_path / "drawn.png")
    with pytest.raises(Cancelled):
        pipeline.generate(repairing, heard, cancellation=cancellation)
    assert len(heard.steps) == 3
    assert not changed(Image.open(tmp_path / "drawn.png"), pipeline.generate(options).image).any()


@pytest.mark.parametrize(
    ("changes", "field", "cause"),
    [
        ({"extra_ad_args": "sample_method=eular"}, "extra_ad_args", "eular"),
        ({"extra_ad_args": "classes=cat"}, "extra_ad_args", "the detector knows face"),
        ({"ad_prompt": "a [SEP] <lora:absent:1>"}, "ad_prompt", "LoRA"),
        ({"mode": ADETAILER}, "mode", "needs the picture to repair"),
    ],
)
def test_mistakes_are_refused_before_anything_is_drawn(pipeline, corner, changes, field, cause):
    with pytest.raises(SdnetError, match=cause) as refusal:
        pipeline.prepare(Options(model="demo", ad_model=corner, **changes))
    assert refusal.value.problem.field == field
