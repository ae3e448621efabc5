"""From a server with no model to a picture, through the page's catalogue and a local hub.

The tests share one server and run in order, since each builds on what the one before has downloaded.
"""

import pytest
from playwright.sync_api import expect

from sdnet.cli.serve import _default_model
from sdnet.families import load_model
from sdnet.files.sources import DEMO_FOLDER
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import DEFAULT_MODEL, Options
from sdnet.pictures import Parameters
from sdnet.server.settings import Settings
from support import small_transformers, upscalers
from support.browser import on_a_phone
from support.hub import local_hub
from support.server import Server
from support.workers import wait_until

ENCODER = "Qwen3-4B-Q4_K_M.gguf"
UPSCALER = "Comfy-Org/Real-ESRGAN_repackaged"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    files = small_transformers.write_files(folder, "klein", "Q8_0")
    denoisers = {f"flux-2-klein-4b-{quant}.gguf": files["diffusion_model"] for quant in ("Q8_0", "Q6_K")}
    upscalers.write_upscaler(folder / "upscaler.safetensors", "compact")
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, folder) as hub:
        hub.add("unsloth/FLUX.2-klein-4B-GGUF", denoisers)
        hub.add("unsloth/Qwen3-4B-GGUF", {ENCODER: files["llm"]})
        hub.add("Comfy-Org/flux2-dev", {"split_files/vae/flux2-vae.safetensors": files["vae"]})
        hub.add(UPSCALER, {"RealESRGAN_x4plus.safetensors": folder / "upscaler.safetensors"}, gated=True)
        hub.add("lllyasviel/control_v11f1p_sd15_depth", {f"{MARKUP}.gguf": b"", "other.gguf": b""})
        hub.encoder_bytes = files["llm"].stat().st_size
        yield hub


@pytest.fixture(scope="module")
def server(hub, worker, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    flags = ("--place", worker.name, "--type", "f32", "--steps", 2, "-W", 64, "-H", 64)
    with Server(*flags, workers=[worker], model=None, env={"SDNET_HOME": str(home)}) as running:
        yield running


def entry(user, title, within="#catalogue"):
    return user(f"{within} .entries button", has=user.page.get_by_text(title, exact=True))


def test_with_no_model_nothing_is_downloaded_and_clients_are_told_what_to_do(server, hub):
    assert "There is no model yet" in server.log()
    assert "sdnet pull klein" in server.post("/sdapi/v1/txt2img", {"prompt": "a boat"}).json()["detail"]
    assert "no model yet" in server.post("/v1/images/generations", {"prompt": "a boat"}).json()["error"]["message"]
    refusal = server.post("/v1/images/generations", {"prompt": "a boat", "model": "klein"})
    assert "sdnet pull klein" in refusal.json()["error"]["message"]
    assert server.post("/sdapi/v1/options", server.get("/sdapi/v1/options").json()).ok
    assert [model["title"] for model in server.get("/sdapi/v1/sd-models").json()] == ["demo"]
    assert not hub.requests


def test_the_routes_take_only_the_catalogues_names_and_only_from_the_page(server, hub):
    for name in ("unsloth%2FQwen3-4B-GGUF", hub.url, "pyproject.toml", "..%2Fklein"):
        assert server.post(f"/page/catalogue/{name}", {}).status_code == 404
    assert server.session.put(f"{server.url}/page/downloads/klein").status_code == 404
    elsewhere = {"Origin": "https://another.example"}
    assert server.post("/page/catalogue/klein", {}, headers=elsewhere).status_code == 403
    assert server.session.put(f"{server.url}/page/downloads/1", headers=elsewhere).status_code == 403
    assert not hub.requests


def test_from_no_model_to_a_picture_with_the_keyboard(user, hub, server):
    keys = user.page.keyboard
    expect(entry(user, "FLUX.2 klein 4B", "#no-model")).to_contain_text("Apache 2.0")
    user.press("#draw")
    expect(user("#problem")).to_have_text("The server has no model yet; press “Get a model”, or choose demo.")

    user.tab_to("#no-model .entries button")
    keys.press("Enter")
    expect(user("#proposal-reasons")).to_contain_text("The denoiser in Q8_0 fits on ann")
    expect(user("#proposal-licence")).to_have_attribute(
        "href", "https://huggingface.co/black-forest-labs/FLUX.2-klein-4B"
    )
    expect(user("#proposal-files li")).to_have_count(3)
    user.pick("Quantisation", "Q6_K")
    expect(user("#proposal-files")).to_contain_text("flux-2-klein-4b-Q6_K.gguf")
    user.pick("Quantisation", "Q8_0 (recommended)")
    expect(user("#proposal-files")).to_contain_text("flux-2-klein-4b-Q8_0.gguf")
    hub.stall_at = hub.encoder_bytes * 3 // 4
    user.tab_to("#proposal-go")
    keys.press("Enter")
    wait_until(hub.stalled.is_set, what="the download to be under way")

    user.page.reload()
    expect(user("#download .status")).to_contain_text(f"downloading {ENCODER}")
    user.pick("Model", "demo")
    assert user.draw()[0].size == (64, 64)
    other = server.post("/page/catalogue/klein", {}).json()["id"]
    assert "still downloading" in server.session.put(f"{server.url}/page/downloads/{other}").json()["detail"]

    user.press("#download-cancel")
    expect(user("#download .status")).to_contain_text("Cancelled at")
    assert server.state()["download"]["done"] > hub.encoder_bytes // 2
    assert server.get("/page/choices").json()["models"] == ["demo"]
    hub.resume.set()
    hub.requests.clear()
    user.tab_to("#download-resume")
    keys.press("Enter")
    expect(user("#download .status")).to_have_text("FLUX.2 klein 4B is ready. Press Draw.")
    [resumed] = [seen for seen in hub.requests if seen.server == "store" and ENCODER in seen.path]
    assert int(resumed.headers["Range"].strip("bytes=-")) > hub.encoder_bytes // 2
    expect(user.field("Model")).to_have_value("klein")
    expect(user("#no-model")).to_be_hidden()
    [picture] = user.draw()
    assert "klein" in Parameters.parse(picture.info["parameters"]).settings["Model"]


def test_what_was_pulled_is_listed_and_is_the_default(server):
    assert [model["title"] for model in server.get("/sdapi/v1/sd-models").json()] == ["klein", "demo"]
    assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["klein", "demo"]
    assert server.get("/sdapi/v1/options").json()["sd_model_checkpoint"] == "klein"
    body = {"prompt": "a boat", "seed": 1}
    named, default = (server.post("/v1/images/generations", body | each).json() for each in ({"model": "klein"}, {}))
    assert named["data"] == default["data"]


@on_a_phone
def test_refusals_come_with_their_remedy_and_a_hubs_text_stays_text(user, hub):
    user.press(user.button("Dismiss", "#download"))
    expect(user("#download")).to_be_hidden()
    user.press(user.button("Get a model"))
    expect(entry(user, "FLUX.2 klein 4B")).to_contain_text("on the server")
    user.press(entry(user, "ControlNet 1.1 Depth"))
    expect(user("#problem")).to_contain_text(MARKUP)
    assert user.fits() and not user("#catalogue img").count()

    user.press(user.button("Back"))
    user.press(entry(user, "Real-ESRGAN x4plus"))
    expect(user("#problem")).to_contain_text(f"is gated; accept its licence at https://huggingface.co/{UPSCALER}")
    hub.repositories[UPSCALER].gated = False
    user.press(user.button("Try again"))
    expect(user("#proposal-status")).to_contain_text("The server will download")
    hub.spoil = lambda content: content[:-1] + bytes([content[-1] ^ 1])
    user.page.wait_for_timeout(500)  # or a tap on the same spot would be taken for the second half of a double one
    user.press("#proposal-go")
    expect(user("#download .status")).to_contain_text("arrived damaged; try again.")
    assert user.fits()
    hub.spoil = None
    user.press("#download-resume")
    expect(user("#download .status")).to_contain_text("is ready. Press Upscale")
    expect(user("#enlarge option", has_text="realesrgan").first).to_be_attached()


def test_sd_15_stays_the_default_of_those_who_have_downloaded_it(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    hub.add(DEFAULT_MODEL, DEMO_FOLDER)
    assert _default_model(None) is None
    load_model(DEFAULT_MODEL)
    assert _default_model(None) == DEFAULT_MODEL
    settings = Settings(Options(), ModelsFolder(None, DEFAULT_MODEL))
    assert settings.describe()["sd_model_checkpoint"] == "stable-diffusion-v1-5"
