"""Inpainting that keeps the picture, redrawing in tiles, and series, on the demo model with real workers."""

import io
import os
import threading
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import sdnet
from sdnet import Control, Events, Options, SdnetError
from sdnet.pictures import Parameters, Raster, encode_picture, read_metadata, read_raster
from support.pixels import blotches, grey_profile, psnr, swapped_profile
from support.upscalers import write_upscaler


class Heard(Events):
    def __init__(self):
        self.steps, self.pictures = [], []

    def step(self, step):
        self.steps.append(step)

    def picture(self, picture):
        self.pictures.append(picture)


def spot(size, box):
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse(box, fill=255)
    return mask


def changed(a, b):
    assert (a.size, a.mode) == (b.size, b.mode)
    return (np.asarray(a) != np.asarray(b)).any(axis=-1)


def again(pipeline, result, **changes):
    return pipeline.generate(sdnet.options_from_picture(result.pictures[0].png(), {"place": "desk", **changes}))


@pytest.fixture(scope="module")
def house(draw):
    return draw().image


def test_a_photo_keeps_its_size_and_every_pixel_outside_the_soft_edge(draw, pipeline):
    photo, mask = blotches(3, (3000, 2000)), spot((3000, 2000), (2700, 40, 2990, 260))
    result = draw(init_img=photo, mask=mask, mask_blur=4, strength=1)
    assert result.options.only_masked and 0.8 < result.options.width * result.options.height / 128**2 < 1.25
    differs, soft = changed(result.image, photo), np.asarray(mask.filter(ImageFilter.GaussianBlur(4))) > 0
    assert not differs[~soft].any() and differs[np.asarray(mask) > 0].mean() > 0.95

    png = result.pictures[0].png()
    assert len(str(read_metadata(png).record)) < 1000
    assert again(pipeline, result).pictures[0].png() == png
    assert Parameters.parse(result.pictures[0].parameters).settings["Inpaint area"] == "Only masked"


@pytest.mark.parametrize(
    ("size", "mode", "changes", "drawn"),
    [
        ((131, 77), "RGB", {}, (128, 80)),
        ((128, 128), "RGBA", {}, (128, 128)),
        ((512, 768), "RGB", {"only_masked": False}, (104, 160)),
        ((200, 200), "RGB", {"only_masked": True, "width": 64, "height": 64, "mask_fill": "colours"}, (64, 64)),
    ],
)
def test_any_masked_picture_keeps_its_size(draw, pipeline, size, mode, changes, drawn):
    picture, mask = blotches(4, size), spot(size, (10, 10, 70, 60))
    if mode == "RGBA":
        picture.putalpha(Image.linear_gradient("L").resize(size))
    result = draw(init_img=picture, mask=mask, steps=2, **changes)
    differs = changed(result.image, picture)
    assert differs.any() and not differs[np.asarray(mask) == 0].any()
    assert (result.options.width, result.options.height) == drawn
    assert not changed(again(pipeline, result).image, result.image).any()


def test_a_size_that_is_given_still_crops_and_a_jpeg_masks_specks_are_no_strokes(pipeline):
    picture, mask, file = blotches(4, (900, 600)), spot((900, 600), (100, 100, 160, 160)), io.BytesIO()
    mask.save(file, "JPEG", quality=80)
    options = Options(model="demo", init_img=picture, mask=file.getvalue())
    assert pipeline.prepare(options.updated({"width": 96})).sizes == ((96, 64),)
    assert pipeline.prepare(options).tasks[0].diffusion.inputs.region.mask.getbbox() == mask.getbbox()


def test_a_resized_copy_draws_the_repair_again_at_its_full_size(draw, pipeline):
    result = draw(init_img=blotches(3, (600, 400)), mask=spot((600, 400), (10, 10, 70, 60)), steps=1)
    record = read_metadata(result.pictures[0].png()).record
    smaller = sdnet.pictures.encode_picture(result.image.reduce(2), record=record)
    assert not changed(pipeline.generate(sdnet.options_from_picture(smaller), place="desk").image, result.image).any()


@pytest.mark.usefixtures("no_overtaking")
def test_tiles_redraw_any_size_on_all_workers_without_seams(draw, pipeline, house):
    # The demo knows only whole scenes, so from any more noise it draws one in each tile.
    settings, heard = {"init_img": house, "tiled": True, "width": 301, "height": 219, "strength": 0.1}, Heard()
    alone, shared = draw(heard, **settings), draw(**settings, place="desk+phone")
    assert alone.image.size == (301, 219) and psnr(alone.image, shared.image) > 50
    assert sorted(shared.report()["plan"]["unet"]) == ["desk", "phone"]
    assert [step.done for step in heard.steps] == list(range(1, heard.steps[0].total + 1)) and len(heard.steps) >= 6
    assert heard.steps[-1].preview().size == (256, 186)

    base = sdnet.pictures.resize_picture(house, (301, 219), "crop")
    change = np.asarray(alone.image, float) - np.asarray(base)
    assert 18 < psnr(alone.image, base) < 45
    tiles = pipeline.prepare(alone.options).tasks[0].diffusion.inputs.tiles
    for axis, starts in enumerate((tiles.tops, tiles.lefts)):  # at a seam the change would jump along a tile's edge
        jumps = np.median(np.abs(np.diff(change, axis=axis)).max(axis=-1), axis=1 - axis)
        assert max(max(jumps[start - 1], jumps[before + 127]) for before, start in pairwise(starts)) <= 4
    assert again(pipeline, alone).pictures[0].png() == alone.pictures[0].png()


def test_a_tile_controlnet_sees_its_own_tile_and_an_upscaler_goes_first(draw, pipeline, house, tmp_path):
    network = write_upscaler(tmp_path / "twice.safetensors", "compact", 2)
    settings = {"init_img": house.crop((0, 0, 112, 64)), "tiled": True, "strength": 0.5, "upscale_model": network}
    plain, held = draw(**settings), draw(**settings, controls=[Control("demo", canny=True)])
    enlarged = pipeline.generate(Options(mode="upscale", type="f32", place="desk").updated(settings)).image
    named = draw(**settings, controls=[Control("demo", enlarged, canny=True)])
    assert held.image.size == (224, 128) and psnr(held.image, plain.image) < 45
    assert psnr(held.image, named.image) > 60
    assert again(pipeline, held).pictures[0].png() == held.pictures[0].png()


def test_tiles_with_no_picture_draw_one_first(draw, pipeline):
    result = draw(tiled=True, width=224, height=224, steps=2, strength=0.05)
    assert result.image.size == (224, 224) and len(result.step_seconds) == 2 + 4 * 2
    assert psnr(result.image, draw(steps=2).image.resize((224, 224))) > 17
    assert not changed(again(pipeline, result).image, result.image).any()


def test_a4_at_600_dpi_is_planned_in_tiles_of_the_models_size_with_no_flag(pipeline, house):
    prepared = pipeline.prepare(Options(model="demo", init_img=house, width=4961, height=7016))
    assert prepared.sizes == ((4961, 7016),) and {each.size for each in prepared.tasks[0].diffusion.passes} == {
        (128, 128)
    }
    assert (
        prepared.tasks[0].workload.pictures == len(prepared.tasks[0].diffusion.inputs.tiles) > 2000
        and prepared.options.strength == 0.35
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"only_masked": True}, "needs a --mask"),
        ({"tiled": True, "mask": Image.new("L", (8, 8), 255)}, "--tiled would repaint"),
        ({"tiled": True, "tile_overlap": 100}, "half of a tile"),
        (
            {"tiled": True, "upscale_model": "Lanczos", "upscale_scale": 64, "init_img": Image.new("RGB", (200, 8))},
            "too large",
        ),
        ({"tiled": False, "width": 4960, "height": 7016}, "too large"),
        ({"ip_adapter": "adapter.safetensors", "init_img": None}, "adapter"),
    ],
)
def test_contradictions_are_refused(pipeline, house, changes, cause):
    with pytest.raises(SdnetError, match=cause):
        pipeline.prepare(Options(model="demo", init_img=house).updated(changes))


@pytest.mark.usefixtures("no_overtaking")
def test_a_grid_is_drawn_on_all_workers_and_each_cell_is_the_picture_of_its_settings(draw, pipeline, tmp_path):
    heard, vary = Heard(), {"cfg-scale": [1, 5], "seed": "1-2"}
    result = draw(heard, vary=vary, steps=2, output=tmp_path / "out.png", place="desk+phone", cfg_scale=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.png", *(f"out_{n}.png" for n in (1, 2, 3, 4))]
    assert [picture.index for picture in heard.pictures] == [0, 1, 2, 3] and result.grid.image.width > 256
    assert sorted(result.report()["plan"]["unet"]) == ["desk", "phone"]
    for picture in result.pictures[1:3]:
        assert psnr(picture.image, draw(steps=2, **picture.varied).image) > 50


def test_wildcards_are_recorded_as_drawn(draw, pipeline):
    result = draw(prompt=r"a {red|blue|green} house \{a|b}", batch_count=4, steps=1)
    assert len({picture.prompt for picture in result.pictures}) > 1
    last = result.pictures[-1]
    assert last.prompt.endswith(" house {a|b}") and last.parameters.startswith(last.prompt)
    assert read_metadata(last.png()).record["options"]["prompt"] == last.prompt
    assert pipeline.generate(sdnet.options_from_picture(last.png(), {"place": "desk"})).pictures[0].png() == last.png()


def test_variations_keep_the_seed_and_count_the_subseed(draw, pipeline, house):
    result = draw(subseed=7, subseed_strength=0.1, batch_count=2)
    assert [(picture.seed, picture.subseed) for picture in result.pictures] == [(42, 7), (42, 8)]
    assert psnr(draw(seed=7).image, house) < psnr(result.image, house) < 50
    text = sdnet.pictures.encode_picture(house, parameters=result.pictures[1].parameters)
    for saved in (result.pictures[1].png(), text):
        options = sdnet.options_from_picture(saved, {"place": "desk", "type": "f32"})
        assert not changed(pipeline.generate(options).image, result.pictures[1].image).any()


@pytest.mark.parametrize(
    ("size", "mode", "is_deep", "profile"),
    [
        ((128, 128), "RGB", True, None),
        ((128, 128), "RGB", False, swapped_profile()),
        ((601, 403), "RGBA", True, swapped_profile()),
        ((131, 97), "L", True, None),
    ],
    ids=["deep", "profile", "region", "grey"],
)
def test_a_repair_keeps_the_depth_and_the_profile_of_the_rest(draw, pipeline, size, mode, is_deep, profile):
    picture, mask = blotches(4, size).convert(mode), spot(size, (10, 10, 70, 60))
    if mode == "RGBA":
        picture.putalpha(Image.linear_gradient("L").resize(size))
    values = np.atleast_3d(np.asarray(picture))
    if is_deep:
        values = values.astype(np.uint16) << 8 | np.random.default_rng(0).integers(0, 256, values.shape, np.uint16)
    original = Raster(values, mode, profile)
    result = draw(init_img=encode_picture(original), mask=mask, steps=2)

    saved, is_kept = read_raster(result.pictures[0].png()), np.asarray(mask) == 0
    assert (saved.is_deep, saved.profile) == (is_deep, profile)
    assert (saved.values == values)[is_kept].all() and (saved.values != values)[~is_kept].any()
    assert psnr(saved.in_srgb(), draw(init_img=original.in_srgb(), mask=mask, steps=2).image) > 45
    assert np.array_equal(again(pipeline, result).pictures[0].raster.values, saved.values)


def test_a_repair_is_enlarged_with_its_depth(draw):
    original = Raster(np.asarray(blotches(4, (128, 128))).astype(np.uint16) * 256, "RGB")
    enlarging = {"upscale_model": "Nearest", "upscale_scale": 2}
    result = draw(init_img=encode_picture(original), mask=spot((128, 128), (10, 10, 70, 60)), steps=1, **enlarging)
    assert np.array_equal(result.pictures[0].raster.values[::2, ::2][80:], original.values[80:])


@pytest.mark.parametrize("size", [{}, {"width": 128, "height": 64}])
def test_a_mask_of_another_shape_is_refused_but_a_smaller_one_is_scaled(pipeline, size):
    options = Options(model="demo", init_img=blotches(4, (192, 128)), **size)
    with pytest.raises(SdnetError, match="the mask is 128x192 but the init image is 192x128"):
        pipeline.prepare(options.updated({"mask": spot((128, 192), (10, 10, 70, 60))}))
    assert (
        pipeline.prepare(options.updated({"mask": spot((96, 64), (10, 10, 40, 30))}))
        .tasks[0]
        .diffusion.inputs.mask.getbbox()
    )


def test_a_photo_with_a_profile_is_repaired_from_a_pipe(draw, pipeline, tmp_path):
    photo, pipe = Raster(np.asarray(blotches(4, (128, 128))), "RGB", swapped_profile()), tmp_path / "photo"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(encode_picture(photo),), daemon=True).start()
    result = draw(init_img=pipe, mask=spot((128, 128), (10, 10, 70, 60)), steps=1)
    assert np.array_equal(result.pictures[0].raster.values[80:], photo.values[80:])
    assert not changed(again(pipeline, result).image, result.image).any()


def test_a_repaired_grey_scan_keeps_its_levels_and_its_look(draw):
    ramp = np.linspace(10000, 50000, 128 * 128).astype(np.uint16).reshape(128, 128, 1)
    scan = Raster(ramp, "L", grey_profile(1.8))
    result = draw(init_img=encode_picture(scan), mask=spot((128, 128), (10, 10, 70, 60)), steps=1)
    rest = read_raster(result.pictures[0].png()).values[80:]
    assert len(np.unique(rest)) == ramp[80:].size
    assert np.abs(rest / 257 - np.asarray(scan.in_srgb())[80:]).max() <= 1.5
    assert (rest / 257 - ramp[80:] / 257).min() > 5  # so the profile was applied
