"""One port answers HTTP and HTTPS. Browsers from beyond loopback move to HTTPS, and programs need not."""

import base64
import json
import socket
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect

from support import netns
from support.browser import Visitor, chromium
from support.server import Server

NAME = "studio.test"  # The browser resolves it to loopback, but treats it as any other machine's name.
PASSWORD = "long enough"
KEY = {"Authorization": f"Bearer {PASSWORD}"}
BROWSER = {"User-Agent": "Mozilla/5.0 (iPhone)", "Accept-Language": "en"}
RELEASED_FORM = (Path(__file__).parents[2] / "releases/f0e39ad-page/form.json").read_text()


@pytest.fixture(scope="module")
def server():
    with Server("--place", "cpu", "-t", 1, "--steps", 1, "--api-auth", f"me:{PASSWORD}") as running:
        running.host = f"{NAME}:{running.port}"
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium("--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server", whole=True) as running:
        yield running


def get(server, path, headers):
    return server.get(path, headers={"Host": server.host} | headers, allow_redirects=False)


def test_a_browser_gets_no_prompt_and_no_page_in_the_clear(server):
    basic = {"Authorization": "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()}
    for headers in (BROWSER, BROWSER | basic, BROWSER | {"X-Forwarded-Proto": "http"}):
        for path in ("/docs", "/favicon.ico", "/static/main.js", "/page/gallery?count=1"):
            answer = get(server, path, headers)
            assert (answer.status_code, answer.headers["Location"]) == (307, f"https://{server.host}{path}")
        page = get(server, "/", headers)
        assert f'href="https://{server.host}/"' in page.text and "main.js" not in page.text
    assert get(server, "/metrics", BROWSER).status_code == 307
    refused = get(server, "/sdapi/v1/options", BROWSER | {"Authorization": "Bearer wrong"})
    assert refused.status_code == 401 and "WWW-Authenticate" not in refused.headers


@pytest.mark.parametrize(
    ("headers", "origin"),
    [
        ({"Host": NAME}, f"https://{NAME}:80"),
        ({"Host": NAME, "X-Forwarded-For": "10.0.0.9"}, f"https://{NAME}"),
        ({"Host": "[fd00::1]:7860"}, "https://[fd00::1]:7860"),
        ({"Host": '"><b>:1'}, "https://&quot;&gt;&lt;b&gt;:1"),
    ],
)
def test_the_https_address_follows_the_one_that_the_browser_used(server, headers, origin):
    assert f'href="{origin}/"' in get(server, "/", BROWSER | headers).text


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-Proto": "https, http"},
        {"Forwarded": 'for=10.0.0.9;proto="HTTPS", for=10.0.0.2;proto=http'},
        {"Sec-Fetch-Site": "none"},
        {"Host": "localhost:8080"},
    ],
    ids=["proxy", "standard proxy", "silent proxy", "forwarded port"],
)
def test_a_browser_whose_own_connection_is_private_is_not_redirected(server, headers):
    assert get(server, "/", BROWSER | headers).headers["WWW-Authenticate"].startswith("Basic")
    assert "main.js" in get(server, "/", BROWSER | KEY | headers).text


def test_programs_are_answered_over_http_and_over_https(server, shared_home):
    powershell = {"User-Agent": "Mozilla/5.0 (Windows NT 10.0) WindowsPowerShell/5.1"}
    java = {"User-Agent": "Java/21", "Accept": "text/html, image/gif, image/jpeg"}
    for path in ("/sdapi/v1/options", "/controlnet/version", "/v1/models", "/metrics", "/openapi.json"):
        for program in ({}, powershell, java):
            assert get(server, path, program).headers["WWW-Authenticate"].startswith("Basic")
        for program in ({}, powershell, java, BROWSER):
            assert get(server, path, program | KEY).status_code == 200
    assert get(server, "/", {}).status_code == 200, "a health check"

    server.session.verify = shared_home / "tabs/certificate.pem"
    body = {"prompt": "a house", "size": "64x64", "response_format": "url"}
    for base in (server.url, f"https://localhost:{server.port}"):
        link = server.session.post(f"{base}/v1/images/generations", json=body, headers=KEY).json()["data"][0]["url"]
        assert link.startswith(base)
        picture = server.session.get(link, headers=BROWSER | {"Host": server.host}, allow_redirects=False)
        assert picture.content.startswith(b"\x89PNG")


def test_broken_handshakes_neither_stop_nor_trouble_the_server(server):
    with socket.create_connection(("127.0.0.1", server.port)):
        for data in (b"", b"\x16", b"\x16\x03\x01\x00\x04junk"):
            with socket.create_connection(("127.0.0.1", server.port)) as client:
                client.sendall(data)
        with pytest.raises(requests.exceptions.SSLError):
            server.session.get(f"https://127.0.0.1:{server.port}/", verify=True)
        assert get(server, "/metrics", KEY).status_code == 200
    assert "rror" not in server.log()


def test_a_browser_moves_to_https_with_all_its_forms(server, browser):
    with browser.new_context(http_credentials={"username": "me", "password": PASSWORD}) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        old = f"http://{server.host}"
        # The long ones take several trips.
        prompts = ["50% 'ü' #1", *(f"{number} {'x' * 500_000}" for number in range(3))]
        forms = [json.loads(RELEASED_FORM), *({"values": {"prompt": prompt}} for prompt in prompts)]
        stored = {f"sdnet.form.3.{n}": json.dumps({"order": 9 - n, "form": form}) for n, form in enumerate(forms)}
        page.goto(f"{old}/static/to_https.js")
        page.evaluate("stored => Object.assign(localStorage, stored)", stored)

        in_the_clear = []
        page.on("response", lambda response: response.url.startswith(old) and in_the_clear.append(response))
        page.goto(old, wait_until="commit")
        page.click("#details-button")
        page.click("#proceed-link")
        user = Visitor(page, server, touch=False)
        expect(user("#draw")).to_be_enabled()
        expect(user.field("Prompt")).to_have_value("a red house by a lake")
        assert page.url == f"https://{server.host}/"
        assert {(each.url.partition("#")[0], each.status) for each in in_the_clear} <= {
            (f"{old}/", 200),
            (f"{old}/static/to_https.js", 200),
        }
        user.press("#open-earlier")
        assert user("#earlier .prompt").all_text_contents() == prompts

        page.once("dialog", lambda dialog: dialog.accept())
        user.press("#forget-forms")
        page.goto(old, wait_until="commit")
        expect(user("#draw")).to_be_enabled()
        user.press("#open-earlier")
        expect(user("#earlier li")).to_have_count(0)

        # Another site cannot plant a form.
        page.goto(f"http://other.test:{server.port}/static/to_https.js")
        planted = {"receipt": "1", "forms": [["sdnet.form.3.planted", stored["sdnet.form.3.1"]]]}
        address = f"https://{server.host}/#forms="
        page.evaluate("([to, text]) => location.assign(to + encodeURI(text))", [address, json.dumps(planted)])
        expect(user("#draw")).to_be_enabled()
        assert "sdnet.form.3.planted" not in page.evaluate("Object.keys(localStorage)")


@pytest.mark.skipif(not netns.available(), reason="needs network namespaces")
def test_beyond_loopback_the_terminal_and_invitations_give_https_addresses(tmp_path):
    env = {"SDNET_INTERFACE": "", "SDNET_API_AUTH": f"me:{PASSWORD}", "SDNET_HOME": str(tmp_path)}
    with netns.Network() as network:
        desk, laptop = network.host(), network.host()
        desk.add_address("10.77.0.9")
        with desk.entered():
            far = Server("--host", "0.0.0.0", "--place", "cpu", env=env)
        with far, laptop.entered():
            assert f"Serving on https://{desk.ip}:{far.port}" in far.log() and "will warn" in far.log()
            assert far.session.get(f"http://{desk.ip}:{far.port}/metrics", headers=KEY).ok
            far.session.verify = tmp_path / "tabs/certificate.pem"
            link = far.session.post(f"https://10.77.0.9:{far.port}/page/invitations", headers=KEY).json()["link"]
            assert link.startswith("https://10.77.0.9:7730/#") and far.session.get(link).ok
