"""Saved defaults, `sdnet models`, `sdnet cache` and `sdnet workers`."""

import json
import shutil
from collections import namedtuple

import pytest

from sdnet import __version__, options_from_picture
from sdnet.cli.main import main
from sdnet.families import load_model
from sdnet_proto.sizes import GIB
from sdnet_worker.cache import WeightCache
from support import ip_adapters, small_models, small_transformers
from support.workers import KEY, Worker


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("webui") / "models"
    small_models.write_checkpoint(root / "Stable-diffusion/dreamy.safetensors")
    xl = load_model(small_models.write_checkpoint(root / "Stable-diffusion/xl/large.safetensors", "sdxl", seed=1))
    small_models.save(
        root / "Stable-diffusion/flux.safetensors",
        dict.fromkeys(("double_blocks.0.a", "b"), small_models.draw("", (2,))),
    )
    (root / "Stable-diffusion/cut.safetensors").write_bytes(b"")
    small_models.write_lora(root / "Lora/ink.safetensors", xl)
    small_models.write_controlnet(root / "ControlNet/edges", "sdxl")
    small_models.write_embedding(root.parent / "embeddings/haze.safetensors", xl)
    ip_adapters.write_adapter(root / "ipadapter/style.safetensors")
    (root / "loose").mkdir()
    files = small_transformers.write_files(root / "loose", "z-image")
    for key, folder in (("diffusion_model", "diffusion_models"), ("llm", "text_encoders"), ("vae", "VAE")):
        (root / folder).mkdir()
        files[key].rename(root / folder / f"z-{key}{files[key].suffix}")
    return root


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu", "desk", args=["-t", 1]) as running:
        yield running


@pytest.fixture
def sdnet(tmp_path, monkeypatch, capsys, worker, models):
    """With a home of its own, whose saved defaults name the worker and the models."""
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.setenv("SDNET_KEY", KEY)
    monkeypatch.chdir(tmp_path)

    def run(*words, saved="", code=0, encoding="utf-8"):
        usual = f"models-dir = '{models}'\nworker = ['{worker.address}']\nplace = 'desk'\nwidth = 64\nheight = 64\n"
        (tmp_path / "defaults.toml").write_text(usual + saved, encoding, newline="\r\n")
        assert main(list(map(str, words))) == code
        out, err = capsys.readouterr()
        if code:
            return err
        return json.loads(out) if "--json" in words else out

    return run


def test_flags_override_the_saved_defaults(sdnet, tmp_path, models):
    saved = "model = 'dreamy'\nsteps = 2\ncfg_scale = 3.5\nnegative-prompt = 'Nebel über'\nvae-tiling = true\n"
    saved += "[generate]\noutput = 'pictures/'\n[serve]\nport = 1\n"
    [name] = sdnet("generate", "a boat", "--steps", 1, "--json", saved=saved, encoding="utf-16")["images"]
    options = options_from_picture(name)
    assert name.startswith("pictures") and options.model == str(models / "Stable-diffusion/dreamy.safetensors")
    assert (options.steps, options.cfg_scale, options.negative_prompt, options.vae_tiling) == (
        1,
        3.5,
        "Nebel über",
        True,
    )

    # They change nothing in a picture that is drawn again.
    sdnet("generate", "--from", name, "-o", "again.png", saved="model = 'demo'\nclip-skip = 2\nsampler = 'heun'")
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / name).read_bytes()
    assert "there is no model at dreamy" in sdnet("generate", "a", "-m", "dreamy", "--no-defaults", code=2)


def test_a_schedule_in_a_typed_samplers_name_wins(sdnet):
    saved = "model = 'demo'\nscheduler = 'simple'\nsigmas = [9, 3, 0]"
    name = sdnet("generate", "a", "--sampler", "Euler Exponential", "--steps", 1, saved=saved).strip()
    assert (options_from_picture(name).scheduler, options_from_picture(name).steps) == ("exponential", 1)


def test_a_typed_preset_replaces_the_saved_sampling_settings(sdnet):
    saved = "model = 'demo'\nsampler = 'heun'\nsigmas = [9, 3, 0]\nvae-tiling = true"
    options = options_from_picture(sdnet("generate", "a", "--preset", "lcm", "--no-vae-tiling", saved=saved).strip())
    assert (options.sampling_method, options.sigmas, options.vae_tiling) == ("lcm", (), False)


def test_a_saved_folder_brings_no_inversion_into_a_picture_that_is_drawn_again(sdnet, tmp_path, worker):
    where = "--worker", worker.address, "--place", "desk"
    sdnet("generate", "haze", "-m", "demo", "--steps", 1, "-o", "first.png", "--no-defaults", *where)
    sdnet("generate", "--from", "first.png", "-o", "again.png", saved="failover = false")
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "first.png").read_bytes()
    assert "SDXL" in sdnet("generate", "--from", "first.png", "-p", "a haze", code=2)


def test_a_lone_denoiser_finds_its_files_and_leaves_the_saved_models_behind(sdnet):
    saved = "model = 'dreamy'\nvae = 'absent'\nsteps = 1"
    options = options_from_picture(sdnet("generate", "a", "-m", "z-diffusion_model", saved=saved).strip())
    assert "z-llm" in options.llm and "z-vae" in options.vae


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("stepz = 3", "'stepz' is not an option"),
        ("port = 3", "go under its name"),
        ("[generate]\nport = 3", "[generate] cannot set 'port'"),
        ('model = "C:\\Users\\me"', "single quotes"),
        ("hires = 'yes'", "true or false"),
        ("steps = 0", "--steps must be"),
        ("version = 2", "newer sdnet"),
    ],
)
def test_a_mistake_in_the_defaults_is_named(sdnet, saved, cause):
    error = sdnet("generate", "a", saved=saved, code=2)
    assert cause in error and "defaults.toml" in error


def test_a_name_that_is_not_there_lists_those_that_are(sdnet):
    assert "dreamy" in sdnet("plan", "-m", "dreemy", code=2)


def test_models(sdnet):
    listed = {(each["kind"], each["name"]): each for each in sdnet("models", "--json")["models"]}
    families = {name: each["family"] for (_, name), each in listed.items() if not each["problem"]}
    assert families.items() >= {"dreamy": "SD 1.x", "xl/large": "SDXL", "z-diffusion_model": "Z-Image"}.items()
    assert families.items() >= {"ink": "SDXL", "edges": "SDXL", "haze": "SDXL", "z-vae": "FLUX.1's VAE"}.items()
    assert families["z-llm"].startswith("Qwen3")
    assert listed["model", "flux"]["family"] == "FLUX.1" and "empty" in listed["model", "cut"]["problem"]
    assert "FLUX.1: sdnet lacks it" in sdnet("models")


def test_the_cache_is_listed_and_freed_by_model(sdnet, worker):
    def cached():
        return {(each["place"], each["model"]): each["bytes"] for each in sdnet("cache", "--json")["cached"]}

    def sent(*words):
        return sdnet("generate", "a", "--steps", 1, "--json", *words)["weight_bytes_sent"]

    sdnet("cache", "free", "--all")
    assert cached() == {} and "no cache holds 'dreamy'" in sdnet("cache", "free", "dreamy", code=2)
    demo, large = sent("-m", "demo"), sent("-m", "large", "--type", "q8_0")
    before = cached()
    assert (before["desk", "demo"], before["desk", "large"]) == (demo, large) and before["here", "large"] > 0

    freed = sdnet("cache", "free", "large.safetensors", "--json")["freed"]
    assert {each["place"]: each["bytes"] for each in freed} == {"desk": large, "here": before["here", "large"]}
    assert cached() == {("desk", "demo"): demo}
    assert sent("-m", "large", "--type", "q8_0") == large and sent("-m", "demo") == 0
    assert "either models" in sdnet("cache", "free", code=2)


def test_workers_shows_versions(sdnet):
    assert [line.split()[2] for line in sdnet("workers").splitlines()[:2]] == ["VERSION", __version__]


def test_a_phones_limit_follows_its_free_space(tmp_path, monkeypatch):
    with Worker(env={"TERMUX_VERSION": "0.118"}) as phone, phone.connect() as client:
        limit, free = client.status().cache_limit_bytes, shutil.disk_usage(phone.cache).free
    assert limit == pytest.approx(0.75 * free, abs=GIB) and limit != 20 * GIB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(4 * GIB))
    assert WeightCache(tmp_path / "new", None).limit == 3 * GIB
