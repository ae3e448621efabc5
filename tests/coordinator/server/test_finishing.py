"""Exploring, repairing and enlarging over HTTP, against a real server with two workers. The last test kills one."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import webuiapi
from PIL import Image

from support.ip_adapters import write_for_demo
from support.pixels import difference
from support.server import Server
from support.upscalers import write_upscaler
from support.workers import Worker, start_workers, wait_until

SMALL = {"prompt": "a red house, day", "width": 64, "height": 64, "steps": 2, "seed": 1}
ESRGAN = "R-ESRGAN 4x+"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 13, 3), np.uint8)).resize((301, 203))
THUMB = PHOTO.resize((50, 30))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (16, 16, 80, 80))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("ESRGAN", "RealESRGAN", "ipadapter", "wildcards"):
        (root / name).mkdir()
    write_upscaler(root / "RealESRGAN/RealESRGAN_x4plus.safetensors")
    write_upscaler(root / "ESRGAN/2x_compact.safetensors", "compact", 2)
    write_for_demo(root / "ipadapter")
    (root / "wildcards/time.txt").write_text("day\nnight\n")
    return root


@pytest.fixture(scope="module")
def workers():
    with start_workers(*(Worker("cpu", name, args=["-t", 1]) for name in ("ann", "bob"))) as started:
        yield started


@pytest.fixture(scope="module")
def server(models, workers):
    flags = ["--models-dir", models, "--type", "f32", "--upscale-tile-size", 32]
    with Server(*flags, workers=workers) as running:
        yield running


@pytest.fixture(scope="module")
def api(server):
    return server.client(steps=2)


def are_alike(a, b):
    """Which workers draw a picture may change the last bit."""
    return difference(a, b).max() <= 2


def encoded(picture):
    return webuiapi.raw_b64_img(picture)


def drawn(server, route, body):
    answer = server.post(f"/sdapi/v1/{route}", body)
    assert answer.ok, answer.text
    return pictures_in(answer), json.loads(answer.json()["info"])


def pictures_in(answer):
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in answer.json()["images"]]


def test_upscalers_are_listed_as_a1111_names_them(api, server):
    rows = {row["name"]: row["scale"] for row in api.get_upscalers()}
    assert list(rows) == ["None", "Lanczos", "Nearest", "2x_compact", ESRGAN] and rows["2x_compact"] == 2
    assert [row["name"] for row in server.get("/sdapi/v1/realesrgan-models").json()] == ["2x_compact", ESRGAN]


@pytest.mark.parametrize("name", ["Lanczos", "Nearest"])
def test_resampling_needs_no_network(api, name):
    result = api.extra_single_image(THUMB, upscaler_1=name, upscaling_resize=3)
    assert not difference(result.image, THUMB.resize((150, 90), Image.Resampling[name.upper()])).any()
    assert name in result.info


def test_a_network_enlarges_by_a_factor_or_to_a_size(api):
    whole = api.extra_single_image(THUMB, upscaler_1=ESRGAN, upscaling_resize=4).image
    plain = THUMB.resize((200, 120), Image.Resampling.LANCZOS)
    assert 1 < difference(whole, plain).mean() < difference(whole, plain.rotate(180)).mean() / 2
    to_size = {"upscaler_1": ESRGAN, "resize_mode": 1, "upscaling_resize_w": 120, "upscaling_resize_h": 120}
    assert are_alike(api.extra_single_image(THUMB, **to_size).image, whole.crop((40, 0, 160, 120)))
    assert are_alike(api.extra_single_image(THUMB, **to_size, upscaling_crop=False).image, whole)
    blended = api.extra_single_image(
        THUMB, upscaler_1=ESRGAN, upscaling_resize=4, upscaler_2="Nearest", extras_upscaler_2_visibility=0.25
    )
    assert are_alike(blended.image, Image.blend(whole, THUMB.resize((200, 120), Image.Resampling.NEAREST), 0.25))
    assert not difference(api.extra_single_image(THUMB).image, THUMB).any()


def test_a_batch_keeps_its_order_and_transparency(api):
    sticker = THUMB.rotate(90, expand=True).convert("RGBA")
    sticker.paste((0, 0, 0, 0), (0, 0, 10, 10))
    first, second = api.extra_batch_images([THUMB, sticker], upscaler_1="2x_compact").images
    assert (first.size, second.size) == ((100, 60), (60, 100))
    assert (second.getpixel((4, 4))[3], second.getpixel((40, 80))[3]) == (0, 255)


@pytest.mark.parametrize(
    ("route", "change", "cause"),
    [
        ("extra-single-image", {"upscaler_1": "LDSR"}, "no upscaler 'LDSR'"),
        ("extra-single-image", {"gfpgan_visibility": 1}, "no face restorers"),
        ("extra-single-image", {"image": ""}, "no picture"),
        ("extra-single-image", {"image": encoded(PHOTO), "upscaling_resize": 64}, "the limit is"),
        ("extra-batch-images", {"imageList": [{"data": encoded(THUMB)}, {"data": "aGVsbG8="}]}, "not a picture"),
        ("txt2img", {"prompt": "__weather__"}, "weather.txt"),
        ("txt2img", {"prompt": "__../ESRGAN/notes__"}, "outside the wildcard folder"),
        ("txt2img", {"vary": ["seed=1-9", "steps=1-9"]}, "64 pictures, not 81"),
        ("txt2img", {"vary": ["init-img=a.png,b.png"]}, "cannot vary init-img"),
        ("txt2img", {"ip_adapter_images": [encoded(THUMB)]}, "ip-adapter_demo"),
    ],
    ids=range(10),
)
def test_what_cannot_be_done_is_refused_with_its_cause(server, route, change, cause):
    answer = server.post(f"/sdapi/v1/{route}", SMALL | {"image": encoded(THUMB), "upscaler_1": "Lanczos"} | change)
    assert answer.status_code == 400 and cause in answer.json()["detail"]


def test_a_network_enlarges_for_hires_fix_and_after_drawing(api, server):
    network, plain = (api.txt2img(**SMALL, enable_hr=True, hr_upscaler=name) for name in (ESRGAN, "Lanczos"))
    assert network.image.size == (128, 128) and not are_alike(network.image, plain.image)
    assert "Hires upscaler: RealESRGAN_x4plus" in network.info["infotexts"][0]
    [after], _ = drawn(server, "txt2img", SMALL | {"upscale_model": "2x_compact"})
    assert are_alike(
        after, api.extra_single_image(drawn(server, "txt2img", SMALL)[0][0], upscaler_1="2x_compact").image
    )


def test_variations_keep_the_seed_and_count_the_subseed(server):
    [plain], _ = drawn(server, "txt2img", SMALL)
    (near, _), info = drawn(server, "txt2img", SMALL | {"subseed": 7, "subseed_strength": 0.1, "n_iter": 2})
    [far], _ = drawn(server, "txt2img", SMALL | {"subseed": 7, "subseed_strength": 1})
    assert (info["all_seeds"], info["all_subseeds"]) == ([1, 1], [7, 8])
    assert 0 < difference(near, plain).mean() < difference(far, plain).mean()
    assert are_alike(far, drawn(server, "txt2img", SMALL | {"seed": 7})[0][0])


def test_wildcards_are_answered_as_they_were_drawn(server):
    batch, info = drawn(server, "txt2img", SMALL | {"prompt": "a {red|blue} house, __time__", "n_iter": 4})
    possible = {f"a {colour} house, {time}" for colour in ("red", "blue") for time in ("day", "night")}
    assert set(info["all_prompts"]) <= possible and len(set(info["all_prompts"])) > 1
    assert are_alike(batch[3], drawn(server, "txt2img", SMALL | {"prompt": info["all_prompts"][3], "seed": 4})[0][0])


def test_a_plot_answers_with_its_grid_first(api, server):
    axes = [6, "3,5", [], 1, "1-2", [], 0, "", []]
    grid, *cells = api.txt2img(**SMALL, script_name="X/Y/Z plot", script_args=[*axes, True, True]).images
    assert len(cells) == 4 and min(grid.size) > 128
    assert are_alike(cells[3], api.txt2img(**SMALL | {"cfg_scale": 5, "seed": 2}).image)
    assert len(api.txt2img(**SMALL, script_name="X/Y/Z plot", script_args=axes).images) == 1
    images, info = drawn(server, "txt2img", SMALL | {"vary": {"cfg-scale": [3, 5]}})
    assert len(images) == 3 and info["index_of_first_image"] == 1
    assert info["varied"] == [{"cfg-scale": "3"}, {"cfg-scale": "5"}]


def test_the_upscale_scripts_redraw_in_tiles(api):
    start = api.txt2img(**SMALL | {"width": 128, "height": 128, "steps": 6}).image.resize((64, 48))
    request = SMALL | {"steps": 8, "denoising_strength": 0.3}
    plain = api.img2img([start], **request, script_name="SD upscale", script_args=[None, 16, "2x_compact", 2])
    enlarged = api.extra_single_image(start, upscaler_1="2x_compact").image
    assert 1 < difference(plain.image, enlarged).mean() < difference(plain.image, enlarged.rotate(180)).mean()
    arguments = [None, 64, 0, 8, 8, 64, 0.35, 32, 3, True, 0, False, 8, 1, 2, 2048, 2048, 2]
    ultimate = api.img2img([start], **request, script_name="Ultimate SD upscale", script_args=arguments)
    assert are_alike(ultimate.image, plain.image) and "seams fix" in ultimate.info["comments"]
    unit = webuiapi.ControlNetUnit(model="demo", module="tile_resample")
    guided = api.img2img(
        [start], **request, script_name="Ultimate SD upscale", script_args=arguments, controlnet_units=[unit]
    )
    assert not are_alike(guided.image, plain.image)


def test_an_ip_adapter_is_a_controlnet_unit(api, server):
    assert api.controlnet_model_list() == ["demo", "ip-adapter_demo"]

    def following(picture, weight=1):
        unit = {"model": "ip-adapter_demo", "module": "ip-adapter-auto", "image": encoded(picture), "weight": weight}
        return drawn(server, "txt2img", SMALL | {"alwayson_scripts": {"ControlNet": {"args": [unit]}}})[0][0]

    followed, [plain] = following(PHOTO), drawn(server, "txt2img", SMALL)[0]
    assert are_alike(following(PHOTO, 0), plain) and not are_alike(followed, plain)
    fields = {"ip_adapter": "ip-adapter_demo", "ip_adapter_images": [encoded(PHOTO)]}
    assert are_alike(followed, drawn(server, "txt2img", SMALL | fields)[0][0])


INPAINT = {"prompt": "a blue boat, night", "steps": 2, "seed": 3, "denoising_strength": 1, "mask_blur": 2}
INPAINT |= {"init_images": [encoded(PHOTO)], "mask": encoded(MASK)}


@pytest.mark.parametrize("change", [{"inpaint_full_res": False}, {"width": 64, "height": 64}], ids=["whole", "masked"])
def test_inpainting_keeps_the_size_and_every_other_pixel(server, change):
    [result], _ = drawn(server, "img2img", INPAINT | change)
    changes = difference(result, PHOTO)
    assert changes[24:72, 24:72].mean() > 10 and not changes[96:].any() and not changes[:, 96:].any()


def test_a_masked_region_has_edges_found_at_the_units_thresholds(server):
    def guided(low, high):
        unit = {"model": "demo", "module": "canny", "threshold_a": low, "threshold_b": high}
        body = INPAINT | {"width": 64, "height": 64, "alwayson_scripts": {"controlnet": {"args": [unit]}}}
        return drawn(server, "img2img", body)[0][0]

    assert not are_alike(guided(10, 20), guided(100, 200))


def test_interrupting_keeps_the_finished_pictures(api, server):
    with ThreadPoolExecutor(1) as pool:
        body = SMALL | {"vary": ["steps=2,3,1000,999,998,997"], "save_images": True}
        pending = pool.submit(server.post, "/sdapi/v1/txt2img", body)
        wait_until(lambda: api.get_progress()["state"]["job_no"] == 2, 120)
        api.interrupt()
    answer = pending.result()
    assert json.loads(answer.json()["info"])["interrupted"]
    assert are_alike(pictures_in(answer)[0], drawn(server, "txt2img", SMALL)[0][0])
    saved = [base64.b64encode(path.read_bytes()).decode() for path in sorted(server.gallery.iterdir())]
    assert saved == answer.json()["images"] and len(saved) == 2


def test_tiles_go_to_every_worker_and_the_loss_of_one_is_told(api, server, workers):
    request = {"upscaler_1": "2x_compact", "image": PHOTO.resize((600, 400))}
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(api.extra_single_image, **request)
        [job] = wait_until(lambda: [job for job in server.state()["jobs"] if job["step"]], 120)
        workers[1].kill()
    assert {"ann", "bob"} <= set(job["workers"])
    [notice] = wait_until(lambda: server.state()["notices"])
    assert notice["text"].startswith("bob was lost. Its work (upscaler tiles) went to")
    assert are_alike(pending.result().image, api.extra_single_image(**request).image)
    assert {each["name"]: each["online"] for each in server.state()["workers"]}["bob"] is False
    server.session.delete(f"{server.url}/page/jobs/{notice['id']}")
    assert not server.state()["notices"] and "bob" not in [each["name"] for each in server.state()["workers"]]
