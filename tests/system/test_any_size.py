"""Pictures of any size, and upscaling to a size, with real workers."""

import numpy as np
import pytest
from PIL import Image

import sdnet
from sdnet import Control, Options, SdnetError
from sdnet.cli.main import main
from sdnet.farm.jobfile import read_jobs
from sdnet.options.expansion import relevant
from sdnet.pictures import Parameters, Raster, encode_picture, read_raster
from support.pixels import blotches
from support.upscalers import write_upscaler
from support.workers import KEY

ODD = {"width": 75, "height": 66}  # drawn at 80x72
PHOTO = blotches(1, (75, 66))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (50, 30, 75, 66))


def drawn_again(pipeline, result):
    return pipeline.generate(sdnet.options_from_picture(result.pictures[0].png(), {"place": "desk"}))


def test_a_picture_is_the_middle_of_the_next_size_that_the_model_takes(draw, pipeline):
    result = draw(steps=1, **ODD)
    assert result.image == draw(steps=1, width=80, height=72).image.crop((2, 3, 77, 69))
    assert (result.options.width, result.options.height) == (75, 66)
    assert Parameters.parse(result.pictures[0].parameters).settings["Size"] == "75x66"


def test_an_icon_is_drawn_at_the_models_size_and_scaled_down(draw):
    icon = draw(steps=1, width=32, height=32).image
    assert icon.tobytes() == draw(steps=1).image.resize((32, 32), Image.Resampling.LANCZOS).tobytes()


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"init_img": PHOTO}, (75, 66)),
        ({"init_img": blotches(1, (150, 132)), "height": 66}, (75, 66)),
        ({"init_img": PHOTO, "width": 32, "height": 32}, (32, 32)),
        (ODD | {"hires_scale": 1.67}, (125, 110)),
        (ODD | {"hires_width": 125, "hires_upscaler": "Lanczos"}, (125, 110)),
        (ODD | {"hires_width": 125, "tiled": True, "hires_denoising_strength": 0.3}, (125, 110)),
        (ODD | {"upscale_model": "Nearest", "upscale_scale": 4}, (300, 264)),
        (ODD | {"upscale_width": 200, "upscale_height": 100}, (200, 100)),
        ({"init_img": PHOTO, "tiled": True, "upscale_width": 125}, (125, 110)),
        ({"init_img": blotches(1, (20, 32)), "outpaint": True, "width": 32}, (32, 32)),
    ],
)
def test_each_feature_gives_the_size_and_its_record_the_same_file(draw, pipeline, changes, size):
    result = draw(steps=1, **changes)
    assert result.image.size == size
    assert drawn_again(pipeline, result).pictures[0].png() == result.pictures[0].png()


@pytest.mark.parametrize("use", ["start", "control"])
def test_an_input_picture_is_neither_shifted_nor_scaled(draw, use):
    def drawn(picture):
        given = {"init_img": picture, "strength": 0} if use == "start" else {"controls": [Control("demo", picture)]}
        return draw(steps=1, **given).image

    mirrored = Image.fromarray(np.pad(np.asarray(PHOTO), [(3, 3), (2, 3), (0, 0)], mode="reflect"))
    assert drawn(PHOTO) == drawn(mirrored).crop((2, 3, 77, 69))


@pytest.mark.parametrize("changes", [ODD, ODD | {"only_masked": True}])
def test_a_mask_keeps_every_other_pixel(draw, pipeline, changes):
    result = draw(steps=1, init_img=PHOTO, mask=MASK, **changes)
    differs = (np.asarray(result.image) != np.asarray(PHOTO)).any(axis=-1)
    is_masked = np.asarray(MASK) > 0
    assert not differs[~is_masked].any() and differs[is_masked].mean() > 0.95
    assert drawn_again(pipeline, result).image == result.image


def test_what_cannot_be_drawn_says_why(pipeline):
    with pytest.raises(SdnetError, match="4000x20 is too narrow to draw"):
        pipeline.prepare(Options(model="demo", width=4000, height=20))
    with pytest.raises(SdnetError, match="--tiled needs 64 pixels a side"):
        pipeline.prepare(Options(model="demo", width=400, height=20, init_img=PHOTO, tiled=True))


def test_an_upscale_covers_both_sides_and_keeps_depth_and_transparency(pipeline):
    values = np.random.default_rng(0).integers(1, 65536, (10, 20, 4), np.uint16)
    options = Options(mode="upscale", init_img=encode_picture(Raster(values, "RGBA")), upscale_model="Nearest")
    result = pipeline.generate(options.updated({"upscale_width": 30, "upscale_height": 30}))
    enlarged = read_raster(result.pictures[0].png()).values
    assert enlarged.dtype == np.uint16 and enlarged.shape == (30, 30, 4)
    assert (enlarged[::3, ::3, 3] == values[:, 5:15, 3]).all()


def test_the_network_runs_as_often_as_the_size_needs(pipeline, tmp_path):
    write_upscaler(tmp_path / "x2.safetensors", "compact", 2)

    def planned(picture=PHOTO, **changes):
        options = Options(mode="upscale", init_img=picture, upscale_model=tmp_path / "x2.safetensors", **changes)
        [task] = pipeline.prepare(options).tasks
        return task.size, len(task.upscaling.rounds)

    assert planned(upscale_width=50) == ((50, 44), 0)
    assert planned(upscale_height=99) == ((112, 99), 1)
    assert planned(upscale_width=200, upscale_height=100) == ((200, 100), 2)
    assert planned(Image.new("1", (8000, 6000)), upscale_width=10_000) == ((10_000, 7500), 1)


def test_resampling_alone_is_planned_on_no_worker(pipeline):
    assert not pipeline.plan(Options(mode="upscale", init_img=PHOTO, upscale_width=200)).placement


def test_the_upscale_command_takes_a_width_and_not_the_one_saved_for_drawing(tmp_path, monkeypatch, desk_and_phone):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.setenv("SDNET_KEY", KEY)
    (tmp_path / "defaults.toml").write_text("width = 512\nupscale-scale = 2\n")
    PHOTO.save(photo := tmp_path / "photo.png")

    def size(*words):
        assert main([*map(str, words), "-o", str(tmp_path / "out.png"), "--worker", desk_and_phone[0].address]) == 0
        return read_raster(tmp_path / "out.png").size

    assert size("upscale", photo) == (150, 132)
    assert size("upscale", photo, "-H", 198) == (225, 198)
    assert size("generate", "-M", "upscale", "-i", photo, "-H", 198) == (225, 198)


def test_only_an_upscale_rows_own_width_is_its_results(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    (tmp_path / "jobs.csv").write_text("mode,init-img,width\nupscale,a.png,300\nupscale,a.png,\n")
    own, plain = (
        relevant(row.options) for row in read_jobs(tmp_path / "jobs.csv", Options(width=512, upscale_scale=2))
    )
    assert (own.upscale_width, own.upscale_scale) == (300, None)
    assert (plain.upscale_width, plain.upscale_scale) == (None, 2)
