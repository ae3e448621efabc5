"""Working on pictures in the web page: uploads, masks, enlarging, exploring, and drawing a picture again."""

import base64
import io
import re
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from sdnet import pictures
from sdnet.families import load_model
from sdnet.records.from_image import options_from_picture
from sdnet_proto.home import home
from support import ip_adapters, phone_photos, small_models, upscalers
from support.browser import on_a_phone, on_both_screens
from support.pixels import blotches, psnr
from support.server import Server
from support.workers import wait_until


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("Lora", "ESRGAN", "ipadapter", "wildcards"):
        (root / name).mkdir()
    small_models.write_lora(root / "Lora/ink.safetensors", load_model("demo"))
    upscalers.write_upscaler(root / "ESRGAN/sharp.safetensors", "compact")
    ip_adapters.write_for_demo(root / "ipadapter")
    (root / "wildcards/things.txt").write_text("boat\ntree\n")
    return root


@pytest.fixture(scope="module")
def server(models):
    flags = ("--place", "cpu", "--type", "f32", "-t", 1, "--steps", 2, "--queue-size", 4, "--max-request", "4M")
    with Server("--models-dir", models, *flags) as running:
        yield running


@pytest.fixture
def saved(tmp_path):
    def save(name, size=(96, 64), **options):
        blotches(sum(name.encode()), size).save(tmp_path / name, **options)
        return tmp_path / name

    return save


def settings(picture):
    return options_from_picture(picture.filename)


def changed(picture, other):
    return (np.asarray(picture.convert("RGB")) != np.asarray(other.convert("RGB"))).any(axis=-1)


def around(pixels, across, down, reach=0.01):
    height, width = pixels.shape
    rows = slice(int((down - reach) * height), int((down + reach) * height) + 1)
    return pixels[rows, int((across - reach) * width) : int((across + reach) * width) + 1]


def start_from(user, *paths):
    user.open("start")
    user.choose("Choose start pictures", *paths)
    expect(user("#start .upload .name")).to_have_text([path.name for path in paths])


def draws_again(user, picture):
    user.refresh()
    user("#gallery-card").scroll_into_view_if_needed()  # Only the tiles near the screen exist.
    user.press(user.button(f"Open {picture.filename.rpartition('/')[2]}"))
    user.press(user.button("Use settings", "#viewer"))
    expect(user("#viewer")).to_be_hidden()
    expect(user.field("Prompt")).to_be_in_viewport(ratio=1)
    expect(user("#notes")).to_be_hidden()
    [again] = user.draw()
    return again.size == picture.size and not changed(again, picture).any()


def test_prompt_forms_are_followed_and_the_first_releases_pictures_keep_theirs(user):
    user.type("Prompt", "a [red:blue:0.5] house AND a #ff0000 tree ADDCOL :0.5")
    user.pick("Sampler", "DPM++ 3M SDE")
    [first] = user.draw()
    expect(user("#notes")).to_contain_text("'ADDCOL' is drawn as text")
    assert settings(first).prompt_syntax == "sdnet"

    [old] = (Path(__file__).parents[2] / "releases/e26d022/prompts/farm").glob("00002-*")
    name = shutil.copy(old, user.server.gallery / "20260101-000000-000000-42.png").name
    user.page.reload()
    user.press(user.button(f"Open {name}"))
    user.press(user.button("Use settings", "#viewer"))
    expect(user("#carried")).to_contain_text("sdnet-1")
    with Image.open(old) as stored:
        assert psnr(user.draw()[0], stored) > 45  # the server computes in a type of its own choice


@on_both_screens
def test_a_mask_painted_on_a_turned_photo_changes_only_what_it_covers(user, saved):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = saved("photo.jpg", (1000, 3000), exif=exif)
    start_from(user, path)
    expect(user("#start .size")).to_have_text("3000×1000")
    user.press(user.button("Mask"))
    expect(user("#brush img")).to_have_js_property("naturalWidth", 2048)
    user.stroke((0.2, 0.25), (0.3, 0.25), (0.4, 0.25), pointer="pen")
    user.stroke((0.8, 0.8), (0.9, 0.8))
    user.press(user.button("Undo"))
    user.press(user.button("Clear"))
    user.press(user.button("Undo"))
    user.press(user.button("Eraser"))
    user.press(user.field("Size"))  # the middle, which is larger
    user.stroke((0.4, 0.1), (0.4, 0.4))
    assert user.fits()
    user.page.reload()  # with the brush still open

    expect(user("#start .size")).to_have_text("3000×1000, masked")
    expect(user("#start .thumbnail img")).to_have_js_property("naturalWidth", 384)
    [picture] = user.draw()
    assert picture.size == (3000, 1000)
    repainted = changed(picture, ImageOps.exif_transpose(Image.open(path)))
    assert around(repainted, 0.22, 0.25).mean() > 0.9
    rows, columns = np.nonzero(repainted)
    assert 0.12 < columns.min() / 3000 < 0.2 and columns.max() / 3000 < 0.38
    assert abs((rows.min() + rows.max()) / 2 - 250) < 8


@on_a_phone
def test_two_fingers_zoom_without_painting_and_the_brush_stays_under_the_finger(user, saved):
    start_from(user, path := saved("photo.png", (600, 800)))
    user.press(user.button("Mask"))
    sheet = user("#brush-sheet")
    width, (x, top) = sheet.bounding_box()["width"], user.spot(sheet, 0.5, 0)
    for order in (1, -1):  # the finger beside the picture comes last, and then first
        user.fingers(*([(x, top + 60 + gap), (x, top - 20)][::order] for gap in (0, 20, 40)))
        assert sheet.bounding_box()["width"] > 1.4 * width
        user.press(user.button("Zoom out"))
    x, y = user.spot(sheet, 0.7, 0.6)
    user.fingers(*([(x - gap, y), (x + gap, y)] for gap in (20, 40, 60)))
    user.page.wait_for_function("width => document.querySelector('#brush-sheet').offsetWidth > 2.9 * width", arg=width)
    assert user.spot(sheet, 0.7, 0.6) == pytest.approx((x, y), abs=8)
    user.stroke((0.7, 0.6))
    user.press(user.button("Done"))
    user.type("Soft edge", "0")
    rows, columns = np.nonzero(changed(user.draw()[0], Image.open(path)))
    assert (columns.mean(), rows.mean()) == pytest.approx((420, 480), abs=3) and 16 < np.ptp(columns) < 32


def test_inpainting_a_result_with_the_keys_and_a_mask_file(user, tmp_path):
    keyboard = user.page.keyboard
    user.type("Prompt", "a green tree")
    [first] = user.draw()
    user.type("Prompt", "something else")
    user.act("Inpaint")
    expect(user("#brush-sheet")).to_be_focused()
    mask = Image.new("L", (64, 64))
    mask.paste(255, (0, 0, 16, 16))
    mask.save(tmp_path / "mask.png")
    user.choose("Load…", tmp_path / "mask.png")
    expect(user.button("Undo")).to_be_enabled()
    user.tab_to("#brush-sheet")
    for key in [*["]"] * 20, "Space", *["ArrowRight"] * 6, "Space", "Control+z", "Escape"]:
        keyboard.press(key)
    expect(user.field("Prompt")).to_have_value("a green tree")
    user.type("Soft edge", "0")
    [second] = user.draw()
    repainted = changed(first, second)
    assert around(repainted, 0.1, 0.1, 0.05).mean() > 0.8 and around(repainted, 0.5, 0.5, 0.03).mean() > 0.8
    assert not repainted[:, 80:].any() and not repainted[80:].any()
    assert draws_again(user, second)


def test_dropped_and_pasted_pictures_survive_a_reload_and_are_never_cropped_in_silence(user, saved, tmp_path):
    user.type("Width", "64")
    user.type("Height", "64")
    user.drop(user("#stage"), saved("dropped é.png"))
    expect(user("#start .name")).to_have_text("dropped é.png")
    assert user.draw()[0].size == (96, 64)
    user.type("Width", "64")
    user.type("Height", "64")
    expect(user("#crop")).to_contain_text("“dropped é.png” is 96×64, and will be cropped to fit 64×64")
    user.press(user.button("Keep its shape"))
    expect(user("#crop")).to_be_hidden()

    user.press(user.field("Prompt"))
    user.paste(saved("pasted.png", (64, 80)).read_bytes())
    expect(user("#start .size")).to_have_text("64×80")
    user.open("references")
    user.drop(user("#references .image-input").last, saved("style.webp"))
    expect(user("#references .name")).to_have_text("style.webp")
    user.page.reload()
    expect(user("#start .thumbnail img")).to_have_js_property("naturalWidth", 64)
    expect(user("#references .thumbnail img")).to_have_js_property("naturalWidth", 96)

    (tmp_path / "notes.png").write_text("no picture")
    limit = user.server.get("/page/uploads/limit").json()["bytes"]
    (tmp_path / "largest.png").write_bytes(bytes(limit))
    (tmp_path / "huge.png").write_bytes(bytes(limit + 1))
    for name, message in [
        ("notes.png", "“notes.png” is damaged, or not a picture"),
        ("largest.png", "“largest.png” is damaged, or not a picture"),
        ("huge.png", "“huge.png” is 3.2 MB, and this server takes files of up to 3.1 MB; choose a smaller picture."),
    ]:
        user.drop(user("#stage"), tmp_path / name)
        expect(user("#start #problem")).to_contain_text(message)
        assert "--" not in user("#problem").inner_text()
    expect(user("#start .size")).to_have_text("64×80")

    user.drop(user("#references .image-input").first, saved("subject.png"))
    expect(user("#references .name")).to_have_count(2)
    user.press("#draw")
    expect(user("#problem")).to_contain_text(
        re.compile("does not draw from reference pictures.*use one as the start picture")
    )
    user.press(user.button("Remove subject.png"))
    expect(user("#problem")).to_have_count(0)


@on_both_screens
def test_upscaling_and_varying_beside_the_result(user):
    user.type("Width", "64")
    user.type("Height", "64")
    [first] = user.draw()
    user.act("Vary")
    user.type("Variations", "2")
    variations = user.draw(2, user.button("Vary", "#vary"))
    assert {settings(each).seed for each in variations} == {settings(first).seed}
    assert changed(*variations).any() and changed(first, variations[0]).any()

    user.act("Upscale")
    expect(user.field("Upscaler")).to_have_value("sharp")
    assert user.fits()
    [large] = user.draw(1, user.button("Upscale", "#upscale"))
    assert large.size == (256, 256) and settings(large).upscale_model.endswith("sharp.safetensors")
    assert not changed(pictures.read_picture(settings(large).init_img), variations[1]).any()
    user.type("Prompt", "something else")
    user.act("Inpaint")
    user.press(user.button("Done"))
    expect(user.field("Prompt")).to_have_value(settings(first).prompt)
    user.act("Use settings")
    assert not changed(user.draw(1, user.button("Upscale", "#upscale"))[0], large).any()
    assert draws_again(user, variations[1])


@on_a_phone
def test_an_upload_is_upscaled_and_redrawn_in_tiles(user, saved):
    start_from(user, saved("sketch.png", (101, 67)))
    user.press(user.button("Upscale", "#start"))
    user.pick("Upscaler", "Lanczos")
    user.type("Upscale by", "3,0")
    assert user.draw(1, user.button("Upscale", "#upscale"))[0].size == (303, 201)
    user.press(user.button("Upscale", "#start"))
    user.type("Width", "202")
    expect(user.field("Height")).to_have_attribute("placeholder", "134")
    user.type("Height", "63")
    expect(user("#upscale-hint")).to_have_text("It will be cropped to fit that shape.")
    assert user.draw(1, user.button("Upscale", "#upscale"))[0].size == (202, 63)
    user.act("Use settings")
    expect(user.field("Height")).to_have_value("63")
    user.type("Height", "")
    assert user.draw(1, user.button("Upscale", "#upscale"))[0].size == (202, 134)

    user.press(user.button("Upscale", "#start"))
    user.press(user.button("Redraw at a print size instead…"))
    expect(user.field("Height")).to_have_value("2327")
    user.pick("Redraw in tiles", "A4 at 600 dpi")
    expect(user.field("Width")).to_have_value("7016")
    user.pick("Redraw in tiles", "2×")
    user.pick("Enlarge first with", "sharp")
    user.press(user.button("Add a tile ControlNet"))
    assert user.fits()
    [picture] = user.draw()
    options = settings(picture)
    assert picture.size == (202, 134) and options.tiled and options.hires_upscaler.endswith("sharp.safetensors")
    assert [(unit.model, unit.image) for unit in options.controls] == [("demo", None)]
    assert draws_again(user, picture)


def test_use_settings_draws_that_very_picture_and_clears_the_rest(user, server, saved):
    for text, back, result in [
        ("a hill", 4, "a __things__ hill"),
        ("a red, hill", 8, "a red __things__, hill"),
        ("a {red|blue}", 0, "a {red|blue} __things__"),
    ]:
        user.type("Prompt", text)
        for _ in range(back):
            user.page.keyboard.press("ArrowLeft")
        user.pick("Add a wildcard", "Choose…")
        user.page.keyboard.press("End")
        expect(user.field("Prompt")).to_have_value(result)
    [plain] = user.draw()
    assert re.match(r"a (red|blue) (boat|tree)\n", plain.info["parameters"])

    start_from(user, saved("start.png"))
    user.type("Strength", "0,6")
    user.open("loras")
    user.press(user.button("Add a LoRA"))
    user.type("Weight", "0,5")
    user.open("references")
    user.choose("Choose IP-Adapter pictures", saved("style.png"))
    expect(user.field("IP-Adapter")).to_have_value("ip-adapter_demo")
    user.type("Influence", "0,7")
    user.open("control")
    for kind, weight in [("a photo: find edges", "0.8"), ("black lines on white", "0.3")]:
        user.press(user.button("Add a ControlNet"))
        user.choose("Choose control pictures", saved(f"{weight}.png"))
        user.pick("The picture is", kind)
        user.type("Weight", weight)
    user.type("Until", ",5")
    user.type("Variation strength", "0.2")
    user.pick("Hires fix", "1.5×")
    user.pick("Enlarge first with", "sharp")
    user.pick("Upscale after drawing", "sharp")
    user.type("Upscale by", "2")
    [rich] = user.draw()
    options = settings(rich)
    assert rich.size == (288, 192) and (options.strength, options.ip_adapter_strength) == (0.6, (0.7,))
    assert [(unit.strength, unit.end, unit.canny) for unit in options.controls] == [(0.8, 1, True), (0.3, 0.5, False)]
    assert [lora.weight for lora in options.lora] == [0.5] and options.subseed_strength == 0.2

    assert draws_again(user, plain)
    expect(user("#form details.active")).to_have_count(0)
    assert draws_again(user, rich)

    hidden = {"randn_source": "NV", "CLIP_stop_at_last_layers": 2}
    request = {"sampler_name": "Euler a", "eta": 0.5, "override_settings": hidden, "save_images": True}
    assert server.post("/sdapi/v1/txt2img", request).ok
    assert draws_again(user, Image.open(user.files()[-1]))
    expect(user("#carried")).to_contain_text("Noise source: cuda")
    user.press(user.button("Forget"))
    assert settings(user.draw()[0]).rng == "cpu"


def test_starting_from_a_gallery_picture(user):
    user.type("Width", "64")
    [first] = user.draw()
    user.press(user("#gallery button"))
    user.press("#start-from")
    expect(user("#start")).to_have_class("active")
    [second] = user.draw()
    assert not changed(pictures.read_picture(settings(second).init_img), first).any()


def test_a_result_that_is_larger_than_any_upload_is_described(server, tmp_path):
    server.gallery.mkdir(exist_ok=True)
    file = server.gallery / "20260101-000000-000000-1.png"
    Image.new("1", (8000, 8000)).save(tmp_path / file.name)
    shutil.move(tmp_path / file.name, file)  # Half a file would get another key.
    [listed] = wait_until(lambda: server.get("/page/gallery", params={"q": file.name}).json()["pictures"])
    about = server.get(f"/page/gallery/{listed['key']}/parameters").json()
    file.unlink()
    assert (about["width"], about["height"], about["has_settings"]) == (8000, 8000, False)


def test_use_settings_says_when_a_file_has_gone(user, models):
    shutil.copytree(files("sdnet") / "data/demo", models / "copy")
    user.page.reload()
    user.pick("Model", "copy")
    user.type("Width", "75")
    user.type("Height", "50")
    assert user.draw()[0].size == (75, 50)
    shutil.rmtree(models / "copy")
    user.act("Use settings")
    expect(user("#notes")).to_have_text("The model “copy” that drew this picture is not on this server.")
    user.press("#draw")
    expect(user.field("Model")).to_have_attribute("aria-invalid", "true")
    expect(user("#problem")).to_contain_text("There is no model 'copy' in the server's models folder")


@on_a_phone
def test_a_grid_and_several_pictures_at_once(user, saved):
    user.open("explore")
    for option, values in [("Guidance", "3,5, 5"), ("Seed", "1-100000")]:
        user.press(user.button("Compare in a grid"))
        user.pick("Compare", option)
        user.type("Values", values)
    user.press("#draw")
    expect(user("#explore #problem")).to_contain_text("100,000")
    user.type("Values", "7")
    assert user.fits()
    *cells, grid = user.draw(3)
    assert [(settings(cell).cfg_scale, settings(cell).seed) for cell in cells] == [
        (3.5, 7),
        (5, 7),
    ] and grid.width > 256

    user.press(user.button("Clear the form"))
    start_from(user, saved("wide.png"), saved("tall.png", (64, 96)))
    user.open("control")
    user.press(user.button("Add a ControlNet"))
    user.choose("Choose control pictures", saved("one.png"))
    user.choose("Add control pictures", saved("two.png"))
    expect(user("#crop")).to_contain_text("“one.png” is 96×64, and will be cropped to fit 64×96")
    drawn = user.draw(4)
    assert sorted(each.size for each in drawn) == [(64, 96)] * 2 + [(96, 64)] * 2
    assert len({each.tobytes() for each in drawn}) == 4 and len({settings(each).seed for each in drawn}) == 1


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"output": "out.png"}, "cannot set 'output'"),
        ({"wildcards_dir": "."}, "cannot set"),
        ({"init_img": "{models}/photo.png"}, "cannot set|init"),
        ({"init-img": "{models}/photo.png"}, "init-img"),
        ({"init-img": {"id": "../v1"}}, "no longer has"),
        ({"upscale-model": "{models}/ESRGAN/sharp.safetensors"}, "There is no upscaler"),
        ({"lora": [{"name": "../Lora/ink.safetensors"}]}, "There is no LoRA"),
        ({"vary": ["init-img=a.png,b.png"]}, "init-img"),
        ({"mask": {"strokes": []}}, "needs a start picture"),
        ({"steps": [2]}, "^Steps must be"),
    ],
)
def test_a_job_names_no_path_and_a_bad_one_queues_none_of_its_request(server, models, job, message):
    job = {flag: value.format(models=models) if isinstance(value, str) else value for flag, value in job.items()}
    answer = server.post("/page/jobs", {"id": str(job)[-100:], "jobs": [{"steps": 1000, "batch-count": 60}, job]})
    assert answer.status_code in (400, 422) and re.search(message, answer.json()["detail"])
    assert all(each["state"] == "cancelled" for each in server.state()["jobs"])


def test_a_mask_that_would_take_minutes_to_paint_is_refused(server):
    data = base64.b64encode(pictures.encode_picture(blotches(1))).decode()
    start = server.post("/page/uploads", {"name": "a.png", "data": data}).json()
    mask = {"strokes": [{"width": 5000, "points": [[0, 0], [5000, 5000]] * 1000}]}
    answer = server.post("/page/jobs", {"id": "strokes", "jobs": [{"init-img": start, "mask": mask}]})
    assert "too many strokes" in answer.json()["detail"]


def test_an_iphones_photo_is_shown_and_inpainted_though_the_browser_cannot_read_it(user, tmp_path):
    (path := tmp_path / "IMG_0001.HEIC").write_bytes(phone_photos.iphone_photo())
    start_from(user, path)
    expect(user("#start .upload .size")).to_have_text("128×192")
    user.press(user.button("Mask"))
    for image in (user("#start .upload img"), user("#brush-sheet img")):
        expect(image).to_have_js_property("naturalHeight", 192)
        shown = user.server.session.get(image.evaluate("image => image.src")).content
        assert phone_photos.shows_the_photo(Image.open(io.BytesIO(shown)))
    user.stroke((0.3, 0.5), (0.7, 0.5))
    user.press(user.button("Done"))
    [result] = user.draw()
    difference = changed(pictures.read_picture(result), pictures.read_picture(path))
    assert around(difference, 0.5, 0.5).any() and not around(difference, 0.5, 0.1).any()
    kept = [*user.files(), *(home() / "uploads").rglob("*"), *(home() / "inputs").rglob("*")]
    assert not [file for file in kept if file.is_file() and phone_photos.PLACE in file.read_bytes()]
