"""Upscalers on real workers of both back ends, against spandrel's networks."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import sdnet
from sdnet import Cancellation, Cancelled, Events, Options, Pipeline, SdnetError
from sdnet.pictures import Parameters
from support import spandrel_nets
from support.pixels import blotches, psnr
from support.upscalers import write_upscaler
from support.workers import KEY, Worker, start_workers


def speckled(size):
    noise = np.random.default_rng(1).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((np.asarray(blotches(0, size)) + noise).clip(0, 255).astype(np.uint8))


def upscaling(picture, model, **changes):
    return Options(mode="upscale", init_img=picture, upscale_model=model, type="f32").updated(changes)


def renamed(state, names):
    for old, new in names.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def unshuffled(state, side):
    first = state["conv_first.weight"]
    return state | {
        "conv_first.weight": first.repeat_interleave(side**2, 1) * (0.5 + torch.rand(1, 3 * side**2, 1, 1)) / side**2
    }


def plus(state):
    return state | {
        f"model.1.sub.{block}.RDB{n}.conv1x1.weight": torch.randn(32, 64, 1, 1) / 8
        for block in (0, 1)
        for n in (1, 2, 3)
    }


XINNTAO = {"conv_body": "trunk_conv", "body.": "RRDB_trunk.", "rdb": "RDB", "conv_up": "upconv", "conv_hr": "HRconv"}
LAYOUTS = {
    "old": ("old", 4, lambda state: state),
    "old 1x": ("old", 1, lambda state: state),
    "old 8x": ("old", 8, lambda state: state),
    "ESRGAN+": ("old", 2, plus),
    "new": ("esrgan", 4, lambda state: renamed(state, XINNTAO)),
    "Real-ESRGAN": ("esrgan", 4, lambda state: {"params": {k: v * 0 for k, v in state.items()}, "params_ema": state}),
    "Real-ESRGAN x2": ("esrgan", 4, lambda state: {"params_ema": unshuffled(state, 2)}),
    "Real-ESRGAN x1": ("esrgan", 4, lambda state: unshuffled(state, 4)),
    "compact": ("compact", 4, lambda state: {"params": state}),
    "compact x3": ("compact", 3, lambda state: {f"module.{name}": tensor for name, tensor in state.items()}),
}


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upscalers")
    return {kind: write_upscaler(folder / f"{kind}.safetensors", kind, 2) for kind in ("esrgan", "compact")}


@pytest.mark.parametrize(
    ("layout", "place"), [*((name, "desk") for name in LAYOUTS), ("old", "phone"), ("compact", "phone")]
)
def test_each_layout_matches_spandrel(pipeline, tmp_path, layout, place):
    kind, scale, arrange = LAYOUTS[layout]
    torch.manual_seed(0)
    state = arrange(load_file(write_upscaler(tmp_path / "plain.safetensors", kind, scale, width=64, depth=2)))
    if place == "desk":
        torch.save(state, path := tmp_path / "network.pth", _use_new_zipfile_serialization=kind != "old")
    else:
        save_file(state.get("params", state), path := tmp_path / "network.safetensors")
    picture = speckled((23, 18))
    ours = pipeline.generate(upscaling(picture, path, place=place)).image
    theirs = spandrel_nets.enlarge(spandrel_nets.load(state), picture)
    assert ours.size == theirs.size and psnr(ours, theirs) > 55
    assert psnr(ours, picture.resize(ours.size, Image.Resampling.NEAREST)) < 40


@pytest.mark.parametrize("kind", ["esrgan", "compact"])
@pytest.mark.usefixtures("no_overtaking")
def test_tiles_go_to_all_workers_and_leave_no_seams(pipeline, networks, kind):
    picture = speckled((201, 150))
    whole = pipeline.generate(upscaling(picture, networks[kind], place="desk"))
    tiled = pipeline.generate(upscaling(picture, networks[kind], upscale_tile_size=48))
    assert len(whole.step_seconds) == 1 and len(tiled.step_seconds) > 15
    assert sorted(tiled.report()["plan"]["upscaler"]) == ["desk", "phone"]
    assert psnr(whole.image, tiled.image) > 50
    assert np.abs(np.asarray(whole.image, int) - np.asarray(tiled.image)).max() <= 2


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_lost_worker_costs_one_tile(desk_and_phone, pipeline, networks, monkeypatch, fault):
    options, asked = upscaling(speckled((300, 200)), networks["compact"], upscale_tile_size=32), []
    network_input = sdnet.families.upscalers.Upscaler.input
    monkeypatch.setenv("SDNET_KEY", KEY)

    with start_workers(Worker("opencl", "frail", args=["-t", 1])) as (frail,):

        def counted(network, pixels):
            asked.append(1)
            if len(asked) == 20:
                getattr(frail, fault)()
            return network_input(network, pixels)

        with Pipeline([desk_and_phone[0].address, frail.address], discover=False) as own:
            expected = own.generate(options, place="frail")
            monkeypatch.setattr(sdnet.families.upscalers.Upscaler, "input", counted)
            result = own.generate(options)
    assert len(result.step_seconds) <= len(asked) <= len(result.step_seconds) + 2  # the lost one, and one overtaken
    assert psnr(result.image, expected.image) > 60


def test_cancelling_stops_the_tiles(pipeline, networks):
    stop, heard = Cancellation(), []

    class Stopper(Events):
        def step(self, step):
            heard.append(step)
            stop.cancel()

    with pytest.raises(Cancelled):
        pipeline.generate(
            upscaling(speckled((300, 200)), networks["compact"], upscale_tile_size=32), Stopper(), cancellation=stop
        )
    assert len(heard) == 1 and heard[0].total > 50 and heard[0].preview().width > heard[0].preview().height


def test_scale_repeats_and_transparency(pipeline, networks):
    picture = speckled((20, 12))
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))

    def size(resample=Image.Resampling.LANCZOS, **changes):
        image = pipeline.generate(upscaling(picture, networks["compact"], place="desk", **changes)).image
        assert psnr(image.getchannel("A"), picture.getchannel("A").resize(image.size, resample)) > 35
        return image.size

    assert [size(), size(upscale_repeats=2), size(upscale_scale=1.5), size(upscale_scale=5)] == [
        *((40, 24), (80, 48), (30, 18), (100, 60))
    ]
    assert size(Image.Resampling.NEAREST, upscale_model="nearest", upscale_scale=8) == (160, 96)


def test_generate_enlarges_afterwards_and_between_the_passes(draw, pipeline, networks):
    folder, plain = networks["esrgan"].parent, draw(steps=2)
    after = draw(steps=2, upscale_model="esrgan", upscalers_dir=folder, place="desk,upscaler=phone")
    assert after.report()["plan"]["upscaler"] == ["phone"] and after.report()["plan"]["unet"] == ["desk"]
    assert psnr(after.image, pipeline.generate(upscaling(plain.image, networks["esrgan"], place="phone")).image) > 60
    assert Parameters.parse(after.pictures[0].parameters).settings["Postprocess upscaler"] == "esrgan"
    again = sdnet.options_from_picture(after.pictures[0].png(), {"place": "desk,upscaler=phone"})
    assert pipeline.generate(again).pictures[0].png() == after.pictures[0].png()
    assert "leaves out the upscaler" in pipeline.plan(again).reasons[-1]
    assert "covers 1 of the 2 pictures" in pipeline.plan(again.updated({"vary": "type=f32,bf16"})).reasons[-2]

    hires = {"steps": 2, "hires_scale": 1.5, "hires_steps": 1, "hires_denoising_strength": 0.1}
    network, lanczos = draw(hires_upscaler=networks["esrgan"], **hires), draw(hires_upscaler="Lanczos", **hires)
    assert network.image.size == (192, 192) and 15 < psnr(network.image, lanczos.image) < 45
    assert "upscaler" in network.report()["plan"] and "upscaler" not in lanczos.report()["plan"]


def test_a_picture_that_cannot_be_enlarged_is_saved_as_drawn(draw, networks, tmp_path, caplog):
    state = load_file(networks["compact"])
    save_file(state | {"body.0.bias": state["body.0.bias"] * torch.nan}, broken := tmp_path / "broken.safetensors")
    with pytest.raises(SdnetError, match=r"finite|NaN"):
        draw(steps=1, upscale_model=broken, output=tmp_path / "out.png")
    assert Image.open(tmp_path / "out.png").size == (128, 128) and "saved as it was drawn" in caplog.text


def test_what_is_no_upscaler_is_refused_before_any_work(pipeline, networks, tmp_path):
    state, picture = load_file(networks["esrgan"]), speckled((64, 64))
    files = {
        "1 channels into 3": state | {"conv_first.weight": state["conv_first.weight"][:, :1].contiguous()},
        "lacks conv_hr.bias": {name: tensor for name, tensor in state.items() if name != "conv_hr.bias"},
        "SwinIR": {"conv_first.weight": torch.ones(1), "layers.0.residual_group.blocks.0.norm1.weight": torch.ones(1)},
    }
    for cause, tensors in files.items():
        save_file(tensors, path := tmp_path / f"{len(cause)}.safetensors")
        with pytest.raises(SdnetError, match=cause):
            pipeline.prepare(upscaling(picture, path))
    for cause, options in {
        "would make a picture of 16384x16384": upscaling(picture, networks["esrgan"], upscale_repeats=8),
        "is for hires fix": upscaling(picture, "Latent"),
        "must name the network": upscaling(picture, None),
        "must name the picture": upscaling(None, networks["esrgan"]),
        "give it with --upscale-model": Options(model=networks["compact"]),
    }.items():
        with pytest.raises(SdnetError, match=cause):
            pipeline.prepare(options)


def test_the_command_enlarges_a_folder_and_overwrites_nothing(desk_and_phone, networks, tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_KEY", KEY)
    speckled((40, 30)).save(tmp_path / "кот.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    speckled((40, 30)).save(tmp_path / "upright.jpg", exif=exif)
    words = ["upscale", ".", "--upscale-model", networks["compact"], "--worker", desk_and_phone[0].address, "--json"]
    done = subprocess.run([sys.executable, "-m", "sdnet", *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sizes = {name: Image.open(tmp_path / name).size for name in json.loads(done.stdout)["images"]}
    assert sizes == {"upright.png": (60, 80), "кот_2.png": (80, 60)}
    assert Image.open(tmp_path / "кот.png").size == (40, 30)
