"""The web page in headless Chromium, against a server that splits each picture over two workers."""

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
def server():
    with start_workers(Worker("cpu", "desk", args=["-t", 1]), Worker("cpu", "phone", args=["-t", 1])) as workers:
        flags = ["--place", "desk,unet=phone", "--steps", 3]
        with Server(*flags, workers=workers) as running:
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


def open_section(page, name):
    if page.locator(f"#{name}").get_attribute("open") is None:
        page.click(f"#{name} summary")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.parametrize("page", SCREENS, indirect=True)
def test_drawing_a_picture(page, server):
    prompt = f"a red house {MARKUP} {'long' * 40}"
    open_section(page, "settings")
    expect(page.get_by_label("Width")).to_have_value("128")
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Steps", exact=True).fill("1000")
    page.get_by_label("Pictures").fill("60")
    page.click("#draw")

    expect(page.locator("#stage-image.preview")).to_be_visible()
    expect(page.locator("#queue .status")).to_contain_text(re.compile(r"step \d+ of 60000"))
    expect(page.locator("#queue .prompt")).to_have_text(prompt)
    phone = page.locator(".device", has_text="phone")
    expect(phone.locator(".modules li")).to_have_text(["UNet"])
    expect(page.locator(".device", has_text="desk").locator(".modules li")).to_have_text(["CLIP", "VAE"])
    expect(phone.locator(".figures")).to_contain_text(re.compile(r"\d+ MiB of .*/step.*FLOP/s"))

    page.get_by_label("Steps", exact=True).fill("3")
    page.get_by_label("Pictures").fill("1")
    page.get_by_label("Seed").fill("9007199254740993")
    page.click("#draw")
    expect(page.locator("#queue .status").nth(1)).to_have_text("waiting")
    assert fits(page)
    page.get_by_role("button", name="Cancel").first.click()

    expect(page.locator("#gallery img")).to_have_count(1)
    expect(page.locator("#stage-caption")).to_have_text(f"{prompt} · seed 9007199254740993")
    expect(page.locator("#stage-image")).to_have_js_property("naturalWidth", 128)
    page.reload()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(prompt)
    page.click("#gallery button")
    expect(page.locator("#viewer-parameters")).to_contain_text(MARKUP)
    assert fits(page) and page.title() == "sdnet" and page.locator("b").count() == 0
    link, file = page.locator("#download"), next(server.gallery.iterdir())
    assert link.get_attribute("download") == file.name
    assert page.request.get(link.get_attribute("href")).body() == file.read_bytes()
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#delete")
    expect(page.locator("#gallery img")).to_have_count(0)
    assert not list(server.gallery.iterdir())


def test_starting_from_a_picture_with_a_controlnet(page, server, tmp_path):
    page.get_by_label("Prompt", exact=True).fill("<lora:absent>")
    page.click("#draw")
    expect(page.get_by_role("alert")).to_contain_text("absent")
    page.get_by_label("Prompt", exact=True).fill("a green tree")
    page.keyboard.press("Control+Enter")
    page.click("#gallery button")
    page.click("#start-from")
    expect(page.locator("#start")).to_have_class("active")

    Image.radial_gradient("L").save(tmp_path / "map.png")
    open_section(page, "control")
    page.set_input_files("[name=control_image]", tmp_path / "map.png")
    page.set_input_files("[name=mask]", tmp_path / "map.png")
    page.get_by_label("Prompt", exact=True).fill("a blue boat")
    page.click("#draw")
    expect(page.locator("#gallery img")).to_have_count(2)
    parameters = Image.open(max(server.gallery.iterdir())).info["parameters"]
    assert all(part in parameters for part in ("a blue boat", "Denoising strength: 0.75", "Mask blur", "ControlNet 0"))

    page.locator("#gallery button").nth(1).click()
    page.click("#reuse")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("a green tree")
    expect(page.get_by_label("Seed")).to_have_value(min(server.gallery.iterdir()).stem.rpartition("-")[2])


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
