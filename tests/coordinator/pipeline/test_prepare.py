"""All that is settled or refused before a worker is involved."""

import base64
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet import Control, Options, SdnetError, options_from_picture
from sdnet.families import load_model
from sdnet.options import OPTION_NAMES
from sdnet.pictures import encode_picture
from sdnet.pipeline import model_cache
from sdnet.pipeline.request import read_request
from sdnet.records.record import Record
from sdnet.runs import graph_of
from sdnet.sampling import SAMPLERS, Noise
from support import small_models

GREY, BLACK = Image.new("RGB", (64, 64), "grey"), Image.new("L", (64, 64))
A1111 = (
    "a cat <lora:fur:0.5>\nNegative prompt: dog\nSteps: 30, Sampler: DPM++ 2M Karras, CFG scale: 6.5, Seed: 12, "
    "Size: 512x768, Model hash: 6ce0161689, Model: dream, VAE: kl.vae.pt, Denoising strength: 0.4, Clip skip: 2, "
    "ENSD: 31337, Hires upscale: 1.5, Hires steps: 10, Hires upscaler: R-ESRGAN 4x+, Version: v1.6.0"
)


def prepared(shelf=None, **options):
    return read_request(Options.from_dict(options), shelf or model_cache.ModelCache()).tasks[0].diffusion


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    small_models.write_checkpoint(folder / "sd1.safetensors")
    xl = load_model(small_models.write_checkpoint(folder / "xl.safetensors", "sdxl"))
    small_models.write_controlnet(folder / "xl-control", "sdxl")
    small_models.write_lora(folder / "xl-lora.safetensors", xl)
    small_models.write_embedding(folder / "inversions/xlstyle.safetensors", xl)
    (folder / "cut.safetensors").write_bytes((folder / "sd1.safetensors").read_bytes()[:900_000])
    (folder / "notes.txt").write_text("no picture")
    return folder


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "cut.safetensors"}, "truncated|cut short"),
        ({"model": "xl-lora.safetensors"}, "LoRA"),
        ({"controls": [Control("xl-control", GREY)]}, "SDXL.*SD 1|SD 1.*SDXL"),
        ({"lora": "xl-lora.safetensors"}, "SDXL.*SD 1|SD 1.*SDXL"),
        ({"prompt": "xlstyle", "embd_dir": "inversions"}, "SDXL.*SD 1|SD 1.*SDXL"),
        ({"prompt": "<lora:fur:1>"}, "--lora-model-dir"),
        ({"init_img": "notes.txt"}, "not a picture"),
        ({"control_net": "xl-control", "control_image": "absent.png"}, "absent.png does not exist"),
        ({"mask": BLACK}, "--init-img"),
        ({"init_img": GREY, "mask": BLACK}, "black all over"),
        ({"init_img": GREY, "mask": GREY, "hires": True}, "--hires would repaint"),
        ({"width": 4096, "height": 4096, "hires": True}, "too large"),
        ({"clip_skip": 9}, "clip skip"),
        ({"sampler": "dpm_adaptive"}, "no sampler"),
        ({"place": "unit=cpu"}, "unknown module"),
        ({"output": "out.gif"}, "cannot write .gif"),
        ({"output": "notes.txt/out.png"}, "cannot be written"),
    ],
)
def test_a_mistake_is_refused(files, monkeypatch, options, cause):
    monkeypatch.chdir(files)
    with pytest.raises(SdnetError, match=cause):
        prepared(**{"model": "sd1.safetensors", **options})


def test_the_workload_foresees_every_call(files):
    control = Control(files / "xl-control", GREY, end=0.5)
    hires = {"hires_steps": 4, "hires_upscaler": "Lanczos"}
    workload = prepared(
        model=files / "xl.safetensors", prompt="a BREAK b", steps=6, controls=[control], **hires
    ).workload

    def outline(phase):
        first = next(iter(graph_of(phase.runs[0].blueprint).inputs.values()))
        return phase.stage.name, "+".join(run.module for run in phase.runs), first.dims[:2], phase.calls

    assert list(map(outline, workload.phases)) == [
        *[("TEXT", "clip", (4, 77), 1)] * 2,
        ("ENCODE", "vae", (1, 128), 1),
        *[("SAMPLING", "unet+controlnet1", (1, 8), 3), ("SAMPLING", "unet", (1, 8), 3)],
        *[("SAMPLING", "unet+controlnet1", (1, 16), 2), ("SAMPLING", "unet", (1, 16), 2)],
        *[("DECODE", "vae", (1, 8), 1), ("DECODE", "vae", (1, 16), 1)],
    ]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_workload_foresees_each_samplers_calls(sampler):
    ready, calls = prepared(model="demo", sampler=sampler, steps=5), []

    def denoise(x, sigma):
        calls.append(sigma)
        return x / (1 + sigma**2)

    list(ready.recipe.sample(denoise, Noise(1)((1, 2, 2, 4)), ready.passes[0].sigmas, ready.model.noise, Noise(2)))
    assert len(calls) == sum(phase.calls for phase, _ in ready.workload.runs_of("unet"))


def test_turbo_models_get_their_own_defaults(tmp_path):
    settled = prepared(model=small_models.write_checkpoint(tmp_path / "sd_turbo.safetensors", "sd2"), steps=2).options
    assert (settled.steps, settled.cfg_scale, settled.scheduler) == (2, 1, "trailing")


def test_models_are_loaded_once_and_within_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "MODELS_KEPT", 2)
    shelf, paths = (
        model_cache.ModelCache(),
        [small_models.write_checkpoint(tmp_path / f"{n}.safetensors") for n in range(3)],
    )

    def model(path):
        return shelf.model(Options(model=path))

    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(model, paths[:1] * 4))
    model(paths[1])
    with pytest.raises(SdnetError):
        model(tmp_path / "absent.safetensors")
    assert model(paths[0]) is first
    model(paths[1]), model(paths[2])
    assert model(paths[0]) is not first


def test_an_a1111_picture_gives_its_options(tmp_path, caplog):
    path = tmp_path / "00001.png"
    path.write_bytes(encode_picture(GREY, parameters=A1111))
    with pytest.raises(SdnetError, match="the model dream; say where it is"):
        options_from_picture(path)
    (tmp_path / "dream.safetensors").touch()
    with caplog.at_level(logging.WARNING):
        options = options_from_picture(path, {"seed": 5})
    assert options == Options(
        prompt="a cat <lora:fur:0.5>",
        negative_prompt="dog",
        model=tmp_path / "dream.safetensors",
        **{"steps": 30, "sampling_method": "DPM++ 2M Karras", "scheduler": "automatic", "cfg_scale": 6.5},
        **{"seed": 5, "rng": "cuda", "width": 512, "height": 768, "clip_skip": 2, "hires": True, "hires_steps": 10},
        **{"hires_scale": 1.5, "hires_denoising_strength": 0.4, "hires_upscaler": "Lanczos"},
        **{"eta_noise_seed_delta": 31337, "pad_prompts": False},
    )
    assert all(word in caplog.text for word in ("R-ESRGAN", "kl.vae.pt"))


def test_a_plain_picture_has_no_options():
    with pytest.raises(SdnetError, match="--init-img"):
        options_from_picture(encode_picture(GREY))


def recorded(options, pictures=None):
    return encode_picture(GREY, record={"version": 1, "options": options, "pictures": pictures or {}})


def test_a_picture_cannot_name_an_output_a_worker_or_another_picture():
    foreign = {"model": "demo", "Output": "x.png", "place": "elsewhere:1", "init image": "private.png", "mask": "m.png"}
    assert options_from_picture(recorded(foreign)) == Options(model="demo")


def test_a_moved_model_is_found_beside_the_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(recorded({"model": r"D:\models\dream.ckpt"}))
    (tmp_path / "dream.ckpt").touch()
    assert options_from_picture(tmp_path / "a.png").model == str(tmp_path / "dream.ckpt")


def test_files_here_are_not_taken_for_the_demo_or_a_hub_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    (tmp_path / "dream.safetensors").touch()
    assert Record(*[Options(model="demo")] * 2).of(1)["options"]["model"] == "demo"
    assert options_from_picture(recorded({"model": "someone/dream"})).model == "someone/dream"


def test_a_preset_replaces_the_recorded_sampling():
    ready = prepared(model="demo")
    picture = encode_picture(GREY, record=Record(ready.options, ready.asked).of(1))
    assert read_request(options_from_picture(picture, {"preset": "lcm"}), model_cache.ModelCache()).options.steps == 4


def test_inputs_too_large_to_embed_are_asked_for(monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.setattr("sdnet.records.record.MAX_EMBEDDED_BYTES", 10)
    ready = prepared(model="demo", controls=[Control("demo", GREY, 0.5)], embed_inputs=True)
    picture = encode_picture(GREY, record=Record(ready.options, ready.asked).of(42))
    with pytest.raises(SdnetError, match="Give them again: --control-image FILE"):
        options_from_picture(picture)
    assert options_from_picture(picture, {"control-image": GREY, "embed-inputs": True}) == ready.options


def test_version_1_asks_for_inputs_that_it_had_no_room_for():
    picture = recorded({"model": "demo", "control-net": ["demo"]}, {"control-image": None})
    with pytest.raises(SdnetError, match="Give them again: --control-image FILE"):
        options_from_picture(picture)
    assert options_from_picture(picture, {"control-image": GREY}).controls == (
        Control("demo", GREY, preprocess="none"),
    )


def test_version_1_of_a_resized_repair_is_not_taken_for_its_init_image():
    part = base64.b64encode(encode_picture(GREY.reduce(4))).decode()
    record = {"version": 1, "options": {"model": "demo"}, "pictures": {"init-img": part}}
    with pytest.raises(SdnetError, match="resized after it was drawn"):
        options_from_picture(encode_picture(GREY, record=record | {"region": {"corner": [0, 0], "of": [128, 128]}}))


@pytest.mark.parametrize("size", [(2000, 250), (250, 2000), (40, 20), (131, 77), (12000, 200), (256, 256)])
def test_a_start_picture_is_not_cropped_unless_both_sides_are_given(size):
    [(width, height)] = prepared(model="demo", init_img=Image.new("RGB", size)).inputs.sizes
    assert width / height == pytest.approx(size[0] / size[1], rel=0.02)


@pytest.mark.parametrize(
    ("size", "given", "cause"),
    [((2000, 250), {"height": 2000}, "other side .* would have 16000 pixels"), ((4000, 20), {}, "too narrow to draw")],
)
def test_a_shape_that_cannot_be_drawn_whole_is_refused(size, given, cause):
    with pytest.raises(SdnetError, match=cause):
        prepared(model="demo", init_img=Image.new("RGB", size), **given)
    assert prepared(model="demo", init_img=Image.new("RGB", size), width=256, height=64).inputs.sizes == ((256, 64),)


scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.just(base64.b64encode(b"x").decode())
keys = st.sampled_from(sorted(name.replace("_", "-") for name in OPTION_NAMES))
tables = st.dictionaries(keys, scalars | st.lists(scalars, max_size=2), max_size=3) | scalars


@given(tables, tables, st.dictionaries(st.sampled_from(A1111.split("\n")[-1].split(", ")), st.text(max_size=6)))
def test_any_metadata_gives_options_or_a_clear_error(options, pictures, settings):
    text = "Steps: 3, " + ", ".join(f"{key.split(':')[0]}: {json.dumps(value)}" for key, value in settings.items())
    for picture in (recorded(options, pictures), encode_picture(GREY, parameters=text)):
        try:
            assert isinstance(options_from_picture(picture), Options)
        except SdnetError as error:
            assert "picture" in str(error)


entries = st.fixed_dictionaries(
    {"name": st.text(max_size=8) | scalars},
    optional=dict.fromkeys(("fingerprint", "commit", "bytes", "called", "data"), scalars),
)
flags = st.sampled_from(["model", "lora", "control-net", "lora-tag", "embedding", "init-img", "control-image", "x"])
listings = st.dictionaries(flags, st.lists(entries | scalars, max_size=2) | scalars, max_size=3)


@given(tables, listings, listings, scalars)
def test_any_record_of_version_2_gives_options_or_a_clear_error(options, files, pictures, locations):
    record = {"options": options, "files": files, "pictures": pictures, "locations": locations}
    try:
        assert isinstance(options_from_picture(encode_picture(GREY, record=record)), Options)
    except SdnetError as error:
        assert "picture" in str(error)


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"sampler": "eulr"}, "sampling_method"),
        ({"vary": "sampler=euler,eulr"}, "vary"),
        ({"sampler": "eulr", "vary": "steps=2,3"}, "sampling_method"),
        ({"hires-sampler": "eulr"}, "hires_sampling_method"),
        ({"init-img": b"not a picture"}, "init_img"),
        ({"init-img": GREY, "mask": BLACK}, "mask"),
    ],
)
def test_an_error_carries_the_option_at_fault(given, field):
    with pytest.raises(SdnetError) as caught:
        prepared(model="demo", **given)
    assert caught.value.problem.field == field
