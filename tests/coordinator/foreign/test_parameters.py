"""`--from` with the parameters of A1111, Forge and stable-diffusion.cpp."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from sdnet import Lora, Options, SdnetError, options_from_picture
from sdnet.families import load_model
from sdnet.foreign import parameters
from sdnet.pictures import Parameters, encode_picture
from sdnet.pipeline.stages.save import _drawn_parameters
from support import small_models, small_transformers
from support.preparing import first_task

GREY = Image.new("RGB", (64, 64), "grey")
PLAIN = {"Steps": 20, "Sampler": "Euler a", "CFG scale": 7, "Seed": 1, "Size": "512x512", "Model": "demo"}
HIRES = {"Hires upscale": 2, "Denoising strength": 0.5}
IMG2IMG = {"Denoising strength": 0.5}
SD_CPP = (
    "a # cat\nSteps: 20, CFG scale: 7.000000, Guidance: 3.500000, Eta: {eta}, Seed: 42, Size: 512x512, Model: demo, "
    "RNG: cuda, Sampler: {sampler}, {more}Version: stable-diffusion.cpp"
)
# Every key that those tools write or once wrote, with a value at which it changes the picture.
CHANGING = {
    **{"Steps": 9, "Sampler": "Heun", "Schedule type": "Karras", "CFG scale": 3, "Seed": 2, "Size": "64x64"},
    **{"Clip skip": 2, "RNG": "CPU", "Sampler RNG": "cpu", "ENSD": 31337, "Eta": 0.5, "Flow shift": 3, "Shift": 3},
    **{"Variation seed": 5, "Variation seed strength": 0.3, "Seed resize from": "256x256", "Emphasis": "No norm"},
    **{"Pad conds": True, "Pad conds v0": True, "Old prompt editing timelines": True, "Max tokens": 150},
    **{"Discard penultimate sigma": True, "SGM noise multiplier": True, "Downcast alphas_cumprod": True},
    **{"Custom Sigmas": "[9, 3, 0]", "Sigma churn": 0.2, "Sigma noise": 1.01, "Noise Schedule": "Zero Terminal SNR"},
    **{f"Schedule {part}": 2 for part in ("min sigma", "max sigma", "rho")},
    **{f"Beta schedule {part}": 0.7 for part in ("alpha", "beta")},
    **{"UniPC variant": "bh2", "UniPC skip type": "logSNR", "UniPC order": 2, "UniPC lower order final": False},
    **{"KDiff Sched Type": "karras", "Enable Custom KDiffusion Schedule": True, "Skip Early CFG": 0.2, "NGMS": 1},
    **{"Face restoration": "CodeFormer", "GFPGAN": True, "Tiling": True, "Refiner": "xl", "Hypernet": "anime"},
    **{"Token merging ratio": 0.4, "Token merging ratio hr": 0.4, "Token merging random": True, "Script": "Loopback"},
    **{"VAE": "other", "Model VAE": "other", "VAE Encoder": "TAESD", "VAE Decoder": "TAESD", "Module 1": "other"},
    **{"TE": "other", "Uncond Unet": "other", "FP8 weight": "Enable", "Diffusion in Low Bits": "bnb-nf4"},
    **{"TI hashes": "gloom: 0123456789ab", "TI": "gloom", "Used embeddings": "gloom [4f0a]", "Denoising strength": 0.4},
    **{"Image CFG scale": 1.5, "Conditional mask weight": 0.5, "Noise multiplier": 1.05, "Extra noise": 0.1},
    **{"Mask mode": "Inpaint not masked", "Mask rounding": False, "Soft inpainting enabled": True},
    **{"First pass size": "0x0", "Hires upscale": 2, "Hires resize": "640x640", "Postprocess upscaler": "SwinIR 4x"},
    **{"SLG scale": 2.5, "Extra sample args": "apg_eta=0.5", "ADetailer model": "face.pt", "freeu_enabled": True},
    **{"ControlNet 0": "Module: canny, Model: c", "Decode prompt": "a dog", "Civitai resources": '[{"type":"lora"}]'},
}
CHANGING_HIRES = {
    **{"Hires steps": 5, "Hires upscaler": "Lanczos", "Hires CFG Scale": 3, "Hires sampler": "Heun"},
    **{"Hires schedule type": "Karras", "Hires prompt": "a dog", "Hires negative prompt": "fog", "Hires scale": 1.5},
    **{"Hires checkpoint": "other", "Hires Module 1": "Built-in", "Hires custom sigmas": "[3, 1, 0]"},
}
CHANGING_IMG2IMG = {
    **{"Mask blur": 4, "Masked content": "latent noise", "Inpaint area": "Only masked", "SD upscale overlap": 64},
    **{"SD upscale upscaler": "Lanczos", "Img2Img upscaler": "Lanczos", "Denoising strength change factor": 0.9},
}


def read(text, **changes):
    return options_from_picture(encode_picture(GREY, parameters=str(text)), changes)


def outcome(settings, caplog, **changes):
    caplog.clear()
    try:
        return read(Parameters("a cat", "", PLAIN | settings), **changes), caplog.text
    except SdnetError as refusal:
        return None, str(refusal)


@pytest.mark.parametrize(
    ("context", "key", "value"),
    [
        (context, *entry)
        for context, table in (({}, CHANGING), (HIRES, CHANGING_HIRES), (IMG2IMG, CHANGING_IMG2IMG))
        for entry in table.items()
    ],
)
def test_a_known_setting_is_followed_or_reported(context, key, value, caplog):
    changes = {"init-img": GREY} if context is IMG2IMG else {}
    (without, silence), (options, said) = (
        outcome(each, caplog, **changes) for each in (context, context | {key: value})
    )
    assert not silence and (options != without or said)


def test_what_changes_nothing_is_ignored_in_silence(caplog):
    idle = {"Model hash": "6ce0161689", "Lora hashes": "a: 0123456789ab", "Version": "f2.0.1v1.10.1-previous-669"}
    idle |= {"Distilled CFG Scale": 3.5, "Seed resize from": "-1x-1", "Batch size": 4, "Batch pos": 2, "Tiling": False}
    idle |= {"Script": "X/Y/Z plot", "X Type": "Seed", "X Values": "1,2", "Noise multiplier": "1.0", "Clip skip": 1}
    idle |= {"Hires Module 1": "Use same choices", "Hires sampler": "Use same sampler", "Hires prompt": ""}
    assert outcome(HIRES | idle, caplog) == (outcome(HIRES, caplog)[0], "")


@pytest.mark.parametrize(
    ("sampler", "eta", "changes", "expected"),
    [
        ("euler_a discrete", "inf", {}, None),
        ("euler_a discrete", "inf", {"eta": 0.5}, 0.5),
        ("euler_a", "0.000000", {}, None),
        ("euler_a", "0.500000", {}, 0.5),
        ("tcd", "inf", {}, 0),
        ("ddim_trailing", "0.000000", {}, 0),
    ],
)
def test_stable_diffusion_cpps_eta(sampler, eta, changes, expected, caplog):
    options = read(SD_CPP.format(eta=eta, sampler=sampler, more=""), **changes)
    assert (options.eta, options.prompt_syntax, options.rng) == (expected, "sd.cpp", "cuda") and not caplog.text


def test_a_flag_mends_a_setting_before_it_is_checked():
    text = Parameters("a cat", "", PLAIN | {"Steps": 5000})
    with pytest.raises(SdnetError, match="--steps must be"):
        read(text)
    assert read(text, steps=3).steps == 3


def test_stable_diffusion_cpps_hires_pass_lists_and_json(caplog):
    more = "Custom Sigmas: [14.6100, 3.5000, 0.0000], Hires upscale: Latent (antialiased), Hires scale: 1.500000, "
    more += "Hires resize: 0x0, Hires steps: 0, Denoising strength: 0.600000, "
    record = {"prompt": {"positive": "a, b: c"}, "sampling": {"flow_shift": None, "guidance": {"img_cfg": None}}}
    text = SD_CPP.format(eta="inf", sampler="dpm++2m", more=more) + ", SDCPP: {}"
    options = read(text.format(json.dumps(record)))
    assert (options.hires, options.hires_scale, options.hires_upscaler) == (True, 1.5, "Latent")
    assert (options.sigmas, options.scheduler, options.hires_denoising_strength) == ((14.61, 3.5, 0), "discrete", 0.6)
    assert not caplog.text
    for name, more in {
        "control_net": {"models": {"control_net": "canny.pth"}},
        "cache": {"cache": {"requested_mode": "ucache"}},
        "shifted_timestep": {"sampling": {"shifted_timestep": 250}},
        "img-cfg-scale": {"sampling": {"guidance": {"txt_cfg": 7, "img_cfg": 2}}},
        "vid_gen": {"mode": "vid_gen"},
    }.items():
        read(text.format(json.dumps(more)))
        assert name in caplog.text


def test_forges_modules_and_hires_guidance_are_followed(tmp_path, caplog):
    small_models.save(tmp_path / "VAE/bright.safetensors", small_models.ldm_vae_tensors())
    stated = HIRES | {"Hires CFG Scale": 3.5, "Module 1": "bright", "Version": "f2.0.1v1.10.1"}
    options = read(Parameters("a cat", "", PLAIN | stated), models_dir=tmp_path)
    assert (options.vae, options.hires_cfg_scale) == (str(tmp_path / "VAE/bright.safetensors"), 3.5)
    passes = first_task(**vars(options) | {"vae": None}).diffusion.passes
    assert [each.recipe.cfg_scale for each in passes] == [7, 3.5]
    assert not caplog.text


def test_a_lone_denoisers_files_are_found_beside_the_picture(tmp_path, caplog):
    files = small_transformers.write_files(tmp_path, "z-image")
    names = {key: files[key].name for key in files}
    more = "TE: {llm}, Unet: {diffusion_model}, VAE: {vae}, ".format(**names)
    (tmp_path / "a.txt").write_text(SD_CPP.format(eta="inf", sampler="euler", more=more).replace("demo", ""))
    options = options_from_picture(tmp_path / "a.txt")
    assert {key: getattr(options, key) for key in files} == {key: str(path) for key, path in files.items()}
    assert not caplog.text


@pytest.mark.parametrize(
    ("stated", "syntax", "prompt"),
    [
        ({"Version": "v1.10.1"}, "a1111", "a #1"),
        ({"Version": "v1.7.0"}, None, r"a \#1"),
        ({"Version": "v1.5.2"}, "a1111-1.5", "a #1"),
    ],
)
def test_a_prompt_is_read_as_its_version_read_it(stated, syntax, prompt):
    options = read(Parameters("a #1", "", PLAIN | stated))
    assert (options.prompt_syntax, options.prompt) == (syntax, prompt)


def test_the_oldest_hires_fix_states_the_finished_size():
    options = read(Parameters("a", "", PLAIN | {"Size": "1024x768", "First pass size": "0x0"} | IMG2IMG))
    assert (options.width, options.height, options.hires_width, options.hires_height) == (640, 448, 1024, 768)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_read_as_people_save_it(tmp_path, encoding):
    text = str(Parameters("ein Bär,\nim Wald", "fog", PLAIN))
    (tmp_path / "params.txt").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert options_from_picture(tmp_path / "params.txt") == read(text)


def test_settings_copied_from_a_page_may_be_wrapped(tmp_path, caplog):
    text = str(Parameters("a cat", "", PLAIN))
    (tmp_path / "a.txt").write_text(text.replace(", ", ",\n").replace(": ", ":\xa0") + "\nTemplate: a {cat|dog},\nx: y")
    assert options_from_picture(tmp_path / "a.txt") == read(text) and not caplog.text
    assert read(f"{text}, upscaled twice").steps == 20 and "'upscaled twice'" in caplog.text
    (tmp_path / "a.txt").write_text("a cat")
    with pytest.raises(SdnetError, match="--prompt-file"):
        options_from_picture(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("chunks", "tool"),
    [
        ({"invokeai_metadata": "{}"}, "InvokeAI"),
        ({"Software": "NovelAI", "Comment": '{"steps": 28}'}, "NovelAI"),
        ({"parameters": '{"sui_image_params": {"prompt": "a", "steps": 9, "seed": 1}}'}, "SwarmUI"),
    ],
)
def test_another_tools_picture_is_refused_by_its_name(tmp_path, chunks, tool):
    info = PngImagePlugin.PngInfo()
    for key, text in chunks.items():
        info.add_text(key, text)
    GREY.save(tmp_path / "a.png", pnginfo=info)
    with pytest.raises(SdnetError, match=f"drawn by {tool}"):
        options_from_picture(tmp_path / "a.png")


def test_sdnets_own_text_gives_its_options_back(tmp_path, caplog):
    lora = small_models.write_lora(tmp_path / "ink.safetensors", load_model("demo"))
    own = {"sampler-rng": "cuda", "ensd": 5, "emphasis": "no-norm", "pad-prompts": False, "sigmas": "9,3,0"}
    own |= {"hires-cfg-scale": 2, "hires-prompt": "a, b: c", "hires-sampler": "heun", "sgm-noise-multiplier": True}
    asked = Options(prompt="a [b:c:0.5] # d", model="demo", sampling_method="DPM++ SDE", lora=Lora(lora, 0.5, 0, 2))
    task = first_task(**vars(asked.updated(own)))
    ready = task.diffusion
    again = first_task(**vars(read(_drawn_parameters(task, ready), lora_model_dir=tmp_path))).diffusion
    assert [(each.recipe, each.sigmas) for each in again.passes] == [
        (each.recipe, each.sigmas) for each in ready.passes
    ]
    assert again.model.unet.weights == ready.model.unet.weights
    assert again.model.text_encoders[0].weights == ready.model.text_encoders[0].weights
    assert all(
        again.options.to_dict()[flag] == ready.options.to_dict()[flag]
        for flag in parameters.PLAIN_SETTINGS.values()
        if flag in ready.options.to_dict()
    )


KEYS = st.sampled_from([*parameters.SETTINGS, "Module 1", "TE"])
VALUES = st.sampled_from(
    ["", "0", "1", "-1", "inf", "0x0", "9" * 5000, "[1", "{}", "[]", "sdnet", "stable-diffusion.cpp"]
)


@settings(max_examples=300)
@given(st.dictionaries(KEYS, VALUES | st.text(max_size=8), max_size=6))
def test_any_settings_are_read_or_refused_clearly(stated):
    with suppress(SdnetError):
        assert read(Parameters("a cat", "", PLAIN | stated)).prompt == "a cat"


@settings(max_examples=300)
@given(st.dictionaries(KEYS.filter(lambda key: key != "Steps"), st.text(max_size=12), max_size=5))
def test_any_value_survives_being_written(stated):
    stated = {"Steps": "1"} | stated
    assert Parameters.parse(str(Parameters("a", "b", stated))).settings == stated
