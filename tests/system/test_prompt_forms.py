"""Other tools' prompt forms and settings, drawn on real workers."""

import numpy as np
import pytest
from PIL import Image

from sdnet import Control, Lora, Options, options_from_picture
from sdnet.cluster import Session
from sdnet.families import load_model
from sdnet.pipeline.denoise import Drawing
from support import small_models
from support.pixels import psnr

SMALL = {"width": 64, "height": 64}


@pytest.fixture(scope="module")
def small(draw):
    return lambda **changes: draw(**SMALL | changes).image


@pytest.fixture(scope="module")
def webui(tmp_path_factory):
    root, demo = tmp_path_factory.mktemp("webui"), load_model("demo")
    small_models.write_checkpoint(root / "models/Stable-diffusion/sd15/dreamy.safetensors")
    small_models.write_embedding(root / "embeddings/haze.safetensors", demo)
    small_models.write_embedding(root / "elsewhere/gloom.safetensors", demo)
    small_models.write_bundling_lora(root / "models/Lora/ink_v3.safetensors", demo, metadata={"ss_output_name": "last"})
    return root


@pytest.mark.parametrize(
    ("prompt", "same_as"),
    [
        ("# a blue boat\na red house # at night", "a red house"),
        ("a [red:blue:1.0] house", "a red house"),
        ("a [blue:red:0] house", "a red house"),
        ("a [red|red] house", "a red house"),
        ("a red house :1 AND a blue boat :0", "a red house"),
        ("a red house :0.25 AND a red house :0.75", "a red house"),
    ],
)
def test_prompts_that_mean_the_same(small, prompt, same_as):
    assert psnr(small(prompt=prompt), small(prompt=same_as)) > 60


def test_and_adds_each_prompts_guidance(small):
    assert psnr(small(prompt="a red house :2", cfg_scale=3), small(prompt="a red house", cfg_scale=6)) > 60
    assert psnr(small(prompt="a red house :3", cfg_scale=1), small(prompt="a red house", cfg_scale=3)) > 60
    # Against the negative prompt, a second one of weight -1 takes its place.
    swapped = small(prompt="a red house AND a blue boat :-1 AND :1", negative_prompt="a blue boat", cfg_scale=1)
    assert psnr(swapped, small(prompt="a red house AND :1", negative_prompt="a blue boat", cfg_scale=1)) > 60
    assert psnr(small(prompt="a red house AND a blue boat"), small(prompt="a red house and a blue boat")) < 35


def test_an_edit_changes_the_text_at_its_step(pipeline, draw, monkeypatch):
    heard, readings, conditioning, run = [], {}, Drawing.conditioning, Session.run

    def noting_texts(*given):
        found = conditioning(*given)
        readings.update({id(inputs["text"]): reading for reading, inputs in found.items()})
        return found

    def noting_steps(session, phase, inputs, *more):
        if "latent" in inputs:
            heard.append(readings[id(inputs["text"])])
        return run(session, phase, inputs, *more)

    monkeypatch.setattr(Drawing, "conditioning", noting_texts)
    monkeypatch.setattr(Session, "run", noting_steps)
    hires = {"hires_scale": 1.5, "hires_steps": 3, "hires_denoising_strength": 0.5}
    result = draw(prompt="[red:blue:0.5][:!:1.5]", negative_prompt="[fog|rain]", **SMALL, **hires)
    assert [each.prompt for each in heard] == ["red"] * 3 + ["blue"] * 3 + ["blue!"]
    assert [each.negative for each in heard] == ["fog", "fog", "rain", "fog", "fog", "fog", "rain"]
    again = pipeline.generate(options_from_picture(result.pictures[0].png(), {"place": "desk"}))
    assert again.pictures[0].png() == result.pictures[0].png()


def test_and_with_a_controlnet_on_two_workers(small):
    settings = {
        "prompt": "a red house AND a green tree :0.5",
        "controls": [Control("demo", Image.new("RGB", (64, 64)))],
    }
    assert psnr(small(**settings, place="desk,unet=desk+phone"), small(**settings)) > 45


def test_unpadded_prompts_each_keep_their_own_length(small):
    """Guidance 0 shows the negative prompt alone, which padding would change."""
    settings = {"prompt": "a BREAK red BREAK house", "negative_prompt": "a blue boat", "cfg_scale": 0}
    alone = small(prompt="a blue boat", cfg_scale=1)
    assert psnr(small(**settings, pad_prompts=False), alone) > 60 > psnr(small(**settings), alone)


def test_the_hires_pass_takes_settings_of_its_own(small):
    hires = {"hires_scale": 1.5, "cfg_scale": 1, "prompt": "a red house"}
    plain = small(**hires)
    assert (
        psnr(small(**hires, hires_cfg_scale=1, hires_prompt="a red house", hires_sampling_method="euler"), plain) > 60
    )
    for change in (
        {"hires_cfg_scale": 7},
        {"hires_prompt": "a blue boat"},
        {"hires_sigmas": "9,2,0"},
        {"hires_sampler": "Euler Exponential"},
    ):
        assert psnr(small(**hires, **change), plain) < 45


def test_sigmas_stand_in_for_the_schedule(pipeline, small):
    [only] = pipeline.prepare(Options(model="demo", steps=4)).tasks[0].diffusion.passes
    assert psnr(small(sigmas=only.sigmas, steps=None, scheduler="exponential"), small()) > 60


def test_the_samplers_noise_may_come_from_elsewhere(small):
    for change in ({"eta_noise_seed_delta": 31337}, {"sampler_rng": "cuda"}):
        assert np.array_equal(small(**change), small())
        assert psnr(small(**change, sampler="euler_a"), small(sampler="euler_a")) < 40


@pytest.mark.parametrize("sampler", ["DPM++ 3M SDE", "DPM++ SDE"])
def test_a_brownian_sampler_redraws_tiles_and_its_own_picture(pipeline, draw, sampler):
    [first] = draw(sampler=sampler, init_img=Image.new("RGB", (96, 64), "grey"), tiled=True, tile_size=64).pictures
    assert pipeline.generate(options_from_picture(first.png(), {"place": "desk"})).pictures[0].png() == first.png()


def test_a_loras_two_weights_reach_their_own_networks(pipeline, webui):
    def model(tag):
        return pipeline.prepare(Options(prompt=tag, model="demo", models_dir=webui / "models")).tasks[0].model

    plain, whole = model(""), model("<lora:ink_v3>")
    unet_only, text_only = model("<lora:ink_v3:unet=1:te=0>"), model("<lora:last:1:0>")
    assert (unet_only.unet.weights, unet_only.text_encoders) == (whole.unet.weights, plain.text_encoders)
    assert text_only.unet is plain.unet and text_only.text_encoders[0].weights == whole.text_encoders[0].weights
    assert whole.unet.weights != plain.unet.weights


def test_a_loras_own_inversion_is_called_up_by_its_name(small, webui, caplog):
    idle = Lora(webui / "models/Lora/ink_v3.safetensors", 0)
    rows = small_models.draw("gloom", (2, load_model("demo").text_encoders[0].config.width))
    folder = small_models.save(webui / "same/gloom.safetensors", {"emb_params": rows}).parent
    bundled = small(prompt="a gloom house", lora=idle)
    assert np.array_equal(bundled, small(prompt="a gloom house", embd_dir=folder)) and not caplog.text
    assert not np.array_equal(bundled, small(prompt="a gloom house"))
    assert not np.array_equal(bundled, small(prompt="a gloom house", lora=idle, embd_dir=webui / "elsewhere"))


@pytest.mark.parametrize("given", ["models", "."])
def test_a1111s_folders_are_found(pipeline, small, webui, given):
    found = small(prompt="haze", models_dir=webui / given)
    assert np.array_equal(found, small(prompt="haze", embd_dir=webui / "embeddings"))
    assert not np.array_equal(found, small(prompt="haze"))
    assert pipeline.prepare(Options(model="dreamy", models_dir=webui / given)).tasks[0].model.label == "dreamy"
