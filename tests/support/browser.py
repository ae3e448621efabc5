"""The web page in headless Chromium, used as a person does: with keys, clicks, taps and strokes.

`fill()` and reading attributes would pass on a dead page.
"""

import shutil
import time
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support.chromium import QUIET, find_chromium
from support.workers import wait_until

SCREENS = {
    "desktop": {"viewport": {"width": 1360, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True},
}
on_both_screens = pytest.mark.parametrize("user", SCREENS, indirect=True)
on_a_phone = pytest.mark.parametrize("user", ["phone"], indirect=True)
expect.set_options(timeout=60_000)


@contextmanager
def chromium(*flags, whole=False):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(whole), args=["--disable-gpu", *QUIET, *flags])


@contextmanager
def visit(browser, server, screen="desktop", **settings):
    """With an empty queue and gallery. A script's error, or a request to another address, fails the test."""
    server.session.delete(f"{server.url}/page/jobs")
    state = server.state()
    for each in (*state["failures"], *state["notices"]):
        server.session.delete(f"{server.url}/page/jobs/{each['id']}")
    wait_until(lambda: not server.state()["jobs"], what="the queue to empty")
    # The server would take a second to notice files that go behind its back.
    for action, listing in (("delete", ""), ("purge", "?deleted=1")):
        if keys := server.get(f"/page/gallery/keys{listing}").json()["keys"]:
            server.post(f"/page/gallery/{action}", {"keys": keys})
    shutil.rmtree(server.gallery, ignore_errors=True)
    listings = ("/page/gallery", "/page/gallery?deleted=1")
    wait_until(lambda: not any(server.get(each).json()["total"] for each in listings), what="the gallery to empty")
    context = browser.new_context(**SCREENS[screen], reduced_motion="reduce", **settings)
    page, problems = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.on("request", lambda each: server.url in each.url or each.url[:5] == "data:" or problems.append(each.url))
    page.goto(server.url)
    expect(page.locator("#draw")).to_be_enabled()
    try:
        yield Visitor(page, server, touch=screen == "phone")
    finally:
        context.close()
    assert not problems


class Visitor:
    def __init__(self, page, server, touch):
        self.page, self.server, self.touch = page, server, touch
        self.devtools = page.context.new_cdp_session(page)

    def __call__(self, selector, **filters):
        return self.page.locator(selector, **filters)

    def field(self, label, form="#form"):
        """The one that is shown, by the start of its label. A dialog's comes before the form's."""
        within = "dialog[open]" if self("dialog[open]").count() else form
        labelled = f"xpath=.//label[not(@hidden)][starts-with(normalize-space(text()), '{label}')]/*"
        exact = self(within).locator(f"xpath=.//label[not(@hidden)][normalize-space(text())='{label}']/*")
        return (exact if exact.count() else self(within).locator(labelled)).last

    def button(self, name, within="body"):
        return self(within).get_by_role("button", name=name, exact=True)

    def press(self, target):
        locator = self(target) if isinstance(target, str) else target
        locator.tap() if self.touch else locator.click()

    def press_twice(self, locator, between=lambda: None):
        """A double click or tap at one spot, whatever has come to lie there after `between`."""
        locator.scroll_into_view_if_needed()
        x, y = self.spot(locator, 0.5, 0.5)
        if self.touch:
            # Stamped 150 ms apart, however long a busy machine takes to deliver them.
            began = time.time()
            for delay in (0, 0.15):
                for kind, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
                    touch = {"type": kind, "touchPoints": points, "timestamp": began + delay + 0.04 * (not points)}
                    self.devtools.send("Input.dispatchTouchEvent", touch)
                between()
            return
        self.page.mouse.move(x, y)
        for count in (1, 2):
            self.page.mouse.down(click_count=count)
            self.page.mouse.up(click_count=count)
            between()

    def open(self, section):
        if self(f"#{section}").get_attribute("open") is None:
            self.press(f"#{section} summary")

    def _reach(self, label, form="#form"):
        field = self.field(label, form)
        if closed := field.evaluate("field => field.closest('details:not([open])')?.id"):
            self.open(closed)
        return field

    def type(self, label, text):
        self.press(field := self._reach(label))
        self.page.keyboard.press("ControlOrMeta+A")
        self.page.keyboard.press("Backspace")
        self.page.keyboard.type(text)
        expect(field).to_have_value(text)

    def pick(self, label, text, form="#form"):
        """With the arrow keys, since a headless browser shows no list to click in."""
        field = self._reach(label, form)
        expect(field.get_by_role("option", name=text, exact=True)).to_be_attached()
        place = field.evaluate("(list, text) => [...list.options].findIndex((each) => each.text === text)", text)
        field.focus()
        for key in ["Home", *["ArrowDown"] * place]:
            self.page.keyboard.press(key)
        expect(field.locator("option:checked")).to_have_text(text)

    def tab_to(self, selector):
        for _ in range(80):
            if self.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {selector}")

    def choose(self, button, *paths):
        with self.page.expect_file_chooser() as chooser, self.page.expect_response("**/page/uploads"):
            self.press(self.button(button).last)
            chooser.value.set_files(paths)

    def drop(self, locator, *paths):
        """As from a file manager."""
        locator.scroll_into_view_if_needed()
        x, y = self.spot(locator, 0.5, 0.5)
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self.devtools.send("Input.dispatchDragEvent", {"type": kind, "x": x, "y": y, "data": data})

    def paste(self, png):
        self.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        blob = "new Blob([new Uint8Array(bytes)], {type: 'image/png'})"
        self.page.evaluate(f"bytes => navigator.clipboard.write([new ClipboardItem({{'image/png': {blob}}})])", [*png])
        self.page.keyboard.press("ControlOrMeta+V")

    def spot(self, locator, across, down):
        box = locator.bounding_box()
        return box["x"] + across * box["width"], box["y"] + down * box["height"]

    def fingers(self, *moments):
        """Each moment has a point on the screen for each finger."""
        for number, points in enumerate([*moments, []]):
            kind = "touchEnd" if not points else "touchMove" if number else "touchStart"
            touches = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
            self.devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    def stroke(self, *places, pointer="mouse"):
        """On the brush's picture, through places given as shares of its sides."""
        points = [self.spot(self("#brush-sheet"), *place) for place in places]
        if self.touch:
            return self.fingers(*([point] for point in points))
        moves = [("mouseMoved", point, 1) for point in points[1:]]
        for kind, (x, y), buttons in [("mousePressed", points[0], 1), *moves, ("mouseReleased", points[-1], 0)]:
            event = {"type": kind, "x": x, "y": y, "button": "left", "buttons": buttons, "clickCount": 1}
            self.devtools.send("Input.dispatchMouseEvent", event | {"pointerType": pointer})

    def files(self):
        """Of the gallery, oldest first."""
        return sorted(self.server.gallery.glob("2*.png"))

    def draw(self, count=1, button="#draw"):
        """Press, wait for so many new pictures and for the page to show the last, and give them."""
        before = len(self.files())
        with self.page.expect_response("**/page/jobs") as answer:
            self.press(button)
        assert answer.value.ok, answer.value.text()
        return self.wait_for_pictures(before + count)[before:]

    def wait_for_pictures(self, total):
        wait_until(lambda: not self.server.state()["jobs"], 120, "the jobs to end")
        assert not self.server.state()["failures"] and len(self.files()) == total
        self.refresh()
        is_shown = "name => document.querySelector('#stage-actions a').download === name"
        self.page.wait_for_function(is_shown, arg=self.files()[-1].name)  # `expect` would look only every 500 ms
        expect(self("#stage-actions")).to_be_visible()
        return [Image.open(file) for file in self.files()]

    def refresh(self):
        """As on coming back to the tab, which spares the wait for the page's next look at the server."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def act(self, name):
        """On the picture that the stage shows."""
        button = self.button(name, "#stage")
        self.press(button)
        expect(self("#stage [aria-busy=true]")).to_have_count(0)

    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]
