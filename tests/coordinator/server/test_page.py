"""The web page's form, queue and gallery, against a server that splits each picture over two workers."""

import random
import re
import signal
import time

import pytest
from playwright.sync_api import expect

from support.browser import on_a_phone, on_both_screens, visit
from support.server import Server
from support.workers import Worker, start_workers, wait_until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
QUEUE = 15


@pytest.fixture(scope="module")
def workers():
    """The phone rests, since many tests keep an endless job running while they use the page."""
    phone = Worker("cpu", "phone", args=["-t", 1, "--duty", 0.3])
    with start_workers(Worker("cpu", "desk", args=["-t", 1]), phone) as started:
        yield started


@pytest.fixture(scope="module")
def server(workers):
    with Server("--place", "desk,unet=phone", "--steps", 3, "--queue-size", QUEUE, workers=workers) as running:
        yield running


def queue_endless(server, prompt="endless"):
    return server.post("/page/txt2img", {"prompt": prompt, "steps": 1000, "n_iter": 60}).json()["id"]


def prompts(server):
    return [job["prompt"] for job in server.state()["jobs"]]


@on_both_screens
def test_drawing_a_picture(user, server):
    prompt, page = f"a red house {MARKUP} {'long' * 10}", user.page
    expect(user.field("Width")).to_have_attribute("placeholder", "128")
    user.type("Prompt", prompt)
    user.type("Steps", "1000")
    user.type("Pictures", "60")
    user.press("#draw")

    expect(user("#stage-job.large #stage-preview")).to_be_visible()
    expect(user("#queue .status")).to_contain_text(re.compile(r"step \d+ of 60000"))
    expect(user("#queue .prompt")).to_have_text(prompt)
    phone = user(".device", has_text="phone")
    expect(phone.locator(".modules li")).to_have_text(["Denoiser"])
    expect(user(".device", has_text="desk").locator(".modules li")).to_have_text(["Text encoder", "VAE"])
    expect(phone.locator(".figures")).to_contain_text(re.compile(r"\d+ MiB of .*/step.*FLOP/s"))

    user.type("Steps", "3")
    user.type("Pictures", "1")
    user.type("Seed", "9007199254740993 ")
    user.press("#draw")
    expect(user("#queued")).to_have_text("Queued behind 1 job.")
    expect(user("#stage-status")).to_contain_text("1 more job")
    expect(user("#stage-status")).to_be_in_viewport(ratio=1)
    expect(user("#queue .status").nth(1)).to_have_text("waiting")
    assert user.fits()
    user.press(user.button("Cancel").first)

    expect(user("#stage-caption")).to_have_text(f"128×128 · seed 9007199254740993 · {prompt}")
    expect(user("#stage-image")).to_have_js_property("naturalWidth", 128)
    file = user.files()[-1]
    with page.expect_download() as download:
        user.press(user("#stage").get_by_role("link", name="Save"))
    assert download.value.suggested_filename == file.name and download.value.path().read_bytes() == file.read_bytes()
    page.reload()
    expect(user.field("Prompt")).to_have_value(prompt)
    user.press(user("#gallery button").first)
    expect(user("#viewer-parameters")).to_contain_text(MARKUP)
    assert user.fits() and page.title() == "sdnet" and user("b").count() == 0
    user.press("#delete")
    expect(user("#viewer")).to_be_hidden()
    expect(user.button(f"Open {file.name}")).to_have_count(0)
    assert not file.exists()


def test_the_keyboard_alone_draws_and_views_a_picture(user):
    keyboard = user.page.keyboard
    expect(user.field("Steps")).to_have_attribute("placeholder", "3")
    user.tab_to("[name=prompt]")
    keyboard.type("a red hose")
    for key in ("ArrowLeft", "ArrowLeft", "u", "End", "x", "Backspace", "Enter", "é"):
        keyboard.type(key) if len(key) == 1 else keyboard.press(key)
    user.tab_to("[name=steps]")
    keyboard.press("ArrowDown")
    user.tab_to("[name=cfg-scale]")
    keyboard.type("6,5")
    keyboard.press("ArrowUp")
    user.tab_to("[name=scheduler]")
    keyboard.type("Exp")
    keyboard.press("Shift+Tab")
    keyboard.type("Heun")
    with user.page.expect_response("**/page/jobs"):
        keyboard.press("Control+Enter")
    [picture] = user.wait_for_pictures(1)
    assert picture.info["parameters"].startswith(
        "a red house\né\nSteps: 2, Sampler: Heun, Schedule type: Exponential, CFG scale: 7.5,"
    )

    user.tab_to("#gallery button")
    keyboard.press("Enter")
    expect(user("#viewer")).to_be_visible()
    user.tab_to("#viewer a[download]")
    with user.page.expect_download() as download:
        keyboard.press("Enter")
    assert download.value.path().read_bytes() == user.files()[0].read_bytes()
    keyboard.press("Escape")
    expect(user("#viewer")).to_be_hidden()
    user.press("#stage-image")
    expect(user("#viewer")).to_be_visible()
    user.page.mouse.click(2, 2)
    expect(user("#viewer")).to_be_hidden()


def test_a_batch_shows_its_pictures_as_they_come_and_cancelling_keeps_them(user, server):
    user.type("Pictures", "60")
    user.press("#draw")
    expect(user("#stage-image")).to_have_js_property("naturalWidth", 128)
    expect(user("#stage-preview")).to_be_in_viewport(ratio=1)
    assert user("#stage-preview").bounding_box()["width"] < user("#stage-image").bounding_box()["width"] / 3
    user.act("Use settings")
    expect(user.field("Seed")).not_to_have_value("")
    expect(user("#queue .status")).to_contain_text(re.compile(r"([3-9]|\d\d) of 60 pictures saved"))
    finished = user.files()
    user.press(user.button("Cancel"))
    expect(user("#queue-title")).to_be_focused()
    kept = len(wait_until(lambda: not server.state()["jobs"] and user.files()))
    assert 3 <= len(finished) <= kept < 60 and all(file.exists() for file in finished)
    user.wait_for_pictures(kept)
    expect(user.button(f"Open {user.files()[-1].name}")).to_be_visible()
    assert server.get("/page/gallery").json()["total"] == kept
    expect(user("#stage-job")).to_be_hidden()


def press_in_series(user, locator, count, gap, counted):
    """At one spot, and stamped `gap` seconds apart. A real mouse has `counted` them, as it does for a double click."""
    locator.scroll_into_view_if_needed()
    x, y = user.spot(locator, 0.5, 0.5)
    began = time.time()
    for number in range(count):
        at = {"timestamp": began + number * gap}
        if user.touch:
            for kind, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
                user.devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points} | at)
        else:
            click = {"x": x, "y": y, "button": "left", "clickCount": number + 1 if counted else 1}
            for kind in ("mousePressed", "mouseReleased"):
                user.devtools.send("Input.dispatchMouseEvent", click | {"type": kind} | at)
        user.page.evaluate("new Promise(requestAnimationFrame)")  # as there is between two real clicks


@on_both_screens
def test_a_double_click_acts_once_and_each_click_of_a_series_acts(user, server):
    names = [f"job {number}" for number in range(QUEUE)]
    for name in names:
        queue_endless(server, name)
    user.type("Prompt", "last")
    user.press_twice(user("#draw"), between=lambda: expect(user(".job")).to_have_count(QUEUE + 1))
    names.append("last")
    expect(user("#queue .prompt")).to_have_text(names)
    cancel = user.button("Cancel").first
    user.press_twice(cancel, between=lambda: expect(user(".job")).to_have_count(QUEUE))
    wait_until(lambda: prompts(server) == names[1:])
    cancelled = 1
    for clicks, counted in [(10, True), (2, False)][: 1 if user.touch else 2]:
        user.type("Seed", "1")  # typing ends the run of clicks at that spot
        press_in_series(user, cancel, clicks, 0.3, counted)
        cancelled += clicks
        expect(user("#queue .prompt")).to_have_text(names[cancelled:])
    wait_until(lambda: prompts(server) == names[cancelled:])

    cancel.focus()
    for _ in range(3):  # it is held down
        user.page.keyboard.down("Enter")
    user.page.keyboard.up("Enter")
    expect(user("#queue .prompt")).to_have_text(names[cancelled + 1 :])
    expect(cancel).to_be_focused()
    with user.page.expect_response(lambda answer: answer.request.method == "DELETE" and answer.url.endswith("/jobs")):
        user.press(user.button("Cancel all"))
    assert {job["state"] for job in server.state()["jobs"]} <= {"cancelled"}
    expect(user(".job")).to_have_count(0)
    expect(user("#queue-title")).to_be_focused()


def test_a_request_whose_answer_was_lost_is_not_queued_twice(user, server):
    queue_endless(server)
    user.page.route("**/page/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    user.press("#draw")
    expect(user("#problem")).to_have_text("The server does not answer.")
    with user.page.expect_response("**/page/jobs"):
        user.type("Seed", "")
        user.press("#draw")
    assert prompts(server) == ["endless", "a red house at sunset"]


@on_a_phone
def test_messages_use_the_page_s_words_at_their_field_and_go_with_their_cause(user, server):
    problem = user.page.get_by_role("alert")
    for label, wrong, message in [
        ("Seed", "--vae", r"^Seed must be a whole number .*, not '--vae'\.$"),
        ("Width", "9000", "8192"),
        ("Guidance", "200,5", r"^Guidance must be a number from 0 to 100, not 200,5\.$"),
        ("Height", "1,024", r"^Height must be a whole number with no separator, such as 1024\.$"),
    ]:
        user.type(label, wrong)
        user.press("#settings summary")
        user.press("#draw")
        expect(problem).to_have_text(re.compile(message))
        expect(problem).to_be_in_viewport()
        expect(user.field(label)).to_be_focused()
        expect(user.field(label)).to_have_attribute("aria-invalid", "true")
        user.type(label, "")
        expect(problem).to_have_count(0)

    user.type("Seed", "1")
    for text in ("-1", "1"):
        user.press(user.button("Change the sign").first)
        expect(user.field("Seed")).to_have_value(text)
        expect(user.field("Seed")).to_be_focused()

    user.type("Prompt", "<lora:absent>")
    user.press("#draw")
    expect(problem).to_have_text(re.compile(r"^The prompt names the LoRA 'absent'[^-]*$"))

    ids = [queue_endless(server)]
    wait_until(lambda: server.state()["jobs"][0]["state"] == "running")
    ids += [queue_endless(server) for _ in range(QUEUE)]
    user.refresh()
    expect(user(".job")).to_have_count(QUEUE + 1)
    user.type("Prompt", "a tree")
    user.press("#draw")
    expect(problem).to_contain_text(f"Busy: {QUEUE} requests are waiting already")
    server.session.delete(f"{server.url}/page/jobs/{ids[-1]}")
    expect(problem).to_have_count(0)

    user.type("Negative prompt", "rain")
    user.type("Guidance", "1")
    user.press("#draw")
    expect(user("#notes")).to_have_text(
        "The negative prompt has no effect at guidance 1; raise the guidance to use it."
    )
    user.type("Guidance", "2")
    expect(user("#notes")).to_be_hidden()


def test_a_mistyped_sampler_in_a_grid_marks_the_grid_and_not_the_sampler(user):
    user.open("explore")
    user.press(user.button("Compare in a grid"))
    user.pick("Compare", "Sampler")
    user.type("Values", "Euler, Huen")
    user.press("#draw")
    expect(user("#explore #problem")).to_contain_text("'Huen'")
    assert "--" not in user("#problem").inner_text()
    expect(user("[aria-invalid]")).to_have_attribute("data-flag", "vary")
    expect(user.field("Values")).to_have_css(
        "border-top-color", user("#problem").evaluate("p => getComputedStyle(p).color")
    )
    assert user.field("Sampler").get_attribute("aria-invalid") is None
    user.type("Values", "Euler, Heun")
    expect(user("[aria-invalid]")).to_have_count(0)
    assert len(user.draw(3)) == 3


def test_no_field_and_no_list_misreads_a_comma(user):
    """The rows' fields are in templates, so this hands their text to the page's own reader."""
    generator = random.Random(0)
    lists = [[generator.randrange(1000) / 100 for _ in range(generator.randint(2, 6))] for _ in range(100)]
    typed = [generator.choice([";", "; ", ", "]).join(f"{each:g}".replace(".", ",") for each in own) for own in lists]
    typed += [generator.choice([",", ", "]).join(f"{each:g}" for each in own) for own in lists]
    script = """async (typed) => {
      const { decimalList, valueOf } = await import("./static/numbers.js");
      const roots = [document, ...[...document.querySelectorAll("template")].map((each) => each.content)];
      const fields = roots.flatMap((root) => [...root.querySelectorAll("[inputmode], [type=number]")]);
      const read = (field) => [field.inputMode, valueOf(Object.assign(field, { value: "1,024" }))].join(" ");
      return [typed.map(decimalList), fields.map(read)];
    }"""
    sent, values = user.page.evaluate(script, typed)
    assert [list(map(float, text.split(","))) for text in sent] == lists * 2
    assert set(values) == {"decimal 1.024", "numeric 1,024"}


def test_a_blank_prompt_draws_its_placeholder_and_a_field_that_is_off_blocks_nothing(user):
    user.pick("Hires fix", "2×")
    user.type("Redraw", "0")
    user.press("#draw")
    expect(user.field("Redraw")).to_have_attribute("aria-invalid", "true")
    user.pick("Hires fix", "Off")
    user.type("Prompt", "")
    example = user.field("Prompt").get_attribute("placeholder")
    [picture] = user.draw()
    assert picture.info["parameters"].startswith(f"{example}\n") and picture.size == (128, 128)


def test_a_slow_load_keeps_what_was_typed_and_a_failed_listing_is_asked_for_again(user):
    page, held = user.page, []
    user.type("Prompt", "saved")
    user.type("Guidance", "5")
    page.route("**/main.js", lambda route: held.append(route))
    page.route("**/page/placeholders*", lambda route: held.append(route))
    page.route("**/page/choices", lambda route: route.fulfill(status=500))
    page.reload(wait_until="commit")
    user.type("Prompt", "typed early")
    held.pop().continue_()
    expect(user.field("Guidance")).to_have_value("5")
    user.type("Steps", "2")
    [picture] = user.draw()
    assert picture.info["parameters"].startswith("typed early\nSteps: 2,")

    held.pop().continue_()
    page.unroute("**/page/choices")
    user.refresh()
    expect(user.field("Steps")).to_have_attribute("placeholder", "3")
    user.pick("Sampler", "Heun")
    expect(user.field("Steps")).to_have_value("2")


def test_the_form_that_the_first_release_saved_is_taken_over(user):
    saved = '{"prompt": "a boat", "model": "demo", "cfg_scale": "4", "sampler_name": "Heun", "control_weight": "1"}'
    user.page.evaluate("saved => (localStorage.clear(), localStorage['sdnet.form.1'] = saved)", saved)
    user.page.reload()
    expect(user("#draw")).to_be_enabled()
    assert re.match(r"a boat\n.*Sampler: Heun.*CFG scale: 4,", user.draw()[0].info["parameters"])


@on_a_phone
def test_a_frozen_server_is_noticed_on_screen(user, server):
    user.page.clock.install()
    queue_endless(server)
    user.page.reload()
    expect(user("#queue .status")).to_contain_text("step")
    user("#gallery-card").scroll_into_view_if_needed()
    server.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(20):  # ten seconds, by the page's clock
            user.page.clock.run_for(500)
        user.page.clock.pause_at(user.page.evaluate("Date.now()") / 1000 + 2)
        expect(user("#offline")).to_be_in_viewport(ratio=1)
        expect(user("h1")).not_to_be_in_viewport()
        expect(user("#queue .status")).to_have_text("no news")
        expect(user("#stage-progress")).to_be_hidden()
    finally:
        server.process.send_signal(signal.SIGCONT)
    user.page.clock.resume()
    user.page.clock.run_for(2000)  # to the page's next try
    expect(user("#offline")).to_be_hidden()
    expect(user("#queue .status")).to_contain_text("step")


def test_a_server_that_freezes_between_two_calls_is_noticed_as_soon(user):
    user.page.clock.install()
    user.page.reload()
    unanswered = []
    user.page.route("**/page/invited", lambda route: unanswered.append(route))
    user.page.route("**/page/state", lambda route: unanswered.append(route) if unanswered else route.continue_())
    while not unanswered:
        user.page.clock.run_for(100)
    for _ in range(20):  # ten seconds, by the page's clock
        user.page.clock.run_for(500)
    user.page.clock.pause_at(user.page.evaluate("Date.now()") / 1000 + 2)
    expect(user("#offline")).not_to_have_attribute("hidden", "")


def test_what_workers_say_stays_text(user):
    worker = {"name": MARKUP, "kind": MARKUP, "device": MARKUP, "modules": [MARKUP], "online": True, "job": None}
    state = {"workers": [worker | {"memory_bytes": 1}], "jobs": [], "gallery": 0, "newest": None, "warnings": []}
    state |= {"failures": [{"id": 1, "prompt": MARKUP, "error": MARKUP}], "notices": [{"id": 2, "text": MARKUP}]}
    user.page.route("**/page/state", lambda route: route.fulfill(json=state))
    user.refresh()
    for part in (".device .name", ".job.failed .status", "#notices p"):
        expect(user(part)).to_contain_text([MARKUP])
    assert user("b").count() == 0


def test_the_openapi_page_needs_no_internet(user):
    user.page.get_by_role("link", name="API").click()
    expect(user('[data-path="/sdapi/v1/txt2img"]')).to_be_visible()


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


def test_a_worker_is_reported_under_exactly_its_name(browser):
    with Worker("cpu", "unet-box", args=["-t", 1]) as worker:
        flags = ("--place", "unet-box", "--no-failover", "--steps", 1000)
        with Server(*flags, workers=[worker]) as server, visit(browser, server) as user:
            user.type("Pictures", "60")
            user.press("#draw")
            expect(user("#queue .status")).to_contain_text(re.compile(r"step \d+ of 60000 on unet-box$"))
            worker.kill()
            expect(user("#notices p")).to_have_text(re.compile(r"^unet-box was lost\."))
            expect(user(".job.failed .status")).to_contain_text("unet-box")
            assert "denoiser-box" not in user("body").inner_text().lower()


def test_cards_say_which_part_each_worker_holds_and_who_was_lost(browser, workers):
    """Last, since it kills a worker."""
    flags = ("--place", "desk,unet=desk+phone", "--split", "layers", "--steps", 1000)
    with Server(*flags, workers=workers) as server, visit(browser, server, "phone") as user:
        user.type("Pictures", "60")
        user.press("#draw")
        desk, phone = user(".device", has_text="desk"), user(".device", has_text="phone")
        expect(desk).to_contain_text(re.compile(r"Denoiser: blocks? 1(-\d+)? of"))
        expect(phone).to_contain_text(re.compile(r"Denoiser: blocks? .*(\d+) of \1"))
        expect(user("#queue .status")).to_contain_text("step")
        workers[1].kill()
        expect(user("#notices li")).to_contain_text(re.compile(r"phone.*desk"))
        expect(user("#notices li")).to_be_in_viewport()
        expect(phone.locator(".kind")).to_have_text("lost")
        assert user.fits() and "unet" not in user("body").inner_text().lower()
        user.press(user.button("Dismiss", "#notices"))
        expect(user("#notices li")).to_have_count(0)
        expect(user("h1")).to_be_focused()
        expect(phone).to_have_count(0)
        user.press(user.button("Cancel"))
        expect(user(".job")).to_have_count(0)
