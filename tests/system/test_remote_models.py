"""Plans models that are on a hub from their headers alone, and then draws with them."""

import json
import shutil

import numpy as np
import pytest
import torch

from sdnet import Options
from sdnet.families import ModelError, load_model
from sdnet.families.describing import describe
from sdnet.families.loading import files_of_model, is_downloaded
from sdnet.files.containers import open_tensors
from sdnet.files.download import download
from sdnet.files.headers import header_of
from sdnet.files.integrity import remembered_sha256, sha256_of
from sdnet.files.listings import list_files
from sdnet.files.stand_ins import NeedsDownload, headers_only
from support import small_models, small_transformers
from support.hub import local_hub

SMALL = {"prompt": "a house", "width": 64, "height": 64, "steps": 1, "place": "desk", "seed": 1}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("sdnet.files.stand_ins.FIRST_BYTES", 4096)  # these models are a thousandth of the real size
    with local_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture(scope="module")
def flux3(tmp_path_factory):
    """As it is published: with shards, and with a modular index alone."""
    folder = small_transformers.write_folder(tmp_path_factory.mktemp("remote") / "flux3", "flux3")
    shutil.rmtree(folder / "transformer")
    small_transformers.parts("flux3")["transformer"].save_pretrained(folder / "transformer", max_shard_size="2MB")
    assert len([*folder.glob("transformer/*.safetensors")]) > 1
    (folder / "model_index.json").unlink()
    index = {"_class_name": "Flux3DistilledModularPipeline", "guider": [None, None, {}]}
    index["vae"] = ["diffusers", "AutoencoderKLFlux2", {"pretrained_model_name_or_path": "maker/vae"}]
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    return folder


def size_of(hub):
    return sum(path.stat().st_size for each in hub.repositories.values() for path in each.files.values())


def kept(tmp_path):
    return [
        name for name in ("hub", "hashes", "fingerprints", "converted", "trials") if (tmp_path / "home" / name).exists()
    ]


def test_a_hub_id_is_planned_from_headers_and_then_drawn_from_its_files(hub, pipeline, flux3, tmp_path):
    hub.add("maker/flux3", flux3)
    remote, local = (Options(model=model, **SMALL) for model in ("maker/flux3", flux3))
    plans = [pipeline.plan(remote.updated({"type": kind})) for kind in ("f32", "q4_0")]
    assert hub.sent < size_of(hub) / 50
    assert not kept(tmp_path) and not is_downloaded("maker/flux3")
    assert plans[0].memory == pipeline.plan(local.updated({"type": "f32"})).memory != plans[1].memory

    assert pipeline.generate(remote).image == pipeline.generate(local).image
    assert is_downloaded("maker/flux3")
    assert set(hub.fetched()) == {file.name for file in files_of_model(list_files("maker/flux3"))}
    hub.requests.clear()
    pipeline.plan(remote.updated({"type": "q8_0"}))
    assert not hub.requests
    shutil.rmtree(next(tmp_path.glob("home/hub/*/*/snapshots/*/vae")))
    with headers_only():
        mixed = load_model("maker/flux3")
    assert mixed.denoiser.weights == load_model(flux3).denoiser.weights  # the files that are here are used


def test_separate_files_are_planned_from_headers(hub, pipeline, tmp_path):
    files = small_transformers.write_files(tmp_path / "files", "klein", "Q8_0")
    hub.add("maker/klein", {f"split_files/{path.name}": path for path in files.values()})
    named = {option: f"maker/klein:split_files/{path.name}" for option, path in files.items()}
    plan = pipeline.plan(Options(**named, **SMALL))
    assert hub.sent < size_of(hub) / 50 and not kept(tmp_path)
    assert plan.memory == pipeline.plan(Options(**files, **SMALL)).memory
    with pytest.raises(
        ModelError, match=r"but files in folders; run sdnet pull maker/klein, .*split_files/klein\.gguf"
    ):
        pipeline.plan(Options(model="maker/klein"))


def test_a_checkpoint_a_vae_and_a_lora_are_planned_with_no_trial(hub, pipeline, tmp_path):
    checkpoint = small_models.write_checkpoint(tmp_path / "sd2.safetensors", "sd2")
    lora = small_models.write_lora(tmp_path / "style.safetensors", load_model(checkpoint))
    shutil.rmtree(tmp_path / "home")
    hub.add("maker/sd2", {checkpoint.name: checkpoint})
    hub.add("maker/vae", small_models.write_vae(tmp_path / "vae"))
    hub.add("maker/style", {lora.name: lora})
    options = Options.from_dict({"model": "maker/sd2", "vae": "maker/vae", "lora": ["maker/style"], **SMALL})
    assert pipeline.plan(options).placement["unet"] == ("desk",)
    assert hub.sent < size_of(hub) / 4 and not kept(tmp_path)


def test_a_stand_in_is_described_but_neither_hashed_nor_drawn_with(hub, pipeline, tmp_path):
    checkpoint = small_models.write_checkpoint(tmp_path / "sd1.safetensors")
    stand_in = header_of(list_files(hub.add_link(checkpoint.name, checkpoint)).files[0])
    assert describe(str(stand_in), "model") == describe(str(checkpoint), "model")
    assert stand_in.stat().st_size < 100
    with pytest.raises(NeedsDownload, match=r"only the header of sd1\.safetensors is here"):
        pipeline.generate(Options(model=stand_in, **SMALL))
    with pytest.raises(NeedsDownload):
        remembered_sha256(stand_in)


def test_each_layers_scale_is_read_without_its_weights(hub, tmp_path):
    tensors = {}
    for layer in range(40):
        tensors[f"blocks.{layer}.weight"] = np.ones((256, 1024), np.int8)
        tensors[f"blocks.{layer}.weight_scale"] = np.array(layer + 2, np.float32)
        tensors[f"blocks.{layer}.comfy_quant"] = np.frombuffer(b'{"format": "int8_tensorwise"}', np.uint8)
    path = small_models.save(tmp_path / "int8.safetensors", tensors)
    opened = open_tensors(header_of(list_files(hub.add_link(path.name, path)).files[0]))
    assert [opened.tensors[f"blocks.{layer}.weight"].scale for layer in range(40)] == [*range(2, 42)]
    assert len(hub.requests) <= 5 and hub.sent < path.stat().st_size / 100


def test_pickles_are_read_by_ranges_or_say_that_they_must_be_downloaded(hub, tmp_path):
    state = {f"layer{index}.weight": torch.full((1024, 1024), float(index)) for index in range(9)}
    torch.save(state, tmp_path / "new.pth")
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    new, old = (list_files(hub.add_link(name, tmp_path / name)).files[0] for name in ("new.pth", "old.pth"))
    tensors = open_tensors(header_of(new)).tensors
    assert tensors.keys() == state.keys() and tensors["layer7.weight"].rows(5, 6).floats().mean() == 7
    with pytest.raises(NeedsDownload, match="old format"):
        header_of(old)
    assert hub.sent < 1 << 18
    hub.ranges = False
    with pytest.raises(NeedsDownload, match="only as a whole"):
        header_of(list_files(hub.add_link("other.pth", tmp_path / "new.pth")).files[0])


def test_what_cannot_be_loaded_directly_says_what_to_run(hub, flux3):
    hub.add("maker/gguf", {"a-Q4_0.gguf": b"", "a-Q8_0.gguf": b""})
    del hub.add("maker/flux3", flux3).files["vae/diffusion_pytorch_model.safetensors"]
    for name, message in {
        "maker/gguf": "holds several files; run sdnet pull maker/gguf, ",
        "maker/flux3": "no weights in its vae folder, and its index takes them from 'maker/vae'",
        "https://civitai.com/models/7": "run sdnet pull https://civitai.com/models/7$",
        "https://civitai.com/models/7?token=secret": "^https://civitai.com/models/7 is a link.*sdnet pull LINK$",
    }.items():
        with pytest.raises(ModelError, match=message):
            load_model(name)
    assert set(hub.fetched()) == {"modular_model_index.json"}


@pytest.mark.full_size
def test_the_real_hub_serves_a_header_and_a_file(tmp_path):
    listing = list_files(
        "https://huggingface.co/stabilityai/sd-vae-ft-mse/blob/main/diffusion_pytorch_model.safetensors"
    )
    [weights] = (file for file in listing.files if file.name == listing.named)
    assert (listing.licence, weights.size, weights.sha256[:16]) == ("mit", 334_643_276, "a1d993488569e928")
    assert describe(str(header_of(weights)), "VAE").family == "Stable Diffusion's VAE"
    download(weights, tmp_path / "vae.safetensors")
    assert sha256_of(tmp_path / "vae.safetensors") == weights.sha256
