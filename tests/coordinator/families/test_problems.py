"""Errors and warnings name the option at fault, and keep flags and shell commands out of what the page shows."""

import re

import numpy as np
import pytest
from PIL import Image

from sdnet import SdnetError
from sdnet.context import Context
from sdnet.families import Prompts, load_model
from sdnet.families.describing import describe
from sdnet.families.upscalers import load_upscaler
from sdnet.pictures import read_mask
from sdnet.sampling import PRESETS, choose_recipe
from sdnet.text import find_lora
from sdnet.text.wildcards import Wildcards
from support import small_models
from support.small_models import save

FOR_A_TERMINAL = re.compile(r"(?<![\w-])--?[a-z]|UNet|'(pip|git|sdnet) ")


@pytest.fixture(scope="module")
def demo():
    return load_model("demo")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, demo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    small_models.write_lora(tmp_path / "ink.safetensors", demo)
    save(tmp_path / "adapter.safetensors", {"body.0.block1.weight": np.ones((2, 2, 2, 2), "f2")})
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "list.txt").write_text("{@a|b}")


@pytest.mark.parametrize(
    ("field", "fail"),
    [
        ("model", lambda demo: load_model("ink.safetensors")),
        ("model", lambda demo: load_model("pointer.safetensors")),
        ("diffusion_model", lambda demo: load_model("demo", diffusion_model="absent.gguf")),
        ("vae", lambda demo: load_model("demo", vae="ink.safetensors")),
        ("taesd", lambda demo: load_model("demo", taesd="absent.pt")),
        ("clip_l", lambda demo: load_model("demo", clip_l="ink.safetensors")),
        ("llm", lambda demo: load_model("demo", llm="ink.safetensors")),
        ("lora", lambda demo: demo.with_loras([("adapter.safetensors", 1)])),
        ("control_net", lambda demo: demo.load_controlnet("ink.safetensors")),
        ("ip_adapter", lambda demo: demo.with_ip_adapters(["ink.safetensors"])),
        ("ref_image", lambda demo: demo.fit_references([])),
        ("upscale_model", lambda demo: load_upscaler("ink.safetensors")),
        ("prompt", lambda demo: demo.parse(Prompts("(" * 99, ""))),
        ("negative_prompt", lambda demo: demo.parse(Prompts("", "(" * 99))),
        ("embd_dir", lambda demo: demo.parse(Prompts("", "", embedding_folder="absent"))),
        ("prompt", lambda demo: find_lora("ink")),
        ("wildcards_dir", lambda demo: Wildcards("absent").draw("__list__", 0)),
        ("", lambda demo: Wildcards(".").draw("__list__", 0)),
        ("mask", lambda demo: read_mask(Image.new("RGBA", (8, 8)))),
        ("sampling_method", lambda demo: choose_recipe(PRESETS["lcm"], sampler="oiler")),
        ("scheduler", lambda demo: choose_recipe(PRESETS["lcm"], scheduler="carass")),
        ("preset", lambda demo: choose_recipe(PRESETS["lcm"], preset="quick")),
        ("eta", lambda demo: choose_recipe(PRESETS["tcd"], eta=2)),
    ],
)
def test_an_error_names_its_option_and_spells_out_no_flag(demo, field, fail):
    with pytest.raises(SdnetError) as caught:
        fail(demo)
    problem = caught.value.problem
    assert problem.field == field
    assert not [
        text for text in (*problem.cause, problem.remedy) if isinstance(text, str) and FOR_A_TERMINAL.search(text)
    ]


def test_a_warning_goes_to_the_request_and_keeps_its_flag_for_the_terminal(demo):
    with Context().active() as context:
        demo.parse(Prompts("embedding:absent", "embedding:absent"))
    [problem] = context.warnings
    assert problem.cause == ("there is no textual inversion 'absent', so it is left out",)
    assert (problem.remedy, problem.usage) == ("", "see --embd-dir")


def test_a_listing_gives_the_cause_without_the_remedy():
    assert describe("pointer.safetensors", "model").problem == "is a Git LFS pointer, not the model itself"


def test_too_many_loras_are_not_taken_for_a_lora_of_another_shape(demo):
    layer = {"conv_out.lora_down.weight": np.ones((1, demo.unet.weights["conv_out.weight"].shape[1], 3, 3), "f2")}
    save("one.safetensors", layer | {"conv_out.lora_up.weight": np.ones((demo.latent.channels, 1, 1, 1), "f2")})
    with pytest.raises(SdnetError, match=r"cannot be added: .* formula is too long; use fewer LoRAs"):
        demo.with_loras([("one.safetensors", 1)] * 200)
