"""The web page in headless Chromium, against a server that splits each picture over two workers.

Tests act as a person does, with keys, clicks and taps. `fill()` and reading attributes would pass on a dead page.
"""

import os
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support.server import Server
from support.workers import Worker, start_workers

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
SCREENS = {
    "desktop": {"viewport": {"width": 1360, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True},
}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def workers():
    with start_workers(Worker("cpu", "desk", args=["-t", 1]), Worker("cpu", "phone", args=["-t", 1])) as started:
        yield started


@pytest.fixture(scope="module")
def server(workers):
    with Server("--place", "desk,unet=phone", "--steps", 3, workers=workers) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("SDNET_TEST_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install chromium, or name a browser in SDNET_TEST_BROWSER"
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*quiet, "--disable-sync"])


@pytest.fixture
def page(request, browser, server):
    shutil.rmtree(server.gallery, ignore_errors=True)
    context = browser.new_context(**SCREENS[getattr(request, "param", "desktop")])
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.on("request", lambda each: server.url in each.url or each.url[:5] == "data:" or problems.append(each.url))
    page.goto(server.url)
    expect(page.locator("#draw")).to_be_enabled()
    yield page
    context.close()
    assert not problems


def press(page, target):
    locator = page.locator(target) if isinstance(target, str) else target
    locator.tap() if page.viewport_size["width"] < 720 else locator.click()


def type_in(page, label, text):
    press(page, page.get_by_label(label, exact=True))
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.press("Backspace")
    page.keyboard.type(text)
    expect(page.get_by_label(label, exact=True)).to_have_value(text, timeout=5000)


def choose_file(page, name, path):
    with page.expect_file_chooser() as chooser:
        press(page, f"[name={name}]")
    chooser.value.set_files(path)


def open_section(page, name):
    if page.locator(f"#{name}").get_attribute("open") is None:
        press(page, f"#{name} summary")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.parametrize("page", SCREENS, indirect=True)
def test_drawing_a_picture(page, server):
    prompt = f"a red house {MARKUP} {'long' * 40}"
    open_section(page, "settings")
    expect(page.get_by_label("Width")).to_have_value("128")
    type_in(page, "Prompt", prompt)
    type_in(page, "Steps", "1000")
    type_in(page, "Pictures", "60")
    press(page, "#draw")

    expect(page.locator("#stage-image.preview")).to_be_visible()
    expect(page.locator("#queue .status")).to_contain_text(re.compile(r"step \d+ of 60000"))
    expect(page.locator("#queue .prompt")).to_have_text(prompt)
    phone = page.locator(".device", has_text="phone")
    expect(phone.locator(".modules li")).to_have_text(["UNet"])
    expect(page.locator(".device", has_text="desk").locator(".modules li")).to_have_text(["CLIP", "VAE"])
    expect(phone.locator(".figures")).to_contain_text(re.compile(r"\d+ MiB of .*/step.*FLOP/s"))

    type_in(page, "Steps", "3")
    type_in(page, "Pictures", "1")
    type_in(page, "Seed", "9007199254740993")
    press(page, "#draw")
    expect(page.locator("#queue .status").nth(1)).to_have_text("waiting")
    assert fits(page)
    press(page, page.get_by_role("button", name="Cancel").first)

    expect(page.locator("#gallery img")).to_have_count(1)
    expect(page.locator("#stage-caption")).to_have_text(f"{prompt} · seed 9007199254740993")
    expect(page.locator("#stage-image")).to_have_js_property("naturalWidth", 128)
    page.reload()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(prompt)
    press(page, "#gallery button")
    expect(page.locator("#viewer-parameters")).to_contain_text(MARKUP)
    assert fits(page) and page.title() == "sdnet" and page.locator("b").count() == 0
    with page.expect_download(timeout=10_000) as download:
        press(page, "#download")
    file = next(server.gallery.iterdir())
    assert download.value.suggested_filename == file.name and download.value.path().read_bytes() == file.read_bytes()
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "#delete")
    assert file.exists()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "#delete")
    expect(page.locator("#gallery img")).to_have_count(0)
    assert not list(server.gallery.iterdir())


def test_starting_from_a_picture_with_a_controlnet(page, server, tmp_path):
    type_in(page, "Prompt", "<lora:absent>")
    press(page, "#draw")
    expect(page.get_by_role("alert")).to_contain_text("absent")
    type_in(page, "Prompt", "a green tree")
    page.keyboard.press("Control+Enter")
    press(page, "#gallery button")
    press(page, "#start-from")
    expect(page.locator("#start")).to_have_class("active")

    Image.radial_gradient("L").save(tmp_path / "map.png")
    open_section(page, "control")
    choose_file(page, "control_image", tmp_path / "map.png")
    choose_file(page, "mask", tmp_path / "map.png")
    type_in(page, "Prompt", "a blue boat")
    press(page, "#draw")
    expect(page.locator("#gallery img")).to_have_count(2)
    parameters = Image.open(max(server.gallery.iterdir())).info["parameters"]
    assert all(part in parameters for part in ("a blue boat", "Denoising strength: 0.75", "Mask blur", "ControlNet 0"))

    page.locator("#gallery button").nth(1).click()
    press(page, "#reuse")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("a green tree")
    expect(page.get_by_label("Seed")).to_have_value(min(server.gallery.iterdir()).stem.rpartition("-")[2])


def test_the_keyboard_alone_draws_and_views_a_picture(page, server):
    def tab_to(selector):
        for _ in range(60):
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
            page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {selector}")

    tab_to("[name=prompt]")
    page.keyboard.type("a red hose")
    for key in ("ArrowLeft", "ArrowLeft", "u", "End", "x", "Backspace", "Enter", "é"):
        page.keyboard.type(key) if len(key) == 1 else page.keyboard.press(key)
    tab_to("[name=steps]")
    page.keyboard.press("ArrowDown")
    tab_to("[name=sampler_name]")
    page.keyboard.type("Heun")
    tab_to("[name=seed]")
    page.keyboard.type("5")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#gallery img")).to_have_count(1)
    expect(page.locator("#summary")).to_contain_text("idle")
    [file] = server.gallery.iterdir()
    assert Image.open(file).info["parameters"].startswith("a red house\né\nSteps: 2, Sampler: Heun,")

    tab_to("#gallery button")
    page.keyboard.press("Enter")
    expect(page.locator("#viewer")).to_be_visible()
    tab_to("#download")
    with page.expect_download(timeout=10_000) as download:
        page.keyboard.press("Enter")
    assert download.value.path().read_bytes() == file.read_bytes()
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()
    press(page, "#stage-image")
    expect(page.locator("#viewer")).to_be_visible()
    page.mouse.click(2, 2)
    expect(page.locator("#viewer")).to_be_hidden()


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_each_card_says_which_part_its_worker_holds(page, workers):
    with Server("--place", "desk,unet=desk+phone", "--split", "layers", "--steps", 1000, workers=workers) as cut:
        own = page.context.new_page()
        own.goto(cut.url)
        expect(own.locator("#draw")).to_be_enabled()
        type_in(own, "Prompt", "a red house")
        press(own, "#draw")
        expect(own.locator(".device", has_text="desk")).to_contain_text(re.compile(r"UNet: blocks? 1(-\d+)? of"))
        expect(own.locator(".device", has_text="phone")).to_contain_text(re.compile(r"UNet: blocks? .*(\d+) of \1"))
        assert fits(own)
        press(own, own.get_by_role("button", name="Cancel"))


def test_what_workers_say_stays_text(page, server):
    worker = {"name": MARKUP, "kind": MARKUP, "device": MARKUP, "modules": [MARKUP], "online": True, "job": None}
    failure = {"id": 1, "prompt": MARKUP, "error": MARKUP}
    state = {"workers": [worker | {"memory_bytes": 1}], "jobs": [], "failures": [failure], "gallery": 0}
    page.route("**/page/state", lambda route: route.fulfill(json=state))
    expect(page.locator(".device .name")).to_have_text([MARKUP])
    expect(page.locator(".job.failed .status")).to_have_text(MARKUP)
    assert page.locator("b").count() == 0

    page.route("**/page/state", lambda route: route.abort())
    expect(page.locator("#summary")).to_contain_text("does not answer")
    page.unroute("**/page/state")
    expect(page.locator("#summary")).to_contain_text("idle")


def test_the_openapi_page_needs_no_internet(page):
    page.get_by_role("link", name="API").click()
    expect(page.locator('[data-path="/sdapi/v1/txt2img"]')).to_be_visible()


def test_a_page_from_another_origin_cannot_draw(browser, server):
    page = browser.new_page()
    page.route("**/other", lambda route: route.fulfill(content_type="text/html", body="<p>Another site"))
    page.goto(f"http://localhost:{server.port}/other")
    form = f'<form method="post" action="{server.url}/sdapi/v1/txt2img"><button>Go</button></form>'
    page.set_content(form)
    with page.expect_response("**/txt2img") as answer:
        page.click("button")
    assert answer.value.status == 403
    page.close()
