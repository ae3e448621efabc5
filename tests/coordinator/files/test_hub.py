"""Hub ids, against a hub on loopback."""

import hashlib
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.families import ModelError, load_model
from sdnet.files.addresses import HubReference
from sdnet.options import DEFAULT_MODEL
from support import ip_adapters, small_models, small_transformers
from support.hub import COMMIT, local_hub
from support.overwriting import overwrite_unseen
from support.preparing import reporting_to

UNET = "unet/diffusion_pytorch_model.fp16.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_models.write_model(tmp_path_factory.mktemp("hub") / "small")


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    """A hub with one repository, whose files are `server.files`."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    files[UNET] = files["unet/diffusion_pytorch_model.safetensors"]
    files |= dict.fromkeys(["big.ckpt", "unet/diffusion_pytorch_model.bin", "safety_checker/model.safetensors"], b"no")
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    with local_hub(monkeypatch, tmp_path) as server:
        server.files = server.add("owner/small", files).files
        yield server


def test_fetches_only_what_is_needed_and_then_works_offline(server, folder):
    model = load_model("owner/small")
    assert (model.label, model.unet.weights) == ("owner/small", load_model(folder).unet.weights)
    assert server.fetched() == [
        *("model_index.json", "scheduler/scheduler_config.json", "text_encoder/config.json"),
        *("text_encoder/model.safetensors", "unet/config.json", UNET),
        *("vae/config.json", "vae/diffusion_pytorch_model.safetensors"),
    ]
    server.requests.clear()
    assert load_model("owner/small").unet.weights == model.unet.weights
    assert not server.requests


@pytest.mark.parametrize("details", [True, False])
def test_an_interrupted_download_resumes(server, details, monkeypatch):
    server.details, server.tree, reports = details, False, []
    monkeypatch.setattr("sdnet.files.download.REPORT_SECONDS", 0)

    def interrupt(task, done, total):
        if UNET in task and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), reporting_to(interrupt):
        load_model("owner/small")
    with reporting_to(lambda *report: reports.append(report)):
        load_model("owner/small")
    size = len(server.files[UNET])
    assert reports[0][0] == f"downloading {UNET}" and reports[0][1] > size / 2
    assert (f"downloading {UNET}", size, size) in reports
    assert {task.partition(" ")[2] for task, _, _ in reports} <= server.files.keys()


def test_a_connection_that_keeps_breaking_still_delivers(server):
    server.most = 1 << 19
    load_model("owner/small")
    assert server.sent < sum(len(server.files[name]) for name in set(server.fetched())) + 100


def test_a_server_that_cannot_resume_is_given_up_on_and_later_starts_over(server):
    server.most, server.ranges = 1 << 19, False
    with pytest.raises(ModelError, match="run the command again to resume"):
        load_model("owner/small")
    server.most = None
    assert load_model("owner/small").label == "owner/small"


@pytest.mark.parametrize("details", [True, False])
def test_a_damaged_download_is_not_kept(server, details):
    server.details, server.tree, server.spoil = details, False, lambda data: data[:-1] + b"?"
    with pytest.raises(ModelError, match="arrived damaged"):
        load_model("owner/small")
    server.spoil = bytes
    assert load_model("owner/small").label == "owner/small"


@pytest.mark.parametrize("saved", [False, True])
def test_the_token_goes_to_the_hub_alone(server, monkeypatch, tmp_path, saved):
    server.token, server.repositories["owner/small"].private = "hf_example", True
    with pytest.raises(ModelError, match="HF_TOKEN"):
        load_model("owner/small")
    if saved:
        (tmp_path / "huggingface").mkdir()
        (tmp_path / "huggingface/token").write_text("hf_example\n")
    else:
        monkeypatch.setenv("HF_TOKEN", "hf_example")
    load_model("owner/small")
    assert {seen.headers["Authorization"] for seen in server.requests if seen.server == "store"} == {None}


def test_a_download_that_is_damaged_later_is_fetched_again_at_its_commit(server, tmp_path, monkeypatch):
    weights = load_model("owner/small").unet.weights
    overwrite_unseen(weights["conv_in.weight"].location.path)
    with monkeypatch.context() as offline, pytest.raises(ModelError, match="is damaged and must be downloaded again"):
        offline.setenv("HF_HUB_OFFLINE", "1")
        load_model("owner/small")
    server.requests.clear()
    assert load_model("owner/small").unet.weights == weights
    assert server.fetched() == [UNET] and COMMIT in server.requests[0].path


def test_another_process_cannot_free_a_download_that_is_in_use(server):
    load_model("owner/small")
    script = "from sdnet.files.disk_cache import cache_entries; print([each.free() for each in cache_entries()])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[0]"


def test_a_damaged_file_of_a_hugging_face_cache_is_neither_used_nor_touched(server, folder, tmp_path):
    cache = their_cache(tmp_path, folder)
    blob = cache / "blobs" / hashlib.sha256(server.files[UNET]).hexdigest()
    link = cache / "snapshots" / COMMIT / "unet/diffusion_pytorch_model.safetensors"
    blob.parent.mkdir()
    link.rename(blob)
    link.symlink_to(blob)
    overwrite_unseen(blob)
    damaged = blob.read_bytes()
    assert load_model("owner/small").unet.weights == load_model(folder).unet.weights
    assert blob.read_bytes() == damaged


def test_a_denoisers_file_brings_its_pipelines_scheduler(server, folder):
    server.files["scheduler/scheduler_config.json"] = b'{"prediction_type": "v_prediction"}'
    assert load_model(folder, diffusion_model=f"owner/small:{UNET}").prediction == "v"
    assert "text_encoder/model.safetensors" not in server.fetched()


def their_cache(tmp_path, folder):
    cache = tmp_path / "huggingface/hub/models--owner--small"
    shutil.copytree(folder, cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(COMMIT)
    return cache


def test_a_hugging_face_cache_is_used_in_place(server, folder, tmp_path):
    cache = their_cache(tmp_path, folder)
    assert load_model("owner/small").unet.weights["conv_in.weight"].location.path.is_relative_to(cache.resolve())
    assert not server.requests


def test_a_partial_hugging_face_cache_lends_what_it_has(server, folder, tmp_path):
    cache = their_cache(tmp_path, folder)
    shutil.rmtree(cache / "snapshots" / COMMIT / "text_encoder")
    (cache / "blobs").mkdir()
    (cache / "blobs" / hashlib.sha256(server.files[UNET]).hexdigest()).write_bytes(server.files[UNET])
    load_model("owner/small")
    assert "text_encoder/model.safetensors" in server.fetched() and UNET not in server.fetched()


def test_other_files_by_id(server, folder, tmp_path):
    model = load_model(folder)
    control = small_models.write_controlnet(tmp_path / "control")
    server.files.clear()
    server.files.update({path.name: path.read_bytes() for path in control.iterdir()})
    server.files["loras/a.safetensors"] = small_models.write_lora(tmp_path / "a", model).read_bytes()
    assert model.load_controlnet("owner/small").weights == model.load_controlnet(control).weights
    assert model.with_loras([("owner/small@v1:loras/a.safetensors", 1)]).loras[0].applied
    with pytest.raises(ModelError, match=r"has no file b\.safetensors .*loras/a\.safetensors"):
        model.with_loras([("owner/small:b.safetensors", 1)])


def test_a_transformer_loads_by_its_id_and_its_encoder_by_another(server, tmp_path):
    folder = small_transformers.write_folder(tmp_path / "z-image", "z-image")
    server.add("owner/small", folder).files.update({path.name: path for path in (folder / "text_encoder").iterdir()})
    local = load_model(folder)
    assert load_model("owner/small").denoiser.weights == local.denoiser.weights
    assert load_model(folder, llm="owner/small@v1").encoder.weights == local.encoder.weights


def test_a_transformer_is_refused_before_any_download(server):
    server.files.clear()
    server.files.update(
        dict.fromkeys(["model_index.json", "transformer/config.json", "text_encoder_3/config.json"], b"")
    )
    with pytest.raises(ModelError, match="is SD3, an architecture that sdnet lacks"):
        load_model("owner/small")
    assert not server.fetched()


def test_the_default_models_error_points_to_the_alternatives(server, monkeypatch):
    with pytest.raises(ModelError, match=rf"does not have {DEFAULT_MODEL}.*-m FILE.*-m demo"):
        load_model()
    server.close()
    with pytest.raises(ModelError, match=r"no connection.*-m FILE.*-m demo"):
        load_model()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE.*-m FILE.*-m demo"):
        load_model()


def test_a_missing_file_is_not_looked_for_on_the_hub(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in ("owner/small.safetensors", "models/small", "./owner/small", "small"):
        with pytest.raises(ModelError, match="there is no model at"):
            load_model(name)
    assert not server.requests


@given(st.lists(st.sampled_from(["a", "b/c", "..", ".", "/", "\\", ":", "@", "-", "\n"]), max_size=6).map("".join))
def test_a_reference_never_leaves_its_folder(ending):
    for text in (ending, f"a/b{ending}", f"a/b:{ending}"):
        if reference := HubReference.parse(text):
            parts = "/".join(filter(None, vars(reference).values())).replace("\\", "/").split("/")
            assert not {"", ".", ".."} & set(parts)


def test_an_ip_adapter_brings_the_encoder_that_it_needs(server, folder, tmp_path):
    """As in h94/IP-Adapter, where the encoder beside an SDXL adapter for ViT-H is ViT-bigG."""
    encoder, model = ip_adapters.SMALL._replace(embedding=ip_adapters.VIT_H.embedding), load_model(folder)
    adapter, files = "sdxl_models/adapter_vit-h.safetensors", ("config.json", "model.safetensors")
    server.files[adapter] = ip_adapters.write_adapter(tmp_path / "adapter", encoder=encoder).read_bytes()
    with pytest.raises(
        ModelError, match=r"needs an image encoder .* but owner/small has no file.*--clip_vision h94/IP-Adapter"
    ):
        model.with_ip_adapters([f"owner/small:{adapter}"])

    shutil.rmtree(tmp_path / "home")
    for file in files:
        server.files[f"models/image_encoder/{file}"] = (
            ip_adapters.write_encoder(tmp_path, encoder) / file
        ).read_bytes()
        server.files[f"sdxl_models/image_encoder/{file}"] = b"no"
    for named in ([], ["owner/small"], ["owner/small:models/image_encoder/model.safetensors"]):
        [loaded] = model.with_ip_adapters([f"owner/small:{adapter}"], named).ip_adapters
        assert loaded.encoder.config.heads == encoder.heads
    assert set(server.fetched()) == {adapter, *(f"models/image_encoder/{file}" for file in files)}


def test_a_faceid_adapter_takes_its_encoder_from_the_other_repository_of_h94(server, folder, tmp_path):
    encoder = ip_adapters.SMALL._replace(width=ip_adapters.VIT_H.width, layers=2, heads=4)
    name = "ip-adapter-faceid-plus_sd15.safetensors"
    server.add("h94/IP-Adapter-FaceID", {name: ip_adapters.write_faceid(tmp_path / "a", plus=True, encoder=encoder)})
    ip_adapters.write_encoder(tmp_path / "h94/models/image_encoder", encoder)
    server.add("h94/IP-Adapter", tmp_path / "h94")
    [loaded] = load_model(folder).with_ip_adapters([f"h94/IP-Adapter-FaceID:{name}"]).ip_adapters
    assert (loaded.encoder.config.heads, loaded.projector.config.shortcut) == (encoder.heads, False)
