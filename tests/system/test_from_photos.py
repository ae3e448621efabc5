"""Maps of photos, backgrounds and outpainting, on the demo model with real workers and small detectors."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops

import sdnet
from sdnet import Control, Options, SdnetError
from sdnet.pictures import Raster, encode_picture, read_metadata, read_raster
from sdnet.pipeline.maps import make_map
from sdnet.vision.network import Network
from support import small_transformers
from support.onnx_maps import photo, write_detectors
from support.pixels import psnr

SIZE = (128, 128)
SUBJECT = (40, 16, 88, 112)
# The small depth network would copy a photo's grain into its map, which the real one does not.
PHOTO = photo(SIZE, [SUBJECT], grain=0)


@pytest.fixture(scope="module")
def detectors(tmp_path_factory):
    return write_detectors(tmp_path_factory.mktemp("detectors"))


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """The demo's ControlNet under another name."""
    folder = tmp_path_factory.mktemp("nets")
    demo = Path(sdnet.__file__).parent / "data" / "demo" / "controlnet"
    return lambda name: str(folder / name if (folder / name).exists() else shutil.copytree(demo, folder / name))


@pytest.fixture(scope="module")
def map_of(pipeline, detectors):
    return lambda kind, picture=PHOTO: make_map(kind, picture, Options(**detectors), pipeline.models)


@pytest.fixture
def detector_runs(monkeypatch):
    names, run = [], Network.run
    monkeypatch.setattr(Network, "run", lambda self, x: names.append(self.name) or run(self, x))
    return names


def again(pipeline, result, **changes):
    return pipeline.generate(sdnet.options_from_picture(result.pictures[0].png(), {"place": "desk", **changes}))


@pytest.mark.parametrize("kind", ["pose", "depth", "lineart", "canny"])
def test_a_photo_draws_what_its_map_draws_and_can_be_drawn_again(kind, draw, pipeline, detectors, map_of):
    result = draw(controls=[Control("demo", PHOTO, preprocess=kind)], steps=2, **detectors)
    assert result.image == draw(controls=[Control("demo", map_of(kind))], steps=2).image
    assert result.image != draw(controls=[Control("demo", PHOTO)], steps=2).image
    assert again(pipeline, result).pictures[0].png() == result.pictures[0].png()
    listed = set(read_metadata(result.pictures[0].png()).record["files"])
    assert listed == {f"{name}-detector" for name in {"pose": ["person", "pose"], "canny": []}.get(kind, [kind])}


@pytest.mark.parametrize(("name", "kind"), [("control_v11p_sd15_openpose", "pose"), ("control_depth-fp16", "depth")])
def test_by_default_a_photo_is_converted_and_a_ready_map_is_not(name, kind, draw, pipeline, detectors, named, map_of):
    converted = draw(controls=[Control(named(name), PHOTO)], steps=2, **detectors)
    ready = draw(controls=[Control(named(name), map_of(kind))], steps=2)  # with no detector to be had
    assert [each.options.controls[0].preprocess for each in (converted, ready)] == [kind, "none"]
    assert converted.image == ready.image == again(pipeline, ready, control_image=PHOTO, **detectors).image
    assert draw(controls=[Control(named(name), PHOTO, preprocess="none")], steps=2).image != converted.image


def test_a_picture_from_an_earlier_release_gives_its_photo_unconverted(draw, pipeline, named):
    drawn = draw(controls=[Control(named("control_depth-fp16"), PHOTO, preprocess="none")], steps=2).pictures[0]
    record = read_metadata(drawn.png()).record
    del record["options"]["preprocess"]
    options = sdnet.options_from_picture(encode_picture(drawn.image, record=record), {"place": "desk"})
    assert pipeline.generate(options).image == drawn.image


def test_a_controlnet_with_no_picture_gets_the_map_of_the_start_picture(draw, detectors, map_of):
    settings = {"init_img": PHOTO, "steps": 2, "hires_scale": 1.5}
    result = draw(controls=[Control("demo", preprocess="depth")], **settings, **detectors)
    assert result.image == draw(controls=[Control("demo", map_of("depth"))], **settings).image


def test_detectors_wait_for_the_picture_and_run_once_for_a_grid(pipeline, detectors, detector_runs):
    unit = Control("demo", photo(SIZE, seed=77), preprocess="depth")
    request = pipeline.prepare(
        Options(model="demo", controls=[unit], steps=1, vary="seed=1-3", place="desk", **detectors)
    )
    assert not detector_runs
    assert len(pipeline.generate(request).pictures) == 3
    assert len(detector_runs) == 1


def test_a_reference_picture_becomes_a_map(tmp_path, draw, pipeline, detectors, map_of):
    klein = {"model": small_transformers.write_folder(tmp_path, "klein"), "steps": 1}
    other = photo(SIZE, seed=1)
    result = draw(ref_image=[other, PHOTO], preprocess="none|pose", **klein, **detectors)
    assert result.image == draw(ref_image=[other, map_of("pose")], **klein).image
    assert result.image != draw(ref_image=[other, PHOTO], **klein).image
    assert again(pipeline, result).image == result.image


def test_the_command_draws_a_folder_of_photos_and_names_the_one_with_nobody(served, tmp_path, detectors, named):
    (tmp_path / "poses").mkdir()
    PHOTO.save(tmp_path / "poses" / "1.jpg")
    photo(SIZE, []).save(tmp_path / "poses" / "2 empty.jpg")
    words = ["a house", "-m", "demo", "--steps", 1, "--place", "desk", "--control-net", named("openpose")]
    words += ["--control-image", "poses", "-o", "out/"]
    assert "sdnet pull dwpose" in served(*words, code=2)[1]
    assert not (tmp_path / "out").exists()
    errors = served(*words, "--models-dir", _as_models_folder(tmp_path, detectors), code=2)[1]
    assert "2 empty.jpg" in errors and len(list((tmp_path / "out").iterdir())) == 1


def _as_models_folder(root, detectors):
    shutil.copytree(Path(detectors["pose_detector"]).parent, root / "models" / "detectors")
    return root / "models"


def inside(box, size=SIZE):
    area = np.zeros(size[::-1], bool)
    area[box[1] : box[3], box[0] : box[2]] = True
    return area


def grown(box, by):
    return box[0] - by, box[1] - by, box[2] + by, box[3] + by


def test_a_photo_is_only_cut_out_with_no_model_and_keeps_its_sixteen_bits(pipeline, detectors):
    deep = Raster(np.asarray(PHOTO).astype(np.uint16) * 256 + 77, "RGB")
    result = pipeline.generate(Options(init_img=encode_picture(deep), remove_background=True, **detectors))
    values = read_raster(result.pictures[0].png()).values
    subject = inside(grown(SUBJECT, -2))
    assert (values[subject, :3] == deep.values[subject]).all() and (values[subject, 3] == 65535).all()
    assert not values[~inside(grown(SUBJECT, 2))].any(), "the background must not stay hidden in the file"
    assert again(pipeline, result).pictures[0].png() == result.pictures[0].png()


def test_a_drawn_picture_is_cut_out_after_it_is_enlarged(draw, pipeline, detectors):
    settings = {"prompt": "a red house in a meadow, day", "upscale_model": "Lanczos", "steps": 6}
    whole, result = draw(**settings).image, draw(remove_background=True, **settings, **detectors)
    pixels = np.asarray(result.image)
    opaque = pixels[..., 3] == 255
    assert result.image.size == (256, 256) and 0.01 < opaque.mean() < 0.3 and pixels[0, 0, 3] == 0
    assert (pixels[opaque, :3] == np.asarray(whole)[opaque]).all()
    assert again(pipeline, result).image == result.image


@pytest.mark.parametrize("size", [SIZE, (700, 500)])
def test_the_background_is_the_mask_or_inverted_the_subject(size, draw, pipeline, detectors):
    start = photo(size, [SUBJECT])
    settings = {"init_img": start, "remove_background": "mask", "steps": 2, **detectors}
    subject, background = inside(grown(SUBJECT, -3), size), ~inside(grown(SUBJECT, 3), size)
    for invert, kept, repainted in ((False, subject, background), (True, background, subject)):
        result = draw(mask_invert=invert, **settings)
        differs = (np.asarray(result.image) != np.asarray(start)).any(axis=-1)
        assert not differs[kept].any() and differs[repainted].mean() > 0.95
        assert again(pipeline, result).image == result.image


@pytest.mark.parametrize("margin", [21, 0])
def test_a_new_background_may_extend_the_picture_around_the_whole_subject(margin, draw, pipeline, detectors):
    start = photo(SIZE, [SUBJECT])
    wider = {"outpaint": True, "outpaint_anchor": "left", "width": SIZE[0] + margin}
    result = draw(init_img=start, remove_background="mask", steps=1, **wider, **detectors)
    assert result.image.size == (SIZE[0] + margin, SIZE[1])
    differs = (np.asarray(result.image)[:, : SIZE[0]] != np.asarray(start)).any(axis=-1)
    assert not differs[inside(grown(SUBJECT, -3))].any() and differs[~inside(grown(SUBJECT, 3))].mean() > 0.95
    assert again(pipeline, result).image == result.image


def test_an_inverted_mask_is_its_negative(draw, pipeline):
    mask = Image.fromarray(inside(SUBJECT)).convert("L")
    result = draw(init_img=PHOTO, mask=mask, mask_invert=True, steps=2)
    assert result.image == draw(init_img=PHOTO, mask=ImageChops.invert(mask), steps=2).image
    assert again(pipeline, result).image == result.image


def step_between_columns(picture):
    """For each pair of neighbouring columns, the mean difference over the sky, which is smooth."""
    return np.abs(np.diff(np.asarray(picture, np.float32)[:12], axis=1)).mean(axis=(0, 2))


def test_outpainting_keeps_the_picture_and_leaves_no_step(draw, pipeline):
    start = draw(steps=8).image
    result = draw(init_img=start, outpaint=True, width=203, steps=8, seed=5)
    assert result.image.size == (203, 128)
    assert result.image.crop((37 + 16, 0, 165 - 16, 128)) == start.crop((16, 0, 112, 128))
    assert psnr(result.image.crop((37, 0, 165, 128)), start) > 25
    steps = step_between_columns(result.image)
    assert max(steps[33:58].max(), steps[145:170].max()) < 1.5
    assert np.asarray(result.image)[:, :30].std(axis=1).max() > 5, "the new part is only the edge drawn out"
    assert again(pipeline, result).pictures[0].png() == result.pictures[0].png()


@pytest.mark.parametrize(
    ("settings", "size", "corner"),
    [
        ({"height": 900, "outpaint_anchor": "top"}, (600, 900), (0, 0)),
        ({"width": 1001, "height": 500, "outpaint_anchor": "right"}, (1001, 500), (401, 50)),
        ({"width": 800, "height": 600, "outpaint_anchor": "10,170"}, (800, 600), (10, 170)),
    ],
)
def test_a_large_photo_is_extended_with_its_own_pixels(settings, size, corner, draw):
    deep = Raster(np.asarray(photo((600, 400))).astype(np.uint16) * 256 + 77, "RGB")
    values = draw(init_img=encode_picture(deep), outpaint=True, steps=1, **settings).pictures[0].raster.values
    assert values.shape == (*size[::-1], 3)
    left, top = corner
    assert (values[top + 100 : top + 300, left + 100 : left + 500] == deep.values[100:300, 100:500]).all()


def test_a_photo_that_does_not_fit_the_new_shape_is_made_smaller(draw):
    start = photo((600, 400))
    result = draw(init_img=start, outpaint=True, width=120, height=160, steps=1).image
    assert result.crop((0, 60, 120, 100)) == start.resize((120, 80), Image.Resampling.LANCZOS).crop((0, 20, 120, 60))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"outpaint": True, "width": 256}, "--outpaint needs the picture"),
        ({"outpaint": True, "init_img": PHOTO}, "needs the new --width or --height"),
        ({"outpaint": True, "init_img": PHOTO, "width": 64}, "nothing to add"),
        ({"outpaint": True, "init_img": PHOTO, "width": 160, "outpaint_anchor": "40,0"}, "outside 160x128"),
        ({"outpaint": True, "init_img": PHOTO, "width": 160, "mask": PHOTO}, "both say what to repaint"),
        ({"remove_background": "mask"}, "needs the picture"),
        ({"remove_background": True}, "sdnet pull birefnet"),
        ({"mask_invert": True, "init_img": PHOTO}, "--mask-invert needs a --mask"),
        ({"mask_invert": True, "init_img": PHOTO, "mask": Image.new("L", SIZE, 255)}, "nothing to repaint"),
        ({"controls": [Control("demo", preprocess="pose")], "tiled": True, "width": 512}, "a picture of its own"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_drawn(settings, words, pipeline):
    with pytest.raises(SdnetError, match=words):
        pipeline.prepare(Options(prompt="a house", model="demo", **settings))


def test_a_preprocessor_with_nothing_to_work_on_is_reported(pipeline, caplog):
    pipeline.prepare(Options.from_dict({"model": "demo", "init-img": PHOTO, "preprocess": "pose"}))
    assert "--preprocess has no effect without a --control-net or a --ref-image" in caplog.text


def test_a_background_mask_needs_a_subject(draw, detectors):
    with pytest.raises(SdnetError, match="no subject was found"):
        draw(init_img=photo(SIZE, []), remove_background="mask", **detectors)
