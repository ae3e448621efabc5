"""`sdnet invite` as a process, and devices that open its link in Chromium, with WebGPU on the processor."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright

from sdnet_worker.tabs.server import running_endpoint
from support.chromium import QUIET, WEBGPU, find_chromium
from support.workers import wait_until

PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
# Playwright keeps every page visible, so this stands in for the browser's own change.
_SET_HIDDEN = """hidden => {
  Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
  document.dispatchEvent(new Event("visibilitychange"));
}"""
expect.set_options(timeout=60_000)


def running_url():
    """Where this home's tab server listens, if one runs."""
    endpoint = running_endpoint()
    return endpoint.url if endpoint else None


class Machine:
    """A machine with a home of its own and at first no key, on loopback or in a `netns.Host`."""

    def __init__(self, folder, namespace=None):
        self.folder, self.namespace = Path(folder), namespace
        self.home = self.folder / "home"

    def start(self, *words, **settings):
        command = [sys.executable, "-m", "sdnet", *map(str, words)]
        env = {**os.environ, "SDNET_HOME": str(self.home), "SDNET_KEY": "", "SDNET_INTERFACE": "127.0.0.1"}
        if self.namespace:
            command, env["SDNET_INTERFACE"] = self.namespace.command(command), ""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=env, **pipes | settings)

    def run(self, *words, code=0):
        """Gives standard output and standard error."""
        process = self.start(*words)
        out, err = process.communicate()
        assert process.returncode == code and "Traceback" not in err, err
        return out, err


class Inviter:
    """A running `sdnet invite`. Use it as a context manager. A traceback in its log fails the test."""

    def __init__(self, machine, *flags):
        self.machine = machine
        self._log = machine.folder / "invite.log"
        self._log.write_text("")
        self.start(*flags)

    def start(self, *flags):
        mark = len(self.log())
        with open(self._log, "a") as log:
            self.process = self.machine.start("invite", *flags, stderr=log)
        self.link = None if "--no-link" in flags else self.process.stdout.readline().strip()
        self.url = self.wait_for(r"Serving invited devices at (\S+)\.", mark)[1]
        self.port = int(self.url.rpartition(":")[2])

    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern, after=0, tick=lambda: None):
        """The first match in the log, from the position `after` on."""

        def found():
            tick()
            assert self.process.poll() is None, f"sdnet invite ended:\n{self.log()}"
            return re.search(pattern, self.log()[after:])

        try:
            return wait_until(found, 120, repr(pattern))
        except AssertionError as error:
            raise AssertionError(f"{error}, in:\n{self.log()[after:]}") from None

    @contextmanager
    def reporting(self, pattern):
        """Waits for a line that what is done in the block must cause."""
        mark = len(self.log())
        yield
        self.wait_for(pattern, mark)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.log(), self.log()


@contextmanager
def webgpu_chromium(namespace=None, whole=False):
    program = find_chromium(whole)
    with namespace.entered() if namespace else nullcontext():  # its driver starts the browser
        playwright = sync_playwright().start()
    try:
        yield playwright.chromium.launch(executable_path=program, args=[*WEBGPU, *QUIET, "--no-proxy-server"])
    finally:
        playwright.stop()


class BrowserDevice:
    """A browser profile with its own storage. A script's error, or a breach of the page's policy, fails the test."""

    def __init__(self, browser, **settings):
        self.context = browser.new_context(**PHONE | {"ignore_https_errors": True} | settings)
        self.context.set_default_timeout(60_000)
        self.problems = []

    def new_tab(self):
        page = self.context.new_page()
        page.on("pageerror", self.problems.append)
        page.on("console", lambda message: "Content Security" in message.text and self.problems.append(message.text))
        return BrowserTab(page)

    def open(self, link):
        tab = self.new_tab()
        tab.page.goto(link)
        return tab

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()
        assert not self.problems, self.problems


class BrowserTab:
    def __init__(self, page):
        self.page = page

    def __call__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def shows(self, state):
        expect(self("#state")).to_have_text(state)

    def set_hidden(self, hidden):
        self.page.evaluate(_SET_HIDDEN, hidden)

    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]
