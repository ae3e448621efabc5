from contextlib import closing, contextmanager

import pytest

from sdnet import Options
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.server.gallery import Gallery
from sdnet.server.job_store import JobStore
from sdnet.server.service import JobService
from sdnet.server.settings import Settings
from support.browser import chromium, visit
from support.workers import Worker, pipeline_on


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def user(request, browser, server):
    """At the page of the module's own `server`."""
    with visit(browser, server, getattr(request, "param", "desktop")) as visitor:
        yield visitor


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu", "ann", args=["-t", 1]) as running:
        yield running


@pytest.fixture(scope="module")
def pipeline(worker):
    with pipeline_on(worker) as pipeline:
        yield pipeline


@pytest.fixture
def serving(pipeline, tmp_path):
    """Starts the server's queue in this process, with no HTTP. All those of a module share one worker."""

    @contextmanager
    def start(port=7860, gallery=tmp_path / "gallery", queue_size=16):
        settings = Settings(Options(model="demo", type="f32"), ModelsFolder(None))
        with (
            closing(JobStore(tmp_path / "queue", gallery, port)) as store,
            closing(JobService(pipeline, settings, Gallery(gallery), store, queue_size=queue_size)) as service,
        ):
            service.restore()
            yield service

    return start
