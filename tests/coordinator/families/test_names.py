"""What sdnet assumes from a file's name, and that `Recipe.preset` repeats it under any other name."""

import logging
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet import Pipeline
from sdnet.families import ModelError
from sdnet.families.naming import ParsedName
from sdnet.families.sd.model import guess_few_step_preset
from sdnet.files.sources import telling_names
from sdnet.runs import PhaseKind
from sdnet.sampling import PRESETS
from support import small_models, small_transformers
from support.preparing import first_task

FINE_TUNES = (
    "DreamShaperXL_Turbo_v2_1 juggernautXL_v9Rdphoto2Lightning dreamshaperXL_v21TurboDPMSDE sogniXLturbo_alpha1 "
    "RealVisXL_V5.0_Lightning_fp16 wildcardxXLLIGHTNING_wildcardxXL realisticVisionV60B1_v51HyperVAE "
    "Juggernaut_X_RunDiffusion_Hyper turbovisionxlSuperFastXL_v431 jibMixRealisticXL_v10Lightning46Step "
    "juggernautXL_juggXILightningByRD sdxlTurbo_unstableMix"
)
ORDINARY = (
    "dreamshaper_8 hyperrealism_v3 HyperRealism_v30 epicHyperRealism hyperfusion_v7 turbo_car_style lightningBoltMix "
    "turbocharged_v1 turbine pixelMix_nonTurbo sd_xl_base_1.0 calcMix model-12000steps"
)
STYLES = (
    "lightning LightningXL lightning_bolts_sdxl lightning_magic-1500steps turbo_car_style hyperrealism hyper_detail_xl "
    "HyperXL ink_for_sdxl_turbo pixel_art_lcm hyperlapse_v2_steps"
)


def guessed(model="plain", lora=None):
    guess = guess_few_step_preset([ParsedName(model)], [ParsedName(lora)] if lora else [])
    return guess and (guess.preset, guess.steps or PRESETS[guess.preset].steps)


def test_checkpoints_as_they_are_published():
    expected = dict.fromkeys(FINE_TUNES.split(), ("few-step", 6)) | dict.fromkeys(ORDINARY.split())
    expected |= {
        "Juggernaut_RunDiffusionPhoto2_Lightning_4Steps": ("few-step", 4),
        "sd_xl_turbo_1.0_fp16": ("turbo", 1),
        "sd-turbo": ("turbo", 1),
        "sdxl_lightning_8step": ("lightning", 8),
        "sdxl_lightning_2step_unet": ("lightning", 2),
        "dmd2_sdxl_4step_unet_fp16": ("dmd", 4),
        "photoMix_v40DMD2": ("dmd", 6),
        "DreamShaper8_LCM": ("lcm", 6),
    }
    assert {name: guessed(name) for name in expected} == expected
    for name in ("sdxl_lightning_1step_x0", "Hyper-SDXL-1step-Unet-Comfyui.fp16", "dmd2_sdxl_1step_unet"):
        with pytest.raises(ModelError, match=r"one-step .* 2 steps or more"):
            guessed(name)


def test_loras_as_they_are_published():
    expected = dict.fromkeys(STYLES.split()) | {
        "Hyper-SD15-8steps-CFG-lora": ("hyper-sd-8-cfg", 8),
        "Hyper-SDXL-1step-lora": ("hyper-sd-1", 1),
        "hypersd15-2steps": ("hyper-sd-2", 2),
        "lcm-lora-sdv1-5": ("lcm", 4),
        "LCM_LoRA_Weights_SD15": ("lcm", 4),
        "TCD-SD21-base-LoRA": ("tcd", 4),
        "sdxl_lightning_8step_lora": ("lightning", 8),
        "SDXL-Lightning": ("lightning", 4),
        "dmd2_sdxl_4step_lora_fp16": ("dmd", 4),
        "sd_xl_turbo_lora_v1": ("turbo", 4),
    }
    assert {name: guessed(lora=name) for name in expected} == expected
    assert guessed("DreamShaperXL_Turbo_v2_1", "lcm-lora-sdxl") == ("lcm", 4)


@given(st.lists(st.sampled_from(["hyper", "SD", "xl", "Turbo", "lcm", "cfg", "_", "3", "12", "steps", "non", "é"])))
def test_any_name_gives_a_known_preset_or_none(pieces):
    for guess in (guessed("".join(pieces)), guessed(lora="".join(pieces))):
        assert guess is None or 1 <= guess[1] <= 16


def test_a_name_is_taken_from_where_its_makers_chose_it():
    for given_as, names in {
        "/m/RealVisXL_V5.0_Lightning.safetensors": ["RealVisXL_V5.0_Lightning"],
        "/m/lcm-lora-sdxl/pytorch_lora_weights.safetensors": ["lcm-lora-sdxl"],
        "/m/klein-kv/transformer/diffusion_pytorch_model-00001-of-00002.safetensors": ["klein-kv"],
        "/c/models--owner--klein-kv/snapshots/abc": ["klein-kv"],
        "turbo/RealVisXL_V5.0": ["RealVisXL_V5.0"],
        "Comfy-Org/z_image:split_files/z_image_bf16.safetensors": ["z_image_bf16", "z_image"],
    }.items():
        assert telling_names(given_as) == names


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    written = {each: small_transformers.write_files(folder, each) for each in ("klein", "z-image", "qwen-image")}
    return written | {"sd": {"model": small_models.write_checkpoint(folder / "plain.safetensors")}}


def prepared(files, pipeline=None, **options):
    """A picture's model, options and denoiser, with the recipe and the noise levels that it was laid out with."""
    task = first_task(pipeline, **files, width=64, height=64, **options)
    [run] = next(phase for phase in task.workload.phases if phase.stage is PhaseKind.SAMPLING).runs
    [only] = task.diffusion.passes
    return SimpleNamespace(model=task.model, options=task.options, denoiser=run, recipe=only.recipe, sigmas=only.sigmas)


def called(files, name, folder):
    option = "model" if "model" in files else "diffusion_model"
    return files | {option: shutil.copy(files[option], folder / name)}


def sampling(request):
    """All that decides how it is sampled, less the identity of the weights."""
    return request.recipe, request.sigmas, request.denoiser.blueprint.arguments[1:]


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("sd", "DreamShaperXL_Turbo_v2_1.safetensors", ("few-step", 6, 2)),
        ("z-image", "z_image_bf16.safetensors", ("base", 50, 5)),
        ("klein", "flux-2-klein-9b-kv-fp8.safetensors", ("kv", 4, 1)),
        ("qwen-image", "qwen_image_2.1_turbo_int8_convrot.safetensors", ("turbo", 8, 1)),
    ],
)
def test_an_assumption_is_said_once_and_repeated_by_its_preset(files, tmp_path, caplog, family, name, expected):
    caplog.set_level(logging.INFO, "sdnet")
    named = called(files[family], name, tmp_path)
    with Pipeline(discover=False) as pipeline:
        prepared(named, pipeline, seed=1)
        first = prepared(named, pipeline, seed=2)
    assert (first.recipe.preset, first.options.steps, first.options.cfg_scale) == expected
    [line] = caplog.messages
    assert f"assumes --preset {expected[0]}" in line and "overrides this" in line

    recorded = {key: getattr(first.options, key) for key in ("steps", "cfg_scale", "sampling_method", "scheduler")}
    assert sampling(prepared(files[family], preset=first.recipe.preset, **recorded)) == sampling(first)
    plain = prepared(called(files[family], "mine", tmp_path))
    assert plain.recipe.preset == "none" and sampling(prepared(named, preset="none")) == sampling(plain)


def test_the_transformers_variants(files):
    def preset(model, name, lora=None):
        guess = model.guess_preset([ParsedName(name)], [ParsedName(lora)] if lora else [])
        return guess and guess.preset

    z_image, klein, qwen = (prepared(files[family]).model for family in ("z-image", "klein", "qwen-image"))
    for name in ("z_image", "z-image-Q4_K_M", "Z_Image_fp8_e4m3fn", "zImageBase", "mix_ZiB_v2", "z_image_de_turbo_v1"):
        assert preset(z_image, name) == "base", name
    for name in ("z_image_turbo_bf16", "zImageTurbo_v1", "z-image-turbo-Q8_0", "mix_zitV3"):
        assert preset(z_image, name) == "turbo", name
    assert preset(z_image, "baseball_zImage_v1") == "none"
    assert preset(z_image, "z_image_bf16", "Z-Image-Fun-Lora-Distill-8-Steps") == "turbo"
    assert preset(z_image, "z_image_bf16", "ink_z_image_turbo") == "base"
    names = ("flux-2-klein-base-4b", "flux-2-klein-9b-Q4_K_M", "flux2Klein9BKV_fp8", "FLUX.2-klein-9b-kv")
    assert [preset(klein, name) for name in names] == ["base", "turbo", "kv", "kv"]
    assert preset(qwen, "qwen_image_2.1_bf16", "turbo_car") is None
    assert preset(qwen, "qwen_image_2.1_bf16", "Qwen-Image-Lightning-8steps-V1.0") == "lightning"


def test_qwen_image_turbo_has_its_published_noise_levels(files, tmp_path):
    request = prepared(called(files["qwen-image"], "Qwen-Image-2.1-Turbo-Q4_0.gguf", tmp_path))
    levels = [1, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568, 0]
    assert request.sigmas == pytest.approx(levels)
