"""A tab of Chromium, in a network namespace of its own, opens the link that `sdnet invite` printed and does the work.

WebGPU runs on the processor there, so the pictures are tiny. The tests share one device, which each leaves working.
"""

import json
import re
from contextlib import suppress
from functools import cache

import pytest
from playwright.sync_api import Error, expect

from support import netns
from support.pixels import psnr
from support.small_transformers import write_files
from support.tabs import BrowserDevice, Inviter, Machine, webgpu_chromium
from support.workers import Worker, wait_until

pytestmark = pytest.mark.skipif(not netns.available(), reason="network namespaces need root, iproute2 and nftables")

SAME = 55  # dB
SMALL = ("-W", 64, "-H", 64, "--type", "f32", "--cfg-scale", 1)
DEMO = ("a red house at sunset", "-m", "demo", "--steps", 2, *SMALL)
JOINED = r"phone joined from 10\.77\.0\.2"
REJOINED = rf"phone left(?s:.*){JOINED}"
IPHONE = "Mozilla/5.0 (iPhone; CPU iPhone OS 18_6 like Mac OS X) AppleWebKit/605.1.15 Version/26.0 Safari/604.1"
ANDROID = "Mozilla/5.0 (Linux; Android 10; K) AppleWebKit/537.36 Chrome/156.0.0.0 Mobile Safari/537.36"
FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:153.0) Gecko/20100101 Firefox/153.0"
KEEP_DEVICE = """
if (window.GPUAdapter) {
  const request = GPUAdapter.prototype.requestDevice;
  GPUAdapter.prototype.requestDevice = async function (...given) {
    return (window.gpuDevice = await request.apply(this, given));
  };
}
"""
# Adds up the payloads of the messages that the tab gets, less the padding with which a coordinator times the link.
COUNT_PAYLOADS = """
window.payloadBytes = 0;
const read = Response.prototype.arrayBuffer;
Response.prototype.arrayBuffer = async function () {
  const body = await read.call(this);
  for (let at = 0; at < body.byteLength; ) {
    const [header, payload] = new Uint32Array(body.slice(at, at + 8));
    const { kind } = JSON.parse(new TextDecoder().decode(body.slice(at + 8, at + 8 + header)));
    if (kind !== "padding") window.payloadBytes += payload;
    at += 8 + header + payload;
  }
  return body;
};
"""


@pytest.fixture(scope="module")
def hosts():
    with netns.Network() as network:
        yield {name: network.host() for name in ("desk", "phone", "laptop")}


@pytest.fixture(scope="module")
def desk(hosts, tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("desk"), hosts["desk"])


@pytest.fixture(scope="module")
def inviter(desk):
    with Inviter(desk, "--name", "phone") as inviter:
        yield inviter


@pytest.fixture(scope="module")
def key(desk, inviter):
    return desk.run("key")[0].strip()


@pytest.fixture(scope="module")
def processor(hosts, key):
    with Worker("cpu", "processor", key, ["-t", 1], hosts["laptop"]) as worker:
        yield worker


@pytest.fixture(scope="module")
def browser(hosts):
    with webgpu_chromium(hosts["phone"], whole=True) as browser:
        yield browser


@pytest.fixture(scope="module")
def phone(browser, inviter):
    """It joins as a person does, through the browser's warning. `phone.tab` is the tab that works."""
    with BrowserDevice(browser, ignore_https_errors=False, user_agent=IPHONE) as phone:
        phone.context.add_init_script(KEEP_DEVICE + COUNT_PAYLOADS)
        phone.link, phone.tab = inviter.link, phone.new_tab()
        with pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
            phone.tab.page.goto(phone.link)
        phone.tab("#details-button").click()
        phone.tab("#proceed-link").click()
        with inviter.reporting(JOINED):
            phone.tab.press("Start")
        yield phone


def generate(machine, *words):
    report = json.loads(machine.run("generate", *words, "-o", machine.folder, "--json")[0])
    return report, report["images"][0]


@pytest.fixture(scope="module")
def on_processor(desk, processor):
    return cache(lambda *words: generate(desk, *words, "--place", "processor")[1])


def budget(desk):
    """Of the tab, as a coordinator sees it. A busy machine may not hear of the worker at the first try."""

    def listed():
        workers = json.loads(desk.run("workers", "--json")[0])["workers"]
        return [each for each in workers if each["name"] == "phone"]

    return wait_until(listed, 60, "the tab to be listed")[0]["budget_bytes"]


def new_link(desk, *flags):
    return desk.run("invite", *flags)[0].strip()


def test_the_tab_draws_the_demo_and_a_reload_sends_no_weights(desk, inviter, phone, on_processor):
    first, picture = generate(desk, *DEMO, "--place", "phone")
    assert psnr(picture, on_processor(*DEMO)) >= SAME
    assert set(first["workers"]) == {"phone"} and not first["failovers"]
    tab = phone.tab
    received = tab.page.evaluate("payloadBytes")
    assert received > 2e6 and tab.fits() and "#" not in tab.page.url
    assert first["workers"]["phone"]["budget_bytes"] == 1 << 30  # an iPhone's
    expect(tab("#held")).not_to_have_text("0 MiB")
    expect(tab("#screen")).to_contain_text("stays on")
    expect(tab("#trust")).to_contain_text("at 10.77.0.1, and the other machines")

    with inviter.reporting(REJOINED):
        tab.page.reload()
    second, again = generate(desk, *DEMO, "--place", "phone")
    assert psnr(again, picture) >= SAME and second["weight_bytes_sent"] == 0
    assert tab.page.evaluate("payloadBytes") < received / 10
    expect(tab("#notice")).to_be_hidden()


def test_another_machine_draws_a_quantised_transformer_on_the_tab(hosts, key, phone, on_processor, tmp_path):
    files = write_files(tmp_path / "model", "klein", "Q4_0")
    words = ("a lighthouse", "--diffusion-model", files["diffusion_model"], "--llm", files["llm"])
    words += ("--vae", files["vae"], "--steps", 2, *SMALL)
    laptop = Machine(tmp_path, hosts["laptop"])
    laptop.run("join", key)
    report, picture = generate(laptop, *words, "--place", "processor,unet=phone")
    assert report["plan"]["unet"] == ["phone"] and psnr(picture, on_processor(*words)) >= SAME
    words += ("--patches", 2, "--exact-steps", 1)
    report, picture = generate(laptop, *words, "--place", "processor,unet=processor+phone", "--split", "patches")
    assert report["splits"]["unet"]["method"] == "patches" and psnr(picture, on_processor(*words)) >= SAME


def test_the_tab_holds_a_part_of_a_split_by_layers(desk, phone, on_processor):
    report, picture = generate(desk, *DEMO, "--place", "processor,unet=phone+processor", "--split", "layers")
    split = report["splits"]["unet"]
    assert split["method"] == "layers" and set(split["parts"]) == {"phone", "processor"} and not report["failovers"]
    assert psnr(picture, on_processor(*DEMO)) >= SAME


def test_the_farm_uses_the_tab(desk, phone, on_processor):
    (desk.folder / "jobs.txt").write_text(f"{DEMO[0]}\n")
    out, _ = desk.run("farm", "jobs.txt", "-o", "farmed", *DEMO[1:], "--place", "phone", "--json")
    assert json.loads(out)["workers"] == {"phone": 1}
    [drawn] = json.loads((desk.folder / "farmed/manifest.json").read_text())["pictures"]
    assert psnr(desk.folder / "farmed" / drawn["file"], on_processor(*DEMO)) >= SAME


def test_a_picture_outlives_a_tab_that_is_closed(desk, inviter, phone, on_processor):
    words = (*DEMO, "--steps", 60)
    preview = desk.folder / "first-step.png"
    flags = ("--place", "processor,unet=phone", "--preview", "proj", "--preview-path", preview, "--json")
    drawing = desk.start("generate", *words, *flags, "-o", desk.folder)
    wait_until(lambda: preview.exists() or drawing.poll() is not None, 120, "the first step")
    with inviter.reporting("phone left"):
        phone.tab.page.close()
    out, err = drawing.communicate()
    with inviter.reporting(JOINED):
        phone.tab = phone.open(phone.link)  # the link that it has used
    assert drawing.returncode == 0, err
    report = json.loads(out)
    [failover] = report["failovers"]
    assert failover["worker"] == "phone" and failover["unet_calls"] > 0
    assert psnr(report["images"][0], on_processor(*words)) >= SAME
    assert len(desk.run("invite", "--list")[0].splitlines()) == 2


def test_it_rejoins_after_being_hidden_losing_its_gpu_and_a_restart_of_the_inviter(inviter, phone):
    tab = phone.tab
    with inviter.reporting("phone left"):
        tab.set_hidden(True)
    with inviter.reporting(JOINED):
        tab.set_hidden(False)
    with inviter.reporting(REJOINED):
        tab.page.evaluate("gpuDevice.destroy()")
    inviter.kill()
    expect(tab("#detail")).to_contain_text("There is no answer")
    with inviter.reporting(JOINED):
        inviter.start()
    tab.shows("Waiting for work")


def test_it_rejoins_when_its_network_is_back(hosts, inviter, phone):
    with inviter.reporting("phone left"):
        hosts["phone"].partition()
    with inviter.reporting(JOINED):
        hosts["phone"].heal()


def test_a_second_tab_waits_its_turn_and_stop_lasts(desk, inviter, phone):
    second = phone.open(inviter.url)
    second.shows("Working in another tab")
    with inviter.reporting(JOINED):
        phone.tab.page.close()
    phone.tab = second
    with inviter.reporting("phone left"):
        second.press("Stop")
    second.page.reload()
    second.shows("Stopped")

    expect(second("#stored")).not_to_have_text("0 MiB")  # the earlier tests have drawn on it
    second.press("Clear weights")
    expect(second("#stored")).to_have_text("0 MiB")
    with inviter.reporting(JOINED):
        second.press("Start")
    second.shows("Waiting for work")
    expect(second("#stored")).to_have_text("0 MiB")


def test_a_killed_tab_comes_back_with_a_smaller_budget_unless_it_was_hidden(desk, inviter, phone):
    def kill_and_open_again():
        with phone.tab.page.expect_event("crash"), suppress(Error):
            phone.tab.page.goto("chrome://crash")
        with inviter.reporting(JOINED):
            phone.tab = phone.open(inviter.url)
        phone.tab.shows("Waiting for work")

    with inviter.reporting(REJOINED):
        phone.tab.page.get_by_label("Memory limit").select_option(label="2 GiB")
    with inviter.reporting("phone left"):
        phone.tab.set_hidden(True)
    kill_and_open_again()
    expect(phone.tab("#notice")).to_be_hidden()
    assert budget(desk) == 2048 << 20

    kill_and_open_again()
    expect(phone.tab("#notice")).to_contain_text("lack of memory. Its memory limit is now 1.5 GiB")
    assert budget(desk) == 1536 << 20


def test_a_revoked_device_is_dropped_and_needs_a_new_link(desk, inviter, phone):
    with inviter.reporting("phone left: it was revoked"):
        desk.run("invite", "--revoke", "phone")
    phone.tab.shows("This device was revoked")
    phone.tab.page.close()
    phone.tab = phone.open(phone.link)
    phone.tab.shows("This device was revoked")
    phone.tab.page.evaluate("link => { location.href = link }", new_link(desk, "--name", "phone"))  # only # differs
    with inviter.reporting(JOINED):
        phone.tab.press("Start")


def test_a_link_that_is_used_expired_or_cut_short_says_so(desk, browser, inviter, phone):
    expired = new_link(desk)
    path = desk.home / "tabs/invited.json"
    stored = json.loads(path.read_text())
    stored["invitations"][-1]["expires"] -= 3600
    path.with_suffix(".new").write_text(json.dumps(stored))
    path.with_suffix(".new").replace(path)
    states = {phone.link: "has been used", expired: "has expired", expired[:-3]: "is not valid"}
    with BrowserDevice(browser) as stranger:
        for link, state in states.items():
            tab = stranger.open(link)
            tab.shows(f"This link {state}")
            expect(tab("#detail")).to_contain_text("sdnet invite")
            expect(tab.button("Start")).to_be_hidden()


@pytest.mark.parametrize(
    ("agent", "script", "advice"),
    [
        (IPHONE, "delete Navigator.prototype.gpu", "iPadOS 26"),
        (FIREFOX, "delete Navigator.prototype.gpu", "dom.webgpu.enabled"),
        (ANDROID, "if (navigator.gpu) navigator.gpu.requestAdapter = async () => null", "enable-unsafe-webgpu"),
    ],
    ids=["iphone", "firefox", "android"],
)
def test_without_webgpu_the_page_says_what_is_needed(browser, inviter, agent, script, advice):
    with BrowserDevice(browser, user_agent=agent) as device:
        device.context.add_init_script(script)
        tab = device.open(inviter.link)
        tab.shows(re.compile("WebGPU"))
        expect(tab("#detail")).to_contain_text(advice)
        assert tab.fits() and tab.page.url == inviter.link  # which can still be copied to another browser
