"""The gallery and its viewer: finding pictures, selecting and culling them, the browser's history, and a farm's redo."""

import os
import re
import subprocess
import sys
import zipfile
from datetime import datetime, timedelta

import pytest
from PIL import Image
from playwright.sync_api import expect

from sdnet.pictures import encode_picture
from support.browser import on_a_phone, on_both_screens
from support.server import Server
from support.workers import KEY, wait_until

MARKUP = "<b>bold</b>"
ANIMALS = ("fox", "heron", "otter")
FIRST_DAY = datetime(2025, 1, 1, 12)
ROWS = ("A", "B", "C")


@pytest.fixture(scope="module")
def delivery(tmp_path_factory):
    return tmp_path_factory.mktemp("delivery")


@pytest.fixture(scope="module")
def server(worker, delivery):
    with Server("--steps", 1, "-W", 64, "-H", 64, "--library", delivery, workers=[worker]) as running:
        yield running


def name(number):
    return f"{FIRST_DAY + timedelta(days=number):%Y%m%d-%H%M%S}-000000-{number}.png"


def add(user, numbers, content=None):
    """One picture a day, with the three animals and two models in turn. It waits until the page has them."""
    folder = user.server.gallery
    folder.mkdir(exist_ok=True)
    for number in numbers:
        settings = f"Steps: 1, Sampler: Euler, Seed: {number}, Size: 8x8, Model: {('even', 'odd')[number % 2]}"
        image = Image.frombytes("RGB", (8, 8), os.urandom(192))
        png = encode_picture(image, parameters=f"a {ANIMALS[number % 3]} {MARKUP}\n{settings}")
        staged = user.server.folder / "staged"
        staged.write_bytes(png if content is None else content)
        os.utime(staged, [(FIRST_DAY + timedelta(days=number)).timestamp()] * 2)
        staged.rename(folder / name(number))
    counts(user, len(user.files()))


def counts(user, total):
    expect(user("#gallery-count")).to_have_text(re.compile(f"^{total} pictures?$"))


def tile(user, number):
    return user(f"#gallery button[aria-label$=' {name(number)}']")


def shows(user, number, position=None):
    expect(user("#viewer-name")).to_have_text(name(number))
    expect(user("#viewer")).to_be_visible()
    if position:
        expect(user("#viewer-position")).to_have_text(position)


def keys(user, *presses):
    for key in presses:
        user.page.keyboard.press(key)


def search(user, text):
    user.press("#filters [name=q]")
    keys(user, "ControlOrMeta+A")
    user.page.keyboard.type(text)


def listed(user, **filters):
    return user.server.get("/page/gallery", params={"count": 100, **filters}).json()["pictures"]


def seeds(user, **filters):
    return [int(picture["seed"]) for picture in listed(user, **filters)]


def place_in_grid(user, number):
    tile_box, grid_box = tile(user, number).bounding_box(), user("#gallery-view").bounding_box()
    return round(tile_box["x"] - grid_box["x"]), round(tile_box["y"] - grid_box["y"])


def test_searching_and_filtering_follow_the_history(user):
    page = user.page
    add(user, range(12))
    held = []
    page.route(re.compile(r"/page/gallery\?q=fox"), lambda route: held.append(route))
    with page.expect_request(re.compile("q=fox")):
        search(user, "fox")
    search(user, "heron")
    expect(user("#gallery button")).to_have_count(4)
    with page.expect_request_finished(lambda request: "q=fox" in request.url):
        held[0].continue_()
    user.press("#show-filters")
    user.pick("Model", "odd", within="#filters")
    counts(user, 2)
    assert user("#gallery button").evaluate_all("all => all.map((each) => each.ariaLabel)") == [
        f"Open {name(number)}" for number in (7, 1)
    ]
    user.field("Until", "#filters").focus()
    page.keyboard.type("01052025")
    counts(user, 1)

    page.reload()
    expect(user("#gallery button")).to_have_attribute("aria-label", f"Open {name(1)}")
    expect(user("#filters [name=q]")).to_have_value("heron")
    expect(user("#show-filters")).to_have_text("Filters (2)")
    page.go_back()
    counts(user, 2)
    user.press("#clear-filters")
    counts(user, 12)
    search(user, MARKUP + " zebra")
    counts(user, 0)
    page.go_back()
    counts(user, 12)
    expect(user("#filters [name=q]")).to_have_value("")


def test_a_long_listing_keeps_its_place(user):
    page = user.page
    add(user, range(400))
    user.tab_to("#gallery button")
    keys(user, "End")
    expect(tile(user, 0)).to_be_focused()
    keys(user, "Shift+Home")
    expect(user("#selected-count")).to_have_text("400 selected")
    keys(user, "Escape", "End", "ArrowLeft", "Space", "Shift+ArrowLeft")
    expect(user("#selected-count")).to_have_text("2 selected")
    assert user("#gallery li").count() < 80

    before, asked = place_in_grid(user, 2), []
    page.on("request", lambda request: "/thumbnail" in request.url and asked.append(request.url))
    add(user, [400])
    assert place_in_grid(user, 2) == before and not asked
    add(user, range(401, 503))  # more than are fetched beside the view
    assert place_in_grid(user, 2) == before
    expect(tile(user, 2)).to_be_focused()
    expect(user("#gallery [aria-pressed=true]")).to_have_count(2)

    keys(user, "Escape", "PageUp", "Enter")
    expect(user("#viewer-position")).to_contain_text("of 503")
    number = int(re.search(r"(\d+)\.png", user("#viewer-name").inner_text())[1])
    top = place_in_grid(user, number)[1]
    page.reload()
    shows(user, number, f"{503 - number} of 503")
    page.go_back()
    expect(user("#viewer")).to_be_hidden()
    expect(tile(user, number)).to_be_in_viewport()
    expect(tile(user, number)).to_be_focused()
    assert abs(place_in_grid(user, number)[1] - top) <= tile(user, number).bounding_box()["height"] + 10


def test_culling_by_keys(user):
    page = user.page
    add(user, range(1, 7))
    add(user, [0], content=b"")
    expect(tile(user, 0)).to_contain_text("Damaged")
    entries = page.evaluate("history.length")
    user.press(tile(user, 6))
    expect(user("#viewer-parameters")).to_contain_text(MARKUP)
    keys(user, "k", "x", "s", "k", "Delete", "ArrowRight", "ArrowLeft")
    shows(user, 2, "4 of 6")
    assert (seeds(user, verdict="kept"), seeds(user, verdict="rejected"), seeds(user, starred=1)) == ([6, 4], [5], [4])
    assert not (user.server.gallery / name(3)).exists() and user("b").count() == 0
    keys(user, "z")
    shows(user, 3, "4 of 7")
    keys(user, "z")
    shows(user, 4, "3 of 7")
    assert seeds(user, verdict="kept") == [6]

    keys(user, *["ArrowRight"] * 5)
    shows(user, 0, "7 of 7")
    expect(user("#viewer .fault")).to_be_visible()
    user.press("#delete")
    shows(user, 1, "6 of 6")
    assert page.evaluate("history.length") == entries + 1 and len(user.files()) == 6
    keys(user, "Escape")
    expect(tile(user, 1)).to_be_focused()
    expect(page).to_have_url(f"{user.server.url}/")

    # Each verdict takes its picture out of this listing, and still none is skipped.
    page.goto(f"{user.server.url}/?verdict=none")
    user.press(tile(user, 4))
    for number in (3, 2, 1):
        keys(user, "x")
        shows(user, number, f"1 of {number}")
    assert seeds(user, verdict="none") == [1]


def test_selecting_many_to_save_delete_and_restore(user):
    page = user.page
    add(user, range(8))
    tile(user, 6).click(modifiers=["ControlOrMeta"])
    tile(user, 4).click(modifiers=["Shift"])
    tile(user, 1).click()
    expect(user("#selected-count")).to_have_text("4 selected")
    with page.expect_download() as download:
        user.press(user.button("Save as ZIP"))
    with zipfile.ZipFile(download.value.path()) as archive:
        saved = {each: archive.read(each) for each in archive.namelist()}
    assert saved == {name(each): (user.server.gallery / name(each)).read_bytes() for each in (6, 5, 4, 1)}

    user.press(user.button("Delete", "#selection"))
    counts(user, 4)
    expect(tile(user, 0)).to_be_focused()
    user.press(user.button("Undo in the gallery"))
    counts(user, 8)
    expect(tile(user, 6)).to_be_focused()

    keys(user, "k", "ControlOrMeta+A", "x")
    expect(user("#gallery .verdict")).to_have_text(["✕ Rejected"] * 8)
    keys(user, "ControlOrMeta+Z")
    expect(user("#gallery .verdict")).to_have_text(["", "✓ Kept", *[""] * 6])

    keys(user, "Home", "Delete", "Delete")
    counts(user, 6)
    user.press("#show-deleted")
    counts(user, 2)
    user.press(tile(user, 7))
    user.press(user.button("Restore", "#viewer"))
    shows(user, 6, "1 of 1")
    page.once("dialog", lambda dialog: dialog.dismiss())
    keys(user, "Delete")
    page.go_back()
    user.press("#select")
    user.press("#select-all")
    assert seeds(user, deleted=1) == [6]
    page.once("dialog", lambda dialog: dialog.accept())
    user.press(user.button("Delete for good", "#selection"))
    counts(user, 0)
    page.go_back()
    counts(user, 7)


@on_a_phone
def test_fingers_select_swipe_scroll_and_zoom(user):
    page = user.page
    add(user, range(5))
    tile(user, 4).scroll_into_view_if_needed()
    x, y = user.spot(tile(user, 4), 0.5, 0.5)
    user.devtools.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
    expect(user("#selected-count")).to_have_text("1 selected")
    user.fingers()
    user.press(tile(user, 2))
    user.press(user.button("Star", "#selection"))
    expect(user("#gallery .star:visible")).to_have_count(2)
    assert user.fits() and not small_targets(user, "#gallery-card")
    user.press("#end-selection")
    user.press("#starred")
    counts(user, 2)

    user.press(tile(user, 4))
    shows(user, 4, "1 of 2")
    assert user.fits() and not small_targets(user, "#viewer")
    user.fingers(*([(x, 250)] for x in (280, 240, 160, 80)))
    shows(user, 2, "2 of 2")
    user.fingers(*([(x, 250)] for x in (80, 160, 240, 280)))
    shows(user, 4, "1 of 2")
    user.fingers(*([(200, y)] for y in (400, 360, 300, 200, 200)))
    wait_until(lambda: user("#viewer").evaluate("viewer => viewer.scrollTop"), what="the viewer to scroll")
    user.fingers(*([(180 - apart, 200), (180 + apart, 200)] for apart in (20, 40, 80, 120, 160)))
    wait_until(lambda: page.evaluate("visualViewport.scale") > 1.5, what="the pinch to zoom")
    user.fingers(*([(x, 250)] for x in (280, 240, 160, 80)))
    keys(user, "s")  # which waits for a step, if the pan had made one
    expect(user("#viewer-position")).to_have_text("No longer listed")
    shows(user, 4)
    page.go_back()
    expect(user("#viewer")).to_be_hidden()
    counts(user, 1)


def small_targets(user, within):
    sizes = "all => all.filter((each) => Math.min(each.offsetWidth, each.offsetHeight) < 44).map((each) => each.outerHTML)"
    return user(f"{within} :is(button, input, select, a):visible").evaluate_all(sizes)


@on_a_phone
def test_back_returns_from_a_source_and_closes_any_dialog(user):
    page = user.page
    [first] = user.draw()
    user.press("#gallery button")
    user.press(user.button("Upscale", "#viewer"))
    expect(user("#upscale")).to_be_visible()
    page.go_back()
    expect(user("dialog[open]")).to_have_count(0)
    user.act("Upscale")
    user.pick("Upscaler", "Lanczos")
    [second] = user.draw(button=user.button("Upscale", "#upscale"))
    source, upscale = (os.path.basename(each.filename) for each in (first, second))

    user.press(user.button(f"Open {upscale}"))
    user.press("#viewer-source")
    expect(user("#viewer-name")).to_have_text(source)
    page.go_back()
    expect(user("#viewer-name")).to_have_text(upscale)
    page.go_forward()
    expect(user("#viewer-name")).to_have_text(source)
    user.press(user.button("Use settings", "#viewer"))
    page.wait_for_function("() => history.state.depth === 0")
    expect(user("#form :focus")).to_be_in_viewport()
    assert page.url == f"{user.server.url}/"


@on_both_screens
def test_a_farms_rejects_are_marked_and_redone(user, worker, delivery, tmp_path):
    jobs = tmp_path / "jobs.csv"
    jobs.write_text("prompt,output\n" + "".join(f"a mug,{row}\n" for row in ROWS))
    command = ["farm", jobs, "-o", delivery, "-m", "demo", "--steps", "1", "-W", "64", "-H", "64"]
    command = [sys.executable, "-m", "sdnet", *command, f"--worker={worker.address}"]
    subprocess.run(command, env=os.environ | {"SDNET_KEY": KEY}, check=True, capture_output=True)
    before = {row: (delivery / f"{row}.png").read_bytes() for row in ROWS}
