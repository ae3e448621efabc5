"""The gallery and its viewer: finding, selecting and culling pictures, the history, and a farm's redo."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from datetime import datetime, timedelta

import pytest
from PIL import Image
from playwright.sync_api import expect

from sdnet.library.marks import JOURNAL
from sdnet.pictures import encode_picture
from support.browser import on_a_phone
from support.server import Server
from support.workers import KEY, wait_until

MARKUP = "<b>bold</b>"
ANIMALS = ("fox", "heron", "otter")
FIRST_DAY = datetime(2025, 1, 1, 12)
SMALL = ("--steps", "1", "-W", "64", "-H", "64")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return tmp_path_factory.mktemp("library")


@pytest.fixture
def delivery(library, server, tmp_path):
    (folder := library / tmp_path.name).mkdir()
    yield folder
    shutil.rmtree(folder)
    wait_until(lambda: not server.get("/page/gallery").json()["total"], what="the library to empty")


@pytest.fixture(scope="module")
def server(worker, library):
    with Server(*SMALL, "--library", library, workers=[worker]) as running:
        yield running


def name(number):
    return f"{FIRST_DAY + timedelta(days=number):%Y%m%d-%H%M%S}-000000-{number}.png"


def add(user, numbers, folder=None, content=None):
    """One picture a day, with the three animals and two models in turn. It waits until the page has them."""
    folder = folder or user.server.gallery
    folder.mkdir(exist_ok=True)
    for number in numbers:
        settings = f"Steps: 1, Sampler: Euler, Seed: {number}, Size: 8x8, Model: {('even', 'odd')[number % 2]}"
        image = Image.frombytes("RGB", (8, 8), os.urandom(192))
        png = encode_picture(image, parameters=f"a {ANIMALS[number % 3]} {MARKUP}\n{settings}")
        staged = user.server.folder / "staged"
        staged.write_bytes(png if content is None else content)
        staged.rename(folder / name(number))
    total = len(list(folder.glob("*.png")))
    wait_until(lambda: user.server.get("/page/gallery").json()["total"] == total, what="the pictures to be read")
    user("body").dispatch_event("visibilitychange")  # which spares the wait for the page's next poll
    counts(user, total)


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


def choose_folder(user, folder):
    expect(user("#filters [name=folder] option").last).to_contain_text(folder.name)
    user("#filters [name=folder]").press("End")
    expect(user("#farm")).to_be_visible()


def seeds(user, **filters):
    return [int(picture["seed"]) for picture in user.server.get("/page/gallery", params=filters).json()["pictures"]]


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
    expect(user("#gallery button[title*='a heron']")).to_have_count(4)
    user.pick("Model", "odd", "#filters")
    counts(user, 2)
    expect(tile(user, 7)).to_be_visible()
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
    before = place_in_grid(user, number)
    page.reload()
    shows(user, number, f"{503 - number} of 503")
    page.go_back()
    expect(user("#viewer")).to_be_hidden()
    expect(tile(user, number)).to_be_in_viewport()
    expect(tile(user, number)).to_be_focused()
    assert place_in_grid(user, number) == before

    user("#gallery-slider input").press("Home")
    expect(tile(user, 502)).to_be_attached()
    expect(user("#gallery-slider span")).to_have_text("May 18, 2026")


def test_a_link_to_a_picture_opens_while_the_folders_are_read(user):
    page = user.page
    add(user, range(2))
    state = user.server.state() | {"indexing": {"done": 2, "total": 5000}}
    page.route("**/page/state", lambda route: route.fulfill(json=state))
    page.goto(f"{user.server.url}/?picture={state['newest']}")
    shows(user, 1, "1 of 2")
    page.go_back()
    expect(user("#viewer")).to_be_hidden()
    expect(user("#indexing")).to_contain_text("2 of 5,000 pictures")
    expect(user("#gallery-count")).to_have_text("2 pictures so far")


def test_culling_by_keys(user, delivery):
    page = user.page
    (delivery / JOURNAL).touch()
    add(user, range(1, 7), delivery)
    add(user, [7], delivery, content=b"")
    choose_folder(user, delivery)
    expect(user("#gallery .name")).to_have_text([name(number).removesuffix(".png") for number in range(1, 8)])
    expect(tile(user, 7).get_by_text("Damaged")).to_be_visible()
    folder_url, entries = page.url, page.evaluate("history.length")
    user.press(tile(user, 1))
    expect(user("#viewer-parameters")).to_contain_text(MARKUP)
    keys(user, "k", "x", "s", "k", "Delete", "ArrowRight", "ArrowLeft")
    shows(user, 5, "4 of 6")
    assert (seeds(user, verdict="kept"), seeds(user, verdict="rejected"), seeds(user, starred=1)) == ([3, 1], [2], [3])
    assert not (delivery / name(4)).exists() and user("b").count() == 0
    keys(user, "z")
    shows(user, 4, "4 of 7")
    keys(user, "z")
    shows(user, 3, "3 of 7")
    assert seeds(user, verdict="kept") == [1]
    keys(user, "z")
    expect(user.button("Star", "#viewer")).to_have_attribute("aria-pressed", "false")

    keys(user, *["ArrowRight"] * 5)
    shows(user, 7, "7 of 7")
    expect(user("#viewer .fault")).to_be_visible()
    user.press("#delete")
    shows(user, 6, "6 of 6")
    assert page.evaluate("history.length") == entries + 1 and not (delivery / name(7)).exists()
    keys(user, "Escape")
    expect(tile(user, 6)).to_be_focused()
    expect(page).to_have_url(folder_url)

    keys(user, "ControlOrMeta+A", "x")
    expect(user("#gallery .verdict")).to_have_text(["✕ Rejected"] * 6)
    keys(user, "ControlOrMeta+Z")
    expect(user("#gallery .verdict")).to_have_text(["✓ Kept", "✕ Rejected", *[""] * 4])

    # Each verdict takes its picture out of this listing, and still none is skipped.
    user.press(user.button("4 unmarked"))
    counts(user, 4)
    user.press(tile(user, 3))
    for number in (4, 5, 6):
        keys(user, "x")
        shows(user, number, f"1 of {7 - number}")
    keys(user, "Escape")
    user.press(user.button("Redraw 4 rejects"))  # which fails, since no farm has run here
    expect(user("#redo-status.problem")).to_contain_text("farm")


def test_selecting_many_to_save_delete_and_restore(user):
    page = user.page
    add(user, range(8))
    tile(user, 6).click(modifiers=["ControlOrMeta"])
    tile(user, 4).click(modifiers=["Shift"])
    tile(user, 1).click()
    expect(user("#selected-count")).to_have_text("4 selected")
    with page.expect_download() as download:
        user.press(user.button("Save ZIP"))
    with zipfile.ZipFile(download.value.path()) as archive:
        saved = {each: archive.read(each) for each in archive.namelist()}
    assert saved == {name(each): (user.server.gallery / name(each)).read_bytes() for each in (6, 5, 4, 1)}

    user.press(user.button("Delete", "#selection"))
    counts(user, 4)
    expect(tile(user, 0)).to_be_focused()
    user.press(user.button("Undo in the gallery"))
    counts(user, 8)
    expect(tile(user, 6)).to_be_focused()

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
    assert user.fits() and not small_targets(user, "#gallery-card")
    user.press(user.button("Star", "#selection"))
    expect(user("#gallery .star:visible")).to_have_count(2)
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
    sizes = (
        "all => all.filter((each) => Math.min(each.offsetWidth, each.offsetHeight) < 44).map((each) => each.outerHTML)"
    )
    return user(f"{within} :is(button, input, select, a):visible").evaluate_all(sizes)


@on_a_phone
def test_back_returns_from_a_source_and_closes_any_dialog(user):
    page = user.page
    [first] = user.draw()
    user.press("#gallery button")
    user.press(user.button("Inpaint", "#viewer"))
    expect(user("#brush")).to_be_visible()
    user.stroke((0.2, 0.5), (0.5, 0.5), (0.8, 0.5))
    page.go_back()
    expect(user("dialog[open]")).to_have_count(0)
    expect(user("#start [name=mask-invert]")).to_be_visible()  # the stroke is kept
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


def press_again(user, label):
    user.page.wait_for_timeout(500)  # or it would count as the second half of a double tap
    user.press(user.button(label))


@on_a_phone
def test_a_farms_rejects_are_marked_and_redone(user, worker, delivery, tmp_path):
    jobs = tmp_path / "jobs.csv"
    jobs.write_text("prompt,output\na mug,A\na jug,B\na cup,C\n")
    farm = ["farm", jobs, "-o", delivery, "-m", "demo", *SMALL, f"--worker={worker.address}"]
    subprocess.run([sys.executable, "-m", "sdnet", *farm], env=os.environ | {"SDNET_KEY": KEY}, check=True)
    before = {file.name: file.read_bytes() for file in delivery.glob("?.png")}
    counts(user, 3)
    choose_folder(user, delivery)
    expect(user("#gallery .name")).to_have_text(["A", "B", "C"])
    user.press(user.button("Open A.png"))
    for verdict, position in (("Keep", "2 of 3"), ("Reject", "3 of 3")):
        user.press(user.button(verdict, "#viewer"))
        expect(user("#viewer-position")).to_have_text(position)
    user.press(user.button("Close", "#viewer"))
    expect(user("#gallery .verdict")).to_have_text(["✓ Kept", "✕ Rejected", ""])
    expect(user("#farm .counts button")).to_have_text(["1 kept", "1 rejected", "1 unmarked"])
    assert user.fits() and not small_targets(user, "#gallery-card")

    worker.process.send_signal(signal.SIGSTOP)  # so that the redo cannot end before it is stopped
    try:
        user.press(user.button("Redraw 1 reject"))
        expect(user("#redo-status")).to_have_text("0 of 1 redrawn…")
        press_again(user, "Stop")
        expect(user("#redo-status")).to_have_text("Stopped, with 0 of 1 redrawn.")
    finally:
        worker.process.send_signal(signal.SIGCONT)
    press_again(user, "Redraw 1 reject")
    expect(user("#redo-status")).to_have_text("1 of 1 redrawn.")
    expect(user("#gallery .verdict")).to_have_text(["✓ Kept", "", ""])
    assert [each for each, content in before.items() if (delivery / each).read_bytes() != content] == ["B.png"]
    user.press(user.button("Open B.png"))
    with user.page.expect_download() as download:
        user.press("#viewer a[download]")
    assert download.value.suggested_filename == "B.png"
    shown = user.server.session.get(user("#viewer-image").get_attribute("src")).content
    assert shown == download.value.path().read_bytes() == (delivery / "B.png").read_bytes()
