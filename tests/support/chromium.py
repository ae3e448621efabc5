"""Which browser the tests and benchmarks start, and the flags that keep it off the network."""

import os
import shutil

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


def find_chromium(whole=False):
    """The headless shell has the same engine at half the cost. Only the `whole` browser has its warning pages."""
    names = ["chromium", "google-chrome"] if whole else ["chromium-headless-shell", "chromium", "google-chrome"]
    program = os.environ.get("SDNET_TEST_BROWSER") or next(filter(None, map(shutil.which, names)), None)
    assert program, "install chromium, or name a browser in SDNET_TEST_BROWSER"
    return program
