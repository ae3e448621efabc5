"""The page's own link.js and executor.js with nothing around them, in Chromium or under Node with Dawn."""

import json
import os
import queue
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import psutil
from starlette.applications import Starlette
from starlette.responses import FileResponse, HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from sdnet_kernels.selftest import self_test
from sdnet_kernels.webgpu.remote import TabGone
from sdnet_kernels.webgpu.tab_backend import open_tab
from sdnet_proto.sizes import GIB
from sdnet_worker import tabs
from sdnet_worker.tabs.certificate import certificate
from sdnet_worker.tabs.listener import HttpsListener, listen
from sdnet_worker.tabs.relay import TabRelay
from support.chromium import QUIET, WEBGPU, find_chromium

_STATIC = Path(tabs.__file__).with_name("static")
_DAWN_RUNNER = Path(__file__).resolve().parents[2] / "benchmarks" / "tab_dawn.mjs"
# `tab` lets a test see and disturb the connection.
_PAGE = """<!doctype html><script type="module">
import { serve } from "/link.js";
const { device: id, ...limits } = JSON.parse(decodeURIComponent(location.hash.slice(1)));
const stopping = new AbortController();
window.tab = { stop: () => stopping.abort(), replies: 0, received: 0 };
const requestDevice = GPUAdapter.prototype.requestDevice;
GPUAdapter.prototype.requestDevice = async function (...all) {
  return (tab.device = await requestDevice.apply(this, all));
};
let path;
tab.outcome = serve({
  ...limits,
  signal: stopping.signal,
  connect: async (hello) => {
    path = await (await fetch(`/connect/${id}`, { method: "POST", body: JSON.stringify(hello) })).text();
  },
  exchange: async (body, signal) => {
    tab.replies += new TextDecoder().decode(body.subarray(8, 24)).includes("reply");
    const response = await fetch(path, { method: "POST", body, signal, cache: "no-store" });
    const bytes = await response.arrayBuffer();
    tab.received += bytes.byteLength;
    return { ok: response.ok, status: response.status, arrayBuffer: () => bytes };
  },
  onStatus: (status) => { tab.status = status; },
}).then(() => "stopped", (error) => error.code ?? String(error));
</script>"""


class LinkServer(ExitStack):
    """Serves the scripts over HTTPS. `connect(device, hello)` makes a TabRelay or a TabWorker for each connection."""

    def __init__(self, connect=TabRelay, host="127.0.0.1"):
        super().__init__()
        self._connect = connect
        self._ends = []
        self._arrived = queue.SimpleQueue()
        routes = [
            Route("/", lambda request: HTMLResponse(_PAGE)),
            Route("/{name}.js", lambda request: FileResponse(_STATIC / f"{request.path_params['name']}.js")),
            Route("/connect/{device}", self._hello, methods=["POST"]),
            Route("/exchange/{number:int}", self._exchange, methods=["POST"]),
        ]
        listening = listen(host, 0)
        self.url = f"https://{host}:{listening.getsockname()[1]}"
        self.callback(HttpsListener(Starlette(routes=routes), listening, certificate()).close)

    async def _hello(self, request):
        end = self._connect(request.path_params["device"], await request.json())
        self.callback(end.close)
        self._ends.append(end)
        self._arrived.put(end)
        return Response(f"/exchange/{len(self._ends) - 1}")

    async def _exchange(self, request):
        request.state.peer.trust()
        try:
            body = await self._ends[request.path_params["number"]].exchange(await request.body())
        except TabGone as error:
            return Response(str(error), 410)
        return StreamingResponse(body, media_type="application/octet-stream")

    def link(self, device="device", max_memory=GIB, duty=1.0):
        return f"{self.url}/#" + quote(json.dumps({"device": device, "maxMemory": max_memory, "duty": duty}))

    def next_connection(self):
        return self._arrived.get(timeout=120)


@contextmanager
def _running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield
    finally:
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextmanager
def chromium_at(link, profile=None, namespace=None):
    """Chromium with no debugger attached, since one would copy every request. `profile` holds its storage."""
    program = find_chromium()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as fresh:
        command = [program, "--headless", f"--user-data-dir={profile or fresh}", "--ignore-certificate-errors"]
        command += [*WEBGPU, *QUIET, "--no-first-run", "--no-proxy-server"]
        command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        command = [*(namespace.command(command) if namespace else command), link]
        with _running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            yield


@contextmanager
def dawn_at(link, node=None, package=None):
    """Node with npm's `webgpu` package. The paths default to SDNET_TEST_NODE and SDNET_TEST_DAWN."""
    node = node or os.environ.get("SDNET_TEST_NODE") or "node"
    package = package or os.environ.get("SDNET_TEST_DAWN")
    assert package, "name the folder of npm's webgpu package in SDNET_TEST_DAWN"
    env = {**os.environ, "NODE_EXTRA_CA_CERTS": str(certificate().cert_path)}
    with _running([node, _DAWN_RUNNER, package, link], env=env):
        yield


@contextmanager
def tab_backend(browser=chromium_at, max_memory=GIB, duty=1.0, **options):
    """A TabBackend in this process. `browser` is `chromium_at` or `dawn_at`, and takes the `options`."""
    with LinkServer() as server, browser(server.link(max_memory=max_memory, duty=duty), **options):
        yield open_tab(server.next_connection().device)


def self_test_in_tab(browser=chromium_at, dtypes=("f16", "f32"), kind="phone"):
    """Each variant that the browser can run for a "phone" or a "desktop", with its problem or None."""
    with tab_backend(browser) as backend:
        backend.preferred_dtypes = dtypes
        backend.runtime.traits = replace(backend.runtime.traits, kind=kind)
        return dict(self_test(backend))
