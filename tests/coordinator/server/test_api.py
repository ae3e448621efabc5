"""The A1111 API, driven by unmodified clients against a real server and its local worker."""

import base64
import io
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest
import requests
import webuiapi
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from sdnet.families import load_model
from support import small_models
from support.pixels import difference
from support.server import Server
from support.workers import wait_until

QUEUE = 6
SMALL = {"prompt": "a red house, day", "width": 64, "height": 64, "steps": 2, "seed": 1}
ENDLESS = SMALL | {"steps": 1000, "n_iter": 60}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models") / "inside"
    for name in ("Stable-diffusion", "Lora", "embeddings"):
        (root / name).mkdir(parents=True)
    shutil.copytree(files("sdnet") / "data/demo", root / "Stable-diffusion/copy")
    shutil.copytree(files("sdnet") / "data/demo", root.parent / "outside")
    small_models.write_lora(root / "Lora/ink.safetensors", load_model("demo"))
    small_models.write_embedding(root / "embeddings/gloom.safetensors", load_model("demo"))
    return root


@pytest.fixture(scope="module")
def server(models):
    options = ["--models-dir", models, "--queue-size", QUEUE, "--max-request", "1M"]
    with Server(*options, "--place", "cpu", "--type", "f32", "-t", "1") as running:
        yield running


@pytest.fixture(scope="module")
def api(server):
    return server.client(steps=4)


@pytest.fixture(scope="module")
def house(api):
    return api.txt2img(**SMALL | {"width": 128, "height": 128, "steps": 6}).image


def encoded(picture):
    return webuiapi.raw_b64_img(picture)


def test_txt2img(api, server):
    batch = api.txt2img(**SMALL | {"width": 100, "batch_size": 2, "sampler_name": "DPM++ 2M Karras"})
    assert [image.size for image in batch.images] == [(100, 64)] * 2 and batch.info["width"] == 100
    assert batch.info["all_seeds"] == [1, 2] and batch.info["sampler_name"] == "DPM++ 2M"
    assert batch.images[1].info["parameters"] == batch.info["infotexts"][1]
    assert api.png_info(batch.images[1]).parameters["Seed"] == "2"
    alone = api.txt2img(**SMALL | {"width": 100, "seed": 2, "sampler_name": "dpm++2m", "scheduler": "Karras"})
    assert not difference(alone.image, batch.images[1]).any()
    assert not server.gallery.exists()


def test_an_empty_request_draws_at_the_model_size_and_may_be_kept(server):
    answer = server.post("/sdapi/v1/txt2img", {"steps": 1, "save_images": True, "sampler_name": None, "new": 1}).json()
    assert Image.open(io.BytesIO(base64.b64decode(answer["images"][0]))).size == (128, 128)
    assert 0 <= json.loads(answer["info"])["seed"] < 2**32
    assert [path.read_bytes() for path in server.gallery.iterdir()] == [base64.b64decode(answer["images"][0])]
    shutil.rmtree(server.gallery)


def test_hires_fix(api):
    assert api.txt2img(**SMALL, enable_hr=True, hr_resize_x=128).image.size == (128, 128)


def test_img2img_strays_further_with_strength(api, house):
    request = {"images": [house], "prompt": "a blue boat, night", "width": 128, "height": 128, "seed": 3}
    near, far = (api.img2img(**request, denoising_strength=strength).image for strength in (0.1, 1))
    assert difference(near, house).mean() < difference(far, house).mean() / 2


@pytest.mark.parametrize("only_masked", [False, True])
def test_inpainting_changes_only_what_is_masked(api, house, only_masked):
    whole = house.resize((301, 203)) if only_masked else house
    mask = Image.new("L", whole.size)
    mask.paste(255, (16, 16, 80, 80))
    request = {"prompt": "a blue boat, night", "width": 128, "height": 128, "seed": 3, "denoising_strength": 1}
    result = api.img2img([whole], mask_image=mask, mask_blur=2, inpaint_full_res=only_masked, **request).image
    changes = difference(result, whole)
    assert changes[24:72, 24:72].mean() > 10
    assert not changes[96:].any() and not changes[:, 96:].any()


def test_controlnet(api, house):
    assert api.controlnet_model_list() == ["demo"]
    edges = api.controlnet_detect([house], "canny", 128, 100, 200).image
    request = SMALL | {"width": 128, "height": 128, "seed": 9}

    def drawn(**unit):
        return api.txt2img(**request, controlnet_units=[webuiapi.ControlNetUnit(model="demo", **unit)]).image

    plain, guided = api.txt2img(**request).image, drawn(image=edges)
    assert difference(guided, plain).mean() > 1
    assert not difference(guided, drawn(image=house, module="canny", threshold_a=100, threshold_b=200)).any()
    assert not difference(plain, drawn(image=edges, enabled=False)).any()
    drawn(image=edges)
    assert not difference(plain, api.txt2img(**request).image).any()


def test_loras_and_embeddings_come_from_the_models_folder(api):
    assert [lora["name"] for lora in api.get_loras()] == ["ink"]
    assert list(api.get_embeddings()["loaded"]) == ["gloom"]
    plain = api.txt2img(**SMALL).image
    assert difference(plain, api.txt2img(**SMALL | {"prompt": SMALL["prompt"] + "<lora:ink:1>"}).image).any()


def test_options_are_posted_back_whole_as_open_webui_does(api):
    options = api.get_options()
    assert api.util_get_model_names() == ["copy", "demo"] and options["sd_model_checkpoint"] == "demo"
    api.set_options(options | {"sd_model_checkpoint": "copy.safetensors [0123abcd]", "unheard_of": 1})
    assert api.txt2img(**SMALL).info["sd_model_name"] == "copy"
    overrides = {"sd_model_checkpoint": "demo", "CLIP_stop_at_last_layers": 2, "sd_vae": "Automatic"}
    info = api.txt2img(**SMALL, override_settings=overrides).info
    assert (info["sd_model_name"], info["clip_skip"], api.util_get_current_model()) == ("demo", 2, "copy")
    api.set_options(options)
    assert api.get_options() == options


def test_listings_as_sillytavern_reads_them(api):
    assert "Euler a" in api.util_get_sampler_names() and "karras" in api.util_get_scheduler_names()
    assert api.get_sd_vae() == api.get_hypernetworks() == api.get_face_restorers() == api.get_prompt_styles() == []
    assert api.get_upscalers()[0]["name"] == "None" and api.get_latent_upscale_modes()[0]["name"] == "Latent"
    assert api.get_memory()["ram"]["total"] > 0


def test_files_outside_the_models_folder_cannot_be_named(server, models):
    outside = models.parent / "outside"
    for name in (str(outside), "../outside", "../../outside", "someone/some-model"):
        unit = {"model": name, "image": encoded(Image.new("RGB", (8, 8)))}
        for change in (
            {"override_settings": {"sd_model_checkpoint": name}},
            {"override_settings": {"sd_vae": name}},
            {"alwayson_scripts": {"controlnet": {"args": [unit]}}},
            {"prompt": f"<lora:{name}/unet/diffusion_pytorch_model>"},
        ):
            answer = server.post("/sdapi/v1/txt2img", SMALL | change)
            assert answer.status_code == 400 and " no " in answer.json()["detail"]
        assert server.post("/sdapi/v1/options", {"sd_model_checkpoint": name}).status_code == 400


@pytest.mark.parametrize(
    ("route", "change", "status", "cause"),
    [
        ("txt2img", {"restore_faces": True}, 400, "restore_faces"),
        ("txt2img", {"sampler_name": "Restart"}, 400, "no sampler 'Restart'"),
        ("txt2img", {"width": 10**6}, 422, "width"),
        ("txt2img", {"steps": "many"}, 422, "steps"),
        ("txt2img", {"n_iter": 65}, 400, "64 pictures"),
        ("txt2img", {"prompt": "(" * 100}, 400, "nests"),
        ("txt2img", {"alwayson_scripts": {"controlnet": {"args": [{"weight": "x"}]}}}, 422, "weight"),
        ("txt2img", {"prompt": "a" * 2**20}, 413, "--max-request"),
        ("img2img", {}, 400, "init_images"),
        ("img2img", {"init_images": ["pictures/a.png"]}, 400, "base64"),
        ("img2img", {"init_images": ["aGVsbG8="]}, 400, "not a picture"),
        ("nowhere", {}, 404, "Not Found"),
    ],
)
def test_bad_requests_name_the_cause(server, route, change, status, cause):
    answer = server.post(f"/sdapi/v1/{route}", SMALL | change)
    assert answer.status_code == status and cause in answer.json()["detail"]


def test_text_that_is_not_unicode_is_tolerated(server, models):
    answer = server.post("/sdapi/v1/txt2img", SMALL | {"prompt": "a house \ud83d"})
    assert json.loads(answer.json()["info"])["prompt"] == "a house \ufffd"
    latin = models / "Lora/caf\udce9.safetensors"
    latin.touch()
    assert len(server.get("/sdapi/v1/loras").json()) == 2
    latin.unlink()


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"cfg_scale": NaN}'], ids=range(6))
def test_a_body_that_is_no_request_is_refused(server, body):
    answer = server.post("/sdapi/v1/txt2img", data=body, headers={"Content-Type": "application/json"})
    assert answer.status_code in (400, 422) and answer.json()["detail"]


def test_a_gallery_that_cannot_be_written_loses_no_answer(api, server):
    server.gallery.touch()
    assert api.txt2img(**SMALL, save_images=True).image.size == (64, 64)
    server.post("/page/txt2img", SMALL)
    state = server.state()
    assert (
        state["notices"][0]["text"].startswith("Pictures cannot be saved in the gallery") and state["jobs"][0]["held"]
    )
    server.gallery.unlink()
    wait_until(lambda: len(list(server.gallery.glob("2*.png"))) == 2 and not server.state()["notices"], 120)
    assert not server.state()["failures"]
    shutil.rmtree(server.gallery)


def test_a_body_of_unstated_length_is_bounded_too(server):
    pieces = (b" " * 65536 for _ in range(17))
    answer = server.post("/sdapi/v1/txt2img", data=pieces, headers={"Content-Type": "application/json"})
    assert answer.status_code == 413


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
)
def test_other_origins_are_refused(server, headers):
    assert server.post("/sdapi/v1/interrupt", headers=headers).status_code == 403
    assert server.get("/page/state", headers=headers).status_code == 403
    assert server.post("/sdapi/v1/interrupt", headers={"Origin": server.url}).status_code == 200


def test_progress_and_interrupt(api, server):
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(server.post, "/sdapi/v1/txt2img", ENDLESS)
        wait_until(lambda: api.get_progress()["state"]["sampling_step"])
        progress = api.get_progress()
        assert 0 < progress["progress"] < 1 and progress["eta_relative"] > 0
        assert Image.open(io.BytesIO(base64.b64decode(progress["current_image"]))).mode == "RGB"
        api.interrupt()
        answer = pending.result().json()
    assert json.loads(answer["info"])["interrupted"] and len(answer["images"]) == 1
    assert api.get_progress()["progress"] == 0


def test_a_client_that_leaves_frees_the_workers(server):
    body = json.dumps(ENDLESS)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"POST /sdapi/v1/txt2img HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.state()["jobs"])
    wait_until(lambda: not server.state()["jobs"], 20)


def test_twenty_clients_each_get_their_own_picture_or_busy(api, server):
    def client(seed):
        with requests.Session() as session:
            session.trust_env = False
            return session.post(
                f"{server.url}/sdapi/v1/txt2img", json=SMALL | {"seed": seed, "sampler_name": "Euler a"}
            )

    # A long job holds the worker until all have asked, so that exactly the queue's length get in.
    blocker = server.post("/page/txt2img", ENDLESS).json()["id"]
    wait_until(lambda: server.state()["jobs"][0]["step"])
    with ThreadPoolExecutor(20) as pool:
        pending = [pool.submit(client, seed) for seed in range(20)]
        wait_until(lambda: sum(each.done() for each in pending) == 20 - QUEUE)
        server.session.delete(f"{server.url}/page/jobs/{blocker}")
    answers = [each.result() for each in pending]
    assert sorted(answer.status_code for answer in answers) == [200] * QUEUE + [503] * (20 - QUEUE)
    for seed, answer in enumerate(answers):
        if answer.ok:
            picture = Image.open(io.BytesIO(base64.b64decode(answer.json()["images"][0])))
            assert not difference(picture, api.txt2img(**SMALL | {"seed": seed}).image).any()
        else:
            assert answer.json()["error"] == "busy" and answer.headers["Retry-After"]


def test_metrics_count_pictures(api, server):
    def samples():
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    before = samples()
    api.txt2img(**SMALL, batch_size=2)
    after = samples()
    assert after["sdnet_pictures_total"] - before["sdnet_pictures_total"] == 2
    assert after["sdnet_step_seconds_count"] - before["sdnet_step_seconds_count"] == 4
    assert after["sdnet_worker_up"] == 1 and after["sdnet_queue_size"] == QUEUE


def test_the_gallery_serves_only_its_own_files(server):
    server.gallery.mkdir(exist_ok=True)
    (server.gallery / "private.png").write_bytes(b"mine")
    (server.gallery / "20270101-120000-000000-1.png").touch()

    def names():
        return [each["name"] for each in server.get("/page/gallery").json()["pictures"]]

    wait_until(lambda: "20270101-120000-000000-1.png" in names())
    assert len(names()) == 1
    for name in ("private.png", "..%2Flog", "%2Fetc%2Fpasswd"):
        assert server.get(f"/page/gallery/{name}").status_code == 404
        assert server.post("/page/gallery/delete", {"keys": [name]}).json()["done"] == []
    shutil.rmtree(server.gallery)
