"""Nothing that was typed or painted on the page is lost: not by an action, a second tab or an upgrade."""

import base64
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from sdnet import options_from_picture
from sdnet.families import load_model
from sdnet.pictures import encode_picture
from sdnet.records import kept_inputs
from support import small_models
from support.browser import Visitor, on_a_phone
from support.pixels import blotches, psnr
from support.server import Server
from support.workers import wait_until

# The page of release f0e39ad wrote this form and these uploads, and drew picture.png from them.
RELEASED = Path(__file__).parents[2] / "releases/f0e39ad-page"
SMALL = {"width": 64, "height": 64, "seed": 1}


@pytest.fixture(scope="module")
def home(shared_home):
    shutil.copytree(RELEASED / "uploads", shared_home / "uploads", dirs_exist_ok=True)
    return shared_home


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("alice smith")
    (root / "Lora").mkdir()
    shutil.copy(RELEASED / "ink.safetensors", root / "Lora")
    return root


@pytest.fixture(scope="module")
def server(home, models):
    flags = ("--models-dir", models, "--place", "cpu", "--type", "f32", "-t", 1, "--steps", 2)
    with Server(*flags) as running:
        yield running


def open_released_form(user):
    user.page.evaluate("form => localStorage['sdnet.form.2'] = form", (RELEASED / "form.json").read_text())
    user.page.reload()
    expect_released_form(user)


def expect_released_form(user):
    expect(user.field("Prompt")).to_have_value("a red house by a lake")
    expect(user("#start .size")).to_have_text("96×64, masked")
    expect(user("#control .name")).to_have_text("lines.png")


def test_the_form_that_f0e39ad_saved_opens_whole_and_draws_the_same_picture(user):
    open_released_form(user)
    user.page.reload()
    expect_released_form(user)
    expect(user("#start .thumbnail img")).to_have_js_property("naturalWidth", 96)
    assert psnr(user.draw()[0], RELEASED / "picture.png") > 45


def test_a_saved_form_of_version_3_opens_whole(user):
    saved = json.dumps({"order": 1, "form": json.loads((RELEASED / "form.json").read_text())})
    user.page.evaluate("saved => localStorage['sdnet.form.3.1-2'] = saved", saved)
    user.page.reload()
    expect_released_form(user)


def undo(user):
    user.press(user.button("Undo this change"))


@pytest.fixture
def other(tmp_path):
    blotches(5, (64, 80)).save(tmp_path / "other.png")
    return tmp_path / "other.png"


def test_whatever_replaces_or_removes_part_of_the_form_can_be_undone_after_a_reload(user, server, other):
    assert server.post("/sdapi/v1/txt2img", SMALL | {"prompt": "a boat", "save_images": True}).ok
    open_released_form(user)

    def paste():
        user.press(user.field("Prompt"))
        user.paste(other.read_bytes())

    def inpaint():
        user.act("Inpaint")
        user.press(user.button("Done"))

    def start_from_it():
        user.press("#gallery button")
        user.press("#start-from")

    def to_print():
        user.press(user.button("Upscale", "#start"))
        user.press("#to-print")

    actions = [
        (paste, "“photo.jpg” was replaced."),
        (lambda: user.drop(user("#control .image-input"), other), "“lines.png” was replaced."),
        (inpaint, "Inpaint replaced the form."),
        (start_from_it, "“photo.jpg” was replaced."),
        (to_print, "The form was set up for a print."),
        (lambda: user.press(user.button("Remove photo.jpg")), "“photo.jpg” was removed."),
        (lambda: user.press(user.button("Remove this ControlNet")), "A ControlNet was removed."),
        (lambda: user.act("Use settings"), "Use settings replaced the form."),
    ]
    for action, said in actions:
        action()
        expect(user("#undo span")).to_have_text(said)
        undo(user)
        expect_released_form(user)
        expect(user("#undo")).to_be_hidden()

    user.press(user.button("Remove this LoRA"))
    user.press(user.button("Clear the form"))
    user.type("Prompt", "typed since")
    user.page.reload()
    undo(user)
    expect(user("#undo span")).to_have_text("A LoRA was removed.")
    user.page.reload()
    undo(user)
    assert psnr(user.draw()[0], RELEASED / "picture.png") > 45
    user.press(user.button("Earlier forms…"))
    user.press(user("#earlier button", has_text="typed since"))
    expect(user.field("Prompt")).to_have_value("typed since")


@on_a_phone
def test_a_drop_goes_where_it_was_dropped_and_the_brush_can_redo(user, other):
    open_released_form(user)
    expect(user(".map[aria-busy=true]")).to_have_count(0)  # A map that comes would move the button.
    user.drop(user.button("Add a ControlNet"), other)
    expect(user("#control .name")).to_have_text(["lines.png", "other.png"])
    user.open("references")
    user.drop(user("#references p", has_text="To follow"), other)
    expect(user("[data-flag=ip-adapter-image] .name")).to_have_text("other.png")
    expect(user("#start .size")).to_have_text("96×64, masked")

    user.press(user.button("Mask"))
    for name in ("Clear", "Undo", "Undo", "Undo"):
        user.press(user.button(name, "#brush"))
    expect(user("#start .size")).to_have_text("96×64")
    user.page.reload()
    user.press(user.button("Mask"))
    user.press(user.button("Redo"))
    assert user.fits()
    expect(user("#start .size")).to_have_text("96×64, masked")


def test_two_tabs_keep_their_own_forms(user):
    open_released_form(user)
    second = Visitor(user.page.context.new_page(), user.server, touch=False)
    second.page.goto(user.server.url)
    expect_released_form(second)
    second.type("Prompt", "second tab")
    user.page.reload()
    expect_released_form(user)
    user.type("Seed", "8")
    second.page.reload()
    expect(second.field("Prompt")).to_have_value("second tab")
    second.page.close()

    user.press(user.button("Earlier forms…"))
    expect(user("#earlier button", has_text="second tab")).to_contain_text("photo.jpg (masked)")
    user.page.once("dialog", lambda dialog: dialog.accept())
    user.press(user.button("Delete all"))
    assert "second tab" not in user.page.evaluate("JSON.stringify(localStorage)")


def test_a_picture_that_the_server_has_deleted_keeps_its_mask_when_it_is_chosen_again(user, home, tmp_path):
    open_released_form(user)
    id = json.loads((RELEASED / "form.json").read_text())["init-img"][0]["id"]
    kept = wait_until(lambda: next(home.glob(f"uploads/v2/{id}"), None))
    assert not Image.open(kept).getexif().get_ifd(ExifTags.IFD.GPSInfo)
    os.utime(kept, (0, 0))
    user.page.reload()
    expect_released_form(user)
    wait_until(lambda: kept.stat().st_mtime > 0)  # so it is the last to be deleted

    kept.unlink()
    user.press("#draw")
    expect(user("#start #problem")).to_contain_text("no longer has “photo.jpg”; choose it again")
    user.choose("Choose start pictures", shutil.copy(RELEASED / "uploads/v1" / id, tmp_path / "again.jpg"))
    expect(user("#start .name")).to_have_text("again.jpg")
    expect(user("#start .size")).to_have_text("96×64, masked")


def test_use_settings_brings_a_loras_further_weights_canny_thresholds_and_sigmas(user, server):
    data = base64.b64encode(encode_picture(blotches(3, (64, 64)))).decode()
    lines = server.post("/page/uploads", {"name": "lines.png", "data": data}).json()
    job = SMALL | {"prompt": "a boat", "sigmas": [14, 3, 0]}
    job["lora"] = [{"name": "ink", "weight": 0.8, "text_weight": 0, "rank": 2}]
    job["controls"] = [{"model": "demo", "image": lines, "kind": "canny", "thresholds": "10:30"}]
    assert server.post("/page/jobs", {"id": "further", "jobs": [job]}).ok
    [first] = user.wait_for_pictures(1)
    options = options_from_picture(first.filename)
    assert (options.lora[0].text_weight, options.lora[0].rank, options.controls[0].thresholds) == (0, 2, (10, 30))

    user.act("Use settings")
    for label, value in [("Text weight", "0"), ("Rank", "2"), ("Edge thresholds", "10:30")]:
        expect(user.field(label)).to_be_visible()
        expect(user.field(label)).to_have_value(value)
    assert user.draw()[0].tobytes() == first.tobytes()
    user.type("Edge thresholds", "1")
    user.press("#draw")
    expect(user("#control #problem")).to_contain_text("must be like 100:200")


def test_use_settings_gives_the_same_picture_from_kept_inputs_whatever_the_folder_has_gained(user, models, tmp_path):
    photo = blotches(3, (64, 64))
    photo.save(tmp_path / "address.png")
    photo.putalpha(Image.radial_gradient("L").resize(photo.size).point(lambda level: 255 * (level < 100)))
    photo.save(tmp_path / "cut-out.png")
    photo.rotate(90).save(tmp_path / "unclear.png")
    user.type("Prompt", "a boat in mist <lora:ink:0.5>")
    user.open("start")
    user.choose("Choose start pictures", tmp_path / "address.png")
    user.press("#start .mask")
    user.choose("Load…", tmp_path / "unclear.png")
    expect(user("#brush #problem")).to_contain_text("unclear whether it marks what to keep")
    user.choose("Load…", tmp_path / "cut-out.png")
    expect(user("#start .size")).to_have_text("64×64, masked")
    user.page.keyboard.press("Escape")
    [first] = user.draw()
    assert first.getpixel((32, 32)) == photo.getpixel((32, 32))[:3] and len(first.text["sdnet"]) < 2000

    small_models.write_embedding(models / "embeddings/mist.safetensors", load_model("demo"))
    try:
        user.press("#reset")
        user.act("Use settings")
        expect(user("#start .name")).to_have_text("address.png")
        expect(user("#carried")).to_contain_text("embedding mist is ignored")
        assert user.draw()[0].tobytes() == first.tobytes()
        user.press("#carried button")
        assert user.draw()[0].tobytes() != first.tobytes()

        shutil.rmtree(kept_inputs.folder(kept_inputs.PICTURES))
        user.act("Use settings")
        expect(user("#notes")).to_contain_text("“address.png”, which the server has not kept")
    finally:
        shutil.rmtree(models / "embeddings")


def test_no_answer_names_the_servers_folders(server, home, models):
    (models / "Lora/broken.safetensors").write_text("no weights")
    (models / "broken.safetensors").write_text("no weights")
    (models / "wildcards").mkdir()
    (models / "wildcards/latin.txt").write_bytes(b"caf\xe9\n")
    failing = [
        {"prompt": "<lora:broken>"},
        {"vary": ["lora=broken,none"]},
        {"override_settings": {"sd_model_checkpoint": "broken"}},
    ]
    answers = [server.post("/sdapi/v1/txt2img", SMALL | request) for request in failing]
    assert all(each.status_code == 400 and "broken.safetensors" in each.text for each in answers)
    answers += [
        server.post("/v1/images/generations", {"prompt": "a", "model": "broken"}),
        server.post("/page/jobs", {"id": "broken", "jobs": [{"model": "broken"}]}),
        server.post("/sdapi/v1/txt2img", SMALL | {"prompt": "__latin__", "vary": ["lora=ink,none"]}),
    ]
    assert "latin.txt is not UTF-8" in answers[-1].text and str(models) in server.log()
    paths = [path for path, methods in server.get("/openapi.json").json()["paths"].items() if "get" in methods]
    answers += [server.get(path) for path in (*paths, "/page/state", "/page/choices", "/page/placeholders")]
    for answer in answers:
        assert "alice" not in answer.text and str(home) not in answer.text, answer.url
