"""`sdnet pull` against a local hub: what it fetches, where it puts it, and who finds it afterwards."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from sdnet import Cancellation, Cancelled, Events, Options, Pipeline, SdnetError
from sdnet.catalogue import propose, pull
from sdnet.catalogue.fitting import PlanAsker
from sdnet.context import Context
from sdnet.families import load_model
from sdnet.files.sources import DEMO_FOLDER
from sdnet.lookup.files import with_files_found
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import DEFAULT_MODEL
from sdnet.planning import Plan
from support import small_models
from support.made_up_files import MadeUpFile
from support.upscalers import write_upscaler

DENOISER, ENCODER, VAE = "flux-2-klein-4b-{}.gguf", "Qwen3-4B-{}.gguf", "split_files/vae/flux2-vae.safetensors"


class InventedDevice:
    """It holds any file up to a size. test_households.py asks the real planner."""

    def __init__(self):
        self.holds, self.streams = 30 << 20, True

    def plan(self, files):
        with Pipeline(discover=False) as pipeline:
            model = pipeline.prepare(Options(prompt="x", **files)).tasks[0].model
        weights = (model.denoiser if "llm" in files else model.unet).weights.values()
        size = sum({leaf.digest: leaf.stored_bytes for weight in weights for leaf in weight.leaves()}.values())
        placement = dict.fromkeys(("clip", "unet", "vae"), ("card",))
        if size <= self.holds:
            return Plan(placement, seconds=1.0)
        return Plan(placement, seconds=9.0 if self.streams else None, streamed=frozenset(["unet"]))


@pytest.fixture(autouse=True)
def device(monkeypatch):
    device = InventedDevice()
    monkeypatch.setattr(PlanAsker, "plan", lambda _, files: device.plan(files))
    return device


def stored(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*.*") if path.suffix != ".json")


def prepared(**options):
    with Pipeline(discover=False) as pipeline:
        return pipeline.prepare(Options.from_dict({"prompt": "a house", **options})).options


def lora_bytes(folder, seed=0):
    return small_models.write_lora(folder / "lora.safetensors", load_model("demo"), seed=seed).read_bytes()


def test_a_name_says_what_to_run_and_then_means_what_was_pulled(sdnet, hub, klein, home):
    assert "run `sdnet pull klein`" in sdnet("generate", "x", "-m", "klein", code=2)
    assert "FLUX.2 klein 4B" in sdnet("pull") and not hub.requests

    said = sdnet("pull", "klein")
    assert said.index("Licence: Apache 2.0") < said.index("Download: 31 MiB") < said.index("It is ready")
    assert said.endswith('sdnet generate "a lighthouse at dusk" -m klein\n')
    files = ["diffusion_models/" + DENOISER.format("Q8_0"), "text_encoders/" + ENCODER.format("Q8_0")]
    assert stored(home / "models") == [*files, "vae/flux2-vae.safetensors"]

    hub.close()
    assert sdnet("pull", "KLEIN", "--json")["bytes"] == 0
    assert [entry["name"] for entry in sdnet("pull", "--json")["catalogue"] if entry["here"]] == ["klein"]
    assert f"klein ({DENOISER.format('Q8_0')})" in sdnet("models")
    Path("klein").mkdir()  # as `-o klein/` would
    moved = home.rename(home.with_name("moved"))
    os.environ["SDNET_HOME"] = str(moved)
    for name in ("klein", DENOISER.format("Q8_0")):
        options = prepared(model=name)
        assert [options.model, options.llm] == [str(moved / "models" / file) for file in files]
        assert (options.preset, options.steps) == ("turbo", 4)

    with Pipeline(discover=False) as pipeline:
        workloads = [pipeline.prepare(Options(model=name)).tasks[0].workload for name in ("klein", "demo")]
    assert [workload.avoids_streaming for workload in workloads] == [True, False]

    assert "Pulled models take 31 MiB" in sdnet("cache", "--on", "here")
    sdnet("cache", "free", "--all", "--on", "here")
    assert len(stored(moved / "models")) == 3
    (moved / "models" / files[0]).unlink()
    assert "run `sdnet pull klein`" in sdnet("generate", "x", "-m", "klein", code=2)


def test_a_given_type_replaces_the_choice_and_keeps_the_encoder(sdnet, hub, klein, home):
    assert "it comes in Q2_K, Q4_0, Q6_K, Q8_0, BF16" in sdnet("pull", "klein", "--quant", "q5_1", code=2)
    sdnet("pull", "klein", "--quant", "q4_0")
    assert prepared(model="klein").llm.endswith(ENCODER.format("Q4_0"))
    again = sdnet("pull", "klein", "--quant", "Bf16", "--json")
    assert again["bytes"] == klein[DENOISER.format("BF16")].size and not again["fits"]
    assert prepared(model="klein").model.endswith(DENOISER.format("BF16"))


def test_the_users_files_are_used_under_any_name_and_never_replaced(sdnet, hub, klein, shapes, tmp_path):
    theirs = tmp_path / "ComfyUI/models"
    denoiser = klein[DENOISER.format("Q6_K")].save(theirs / "unet/old/my_base.gguf")
    encoder = MadeUpFile("te.safetensors", shapes["llm"], seed="other").save(theirs / "clip/te.safetensors")
    namesake = small_models.save(theirs / "vae/flux2-vae.safetensors", small_models.ldm_vae_tensors())
    before = namesake.read_bytes()
    pulled = sdnet("pull", "klein", "--models-dir", theirs.parent, "--json")
    assert pulled["bytes"] == klein[VAE].size and namesake.read_bytes() == before
    options = prepared(model="klein")  # with no models folder
    found = [denoiser, encoder, theirs / "vae/flux2-vae-2.safetensors"]
    assert [options.model, options.llm, options.vae] == list(map(str, found))
    assert options.preset == "turbo", "it goes by the published name"


def test_the_users_own_klein_keeps_its_name(sdnet, klein, tmp_path):
    own = small_models.write_checkpoint(tmp_path / "models/sd/klein.safetensors")
    pulled = sdnet("pull", "klein", "--models-dir", "models", "--quant", "Q2_K", "--json")
    assert with_files_found(Options(model="klein", models_dir="models")).model == str(own)
    assert prepared(model=pulled["name"], models_dir="models").llm


def test_a_damaged_file_is_fetched_again_beside_the_old_one(sdnet, klein, home):
    sdnet("pull", "klein", "--quant", "Q2_K")
    with open(home / "models/vae/flux2-vae.safetensors", "r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"damaged!")
    assert sdnet("pull", "klein", "--quant", "Q2_K", "--json")["bytes"] == klein[VAE].size
    assert prepared(model="klein").vae.endswith("flux2-vae-2.safetensors")


def test_what_does_not_fit_is_said_with_an_entry_that_does(sdnet, hub, klein, device, home):
    hub.add(DEFAULT_MODEL, DEMO_FOLDER)
    device.holds = 6 << 20
    said = sdnet("pull", "klein", "--dry-run")
    assert "The denoiser would be streamed" in said and "sd15 (Stable Diffusion 1.5) fits" in said
    device.streams = False
    assert "cannot run the denoiser" in sdnet("pull", "klein", code=2)
    assert not (home / "models").exists()

    sdnet("pull", "sd15")
    hub.close()
    assert prepared().model == prepared(model="sd15").model == str(home / "models/diffusers/stable-diffusion-v1-5")


def test_a_full_disk_is_found_first_and_a_broken_pull_lists_no_model(sdnet, hub, klein, home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1 << 30, 1 << 30, 10 << 20))
        assert "there is no room" in sdnet("pull", "klein", "--quant", "Q4_0", code=2)
    with Pipeline(discover=False) as pipeline:
        proposal = propose("klein", pipeline, ModelsFolder(None), "Q4_0")
    repository = hub.repositories["unsloth/FLUX.2-klein-4B-GGUF"]
    repository.gated = True
    with pytest.raises(SdnetError, match="licence"):
        pull(proposal)
    assert list(ModelsFolder(None).listing("model")) == ["demo"]
    assert proposal.bytes == klein[DENOISER.format("Q4_0")].size
    repository.gated = False
    assert pull(proposal).name == "klein" and prepared(model="klein").vae


def test_a_stopped_download_is_resumed_although_a_better_type_fits_by_now(sdnet, hub, klein, device):
    device.holds = 21 << 20
    with Pipeline(discover=False) as pipeline:
        proposal = propose("klein", pipeline, ModelsFolder(None))
    cancellation = Cancellation()

    class StopsTheDenoiser(Events):
        def reading(self, task, done, total):
            if DENOISER.format("Q6_K") in task:
                cancellation.cancel()
                cancellation.check()

    with pytest.raises(Cancelled), Context(StopsTheDenoiser(), cancellation).active():
        pull(proposal)
    device.holds = 60 << 20
    again = sdnet("pull", "klein", "--json")
    assert again["quant"] == "Q6_K" and 0 < again["bytes"] < klein[DENOISER.format("Q6_K")].size


def test_a_type_that_cannot_be_read_gives_way_to_the_next(sdnet, hub, klein):
    hub.repositories["unsloth/FLUX.2-klein-4B-GGUF"].files[DENOISER.format("Q8_0")] = b"GGUF" + bytes([9]) * 4096
    pulled = sdnet("pull", "klein", "--dry-run", "--json")
    assert pulled["quant"] == "Q6_K" and "cannot be used" in pulled["reasons"][0]


def test_split_files_bring_their_own_encoder_and_vae(sdnet, hub, shapes, home):
    names = {"diffusion_models/mix_bf16": "denoiser", "text_encoders/llm": "llm", "vae/ae": "vae"}
    files = {f"split_files/{name}.safetensors": shapes[part] for name, part in names.items()}
    files["split_files/text_encoders/clip_l.safetensors"] = {"text_model.embeddings.token_embedding.weight": (8, 32)}
    hub.add("maker/mix", {name: MadeUpFile(name, each) for name, each in files.items()}, licence="mix-licence")
    assert "Licence: mix-licence" in sdnet("pull", "https://huggingface.co/maker/mix")
    assert stored(home / "models") == [f"{name}.safetensors" for name in names]
    assert prepared(model="mix_bf16").vae.endswith("ae.safetensors")

    hub.repositories["maker/mix"].files["split_files/diffusion_models/mix_base.safetensors"] = b""
    assert "maker/mix:split_files/diffusion_models/mix_base.safetensors" in sdnet("pull", "maker/mix", code=2)


def test_a_gguf_repository_takes_its_encoder_and_vae_from_the_catalogue(sdnet, hub, klein, shapes):
    names = [f"tune-{quant}.gguf" for quant in ("Q4_0", "Q6_K", "BF16")]
    hub.add("fan/tune-GGUF", {name: MadeUpFile(name, shapes["denoiser"], seed="tune") for name in names})
    assert sdnet("pull", "fan/tune-GGUF", "--json")["name"] == "tune-Q6_K"
    assert sdnet("pull", "fan/tune-GGUF:tune-Q4_0.gguf", "--json")["name"] == "tune-Q4_0"
    hub.close()
    assert prepared(model="fan/tune-GGUF").model.endswith("tune-Q6_K.gguf")


def test_a_lone_denoiser_says_how_to_get_the_rest(sdnet, klein, tmp_path):
    klein[DENOISER.format("Q2_K")].save(tmp_path / "mine.gguf")
    assert "run `sdnet pull mine.gguf`" in sdnet("generate", "x", "-m", "mine.gguf", code=2)
    assert [file["was_here"] for file in sdnet("pull", "mine.gguf", "--json")["files"]] == [True, False, False]
    assert prepared(model="mine.gguf").vae


def test_an_architecture_that_sdnet_lacks_is_refused_from_its_header(sdnet, hub, home):
    flux1 = MadeUpFile("flux1.safetensors", {"double_blocks.0.img_attn.qkv.weight": (4096, 1024)})
    assert "is a model of FLUX.1" in sdnet("pull", hub.add_link("flux1.safetensors", flux1), code=2)
    index = json.dumps({"_class_name": "StableDiffusion3Pipeline"}).encode()
    hub.add("maker/sd3", {"model_index.json": index, "transformer/diffusion_pytorch_model.safetensors": flux1})
    assert "is SD3" in sdnet("pull", "maker/sd3", code=2)
    assert hub.sent < flux1.size / 8 and not (home / "models").exists()


def test_additions_go_to_their_folders_and_are_found_by_their_names(sdnet, hub, home, tmp_path):
    upscaler = tmp_path / "x.safetensors"
    write_upscaler(upscaler, "compact", 2)
    hub.add("Comfy-Org/Real-ESRGAN_repackaged", {"RealESRGAN_x4plus.safetensors": upscaler})
    hub.add("lllyasviel/control_v11f1p_sd15_depth", DEMO_FOLDER / "controlnet")
    hub.add("latent-consistency/lcm-lora-sdv1-5", {"pytorch_lora_weights.safetensors": lora_bytes(tmp_path)})
    uses = {
        "realesrgan": {"upscale-model": "realesrgan"},
        "depth": {"control-net": ["depth"], "control-image": [Image.new("RGB", (64, 64))]},
        "lcm-lora": {"prompt": "a house <lora:lcm-lora:1>"},
    }
    for name, options in uses.items():
        with pytest.raises(SdnetError, match=f"run `sdnet pull {name}`"):
            prepared(model="demo", **options)
        assert name in sdnet("pull", name, "--json")["command"]
        prepared(model="demo", **options)
    assert prepared(model="demo", lora=["lcm-lora"]).preset == "lcm"
    assert stored(home / "models") == [
        "controlnet/control_v11f1p_sd15_depth/diffusion_pytorch_model.safetensors",
        "loras/lcm-lora-sdv1-5.safetensors",
        "upscale_models/RealESRGAN_x4plus.safetensors",
    ]


def test_civitai_files_of_one_name_are_both_kept_and_no_token_is(sdnet, hub, home, tmp_path):
    (tmp_path / "webui/Lora").mkdir(parents=True)
    for number in (1, 2):
        files = {"../../ink $(x).safetensors": lora_bytes(tmp_path, number)}
        link = f"{hub.add_civitai(number, number, files, needs_login=True)}?token={hub.civitai_token}"
        assert hub.civitai_token not in sdnet("pull", link, "--models-dir", "webui")
    assert stored(tmp_path / "webui") == ["Lora/ink __x_-2.safetensors", "Lora/ink __x_.safetensors"]
    assert hub.civitai_token not in (home / "models/pulled.json").read_text()
    hub.close()
    assert sdnet("pull", link, "--json")["bytes"] == 0


def test_a_host_without_ranges_has_its_file_sorted_after_the_download(sdnet, hub, shapes, home):
    hub.ranges = False
    said = sdnet("pull", hub.add_link("ae.sft", MadeUpFile("ae.safetensors", shapes["vae"])))
    assert "only after the download" in said and said.endswith("--vae ae\n")
    other = MadeUpFile("flux1.safetensors", {"double_blocks.0.img_attn.qkv.weight": (4096, 1024)})
    assert "FLUX.1" in sdnet("pull", hub.add_link("flux1.safetensors", other), code=2)
    assert stored(home / "models") == ["vae/ae.safetensors"]


def test_a_terminal_is_asked_first(hub, home, tmp_path):
    link = hub.add_link("ink.safetensors", lora_bytes(tmp_path))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    done = subprocess.run([sys.executable, "-m", "sdnet", "pull", link], stdin=terminal, stderr=terminal)
    assert done.returncode == 1 and b"Download it? [Y/n]" in os.read(keyboard, 65536)
    assert not (home / "models").exists()


def test_a_newer_list_of_pulls_is_left_alone_and_a_damaged_one_is_made_again(sdnet, hub, home, tmp_path):
    hub.add("a/ink", {"ink.safetensors": lora_bytes(tmp_path)})
    sdnet("pull", "a/ink")
    (home / "models/pulled.json").write_text('{"version": 2}')
    assert "newer sdnet" in sdnet("pull", "a/ink", code=2)
    (home / "models/pulled.json").write_text('{"version": 1, "pulls": [{"name": 3')
    assert sdnet("pull", "a/ink", "--json")["bytes"] == 0


def test_a_folder_with_only_a_modular_index_is_one_model(tmp_path):
    folder = shutil.copytree(DEMO_FOLDER, tmp_path / "models/diffusers/modular")
    (folder / "model_index.json").rename(folder / "modular_model_index.json")
    assert list(ModelsFolder(tmp_path / "models").listing("model")) == ["modular", "demo"]


@pytest.mark.full_size
def test_a_published_vae_comes_from_the_real_hub(sdnet, home):
    pulled = sdnet("pull", "stabilityai/sd-vae-ft-mse", "--json")
    assert (pulled["kind"], pulled["licence"]) == ("VAE", "mit") and pulled["bytes"] > 300 << 20
    assert prepared(model="demo", vae="sd-vae-ft-mse").vae == str(home / "models/vae/sd-vae-ft-mse")
